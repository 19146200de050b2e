//! Expansions that cover the usual operands of `f32` functions, and leave the others to the C library.
//!
//! | function | error at most | left to the library |
//! |---|---|---|
//! | `sin`, `cos` | 1.6 ulp | angles beyond 2¹⁸ |
//! | `pow` | 3 ulp | exponents beyond 8, results near the ends of the range, and those that should be exact |

use std::f32::consts::{FRAC_2_PI, FRAC_PI_2, LOG2_E};

use anfora_core::Binary::{Add, And, Eq, Le, Lt, Mul, Ne, Or, ShiftLeft, Sub, Xor};
use anfora_core::DType::{F32, I32};
use anfora_core::Unary::{Abs, Round};

use super::builder::NestBuilder;
use super::math::{LOG, SHIFTER};
use crate::sweep::{Id, Libm, Signs, SweepOp};

/// `(sin r - r) / r³` and `(cos r - 1) / r²` for `|r| ≤ π/4`, as polynomials in `r²`.
const SIN: [f32; 3] = [-0.16666654, 0.0083321, -0.00019506941];
const COS: [f32; 4] = [-0.5, 0.041666616, -0.0013886566, 2.4372734e-5];

/// Their sum is `π/2`.
const QUARTER_TURN: [f32; 3] = [FRAC_PI_2, -4.371139e-8, -1.7151245e-15];
const MAX_ANGLE: f64 = (1 << 18) as f64;

/// The first has so few bits that its product with any exponent is exact.
const LN_2: [f32; 2] = [0.69314575, 1.4286068e-6];
/// The error of the logarithm is multiplied by the exponent.
const MAX_EXPONENT: f64 = 8.0;
const MAX_LOGARITHM: f64 = 86.0;

impl NestBuilder {
    fn unless(&mut self, is_usual: Id, usual: Id, function: Libm, [a, b]: [Id; 2]) -> Id {
        let nan = self.float(f32::NAN);
        let usual = self.select(is_usual, usual, nan);
        self.push(SweepOp::Fallback(function, usual, a, b), F32)
    }

    pub(super) fn sin_or_cos(&mut self, function: Libm, x: Id) -> Id {
        // Splits `x` into `n` quarter turns and `r`. The shifter leaves `n` in the lowest bits.
        let shifter = self.float((3 << 22) as f32);
        let shifted = self.scale_add(x, FRAC_2_PI, shifter);
        let n = self.binary(Sub, shifted, shifter);
        let r = QUARTER_TURN.iter().fold(x, |rest, &part| self.scale_add(n, -part, rest));
        let square = self.binary(Mul, r, r);
        let (cube, rest) = (self.binary(Mul, square, r), self.polynomial(square, &SIN));
        let (sine, cosine) =
            (self.mul_add(cube, rest, r), self.polynomial(square, &[&[1.0], &COS[..]].concat()));

        let turns = self.push(SweepOp::Reinterpret(shifted), I32);
        let turns = if function == Libm::Cos { self.with(Add, turns, 1) } else { turns };
        let parity = self.with(And, turns, 1);
        let is_even = self.with(Eq, parity, 0);
        let unsigned = self.select(is_even, sine, cosine);
        let (bits, half_turn) = (self.push(SweepOp::Reinterpret(unsigned), I32), self.with(And, turns, 2));
        let sign = self.with(ShiftLeft, half_turn, 30);
        let signed = self.binary(Xor, bits, sign);
        let y = self.push(SweepOp::Reinterpret(signed), F32);
        let y = if function == Libm::Sin { self.keep_tiny(x, y) } else { y };
        let is_usual = self.is_within(x, MAX_ANGLE);
        self.unless(is_usual, y, function, [x, x])
    }

    fn is_within(&mut self, x: Id, limit: f64) -> Id {
        let size = self.unary(Abs, x);
        self.with(Le, size, limit)
    }

    /// Compares `scale · x` with the whole number next to it.
    fn against_whole(&mut self, test: anfora_core::Binary, x: Id, scale: f64) -> Id {
        let scaled = if scale == 1.0 { x } else { self.with(Mul, x, scale) };
        let whole = self.unary(Round, scaled);
        self.binary(test, scaled, whole)
    }

    /// `y · ln x` as a sum of two floats, of which the second is below 1.
    fn scaled_logarithm(&mut self, x: Id, y: Id) -> [Id; 2] {
        let ((n, f), ln_2) = (self.exponent_and_fraction(x), self.float(LN_2[0]));
        let high = self.mul_add(n, ln_2, f);
        let lost = self.push(SweepOp::Fused(Signs::Subtract, n, ln_2, high), F32);
        let lost = self.binary(Add, lost, f);
        let lost = self.scale_add(n, LN_2[1], lost);
        let (square, rest) = (self.binary(Mul, f, f), self.polynomial(f, &LOG));
        let (low, product) = (self.mul_add(square, rest, lost), self.binary(Mul, y, high));
        let lost = self.push(SweepOp::Fused(Signs::Subtract, y, high, product), F32);
        [product, self.mul_add(y, low, lost)]
    }

    pub(super) fn pow(&mut self, x: Id, y: Id) -> Id {
        let size = self.unary(Abs, x);
        let [high, low] = self.scaled_logarithm(size, y);
        let (logarithm, shifter) = (self.binary(Add, high, low), self.float(SHIFTER));
        let shifted = self.scale_add(logarithm, LOG2_E, shifter);
        let n = self.binary(Sub, shifted, shifter);
        let (high, low) = (self.scale_add(n, -LN_2[0], high), self.scale_add(n, -LN_2[1], low));
        let (r, half_power) = (self.binary(Add, high, low), self.half_power(shifted));
        let power = self.scaled_exp(r, half_power);

        // Zeros are common after a ReLU, and an exponent of 1 in the gradient of a square.
        let (zero, is_zero, is_first) = (self.float(0.0), self.with(Eq, x, 0.0), self.with(Eq, y, 1.0));
        let is_plain = self.binary(Or, is_zero, is_first);
        let power = self.select(is_plain, size, power);
        let (is_odd, signed) = (self.against_whole(Ne, y, 0.5), self.copy_sign(power, x));
        let is_whole = self.against_whole(Eq, y, 1.0);
        let is_odd = self.binary(And, is_odd, is_whole);
        let power = self.select(is_odd, signed, power);

        let (is_positive, has_no_sign) = (self.binary(Lt, zero, y), self.binary(Le, zero, x));
        let conditions = [
            self.is_within(x, f32::MAX.into()),
            self.is_within(y, MAX_EXPONENT),
            self.binary(Or, has_no_sign, is_whole),
            {
                // `10²` must not be 99.99999.
                let (a, b) = (self.against_whole(Ne, x, 1.0), self.against_whole(Ne, y, 2.0));
                let (is_inexact, is_moderate) =
                    (self.binary(Or, a, b), self.is_within(logarithm, MAX_LOGARITHM));
                let otherwise = self.binary(And, is_inexact, is_moderate);
                self.select(is_zero, is_positive, otherwise)
            },
        ];
        let is_usual = conditions[1..].iter().fold(conditions[0], |all, &next| self.binary(And, all, next));
        self.unless(is_usual, power, Libm::Pow, [x, y])
    }
}
