//! Reads an operand from the source of its [copy](crate::im2col), which is never made.
//!
//! Each row of the copy is a window, and lies in the source as runs of neighbours. Where `k` goes along the rows, the
//! microkernel steps from run to run. In a filter's gradient `k` counts the rows, and packing gathers them.

use anfora_program::{BufferId, View};

use super::{Gemm, Staging};
use crate::gemm::blocking::Blocking;
use crate::gemm::micro::{Run, UNROLL, WindowBlock};
use crate::gemm::pack::Matrix;
use crate::gemm::ragged::Ragged;
use crate::im2col::Im2col;
use crate::memory::Context;
use crate::nest::{Access, Base};

/// The most rows that are packed at once, so that their lines stay in the first-level cache from run to run.
const BAND: usize = 32;

pub struct Windows {
    copy: BufferId,
    source: View,
    /// The bytes of an element, and the elements of a row and of a run.
    size: usize,
    width: usize,
    run: usize,
    /// In bytes: where each row starts in the source, and each run in its row.
    rows: Vec<isize>,
    runs: Vec<isize>,
    /// If `k` goes along the rows, the runs of each block, and a block's terms.
    blocks: Vec<Vec<Run>>,
    depth: usize,
}

impl Windows {
    /// For an operand whose `width` elements are neighbours along one axis, and whose other axes go from row to row.
    /// `None` unless the length of its runs `suits`.
    fn new(
        copy: &Im2col,
        operand: &Access,
        [inner, outer]: [usize; 2],
        width: usize,
        suits: impl Fn(usize) -> bool,
    ) -> Option<Self> {
        let (size, row_bytes) = (copy.size, (width * copy.size) as isize);
        let is_by_rows = |(axis, &stride): (usize, &isize)| match axis == inner {
            true => stride == size as isize,
            false => stride % row_bytes == 0,
        };
        let fits = (operand.base, operand.offset, operand.strides[outer])
            == (Base::Buffer(copy.buffer), 0, row_bytes)
            && operand.strides.iter().enumerate().all(is_by_rows);
        let run = copy.run_in_rows_of(width).filter(|&run| fits && suits(run))?;
        let offsets = |end: usize, step: usize| (0..end).step_by(step).map(|at| copy.offset(at)).collect();
        let (source, rows, runs) = (copy.source.clone(), offsets(copy.len, width), offsets(width, run));
        Some(Self { copy: copy.buffer, source, size, width, run, rows, runs, blocks: Vec::new(), depth: 0 })
    }

    /// The bytes from the start of a row to this column, and the columns that are left of its run.
    fn run_from(&self, column: usize) -> (isize, usize) {
        (
            self.runs[column / self.run] + (column % self.run * self.size) as isize,
            self.run - column % self.run,
        )
    }

    /// Each run must be whole iterations of the microkernel, which take so many terms.
    fn in_blocks(self, depth: usize, terms: usize) -> Self {
        let block = |start: usize| {
            let end = self.width.min(start + depth);
            let starts = (start..end).step_by(terms).filter(|&at| at == start || at.is_multiple_of(self.run));
            let run_at = |at: usize| {
                let (along, left) = self.run_from(at);
                Run { along, iterations: left.min(end - at) / terms }
            };
            starts.map(run_at).collect()
        };
        Self { blocks: (0..self.width).step_by(depth).map(block).collect(), depth, ..self }
    }

    pub fn locate(&self, context: &Context) -> Located<'_> {
        let source = context.address(self.source.buffer).wrapping_add(self.source.offset * self.size);
        Located { windows: self, copy: context.address(self.copy), source }
    }
}

/// Windows in one run of the matmul. Its methods take a piece of the copy, and give what lies in the source.
#[derive(Clone, Copy)]
pub struct Located<'w> {
    windows: &'w Windows,
    copy: *const u8,
    source: *mut u8,
}

impl<'w> Located<'w> {
    /// The offsets of the rows from the piece's first on, and its first column.
    fn corner(self, piece: Matrix) -> (&'w [isize], usize) {
        let Windows { size, width, rows, .. } = self.windows;
        let position = (piece.start.addr() - self.copy.addr()) / size;
        (&rows[position / width..], position % width)
    }

    /// `None` unless `k` goes along the rows.
    pub fn block(self, piece: Matrix) -> Option<WindowBlock<'w>> {
        let (rows, column) = self.corner(piece);
        let runs = &self.windows.blocks[column.checked_div(self.windows.depth)?];
        Some(WindowBlock { start: self.source, rows, runs })
    }

    /// Cuts `count` columns of `depth` rows into matrices, which start at even rows and cross no multiple of `panel`
    /// columns. `visit` gets each with its first column and row, and its extents.
    #[inline(always)]
    pub fn for_each_matrix(
        self,
        piece: Matrix,
        [count, depth]: [usize; 2],
        panel: usize,
        mut visit: impl FnMut(Matrix, [usize; 2], [usize; 2]),
    ) {
        let ((rows, first), mut k) = (self.corner(piece), 0);
        while k < depth {
            let band = &rows[k..depth.min(k + BAND)];
            let k_step = band.get(1).map_or(0, |second| second - band[0]);
            let spaced = 1 + band.windows(2).take_while(|pair| pair[1] - pair[0] == k_step).count();
            let (height, mut column) = (if spaced == band.len() { spaced } else { spaced & !1 }, 0);
            while column < count {
                let (along, left) = self.windows.run_from(first + column);
                let len = left.min(count - column).min(panel - column % panel);
                let start = self.source.wrapping_offset(band[0] + along);
                visit(Matrix { start, k_step, ..piece }, [column, k], [len, height]);
                column += len;
            }
            k += height;
        }
    }
}

impl Gemm {
    /// Whether it will read the source of this copy, and never the copy.
    pub fn read_in_place(&mut self, copy: &Im2col) -> bool {
        if !matches!(self.ragged, None | Some(Ragged::LiveRows(_))) {
            return false;
        }
        let Blocking { row_axis, column_axis, packs_tall, packs_wide, .. } = self.blocking;
        let tall = match (self.tall_staging, packs_tall) {
            (Staging::AsItIs | Staging::Interleaved(_), false) => self.stepped(copy),
            (Staging::Interleaved(_), true) => self.gathered(copy, &self.tall, row_axis, 1),
            _ => None,
        };
        let wide = match (self.wide_staging, packs_wide) {
            (Staging::AsItIs, true) => self.gathered(copy, &self.wide, column_axis, self.loops.lanes),
            (Staging::Interleaved(_), true) => self.gathered(copy, &self.wide, column_axis, 1),
            _ => None,
        };
        match (tall, wide) {
            (Some(tall), _) => (self.windows[0], self.blocking.prefetches_tall) = (Some(tall), false),
            (_, Some(wide)) => (self.windows[1], self.blocking.prefetches_wide) = (Some(wide), false),
            _ => return false,
        }
        true
    }

    /// The tall operand's windows, if `k` goes along them.
    fn stepped(&self, copy: &Im2col) -> Option<Windows> {
        let (axes, terms) = ([self.extents.len(), self.blocking.row_axis], UNROLL * self.loops.terms);
        let windows = Windows::new(copy, &self.tall, axes, self.k, |run| run.is_multiple_of(terms))?;
        Some(windows.in_blocks(self.blocking.depth, terms))
    }

    /// An operand's windows, if `k` counts them. Its packing writes whole `granule`s of columns, and a run of less than
    /// a vector is not worth a call of it.
    fn gathered(&self, copy: &Im2col, operand: &Access, axis: usize, granule: usize) -> Option<Windows> {
        let suits = |run: usize| run >= self.loops.lanes && run.is_multiple_of(granule);
        Windows::new(copy, operand, [axis, self.extents.len()], self.extents[axis], suits)
    }
}
