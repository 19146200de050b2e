//! Tensors made from attributes and sizes.

use std::f64::consts::TAU;

use anfora_ir::{DType, Dim, Tensor, TensorType, Val, ops};

use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};
use crate::lower;
use crate::onnx::call::missing;

pub const TABLE: OnnxTable = &[
    ("Bernoulli", |n| {
        let chance = n.x()?;
        n.ignore(&["seed"]);
        let (shape, dtype) = (chance.shape().to_vec(), chance.dtype().computed_as());
        let draw = lower::random_key(n.b).apply(ops::RandomUniform { shape, site: 0, dtype });
        Ok(draw.less(chance.cast(dtype)).cast(n.dtype("dtype")?.unwrap_or(chance.dtype())))
    }),
    ("BlackmanWindow", |n| cosine_window(n, [0.42, 0.5, 0.08])),
    ("Constant", constant),
    ("ConstantOfShape", |n| {
        let (value, narrow) = n.tensor("value")?.unwrap_or_else(|| (n.b.scalar(DType::F32, 0), None));
        Ok(n.tagged(value.reshape(&[]).broadcast(&n.sizes(0)?), narrow))
    }),
    ("EyeLike", |n| {
        let x = n.x()?;
        let is_on = diagonal(x).equal(n.int("k").unwrap_or(0));
        Ok(is_on.cast(n.dtype("dtype")?.unwrap_or(x.dtype())))
    }),
    ("HammingWindow", |n| {
        let alpha = if n.opset < 29 { 25.0 / 46.0 } else { 0.54 };
        cosine_window(n, [n.real("alpha", alpha), n.real("beta", 1.0 - alpha), 0.0])
    }),
    ("HannWindow", |n| cosine_window(n, [0.5, 0.5, 0.0])),
    ("OneHot", one_hot),
    ("RandomNormal", normal),
    ("RandomNormalLike", normal),
    ("RandomUniform", uniform),
    ("RandomUniformLike", uniform),
    ("Range", range),
    ("Shape", |n| {
        let shape = n.x()?.shape();
        let rank = shape.len() as i64;
        let bound = |name, default| {
            let at = n.int(name).unwrap_or(default);
            (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize
        };
        let values = shape.get(bound("start", 0)..bound("end", rank)).unwrap_or_default().to_vec();
        Ok(n.b.apply(ops::Dims { values, dtype: DType::I64 }, &[]))
    }),
    ("Size", |n| Ok(n.b.size(DType::I64, &n.x()?.tensor_type().count()))),
    ("Trilu", |n| {
        let (x, k) = (n.x()?, n.optional(1).map_or(n.b.scalar(DType::I64, 0), |k| k.reshape(&[])));
        let is_kept = if n.flag("upper", true) { diagonal(x).at_least(k) } else { diagonal(x).at_most(k) };
        Ok(is_kept.select(x, n.b.scalar(x.dtype(), 0)))
    }),
];

/// How far above the main diagonal each element of a matrix lies.
fn diagonal(x: Val<'_>) -> Val<'_> {
    x.coordinates(-1, DType::I64) - x.coordinates(-2, DType::I64)
}

fn constant<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    if let Some((value, narrow)) = n.tensor("value")? {
        return Ok(n.tagged(value, narrow));
    }
    let values = [
        n.float("value_float").map(|value| Tensor::scalar(DType::F32, value)),
        n.int("value_int").map(|value| Tensor::scalar(DType::I64, value)),
        n.floats("value_floats").and_then(|values| Tensor::new(&[values.len()], values).ok()),
        n.ints("value_ints").and_then(|values| Tensor::new(&[values.len()], values).ok()),
    ];
    Ok(n.b.constant(values.into_iter().flatten().next().ok_or_else(|| missing("value"))?))
}

fn cosine_window<'g>(n: &OnnxCall<'_, 'g>, [constant, first, second]: [f64; 3]) -> Fallible<Val<'g>> {
    let size = n.size(0)?;
    let period = n.b.size(DType::F64, &(&size - i64::from(!n.flag("periodic", true))));
    let angle = n.b.iota(DType::F64, size) * TAU / period;
    let window = constant - angle.cos() * first + (angle * 2).cos() * second;
    Ok(window.cast(n.dtype("output_datatype")?.unwrap_or(DType::F32)))
}

/// `shape` applied to two draws from `[0, 1)`, of the node's shape and type. The model's seed decides them.
fn random<'g>(n: &OnnxCall<'_, 'g>, shape: impl FnOnce([Val<'g>; 2]) -> Val<'g>) -> Fallible<Val<'g>> {
    n.ignore(&["seed"]);
    let ty = match n.optional(0) {
        Some(like) => like.tensor_type(),
        None => TensorType::new(DType::F32, n.ints("shape").ok_or_else(|| missing("shape"))?),
    };
    let (dtype, key) = (n.dtype("dtype")?.unwrap_or(ty.dtype), lower::random_key(n.b));
    let draw =
        |site| key.apply(ops::RandomUniform { shape: ty.shape.to_vec(), site, dtype: dtype.computed_as() });
    Ok(shape([0, 1].map(draw)).cast(dtype))
}

fn uniform<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (low, high) = (n.real("low", 0.0), n.real("high", 1.0));
    random(n, |[draw, _]| draw * (high - low) + low)
}

fn normal<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (mean, scale) = (n.real("mean", 0.0), n.real("scale", 1.0));
    random(n, |[radius, angle]| ((-radius).log1p() * -2).sqrt() * (angle * TAU).cos() * scale + mean)
}

fn range<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (start, step) = (n.x()?.reshape(&[]), n.number(2)?);
    n.ignore(&["stash_type"]);
    ensure!(step != 0.0, "the step is zero");
    let count = match (n.size(0), n.size(1), n.integer(2)) {
        (Ok(first), Ok(limit), Ok(step)) => (first - limit) / step * -1,
        _ => Dim::from(((n.number(1)? - n.number(0)?) / step).ceil() as i64),
    };
    let dtype = start.dtype().computed_as();
    let steps = n.b.iota(dtype, count.maximum(0)) * n.b.scalar(dtype, step);
    Ok((steps + start.cast(dtype)).cast(start.dtype()))
}

fn one_hot<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (indices, depth, values, axis) = (n.x()?.cast(DType::I64), n.size(1)?, n.input(2)?, n.axis(-1));
    let wrapped = indices.less(0).select(indices + n.b.size(DType::I64, &depth), indices);
    let is_hot = wrapped.unsqueeze(-1).equal(n.b.iota(DType::I64, depth));
    Ok(is_hot.select(values.index(0, 1), values.index(0, 0)).move_axis(-1, axis))
}
