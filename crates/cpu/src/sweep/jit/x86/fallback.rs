//! The way from a sweep's machine code to the C library and back, for the lanes that an expansion has left.

use iced_x86::Code::*;
use iced_x86::Register::{EAX, EDX, ESI, R8, R9, R10, RAX, RBP, RCX, RDI, RDX, RSI, RSP};

use super::assemble::Arg::{self, Immediate, Register as R};
use super::assemble::{Assembler, memory};
use super::operands::FRAME;
use crate::memory::Scratch;
use crate::sweep::Libm;

const VECTOR_BYTES: usize = 64;

/// A subroutine that keeps every register but `RAX` and `R11`.
pub struct Fallback {
    entry: usize,
    /// The offset in the frame of the results, which the two operands follow.
    values: usize,
}

extern "sysv64" fn fill_in([results, a, b]: &mut [[f32; 16]; 3], lanes: u32, function: u32) {
    let lanes = lanes as usize;
    Libm::ALL[function as usize].fill_in(&mut results[..lanes], &a[..lanes], &b[..lanes]);
}

impl Fallback {
    /// Emits the subroutine, which must come after all other constants.
    pub fn new(asm: &mut Assembler, frame: &mut Scratch) -> Self {
        let target = asm.constant(|lane| ((fill_in as *const ()).addr() >> (lane % 2 * 32)) as u32);
        let (values, entry) = (frame.reserve(3, VECTOR_BYTES), asm.position());
        let saved = frame.reserve(asm.registers() as usize + 1, VECTOR_BYTES);
        let place = |number: u32| memory(FRAME, saved + number as usize * VECTOR_BYTES);
        let (vectors, clobbered) = (0..asm.registers(), [RCX, RDX, RSI, RDI, R8, R9, R10, RBP]);

        vectors.clone().for_each(|number| asm.copy(place(number), Arg::Vector(number)));
        asm.save_tail(place(vectors.end));
        clobbered.iter().for_each(|&register| asm.emit(Push_r64, &[R(register)]));
        asm.emit(Mov_r64_rm64, &[R(RBP), R(RSP)]);
        asm.emit(And_rm64_imm8, &[R(RSP), Immediate(-16)]);
        asm.emit(Lea_r64_m, &[R(RDI), memory(FRAME, values)]);
        asm.emit(Mov_r32_imm32, &[R(ESI), Immediate(asm.lanes() as i32)]);
        asm.emit(Mov_r32_rm32, &[R(EDX), R(EAX)]);
        asm.emit(Mov_r64_rm64, &[R(RAX), target]);
        asm.emit(VEX_Vzeroupper, &[]);
        asm.emit(Call_rm64, &[R(RAX)]);
        asm.emit(Mov_r64_rm64, &[R(RSP), R(RBP)]);
        clobbered.iter().rev().for_each(|&register| asm.emit(Pop_r64, &[R(register)]));
        asm.restore_tail(place(vectors.end));
        vectors.for_each(|number| asm.copy(Arg::Vector(number), place(number)));
        asm.emit(Retnq, &[]);
        Self { entry, values }
    }

    /// `sources` are the registers of the expansion's result and of the two operands.
    pub fn call_where_nan(&self, asm: &mut Assembler, function: Libm, result: Arg, sources: &[Arg]) {
        let place = |at: usize| memory(FRAME, self.values + at * VECTOR_BYTES);
        asm.test_for_nan(sources[0]);
        let is_usual = asm.jump(Je_rel32_64);
        sources.iter().enumerate().for_each(|(at, &source)| asm.copy(place(at), source));
        asm.emit(Mov_r32_imm32, &[R(EAX), Immediate(function as i32)]);
        asm.jump_to(Call_rel32_64, self.entry);
        asm.copy(result, place(0));
        let is_done = asm.jump(Jmp_rel32_64);
        asm.land(is_usual);
        asm.copy(result, sources[0]);
        asm.land(is_done);
    }
}
