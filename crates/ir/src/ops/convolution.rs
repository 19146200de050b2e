//! Convolution and pooling over `[batch, channel, spatial...]` tensors, as sliding windows.

use super::Windows;
use crate::operator::operator;
use crate::{Backward, Builder, DType, Dim, Gradients, Operator, Reduction, Scalar, Val};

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

impl Conv {
    fn sliding<'a>(&'a self, sizes: &'a [usize]) -> Sliding<'a> {
        Sliding { sizes, strides: &self.strides, dilations: &self.dilations, pads: &self.pads }
    }

    /// The windows of `x` as rows of matrices, `[group, first position, batch · other positions, window ·
    /// channel]`, and the number of positions along each spatial axis.
    ///
    /// Only the other axes are unfolded in memory. Along the first, each matrix is a view that starts a
    /// little after the one before, so a 3x3 window costs three copies of `x` and not nine.
    fn matrices<'g>(&self, x: Val<'g>, sizes: &[usize]) -> (Val<'g>, Vec<Dim>) {
        let rank = sizes.len();
        let unit_first = |list: &[usize]| -> Vec<_> {
            (0..list.len()).map(|at| if at == 0 { 1 } else { list[at] }).collect()
        };
        let (sizes_across, strides) = (unit_first(sizes), unit_first(&self.strides));
        let across = Sliding { strides: &strides, ..self.sliding(&sizes_across) }.patches(x, 0.into());
        let mut positions: Vec<_> = across.shape().iter().skip(1).take(rank).cloned().collect();
        let channels = [self.groups.into(), x.dim(1) / self.groups];
        let across =
            across.reshape_axes(2 * rank + 1..2 * rank + 2, &channels).move_axis(1, rank).move_axis(-2, 0);
        let lines = across.flatten(rank + 2..2 * rank + 3).flatten(1..rank + 1);
        let [stride, dilation] =
            [&self.strides, &self.dilations].map(|list| list.first().copied().unwrap_or(1));
        let windows = lines.apply(Windows { axis: 2.into(), size: sizes[0], stride, dilation });
        positions.splice(..positions.len().min(1), [windows.dim(2)]);
        (windows.flatten(3..5).swap_axes(1, 2), positions)
    }

    fn multiply<'g>(&self, matrices: Val<'g>, positions: &[Dim], weight: Val<'g>, batch: Dim) -> Val<'g> {
        let groups = [self.groups.into(), Dim::ONE, weight.dim(0) / self.groups];
        let filters = weight.move_axis(1, -1).flatten(1..weight.rank()).reshape_axes(0..1, &groups);
        let product = matrices.matmul(filters.t()).move_axis(0, 2).flatten(2..4);
        product.reshape_axes(1..2, &[&[batch], &positions[1..]].concat()).swap_axes(0, 1).move_axis(-1, 1)
    }

    /// With no strides, the gradient by `x` is the convolution of `dy` with the mirrored filters.
    fn mirrored(&self, sizes: &[usize]) -> Option<Self> {
        let span = |axis: usize| Dim::from(sizes[axis] - 1) * self.dilations.get(axis).copied().unwrap_or(1);
        let pad = |at: usize| span(at % sizes.len()) - self.pads.get(at).unwrap_or(&Dim::ZERO);
        let pads: Vec<_> = (0..2 * sizes.len()).map(pad).collect();
        (self.strides.iter().all(|&stride| stride == 1) && pads.iter().all(Dim::is_never_negative))
            .then(|| Self { pads, ..self.clone() })
    }
}

fn window_sizes(weight: Val<'_>) -> Option<Vec<usize>> {
    weight.shape().iter().skip(2).map(Dim::size).collect::<Option<Vec<_>>>().filter(|sizes| !sizes.is_empty())
}

impl Operator for Conv {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, weight, groups) = (inputs[0], inputs[1], Dim::from(self.groups));
        let Some(sizes) = window_sizes(weight) else {
            return Some(b.fail("the window must have a fixed size"));
        };
        let (rank, outputs, channels) = (sizes.len(), weight.dim(0), weight.dim(1));
        if !x.dim(1).may_equal(&(&channels * &groups)) || !outputs.may_equal(&(&outputs / &groups * &groups))
        {
            return Some(b.fail(format!("the channels do not fit the weight in {groups} groups")));
        }
        if outputs == groups && channels == 1 {
            // One filter for each channel reuses nothing, so it is a weighted sum that needs no copy.
            let terms = self.sliding(&sizes).patches(x, 0.into()) * weight.squeeze(1).move_axis(0, -1);
            return Some(terms.sum(rank + 1..2 * rank + 1, false).move_axis(-1, 1));
        }
        if rank == 1 {
            // As the only row of an image, the positions are rows of one tall matrix.
            let lift = |list: &[usize]| list.iter().flat_map(|&step| [1, step]).collect();
            let pads = self.pads.iter().flat_map(|pad| [Dim::ZERO, pad.clone()]).collect();
            let image = Self {
                strides: lift(&self.strides),
                dilations: lift(&self.dilations),
                pads,
                groups: self.groups,
            };
            return Some(b.apply(image, &[x.unsqueeze(2), weight.unsqueeze(2)]).squeeze(2));
        }
        let (matrices, positions) = self.matrices(x, &sizes);
        Some(self.multiply(matrices, &positions, weight, x.dim(0)))
    }

    /// Where [`mirrored`](Self::mirrored) applies, the windows of `dy` give both gradients, and those of `x`
    /// need not be kept.
    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (x, weight, groups) = (call.inputs[0], call.inputs[1], Dim::from(self.groups));
        let (sizes, rank) = (window_sizes(weight)?, weight.rank());
        let mirrored = self.mirrored(&sizes).filter(|_| call.wants(x))?;
        // Flips the filters, and swaps their inputs and outputs within each group. It is its own inverse.
        let mirror = |filters: Val<'g>| {
            let grouped = filters.reshape_axes(0..1, &[groups.clone(), filters.dim(0) / &groups]);
            (2..rank).fold(grouped.swap_axes(1, 2).flatten(0..2), Val::flip)
        };
        if self.groups > 1 || rank == 3 {
            let of_weight = call.b.vjp(
                call.inputs,
                |at| at == 1 && call.wants(weight),
                |stand_ins| (self.expand(call.b, stand_ins).unwrap_or(call.y), call.dy),
            );
            return Some(vec![Some(call.b.apply(mirrored, &[call.dy, mirror(weight)])), of_weight[1]]);
        }
        let (matrices, positions) = mirrored.matrices(call.dy, &sizes);
        let dweight = call.of(1, || {
            let rows = x.move_axis(1, -1).swap_axes(0, 1).flatten(1..rank - 1);
            let sums = rows.t().matmul(matrices).sum([0, 1], false);
            let window = weight.shape().iter().skip(2).cloned().chain([weight.dim(0)]).collect::<Vec<_>>();
            mirror(sums.reshape_axes(1..2, &window).move_axis(-1, 1))
        });
        Some(vec![Some(mirrored.multiply(matrices, &positions, mirror(weight), x.dim(0))), dweight])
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
