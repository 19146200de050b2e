//! CUDA source for kernels. Addresses are parameters, so equal steps on different buffers share one kernel.
//! Sizes are [numbers](Number), each of which may be a constant or a parameter.

mod attention;
mod loops;
mod matmul;
mod pipeline;
mod rows;
mod small;
mod values;

use std::hash::{DefaultHasher, Hash, Hasher};

use anfora_core::DType;
use anfora_program::View;

use crate::memory::{Address, Memory, MemoryAccess, Space};

pub use attention::{
    AttentionPass, AttentionScratch, TILE, attention, classify_mask, dropout_words, widest_head,
};
pub use loops::{LoopSource, LoopStage, row_loop};
pub use matmul::{MatmulTile, matmul};
pub use pipeline::{PipelineTiling, Skips, TiledMatrix, pipeline};
pub use rows::{Partial, ThreadTiling, rows};
pub use small::{check, scatter, stamp, transfer};

/// Appends a formatted line to a [`SourceWriter`].
macro_rules! emit {
    ($writer:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        $writer.line(&line)
    }};
}
use emit;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KernelKind {
    Rows,
    Matmul,
    Pipeline,
    Loop,
    Attention,
    Scatter,
    Check,
    Transfer,
    Stamp,
}

/// A size or a constant, on which the shape of the source does not depend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Number {
    pub value: i64,
    /// Whether each launch passes it. Otherwise the compiler knows it, which makes for faster code.
    pub is_argument: bool,
}

/// Encloses a number in a statement, and stands for one in a finished body.
const MARK: char = '`';
/// A kernel's parameters may take 4 KiB, with a pipeline's two maps.
pub const MOST_PARAMETERS: usize = 480;

fn number(value: i64) -> String {
    format!("{MARK}{value}{MARK}")
}

/// A number that differs between steps which are otherwise equal.
fn argument(value: i64) -> String {
    format!("{MARK}?{value}{MARK}")
}

/// An extent or a stride.
fn size(value: impl TryInto<i64>) -> String {
    format!("Offset({})", number(value.try_into().unwrap_or(i64::MAX)))
}

/// One kernel function. Its first parameter is an array with room for `copies` sets of `pointers`
/// pointers, and then its [arguments](Self::arguments). The second axis of the grid picks a set. A pipeline's
/// second parameter describes its operands to the copy engine.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelSource {
    pub kind: KernelKind,
    pub threads: usize,
    /// The blocks that a multiprocessor should have registers for, if that matters.
    pub resident_blocks: Option<usize>,
    /// The blocks that run together, and reach each other's shared memory.
    pub cluster: usize,
    pub shared_bytes: usize,
    pub pointers: usize,
    pub copies: usize,
    pub numbers: Vec<Number>,
    body: String,
}

impl KernelSource {
    pub fn name(&self) -> String {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        format!("{:?}_{:016x}", self.kind, hasher.finish()).to_lowercase()
    }

    pub fn arguments(&self) -> impl Iterator<Item = u64> {
        self.numbers.iter().filter(|number| number.is_argument).map(|number| number.value as u64)
    }

    pub fn parameters(&self) -> usize {
        self.pointers * self.copies + self.arguments().count()
    }

    /// Without the values of its arguments, which its code does not depend on.
    pub fn without_arguments(mut self) -> Self {
        self.numbers.iter_mut().filter(|number| number.is_argument).for_each(|number| number.value = 0);
        self
    }

    fn definition(&self) -> String {
        let Self { threads, pointers, copies, .. } = self;
        let blocks = self.resident_blocks.map_or(String::new(), |blocks| format!(", {blocks}"));
        let first = if *copies > 1 { format!("blockIdx.y * {pointers}") } else { "0".into() };
        let cluster =
            if self.cluster > 1 { format!("__cluster_dims__({}) ", self.cluster) } else { String::new() };
        let maps =
            if self.kind == KernelKind::Pipeline { ", const __grid_constant__ TileMaps maps" } else { "" };
        let mut text = format!(
            "\nextern \"C\" __global__ void {cluster}__launch_bounds__({threads}{blocks}) {}(const __grid_constant__ Pointers<{}> pointers{maps}) {{\n  \
             const int first_pointer = {first};\n",
            self.name(),
            self.parameters()
        );
        let (mut numbers, mut slots) = (self.numbers.iter(), pointers * copies..);
        for piece in self.body.split(MARK) {
            text += piece;
            text += &match numbers.next() {
                Some(Number { is_argument: true, .. }) => {
                    format!("(i64)pointers.at[{}]", slots.next().unwrap_or(0))
                }
                Some(&Number { value: i64::MIN, .. }) => "(i64)(1ull << 63)".into(),
                Some(Number { value, .. }) => value.to_string(),
                None => "}\n".into(),
            };
        }
        text
    }
}

/// A translation unit that defines these kernels, which must differ from each other.
pub fn unit(sources: &[&KernelSource]) -> String {
    let mut text = String::from(include_str!("prelude.cuh"));
    for (kinds, header) in [
        (&[KernelKind::Matmul, KernelKind::Loop][..], include_str!("matmul.cuh")),
        (&[KernelKind::Loop], include_str!("loops.cuh")),
        (&[KernelKind::Attention, KernelKind::Pipeline], include_str!("tiles.cuh")),
        (&[KernelKind::Pipeline], include_str!("hopper.cuh")),
        (&[KernelKind::Pipeline], include_str!("pipeline.cuh")),
        (&[KernelKind::Attention], include_str!("products.cuh")),
        (&[KernelKind::Attention], include_str!("attention.cuh")),
        (&[KernelKind::Scatter], include_str!("scatter.cuh")),
        (&[KernelKind::Transfer], include_str!("transfer.cuh")),
    ] {
        if sources.iter().any(|source| kinds.contains(&source.kind)) {
            text += header;
        }
    }
    text.extend(sources.iter().map(|source| source.definition()));
    text
}

/// A kernel, with all that one launch of it needs.
pub struct Launch {
    pub source: KernelSource,
    pub blocks: usize,
    pub pointers: Vec<Address>,
    pub accesses: Vec<MemoryAccess>,
}

/// Collects a kernel's statements, and the memory that they use.
struct SourceWriter<'m> {
    memory: &'m Memory,
    statements: String,
    depth: usize,
    pointers: Vec<(DType, Address)>,
    accesses: Vec<MemoryAccess>,
    /// Whether some count or offset may not fit 32 bits.
    wide: bool,
    /// The loop that the kernel runs, whose variable is `iteration`.
    iterations: LoopSource<'m>,
}

/// A larger grid keeps its dependents out until it is nearly done. They would otherwise crowd onto the
/// few multiprocessors that have room.
const FEW_BLOCKS: usize = 64;
/// Leaves room in an `i32` for the padding of the last block.
const NARROW_LIMIT: usize = 1 << 30;

impl<'m> SourceWriter<'m> {
    fn new(memory: &'m Memory, points: usize) -> Self {
        let wide = points >= NARROW_LIMIT;
        Self {
            memory,
            statements: String::new(),
            depth: 1,
            pointers: Vec::new(),
            accesses: Vec::new(),
            wide,
            iterations: LoopSource::ONE,
        }
    }

    fn line(&mut self, line: &str) {
        self.depth -= usize::from(line.starts_with('}'));
        self.statements.extend(std::iter::repeat_n("  ", self.depth).chain([line, "\n"]));
        self.depth += usize::from(line.ends_with('{'));
    }

    /// Names the pointer to a view's first element, and notes the access.
    fn pointer(&mut self, view: &View, extents: &[usize], writes: bool) -> String {
        let dtype = self.memory.dtype(view.buffer);
        let (swept, extents) = self.iterations.sweep(view, extents);
        let access = self.memory.access(&swept, &extents, writes);
        self.wide |= access.bytes.len() / dtype.size() >= NARROW_LIMIT;
        self.accesses.push(access);
        let start = self.parameter(dtype, self.memory.address(view));
        match self.iterations.advance(view) {
            0 => start,
            advance => format!("({start} + iteration * {})", size(advance)),
        }
    }

    fn parameter(&mut self, dtype: DType, address: Address) -> String {
        self.pointers.push((dtype, address));
        format!("p{}", self.pointers.len() - 1)
    }

    /// Declares the coordinates `c{axis}` of the point at a row-major position among `axes`.
    fn coordinates(&mut self, position: &str, axes: &[usize], extents: &[usize]) {
        let mut inner = 1;
        for (at, &axis) in axes.iter().enumerate().rev() {
            let quotient = if inner == 1 { String::new() } else { format!(" / {}", size(inner)) };
            let remainder = if at == 0 { String::new() } else { format!(" % {}", size(extents[axis])) };
            emit!(self, "const Offset c{axis} = {position}{quotient}{remainder};");
            inner *= extents[axis];
        }
    }

    fn finish(mut self, kind: KernelKind, blocks: usize, threads: usize, shared_bytes: usize) -> Launch {
        let writes_state =
            self.accesses.iter().any(|access| access.writes && matches!(access.space, Space::Argument(_)));
        let guard = (writes_state && self.memory.may_have_failed)
            .then(|| self.pointer(&self.memory.fault(), &[1], false));
        let bits = if self.wide { 64 } else { 32 };
        let mut body = format!("  typedef u{bits} Count;\n  typedef i{bits} Offset;\n");
        for (at, (dtype, _)) in self.pointers.iter().enumerate() {
            body += &format!("  {dtype}* const p{at} = ({dtype}*)pointers.at[first_pointer + {at}];\n");
        }
        body += "  await_dependencies();\n";
        body += &format!("  if ({}) release_dependents();\n", number((blocks <= FEW_BLOCKS).into()));
        body.extend(guard.map(|fault| format!("  if (*{fault}) return;\n")));
        body += &self.statements;
        let parse = |text: &str| Number {
            value: text.trim_start_matches('?').parse().expect("only numbers are marked"),
            is_argument: text.starts_with('?'),
        };
        let numbers = body.split(MARK).skip(1).step_by(2).map(parse).collect();
        let body = body.split(MARK).step_by(2).collect::<Vec<_>>().join(&MARK.to_string());
        Launch {
            source: KernelSource {
                kind,
                threads,
                resident_blocks: None,
                cluster: 1,
                shared_bytes,
                pointers: self.pointers.len(),
                copies: 1,
                numbers,
                body,
            },
            blocks,
            pointers: self.pointers.into_iter().map(|(_, address)| address).collect(),
            accesses: self.accesses,
        }
    }
}

/// `Σ coordinate · stride`, over the coordinates that [`SourceWriter::coordinates`] declares.
fn offset(strides: &[isize]) -> String {
    let terms = strides.iter().enumerate().filter(|&(_, &stride)| stride != 0);
    let term = |(axis, &stride)| {
        if stride == 1 { format!("c{axis}") } else { format!("c{axis} * {}", size(stride)) }
    };
    let terms: Vec<_> = terms.map(term).collect();
    if terms.is_empty() { "0".into() } else { format!("({})", terms.join(" + ")) }
}
