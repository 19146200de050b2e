//! Walks a product's blocks.
//!
//! A task is a rectangle of the result. For each block along `k`, its part of the wide operand is packed
//! into the second-level cache, and each sliver of the tall operand is multiplied by all of that. After the
//! last block, each stripe of finished rows goes to the epilogue while it is still in the first-level cache.

use super::Problem;
use super::blocking::Blocking;
use super::micro::{ROWS, Sliver};
use super::pack::{Matrix, SLIVERS};
use super::vector::Loops;
use crate::executable::Action;
use crate::memory::{CACHE_LINE, Context, Scratch};
use crate::nest::{Access, Base, Epilogue, MAX_RANK, Planner, Span};

enum Sink {
    /// Register tiles are stored straight into the destination.
    Direct(Access),
    /// They are gathered at this offset of the thread's scratch, with rows this many bytes apart.
    Epilogue { epilogue: Epilogue, offset: usize, row_step: isize },
}

pub struct Gemm {
    extents: Vec<usize>,
    k: usize,
    last_k: Option<usize>,
    /// Bytes per element.
    size: usize,
    tall: Access,
    wide: Access,
    sink: Sink,
    blocking: Blocking,
    loops: &'static Loops,
    /// Offsets in the thread's scratch.
    packed_tall: usize,
    packed_wide: usize,
    /// The bytes of a packed panel of the wide operand, and of a block of panels.
    panel_bytes: usize,
    block_bytes: usize,
}

impl Gemm {
    pub(super) fn plan(mut problem: Problem, planner: &mut Planner) -> Vec<Action> {
        let (loops, size) = (Loops::new(planner.cpu.isa, problem.dtype), problem.dtype.size());
        let blocking = problem.blocking(loops, planner.cpu.threads);
        let Blocking { row_axis, column_axis, rows, columns, depth, stripe, .. } = blocking;
        let [tall, wide] = problem.operands(column_axis).map(Access::clone);
        let extents = problem.sink.extents.clone();
        let blocks = problem.k.div_ceil(depth);

        let fits_vectors = |target: &&Access| {
            target.strides[column_axis] == size as isize && extents[column_axis].is_multiple_of(loops.lanes)
        };
        let (mut actions, after, sink, mut local) = match problem.plain_target().filter(fits_vectors) {
            Some(target) => (Vec::new(), Vec::new(), Sink::Direct(target.clone()), Scratch::default()),
            None => {
                // An odd number of cache lines from row to row spreads a column over the cache's sets.
                let row_step = (((columns * size).div_ceil(CACHE_LINE) | 1) * CACHE_LINE) as isize;
                let (mut strides, mut block) = (vec![row_step; extents.len()], vec![1; extents.len()]);
                strides[column_axis] = size as isize;
                (block[row_axis], block[column_axis]) =
                    (stripe.min(extents[row_axis]), columns.min(extents[column_axis]));
                problem.sink.read_product_from(&Access::new(Base::Product, 0, strides, problem.dtype));
                let (before, epilogue, after) = planner.epilogue(problem.sink, block);
                let mut local = epilogue.local();
                let offset = local.reserve(if blocks == 1 { stripe } else { rows }, row_step as usize);
                (before, after, Sink::Epilogue { epilogue, offset, row_step }, local)
            }
        };
        let panel_bytes = depth * loops.panel() * size + CACHE_LINE;
        let block_bytes = panel_bytes * columns.div_ceil(loops.panel());
        let packed_tall = local.reserve(SLIVERS * ROWS * depth, size);
        let packed_wide = local.reserve(if blocking.keeps_wide { blocks } else { 1 }, block_bytes);
        planner.local = planner.local.max(local);

        let Problem { k, last_k, .. } = problem;
        actions.push(Action::Gemm(Box::new(Self {
            extents,
            k,
            last_k,
            size,
            tall,
            wide,
            sink,
            blocking,
            loops,
            packed_tall,
            packed_wide,
            panel_bytes,
            block_bytes,
        })));
        actions.extend(after);
        actions
    }

    /// # Safety
    /// `context` must be that of this product's program.
    pub unsafe fn run(&self, context: &Context) {
        let Blocking { row_axis, column_axis, rows, columns, .. } = self.blocking;
        // Rows change fastest, so that a thread's next task needs the columns that it has just packed.
        let batch = (0..self.extents.len() - 2).rev().map(|axis| (axis, 1));
        let cuts = [(row_axis, rows), (column_axis, columns)].into_iter().chain(batch);
        let cuts = cuts.map(|(axis, size)| (axis, size, self.extents[axis].div_ceil(size)));
        context.parallel(cuts.clone().map(|(.., count)| count).product(), |local, tasks| {
            let mut spans = [Span::default(); MAX_RANK];
            let (spans, mut packed) = (&mut spans[..self.extents.len()], None);
            for mut task in tasks {
                for (axis, size, count) in cuts.clone() {
                    let start = task % count * size;
                    spans[axis] = Span { start, len: size.min(self.extents[axis] - start) };
                    task /= count;
                }
                // SAFETY: the spans are inside the box, no two tasks share a point, and nothing that is written
                // overlaps an operand.
                unsafe { self.task(context, local, spans, &mut packed) };
            }
        });
    }

    /// `packed` tells which columns of which matrix the thread's scratch holds.
    unsafe fn task(
        &self,
        context: &Context,
        local: *mut u8,
        spans: &mut [Span],
        packed: &mut Option<[usize; 3]>,
    ) {
        let Blocking { row_axis, column_axis, depth, stripe, packs_tall, packs_wide, keeps_wide, .. } =
            self.blocking;
        let (rows, columns) = (spans[row_axis], spans[column_axis].len);
        let k = self.last_k.filter(|_| spans[0].start + 1 == self.extents[0]).unwrap_or(self.k);
        let matrix = |access: &Access, axis: usize| Matrix {
            start: access.corner(spans, context),
            step: access.strides[axis],
            k_step: access.strides[spans.len()],
        };
        let (tall, wide) = (matrix(&self.tall, row_axis), matrix(&self.wide, column_axis));
        let wanted = Some([wide.start.addr(), columns, k]);
        let is_packed = keeps_wide && std::mem::replace(packed, wanted) == wanted;
        let (result, result_step) = match &self.sink {
            Sink::Direct(target) => (target.corner(spans, context), target.strides[row_axis]),
            Sink::Epilogue { offset, row_step, .. } => (local.wrapping_add(*offset), *row_step),
        };
        // With a single block, each stripe can take the place of the last.
        let reuses_rows = depth == self.k && matches!(self.sink, Sink::Epilogue { .. });
        let result_row = |row: usize| {
            result.wrapping_offset(if reuses_rows { row % stripe } else { row } as isize * result_step)
        };
        let (size, panel) = (self.size as isize, self.loops.panel());

        for (block, done) in (0..k).step_by(depth).enumerate() {
            let depth = depth.min(k - done);
            let is_last = done + depth == k;
            // SAFETY: the operands are read inside this task's spans and `k`. The scratch was reserved for
            // whole panels and slivers of this depth, and for whole vectors of results. Where the wide operand
            // or the destination is used in place, its rows are whole vectors. `loops` suits the processor.
            unsafe {
                let mut panels = Matrix { step: panel as isize * size, ..wide.at(0, done) };
                if packs_wide {
                    let start =
                        local.add(self.packed_wide + if keeps_wide { block * self.block_bytes } else { 0 });
                    panels = Matrix { start, step: self.panel_bytes as isize, k_step: panel as isize * size };
                    if !is_packed {
                        (self.loops.pack_wide)(wide.at(0, done), columns, depth, panels);
                    }
                }
                let mut streams = Default::default();
                let streams = match &self.sink {
                    Sink::Epilogue { epilogue, .. } if is_last => {
                        spans[row_axis] = rows;
                        epilogue.streams(context, spans, [row_axis, column_axis], &mut streams)
                    }
                    _ => &[],
                };
                for row in (0..rows.len).step_by(ROWS) {
                    let mut sliver = tall.at(row, done);
                    if packs_tall {
                        let (start, place) = (local.add(self.packed_tall), row % (SLIVERS * ROWS));
                        if place == 0 {
                            (self.loops.pack_tall)(
                                sliver,
                                (rows.len - row).min(SLIVERS * ROWS),
                                depth,
                                start,
                            );
                        }
                        sliver = Matrix {
                            start: start.add(place * depth * self.size),
                            step: size,
                            k_step: ROWS as isize * size,
                        };
                    }
                    let end = rows.len.min(row + ROWS);
                    (self.loops.multiply)(&Sliver {
                        tall: sliver,
                        panels,
                        result: result_row(row),
                        result_step,
                        rows: end - row,
                        columns,
                        depth,
                        accumulates: block > 0,
                        streams,
                        first_row: row,
                    });
                    if let Sink::Epilogue { epilogue, .. } = &self.sink
                        && is_last
                        && (end == rows.len || end % stripe == 0)
                    {
                        let first = row - row % stripe;
                        spans[row_axis] = Span { start: rows.start + first, len: end - first };
                        epilogue.run(context, local, spans, result_row(first));
                    }
                }
            }
        }
    }
}
