//! GELU and softmax.

use anfora_ir::ops;
use anfora_rewrite::Rule;

use super::single_axis;
use crate::built_in::callback;

/// `x * (gate + 1) / 2`, in the groupings that exporters write.
fn gated(gate: &str) -> String {
    format!(
        "gate = {gate}; twice = gate + 1;
         either(
            x * twice * 0.5, x * twice / 2, either(x * 0.5, x / 2) * twice,
            x * either(twice * 0.5, twice / 2, gate * 0.5 + 0.5)
         )"
    )
}

pub fn gelu() -> Vec<Rule> {
    let exact = gated("erf(either(x / 1.4142135623730951, x * 0.7071067811865476, x * 0.7071067811865475))");
    let approximate = gated(
        "tanh(either(
            0.7978845608028654 * (x + either(0.044715 * (x * x * x), 0.044715 * x * x * x)),
            x * 0.7978845608028654 * (1 + either(0.044715 * x * x, 0.044715 * (x * x)))
        ))",
    );
    // In half floats, the written form rounds nine times, and its gradient twice as often.
    let rule = |name: &str, pattern: &str, tanh: bool| {
        callback(name, pattern, move |m| {
            Some(m["x"].widened().apply(ops::Gelu { tanh }).cast(m.root.dtype()))
        })
        .across_roundings()
    };
    vec![rule("recognise_gelu_erf", &exact, false), rule("recognise_gelu_tanh", &approximate, true)]
}

/// The composites subtract the largest element first, so they stay finite where the written form overflows.
pub fn softmax() -> Vec<Rule> {
    let quotient = "e = exp(x); total = sum(e, axes=axes, keep=true); either(e / total, e * (1 / total))";
    let shifted = "shifted = x - amax(x, axes=axes, keep=true);
                   either(softmax(shifted, axis=axis), log_softmax(shifted, axis=axis))";
    vec![
        callback("recognise_softmax", quotient, |m| Some(m["x"].softmax(single_axis(m)?))).finite(),
        callback("recognise_log_softmax", "x - log(sum(exp(x), axes=axes, keep=true))", |m| {
            Some(m["x"].log_softmax(single_axis(m)?))
        })
        .finite(),
        callback("log_of_softmax", "log(softmax(x, axis=axes))", |m| {
            Some(m["x"].log_softmax(single_axis(m)?))
        })
        .finite(),
        // PyTorch's exporter writes attention so.
        callback("recognise_masked_softmax", "p = softmax(x, axis=axis); select(ne(p, p), 0, p)", |m| {
            Some(m["x"].apply(anfora_ir::ops::Softmax { axis: m.attribute("axis")?, zero_if_masked: true }))
        })
        .finite(),
        callback("drop_softmax_shift", shifted, |m| {
            (single_axis(m)? == m.attribute("axis")?).then(|| m["x"].apply(m.root.data().op.clone()))
        }),
    ]
}
