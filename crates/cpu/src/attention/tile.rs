//! Small matrices in a thread's scratch: how they are filled, emptied and multiplied.

use std::mem::MaybeUninit;

use super::{FlashAttention, blocks};
use crate::gemm::{GemmBlock, Matrix, ROWS, Series, Vector, rounding};
use crate::widen::{Rows, Widen};

/// The columns of a tile of scores: whole register tiles for every vector width.
pub const LANES: usize = 64;

/// The lanes of the widest vector.
pub const GRANULE: usize = rounding::GRANULE;

/// A row of `width` floats, with room for whole vectors.
pub fn padded(width: usize) -> usize {
    width.next_multiple_of(GRANULE)
}

/// The rows of a tile that leaves most of a first-level cache of this size to its operands.
pub fn rows_that_fit(cache_bytes: usize) -> usize {
    // Whole register tiles, and whole squares to transpose.
    const UNIT: usize = 8 * ROWS;
    (cache_bytes * 3 / 8 / (LANES * size_of::<f32>()) / UNIT).clamp(1, 2) * UNIT
}

/// A matrix anywhere in memory.
#[derive(Clone, Copy)]
pub struct Strided {
    pub start: *mut u8,
    /// In bytes, to the next row and the next column.
    pub steps: [isize; 2],
    /// If its elements are half floats. Only [`FlashAttention::load`] and `store` take those.
    pub widen: Option<Widen>,
}

impl Strided {
    /// Floats in rows of `stride`.
    pub fn of(floats: &mut [f32], stride: usize) -> Self {
        Self { start: floats.as_mut_ptr().cast(), steps: [stride as isize * 4, 4], widen: None }
    }

    fn of_strip(floats: &mut MaybeUninit<[[f32; LANES]; GRANULE]>) -> Self {
        Self { start: floats.as_mut_ptr().cast(), steps: [4 * LANES as isize, 4], widen: None }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        let offset = (row as isize)
            .wrapping_mul(self.steps[0])
            .wrapping_add((column as isize).wrapping_mul(self.steps[1]));
        Self { start: self.start.wrapping_offset(offset), ..self }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { steps: [self.steps[1], self.steps[0]], ..self }
    }

    /// With its columns along the sum.
    pub fn as_tall(self) -> Matrix {
        Matrix { start: self.start, step: self.steps[0], k_step: self.steps[1] }
    }

    fn widened_to(self, to: Self, extents: [usize; 2]) -> Rows {
        Rows { from: self.start, from_steps: self.steps, to: to.start, to_step: to.steps[0], extents }
    }

    #[inline(always)]
    pub fn float(self, row: usize, column: usize) -> *mut f32 {
        self.at(row, column).start.cast()
    }
}

/// Copies a matrix of floats.
///
/// # Safety
/// The processor must have `V`, and both matrices must be valid for these extents, and apart.
#[inline(always)]
pub unsafe fn copy<V: Vector>(mut from: Strided, mut to: Strided, [mut rows, mut columns]: [usize; 2]) {
    if to.steps[1] != 4 {
        (from, to, rows, columns) = (from.transposed(), to.transposed(), columns, rows);
    }
    // The rows and columns that the fast loops cover.
    let mut done = [0, 0];
    // SAFETY: the caller's promise.
    unsafe {
        match (from.steps, to.steps[1]) {
            ([_, step @ (0 | 4)], 4) => {
                done = [rows, columns - columns % V::LANES];
                for row in 0..rows {
                    let (from, to) = (from.at(row, 0).start, to.at(row, 0).start);
                    for at in (0..done[1] / V::LANES).map(|vector| vector * size_of::<V>()) {
                        if step == 0 { V::splat(from) } else { V::load(from.add(at)) }.store(to.add(at));
                    }
                }
            }
            ([4, _], 4) => {
                done = [rows - rows % V::SQUARE, columns - columns % V::SQUARE];
                for column in (0..done[1]).step_by(V::SQUARE) {
                    for row in (0..done[0]).step_by(V::SQUARE) {
                        V::transpose(
                            from.at(row, column).start,
                            from.steps[1],
                            to.at(row, column).start,
                            to.steps[0],
                        );
                    }
                }
            }
            _ => {}
        }
        for row in if done[1] == columns { done[0] } else { 0 }..rows {
            for column in if row < done[0] { done[1] } else { 0 }..columns {
                *to.float(row, column) = *from.float(row, column);
            }
        }
    }
}

impl FlashAttention {
    /// `columns`, as whole vectors.
    pub(super) fn whole_vectors(&self, columns: usize) -> usize {
        columns.next_multiple_of(if self.unit.is_some() { GRANULE } else { self.loops.lanes })
    }

    /// Fills a tile, whose rows are `stride` apart, and makes the rest of each row's last vector zero.
    ///
    /// # Safety
    /// `from` must be valid for these extents.
    pub(super) unsafe fn load(
        &self,
        tile: &mut [f32],
        stride: usize,
        from: Strided,
        [rows, columns]: [usize; 2],
    ) {
        let tile = &mut tile[..rows * stride];
        if self.whole_vectors(columns) > columns {
            tile.fill(0.0);
        }
        // SAFETY: the caller's promise. The tile has these rows, and no caller's rows are longer than its stride.
        unsafe {
            let to = Strided::of(tile, stride);
            match from.widen {
                None => (self.row_loops.copy)(from, to, [rows, columns]),
                Some(widen) if from.steps[0] == 2 => self.widen_transposed(widen, from, to, [rows, columns]),
                Some(widen) => widen(from.widened_to(to, [rows, columns])),
            }
        }
    }

    /// Half floats that lie by columns are widened along them, a strip at a time, and then transposed.
    ///
    /// # Safety
    /// Both matrices must be valid for these extents, and `widen` suit `from`.
    unsafe fn widen_transposed(&self, widen: Widen, from: Strided, to: Strided, [rows, columns]: [usize; 2]) {
        let mut floats = MaybeUninit::uninit();
        let strip = Strided::of_strip(&mut floats);
        for across in blocks(0..columns, GRANULE) {
            for down in blocks(0..rows, LANES) {
                let (from, to) = (from.at(down.start, across.start), to.at(down.start, across.start));
                // SAFETY: the caller's promise. The part of the strip that is read has just been written.
                unsafe {
                    widen(from.transposed().widened_to(strip, [across.len(), down.len()]));
                    (self.row_loops.copy)(strip.transposed(), to, [down.len(), across.len()]);
                }
            }
        }
    }

    /// Empties a tile into a result.
    ///
    /// # Safety
    /// Both matrices must be valid for these extents.
    pub(super) unsafe fn store(&self, tile: Strided, to: Strided, [rows, columns]: [usize; 2]) {
        let (loops, mut floats) = (self.row_loops, MaybeUninit::uninit());
        let strip = Strided::of_strip(&mut floats);
        // SAFETY: the caller's promise. The part of the strip that is read has just been written.
        unsafe {
            if to.widen.is_none() {
                return (loops.copy)(tile, to, [rows, columns]);
            }
            for down in blocks(0..rows, GRANULE) {
                for across in blocks(0..columns, LANES) {
                    (loops.copy)(tile.at(down.start, across.start), strip, [down.len(), across.len()]);
                    (loops.narrow)(strip, to.at(down.start, across.start), [down.len(), across.len()]);
                }
            }
        }
    }

    /// `result = tall @ wide`, or `+=` if it `accumulates`.
    ///
    /// # Safety
    /// The three must be valid for these extents, with the columns as whole vectors. The rows of `wide` and of
    /// `result` must be contiguous. Both operands must have been made ready as such, to this depth or beyond.
    pub(super) unsafe fn multiply(
        &self,
        result: Strided,
        [tall, wide]: [Strided; 2],
        [rows, columns, depth]: [usize; 3],
        accumulates: bool,
    ) {
        let (depth, multiply, panel) = match self.unit {
            Some(unit) => (unit.words(depth), unit.multiply, LANES),
            None => (depth, self.loops.multiply_series, self.loops.panel()),
        };
        let block = GemmBlock {
            windows: None,
            tall: tall.as_tall(),
            panels: Matrix { start: wide.start, step: panel as isize * 4, k_step: wide.steps[0] },
            result: result.start,
            result_step: result.steps[0],
            prefetches_result: false,
            columns,
            depth,
            accumulates,
            streams: &[],
            written_streams: 0,
        };
        // SAFETY: the caller's promise, and the loop suits the processor.
        unsafe { multiply(&block, &Series { count: 1, rows, steps: [0; 3] }) }
    }
}
