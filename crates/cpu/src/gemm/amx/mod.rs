//! Matmuls of `bf16` in AMX's tiles.
//!
//! A task is a rectangle of the result. For each block along `k`, its part of the wide operand is packed into the
//! second-level cache, and each strip of the tall one into the first. Both are padded with zeros along `k`. The
//! sums gather in scratch that has room for whole tiles, and go from there to the epilogue.

mod small;
mod unit;

use anfora_core::DType;

use super::Problem;
use super::blocking::piece;
use super::pack::Matrix;
use super::vector::Packing;
use crate::executable::Action;
use crate::isa::Bf16Unit;
use crate::memory::{CACHE_LINE, Context};
use crate::nest::{Access, Base, MAX_RANK, NestLaunch, Planner, Span};
use crate::pool::Tasks;
pub use small::amx_loop;
pub use unit::SIDE;
use unit::{PAIRS, ROW_BYTES, Strips, Tiles};

/// A strip of the tall operand then takes 32 KiB.
const MAX_DEPTH: usize = 512;
const MAX_ROWS: usize = 256;
const MAX_COLUMNS: usize = 384;
/// A task is worth handing to another thread from this many multiplications.
const TASK_WORK: usize = 8 * super::TASK_WORK;

pub struct AmxGemm {
    extents: Vec<usize>,
    k: usize,
    last_k: Option<usize>,
    /// The tall and the wide operand, and the axes of their rows and columns.
    operands: [Access; 2],
    axes: [usize; 2],
    /// The rows and columns of a task, and the size of a block along `k`.
    task: [usize; 2],
    depth: usize,
    /// Whether a thread keeps its packed columns, for all of `k`, for its next task.
    keeps_wide: bool,
    epilogue: NestLaunch,
    packing: Packing,
    /// Offsets in the thread's scratch.
    staged: usize,
    packed: [usize; 2],
    sums: usize,
    sums_step: usize,
    work: unsafe fn(&Self, &Context, *mut u8, Tasks),
}

impl AmxGemm {
    /// Gives the problem back if there is no unit for it, or it would leave most of a tile empty.
    pub(super) fn plan(mut problem: Problem, planner: &mut Planner) -> Result<Vec<Action>, Box<Problem>> {
        let (extents, cpu, k) = (problem.sink.extents.clone(), &planner.cpu, problem.k);
        let batch = extents.len() - 2;
        let suits = [problem.a.dtype, problem.b.dtype] == [DType::BF16; 2]
            && !problem.is_grouped()
            && extents[batch..].iter().chain([&k]).all(|&size| size >= SIDE / 4);
        let work = match cpu.isa.bf16_unit().filter(|_| suits) {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Some(Bf16Unit::Amx) if crate::isa::may_use_tiles() => Self::work::<unit::hardware::Amx>,
            Some(Bf16Unit::ModelOfAmx) => Self::work::<unit::Model>,
            _ => return Err(Box::new(problem)),
        };
        let swaps = problem.crossings(batch + 1, batch) < problem.crossings(batch, batch + 1);
        let axes = if swaps { [batch + 1, batch] } else { [batch, batch + 1] };
        let ([m, n], depth) = (axes.map(|axis| extents[axis]), piece(k, MAX_DEPTH, 2 * PAIRS));

        let (points, mut task) =
            (extents.iter().product::<usize>(), [piece(m, MAX_ROWS, SIDE), piece(n, MAX_COLUMNS, SIDE)]);
        let wanted =
            (points.saturating_mul(k) / TASK_WORK).min(4 * (cpu.threads - 1)).div_ceil(points / (m * n));
        while m.div_ceil(task[0]) * n.div_ceil(task[1]) < wanted && task.iter().any(|&size| size > 2 * SIDE) {
            let longer = usize::from(task[1] > task[0]);
            task[longer] = (task[longer] / 2).next_multiple_of(SIDE);
        }
        let (blocks, block_bytes) = (k.div_ceil(depth), 2 * depth * task[1]);
        let keeps_wide = blocks * block_bytes <= cpu.caches.private / 2;
        let packing = Packing::for_tiles(cpu.isa);

        // An odd number of cache lines from row to row spreads a column over the cache's sets.
        let sums_step = ((4 * task[1] / CACHE_LINE) | 1) * CACHE_LINE;
        let (mut strides, mut block) = (vec![sums_step as isize; extents.len()], vec![1; extents.len()]);
        strides[axes[1]] = 4;
        (block[axes[0]], block[axes[1]]) = (SIDE.min(m), task[1].min(n));
        let operands = problem.operands(axes[1]).map(Access::clone);
        problem.sink.read_matmul_from(&Access::new(Base::Matmul, 0, strides, DType::F32));
        let (mut actions, epilogue, after) = planner.epilogue(problem.sink, block);
        let mut local = epilogue.local();
        let sums = local.reserve(if blocks == 1 { SIDE } else { task[0] }, sums_step);
        let staged = local.reserve(depth / 2, ROW_BYTES);
        let packed = [
            local.reserve((depth / 2).next_multiple_of(SIDE), ROW_BYTES),
            local.reserve(if keeps_wide { blocks } else { 1 }, block_bytes),
        ];
        planner.local = planner.local.max(local);
        let last_k = problem.last_k;
        actions.push(Action::Amx(Box::new(Self {
            extents,
            k,
            last_k,
            operands,
            axes,
            task,
            depth,
            keeps_wide,
            epilogue,
            packing,
            staged,
            packed,
            sums,
            sums_step,
            work,
        })));
        actions.extend(after);
        Ok(actions)
    }

    /// The tasks along each axis of the box.
    fn count(&self, axis: usize) -> usize {
        self.extents[axis].div_ceil(self.size(axis))
    }

    fn size(&self, axis: usize) -> usize {
        self.axes.iter().position(|&own| own == axis).map_or(1, |at| self.task[at])
    }

    /// # Safety
    /// `context` must be that of this matmul's program.
    pub unsafe fn run(&self, context: &Context) {
        let count = (0..self.extents.len()).map(|axis| self.count(axis)).product();
        // SAFETY: the caller's promise, and `work` was chosen for this processor.
        context.parallel(count, |local, tasks| unsafe { (self.work)(self, context, local, tasks) });
    }

    unsafe fn work<T: Tiles>(&self, context: &Context, local: *mut u8, tasks: Tasks) {
        let (mut spans, mut packed, rank) = ([Span::default(); MAX_RANK], None, self.extents.len());
        // SAFETY: the caller's promise.
        let mut tiles = unsafe { T::new() };
        for mut task in tasks {
            // Rows change fastest, so that a thread's next task needs the columns that it has just packed.
            for axis in self.axes.into_iter().chain((0..rank - 2).rev()) {
                let start = task % self.count(axis) * self.size(axis);
                spans[axis] = Span { start, len: self.size(axis).min(self.extents[axis] - start) };
                task /= self.count(axis);
            }
            // SAFETY: the spans are inside the box, no two tasks share a point, and nothing that is written
            // overlaps an operand.
            unsafe { self.task(&mut tiles, context, local, &mut spans[..rank], &mut packed) };
        }
    }

    /// `packed` tells which columns of which matrix the thread's scratch holds.
    unsafe fn task(
        &self,
        tiles: &mut impl Tiles,
        context: &Context,
        local: *mut u8,
        spans: &mut [Span],
        packed: &mut Option<[usize; 3]>,
    ) {
        let [rows, columns] = self.axes.map(|axis| spans[axis]);
        let k = self.last_k.filter(|_| spans[0].start + 1 == self.extents[0]).unwrap_or(self.k);
        let [tall, wide] = [0, 1].map(|at| {
            let (access, axis) = (&self.operands[at], self.axes[at]);
            Matrix {
                start: access.corner(spans, context),
                step: access.strides[axis],
                k_step: access.strides[spans.len()],
            }
        });
        let wanted = Some([wide.start.addr(), columns.len, k]);
        let is_packed = self.keeps_wide && std::mem::replace(packed, wanted) == wanted;
        let (staged, strip) = (local.wrapping_add(self.staged), local.wrapping_add(self.packed[0]));
        let (panel_bytes, steps) = (self.depth / 2 * ROW_BYTES, [ROW_BYTES, SIDE * ROW_BYTES, ROW_BYTES]);

        for done in (0..k).step_by(self.depth) {
            let depth = self.depth.min(k - done);
            let kept_before = if self.keeps_wide { 2 * done * self.task[1] } else { 0 };
            let panel = |column: usize| {
                local.wrapping_add(self.packed[1] + kept_before + column / SIDE * panel_bytes)
            };
            // SAFETY: the operands are read inside this task's spans and `k`, the scratch was reserved for whole
            // tiles of this depth, and `packing` suits the processor.
            unsafe {
                for column in (0..columns.len).step_by(SIDE).filter(|_| !is_packed) {
                    let piece = [SIDE.min(columns.len - column), depth];
                    self.pack_wide(wide.at(column, done), piece, staged, panel(column));
                }
                for row in (0..rows.len).step_by(SIDE) {
                    let len = SIDE.min(rows.len - row);
                    self.pack_tall(tall.at(row, done), [len, depth], staged, strip);
                    let sums =
                        local.add(self.sums + if self.k > self.depth { row * self.sums_step } else { 0 });
                    for column in (0..columns.len).step_by(SIDE) {
                        let (words, sums_step) = (depth.div_ceil(2).next_multiple_of(PAIRS), self.sums_step);
                        let (wide, sums) = (panel(column), sums.add(4 * column));
                        unit::multiply(
                            tiles,
                            Strips {
                                tall: strip,
                                wide,
                                steps,
                                words,
                                sums,
                                sums_step,
                                accumulates: done > 0,
                            },
                        );
                    }
                    if done + depth == k {
                        spans[self.axes[0]] = Span { start: rows.start + row, len };
                        self.epilogue.run_tile(context, local, spans, sums);
                    }
                }
            }
        }
    }

    /// Up to [`SIDE`] columns. Those past the last may hold anything.
    unsafe fn pack_wide(&self, source: Matrix, [columns, depth]: [usize; 2], staged: *mut u8, to: *mut u8) {
        let words = depth.div_ceil(2);
        // SAFETY: the caller's promise.
        unsafe {
            let pairs = (self.packing.in_words)(source, [columns, depth], staged);
            (self.packing.wide)(
                pairs,
                columns,
                words,
                Matrix { start: to, step: 0, k_step: ROW_BYTES as isize },
            );
            to.add(words * ROW_BYTES).write_bytes(0, (words.next_multiple_of(PAIRS) - words) * ROW_BYTES);
        }
    }

    /// Up to [`SIDE`] rows. It is packed as a wide operand whose columns run along `k`.
    unsafe fn pack_tall(&self, source: Matrix, [rows, depth]: [usize; 2], staged: *mut u8, to: *mut u8) {
        let words = depth.div_ceil(2);
        let chunks = Matrix { start: to, step: (SIDE * ROW_BYTES) as isize, k_step: ROW_BYTES as isize };
        // SAFETY: the caller's promise.
        unsafe {
            let Matrix { start, step, k_step } = (self.packing.in_words)(source, [rows, depth], staged);
            (self.packing.wide)(Matrix { start, step: k_step, k_step: step }, words, rows, chunks);
            for row in (0..rows).filter(|_| !words.is_multiple_of(PAIRS)) {
                let end = chunks.at(words / SIDE, row).start.add(words % SIDE * 4);
                end.write_bytes(0, (PAIRS - words % PAIRS) * 4);
            }
        }
    }
}
