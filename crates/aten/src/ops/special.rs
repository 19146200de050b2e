//! Special functions, as probability distributions need them. Those that take a series are computed in `f64`.

use std::f64::consts::{FRAC_2_SQRT_PI, PI, TAU};

use anfora_ir::{DType, Val};

use super::AtenTable;
use super::arithmetic::is_nan;
use crate::autograd::with_slopes;

pub const TABLE: AtenTable = &[
    ("lgamma", |c| {
        let (x, is_reflected, mirrored) = reflect(c.operand(0, DType::F64));
        let sine = is_reflected.select((x - x.floor()) * PI, 1).sin();
        let y = is_reflected.select((PI / sine).log() - log_gamma(mirrored), log_gamma(mirrored));
        with_slopes(y, &[(x, digamma(x))])
    }),
    ("digamma", |c| digamma(c.operand(0, DType::F64))),
    ("erfinv", |c| inverse_erf(c.operand(0, DType::F64))),
    ("xlogy", |c| times_logarithm(c.number(0), c.number(1), c.number(1), c.number(1).log())),
    ("special_xlog1py", |c| times_logarithm(c.number(0), c.number(1), c.number(1) + 1, c.number(1).log1p())),
    ("special_entr", |c| {
        let x = c.number(0);
        let y = x.less(0).select(f64::NEG_INFINITY, x.equal(0).select(0, -x * x.log()));
        with_slopes(y, &[(x, -(x.log() + 1))])
    }),
    ("logit", |c| {
        let (x, has_margin) = (c.number(0), c.constant("eps").is_some_and(|margin| margin >= 0.0));
        let low = c.b.scalar(x.dtype(), if has_margin { c.real("eps") } else { 0.0 });
        let is_inside = x.at_least(low) & x.at_most(1.0 - low);
        let p =
            if has_margin { x.less(low).select(low, x.greater(1.0 - low).select(1.0 - low, x)) } else { x };
        let slope = is_inside.select(1.0 / (p * (1.0 - p)), if has_margin { 0.0 } else { f64::NAN });
        with_slopes((p / (1.0 - p)).log(), &[(x, slope)])
    }),
    ("sinc", |c| {
        let x = c.number(0);
        let angle = x.equal(0).select(1, x) * PI;
        x.equal(0).select(1, angle.sin() / angle)
    }),
];

/// `x * logarithm`, and zero where `x` is. The logarithm is of `argument`, which rises as `y` does.
fn times_logarithm<'g>(x: Val<'g>, y: Val<'g>, argument: Val<'g>, logarithm: Val<'g>) -> Val<'g> {
    let product = (x.equal(0) & !is_nan(y)).select(0, x * logarithm);
    with_slopes(product, &[(x, (x.equal(0) & argument.at_most(0)).select(0, logarithm)), (y, x / argument)])
}

/// The series hold from this far above zero.
const SHIFT: i32 = 8;

/// `x`, whether it is negative, and `1 - x` in its place where it is.
fn reflect(x: Val<'_>) -> (Val<'_>, Val<'_>, Val<'_>) {
    (x, x.less(0), x.less(0).select(1.0 - x, x))
}

/// The polynomial with these coefficients, the constant first.
fn polynomial<'g>(x: Val<'g>, coefficients: &[f64]) -> Val<'g> {
    let zero = x.builder().scalar(x.dtype(), 0);
    coefficients.iter().rev().fold(zero, |higher, &coefficient| higher * x + coefficient)
}

/// Stirling's series.
fn log_gamma(x: Val<'_>) -> Val<'_> {
    let z = x + SHIFT;
    let tail = polynomial(1.0 / z.square(), &[1.0 / 12.0, -1.0 / 360.0, 1.0 / 1260.0, -1.0 / 1680.0]) / z;
    let skipped = (1..SHIFT).fold(x, |product, step| product * (x + step));
    (z - 0.5) * z.log() - z + 0.5 * TAU.ln() + tail - skipped.log()
}

fn digamma(x: Val<'_>) -> Val<'_> {
    let (x, is_reflected, mirrored) = reflect(x);
    let angle = is_reflected.select((x - x.floor()) * PI, 1);
    let value = positive_digamma(mirrored) - is_reflected.select(PI * angle.cos() / angle.sin(), 0);
    (is_reflected & x.equal(x.floor())).select(f64::NAN, value)
}

fn positive_digamma(x: Val<'_>) -> Val<'_> {
    let z = x + SHIFT;
    let tail = polynomial(1.0 / z.square(), &[0.0, 1.0 / 12.0, -1.0 / 120.0, 1.0 / 252.0, -1.0 / 240.0]);
    (0..SHIFT).fold(z.log() - 0.5 / z - tail, |total, step| total - 1.0 / (x + step))
}

/// Winitzki's approximation, then Newton's steps. The last of those gives the gradient.
fn inverse_erf(y: Val<'_>) -> Val<'_> {
    const A: f64 = 0.147;
    let fixed = y.stop_gradient();
    let logarithm = (-fixed.square()).log1p();
    let middle = logarithm * 0.5 + 2.0 / (PI * A);
    let guess = ((middle.square() - logarithm / A).sqrt() - middle).max(0).sqrt() * fixed.sign();
    let refined = [fixed, fixed, y, y]
        .into_iter()
        .fold(guess, |x, y| x - (x.erf() - y) * x.square().exp() / FRAC_2_SQRT_PI);
    let x = fixed.abs().equal(1).select(fixed * f64::INFINITY, refined);
    with_slopes(x, &[(y, x.square().exp() / FRAC_2_SQRT_PI)])
}
