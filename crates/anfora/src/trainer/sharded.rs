//! A rank that holds only its own part of the optimizer's state.

use std::ops::Range;
use std::path::Path;

use anfora_formats::Named;
use anfora_ir::WeightData;

use super::Trainer;
use super::among::Membership;
use crate::engine::Compiled;
use crate::{Error, Tensor};

pub(super) struct Sharding {
    /// After an update, it makes the parameters whole from all ranks' parts.
    pub gather: Compiled,
    /// The slots that a process alone would have.
    pub whole: Vec<WeightData>,
    /// For each of this rank's slots, its elements, and its position in `whole` if it has one.
    pub parts: Vec<(Range<usize>, Option<usize>)>,
}

impl Sharding {
    /// The value of this rank's slot at `at`. `whole` gives that of a process alone, by its position.
    pub fn part(
        &self,
        at: usize,
        slot: &WeightData,
        whole: impl FnOnce(usize) -> Result<Tensor, Error>,
    ) -> Result<Tensor, Error> {
        let ((range, position), dtype) = (&self.parts[at], slot.ty.dtype);
        let bytes = range.start * dtype.size()..range.end * dtype.size();
        Ok(match *position {
            Some(position) => Tensor::from_bytes(dtype, &[range.len()], &whole(position)?.bytes()[bytes])?,
            None => Tensor::zeros(dtype, &[range.len()])?,
        })
    }
}

impl Trainer {
    pub(super) fn sharding(&self) -> Option<&Sharding> {
        self.membership.as_ref()?.sharding.as_ref()
    }

    pub(super) fn gather_parameters(&mut self, membership: &mut Membership) -> Result<(), Error> {
        let Membership { process_group, sharding: Some(sharding), .. } = membership else { return Ok(()) };
        let (program, mut state) = (sharding.gather.bind(std::iter::empty())?, self.model.lock());
        let weights = state.weights.iter_mut().chain(&mut self.slots);
        program.with_arguments(std::iter::empty(), &mut [], weights, |program, arguments| {
            let partly = |why| Error::Ranks(format!("{why}, as only some weights have had the last update"));
            process_group.run(program, arguments).map_err(partly)
        })
    }

    /// Like [`save`](Self::save), but all ranks call it, and only the first writes. So it also serves ranks that
    /// have [shared out](Self::join_sharded) their state. If it fails on one rank it fails on all.
    pub fn save_together(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        let Some(mut membership) = self.membership.take() else { return self.save(path) };
        let slots = self.whole_slots(&mut membership);
        let is_first = membership.process_group.rank() == 0;
        self.membership = Some(membership);
        let slots = slots?;
        if is_first {
            self.write(path.as_ref(), slots).inspect_err(|why| self.refuse(&why.to_string()))?;
        }
        self.membership.iter_mut().try_for_each(|membership| membership.process_group.meet("saved"))
    }

    /// The slots of a process alone. Other ranks than the first keep none.
    fn whole_slots(&self, membership: &mut Membership) -> Result<Named, Error> {
        let Membership { process_group, sharding, .. } = membership;
        process_group.meet(&format!("saving after {} steps", self.steps()))?;
        let Some(Sharding { whole, parts, .. }) = sharding else { return self.slot_values() };
        let mut slots = Named::new();
        for ((range, position), own) in parts.iter().zip(&self.slots) {
            let Some(WeightData { name, ty, .. }) = position.map(|at| &whole[at]) else { continue };
            let value = process_group.join_parts(ty, range.start, &own.to_tensor()?)?;
            slots.extend((process_group.rank() == 0).then(|| (name.clone(), value)));
        }
        Ok(slots)
    }
}
