//! Normalisation and attention.

use anfora_ir::ops::{Attention, BatchNorm, Dropout, LayerNorm, RmsNorm, with_grouped_heads};
use anfora_ir::{Axis, DType, Dim, Real, Val};

use super::AtenTable;
use super::create::dropout;
use super::shape::repeat_each;
use crate::call::AtenCall;

pub const TABLE: AtenTable = &[
    ("layer_norm native_layer_norm", |c| {
        let (x, axis) = (c.number(0), normalized_axis(c));
        let (gamma, beta) = affine(c, &x.shape()[axis.index()..]);
        let normalized = c
            .b
            .apply(LayerNorm { axis, parameter_axis: axis, epsilon: Real(c.real("eps")) }, &[x, gamma, beta]);
        with_statistics(c, normalized.get(0), normalized.get(1), normalized.get(2))
    }),
    ("rms_norm", |c| {
        let unset = if c.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let y = c
            .number(0)
            .apply(RmsNorm { axis: normalized_axis(c), epsilon: Real(c.constant("eps").unwrap_or(unset)) });
        if c.has("weight") { y * c.number("weight") } else { y }
    }),
    ("batch_norm native_batch_norm _native_batch_norm_legit", |c| batch_norm(c, c.flag("training"))),
    ("_native_batch_norm_legit_no_training _batch_norm_no_update", |c| batch_norm(c, false)),
    ("_batch_norm_with_update", |c| batch_norm(c, true)),
    ("group_norm native_group_norm", |c| {
        let (x, groups) = (c.number(0), if c.has("group") { c.dim("group") } else { c.dim("num_groups") });
        let ([y, mean, variance], (gamma, beta)) =
            (x.group_norm(&groups, c.real("eps")), affine(c, &[x.dim(1)]));
        c.b.tuple(&[y * gamma.per_channel(x) + beta.per_channel(x), mean, (variance + c.real("eps")).rsqrt()])
    }),
    ("instance_norm", instance_norm),
    ("_weight_norm", |c| {
        let v = c.number(0);
        let axes = (0..v.rank()).filter(|&axis| c.int("dim") == -1 || axis != c.axis("dim"));
        v * (c.number(1) / v.square().sum(axes, true).sqrt())
    }),
    ("scaled_dot_product_attention", attention),
];

fn normalized_axis(c: &AtenCall<'_, '_>) -> Axis {
    c.stored(0).rank().saturating_sub(c.list("normalized_shape").len()).into()
}

/// The scale and the shift, either of which may be absent.
fn affine<'g>(c: &AtenCall<'_, 'g>, shape: &[Dim]) -> (Val<'g>, Val<'g>) {
    let or = |key, absent: i32| {
        if c.has(key) { c.number(key).reshape(shape) } else { c.b.full(c.dtype(), shape, absent) }
    };
    (or("weight", 1), or("bias", 0))
}

/// The native forms also give the mean and the scale, which have no gradient, or empty tensors.
fn with_statistics<'g>(c: &AtenCall<'_, 'g>, y: Val<'g>, mean: Val<'g>, variance: Val<'g>) -> Val<'g> {
    let statistics = [mean, (variance + c.real("eps")).rsqrt()].into_iter().map(Some).chain([None]);
    let more = c.results[1..].iter().zip(statistics).map(|(ty, statistic)| match statistic {
        Some(statistic) if ty.count() != 0 => statistic.stop_gradient(),
        _ => c.b.full(ty.dtype, &ty.shape, 0),
    });
    c.b.tuple(&[y].into_iter().chain(more).collect::<Vec<_>>())
}

fn batch_norm<'g>(c: &AtenCall<'_, 'g>, training: bool) -> Val<'g> {
    let (x, epsilon) = (c.number(0), c.real("eps"));
    let (gamma, beta) = affine(c, &[x.dim(1)]);
    if !training {
        let (mean, variance) = (c.number("running_mean"), c.number("running_var"));
        return with_statistics(
            c,
            x.normalize_channels([gamma, beta, mean, variance], epsilon),
            mean,
            variance,
        );
    }
    let normalized = c.b.apply(BatchNorm { epsilon: Real(epsilon) }, &[x, gamma, beta]);
    track(c, normalized.get(1), normalized.get(2), &(x.tensor_type().count() / x.dim(1)));
    with_statistics(c, normalized.get(0), normalized.get(1), normalized.get(2))
}

/// Moves the running statistics, if there are any, toward those of `count` elements.
fn track<'g>(c: &AtenCall<'_, 'g>, mean: Val<'g>, variance: Val<'g>, count: &Dim) {
    let count = c.b.size(mean.dtype(), count);
    for (key, statistic) in [("running_mean", mean), ("running_var", variance * (count / (count - 1)))] {
        if c.has(key) {
            c.overwrite(key, c.number(key) + (statistic - c.number(key)) * c.number("momentum"));
        }
    }
}

/// PyTorch's own parts merge the examples with the channels, which would move channels that lie last.
fn instance_norm<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    if !c.flag("use_input_stats") {
        return batch_norm(c, false);
    }
    let x = c.number(0);
    let ([y, mean, variance], (gamma, beta)) =
        (x.group_norm(&x.dim(1), c.real("eps")), affine(c, &[x.dim(1)]));
    track(c, mean.mean([0], false), variance.mean([0], false), &x.shape()[2..].iter().product());
    y * gamma.per_channel(x) + beta.per_channel(x)
}

fn attention<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    // The operator takes half floats as they are, and beside them a mask of either width.
    let dtype = c.results[0].dtype;
    let fitted = |mask: Val<'g>| {
        if [DType::Bool, dtype].contains(&mask.dtype()) { mask } else { mask.cast(c.dtype()) }
    };
    let mask = c.has("attn_mask").then(|| fitted(c.stored("attn_mask")));
    let mut operands: Vec<_> = (0..3).map(|at| c.stored(at).cast(dtype)).chain(mask).collect();
    let op =
        Attention { scale: c.constant("scale").map(Real), causal: c.flag("is_causal"), zero_if_masked: true };
    let attend = |x: &[Val<'g>]| match c.literal("dropout_p") {
        Some(0.0) => c.b.apply(op.clone(), x),
        Some(ratio) => {
            let (key, site) = c.random_site();
            op.with_dropout(x, Some((&Dropout { ratio: Real(ratio), site }, key)))
        }
        None => dropout(c, op.probabilities(x[0], x[1], x.get(3).copied()), "dropout_p")
            .matmul(x[2].cast(c.dtype())),
    };
    if !c.flag("enable_gqa") {
        return attend(&operands);
    }
    if operands[1].dim(-3) != operands[2].dim(-3) {
        let heads = operands[0].dim(-3);
        operands[1..3].iter_mut().for_each(|x| *x = repeat_each(*x, x.axis(-3), &heads / &x.dim(-3)));
    }
    with_grouped_heads(&operands, attend)
}
