//! A trainer that is one of several ranks.

use std::collections::HashMap;

use super::sharded::Sharding;
use super::{Accumulation, Trainer, rows_of};
use crate::engine::{Bound, Compiled, GRADIENT_SUM, ProcessGroup, Proposal};
use crate::ranks::{Digest, Share};
use crate::{Collective, Error, Tensor};

/// What a rank's step is built for.
#[derive(Clone, Copy)]
pub(crate) struct RankSpec {
    pub rank: usize,
    /// How many ranks share out the optimizer's state, if they do.
    pub shards: Option<usize>,
}

pub(super) struct Membership {
    pub process_group: ProcessGroup,
    pub rank_spec: RankSpec,
    pub sharding: Option<Sharding>,
    pub digest: Digest,
    /// How often the model's weights had been replaced when the ranks last made theirs equal.
    edits: u64,
}

struct Replica {
    step: Compiled,
    micro_step: Option<Compiled>,
    digest: Digest,
    sharding: Option<Sharding>,
}

impl Membership {
    pub fn agree_to_flush(&mut self, steps: u64, program: &Bound) -> Result<(), Error> {
        let proposal = Proposal { digest: self.digest, steps, hyper: &[], rows: 1, is_edited: false };
        self.process_group.agree(&proposal, program).map(drop)
    }
}

impl Trainer {
    /// Makes this trainer one of several that train together. Every rank calls it, and takes rank 0's
    /// weights and optimizer state.
    ///
    /// From then on, all ranks call [`step`](Self::step) together, each with its own rows, of which it
    /// may have none. The step is that of one process on all the rows, and gives their loss. If it fails
    /// on one rank it fails on all. Everything else, saving too, is each rank's own affair.
    pub fn join(&mut self, collective: impl Collective + 'static) -> Result<(), Error> {
        self.enter(ProcessGroup::new(Box::new(collective))?, false)
    }

    /// Like [`join`](Self::join), but each rank keeps and updates only an equal part of the optimizer's state.
    /// They then [save together](Self::save_together).
    pub fn join_sharded(&mut self, collective: impl Collective + 'static) -> Result<(), Error> {
        self.enter(ProcessGroup::new(Box::new(collective))?, true)
    }

    fn enter(&mut self, mut process_group: ProcessGroup, is_sharded: bool) -> Result<(), Error> {
        let rank_spec =
            RankSpec { rank: process_group.rank(), shards: is_sharded.then(|| process_group.ranks()) };
        let Replica { step, micro_step, digest, sharding } =
            self.replica(rank_spec).inspect_err(|why| process_group.refuse(&why.to_string()))?;
        let weights = self.step.module().weights.values().map(|weight| (&weight.name, weight.ty.to_string()));
        process_group.meet(&format!("{:?} {is_sharded}", weights.collect::<Vec<_>>()))?;
        process_group.connect(&*self.model.definition.compiler.device)?;
        let mut membership = Membership { process_group, rank_spec, sharding, digest, edits: 0 };
        self.follow_first_rank(&mut membership)?;
        if let Membership { sharding: Some(sharding), process_group, .. } = &mut membership {
            let slots = step.module().weights.values().skip(self.model.weight_names().count());
            let part = |(at, slot)| {
                let part =
                    sharding.part(at, slot, |at| process_group.broadcast(&self.slots[at].to_tensor()?))?;
                Ok(self.model.definition.compiler.device.store(part)?)
            };
            self.slots = slots.enumerate().map(part).collect::<Result<_, Error>>()?;
        }
        self.hyper = Tensor::zeros(self.hyper.dtype(), &[self.hyper.len() + <Share>::COUNT])?;
        (self.step, self.micro_step, self.membership) = (step, micro_step, Some(membership));
        self.flush = None;
        self.keep_sums_once()
    }

    fn replica(&self, rank_spec: RankSpec) -> Result<Replica, Error> {
        let definition = &self.model.definition;
        let obstacle = match () {
            () if self.membership.is_some() => "the trainer has joined other ranks already",
            () if self.method.parts.is_empty() => {
                "a model that has an optimizer of its own cannot train on several ranks"
            }
            () => {
                let (step, companions) =
                    Self::build(&self.model, &self.method, self.objective, Some(rank_spec))?;
                let compiler = ProcessGroup::compiler(&definition.compiler);
                let micro_step =
                    step.accumulate.map(|module| Compiled::new(module, &compiler)).transpose()?;
                let sharding = companions.sharder.map(|sharder| {
                    let whole: Vec<_> = self.slot_data().cloned().collect();
                    let positions: HashMap<_, _> = whole.iter().map(|slot| &slot.name).zip(0..).collect();
                    let own = step.update.weights.values().skip(definition.module.weights.len());
                    let positions = own.map(|slot| positions.get(&slot.name).copied());
                    let parts = sharder.ranges().into_iter().zip(positions).collect();
                    Ok::<_, Error>(Sharding {
                        gather: Compiled::new(sharder.gather()?, &compiler)?,
                        parts,
                        whole,
                    })
                });
                return Ok(Replica {
                    step: Compiled::new(step.update, &compiler)?,
                    micro_step,
                    digest: step.digest,
                    sharding: sharding.transpose()?,
                });
            }
        };
        Err(Error::Usage(obstacle.into()))
    }

    /// Takes rank 0's weights and slots, all or none. Shards, and the sums of accumulation, are each rank's own.
    fn follow_first_rank(&mut self, membership: &mut Membership) -> Result<(), Error> {
        let (device, mut state) = (&self.model.definition.compiler.device, self.model.lock());
        let is_shared: Vec<_> = self
            .slot_data()
            .map(|slot| membership.sharding.is_none() && !slot.name.ends_with(GRADIENT_SUM))
            .collect();
        let slots =
            self.slots.iter_mut().zip(is_shared).filter_map(|(slot, is_shared)| is_shared.then_some(slot));
        membership.edits = state.edits;
        let homes: Vec<_> = state.weights.iter_mut().chain(slots).collect();
        // Most ranks start with the same values, and then need no room for a second copy.
        let mut changes = Vec::new();
        for home in homes {
            let own = home.to_tensor()?;
            let first = membership.process_group.broadcast(&own)?;
            if first != own {
                changes.push((home, device.store(first)?));
            }
        }
        changes.into_iter().for_each(|(home, value)| *home = value);
        Ok(())
    }

    /// Each rank has read the same sums of accumulation from a file, and they must count once.
    pub(super) fn keep_sums_once(&mut self) -> Result<(), Error> {
        if self
            .membership
            .as_ref()
            .is_none_or(|membership| membership.rank_spec.rank == 0 || membership.sharding.is_some())
        {
            return Ok(());
        }
        let sums = self.slot_data().filter(|slot| slot.name.ends_with(GRADIENT_SUM));
        let zeros = sums.map(|sum| {
            Ok((sum.name.clone(), Tensor::zeros(sum.ty.dtype, &sum.ty.sizes().unwrap_or_default())?))
        });
        let zeros = zeros.collect::<Result<Vec<_>, Error>>()?;
        self.adopt(&zeros, self.steps())
    }

    /// Fails the other ranks' next step with this cause, for a rank that has no batch to give its own.
    /// A trainer that has joined nobody does nothing.
    pub fn refuse(&mut self, why: &str) {
        if let Some(membership) = &mut self.membership {
            membership.process_group.refuse(why);
        }
    }

    /// Takes a step with the other ranks, and gives the number of rows that they had together.
    pub(super) fn step_among(&mut self, batch: &[Tensor]) -> Result<(u64, Accumulation), Error> {
        let batch = self.prepare(batch).inspect_err(|why| self.refuse(&why.to_string()))?;
        let mut membership =
            self.membership.take().ok_or_else(|| Error::Usage("the trainer has no ranks".into()))?;
        let outcome = self.agree_and_run(&mut membership, &batch);
        self.membership = Some(membership);
        outcome
    }

    fn agree_and_run(
        &mut self,
        membership: &mut Membership,
        batch: &[Tensor],
    ) -> Result<(u64, Accumulation), Error> {
        let (steps, is_edited) = (self.steps(), self.model.lock().edits != membership.edits);
        let hyper: Vec<_> = self.method.hyper_values(self.updates(), self.first_step()).collect();
        let labels = self.objective.labels(batch);
        let proposal =
            Proposal { digest: membership.digest, steps, hyper: &hyper, rows: rows_of(batch), is_edited };
        // The outer error is a batch that cannot be compiled for, of which the others have yet to hear.
        let agreement = self.run(batch, |program, _| {
            Ok(membership.process_group.agree_by_labels(&proposal, labels.unwrap_or(proposal.rows), program))
        });
        let (agreement, all_labels) =
            agreement.inspect_err(|why| membership.process_group.refuse(&why.to_string()))??;
        if agreement.is_edited {
            self.follow_first_rank(membership)?;
        }
        let (weight, accumulation) = self.progress.accumulation.with(labels.and(Some(all_labels)));
        self.set_hyper([weight, accumulation.total(self.pending() + 1)], agreement.share.into_values());
        self.run(batch, |program, arguments| membership.process_group.run(program, arguments))?;
        if self.is_last() {
            self.gather_parameters(membership)?;
        }
        Ok((agreement.rows, accumulation))
    }
}
