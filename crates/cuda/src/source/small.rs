//! The source of the steps that have no body of instructions.

use anfora_core::{DType, Reduction};
use anfora_program::{Check, Scatter, View};

use super::rows::combiner;
use super::{KernelKind, Launch, SourceWriter, emit, number, offset, size};
use crate::memory::{Address, FAILED_CHECK, FAULT_WORDS, Memory, MemoryAccess, TransferTable};

pub fn scatter(memory: &Memory, scatter: &Scatter) -> Launch {
    // The order matters to floats, and most other reductions have no atomic instruction.
    match (scatter.how, memory.dtype(scatter.target.buffer)) {
        (Reduction::Sum, DType::I32 | DType::I64) | (Reduction::Max, DType::I32) => {
            in_any_order(memory, scatter)
        }
        _ => in_fixed_order(memory, scatter),
    }
}

/// A thread for each update.
fn in_any_order(memory: &Memory, scatter: &Scatter) -> Launch {
    const THREADS: usize = 256;
    let &Scatter { how, outer, count, inner, extent, ref target, ref indices, ref updates } = scatter;
    let points = outer * count * inner;
    let mut w = SourceWriter::new(memory, points.max(extent));
    let to = w.pointer(target, &[outer, extent, inner], true);
    let from = w.pointer(updates, &[outer, count, inner], false);
    let rows = w.pointer(indices, &[count], false);
    emit!(w, "const Count point = (Count)blockIdx.x * {THREADS} + threadIdx.x;");
    emit!(w, "if (point >= {}) return;", size(points));
    w.coordinates("point", &[0, 1, 2], &[outer, count, inner]);
    emit!(w, "const Offset row = clamp_index({rows}[c1 * {}], {});", size(indices.strides[0]), size(extent));
    let (combine, [across, down, along]) = (
        if how == Reduction::Max { "atomicMax" } else { "add_to" },
        [0, 1, 2].map(|axis| size(target.strides[axis])),
    );
    emit!(
        w,
        "{combine}({to} + (c0 * {across} + row * {down} + c2 * {along}), {from}[{}]);",
        offset(&updates.strides)
    );
    w.finish(KernelKind::Scatter, points.div_ceil(THREADS), THREADS, 0)
}

fn in_fixed_order(memory: &Memory, scatter: &Scatter) -> Launch {
    const THREADS: usize = 512;
    /// Every owner reads all the indices, so there are only as many blocks as fill the device.
    const BLOCKS: usize = 128;
    /// More blocks are resident, and hide each other's waits, if each has this many updates.
    const UPDATES_PER_BLOCK: usize = 1 << 14;
    let &Scatter { how, outer, count, inner, extent, ref target, ref indices, ref updates } = scatter;
    // With a larger share, 8-byte elements would overflow the 48 KiB of static shared memory.
    let (columns, share) = (outer * inner, count.div_ceil(THREADS).next_power_of_two().min(28));
    let width = columns.next_power_of_two().min(16);
    let strips = columns.div_ceil(width);
    let blocks = (columns * count / UPDATES_PER_BLOCK).clamp(BLOCKS, 4 * BLOCKS);
    let owners = (blocks / strips).clamp(1, extent.min(count.div_ceil(16)));

    let mut w = SourceWriter::new(memory, (columns * count).max(extent));
    let to = w.pointer(target, &[outer, extent, inner], true);
    let from = w.pointer(updates, &[outer, count, inner], false);
    let rows = w.pointer(indices, &[count], false);
    emit!(w, "const Count owners = {}, run = {};", size(owners), size(inner));
    emit!(w, "const Count column = (Count)blockIdx.x / owners * {width} + threadIdx.x % {width};");
    w.line("const Offset outer = column / run, inner = column % run;");
    let (step, extent) = (size(indices.strides[0]), size(extent));
    emit!(
        w,
        "const auto row_of = [&](Offset at) {{ return (Offset)clamp_index({rows}[at * {step}], {extent}); }};"
    );
    let column = |pointer: &str, View { strides, .. }: &View| {
        let [across, down, along] = [0, 1, 2].map(|axis| size(strides[axis]));
        format!("{pointer} + (outer * {across} + inner * {along}), {down}")
    };
    let (dtype, combine) = match (memory.dtype(target.buffer), how) {
        (dtype, Reduction::Sum) => (dtype, "add_to(to, value)".into()),
        (dtype, _) => (dtype, format!("*to = op_{}(*to, value)", how.combiner().name())),
    };
    emit!(w, "const auto combine = []({dtype}* to, {dtype} value) {{ {combine}; }};");
    emit!(
        w,
        "scatter<{THREADS}, {width}, {share}, Offset>(owners, {}, column < {}, row_of, {}, combine, {}, {});",
        size(count),
        size(columns),
        combiner(dtype, how),
        column(&to, target),
        column(&from, updates)
    );
    w.finish(KernelKind::Scatter, strips * owners, THREADS, 0)
}

/// Records the first bad element in the fault record, unless an earlier check has failed.
pub fn check(memory: &Memory, Check { id, len, values, allowed }: &Check) -> Launch {
    let threads = len.next_power_of_two().clamp(32, 1024);
    let mut w = SourceWriter::new(memory, *len);
    let fault = w.pointer(&memory.fault(), &[FAULT_WORDS], true);
    let (pointer, stride, len) = (w.pointer(values, &[*len], false), size(values.strides[0]), size(*len));
    let [start, end, id] = [allowed.start, allowed.end, *id as i64].map(number);
    emit!(w, "Offset first = {len};");
    emit!(w, "_Pragma(\"unroll 8\") for (Offset at = threadIdx.x; at < {len}; at += {threads}) {{");
    emit!(w, "const i64 value = {pointer}[at * {stride}];");
    emit!(w, "if (value < {start} || value >= {end}) first = op_min(first, at);");
    w.line("}");
    emit!(w, "combine<1, {threads}, false, 1>(&first, [](Offset a, Offset b) {{ return op_min(a, b); }});");
    emit!(w, "if (threadIdx.x == 0 && first < {len} && !{fault}[0]) {{");
    emit!(
        w,
        "{fault}[0] = {FAILED_CHECK}, {fault}[1] = {id}, {fault}[2] = first, {fault}[3] = {pointer}[first * {stride}];"
    );
    w.line("}");
    w.finish(KernelKind::Check, 1, threads, threads * size_of::<i64>())
}

/// Makes the copies that the host has written into a table, which touch `accesses`.
pub fn transfer(memory: &Memory, table: &TransferTable, accesses: Vec<MemoryAccess>, report: bool) -> Launch {
    const THREADS: usize = 512;
    let mut w = SourceWriter { accesses, ..SourceWriter::new(memory, 0) };
    let pointer = w.parameter(DType::I64, Address::of_entry(table.start));
    emit!(w, "transfer<{THREADS}, {report}>((u64*){pointer});");
    w.finish(KernelKind::Transfer, table.len(), THREADS, 0)
}

/// Writes the device's clock, in nanoseconds.
pub fn stamp(memory: &Memory, into: &View) -> Launch {
    let mut w = SourceWriter::new(memory, 0);
    let pointer = w.pointer(into, &[], true);
    emit!(w, "*{pointer} = nanoseconds();");
    w.finish(KernelKind::Stamp, 1, 1, 0)
}
