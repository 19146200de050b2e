//! The expressions of rule files that are worked out at compile time: guards and computed attributes.

use std::cmp::Ordering;

use anfora_ir::text::syntax::{Expr, ExprKind};
use anfora_ir::text::{Source, attribute};
use anfora_ir::{Attr, Attribute, Error, Op, Real, Scalar, Val};

use crate::Match;

type Property = fn(Val<'_>) -> Option<Attr>;

const PROPERTIES: [(&str, Property); 7] = [
    ("rank", |x| Some(x.ty().as_tensor().ok()?.rank().to_attr())),
    ("shape", |x| Some(x.ty().as_tensor().ok()?.shape.to_vec().to_attr())),
    ("dtype", |x| Some(x.ty().as_tensor().ok()?.dtype.to_attr())),
    ("is_float", |x| Some(x.dtype().is_float().to_attr())),
    ("is_scalar", |x| Some(x.ty().as_tensor().is_ok_and(|ty| ty.rank() == 0).to_attr())),
    ("is_constant", |x| Some((x.as_uniform().is_some() || matches!(x.data().op, Op::Constant(_))).to_attr())),
    ("value", |x| match x.as_uniform()? {
        Scalar::Int(value) => Some(value.to_attr()),
        Scalar::Float(value) => Some(Real(value).to_attr()),
    }),
];

pub enum Formula {
    Constant(Attr),
    Variable(String),
    Property(Property, String),
    List(Vec<Formula>),
    Item(Box<Formula>, usize),
    Operator(&'static str, Vec<Formula>),
}

impl Formula {
    /// `is_bound` tells whether the pattern binds a name, as a node or else as an attribute.
    pub fn read(
        source: &Source<'_>,
        expr: &Expr,
        is_bound: &dyn Fn(&str, bool) -> bool,
    ) -> Result<Self, Error> {
        let all = |exprs: &[Expr]| {
            exprs.iter().map(|expr| Self::read(source, expr, is_bound)).collect::<Result<Vec<_>, _>>()
        };
        let fail = |why: String| Err(source.error(expr.at, why));
        Ok(match &expr.kind {
            ExprKind::Name(name) if is_bound(name, false) => Self::Variable(name.clone()),
            ExprKind::Name(name) => {
                return fail(format!("`{name}` is not an attribute or a size that the pattern binds"));
            }
            ExprKind::List(items) => Self::List(all(items)?),
            ExprKind::Item(list, index) => Self::Item(Box::new(Self::read(source, list, is_bound)?), *index),
            ExprKind::Operator("matmul" | "xor", _) => {
                return fail("this operator has no meaning at compile time".into());
            }
            ExprKind::Operator(operator, operands) => Self::Operator(operator, all(operands)?),
            ExprKind::Call { callee, arguments, named } => {
                let property = PROPERTIES
                    .iter()
                    .find(|(name, _)| matches!(&callee.kind, ExprKind::Name(given) if given == name));
                match (property, &arguments[..]) {
                    (Some((_, property)), [Expr { kind: ExprKind::Name(name), .. }])
                        if named.is_empty() && is_bound(name, true) =>
                    {
                        Self::Property(*property, name.clone())
                    }
                    _ => {
                        let names = PROPERTIES.map(|(name, _)| name).join(", ");
                        return fail(format!(
                            "expected one of {names}, applied to a variable of the pattern"
                        ));
                    }
                }
            }
            _ => Self::Constant(attribute(source, expr)?),
        })
    }

    /// `None` where it is not known, as for the value of a node that is no constant, or the order of
    /// two symbols. A guard that is not known does not hold, and neither does its negation.
    pub fn value(&self, found: &Match<'_>) -> Option<Attr> {
        match self {
            Self::Constant(value) => Some(value.clone()),
            Self::Variable(name) => found.attr(name).cloned(),
            Self::Property(property, name) => property(found.get(name)?),
            Self::List(items) => {
                items.iter().map(|item| item.value(found)).collect::<Option<_>>().map(Attr::List)
            }
            Self::Item(list, index) => match list.value(found)? {
                Attr::List(items) => items.get(*index).cloned(),
                _ => None,
            },
            Self::Operator(operator, operands) => {
                let values: Vec<_> = operands.iter().map(|operand| operand.value(found)).collect();
                match (*operator, &values[..]) {
                    ("or", _) if values.contains(&Some(Attr::Bool(true))) => Some(Attr::Bool(true)),
                    ("and", _) if values.contains(&Some(Attr::Bool(false))) => Some(Attr::Bool(false)),
                    ("not", [Some(Attr::Bool(a))]) => Some(Attr::Bool(!a)),
                    ("and" | "or", [Some(Attr::Bool(a)), Some(Attr::Bool(_))]) => Some(Attr::Bool(*a)),
                    ("neg", [Some(a)]) => binary("sub", &0_i64.to_attr(), a),
                    (_, [Some(a), Some(b)]) => binary(operator, a, b),
                    _ => None,
                }
            }
        }
    }
}

fn real(value: &Attr) -> Option<f64> {
    Real::from_attr(value).map(|real| real.0)
}

fn order(a: &Attr, b: &Attr) -> Option<Ordering> {
    match (a, b) {
        (Attr::Int(a), Attr::Int(b)) => Some((a - b).known()?.cmp(&0)),
        _ => real(a)?.partial_cmp(&real(b)?),
    }
}

fn equal(a: &Attr, b: &Attr) -> Option<bool> {
    match (a, b) {
        (Attr::Int(_) | Attr::Float(_), Attr::Int(_) | Attr::Float(_)) => order(a, b).map(Ordering::is_eq),
        (Attr::List(a), Attr::List(b)) if a.len() == b.len() => {
            let pairs: Vec<_> = a.iter().zip(b).map(|(a, b)| equal(a, b)).collect();
            if pairs.contains(&Some(false)) { Some(false) } else { (!pairs.contains(&None)).then_some(true) }
        }
        _ => Some(a == b),
    }
}

fn binary(operator: &str, a: &Attr, b: &Attr) -> Option<Attr> {
    Some(match (operator, a, b) {
        ("eq", ..) => Attr::Bool(equal(a, b)?),
        ("ne", ..) => Attr::Bool(!equal(a, b)?),
        ("lt", ..) => Attr::Bool(order(a, b)?.is_lt()),
        ("le", ..) => Attr::Bool(order(a, b)?.is_le()),
        ("add", Attr::Int(a), Attr::Int(b)) => Attr::Int(a + b),
        ("sub", Attr::Int(a), Attr::Int(b)) => Attr::Int(a - b),
        ("mul", Attr::Int(a), Attr::Int(b)) => Attr::Int(a * b),
        ("div", Attr::Int(a), Attr::Int(b)) => Attr::Int(a / b),
        ("rem", Attr::Int(a), Attr::Int(b)) => Attr::Int(a - a / b * b),
        ("add", ..) => Attr::Float(Real(real(a)? + real(b)?)),
        ("sub", ..) => Attr::Float(Real(real(a)? - real(b)?)),
        ("mul", ..) => Attr::Float(Real(real(a)? * real(b)?)),
        ("div", ..) => Attr::Float(Real(real(a)? / real(b)?)),
        _ => return None,
    })
}
