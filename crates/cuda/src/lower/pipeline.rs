//! Matmuls of half floats that have an epilogue or dead tiles, on Hopper.

use anfora_core::{Binary, Unary};
use anfora_program::{Inst, Kernel, Matmul, Output, Value, View};

use super::epilogue::SplitEpilogue;
use super::padding::USUAL_LIVE_SHARE;
use super::{DeviceWork, LaunchLowerer, Matmuls};
use crate::memory::{PACK, PACK_BYTES};
use crate::source::{self, PipelineTiling, Skips, TILE, TiledMatrix};

/// Fewer results stay in the cache from a matmul to its kernel.
pub const PIPELINE_POINTS: usize = 1 << 22;
const ROWS: usize = PipelineTiling::ROWS;
/// A thread of the epilogue has registers for so many bytes of each point that it loads, and of totals.
const MOST_LOADED_BYTES: usize = 16;
const MOST_TOTALS: usize = 4;
/// The multiplications in a cycle of one multiprocessor: with tiles of each width, the first of equals being
/// preferred, and by cuBLASLt.
const RATES: [(usize, f64); 3] = [(128, 1450.0), (256, 1750.0), (64, 1000.0)];
const LIBRARY_RATE: f64 = 1850.0;
/// The points that it takes through an instruction in a cycle: in a kernel, and with the few threads of an epilogue.
const KERNEL_RATE: f64 = 110.0;
const EPILOGUE_RATE: f64 = 85.0;
/// A multiprocessor's share of the memory's bandwidth.
const BYTES_PER_CYCLE: f64 = 14.0;

pub struct Pipeline {
    pub tiling: PipelineTiling,
    operands: [TiledMatrix; 2],
}

fn totals(epilogue: &Kernel) -> impl Iterator<Item = &Output> {
    epilogue.outputs.iter().filter(|output| output.across_rows.is_some())
}

impl LaunchLowerer<'_> {
    /// `None` if the library would be faster, or the copy engine cannot read the operands.
    pub(super) fn pipeline_for(
        &self,
        matmul: &Matmul,
        split: &SplitEpilogue,
        may_skip: bool,
    ) -> Option<Pipeline> {
        let skips = Skips::of(matmul).filter(|_| may_skip);
        let (&Matmul { m, n, k, .. }, rest) = (matmul, &split.rest);
        let fits_columns = |output: &Output| {
            output.view.strides[1] != 0 && (output.across_rows.is_none() || output.combines(0))
        };
        let loaded = self.swept_bytes(rest.reads());
        let fits = self.limits.is_hopper
            && split.dtype.is_half()
            && matmul.batch.is_empty()
            && n.is_multiple_of(PACK)
            && m.max(n).max(k) < 1 << 30
            && rest.outputs.iter().all(fits_columns)
            && loaded <= MOST_LOADED_BYTES
            && totals(rest).count() <= MOST_TOTALS;
        let columns = match self.limits.tuning.matmuls {
            _ if !fits => return None,
            Matmuls::Pipeline(columns) => columns,
            Matmuls::Fastest => self.fastest_columns(matmul, split, skips)?,
            _ => return None,
        };
        let cluster = cluster(matmul, columns);
        let (a, a_along) = self.tiled(&matmul.a, [m, k], 0, ROWS)?;
        let (b, b_along) = self.tiled(&matmul.b, [k, n], 1, columns / cluster)?;
        // The widest tile fills shared memory, and its sums leave the epilogue fewer registers for what it loads.
        let (stages, buffers, bytes_in_flight) = if columns == 256 { (3, 1, 12) } else { (4, 2, 32) };
        let tiling = PipelineTiling {
            columns,
            stages,
            buffers,
            cluster,
            grid: grid(matmul, columns, self.limits.multiprocessors),
            along_k: [a_along, b_along],
            batch: [4, 2].into_iter().find(|batch| batch * loaded <= bytes_in_flight).unwrap_or(1),
            skips,
        };
        (tiling.shared_bytes() <= self.limits.shared_bytes).then_some(Pipeline { tiling, operands: [a, b] })
    }

    pub(super) fn by_pipeline(
        &mut self,
        matmul: &Matmul,
        split: &SplitEpilogue,
        Pipeline { tiling, operands }: Pipeline,
    ) {
        let rest = &split.rest;
        let mut finisher =
            Kernel { extents: vec![tiling.parts(), matmul.n], row_axis: 1, body: vec![], outputs: vec![] };
        let mut partials = Vec::new();
        for output in totals(rest) {
            let parts = self.memory.scratch(self.memory.dtype(output.view.buffer), &finisher.extents);
            finisher.outputs.push(Output { value: Value(partials.len() as u32), ..output.clone() });
            finisher.body.push(Inst::Load(parts.clone()));
            partials.push(parts);
        }
        let launch = source::pipeline(&self.memory, matmul, (split.bias.as_ref(), rest), &tiling, &partials);
        self.launch_as(launch, |source, blocks| DeviceWork::Pipeline { source, blocks, operands });
        self.kernel(finisher);
    }

    /// An operand whose axis `side` is not `k`, and whether its lines run along `k`.
    fn tiled(
        &self,
        view: &View,
        extents: [usize; 2],
        side: usize,
        lines: usize,
    ) -> Option<(TiledMatrix, bool)> {
        let inner = (0..2).find(|&axis| view.strides[axis] == 1 && extents[axis] > 1)?;
        let (length, stride) = (extents[inner], usize::try_from(view.strides[1 - inner]).ok()?);
        let tile_lines = if inner == side { TILE } else { lines };
        (stride >= length && stride.is_multiple_of(PACK) && self.memory.is_aligned(view, PACK_BYTES))
            .then_some((TiledMatrix { lines: extents[1 - inner], length, stride, tile_lines }, inner != side))
    }

    /// The width of tile that should be fastest, unless the library and a kernel should be faster still.
    fn fastest_columns(
        &self,
        matmul @ &Matmul { m, n, k, .. }: &Matmul,
        split: &SplitEpilogue,
        skips: Option<Skips>,
    ) -> Option<usize> {
        let (rest, multiprocessors) = (&split.rest, self.limits.multiprocessors);
        let is_stored = split.plain_output().is_some();
        if skips.is_none() && (is_stored && rest.outputs.len() == 1 || m * n < PIPELINE_POINTS) {
            return None;
        }
        // Times are in cycles.
        let [m, n, k, all] = [m, n, k, multiprocessors].map(|count| count as f64);
        let moving = |bytes: f64| bytes / (BYTES_PER_CYCLE * all);
        let (operands, results) = (moving(2.0 * (m + n) * k), moving(2.0 * m * n));
        let streams = moving(m * n * self.swept_bytes(rest.reads().chain(rest.writes())) as f64);
        let library = (m * n * k / (LIBRARY_RATE * all)).max(operands + results);
        let computing = m * n * instructions(rest) / all;
        let apart = library + (streams + if is_stored { 0.0 } else { results }).max(computing / KERNEL_RATE);
        let time = |&(columns, rate): &(usize, f64)| {
            let [high, wide] = grid(matmul, columns, multiprocessors);
            let live = |length: f64, axis: Skips| {
                (if skips == Some(axis) { length * USUAL_LIVE_SHARE } else { length }).ceil() as usize
            };
            let rounds = live(m, Skips::Rows).div_ceil(ROWS * high) * matmul.n.div_ceil(columns * wide);
            ((rounds * ROWS * columns * live(k, Skips::Terms).next_multiple_of(TILE)) as f64 / rate)
                .max(operands + streams)
                .max(computing / EPILOGUE_RATE)
        };
        let fastest = RATES
            .iter()
            .filter(|it| it.0 < 2 * matmul.n.max(TILE))
            .min_by(|a, b| time(a).total_cmp(&time(b)))?;
        (time(fastest) < apart).then_some(fastest.0)
    }

    /// For each point.
    fn swept_bytes<'v>(&self, views: impl Iterator<Item = &'v View>) -> usize {
        views
            .filter(|view| !view.strides.contains(&0))
            .map(|view| self.memory.dtype(view.buffer).size())
            .sum()
    }
}

/// About how many instructions a kernel takes for each point.
fn instructions(kernel: &Kernel) -> f64 {
    let cost = |inst: &Inst| match inst {
        Inst::Const(..) | Inst::Load(_) | Inst::Matmul(_) => 0.0,
        Inst::Unary(Unary::Neg | Unary::Abs | Unary::Not, _) => 1.0,
        Inst::Unary(..) | Inst::Binary(Binary::Div | Binary::Rem | Binary::Pow | Binary::Atan2, ..) => 16.0,
        _ => 1.0,
    };
    kernel.body.iter().map(cost).sum()
}

/// Two blocks share the copying of `b` where that is much of their work.
fn cluster(&Matmul { m, k, .. }: &Matmul, columns: usize) -> usize {
    if columns > TILE && k > 4 * TILE && m > ROWS { 2 } else { 1 }
}

/// The blocks down the rows and across the columns that take the fewest rounds, and then read the least in each.
fn grid(matmul @ &Matmul { m, n, .. }: &Matmul, columns: usize, multiprocessors: usize) -> [usize; 2] {
    let cluster = cluster(matmul, columns);
    let (down, across, clusters) =
        (m.div_ceil(ROWS * cluster), n.div_ceil(columns), multiprocessors / cluster);
    let grids = (1..=across.min(clusters)).map(|wide| [(clusters / wide).min(down), wide]);
    let cost = |&[high, wide]: &[usize; 2]| {
        (down.div_ceil(high) * across.div_ceil(wide), high * cluster * ROWS + wide * columns)
    };
    let [high, wide] = grids.min_by_key(cost).unwrap_or([1, 1]);
    [high * cluster, wide]
}
