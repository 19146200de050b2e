//! Matmuls, normalisation, softmax and losses, and their gradients.

use anfora_ir::{Axis, Real, Val, ops};

use super::{MindirCall, MindirTable, pullback, pullbacks};
use crate::error::{Fallible, ensure};
use crate::lower;
use crate::mindir::call::At;

pub const TABLE: MindirTable = &[
    ("BatchNorm", batch_norm),
    ("BatchNormGrad", batch_norm_gradient),
    ("BCEWithLogitsLoss", |n| binary_cross_entropy(n, n.x()?, 1)),
    ("BiasAdd", |n| {
        channels_first(n, n.either(2, "format"))?;
        n.inputs().map(|[x, bias]| x + bias.per_channel(x))
    }),
    ("BiasAddGrad", |n| {
        channels_first(n, n.either(1, "format"))?;
        n.x().map(|dy| dy.sum((0..dy.rank()).filter(|&axis| axis != 1), false))
    }),
    ("BinaryCrossEntropyWithLogitsBackward", |n| {
        let loss = |logits| binary_cross_entropy(n, logits, 2).unwrap_or_else(|why| n.b.fail(why));
        n.inputs().map(|[dy, logits]| pullback(logits, dy, loss))
    }),
    ("Dropout", |n| {
        let (x, ratio) = (n.x()?, Real(1.0 - n.real(n.either(1, "keep_prob"))?));
        n.ignore([2, 3]);
        let key = lower::random_key(n.b);
        let drop = |x| n.b.apply(ops::Dropout { ratio, site: 0 }, &[x, key]);
        Ok(n.b.tuple(&[drop(x), drop(x.full_like(1)).sign()]))
    }),
    ("DropoutGrad", |n| Ok(n.x()? * n.input(1)? / n.real(n.either(2, "keep_prob"))?)),
    ("GroupNorm", |n| {
        let (x, groups, epsilon) = (n.x()?, n.int(1)?, n.real(4)?);
        let [y, mean, variance] = x.group_norm(&groups.into(), epsilon);
        let y = y * n.input(2)?.per_channel(x) + n.input(3)?.per_channel(x);
        Ok(n.b.tuple(&[y, mean, (variance + epsilon).rsqrt()]))
    }),
    ("GroupNormGrad", group_norm_gradient),
    ("LayerNorm", |n| {
        let (axis, parameter_axis) = norm_axes(n, 3)?;
        let epsilon = Real(n.real(n.either(5, "epsilon"))?);
        Ok(n.b.apply(ops::LayerNorm { axis, parameter_axis, epsilon }, &n.inputs::<3>()?))
    }),
    ("LayerNormGrad", |n| {
        let (axis, parameter_axis) = norm_axes(n, 5)?;
        let epsilon = Real(n.given("epsilon", MindirCall::real)?.unwrap_or(1e-7));
        Ok(n.b.apply(ops::LayerNormGrad { axis, parameter_axis, epsilon }, &n.inputs::<5>()?))
    }),
    ("LogSoftmax", |n| Ok(n.x()?.log_softmax(n.int(n.either(1, "axis"))?))),
    ("LogSoftmaxGrad", |n| {
        let ([y, dy], axis) = (n.inputs()?, n.int(n.either(2, "axis"))?);
        Ok(dy - y.exp() * dy.sum([axis], true))
    }),
    ("MatMul BatchMatMul", |n| {
        let operand = |at: usize, name| {
            n.input(at).and_then(|x| Ok(if n.flag(n.either(at + 2, name))? { x.t() } else { x }))
        };
        Ok(operand(0, "transpose_a")?.matmul(operand(1, "transpose_b")?))
    }),
    ("MatMulExt BatchMatMulExt", |n| n.inputs().map(|[a, b]| a.matmul(b))),
    ("Softmax", |n| Ok(n.x()?.softmax(n.int(n.either(1, "axis"))?))),
    ("SoftmaxBackward", |n| Ok(n.b.apply(ops::SoftmaxGrad { axis: Axis(n.int(2)?) }, &n.inputs::<2>()?))),
    ("SoftmaxCrossEntropyWithLogits", |n| {
        let [logits, targets] = n.inputs()?;
        Ok(n.b.tuple(&[-(logits.log_softmax(-1) * targets).sum([-1], false), logits.softmax(-1) - targets]))
    }),
    ("SparseSoftmaxCrossEntropyWithLogits", |n| {
        let [logits, labels] = n.inputs()?;
        let loss = |logits| n.b.apply(ops::CrossEntropy { ignore: None }, &[logits, labels]).mean_all();
        Ok(if n.flag("is_grad")? {
            pullback(logits, n.b.scalar(logits.dtype(), 1), loss)
        } else {
            loss(logits)
        })
    }),
];

pub fn channels_first(n: &MindirCall<'_, '_>, format: At) -> Fallible<()> {
    n.choice(format, &["NCHW"]).map(drop)
}

fn norm_axes(n: &MindirCall<'_, '_>, first: usize) -> Fallible<(Axis, Axis)> {
    Ok((
        Axis(n.int(n.either(first, "begin_norm_axis"))?),
        Axis(n.int(n.either(first + 1, "begin_params_axis"))?),
    ))
}

/// Gives `(y, gamma, beta, mean, variance)`. In training, it also moves the running statistics.
fn batch_norm<'g>(n: &MindirCall<'_, 'g>) -> Fallible<Val<'g>> {
    let [x, gamma, beta, mean, variance] = n.inputs()?;
    let (epsilon, momentum) = (n.real(n.either(6, "epsilon"))?, n.real(n.either(7, "momentum"))?);
    channels_first(n, n.either(8, "format"))?;
    [3, 4].into_iter().try_for_each(|at| n.freeze(at))?;
    if !n.flag(n.either(5, "is_training"))? || n.statistics() == crate::Statistics::Running {
        let y = x.normalize_channels([gamma, beta, mean, variance], epsilon);
        return Ok(n.b.tuple(&[y, gamma, beta, mean, variance]));
    }
    let norm = n.b.apply(ops::BatchNorm { epsilon: Real(epsilon) }, &[x, gamma, beta]);
    let count = n.b.size(x.dtype(), &(x.tensor_type().count() / x.dim(1)));
    let unbiased = norm.get(2) * (count / (count - 1).max(1));
    for (at, old, new) in [(3, mean, norm.get(1)), (4, variance, unbiased)] {
        n.place(at)?.assign(old + (new - old) * momentum);
    }
    Ok(n.b.tuple(&[norm.get(0), gamma, beta, norm.get(1), norm.get(2)]))
}

fn batch_norm_gradient<'g>(n: &MindirCall<'_, 'g>) -> Fallible<Val<'g>> {
    let [dy, x, gamma, mean, variance, _] = n.inputs()?;
    let (is_training, epsilon) = (n.flag(n.either(6, "is_training"))?, n.real(n.either(7, "epsilon"))?);
    channels_first(n, n.either(8, "format"))?;
    Ok(n.b.tuple(&pullbacks([x, gamma, gamma.zeros_like()], dy, |[x, gamma, beta]| match is_training {
        true => n.b.apply(ops::BatchNorm { epsilon: Real(epsilon) }, &[x, gamma, beta]).get(0),
        false => x.normalize_channels([gamma, beta, mean, variance], epsilon),
    })))
}

/// The node has no epsilon, so this works from the saved statistics.
fn group_norm_gradient<'g>(n: &MindirCall<'_, 'g>) -> Fallible<Val<'g>> {
    let [dy, x, mean, scale, gamma] = n.inputs()?;
    n.ignore(5..9);
    let grouped = |x: Val<'g>| x.reshape(&[x.dim(0), mean.dim(1), (-1).into()]);
    let normalized = (grouped(x) - mean.unsqueeze(2)) * scale.unsqueeze(2);
    let h = grouped(dy * gamma.per_channel(x));
    let dx = (h - h.mean([2], true) - normalized * (h * normalized).mean([2], true)) * scale.unsqueeze(2);
    let channel_sum = |x: Val<'g>| x.sum((0..x.rank()).filter(|&axis| axis != 1), false);
    Ok(n.b.tuple(&[
        dx.reshape(&x.shape()),
        channel_sum(dy * normalized.reshape(&x.shape())),
        channel_sum(dy),
    ]))
}

/// The operands from `first` on are the targets, two optional weights and the reduction.
fn binary_cross_entropy<'g>(n: &MindirCall<'_, 'g>, logits: Val<'g>, first: usize) -> Fallible<Val<'g>> {
    let mut losses = n.b.apply(ops::BinaryCrossEntropy {}, &[logits, n.input(first)?]);
    ensure!(n.given(first + 2, MindirCall::input)?.is_none(), "`pos_weight` is not supported");
    if let Some(weight) = n.given(first + 1, MindirCall::input)? {
        losses = losses * weight;
    }
    Ok(match n.choice(n.either(first + 3, "reduction"), &["sum", "mean", "none"])? {
        "sum" => losses.sum_all(),
        "mean" => losses.mean_all(),
        _ => losses,
    })
}
