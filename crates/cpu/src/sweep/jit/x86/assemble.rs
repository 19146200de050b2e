//! Encodes instructions. Every difference between the two vector widths is in this file.
//!
//! At both widths a `Bool` lane is all ones or all zeros, so AVX-512's mask registers are only passed through.

use iced_x86::Code::{self, *};
use iced_x86::{Encoder, Instruction, MemoryOperand, Register};

/// An instruction's AVX2 and AVX-512 forms.
pub type Opcode = [Code; 2];

macro_rules! opcodes {
    ($($name:ident = $narrow:ident, $wide:ident;)*) => { $(pub const $name: Opcode = [$narrow, $wide];)* };
}
opcodes! {
    ADD = VEX_Vaddps_ymm_ymm_ymmm256, EVEX_Vaddps_zmm_k1z_zmm_zmmm512b32_er;
    SUB = VEX_Vsubps_ymm_ymm_ymmm256, EVEX_Vsubps_zmm_k1z_zmm_zmmm512b32_er;
    MUL = VEX_Vmulps_ymm_ymm_ymmm256, EVEX_Vmulps_zmm_k1z_zmm_zmmm512b32_er;
    DIV = VEX_Vdivps_ymm_ymm_ymmm256, EVEX_Vdivps_zmm_k1z_zmm_zmmm512b32_er;
    MAX = VEX_Vmaxps_ymm_ymm_ymmm256, EVEX_Vmaxps_zmm_k1z_zmm_zmmm512b32_sae;
    MIN = VEX_Vminps_ymm_ymm_ymmm256, EVEX_Vminps_zmm_k1z_zmm_zmmm512b32_sae;
    SQRT = VEX_Vsqrtps_ymm_ymmm256, EVEX_Vsqrtps_zmm_k1z_zmmm512b32_er;
    ROUND = VEX_Vroundps_ymm_ymmm256_imm8, EVEX_Vrndscaleps_zmm_k1z_zmmm512b32_imm8_sae;
    AND = VEX_Vandps_ymm_ymm_ymmm256, EVEX_Vandps_zmm_k1z_zmm_zmmm512b32;
    AND_NOT = VEX_Vandnps_ymm_ymm_ymmm256, EVEX_Vandnps_zmm_k1z_zmm_zmmm512b32;
    OR = VEX_Vorps_ymm_ymm_ymmm256, EVEX_Vorps_zmm_k1z_zmm_zmmm512b32;
    XOR = VEX_Vxorps_ymm_ymm_ymmm256, EVEX_Vxorps_zmm_k1z_zmm_zmmm512b32;
    INT_ADD = VEX_Vpaddd_ymm_ymm_ymmm256, EVEX_Vpaddd_zmm_k1z_zmm_zmmm512b32;
    INT_SUB = VEX_Vpsubd_ymm_ymm_ymmm256, EVEX_Vpsubd_zmm_k1z_zmm_zmmm512b32;
    INT_MUL = VEX_Vpmulld_ymm_ymm_ymmm256, EVEX_Vpmulld_zmm_k1z_zmm_zmmm512b32;
    INT_MAX = VEX_Vpmaxsd_ymm_ymm_ymmm256, EVEX_Vpmaxsd_zmm_k1z_zmm_zmmm512b32;
    INT_MIN = VEX_Vpminsd_ymm_ymm_ymmm256, EVEX_Vpminsd_zmm_k1z_zmm_zmmm512b32;
    INT_ABS = VEX_Vpabsd_ymm_ymmm256, EVEX_Vpabsd_zmm_k1z_zmmm512b32;
    SHIFT_LEFT = VEX_Vpslld_ymm_ymm_imm8, EVEX_Vpslld_zmm_k1z_zmmm512b32_imm8;
    SHIFT_RIGHT = VEX_Vpsrld_ymm_ymm_imm8, EVEX_Vpsrld_zmm_k1z_zmmm512b32_imm8;
    SHIFT_EACH_LEFT = VEX_Vpsllvd_ymm_ymm_ymmm256, EVEX_Vpsllvd_zmm_k1z_zmm_zmmm512b32;
    SHIFT_EACH_RIGHT = VEX_Vpsrlvd_ymm_ymm_ymmm256, EVEX_Vpsrlvd_zmm_k1z_zmm_zmmm512b32;
    TO_FLOAT = VEX_Vcvtdq2ps_ymm_ymmm256, EVEX_Vcvtdq2ps_zmm_k1z_zmmm512b32_er;
    TO_INT = VEX_Vcvttps2dq_ymm_ymmm256, EVEX_Vcvttps2dq_zmm_k1z_zmmm512b32_sae;
    COMPARE = VEX_Vcmpps_ymm_ymm_ymmm256_imm8, EVEX_Vcmpps_kr_k1_zmm_zmmm512b32_imm8_sae;
    INT_EQUAL = VEX_Vpcmpeqd_ymm_ymm_ymmm256, EVEX_Vpcmpeqd_kr_k1_zmm_zmmm512b32;
    INT_GREATER = VEX_Vpcmpgtd_ymm_ymm_ymmm256, EVEX_Vpcmpgtd_kr_k1_zmm_zmmm512b32;
    LOAD = VEX_Vmovups_ymm_ymmm256, EVEX_Vmovups_zmm_k1z_zmmm512;
    STORE = VEX_Vmovups_ymmm256_ymm, EVEX_Vmovups_zmmm512_k1z_zmm;
    SPLAT = VEX_Vbroadcastss_ymm_m32, EVEX_Vbroadcastss_zmm_k1z_xmmm32;
    SPLAT_PAIR = VEX_Vbroadcastsd_ymm_m64, EVEX_Vbroadcastsd_zmm_k1z_xmmm64;
    LOAD_BYTES = VEX_Vpmovzxbd_ymm_xmmm64, EVEX_Vpmovzxbd_zmm_k1z_xmmm128;
    LOAD_SHORTS = VEX_Vpmovzxwd_ymm_xmmm128, EVEX_Vpmovzxwd_zmm_k1z_ymmm256;
    FROM_F16 = VEX_Vcvtph2ps_ymm_xmmm128, EVEX_Vcvtph2ps_zmm_k1z_ymmm256_sae;
    TO_F16 = VEX_Vcvtps2ph_xmmm128_ymm_imm8, EVEX_Vcvtps2ph_ymmm256_k1z_zmm_imm8_sae;
    PERMUTE = VEX_Vpermilps_ymm_ymmm256_imm8, EVEX_Vpermilps_zmm_k1z_zmmm512b32_imm8;
    LOOK_UP = VEX_Vpermilps_ymm_ymm_ymmm256, EVEX_Vpermilps_zmm_k1z_zmm_zmmm512b32;
    MUL_ADD_132 = VEX_Vfmadd132ps_ymm_ymm_ymmm256, EVEX_Vfmadd132ps_zmm_k1z_zmm_zmmm512b32_er;
    MUL_ADD_213 = VEX_Vfmadd213ps_ymm_ymm_ymmm256, EVEX_Vfmadd213ps_zmm_k1z_zmm_zmmm512b32_er;
    MUL_ADD_231 = VEX_Vfmadd231ps_ymm_ymm_ymmm256, EVEX_Vfmadd231ps_zmm_k1z_zmm_zmmm512b32_er;
    MUL_SUB_132 = VEX_Vfmsub132ps_ymm_ymm_ymmm256, EVEX_Vfmsub132ps_zmm_k1z_zmm_zmmm512b32_er;
    MUL_SUB_213 = VEX_Vfmsub213ps_ymm_ymm_ymmm256, EVEX_Vfmsub213ps_zmm_k1z_zmm_zmmm512b32_er;
    MUL_SUB_231 = VEX_Vfmsub231ps_ymm_ymm_ymmm256, EVEX_Vfmsub231ps_zmm_k1z_zmm_zmmm512b32_er;
    SUB_MUL_132 = VEX_Vfnmadd132ps_ymm_ymm_ymmm256, EVEX_Vfnmadd132ps_zmm_k1z_zmm_zmmm512b32_er;
    SUB_MUL_213 = VEX_Vfnmadd213ps_ymm_ymm_ymmm256, EVEX_Vfnmadd213ps_zmm_k1z_zmm_zmmm512b32_er;
    SUB_MUL_231 = VEX_Vfnmadd231ps_ymm_ymm_ymmm256, EVEX_Vfnmadd231ps_zmm_k1z_zmm_zmmm512b32_er;
}

/// The immediates of [`COMPARE`].
pub mod predicate {
    pub const EQUAL: i32 = 0;
    pub const LESS: i32 = 1;
    pub const AT_MOST: i32 = 2;
    pub const UNORDERED: i32 = 3;
    pub const UNEQUAL: i32 = 4;
}

/// Vector registers that hold nothing from one step of a body to the next.
pub const SPARE: [Arg; 2] = [Arg::Vector(0), Arg::Vector(1)];

const SPARE_MASK: Register = Register::K1;
const TAIL_MASK: Register = Register::K2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arg {
    /// A whole vector register.
    Vector(u32),
    Register(Register),
    Memory(MemoryOperand),
    Immediate(i32),
}

pub fn memory(base: Register, offset: usize) -> Arg {
    Arg::Memory(MemoryOperand::with_base_displ_size(base, offset as i64, u32::from(offset != 0)))
}

pub fn indexed(base: Register, index: Register, scale: usize, offset: usize) -> Arg {
    Arg::Memory(MemoryOperand::with_base_index_scale_displ_size(base, index, scale as u32, offset as i64, 1))
}

impl Arg {
    pub fn is_memory(self) -> bool {
        matches!(self, Self::Memory(_))
    }

    /// The low 128 bits of a vector register.
    pub fn low(self) -> Self {
        if let Self::Vector(number) = self { Self::Register(Register::XMM0 + number) } else { self }
    }
}

/// The end of a jump whose target is still to come.
#[must_use]
pub struct Jump(usize);

pub struct Assembler {
    is_wide: bool,
    encoder: Encoder,
    bytes: Vec<u8>,
    /// With AVX2, where the lanes of the tail are marked.
    tail_mask: Arg,
}

impl Assembler {
    pub fn new(is_wide: bool, tail_mask: Arg) -> Self {
        Self { is_wide, encoder: Encoder::new(64), bytes: Vec::new(), tail_mask }
    }

    pub fn lanes(&self) -> usize {
        if self.is_wide { 16 } else { 8 }
    }

    pub fn registers(&self) -> u32 {
        if self.is_wide { 32 } else { 16 }
    }

    pub fn position(&self) -> usize {
        self.bytes.len()
    }

    pub fn finish(self) -> Vec<u8> {
        self.bytes
    }

    /// Adds a constant vector. All come before the code.
    pub fn constant(&mut self, lane: impl Fn(usize) -> u32) -> Arg {
        let start = self.position() as i64;
        self.bytes.extend((0..self.lanes()).flat_map(|at| lane(at).to_le_bytes()));
        Arg::Memory(MemoryOperand::with_base_displ(Register::RIP, start))
    }

    fn register(&self, number: u32) -> Register {
        (if self.is_wide { Register::ZMM0 } else { Register::YMM0 }) + number
    }

    fn instruction(&self, code: Code, args: &[Arg]) -> Instruction {
        use Arg::{Immediate as I, Memory as M, Register as R};
        let mut plain = [I(0); 4];
        for (plain, &arg) in plain.iter_mut().zip(args) {
            *plain = if let Arg::Vector(number) = arg { R(self.register(number)) } else { arg };
        }
        let instruction = match plain[..args.len()] {
            [] => Ok(Instruction::with(code)),
            [R(a)] => Instruction::with1(code, a),
            [M(a)] => Instruction::with1(code, a),
            [R(a), R(b)] => Instruction::with2(code, a, b),
            [R(a), M(b)] => Instruction::with2(code, a, b),
            [R(a), I(b)] => Instruction::with2(code, a, b),
            [M(a), R(b)] => Instruction::with2(code, a, b),
            [R(a), R(b), R(c)] => Instruction::with3(code, a, b, c),
            [R(a), R(b), M(c)] => Instruction::with3(code, a, b, c),
            [R(a), R(b), I(c)] => Instruction::with3(code, a, b, c),
            [R(a), M(b), R(c)] => Instruction::with3(code, a, b, c),
            [R(a), M(b), I(c)] => Instruction::with3(code, a, b, c),
            [M(a), R(b), R(c)] => Instruction::with3(code, a, b, c),
            [R(a), R(b), R(c), R(d)] => Instruction::with4(code, a, b, c, d),
            [R(a), R(b), R(c), I(d)] => Instruction::with4(code, a, b, c, d),
            [R(a), R(b), M(c), R(d)] => Instruction::with4(code, a, b, c, d),
            [R(a), R(b), M(c), I(d)] => Instruction::with4(code, a, b, c, d),
            _ => unreachable!("no instruction takes {args:?}"),
        };
        instruction.expect("the JIT gives each instruction arguments that it takes")
    }

    fn encode(&mut self, instruction: &Instruction) {
        let position = self.position() as u64;
        self.encoder.set_buffer(std::mem::take(&mut self.bytes));
        self.encoder.encode(instruction, position).expect("the JIT makes only instructions that exist");
        self.bytes = self.encoder.take_buffer();
    }

    /// An instruction that is the same at both widths.
    pub fn emit(&mut self, code: Code, args: &[Arg]) {
        self.encode(&self.instruction(code, args));
    }

    pub fn load_rax(&mut self, bits: u64) {
        self.encode(&Instruction::with2(Mov_r64_imm64, Register::RAX, bits).expect("a move"));
    }

    fn masked(&mut self, code: Code, args: &[Arg], mask: Register, zeroing: bool) {
        let mut instruction = self.instruction(code, args);
        instruction.set_op_mask(mask);
        instruction.set_zeroing_masking(zeroing);
        self.encode(&instruction);
    }

    /// The result comes first, and only the last source may be in memory.
    pub fn vector(&mut self, opcode: Opcode, args: &[Arg]) {
        if self.is_wide && [COMPARE, INT_EQUAL, INT_GREATER].contains(&opcode) {
            self.emit(opcode[1], &[&[Arg::Register(SPARE_MASK)], &args[1..]].concat());
            return self.emit(EVEX_Vpmovm2d_zmm_kr, &[args[0], Arg::Register(SPARE_MASK)]);
        }
        self.emit(opcode[usize::from(self.is_wide)], args);
    }

    /// At most one of the two is in memory.
    pub fn copy(&mut self, to: Arg, from: Arg) {
        if to != from {
            self.vector(if to.is_memory() { STORE } else { LOAD }, &[to, from]);
        }
    }

    /// Only `then` may be in memory.
    pub fn select(&mut self, result: Arg, test: Arg, then: Arg, otherwise: Arg) {
        if !self.is_wide {
            return self.emit(VEX_Vblendvps_ymm_ymm_ymmm256_ymm, &[result, otherwise, then, test]);
        }
        self.emit(EVEX_Vpmovd2m_kr_zmm, &[Arg::Register(SPARE_MASK), test]);
        self.masked(EVEX_Vblendmps_zmm_k1z_zmm_zmmm512b32, &[result, otherwise, then], SPARE_MASK, false);
    }

    /// Swaps each lane with the one that is `distance`, a power of two, away.
    pub fn swap_lanes(&mut self, result: Arg, from: Arg, distance: usize) {
        let (neighbours, pairs) = (Arg::Immediate(0xb1), Arg::Immediate(0x4e));
        match (distance, self.is_wide) {
            (1, _) => self.vector(PERMUTE, &[result, from, neighbours]),
            (2, _) => self.vector(PERMUTE, &[result, from, pairs]),
            (_, false) => {
                self.emit(VEX_Vperm2f128_ymm_ymm_ymmm256_imm8, &[result, from, from, Arg::Immediate(1)])
            }
            (_, true) => {
                let order = if distance == 4 { neighbours } else { pairs };
                self.emit(EVEX_Vshuff32x4_zmm_k1z_zmm_zmmm512b32_imm8, &[result, from, from, order]);
            }
        }
    }

    /// Makes the true lanes of a register those of the tail.
    pub fn set_tail(&mut self, lanes: Arg) {
        if self.is_wide {
            self.emit(EVEX_Vpmovd2m_kr_zmm, &[Arg::Register(TAIL_MASK), lanes]);
        } else {
            self.copy(self.tail_mask, lanes);
        }
    }

    /// With AVX2, the tail's lanes are marked in memory, where no call can change them.
    pub fn save_tail(&mut self, to: Arg) {
        if self.is_wide {
            self.emit(VEX_Kmovw_m16_kr, &[to, Arg::Register(TAIL_MASK)]);
        }
    }

    pub fn restore_tail(&mut self, from: Arg) {
        if self.is_wide {
            self.emit(VEX_Kmovw_kr_km16, &[Arg::Register(TAIL_MASK), from]);
        }
    }

    /// Sets the zero flag if no lane of a register is NaN. May change the first spare.
    pub fn test_for_nan(&mut self, register: Arg) {
        let (found, test) = match self.is_wide {
            true => (Arg::Register(SPARE_MASK), VEX_Kortestw_kr_kr),
            false => (SPARE[0], VEX_Vtestps_ymm_ymmm256),
        };
        let compare = COMPARE[usize::from(self.is_wide)];
        self.emit(compare, &[found, register, register, Arg::Immediate(predicate::UNORDERED)]);
        self.emit(test, &[found, found]);
    }

    /// Keeps the tail's lanes of a register, and takes the others from `padding`. This and the next two may
    /// change the first spare.
    pub fn pad_tail(&mut self, result: Arg, register: Arg, padding: Arg) {
        if self.is_wide {
            self.copy(SPARE[0], padding);
            return self.masked(
                EVEX_Vblendmps_zmm_k1z_zmm_zmmm512b32,
                &[result, SPARE[0], register],
                TAIL_MASK,
                false,
            );
        }
        self.vector(XOR, &[SPARE[0]; 3]);
        self.vector(INT_EQUAL, &[SPARE[0], SPARE[0], self.tail_mask]);
        self.select(result, SPARE[0], padding, register);
    }

    pub fn load_tail(&mut self, register: Arg, from: Arg) {
        if self.is_wide {
            return self.masked(LOAD[1], &[register, from], TAIL_MASK, true);
        }
        self.copy(SPARE[0], self.tail_mask);
        self.emit(VEX_Vmaskmovps_ymm_ymm_m256, &[register, SPARE[0], from]);
    }

    /// Whether the next two exist.
    pub fn masks_narrow_lanes(&self) -> bool {
        self.is_wide
    }

    pub fn load_narrow_tail(&mut self, load: Opcode, register: Arg, from: Arg) {
        self.masked(load[1], &[register, from], TAIL_MASK, true);
    }

    /// Stores the low byte or two of each lane.
    pub fn store_narrow_tail(&mut self, to: Arg, register: Arg, size: usize) {
        let code = if size == 1 { EVEX_Vpmovdb_xmmm128_k1z_zmm } else { EVEX_Vpmovdw_ymmm256_k1z_zmm };
        self.masked(code, &[to, register], TAIL_MASK, false);
    }

    /// `count` holds the number of the tail's lanes. May change `RAX`.
    pub fn store_tail(&mut self, to: Arg, register: Arg, count: Register) {
        if self.is_wide {
            return self.masked(STORE[1], &[to, register], TAIL_MASK, false);
        }
        // On AMD's processors, AVX2's masked store takes several times as long as these.
        let (address, pieces) = (
            Arg::Register(Register::RAX),
            [VEX_Vmovss_m32_xmm, VEX_Vmovlps_m64_xmm, VEX_Vmovups_xmmm128_xmm],
        );
        self.emit(Lea_r64_m, &[address, to]);
        self.copy(SPARE[0], register);
        for (code, lanes) in pieces.into_iter().zip([1, 2, 4]).rev() {
            self.emit(Test_rm64_imm32, &[Arg::Register(count), Arg::Immediate(lanes)]);
            let skip = self.jump(Je_rel32_64);
            self.emit(code, &[memory(Register::RAX, 0), SPARE[0].low()]);
            if lanes > 1 {
                self.emit(Add_rm64_imm8, &[address, Arg::Immediate(4 * lanes)]);
                self.swap_lanes(SPARE[0], SPARE[0], lanes as usize);
            }
            self.land(skip);
        }
    }

    /// Loads each lane from as many words past `base` as a register's lane says. Changes both spares.
    pub fn gather(&mut self, result: Arg, base: Register, offsets: Arg, is_tail: bool) {
        // Bochs, which runs the tests of this width elsewhere, refuses offsets in the upper sixteen registers.
        let offsets = if self.is_wide {
            self.copy(SPARE[0], offsets);
            SPARE[0]
        } else {
            offsets
        };
        let Arg::Vector(offsets) = offsets else { unreachable!("offsets are in a register") };
        let ([mask, lanes], from) = (SPARE, indexed(base, self.register(offsets), 4, 0));
        self.vector(XOR, &[lanes; 3]);
        if self.is_wide {
            let [mask, tail] = [SPARE_MASK, TAIL_MASK].map(Arg::Register);
            self.emit(if is_tail { VEX_Korw_kr_kr_kr } else { VEX_Kxnorw_kr_kr_kr }, &[mask, tail, tail]);
            self.masked(EVEX_Vgatherdps_zmm_k1_vm32z, &[lanes, from], SPARE_MASK, false);
        } else {
            if is_tail {
                self.copy(mask, self.tail_mask)
            } else {
                self.vector(INT_EQUAL, &[mask; 3])
            }
            self.emit(VEX_Vgatherdps_ymm_vm32y_ymm, &[lanes, from, mask]);
        }
        self.copy(result, lanes);
    }

    /// Stores a register's lanes, each 0 or 1, as bytes. May change the first spare.
    pub fn store_bytes(&mut self, to: Arg, register: Arg) {
        if self.is_wide {
            return self.emit(EVEX_Vpmovdb_xmmm128_k1z_zmm, &[to, register]);
        }
        let spare = SPARE[0].low();
        self.emit(VEX_Vextracti128_xmmm128_ymm_imm8, &[spare, register, Arg::Immediate(1)]);
        self.emit(VEX_Vpackssdw_xmm_xmm_xmmm128, &[spare, register.low(), spare]);
        self.emit(VEX_Vpacksswb_xmm_xmm_xmmm128, &[spare; 3]);
        self.emit(VEX_Vmovq_xmmm64_xmm, &[to, spare]);
    }

    /// The lower half of the first spare.
    fn half_spare(&self) -> Arg {
        Arg::Register(if self.is_wide { Register::YMM0 } else { Register::XMM0 })
    }

    /// Puts a register's lanes, each below 2¹⁶, side by side in the lower half of the first spare.
    fn pack_shorts(&mut self, register: Arg) -> Arg {
        let spare = self.half_spare();
        if self.is_wide {
            self.emit(EVEX_Vpmovdw_ymmm256_k1z_zmm, &[spare, register]);
        } else {
            self.emit(VEX_Vextracti128_xmmm128_ymm_imm8, &[spare, register, Arg::Immediate(1)]);
            self.emit(VEX_Vpackusdw_xmm_xmm_xmmm128, &[spare, register.low(), spare]);
        }
        spare
    }

    /// Stores the low 16 bits of each lane. This and the next two change the first spare.
    pub fn store_shorts(&mut self, to: Arg, register: Arg) {
        let packed = self.pack_shorts(register);
        self.emit(
            if self.is_wide { VEX_Vmovups_ymmm256_ymm } else { VEX_Vmovups_xmmm128_xmm },
            &[to, packed],
        );
    }

    pub fn widen_f16(&mut self, result: Arg, register: Arg) {
        let packed = self.pack_shorts(register);
        self.vector(FROM_F16, &[result, packed]);
    }

    /// Rounds to the nearest, with ties to even.
    pub fn narrow_f16(&mut self, result: Arg, register: Arg) {
        self.vector(TO_F16, &[self.half_spare(), register, Arg::Immediate(0)]);
        self.vector(LOAD_SHORTS, &[result, self.half_spare()]);
    }

    /// `code` is a jump with a 32-bit distance.
    pub fn jump_to(&mut self, code: Code, target: usize) {
        self.encode(&Instruction::with_branch(code, target as u64).expect("a jump"));
    }

    pub fn jump(&mut self, code: Code) -> Jump {
        self.jump_to(code, 0);
        Jump(self.position())
    }

    /// Makes a jump land here.
    pub fn land(&mut self, Jump(end): Jump) {
        let distance = (self.position() - end) as u32;
        self.bytes[end - 4..end].copy_from_slice(&distance.to_le_bytes());
    }
}
