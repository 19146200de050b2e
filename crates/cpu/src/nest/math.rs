//! The transcendental functions of `f32`, as expansions into simpler nodes.
//!
//! | function | error at most |
//! |---|---|
//! | `exp`, `log` | 1.5 ulp |
//! | `expm1`, `log1p` | 2 ulp |
//! | `tanh`, `atan2` | 3 ulp |
//! | `erf` | 6.5 ulp |
//!
//! Subnormal operands and results count. Coefficients are minimax fits of the relative error, lowest
//! power first.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_PI_2, LN_2, LOG2_E, PI};

use anfora_core::Binary::{Add, And, Div, Eq, Lt, Max, Min, Mul, Or, ShiftLeft, ShiftRight, Sub};
use anfora_core::DType::{F32, I32};
use anfora_core::Unary;

use super::builder::NestBuilder;
use crate::sweep::{Id, Libm, Signs, SweepOp};

/// `(eʳ - 1 - r) / r²` for `|r| ≤ ln 2 / 2`.
pub const EXP: [f32; 5] = [0.49999997, 0.16666543, 0.0416672, 0.008366538, 0.0013882518];

/// `(ln(1 + f) - f) / f²` for `√½ ≤ 1 + f ≤ √2`.
pub(super) const LOG: [f32; 8] =
    [-0.4999999, 0.3333395, -0.25001755, 0.19962072, -0.16570508, 0.14917974, -0.14307521, 0.08734843];

/// `erf(x) / x`, as a ratio of polynomials in `x²`. The product with `x` reaches 1 at [`ERF_LIMIT`].
#[allow(clippy::approx_constant)] // The first is fitted too.
const ERF_ABOVE: [f32; 6] = [1.1283791, 0.18966499, 0.052667864, 0.0037382748, 0.00028506183, 2.066502e-6];
const ERF_BELOW: [f32; 6] = [1.0, 0.501419, 0.11381822, 0.014914132, 0.0011573613, 3.8270304e-5];
const ERF_LIMIT: f64 = 3.9375;

/// `(atan t - t) / t³` for `t` from 0 to 1, as a polynomial in `t²`.
const ATAN: [f32; 8] =
    [-0.33333153, 0.19993773, -0.14211056, 0.10666004, -0.075522125, 0.043211836, -0.016367912, 0.002920688];

/// The rounding error of [`LN_2`].
const LN_2_REST: f32 = (std::f64::consts::LN_2 - LN_2 as f64) as f32;

const FRACTION_BITS: i32 = 23;

/// Adding this to `n` leaves it, plus the bias of `2ⁿ⁻¹`, in the lowest bits.
pub(super) const SHIFTER: f32 = (3 << (FRACTION_BITS - 1)) as f32 + 126.0;

/// Two to this power makes any subnormal number a normal one.
const HEADROOM: i32 = 25;

impl NestBuilder {
    /// `function(x)`, expanded if it has an expansion.
    pub fn function(&mut self, function: Unary, x: Id) -> Id {
        match function {
            _ if self.dtype(x) != F32 => self.unary(function, x),
            Unary::Exp => self.exp(x),
            Unary::Expm1 => self.expm1(x),
            Unary::Log => self.log(x, None),
            Unary::Log1p => self.log1p(x),
            Unary::Tanh => self.tanh(x),
            Unary::Erf => self.erf(x),
            Unary::Sin => self.sin_or_cos(Libm::Sin, x),
            Unary::Cos => self.sin_or_cos(Libm::Cos, x),
            _ => self.unary(function, x),
        }
    }

    pub(super) fn float(&mut self, value: f32) -> Id {
        self.constant(F32, f64::from(value))
    }

    pub(super) fn mul_add(&mut self, a: Id, b: Id, c: Id) -> Id {
        self.push(SweepOp::Fused(Signs::Add, a, b, c), F32)
    }

    pub(super) fn scale_add(&mut self, a: Id, scale: f32, c: Id) -> Id {
        let scale = self.float(scale);
        self.mul_add(a, scale, c)
    }

    pub(super) fn polynomial(&mut self, x: Id, coefficients: &[f32]) -> Id {
        let lowest = self.float(coefficients[0]);
        if coefficients.len() == 1 {
            return lowest;
        }
        let rest = self.polynomial(x, &coefficients[1..]);
        self.mul_add(rest, x, lowest)
    }

    /// `x + x² · polynomial(x)`, which is accurate near zero.
    fn near_identity(&mut self, x: Id, coefficients: &[f32]) -> Id {
        let (square, rest) = (self.binary(Mul, x, x), self.polynomial(x, coefficients));
        self.mul_add(square, rest, x)
    }

    /// Splits `x` into `n · ln 2 + r`. Gives `r` and `2ⁿ⁻¹`, since `2ⁿ` may overflow where `eˣ` does not.
    /// With [`SHIFTER`], `x` may run from -87.5 to 89, and at the low end that power is zero.
    fn reduce(&mut self, x: Id, shifter: Id) -> (Id, Id) {
        let shifted = self.scale_add(x, LOG2_E, shifter);
        let n = self.binary(Sub, shifted, shifter);
        let rough = self.scale_add(n, -LN_2, x);
        let half_power = self.half_power(shifted);
        (self.scale_add(n, -LN_2_REST, rough), half_power)
    }

    /// `2ⁿ⁻¹`, from the sum of `n` and [`SHIFTER`].
    pub(super) fn half_power(&mut self, shifted: Id) -> Id {
        let bits = self.push(SweepOp::Reinterpret(shifted), I32);
        let exponent = self.with(ShiftLeft, bits, FRACTION_BITS);
        self.push(SweepOp::Reinterpret(exponent), F32)
    }

    /// `2ⁿ · eʳ`.
    pub(super) fn scaled_exp(&mut self, r: Id, half_power: Id) -> Id {
        let doubled: Vec<_> = [1.0, 1.0].iter().chain(&EXP).map(|coefficient| 2.0 * coefficient).collect();
        let doubled = self.polynomial(r, &doubled);
        self.binary(Mul, doubled, half_power)
    }

    fn either(&mut self, condition: Id, yes: f32, no: f32) -> Id {
        let (yes, no) = (self.float(yes), self.float(no));
        self.select(condition, yes, no)
    }

    /// A small result is found at a larger scale. That of a masked score is zero at that scale too, so it
    /// costs no slow underflow.
    fn exp(&mut self, x: Id) -> Id {
        let (x, is_small) = (self.clamp(x, -104.7, 89.0), self.with(Lt, x, 0.0));
        let shifter = self.either(is_small, SHIFTER + HEADROOM as f32, SHIFTER);
        let (r, half_power) = self.reduce(x, shifter);
        let (scaled, scale) =
            (self.scaled_exp(r, half_power), self.either(is_small, 0.5_f32.powi(HEADROOM), 1.0));
        self.binary(Mul, scaled, scale)
    }

    /// `(eˣ - 1) / 2` for `x` from -87.5 to 89.
    fn half_expm1(&mut self, x: Id) -> Id {
        let shifter = self.float(SHIFTER);
        let (r, half_power) = self.reduce(x, shifter);
        let (small, offset) = (self.near_identity(r, &EXP), self.with(Sub, half_power, 0.5));
        self.mul_add(small, half_power, offset)
    }

    /// `x` where it is so near zero that halving it could round, and `y` elsewhere.
    pub(super) fn keep_tiny(&mut self, x: Id, y: Id) -> Id {
        let size = self.unary(Unary::Abs, x);
        let is_tiny = self.with(Lt, size, 1e-30);
        self.select(is_tiny, x, y)
    }

    fn expm1(&mut self, x: Id) -> Id {
        let clamped = self.clamp(x, -87.5, 89.0);
        let half = self.half_expm1(clamped);
        let whole = self.binary(Add, half, half);
        self.keep_tiny(x, whole)
    }

    /// `y`, which is not negative, with the sign of `x`.
    pub(super) fn copy_sign(&mut self, y: Id, x: Id) -> Id {
        let (y, x) = (self.push(SweepOp::Reinterpret(y), I32), self.push(SweepOp::Reinterpret(x), I32));
        let sign = self.with(And, x, i32::MIN);
        let signed = self.binary(Or, y, sign);
        self.push(SweepOp::Reinterpret(signed), F32)
    }

    fn tanh(&mut self, x: Id) -> Id {
        let size = self.unary(Unary::Abs, x);
        let size = self.with(Min, size, 10.0);
        let twice = self.binary(Add, size, size);
        let above = self.half_expm1(twice);
        let below = self.with(Add, above, 1.0);
        let ratio = self.binary(Div, above, below);
        self.copy_sign(ratio, x)
    }

    fn erf(&mut self, x: Id) -> Id {
        let x = self.clamp(x, -ERF_LIMIT, ERF_LIMIT);
        let square = self.binary(Mul, x, x);
        let (above, below) = (self.polynomial(square, &ERF_ABOVE), self.polynomial(square, &ERF_BELOW));
        let above = self.binary(Mul, above, x);
        let ratio = self.binary(Div, above, below);
        self.clamp(ratio, -1.0, 1.0)
    }

    /// Finds the angle in the first octant, and mirrors it.
    pub(super) fn atan2(&mut self, y: Id, x: Id) -> Id {
        let [width, height] = [x, y].map(|side| self.unary(Unary::Abs, side));
        let [short, long] = [Min, Max].map(|function| self.binary(function, width, height));
        // Two zeros, or two infinities, have no ratio.
        let (is_diagonal, is_zero) = (self.binary(Eq, short, long), self.with(Eq, long, 0.0));
        let (diagonal, ratio) = (self.either(is_zero, 0.0, 1.0), self.binary(Div, short, long));
        let t = self.select(is_diagonal, diagonal, ratio);
        let square = self.binary(Mul, t, t);
        let (cube, rest) = (self.binary(Mul, square, t), self.polynomial(square, &ATAN));
        let mut angle = self.mul_add(cube, rest, t);
        let bits = self.push(SweepOp::Reinterpret(x), I32);
        for (is_mirrored, axis) in [(self.binary(Lt, width, height), FRAC_PI_2), (self.with(Lt, bits, 0), PI)]
        {
            let axis = self.float(axis);
            let mirrored = self.binary(Sub, axis, angle);
            angle = self.select(is_mirrored, mirrored, angle);
        }
        self.copy_sign(angle, y)
    }

    /// Splits `x`, which is positive and finite, into `2ⁿ · (1 + f)`.
    pub(super) fn exponent_and_fraction(&mut self, x: Id) -> (Id, Id) {
        let (one, least) = (1f32.to_bits() as i32, FRAC_1_SQRT_2.to_bits() as i32);
        let is_subnormal = self.with(Lt, x, f64::from(f32::MIN_POSITIVE));
        let scale = self.either(is_subnormal, 2_f32.powi(HEADROOM), 1.0);
        let normal = self.binary(Mul, x, scale);
        let bits = self.push(SweepOp::Reinterpret(normal), I32);
        let bits = self.with(Add, bits, one - least);
        let biased = self.with(ShiftRight, bits, FRACTION_BITS);
        let bias = (one >> FRACTION_BITS) as f32;
        let (biased, bias) =
            (self.cast(biased, F32), self.either(is_subnormal, bias + HEADROOM as f32, bias));
        let n = self.binary(Sub, biased, bias);
        let fraction = self.with(And, bits, (1 << FRACTION_BITS) - 1);
        let fraction = self.with(Add, fraction, least);
        let fraction = self.push(SweepOp::Reinterpret(fraction), F32);
        (n, self.with(Sub, fraction, 1.0))
    }

    /// `ln(x) + correction`.
    fn log(&mut self, x: Id, correction: Option<Id>) -> Id {
        let (n, f) = self.exponent_and_fraction(x);
        let small = self.near_identity(f, &LOG);
        let small = correction.map_or(small, |correction| self.binary(Add, small, correction));
        let small = self.scale_add(n, LN_2_REST, small);
        let mut result = self.scale_add(n, LN_2, small);

        let is_finite = self.with(Lt, x, f64::INFINITY);
        result = self.select(is_finite, result, x);
        for (test, special) in [(Eq, f32::NEG_INFINITY), (Lt, f32::NAN)] {
            let (applies, special) = (self.with(test, x, 0.0), self.float(special));
            result = self.select(applies, special, result);
        }
        result
    }

    fn log1p(&mut self, x: Id) -> Id {
        let sum = self.with(Add, x, 1.0);
        let kept = self.with(Sub, sum, 1.0);
        let lost = self.binary(Sub, x, kept);
        let correction = self.binary(Div, lost, sum);
        let result = self.log(sum, Some(correction));
        self.keep_tiny(x, result)
    }
}
