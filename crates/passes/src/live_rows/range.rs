//! Interval arithmetic that tells whether a float may be infinite or NaN.
//!
//! Sums and products of finite numbers count as finite. Only what makes an infinity from numbers of a usual size
//! counts as making one: a division, a logarithm, an exponential, or a cast to `f16`.

use anfora_ir::{Binary, Unary};

/// Past this, `exp` overflows an `f32`.
const MAX_EXPONENT: f64 = 88.0;

/// The least and the greatest value. In place of a range, `None` stands for what may be NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    pub low: f64,
    pub high: f64,
}

impl Range {
    pub const FINITE: Self = Self { low: f64::MIN, high: f64::MAX };

    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut points = values.into_iter().map(|x| (!x.is_nan()).then_some(Self { low: x, high: x }));
        points.try_fold(Self { low: f64::INFINITY, high: f64::NEG_INFINITY }, |all, x| Some(all.or(x?)))
    }

    pub fn or(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }

    pub fn is_finite(self) -> bool {
        self.low > f64::NEG_INFINITY && self.high < f64::INFINITY
    }

    pub fn has(self, x: f64) -> bool {
        (self.low..=self.high).contains(&x)
    }

    /// What a type whose largest number is `max` makes of it.
    pub fn overflowing(self, max: f64) -> Self {
        let limited = |x: f64| if x.abs() > max { x * f64::INFINITY } else { x };
        Self { low: limited(self.low), high: limited(self.high) }
    }

    /// For a function that is monotonic in each operand.
    fn at_corners(self, other: Self, function: impl Fn(f64, f64) -> f64) -> Option<Self> {
        let corner = |a: f64, b: f64| match function(a, b) {
            y if a.is_finite() && b.is_finite() => y.clamp(f64::MIN, f64::MAX),
            y => y,
        };
        Self::of(
            [self.low, self.high].into_iter().flat_map(|a| [corner(a, other.low), corner(a, other.high)]),
        )
    }

    pub fn unary(self, function: Unary) -> Option<Self> {
        let at_ends = |function: fn(f64) -> f64| Self::of([self.low, self.high].map(function));
        match function {
            Unary::Neg => at_ends(|x| -x),
            Unary::Abs => {
                at_ends(f64::abs).map(|it| if self.has(0.0) { Self { low: 0.0, ..it } } else { it })
            }
            Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc => {
                Some(Self { low: self.low.floor(), high: self.high.ceil() })
            }
            Unary::Sqrt => at_ends(f64::sqrt),
            Unary::Exp => at_ends(f64::exp).map(|it| it.overflowing(MAX_EXPONENT.exp())),
            Unary::Expm1 => at_ends(f64::exp_m1).map(|it| it.overflowing(MAX_EXPONENT.exp())),
            Unary::Log => at_ends(f64::ln),
            Unary::Log1p => at_ends(f64::ln_1p),
            Unary::Tanh | Unary::Erf => Self::of([-1.0, 1.0]),
            Unary::Sin | Unary::Cos => Self::of([-1.0, 1.0]).filter(|_| self.is_finite()),
            Unary::Not => None,
        }
    }

    pub fn binary(self, function: Binary, other: Self) -> Option<Self> {
        match function {
            Binary::Add => self.at_corners(other, |a, b| a + b),
            Binary::Sub => self.at_corners(other, |a, b| a - b),
            Binary::Mul if self.has(0.0) && !other.is_finite() || other.has(0.0) && !self.is_finite() => None,
            Binary::Mul => self.at_corners(other, |a, b| a * b),
            Binary::Div if !other.has(0.0) => self.at_corners(other, |a, b| a / b),
            Binary::Max => self.at_corners(other, f64::max),
            Binary::Min => self.at_corners(other, f64::min),
            Binary::Pow if other.low == other.high && other.low >= 0.0 && self.is_finite() => {
                let base = if other.low % 2.0 == 0.0 { self.unary(Unary::Abs)? } else { self };
                base.at_corners(other, f64::powf)
            }
            Binary::Atan2 => Self::of([-4.0, 4.0]),
            _ => None,
        }
    }

    /// Of a sum of any number of terms.
    pub fn summed(self) -> Option<Self> {
        let counts = Self { low: 1.0, high: f64::MAX };
        self.binary(Binary::Add, self)?.binary(Binary::Mul, counts).map(|it| it.or(self))
    }
}
