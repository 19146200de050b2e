//! Dimensions: integer expressions over named sizes, kept in a normal form so that equal
//! expressions compare equal.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, iter, ops};

/// Values for symbols.
pub type Bindings = BTreeMap<Arc<str>, Dim>;

/// The most numbers, symbols and functions that a size may hold once it is multiplied out. Without a
/// limit, a short product of sums would take exponential time and memory.
pub const MAX_FACTORS: usize = 1000;

/// An integer, or a polynomial in symbols, which stand for sizes and so are never negative.
/// Arithmetic saturates, and no tensor type accepts a saturated size, or one past [`MAX_FACTORS`].
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim(DimForm);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum DimForm {
    Known(i64),
    /// Sorted, with no zero coefficient and at least one factor.
    Sum(Arc<[Term]>),
    /// Stands for an expression past the limit. Each has its own number, as nothing shows two to be equal.
    Overgrown(u64),
}

/// Sorted factors and their coefficient.
type Term = (Vec<Factor>, i64);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Factor {
    Symbol(Arc<str>),
    Call(DimFunction, Dim, Dim),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum DimFunction {
    Div,
    Min,
    Max,
    Broadcast,
}

impl Dim {
    pub const ZERO: Self = Self(DimForm::Known(0));
    pub const ONE: Self = Self(DimForm::Known(1));

    pub fn symbol(name: impl Into<Arc<str>>) -> Self {
        Self::factor(Factor::Symbol(name.into()))
    }

    pub fn known(&self) -> Option<i64> {
        if let DimForm::Known(value) = self.0 { Some(value) } else { None }
    }

    /// The value, if it is known and not negative.
    pub fn size(&self) -> Option<usize> {
        self.known()?.try_into().ok()
    }

    pub fn as_symbol(&self) -> Option<&Arc<str>> {
        let DimForm::Sum(terms) = &self.0 else { return None };
        let [(factors, 1)] = &terms[..] else { return None };
        if let [Factor::Symbol(name)] = &factors[..] { Some(name) } else { None }
    }

    /// The symbols in it, some perhaps twice.
    pub fn symbols(&self) -> Vec<Arc<str>> {
        let DimForm::Sum(terms) = &self.0 else { return Vec::new() };
        let of_factor = |factor: &Factor| match factor {
            Factor::Symbol(name) => vec![name.clone()],
            Factor::Call(_, a, b) => [a.symbols(), b.symbols()].concat(),
        };
        terms.iter().flat_map(|(factors, _)| factors).flat_map(of_factor).collect()
    }

    /// Refuses an expression that has grown past [`MAX_FACTORS`].
    pub fn validate(&self) -> Result<(), String> {
        crate::error::ensure!(
            !self.is_overgrown(),
            "a size is too complex: multiplied out, it has more than {MAX_FACTORS} numbers, symbols and functions"
        );
        Ok(())
    }

    /// False only if the two differ whatever the symbols are.
    pub fn may_equal(&self, other: &Self) -> bool {
        self == other || (self - other).known().is_none()
    }

    /// False only if `self > other` whatever the symbols are.
    pub fn may_fit(&self, other: &Self) -> bool {
        match (self.known(), other.known()) {
            (Some(a), Some(b)) => a <= b,
            _ => !(self - other - 1).is_never_negative(),
        }
    }

    pub fn is_never_negative(&self) -> bool {
        let factor_is = |factor: &Factor| match factor {
            Factor::Symbol(_) => true,
            Factor::Call(DimFunction::Max, a, b) => a.is_never_negative() || b.is_never_negative(),
            Factor::Call(_, a, b) => a.is_never_negative() && b.is_never_negative(),
        };
        match &self.0 {
            DimForm::Known(value) => *value >= 0,
            DimForm::Overgrown(_) => false,
            DimForm::Sum(terms) => {
                terms.iter().all(|(factors, scale)| *scale > 0 && factors.iter().all(factor_is))
            }
        }
    }

    pub fn minimum(&self, other: impl Into<Self>) -> Self {
        Self::call(DimFunction::Min, self.clone(), other.into())
    }

    pub fn maximum(&self, other: impl Into<Self>) -> Self {
        Self::call(DimFunction::Max, self.clone(), other.into())
    }

    /// The size of an axis on which the two meet: the one that is not 1.
    pub fn broadcast(&self, other: &Self) -> Self {
        Self::call(DimFunction::Broadcast, self.clone(), other.clone())
    }

    /// Computes the expression in another domain. `call` gets `add`, `mul`, `div`, `min`, `max` or
    /// `broadcast`. It gives nothing for a symbol that has no value, or an expression past the limit.
    pub fn evaluate<T>(
        &self,
        number: &impl Fn(i64) -> T,
        symbol: &impl Fn(&str) -> Option<T>,
        call: &impl Fn(&str, T, T) -> T,
    ) -> Option<T> {
        let DimForm::Sum(terms) = &self.0 else { return self.known().map(number) };
        let factor = |factor: &Factor| match factor {
            Factor::Symbol(name) => symbol(name),
            Factor::Call(function, a, b) => {
                let name = match function {
                    DimFunction::Div => "div",
                    DimFunction::Min => "min",
                    DimFunction::Max => "max",
                    DimFunction::Broadcast => "broadcast",
                };
                Some(call(name, a.evaluate(number, symbol, call)?, b.evaluate(number, symbol, call)?))
            }
        };
        let term = |(factors, scale): &Term| {
            let scale = (*scale != 1 || factors.is_empty()).then(|| Some(number(*scale)));
            factors.iter().map(factor).chain(scale).reduce(|a, b| Some(call("mul", a?, b?)))?
        };
        terms.iter().map(term).reduce(|a, b| Some(call("add", a?, b?)))?
    }

    pub fn substitute(&self, bindings: &Bindings) -> Self {
        let DimForm::Sum(terms) = &self.0 else { return self.clone() };
        let value = |factor: &Factor| match factor {
            Factor::Symbol(name) => bindings.get(name).cloned().unwrap_or_else(|| Self::symbol(name.clone())),
            Factor::Call(function, a, b) => {
                Self::call(*function, a.substitute(bindings), b.substitute(bindings))
            }
        };
        terms.iter().map(|(factors, scale)| factors.iter().map(value).product::<Self>() * *scale).sum()
    }

    fn call(function: DimFunction, a: Self, b: Self) -> Self {
        match function {
            DimFunction::Div => return a.divide(b),
            DimFunction::Min | DimFunction::Max => {
                for (small, large) in [(&a, &b), (&b, &a)] {
                    if (large - small).is_never_negative() {
                        return if function == DimFunction::Min { small.clone() } else { large.clone() };
                    }
                }
            }
            DimFunction::Broadcast => {
                for (winner, loser) in [(&a, &b), (&b, &a)] {
                    if *loser == 1 || winner.known().is_some_and(|size| size != 1) || winner.absorbs(loser) {
                        return winner.clone();
                    }
                }
            }
        }
        Self::factor(if a < b { Factor::Call(function, a, b) } else { Factor::Call(function, b, a) })
    }

    /// Whether `self` is `other`, or already a broadcast with it, or `other` before it was cut to a limit.
    fn absorbs(&self, other: &Self) -> bool {
        self == other
            || matches!(&other.terms()[..], [(factors, 1)]
                if matches!(&factors[..], [Factor::Call(DimFunction::Min, limit, size)] if size == self && limit.size() > Some(0)))
            || matches!(&self.terms()[..], [(factors, 1)]
                if matches!(&factors[..], [Factor::Call(DimFunction::Broadcast, a, b)] if a.absorbs(other) || b.absorbs(other)))
    }

    /// Rounds down. A zero divisor gives zero.
    fn divide(self, divisor: Self) -> Self {
        if let (Some(a), Some(b)) = (self.known(), divisor.known()) {
            let quotient = a.checked_div(b).unwrap_or(0);
            return (quotient - i64::from(b != 0 && quotient * b != a && (a < 0) != (b < 0))).into();
        }
        if self.is_overgrown() || divisor.is_overgrown() {
            return Self::overgrown();
        }
        let exact = |(mut factors, scale): Term| {
            let [(removed, by)] = &divisor.terms()[..] else { return None };
            for factor in removed {
                factors.remove(factors.iter().position(|other| other == factor)?);
            }
            (scale.checked_rem(*by)? == 0).then(|| (factors, scale / by))
        };
        match self.terms().iter().cloned().map(exact).collect::<Option<Vec<_>>>() {
            Some(terms) => Self::from_terms(terms),
            None => Self::factor(Factor::Call(DimFunction::Div, self, divisor)),
        }
    }

    fn factor(factor: Factor) -> Self {
        Self::sum([(vec![factor], 1)].into())
    }

    fn sum(terms: Arc<[Term]>) -> Self {
        Some(Self(DimForm::Sum(terms)))
            .filter(|sum| sum.length() <= MAX_FACTORS)
            .unwrap_or_else(Self::overgrown)
    }

    fn overgrown() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self(DimForm::Overgrown(COUNT.fetch_add(1, Ordering::Relaxed)))
    }

    fn is_overgrown(&self) -> bool {
        matches!(self.0, DimForm::Overgrown(_))
    }

    /// The number of factors, which [`MAX_FACTORS`] limits.
    fn length(&self) -> usize {
        let of_factor = |factor: &Factor| match factor {
            Factor::Symbol(_) => 1,
            Factor::Call(_, a, b) => 1 + a.length() + b.length(),
        };
        match &self.0 {
            DimForm::Known(_) => 1,
            DimForm::Sum(terms) => {
                terms.iter().map(|(factors, _)| 1 + factors.iter().map(of_factor).sum::<usize>()).sum()
            }
            DimForm::Overgrown(_) => MAX_FACTORS + 1,
        }
    }

    /// An overgrown size has none to give, so arithmetic rules that case out first.
    fn terms(&self) -> Cow<'_, [Term]> {
        match &self.0 {
            DimForm::Known(0) | DimForm::Overgrown(_) => Cow::Borrowed(&[]),
            DimForm::Known(value) => Cow::Owned(vec![(Vec::new(), *value)]),
            DimForm::Sum(terms) => Cow::Borrowed(terms),
        }
    }

    fn from_terms(terms: impl IntoIterator<Item = Term>) -> Self {
        let mut sum = BTreeMap::<Vec<Factor>, i64>::new();
        for (mut factors, scale) in terms {
            factors.sort();
            let total = sum.entry(factors).or_default();
            *total = total.saturating_add(scale);
        }
        let terms: Vec<Term> = sum.into_iter().rev().filter(|(_, scale)| *scale != 0).collect();
        match &terms[..] {
            [] => Self::ZERO,
            [(factors, value)] if factors.is_empty() => (*value).into(),
            _ => Self::sum(terms.into()),
        }
    }

    fn plus(self, other: Self) -> Self {
        match (self.known(), other.known()) {
            (Some(a), Some(b)) => a.saturating_add(b).into(),
            (_, Some(0)) => self,
            (Some(0), _) => other,
            _ if self.is_overgrown() || other.is_overgrown() => Self::overgrown(),
            _ => Self::from_terms(self.terms().iter().chain(&*other.terms()).cloned()),
        }
    }

    fn minus(self, other: Self) -> Self {
        self.plus(other.times((-1).into()))
    }

    fn times(self, other: Self) -> Self {
        match (self.known(), other.known()) {
            (Some(a), Some(b)) => return a.saturating_mul(b).into(),
            (_, Some(1)) => return self,
            (Some(1), _) => return other,
            _ if self.is_overgrown() || other.is_overgrown() => return Self::overgrown(),
            _ => {}
        }
        let (left, right) = (self.terms(), other.terms());
        Self::from_terms(
            left.iter().flat_map(|(a, x)| {
                right.iter().map(move |(b, y)| ([&a[..], b].concat(), x.saturating_mul(*y)))
            }),
        )
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident $how:ident),*) => {$(
        impl<T: Into<Dim>> ops::$operator<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim { self.$how(other.into()) }
        }
        impl<T: Into<Dim>> ops::$operator<T> for &Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim { self.clone().$how(other.into()) }
        }
    )*};
}
arithmetic!(Add add plus, Sub sub minus, Mul mul times, Div div divide);

impl<T: Into<Dim>> iter::Sum<T> for Dim {
    fn sum<I: Iterator<Item = T>>(dims: I) -> Self {
        dims.fold(Self::ZERO, |total, dim| total + dim)
    }
}

impl<T: Into<Dim>> iter::Product<T> for Dim {
    fn product<I: Iterator<Item = T>>(dims: I) -> Self {
        dims.fold(Self::ONE, |total, dim| total * dim)
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self(DimForm::Known(value))
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        i64::try_from(value).unwrap_or(i64::MAX).into()
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::symbol(name)
    }
}

impl<T: Clone + Into<Dim>> From<&T> for Dim {
    fn from(value: &T) -> Self {
        value.clone().into()
    }
}

impl PartialEq<i64> for Dim {
    fn eq(&self, other: &i64) -> bool {
        self.known() == Some(*other)
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = match &self.0 {
            DimForm::Known(value) => return write!(f, "{value}"),
            DimForm::Overgrown(_) => return f.write_str("(too complex)"),
            DimForm::Sum(terms) => terms,
        };
        for (at, (factors, scale)) in terms.iter().enumerate() {
            let sign = [["", "-"], [" + ", " - "]][usize::from(at > 0)][usize::from(*scale < 0)];
            let number =
                (scale.unsigned_abs() != 1 || factors.is_empty()).then(|| scale.unsigned_abs().to_string());
            let factors = factors.iter().map(|factor| match factor {
                Factor::Symbol(name) => crate::text::quoted(name),
                Factor::Call(DimFunction::Div, a, b) => format!("div({a}, {b})"),
                Factor::Call(DimFunction::Min, a, b) => format!("min({a}, {b})"),
                Factor::Call(DimFunction::Max, a, b) => format!("max({a}, {b})"),
                Factor::Call(DimFunction::Broadcast, a, b) => format!("broadcast({a}, {b})"),
            });
            write!(f, "{sign}{}", number.into_iter().chain(factors).collect::<Vec<_>>().join(" * "))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
