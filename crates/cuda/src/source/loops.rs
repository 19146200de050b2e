//! The source of a whole loop as one kernel, in which each block takes one row through every iteration.

use anfora_program::{InductionPointer, Inst, Kernel, Matmul, View};

use super::values::Values;
use super::{KernelKind, Launch, SourceWriter, emit, size};
use crate::memory::Memory;

/// With more, a thread would have fewer than the 255 registers that it can name.
const MOST_THREADS: usize = 256;
/// How much of its registers a thread gives to matrices.
const HELD_BYTES: usize = 192 * 4;
/// Neighbouring threads that share out `k`.
const SLICES: usize = 8;
const LONGEST_ROW: usize = 8 * MOST_THREADS;

/// The iterations of a loop, with its induction pointers standing at the first.
#[derive(Clone, Copy)]
pub struct LoopSource<'a> {
    pub count: usize,
    pub inductions: &'a [InductionPointer],
}

impl LoopSource<'_> {
    pub const ONE: Self = Self { count: 1, inductions: &[] };

    pub fn advance(&self, view: &View) -> isize {
        self.inductions
            .iter()
            .find(|induction| induction.buffer == view.buffer)
            .map_or(0, |induction| induction.advance)
    }

    /// A view and its extents, with the iteration as a first axis.
    pub fn sweep(&self, view: &View, extents: &[usize]) -> (View, Vec<usize>) {
        let strides = [&[self.advance(view)], &view.strides[..]].concat();
        (View { strides, ..view.clone() }, [&[self.count], extents].concat())
    }
}

/// A kernel without reductions whose first axis alone counts the rows, and the matmul, without a
/// batch, of which it may be the epilogue.
pub struct LoopStage {
    pub matmul: Option<Matmul>,
    pub kernel: Kernel,
}

/// Gives nothing if a row or the matrices are too large for a block.
pub fn row_loop(
    memory: &Memory,
    iterations: LoopSource,
    stages: &[LoopStage],
    shared_limit: usize,
) -> Option<Launch> {
    let rows = stages.first()?.kernel.extents[0];
    let longest = stages.iter().map(|stage| stage.kernel.row_length()).max().filter(|&n| n <= LONGEST_ROW)?;
    let matmuls = || stages.iter().filter_map(|stage| stage.matmul.as_ref());
    let wanted = matmuls().map(|matmul| matmul.n.div_ceil(4) * SLICES).fold(longest, usize::max);
    let threads = wanted.next_power_of_two().clamp(32, MOST_THREADS);

    let mut w =
        SourceWriter { iterations, ..SourceWriter::new(memory, iterations.count.max(rows * longest)) };
    w.line("DYNAMIC_SHARED(shared);");
    w.line("const Offset c0 = blockIdx.x;");
    let (mut shared_bytes, held_bytes) = (0, HELD_BYTES / matmuls().count().max(1));
    let mut widths = Vec::new();
    for (at, LoopStage { matmul, .. }) in stages.iter().enumerate() {
        let width =
            matmul.as_ref().map(|matmul| keep(&mut w, at, matmul, threads, held_bytes, &mut shared_bytes));
        widths.push(width.unwrap_or(0));
    }
    if shared_bytes > shared_limit {
        return None;
    }
    emit!(
        w,
        "_Pragma(\"unroll 1\") for (Offset iteration = 0; iteration < {}; iteration++) {{",
        size(iterations.count)
    );
    for (at, (LoopStage { matmul, kernel }, width)) in stages.iter().zip(widths).enumerate() {
        if let Some(Matmul { m, k, a, .. }) = matmul {
            let packed = k.is_multiple_of(4) && memory.is_packed(&iterations.sweep(a, &[]).0, 4);
            let (row, [down, along]) = (w.pointer(a, &[*m, *k], false), [a.strides[0], a.strides[1]]);
            let down = size(down);
            emit!(w, "m{at}.multiply<{packed}, {along}>(rest{at}, {row} + c0 * {down}, parts{at});");
        }
        points(&mut w, kernel, threads, |to| {
            format!("collect<1, 1, {width}, {SLICES}>({to}, parts{at}, column);")
        });
        w.line("__syncthreads();");
    }
    w.line("}");
    Some(w.finish(KernelKind::Loop, rows, threads, shared_bytes))
}

/// Loads a matmul's second operand into the block for good, and gives the padded width of its result.
fn keep(
    w: &mut SourceWriter,
    at: usize,
    matmul: &Matmul,
    threads: usize,
    held_bytes: usize,
    shared: &mut usize,
) -> usize {
    let &Matmul { n, k, ref b, .. } = matmul;
    let (dtype, groups) = (w.memory.dtype(b.buffer), threads / SLICES);
    let (down, across, piece_bytes) = (k.div_ceil(4 * SLICES), n.div_ceil(4 * groups), 16 * dtype.size());
    let (held, width) = ((held_bytes / piece_bytes).min(down * across), across * groups * 4);
    for (name, bytes) in [
        ("rest", (down * across - held) * piece_bytes * threads),
        ("parts", SLICES * (width + 4) * dtype.size()),
    ] {
        emit!(w, "{dtype}* const {name}{at} = ({dtype}*)(shared + {shared});");
        *shared += bytes;
    }
    let [k_stride, n_stride] = [b.strides[0], b.strides[1]];
    let (inner, strides) = if n_stride == 1 { (n, vec![k_stride, 1]) } else { (k, vec![n_stride, k_stride]) };
    let packed = inner.is_multiple_of(4) && w.memory.is_packed(&View { strides, ..b.clone() }, 4);
    let matrix = w.pointer(b, &[k, n], false);
    emit!(w, "Resident<{dtype}, {k}, {n}, {threads}, {SLICES}, {down}, {across}, {held}> m{at};");
    emit!(w, "m{at}.fill<{packed}, {k_stride}, {n_stride}>(rest{at}, {matrix});");
    width
}

/// Runs a kernel over the block's row. `collect` is the statement that gets a matmul's element.
fn points(w: &mut SourceWriter, kernel: &Kernel, threads: usize, collect: impl Fn(&str) -> String) {
    let (length, axes) = (kernel.row_length(), Vec::from_iter(1..kernel.extents.len()));
    let chunks = length.div_ceil(threads);
    let sweep = |w: &mut SourceWriter, body: &dyn Fn(&mut SourceWriter)| {
        emit!(w, "UNROLL for (int i = 0; i < {chunks}; i++) {{");
        emit!(w, "const Count column = i * {threads} + threadIdx.x % {threads};");
        emit!(w, "if (column < {length}) {{");
        w.coordinates("column", &axes, &kernel.extents);
        body(w);
        w.line("}");
        w.line("}");
    };
    w.line("{");
    let values = Values::declare(w, kernel, 1, chunks);
    values.define_scalars(w, 0);
    let varying: Vec<_> = values.all().filter(|&value| values.varies(value)).collect();
    sweep(w, &|w| {
        for &value in varying.iter().filter(|value| matches!(kernel.body[value.index()], Inst::Matmul(_))) {
            w.line(&collect(&values.lanes_of(value)));
        }
        values.compute(w, &varying);
    });
    sweep(w, &|w| kernel.outputs.iter().for_each(|output| values.store_output(w, output)));
    w.line("}");
}
