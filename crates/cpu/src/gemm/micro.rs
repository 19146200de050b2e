//! The microkernel: a tile of the result that stays in registers for a whole block along `k`.

use super::pack::Matrix;
use super::vector::{Vector, prefetch};
use crate::memory::CACHE_LINE;
use crate::sweep::Operand;

/// With two vectors to a row this fills sixteen registers, and with four it fills thirty-two.
pub const ROWS: usize = 6;

/// Up to [`ROWS`] rows of the tall operand, times a block of the wide one.
pub struct Sliver<'a> {
    pub tall: Matrix,
    /// Its `step` leads from panel to panel.
    pub panels: Matrix,
    pub result: *mut u8,
    pub result_step: isize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Whether to add to the result, or replace it.
    pub accumulates: bool,
    /// What the epilogue will touch. Fetching it now hides the wait behind the arithmetic.
    pub streams: &'a [Operand],
    /// The row of `streams` that is this sliver's first.
    pub first_row: usize,
}

/// # Safety
/// The processor must have `V`. The matrices must be valid for these extents, with the columns
/// rounded up to whole vectors.
#[inline(always)]
pub unsafe fn multiply<V: Vector>(sliver: &Sliver) {
    // SAFETY: the caller's promise.
    unsafe {
        match sliver.rows {
            1 => panels::<V, 1>(sliver),
            2 => panels::<V, 2>(sliver),
            3 => panels::<V, 3>(sliver),
            4 => panels::<V, 4>(sliver),
            5 => panels::<V, 5>(sliver),
            _ => panels::<V, ROWS>(sliver),
        }
    }
}

#[inline(always)]
unsafe fn panels<V: Vector, const R: usize>(sliver: &Sliver) {
    for (panel, column) in (0..sliver.columns).step_by(V::WIDTH * V::LANES).enumerate() {
        for stream in sliver.streams {
            let start = stream.address.wrapping_offset(column as isize * stream.lane_step);
            for row in sliver.first_row..sliver.first_row + R {
                for line in (0..V::WIDTH * size_of::<V>()).step_by(CACHE_LINE) {
                    prefetch(start.wrapping_offset(row as isize * stream.row_step).wrapping_add(line));
                }
            }
        }
        let (wide, result) =
            (sliver.panels.at(panel, 0), sliver.result.wrapping_add(column * size_of::<V::Element>()));
        // SAFETY: the promise of `multiply`.
        unsafe {
            match (sliver.columns - column).div_ceil(V::LANES) {
                1 => tile::<V, R, 1>(sliver, wide, result),
                _ if V::WIDTH == 2 => tile::<V, R, 2>(sliver, wide, result),
                2 => tile::<V, R, 2>(sliver, wide, result),
                3 => tile::<V, R, 3>(sliver, wide, result),
                _ => tile::<V, R, 4>(sliver, wide, result),
            }
        }
    }
}

/// `R` rows of `W` vectors.
#[inline(always)]
unsafe fn tile<V: Vector, const R: usize, const W: usize>(sliver: &Sliver, wide: Matrix, result: *mut u8) {
    let place = |row: usize, at: usize| {
        result.wrapping_offset(row as isize * sliver.result_step).wrapping_add(at * size_of::<V>())
    };
    for row in 0..R {
        (0..W).step_by(CACHE_LINE / size_of::<V>()).for_each(|at| prefetch(place(row, at)));
    }
    // SAFETY: the promise of `multiply`.
    unsafe {
        let mut sums = [[V::zero(); W]; R];
        let (mut tall, mut wide) = (sliver.tall, wide);
        for _ in 0..sliver.depth / 4 {
            for _ in 0..4 {
                add_products(&mut sums, &mut tall, &mut wide);
            }
        }
        for _ in 0..sliver.depth % 4 {
            add_products(&mut sums, &mut tall, &mut wide);
        }
        for (row, sums) in sums.into_iter().enumerate() {
            for (at, sum) in sums.into_iter().enumerate() {
                if sliver.accumulates { sum.add(V::load(place(row, at))) } else { sum }.store(place(row, at));
            }
        }
    }
}

/// One step along `k`.
#[inline(always)]
unsafe fn add_products<V: Vector, const R: usize, const W: usize>(
    sums: &mut [[V; W]; R],
    tall: &mut Matrix,
    wide: &mut Matrix,
) {
    // SAFETY: the promise of `multiply`.
    unsafe {
        let mut vectors = [V::zero(); W];
        for (at, vector) in vectors.iter_mut().enumerate() {
            *vector = V::load(wide.start.add(at * size_of::<V>()));
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            let factor = V::splat(tall.at(row, 0).start);
            for (sum, vector) in sums.iter_mut().zip(vectors) {
                *sum = factor.mul_add(vector, *sum);
            }
        }
    }
    (*tall, *wide) = (tall.at(0, 1), wide.at(0, 1));
}
