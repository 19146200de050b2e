//! Prefetches what will be needed next from inside the microkernel, so that the wait for memory hides behind
//! the arithmetic.
//!
//! A core awaits only about sixteen cache lines at once, and the tile's own loads queue behind any more.
//! So the requests are spread evenly over the arithmetic.

use super::blocking::MAX_STREAMS;
use super::micro::{ROWS, UNROLL};
use super::pack::Matrix;
use crate::memory::{CACHE_LINE, prefetch, prefetch_to_write};

/// Memory is asked for in pieces of this many bytes. A *strip* is the tiles that span one, side by side.
pub const PIECE: usize = 4 * CACHE_LINE;

/// The most pieces of each operand for one strip. Memory delivers no more in that time.
const MAX_AHEAD: usize = 64;

/// What is still to be prefetched of a block: evenly spaced runs of bytes.
#[derive(Clone, Copy, Default)]
pub struct Ahead {
    run: *const u8,
    run_bytes: usize,
    run_step: isize,
    /// The offset in the run of the next piece.
    next: usize,
    pieces: usize,
    per_strip: usize,
}

impl Ahead {
    /// A block of elements of `size` bytes, to be prefetched during so many strips.
    pub fn new(block: Matrix, count: usize, depth: usize, size: usize, strips: usize) -> Self {
        let (length, runs, run_step) = match size as isize {
            unit if block.k_step == unit => (depth, count, block.step),
            unit if block.step == unit => (count, depth, block.k_step),
            _ => return Self::default(),
        };
        // Runs that do not all start on a cache line may reach into one more.
        let is_aligned = (block.start.addr() | run_step.unsigned_abs()).is_multiple_of(CACHE_LINE);
        let run_bytes = length * size + if is_aligned { 0 } else { CACHE_LINE - 1 };
        let pieces = runs * run_bytes.div_ceil(PIECE);
        let per_strip = pieces.div_ceil(strips).min(depth / UNROLL).min(MAX_AHEAD);
        Self { run: block.start, run_bytes, run_step, next: 0, pieces, per_strip }
    }

    /// A block of the same shape, so many bytes further on.
    pub fn moved(self, bytes: usize) -> Self {
        Self { run: self.run.wrapping_add(bytes), ..self }
    }
}

/// The pieces to ask for during one strip.
pub struct Prefetches {
    /// The next blocks of the tall operand and of the wide one.
    pub ahead: [Ahead; 2],
    pieces: [*const u8; (MAX_STREAMS + 1) * ROWS + 2 * MAX_AHEAD],
    len: usize,
    /// How many of the pieces, from the first, will be written.
    written: usize,
    asked: usize,
    each_time: usize,
}

impl Prefetches {
    pub fn new() -> Self {
        Self {
            ahead: Default::default(),
            pieces: [std::ptr::null(); _],
            len: 0,
            written: 0,
            asked: 0,
            each_time: 0,
        }
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        (self.len, self.written) = (0, 0);
    }

    /// Queues a piece of each of `R` rows. Pieces that will be written must be queued first.
    #[inline(always)]
    pub fn add_rows<const R: usize>(&mut self, first: *const u8, step: isize, is_written: bool) {
        for (row, piece) in self.pieces[self.len..][..R].iter_mut().enumerate() {
            *piece = first.wrapping_offset(row as isize * step);
        }
        self.len += R;
        self.written += if is_written { R } else { 0 };
    }

    /// Adds the strip's share of the next blocks. It will ask so many times.
    #[inline(always)]
    pub fn finish(&mut self, times: usize) {
        for ahead in self.ahead.iter_mut().filter(|ahead| ahead.pieces > 0) {
            let (count, mut run, mut next) = (ahead.per_strip.min(ahead.pieces), ahead.run, ahead.next);
            for place in &mut self.pieces[self.len..][..count] {
                *place = run.wrapping_add(next);
                next += PIECE;
                if next >= ahead.run_bytes {
                    (run, next) = (run.wrapping_offset(ahead.run_step), 0);
                }
            }
            (ahead.run, ahead.next, ahead.pieces) = (run, next, ahead.pieces - count);
            self.len += count;
        }
        (self.asked, self.each_time) = (0, self.len.div_ceil(times.max(1)));
    }

    #[inline(always)]
    pub fn ask(&mut self) {
        let due = self.asked..self.len.min(self.asked + self.each_time);
        self.asked = due.end;
        for (at, piece) in due.clone().zip(&self.pieces[due]) {
            let lines = (0..PIECE).step_by(CACHE_LINE).map(|line| piece.wrapping_add(line));
            if at < self.written { lines.for_each(prefetch_to_write) } else { lines.for_each(prefetch) }
        }
    }
}
