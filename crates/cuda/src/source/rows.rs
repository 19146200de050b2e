//! The source of a fused kernel: element-wise work, and reductions along and across rows.

use anfora_core::{DType, Reduction};
use anfora_program::{Inst, Kernel, Level, Output, Value, View};

use super::values::{Values, constant};
use super::{KernelKind, Launch, SourceWriter, emit, number, offset, size};
use crate::memory::{Memory, PACK_BYTES};

/// How a kernel's points are dealt to threads. A block is `keepers × reducers × group` threads, each
/// a power of two, and the grid is `blocks of kept rows × parts × segments`.
#[derive(Clone, Debug)]
pub struct ThreadTiling {
    /// The outer axes that every reduction across rows combines, and the other outer axes.
    pub reduced_axes: Vec<usize>,
    pub kept_axes: Vec<usize>,
    /// Neighbouring points in a chunk.
    pub lanes: usize,
    /// Threads of a block that share a row.
    pub group: usize,
    /// Blocks that share a row.
    pub segments: usize,
    /// Chunks of a row for each thread.
    pub chunks: usize,
    /// Whether values stay in registers from sweep to sweep, or are computed again.
    pub resident: bool,
    /// If not, the bytes of shared memory that may hold the row meanwhile.
    pub cache_bytes: usize,
    /// Groups of a block that share out the rows to be combined.
    pub reducers: usize,
    /// Blocks that share out the rows to be combined.
    pub parts: usize,
    /// Rows that a block takes along the kept axes.
    pub keepers: usize,
}

impl ThreadTiling {
    fn threads(&self) -> usize {
        self.group * self.reducers * self.keepers
    }
}

/// Where a reduction across rows leaves its results: in `view`, moved on by `stride` for each part.
pub struct Partial {
    pub view: View,
    pub stride: usize,
}

/// `partials` has an entry for each output with `across_rows`, in order.
pub fn rows(memory: &Memory, kernel: &Kernel, tiling: &ThreadTiling, partials: &[Partial]) -> Launch {
    let &ThreadTiling { lanes, group, segments, chunks, reducers, parts, keepers, .. } = tiling;
    let count = |axes: &[usize]| axes.iter().map(|&axis| kernel.extents[axis]).product::<usize>();
    let (kept, reduced) = (count(&tiling.kept_axes), count(&tiling.reduced_axes));
    let mut w = SourceWriter::new(memory, kernel.row_count() * kernel.row_length());
    let values = Values::declare(&mut w, kernel, lanes, if tiling.resident { chunks } else { 1 });
    let mut rows = Rows { w, kernel, tiling, values, shared_bytes: 0 };

    let w = &mut rows.w;
    w.line("const Count thread = threadIdx.x, block = blockIdx.x;");
    emit!(w, "const Count segments = {}, parts = {};", size(segments), size(parts));
    emit!(w, "const Count member = thread % {group} + block % segments * {group};");
    emit!(w, "const Count reducer = thread / {group} % {reducers}, part = block / segments % parts;");
    emit!(w, "const Count kept = thread / {} + block / (segments * parts) * {keepers};", group * reducers);
    // Spare threads repeat the last row, because they must take part in barriers.
    w.coordinates(&format!("op_min<Count>(kept, {})", size(kept - 1)), &tiling.kept_axes, &kernel.extents);
    rows.declare_totals();

    let (w, step) = (&mut rows.w, parts * reducers);
    let unroll = if kernel.reduces_along_rows() { 1 } else { 4 };
    let iterations = size(reduced.div_ceil(step));
    emit!(
        w,
        "_Pragma(\"unroll {unroll}\") for (Count iteration = 0; iteration < {iterations}; iteration++) {{"
    );
    emit!(w, "const Count reduced = (iteration * parts + part) * {reducers} + reducer;");
    emit!(w, "const bool live = {} && {};", below("kept", kept, keepers), below("reduced", reduced, step));
    w.coordinates(
        &format!("op_min<Count>(reduced, {})", size(reduced - 1)),
        &tiling.reduced_axes,
        &kernel.extents,
    );
    rows.cache_row();
    (0..=rows.values.stages.iter().copied().max().unwrap_or(0)).for_each(|stage| rows.stage(stage));
    rows.outputs();
    rows.w.line("}");

    rows.store_totals(partials, &below("kept", kept, keepers));
    rows.w.finish(
        KernelKind::Rows,
        kept.div_ceil(keepers) * parts * segments,
        tiling.threads(),
        rows.shared_bytes,
    )
}

/// The test that an index, dealt out `step` at a time, is below `limit`.
fn below(index: &str, limit: usize, step: usize) -> String {
    format!("({} || {index} < {})", number(limit.is_multiple_of(step).into()), size(limit))
}

pub fn accumulate(total: &str, how: Reduction, value: &str) -> String {
    format!("{total} = op_{}({total}, {value});", how.combiner().name())
}

/// The outputs that combine rows, each with the name of its running total.
pub fn totals(kernel: &Kernel) -> impl Iterator<Item = (String, Reduction, &Output)> {
    let outputs = kernel.outputs.iter().enumerate();
    outputs.filter_map(|(at, output)| Some((format!("t{at}"), output.across_rows?, output)))
}

/// The function that `combine` takes.
pub fn combiner(dtype: DType, how: Reduction) -> String {
    format!("[]({dtype} a, {dtype} b) {{ return op_{}(a, b); }}", how.combiner().name())
}

struct Rows<'a> {
    w: SourceWriter<'a>,
    kernel: &'a Kernel,
    tiling: &'a ThreadTiling,
    values: Values<'a>,
    shared_bytes: usize,
}

impl Rows<'_> {
    fn is_per_point(&self, output: &Output) -> bool {
        self.kernel.level_of(&output.view.strides) == Level::Element
    }

    fn declare_totals(&mut self) {
        let ThreadTiling { chunks, lanes, .. } = self.tiling;
        for (total, how, output) in totals(self.kernel) {
            let dtype = self.values.dtypes[output.value.index()];
            let identity = constant(dtype, how.identity(dtype));
            if self.is_per_point(output) {
                let each = self.values.each_lane();
                emit!(self.w, "{dtype} {total}[{chunks}][{lanes}];");
                emit!(self.w, "UNROLL for (int i = 0; i < {chunks}; i++) {each} {total}[i][l] = {identity};");
            } else {
                emit!(self.w, "{dtype} {total} = {identity};");
            }
        }
    }

    /// Visits the thread's chunks of the row, if `condition` holds.
    fn sweep(&mut self, condition: &str, body: impl Fn(&mut SourceWriter, &Values)) {
        let (w, &ThreadTiling { lanes, group, segments, chunks, resident, .. }) = (&mut self.w, self.tiling);
        let (length, axes) =
            (self.kernel.row_length(), Vec::from_iter(self.kernel.row_axis..self.kernel.extents.len()));
        let whole = length / lanes * lanes;
        let visit = |w: &mut SourceWriter, test: String, values: &Values| {
            emit!(w, "if ({condition} && {test}) {{");
            w.coordinates("column", &axes, &self.kernel.extents);
            body(w, values);
            w.line("}");
        };
        match resident {
            true => emit!(w, "UNROLL for (Count i = 0; i < {chunks}; i++) {{"),
            false => emit!(w, "_Pragma(\"unroll 2\") for (Count i = 0; i < {}; i++) {{", size(chunks)),
        }
        emit!(w, "const Count column = (i * {group} + member) * {lanes};");
        let is_full = number((whole == chunks * segments * group * lanes).into());
        visit(w, format!("({is_full} || column < {})", size(whole)), &self.values);
        if whole < length {
            // A long row's loop stays free of the tail, whose code is as long as the rest.
            let tail = if resident {
                format!("column == {}", size(whole))
            } else {
                w.line("}");
                w.line("{");
                emit!(w, "const Count column = {};", size(whole));
                format!("member == column / {lanes} % {group}")
            };
            visit(w, tail, &self.values.in_tail());
        }
        w.line("}");
    }

    /// Copies as much as fits of a row that is swept several times into shared memory, where each thread has its own chunks.
    fn cache_row(&mut self) {
        let &ThreadTiling { lanes, group, chunks, cache_bytes, .. } = self.tiling;
        let is_swept = |view: &View| self.w.memory.is_packed(view, lanes) && !view.strides.contains(&0);
        let found = self.values.all().zip(&self.kernel.body).find_map(|(value, inst)| match inst {
            Inst::Load(view) if is_swept(view) => Some((value, view)),
            _ => None,
        });
        let Some((value, view)) = found.filter(|_| self.tiling.threads() == group) else { return };
        let (dtype, start) = (self.values.dtypes[value.index()], group * size_of::<u64>());
        let bytes = lanes * dtype.size();
        let cached = chunks.min(cache_bytes.saturating_sub(start) / (group * bytes));
        if cached == 0 || bytes > PACK_BYTES {
            return;
        }
        self.shared_bytes = start + cached * group * bytes;
        let (w, whole) = (&mut self.w, size(self.kernel.row_length() / lanes * lanes));
        w.line("DYNAMIC_SHARED(shared);");
        emit!(w, "{dtype}* const cache = ({dtype}*)(shared + {start});");
        emit!(w, "const Count cached = op_min<Count>({whole}, {});", cached * group * lanes);
        emit!(w, "for (Count column = member * {lanes}; column < cached; column += {}) {{", group * lanes);
        w.coordinates(
            "column",
            &Vec::from_iter(self.kernel.row_axis..view.strides.len()),
            &self.kernel.extents,
        );
        let pointer = w.pointer(view, &self.kernel.extents, false);
        emit!(w, "start_copy<{bytes}>(cache + column, {pointer} + {}, true);", offset(&view.strides));
        w.line("}");
        w.line("end_copy_group(), await_copy_groups<0>();");
        self.values.cached = Some(value);
    }

    /// Computes the values of one stage, and the reductions that start the next.
    fn stage(&mut self, stage: usize) {
        let (loads, others) = self.values.loads_and_others(&self.values.varying(stage));
        if self.tiling.resident && !loads.is_empty() {
            self.sweep("true", |w, values| values.compute(w, &loads));
        }
        let values = &self.values;
        values.define_scalars(&mut self.w, stage);
        let reductions: Vec<(Value, Reduction, Value)> = (values.all().zip(&self.kernel.body))
            .filter_map(|(result, inst)| match *inst {
                Inst::ReduceRow(how, of) if values.stages[of.index()] == stage => Some((result, how, of)),
                _ => None,
            })
            .collect();
        let computed = if self.tiling.resident {
            others
        } else {
            values.needed_for(reductions.iter().map(|&(_, _, of)| of))
        };
        for &(result, how, _) in &reductions {
            let dtype = values.dtypes[result.index()];
            emit!(self.w, "{dtype} {result} = {};", constant(dtype, how.identity(dtype)));
        }
        self.sweep("true", |w, values| {
            values.compute(w, &computed);
            for &(result, how, of) in &reductions {
                emit!(w, "{} {}", values.each_lane(), accumulate(&result.to_string(), how, &values.name(of)));
            }
        });
        for (result, how, _) in reductions {
            self.combine(&format!("&{result}"), 1, self.values.dtypes[result.index()], how, true);
        }
    }

    /// Combines `lanes` values over the threads that share a row, or else over the reducers.
    fn combine(&mut self, values: &str, lanes: usize, dtype: DType, how: Reduction, along_row: bool) {
        let (&ThreadTiling { group, reducers, .. }, threads) = (self.tiling, self.tiling.threads());
        let (stride, count) = if along_row { (1, group) } else { (group, reducers) };
        if count > 1 && stride * count > 32 {
            self.shared_bytes = self.shared_bytes.max(threads * lanes * dtype.size());
        }
        let op = combiner(dtype, how);
        emit!(self.w, "combine<{stride}, {count}, {along_row}, {lanes}>({values}, {op});");
    }

    /// Stores come after every load of the row, which lets a kernel work in place.
    fn outputs(&mut self) {
        let (kernel, resident) = (self.kernel, self.tiling.resident);
        let (per_point, per_row): (Vec<_>, Vec<_>) =
            kernel.outputs.iter().enumerate().partition(|(_, output)| self.is_per_point(output));
        self.sweep("live", |w, values| {
            if !resident {
                values.compute(w, &values.needed_for(per_point.iter().map(|(_, output)| output.value)));
            }
            for &(at, output) in &per_point {
                match output.across_rows {
                    Some(how) => {
                        let add = accumulate(&format!("t{at}[i][l]"), how, &values.name(output.value));
                        emit!(w, "{} {add}", values.each_lane());
                    }
                    None => values.store_output(w, output),
                }
            }
        });
        let (memory, w) = (self.w.memory, &mut self.w);
        let is_loaded = |view: &View| kernel.reads().any(|read| memory.address(read) == memory.address(view));
        if per_row.iter().any(|(_, output)| is_loaded(&output.view)) {
            w.line("__syncthreads();");
        }
        for (at, Output { view, value, across_rows }) in per_row {
            if let Some(how) = across_rows {
                emit!(w, "if (live) {}", accumulate(&format!("t{at}"), *how, &value.to_string()));
            } else {
                let pointer = w.pointer(view, &kernel.extents, true);
                emit!(w, "if (live && member == 0) {pointer}[{}] = {value};", offset(&view.strides));
            }
        }
    }

    fn store_totals(&mut self, partials: &[Partial], is_kept: &str) {
        let &ThreadTiling { chunks, lanes, parts, .. } = self.tiling;
        let is_first = format!("{is_kept} && reducer == 0");
        for ((total, how, output), Partial { view, stride }) in totals(self.kernel).zip(partials) {
            let dtype = self.values.dtypes[output.value.index()];
            let reach = View { strides: [&view.strides[..], &[*stride as isize]].concat(), ..view.clone() };
            let pointer = self.w.pointer(&reach, &[&self.kernel.extents[..], &[parts]].concat(), true);
            let pointer = format!("({pointer} + part * {})", size(*stride));
            if self.is_per_point(output) {
                emit!(self.w, "UNROLL for (int i = 0; i < {chunks}; i++)");
                self.combine(&format!("{total}[i]"), lanes, dtype, how, false);
                self.sweep(&is_first, |w, values| values.store(w, &pointer, view, &format!("{total}[i][l]")));
            } else {
                self.combine(&format!("&{total}"), 1, dtype, how, false);
                emit!(
                    self.w,
                    "if ({is_first} && member == 0) {pointer}[{}] = {total};",
                    offset(&view.strides)
                );
            }
        }
    }
}
