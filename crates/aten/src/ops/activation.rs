//! Activation functions, with PyTorch's gradients at their corners.

use anfora_ir::ops::{Gelu, Silu, Softmax};
use anfora_ir::{Operand, Unary, Val};

use super::Table;
use crate::call::{Call, with_an_axis};

pub const TABLE: Table = &[
    ("relu", |c| c.number(0).relu()),
    ("sigmoid", |c| c.number(0).sigmoid()),
    ("silu", |c| c.number(0).apply(Silu {})),
    ("gelu", |c| c.number(0).apply(Gelu { tanh: c.text("approximate") == "tanh" })),
    ("mish", |c| c.number(0).mish()),
    ("log_sigmoid", |c| -(-c.number(0)).softplus()),
    ("softplus", |c| {
        let (x, scaled) = (c.number(0), c.scaled(c.number(0), "beta"));
        scaled.greater(c.number("threshold")).select(x, scaled.softplus() / c.number("beta"))
    }),
    ("leaky_relu", |c| c.number(0).leaky_relu(c.number("negative_slope"))),
    ("_prelu_kernel", |c| c.number(0).leaky_relu(c.number(1))),
    ("elu", |c| c.scaled(elu(c, c.scaled(c.number(0), "input_scale")), "scale")),
    ("celu", |c| elu(c, c.number(0) / c.number("alpha"))),
    ("threshold", |c| c.number(0).at_most(c.number("threshold")).select(c.number("value"), c.number(0))),
    ("hardtanh", |c| saturate(c.number(0), c.number("min_val"), c.number("max_val"))),
    ("relu6", |c| saturate(c.number(0), 0, 6)),
    ("hardsigmoid", |c| hard_sigmoid(c.number(0))),
    ("hardswish", |c| c.number(0) * hard_sigmoid(c.number(0))),
    ("softmax _softmax", |c| with_an_axis(c.number(0)).softmax(c.axis("dim"))),
    ("_safe_softmax", |c| {
        with_an_axis(c.number(0)).apply(Softmax { axis: c.axis("dim").into(), zero_if_masked: true })
    }),
    ("log_softmax _log_softmax", |c| with_an_axis(c.number(0)).log_softmax(c.axis("dim"))),
];

/// The exponential never sees a positive `exponent`, whose overflow would spoil the gradient.
fn elu<'g>(c: &Call<'_, 'g>, exponent: Val<'g>) -> Val<'g> {
    let is_positive = c.number(0).greater(0);
    is_positive.select(c.number(0), c.scaled(is_positive.select(0, exponent).apply(Unary::Expm1), "alpha"))
}

/// A clamp that has no gradient at its bounds.
fn saturate<'g>(x: Val<'g>, low: impl Operand<'g> + Copy, high: impl Operand<'g> + Copy) -> Val<'g> {
    x.at_least(high).select(high, x.at_most(low).select(low, x))
}

fn hard_sigmoid(x: Val<'_>) -> Val<'_> {
    (saturate(x, -3, 3) + 3) * (1.0 / 6.0)
}
