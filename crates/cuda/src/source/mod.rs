//! CUDA source for kernels. Extents and strides are constants of the source; addresses are
//! parameters, so equal steps on different buffers share one kernel.

mod loops;
mod matmul;
mod rows;
mod small;
mod values;

use std::hash::{DefaultHasher, Hash, Hasher};

use anfora_core::DType;
use anfora_program::View;

use crate::memory::{Address, Memory, MemoryAccess, Space};

pub use loops::{LoopSource, LoopStage, row_loop};
pub use matmul::{MatmulTile, matmul};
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
    Loop,
    Scatter,
    Check,
    Transfer,
    Stamp,
}

/// One kernel function. Its only parameter is an array with room for `copies` sets of `pointers`
/// pointers, and the second axis of the grid picks a set.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelSource {
    pub kind: KernelKind,
    pub threads: usize,
    pub shared_bytes: usize,
    pub pointers: usize,
    pub copies: usize,
    body: String,
}

impl KernelSource {
    pub fn name(&self) -> String {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        format!("{:?}_{:016x}", self.kind, hasher.finish()).to_lowercase()
    }
}

/// A translation unit that defines these kernels, which must differ from each other.
pub fn unit(sources: &[&KernelSource]) -> String {
    let mut text = String::from(include_str!("prelude.cuh"));
    for (kinds, header) in [
        (&[KernelKind::Matmul, KernelKind::Loop][..], include_str!("matmul.cuh")),
        (&[KernelKind::Loop], include_str!("loops.cuh")),
        (&[KernelKind::Scatter], include_str!("scatter.cuh")),
        (&[KernelKind::Transfer], include_str!("transfer.cuh")),
    ] {
        if sources.iter().any(|source| kinds.contains(&source.kind)) {
            text += header;
        }
    }
    for source @ KernelSource { threads, pointers, copies, body, .. } in sources {
        let first = if *copies > 1 { format!("blockIdx.y * {pointers}") } else { "0".into() };
        text += &format!(
            "\nextern \"C\" __global__ void __launch_bounds__({threads}) {}(const __grid_constant__ Pointers<{}> pointers) {{\n  \
             const int first_pointer = {first};\n{body}}}\n",
            source.name(),
            pointers * copies
        );
    }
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
            advance => format!("({start} + iteration * {advance})"),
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
            let quotient = if inner == 1 { String::new() } else { format!(" / {inner}") };
            let remainder = if at == 0 { String::new() } else { format!(" % {}", extents[axis]) };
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
        if blocks <= FEW_BLOCKS {
            body += "  release_dependents();\n";
        }
        body.extend(guard.map(|fault| format!("  if (*{fault}) return;\n")));
        body += &self.statements;
        Launch {
            source: KernelSource {
                kind,
                threads,
                shared_bytes,
                pointers: self.pointers.len(),
                copies: 1,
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
    let terms: Vec<_> = terms.map(|(axis, stride)| format!("c{axis} * {stride}")).collect();
    if terms.is_empty() { "0".into() } else { format!("({})", terms.join(" + ")) }
}
