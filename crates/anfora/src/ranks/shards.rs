//! Shares the optimizer's work out among the ranks, as in ZeRO (Rajbhandari et al., 2020).
//!
//! Each bucket of gradients is cut into equal shares. A reduce-scatter gives each rank the sum of its own, it updates
//! those elements, and an all-gather brings it the others. So a rank's part of a parameter is one range, which may be empty.

use std::ops::Range;

use anfora_ir::{DType, Dim, Origin, Val, ops};

use super::replica::{in_buckets, widened};

/// One rank's parts of some tensors, which are known by their positions.
#[derive(Clone, Debug)]
pub struct Shards {
    rank: usize,
    ranks: usize,
    counts: Vec<usize>,
    buckets: Vec<Vec<usize>>,
    ranges: Vec<Range<usize>>,
}

impl Shards {
    /// Takes each tensor's type and number of elements, in the order in which the step finds their gradients.
    pub fn new(tensors: &[(DType, usize)], rank: usize, ranks: usize) -> Self {
        let counts = tensors.iter().map(|&(_, count)| count).collect();
        let ranges = vec![0..0; tensors.len()];
        let mut this = Self { rank, ranks: ranks.max(1), counts, buckets: in_buckets(tensors), ranges };
        for members in &this.buckets {
            let (own, mut start) = (this.share(members), 0);
            for &at in members {
                let within = |position: usize| position.saturating_sub(start).min(this.counts[at]);
                this.ranges[at] = within(own.start)..within(own.end);
                start += this.counts[at];
            }
        }
        this
    }

    /// The tensors that travel together.
    pub fn buckets(&self) -> &[Vec<usize>] {
        &self.buckets
    }

    /// This rank's elements of each tensor, in row-major order.
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }

    fn share(&self, members: &[usize]) -> Range<usize> {
        let size = members.iter().map(|&at| self.counts[at]).sum::<usize>().div_ceil(self.ranks);
        size * self.rank..size * (self.rank + 1)
    }

    /// This rank's part of a tensor, as a vector.
    pub(crate) fn part<'g>(&self, at: usize, whole: Val<'g>) -> Val<'g> {
        whole.reshape(&[self.counts[at].into()]).slice(0, self.ranges[at].start, self.ranges[at].len())
    }

    /// This rank's part of each tensor's sum over the ranks.
    pub(crate) fn reduce_scatter<'g>(&self, wholes: &[Val<'g>]) -> Vec<Val<'g>> {
        let sums = self.exchange(wholes, |_| 0, |bucket| bucket.apply(ops::ReduceScatter {}));
        sums.into_iter().enumerate().map(|(at, sum)| self.part(at, sum)).collect()
    }

    /// Each tensor as a vector, from all ranks' parts of it.
    pub(crate) fn all_gather<'g>(&self, parts: &[Val<'g>]) -> Vec<Val<'g>> {
        self.exchange(parts, |own| own.start, |bucket| bucket.apply(ops::AllGather {}))
    }

    /// Lays the values end to end in their buckets, from `start` on, and gives each whole tensor's place afterwards.
    fn exchange<'g>(
        &self,
        values: &[Val<'g>],
        start: impl Fn(&Range<usize>) -> usize,
        collective: impl Fn(Val<'g>) -> Val<'g>,
    ) -> Vec<Val<'g>> {
        let mut results = values.to_vec();
        for members in &self.buckets {
            let (b, own) = (values[members[0]].builder(), self.share(members));
            b.with_origin(Origin::new("the exchange among the ranks"), || {
                let flat = members.iter().map(|&at| values[at].reshape(&[values[at].tensor_type().count()]));
                let joined = widened(b.concat(&flat.collect::<Vec<_>>(), 0));
                let after = Dim::from(own.len() * self.ranks - start(&own)) - joined.dim(0);
                let bucket = collective(joined.pad(0, start(&own), after, b.scalar(joined.dtype(), 0)));
                let sizes: Vec<Dim> = members.iter().map(|&at| self.counts[at].into()).collect();
                for (&at, whole) in members.iter().zip(bucket.split(0, &sizes)) {
                    results[at] = whole.cast(values[at].dtype());
                }
            });
        }
        results
    }
}
