//! Normalisation of each channel by the statistics of the batch.

use crate::operator::operator;
use crate::{Backward, Builder, Dim, Gradients, Operator, Real, Val};

/// Every axis but the channels'.
fn pooled_axes(x: Val<'_>) -> Vec<usize> {
    (0..x.rank()).filter(|&axis| axis != 1).collect()
}

operator! {
    /// Gives `(y, mean, variance)` for `x` of shape `[batch, channel, spatial...]`. Gamma, beta and the
    /// statistics have one element for each channel, and the variance is the biased one.
    BatchNorm = "batch_norm"("x, gamma, beta") { epsilon: Real = Real(1e-5) }
}

impl BatchNorm {
    /// The results, given the statistics and `x` less its mean.
    pub fn normalised<'g>(
        &self,
        inputs: &[Val<'g>],
        centered: Val<'g>,
        mean: Val<'g>,
        variance: Val<'g>,
    ) -> Val<'g> {
        let (x, scale) = (inputs[0], inputs[1] * (variance + self.epsilon.0).rsqrt());
        x.builder().tuple(&[centered * scale.per_channel(x) + inputs[2].per_channel(x), mean, variance])
    }
}

impl Operator for BatchNorm {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, gamma, beta) = (inputs[0], inputs[1], inputs[2]);
        let expected = x.tensor_type().with_shape([x.dim(1)]);
        if !expected.may_equal(&gamma.tensor_type()) || !expected.may_equal(&beta.tensor_type()) {
            return Some(b.fail(format!("gamma and beta must be {expected}")));
        }
        let mean = x.mean_of_channels();
        let centered = x - mean.per_channel(x);
        Some(self.normalised(inputs, centered, mean, centered.square().mean_of_channels()))
    }

    /// Written so that one sweep finds the two sums, and a second `dx`.
    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (x, gamma, axes) = (call.inputs[0], call.inputs[1], pooled_axes(call.inputs[0]));
        let count = call.b.size(x.dtype(), &axes.iter().map(|&axis| x.dim(axis)).product());
        let centered = x - call.y.get(1).per_channel(x);
        let scale = (call.y.get(2) + self.epsilon.0).rsqrt();
        let dy = call.dy_item(0).unwrap_or_else(|| x.zeros_like());
        let dbeta = dy.sum(axes.clone(), false);
        let dgamma = (dy * centered).sum(axes, false) * scale;
        let dx = call.of(0, || {
            let plus = |total: Val<'g>, part: Option<Val<'g>>| part.map_or(total, |part| total + part);
            let gain = gamma * scale;
            let shift = plus(-(dbeta * gain), call.dy_item(1)) / count;
            let slope =
                plus(-(dgamma * gain * scale), call.dy_item(2).map(|dvariance| dvariance * 2)) / count;
            dy * gain.per_channel(x) + (centered * slope.per_channel(x) + shift.per_channel(x))
        });
        Some(vec![dx, Some(dgamma), Some(dbeta)])
    }
}

impl Val<'_> {
    pub fn mean_of_channels(self) -> Self {
        self.mean(pooled_axes(self), false)
    }

    /// This vector, shaped to broadcast along the second axis of `x`.
    pub fn per_channel(self, x: Self) -> Self {
        let ones = (2..x.rank()).map(|_| Dim::ONE);
        self.reshape(&[self.tensor_type().count()].into_iter().chain(ones).collect::<Vec<_>>())
    }
}
