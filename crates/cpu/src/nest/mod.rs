//! Loop nests: kernels in the form in which they are reshaped, divided among threads and cut into sweeps.
//!
//! `lower` makes a nest from a kernel, `split` takes from it what is better done by nests of their
//! own, `axes` orders its loops, `tiling` divides its points, `stages` cuts its body into sweeps,
//! `transposed` turns the operands that lie across the lanes, `lookahead` says what sweeps prefetch,
//! and `launch` runs them.

mod axes;
mod builder;
mod launch;
mod lookahead;
mod lower;
mod math;
mod math_with_fallback;
mod planner;
mod split;
mod stages;
mod tiling;
mod transposed;

use anfora_core::{DType, Reduction};
use anfora_program::BufferId;
use anfora_program::simplify::keep_live;

use crate::sweep::{Id, SweepNode, SweepOp};
pub use launch::{MAX_RANK, NestLaunch, Span};
pub use lookahead::Lookaheads;
pub use math::EXP;
pub use planner::Planner;

/// The memory that an access's offset counts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Base {
    Buffer(BufferId),
    /// The scratch that the launches of one step share.
    Shared,
    /// The thread's scratch. Coordinates count from the corner of the block being run.
    Local,
    /// A finished block of a matmul. Coordinates count from its corner.
    Matmul,
    /// Zero: the "address" is the value of an index.
    Number,
}

/// An address at each point of a nest. The offset and the strides are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub base: Base,
    pub offset: isize,
    pub strides: Vec<isize>,
    /// For partial results: how the address also moves with the position of the tile. Otherwise empty.
    pub tile_strides: Vec<isize>,
    pub dtype: DType,
}

/// A set of axes, as bits. A nest has no axis of extent 1, so 64 are enough.
pub type Axes = u64;

impl Access {
    pub fn new(base: Base, offset: isize, strides: Vec<isize>, dtype: DType) -> Self {
        Self { base, offset, strides, tile_strides: Vec::new(), dtype }
    }

    /// The axes along which the address moves.
    fn axes(&self) -> Axes {
        self.strides.iter().enumerate().map(|(axis, &stride)| Axes::from(stride != 0) << axis).sum()
    }

    /// Whether neighbours along `axis` are neither the same element nor adjacent ones.
    pub fn is_apart(&self, axis: usize) -> bool {
        self.base != Base::Number && ![0, self.dtype.size() as isize].contains(&self.strides[axis])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NestOutput {
    pub access: usize,
    pub value: Id,
    /// Combines all that meets in one element. The result replaces what was there.
    pub combine: Option<Reduction>,
    /// Counts once for each row, instead of at each point.
    pub per_row: bool,
}

/// A body to run at every point of a box.
///
/// A nest without row reductions and per-row outputs is *flat*: `row_axis` is its rank, and its points
/// may be taken in any order and grouping.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Nest {
    pub extents: Vec<usize>,
    pub row_axis: usize,
    pub accesses: Vec<Access>,
    pub body: Vec<SweepNode>,
    pub outputs: Vec<NestOutput>,
}

fn contains(axes: Axes, axis: usize) -> bool {
    axes >> axis & 1 == 1
}

/// The axes below `end`.
fn axes_below(end: usize) -> Axes {
    Axes::MAX.checked_shr(Axes::BITS - end as u32).unwrap_or(0)
}

/// The number of points of a box, along some of its axes.
fn volume(sizes: &[usize], axes: Axes) -> usize {
    (0..sizes.len())
        .filter(|&axis| contains(axes, axis))
        .map(|axis| sizes[axis])
        .fold(1, usize::saturating_mul)
}

impl Nest {
    /// A flat nest with nothing in it yet.
    pub fn flat(extents: Vec<usize>) -> Self {
        Self { row_axis: extents.len(), extents, ..Self::default() }
    }

    /// A flat nest that copies, or combines, one access into another.
    pub fn transfer(extents: Vec<usize>, from: Access, to: Access, combine: Option<Reduction>) -> Self {
        let mut nest = Self::flat(extents);
        let value = nest.add_load(from);
        nest.add_output(to, value, combine);
        nest
    }

    fn rank(&self) -> usize {
        self.extents.len()
    }

    fn is_flat(&self) -> bool {
        self.row_axis == self.rank()
    }

    fn all_axes(&self) -> Axes {
        axes_below(self.rank())
    }

    /// The axes that count the rows.
    fn outer_axes(&self) -> Axes {
        axes_below(self.row_axis)
    }

    fn row_axes(&self) -> Axes {
        self.all_axes() & !self.outer_axes()
    }

    fn points(&self, axes: Axes) -> usize {
        volume(&self.extents, axes)
    }

    /// The axes along which an output's values meet.
    fn reduced_axes(&self, output: &NestOutput) -> Axes {
        let counted = if output.per_row { self.outer_axes() } else { self.all_axes() };
        counted & !self.accesses[output.access].axes()
    }

    /// The axes along which each value may change.
    fn varying_axes(&self) -> Vec<Axes> {
        let mut varying: Vec<Axes> = Vec::with_capacity(self.body.len());
        for SweepNode { op, .. } in &self.body {
            let own = op.operand().map_or(0, |access| self.accesses[access].axes());
            let axes = op.inputs().fold(own, |axes, input| axes | varying[input]);
            varying.push(if let SweepOp::ReduceRow(..) = op { self.outer_axes() } else { axes });
        }
        varying
    }

    /// A rough count of the vector instructions for each vector of points.
    fn work(&self) -> usize {
        self.body.iter().map(|node| cost(node.op)).sum::<usize>() + 3 * self.outputs.len()
    }

    pub fn add_access(&mut self, access: Access) -> usize {
        self.accesses.push(access);
        self.accesses.len() - 1
    }

    pub fn add_node(&mut self, op: SweepOp, dtype: DType) -> Id {
        self.body.push(SweepNode { op, dtype });
        self.body.len() - 1
    }

    pub fn add_load(&mut self, access: Access) -> Id {
        let (dtype, access) = (access.dtype, self.add_access(access));
        self.add_node(SweepOp::Load(access), dtype)
    }

    pub fn add_output(&mut self, access: Access, value: Id, combine: Option<Reduction>) {
        let access = self.add_access(access);
        self.outputs.push(NestOutput { access, value, combine, per_row: false });
    }

    /// Drops what no output needs, and the rows if nothing is left that cares about them.
    fn pruned(mut self) -> Self {
        let positions = keep_live(&mut self.body, self.outputs.iter().map(|output| output.value));
        let old_accesses = std::mem::take(&mut self.accesses).into_iter();
        let mut old_accesses: Vec<_> = old_accesses.map(|access| (Some(access), 0)).collect();
        let mut keep = |access: &mut usize| {
            let (waiting, new) = &mut old_accesses[*access];
            if let Some(access) = waiting.take() {
                *new = self.accesses.len();
                self.accesses.push(access);
            }
            *access = *new;
        };
        self.body.iter_mut().filter_map(|node| node.op.operand_mut()).for_each(&mut keep);
        for output in &mut self.outputs {
            output.value = positions[output.value];
            keep(&mut output.access);
        }
        let reduces = self.body.iter().any(|node| matches!(node.op, SweepOp::ReduceRow(..)));
        if !reduces && !self.outputs.iter().any(|output| output.per_row) {
            self.row_axis = self.rank();
        }
        self
    }
}

/// A rough count of the vector instructions that take as long as `op`.
fn cost(op: SweepOp) -> usize {
    use anfora_core::{Binary::*, Unary::*};
    match op {
        SweepOp::Const(_) | SweepOp::Reinterpret(_) => 0,
        SweepOp::Load(_) | SweepOp::Byte(_) | SweepOp::Index(_) => 2,
        SweepOp::Gather(..) | SweepOp::Unary(Sqrt, _) | SweepOp::Binary(Div, ..) => 8,
        SweepOp::Unary(Exp | Expm1 | Log | Log1p | Tanh | Erf | Sin | Cos, _)
        | SweepOp::Binary(Rem | Pow | Atan2, ..) => 300,
        _ => 1,
    }
}
