//! The instructions of a kernel as CUDA statements.
//!
//! A thread works on chunks of `lanes` neighbouring points of the last axis. A value that varies along
//! the row is an array `[chunk][lane]`, which the compiler keeps in registers; any other is a scalar.
//! Products and sums are never contracted: `x * s - max(x * s)` must be zero at the maximum.

use anfora_core::{DType, Scalar};
use anfora_program::{Inst, Kernel, Level, Output, Value, View};

use super::{SourceWriter, emit, number, offset, size};

#[derive(Clone)]
pub struct Values<'k> {
    kernel: &'k Kernel,
    pub dtypes: Vec<DType>,
    levels: Vec<Level>,
    /// How many reductions or matmuls, one after another, each value waits for.
    pub stages: Vec<usize>,
    lanes: usize,
    /// Whether the current chunk is the short one at the end of a row.
    is_tail: bool,
    /// The index of the current chunk in the arrays.
    chunk: &'static str,
    /// The values that are the same in every chunk, and are kept in the first.
    pub shared: Vec<Value>,
    /// A load whose first `cached` columns are in `cache`.
    pub cached: Option<Value>,
}

impl<'k> Values<'k> {
    /// Declares the arrays, with room for `chunks` chunks.
    pub fn declare(w: &mut SourceWriter, kernel: &'k Kernel, lanes: usize, chunks: usize) -> Self {
        let mut stages: Vec<usize> = Vec::new();
        for inst in &kernel.body {
            let inherited = inst.operands().map(|value| stages[value.index()]).max().unwrap_or(0);
            stages.push(inherited + usize::from(matches!(inst, Inst::ReduceRow(..) | Inst::Matmul(_))));
        }
        let (dtypes, levels) = (kernel.dtypes(|id| w.memory.dtype(id)), kernel.levels());
        let values = Self {
            kernel,
            dtypes,
            levels,
            stages,
            lanes,
            is_tail: false,
            chunk: if chunks > 1 { "i" } else { "0" },
            shared: Vec::new(),
            cached: None,
        };
        for value in values.all().filter(|&value| values.varies(value)) {
            emit!(w, "{} {value}[{chunks}][{lanes}];", values.dtypes[value.index()]);
        }
        values
    }

    /// The same arrays, for a chunk that the end of the row cuts short.
    pub fn in_tail(&self) -> Self {
        Self { is_tail: true, ..self.clone() }
    }

    fn is_packed(&self, w: &SourceWriter, view: &View) -> bool {
        !self.is_tail && w.memory.is_packed(view, self.lanes)
    }

    pub fn all(&self) -> impl Iterator<Item = Value> + use<> {
        (0..self.kernel.body.len() as u32).map(Value)
    }

    pub fn varies(&self, value: Value) -> bool {
        self.levels[value.index()] == Level::Element
    }

    /// The value in lane `l` of the current chunk.
    pub fn name(&self, value: Value) -> String {
        if self.varies(value) { format!("{}[l]", self.lanes_of(value)) } else { value.to_string() }
    }

    pub fn lanes_of(&self, value: Value) -> String {
        format!("{value}[{}]", if self.shared.contains(&value) { "0" } else { self.chunk })
    }

    pub fn each_lane(&self) -> String {
        let (each, length) =
            (format!("UNROLL for (int l = 0; l < {}; l++)", self.lanes), self.kernel.row_length());
        if self.is_tail { format!("{each} if (l < {})", size(length % self.lanes)) } else { each }
    }

    /// The varying values that `roots` are made from within one sweep over the row, in order.
    pub fn needed_for(&self, roots: impl Iterator<Item = Value>) -> Vec<Value> {
        let mut needed = vec![false; self.kernel.body.len()];
        roots.for_each(|root| needed[root.index()] = true);
        for (at, inst) in self.kernel.body.iter().enumerate().rev() {
            needed[at] &= self.levels[at] == Level::Element;
            if needed[at] {
                inst.operands().for_each(|operand| needed[operand.index()] = true);
            }
        }
        self.all().filter(|value| needed[value.index()]).collect()
    }

    /// Defines the scalars of a stage, but for the results of reductions.
    pub fn define_scalars(&self, w: &mut SourceWriter, stage: usize) {
        let scalars = self.all().filter(|&value| !self.varies(value) && self.stages[value.index()] == stage);
        let (loads, others) = self.loads_and_others(&Vec::from_iter(scalars));
        let define = |w: &mut SourceWriter, value: Value| {
            if let Some(expression) = self.expression(w, value) {
                emit!(w, "const {} {value} = {expression};", self.dtypes[value.index()]);
            }
        };
        loads.iter().for_each(|&value| define(w, value));
        if !loads.is_empty() {
            w.line("PIN_LOADS;");
        }
        others.iter().for_each(|&value| define(w, value));
    }

    /// Computes varying values for the current chunk, loads first. The caller supplies a matmul's.
    pub fn compute(&self, w: &mut SourceWriter, values: &[Value]) {
        let (loads, others) = self.loads_and_others(values);
        for &value in &loads {
            match &self.kernel.body[value.index()] {
                Inst::Load(view) if self.is_packed(w, view) => {
                    let pointer = w.pointer(view, &self.kernel.extents, false);
                    let (lanes, to, at) = (self.lanes, self.lanes_of(value), offset(&view.strides));
                    if self.cached == Some(value) {
                        emit!(w, "load<{lanes}>({to}, column < cached ? cache + column : {pointer} + {at});");
                    } else {
                        emit!(w, "load<{lanes}>({to}, {pointer} + {at});");
                    }
                }
                _ => self.assign(w, &[value]),
            }
        }
        if !loads.is_empty() {
            w.line("PIN_LOADS;");
        }
        self.assign(w, &others);
    }

    fn assign(&self, w: &mut SourceWriter, values: &[Value]) {
        let statement =
            |&value: &Value| self.expression(w, value).map(|e| format!("{} = {e};", self.name(value)));
        let statements: Vec<_> = values.iter().filter_map(statement).collect();
        if !statements.is_empty() {
            emit!(w, "{} {{", self.each_lane());
            statements.iter().for_each(|statement| w.line(statement));
            w.line("}");
        }
    }

    pub fn loads_and_others(&self, values: &[Value]) -> (Vec<Value>, Vec<Value>) {
        values.iter().partition(|value| matches!(self.kernel.body[value.index()], Inst::Load(_)))
    }

    /// The varying values of a stage.
    pub fn varying(&self, stage: usize) -> Vec<Value> {
        self.all().filter(|&value| self.varies(value) && self.stages[value.index()] == stage).collect()
    }

    /// Stores the current chunk of an output that has an element for each point.
    pub fn store_output(&self, w: &mut SourceWriter, output: &Output) {
        let pointer = w.pointer(&output.view, &self.kernel.extents, true);
        self.store(w, &pointer, &output.view, &self.name(output.value));
    }

    /// Stores `lane`, an expression in `l`, for the current chunk.
    pub fn store(&self, w: &mut SourceWriter, pointer: &str, view: &View, lane: &str) {
        let (lanes, each, dtype) = (self.lanes, self.each_lane(), w.memory.dtype(view.buffer));
        if self.is_packed(w, view) {
            let at = offset(&view.strides);
            emit!(w, "{{ {dtype} s[{lanes}]; {each} s[l] = {lane}; store<{lanes}>({pointer} + {at}, s); }}");
        } else {
            emit!(w, "{each} {pointer}[{}] = {lane};", self.lane_offset(&view.strides));
        }
    }

    fn lane_offset(&self, strides: &[isize]) -> String {
        match strides.last() {
            Some(&step) if step != 0 && self.lanes > 1 => {
                format!("{} + (Offset)l * {}", offset(strides), size(step))
            }
            _ => offset(strides),
        }
    }

    fn expression(&self, w: &mut SourceWriter, value: Value) -> Option<String> {
        let (extents, name) = (&self.kernel.extents, |value: &Value| self.name(*value));
        Some(match &self.kernel.body[value.index()] {
            Inst::Const(dtype, value) => constant(*dtype, *value),
            Inst::Index { dtype, start, strides } => {
                let last = strides.len() - 1;
                let terms = strides.iter().enumerate().filter(|&(_, &stride)| stride != 0);
                let terms = terms.map(|(axis, &stride)| {
                    format!(
                        " + (c{axis}{}) * (u64){}",
                        if axis == last { " + l" } else { "" },
                        number(stride as i64)
                    )
                });
                format!("({dtype})((u64){}{})", number(*start), terms.collect::<String>())
            }
            Inst::Load(view) => {
                format!("{}[{}]", w.pointer(view, extents, false), self.lane_offset(&view.strides))
            }
            Inst::Gather { view, index, extent, stride } => {
                let reach = View { strides: [&view.strides[..], &[*stride]].concat(), ..view.clone() };
                let pointer = w.pointer(&reach, &[&extents[..], &[*extent]].concat(), false);
                let at = self.lane_offset(&view.strides);
                let (extent, stride) = (number(*extent as i64), size(*stride));
                format!("{pointer}[{at} + (Offset)clamp_index({}, {extent}) * {stride}]", name(index))
            }
            Inst::Unary(function, a) => format!("op_{}({})", function.name(), name(a)),
            Inst::Binary(function, a, b) => format!("op_{}({}, {})", function.name(), name(a), name(b)),
            Inst::Select(test, a, b) => format!("{} ? {} : {}", name(test), name(a), name(b)),
            Inst::Cast(to, a) => cast(&name(a), self.dtypes[a.index()], *to),
            Inst::Matmul(_) | Inst::ReduceRow(..) => return None,
        })
    }
}

pub fn constant(dtype: DType, value: Scalar) -> String {
    let float = value.as_f64();
    match dtype {
        DType::Bool => value.is_true().to_string(),
        DType::I32 | DType::I64 => format!("({dtype}){}", number(value.as_i64())),
        DType::F32 => format!("__uint_as_float({})", number((float as f32).to_bits().into())),
        DType::F64 => format!("__longlong_as_double({})", number(float.to_bits() as i64)),
        DType::F16 | DType::BF16 => cast(&constant(DType::F32, value), DType::F32, dtype),
    }
}

fn cast(value: &str, from: DType, to: DType) -> String {
    match (from, to) {
        _ if from == to => value.into(),
        (DType::F16 | DType::BF16, _) => cast(&format!("widen({value})"), DType::F32, to),
        (DType::F32, DType::F16 | DType::BF16) => format!("to_{to}({value})"),
        (_, DType::F16 | DType::BF16) => format!("to_{to}(narrow((f64){value}))"),
        (DType::F32 | DType::F64, DType::I32 | DType::I64) => format!("saturate<{to}>({value})"),
        _ => format!("({to}){value}"),
    }
}
