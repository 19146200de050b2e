//! Walks a matmul's blocks.
//!
//! A task is a rectangle of the result. For each block along `k`, its part of the wide operand is packed
//! into the second-level cache, and each sliver of the tall operand is multiplied by all of that. After the
//! last block, each stripe of finished rows goes to the epilogue while it is still in the first-level cache.

use anfora_core::DType;

use super::ahead::{Ahead, PIECE, Prefetches};
use super::blocking::{Blocking, MAX_STREAMS};
use super::micro::{GemmBlock, ROWS, Sliver, next_rows};
use super::pack::{GROUP, Matrix};
use super::vector::Loops;
use super::{AmxGemm, Problem};
use crate::executable::Action;
use crate::memory::{CACHE_LINE, Context, Scratch};
use crate::nest::{Access, Base, MAX_RANK, NestLaunch, Planner, Span};
use crate::sweep::SweepOperand;
use crate::widen::{self, Widen};

/// A half operand is staged about this many words at a time, which stay in the first-level cache.
const STAGED: usize = 2048;

enum Sink {
    /// Register tiles are stored straight into the destination.
    Direct(Access),
    /// They are gathered at this offset of the thread's scratch, with rows this many bytes apart.
    Epilogue { epilogue: Box<NestLaunch>, offset: usize, row_step: isize },
}

/// How an operand comes to be in the elements that the microkernel takes.
#[derive(Clone, Copy)]
enum Staging {
    AsItIs,
    Widened(Widen),
    Paired,
}

pub struct Gemm {
    extents: Vec<usize>,
    k: usize,
    last_k: Option<usize>,
    /// Bytes per sum.
    size: usize,
    tall: Access,
    wide: Access,
    sink: Sink,
    /// What the epilogue goes through row by row, and how many of those, from the first, it writes.
    streams: Vec<Access>,
    written_streams: usize,
    blocking: Blocking,
    loops: &'static Loops,
    tall_staging: Staging,
    wide_staging: Staging,
    /// Offsets in the thread's scratch.
    staged: usize,
    packed_tall: usize,
    packed_wide: usize,
    /// The bytes of a packed panel of the wide operand, and of a block of panels.
    panel_bytes: usize,
    block_bytes: usize,
}

impl Problem {
    /// The distinct buffers that the sink goes through row by row. It writes so many of them, which come first.
    fn streams(&self, row_axis: usize, column_axis: usize) -> (Vec<Access>, usize) {
        let (accesses, mut streams) = (&self.sink.accesses, Vec::<Access>::new());
        let written = || self.sink.outputs.iter().map(|output| &accesses[output.access]);
        for access in written().chain(accesses).filter(|access| matches!(access.base, Base::Buffer(_))) {
            let is_dense =
                access.strides[row_axis] != 0 && access.strides[column_axis] == access.dtype.size() as isize;
            if is_dense && streams.len() < MAX_STREAMS && !streams.contains(access) {
                streams.push(access.clone());
            }
        }
        let count = streams.iter().take_while(|&stream| written().any(|access| access == stream)).count();
        (streams, count)
    }
}

impl Gemm {
    pub(super) fn plan(problem: Problem, planner: &mut Planner) -> Vec<Action> {
        let mut problem = match AmxGemm::plan(problem, planner) {
            Ok(actions) => return actions,
            Err(problem) => *problem,
        };
        let (isa, size) = (planner.cpu.isa, problem.dtype.size());
        let pairs = Loops::of_pairs(isa).filter(|_| [problem.a.dtype, problem.b.dtype] == [DType::BF16; 2]);
        let loops = pairs.unwrap_or_else(|| Loops::new(isa, problem.dtype));
        let blocking = problem.blocking(loops, &planner.cpu);
        let Blocking { row_axis, column_axis, rows, columns, depth, stripe, most_joined, .. } = blocking;
        let [tall, wide] = problem.operands(column_axis).map(Access::clone);
        let extents = problem.sink.extents.clone();
        let (blocks, words) = (problem.k.div_ceil(depth), depth / loops.terms);

        let (mut streams, written_streams) = problem.streams(row_axis, column_axis);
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
                problem.sink.read_matmul_from(&Access::new(Base::Matmul, 0, strides, problem.dtype));
                let (before, epilogue, after) = planner.epilogue(problem.sink, block);
                let mut local = epilogue.local();
                let offset =
                    local.reserve(if blocks == 1 { stripe } else { rows * most_joined }, row_step as usize);
                (before, after, Sink::Epilogue { epilogue: Box::new(epilogue), offset, row_step }, local)
            }
        };
        if let Sink::Direct(_) = sink {
            // The microkernel prefetches its own results.
            streams.clear();
        }
        let panel_bytes = words * loops.panel() * size + CACHE_LINE;
        let block_bytes = panel_bytes * columns.div_ceil(loops.panel());
        let packed_tall = local.reserve(GROUP * words, size);
        let packed_wide = local.reserve(if blocking.keeps_wide { blocks } else { 1 }, block_bytes);
        let [tall_staging, wide_staging] = [&tall, &wide].map(|x| match pairs {
            Some(_) => Staging::Paired,
            None => widen::for_type(x.dtype, isa).map_or(Staging::AsItIs, Staging::Widened),
        });
        let most_staged = (GROUP.max(loops.panel()) * words).max(STAGED + columns);
        let staged =
            local.reserve(if tall.dtype.is_half() || wide.dtype.is_half() { most_staged } else { 0 }, size);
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
            streams,
            written_streams,
            blocking,
            loops,
            tall_staging,
            wide_staging,
            staged,
            packed_tall,
            packed_wide,
            panel_bytes,
            block_bytes,
        })));
        actions.extend(after);
        actions
    }

    /// # Safety
    /// `context` must be that of this matmul's program.
    pub unsafe fn run(&self, context: &Context) {
        let Blocking { row_axis, column_axis, rows, columns, bands, most_joined, .. } = self.blocking;
        let (m, n, batch) = (self.extents[row_axis], self.extents[column_axis], self.extents.len() - 2);
        let (per_band, across) = (m.div_ceil(rows).div_ceil(bands), n.div_ceil(columns));
        let per_matrix = per_band * across * bands;
        context.parallel(per_matrix * self.extents[..batch].iter().product::<usize>(), |local, mut tasks| {
            let mut spans = [Span::default(); MAX_RANK];
            let (spans, mut packed, mut prefetches) =
                (&mut spans[..self.extents.len()], None, Prefetches::new());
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
                unsafe { self.task(context, local, spans, &mut packed, &mut prefetches) };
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
        prefetches: &mut Prefetches,
    ) {
        let Blocking { row_axis, column_axis, depth, keeps_wide, .. } = self.blocking;
        let (rows, columns) = (spans[row_axis], spans[column_axis]);
        let k = self.last_k.filter(|_| spans[0].start + 1 == self.extents[0]).unwrap_or(self.k);
        let matrix = |access: &Access, axis: usize| Matrix {
            start: access.corner(spans, context),
            step: access.strides[axis],
            k_step: access.strides[spans.len()],
        };
        let (tall, wide) = (matrix(&self.tall, row_axis), matrix(&self.wide, column_axis));
        let wanted = Some([wide.start.addr(), columns.len, k]);
        let is_packed = keeps_wide && std::mem::replace(packed, wanted) == wanted;
        let (result, result_step) = match &self.sink {
            Sink::Direct(target) => (target.corner(spans, context), target.strides[row_axis]),
            Sink::Epilogue { offset, row_step, .. } => (local.wrapping_add(*offset), *row_step),
        };
        let mut streams = [SweepOperand::default(); MAX_STREAMS];
        for (stream, access) in streams.iter_mut().zip(&self.streams) {
            let (row_step, lane_step) = (access.strides[row_axis], access.strides[column_axis]);
            *stream = SweepOperand { address: access.corner(spans, context), row_step, lane_step };
        }
        let starts_new_columns = rows.start + rows.len == self.extents[row_axis]
            && columns.start + columns.len < self.extents[column_axis];

        for block in 0..k.div_ceil(depth) {
            let (done, is_last) = (block * depth, (block + 1) * depth >= k);
            let next_wide = match is_last {
                false => (!is_packed).then(|| wide.at(0, done + depth)),
                true => starts_new_columns.then(|| wide.at(columns.len, 0)),
            };
            let next_wide = next_wide.filter(|_| self.blocking.prefetches_wide);
            let depth = depth.min(k - done);
            // SAFETY: the operands are read inside this task's spans and `k`.
            unsafe {
                let block = GemmBlock {
                    tall: tall.at(0, done),
                    panels: self.panels(local, wide.at(0, done), [block, columns.len, depth], is_packed),
                    result,
                    result_step,
                    prefetches_result: matches!(self.sink, Sink::Direct(_)),
                    columns: columns.len,
                    depth: depth.div_ceil(self.loops.terms),
                    accumulates: block > 0,
                    streams: &streams[..if is_last { self.streams.len() } else { 0 }],
                    written_streams: self.written_streams,
                };
                let next_tall = if is_last { tall.at(rows.len, 0) } else { tall.at(0, done + depth) };
                let ahead =
                    next_wide.map(|next| self.ahead(next, &self.wide, columns.len, [rows.len, columns.len]));
                prefetches.ahead = [Ahead::default(), ahead.unwrap_or_default()];
                self.slivers(
                    &block,
                    [rows.len, depth],
                    local,
                    next_tall,
                    prefetches,
                    |first, len, matmuls| {
                        if let (Sink::Epilogue { epilogue, .. }, true) = (&self.sink, is_last) {
                            spans[row_axis] = Span { start: rows.start + first, len };
                            epilogue.run_tile(context, local, spans, matmuls);
                        }
                    },
                );
            }
        }
    }

    /// A block of either operand, to be prefetched while so many rows and columns are multiplied.
    fn ahead(&self, block: Matrix, operand: &Access, count: usize, [rows, columns]: [usize; 2]) -> Ahead {
        let strips = rows.div_ceil(ROWS) * (columns * self.size).div_ceil(PIECE);
        Ahead::new(block, count, self.blocking.depth, operand.dtype.size(), strips)
    }

    /// A block of the wide operand as the microkernel reads it, packed now if need be.
    unsafe fn panels(
        &self,
        local: *mut u8,
        wide: Matrix,
        [block, columns, depth]: [usize; 3],
        is_packed: bool,
    ) -> Matrix {
        let row_bytes = (self.loops.panel() * self.size) as isize;
        if !self.blocking.packs_wide {
            return Matrix { step: row_bytes, ..wide };
        }
        // Gaps between the rows of a narrow panel would leave most sets of the cache unused.
        let row_bytes = row_bytes.min((columns.next_multiple_of(self.loops.lanes) * self.size) as isize);
        let offset = self.packed_wide + if self.blocking.keeps_wide { block * self.block_bytes } else { 0 };
        let panels =
            Matrix { start: local.wrapping_add(offset), step: self.panel_bytes as isize, k_step: row_bytes };
        if !is_packed {
            // SAFETY: the scratch was reserved for whole panels, and `loops` suits the processor.
            unsafe { self.pack_wide(wide, [columns, depth], panels, local) };
        }
        panels
    }

    /// Half floats are staged in pieces: whole rows if those are contiguous, or else whole panels.
    unsafe fn pack_wide(&self, wide: Matrix, [columns, depth]: [usize; 2], panels: Matrix, local: *mut u8) {
        let (Loops { packing, terms, .. }, panel) = (self.loops, self.loops.panel());
        let [across, down] = match (self.wide_staging, wide.step) {
            (Staging::AsItIs, _) => [columns, depth],
            (_, 2) => [columns, STAGED.div_ceil(columns) * terms],
            _ => [panel, depth],
        };
        for column in (0..columns).step_by(across) {
            for k in (0..depth).step_by(down) {
                let piece = [across.min(columns - column), down.min(depth - k)];
                // SAFETY: the caller's promise. The scratch was reserved for either kind of piece.
                unsafe {
                    let words = self.stage(wide.at(column, k), self.wide_staging, piece, local);
                    (packing.wide)(
                        words,
                        piece[0],
                        piece[1].div_ceil(*terms),
                        panels.at(column / panel, k / terms),
                    );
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
                Staging::Paired => (self.loops.packing.paired)(piece, extents, to),
            }
        }
    }

    /// Multiplies a block sliver by sliver. `finish` gets each stripe's first row, its rows and its results.
    unsafe fn slivers(
        &self,
        block: &GemmBlock,
        [rows, depth]: [usize; 2],
        local: *mut u8,
        next_tall: Matrix,
        prefetches: &mut Prefetches,
        mut finish: impl FnMut(usize, usize, *mut u8),
    ) {
        let Blocking { stripe, packs_tall, prefetches_tall, .. } = self.blocking;
        // With a single block, each stripe can take the place of the last.
        let reuses_rows = self.blocking.depth >= self.k && matches!(self.sink, Sink::Epilogue { .. });
        let (packed, size) = (local.wrapping_add(self.packed_tall), self.size as isize);
        let (mut first, mut stripe_start) = (0, block.result);
        // Rows that share their cache lines are prefetched a group at a time.
        let prefetched_rows = if block.tall.k_step == self.tall.dtype.size() as isize { ROWS } else { GROUP };
        let first_rows = if prefetches_tall {
            self.ahead(block.tall, &self.tall, prefetched_rows, [prefetched_rows.min(rows), block.columns])
        } else {
            Ahead::default()
        };
        let end_of = |row: usize| row + if packs_tall { ROWS.min(rows - row) } else { next_rows(rows - row) };
        let mut row = 0;
        while row < rows {
            let (mut tall, end) = (block.tall.at(row, 0), end_of(row));
            if prefetches_tall && row % prefetched_rows == 0 {
                let next = if row + prefetched_rows < rows { tall.at(prefetched_rows, 0) } else { next_tall };
                prefetches.ahead[0] =
                    first_rows.moved(next.start.addr().wrapping_sub(block.tall.start.addr()));
            }
            // SAFETY: the scratch was reserved for whole slivers of this depth and whole vectors of results.
            // Where the wide operand or the destination is used in place, its rows are whole vectors. `loops`
            // suits the processor.
            unsafe {
                let staged = |count: usize| self.stage(tall, self.tall_staging, [count, depth], local);
                if !packs_tall {
                    tall = staged(end - row);
                } else {
                    if row % GROUP == 0 {
                        let count = GROUP.min(rows - row);
                        (self.loops.pack_tall)(staged(count), count, block.depth, packed);
                    }
                    let start = packed.add(row % GROUP * block.depth * self.size);
                    tall = Matrix { start, step: size, k_step: ROWS as isize * size };
                }
                let result = stripe_start.wrapping_offset((row - first) as isize * block.result_step);
                (self.loops.multiply)(
                    block,
                    Sliver { tall, result, first_row: row, rows: end - row },
                    prefetches,
                );
            }
            row = end;
            if end == rows || end_of(end) - first > stripe {
                finish(first, end - first, stripe_start);
                first = end;
                if !reuses_rows {
                    stripe_start = block.result.wrapping_offset(first as isize * block.result_step);
                }
            }
        }
    }
}
