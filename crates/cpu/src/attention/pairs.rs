//! Attention in `bf16`, on a unit that multiplies pairs of it.
//!
//! Tiles are filled and computed in `f32`. Before its first matmul, an operand is rounded to words of two neighbours
//! along the sum. Those take the tile's first rows or columns, so its steps stay as they were. Without a unit, the
//! tiles are the operands.

use super::FlashAttention;
use super::tile::{Strided, padded};
use crate::gemm::{AMX_SIDE, GemmBlock, Loops, Series, amx_loop, rounding};
use crate::isa::{Bf16Unit, Isa};

#[derive(Clone, Copy)]
pub struct PairUnit {
    pub multiply: unsafe fn(&GemmBlock, &Series),
    /// AMX takes whole tiles along `k`, and only rows of the tall operand.
    pub is_amx: bool,
    round: rounding::Round,
}

impl PairUnit {
    pub fn is_in(isa: Isa) -> bool {
        isa.bf16_unit().is_some_and(|unit| unit != Bf16Unit::Neon)
    }

    /// `None` also if the system refuses the unit.
    pub fn new(isa: Isa) -> Option<Self> {
        let vectors = Loops::of_bf16(isa).filter(|_| Self::is_in(isa)).map(|loops| loops.multiply_series);
        let multiply = vectors.or_else(|| amx_loop(isa))?;
        Some(Self { multiply, is_amx: vectors.is_none(), round: rounding::for_unit(isa) })
    }

    /// The words that a sum of so many terms takes.
    pub fn words(self, depth: usize) -> usize {
        depth.next_multiple_of(if self.is_amx { AMX_SIDE } else { 2 }) / 2
    }

    /// Pairs the neighbours in each row. Both matrices must be valid for these extents, [`padded`].
    unsafe fn pair(self, from: Strided, to: Strided, [rows, depth]: [usize; 2]) {
        // SAFETY: the caller's promise. The words take no more room than the padded terms.
        unsafe { (self.round)(from.as_tall(), to.as_tall(), [rows, depth, self.words(depth)]) }
    }
}

/// Stores rows of floats as `bf16`.
///
/// # Safety
/// Both matrices must be valid for these extents, and the rows of `from` contiguous.
#[inline(always)]
pub unsafe fn narrow(from: Strided, to: Strided, [rows, columns]: [usize; 2]) {
    for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe {
            let floats = std::slice::from_raw_parts(from.float(row, 0), columns);
            if to.steps[1] == 2 {
                let halves = std::slice::from_raw_parts_mut(to.at(row, 0).start.cast(), columns);
                halves.iter_mut().zip(floats).for_each(|(to, &x)| *to = rounding::nearest_bf16(x));
            } else {
                floats
                    .iter()
                    .enumerate()
                    .for_each(|(column, &x)| *to.at(row, column).start.cast() = rounding::nearest_bf16(x));
            }
        }
    }
}

impl FlashAttention {
    /// Whether the queries are scaled as they are loaded, and so the keys for the queries' gradient. That would
    /// round an operand of the unit's, unless the scale is a power of two.
    fn scales_early(&self) -> bool {
        self.unit.is_none() || (self.step.scale as f32).to_bits().trailing_zeros() >= f32::MANTISSA_DIGITS - 1
    }

    pub(super) fn scale_early(&self, tile: &mut [f32]) {
        self.scale_if(self.scales_early(), tile);
    }

    /// For the scores, and their gradient.
    pub(super) fn scale_late(&self, tile: &mut [f32]) {
        self.scale_if(!self.scales_early(), tile);
    }

    fn scale_if(&self, is_due: bool, tile: &mut [f32]) {
        if is_due && self.step.scale != 1.0 {
            // SAFETY: the loops suit the processor.
            unsafe { (self.row_loops.scale)(tile, self.step.scale as f32) }
        }
    }

    /// Makes a tile the wide operand of a matmul.
    ///
    /// # Safety
    /// The tile must be valid for these extents, with both [`padded`].
    pub(super) unsafe fn make_wide(&self, tile: Strided, [depth, columns]: [usize; 2]) {
        if let Some(unit) = self.unit {
            // SAFETY: the caller makes the same promise.
            unsafe { unit.pair(tile.transposed(), tile.transposed(), [columns, depth]) }
        }
    }

    /// A tile as the tall operand of a matmul. Its pairs go to `room`, which may be the tile.
    ///
    /// # Safety
    /// Both must be valid for these extents, with the depth [`padded`].
    pub(super) unsafe fn tall(&self, tile: Strided, [rows, depth]: [usize; 2], room: Strided) -> Strided {
        let Some(unit) = self.unit else { return tile };
        // SAFETY: the caller makes the same promise.
        unsafe { unit.pair(tile, room, [rows, depth]) };
        room
    }

    /// The room that [`tall_transpose`](Self::tall_transpose) takes, for a block of this width.
    pub(super) fn transpose_floats(&self, width: usize) -> usize {
        self.unit.map_or(0, |unit| 2 * unit.words(self.rows) * width.next_multiple_of(AMX_SIDE))
    }

    /// The transpose of a block, as the tall operand of a matmul. The block stays as it is.
    ///
    /// # Safety
    /// The block must be valid for these extents, with the width [`padded`].
    pub(super) unsafe fn tall_transpose(
        &self,
        block: Strided,
        [depth, width]: [usize; 2],
        room: &mut [f32],
    ) -> Strided {
        let Some(unit) = self.unit else { return block.transposed() };
        let (words, (by_columns, by_rows)) = (unit.words(depth), room.split_at_mut(room.len() / 2));
        let (by_columns, by_rows) = (Strided::of(by_columns, padded(width)), Strided::of(by_rows, words));
        // SAFETY: the caller's promise, and the loops suit the processor. Each half of the room takes the words.
        unsafe {
            unit.pair(block.transposed(), by_columns.transposed(), [width, depth]);
            if !unit.is_amx {
                return by_columns.transposed();
            }
            (self.row_loops.copy)(by_columns.transposed(), by_rows, [width, words]);
        }
        by_rows
    }
}
