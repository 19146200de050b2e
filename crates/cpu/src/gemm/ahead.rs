//! Fetches what will be needed next from inside the microkernel, so that the wait for memory hides behind
//! the arithmetic.
//!
//! A core awaits only about sixteen cache lines at once, and the tile's own loads queue behind any more.
//! So the requests are spread evenly over each tile.

use super::blocking::{MAX_DEPTH, MAX_STREAMS};
use super::micro::{ROWS, UNROLL};
use super::pack::Matrix;
use crate::memory::{CACHE_LINE, prefetch, prefetch_to_write};

/// For each stream and the result, a piece in each row; and for each operand, one in each round of a tile.
const MAX_PIECES: usize = (MAX_STREAMS + 1) * ROWS + 2 * MAX_DEPTH / UNROLL;

/// What is still to be fetched of a block: evenly spaced runs of bytes, taken in pieces.
#[derive(Clone, Copy, Default)]
pub struct Ahead {
    run: *const u8,
    run_bytes: usize,
    run_step: isize,
    /// The offset in the run of the next piece.
    next: usize,
    pieces: usize,
    per_tile: usize,
}

impl Ahead {
    /// A block of elements of `size` bytes, to be fetched during so many tiles, in pieces of `piece` bytes.
    pub fn new(block: Matrix, [count, depth, size]: [usize; 3], tiles: usize, piece: usize) -> Self {
        let (length, runs, run_step) = match size as isize {
            unit if block.k_step == unit => (depth, count, block.step),
            unit if block.step == unit => (count, depth, block.k_step),
            _ => return Self::default(),
        };
        // Runs that do not all start on a cache line may reach into one more.
        let is_aligned = (block.start.addr() | run_step.unsigned_abs()).is_multiple_of(CACHE_LINE);
        let (run, run_bytes) = (block.start, length * size + if is_aligned { 0 } else { CACHE_LINE - 1 });
        let pieces = runs * run_bytes.div_ceil(piece);
        Self { run, run_bytes, run_step, next: 0, pieces, per_tile: pieces.div_ceil(tiles) }
    }

    /// A block of the same shape, so many bytes further on.
    pub fn moved(self, bytes: usize) -> Self {
        Self { run: self.run.wrapping_add(bytes), ..self }
    }
}

/// The pieces of memory to ask for during one tile. A piece is as long as a row of the tile.
pub struct Wishes {
    /// Of the tall operand and of the wide one.
    pub ahead: [Ahead; 2],
    pieces: [*const u8; MAX_PIECES],
    len: usize,
    /// So many, from the first, will be written.
    written: usize,
}

impl Wishes {
    pub fn new() -> Self {
        Self { ahead: Default::default(), pieces: [std::ptr::null(); MAX_PIECES], len: 0, written: 0 }
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        (self.len, self.written) = (0, 0);
    }

    /// Those that will be written must be added first.
    #[inline(always)]
    pub fn add_rows<const R: usize>(&mut self, first: *const u8, step: isize, is_written: bool) {
        for (row, piece) in self.pieces[self.len..][..R].iter_mut().enumerate() {
            *piece = first.wrapping_offset(row as isize * step);
        }
        self.len += R;
        self.written += if is_written { R } else { 0 };
    }

    /// Adds this tile's share of the next blocks, but no more of each than it has rounds.
    #[inline(always)]
    pub fn add_ahead(&mut self, piece: usize, rounds: usize) {
        for ahead in &mut self.ahead {
            let count = ahead.per_tile.min(ahead.pieces).min(rounds);
            for place in &mut self.pieces[self.len..][..count] {
                *place = ahead.run.wrapping_add(ahead.next);
                ahead.next += piece;
                if ahead.next >= ahead.run_bytes {
                    (ahead.run, ahead.next) = (ahead.run.wrapping_offset(ahead.run_step), 0);
                }
            }
            (ahead.pieces, self.len) = (ahead.pieces - count, self.len + count);
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn ask(&self, at: usize, piece: usize) {
        let Some(first) = self.pieces.get(at) else { return };
        let lines = (0..piece).step_by(CACHE_LINE).map(|line| first.wrapping_add(line));
        if at < self.written { lines.for_each(prefetch_to_write) } else { lines.for_each(prefetch) }
    }
}
