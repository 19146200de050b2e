//! Encodes instructions, whatever the size of their offsets and constants, and names the registers.

use super::opcodes::{self, Opcode, general};

pub const VECTOR_BYTES: usize = 16;

/// A general register.
#[derive(Clone, Copy, PartialEq)]
pub struct X(pub u32);

/// A vector register.
#[derive(Clone, Copy, PartialEq)]
pub struct V(pub u32);

// The function's arguments.
pub const TABLE: X = X(0);
pub const ROWS: X = X(1);
pub const LANES: X = X(2);
pub const FRAME: X = X(3);
pub const PLANES: X = X(4);
pub const PLANE_STEPS: X = X(5);

pub const ROWS_LEFT: X = X(6);
/// The first lane of the loop's current iteration, and the last value of it that leaves enough lanes.
pub const LANE: X = X(7);
pub const LIMIT: X = X(8);
/// The start of the image.
pub const CONSTANTS: X = X(9);
/// The address of some operand's element at [`LANE`].
pub const CURSOR: X = X(10);
/// These hold nothing from one step of a body to the next.
pub const SCRATCH: [X; 3] = [X(16), X(17), X(11)];
pub const SPARE: [V; 3] = [V(0), V(1), V(2)];
// Apple's systems and Windows keep `x18` for themselves, so it has no use here.
pub const FRAME_POINTER: X = X(29);
/// Once it has been saved, it takes the offsets that do not fit an instruction.
pub const LINK: X = X(30);
pub const STACK: X = X(31);

/// How far a conditional branch reaches.
pub const BRANCH_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub struct Address(pub X, pub isize);

impl X {
    pub fn plus(self, offset: usize) -> Address {
        Address(self, offset as isize)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Register(V),
    Memory(Address),
}

impl From<V> for Place {
    fn from(register: V) -> Self {
        Self::Register(register)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Load,
    Store,
}

impl Direction {
    /// The bit in which loads and stores differ.
    fn bit(self) -> Opcode {
        u32::from(self == Self::Load) << 22
    }
}

/// Each differs from its opposite in the lowest bit.
#[derive(Clone, Copy)]
pub enum Condition {
    Equal = 0,
    Unequal = 1,
    /// After comparing floats: neither is NaN.
    Ordered = 7,
    Greater = 12,
    AtMost = 13,
}

/// One of the lanes of a register.
#[derive(Clone, Copy)]
pub struct Lane {
    pub register: V,
    pub bytes: usize,
    pub index: usize,
}

impl Lane {
    /// How moves between registers name it.
    fn field(self) -> Opcode {
        ((self.bytes * (2 * self.index + 1)) as u32) << 16
    }
}

/// A branch whose target is still to come: its position, and the lowest bit and the width of its distance.
#[must_use]
pub struct Jump(usize, u32, u32);

/// A load or a store that the next may join in a pair.
#[derive(Clone, Copy)]
struct Single {
    end: usize,
    pair: Opcode,
    register: u32,
    address: Address,
}

pub struct Assembler {
    words: Vec<u32>,
    /// Whether the code may be longer than [`BRANCH_BYTES`].
    is_long: bool,
    single: Option<Single>,
}

impl Assembler {
    pub fn new(is_long: bool) -> Self {
        Self { words: Vec::new(), is_long, single: None }
    }

    /// The position of the next instruction, in words, for a branch to go to.
    pub fn label(&mut self) -> usize {
        self.single = None;
        self.words.len()
    }

    pub fn finish(self) -> Vec<u8> {
        self.words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    /// Adds a vector that repeats these eight bytes.
    pub fn constant(&mut self, bits: u64) -> Place {
        let address = CONSTANTS.plus(4 * self.words.len());
        self.words.extend([bits as u32, (bits >> 32) as u32].repeat(2));
        Place::Memory(address)
    }

    fn emit(&mut self, opcode: Opcode, registers: impl IntoIterator<Item = u32>) {
        let fields = registers.into_iter().zip([0, 5, 16, 10]).map(|(register, shift)| register << shift);
        self.words.push(fields.fold(opcode, |word, field| word | field));
    }

    /// The result comes first.
    pub fn vector(&mut self, opcode: Opcode, registers: &[V]) {
        self.emit(opcode, registers.iter().map(|register| register.0));
    }

    /// Likewise. Register 31 is zero here, and not the stack.
    pub fn general(&mut self, opcode: Opcode, registers: &[X]) {
        self.emit(opcode, registers.iter().map(|register| register.0));
    }

    /// `result = a + index · size`, for a size that is a power of two.
    pub fn add_scaled(&mut self, result: X, a: X, index: X, size: usize) {
        self.general(general::ADD | size.ilog2() << 10, &[result, a, index]);
    }

    /// `result = a · b + c`
    pub fn multiply_add(&mut self, result: X, [a, b, c]: [X; 3]) {
        self.general(0x9b00_0000, &[result, a, b, c]);
    }

    pub fn compare(&mut self, a: X, b: X) {
        self.general(general::SUBS, &[X(31), a, b]);
    }

    /// Subtracts one, and sets the flags.
    pub fn count_down(&mut self, register: X) {
        self.general(0xf100_0400, &[register, register]);
    }

    pub fn set(&mut self, register: X, value: u64) {
        const MOVN: Opcode = 0x9280_0000;
        const MOVZ: Opcode = 0xd280_0000;
        const MOVK: Opcode = 0xf280_0000;
        let (first, filling) = if value >> 63 == 0 { (MOVZ, 0) } else { (MOVN, 0xffff) };
        let part = |at: u32| (value >> (16 * at)) as u32 & 0xffff;
        self.words.push(first | (part(0) ^ filling) << 5 | register.0);
        for at in (1..4).filter(|&at| part(at) != filling) {
            self.words.push(MOVK | at << 21 | part(at) << 5 | register.0);
        }
    }

    /// Puts an address in a register. Near the stack, its offset must be below 4096.
    pub fn point(&mut self, result: X, Address(mut base, offset): Address) {
        let (opcode, distance) = (if offset < 0 { 0xd100_0000 } else { 0x9100_0000 }, offset.unsigned_abs());
        if distance >= 1 << 24 {
            self.set(LINK, offset as u64);
            return self.general(general::ADD, &[result, base, LINK]);
        }
        if distance >= 1 << 12 {
            self.general(opcode | 1 << 22 | (distance as u32 >> 12) << 10, &[result, base]);
            base = result;
        }
        if distance & 0xfff != 0 || base != result {
            self.general(opcode | (distance as u32 & 0xfff) << 10, &[result, base]);
        }
    }

    pub fn point_at_the_start(&mut self, register: X) {
        const ADR: Opcode = 0x1000_0000;
        let position = 4 * self.words.len() as isize;
        self.general(ADR, &[register]);
        self.point(register, Address(register, -position));
    }

    /// `opcode` is the form whose offset is positive and counts in units of `bytes`.
    fn access(&mut self, opcode: Opcode, bytes: usize, register: u32, Address(base, offset): Address) {
        let (units, unscaled) = (offset / bytes as isize, opcode & !(1 << 24));
        if offset % bytes as isize == 0 && (0..1 << 12).contains(&units) {
            self.emit(opcode | (units as u32) << 10, [register, base.0]);
        } else if (-256..256).contains(&offset) {
            self.emit(unscaled | (offset as u32 & 0x1ff) << 12, [register, base.0]);
        } else {
            self.set(LINK, offset as u64);
            self.emit(unscaled | 0x0020_6800, [register, base.0, LINK.0]);
        }
    }

    /// The same, but as one instruction with the access before, if that was to the bytes just below.
    fn access_or_pair(&mut self, [opcode, pair]: [Opcode; 2], bytes: usize, register: u32, address: Address) {
        let (Address(base, offset), step) = (address, bytes as isize);
        if let Some(first) = self.single.take()
            && (first.end, first.pair, first.address)
                == (self.words.len(), pair, Address(base, offset - step))
            && first.register != register
        {
            self.words.pop();
            let units = (first.address.1 / step) as u32;
            return self.emit(pair | units << 15, [first.register, base.0, 0, register]);
        }
        self.access(opcode, bytes, register, address);
        let may_pair = offset % step == 0 && (0..64).contains(&(offset / step));
        self.single = may_pair.then_some(Single { end: self.words.len(), pair, register, address });
    }

    /// Moves a general register, which is not the address's own.
    pub fn transfer(&mut self, direction: Direction, register: X, address: Address) {
        self.access_or_pair(
            [0xf900_0000, 0xa900_0000].map(|it| it | direction.bit()),
            8,
            register.0,
            address,
        );
    }

    pub fn load_i32(&mut self, register: X, address: Address) {
        self.access(0xb980_0000, 4, register.0, address);
    }

    pub fn prefetch(&mut self, address: Address) {
        self.access(0xf980_0000, 8, 0, address);
    }

    /// Moves the lowest bytes of a vector register: a power of two of them.
    pub fn transfer_vector(&mut self, direction: Direction, register: V, bytes: usize, address: Address) {
        let directed = |opcodes: [Opcode; 2]| opcodes.map(|opcode| opcode | direction.bit());
        match bytes {
            16 => self.access_or_pair(directed([0x3d80_0000, 0xad00_0000]), bytes, register.0, address),
            8 => self.access_or_pair(directed([0xfd00_0000, 0x6d00_0000]), bytes, register.0, address),
            _ => self.access(0x3d00_0000 | bytes.ilog2() << 30 | direction.bit(), bytes, register.0, address),
        }
    }

    /// At most one of the two is in memory.
    pub fn copy(&mut self, to: impl Into<Place>, from: impl Into<Place>) {
        match (to.into(), from.into()) {
            (to, from) if to == from => {}
            (Place::Register(to), Place::Register(from)) => self.vector(opcodes::ORR, &[to, from, from]),
            (Place::Register(to), Place::Memory(from)) => {
                self.transfer_vector(Direction::Load, to, VECTOR_BYTES, from)
            }
            (Place::Memory(to), Place::Register(from)) => {
                self.transfer_vector(Direction::Store, from, VECTOR_BYTES, to)
            }
            (Place::Memory(_), Place::Memory(_)) => unreachable!("no instruction copies memory"),
        }
    }

    /// Moves one lane, and then adds `step` to `address`. Loading the first lane fills them all, so it does not
    /// wait for what the register held.
    pub fn transfer_lane(&mut self, direction: Direction, lane: Lane, address: X, step: Option<X>) {
        let byte = (lane.index * lane.bytes) as u32;
        let position = (byte >> 3) << 30 | (byte & 7) << 10;
        let opcode = match lane.bytes {
            _ if direction == Direction::Load && lane.index == 0 => 0x4d00_c000 | lane.bytes.ilog2() << 10,
            1 => 0x0d00_0000 | position,
            2 => 0x0d00_4000 | position,
            4 => 0x0d00_8000 | position,
            _ => 0x0d00_8400 | position,
        };
        let advance = step.map_or(0, |step| 1 << 23 | step.0 << 16);
        self.emit(opcode | direction.bit() | advance, [lane.register.0, address.0]);
    }

    /// Puts the lowest bytes of a general register in every lane.
    pub fn splat(&mut self, register: V, bytes: usize, from: X) {
        self.emit(0x4e00_0c00 | (bytes as u32) << 16, [register.0, from.0]);
    }

    pub fn insert(&mut self, lane: Lane, from: X) {
        self.emit(0x4e00_1c00 | lane.field(), [lane.register.0, from.0]);
    }

    /// Sets a lane to the one at `index` of another register.
    pub fn insert_lane(&mut self, lane: Lane, from: V, index: usize) {
        self.emit(
            0x6e00_0400 | lane.field() | ((index * lane.bytes) as u32) << 11,
            [lane.register.0, from.0],
        );
    }

    /// Extends the lane's sign.
    pub fn extract(&mut self, to: X, lane: Lane) {
        let opcode = if lane.bytes == 8 { 0x4e00_3c00 } else { 0x4e00_2c00 };
        self.emit(opcode | lane.field(), [to.0, lane.register.0]);
    }

    fn branch(&mut self, opcode: Opcode, lowest: u32, width: u32) -> Jump {
        self.words.push(opcode);
        Jump(self.words.len() - 1, lowest, width)
    }

    pub fn jump(&mut self) -> Jump {
        self.branch(0x1400_0000, 0, 26)
    }

    pub fn jump_if(&mut self, condition: Condition) -> Jump {
        let opcode = 0x5400_0000 | condition as u32;
        if !self.is_long {
            return self.branch(opcode, 5, 19);
        }
        self.words.push(opcode ^ 1 | 2 << 5);
        self.jump()
    }

    /// Only over a few instructions.
    pub fn skip_if_zero(&mut self, register: X, bit: u32) -> Jump {
        self.branch(0x3600_0000 | bit << 19 | register.0, 5, 14)
    }

    pub fn repeat_if(&mut self, condition: Condition, label: usize) {
        let jump = self.jump_if(condition);
        self.aim(jump, label);
    }

    pub fn call(&mut self, label: usize) {
        let jump = self.branch(0x9400_0000, 0, 26);
        self.aim(jump, label);
    }

    pub fn call_register(&mut self, register: X) {
        self.words.push(0xd63f_0000 | register.0 << 5);
    }

    pub fn ret(&mut self) {
        self.words.push(0xd65f_0000 | LINK.0 << 5);
    }

    pub fn aim(&mut self, Jump(position, lowest, width): Jump, label: usize) {
        self.words[position] |= (label.wrapping_sub(position) as u32 & ((1 << width) - 1)) << lowest;
    }

    /// Makes a jump land here.
    pub fn land(&mut self, jump: Jump) {
        let here = self.label();
        self.aim(jump, here);
    }

    /// Pushes registers, or pops them: general ones, of which there is an even number, and then so many bytes
    /// of each vector. They take less than a page, so the stack needs no probes.
    pub fn stack(&mut self, direction: Direction, general: &[X], vectors: &[V], bytes: usize) {
        let total = (8 * general.len() + bytes * vectors.len()) as isize;
        if direction == Direction::Store {
            self.point(STACK, Address(STACK, -total));
        }
        for (at, &register) in general.iter().enumerate() {
            self.transfer(direction, register, STACK.plus(8 * at));
        }
        for (at, &register) in vectors.iter().enumerate() {
            self.transfer_vector(direction, register, bytes, STACK.plus(8 * general.len() + bytes * at));
        }
        if direction == Direction::Load {
            self.point(STACK, Address(STACK, total));
        }
    }
}
