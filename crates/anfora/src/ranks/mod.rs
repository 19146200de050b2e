//! Data-parallel training: each rank takes the same step on its own part of the batch.
//!
//! Before a step, the ranks agree on what they are about to do ([`process_group`]). The step then sums its
//! gradients over them, in buckets ([`replica`]) whose all-reduces overlap the backward pass ([`in_flight`]).
//! With [`shards`], each rank updates only a part of the parameters ([`shard_update`]).
//!
//! Invariant: all ranks start the same sums in the same order, even when one refuses its batch. So a
//! refusal fails that step everywhere, changes no weight, and leaves the ranks fit to go on.

mod connect;
mod in_flight;
mod process_group;
pub(crate) mod replica;
mod shard_update;
mod shards;
mod statement;

pub use process_group::{Agreement, ProcessGroup, Proposal};
pub use replica::{Digest, Share};
pub(crate) use shard_update::UpdateSharder;
pub use shards::Shards;

use std::time::Duration;

use crate::engine::Communicator;
use crate::{CollectiveKind, Tensor};

/// The processes that train together, as one of them sees the rest. It adapts a library such as MPI.
///
/// After an error it is not used again. It should give one within a time limit if a rank is lost.
pub trait Collective: Send {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// How many processes there are.
    fn ranks(&self) -> usize;

    /// Starts to sum a vector of `f32`, `f64` or `i64` over all ranks, and returns without waiting.
    fn start_sum(&mut self, vector: Tensor) -> Result<(), String>;

    /// Waits for the earliest sum that is unfinished, and gives its vector back with the result in it.
    /// Every rank must get the same bits.
    fn finish_sum(&mut self) -> Result<Tensor, String>;

    /// Starts a collective of any kind, for which [`finish_sum`](Self::finish_sum) waits in its turn.
    ///
    /// By default it is a sum in which each rank gives zeros for what it is to get.
    fn start(&mut self, kind: CollectiveKind, mut vector: Tensor) -> Result<(), String> {
        let (rank, bytes) = (self.rank(), vector.bytes_mut());
        let given = match kind {
            CollectiveKind::AllGather => {
                bytes.len() / self.ranks() * rank..bytes.len() / self.ranks() * (rank + 1)
            }
            CollectiveKind::Broadcast if rank > 0 => 0..0,
            _ => 0..bytes.len(),
        };
        bytes[..given.start].fill(0);
        bytes[given.end..].fill(0);
        self.start_sum(vector)
    }

    /// How long ranks on GPUs wait for each other in a step, whose collectives are NCCL's. By default, ten minutes.
    fn time_limit(&self) -> Duration {
        Duration::from_secs(600)
    }

    /// The same ranks, if the library itself reaches a GPU's memory.
    #[doc(hidden)]
    fn on_device(&mut self) -> Option<&mut dyn Communicator> {
        None
    }
}
