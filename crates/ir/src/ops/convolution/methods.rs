//! The expansions of a convolution and of its gradients. The usual one is im2col and a matmul, which the planner runs
//! in blocks that fit the cache.

use super::{Conv, lines};
use crate::ops::{Phase, Slice, Sliding};
use crate::{Dim, Val};

/// How a convolution is computed.
#[derive(Clone, Copy, PartialEq)]
enum ConvMethod {
    /// One filter for each channel reuses nothing, so it is a weighted sum of the window's taps.
    Depthwise,
    /// Groups too narrow for a matmul are a sum of depthwise convolutions, one for each of a group's channels.
    NarrowGroups,
    /// im2col has the channels last, as they lie in memory, and the filters to match.
    ChannelsLast,
    /// With more filters than windows, it is the filters that stay as they lie.
    ChannelsFirst,
    /// With too few outputs to fill a vector, the matmul comes first, for all taps, and its results are shifted and
    /// summed (kn2row). The weight's gradient takes the windows of `dy`.
    FewOutputs,
    /// With more outputs than that, but few for the size of a window: see [`lines`].
    ByLines,
}

/// [`ConvMethod::FewOutputs`] takes up to this many, from at least four times as many channels.
const FEW_OUTPUTS: usize = 8;
/// [`ConvMethod::NarrowGroups`] takes so many groups or more, with up to so many channels and outputs in each.
const MANY_GROUPS: usize = 8;
const NARROW_GROUP: usize = 4;

pub struct Convolution<'a, 'g> {
    sliding: Sliding<'a>,
    groups: usize,
    form: ConvMethod,
    x: Val<'g>,
    weight: Val<'g>,
}

impl Conv {
    /// Calls `then`, unless the operands do not fit.
    pub(super) fn on<'g>(
        &self,
        x: Val<'g>,
        weight: Val<'g>,
        then: impl FnOnce(Convolution<'_, 'g>) -> Val<'g>,
    ) -> Val<'g> {
        let (b, groups) = (x.builder(), Dim::from(self.groups));
        let sizes: Option<Vec<_>> = weight.shape().iter().skip(2).map(Dim::size).collect();
        let Some(sizes) = sizes.filter(|sizes| !sizes.is_empty()) else {
            return b.fail("the window must have a fixed size");
        };
        let (outputs, channels) = (weight.dim(0), weight.dim(1));
        if !x.dim(1).may_equal(&(&channels * &groups)) || !outputs.may_equal(&(&outputs / &groups * &groups))
        {
            return b.fail(format!("the channels do not fit the weight in {groups} groups"));
        }
        let sliding =
            Sliding { sizes: &sizes, strides: &self.strides, dilations: &self.dilations, pads: &self.pads };
        let windows = sliding.patches(x, 0.into()).shape().iter().take(sizes.len() + 1).product::<Dim>();
        if b.has_failed() {
            return x;
        }
        let has_few_windows =
            windows.size().zip(outputs.size()).is_some_and(|(rows, all)| rows * self.groups < all);
        let has_few_outputs = (outputs.size().zip(channels.size()))
            .is_some_and(|(outputs, channels)| outputs <= FEW_OUTPUTS.min(channels / 4));
        // Each of a group's channels costs a copy of the whole input, which strides would mostly pass over.
        let has_narrow_groups = self.groups >= MANY_GROUPS
            && (channels == 1 || !sliding.has_strides())
            && [&channels, &(&outputs / &groups)]
                .iter()
                .all(|it| it.size().is_some_and(|it| (1..=NARROW_GROUP).contains(&it)));
        let has_taps = sizes.iter().any(|&size| size > 1);
        let form = match () {
            _ if self.is_depthwise(weight) => ConvMethod::Depthwise,
            _ if has_narrow_groups && has_taps => ConvMethod::NarrowGroups,
            _ if has_few_windows && has_taps => ConvMethod::ChannelsFirst,
            _ if has_few_outputs && has_taps && groups == 1 && sliding.mirrored_pads().is_some() => {
                ConvMethod::FewOutputs
            }
            _ if groups == 1 && lines::pays(&sliding, x, weight) => ConvMethod::ByLines,
            _ => ConvMethod::ChannelsLast,
        };
        then(Convolution { sliding, groups: self.groups, form, x, weight })
    }

    pub fn is_depthwise(&self, weight: Val<'_>) -> bool {
        weight.dim(0) == self.groups as i64 && weight.dim(1) == 1
    }
}

impl<'g> Convolution<'_, 'g> {
    fn rank(&self) -> usize {
        self.sliding.sizes.len()
    }

    /// Splits the channels at `axis` into groups, which go first. One group has no axis.
    fn grouped(&self, x: Val<'g>, axis: usize) -> Val<'g> {
        match self.groups {
            1 => x,
            groups => {
                x.reshape_axes(axis..axis + 1, &[groups.into(), x.dim(axis) / groups]).move_axis(axis, 0)
            }
        }
    }

    /// Makes matrices whose columns are the last `columns` axes, and whose rows are the `rows` before.
    fn matrices(x: Val<'g>, rows: usize, columns: usize) -> Val<'g> {
        let middle = x.rank() - columns;
        x.flatten(middle..x.rank()).flatten(middle - rows..middle)
    }

    /// A matrix with a row for each window. Each group is an image of its own, so that a window's rows are contiguous.
    fn im2col(&self) -> Val<'g> {
        let (rank, images) = (self.rank(), self.grouped(self.x, 1));
        let leading = images.rank() - rank - 1;
        let images = match self.groups {
            1 => images,
            _ => images.move_axis(leading, -1).packed(0..images.rank()).move_axis(-1, leading),
        };
        let patches = self.sliding.patches(images.flatten(0..leading), 0.into());
        let patches = patches.reshape_axes(0..1, &images.shape()[..leading]);
        let channel = patches.rank() - if self.form == ConvMethod::ChannelsFirst { rank + 1 } else { 1 };
        Self::matrices(patches.move_axis(-1, channel), rank + 1, rank + 1)
    }

    /// For each of a group's channels, the depthwise convolution in which every output of the group reads it.
    fn depthwise_parts(&self) -> impl Iterator<Item = Self> {
        let (x, [outputs, channels]) =
            (self.x.widened().move_axis(1, -1), [0, 1].map(|at| self.weight.dim(at)));
        let last = self.rank() + 1;
        let (groups, weight) =
            (x.reshape_axes(last..last + 1, &[self.groups.into(), channels.clone()]), self.weight.widened());
        let shape = [&x.shape()[..last], &[self.groups.into(), outputs / self.groups]].concat();
        (0..channels.size().unwrap_or_default()).map(move |at| Self {
            sliding: Sliding { ..self.sliding },
            form: ConvMethod::Depthwise,
            x: groups.slice(-1, at, 1).broadcast(&shape).flatten(last..last + 2).move_axis(-1, 1),
            weight: weight.slice(1, at, 1),
            ..*self
        })
    }

    pub fn result(&self) -> Val<'g> {
        match self.form {
            ConvMethod::Depthwise => self.weighted_taps().cast(self.x.dtype()),
            ConvMethod::NarrowGroups => {
                let sum = self.depthwise_parts().map(|part| part.result()).reduce(|total, part| total + part);
                sum.unwrap_or(self.x).cast(self.x.dtype())
            }
            ConvMethod::FewOutputs => self.shifted_sum(),
            ConvMethod::ByLines => lines::result(&self.sliding, self.x, self.weight),
            ConvMethod::ChannelsLast | ConvMethod::ChannelsFirst => self.by_im2col(),
        }
    }

    /// Half floats are widened as each tap reads them, so they are padded and kept as they are.
    fn weighted_taps(&self) -> Val<'g> {
        let rank = self.rank();
        let filters = self.weight.widened().flatten(1..rank + 2).t().packed(0..2);
        if !self.sliding.is_small() {
            let filters = filters.reshape_axes(0..1, &self.weight.shape()[2..]);
            let terms = self.sliding.channel_patches(self.x, 0.into()).widened() * filters;
            return terms.sum(rank + 1..2 * rank + 1, false).move_axis(-1, 1);
        }
        let terms = (0usize..)
            .zip(self.sliding.taps(self.x, 0.into()))
            .map(|(at, tap)| tap.widened() * filters.index(0, at));
        terms.reduce(|total, term| total + term).unwrap_or(self.x).move_axis(-1, 1)
    }

    fn by_im2col(&self) -> Val<'g> {
        let (rank, weight) = (self.rank(), self.weight);
        let (patches, filters) = (self.sliding.patches(self.x, 0.into()), self.grouped(weight, 0));
        let first = filters.rank() - rank - 2;
        let filters = match self.form {
            ConvMethod::ChannelsFirst => Self::matrices(filters, 1, rank + 1).t(),
            _ => Self::matrices(filters.move_axis(first + 1, -1).move_axis(first, -1), rank + 1, 1),
        };
        let rows = self.im2col().matmul(filters).move_axis(first, 0);
        rows.reshape(&[&patches.shape()[..rank + 1], &[weight.dim(0)]].concat()).move_axis(-1, 1)
    }

    fn shifted_sum(&self) -> Val<'g> {
        // Half floats would be rounded before the sum as well as after it.
        let (rank, padded) = (self.rank(), self.sliding.padded(self.x.widened(), 0.into()));
        let filters = self.weight.widened().move_axis(1, -1).move_axis(0, rank);
        let products = filters.flatten(0..rank + 1).matmul(padded.flatten(1..rank + 1).t());
        // [batch, offset..., output, position...]
        let shape = [&padded.shape()[..1], &filters.shape()[..=rank], &padded.shape()[1..=rank]].concat();
        let sum = (0..rank).fold(products.reshape(&shape), |terms, at| {
            let (size, dilation) = (self.sliding.sizes[at], self.sliding.dilation(at));
            let extent = padded.dim(at + 1) - (size - 1) * dilation;
            let tap = |offset: usize| terms.index(1, offset).slice(rank + 1, offset * dilation, &extent);
            (1..size).fold(tap(0), |total, offset| total + tap(offset))
        });
        sum.cast(self.x.dtype())
    }

    pub fn weight_gradient(&self, dy: Val<'g>) -> Val<'g> {
        if let (ConvMethod::FewOutputs, Some(pads)) = (self.form, self.sliding.mirrored_pads()) {
            let (sliding, weight) = (Sliding { pads: &pads, ..self.sliding }, self.weight.swap_axes(0, 1));
            let swapped = Convolution { sliding, form: ConvMethod::ChannelsLast, x: dy, weight, groups: 1 };
            let mirrored = swapped.weight_gradient(self.x).swap_axes(0, 1);
            return (2..self.rank() + 2).fold(mirrored, |sums, axis| sums.flip(axis));
        }
        if self.form == ConvMethod::ByLines {
            return lines::weight_gradient(&self.sliding, self.x, dy);
        }
        if self.form == ConvMethod::NarrowGroups {
            let parts: Vec<_> =
                self.depthwise_parts().map(|part| part.weight_gradient(dy.widened())).collect();
            return dy.builder().concat(&parts, 1).cast(dy.dtype());
        }
        let (rank, shape, dy) = (self.rank(), self.weight.shape(), dy.move_axis(1, -1));
        if self.form == ConvMethod::Depthwise && !self.sliding.is_small() {
            let terms = self.sliding.channel_patches(self.x, 0.into()).widened()
                * dy.widened().reshape_axes(rank + 1..rank + 1, &vec![Dim::ONE; rank]);
            return terms.sum(0..rank + 1, false).move_axis(-1, 0).unsqueeze(1).cast(dy.dtype());
        }
        if self.form == ConvMethod::Depthwise {
            let (taps, wide) = (self.sliding.taps(self.x, 0.into()), dy.widened());
            let sums: Vec<_> =
                taps.into_iter().map(|tap| (tap.widened() * wide).sum(0..rank + 1, false)).collect();
            return dy.builder().stack(&sums, 0).t().reshape(&shape).cast(dy.dtype());
        }
        let rows = Self::matrices(self.grouped(dy, rank + 1), rank + 1, 1);
        let sums = rows.t().matmul(self.im2col());
        match self.form {
            ConvMethod::ChannelsFirst => sums.reshape(&shape),
            _ if shape[2..].iter().all(|size| *size == 1) => sums.reshape(&shape),
            // A pass of its own lays the gradient out as the weight is, so that the optimizer is one kernel.
            _ => {
                let stored = sums.materialized().reshape(&[&shape[..1], &shape[2..], &shape[1..2]].concat());
                stored.move_axis(-1, 1).packed(0..rank + 2)
            }
        }
    }

    /// Each phase is a convolution of `dy` with some of the taps, mirrored. Failing that, the gradients of
    /// the windows are folded back.
    pub fn input_gradient(&self, dy: Val<'g>) -> Val<'g> {
        let (b, weight, groups) = (dy.builder(), self.weight, self.groups);
        let phase = |Phase { offsets, arrays }: Phase<'g>| {
            let taps = (2usize..).zip(offsets).fold(weight, |filters, (axis, offsets)| {
                let step = offsets.get(1).map_or(1, |&second| second as i64 - offsets[0] as i64);
                filters.apply(Slice {
                    axis: axis.into(),
                    start: offsets[0].into(),
                    size: offsets.len().into(),
                    step,
                })
            });
            let swapped =
                taps.reshape_axes(0..1, &[groups.into(), taps.dim(0) / groups]).swap_axes(1, 2).flatten(0..2);
            let op = Conv {
                strides: Vec::new(),
                dilations: self.sliding.dilations.to_vec(),
                pads: Vec::new(),
                groups,
            };
            b.apply(op, &[arrays[0], swapped]).move_axis(1, -1)
        };
        let by_phases = (self.form != ConvMethod::ChannelsFirst)
            .then(|| self.sliding.by_phases(&self.x.shape(), &[dy], phase));
        by_phases.flatten().unwrap_or_else(|| {
            // Half floats would be rounded before the fold as well as after it.
            let [x, weight, dy] = [self.x, weight, dy].map(Val::widened);
            let forward = |x: &[Val<'g>]| {
                (Convolution { x: x[0], weight, sliding: Sliding { ..self.sliding }, ..*self }.result(), dy)
            };
            b.vjp(&[x], |_| true, forward)[0].unwrap_or_else(|| x.zeros_like()).cast(self.x.dtype())
        })
    }
}
