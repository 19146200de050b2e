//! Functions applied element by element.

use std::f64::consts::LN_2;

use anfora_ir::{Binary, DType, Unary, Val, ops};

use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};
use crate::known::KnownTensor;
use crate::onnx::call::unsupported;
use crate::onnx::narrow::{self, Narrow, UINT64, unsigned_quotient};

pub const TABLE: OnnxTable = &[
    ("Abs", |n| Ok(n.x()?.abs())),
    ("Acos", |n| n.x().map(|x| cosine_of_arcsine(x).binary(Binary::Atan2, x))),
    ("Acosh", |n| n.x().map(|x| ((x * 0.5 + 0.5).sqrt() + (x * 0.5 - 0.5).sqrt()).log() * 2)),
    ("Add", |n| binary(n, Binary::Add)),
    ("And", |n| binary(n, Binary::And)),
    ("Asin", |n| n.x().map(|x| x.binary(Binary::Atan2, cosine_of_arcsine(x)))),
    ("Asinh", |n| n.x().map(asinh)),
    ("Atan", |n| Ok(n.x()?.binary(Binary::Atan2, 1))),
    ("Atanh", |n| n.x().map(|x| (x.log1p() - (-x).log1p()) * 0.5)),
    ("BitShift", shift),
    ("BitwiseAnd", |n| binary(n, Binary::And)),
    ("BitwiseNot", |n| Ok(!n.x()?)),
    ("BitwiseOr", |n| binary(n, Binary::Or)),
    ("BitwiseXor", |n| binary(n, Binary::Xor)),
    ("Ceil", |n| Ok(n.x()?.apply(Unary::Ceil))),
    ("Celu", |n| Ok((n.x()? / n.real("alpha", 1.0)).elu(1.0) * n.real("alpha", 1.0))),
    ("Clip", clip),
    ("Cos", |n| Ok(n.x()?.cos())),
    ("Cosh", |n| n.x().map(|x| half_expm1(x) + half_expm1(-x) + 1)),
    ("Div", |n| {
        let (x, divisor, narrow) = (n.x()?, n.input(1)?, common_narrow(n)?);
        Ok(wrapped(
            n,
            if narrow == Some(UINT64) { unsigned_quotient(x, divisor) } else { x / divisor },
            narrow,
        ))
    }),
    ("Elu", |n| Ok(n.x()?.elu(n.real("alpha", 1.0)))),
    ("Equal", |n| binary(n, Binary::Eq)),
    ("Erf", |n| Ok(n.x()?.erf())),
    ("Exp", |n| Ok(n.x()?.exp())),
    ("Expm1", |n| Ok(n.x()?.apply(Unary::Expm1))),
    ("Floor", |n| Ok(n.x()?.floor())),
    ("GeGLU", |n| Ok(gelu(n)? * n.input(1)?)),
    ("Gelu", gelu),
    ("Greater", |n| Ok(n.x()?.greater(n.input(1)?))),
    ("GreaterOrEqual", |n| Ok(n.x()?.at_least(n.input(1)?))),
    ("HardSigmoid", |n| Ok((n.x()? * n.real("alpha", 0.2) + n.real("beta", 0.5)).clamp(0, 1))),
    ("HardSwish", |n| n.x().map(Val::hard_swish)),
    ("IsInf", |n| {
        let x = n.x()?;
        let detects = |name, value: f64| x.equal(value) & n.b.scalar(DType::Bool, n.flag(name, true));
        Ok(detects("detect_positive", f64::INFINITY) | detects("detect_negative", f64::NEG_INFINITY))
    }),
    ("IsNaN", |n| n.x().map(|x| x.not_equal(x))),
    ("LeakyRelu", |n| Ok(n.x()?.leaky_relu(n.real("alpha", 0.01)))),
    ("Less", |n| binary(n, Binary::Lt)),
    ("LessOrEqual", |n| binary(n, Binary::Le)),
    ("Log", |n| Ok(n.x()?.log())),
    ("Log1p", |n| Ok(n.x()?.log1p())),
    ("Max", |n| variadic(n, Binary::Max)),
    ("Mean", |n| Ok(variadic(n, Binary::Add)? / n.input_count() as f64)),
    ("Min", |n| variadic(n, Binary::Min)),
    ("Mish", |n| n.x().map(Val::mish)),
    ("Mod", modulo),
    ("Mul", |n| binary(n, Binary::Mul)),
    ("Neg", |n| Ok(-n.x()?)),
    ("Not", |n| Ok(!n.x()?)),
    ("Or", |n| binary(n, Binary::Or)),
    ("Pow", power),
    ("PRelu", |n| Ok(n.x()?.leaky_relu(n.input(1)?))),
    ("Reciprocal", |n| Ok(1.0 / n.x()?)),
    ("Relu", |n| Ok(n.x()?.relu())),
    ("Round", |n| Ok(n.x()?.apply(Unary::Round))),
    ("Selu", |n| {
        let (alpha, gamma) =
            (n.real("alpha", 1.673_263_192_176_818_8), n.real("gamma", 1.050_701_022_148_132_3));
        Ok(n.x()?.elu(alpha) * gamma)
    }),
    ("Shrink", |n| {
        let (x, bound, bias) = (n.x()?, n.real("lambd", 0.5), n.real("bias", 0.0));
        Ok(x.less(-bound).select(x + bias, x.greater(bound).select(x - bias, 0)))
    }),
    ("Sigmoid", |n| Ok(n.x()?.sigmoid())),
    ("Sign", |n| n.x().map(|x| x.equal(x).select(x.sign(), x))),
    ("Sin", |n| Ok(n.x()?.sin())),
    ("Sinh", |n| n.x().map(|x| half_expm1(x) - half_expm1(-x))),
    ("Softplus", |n| Ok(n.x()?.softplus())),
    ("Softsign", |n| n.x().map(Val::softsign)),
    ("Sqrt", |n| Ok(n.x()?.sqrt())),
    ("Sub", |n| binary(n, Binary::Sub)),
    ("Sum", |n| variadic(n, Binary::Add)),
    ("SwiGLU", |n| Ok(swish(n)? * n.input(1)?)),
    ("Swish", swish),
    ("Tan", |n| n.x().map(|x| x.sin() / x.cos())),
    ("Tanh", |n| Ok(n.x()?.tanh())),
    ("ThresholdedRelu", |n| n.x().map(|x| x.greater(n.real("alpha", 1.0)).select(x, 0))),
    ("Where", |n| Ok(n.x()?.select(n.input(1)?, n.input(2)?))),
    ("Xor", |n| binary(n, Binary::Xor)),
];

fn binary<'g>(n: &OnnxCall<'_, 'g>, function: Binary) -> Fallible<Val<'g>> {
    Ok(n.x()?.binary(function, n.input(1)?))
}

fn common_narrow(n: &OnnxCall<'_, '_>) -> Fallible<Option<Narrow>> {
    ensure!(n.narrow(0) == n.narrow(1), "its inputs must have the same element type");
    Ok(n.narrow(0))
}

fn wrapped<'g>(n: &OnnxCall<'_, 'g>, x: Val<'g>, narrow: Option<Narrow>) -> Val<'g> {
    narrow.map_or(x, |ty| n.tagged(ty.wrap(x), narrow))
}

fn variadic<'g>(n: &OnnxCall<'_, 'g>, function: Binary) -> Fallible<Val<'g>> {
    Ok(n.inputs_from(1)?.into_iter().fold(n.x()?, |total, x| total.binary(function, x)))
}

fn gelu<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    match n.text("approximate", "none") {
        form @ ("none" | "tanh") => Ok(n.x()?.apply(ops::Gelu { tanh: form == "tanh" })),
        other => Err(unsupported("approximate", other)),
    }
}

fn swish<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    n.x().map(|x| x * (x * n.real("alpha", 1.0)).sigmoid())
}

/// A shift to the right keeps the sign, and one by a count outside the type's width leaves only that.
fn shift<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, count, narrow) = (n.x()?, n.input(1)?, common_narrow(n)?);
    let width = narrow.map_or(8 * x.dtype().size() as i64, |ty| ty.bits.into());
    let within = |shifted: Val<'g>| (count.at_least(0) & count.less(width)).select(shifted, 0);
    let shifted = match n.text("direction", "") {
        "LEFT" => within(x << count),
        "RIGHT" if narrow == Some(UINT64) => within(x >> count),
        "RIGHT" => x.less(0).select(!within(!x >> count), within(x >> count)),
        other => return Err(unsupported("direction", other)),
    };
    Ok(wrapped(n, shifted, narrow))
}

fn cosine_of_arcsine(x: Val<'_>) -> Val<'_> {
    ((1.0 - x) * (x + 1)).sqrt()
}

/// Taken on the positive side, where nothing cancels.
fn asinh<'g>(x: Val<'g>) -> Val<'g> {
    let with_sign = |value: Val<'g>| x.less(0).select(-value, value);
    let size = with_sign(x);
    // From there on, the 1 under the root is lost to rounding, and the square may overflow.
    let is_large = size.greater(1e8);
    let (small, large) = (is_large.select(0, size), is_large.select(size, 1));
    let near = (small + small.square() / ((small.square() + 1).sqrt() + 1)).log1p();
    with_sign(is_large.select(large.log() + LN_2, near))
}

/// `(exp(x) - 1) / 2`, which is finite for a while after `exp(x)` has overflowed.
fn half_expm1(x: Val<'_>) -> Val<'_> {
    let root = (x * 0.5).apply(Unary::Expm1);
    root * (root * 0.5 + 1)
}

fn clip<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let x = n.x()?;
    let bound = |name, at, widest: f64| {
        let attribute = n.b.scalar(x.dtype(), n.real(name, widest));
        n.optional(at).map_or(attribute, |bound| bound.reshape(&[]))
    };
    Ok(x.clamp(bound("min", 1, f64::NEG_INFINITY), bound("max", 2, f64::INFINITY)))
}

/// With `fmod` the result has the sign of the dividend, and without it that of the divisor.
fn modulo<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, divisor, narrow) = (n.x()?, n.input(1)?, common_narrow(n)?);
    let rest = x % divisor;
    let rest = match n.flag("fmod", false) {
        _ if narrow == Some(UINT64) => {
            divisor.equal(0).select(0, x - unsigned_quotient(x, divisor) * divisor)
        }
        true => rest,
        // Sizes are too small to overflow, and in this form they fold.
        false if matches!(n.known(0), Some(KnownTensor::Sizes(..))) => (rest + divisor) % divisor,
        false => (rest.not_equal(0) & (rest.less(0) ^ divisor.less(0))).select(rest + divisor, rest),
    };
    Ok(n.tagged(rest, narrow))
}

fn power<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, exponent) = (n.x()?, n.input(1)?);
    let exponent_as = |dtype| narrow::convert(exponent, n.narrow(1), (dtype, None));
    if x.dtype().is_float() {
        return Ok(x.pow(exponent_as(x.dtype())));
    }
    let whole = whole_power(x, exponent_as(DType::I64));
    if !exponent.dtype().is_float() {
        return Ok(whole);
    }
    let real = x.cast(DType::F64).pow(exponent_as(DType::F64));
    // A whole root must not fall just short of itself before it is truncated.
    let nearest = real.apply(Unary::Round);
    let real = (nearest - real).at_most(nearest * (4.0 * f64::EPSILON)).select(nearest, real);
    Ok(exponent.floor().equal(exponent).select(whole, real.cast(x.dtype())))
}

/// By squaring, which is exact where floats are not. Only -1, 0 and 1 have a 64th power that fits.
fn whole_power<'g>(x: Val<'g>, exponent: Val<'g>) -> Val<'g> {
    let size = exponent.abs();
    let size = size.less(64).select(size, size % 2 + 62);
    let (power, _) = (0..6).fold((x.full_like(1), x), |(power, square), bit| {
        ((size / (1 << bit) % 2).equal(1).select(power * square, power), square * square)
    });
    (exponent.less(0) & x.abs().not_equal(1)).select(0, power)
}
