//! The code that follows a sweep's operands, and moves vectors to and from them.

use std::mem::offset_of;

use anfora_core::DType;

use super::assemble::Direction::{Load, Store};
use super::assemble::*;
use super::opcodes::{self, general};
use crate::memory::Scratch;
use crate::sweep::jit::select::Fixed;
use crate::sweep::{POINTER_REGISTERS, Spacing, Sweep, SweepOp, SweepOperand};

/// These hold the address of an operand's current row.
const POINTERS: [u32; POINTER_REGISTERS] = [12, 13, 14, 15, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28];
/// From this one on, they are the caller's.
const FIRST_SAVED: usize = 4;

/// Which vector of an iteration is meant.
#[derive(Clone, Copy)]
pub struct VectorPosition {
    /// Its distance in lanes from [`LANE`].
    pub ahead: usize,
    pub is_tail: bool,
}

#[derive(Clone, Copy)]
enum Pointer {
    Register(X),
    Memory(Address),
}

pub struct Operands<'s> {
    sweep: &'s Sweep,
    lanes: usize,
    /// The operands that have pointers of their own.
    leaders: Vec<usize>,
    /// Each operand's pointer, and how many bytes it lies past that.
    pointers: Vec<(Pointer, usize)>,
    /// The operand that [`CURSOR`] points into, and those that it has in this iteration.
    cursor: Option<usize>,
    visited: Vec<usize>,
}

fn field(operand: usize, offset: usize) -> Address {
    TABLE.plus(operand * size_of::<SweepOperand>() + offset)
}

impl<'s> Operands<'s> {
    pub fn new(sweep: &'s Sweep, lanes: usize, frame: &mut Scratch) -> Self {
        let leaders = sweep.leaders();
        let mut pointers = vec![(Pointer::Register(TABLE), 0); sweep.operands.len()];
        for (rank, &operand) in leaders.iter().enumerate() {
            pointers[operand].0 = match POINTERS.get(rank) {
                Some(&number) => Pointer::Register(X(number)),
                None => Pointer::Memory(FRAME.plus(frame.reserve(1, size_of::<usize>()))),
            };
        }
        for follower in &sweep.followers {
            pointers[follower.operand] = (pointers[follower.leader].0, follower.distance);
        }
        Self { sweep, lanes, leaders, pointers, cursor: None, visited: Vec::new() }
    }

    /// The registers that must be kept for the caller: an even number of them.
    pub fn saved(&self) -> impl Iterator<Item = X> {
        POINTERS.into_iter().take(self.leaders.len().next_multiple_of(2)).skip(FIRST_SAVED).map(X)
    }

    /// A register that points at the operand's row. May change the last scratch register.
    fn pointer(&self, asm: &mut Assembler, operand: usize) -> X {
        match self.pointers[operand].0 {
            Pointer::Register(register) => register,
            Pointer::Memory(address) => {
                asm.transfer(Load, SCRATCH[2], address);
                SCRATCH[2]
            }
        }
    }

    /// Points at the first row.
    pub fn enter(&self, asm: &mut Assembler) {
        for &operand in &self.leaders {
            let address = field(operand, offset_of!(SweepOperand, address));
            match self.pointers[operand].0 {
                Pointer::Register(register) => asm.transfer(Load, register, address),
                Pointer::Memory(home) => {
                    asm.transfer(Load, SCRATCH[0], address);
                    asm.transfer(Store, SCRATCH[0], home);
                }
            }
        }
    }

    /// Moves each pointer by its row's step, or by what `distance` makes of that in the first scratch register.
    fn advance(&self, asm: &mut Assembler, distance: impl Fn(&mut Assembler, usize)) {
        for &operand in self.leaders.iter().filter(|&&operand| !self.sweep.is_still[operand]) {
            asm.transfer(Load, SCRATCH[0], field(operand, offset_of!(SweepOperand, row_step)));
            distance(asm, operand);
            let pointer = self.pointer(asm, operand);
            asm.general(general::ADD, &[pointer, pointer, SCRATCH[0]]);
            if let Pointer::Memory(home) = self.pointers[operand].0 {
                asm.transfer(Store, pointer, home);
            }
        }
    }

    pub fn next_row(&self, asm: &mut Assembler) {
        self.advance(asm, |_, _| {});
    }

    /// Goes from the end of a plane to the start of the next.
    pub fn next_plane(&self, asm: &mut Assembler) {
        let [distance, step, _] = SCRATCH;
        self.advance(asm, |asm, operand| {
            asm.general(general::MUL, &[distance, distance, ROWS]);
            asm.transfer(Load, step, PLANE_STEPS.plus(operand * size_of::<isize>()));
            asm.general(general::SUB, &[distance, step, distance]);
        });
    }

    pub fn start_iteration(&mut self) {
        self.cursor = None;
        self.visited.clear();
    }

    /// A whole vector of adjacent elements. An iteration's first use of an operand prefetches for later ones, a
    /// cache line at a time, as it takes no more.
    fn adjacent(&mut self, asm: &mut Assembler, operand: usize, size: usize, ahead: usize) -> Address {
        if self.cursor.replace(operand) != Some(operand) {
            let pointer = self.pointer(asm, operand);
            asm.add_scaled(CURSOR, pointer, LANE, size);
            asm.point(CURSOR, CURSOR.plus(self.pointers[operand].1));
        }
        if let Some(prefetched) = self.sweep.prefetched.iter().find(|it| it.operand == operand)
            && !self.visited.contains(&operand)
        {
            self.visited.push(operand);
            asm.prefetch(Address(CURSOR, prefetched.distance as isize));
        }
        CURSOR.plus(ahead * size)
    }

    /// Gives registers with the address of a vector's first lane, and the step to the next.
    fn locate(&self, asm: &mut Assembler, operand: usize, ahead: usize) -> [X; 2] {
        let ([address, step, _], pointer) = (SCRATCH, self.pointer(asm, operand));
        asm.transfer(Load, step, field(operand, offset_of!(SweepOperand, lane_step)));
        if ahead > 0 {
            asm.point(address, LANE.plus(ahead));
        }
        asm.multiply_add(address, [if ahead > 0 { address } else { LANE }, step, pointer]);
        asm.point(address, address.plus(self.pointers[operand].1));
        [address, step]
    }

    /// Visits the lanes of a vector. NEON has no masks, so the tail branches past those that it lacks.
    pub fn each_lane(&self, asm: &mut Assembler, is_tail: bool, visit: impl Fn(&mut Assembler, usize)) {
        let mut exits = Vec::new();
        for lane in 0..self.lanes - usize::from(is_tail) {
            if is_tail && lane > 0 {
                // A tail has a second lane if it has two or three, and then a third if their number is odd.
                exits.push(asm.skip_if_zero(LANES, 2 - lane as u32));
            }
            visit(asm, lane);
        }
        exits.into_iter().for_each(|exit| asm.land(exit));
    }

    /// Moves elements of so many bytes. They are moved on by as many as the operand `offsets` has for this row.
    fn transfer(
        &mut self,
        asm: &mut Assembler,
        direction: Direction,
        (register, bytes): (V, usize),
        (operand, offsets): (usize, Option<usize>),
        place: VectorPosition,
    ) {
        let is_whole = self.sweep.operands[operand] == Spacing::Adjacent && !place.is_tail;
        if is_whole && offsets.is_none() {
            let address = self.adjacent(asm, operand, bytes, place.ahead);
            return asm.transfer_vector(direction, register, bytes * self.lanes, address);
        }
        let [address, step] = self.locate(asm, operand, place.ahead);
        if let Some(offsets) = offsets {
            let pointer = self.pointer(asm, offsets);
            asm.load_i32(SCRATCH[2], pointer.plus(0));
            asm.add_scaled(address, address, SCRATCH[2], bytes);
        }
        if is_whole {
            return asm.transfer_vector(direction, register, bytes * self.lanes, address.plus(0));
        }
        self.each_lane(asm, place.is_tail, |asm, index| {
            let step = (index + 1 < self.lanes).then_some(step);
            asm.transfer_lane(direction, Lane { register, bytes, index }, address, step);
        });
    }

    /// From elements to lanes.
    fn widen(asm: &mut Assembler, result: V, loaded: V, dtype: DType) {
        if dtype == DType::Bool {
            asm.vector(opcodes::UXTL_8_TO_16, &[result, loaded]);
            asm.vector(opcodes::UXTL_16_TO_32, &[result, result]);
        } else {
            asm.copy(result, loaded);
        }
    }

    pub fn load(
        &mut self,
        asm: &mut Assembler,
        register: V,
        from: (usize, Option<usize>),
        dtype: DType,
        place: VectorPosition,
    ) {
        self.transfer(asm, Load, (register, dtype.size()), from, place);
        Self::widen(asm, register, register, dtype);
    }

    pub fn store(
        &mut self,
        asm: &mut Assembler,
        operand: usize,
        dtype: DType,
        mut register: V,
        place: VectorPosition,
    ) {
        if dtype == DType::Bool {
            asm.vector(opcodes::XTN_32_TO_16, &[SPARE[0], register]);
            asm.vector(opcodes::XTN_16_TO_8, &[SPARE[0], SPARE[0]]);
            register = SPARE[0];
        }
        self.transfer(asm, Store, (register, dtype.size()), (operand, None), place);
    }

    /// `offsets` is the first of their lanes.
    pub fn gather(
        &self,
        asm: &mut Assembler,
        register: V,
        (operand, offsets): (usize, Lane),
        dtype: DType,
        place: VectorPosition,
    ) {
        let ([address, step], element) = (self.locate(asm, operand, place.ahead), SCRATCH[2]);
        self.each_lane(asm, place.is_tail, |asm, index| {
            if index > 0 && self.sweep.operands[operand] != Spacing::Same {
                asm.general(general::ADD, &[address, address, step]);
            }
            asm.extract(element, Lane { index, ..offsets });
            asm.add_scaled(element, address, element, dtype.size());
            asm.transfer_lane(Load, Lane { register: SPARE[0], bytes: dtype.size(), index }, element, None);
        });
        Self::widen(asm, register, SPARE[0], dtype);
    }

    /// Moves the row's one element, as the first lane.
    pub fn transfer_first(
        &self,
        asm: &mut Assembler,
        direction: Direction,
        register: V,
        operand: usize,
        bytes: usize,
    ) {
        let pointer = self.pointer(asm, operand);
        asm.transfer_lane(direction, Lane { register, bytes, index: 0 }, pointer, None);
    }

    /// The size of the integers that an operand's "addresses" are.
    fn index_bytes(&self, operand: usize) -> usize {
        let node = self.sweep.body.iter().find(|node| node.op == SweepOp::Index(operand));
        node.expect("only an index takes an address").dtype.size()
    }

    /// The address of a vector's first lane, in every lane.
    pub fn address(&self, asm: &mut Assembler, register: V, operand: usize, place: VectorPosition) {
        let [address, _] = self.locate(asm, operand, place.ahead);
        asm.splat(register, self.index_bytes(operand), address);
    }

    pub fn set_fixed(&self, asm: &mut Assembler, register: V, fixed: Fixed) {
        let [number, step, _] = SCRATCH;
        match fixed {
            Fixed::Bits(bits) => {
                let bytes = if bits == bits.rotate_left(32) { 4 } else { 8 };
                asm.set(number, bits & u64::MAX >> (64 - 8 * bytes));
                asm.splat(register, bytes, number);
            }
            Fixed::Element(operand, dtype) => {
                self.transfer_first(asm, Load, register, operand, dtype.size());
                if dtype == DType::Bool {
                    asm.vector(opcodes::CMTST, &[register; 3]);
                }
            }
            Fixed::Address(operand) => {
                let pointer = self.pointer(asm, operand);
                asm.splat(register, self.index_bytes(operand), pointer);
            }
            // Only indices have ramps here, and theirs are not shifted.
            Fixed::Ramp(operand, _) => {
                asm.transfer(Load, step, field(operand, offset_of!(SweepOperand, lane_step)));
                asm.set(number, 0);
                self.each_lane(asm, false, |asm, index| {
                    asm.insert(Lane { register, bytes: self.index_bytes(operand), index }, number);
                    asm.general(general::ADD, &[number, number, step]);
                });
            }
        }
    }
}
