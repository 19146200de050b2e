//! Convolution over `[batch, channel, spatial...]` tensors, its gradients and its transpose.

mod lines;
mod methods;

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
