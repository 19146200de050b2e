//! The kernels that a training step spends its time in, for tests and benchmarks.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use anfora_core::DType::{F32, I32, I64};
use anfora_core::{Binary, Reduction, Scalar, Unary};
use anfora_program::Role;

use crate::{KernelBuilder, KernelVal};

fn row_mean<'k>(k: &KernelBuilder, x: KernelVal<'k>) -> KernelVal<'k> {
    x.reduce(Reduction::Sum) * (1.0 / k.extents[k.extents.len() - 1] as f64)
}

/// Updates a weight and two moments in place.
pub fn adamw(k: &KernelBuilder, gradient: KernelVal) {
    let hyper = |value: f64| k.listed(F32, &[value.into()], &k.uniform());
    let views = [(); 3].map(|()| k.view(Role::State, F32, &k.per_point()));
    let [weight, mean, square] = [0, 1, 2].map(|at| k.load(&views[at]));
    let mean = mean * hyper(0.9) + gradient * hyper(0.1);
    let square = square.unary(Unary::Abs) * hyper(0.999) + gradient * gradient * hyper(0.001);
    let step = mean * hyper(1e-3) / (square.unary(Unary::Sqrt) * hyper(1.5) + hyper(1e-3));
    for (value, view) in [weight * hyper(0.9999) - step, mean, square].into_iter().zip(&views) {
        value.write(view, None);
    }
}

fn normal_cdf(x: KernelVal) -> KernelVal {
    (x * FRAC_1_SQRT_2).unary(Unary::Erf) * 0.5 + 0.5
}

/// Stores both the sum and its activation.
pub fn bias_gelu(k: &KernelBuilder, x: KernelVal) {
    let sum = x + k.input(x.dtype(), &k.per_column());
    sum.output();
    (sum * normal_cdf(sum)).output();
}

pub fn gelu_backward(k: &KernelBuilder) {
    let (x, gradient) = (k.floats() * 4.0, k.floats());
    let density = (x * x * -0.5).unary(Unary::Exp) * (2.0 * PI).sqrt().recip();
    (gradient * (normal_cdf(x) + x * density)).output();
}

/// In place, with the log of each row's sum.
pub fn softmax(k: &KernelBuilder) {
    let view = k.view(Role::State, F32, &k.per_point());
    let x = k.load(&view) * 3.0;
    let peak = x.reduce(Reduction::Max);
    let exp = (x - peak).unary(Unary::Exp);
    let sum = exp.reduce(Reduction::Sum);
    (exp * (sum.like(1.0) / sum)).write(&view, None);
    (sum.unary(Unary::Log) + peak).store(&k.per_row());
}

/// Adds a residual in place, and normalises the sum.
pub fn layer_norm(k: &KernelBuilder) {
    let view = k.view(Role::State, F32, &k.per_point());
    let x = k.load(&view) + k.floats();
    x.write(&view, None);
    let mean = row_mean(k, x);
    let centred = x - mean;
    let scale = x.like(1.0) / (row_mean(k, centred * centred) + 0.1).unary(Unary::Sqrt);
    (centred * scale * k.input(F32, &k.per_column()) + k.input(F32, &k.per_column())).output();
    mean.store(&k.per_row());
    scale.store(&k.per_row());
}

/// The gradients of the input, the gain and the bias.
pub fn layer_norm_backward(k: &KernelBuilder) {
    let (x, gradient) = (k.floats(), k.floats());
    let (mean, scale) = (k.input(F32, &k.per_row()), k.input(F32, &k.per_row()));
    let normal = (x - mean) * scale;
    let weighted = gradient * k.input(F32, &k.per_column());
    ((weighted - row_mean(k, weighted) - normal * row_mean(k, weighted * normal)) * scale).output();
    (gradient * normal).accumulate(Reduction::Sum, &k.per_column());
    gradient.accumulate(Reduction::Sum, &k.per_column());
}

/// The summed loss, and its gradient.
pub fn cross_entropy(k: &KernelBuilder) {
    let (rows, classes) = (k.extents[0], k.extents[1]);
    let labels: Vec<_> = (0..rows).map(|row| Scalar::Int((row * 7 % (classes + 1)) as i64 - 1)).collect();
    let hit = k.index(I64, 0, &[0, 1]).binary(Binary::Eq, k.listed(I64, &labels, &[1, 0]));
    let x = k.floats();
    let shifted = x - x.reduce(Reduction::Max);
    let exp = shifted.unary(Unary::Exp);
    let sum = exp.reduce(Reduction::Sum);
    let picked = hit.select(shifted, x.like(0.0)).reduce(Reduction::Sum);
    (sum.unary(Unary::Log) - picked).accumulate(Reduction::Sum, &[0, 0]);
    (exp / sum - hit.cast(F32)).output();
}

/// Keeps the mask too.
pub fn dropout(k: &KernelBuilder) {
    let mut bits = k.index(I32, 0x7fff_ff00, &k.per_point()).binary(Binary::Xor, k.input(I32, &k.uniform()));
    for multiplier in [0x7feb_352d, 0x846c_a68b_u32 as i32] {
        bits =
            bits.binary(Binary::Xor, bits.binary(Binary::ShiftRight, bits.like(16))) * bits.like(multiplier);
    }
    let sample = bits.binary(Binary::ShiftRight, bits.like(8)).cast(F32) * 2f64.powi(-24);
    let keep = sample.like(0.25).binary(Binary::Le, sample);
    keep.select(k.floats() * 1.25, sample.like(0.0)).output();
    keep.output();
}
