//! Where a trainer stands among the micro-batches of an update, and how much each of them counts.

use serde::{Deserialize, Serialize};

use super::{Membership, Trainer};
use crate::Error;
use crate::engine::Compiled;
use crate::saved::Exact;

/// A micro-batch's weight is its number of labels over that of the update's first, so equal ones weigh 1.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Accumulation {
    /// How many micro-batches were missing from the updates that `flush` made early.
    pub skipped: u64,
    /// The number of labels in the first micro-batch that had any, or zero.
    unit: u64,
    /// The sum of the weights so far, less one for each micro-batch.
    surplus: Exact,
}

impl Accumulation {
    /// How much a micro-batch counts, and the state after it.
    pub fn with(mut self, labels: Option<u64>) -> (f64, Self) {
        let Some(labels) = labels else { return (1.0, self) };
        self.unit = if self.unit == 0 { labels } else { self.unit };
        let weight = labels as f64 / self.unit.max(1) as f64;
        self.surplus.0 += weight - 1.0;
        (weight, self)
    }

    /// What the sum of `count` micro-batches is divided by. Without labels, that sum is zero.
    pub fn total(self, count: u64) -> f64 {
        (count as f64 + self.surplus.0).max(1.0)
    }

    pub fn restarted(self, skipping: u64) -> Self {
        Self { skipped: self.skipped + skipping, ..Self::default() }
    }
}

impl Trainer {
    fn position(&self) -> u64 {
        self.steps() + self.progress.accumulation.skipped
    }

    pub(super) fn updates(&self) -> u64 {
        self.position() / self.method.accumulate as u64
    }

    /// How many steps have added their gradients to an update that is yet to be made.
    pub fn pending(&self) -> u64 {
        self.position() % self.method.accumulate as u64
    }

    /// Whether the next step makes an update.
    pub(super) fn is_last(&self) -> bool {
        self.pending() + 1 == self.method.accumulate as u64
    }

    /// How many steps came before the first of the update in hand.
    pub(super) fn first_step(&self) -> u64 {
        self.steps().saturating_sub(self.pending())
    }

    /// Sets a step's last input. `weights` are those of [`Accumulation`], and `rest` a rank's share.
    pub(super) fn set_hyper(&mut self, weights: [f64; 2], rest: impl IntoIterator<Item = f64>) {
        let weights = weights.into_iter().filter(|_| self.method.ownership().weighs);
        let values = self.method.hyper_values(self.updates(), self.first_step()).chain(weights).chain(rest);
        self.hyper.as_mut_slice().into_iter().flatten().zip(values).for_each(|(slot, value)| *slot = value);
    }

    /// Makes an update from the [pending](Self::pending) steps, if there are any, with their mean gradient.
    /// Call it when training ends, on all ranks together.
    pub fn flush(&mut self) -> Result<(), Error> {
        let (pending, accumulation) = (self.pending(), self.progress.accumulation);
        if pending == 0 {
            return Ok(());
        }
        let mut compiled = match self.flush.take() {
            Some(compiled) => compiled,
            None => {
                let module =
                    Self::build(&self.model, &self.method, self.objective, self.rank_spec())?.1.flush;
                Compiled::new(module.unwrap_or_default(), &self.compiler())?
            }
        };
        self.set_hyper([0.0, accumulation.total(pending)], []);
        let mut membership = self.membership.take();
        let outcome = self.run_flush(&mut compiled, membership.as_mut());
        (self.flush, self.membership) = (Some(compiled), membership);
        outcome?;
        self.progress.accumulation = accumulation.restarted(self.method.accumulate as u64 - pending);
        Ok(())
    }

    fn run_flush(
        &mut self,
        compiled: &mut Compiled,
        mut membership: Option<&mut Membership>,
    ) -> Result<(), Error> {
        let program = compiled.bind([(self.hyper.dtype(), self.hyper.shape())].into_iter())?;
        let steps = self.steps();
        if let Some(membership) = &mut membership {
            membership.agree_to_flush(steps, program)?;
        }
        let mut state = self.model.lock();
        let weights = state.weights.iter_mut().chain(&mut self.slots);
        program.with_arguments([&self.hyper].into_iter(), &mut [], weights, |program, arguments| {
            match &mut membership {
                Some(membership) => membership.process_group.run(program, arguments),
                None => program.run(arguments),
            }
        })?;
        drop(state);
        membership.map_or(Ok(()), |membership| self.gather_parameters(membership))
    }
}
