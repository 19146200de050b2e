//! The all-reduces of one step. Each bucket has one element more than the program needs, which a rank
//! sets to say that it has given up.

use anfora_program::{CollectiveKind, Peers, RunError};

use super::ProcessGroup;
use crate::{Error, Tensor};

pub(super) struct InFlight<'t> {
    process_group: &'t mut ProcessGroup,
    started: usize,
    finished: usize,
    /// Whether a sum has shown that some rank gave up. All ranks then see it.
    pub is_abandoned: bool,
}

impl<'t> InFlight<'t> {
    pub fn new(process_group: &'t mut ProcessGroup) -> Self {
        Self { process_group, started: 0, finished: 0, is_abandoned: false }
    }

    fn start_sum(&mut self, mut bucket: Tensor, gives_up: bool) -> Result<(), Error> {
        let (dtype, bytes) = (bucket.dtype(), bucket.bytes_mut());
        let flag = bytes.len() - dtype.size();
        crate::Scalar::Int(gives_up.into()).write(dtype, &mut bytes[flag..]);
        self.started += 1;
        self.process_group.ask(|collective| collective.start_sum(bucket))
    }

    fn finish(&mut self) -> Result<Tensor, Error> {
        let bucket = self.process_group.ask(|collective| collective.finish_sum())?;
        self.finished += 1;
        self.is_abandoned |= bucket.len().checked_sub(1).is_some_and(|flag| bucket.get(flag).is_true());
        Ok(bucket)
    }

    /// Does the rest of the sums of a run that has failed, as the other ranks expect.
    pub fn give_up(&mut self, buckets: &mut [Option<Tensor>]) -> Result<(), Error> {
        for bucket in buckets[self.started..].iter_mut().filter_map(Option::take) {
            self.start_sum(bucket, true)?;
        }
        for bucket in &mut buckets[self.finished..self.started] {
            *bucket = Some(self.finish()?);
        }
        Ok(())
    }
}

impl Peers for InFlight<'_> {
    fn start(&mut self, kind: CollectiveKind, bucket: Tensor) -> Result<(), RunError> {
        if kind != CollectiveKind::AllReduce {
            return Err(RunError::Invalid(format!(
                "a step's {} could not tell that a rank has given up",
                kind.name()
            )));
        }
        self.start_sum(bucket, false).map_err(|why| RunError::Peers(why.to_string()))
    }

    fn wait(&mut self) -> Result<Tensor, RunError> {
        let bucket = self.finish().map_err(|why| RunError::Peers(why.to_string()))?;
        if self.is_abandoned { Err(RunError::Peers("another rank has given up".into())) } else { Ok(bucket) }
    }
}
