//! Element-wise arithmetic, comparisons and logic, with PyTorch's promotion of types.

use std::f64::consts::{LN_2, LN_10};

use anfora_ir::{Binary, DType, Unary, Val};

use super::AtenTable;
use crate::autograd::with_slopes;
use crate::call::{AtenCall, AtenValue};

pub const TABLE: AtenTable = &[
    ("add", |c| c.number(0) + c.scaled(c.number(1), "alpha")),
    ("sub", |c| c.number(0) - c.scaled(c.number(1), "alpha")),
    ("rsub", |c| c.number(1) - c.scaled(c.number(0), "alpha")),
    ("mul", |c| c.number(0) * c.number(1)),
    ("div true_divide", |c| match c.text("rounding_mode") {
        "floor" => floor_divide(flat(c.number(0)), flat(c.number(1))),
        "trunc" => rounded(flat(c.number(0)) / flat(c.number(1)), Unary::Trunc),
        _ => c.number(0) / c.number(1),
    }),
    ("floor_divide", |c| floor_divide(c.number(0), c.number(1))),
    ("remainder", |c| remainder(c.number(0), c.number(1))),
    ("fmod", |c| c.number(0) % c.number(1)),
    ("pow", power),
    ("square", |c| c.number(0).square()),
    ("reciprocal", |c| 1.0 / c.number(0)),
    ("addcmul", |c| c.number(0) + c.scaled(c.number(1), "value") * c.number(2)),
    ("addcdiv", |c| c.number(0) + c.scaled(c.number(1), "value") / c.number(2)),
    ("lerp", |c| {
        let (start, end, weight) = (c.number(0), c.number(1), c.number(2));
        weight.abs().less(0.5).select(start + weight * (end - start), end - (end - start) * (1.0 - weight))
    }),
    ("copysign", |c| sign_bit(c.number(1)).select(-c.number(0).abs(), c.number(0).abs())),
    ("neg", |c| -c.number(0)),
    ("abs", |c| c.number(0).abs()),
    ("sign sgn", |c| c.number(0).sign()),
    ("floor", |c| rounded(c.number(0), Unary::Floor)),
    ("ceil", |c| rounded(c.number(0), Unary::Ceil)),
    ("trunc", |c| rounded(c.number(0), Unary::Trunc)),
    ("round", |c| {
        match c.constant("decimals").map(|decimals| (decimals < 0.0, 10_f64.powf(decimals.abs()))) {
            Some((false, scale)) => rounded(c.number(0) * scale, Unary::Round) / scale,
            Some((true, scale)) => rounded(c.number(0) / scale, Unary::Round) * scale,
            None => rounded(c.number(0), Unary::Round),
        }
    }),
    ("frac", |c| c.number(0) - rounded(c.number(0), Unary::Trunc)),
    ("sqrt", |c| c.number(0).sqrt()),
    ("rsqrt", |c| c.number(0).rsqrt()),
    ("exp", |c| c.number(0).exp()),
    ("exp2", |c| c.b.scalar(c.dtype(), 2).pow(c.number(0))),
    ("expm1", |c| c.number(0).apply(Unary::Expm1)),
    ("log", |c| c.number(0).log()),
    ("log2", |c| c.operand(0, DType::F64).log() / LN_2),
    ("log10", |c| c.operand(0, DType::F64).log() / LN_10),
    ("log1p", |c| c.number(0).log1p()),
    ("logaddexp", |c| log_add_exp(c.number(0), c.number(1))),
    ("erf", |c| c.number(0).erf()),
    ("erfc", |c| 1.0 - c.operand(0, DType::F64).erf()),
    ("sin", |c| c.number(0).sin()),
    ("cos", |c| c.number(0).cos()),
    ("tan", |c| c.number(0).sin() / c.number(0).cos()),
    ("asin", |c| arcsine(c.number(0))),
    ("acos", |c| arccosine(c.number(0))),
    ("atan", |c| c.number(0).binary(Binary::Atan2, 1)),
    ("atan2", |c| atan2(c.number(0), c.number(1))),
    ("hypot", |c| (c.operand(0, DType::F64).square() + c.operand(1, DType::F64).square()).sqrt()),
    ("sinh", |c| (c.number(0).apply(Unary::Expm1) - (-c.number(0)).apply(Unary::Expm1)) * 0.5),
    ("cosh", |c| (c.number(0).exp() + (-c.number(0)).exp()) * 0.5),
    ("tanh", |c| c.number(0).tanh()),
    ("asinh", |c| {
        let x = c.operand(0, DType::F64);
        let sign = x.less(0).select(-1, c.b.scalar(DType::F64, 1));
        let root = (x.square() + 1).sqrt();
        with_slopes(sign * (sign * x + x.square() / (root + 1)).log1p(), &[(x, 1.0 / root)])
    }),
    ("acosh", |c| {
        let x = c.operand(0, DType::F64);
        let root = (x.square() - 1).sqrt();
        with_slopes((x + root).log(), &[(x, 1.0 / root)])
    }),
    ("atanh", |c| (c.number(0).log1p() - (-c.number(0)).log1p()) * 0.5),
    ("eq", |c| compare(c, Val::equal)),
    ("ne", |c| compare(c, Val::not_equal)),
    ("lt", |c| compare(c, Val::less)),
    ("le", |c| compare(c, Val::at_most)),
    ("gt", |c| compare(c, Val::greater)),
    ("ge", |c| compare(c, Val::at_least)),
    ("isnan", |c| is_nan(c.tensor(0))),
    ("isinf", |c| c.operand(0, float_for(c.tensor(0))).abs().equal(f64::INFINITY)),
    ("isfinite", |c| c.operand(0, float_for(c.tensor(0))).abs().less(f64::INFINITY)),
    ("signbit", |c| sign_bit(c.operand(0, float_for(c.tensor(0))))),
    ("logical_not", |c| !c.operand(0, DType::Bool)),
    ("logical_and", |c| c.operand(0, DType::Bool) & c.operand(1, DType::Bool)),
    ("logical_or", |c| c.operand(0, DType::Bool) | c.operand(1, DType::Bool)),
    ("logical_xor", |c| c.operand(0, DType::Bool) ^ c.operand(1, DType::Bool)),
    ("bitwise_not", |c| !own_type(c, 0)),
    ("bitwise_and __and__ __iand__", |c| own_type(c, 0) & own_type(c, 1)),
    ("bitwise_or __or__ __ior__", |c| own_type(c, 0) | own_type(c, 1)),
    ("bitwise_xor __xor__ __ixor__", |c| own_type(c, 0) ^ own_type(c, 1)),
    ("bitwise_left_shift __lshift__ __ilshift__", |c| shift(c, c.number(0), Binary::ShiftLeft)),
    ("bitwise_right_shift __rshift__ __irshift__", |c| {
        let x = c.number(0);
        x.less(0).select(!shift(c, !x, Binary::ShiftRight), shift(c, x, Binary::ShiftRight))
    }),
    ("where", |c| c.operand(0, DType::Bool).select(own_type(c, 1), own_type(c, 2))),
    ("masked_fill", |c| c.operand(1, DType::Bool).select(own_type(c, 2), own_type(c, 0))),
];

/// An operand in the result's very type.
fn own_type<'g>(c: &AtenCall<'_, 'g>, position: usize) -> Val<'g> {
    c.operand(position, c.results[0].dtype)
}

fn float_for(x: Val<'_>) -> DType {
    if x.dtype().is_float() { x.dtype() } else { DType::F32 }
}

pub(super) fn is_nan(x: Val<'_>) -> Val<'_> {
    x.not_equal(x)
}

fn sign_bit(x: Val<'_>) -> Val<'_> {
    x.less(0) | (1.0 / x).less(0)
}

pub fn log_add_exp<'g>(a: Val<'g>, b: Val<'g>) -> Val<'g> {
    a.max(b) + (-a.equal(b).select(0, a - b).abs()).exp().log1p()
}

fn rounded(x: Val<'_>, how: Unary) -> Val<'_> {
    if x.dtype().is_float() { x.apply(how) } else { x }
}

/// An operand whose gradient is zero, even where the result is not finite.
fn flat(x: Val<'_>) -> Val<'_> {
    if x.dtype().is_float() { x.stop_gradient() } else { x }
}

/// At the origin, the gradient is zero.
pub fn atan2<'g>(y: Val<'g>, x: Val<'g>) -> Val<'g> {
    let at_origin = y.equal(0) & x.equal(0);
    let angle = y.binary(Binary::Atan2, at_origin.select(1, x));
    at_origin.select(y.binary(Binary::Atan2, x).stop_gradient(), angle)
}

fn arcsine(x: Val<'_>) -> Val<'_> {
    let cosine = ((1.0 - x) * (x + 1)).sqrt();
    with_slopes(x.binary(Binary::Atan2, cosine), &[(x, 1.0 / cosine)])
}

fn arccosine(x: Val<'_>) -> Val<'_> {
    let sine = ((1.0 - x) * (x + 1)).sqrt();
    with_slopes(sine.binary(Binary::Atan2, x), &[(x, -1.0 / sine)])
}

/// Whether the truncated quotient that leaves `rest` lies above the floored one.
fn overshoots<'g>(rest: Val<'g>, divisor: Val<'g>) -> Val<'g> {
    rest.not_equal(0) & (rest.less(0) ^ divisor.less(0))
}

fn remainder<'g>(a: Val<'g>, b: Val<'g>) -> Val<'g> {
    let rest = a % b;
    overshoots(rest, b).select(rest + b, rest)
}

/// As in Python, it agrees with the remainder even where the quotient rounds up to a whole number.
fn floor_divide<'g>(a: Val<'g>, b: Val<'g>) -> Val<'g> {
    let rest = a % b;
    let step = overshoots(rest, b).cast(a.dtype());
    if !a.dtype().is_float() {
        return a / b - step;
    }
    b.equal(0).select(a / b, (a - rest) / b - step).apply(Unary::Round)
}

fn power<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let x = c.number(0);
    match c.literal(1) {
        Some(1.0) => x,
        Some(2.0) => x.square(),
        Some(3.0) => x.square() * x,
        _ if !x.dtype().is_float() => integer_power(x, c.number(1)),
        Some(0.5) => x.sqrt(),
        Some(-0.5) => x.rsqrt(),
        Some(-1.0) => 1.0 / x,
        Some(-2.0) => 1.0 / x.square(),
        _ => x.pow(c.number(1)),
    }
}

/// Exact for every power that does not overflow.
fn integer_power<'g>(base: Val<'g>, exponent: Val<'g>) -> Val<'g> {
    let (mut result, mut square) = (base.builder().scalar(base.dtype(), 1), base);
    for bit in 0..6 {
        result = (exponent & (1 << bit)).equal(0).select(result, result * square);
        square = square.square();
    }
    let vanishes = exponent.less(0) & base.abs().not_equal(1) | exponent.greater(0) & base.equal(0);
    vanishes.select(0, result)
}

/// A count beyond the width of the type shifts every bit out.
fn shift<'g>(c: &AtenCall<'_, 'g>, x: Val<'g>, how: Binary) -> Val<'g> {
    let count = c.number(1);
    (count.less(0) | count.at_least(8 * c.dtype().size() as i64)).select(0, x.binary(how, count))
}

/// The type of the highest kind among the operands. Within a kind, a tensor with axes outranks one
/// without, and that a Python number.
fn promoted(operands: [&AtenValue<'_, '_>; 2]) -> DType {
    let standing = |operand: &AtenValue<'_, '_>| {
        let (weight, dtype) = match operand {
            AtenValue::Tensor(x) => (1 + usize::from(x.rank() > 0), x.dtype()),
            AtenValue::Real(_) => (0, DType::F32),
            AtenValue::Int(_) => (0, DType::I64),
            _ => (0, DType::Bool),
        };
        (dtype.is_float(), dtype.is_integer(), weight, dtype)
    };
    match operands.map(standing) {
        [(.., x, DType::F16), (.., y, DType::BF16)] | [(.., x, DType::BF16), (.., y, DType::F16)]
            if x == y =>
        {
            DType::F32
        }
        [a, b] => a.max(b).3,
    }
}

fn compare<'g>(c: &AtenCall<'_, 'g>, how: fn(Val<'g>, Val<'g>) -> Val<'g>) -> Val<'g> {
    let dtype = promoted([c.kind_of(0), c.kind_of(1)]);
    let wide = if dtype == DType::Bool { DType::I32 } else { dtype.computed_as() };
    how(c.operand(0, dtype).cast(wide), c.operand(1, dtype).cast(wide))
}
