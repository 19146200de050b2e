//! Shares a matmul out among the threads.
//!
//! A task is a rectangle of the result. For each block along `k`, its part of the wide operand is packed
//! into the second-level cache, and each sliver of the tall operand is multiplied by all of that. After the
//! last block, each stripe of finished rows goes to the epilogue while it is still in the first-level cache.

use std::ops::Range;

use super::{Finish, Gemm, Rows, Sink, Worker};
use crate::gemm::ahead::{Ahead, PIECE, Prefetches};
use crate::gemm::blocking::{Blocking, MAX_STREAMS};
use crate::gemm::micro::{GemmBlock, ROWS};
use crate::gemm::pack::Matrix;
use crate::gemm::ragged::{self, Line, Pieces, Ragged};
use crate::memory::Context;
use crate::nest::{Access, MAX_RANK, Span};
use crate::sweep::SweepOperand;

impl Gemm {
    /// # Safety
    /// `context` must be that of this matmul's program.
    pub unsafe fn run(&self, context: &Context) {
        let Blocking { row_axis, column_axis, rows, columns, bands, most_joined, .. } = self.blocking;
        let (m, n, batch) = (self.extents[row_axis], self.extents[column_axis], self.extents.len() - 2);
        if let Some(Ragged::Groups { ends, count, stride }) = &self.ragged {
            // SAFETY: the caller's promise.
            return unsafe { self.run_groups(context, ends, *count, *stride) };
        }
        let (per_band, across) = (m.div_ceil(rows).div_ceil(bands), n.div_ceil(columns));
        let per_matrix = per_band * across * bands;
        context.parallel(per_matrix * self.extents[..batch].iter().product::<usize>(), |local, mut tasks| {
            let mut spans = [Span::default(); MAX_RANK];
            let spans = &mut spans[..self.extents.len()];
            let mut worker = self.worker(context, local);
            while let Some(run) = tasks.next_run(|task| most_joined.min(per_band - task % per_band)) {
                // Rows change fastest, so that a thread's next task needs the columns that it has just packed.
                let (mut matrix, at) = (run.start / per_matrix, run.start % per_matrix);
                let (row, column) = (
                    (at / (per_band * across) * per_band + at % per_band) * rows,
                    at / per_band % across * columns,
                );
                if row >= m {
                    continue;
                }
                spans[row_axis] = Span { start: row, len: (run.len() * rows).min(m - row) };
                spans[column_axis] = Span { start: column, len: columns.min(n - column) };
                for axis in (0..batch).rev() {
                    spans[axis] = Span { start: matrix % self.extents[axis], len: 1 };
                    matrix /= self.extents[axis];
                }
                // SAFETY: the spans are inside the box, no two tasks share a point, and nothing that is written
                // overlaps an operand.
                unsafe { self.task(context, &mut worker, spans, self.terms(context, spans), 0) };
            }
        });
    }

    unsafe fn run_groups(&self, context: &Context, ends: &Access, count: usize, stride: isize) {
        let Blocking { rows, columns, most_joined, .. } = self.blocking;
        let (m, n, height) = (self.extents[0], self.extents[1], rows * most_joined);
        let across = n.div_ceil(columns);
        context.parallel((m / height + count + 1) * across, |local, tasks| {
            let mut worker = self.worker(context, local);
            let ends = Line::new(ends, 2, &[], context);
            for task in tasks {
                let start = task % across * columns;
                // SAFETY: the verifier has checked the ends and each group's matrix. The tiles share out the rows.
                unsafe {
                    let Some((rows, group)) = ragged::tile(ends, [count, m, height], task / across) else {
                        continue;
                    };
                    let spans = &mut [rows, Span { start, len: columns.min(n - start) }];
                    let (terms, offset) =
                        group.map_or((0..0, 0), |group| (0..self.k, group as isize * stride));
                    self.task(context, &mut worker, spans, terms, offset);
                }
            }
        });
    }

    fn worker(&self, context: &Context, local: *mut u8) -> Worker<'_> {
        let windows = self.windows.each_ref().map(|it| it.as_ref().map(|it| it.locate(context)));
        Worker { local, windows, packed: None, prefetches: Prefetches::new() }
    }

    /// Those that a task sums.
    unsafe fn terms(&self, context: &Context, spans: &[Span]) -> Range<usize> {
        let k = self.last_k.filter(|_| spans[0].start + 1 == self.extents[0]).unwrap_or(self.k);
        let Some(Ragged::Ranges(ranges)) = &self.ragged else { return 0..k };
        // SAFETY: the verifier has checked the ranges.
        let [start, end] =
            [0, 1].map(|at| unsafe { Line::new(ranges, spans.len(), spans, context).get::<i32>(at) });
        anfora_program::Ragged::range(start.into(), end.into(), k)
    }

    /// The wide operand's matrix lies `offset` bytes on.
    unsafe fn task(
        &self,
        context: &Context,
        worker: &mut Worker,
        spans: &mut [Span],
        terms: Range<usize>,
        offset: isize,
    ) {
        let Blocking { row_axis, column_axis, depth, keeps_wide, .. } = self.blocking;
        let (rows, columns, local) = (spans[row_axis], spans[column_axis], worker.local);
        let matrix = |access: &Access, axis: usize| {
            let start = access.corner(spans, context);
            Matrix { start, step: access.strides[axis], k_step: access.strides[spans.len()] }
                .at(0, terms.start)
        };
        let (tall, wide) = (matrix(&self.tall, row_axis), matrix(&self.wide, column_axis).moved(offset));
        let (live_rows, live) = match &self.ragged {
            Some(Ragged::LiveRows(live)) => (Some(Line::new(live, row_axis, spans, context)), None),
            Some(Ragged::LiveTerms(live)) => (None, Some(Line::new(live, spans.len(), spans, context))),
            _ => (None, None),
        };
        // SAFETY: the verifier has checked the mask.
        let is_dead = live_rows.is_some_and(|live| unsafe { live.first_live(0..rows.len) }.is_none());
        let k = if is_dead { 0 } else { terms.len() };
        let wanted = Some([wide.start.addr(), columns.len, k]);
        let is_packed = k == 0 || keeps_wide && std::mem::replace(&mut worker.packed, wanted) == wanted;
        let (result, result_step) = match &self.sink {
            Sink::Direct(target) => (target.corner(spans, context), target.strides[row_axis]),
            Sink::Gathered { offset, row_step, .. } => (local.wrapping_add(*offset), *row_step),
        };
        let mut streams = [SweepOperand::default(); MAX_STREAMS];
        for (stream, access) in streams.iter_mut().zip(&self.streams) {
            let (row_step, lane_step) = (access.strides[row_axis], access.strides[column_axis]);
            *stream = SweepOperand { address: access.corner(spans, context), row_step, lane_step };
        }
        let starts_new_columns = rows.start + rows.len == self.extents[row_axis]
            && columns.start + columns.len < self.extents[column_axis];

        let mut pieces = Pieces { terms: 0..k, depth, granule: self.loops.terms, live };
        // SAFETY: the operands and the mask are read inside this task's spans and terms.
        unsafe {
            // Without terms, one empty piece gives the zeros.
            let (mut next, mut accumulates) = (pieces.take().or(Some(0..0)), false);
            while let Some(piece) = next {
                next = pieces.take();
                let next_wide = match &next {
                    Some(next) => (!is_packed).then(|| wide.at(0, next.start)),
                    None => starts_new_columns.then(|| wide.at(columns.len, 0)),
                };
                let block = GemmBlock {
                    tall: tall.at(0, piece.start),
                    windows: worker.windows[0].and_then(|it| it.block(tall.at(0, piece.start))),
                    panels: self.panels(worker, wide, piece.clone(), columns.len, is_packed),
                    result,
                    result_step,
                    prefetches_result: matches!(self.sink, Sink::Direct(_)),
                    columns: columns.len,
                    depth: piece.len().div_ceil(self.loops.terms),
                    accumulates,
                    streams: &streams[..if next.is_none() { self.streams.len() } else { 0 }],
                    written_streams: self.written_streams,
                };
                let ahead = (next_wide.filter(|_| self.blocking.prefetches_wide))
                    .map(|next| self.ahead(next, &self.wide, columns.len, [rows.len, columns.len]));
                worker.prefetches.ahead = [Ahead::default(), ahead.unwrap_or_default()];
                let finish = match &self.sink {
                    Sink::Gathered { finish, .. } if next.is_none() => Some(finish),
                    _ => None,
                };
                let rounded = match finish {
                    Some(Finish::Rounded(to)) => Some(Matrix {
                        start: to.corner(spans, context),
                        step: to.strides[row_axis],
                        k_step: 2,
                    }),
                    _ => None,
                };
                let own = Rows {
                    count: rows.len,
                    depth: piece.len(),
                    live: live_rows,
                    are_reused: finish.is_some() && !accumulates,
                    rounded,
                    next: next.as_ref().map_or(tall.at(rows.len, 0), |next| tall.at(0, next.start)),
                };
                self.slivers(&block, own, worker, |first, len, matmuls| {
                    if let Some(Finish::Epilogue(epilogue)) = finish {
                        spans[row_axis] = Span { start: rows.start + first, len };
                        epilogue.run_tile(context, local, spans, matmuls);
                    }
                });
                accumulates = true;
            }
        }
    }

    /// A block of either operand, to be prefetched while so many rows and columns are multiplied.
    pub(super) fn ahead(
        &self,
        block: Matrix,
        operand: &Access,
        count: usize,
        [rows, columns]: [usize; 2],
    ) -> Ahead {
        let strips = rows.div_ceil(ROWS) * (columns * self.size).div_ceil(PIECE);
        Ahead::new(block, count, self.blocking.depth, operand.dtype.size(), strips)
    }
}
