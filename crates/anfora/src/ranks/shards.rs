//! Shares the optimizer's work out among the ranks, as in ZeRO (Rajbhandari et al., 2020).
//!
//! Each bucket of gradients is cut into equal shares. A reduce-scatter gives each rank the sum of its own, it updates
//! those elements, and an all-gather brings it the others. So a rank's part of a parameter is one range, which may be empty.

use std::ops::Range;

use anfora_ir::{DType, Dim, Origin, Val, ops};

use super::replica::{in_buckets, widened};

/// Where a tensor lies in a bucket that is cut into equal shares. Two that are equal on one rank are so on all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Layout {
    start: usize,
    pub count: usize,
    /// The size of each share.
    share: usize,
    rank: usize,
    ranks: usize,
}

impl Layout {
    /// This rank's elements, in row-major order.
    pub fn own(self) -> Range<usize> {
        let boundary = |rank: usize| (self.share * rank).saturating_sub(self.start).min(self.count);
        boundary(self.rank)..boundary(self.rank + 1)
    }

    /// A run of the elements: where this rank's lie among all that it has, and their layout.
    pub fn slice(self, start: usize, count: usize) -> (Range<usize>, Self) {
        let (before, slice) =
            (Self { count: start, ..self }, Self { start: self.start + start, count, ..self });
        (before.own().len()..before.own().len() + slice.own().len(), slice)
    }

    /// This rank's elements of a tensor, as a vector.
    pub fn part_of(self, whole: Val<'_>) -> Val<'_> {
        let count = [self.count.into()];
        let flat = if whole.rank() == 0 { whole.broadcast(&count) } else { whole.reshape(&count) };
        flat.slice(0, self.own().start, self.own().len())
    }

    /// All elements, with zeros for those of other ranks.
    pub fn among_zeros(self, own: Val<'_>) -> Val<'_> {
        own.pad(0, self.own().start, self.count - self.own().end, own.builder().scalar(own.dtype(), 0))
    }

    /// This rank's elements of a bucket's sum over the ranks.
    pub fn reduce_scatter(self, bucket: Val<'_>) -> Val<'_> {
        let zero = bucket.builder().scalar(bucket.dtype(), 0);
        let (padded, own) = (bucket.pad(0, 0, self.share * self.ranks - self.count, zero), self.own());
        padded.apply(ops::ReduceScatter { start: own.start.into(), size: own.len().into() })
    }
}

/// One rank's parts of some tensors, which are known by their positions.
#[derive(Clone, Debug)]
pub struct Shards {
    rank: usize,
    ranks: usize,
    buckets: Vec<Vec<usize>>,
    layouts: Vec<Layout>,
}

impl Shards {
    /// Takes each tensor's type and number of elements, in the order in which the step finds their gradients.
    pub fn new(tensors: &[(DType, usize)], rank: usize, ranks: usize) -> Self {
        let layouts = vec![Layout::default(); tensors.len()];
        let mut this = Self { rank, ranks: ranks.max(1), buckets: in_buckets(tensors), layouts };
        for members in &this.buckets {
            let (bucket, mut start) = (this.of_bucket(members.iter().map(|&at| tensors[at].1).sum()), 0);
            for &at in members {
                this.layouts[at] = bucket.slice(start, tensors[at].1).1;
                start += tensors[at].1;
            }
        }
        this
    }

    /// The tensors that travel together.
    pub fn buckets(&self) -> &[Vec<usize>] {
        &self.buckets
    }

    /// This rank's elements of each tensor, in row-major order.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.layouts.iter().map(|layout| layout.own())
    }

    pub(super) fn rank(&self) -> usize {
        self.rank
    }

    pub(super) fn layouts(&self) -> &[Layout] {
        &self.layouts
    }

    pub(super) fn of_bucket(&self, count: usize) -> Layout {
        Layout { start: 0, count, share: count.div_ceil(self.ranks), rank: self.rank, ranks: self.ranks }
    }

    /// This rank's part of each tensor's sum over the ranks.
    pub(crate) fn reduce_scatter<'g>(&self, wholes: &[Val<'g>]) -> Vec<Val<'g>> {
        self.exchange(wholes, Layout::reduce_scatter, |layout| layout.own().len())
    }

    /// Each tensor as a vector, from all ranks' parts of it.
    pub(super) fn all_gather<'g>(&self, parts: &[Val<'g>]) -> Vec<Val<'g>> {
        let gather = |layout: Layout, own: Val<'g>| {
            let filled = Layout { count: layout.share * layout.ranks, ..layout };
            let before = filled.own().start;
            let after = Dim::from(filled.count - before) - own.dim(0);
            own.pad(0, before, after, own.builder().scalar(own.dtype(), 0)).apply(ops::AllGather {})
        };
        self.exchange(parts, gather, |layout| layout.count)
    }

    /// Lays the values of each bucket end to end, and cuts what `collective` makes of that into vectors of the `length` of each.
    fn exchange<'g>(
        &self,
        values: &[Val<'g>],
        collective: impl Fn(Layout, Val<'g>) -> Val<'g>,
        length: impl Fn(Layout) -> usize,
    ) -> Vec<Val<'g>> {
        let mut results = values.to_vec();
        for members in &self.buckets {
            let (b, layouts) = (values[members[0]].builder(), members.iter().map(|&at| self.layouts[at]));
            b.with_origin(Origin::new("the exchange among the ranks"), || {
                let flat = members.iter().map(|&at| values[at].reshape(&[values[at].tensor_type().count()]));
                let joined = widened(b.concat(&flat.collect::<Vec<_>>(), 0));
                let bucket = collective(self.of_bucket(layouts.clone().map(|it| it.count).sum()), joined);
                let lengths: Vec<_> = layouts.map(|layout| Dim::from(length(layout))).collect();
                for (&at, vector) in members.iter().zip(bucket.split(0, &lengths)) {
                    results[at] = vector.cast(values[at].dtype());
                }
            });
        }
        results
    }
}
