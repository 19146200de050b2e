//! The general registers, and the code that moves vectors to and from a sweep's operands.

use std::mem::offset_of;

use anfora_core::DType;
use iced_x86::Code::*;
use iced_x86::Register::{
    self, EAX, R8, R9, R10, R11, R11D, R11L, R11W, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RSI,
};

use super::assemble::Arg::{self, Immediate, Register as R};
use super::assemble::{Assembler, LOAD_BYTES, LOAD_SHORTS, SPARE, SPLAT, SPLAT_PAIR, indexed, memory};
use crate::memory::{CACHE_LINE, Scratch};
use crate::sweep::jit::select::Fixed;
use crate::sweep::{POINTER_REGISTERS, Prefetched, Spacing, Sweep, SweepOperand};

// The function's arguments.
const TABLE: Register = RDI;
pub const ROWS: Register = RSI;
pub const LANES: Register = RDX;
pub const FRAME: Register = RCX;
pub const PLANES: Register = R8;
pub const PLANE_STEPS: Register = R9;

/// The first lane of the loop's current iteration.
pub const LANE: Register = R8;
/// In a loop, the last value of [`LANE`] that leaves enough lanes. In the tail, the lanes that are left.
pub const LIMIT: Register = R9;

/// These hold the address of an operand's current row. `RAX` and `R11` are spare.
const POINTERS: [Register; POINTER_REGISTERS] = [RSI, R10, RBX, RBP, R12, R13, R14, R15];
const CALLEE_SAVED: [Register; 6] = [RBX, RBP, R12, R13, R14, R15];

/// Which vector of an iteration is meant.
#[derive(Clone, Copy)]
pub struct VectorPosition {
    /// Its distance in lanes from [`LANE`].
    pub ahead: usize,
    pub is_tail: bool,
}

pub struct Operands<'s> {
    spacings: &'s [Spacing],
    is_still: &'s [bool],
    prefetched: &'s [Prefetched],
    /// A register, or a word of the frame.
    pointers: Vec<Arg>,
    /// The operands that have pointers of their own.
    leaders: Vec<usize>,
    /// How many bytes each lies past its pointer.
    distances: Vec<usize>,
    /// The offset in the frame of a vector through which single lanes pass.
    transfer: usize,
}

/// Memory for one vector.
pub fn frame_slot(frame: &mut Scratch) -> Arg {
    memory(FRAME, frame.reserve(1, 64))
}

fn field(operand: usize, offset: usize) -> Arg {
    memory(TABLE, operand * size_of::<SweepOperand>() + offset)
}

fn lane_step(operand: usize) -> Arg {
    field(operand, offset_of!(SweepOperand, lane_step))
}

impl<'s> Operands<'s> {
    pub fn new(sweep: &'s Sweep, frame: &mut Scratch) -> Self {
        let (Sweep { operands: spacings, is_still, followers, prefetched, .. }, leaders) =
            (sweep, sweep.leaders());
        let (mut pointers, mut distances) =
            (vec![R(Register::None); spacings.len()], vec![0; spacings.len()]);
        for (rank, &operand) in leaders.iter().enumerate() {
            pointers[operand] = POINTERS.get(rank).map_or_else(|| frame_slot(frame), |&register| R(register));
        }
        for follower in followers {
            (pointers[follower.operand], distances[follower.operand]) =
                (pointers[follower.leader], follower.distance);
        }
        Self { spacings, is_still, prefetched, pointers, leaders, distances, transfer: frame.reserve(1, 64) }
    }

    fn own_pointers(&self) -> impl Iterator<Item = (usize, Arg)> {
        self.leaders.iter().map(|&operand| (operand, self.pointers[operand]))
    }

    fn saved(&self) -> impl DoubleEndedIterator<Item = Arg> {
        CALLEE_SAVED.into_iter().map(R).filter(|register| self.pointers.contains(register))
    }

    /// Points at the first row. This overwrites [`ROWS`].
    pub fn enter(&self, asm: &mut Assembler) {
        self.saved().for_each(|register| asm.emit(Push_r64, &[register]));
        for (operand, pointer) in self.own_pointers() {
            asm.emit(Mov_r64_rm64, &[R(RAX), field(operand, offset_of!(SweepOperand, address))]);
            asm.emit(Mov_rm64_r64, &[pointer, R(RAX)]);
        }
    }

    pub fn next_row(&self, asm: &mut Assembler) {
        for (operand, pointer) in self.own_pointers().filter(|&(operand, _)| !self.is_still[operand]) {
            let step = field(operand, offset_of!(SweepOperand, row_step));
            if pointer.is_memory() {
                asm.emit(Mov_r64_rm64, &[R(RAX), step]);
                asm.emit(Add_rm64_r64, &[pointer, R(RAX)]);
            } else {
                asm.emit(Add_r64_rm64, &[pointer, step]);
            }
        }
    }

    /// Goes from the end of a plane to the start of the next. `rows` and `steps` hold those arguments.
    pub fn next_plane(&self, asm: &mut Assembler, rows: Arg, steps: Arg) {
        asm.emit(Mov_r64_rm64, &[R(R11), steps]);
        for (operand, pointer) in self.own_pointers().filter(|&(operand, _)| !self.is_still[operand]) {
            asm.emit(Mov_r64_rm64, &[R(RAX), field(operand, offset_of!(SweepOperand, row_step))]);
            asm.emit(Imul_r64_rm64, &[R(RAX), rows]);
            asm.emit(Sub_r64_rm64, &[R(RAX), memory(R11, operand * size_of::<isize>())]);
            asm.emit(Sub_rm64_r64, &[pointer, R(RAX)]);
        }
    }

    pub fn leave(&self, asm: &mut Assembler) {
        self.saved().rev().for_each(|register| asm.emit(Pop_r64, &[register]));
    }

    /// A register that points at the operand's row. May change `R11`.
    fn pointer(&self, asm: &mut Assembler, operand: usize) -> Register {
        let R(register) = self.pointers[operand] else {
            asm.emit(Mov_r64_rm64, &[R(R11), self.pointers[operand]]);
            return R11;
        };
        register
    }

    /// The first element of the operand's row.
    pub fn first(&self, asm: &mut Assembler, operand: usize) -> Arg {
        memory(self.pointer(asm, operand), 0)
    }

    fn adjacent(&self, asm: &mut Assembler, operand: usize, size: usize, place: VectorPosition) -> Arg {
        indexed(self.pointer(asm, operand), LANE, size, self.distances[operand] + place.ahead * size)
    }

    /// Adjacent elements, moved on by as many as the operand `offsets` has for this row. May change `RAX`.
    fn moved(
        &self,
        asm: &mut Assembler,
        operand: usize,
        offsets: Option<usize>,
        size: usize,
        place: VectorPosition,
    ) -> Arg {
        let Some(offsets) = offsets else { return self.adjacent(asm, operand, size, place) };
        let offset = self.first(asm, offsets);
        asm.emit(Movsxd_r64_rm32, &[R(RAX), offset]);
        asm.emit(Add_r64_rm64, &[R(RAX), R(LANE)]);
        indexed(self.pointer(asm, operand), RAX, size, place.ahead * size)
    }

    /// Asks for what later iterations will need, as much as an iteration of so many vectors uses.
    pub fn prefetch(&self, asm: &mut Assembler, vectors: usize) {
        for &Prefetched { operand, size, distance, is_written } in self.prefetched {
            let code = if is_written { Prefetchw_m8 } else { Prefetcht0_m8 };
            let pointer = self.pointer(asm, operand);
            for line in (0..size * vectors * asm.lanes()).step_by(CACHE_LINE) {
                let offset = (self.distances[operand] + line).wrapping_add_signed(distance as isize);
                asm.emit(code, &[indexed(pointer, LANE, size, offset)]);
            }
        }
    }

    /// A vector of adjacent words, if an instruction can name it without help.
    pub fn direct(&self, operand: usize, place: VectorPosition) -> Option<Arg> {
        let R(pointer) = self.pointers[operand] else { return None };
        (!place.is_tail).then(|| indexed(pointer, LANE, 4, self.distances[operand] + place.ahead * 4))
    }

    /// Puts the address of a vector's first lane in `RAX`.
    fn locate(&self, asm: &mut Assembler, operand: usize, place: VectorPosition) {
        asm.emit(Lea_r64_m, &[R(RAX), memory(LANE, place.ahead)]);
        asm.emit(Imul_r64_rm64, &[R(RAX), lane_step(operand)]);
        asm.emit(Add_r64_rm64, &[R(RAX), self.pointers[operand]]);
        if self.distances[operand] > 0 {
            asm.emit(Lea_r64_m, &[R(RAX), memory(RAX, self.distances[operand])]);
        }
    }

    pub fn splat_eax(&self, asm: &mut Assembler, register: Arg) {
        asm.emit(Mov_rm32_r32, &[memory(FRAME, self.transfer), R(EAX)]);
        asm.vector(SPLAT, &[register, memory(FRAME, self.transfer)]);
    }

    /// Puts in every lane the number that a fixed vector is made from.
    pub fn splat(&self, asm: &mut Assembler, register: Arg, fixed: Fixed) {
        match fixed {
            Fixed::Element(operand, DType::F32 | DType::I32) => {
                let word = self.first(asm, operand);
                return asm.vector(SPLAT, &[register, word]);
            }
            Fixed::Element(operand, DType::F16 | DType::BF16) => {
                let short = self.first(asm, operand);
                asm.emit(Movzx_r32_rm16, &[R(EAX), short]);
            }
            Fixed::Element(operand, _) => {
                let byte = self.first(asm, operand);
                asm.emit(Movzx_r32_rm8, &[R(EAX), byte]);
                asm.emit(Neg_rm32, &[R(EAX)]);
                asm.emit(Sbb_r32_rm32, &[R(EAX), R(EAX)]);
            }
            Fixed::Address(operand) => asm.emit(Mov_r64_rm64, &[R(RAX), self.pointers[operand]]),
            Fixed::Ramp(operand, shift) => {
                asm.emit(Mov_r64_rm64, &[R(RAX), lane_step(operand)]);
                asm.emit(Sar_rm64_imm8, &[R(RAX), Immediate(shift)]);
            }
            Fixed::Bits(bits) => {
                asm.load_rax(bits);
                asm.emit(Mov_rm64_r64, &[memory(FRAME, self.transfer), R(RAX)]);
                return asm.vector(SPLAT_PAIR, &[register, memory(FRAME, self.transfer)]);
            }
        }
        self.splat_eax(asm, register);
    }

    pub fn address(&self, asm: &mut Assembler, register: Arg, operand: usize, place: VectorPosition) {
        self.locate(asm, operand, place);
        self.splat_eax(asm, register);
    }

    pub fn load(
        &self,
        asm: &mut Assembler,
        register: Arg,
        operand: usize,
        offsets: Option<usize>,
        place: VectorPosition,
    ) {
        let from = self.moved(asm, operand, offsets, 4, place);
        if place.is_tail { asm.load_tail(register, from) } else { asm.copy(register, from) }
    }

    pub fn gather(
        &self,
        asm: &mut Assembler,
        register: Arg,
        operand: usize,
        offsets: Arg,
        place: VectorPosition,
    ) {
        self.locate(asm, operand, place);
        asm.gather(register, RAX, offsets, place.is_tail);
    }

    /// Lane by lane, as the instruction for words would read past the last element.
    pub fn gather_narrow(
        &self,
        asm: &mut Assembler,
        register: Arg,
        (operand, dtype): (usize, DType),
        offsets: Arg,
        place: VectorPosition,
    ) {
        let single = if dtype.is_half() { Movzx_r32_rm16 } else { Movzx_r32_rm8 };
        asm.copy(memory(FRAME, self.transfer), offsets);
        self.locate(asm, operand, place);
        self.each_lane(asm, operand, place, |asm, _, lane| {
            asm.emit(Movsxd_r64_rm32, &[R(R11), lane]);
            asm.emit(single, &[R(R11D), indexed(RAX, R11, dtype.size(), 0)]);
            asm.emit(Mov_rm32_r32, &[lane, R(R11D)]);
        });
        asm.copy(register, memory(FRAME, self.transfer));
    }

    /// Only for a whole vector of AVX2.
    pub fn load_apart(&self, asm: &mut Assembler, register: Arg, operand: usize, place: VectorPosition) {
        self.locate(asm, operand, place);
        asm.emit(Mov_r64_rm64, &[R(R11), lane_step(operand)]);
        for lane in 0..8 {
            let element = if lane % 2 == 0 { memory(RAX, 0) } else { indexed(RAX, R11, 1, 0) };
            asm.vector(SPLAT, &[if lane == 0 { register } else { SPARE[0] }, element]);
            if lane > 0 {
                asm.emit(
                    VEX_Vblendps_ymm_ymm_ymmm256_imm8,
                    &[register, register, SPARE[0], Immediate(1 << lane)],
                );
            }
            if lane % 2 == 1 {
                asm.emit(Lea_r64_m, &[R(RAX), indexed(RAX, R11, 2, 0)]);
            }
        }
    }

    pub fn load_narrow(
        &self,
        asm: &mut Assembler,
        register: Arg,
        operand: usize,
        offsets: Option<usize>,
        dtype: DType,
        place: VectorPosition,
    ) {
        let (whole, single) =
            if dtype.is_half() { (LOAD_SHORTS, Movzx_r32_rm16) } else { (LOAD_BYTES, Movzx_r32_rm8) };
        if self.spacings[operand] == Spacing::Adjacent {
            let from = self.moved(asm, operand, offsets, dtype.size(), place);
            if !place.is_tail {
                return asm.vector(whole, &[register, from]);
            }
            if asm.masks_narrow_lanes() {
                return asm.load_narrow_tail(whole, register, from);
            }
            asm.emit(Lea_r64_m, &[R(RAX), from]);
        } else {
            self.locate(asm, operand, place);
        }
        self.each_lane(asm, operand, place, |asm, element, lane| {
            asm.emit(single, &[R(R11D), element]);
            asm.emit(Mov_rm32_r32, &[lane, R(R11D)]);
        });
        asm.copy(register, memory(FRAME, self.transfer));
    }

    pub fn store(
        &self,
        asm: &mut Assembler,
        operand: usize,
        dtype: DType,
        register: Arg,
        place: VectorPosition,
    ) {
        if self.spacings[operand] == Spacing::Adjacent
            && (dtype.size() == 4 || !place.is_tail || asm.masks_narrow_lanes())
        {
            let to = self.adjacent(asm, operand, dtype.size(), place);
            return match dtype.size() {
                4 if place.is_tail => asm.store_tail(to, register, LIMIT),
                size if place.is_tail => asm.store_narrow_tail(to, register, size),
                1 => asm.store_bytes(to, register),
                2 => asm.store_shorts(to, register),
                _ => asm.copy(to, register),
            };
        }
        let (code, part) = match dtype.size() {
            1 => (Mov_rm8_r8, R11L),
            2 => (Mov_rm16_r16, R11W),
            _ => (Mov_rm32_r32, R11D),
        };
        asm.copy(memory(FRAME, self.transfer), register);
        self.locate(asm, operand, place);
        self.each_lane(asm, operand, place, |asm, element, lane| {
            asm.emit(Mov_r32_rm32, &[R(R11D), lane]);
            asm.emit(code, &[element, R(part)]);
        });
    }

    /// Stores the first lane of the second spare register as the row's one element.
    pub fn store_first(&self, asm: &mut Assembler, operand: usize) {
        let to = self.first(asm, operand);
        asm.emit(VEX_Vmovss_m32_xmm, &[to, SPARE[1].low()]);
    }

    /// Gives `visit` each lane's element and its place in the transfer vector. `RAX` must point at the first.
    fn each_lane(
        &self,
        asm: &mut Assembler,
        operand: usize,
        place: VectorPosition,
        visit: impl Fn(&mut Assembler, Arg, Arg),
    ) {
        let mut exits = Vec::new();
        for lane in 0..asm.lanes() {
            if lane > 0 {
                asm.emit(Add_r64_rm64, &[R(RAX), lane_step(operand)]);
            }
            if lane > 0 && place.is_tail {
                asm.emit(Cmp_rm64_imm8, &[R(LIMIT), Immediate(lane as i32)]);
                exits.push(asm.jump(Jle_rel32_64));
            }
            visit(asm, memory(RAX, 0), memory(FRAME, self.transfer + 4 * lane));
        }
        exits.into_iter().for_each(|exit| asm.land(exit));
    }
}
