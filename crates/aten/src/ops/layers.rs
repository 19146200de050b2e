//! Normalisation and attention.

use anfora_ir::ops::{Attention, BatchNorm, LayerNorm, RmsNorm, Softmax};
use anfora_ir::{Axis, DType, Dim, Real, Val};

use super::Table;
use super::create::dropout;
use super::shape::repeat_each;
use crate::call::Call;

pub const TABLE: Table = &[
    ("layer_norm native_layer_norm", |c| {
        let (x, axis) = (c.number(0), normalized_axis(c));
        let (gamma, beta) = affine(c, &x.shape()[axis.index()..]);
        let normalized = c
            .b
            .apply(LayerNorm { axis, parameter_axis: axis, epsilon: Real(c.real("eps")) }, &[x, gamma, beta]);
        // PyTorch gives the statistics no gradient.
        let [mean, variance] = [1, 2].map(|at| normalized.get(at).stop_gradient());
        c.b.tuple(&[normalized.get(0), mean, (variance + c.real("eps")).rsqrt()])
    }),
    ("rms_norm", |c| {
        let unset = if c.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let y = c
            .number(0)
            .apply(RmsNorm { axis: normalized_axis(c), epsilon: Real(c.constant("eps").unwrap_or(unset)) });
        if c.has("weight") { y * c.number("weight") } else { y }
    }),
    ("batch_norm", batch_norm),
    ("group_norm", |c| {
        let (x, groups) = (c.number(0), c.dim("num_groups"));
        let rows = x.reshape(&[x.dim(0), groups.clone(), x.shape()[1..].iter().product::<Dim>() / groups]);
        let [ones, zeros] = [1, 0].map(|value| c.b.full(x.dtype(), &[rows.dim(2)], value));
        let op = LayerNorm { axis: Axis::LAST, parameter_axis: Axis::LAST, epsilon: Real(c.real("eps")) };
        let (gamma, beta) = affine(c, &[x.dim(1)]);
        c.b.apply(op, &[rows, ones, zeros]).get(0).reshape(&x.shape()) * gamma.per_channel(x)
            + beta.per_channel(x)
    }),
    ("_weight_norm", |c| {
        let v = c.number(0);
        let axes = (0..v.rank()).filter(|&axis| c.int("dim") == -1 || axis != c.axis("dim"));
        v * (c.number(1) / v.square().sum(axes, true).sqrt())
    }),
    ("scaled_dot_product_attention", attention),
];

fn normalized_axis(c: &Call<'_, '_>) -> Axis {
    c.stored(0).rank().saturating_sub(c.list("normalized_shape").len()).into()
}

/// The scale and the shift, either of which may be absent.
fn affine<'g>(c: &Call<'_, 'g>, shape: &[Dim]) -> (Val<'g>, Val<'g>) {
    let or = |key, absent: i32| {
        if c.has(key) { c.number(key).reshape(shape) } else { c.b.full(c.dtype(), shape, absent) }
    };
    (or("weight", 1), or("bias", 0))
}

fn batch_norm<'g>(c: &Call<'_, 'g>) -> Val<'g> {
    let (x, epsilon) = (c.number(0), c.real("eps"));
    let (gamma, beta) = affine(c, &[x.dim(1)]);
    if !c.flag("training") {
        let scale = gamma * (c.number("running_var") + epsilon).rsqrt();
        return (x - c.number("running_mean").per_channel(x)) * scale.per_channel(x) + beta.per_channel(x);
    }
    let normalized = c.b.apply(BatchNorm { epsilon: Real(epsilon) }, &[x, gamma, beta]);
    let count = c.b.size(x.dtype(), &(x.tensor_type().count() / x.dim(1)));
    let unbiased = normalized.get(2) * (count / (count - 1));
    for (key, statistic) in [("running_mean", normalized.get(1)), ("running_var", unbiased)] {
        if c.has(key) {
            c.overwrite(key, c.number(key) + (statistic - c.number(key)) * c.number("momentum"));
        }
    }
    normalized.get(0)
}

fn attention<'g>(c: &Call<'_, 'g>) -> Val<'g> {
    let [query, key, value] = [0, 1, 2].map(|at| c.number(at));
    let share_heads = |x: Val<'g>| match c.flag("enable_gqa") && x.dim(-3) != query.dim(-3) {
        true => repeat_each(x, x.axis(-3), query.dim(-3) / x.dim(-3)),
        false => x,
    };
    let (key, value) = (share_heads(key), share_heads(value));
    let mask = c
        .optional("attn_mask")
        .map(|mask| if mask.dtype() == DType::Bool { mask } else { mask.cast(c.dtype()) });
    let (scale, causal) = (c.constant("scale"), c.flag("is_causal"));
    if c.real("dropout_p") == 0.0 {
        let operands: Vec<_> = [query, key, value].into_iter().chain(mask).collect();
        return c.b.apply(Attention { scale: scale.map(Real), causal, zero_if_masked: true }, &operands);
    }
    let scale = scale
        .map_or_else(|| c.b.size(c.dtype(), &query.dim(-1)).rsqrt(), |scale| c.b.scalar(c.dtype(), scale));
    let scores = query.matmul(key.t()) * scale;
    let earlier =
        causal.then(|| scores.coordinates(-1, DType::I32).at_most(scores.coordinates(-2, DType::I32)));
    let hidden = c.b.scalar(c.dtype(), f64::NEG_INFINITY);
    let scores = mask.into_iter().chain(earlier).fold(scores, |scores, mask| {
        scores + if mask.dtype() == DType::Bool { mask.select(0, hidden) } else { mask }
    });
    dropout(c, scores.apply(Softmax { axis: Axis::LAST, zero_if_masked: true }), c.real("dropout_p"))
        .matmul(value)
}
