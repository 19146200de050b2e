//! Normalisation over trailing axes.
//!
//! The statistics are taken over the axes from `axis` on. Gamma and beta have the shape of the axes
//! from `parameter_axis` on.

use std::ops::Range;

use crate::operator::operator;
use crate::{Axis, Backward, Builder, Gradients, Operator, Real, Val};

fn trailing(x: Val<'_>, axis: Axis) -> Range<usize> {
    axis.index()..x.rank()
}

/// A scale or a shift, checked to have exactly the shape of the trailing axes.
fn parameter<'g>(value: Val<'g>, x: Val<'g>, axis: Axis) -> Val<'g> {
    let expected = x.tensor_type().with_shape(&x.shape()[axis.index()..]);
    if expected.may_equal(&value.tensor_type()) {
        value
    } else {
        x.builder().fail(format!("gamma and beta must be {expected}"))
    }
}

operator! {
    /// Gives `(y, mean, variance)`. The statistics keep their axes, and are differentiable.
    LayerNorm = "layer_norm"("x, gamma, beta"),
    /// Gives `(dx, dgamma, dbeta)`.
    LayerNormGrad = "layer_norm_grad"("x, dy, variance, mean, gamma"),
    /// The half of the gradient that reduces along rows. Gives `(dx, res_for_gamma)`, the second
    /// being the normalised input.
    LayerNormXBackprop = "layer_norm_x_backprop"("x, dy, variance, mean, gamma")
    sharing {
        axis: Axis = Axis::LAST,
        parameter_axis: Axis = Axis::LAST,
        epsilon: Real = Real(1e-5),
    }
}

impl Operator for LayerNorm {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let x = inputs[0];
        let [gamma, beta] = [1, 2].map(|at| parameter(inputs[at], x, self.parameter_axis));
        let mean = x.mean(trailing(x, self.axis), true);
        let centered = x - mean;
        let variance = centered.square().mean(trailing(x, self.axis), true);
        Some(b.tuple(&[centered * (variance + self.epsilon.0).rsqrt() * gamma + beta, mean, variance]))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let Self { axis, parameter_axis, epsilon } = *self;
        let (x, mean, variance) = (call.inputs[0], call.y.get(1), call.y.get(2));
        let through_y = call.dy_item(0).map(|dy| {
            call.b.apply(
                LayerNormGrad { axis, parameter_axis, epsilon },
                &[x, dy, variance, mean, call.inputs[1]],
            )
        });
        let count = || call.b.size(x.dtype(), &x.shape()[axis.index()..].iter().product());
        let dx = [
            through_y.map(|gradients| gradients.get(0)),
            call.dy_item(1).map(|dmean| (dmean / count()).broadcast(&x.shape())),
            call.dy_item(2).map(|dvariance| dvariance * 2 / count() * (x - mean)),
        ];
        let dx = dx.into_iter().flatten().reduce(|total, part| total + part);
        Some(vec![
            dx,
            through_y.map(|gradients| gradients.get(1)),
            through_y.map(|gradients| gradients.get(2)),
        ])
    }
}

impl Operator for LayerNormGrad {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let Self { axis, parameter_axis, epsilon } = *self;
        let rows = b.apply(LayerNormXBackprop { axis, parameter_axis, epsilon }, inputs);
        let columns = b.apply(LayerNormBetaGammaBackprop { parameter_axis }, &[inputs[1], rows.get(1)]);
        Some(b.tuple(&[rows.get(0), columns.get(0), columns.get(1)]))
    }
}

impl Operator for LayerNormXBackprop {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, dy, variance, mean) = (inputs[0], inputs[1], inputs[2], inputs[3]);
        let row_mean = |value: Val<'g>| value.mean(trailing(x, self.axis), true);
        let scale = (variance + self.epsilon.0).rsqrt();
        let normalized = (x - mean) * scale;
        let h = dy * parameter(inputs[4], x, self.parameter_axis);
        Some(b.tuple(&[(h - row_mean(h) - normalized * row_mean(h * normalized)) * scale, normalized]))
    }
}

operator! {
    /// The half of the gradient that reduces along columns. Gives `(dgamma, dbeta)`.
    LayerNormBetaGammaBackprop = "layer_norm_beta_gamma_backprop"("dy, res_for_gamma") { parameter_axis: Axis = Axis::LAST }
}

impl Operator for LayerNormBetaGammaBackprop {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let column_sum = |value: Val<'g>| value.sum(0..self.parameter_axis.index(), false);
        Some(b.tuple(&[column_sum(inputs[0] * inputs[1]), column_sum(inputs[0])]))
    }
}

operator! {
    /// `x / sqrt(mean(x²) + epsilon)`, with no scale of its own.
    RmsNorm = "rms_norm"("x") { axis: Axis = Axis::LAST, epsilon: Real = Real(1e-6) }
}

impl RmsNorm {
    fn scale<'g>(&self, x: Val<'g>) -> Val<'g> {
        (x.square().mean(trailing(x, self.axis), true) + self.epsilon.0).rsqrt()
    }
}

impl Operator for RmsNorm {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(inputs[0] * self.scale(inputs[0]))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (x, dy) = (call.inputs[0], call.dy);
        let scale = self.scale(x);
        Some(vec![Some((dy - x * ((dy * x).mean(trailing(x, self.axis), true) * scale.square())) * scale)])
    }
}
