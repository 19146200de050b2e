//! Compiled kernels against the same formulas fused by hand in AVX2 intrinsics.
//!
//! The hand-fused loops use the back end's approximations of `exp` and `erf`, and count at their best
//! of one, two and four interleaved vectors.

use std::arch::x86_64::*;
use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E, PI};

use anfora_conformance::{Case, KernelBuilder, formulas};
use anfora_core::Tensor;
use anfora_cpu::Options;

use crate::race::{Race, Runner, runner};

/// `N` vectors, whose instructions are interleaved.
///
/// Invariant: this module's code runs only where `main` has found AVX2 and FMA.
#[derive(Clone, Copy)]
struct Wide<const N: usize>([__m256; N]);

macro_rules! each {
    ($at:ident => $lanes:expr) => {{
        #[allow(unused_unsafe)] // Not needed inside a function that enables the instructions.
        // SAFETY: the processor has the instructions, and each loop stays inside its case's tensors.
        unsafe {
            let mut result = [_mm256_setzero_ps(); N];
            for ($at, result) in result.iter_mut().enumerate() {
                *result = $lanes;
            }
            Wide(result)
        }
    }};
}

macro_rules! operators {
    ($($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl<const N: usize> std::ops::$operator for Wide<N> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each!(at => $intrinsic(self.0[at], other.0[at]))
            }
        }
    )*};
}
operators!(Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl<const N: usize> Wide<N> {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        each!(_at => _mm256_set1_ps(value))
    }

    #[inline(always)]
    fn load(from: *const f32, start: usize) -> Self {
        each!(at => _mm256_loadu_ps(from.add(start + 8 * at)))
    }

    #[inline(always)]
    fn store(self, to: *mut f32, start: usize) {
        // SAFETY: each loop stays inside its case's tensors.
        unsafe { to.add(start).cast::<Self>().write_unaligned(self) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        each!(at => _mm256_fmadd_ps(self.0[at], factor.0[at], addend.0[at]))
    }

    #[inline(always)]
    fn clamp(self, low: f32, high: f32) -> Self {
        each!(at => _mm256_min_ps(_mm256_set1_ps(high), _mm256_max_ps(_mm256_set1_ps(low), self.0[at])))
    }

    /// The highest power comes first.
    #[inline(always)]
    fn polynomial<const M: usize>(self, coefficients: [f32; M]) -> Self {
        let mut sum = Self::splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            sum = sum.mul_add(self, Self::splat(coefficient));
        }
        sum
    }

    #[inline(always)]
    fn exp(self) -> Self {
        let (x, shifter) = (self.clamp(-87.5, 89.0), Self::splat(12_583_038.0));
        let shifted = x.mul_add(Self::splat(LOG2_E), shifter);
        let n = shifted - shifter;
        let r = n.mul_add(Self::splat(1.9046542e-9), n.mul_add(Self::splat(-std::f32::consts::LN_2), x));
        let power =
            each!(at => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(shifted.0[at]))));
        r.polynomial([0.0027765036, 0.016733076, 0.0833344, 0.33333087, 0.99999994, 2.0, 2.0]) * power
    }

    #[inline(always)]
    #[allow(clippy::approx_constant)] // A fitted coefficient.
    fn erf(self) -> Self {
        let x = self.clamp(-3.9375, 3.9375);
        let above = (x * x).polynomial([
            2.066502e-6,
            0.00028506183,
            0.0037382748,
            0.052667864,
            0.18966499,
            1.1283791,
        ]);
        let below = (x * x).polynomial([3.8270304e-5, 0.0011573613, 0.014914132, 0.11381822, 0.501419, 1.0]);
        (above * x / below).clamp(-1.0, 1.0)
    }

    #[inline(always)]
    fn total(self) -> f32 {
        // SAFETY: the processor has the instructions.
        unsafe {
            let mut sum = self.0[0];
            for &vector in &self.0[1..] {
                sum = _mm256_add_ps(sum, vector);
            }
            let half = _mm_add_ps(_mm256_castps256_ps128(sum), _mm256_extractf128_ps::<1>(sum));
            let pair = _mm_add_ps(half, _mm_movehl_ps(half, half));
            _mm_cvtss_f32(_mm_add_ss(pair, _mm_movehdup_ps(pair)))
        }
    }
}

/// The first `M` arguments, in the order in which the formula made them.
fn pointers<const M: usize>(tensors: &mut [Tensor]) -> [*mut f32; M] {
    std::array::from_fn(|at| tensors[at].bytes_mut().as_mut_ptr().cast())
}

#[target_feature(enable = "avx2,fma")]
fn adamw<const N: usize>(tensors: &mut [Tensor], [rows, columns]: [usize; 2]) {
    let [gradients, weights, means, squares] = pointers(tensors);
    let [keep_mean, add_mean, keep_square, add_square, rate, correction, epsilon, decay] =
        std::array::from_fn(|at| Wide::<N>::splat(tensors[4 + at].get(0).as_f64() as f32));
    for at in (0..rows * columns).step_by(8 * N) {
        let (gradient, square) = (Wide::load(gradients, at), Wide::<N>::load(squares, at));
        let mean = Wide::load(means, at).mul_add(keep_mean, gradient * add_mean);
        let square = each!(at => _mm256_andnot_ps(_mm256_set1_ps(-0.0), square.0[at]));
        let square = square.mul_add(keep_square, gradient * gradient * add_square);
        let step = mean * rate / each!(at => _mm256_sqrt_ps(square.0[at])).mul_add(correction, epsilon);
        let weight = Wide::<N>::load(weights, at);
        each!(at => _mm256_fmsub_ps(weight.0[at], decay.0[at], step.0[at])).store(weights, at);
        mean.store(means, at);
        square.store(squares, at);
    }
}

#[target_feature(enable = "avx2,fma")]
fn gelu_backward<const N: usize>(tensors: &mut [Tensor], [rows, columns]: [usize; 2]) {
    let [inputs, gradients, results] = pointers(tensors);
    let splat = Wide::<N>::splat;
    for at in (0..rows * columns).step_by(8 * N) {
        let x = Wide::load(inputs, at) * splat(4.0);
        let density = (x * x * splat(-0.5)).exp() * splat((2.0 * PI).sqrt().recip());
        let cdf = (x * splat(FRAC_1_SQRT_2)).erf().mul_add(splat(0.5), splat(0.5));
        (Wide::load(gradients, at) * x.mul_add(density, cdf)).store(results, at);
    }
}

#[target_feature(enable = "avx2,fma")]
fn layer_norm_backward<const N: usize>(tensors: &mut [Tensor], [rows, columns]: [usize; 2]) {
    let [inputs, gradients, means, scales, gains, results, gain_sums, bias_sums] = pointers(tensors);
    let splat = Wide::<N>::splat;
    for at in (0..columns).step_by(8 * N) {
        splat(0.0).store(gain_sums, at);
        splat(0.0).store(bias_sums, at);
    }
    for row in 0..rows {
        // SAFETY: both have an element for each row.
        let (mean, scale) = unsafe { (splat(*means.add(row)), splat(*scales.add(row))) };
        let (start, mut plain, mut along) = (row * columns, splat(0.0), splat(0.0));
        for at in (0..columns).step_by(8 * N) {
            let (normal, gradient) =
                ((Wide::load(inputs, start + at) - mean) * scale, Wide::load(gradients, start + at));
            let weighted = gradient * Wide::load(gains, at);
            (plain, along) = (plain + weighted, weighted.mul_add(normal, along));
            gradient.mul_add(normal, Wide::load(gain_sums, at)).store(gain_sums, at);
            (gradient + Wide::load(bias_sums, at)).store(bias_sums, at);
        }
        let (plain, along) =
            (splat(plain.total() / -(columns as f32)), splat(along.total() / -(columns as f32)));
        for at in (0..columns).step_by(8 * N) {
            let normal = (Wide::load(inputs, start + at) - mean) * scale;
            let centred = Wide::load(gradients, start + at).mul_add(Wide::load(gains, at), plain);
            (normal.mul_add(along, centred) * scale).store(results, start + at);
        }
    }
}

type HandFused = unsafe fn(&mut [Tensor], [usize; 2]);

pub fn table(race: &Race) {
    println!("\n| kernel | compiled, µs | hand-fused, µs | ratio |\n|---|---|---|---|");
    let row = |name: &str, extents: [usize; 2], formula: fn(&KernelBuilder), loops: [HandFused; 3]| {
        let case = Case::of_kernel(name, 30.0, &extents, 1, formula);
        let [one, two, four] = loops.map(|by_hand| -> Runner {
            // SAFETY: the processor has AVX2 and FMA, and each row is a multiple of 32 long.
            Box::new(move |tensors| unsafe { by_hand(tensors, extents) })
        });
        let compiled = runner(&case, Options { threads: Some(1), ..race.options });
        let [compiled, one, two, four] =
            race.rivals(&case, [compiled, one, two, four]).map(|seconds| seconds * 1e6);
        let by_hand = one.min(two).min(four);
        println!("| {} | {compiled:.0} | {by_hand:.0} | {:.2} |", case.name, compiled / by_hand);
    };
    for extents in [[1, 100_000], [1, 20_000_000]] {
        row("AdamW", extents, |k| formulas::adamw(k, k.floats()), [adamw::<1>, adamw::<2>, adamw::<4>]);
    }
    let loops: [HandFused; 3] = [gelu_backward::<1>, gelu_backward::<2>, gelu_backward::<4>];
    row("GELU backward", [768, 512], formulas::gelu_backward, loops);
    for extents in [[768, 128], [512, 384]] {
        let loops: [HandFused; 3] =
            [layer_norm_backward::<1>, layer_norm_backward::<2>, layer_norm_backward::<4>];
        row("LayerNorm backward", extents, formulas::layer_norm_backward, loops);
    }
}
