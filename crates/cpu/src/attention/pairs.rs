//! Attention in `bf16`, on a unit that multiplies pairs of it.
//!
//! The tiles stay in `f32`, and each matmul packs its two. Probabilities and their gradient are rounded beforehand, so
//! packing only drops zeros. The scale is applied to results, as it would round an operand.

use super::tile::{LANES, Strided};
use super::{FlashAttention, carve};
use crate::gemm::{AMX_SIDE, GemmBlock, Loops, Series, amx_loop};
use crate::isa::Isa;

#[derive(Clone, Copy)]
pub struct PairUnit {
    pub multiply: unsafe fn(&GemmBlock, &Series),
    /// AMX takes whole tiles along `k`, and only rows of the tall operand.
    pub is_amx: bool,
}

impl PairUnit {
    pub fn new(isa: Isa) -> Option<Self> {
        let vectors = Loops::of_bf16(isa).filter(|loops| loops.terms == 2);
        let in_vectors = vectors.map(|loops| Self { multiply: loops.multiply_series, is_amx: false });
        in_vectors.or_else(|| amx_loop(isa).map(|multiply| Self { multiply, is_amx: true }))
    }
}

/// The nearest `bf16`, as a float.
#[inline(always)]
fn rounded(x: f32) -> f32 {
    let bits = x.to_bits();
    let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    f32::from_bits(if x.is_nan() { f32::NAN.to_bits() } else { nearest & !0xffff })
}

#[inline(always)]
pub fn round(floats: &mut [f32], factor: f32) {
    floats.iter_mut().for_each(|x| *x = rounded(*x * factor));
}

/// Stores rows of floats as `bf16`.
///
/// # Safety
/// Both matrices must be valid for these extents, and the rows of `from` contiguous.
#[inline(always)]
pub unsafe fn narrow(from: Strided, to: Strided, extents: [usize; 2]) {
    // SAFETY: the caller's promise.
    unsafe { store_halves(from, to, extents, rounded) }
}

/// The same for floats that need no rounding. Neighbours in a row so become a pair.
///
/// # Safety
/// As for [`narrow`].
#[inline(always)]
pub unsafe fn pair_columns(from: Strided, to: Strided, extents: [usize; 2]) {
    // SAFETY: the caller's promise.
    unsafe { store_halves(from, to, extents, |x| x) }
}

#[inline(always)]
unsafe fn store_halves(from: Strided, to: Strided, [rows, columns]: [usize; 2], round: impl Fn(f32) -> f32) {
    let half = |x: f32| (round(x).to_bits() >> 16) as u16;
    for row in 0..rows {
        // SAFETY: the promise of `narrow`.
        unsafe {
            let floats = std::slice::from_raw_parts(from.float(row, 0), columns);
            if to.steps[1] == 2 {
                let halves = std::slice::from_raw_parts_mut(to.at(row, 0).start.cast(), columns);
                halves.iter_mut().zip(floats).for_each(|(to, &x)| *to = half(x));
            } else {
                floats.iter().enumerate().for_each(|(column, &x)| *to.at(row, column).start.cast() = half(x));
            }
        }
    }
}

/// Makes a row of pairs of each two rows, and of an odd last one with zeros.
///
/// # Safety
/// As for [`narrow`], with half the rows for `to`.
#[inline(always)]
pub unsafe fn pair_rows(from: Strided, to: Strided, [rows, columns]: [usize; 2]) {
    // SAFETY: the caller's promise.
    unsafe {
        let bits = |row: usize| std::slice::from_raw_parts(from.float(row, 0).cast::<u32>(), columns);
        for row in (0..rows).step_by(2) {
            let words = std::slice::from_raw_parts_mut(to.float(row / 2, 0).cast::<u32>(), columns);
            let (high, kept) = if row + 1 < rows { (bits(row + 1), !0xffff) } else { (bits(row), 0) };
            for ((word, low), high) in words.iter_mut().zip(bits(row)).zip(high) {
                *word = low >> 16 | high & kept;
            }
        }
    }
}

impl FlashAttention {
    /// The floats for each of a matmul's two operands in pairs, and for one more before it is transposed.
    pub(super) fn pair_floats(&self) -> [usize; 3] {
        let [short, long] = [self.rows.max(LANES), self.step.width.max(self.step.value_width)];
        let words = short.next_multiple_of(AMX_SIDE) * short.max(long).next_multiple_of(AMX_SIDE) / 2;
        [if self.unit.is_some() { words } else { 0 }; 3]
    }

    /// Without a unit, the queries are scaled as they are loaded, and so are the keys for the queries' gradient.
    pub(super) fn scale_early(&self, tile: &mut [f32]) {
        if self.unit.is_none() {
            // SAFETY: the loops suit the processor.
            unsafe { (self.row_loops.scale)(tile, self.step.scale as f32) }
        }
    }

    /// With one, the scores are.
    pub(super) fn scale_scores(&self, scores: &mut [f32]) {
        if self.unit.is_some() {
            // SAFETY: the loops suit the processor.
            unsafe { (self.row_loops.scale)(scores, self.step.scale as f32) }
        }
    }

    /// Prepares a tile that has been computed, and `factor` times which is an operand of the unit's.
    pub(super) fn round_for_unit(&self, tile: &mut [f32], factor: f32) {
        if self.unit.is_some() {
            // SAFETY: the loops suit the processor.
            unsafe { (self.row_loops.round)(tile, factor) }
        }
    }

    /// The operands in words, and how many of those lie along `k`.
    ///
    /// # Safety
    /// As for [`multiply`](Self::multiply).
    pub(super) unsafe fn paired(
        &self,
        PairUnit { is_amx, .. }: PairUnit,
        [tall, wide]: [Strided; 2],
        [rows, columns, depth]: [usize; 3],
        scratch: &mut [f32],
    ) -> ([Strided; 2], usize) {
        let (loops, words) =
            (self.row_loops, if is_amx { depth.next_multiple_of(AMX_SIDE) } else { depth }.div_ceil(2));
        let [by_rows, by_columns, panel] = carve(scratch, self.pair_floats());
        let [height, stride] = [rows, columns].map(|extent| extent.next_multiple_of(AMX_SIDE));
        if 2 * words > depth {
            by_rows[..rows * words].fill(0.0);
            panel[depth / 2 * stride..words * stride].fill(0.0);
        }
        let (by_rows, by_columns, panel) =
            (Strided::of(by_rows, words), Strided::of(by_columns, height), Strided::of(panel, stride));
        // SAFETY: the caller's promise, and the loops suit the processor. Of the three extents, two are a tile's
        // and one is a head's width, for which `pair_floats` has room.
        unsafe {
            (loops.pair_rows)(wide, panel, [depth, self.whole_vectors(columns)]);
            if tall.steps[1] == 4 {
                (loops.pair_columns)(
                    tall,
                    Strided { steps: [by_rows.steps[0], 2], ..by_rows },
                    [rows, depth],
                );
                return ([by_rows, panel], words);
            }
            (loops.pair_rows)(tall.transposed(), by_columns, [depth, rows]);
            if !is_amx {
                return ([by_columns.transposed(), panel], words);
            }
            (loops.copy)(by_columns.transposed(), by_rows, [rows, depth.div_ceil(2)]);
        }
        ([by_rows, panel], words)
    }
}
