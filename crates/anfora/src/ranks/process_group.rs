//! The process group: how ranks agree on a step, and tell each other why they cannot take one.

use std::time::Duration;

use anfora_ir::TensorType;
use anfora_program::{Arguments, Communicator, RunError};

use super::in_flight::InFlight;
use super::replica::digest;
use super::statement::{RankStatement, disagreement};
use super::{Collective, Digest, Share};
use crate::engine::{Bound, Compiler};
use crate::{CollectiveKind, DType, Error, Tensor};

/// The most bytes of an error that reach the other ranks.
const MESSAGE_BYTES: usize = 1024;

pub struct ProcessGroup {
    collective: Box<dyn Collective>,
    /// The device's own, if it has [connected](Self::connect).
    pub(super) communicator: Option<Box<dyn Communicator + Send>>,
    /// Why the collective can no longer be used.
    loss: Option<String>,
    /// The buckets of earlier steps, and the [`Digest::update`] that they are for.
    pub(super) spare: (Vec<Tensor>, u64),
    has_stepped: bool,
}

/// The step that a rank is about to take.
pub struct Proposal<'a> {
    pub digest: Digest,
    /// How many steps the rank has taken.
    pub steps: u64,
    pub hyper: &'a [f64],
    pub rows: u64,
    /// Whether its weights have been replaced since the last step.
    pub is_edited: bool,
}

pub struct Agreement {
    pub share: Share,
    /// The rows of all ranks together.
    pub rows: u64,
    pub is_edited: bool,
}

impl ProcessGroup {
    pub fn new(collective: Box<dyn Collective>) -> Result<Self, Error> {
        let (rank, ranks) = (collective.rank(), collective.ranks());
        if rank >= ranks {
            return Err(Error::Usage(format!("there is no rank {rank} among {ranks}")));
        }
        Ok(Self { collective, communicator: None, loss: None, spare: Default::default(), has_stepped: false })
    }

    pub fn rank(&self) -> usize {
        self.collective.rank()
    }

    pub fn ranks(&self) -> usize {
        self.collective.ranks()
    }

    pub(super) fn time_limit(&self) -> Duration {
        self.collective.time_limit()
    }

    /// The compiler for a step whose all-reduces have other ranks to reach.
    pub fn compiler(alone: &Compiler) -> Compiler {
        let mut compiler = alone.clone();
        compiler.plan.has_peers = true;
        // A checkpoint has one history of shapes, and each rank would have another.
        compiler.buckets = crate::engine::Buckets::Never;
        compiler
    }

    pub(super) fn ask<T>(
        &mut self,
        call: impl FnOnce(&mut dyn Collective) -> Result<T, String>,
    ) -> Result<T, Error> {
        self.unless_lost(|this| call(&mut *this.collective))
    }

    pub(super) fn ask_device(
        &mut self,
        call: impl FnOnce(&mut dyn Communicator) -> Result<(), RunError>,
    ) -> Result<(), Error> {
        self.unless_lost(|this| {
            let communicator = match &mut this.communicator {
                Some(own) => &mut **own,
                None => this.collective.on_device().ok_or("its collectives cannot reach a GPU's memory")?,
            };
            call(communicator).map_err(|why| why.to_string())
        })
    }

    fn unless_lost<T>(&mut self, call: impl FnOnce(&mut Self) -> Result<T, String>) -> Result<T, Error> {
        let why = match self.loss.take().map_or_else(|| call(self), Err) {
            Ok(answer) => return Ok(answer),
            Err(why) => self.loss.insert(why).clone(),
        };
        let advice = "the ranks can start again from a checkpoint";
        Err(Error::Ranks(format!("rank {} has lost touch with the others: {why}; {advice}", self.rank())))
    }

    /// A collective over `length` bytes, of which this rank gives `own`, at `start`.
    fn exchange(
        &mut self,
        kind: CollectiveKind,
        length: usize,
        start: usize,
        own: &[u8],
    ) -> Result<Tensor, Error> {
        let count = length.div_ceil(DType::I64.size());
        let mut words = Tensor::zeros(DType::I64, &[count])?;
        words.bytes_mut()[start..][..own.len()].copy_from_slice(own);
        self.ask(|collective| {
            collective.start(kind, words)?;
            let result =
                Some(collective.finish_sum()?).filter(|x| (x.dtype(), x.len()) == (DType::I64, count));
            result.ok_or_else(|| "the collective gave back another vector".into())
        })
    }

    /// An all-gather of `size` bytes, which are whole words, from each rank.
    fn gather(&mut self, size: usize, own: &[u8]) -> Result<Tensor, Error> {
        self.exchange(CollectiveKind::AllGather, size * self.collective.ranks(), size * self.rank(), own)
    }

    /// Rank 0's value. All ranks give one of the same type.
    pub fn broadcast(&mut self, value: &Tensor) -> Result<Tensor, Error> {
        let mut first = Tensor::from_bytes(value.dtype(), value.shape(), value.bytes())?;
        self.broadcast_bytes(first.bytes_mut()).map(|()| first)
    }

    pub(super) fn broadcast_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        let words = self.exchange(CollectiveKind::Broadcast, bytes.len(), 0, bytes)?;
        bytes.copy_from_slice(&words.bytes()[..bytes.len()]);
        Ok(())
    }

    /// A tensor of which each rank gives other elements: this one `own`, from the element `start` on.
    pub(crate) fn join_parts(
        &mut self,
        ty: &TensorType,
        start: usize,
        own: &Tensor,
    ) -> Result<Tensor, Error> {
        let (shape, size) = (ty.sizes().unwrap_or_default(), ty.dtype.size());
        let length = shape.iter().product::<usize>() * size;
        let words = self.exchange(CollectiveKind::AllReduce, length, start * size, own.bytes())?;
        Ok(Tensor::from_bytes(ty.dtype, &shape, &words.bytes()[..length])?)
    }

    /// Tells the others this rank's fault, which may be none, and gives the first that any rank has.
    fn share_faults(&mut self, own: &str) -> Result<Error, Error> {
        let all = self.gather(MESSAGE_BYTES, &own.as_bytes()[..own.len().min(MESSAGE_BYTES)])?;
        let mut faults = all.bytes().chunks(MESSAGE_BYTES).map(String::from_utf8_lossy).enumerate();
        let (rank, why) = faults.find(|(_, why)| !why.starts_with('\0')).unwrap_or_default();
        Ok(Error::Ranks(format!("rank {rank} cannot go on, so no rank does: {}", why.trim_end_matches('\0'))))
    }

    /// What a rank calls in place of [`meet`](Self::meet) or [`agree`](Self::agree), to fail those of the
    /// others. It keeps its own error, even if they cannot be reached.
    pub fn refuse(&mut self, why: &str) {
        let statement = RankStatement { refuses: 1, ..RankStatement::default() };
        _ = self
            .gather(size_of::<RankStatement>(), bytemuck::bytes_of(&statement))
            .and_then(|_| self.share_faults(why));
    }

    /// Each rank's statement, if none refuses and all say the same of what must be the same.
    fn compare(&mut self, own: RankStatement) -> Result<Vec<RankStatement>, Error> {
        let all = self.gather(size_of::<RankStatement>(), bytemuck::bytes_of(&own))?;
        let all: &[RankStatement] = bytemuck::cast_slice(all.bytes());
        if all.iter().any(|statement| statement.refuses != 0) {
            return Err(self.share_faults("")?);
        }
        disagreement(all).map_or_else(|| Ok(all.to_vec()), |why| Err(Error::Ranks(why)))
    }

    /// Checks that all ranks describe their weights alike, so that rank 0's fit everywhere.
    pub fn meet(&mut self, description: &str) -> Result<(), Error> {
        let model = digest((env!("CARGO_PKG_VERSION"), description)).max(1);
        self.compare(RankStatement { model, ..RankStatement::default() }).map(drop)
    }

    /// If it succeeds on one rank it does on all, and each must then call [`run`](Self::run).
    pub fn agree(&mut self, proposal: &Proposal<'_>, program: &Bound) -> Result<Agreement, Error> {
        Ok(self.agree_by_labels(proposal, proposal.rows, program)?.0)
    }

    /// The same for a loss that is a mean over this many labels. It also gives those of all ranks together.
    pub(crate) fn agree_by_labels(
        &mut self,
        proposal: &Proposal<'_>,
        labels: u64,
        program: &Bound,
    ) -> Result<(Agreement, u64), Error> {
        let Proposal { digest: Digest { update, inputs, graph }, steps, hyper, rows, is_edited } = *proposal;
        let all = self.compare(RankStatement {
            update,
            inputs,
            // Later captures of one function may differ with the sizes that each rank has seen.
            graph: if self.has_stepped { 0 } else { graph },
            steps,
            hyper: digest(bytemuck::cast_slice::<_, u64>(hyper)),
            buckets: digest(program.buckets().collect::<Vec<_>>()),
            rows,
            labels,
            is_edited: is_edited.into(),
            ..RankStatement::default()
        })?;
        let leader = all.iter().position(|statement| statement.rows > 0);
        let leader = leader.ok_or_else(|| Error::Ranks("no rank has any row in its batch".into()))?;
        let total: u64 = all.iter().map(|statement| statement.rows).sum();
        if self.spare.1 != update {
            self.spare = (Vec::new(), update);
        }
        self.has_stepped = true;
        let all_labels: u64 = all.iter().map(|statement| statement.labels).sum();
        let agreement = Agreement {
            share: Share {
                of_rows: labels as f64 / all_labels.max(1) as f64,
                leads: (leader == self.rank()).into(),
            },
            rows: total,
            is_edited: all.iter().any(|statement| statement.is_edited != 0),
        };
        Ok((agreement, all_labels))
    }

    /// Runs the step that was agreed on.
    pub fn run(&mut self, program: &mut Bound, arguments: Arguments<'_, '_>) -> Result<(), Error> {
        let mut in_flight = InFlight::new(self, program.buckets().collect());
        let mut outcome = program.run_among(arguments, &mut in_flight);
        if let Err(why) = &outcome {
            let is_own = in_flight.is_at_fault || !in_flight.is_abandoned;
            let fault = if is_own { why.to_string() } else { String::new() };
            in_flight.give_up()?;
            if in_flight.is_abandoned {
                let first = self.share_faults(&fault)?;
                outcome = if fault.is_empty() { Err(first) } else { outcome };
            }
        }
        outcome
    }

    /// A vector with any values in it. Without memory for it, the others cannot be told, and so this rank is lost to them.
    pub(super) fn bucket(&mut self, dtype: DType, len: usize) -> Result<Tensor, Error> {
        self.unless_lost(|Self { spare: (spare, _), .. }| {
            let bytes = len * dtype.size();
            // One of about this size: the least that fits, or else one to replace.
            let alike =
                (0..spare.len()).filter(|&at| (bytes / 2..=2 * bytes + 64).contains(&spare[at].capacity()));
            let best = alike.min_by_key(|&at| (spare[at].capacity() < bytes, spare[at].capacity()));
            best.map_or_else(|| Tensor::zeros(dtype, &[len]), |at| spare.swap_remove(at).recycle(dtype, len))
                .map_err(|why| why.to_string())
        })
    }
}
