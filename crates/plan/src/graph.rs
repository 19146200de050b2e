//! The planner's graph: operations on arrays of known size, whose operands are strided views.

use anfora_core::{Binary, DType, Reduction, Scalar, Tensor, Unary};
use anfora_ir::Origin;
use anfora_program::{CollectiveHalf, CollectiveKind, Step};

use crate::layout::Layout;

pub type OpId = usize;

/// A view of a node's elements, which are numbered in the node's own row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Array {
    pub node: OpId,
    pub layout: Layout,
}

impl Array {
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    pub fn view(&self, change: impl FnOnce(&Layout) -> Layout) -> Self {
        Self { node: self.node, layout: change(&self.layout) }
    }
}

/// A function applied at each point to operands of one shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Map {
    Unary(Unary),
    Binary(Binary),
    Select,
    Cast,
    /// The first operand moved on by the second times `stride`.
    Gather {
        extent: usize,
        stride: isize,
    },
}

/// The kinds of [`Ragged`](anfora_program::Ragged).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Raggedness {
    Live,
    Groups { stride: isize },
    Ranges,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Memory that is ready before the block starts: an input, a weight, a loop's carried value.
    Given,
    /// Memory that a block fills and never reads: an output, a branch's result.
    Target,
    Constant(Tensor),
    /// One number, which kernels hold in their code.
    Scalar(Scalar),
    /// Each element's own position.
    Iota,

    Map(Map),
    /// Combines each run of `row` elements of its operand.
    ReduceRows {
        how: Reduction,
        row: usize,
    },
    /// Combines the points of its operand that `target` sends to one element. The innermost `row`
    /// points stay apart.
    ReduceColumns {
        how: Reduction,
        target: Layout,
        row: usize,
    },
    /// Writes its operand to `target`, a part of the node `into`. If that node is `Given`, it is
    /// overwritten, so its readers must come first.
    Store {
        target: Layout,
        into: OpId,
    },
    /// Its operands are `[batch..., m, k]` and `[batch..., k, n]`, and if it is ragged, what says which rows count.
    Matmul {
        ragged: Option<Raggedness>,
        precision: DType,
    },

    /// The array that its operands have stored, piece by piece, in its buffer. It needs no step.
    Join,
    /// Combines updates in place into its first operand, whose home it shares.
    Scatter(Reduction),
    Check {
        id: usize,
        low: i64,
        high: i64,
    },
    /// One half of a collective, in the home of the first operand. The others only give
    /// the order.
    Collective(CollectiveKind, CollectiveHalf),
    /// By its position in [`ArrayGraph::controls`]. Its operands are all that it uses from outside.
    Control(usize),
    /// By its position in [`ArrayGraph::claimed`]. It leaves its results in nodes that are joined after it.
    Claimed(usize),
}

#[derive(Clone, Debug)]
pub struct ArrayOp {
    pub kind: Kind,
    pub operands: Vec<Array>,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// The node whose buffer holds this one's elements, usually itself.
    pub home: OpId,
    /// Which block computes it.
    pub block: usize,
    pub origin: Origin,
}

impl ArrayOp {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_matmul(&self) -> bool {
        matches!(self.kind, Kind::Matmul { .. })
    }

    /// Whether the value exists without being computed.
    pub fn is_leaf(&self) -> bool {
        matches!(self.kind, Kind::Given | Kind::Target | Kind::Constant(_) | Kind::Scalar(_) | Kind::Iota)
    }
}

/// A straight run of operations: those of one block that its roots need.
#[derive(Clone, Debug, Default)]
pub struct Region {
    pub id: usize,
    /// Stores, checks and sums over the ranks, and the branches and loops that hold checks.
    pub roots: Vec<OpId>,
}

pub enum Control {
    If {
        condition: Array,
        then: Region,
        otherwise: Region,
    },
    /// `test` stores into `condition`.
    While {
        test: Region,
        condition: OpId,
        body: Region,
    },
    Repeat {
        count: usize,
        inductions: Vec<Induction>,
        body: Region,
    },
}

/// In iteration `i`, the node `pointer` is the elements of `base` from `start + i · advance`.
pub struct Induction {
    pub pointer: OpId,
    pub base: OpId,
    pub start: usize,
    pub advance: isize,
}

#[derive(Default)]
pub struct ArrayGraph {
    pub nodes: Vec<ArrayOp>,
    pub controls: Vec<Control>,
    /// Attention and convolutions. The buffers of their views are nodes.
    pub claimed: Vec<Step>,
    /// The operations that decode a weight for one matmul, each with the number of the matrix's rows.
    pub decoded: rustc_hash::FxHashMap<OpId, usize>,
    /// The last operation of each epilogue that a library runs. Its step takes nothing that comes after it.
    pub epilogue_ends: rustc_hash::FxHashSet<OpId>,
}

impl std::ops::Index<OpId> for ArrayGraph {
    type Output = ArrayOp;
    fn index(&self, id: OpId) -> &ArrayOp {
        &self.nodes[id]
    }
}

impl ArrayGraph {
    /// Adds an operation that is like another, but has memory of its own.
    pub fn push_copy(&mut self, node: ArrayOp) -> OpId {
        let home = self.nodes.len();
        self.nodes.push(ArrayOp { home, ..node });
        home
    }

    pub fn whole(&self, node: OpId) -> Array {
        Array { node, layout: Layout::row_major(&self[node].shape) }
    }

    /// For each node that these operations read, those that do, once each and in order.
    pub fn users(&self, operations: &[OpId]) -> rustc_hash::FxHashMap<OpId, Vec<OpId>> {
        let mut all = rustc_hash::FxHashMap::<OpId, Vec<OpId>>::default();
        for &id in operations {
            for operand in &self[id].operands {
                let users = all.entry(operand.node).or_default();
                users.extend((users.last() != Some(&id)).then_some(id));
            }
        }
        all
    }

    /// The nodes that a block computes, each after its operands.
    pub fn live(&self, block: &Region) -> Vec<OpId> {
        let mut seen = rustc_hash::FxHashSet::default();
        let is_new = |node: OpId| self[node].block == block.id && !self[node].is_leaf() && seen.insert(node);
        anfora_ir::post_order(block.roots.iter().copied(), is_new, |node| {
            self[node].operands.iter().map(|x| x.node)
        })
    }
}
