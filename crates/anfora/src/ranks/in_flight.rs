//! The collectives of one step. An all-reduce's bucket has one element more than the program needs, which a rank
//! sets to say that it has given up. So a program that can fail on one rank alone must have an all-reduce.

use anfora_program::{CollectiveKind, Communicator, DeviceBucket, DevicePeers, Peers, RunError};

use super::ProcessGroup;
use crate::{DType, Error, Tensor};

pub(super) struct InFlight<'t> {
    process_group: &'t mut ProcessGroup,
    /// Each with the type and length of its vector.
    collectives: Vec<(CollectiveKind, DType, usize)>,
    started: usize,
    finished: usize,
    /// Whether a sum has shown that some rank gave up. All ranks then see it.
    pub is_abandoned: bool,
    /// Whether this rank had failed too by then. A GPU goes on after a failed check.
    pub is_at_fault: bool,
}

impl<'t> InFlight<'t> {
    pub fn new(
        process_group: &'t mut ProcessGroup,
        collectives: Vec<(CollectiveKind, DType, usize)>,
    ) -> Self {
        Self { process_group, collectives, started: 0, finished: 0, is_abandoned: false, is_at_fault: false }
    }

    fn start_next(&mut self, mut bucket: Tensor, gives_up: bool) -> Result<(), Error> {
        let (kind, dtype, bytes) = (self.collectives[self.started].0, bucket.dtype(), bucket.bytes_mut());
        if kind.flags() > 0 {
            let flag = bytes.len() - dtype.size();
            crate::Scalar::Int(gives_up.into()).write(dtype, &mut bytes[flag..]);
        }
        self.started += 1;
        self.process_group.ask(|collective| collective.start(kind, bucket))
    }

    fn finish(&mut self) -> Result<Tensor, Error> {
        let bucket = self.process_group.ask(|collective| collective.finish_sum())?;
        let flag = bucket.len().checked_sub(1).filter(|_| self.collectives[self.finished].0.flags() > 0);
        self.finished += 1;
        self.is_abandoned |= flag.is_some_and(|flag| bucket.get(flag).is_true());
        Ok(bucket)
    }

    /// Does the rest of the collectives of a run that has failed, as the other ranks expect.
    pub fn give_up(&mut self) -> Result<(), Error> {
        // With a communicator, the host's library is not the one that the others would be waiting in.
        while self.finished < self.collectives.len() && self.process_group.communicator.is_none() {
            if self.started == self.finished {
                let (kind, dtype, len) = self.collectives[self.started];
                let bucket = self.process_group.bucket(dtype, len + kind.flags())?;
                self.start_next(bucket, true)?;
            }
            let bucket = self.finish()?;
            self.take_back(bucket);
        }
        Ok(())
    }
}

impl Peers for InFlight<'_> {
    fn lend(&mut self, dtype: DType, len: usize) -> Result<Tensor, RunError> {
        self.process_group.bucket(dtype, len).map_err(lost)
    }

    fn take_back(&mut self, bucket: Tensor) {
        self.process_group.spare.0.push(bucket);
    }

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
