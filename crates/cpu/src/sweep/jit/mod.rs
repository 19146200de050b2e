//! Compiles a sweep to machine code.
//!
//! `select` turns its body into vector instructions, `homes` decides what stays in registers throughout,
//! `allocate` gives the other values theirs, and `pages` makes the code executable. What differs between
//! processors is behind [`Machine`], in `x86` and `aarch64`.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod allocate;
mod homes;
mod pages;
mod select;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

use anfora_core::{Binary, DType, Unary};

use super::{Points, Sweep, SweepOperand};
use crate::Vectors;
use crate::memory::Scratch;
#[cfg(target_arch = "aarch64")]
use aarch64::{Assembler as Native, EntryPoint};
use pages::CodePages;
use select::{Input, InstructionKind, LoopBody, Selector};
#[cfg(target_arch = "x86_64")]
use x86::{Assembler as Native, EntryPoint};

/// An instruction set, and the code that has been assembled in it so far.
trait Machine: Sized {
    /// What only this machine has, beside the other [`InstructionKind`]s.
    type Instruction: Copy;
    /// A vector register, or memory for one vector.
    type Place: Copy + PartialEq;

    /// The registers that a step may need beside those of the live results.
    const TEMPORARIES: usize;

    /// Whether it has lanes for all of a sweep's types, and can reach all of its operands.
    fn takes(sweep: &Sweep) -> bool;
    /// The bytes of a lane of this type. A `Bool` has four, all ones or all zeros.
    fn lane_bytes(dtype: DType) -> usize;

    // These add the steps for a node, if there are any. `dtype` is that of the inputs.
    fn unary(selector: &mut Selector<Self>, function: Unary, dtype: DType, a: Input) -> Option<Input>;
    fn binary(selector: &mut Selector<Self>, function: Binary, dtype: DType, ab: [Input; 2])
    -> Option<Input>;
    fn cast(selector: &mut Selector<Self>, from: DType, to: DType, a: Input) -> Option<Input>;
    fn select(selector: &mut Selector<Self>, dtype: DType, test: Input, choices: [Input; 2]) -> Input;
    /// Elements that are evenly spaced, and not adjacent.
    fn load_apart(selector: &mut Selector<Self>, operand: usize, dtype: DType) -> Input;
    fn gather(selector: &mut Selector<Self>, operand: usize, dtype: DType, offsets: Source) -> Option<Input>;

    /// What a step gains if its source at this position is in a register, and not in memory.
    fn gain(kind: InstructionKind<Self::Instruction>, position: usize) -> usize;
    /// The numbers of the vector registers that may hold values from step to step.
    fn working(&self) -> Range<u32>;
    fn register(number: u32) -> Self::Place;
    fn frame_slot(frame: &mut Scratch) -> Self::Place;
    fn is_memory(place: Self::Place) -> bool;
    /// Adds a vector that repeats these eight bytes. All constants come before the code.
    fn repeated(&mut self, bits: u64) -> Self::Place;
    /// At most one of the two is in memory.
    fn copy(&mut self, to: Self::Place, from: Self::Place);

    /// The whole function: the loops around a body, to be called as an [`EntryPoint`].
    fn function(sweep: &Sweep, body: &LoopBody<Self>, vectors: Vectors) -> Image;
}

/// An input, and its type.
type Source = (Input, DType);

/// Constants, and then code. It runs at any address.
struct Image {
    bytes: Vec<u8>,
    entry: usize,
    frame_bytes: usize,
}

pub struct MachineCode {
    entry: EntryPoint,
    frame_bytes: usize,
    _pages: CodePages,
}

impl MachineCode {
    /// Gives nothing if the sweep needs what the vectors lack, or the system refuses executable memory.
    pub fn new(sweep: &Sweep, vectors: Vectors) -> Option<Self> {
        let image = Native::function(sweep, &select::body(sweep)?, vectors);
        let pages = CodePages::new(&image.bytes)?;
        // SAFETY: a function with this signature starts there, and lives as long as the pages.
        let entry = unsafe { std::mem::transmute::<*const u8, EntryPoint>(pages.start().add(image.entry)) };
        Some(Self { entry, frame_bytes: image.frame_bytes, _pages: pages })
    }

    pub fn frame_bytes(&self) -> usize {
        self.frame_bytes
    }

    /// # Safety
    /// As for [`Routine::call`](super::Routine::call), on a processor that has the vectors.
    #[inline]
    pub unsafe fn call(&self, operands: &[SweepOperand], points: Points, frame: *mut u8) {
        let Points { planes, rows, lanes, plane_steps } = points;
        // SAFETY: the code touches only the frame and the operands' elements at the sweep's points.
        unsafe { (self.entry)(operands.as_ptr(), rows, lanes, frame, planes, plane_steps.as_ptr()) }
    }
}
