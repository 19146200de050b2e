//! Activation functions, with PyTorch's gradients at their corners.

use anfora_ir::ops::{Gelu, Silu, Softmax};

use super::AtenTable;
use crate::call::with_an_axis;

pub const TABLE: AtenTable = &[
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
    ("elu", |c| c.scaled(c.number(0).elu_of(c.scaled(c.number(0), "input_scale"), c.real("alpha")), "scale")),
    ("celu", |c| c.number(0).elu_of(c.number(0) / c.number("alpha"), c.real("alpha"))),
    ("threshold", |c| c.number(0).at_most(c.number("threshold")).select(c.number("value"), c.number(0))),
    ("hardtanh", |c| c.number(0).saturate(c.number("min_val"), c.number("max_val"))),
    ("relu6", |c| c.number(0).saturate(0, 6)),
    ("hardsigmoid", |c| c.number(0).hard_sigmoid()),
    ("hardswish", |c| c.number(0).hard_swish()),
    ("softmax _softmax", |c| with_an_axis(c.number(0)).softmax(c.axis("dim"))),
    ("_safe_softmax", |c| {
        with_an_axis(c.number(0)).apply(Softmax { axis: c.axis("dim").into(), zero_if_masked: true })
    }),
    ("log_softmax _log_softmax", |c| with_an_axis(c.number(0)).log_softmax(c.axis("dim"))),
];
