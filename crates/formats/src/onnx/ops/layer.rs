//! Normalisation and dropout.

use anfora_ir::{Axis, DType, Dim, Real, Val, ops};

use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};
use crate::{Statistics, lower};

pub const TABLE: OnnxTable = &[
    ("BatchNormalization", batch_norm),
    ("Dropout", dropout),
    ("GroupNormalization", |n| group_norm(n, &n.required_int("num_groups")?.into())),
    ("InstanceNormalization", |n| group_norm(n, &n.x()?.dim(1))),
    ("LayerNormalization", layer_norm),
    ("LpNormalization", |n| {
        let (x, axes) = (n.x()?, [n.axis(-1)]);
        let norm = match n.int("p").unwrap_or(2) {
            1 => x.abs().sum(axes, true),
            2 => x.square().sum(axes, true).sqrt(),
            _ => return Err("`p` must be 1 or 2".into()),
        };
        Ok(x / norm.equal(0).select(1, norm))
    }),
    ("MeanVarianceNormalization", |n| {
        let (x, named) = (n.x()?, n.ints("axes").unwrap_or(&[0, 2, 3]));
        let axes = if named.is_empty() { (0..x.rank() as i64).collect() } else { named.to_vec() };
        let wide = x.widened();
        let centered = wide - wide.mean(axes.clone(), true);
        Ok((centered / (centered.square().mean(axes, true).sqrt() + n.real("epsilon", 1e-9))).cast(x.dtype()))
    }),
    ("RMSNormalization", |n| {
        let (x, scale) = (n.x()?, n.input(1)?);
        let op = ops::RmsNorm { axis: Axis(n.axis(-1)), epsilon: epsilon(n) };
        Ok(x.cast(stash_type(n, x)?).apply(op).cast(scale.dtype()) * scale)
    }),
];

fn epsilon(n: &OnnxCall<'_, '_>) -> Real {
    Real(n.real("epsilon", 1e-5_f32.into()))
}

/// The type in which a norm's statistics are computed: at least what the node asks for.
fn stash_type(n: &OnnxCall<'_, '_>, x: Val<'_>) -> Fallible<DType> {
    Ok(n.dtype("stash_type")?.unwrap_or(DType::F32).computed_as().max(x.dtype()))
}

/// In training mode, running statistics that are weights take their new values.
fn batch_norm<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, epsilon, momentum) = (n.x()?, epsilon(n), n.real("momentum", 0.9));
    ensure!(n.flag("spatial", true), "it supports only statistics for each channel");
    let dtype = x.dtype().computed_as();
    let [gamma, beta, mean, variance] =
        [n.input(1)?, n.input(2)?, n.input(3)?, n.input(4)?].map(|x| x.cast(dtype));
    // Before opset 14, the outputs tell the mode.
    let is_training =
        if n.opset < 14 { (1..5).any(|at| n.wants_output(at)) } else { n.flag("training_mode", false) };
    if n.statistics() == Statistics::Running || n.statistics() == Statistics::AsStated && !is_training {
        let y = x.cast(dtype).normalize_channels([gamma, beta, mean, variance], epsilon.0).cast(x.dtype());
        return Ok(if is_training { n.b.tuple(&[y, n.input(3)?, n.input(4)?, mean, variance]) } else { y });
    }
    let norm = n.b.apply(ops::BatchNorm { epsilon }, &[x.cast(dtype), gamma, beta]);
    // ONNX's training mode averages the biased variance. Without that mode, PyTorch's way is followed.
    let count = n.b.size(dtype, &x.tensor_type().replace_axis(1, &[]).count());
    let spread = if is_training { norm.get(2) } else { norm.get(2) * (count / (count - 1).max(1)) };
    let mut results = vec![norm.get(0).cast(x.dtype())];
    for (at, old, new) in [(3, mean, norm.get(1)), (4, variance, spread)] {
        let moved = (old * momentum + new * (1.0 - momentum)).cast(n.input(at)?.dtype());
        n.place(at).filter(|place| place.is_weight()).map(|place| place.assign(moved));
        results.push(moved);
    }
    results.extend([norm.get(1), norm.get(2)].into_iter().filter(|_| n.opset < 14));
    Ok(n.b.tuple(&results))
}

fn group_norm<'g>(n: &OnnxCall<'_, 'g>, groups: &Dim) -> Fallible<Val<'g>> {
    let x = n.x()?;
    let normalized = x.cast(stash_type(n, x)?).group_norm(groups, epsilon(n).0)[0].cast(x.dtype());
    // Before opset 21, the scale and the shift have an element for each group.
    let spread =
        |each: Val<'g>| each.unsqueeze(1).broadcast(&[each.dim(0), x.dim(1) / each.dim(0)]).per_channel(x);
    Ok(normalized * spread(n.input(1)?) + spread(n.input(2)?))
}

fn layer_norm<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, scale, epsilon) = (n.x()?, n.input(1)?, epsilon(n));
    let (axis, dtype) = (x.axis(n.axis(-1)), stash_type(n, x)?);
    let shift = n.optional(2).unwrap_or_else(|| n.b.scalar(dtype, 0));
    let first = axis.min(x.rank().saturating_sub(scale.rank().max(shift.rank())));
    let [scale, shift] = [scale, shift].map(|value| value.cast(dtype).broadcast(&x.shape()[first..]));
    let op = ops::LayerNorm { axis: axis.into(), parameter_axis: first.into(), epsilon };
    let norm = n.b.apply(op, &[x.cast(dtype), scale, shift]);
    let stashed = n.dtype("stash_type")?.unwrap_or(DType::F32);
    let (mean, inverse_deviation) = (norm.get(1), (norm.get(2) + epsilon.0).rsqrt());
    Ok(n.b.tuple(&[norm.get(0).cast(x.dtype()), mean.cast(stashed), inverse_deviation.cast(stashed)]))
}

fn dropout<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    n.ignore(&["ratio", "seed"]);
    let (x, _) = (n.x()?, n.place(1));
    let is_training = n.given(2, OnnxCall::integer)?.is_some_and(|mode| mode != 0);
    let ratio = if is_training { n.given(1, OnnxCall::number)?.unwrap_or(0.5) } else { 0.0 };
    let mask_type = if n.opset < 10 { x.dtype() } else { DType::Bool };
    if ratio == 0.0 {
        return Ok(n.b.tuple(&[x, n.b.full(mask_type, &x.shape(), true)]));
    }
    let key = lower::random_key(n.b);
    let drop = |x| n.b.apply(ops::Dropout { ratio: Real(ratio), site: 0 }, &[x, key]);
    Ok(n.b.tuple(&[drop(x), drop(x.full_like(1)).not_equal(0)]))
}
