//! Data-parallel training: each rank takes the same step on its own part of the batch.
//!
//! Before a step, the ranks agree on what they are about to do ([`process_group`]). The step then sums its
//! gradients over them, in buckets ([`replica`]) whose all-reduces overlap the backward pass ([`in_flight`]).
//! With [`shards`], each rank updates only a part of the parameters.
//!
//! Invariant: all ranks start the same sums in the same order, even when one refuses its batch. So a
//! refusal fails that step everywhere, changes no weight, and leaves the ranks fit to go on.

mod in_flight;
mod process_group;
pub(crate) mod replica;
mod shards;
mod statement;

pub use process_group::{Agreement, ProcessGroup, Proposal};
pub use replica::{Digest, Share};
pub use shards::Shards;

use crate::engine::DeviceBucket;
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

    /// Starts a collective on a GPU's memory, after the work that the step has queued.
    #[doc(hidden)]
    fn start_on_device(&mut self, _: CollectiveKind, _: DeviceBucket) -> Result<(), String> {
        Err("its collectives cannot reach a GPU's memory".into())
    }

    /// Has the step's later work wait for the earliest of those.
    #[doc(hidden)]
    fn finish_on_device(&mut self) -> Result<(), String> {
        Err("no collective was started".into())
    }
}
