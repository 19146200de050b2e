//! Copies blocks of the operands into the order in which the microkernel reads them.

use super::micro::ROWS;
use super::vector::Vector;
use crate::widen::{Rows, Widen};

/// The rows of the tall operand that are packed at once: whole slivers, and whole cache lines of it.
pub const GROUP: usize = 8 * ROWS;

/// An operand. Steps are in bytes.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub start: *mut u8,
    /// Along the rows of the tall operand, or the columns of the wide one.
    pub step: isize,
    pub k_step: isize,
}

impl Matrix {
    #[inline(always)]
    pub fn at(self, index: usize, k: usize) -> Self {
        self.moved(index as isize * self.step + k as isize * self.k_step)
    }

    #[inline(always)]
    pub fn moved(self, bytes: isize) -> Self {
        Self { start: self.start.wrapping_offset(bytes), ..self }
    }

    /// Widens `count` by `depth` half floats into dense scratch, in the order in which they lie.
    ///
    /// # Safety
    /// The matrix must be valid for these extents, `to` for as many floats, and `widen` suit both.
    #[inline(always)]
    pub unsafe fn widened(self, widen: Widen, [count, depth]: [usize; 2], to: *mut u8) -> Self {
        let (from_steps, extents, wide) = match self.step {
            2 => (
                [self.k_step, self.step],
                [depth, count],
                Self { start: to, step: 4, k_step: 4 * count as isize },
            ),
            _ => (
                [self.step, self.k_step],
                [count, depth],
                Self { start: to, step: 4 * depth as isize, k_step: 4 },
            ),
        };
        // SAFETY: the caller's promise.
        unsafe {
            widen(Rows { from: self.start, from_steps, to, to_step: 4 * extents[1] as isize, extents })
        };
        wide
    }

    #[inline(always)]
    fn element<T>(self, index: usize, k: usize) -> *mut T {
        self.at(index, k).start.cast()
    }
}

/// Packs `columns` columns into `panels`. The lanes past the last column may hold anything.
///
/// # Safety
/// The processor must have `V`. `source` must be valid for these extents, and `panels` for whole vectors of them.
#[inline(always)]
pub unsafe fn wide<V: Vector>(source: Matrix, columns: usize, depth: usize, panels: Matrix) {
    let (size, panel) = (size_of::<V::Element>(), V::WIDTH * V::LANES);
    let place =
        |column: usize, k: usize| panels.at(column / panel, k).start.wrapping_add(column % panel * size);
    // The columns and the depth that the fast loops cover.
    let mut done = (0, 0);
    // SAFETY: the caller's promise.
    unsafe {
        if source.step == size as isize {
            done = (columns, depth);
            for k in 0..depth {
                let (mut from, mut to) = (source.at(0, k).start, panels.at(0, k).start);
                for _ in 0..columns / panel {
                    for at in (0..V::WIDTH).map(|vector| vector * size_of::<V>()) {
                        V::load(from.add(at)).store(to.add(at));
                    }
                    (from, to) = (from.add(panel * size), to.wrapping_offset(panels.step));
                }
                for at in (0..columns % panel / V::LANES).map(|vector| vector * size_of::<V>()) {
                    V::load(from.add(at)).store(to.add(at));
                }
                if let rest @ 1.. = columns % V::LANES {
                    V::load_some(source.at(columns - rest, k).start, rest).store(place(columns - rest, k));
                }
            }
        } else if source.k_step == size as isize {
            done = (columns - columns % V::SQUARE, depth - depth % V::SQUARE);
            for column in (0..done.0).step_by(V::SQUARE) {
                for k in (0..done.1).step_by(V::SQUARE) {
                    V::transpose(source.at(column, k).start, source.step, place(column, k), panels.k_step);
                }
            }
        }
        for column in 0..columns {
            for k in if column < done.0 { done.1 } else { 0 }..depth {
                *place(column, k).cast::<V::Element>() = *source.element(column, k);
            }
        }
    }
}

/// Packs `rows` rows into slivers, each of which has [`ROWS`] elements for each `k`.
///
/// # Safety
/// `source` must be valid for these extents, and `slivers` for whole slivers.
#[inline(always)]
pub unsafe fn tall<T: Copy>(source: Matrix, rows: usize, depth: usize, slivers: *mut u8) {
    let place = |sliver: usize, k: usize| slivers.cast::<T>().wrapping_add((sliver * depth + k) * ROWS);
    let whole = if source.step == size_of::<T>() as isize { rows / ROWS } else { 0 };
    // SAFETY: the caller's promise.
    unsafe {
        for k in 0..depth {
            for sliver in 0..whole {
                place(sliver, k).copy_from_nonoverlapping(source.element::<T>(0, k).add(sliver * ROWS), ROWS);
            }
        }
        for row in whole * ROWS..rows {
            for k in 0..depth {
                *place(row / ROWS, k).add(row % ROWS) = *source.element(row, k);
            }
        }
    }
}
