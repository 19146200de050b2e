//! Identities of element-wise operators.

use anfora_ir::{Binary, DType, Op, Scalar, Unary, Val};
use anfora_rewrite::{Rule, Site};

use super::views::unbroadcast;
use super::{number, operand_of};

/// `(a, b)`, and for a commutative operator also `(b, a)`.
fn orders<'g>(site: &Site<'_, 'g>) -> impl Iterator<Item = (Val<'g>, Val<'g>)> + use<'g> {
    let (a, b) = (site.inputs[0], site.inputs[1]);
    let commutes = matches!(site.op, Op::Binary(function) if function.is_commutative());
    [(a, b), (b, a)].into_iter().take(1 + usize::from(commutes))
}

fn widened<'g>(site: &Site<'_, 'g>, value: Val<'g>) -> Val<'g> {
    value.broadcast(&site.root.shape())
}

pub fn canonical() -> Vec<Rule> {
    let unary = Unary::ALL.iter().map(|function| function.name());
    let binary = Binary::ALL.iter().map(|function| function.name());
    let elementwise: Vec<_> = unary.chain(binary).chain(["select", "cast", "clamp"]).collect();
    vec![
        Rule::visitor("broadcast_last", &elementwise, broadcast_last),
        Rule::visitor(
            "drop_neutral",
            &["add", "sub", "mul", "div", "pow", "and", "or", "max", "min"],
            |site| {
                let Op::Binary(function) = site.op else { return None };
                let (x, _) = orders(site).find(|&(x, other)| {
                    number(other).is_some_and(|other| Some(other) == neutral(*function, x.dtype()))
                })?;
                Some(widened(site, x))
            },
        ),
        Rule::visitor("whole_power", &["pow"], |site| {
            let x = site.inputs[0];
            let power = match number(site.inputs[1])? {
                2.0 => x * x,
                3.0 => x * x * x,
                -1.0 => 1.0 / x,
                _ => return None,
            };
            Some(widened(site, power))
        }),
        Rule::visitor("drop_double_negation", &["neg", "not"], |site| {
            operand_of(site.op.name(), site.inputs[0])
        }),
        Rule::visitor("negate", &["mul", "sub"], |site| {
            let (a, b) = (site.inputs[0], site.inputs[1]);
            let x = match site.op {
                Op::Binary(Binary::Sub) => (number(a)? == 0.0).then_some(b)?,
                _ => orders(site).find(|&(_, factor)| number(factor) == Some(-1.0))?.0,
            };
            Some(widened(site, -x))
        }),
        Rule::visitor("absorb_negation", &["add", "sub"], |site| {
            let (a, b) = orders(site).find_map(|(a, b)| Some((a, operand_of("neg", b)?)))?;
            Some(if *site.op == Binary::Add.into() { a - b } else { a + b })
        }),
        Rule::visitor("select_not", &["select"], |site| {
            Some(operand_of("not", site.inputs[0])?.select(site.inputs[2], site.inputs[1]))
        }),
    ]
}

/// Rules that would drop a dependence, or change a derivative at a special point.
pub fn after_differentiation() -> Vec<Rule> {
    vec![
        Rule::visitor("decide_select", &["select"], |site| {
            let &[condition, a, b] = site.inputs else { return None };
            let chosen = if a == b || condition.as_uniform()?.is_true() { a } else { b };
            Some(widened(site, chosen))
        }),
        Rule::visitor("absorb_constant", &["mul", "and", "or", "pow"], |site| {
            let Op::Binary(function) = site.op else { return None };
            let decides = |(x, other): (Val<'_>, Val<'_>)| match (function, number(other)?) {
                (Binary::Mul | Binary::And, 0.0) if !x.dtype().is_float() => Some(0),
                (Binary::Or, 1.0) if x.dtype() == DType::Bool => Some(1),
                (Binary::Pow, 0.0) => Some(1),
                _ => None,
            };
            Some(site.root.full_like(orders(site).find_map(decides)?))
        }),
        // Roots and products differ from `pow` at minus infinity, or where a factor overflows.
        Rule::visitor("other_power", &["pow"], |site| {
            let x = site.inputs[0];
            let power = match number(site.inputs[1])? {
                0.5 => x.sqrt(),
                -0.5 => x.rsqrt(),
                1.5 => x * x.sqrt(),
                4.0 => x.square().square(),
                -2.0 => (1.0 / x).square(),
                _ => return None,
            };
            Some(widened(site, power))
        })
        .finite(),
        // Any other reciprocal is rounded, and `floor(49 * (1 / 49))` is not 1.
        Rule::visitor("divide_by_power_of_two", &["div"], |site| {
            let (x, divisor) = (site.inputs[0], number(site.inputs[1])?);
            let is_power = divisor.to_bits().trailing_zeros() >= f64::MANTISSA_DIGITS - 1;
            (is_power && is_exact_in(x.dtype(), 1.0 / divisor)).then(|| widened(site, x * (1.0 / divisor)))
        }),
        Rule::visitor("merge_factors", &["mul"], |site| {
            let (inner, outer) = orders(site).find_map(|(inner, factor)| Some((inner, number(factor)?)))?;
            operand_of("mul", inner).filter(|_| !site.is_shared(inner))?;
            let (x, factor) = (0..2).find_map(|at| Some((inner.input(at), number(inner.input(1 - at))?)))?;
            is_exact_in(x.dtype(), factor * outer).then(|| widened(site, x * (factor * outer)))
        })
        .finite(),
    ]
}

fn is_exact_in(dtype: DType, value: f64) -> bool {
    dtype.is_float() && value.is_normal() && Scalar::Float(value).cast(dtype).as_f64() == value
}

/// The right operand that leaves the left one unchanged.
fn neutral(function: Binary, dtype: DType) -> Option<f64> {
    match function {
        Binary::Add | Binary::Sub | Binary::Or => Some(0.0),
        Binary::Mul | Binary::Div | Binary::Pow => Some(1.0),
        Binary::And if dtype == DType::Bool => Some(1.0),
        Binary::Max => Some(f64::NEG_INFINITY),
        Binary::Min => Some(f64::INFINITY),
        _ => None,
    }
}

/// An element-wise operator broadcasts anyway, and is cheaper before its operands are repeated.
fn broadcast_last<'g>(site: &Site<'_, 'g>) -> Option<Val<'g>> {
    site.inputs.iter().find_map(|&input| unbroadcast(input))?;
    let inputs: Vec<_> = site.inputs.iter().map(|&input| unbroadcast(input).unwrap_or(input)).collect();
    site.root.ty().is_decided().then(|| widened(site, site.b.apply_exact(site.op.clone(), &inputs)))
}
