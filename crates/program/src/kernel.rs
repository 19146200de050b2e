//! The kernel IR: a straight-line computation repeated at every point of a box.

use anfora_core::{Binary, DType, Reduction, Scalar, Unary};

use crate::BufferId;

/// The elements `offset + Σ coordinate · stride` of a buffer, with one stride per axis of whatever
/// holds the view. Strides count elements; zero broadcasts and a negative one runs backwards.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub buffer: BufferId,
    pub offset: usize,
    pub strides: Vec<isize>,
}

/// The result of the instruction at this position of a kernel's body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub u32);

impl Value {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// An instruction. `F16` and `BF16` values are only loaded, cast and stored.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Inst {
    Const(DType, Scalar),
    /// `start + Σ coordinate · stride`, as an `I32` (wrapping) or an `I64`.
    Index {
        dtype: DType,
        start: i64,
        strides: Vec<isize>,
    },
    Load(View),
    /// Loads from `view` moved on by `index · stride` elements. The back end clamps the index, an
    /// `I32` or an `I64`, to `0..extent`, so no value of it reaches outside the buffer.
    Gather {
        view: View,
        index: Value,
        extent: usize,
        stride: isize,
    },
    /// In the epilogue of a matmul, the matmul's element at this point.
    Matmul(DType),
    Unary(Unary, Value),
    Binary(Binary, Value, Value),
    /// The second operand where the first, a `Bool`, holds; elsewhere the third.
    Select(Value, Value, Value),
    Cast(DType, Value),
    /// Combines a value over the current row. Later instructions see the result all along the row.
    ReduceRow(Reduction, Value),
}

impl Inst {
    pub fn operands(&self) -> impl Iterator<Item = Value> + use<> {
        let operands = match *self {
            Self::Const(..) | Self::Index { .. } | Self::Load(_) | Self::Matmul(_) => [None; 3],
            Self::Gather { index: a, .. } | Self::Unary(_, a) | Self::Cast(_, a) | Self::ReduceRow(_, a) => {
                [Some(a), None, None]
            }
            Self::Binary(_, a, b) => [Some(a), Some(b), None],
            Self::Select(a, b, c) => [Some(a), Some(b), Some(c)],
        };
        operands.into_iter().flatten()
    }

    pub fn operands_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        let operands = match self {
            Self::Const(..) | Self::Index { .. } | Self::Load(_) | Self::Matmul(_) => [None, None, None],
            Self::Gather { index: a, .. } | Self::Unary(_, a) | Self::Cast(_, a) | Self::ReduceRow(_, a) => {
                [Some(a), None, None]
            }
            Self::Binary(_, a, b) => [Some(a), Some(b), None],
            Self::Select(a, b, c) => [Some(a), Some(b), Some(c)],
        };
        operands.into_iter().flatten()
    }

    pub fn view(&self) -> Option<&View> {
        match self {
            Self::Load(view) | Self::Gather { view, .. } => Some(view),
            _ => None,
        }
    }
}

/// A value that a kernel writes.
///
/// If the view's strides along the row are all zero, the value is the same all along the row and
/// counts once per row. Otherwise each point of a row has an element of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Output {
    pub view: View,
    pub value: Value,
    /// With `None`, every row has elements of its own. Otherwise the rows that share an element (a
    /// zero stride on an outer axis) are combined, and the result replaces what was there.
    pub across_rows: Option<Reduction>,
}

/// How often a value changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Level {
    Uniform,
    Row,
    Element,
}

/// A fused kernel. Its axes from `row_axis` on span one row, and the axes before count the rows.
///
/// Invariants: there is at least one row axis, and no extent is zero. Where a kernel writes elements
/// that it also loads, it does both through equal views and without `across_rows`; a load then gives
/// the old value, in every sweep over the row. The back end may contract a product and a sum into
/// one rounding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub extents: Vec<usize>,
    pub row_axis: usize,
    pub body: Vec<Inst>,
    pub outputs: Vec<Output>,
}

impl Kernel {
    pub fn row_count(&self) -> usize {
        self.extents[..self.row_axis].iter().product()
    }

    pub fn row_length(&self) -> usize {
        self.extents[self.row_axis..].iter().product()
    }

    pub fn reduces_along_rows(&self) -> bool {
        self.body.iter().any(|inst| matches!(inst, Inst::ReduceRow(..)))
    }

    pub fn reduces_across_rows(&self) -> bool {
        self.outputs.iter().any(|output| output.across_rows.is_some())
    }

    /// How often something that moves by these strides changes.
    pub fn level_of(&self, strides: &[isize]) -> Level {
        match strides.iter().rposition(|&stride| stride != 0) {
            None => Level::Uniform,
            Some(axis) if axis < self.row_axis => Level::Row,
            Some(_) => Level::Element,
        }
    }

    /// The level of each value.
    pub fn levels(&self) -> Vec<Level> {
        let mut levels: Vec<Level> = Vec::with_capacity(self.body.len());
        for inst in &self.body {
            let inherited =
                inst.operands().map(|value| levels[value.index()]).max().unwrap_or(Level::Uniform);
            levels.push(match inst {
                Inst::ReduceRow(..) => Level::Row,
                Inst::Matmul(_) => Level::Element,
                Inst::Index { strides, .. } => self.level_of(strides),
                Inst::Load(view) | Inst::Gather { view, .. } => self.level_of(&view.strides).max(inherited),
                _ => inherited,
            });
        }
        levels
    }

    /// The type of each value, given the type of each buffer.
    pub fn dtypes(&self, dtype_of: impl Fn(BufferId) -> DType) -> Vec<DType> {
        let mut dtypes: Vec<DType> = Vec::with_capacity(self.body.len());
        for inst in &self.body {
            dtypes.push(match inst {
                Inst::Const(dtype, _)
                | Inst::Index { dtype, .. }
                | Inst::Matmul(dtype)
                | Inst::Cast(dtype, _) => *dtype,
                Inst::Load(view) | Inst::Gather { view, .. } => dtype_of(view.buffer),
                Inst::Binary(function, a, _) => function.result_type(dtypes[a.index()]),
                Inst::Unary(_, a) | Inst::Select(_, a, _) | Inst::ReduceRow(_, a) => dtypes[a.index()],
            });
        }
        dtypes
    }

    pub fn reads(&self) -> impl Iterator<Item = &View> {
        self.body.iter().filter_map(Inst::view)
    }

    pub fn writes(&self) -> impl Iterator<Item = &View> {
        self.outputs.iter().map(|output| &output.view)
    }

    /// The views read, and then those written.
    pub fn views_mut(&mut self) -> impl Iterator<Item = &mut View> {
        let reads = self.body.iter_mut().filter_map(|inst| match inst {
            Inst::Load(view) | Inst::Gather { view, .. } => Some(view),
            _ => None,
        });
        reads.chain(self.outputs.iter_mut().map(|output| &mut output.view))
    }
}
