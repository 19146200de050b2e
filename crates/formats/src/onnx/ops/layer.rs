//! Products, normalisation and dropout.

use anfora_ir::{Axis, DType, Real, Val, ops};

use super::{Call, Table};
use crate::error::{Outcome, ensure};
use crate::lower;

pub const TABLE: Table = &[
    ("Dropout", dropout),
    ("Gemm", gemm),
    ("LayerNormalization", layer_norm),
    ("MatMul", |n| Ok(n.x()?.matmul(n.input(1)?))),
    ("RMSNormalization", |n| {
        let (x, scale) = (n.x()?, n.input(1)?);
        let op = ops::RmsNorm { axis: Axis(n.axis(-1)), epsilon: epsilon(n) };
        Ok(x.cast(stash_type(n, x)?).apply(op).cast(scale.dtype()) * scale)
    }),
];

fn epsilon(n: &Call<'_, '_>) -> Real {
    Real(n.real("epsilon", 1e-5_f32.into()))
}

/// The type in which a norm's statistics are computed: at least what the node asks for.
fn stash_type(n: &Call<'_, '_>, x: Val<'_>) -> Outcome<DType> {
    Ok(n.dtype("stash_type")?.unwrap_or(DType::F32).computed_as().max(x.dtype()))
}

fn gemm<'g>(n: &Call<'_, 'g>) -> Outcome<Val<'g>> {
    let matrix = |at, name| {
        let x = n.input(at)?;
        ensure!(x.rank() == 2, "its input {} must be a matrix, but is {}", at + 1, x.ty());
        Ok(if n.flag(name, false) { x.t() } else { x })
    };
    let scaled = |x: Val<'g>, factor: f64| if factor == 1.0 { x } else { x * factor };
    let product = scaled(matrix(0, "transA")?.matmul(matrix(1, "transB")?), n.real("alpha", 1.0));
    let beta = n.real("beta", 1.0);
    Ok(n.optional(2).filter(|_| beta != 0.0).map_or(product, |bias| product + scaled(bias, beta)))
}

fn layer_norm<'g>(n: &Call<'_, 'g>) -> Outcome<Val<'g>> {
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

fn dropout<'g>(n: &Call<'_, 'g>) -> Outcome<Val<'g>> {
    n.ignore(&["ratio", "seed"]);
    let (x, _) = (n.x()?, n.place(1));
    let is_training = n.given(2, Call::integer)?.is_some_and(|mode| mode != 0);
    let ratio = if is_training { n.given(1, Call::number)?.unwrap_or(0.5) } else { 0.0 };
    let mask_type = if n.opset < 10 { x.dtype() } else { DType::Bool };
    if ratio == 0.0 {
        return Ok(n.b.tuple(&[x, n.b.full(mask_type, &x.shape(), true)]));
    }
    let key = lower::random_key(n.b);
    let drop = |x| n.b.apply(ops::Dropout { ratio: Real(ratio), site: 0 }, &[x, key]);
    Ok(n.b.tuple(&[drop(x), drop(x.full_like(1)).not_equal(0)]))
}
