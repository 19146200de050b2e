//! Sums over sliding windows, and the transpose of a convolution.

use super::{Conv, Sliding};
use crate::operator::operator;
use crate::{Builder, Dim, Operator, Val};

operator! {
    /// The sum of each window of a `[batch, channel, spatial...]` tensor that is padded with zeros.
    SumPool = "sum_pool"("x") {
        sizes: Vec<usize>,
        strides: Vec<usize> = Vec::new(),
        dilations: Vec<usize> = Vec::new(),
        /// Before each spatial axis, then after each.
        pads: Vec<Dim> = Vec::new(),
    }
}

impl Operator for SumPool {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let Self { sizes, strides, dilations, pads } = self;
        let patches = Sliding { sizes, strides, dilations, pads }.patches(inputs[0], 0.into());
        Some(patches.sum(sizes.len() + 1..2 * sizes.len() + 1, false).move_axis(-1, 1))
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
        let origin = b.full(x.dtype(), &shape, 0);
        let gradients = b.vjp(
            &[origin],
            |_| true,
            |image| {
                let y = b.apply(Conv { strides, dilations, pads, groups }, &[image[0], weight]);
                // An output padding beyond the stride makes windows that `x` has no element for.
                (y, (2..x.rank()).fold(x, |x, axis| x.pad(axis, 0, y.dim(axis) - x.dim(axis), 0)))
            },
        );
        Some(gradients[0].unwrap_or(origin))
    }
}
