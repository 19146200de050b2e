//! The one kind of loop that is compiled or interpreted: a straight-line body, run at each of
//! `planes × rows × lanes` points. Extents, addresses and steps arrive at run time.

mod interpret;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod jit;
mod tile;
mod transpose;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anfora_core::{Binary, DType, Reduction, Scalar, Unary};
use rustc_hash::FxHashMap;

use crate::{Cpu, Vectors};
use interpret::Interpreter;
pub use transpose::Transposer;

/// The result of the node at this position of a body.
pub type Id = usize;

/// What a node computes. The first field of `Index`, `Load`, `Byte` and `Gather` numbers an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SweepOp {
    Const(Scalar),
    /// The operand's "address" itself.
    Index(usize),
    Load(usize),
    /// Loads a byte, as an `I32`.
    Byte(usize),
    /// Loads this many elements past the operand's address. The offset is known to be in bounds.
    Gather(usize, Id),
    Unary(Unary, Id),
    Binary(Binary, Id, Id),
    /// A product and a third value, added with one rounding.
    Fused(Signs, Id, Id, Id),
    Select(Id, Id, Id),
    /// The first value, or where that is NaN, the function of the others.
    Fallback(Libm, Id, Id, Id),
    Cast(Id),
    /// The same bits, as `F32` or `I32`.
    Reinterpret(Id),
    /// Only in nests: a sweep gets it as a combining store and, later, a load.
    ReduceRow(Reduction, Id),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Signs {
    /// `a · b + c`
    Add,
    /// `a · b - c`
    Subtract,
    /// `c - a · b`
    SubtractFrom,
}

/// A function of the C library. Those of one operand ignore the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Libm {
    Sin,
    Cos,
    Pow,
}

impl Libm {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    const ALL: [Self; 3] = [Self::Sin, Self::Cos, Self::Pow];

    /// Replaces each result that is NaN.
    fn fill_in(self, results: &mut [f32], a: &[f32], b: &[f32]) {
        for ((result, &a), &b) in results.iter_mut().zip(a).zip(b).filter(|((result, _), _)| result.is_nan())
        {
            *result = match self {
                Self::Sin => a.sin(),
                Self::Cos => a.cos(),
                Self::Pow => a.powf(b),
            };
        }
    }
}

impl SweepOp {
    pub fn map_inputs(self, mut new: impl FnMut(Id) -> Id) -> Self {
        match self {
            Self::Const(_) | Self::Index(_) | Self::Load(_) | Self::Byte(_) => self,
            Self::Gather(operand, a) => Self::Gather(operand, new(a)),
            Self::Unary(function, a) => Self::Unary(function, new(a)),
            Self::Binary(function, a, b) => Self::Binary(function, new(a), new(b)),
            Self::Fused(signs, a, b, c) => Self::Fused(signs, new(a), new(b), new(c)),
            Self::Select(a, b, c) => Self::Select(new(a), new(b), new(c)),
            Self::Fallback(function, a, b, c) => Self::Fallback(function, new(a), new(b), new(c)),
            Self::Cast(a) => Self::Cast(new(a)),
            Self::Reinterpret(a) => Self::Reinterpret(new(a)),
            Self::ReduceRow(reduction, a) => Self::ReduceRow(reduction, new(a)),
        }
    }

    pub fn inputs(self) -> impl Iterator<Item = Id> {
        let (mut inputs, mut count) = ([0; 3], 0);
        self.map_inputs(|input| {
            (inputs[count], count) = (input, count + 1);
            input
        });
        inputs.into_iter().take(count)
    }

    pub fn is_leaf(self) -> bool {
        matches!(self, Self::Const(_) | Self::Index(_) | Self::Load(_) | Self::Byte(_))
    }

    pub fn operand_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Index(operand) | Self::Load(operand) | Self::Byte(operand) | Self::Gather(operand, _) => {
                Some(operand)
            }
            _ => None,
        }
    }

    pub fn operand(mut self) -> Option<usize> {
        self.operand_mut().copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SweepNode {
    pub op: SweepOp,
    pub dtype: DType,
}

impl anfora_program::simplify::Instruction for SweepNode {
    fn map_operands(&mut self, change: impl FnMut(Id) -> Id) {
        self.op = self.op.map_inputs(change);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    pub operand: usize,
    pub value: Id,
    /// Combines the value at every point with what the element holds, instead of replacing it.
    pub combine: Option<Reduction>,
}

/// Where an operand's elements for neighbouring lanes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Spacing {
    Same,
    Adjacent,
    Apart,
    /// So far apart that a vector's offsets do not fit 32 bits.
    Far,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Follower {
    pub operand: usize,
    pub leader: usize,
    pub distance: usize,
}

/// An operand of adjacent elements of this size, whose memory is prefetched so many bytes ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Prefetched {
    pub operand: usize,
    pub size: usize,
    pub distance: i32,
    pub is_written: bool,
}

/// The operands that machine code has registers for.
pub const POINTER_REGISTERS: usize = if cfg!(target_arch = "aarch64") { 14 } else { 8 };

/// Invariants: at each point, all loads see memory as it was before any plain store. Only a combining
/// store has [`Spacing::Same`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sweep {
    pub operands: Vec<Spacing>,
    /// Whether each operand is known to be at the same place in every row of every plane.
    pub is_still: Vec<bool>,
    /// Operands that always lie so many bytes past another, which is not itself one of them. They are
    /// adjacent words or half floats, loaded or stored in place, and need no pointer of their own.
    pub followers: Vec<Follower>,
    pub prefetched: Vec<Prefetched>,
    pub body: Vec<SweepNode>,
    pub stores: Vec<Store>,
}

/// An operand at run time. Steps are in bytes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SweepOperand {
    pub address: *mut u8,
    pub row_step: isize,
    pub lane_step: isize,
}

/// Moves each operand by `count` of its steps.
pub fn shift(operands: &mut [SweepOperand], steps: &[isize], count: isize) {
    for (operand, step) in operands.iter_mut().zip(steps) {
        operand.address = operand.address.wrapping_offset(step.wrapping_mul(count));
    }
}

/// The points of one call.
#[derive(Clone, Copy)]
pub struct Points<'a> {
    pub planes: usize,
    pub rows: usize,
    pub lanes: usize,
    /// How many bytes each operand moves from plane to plane. They may be missing if there is only one.
    pub plane_steps: &'a [isize],
}

impl Points<'_> {
    fn each_plane(self, operands: &mut [SweepOperand], mut run: impl FnMut(&mut [SweepOperand])) {
        for _ in 0..self.planes {
            run(operands);
            shift(operands, self.plane_steps, 1);
        }
        shift(operands, self.plane_steps, -(self.planes as isize));
    }
}

static COMPILED: AtomicUsize = AtomicUsize::new(0);
static DECLINED: AtomicUsize = AtomicUsize::new(0);

/// What has become of the sweeps that this process has given to the JIT.
#[derive(Clone, Copy, Debug)]
pub struct SweepCounts {
    pub compiled: usize,
    /// Those that it has left to the interpreter.
    pub declined: usize,
}

impl SweepCounts {
    pub fn so_far() -> Self {
        Self { compiled: COMPILED.load(Relaxed), declined: DECLINED.load(Relaxed) }
    }
}

/// Drops the instructions that this core has fetched ahead. Arm asks for that before a thread runs code that
/// another may have written.
#[inline(always)]
pub fn see_new_code() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it only waits.
    unsafe {
        std::arch::asm!("isb", options(nostack, preserves_flags));
    }
}

/// A sweep, ready to run.
pub enum Routine {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    Compiled(jit::MachineCode),
    Interpreted(Interpreter),
    Transposing(Transposer),
}

impl Routine {
    fn new(sweep: &Sweep, cpu: &Cpu) -> Self {
        let compiled = cpu.compiles().then(|| Self::compile(sweep, cpu.vectors()));
        if let Some(compiled) = &compiled {
            (if compiled.is_some() { &COMPILED } else { &DECLINED }).fetch_add(1, Relaxed);
        }
        compiled.flatten().unwrap_or_else(|| Self::Interpreted(Interpreter::new(sweep)))
    }

    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn compile(sweep: &Sweep, vectors: Vectors) -> Option<Self> {
        jit::MachineCode::new(sweep, vectors).map(Self::Compiled)
    }

    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    fn compile(_: &Sweep, _: Vectors) -> Option<Self> {
        None
    }

    /// The scratch that a call needs.
    pub fn frame_bytes(&self) -> usize {
        match self {
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            Self::Compiled(compiled) => compiled.frame_bytes(),
            Self::Interpreted(interpreter) => interpreter.frame_bytes(),
            Self::Transposing(_) => 0,
        }
    }

    /// # Safety
    /// There must be an operand for each of the sweep's, spaced as it says, aligned, and valid at every
    /// point for what the sweep does with it. No extent may be zero. `frame` must start
    /// [`frame_bytes`](Self::frame_bytes) bytes of this thread's, on a cache line.
    #[inline]
    pub unsafe fn call(&self, operands: &mut [SweepOperand], points: Points, frame: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
                Self::Compiled(compiled) => compiled.call(operands, points, frame),
                Self::Interpreted(interpreter) => {
                    points.each_plane(operands, |plane| {
                        interpreter.call(plane, points.rows, points.lanes, frame)
                    });
                }
                Self::Transposing(transposer) => {
                    points.each_plane(operands, |plane| transposer.call(plane, points))
                }
            }
        }
    }
}

/// Prepares each distinct sweep of a program once.
pub struct Routines {
    cpu: Cpu,
    known: FxHashMap<Sweep, Arc<Routine>>,
}

impl Routines {
    pub fn new(cpu: &Cpu) -> Self {
        Self { cpu: cpu.clone(), known: FxHashMap::default() }
    }

    pub fn get(&mut self, sweep: Sweep) -> Arc<Routine> {
        Arc::clone(
            self.known.entry(sweep).or_insert_with_key(|sweep| Arc::new(Routine::new(sweep, &self.cpu))),
        )
    }
}
