//! The source of a tiled matmul with its epilogue inlined.

use anfora_program::{Inst, Kernel, Matmul, View};

use super::values::Values;
use super::{KernelKind, Launch, SourceWriter, emit, offset, size};
use crate::memory::Memory;

/// The share of a matmul that one block computes. All but `stages` are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatmulTile {
    /// Rows and columns of the result for a block.
    pub block: [usize; 2],
    /// Rows and columns of the result for a thread: 4 or 8.
    pub thread: [usize; 2],
    /// Groups of threads that share out `k`.
    pub slices: usize,
    /// The length along `k` of what is fetched at once, at least `4 · slices` and at least 8.
    pub depth: usize,
    /// Fetches that shared memory has room for, at least 2.
    pub stages: usize,
    /// Whether tensor cores multiply, in TF32. A warp then takes eight times a thread's rows, which may
    /// be 2, and four times its columns; and `depth` is at least `8 · slices`.
    pub tf32: bool,
}

impl MatmulTile {
    fn threads(&self) -> usize {
        self.block[0] / self.thread[0] * (self.block[1] / self.thread[1]) * self.slices
    }

    /// The elements of shared memory needed, with the padding that `matmul.cuh` adds.
    pub fn shared_len(&self) -> usize {
        let [rows, columns] = self.block;
        let padding = if self.tf32 { 8 } else { 0 };
        let operand = |lines: usize| (lines * (self.depth + 4)).max((lines + padding) * self.depth);
        (self.stages * (operand(rows) + operand(columns))).max(self.slices * rows * (columns + 4))
    }
}

/// Ignores the matmul's destination in favour of `epilogue`.
pub fn matmul(memory: &Memory, matmul: &Matmul, epilogue: &Kernel, tile: MatmulTile) -> Launch {
    let &Matmul { ref batch, m, n, k, ref a, ref b, .. } = matmul;
    let MatmulTile { block: [rows, columns], slices, depth, stages, tf32, .. } = tile;
    let (dtype, threads, rank) = (memory.dtype(a.buffer), tile.threads(), batch.len());
    let (down, across, count) = (m.div_ceil(rows), n.div_ceil(columns), batch.iter().product::<usize>());
    let lanes = if n.is_multiple_of(4) && rows * columns >= 4 * threads { 4 } else { 1 };
    let chunks = (rows * columns).div_ceil(threads * lanes);

    let mut writer = SourceWriter::new(memory, (count * m * n).max(k));
    let w = &mut writer;
    let mut operand = |view: &View, side: usize| {
        let (extent, line_stride, k_stride) =
            ([m, n][side], view.strides[rank + side], view.strides[rank + 1 - side]);
        let along_k = line_stride != 1 || k_stride == 1 && k >= extent;
        let (inner, inner_stride, outer_stride) =
            if along_k { (k, k_stride, line_stride) } else { (extent, line_stride, k_stride) };
        let strides = [&view.strides[..rank], &[outer_stride, inner_stride]].concat();
        let widest = 16 / dtype.size();
        let packed =
            inner.is_multiple_of(widest) && memory.is_packed(&View { strides, ..view.clone() }, widest);
        let (width, block, own) = (if packed { widest } else { 1 }, tile.block[side], tile.thread[side]);
        let pointer = w.pointer(view, &[&batch[..], &[[m, k], [k, n]][side]].concat(), false);
        format!(
            "Operand<{dtype}, Offset, {along_k}, {width}, {block}, {own}, {depth}, {tf32}>{{{pointer} + {}, {}, {}, {}, {}}}",
            offset(&view.strides[..rank]),
            size(extent),
            size(k),
            size(line_stride),
            size(k_stride)
        )
    };
    let (a, b) = (operand(a, 0), operand(b, 1));
    w.line("DYNAMIC_SHARED(shared);");
    w.line("const Count block = blockIdx.x;");
    emit!(w, "const Count down = {}, across = {};", size(down), size(across));
    emit!(w, "const Offset top = block / across % down * {rows}, left = block % across * {columns};");
    w.coordinates("block / (down * across)", &(0..rank).collect::<Vec<_>>(), batch);

    // A thread's chunks lie in different rows, so the whole tile counts as one row.
    let epilogue = &Kernel { row_axis: rank, ..epilogue.clone() };
    let values = Values::declare(w, epilogue, lanes, chunks);
    values.define_scalars(w, 0);
    let sweep = |w: &mut SourceWriter, body: &dyn Fn(&mut SourceWriter)| {
        emit!(w, "UNROLL for (int i = 0; i < {chunks}; i++) {{");
        emit!(w, "const u32 at = (i * {threads} + threadIdx.x) * {lanes};");
        emit!(w, "const Offset c{rank} = top + at / {columns}, c{} = left + at % {columns};", rank + 1);
        emit!(w, "if (at < {} && c{rank} < {} && c{} < {}) {{", rows * columns, size(m), rank + 1, size(n));
        body(w);
        w.line("}");
        w.line("}");
    };
    // Where registers allow, the epilogue's loads start before the matmul, which hides their latency.
    let is_load = |at: usize| matches!(epilogue.body[at], Inst::Load(_));
    let (early, late): (Vec<_>, Vec<_>) = values
        .all()
        .filter(|&value| values.varies(value))
        .partition(|value| is_load(value.index()) && chunks * lanes <= 8);
    sweep(w, &|w| values.compute(w, &early));
    emit!(w, "multiply<{depth}, {slices}, {stages}>(({dtype}*)shared, {a}, {b}, top, left);");
    w.line("release_dependents();");
    sweep(w, &|w| {
        for value in values.all().filter(|value| matches!(epilogue.body[value.index()], Inst::Matmul(_))) {
            emit!(
                w,
                "collect<{lanes}, {rows}, {columns}, {slices}>({}, ({dtype}*)shared, at);",
                values.lanes_of(value)
            );
        }
        values.compute(w, &late);
    });
    sweep(w, &|w| epilogue.outputs.iter().for_each(|output| values.store_output(w, output)));
    writer.finish(KernelKind::Matmul, count * down * across, threads, tile.shared_len() * dtype.size())
}
