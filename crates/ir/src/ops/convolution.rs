//! Convolution over `[batch, channel, spatial...]` tensors, its gradients and its transpose.
//!
//! Unless a target claims it, it is im2col and a matmul, which the planner runs in blocks that fit the cache.

use super::{Phase, Slice, Sliding};
use crate::operator::{operator, tensors};
use crate::{Backward, Builder, Dim, Gradients, Operator, Type, Val};

operator! {
    /// Cross-correlation with a weight of shape `[outputs, channels / groups, size...]`.
    Conv = "conv"("x, weight"),
    /// The gradients by `x` and by `weight` of the `conv` with these attributes. It does its own im2col,
    /// so that the forward pass need not keep one.
    ConvGrad = "conv_grad"("x, weight, dy")
    sharing {
        strides: Vec<usize> = Vec::new(),
        dilations: Vec<usize> = Vec::new(),
        /// Before each spatial axis, then after each.
        pads: Vec<Dim> = Vec::new(),
        groups: usize = 1,
    }
}

/// How a convolution is computed.
#[derive(Clone, Copy, PartialEq)]
enum ConvMethod {
    /// One filter for each channel reuses nothing, so it is a weighted sum of the window's taps.
    Depthwise,
    /// im2col has the channels last, as they lie in memory, and the filters to match.
    ChannelsLast,
    /// With more filters than windows, it is the filters that stay as they lie.
    ChannelsFirst,
}

struct Convolution<'a, 'g> {
    sliding: Sliding<'a>,
    groups: usize,
    form: ConvMethod,
    x: Val<'g>,
    weight: Val<'g>,
}

impl Conv {
    /// Calls `then`, unless the operands do not fit.
    fn on<'g>(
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
        let form = match () {
            _ if outputs == groups && channels == 1 && sliding.is_small() => ConvMethod::Depthwise,
            _ if has_few_windows && sizes.iter().any(|&size| size > 1) => ConvMethod::ChannelsFirst,
            _ => ConvMethod::ChannelsLast,
        };
        then(Convolution { sliding, groups: self.groups, form, x, weight })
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

    /// A matrix with a row for each window.
    fn im2col(&self, patches: Val<'g>) -> Val<'g> {
        let (rank, patches) = (self.rank(), self.grouped(patches, 2 * self.rank() + 1));
        let channel = patches.rank() - if self.form == ConvMethod::ChannelsFirst { rank + 1 } else { 1 };
        Self::matrices(patches.move_axis(-1, channel), rank + 1, rank + 1)
    }

    fn result(&self) -> Val<'g> {
        let (rank, weight) = (self.rank(), self.weight);
        if self.form == ConvMethod::Depthwise {
            let filters = weight.flatten(1..rank + 2).t().packed(0..2);
            let terms = (0usize..)
                .zip(self.sliding.taps(self.x, 0.into()))
                .map(|(at, tap)| tap * filters.index(0, at));
            return terms.reduce(|total, term| total + term).unwrap_or(self.x).move_axis(-1, 1);
        }
        let (patches, filters) = (self.sliding.patches(self.x, 0.into()), self.grouped(weight, 0));
        let first = filters.rank() - rank - 2;
        let filters = match self.form {
            ConvMethod::ChannelsFirst => Self::matrices(filters, 1, rank + 1).t(),
            _ => Self::matrices(filters.move_axis(first + 1, -1).move_axis(first, -1), rank + 1, 1),
        };
        let rows = self.im2col(patches).matmul(filters).move_axis(first, 0);
        rows.reshape(&[&patches.shape()[..rank + 1], &[weight.dim(0)]].concat()).move_axis(-1, 1)
    }

    fn weight_gradient(&self, dy: Val<'g>) -> Val<'g> {
        let (rank, shape, dy) = (self.rank(), self.weight.shape(), dy.move_axis(1, -1));
        if self.form == ConvMethod::Depthwise {
            let taps = self.sliding.taps(self.x, 0.into());
            let sums: Vec<_> = taps.into_iter().map(|tap| (tap * dy).sum(0..rank + 1, false)).collect();
            return dy.builder().stack(&sums, 0).t().reshape(&shape);
        }
        let rows = Self::matrices(self.grouped(dy, rank + 1), rank + 1, 1);
        let sums = rows.t().matmul(self.im2col(self.sliding.patches(self.x, 0.into())));
        match self.form {
            ConvMethod::ChannelsFirst => sums.reshape(&shape),
            _ => sums.reshape(&[&shape[..1], &shape[2..], &shape[1..2]].concat()).move_axis(-1, 1),
        }
    }

    /// Each phase is a convolution of `dy` with some of the taps, mirrored. Failing that, the gradients of
    /// the windows are folded back.
    fn input_gradient(&self, dy: Val<'g>) -> Val<'g> {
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

impl Operator for Conv {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(self.on(inputs[0], inputs[1], |convolution| convolution.result()))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let Self { strides, dilations, pads, groups } = self.clone();
        let both = call
            .b
            .apply(ConvGrad { strides, dilations, pads, groups }, &[call.inputs[0], call.inputs[1], call.dy]);
        Some(vec![call.of(0, || both.get(0)), call.of(1, || both.get(1))])
    }
}

impl ConvGrad {
    /// The convolution that this is the gradient of.
    pub fn forward(&self) -> Conv {
        let Self { strides, dilations, pads, groups } = self.clone();
        Conv { strides, dilations, pads, groups }
    }
}

impl Operator for ConvGrad {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let (operands, result) = (tensors(inputs)?, self.forward().infer(&inputs[..2])?);
        crate::error::ensure!(
            operands[2].dtype.is_float() && result.may_equal(&inputs[2]),
            "`dy` must be {result}"
        );
        Ok(Type::Tuple(inputs[..2].into()))
    }

    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let dy = inputs[2];
        Some(self.forward().on(inputs[0], inputs[1], |convolution| {
            b.tuple(&[convolution.input_gradient(dy), convolution.weight_gradient(dy)])
        }))
    }
}

operator! {
    /// The gradient by its input of the `conv` with this weight and these attributes, whose input has
    /// the spatial sizes `extents` and whose result has the gradient `x`.
    ConvTranspose = "conv_transpose"("x, weight") {
        extents: Vec<Dim>,
        strides: Vec<usize> = Vec::new(),
        dilations: Vec<usize> = Vec::new(),
        /// Before each spatial axis, then after each.
        pads: Vec<Dim> = Vec::new(),
        groups: usize = 1,
    }
}

impl Operator for ConvTranspose {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, weight) = (inputs[0], inputs[1]);
        if !x.dtype().is_float() || !x.dim(1).may_equal(&weight.dim(0)) {
            return Some(b.fail("the input must be of a float type, with a channel for each filter"));
        }
        let Self { extents, strides, dilations, pads, groups } = self.clone();
        let shape = [&[x.dim(0), weight.dim(1) * groups][..], &extents].concat();
        let (image, conv) = (b.full(x.dtype(), &shape, 0), ConvGrad { strides, dilations, pads, groups });
        let y = b.apply(conv.forward(), &[image, weight]);
        Some(b.apply(conv, &[image, weight, padded_like(x, y)]).get(0))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (Self { strides, dilations, pads, groups, .. }, x, weight) =
            (self.clone(), call.inputs[0], call.inputs[1]);
        let conv = ConvGrad { strides, dilations, pads, groups };
        let y = call.b.apply(conv.forward(), &[call.dy, weight]);
        Some(vec![
            call.of(0, || (2..x.rank()).fold(y, |y, axis| y.slice(axis, 0, x.dim(axis)))),
            call.of(1, || call.b.apply(conv, &[call.dy, weight, padded_like(x, y)]).get(1)),
        ])
    }
}

/// An output padding beyond the stride makes windows, those of `y`, that `x` has no element for.
fn padded_like<'g>(x: Val<'g>, y: Val<'g>) -> Val<'g> {
    (2..x.rank()).fold(x, |x, axis| x.pad(axis, 0, y.dim(axis) - x.dim(axis), 0))
}
