//! Packs one block of a task, and multiplies it.

use std::ops::Range;

use super::windows::Located;
use super::{Gemm, Rows, STAGED, Staging, Worker};
use crate::gemm::ahead::Ahead;
use crate::gemm::blocking::Blocking;
use crate::gemm::micro::{GemmBlock, ROWS, Sliver, next_rows};
use crate::gemm::pack::{self, GROUP, Matrix};
use crate::gemm::rounding::{self, GRANULE};
use crate::gemm::vector::Loops;
use crate::widen;

impl Gemm {
    /// A piece of the wide operand as the microkernel reads it, packed now if need be.
    pub(super) unsafe fn panels(
        &self,
        &Worker { local, windows: [_, windows], .. }: &Worker,
        wide: Matrix,
        piece: Range<usize>,
        columns: usize,
        is_packed: bool,
    ) -> Matrix {
        let (row_bytes, wide) = ((self.loops.panel() * self.loops.word) as isize, wide.at(0, piece.start));
        if !self.blocking.packs_wide {
            return Matrix { step: row_bytes, ..wide };
        }
        let (block, within) = (piece.start / self.blocking.depth, piece.start % self.blocking.depth);
        // Gaps between the rows of a narrow panel would leave most sets of the cache unused.
        let row_bytes =
            row_bytes.min((columns.next_multiple_of(self.loops.lanes) * self.loops.word) as isize);
        let offset = self.packed_wide + if self.blocking.keeps_wide { block * self.block_bytes } else { 0 };
        let panels =
            Matrix { start: local.wrapping_add(offset), step: self.panel_bytes as isize, k_step: row_bytes }
                .at(0, within / self.loops.terms);
        if !is_packed && !piece.is_empty() {
            // SAFETY: the scratch was reserved for whole panels, and `loops` suits the processor.
            unsafe { self.pack_wide(wide, [columns, piece.len()], panels, local, windows) };
        }
        panels
    }

    /// Rows of neighbouring columns are converted in bands. What must be staged goes in whole rows if those are
    /// contiguous, or else in whole panels.
    unsafe fn pack_wide(
        &self,
        wide: Matrix,
        [columns, depth]: [usize; 2],
        panels: Matrix,
        local: *mut u8,
        windows: Option<Located>,
    ) {
        /// The lines of so many rows stay in the first-level cache from panel to panel, however far apart they are.
        const BAND: usize = 8;
        let (Loops { terms, word, .. }, panel) = (self.loops, self.loops.panel());
        let pack = |from: Matrix, [column, k]: [usize; 2], extents: [usize; 2]| {
            let to = panels.at(column / panel, k / terms).moved((column % panel * word) as isize);
            // SAFETY: the caller's promise. The scratch was reserved for each kind of piece. The verifier has checked
            // the source of windows, whose runs of floats are whole vectors.
            unsafe { self.pack_piece(from, extents, to, local) }
        };
        if let Some(windows) = windows {
            return windows.for_each_matrix(wide, [columns, depth], panel, pack);
        }
        let [across, down] = match self.wide_staging {
            Staging::AsItIs => [columns, depth],
            _ if wide.step != self.wide.dtype.size() as isize => [panel, depth],
            Staging::InWords => [columns, STAGED.div_ceil(columns.next_multiple_of(GRANULE)) * terms],
            _ => [panel, BAND],
        };
        for k in (0..depth).step_by(down) {
            for column in (0..columns).step_by(across) {
                pack(wide.at(column, k), [column, k], [across.min(columns - column), down.min(depth - k)]);
            }
        }
    }

    /// A piece that is converted straight into its panel must lie within it.
    #[inline(always)]
    unsafe fn pack_piece(&self, from: Matrix, [count, depth]: [usize; 2], to: Matrix, local: *mut u8) {
        let (has_rows, words) = (from.step == self.wide.dtype.size() as isize, Matrix { step: 4, ..to });
        // SAFETY: the promise of `pack_wide`. Panels have room for whole vectors.
        unsafe {
            match self.wide_staging {
                Staging::Widened(widen) if has_rows => widen(widen::Rows {
                    from: from.start,
                    from_steps: [from.k_step, 2],
                    to: to.start,
                    to_step: to.k_step,
                    extents: [depth, count],
                }),
                Staging::Rounded(round) if has_rows => round(from, words, [count, depth, depth.div_ceil(2)]),
                Staging::Interleaved(interleave) if has_rows => interleave(from, words, [count, depth]),
                staging => {
                    let staged = self.stage(from, staging, [count, depth], local);
                    (self.loops.packing.wide)(staged, count, depth.div_ceil(self.loops.terms), to);
                }
            }
        }
    }

    /// A piece of an operand in the elements that the microkernel takes. Half floats may go through the scratch.
    #[inline(always)]
    unsafe fn stage(&self, piece: Matrix, staging: Staging, extents: [usize; 2], local: *mut u8) -> Matrix {
        let to = local.wrapping_add(self.staged);
        // SAFETY: the caller's promise that the piece fits the scratch, and the loops suit the processor.
        unsafe {
            match staging {
                Staging::AsItIs => piece,
                Staging::Widened(widen) => piece.widened(widen, extents, to),
                Staging::InWords | Staging::Interleaved(_) => {
                    (self.loops.packing.in_words)(piece, extents, to)
                }
                Staging::Rounded(round) => {
                    let ([count, depth], words) = (extents, extents[1].div_ceil(2));
                    let to = rounding::room(to, piece, [count, words]);
                    round(piece, to, [count, depth, words]);
                    to
                }
            }
        }
    }

    /// The sliver that starts at `row`. Its group is packed now, unless it is the `packed_group`.
    #[inline(always)]
    unsafe fn packed_sliver(
        &self,
        block: &GemmBlock,
        row: usize,
        [rows, depth]: [usize; 2],
        packed_group: &mut Option<usize>,
        local: *mut u8,
        windows: Option<Located>,
    ) -> Matrix {
        let (group, packed, word) =
            (row - row % GROUP, local.wrapping_add(self.packed_tall), self.loops.word);
        let (source, count) = (block.tall.at(group, 0), GROUP.min(rows - group));
        let is_new = packed_group.replace(group) != Some(group);
        // SAFETY: the caller's promise that the scratch holds a group of this depth, and the loops suit the processor.
        let start = unsafe {
            match self.tall_staging {
                Staging::Widened(widen) => {
                    // Half floats are less to move, and a sliver that is widened late is in the first-level cache.
                    if is_new {
                        pack::tall::<u16>(source, count, depth, packed);
                    }
                    let halves = Matrix { start: packed.add(row % GROUP * depth * 2), step: 2, k_step: 0 };
                    halves.widened(widen, [ROWS * depth, 1], local.add(self.staged)).start
                }
                // A dense group of words is near enough to be read as it lies.
                Staging::Interleaved(interleave) if source.step == 2 => {
                    let words = Matrix { start: packed, step: 4, k_step: 4 * GROUP as isize };
                    let pack =
                        |from, [row, k]: [usize; 2], extents| interleave(from, words.at(row, k / 2), extents);
                    if is_new {
                        match windows {
                            Some(windows) => windows.for_each_matrix(source, [count, depth], GROUP, pack),
                            None => pack(source, [0, 0], [count, depth]),
                        }
                    }
                    return words.at(row % GROUP, 0);
                }
                staging => {
                    if is_new {
                        let words = self.stage(source, staging, [count, depth], local);
                        (self.loops.pack_tall)(words, count, block.depth, packed);
                    }
                    packed.add(row % GROUP * block.depth * word)
                }
            }
        };
        Matrix { start, step: word as isize, k_step: (ROWS * word) as isize }
    }

    /// Multiplies a block sliver by sliver. `finish` gets each stripe's first row, its rows and its results.
    pub(super) unsafe fn slivers(
        &self,
        block: &GemmBlock,
        Rows { count: rows, depth, live, are_reused, rounded, next: next_tall }: Rows,
        &mut Worker { local, windows: [windows, _], ref mut prefetches, .. }: &mut Worker,
        mut finish: impl FnMut(usize, usize, *mut u8),
    ) {
        let Blocking { stripe, packs_tall, prefetches_tall, .. } = self.blocking;
        let (mut first, mut stripe_start) = (0, block.result);
        // Rows that share their cache lines are prefetched a group at a time.
        let prefetched_rows = if block.tall.k_step == self.tall.dtype.size() as isize { ROWS } else { GROUP };
        let first_rows = if prefetches_tall {
            self.ahead(block.tall, &self.tall, prefetched_rows, [prefetched_rows.min(rows), block.columns])
        } else {
            Ahead::default()
        };
        let end_of = |row: usize| row + if packs_tall { ROWS.min(rows - row) } else { next_rows(rows - row) };
        let (mut row, mut packed_group) = (0, None);
        while row < rows {
            let (tall, end) = (block.tall.at(row, 0), end_of(row));
            if prefetches_tall && row % prefetched_rows == 0 {
                let next = if row + prefetched_rows < rows { tall.at(prefetched_rows, 0) } else { next_tall };
                prefetches.ahead[0] =
                    first_rows.moved(next.start.addr().wrapping_sub(block.tall.start.addr()));
            }
            // SAFETY: the scratch was reserved for whole slivers of this depth and whole vectors of results.
            // Where the wide operand or the destination is used in place, its rows are whole vectors. `loops`
            // suits the processor.
            unsafe {
                let result =
                    |row: usize| stripe_start.wrapping_offset((row - first) as isize * block.result_step);
                let is_live =
                    |rows: Range<usize>| depth > 0 && live.is_none_or(|live| live.first_live(rows).is_some());
                let multiplies = is_live(row..end);
                if multiplies {
                    let tall = match packs_tall {
                        true => {
                            self.packed_sliver(block, row, [rows, depth], &mut packed_group, local, windows)
                        }
                        false => self.stage(tall, self.tall_staging, [end - row, depth], local),
                    };
                    let rounded = rounded.map(|it| it.at(row, 0));
                    let sliver =
                        Sliver { tall, result: result(row), rounded, first_row: row, rows: end - row };
                    (self.loops.multiply)(block, sliver, prefetches);
                }
                // A dead row gives zeros whichever rows share its sliver, as that depends on the threads.
                if (live.is_some() || depth == 0) && (multiplies || !block.accumulates || rounded.is_some()) {
                    for dead in (row..end).filter(|&row| !is_live(row..row + 1)) {
                        let (row, size) =
                            rounded.map_or((result(dead), self.size), |it| (it.at(dead, 0).start, 2));
                        row.write_bytes(0, block.columns * size);
                    }
                }
            }
            row = end;
            if end == rows || end_of(end) - first > stripe {
                finish(first, end - first, stripe_start);
                first = end;
                if !are_reused {
                    stripe_start = block.result.wrapping_offset(first as isize * block.result_step);
                }
            }
        }
    }
}
