//! Convolution and pooling over `[batch, channel, spatial...]` tensors, as sliding windows.

use super::Windows;
use crate::operator::operator;
use crate::{Builder, DType, Dim, Operator, Reduction, Scalar, Val};

/// How windows slide over the spatial axes. An empty list means the default for every axis.
pub struct Sliding<'a> {
    pub sizes: &'a [usize],
    pub strides: &'a [usize],
    pub dilations: &'a [usize],
    /// Before each axis, then after each.
    pub pads: &'a [Dim],
}

impl Sliding<'_> {
    /// The windows of `x`, padded with `border`, as `[batch, position..., offset..., channel]`.
    pub fn patches<'g>(&self, x: Val<'g>, border: Scalar) -> Val<'g> {
        let rank = self.sizes.len();
        let fits = |length: usize, expected: usize| length == 0 || length == expected;
        if x.rank() != rank + 2
            || !fits(self.strides.len(), rank)
            || !fits(self.dilations.len(), rank)
            || !fits(self.pads.len(), 2 * rank)
        {
            return x
                .builder()
                .fail(format!("the input and the attributes must all have {rank} spatial axes"));
        }
        let pad = |at: usize| self.pads.get(at).cloned().unwrap_or(Dim::ZERO);
        let padded =
            (0..rank).fold(x.move_axis(1, -1), |x, at| x.pad(at + 1, pad(at), pad(rank + at), border));
        let windows = (0..rank).fold(padded, |x, at| {
            let [stride, dilation] =
                [self.strides, self.dilations].map(|list| list.get(at).copied().unwrap_or(1));
            x.apply(Windows { axis: (2 * at + 1).into(), size: self.sizes[at], stride, dilation })
        });
        let (positions, offsets) = ((0..rank).map(|at| 2 * at + 1), (0..rank).map(|at| 2 * at + 2));
        windows.transpose([0].into_iter().chain(positions).chain(offsets).chain([2 * rank + 1]))
    }
}

operator! {
    /// Cross-correlation with a weight of shape `[outputs, channels / groups, size...]`.
    Conv = "conv"("x, weight") {
        strides: Vec<usize> = Vec::new(),
        dilations: Vec<usize> = Vec::new(),
        /// Before each spatial axis, then after each.
        pads: Vec<Dim> = Vec::new(),
        groups: usize = 1,
    }
}

impl Operator for Conv {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, weight, groups) = (inputs[0], inputs[1], Dim::from(self.groups));
        let Some(sizes) = weight.shape().iter().skip(2).map(Dim::size).collect::<Option<Vec<_>>>() else {
            return Some(b.fail("the window must have a fixed size"));
        };
        let (rank, outputs, channels) = (sizes.len(), weight.dim(0), weight.dim(1));
        if !x.dim(1).may_equal(&(&channels * &groups)) || !outputs.may_equal(&(&outputs / &groups * &groups))
        {
            return Some(b.fail(format!("the channels do not fit the weight in {groups} groups")));
        }
        let sliding =
            Sliding { sizes: &sizes, strides: &self.strides, dilations: &self.dilations, pads: &self.pads };
        let patches = sliding.patches(x, 0.into());
        let positions: Vec<_> = patches.shape().iter().take(rank + 1).cloned().collect();
        let patches =
            patches.reshape_axes(2 * rank + 1..2 * rank + 2, &[groups.clone(), channels]).move_axis(-2, 0);
        let rows = patches.flatten(rank + 2..2 * rank + 3).flatten(1..rank + 2);
        let filters = weight
            .move_axis(1, -1)
            .flatten(1..rank + 2)
            .reshape_axes(0..1, &[groups.clone(), outputs / groups]);
        Some(
            rows.matmul(filters.t())
                .move_axis(0, 1)
                .flatten(1..3)
                .reshape_axes(0..1, &positions)
                .move_axis(-1, 1),
        )
    }
}

operator! {
    /// The largest element of each window. The first of equal ones gets the gradient.
    MaxPool = "max_pool"("x") {
        sizes: Vec<usize>,
        strides: Vec<usize> = Vec::new(),
        dilations: Vec<usize> = Vec::new(),
        /// Before each spatial axis, then after each.
        pads: Vec<Dim> = Vec::new(),
    }
}

impl Operator for MaxPool {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, rank) = (inputs[0], self.sizes.len());
        let sliding = Sliding {
            sizes: &self.sizes,
            strides: &self.strides,
            dilations: &self.dilations,
            pads: &self.pads,
        };
        let patches = sliding.patches(x, Reduction::Max.identity(x.dtype())).flatten(rank + 1..2 * rank + 1);
        let is_first_largest =
            patches.coordinates(-2, DType::I32).equal(patches.argmax(-2, true).cast(DType::I32));
        Some(is_first_largest.select(patches, 0).sum([-2], false).move_axis(-1, 1))
    }
}
