//! Machine code for x86-64, with AVX2 or AVX-512.
//!
//! `select` and `bf16` pick instructions, `emit` lays out the loops around them, `operands` reads and writes memory,
//! `fallback` calls the C library, and `assemble` encodes it all at either width.

mod assemble;
mod bf16;
mod emit;
mod fallback;
mod operands;
mod select;

use std::ops::Range;

use anfora_core::{Binary, DType, Unary};

use super::select::{Input, InstructionKind, LoopBody, Selector};
use super::{Image, Machine, Source};
use crate::Vectors;
use crate::memory::Scratch;
use crate::sweep::{Spacing, Sweep, SweepOperand};
pub use assemble::Assembler;
use assemble::{Arg, SPARE};
use select::Instruction;

/// Calls in both directions follow System V, also on Windows, where Rust then saves the registers in which the
/// conventions differ. The frame is not on the stack, of which the code takes too little to need probes.
pub type EntryPoint = unsafe extern "sysv64" fn(
    operands: *const SweepOperand,
    rows: usize,
    lanes: usize,
    frame: *mut u8,
    planes: usize,
    plane_steps: *const isize,
);

impl Machine for Assembler {
    type Instruction = Instruction;
    type Place = Arg;

    const TEMPORARIES: usize = 0;

    fn takes(sweep: &Sweep) -> bool {
        !sweep.operands.contains(&Spacing::Far) && sweep.body.iter().all(|node| node.dtype.size() <= 4)
    }

    fn lane_bytes(_: DType) -> usize {
        4
    }

    fn unary(selector: &mut Selector<Self>, function: Unary, dtype: DType, a: Input) -> Option<Input> {
        selector.unary(function, dtype, a)
    }

    fn binary(
        selector: &mut Selector<Self>,
        function: Binary,
        dtype: DType,
        [a, b]: [Input; 2],
    ) -> Option<Input> {
        selector.binary(function, dtype, a, b)
    }

    fn cast(selector: &mut Selector<Self>, from: DType, to: DType, a: Input) -> Option<Input> {
        selector.cast(from, to, a)
    }

    fn select(selector: &mut Selector<Self>, _: DType, test: Input, choices: [Input; 2]) -> Input {
        selector.select(test, choices)
    }

    fn load_apart(selector: &mut Selector<Self>, operand: usize, dtype: DType) -> Input {
        selector.load_apart(operand, dtype)
    }

    fn gather(selector: &mut Selector<Self>, operand: usize, dtype: DType, offsets: Source) -> Option<Input> {
        selector.gather(operand, dtype, offsets.0)
    }

    /// A first source cannot be read straight from memory.
    fn gain(_: InstructionKind<Instruction>, position: usize) -> usize {
        if position == 0 { 2 } else { 1 }
    }

    fn working(&self) -> Range<u32> {
        SPARE.len() as u32..self.registers()
    }

    fn register(number: u32) -> Arg {
        Arg::Vector(number)
    }

    fn frame_slot(frame: &mut Scratch) -> Arg {
        operands::frame_slot(frame)
    }

    fn is_memory(place: Arg) -> bool {
        place.is_memory()
    }

    fn repeated(&mut self, bits: u64) -> Arg {
        self.constant(|lane| (bits >> (lane % 2 * 32)) as u32)
    }

    fn copy(&mut self, to: Arg, from: Arg) {
        self.copy(to, from);
    }

    fn function(sweep: &Sweep, body: &LoopBody<Self>, vectors: Vectors) -> Image {
        emit::function(sweep, body, vectors == Vectors::Avx512)
    }
}
