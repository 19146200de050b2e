//! Machine code for 64-bit Arm, with NEON. It takes every sweep.
//!
//! `select` picks instructions, `emit` lays out the loops around them, `operands` reads and writes memory,
//! `call` goes to Rust for what has no instruction, and `assemble` encodes it all with `opcodes`.
//!
//! A vector has four lanes, or two if the sweep has a type of 64 bits. Each value's lanes lie side by side at the
//! bottom of its register, and what is above them may be anything.

mod assemble;
mod call;
mod emit;
mod opcodes;
mod operands;
mod select;

use std::ops::Range;

use anfora_core::{Binary, DType, Unary};

use super::select::{Input, InstructionKind, LoopBody, Selector};
use super::{Image, Machine, Source};
use crate::Vectors;
use crate::memory::Scratch;
use crate::sweep::{Sweep, SweepOperand};
pub use assemble::Assembler;
use assemble::{FRAME, Place, SPARE, V, VECTOR_BYTES};
use select::Instruction;

pub type EntryPoint = unsafe extern "C" fn(
    operands: *const SweepOperand,
    rows: usize,
    lanes: usize,
    frame: *mut u8,
    planes: usize,
    plane_steps: *const isize,
);

impl Machine for Assembler {
    type Instruction = Instruction;
    type Place = Place;

    /// For a fixed vector that is kept in memory, and a copy of an addend that is needed again.
    const TEMPORARIES: usize = 2;

    fn takes(_: &Sweep) -> bool {
        true
    }

    fn lane_bytes(dtype: DType) -> usize {
        if dtype == DType::Bool { 4 } else { dtype.size() }
    }

    fn unary(selector: &mut Selector<Self>, function: Unary, dtype: DType, a: Input) -> Option<Input> {
        Some(selector.unary(function, dtype, a))
    }

    fn binary(
        selector: &mut Selector<Self>,
        function: Binary,
        dtype: DType,
        [a, b]: [Input; 2],
    ) -> Option<Input> {
        Some(selector.binary(function, dtype, a, b))
    }

    fn cast(selector: &mut Selector<Self>, from: DType, to: DType, a: Input) -> Option<Input> {
        Some(selector.cast(from, to, a))
    }

    fn select(selector: &mut Selector<Self>, dtype: DType, test: Input, choices: [Input; 2]) -> Input {
        selector.select(dtype, test, choices)
    }

    fn load_apart(selector: &mut Selector<Self>, operand: usize, dtype: DType) -> Input {
        selector.step(InstructionKind::Load(operand, None, dtype), &[])
    }

    fn gather(selector: &mut Selector<Self>, operand: usize, dtype: DType, offsets: Source) -> Option<Input> {
        let loaded = selector.own(Instruction::Gather { operand, dtype, offsets: offsets.1 }, &[offsets.0]);
        if dtype == DType::Bool { selector.truth(loaded) } else { Some(loaded) }
    }

    /// The addend is overwritten, so it must be copied anyway, and a load leaves the vector units free.
    fn gain(kind: InstructionKind<Instruction>, position: usize) -> usize {
        usize::from(!matches!((kind, position), (InstructionKind::Fused(_), 2)))
    }

    fn working(&self) -> Range<u32> {
        SPARE.len() as u32..32
    }

    fn register(number: u32) -> Place {
        Place::Register(V(number))
    }

    fn frame_slot(frame: &mut Scratch) -> Place {
        Place::Memory(FRAME.plus(frame.reserve(1, VECTOR_BYTES)))
    }

    fn is_memory(place: Place) -> bool {
        matches!(place, Place::Memory(_))
    }

    fn repeated(&mut self, bits: u64) -> Place {
        self.constant(bits)
    }

    fn copy(&mut self, to: Place, from: Place) {
        self.copy(to, from);
    }

    fn function(sweep: &Sweep, body: &LoopBody<Self>, _: Vectors) -> Image {
        emit::function(sweep, body)
    }
}
