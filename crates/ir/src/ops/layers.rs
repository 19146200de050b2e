//! Layers that model files name, and that are a few other operators each.

use super::SumPool;
use crate::{Dim, Operand, Unary, Val};

impl<'g> Val<'g> {
    pub fn leaky_relu(self, slope: impl Operand<'g>) -> Self {
        self.greater(0).select(self, self * slope)
    }

    /// `x` where it is positive, and elsewhere `alpha · (exp(x) - 1)`.
    pub fn elu(self, alpha: f64) -> Self {
        self.elu_of(self, alpha)
    }

    /// The same with `exp(exponent)`. That is not taken where it is not used, as an overflow would spoil
    /// the gradient.
    pub fn elu_of(self, exponent: Self, alpha: f64) -> Self {
        let is_positive = self.greater(0);
        is_positive.select(self, is_positive.select(0, exponent).apply(Unary::Expm1) * alpha)
    }

    pub fn selu(self) -> Self {
        self.elu(1.673_263_242_354_377_2) * 1.050_700_987_355_480_5
    }

    /// A clamp that has no gradient at its bounds.
    pub fn saturate(self, low: impl Operand<'g> + Copy, high: impl Operand<'g> + Copy) -> Self {
        self.at_least(high).select(high, self.at_most(low).select(low, self))
    }

    pub fn hard_sigmoid(self) -> Self {
        (self.saturate(-3, 3) + 3) * (1.0 / 6.0)
    }

    pub fn hard_swish(self) -> Self {
        self * self.hard_sigmoid()
    }

    pub fn mish(self) -> Self {
        self * self.softplus().tanh()
    }

    pub fn softsign(self) -> Self {
        self / (self.abs() + 1)
    }

    /// Repeats this tensor `repeats[i]` times along each axis `i`.
    pub fn tile(self, repeats: &[Dim]) -> Self {
        repeats.iter().enumerate().filter(|(_, count)| **count != 1).fold(self, |x, (axis, count)| {
            let copies = x.tensor_type().replace_axis(axis, &[count.clone(), x.dim(axis)]);
            x.unsqueeze(axis).broadcast(&copies.shape).flatten(axis..axis + 2)
        })
    }

    /// Batch normalisation by statistics that are given: each operand has an element per channel.
    pub fn normalize_channels(self, [gamma, beta, mean, variance]: [Self; 4], epsilon: f64) -> Self {
        let scale = gamma * (variance + epsilon).rsqrt();
        (self - mean.per_channel(self)) * scale.per_channel(self) + beta.per_channel(self)
    }

    /// Normalises each of `groups` runs of channels in each example, with no scale or shift. Gives
    /// the result, and the means and variances as `[batch, groups]`.
    pub fn group_norm(self, groups: &Dim, epsilon: f64) -> [Self; 3] {
        let by_group = [self.dim(0), groups.clone(), self.dim(1) / groups];
        let by_channel: Vec<_> =
            (0..self.rank()).map(|axis| if axis < 2 { self.dim(axis) } else { Dim::ONE }).collect();
        // Going through each channel's own mean leaves the large array as it lies, with its channels first or last.
        let mean_of = |x: Self| x.mean(2..x.rank(), false).reshape(&by_group).mean([2], false);
        let spread = |statistic: Self| statistic.unsqueeze(2).broadcast(&by_group).reshape(&by_channel);
        let mean = mean_of(self);
        let centered = self - spread(mean);
        let variance = mean_of(centered.square());
        [centered * spread((variance + epsilon).rsqrt()), mean, variance]
    }

    /// The mean of each of `pool`'s windows. Of its padding, only `counted` is part of the divisor;
    /// an empty list means none of it.
    pub fn average_pool(self, pool: SumPool, counted: &[Dim]) -> Self {
        let (b, rank) = (self.builder(), pool.sizes.len());
        let counted = |at: usize| counted.get(at).cloned().unwrap_or(Dim::ZERO);
        let pads: Vec<_> = pool.pads.iter().enumerate().map(|(at, pad)| pad - counted(at)).collect();
        if pads.iter().all(|pad| *pad == 0) {
            let count = b.size(self.dtype(), &pool.sizes.iter().product());
            return self.apply(pool) / count;
        }
        let extents = (0..rank).map(|at| self.dim(at + 2) + counted(at) + counted(rank + at));
        let ones =
            b.full(self.dtype(), &[Dim::ONE, Dim::ONE].into_iter().chain(extents).collect::<Vec<_>>(), 1);
        self.apply(pool.clone()) / ones.apply(SumPool { pads, ..pool })
    }
}
