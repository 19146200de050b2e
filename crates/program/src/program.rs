use std::ops::Range;

use anfora_core::{DType, Reduction, Tensor};

use crate::{Attention, Conv, Destination, Kernel, Matmul, View};

/// Every buffer of the arena starts at a multiple of this many bytes.
pub const ARENA_ALIGNMENT: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(pub u32);

impl BufferId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug)]
pub struct Buffer {
    pub dtype: DType,
    /// In elements.
    pub len: usize,
    pub place: Place,
}

impl Buffer {
    pub fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }
}

#[derive(Clone, Debug)]
pub enum Place {
    /// Given by the caller at each run. Arguments are passed in the order of their buffers.
    Argument(Role),
    Constant(Tensor),
    /// At this byte of the arena, which holds nothing useful when a run starts.
    Arena(usize),
    /// A pointer into another buffer, moved by the [`Step::Repeat`] that lists it.
    Induction,
    /// An external buffer for one [`Collective`]. It holds nothing useful when the run starts. Collectives
    /// start, and are awaited, in the order of their buckets.
    Bucket,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Read only, and likely at another address in each run: a batch, the hyper-parameters.
    Input,
    /// Written whole, and likely at another address in each run. It may be read once written.
    Output,
    /// Read only, and likely to stay at one address.
    Frozen,
    /// Updated in place, and likely to stay at one address: weights, optimizer state.
    State,
}

#[derive(Clone, Debug)]
pub enum Step {
    Kernel(Kernel),
    Matmul(Matmul),
    Attention(Box<Attention>),
    Conv(Box<Conv>),
    Scatter(Scatter),
    Check(Check),
    Collective(Collective),
    /// `condition` is one `Bool`, a view with no axes.
    If {
        condition: View,
        then: Vec<Step>,
        otherwise: Vec<Step>,
    },
    /// Runs `test`, and then `body` and `test` again for as long as `condition` holds.
    While {
        test: Vec<Step>,
        condition: View,
        body: Vec<Step>,
    },
    Repeat {
        count: usize,
        inductions: Vec<InductionPointer>,
        body: Vec<Step>,
        /// Whether the iterations may run side by side. Each then needs its own copy of the buffers that the
        /// body writes other than through these induction pointers: they lie close together in the arena, and hold
        /// nothing that another iteration or a later step wants. The body has no check.
        independent: bool,
    },
}

/// In iteration `i`, `buffer` starts at element `start + i · advance` of `base`.
#[derive(Clone, Debug)]
pub struct InductionPointer {
    pub buffer: BufferId,
    pub base: BufferId,
    pub start: usize,
    pub advance: isize,
}

/// `target[o, indices[i], j] += updates[o, i, j]` for all `o < outer`, `i < count` and `j < inner`.
/// No extent is zero. The back end clamps each index, an `I32` or an `I64`, to `0..extent`.
#[derive(Clone, Debug)]
pub struct Scatter {
    /// What takes the place of `+`.
    pub how: Reduction,
    pub outer: usize,
    pub count: usize,
    pub inner: usize,
    pub extent: usize,
    /// Axes: `outer`, `extent`, `inner`. Its type is `I32`, `I64`, `F32` or `F64`.
    pub target: View,
    /// One axis: `count`.
    pub indices: View,
    /// Axes: `outer`, `count`, `inner`.
    pub updates: View,
}

/// Fails the run, with [`RunError::Check`](crate::RunError::Check), at the first element that
/// is out of range.
///
/// Invariant: every check comes before the first write to a [`Role::State`] buffer. A back end that
/// cannot stop at once must still leave those buffers alone, and must leave any `While`.
#[derive(Clone, Debug)]
pub struct Check {
    /// Tells the caller which check failed.
    pub id: usize,
    pub len: usize,
    /// One axis: `len`.
    pub values: View,
    /// Each value, an `I32` or an `I64`, must lie in this range.
    pub allowed: Range<i64>,
}

/// One half of a collective over a whole bucket, which no step may touch between the halves. Either may fail
/// as a check does, and neither is nested in another step.
#[derive(Clone, Debug)]
pub struct Collective {
    pub kind: CollectiveKind,
    pub half: CollectiveHalf,
    /// A view with no axes.
    pub bucket: View,
}

/// What the ranks do together to a vector, in place. Each has one of the same type and length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CollectiveKind {
    /// Each rank gets the sum of all.
    AllReduce,
    /// The vector has an equal share for each rank, in order, and each rank gets the sum of all in its own share.
    ReduceScatter,
    /// It has such shares, and each rank gets those of the others.
    AllGather,
    /// Each rank gets the vector of rank 0.
    Broadcast,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CollectiveHalf {
    Start,
    Wait,
}

impl CollectiveKind {
    /// The elements after its vector that travel with it. A rank sets them to say that it has given up.
    pub fn flags(self) -> usize {
        usize::from(self == Self::AllReduce)
    }

    /// Whether it must arrive before any state is written. An all-gather spreads an update that has been made, and
    /// would otherwise need room for all weights twice.
    pub fn precedes_commit(self) -> bool {
        self != Self::AllGather
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all-reduce",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllGather => "all-gather",
            Self::Broadcast => "broadcast",
        }
    }
}

/// An array that attention or a convolution reads or writes.
pub struct StepOperand<'a> {
    pub view: &'a View,
    pub extents: Vec<usize>,
    pub is_written: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    pub arena_bytes: usize,
    /// Inputs and outputs that are in the device's memory, and like weights seldom move. Ascending.
    pub steady: Vec<BufferId>,
    /// Whether a back end should do without a library's workspace where it can, though that may be slower.
    pub saves_memory: bool,
}

impl Program {
    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.index()]
    }

    /// Whether a step, or one inside it, writes to a state buffer.
    pub fn commits(&self, step: &Step) -> bool {
        let is_state = |id: BufferId| matches!(self.buffer(id).place, Place::Argument(Role::State));
        step.footprint().writes.into_iter().any(is_state)
    }

    pub fn add_buffer(&mut self, dtype: DType, len: usize, place: Place) -> BufferId {
        self.buffers.push(Buffer { dtype, len, place });
        BufferId(self.buffers.len() as u32 - 1)
    }

    /// The buffers that the caller passes, in order.
    pub fn arguments(&self) -> impl Iterator<Item = (BufferId, Role)> + '_ {
        self.buffers.iter().zip(0..).filter_map(|(buffer, id)| match buffer.place {
            Place::Argument(role) => Some((BufferId(id), role)),
            _ => None,
        })
    }

    /// The buffers that are summed over the ranks, in order.
    pub fn buckets(&self) -> impl Iterator<Item = BufferId> + '_ {
        let buckets =
            self.buffers.iter().zip(0..).filter(|(buffer, _)| matches!(buffer.place, Place::Bucket));
        buckets.map(|(_, id)| BufferId(id))
    }
}

impl Step {
    /// The lists of steps nested in this one.
    pub fn blocks(&self) -> Vec<&[Step]> {
        match self {
            Self::If { then: first, otherwise: second, .. }
            | Self::While { test: first, body: second, .. } => {
                vec![first, second]
            }
            Self::Repeat { body, .. } => vec![body],
            _ => Vec::new(),
        }
    }

    pub fn blocks_mut(&mut self) -> Vec<&mut Vec<Step>> {
        match self {
            Self::If { then: first, otherwise: second, .. }
            | Self::While { test: first, body: second, .. } => {
                vec![first, second]
            }
            Self::Repeat { body, .. } => vec![body],
            _ => Vec::new(),
        }
    }

    /// The kernel that this step is, or its epilogue.
    pub fn kernel(&self) -> Option<&Kernel> {
        match self {
            Self::Kernel(kernel)
            | Self::Matmul(Matmul { destination: Destination::Epilogue(kernel), .. }) => Some(kernel),
            _ => None,
        }
    }

    /// Each view that this step reads, and then each that it writes, not counting nested steps. A
    /// scatter's target comes once.
    pub fn views_mut(&mut self) -> Vec<&mut View> {
        match self {
            Self::Kernel(kernel) => kernel.views_mut().collect(),
            Self::Matmul(matmul) => matmul.views_mut(),
            Self::Attention(attention) => attention.views_mut(),
            Self::Conv(conv) => conv.views_mut(),
            Self::Scatter(Scatter { target, indices, updates, .. }) => vec![indices, updates, target],
            Self::Check(check) => vec![&mut check.values],
            Self::Collective(Collective { bucket, .. }) => vec![bucket],
            Self::If { condition, .. } | Self::While { condition, .. } => vec![condition],
            Self::Repeat { .. } => Vec::new(),
        }
    }

    /// Replaces the buffers of all views and the bases of all induction pointers, in nested steps too.
    pub fn rename(&mut self, new: &impl Fn(BufferId) -> BufferId) {
        self.views_mut().into_iter().for_each(|view| view.buffer = new(view.buffer));
        if let Self::Repeat { inductions, .. } = self {
            inductions.iter_mut().for_each(|induction| induction.base = new(induction.base));
        }
        self.blocks_mut().into_iter().flatten().for_each(|inner| inner.rename(new));
    }

    /// The operands of attention or a convolution. Other steps have none.
    pub(crate) fn operands(&self) -> Vec<StepOperand<'_>> {
        match self {
            Self::Attention(attention) => attention.operands(),
            Self::Conv(conv) => conv.operands(),
            _ => Vec::new(),
        }
    }

    /// The views that this step reads, not counting nested steps.
    pub fn reads(&self) -> Vec<&View> {
        match self {
            Self::Kernel(kernel) => kernel.reads().collect(),
            Self::Matmul(matmul) => {
                matmul.operands().chain(self.kernel().into_iter().flat_map(Kernel::reads)).collect()
            }
            Self::Attention(_) | Self::Conv(_) => {
                self.operands().into_iter().filter(|x| !x.is_written).map(|x| x.view).collect()
            }
            Self::Scatter(scatter) => vec![&scatter.target, &scatter.indices, &scatter.updates],
            Self::Check(check) => vec![&check.values],
            Self::Collective(Collective { bucket, .. }) => vec![bucket],
            Self::If { condition, .. } | Self::While { condition, .. } => vec![condition],
            Self::Repeat { .. } => Vec::new(),
        }
    }

    /// The views that this step writes, not counting nested steps.
    pub fn writes(&self) -> Vec<&View> {
        match self {
            Self::Kernel(kernel)
            | Self::Matmul(Matmul { destination: Destination::Epilogue(kernel), .. }) => {
                kernel.writes().collect()
            }
            Self::Matmul(Matmul { destination: Destination::Store(view), .. }) => vec![view],
            Self::Attention(_) | Self::Conv(_) => {
                self.operands().into_iter().filter(|x| x.is_written).map(|x| x.view).collect()
            }
            Self::Scatter(scatter) => vec![&scatter.target],
            Self::Collective(Collective { bucket, .. }) => vec![bucket],
            _ => Vec::new(),
        }
    }
}
