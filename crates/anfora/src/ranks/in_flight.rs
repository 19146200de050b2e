//! The collectives of one step. An all-reduce's bucket has one element more than the program needs, which a rank
//! sets to say that it has given up. So a program that can fail on one rank alone must have an all-reduce.

use anfora_program::{CollectiveKind, Communicator, DeviceBucket, DevicePeers, Peers, RunError};

use super::ProcessGroup;
use crate::{Error, Tensor};

pub(super) struct InFlight<'t> {
    process_group: &'t mut ProcessGroup,
    kinds: Vec<CollectiveKind>,
    started: usize,
    finished: usize,
    /// Whether a sum has shown that some rank gave up. All ranks then see it.
    pub is_abandoned: bool,
    /// Whether this rank had failed too by then. A GPU goes on after a failed check.
    pub is_at_fault: bool,
}

impl<'t> InFlight<'t> {
    pub fn new(process_group: &'t mut ProcessGroup, kinds: Vec<CollectiveKind>) -> Self {
        Self { process_group, kinds, started: 0, finished: 0, is_abandoned: false, is_at_fault: false }
    }

    fn start_next(&mut self, mut bucket: Tensor, gives_up: bool) -> Result<(), Error> {
        let (kind, dtype, bytes) = (self.kinds[self.started], bucket.dtype(), bucket.bytes_mut());
        if kind.flags() > 0 {
            let flag = bytes.len() - dtype.size();
            crate::Scalar::Int(gives_up.into()).write(dtype, &mut bytes[flag..]);
        }
        self.started += 1;
        self.process_group.ask(|collective| collective.start(kind, bucket))
    }

    fn finish(&mut self) -> Result<Tensor, Error> {
        let bucket = self.process_group.ask(|collective| collective.finish_sum())?;
        let flag = bucket.len().checked_sub(1).filter(|_| self.kinds[self.finished].flags() > 0);
        self.finished += 1;
        self.is_abandoned |= flag.is_some_and(|flag| bucket.get(flag).is_true());
        Ok(bucket)
    }

    /// Does the rest of the collectives of a run that has failed, as the other ranks expect.
    pub fn give_up(&mut self, buckets: &mut [Option<Tensor>]) -> Result<(), Error> {
        for bucket in buckets[self.started..].iter_mut().filter_map(Option::take) {
            self.start_next(bucket, true)?;
        }
        for bucket in &mut buckets[self.finished..self.started] {
            *bucket = Some(self.finish()?);
        }
        Ok(())
    }
}

impl Peers for InFlight<'_> {
    fn start(&mut self, _: CollectiveKind, bucket: Tensor) -> Result<(), RunError> {
        self.start_next(bucket, false).map_err(lost)
    }

    fn wait(&mut self) -> Result<Tensor, RunError> {
        let bucket = self.finish().map_err(lost)?;
        if self.is_abandoned { Err(RunError::Peers("another rank has given up".into())) } else { Ok(bucket) }
    }

    fn on_device(&mut self) -> Option<&mut dyn DevicePeers> {
        Some(self)
    }
}

impl Communicator for InFlight<'_> {
    fn start(&mut self, kind: CollectiveKind, bucket: DeviceBucket) -> Result<(), RunError> {
        self.started += 1;
        self.process_group.ask_device(|communicator| communicator.start(kind, bucket)).map_err(lost)
    }

    fn wait(&mut self) -> Result<(), RunError> {
        self.finished += 1;
        self.process_group.ask_device(|communicator| communicator.wait()).map_err(lost)
    }
}

impl DevicePeers for InFlight<'_> {
    fn abandon(&mut self, is_at_fault: bool) {
        (self.is_abandoned, self.is_at_fault) = (true, is_at_fault);
    }
}

fn lost(why: Error) -> RunError {
    RunError::Peers(why.to_string())
}
