//! Functions applied element by element, and their gradients.

use anfora_ir::{Binary, DType, Op, Unary, Val, ops};

use super::{MindirCall, MindirTable, pullback, pullbacks};
use crate::error::{Fallible, ensure};

pub const TABLE: MindirTable = &[
    ("Abs", |n| n.x().map(Val::abs)),
    ("AbsGrad", |n| n.inputs().map(|[x, dy]| dy * x.sign())),
    ("Add AddV2 ScalarAdd", |n| binary(n, Binary::Add)),
    ("AddExt AddScalar", |n| scaled(n, Binary::Add)),
    ("AddN", |n| {
        n.x()?.items().into_iter().reduce(|total, x| total + x).ok_or_else(|| "it adds nothing".into())
    }),
    ("Cast", |n| Ok(n.x()?.cast(n.dtype(1)?))),
    ("Ceil", |n| Ok(n.x()?.apply(Unary::Ceil))),
    ("ClampScalar ClampTensor", |n| {
        let x = n.x()?;
        let bound = |at: usize, widest: f64| -> Fallible<_> {
            Ok(n.given(at, MindirCall::input)?
                .map_or(n.b.scalar(x.dtype(), widest), |bound| bound.cast(x.dtype())))
        };
        Ok(x.clamp(bound(1, f64::NEG_INFINITY)?, bound(2, f64::INFINITY)?))
    }),
    ("Cos", |n| n.x().map(Val::cos)),
    ("Div Divs RealDiv", |n| {
        let [x, divisor] = n.inputs().map(promoted)?;
        ensure!(x.dtype().is_float(), "it is supported only for floats");
        Ok(x / divisor)
    }),
    ("Elu", |n| Ok(n.x()?.elu(n.real(n.either(1, "alpha"))?))),
    ("EluGrad", |n| n.inputs().map(|[dy, y]| y.less(0).select(dy * (y + 1), dy))),
    ("Equal ScalarEq", |n| binary(n, Binary::Eq)),
    ("Erf", |n| n.x().map(Val::erf)),
    ("Exp", |n| n.x().map(Val::exp)),
    ("Expm1", |n| Ok(n.x()?.apply(Unary::Expm1))),
    ("Floor", |n| n.x().map(Val::floor)),
    ("GeLU", |n| Ok(n.x()?.apply(ops::Gelu { tanh: true }))),
    ("GeLUGrad", |n| n.inputs().map(|[dy, x, _]| n.b.apply(ops::GeluGrad { tanh: true }, &[dy, x]))),
    ("Greater ScalarGt", |n| n.inputs().map(promoted).map(|[x, y]| x.greater(y))),
    ("GreaterEqual ScalarGe", |n| n.inputs().map(promoted).map(|[x, y]| x.at_least(y))),
    ("HSigmoid", |n| n.x().map(Val::hard_sigmoid)),
    ("HSigmoidGrad", |n| gradient(n, Val::hard_sigmoid)),
    ("HSwish", |n| n.x().map(Val::hard_swish)),
    ("HSwishGrad", |n| gradient(n, Val::hard_swish)),
    ("Less ScalarLt", |n| binary(n, Binary::Lt)),
    ("LessEqual ScalarLe", |n| binary(n, Binary::Le)),
    ("Log", |n| n.x().map(Val::log)),
    ("Log1p", |n| n.x().map(Val::log1p)),
    ("LogicalAnd", |n| n.inputs().map(|[x, y]| x.cast(DType::Bool) & y.cast(DType::Bool))),
    ("LogicalNot", |n| Ok(!n.x()?.cast(DType::Bool))),
    ("LogicalOr", |n| n.inputs().map(|[x, y]| x.cast(DType::Bool) | y.cast(DType::Bool))),
    ("MaskedFill", |n| n.inputs().map(|[x, mask, value]| mask.select(value.cast(x.dtype()), x))),
    ("Maximum", |n| binary(n, Binary::Max)),
    ("Minimum", |n| binary(n, Binary::Min)),
    ("Mish", |n| n.x().map(Val::mish)),
    ("Mul Muls ScalarMul", |n| binary(n, Binary::Mul)),
    ("Neg", |n| Ok(-n.x()?)),
    ("NotEqual", |n| binary(n, Binary::Ne)),
    ("Pow PowTensorScalar PowScalarTensor", |n| binary(n, Binary::Pow)),
    ("PReLU", |n| n.inputs().map(parametric_relu)),
    ("PReLUGrad", |n| {
        n.inputs().map(|[dy, x, slope]| n.b.tuple(&pullbacks([x, slope], dy, parametric_relu)))
    }),
    ("Reciprocal", |n| Ok(1.0 / n.x()?)),
    ("ReciprocalGrad", |n| n.inputs().map(|[y, dy]| -dy * y.square())),
    ("ReLU", |n| n.x().map(Val::relu)),
    ("ReluGrad", |n| n.inputs().map(|[dy, y]| y.greater(0).select(dy, 0))),
    ("ReLU6", |n| Ok(n.x()?.relu().clamp(0, 6))),
    ("ReLU6Grad", |n| n.inputs().map(|[dy, x]| (x.greater(0) & x.at_most(6)).select(dy, 0))),
    ("Rsqrt", |n| n.x().map(Val::rsqrt)),
    ("RsqrtGrad", |n| n.inputs().map(|[y, dy]| dy * y.square() * y * -0.5)),
    ("Select", |n| {
        let [if_true, if_false] = promoted([n.input(1)?, n.input(2)?]);
        Ok(n.x()?.select(if_true, if_false))
    }),
    ("SeLU", |n| n.x().map(Val::selu)),
    ("Sigmoid", |n| n.x().map(Val::sigmoid)),
    ("SigmoidGrad", |n| n.inputs().map(|[y, dy]| dy * (y * (1.0 - y)))),
    ("Sign", |n| n.x().map(Val::sign)),
    ("SiLU", |n| Ok(n.x()?.apply(ops::Silu {}))),
    ("SiLUGrad", |n| gradient(n, |x| x.apply(ops::Silu {}))),
    ("Sin", |n| n.x().map(Val::sin)),
    ("Softplus", |n| n.x().map(Val::softplus)),
    ("SoftplusGrad", |n| gradient(n, Val::softplus)),
    ("Softsign", |n| n.x().map(Val::softsign)),
    ("Sqrt", |n| n.x().map(Val::sqrt)),
    ("SqrtGrad", |n| n.inputs().map(|[y, dy]| dy * 0.5 / y)),
    ("Square", |n| n.x().map(Val::square)),
    ("StopGradient", |n| n.x().map(Val::stop_gradient)),
    ("Sub ScalarSub", |n| binary(n, Binary::Sub)),
    ("SubExt SubScalar", |n| scaled(n, Binary::Sub)),
    ("Tanh", |n| n.x().map(Val::tanh)),
    ("TanhGrad", |n| n.inputs().map(|[y, dy]| dy * (1.0 - y.square()))),
    ("TensorMove Identity", |n| n.x()),
];

/// Both in the wider of their types. A plain number takes the type of a tensor of its kind.
fn promoted(pair: [Val<'_>; 2]) -> [Val<'_>; 2] {
    let is_number = |x: Val<'_>| matches!(x.data().op, Op::Literal(_));
    let dtype = match pair.map(|x| (x.dtype(), is_number(x))) {
        [(tensor, false), (number, true)] | [(number, true), (tensor, false)]
            if tensor.is_float() || tensor.is_integer() && number.is_integer() =>
        {
            return pair;
        }
        [(a, _), (b, _)] => a.max(b),
    };
    pair.map(|x| x.cast(dtype))
}

fn binary<'g>(n: &MindirCall<'_, 'g>, function: Binary) -> Fallible<Val<'g>> {
    n.inputs().map(promoted).map(|[x, y]| x.binary(function, y))
}

/// A function of `x` and `alpha · y`.
fn scaled<'g>(n: &MindirCall<'_, 'g>, function: Binary) -> Fallible<Val<'g>> {
    let ([x, y], alpha) = (n.inputs().map(promoted)?, n.input(2)?);
    Ok(x.binary(function, if n.real(2) == Ok(1.0) { y } else { y.cast(x.dtype()) * alpha }))
}

/// The operator that takes `(dy, x)` and gives the gradient of `forward(x)`.
fn gradient<'g>(n: &MindirCall<'_, 'g>, forward: fn(Val<'g>) -> Val<'g>) -> Fallible<Val<'g>> {
    n.inputs().map(|[dy, x]| pullback(x, dy, forward))
}

fn parametric_relu([x, slope]: [Val<'_>; 2]) -> Val<'_> {
    x.leaky_relu(slope.per_channel(x))
}
