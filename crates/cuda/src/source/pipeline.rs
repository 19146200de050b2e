//! The source of a matmul of half floats on Hopper: a call into `pipeline.cuh`, and the epilogue that runs beside it.

use anfora_program::{Inst, Kernel, Matmul, Ragged, Value, View};

use super::rows::{accumulate, combiner, totals};
use super::values::{Values, constant};
use super::{KernelKind, Launch, SourceWriter, TILE, emit, offset, size};
use crate::memory::Memory;

/// The threads that sum, and as many that run the epilogue.
const THREADS: usize = 256;
/// The neighbouring results that a thread takes at once.
const LANES: usize = 8;
/// How many vectors with an element for each column stay in registers.
const MOST_KEPT_VECTORS: usize = 3;
/// How far ahead of its loads a block prefetches. It is at most the narrowest tile.
const PREFETCHED_POINTS: usize = PipelineTiling::ROWS * TILE;

/// A matrix of half floats as the copy engine reads it: in tiles of [`TILE`] elements from each of `tile_lines` lines.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)] // The emulator reads it.
pub struct TiledMatrix {
    pub lines: usize,
    pub length: usize,
    pub stride: usize,
    pub tile_lines: usize,
}

/// The tiles that a pipeline leaves out, where its matmul's mask has nothing live in them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Skips {
    Rows,
    Terms,
}

impl Skips {
    /// As many as `pipeline.cuh` has room to sort.
    const MOST_TILES: usize = 2048;

    /// `None` unless the matmul has a contiguous mask, of several tiles and not too many.
    pub fn of(matmul: &Matmul) -> Option<Self> {
        let Some(Ragged::Live(live)) = &matmul.ragged else { return None };
        let skips = match live.strides[..] {
            [1, 0] => Self::Rows,
            [0, 1] => Self::Terms,
            _ => return None,
        };
        let [length, tile] = skips.lengths(matmul);
        (tile + 1..=tile * Self::MOST_TILES).contains(&length).then_some(skips)
    }

    /// Of the mask, and of a tile.
    pub fn lengths(self, matmul: &Matmul) -> [usize; 2] {
        match self {
            Self::Rows => [matmul.m, PipelineTiling::ROWS],
            Self::Terms => [matmul.k, TILE],
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PipelineTiling {
    /// The width of a tile of results: 64, 128 or 256.
    pub columns: usize,
    pub stages: usize,
    /// The tiles of results that shared memory holds.
    pub buffers: usize,
    pub cluster: usize,
    /// The blocks down the rows, and across the columns.
    pub grid: [usize; 2],
    /// Whether the lines of each operand run along `k`.
    pub along_k: [bool; 2],
    /// The rows whose loads a thread of the epilogue starts together.
    pub batch: usize,
    pub skips: Option<Skips>,
}

impl PipelineTiling {
    pub const ROWS: usize = 2 * TILE;

    pub fn shared_bytes(&self) -> usize {
        let elements =
            self.stages * (Self::ROWS + self.columns) * TILE + self.buffers * Self::ROWS * self.columns;
        let sorted = self.skips.map_or(0, |_| Skips::MOST_TILES * (size_of::<bool>() + size_of::<u16>()));
        // The rest is for alignment and the barriers.
        elements * size_of::<u16>() + sorted + 1280
    }

    /// The rows of partial results that a reduction across rows leaves.
    pub fn parts(&self) -> usize {
        self.grid[0] * THREADS / 32
    }
}

/// `epilogue` takes rounded results. `partials` has a matrix for each of its outputs with `across_rows`, in order.
pub fn pipeline(
    memory: &Memory,
    &Matmul { m, n, k, ref a, ref b, ref ragged, .. }: &Matmul,
    (bias, epilogue): (Option<&View>, &Kernel),
    tiling: &PipelineTiling,
    partials: &[View],
) -> Launch {
    let &PipelineTiling { columns, stages, buffers, cluster, grid, along_k: [a_along, b_along], .. } = tiling;
    let (mut w, dtype) = (SourceWriter::new(memory, m * n), memory.dtype(a.buffer));
    w.pointer(a, &[m, k], false);
    w.pointer(b, &[k, n], false);
    let (panels, sizes) = (columns / TILE, [m, n, k, grid[0], grid[1]].map(size).join(", "));
    let (skips, live) = match (tiling.skips, ragged) {
        (Some(skips), Some(Ragged::Live(live))) => {
            (if skips == Skips::Rows { "DEAD_ROWS" } else { "DEAD_TERMS" }, w.pointer(live, &[m, k], false))
        }
        _ => ("NOTHING", "nullptr".into()),
    };
    emit!(
        w,
        "Pipeline<{dtype}, {panels}, {stages}, {buffers}, {cluster}, {a_along}, {b_along}, {skips}> pipeline({sizes}, {}, {live});",
        THREADS / 32
    );
    // A summing thread has half as many sums as a tile has columns.
    let summing = (columns / 2 + 32).max(96);
    w.line("if (pipeline.warp() < pipeline.SUMMING_WARPS) {");
    emit!(w, "take_registers<128, {summing}>();");
    let vector = bias.map_or("nullptr".into(), |bias| w.pointer(bias, &[m, n], false));
    emit!(w, "pipeline.multiply<{}>(maps, {vector});", bias.is_some());
    w.line("} else {");
    emit!(w, "take_registers<128, {}>();", 256 - summing);
    // A thread's chunks lie in different rows, so all of them count as one.
    let kernel = &Kernel { row_axis: 0, ..epilogue.clone() };
    let values = Values::declare(&mut w, kernel, LANES, tiling.batch);
    let mut epilogue = Epilogue { w, kernel, tiling, values };
    epilogue.write(partials);
    epilogue.w.line("}");
    let mut launch =
        epilogue.w.finish(KernelKind::Pipeline, grid[0] * grid[1], 2 * THREADS, tiling.shared_bytes());
    (launch.source.resident_blocks, launch.source.cluster) = (Some(1), cluster);
    launch
}

struct Epilogue<'a> {
    w: SourceWriter<'a>,
    kernel: &'a Kernel,
    tiling: &'a PipelineTiling,
    values: Values<'a>,
}

impl Epilogue<'_> {
    /// The varying values that are the same in every row, unless that would keep too many in registers.
    fn of_columns(&self) -> Vec<Value> {
        let mut moves: Vec<bool> = Vec::new();
        for inst in &self.kernel.body {
            let own = match inst {
                Inst::Index { strides, .. } => strides[0] != 0,
                _ => matches!(inst, Inst::Matmul(_)) || inst.view().is_some_and(|view| view.strides[0] != 0),
            };
            moves.push(own || inst.operands().any(|operand| moves[operand.index()]));
        }
        let mut found: Vec<_> =
            self.values.all().filter(|&it| self.values.varies(it) && !moves[it.index()]).collect();
        let is_kept = |value: &&Value| {
            self.kernel
                .body
                .iter()
                .zip(&moves)
                .any(|(inst, &moves)| moves && inst.operands().any(|it| it == **value))
        };
        let room = if self.tiling.columns > 128 { MOST_KEPT_VECTORS } else { 2 * MOST_KEPT_VECTORS + 1 };
        if found.iter().filter(is_kept).count() > room {
            found.clear();
        }
        found
    }

    fn write(&mut self, partials: &[View]) {
        let (chunks, n) = (self.tiling.columns / LANES, size(self.kernel.extents[1]));
        self.values.shared = self.of_columns();
        let (w, values) = (&mut self.w, &self.values);
        emit!(w, "const int member = threadIdx.x - {THREADS}, chunk = member % {chunks};");
        values.define_scalars(w, 0);
        emit!(
            w,
            "_Pragma(\"unroll 1\") for (int left = pipeline.first_left; left < {n}; left += pipeline.across) {{"
        );
        emit!(w, "const bool has_columns = left + chunk * {LANES} < {n};");
        emit!(w, "const Offset c1 = has_columns ? left + chunk * {LANES} : 0;");
        values.compute(w, &values.shared);
        let each = values.each_lane();
        for (total, how, output) in totals(self.kernel) {
            let dtype = self.values.dtypes[output.value.index()];
            emit!(self.w, "{dtype} {total}[{LANES}];");
            emit!(self.w, "{each} {total}[l] = {};", constant(dtype, how.identity(dtype)));
        }
        self.w.line("_Pragma(\"unroll 1\") for (int turn = pipeline.first_top; turn < pipeline.bottom; turn += pipeline.down) {");
        self.w
            .line("const int top = pipeline.top_of(turn), next_top = pipeline.top_of(turn + pipeline.down);");
        self.tile();
        self.w.line("}");
        emit!(
            self.w,
            "const Offset c0 = pipeline.first_top / pipeline.ROWS * {} + member / 32;",
            THREADS / 32
        );
        for ((total, how, output), view) in totals(self.kernel).zip(partials) {
            let (w, dtype) = (&mut self.w, self.values.dtypes[output.value.index()]);
            let op = combiner(dtype, how);
            emit!(w, "combine<{chunks}, {}, false, {LANES}>({total}, {op});", 32 / chunks);
            let pointer = w.pointer(view, &[self.tiling.parts(), self.kernel.extents[1]], true);
            emit!(w, "if (has_columns && member % 32 < {chunks})");
            self.values.store(w, &pointer, view, &format!("{total}[l]"));
        }
        self.w.line("}");
    }

    fn tile(&mut self) {
        let &PipelineTiling { columns, batch, .. } = self.tiling;
        let (kernel, lead) = (self.kernel, PREFETCHED_POINTS / columns);
        let (w, values, m) = (&mut self.w, &self.values, size(kernel.extents[0]));
        let (chunks, rows) = (columns / LANES, PipelineTiling::ROWS);
        let apart = THREADS / chunks;
        let stream_of = |value: &Value| match &kernel.body[value.index()] {
            Inst::Load(view) if !view.strides.contains(&0) => Some(view),
            _ => None,
        };
        let own = values.all().filter(|&value| values.varies(value) && !values.shared.contains(&value));
        let (streams, others): (Vec<_>, Vec<_>) = own.partition(|value| stream_of(value).is_some());
        let each_row = format!("UNROLL for (int i = 0, row = first; i < {batch}; i++, row += {apart}) {{");

        emit!(
            w,
            "_Pragma(\"unroll 1\") for (int first = member / {chunks}; first < {rows}; first += {}) {{",
            batch * apart
        );
        w.line(&each_row);
        if !streams.is_empty() {
            emit!(w, "const int far = row + {lead} + (row + {lead} < {rows} ? top : next_top - {rows});");
            emit!(w, "if (const Offset c0 = far; c0 < {m}) {{");
            for view in streams.iter().filter_map(stream_of) {
                let pointer = w.pointer(view, &kernel.extents, false);
                emit!(w, "prefetch({pointer} + {});", offset(&view.strides));
            }
            w.line("}");
        }
        emit!(w, "const Offset c0 = op_min<Offset>(top + row, {m} - 1);");
        values.compute(w, &streams);
        w.line("}");
        emit!(w, "if (first < {apart}) pipeline.await_results();");
        w.line(&each_row);
        w.line("const Offset c0 = top + row;");
        emit!(w, "if (c0 >= {m} || !has_columns) break;");
        for value in values.all().filter(|value| matches!(kernel.body[value.index()], Inst::Matmul(_))) {
            emit!(w, "pipeline.read({}, row, chunk);", values.lanes_of(value));
        }
        values.compute(w, &others);
        for (total, how, output) in totals(kernel) {
            emit!(
                w,
                "{} {}",
                values.each_lane(),
                accumulate(&format!("{total}[l]"), how, &values.name(output.value))
            );
        }
        kernel.outputs.iter().filter(|it| it.across_rows.is_none()).for_each(|it| values.store_output(w, it));
        w.line("}");
        w.line("}");
        w.line("pipeline.release_results();");
    }
}
