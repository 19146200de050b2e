//! The loops between attention's matmuls, compiled for each vector width.
//!
//! Each runs along the first `lanes` floats of a tile's rows, with no sum across them, so that the compiler
//! can vectorise it as it stands.

use std::f32::consts::{LN_2, LOG2_E};

use anfora_core::uniform;

use super::pairs;
use super::tile::{self, LANES, Strided};
use crate::isa::Isa;
use crate::memory::{CACHE_LINE, prefetch};
use crate::nest::EXP;

/// The lanes that a loop keeps in registers. It may so run past the last lane that it was asked for.
const CHUNK: usize = 16;

/// Rows that the next block will load. The loops prefetch one for each row of their own.
#[derive(Clone, Copy, Default)]
pub struct NextRows {
    first: *const u8,
    step: isize,
    bytes: usize,
}

impl NextRows {
    pub fn of(matrix: Strided, columns: usize) -> Self {
        let bytes = if let size @ (2 | 4) = matrix.steps[1] { size as usize * columns } else { 0 };
        Self { first: matrix.start, step: matrix.steps[0], bytes }
    }

    #[inline(always)]
    fn prefetch(self, row: usize) {
        let start = self.first.wrapping_offset((row as isize).wrapping_mul(self.step));
        (0..self.bytes.div_ceil(CACHE_LINE)).for_each(|line| prefetch(start.wrapping_add(line * CACHE_LINE)));
    }
}

/// The state of an online softmax, for each of a tile's lanes.
#[derive(Clone, Copy)]
pub struct Running {
    /// The largest score so far.
    pub largest: [f32; LANES],
    /// The sum of the powers of the scores less that one.
    pub sum: [f32; LANES],
}

/// The random numbers of dropout over a matrix.
#[derive(Clone, Copy)]
pub struct Draws {
    pub stream: u64,
    /// The position of its first element, and the steps to the next row and column.
    pub first: u32,
    pub steps: [u32; 2],
    pub ratio: f32,
    pub scale: f32,
}

impl Draws {
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        let offset = (row as u32)
            .wrapping_mul(self.steps[0])
            .wrapping_add((column as u32).wrapping_mul(self.steps[1]));
        Self { first: self.first.wrapping_add(offset), ..self }
    }

    pub fn transposed(self) -> Self {
        Self { steps: [self.steps[1], self.steps[0]], ..self }
    }
}

/// What the backward pass knows of a query: the terms of its log-sum-exp, and its output times that
/// output's gradient.
pub type QueryStatistics = [f32; 3];

#[inline(always)]
fn mul_add<const FUSED: bool>(a: f32, b: f32, c: f32) -> f32 {
    if FUSED { a.mul_add(b, c) } else { a * b + c }
}

/// `eˣ` for an `x` that is at most about zero. It gives zero below about 2⁻¹²⁶, as subnormals are slow.
#[inline(always)]
fn exp<const FUSED: bool>(x: f32) -> f32 {
    /// Adding this leaves the nearest integer, as the exponent of a float, in the lowest bits.
    const SHIFTER: f32 = (3 << 22) as f32 + 127.0;
    // The power of two is zero from here down. A NaN stays.
    let x = if -88.0 > x { -88.0 } else { x };
    let shifted = mul_add::<FUSED>(x, LOG2_E, SHIFTER);
    let rest = mul_add::<FUSED>(shifted - SHIFTER, -LN_2, x);
    let mut power = EXP[4];
    for coefficient in [EXP[3], EXP[2], EXP[1], EXP[0], 1.0, 1.0] {
        power = mul_add::<FUSED>(power, rest, coefficient);
    }
    power * f32::from_bits(shifted.to_bits() << 23)
}

/// Takes a tile of scores, with a row for each key, into the softmax of its lanes. The scores become their
/// powers, and what `output` has summed so far moves to the same scale.
#[inline(always)]
fn fold<const FUSED: bool>(
    scores: &mut [f32],
    running: &mut Running,
    output: &mut [f32],
    lanes: usize,
    next: NextRows,
) {
    let rows = scores.as_chunks_mut::<CHUNK>().0.as_chunks_mut::<{ LANES / CHUNK }>().0;
    let (mut shifts, mut scales) = ([[0.0; CHUNK]; LANES / CHUNK], [[1.0; CHUNK]; LANES / CHUNK]);
    let (chunks, mut has_grown) = (lanes.min(LANES).div_ceil(CHUNK), false);
    for (at, old) in running.largest.as_chunks_mut::<CHUNK>().0[..chunks].iter_mut().enumerate() {
        let mut largest = *old;
        for row in &*rows {
            largest = std::array::from_fn(|lane| {
                if row[at][lane] > largest[lane] { row[at][lane] } else { largest[lane] }
            });
        }
        shifts[at] =
            std::array::from_fn(|lane| if largest[lane] == f32::NEG_INFINITY { 0.0 } else { largest[lane] });
        if largest != *old {
            // A closure here would not be inlined, and so would lose the processor's fused multiply-add.
            for lane in 0..CHUNK {
                scales[at][lane] = exp::<FUSED>(old[lane] - shifts[at][lane]);
            }
            (*old, has_grown) = (largest, true);
        }
    }
    let mut sums = [[0.0; CHUNK]; LANES / CHUNK];
    for (number, row) in rows.iter_mut().enumerate() {
        next.prefetch(number);
        for at in 0..chunks {
            let mut powers = row[at];
            for lane in 0..CHUNK {
                powers[lane] = exp::<FUSED>(powers[lane] - shifts[at][lane]);
                sums[at][lane] += powers[lane];
            }
            row[at] = powers;
        }
    }
    let (scales, sums) = (scales.as_flattened(), sums.as_flattened());
    for lane in 0..LANES {
        running.sum[lane] = mul_add::<FUSED>(running.sum[lane], scales[lane], sums[lane]);
    }
    if has_grown {
        scale_lanes(output, scales, lanes);
    }
}

#[inline(always)]
fn scale_lanes(tile: &mut [f32], factors: &[f32], lanes: usize) {
    for row in tile.as_chunks_mut::<LANES>().0 {
        multiply_row(row, factors, lanes);
    }
}

#[inline(always)]
fn multiply_row(row: &mut [f32], factors: &[f32], lanes: usize) {
    let pairs = row.as_chunks_mut::<CHUNK>().0.iter_mut().zip(factors.as_chunks::<CHUNK>().0);
    for (chunk, &factors) in pairs.take(lanes.div_ceil(CHUNK)) {
        *chunk = std::array::from_fn(|lane| chunk[lane] * factors[lane]);
    }
}

#[inline(always)]
fn scale(floats: &mut [f32], factor: f32) {
    floats.iter_mut().for_each(|x| *x *= factor);
}

#[inline(always)]
fn add(total: &mut [f32], term: &[f32]) {
    total.iter_mut().zip(term).for_each(|(total, term)| *total += term);
}

#[inline(always)]
fn multiply(tile: &mut [f32], factors: &[f32], lanes: usize) {
    for (row, factors) in tile.as_chunks_mut::<LANES>().0.iter_mut().zip(factors.as_chunks::<LANES>().0) {
        multiply_row(row, factors, lanes);
    }
}

/// Fills a tile with what dropout multiplies each probability by.
#[inline(always)]
fn draw(tile: &mut [f32], draws: Draws, lanes: usize) {
    for (at, row) in tile.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        for (lane, factor) in row[..lanes].iter_mut().enumerate() {
            let number = uniform(draws.stream, draws.at(at, lane).first);
            *factor = if number < draws.ratio { 0.0 } else { draws.scale };
        }
    }
}

/// Turns a tile of scores, with a row for each query, into probabilities, and the gradient of those into
/// that of the scores.
#[inline(always)]
fn unfold<const FUSED: bool>(
    scores: &mut [f32],
    gradient: &mut [f32],
    statistics: &[QueryStatistics],
    lanes: usize,
    next: NextRows,
) {
    let rows = scores.as_chunks_mut::<LANES>().0.iter_mut().zip(gradient.as_chunks_mut::<LANES>().0);
    for (number, ((scores, gradient), &[largest, rest, mean])) in rows.zip(statistics).enumerate() {
        next.prefetch(number);
        let chunks = scores.as_chunks_mut::<CHUNK>().0.iter_mut().zip(gradient.as_chunks_mut::<CHUNK>().0);
        for (scores, gradient) in chunks.take(lanes.div_ceil(CHUNK)) {
            for lane in 0..CHUNK {
                scores[lane] = exp::<FUSED>(scores[lane] - largest - rest);
                gradient[lane] = scores[lane] * (gradient[lane] - mean);
            }
        }
    }
}

macro_rules! row_loops {
    ($($name:ident($($argument:ident: $type:ty),*) = $body:expr;)*) => {
        /// # Safety
        /// Each needs the processor that [`RowLoops::new`] was told of, and those on matrices what their bodies do.
        pub struct RowLoops {
            $(pub $name: unsafe fn($($type),*),)*
        }

        macro_rules! compiled {
            ($V:ty, $fused:expr, $attribute:meta) => {{
                type V = $V;
                const FUSED: bool = $fused;
                $(#[$attribute]
                unsafe fn $name($($argument: $type),*) {
                    $body($($argument),*)
                })*
                &RowLoops { $($name),* }
            }};
        }
    };
}

row_loops! {
    // SAFETY: the caller makes the same promise.
    copy(from: Strided, to: Strided, extents: [usize; 2]) = |from, to, extents| unsafe { tile::copy::<V>(from, to, extents) };
    // SAFETY: likewise.
    narrow(from: Strided, to: Strided, extents: [usize; 2]) = |from, to, extents| unsafe { pairs::narrow(from, to, extents) };
    fold(scores: &mut [f32], running: &mut Running, output: &mut [f32], lanes: usize, next: NextRows) = self::fold::<FUSED>;
    unfold(scores: &mut [f32], gradient: &mut [f32], statistics: &[QueryStatistics], lanes: usize, next: NextRows) = self::unfold::<FUSED>;
    draw(tile: &mut [f32], draws: Draws, lanes: usize) = self::draw;
    multiply(tile: &mut [f32], factors: &[f32], lanes: usize) = self::multiply;
    scale_lanes(tile: &mut [f32], factors: &[f32], lanes: usize) = self::scale_lanes;
    scale(floats: &mut [f32], factor: f32) = self::scale;
    add(total: &mut [f32], term: &[f32]) = self::add;
}

impl RowLoops {
    pub fn new(isa: Isa) -> &'static Self {
        match isa.vectors() {
            #[cfg(target_arch = "x86_64")]
            crate::Vectors::Avx512 => {
                compiled!(
                    std::arch::x86_64::__m512,
                    true,
                    target_feature(enable = "avx512f,avx512dq,avx2,fma")
                )
            }
            #[cfg(target_arch = "x86_64")]
            crate::Vectors::Avx2 => {
                compiled!(std::arch::x86_64::__m256, true, target_feature(enable = "avx2,fma"))
            }
            _ => compiled!([f32; 4], cfg!(target_arch = "aarch64"), inline(never)),
        }
    }
}
