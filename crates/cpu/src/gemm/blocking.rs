//! Which way round a matmul is computed, and in blocks of what size.
//!
//! Invariant: only the cuts along `k` change a result's bits, and they do not depend on the threads.

use super::Problem;
use super::micro::{ROWS, UNROLL};
use super::pack::GROUP;
use super::vector::Loops;
use crate::Cpu;
use crate::nest::{Access, Base};

/// The most terms that a register tile adds before it is stored.
pub const MAX_DEPTH: usize = 256;
/// A packed block of the wide operand takes a quarter of the second-level cache, or half of a small one.
const BLOCK_BYTES: [usize; 2] = [256 << 10, 512 << 10];
const MAX_COLUMNS: usize = 512;
/// A block that spans no more than this is as quick to read in place as packed.
pub const NEAR_BYTES: usize = 16 << 10;
/// The results that are worth a call of the epilogue.
const STRIPE_POINTS: usize = 1024;
/// A thread keeps the blocks for all of `k`, for its next task, if they fit this.
const KEPT_BYTES: usize = 1 << 20;
/// The most operands of an epilogue that are prefetched ahead.
pub const MAX_STREAMS: usize = 6;
/// A task is worth handing to another thread from this many multiplications: about 2 µs.
pub const TASK_WORK: usize = 100_000;
/// Small tasks let threads finish together.
const TASKS_PER_THREAD: usize = 16;

/// Into how many parts to divide `k`.
pub fn parts(problem: &Problem) -> usize {
    let Problem { sink, a, b, k, .. } = problem;
    let results: usize = sink.extents.iter().product();
    // Each part costs a pass over the results, so large results are divided instead, unless the parts are long.
    let most = |terms: usize, room: usize| (k / terms).min(room / results);
    let parts = most(512, 1 << 17).max(most(2048, 1 << 21)).min(64);
    // In a weight's gradient, `k` counts rows that the steps before have shared out. With even a few parts,
    // threads read their own rows, and pack less of what another packs too.
    let sums_rows = sink.extents.len() == 2 && a.is_apart(2) && b.is_apart(2);
    let parts = match parts {
        4.. => parts,
        _ if sums_rows => most(MAX_DEPTH, 1 << 18).clamp(1, 4),
        _ => 1,
    };
    1 << parts.ilog2()
}

/// The matmul as the inner loops see it: elements of the tall operand are broadcast, one for each row,
/// and vectors run along the columns of the wide one. Either may be `a`.
pub struct Blocking {
    /// The axes of the box.
    pub row_axis: usize,
    pub column_axis: usize,
    /// The size of a task.
    pub rows: usize,
    pub columns: usize,
    /// How many tasks, one below the other, a thread may do as one.
    pub most_joined: usize,
    /// Into how many bands the rows are divided, each of which is done for all columns before the next.
    pub bands: usize,
    /// The size of a block along `k`.
    pub depth: usize,
    /// The rows that the sink gets at once.
    pub stripe: usize,
    pub packs_tall: bool,
    pub packs_wide: bool,
    /// Whether a thread keeps its packed columns for its next task.
    pub keeps_wide: bool,
    /// Whether the next rows, and the next block, are prefetched during these.
    pub prefetches_tall: bool,
    pub prefetches_wide: bool,
}

/// The size of the fewest equal pieces of at most about `limit`, as a multiple of `granule`.
pub fn piece(extent: usize, limit: usize, granule: usize) -> usize {
    extent.div_ceil(extent.div_ceil(limit.max(1))).next_multiple_of(granule)
}

impl Problem {
    /// The tall and the wide operand, if vectors run along `column_axis`.
    pub fn operands(&self, column_axis: usize) -> [&Access; 2] {
        if column_axis + 1 == self.sink.extents.len() { [&self.a, &self.b] } else { [&self.b, &self.a] }
    }

    /// How many of the sink's full-sized operands do not run along `column_axis`.
    pub fn crossings(&self, row_axis: usize, column_axis: usize) -> usize {
        let is_crossing = |access: &&Access| {
            matches!(access.base, Base::Buffer(_) | Base::Shared)
                && access.strides[row_axis] != 0
                && access.is_apart(column_axis)
        };
        self.sink.accesses.iter().filter(is_crossing).count()
    }

    /// Roughly, the cycles for one matrix.
    fn cycles(&self, [row_axis, column_axis]: [usize; 2], loops: &Loops) -> f64 {
        let (extents, [tall, wide]) = (&self.sink.extents, self.operands(column_axis));
        let (rows, columns, k) = (extents[row_axis] as f64, extents[column_axis], self.k as f64);
        let vectors = columns.div_ceil(loops.lanes) as f64;
        // Too few independent sums wait for each other.
        let multiplying = (rows * vectors / 2.0).max((rows / ROWS as f64).ceil() * 4.0);
        let packing_wide = match [column_axis, extents.len()].map(|axis| wide.is_apart(axis)) {
            [false, _] => 0.25,
            [_, false] => 0.6,
            _ => 1.5,
        };
        let packing_tall =
            if tall.is_apart(extents.len()) { 0.4 * columns.div_ceil(256) as f64 } else { 0.0 };
        let crossing = if self.crossings(row_axis, column_axis) > 0 { 1.5 } else { 0.0 };
        k * (multiplying + packing_wide * columns as f64 + packing_tall * rows)
            + crossing * rows * columns as f64
    }

    /// The steps before and after share out their rows. So does a matmul, each thread reading all of the wide
    /// operand, where that is less than what the cores would otherwise pass each other.
    fn bands(&self, [m, n]: [usize; 2], threads: usize) -> usize {
        let (is_single, passed) =
            (self.sink.extents.iter().product::<usize>() == m * n, (m / threads).saturating_mul(n + self.k));
        if is_single && m >= GROUP * threads && passed >= 2 * n * self.k { threads } else { 1 }
    }

    /// The rows and columns of a task in an `m` by `n` matrix, and whether its packed columns fit for all of `k`.
    /// The depths count packed bytes, in units of a sum's.
    fn task_size(
        &self,
        [m, n]: [usize; 2],
        [depth, k]: [usize; 2],
        [panel, least_columns]: [usize; 2],
        cpu: &Cpu,
    ) -> (usize, usize, bool) {
        let (points, size, threads) =
            (self.sink.extents.iter().product::<usize>(), self.dtype.size(), cpu.threads);
        let most = if threads == 1 { 1 } else { TASKS_PER_THREAD * threads };
        let wanted = (points.saturating_mul(self.k) / TASK_WORK).clamp(1, most).div_ceil(points / (m * n));

        let block_bytes = (cpu.caches.private / 4).clamp(BLOCK_BYTES[0], BLOCK_BYTES[1]);
        let mut columns = piece(n, (block_bytes / (depth * size)).min(MAX_COLUMNS), panel);
        if m < 4 * n && self.bands([m, n], threads) == 1 {
            // Threads that share columns each pack them, so with few rows it is the columns that are shared out.
            let column_tasks = wanted.min(threads).max(wanted * GROUP / m.max(GROUP)).next_power_of_two();
            columns = columns.min(piece(n, n.div_ceil(column_tasks).max(least_columns), panel));
        }
        let fitting = KEPT_BYTES / (k * size);
        let can_keep = fitting >= columns.min(4 * panel);
        if can_keep {
            columns = piece(n, columns.min(fitting / panel * panel), panel);
        }
        // A task that packs its columns anew needs more rows to pay for that.
        let [least, most] = if can_keep { [GROUP, 4 * GROUP] } else { [3 * GROUP, 8 * GROUP] };
        let rows = m.div_ceil(wanted.div_ceil(n.div_ceil(columns))).clamp(least, most);
        (piece(m, rows, ROWS), columns, can_keep)
    }

    pub fn blocking(&self, loops: &Loops, cpu: &Cpu) -> Blocking {
        let (extents, panel) = (&self.sink.extents, loops.panel());
        let (batch, k_axis) = (extents.len() - 2, extents.len());
        let (straight, swapped) = ([batch, batch + 1], [batch + 1, batch]);
        let has_groups = matches!(self.ragged, Some(super::Ragged::Groups { .. }));
        let swaps = !has_groups && self.cycles(swapped, loops) < self.cycles(straight, loops);
        let [row_axis, column_axis] = if swaps { swapped } else { straight };
        let (m, n, [tall, wide]) = (extents[row_axis], extents[column_axis], self.operands(column_axis));

        // Blocks are sized in units of a sum's bytes, of which an operand's word may take two.
        let units = loops.word / self.dtype.size();
        let depth = piece(self.k, MAX_DEPTH / units * loops.terms, UNROLL * loops.terms);
        // A transposed operand costs more to read again for each task.
        let least_columns = if tall.is_apart(k_axis) { 2 * panel } else { panel };
        let (rows, columns, can_keep) = self.task_size(
            [m, n],
            [depth, self.k].map(|k| k.div_ceil(loops.terms) * units),
            [panel, least_columns],
            cpu,
        );
        // A sink that crosses the columns runs its vectors down the rows, so it needs whole vectors of them.
        let (rows, stripe) = match self.crossings(row_axis, column_axis) {
            0 => (rows, (STRIPE_POINTS / columns).max(1).next_multiple_of(ROWS)),
            _ => (rows.next_multiple_of(GROUP / 2), GROUP),
        };
        let is_spread =
            |access: &Access| access.strides[k_axis].unsigned_abs().saturating_mul(depth) > NEAR_BYTES;
        let is_as_it_is = |operand: &Access| operand.dtype == self.dtype && loops.terms == 1;
        let has_whole_vectors = is_as_it_is(wide)
            && wide.strides[column_axis] == self.dtype.size() as isize
            && n.is_multiple_of(loops.lanes);
        let packs_wide = !has_whole_vectors || m > GROUP / 2 && is_spread(wide);
        Blocking {
            row_axis,
            column_axis,
            rows,
            columns,
            // What a slow core has taken, the others cannot take from it.
            most_joined: if cpu.uses_slow_cores { 1 } else { (8 * GROUP).min(m).div_ceil(rows) },
            bands: self.bands([m, n], cpu.threads),
            depth,
            stripe: stripe.min(rows),
            packs_tall: if is_as_it_is(tall) {
                is_spread(tall) && columns > 2 * panel
            } else {
                tall.is_apart(k_axis)
            },
            packs_wide,
            keeps_wide: packs_wide && can_keep && (rows < m || depth >= self.k),
            prefetches_tall: m * self.k * self.dtype.size() > 4 * NEAR_BYTES,
            prefetches_wide: n * self.k * self.dtype.size() > 4 * NEAR_BYTES,
        }
    }
}
