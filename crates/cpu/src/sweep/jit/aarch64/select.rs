//! Picks the instructions that compute.

use std::arch::is_aarch64_feature_detected;

use anfora_core::DType::{self, BF16, Bool, F16, F32, F64, I32, I64};
use anfora_core::{Binary, Scalar, Unary};

use super::assemble::Assembler;
use super::call::Function;
use super::opcodes::*;
use crate::sweep::jit::select::{Input, Selector};

#[derive(Clone, Copy)]
pub enum Instruction {
    Plain(Opcode),
    Select,
    /// The larger of two `I64`, or the smaller.
    Extreme {
        is_max: bool,
    },
    /// One on general registers, for each lane of two integers of this type.
    ByLanes(Opcode, DType),
    /// From `I64` to `F32`, lane by lane. By way of `F64` it would round twice.
    LongToFloat,
    /// On sources of this type.
    Call(Function, DType),
    /// Elements at the source's offsets from each lane's address. They are as a load leaves them.
    Gather {
        operand: usize,
        dtype: DType,
        offsets: DType,
    },
}

/// The form of an instruction that suits a type.
fn sized(dtype: DType, float: Opcode, integer: Opcode) -> Opcode {
    (if dtype.is_float() { float } else { integer }) | if dtype.size() == 8 { LANES_OF_64 } else { 0 }
}

/// For the functions that take a single step.
pub fn arithmetic(function: Binary, dtype: DType) -> Instruction {
    Instruction::Plain(match (function, dtype) {
        (Binary::Max | Binary::Min, I64) => return Instruction::Extreme { is_max: function == Binary::Max },
        (Binary::Mul, I64) => return Instruction::ByLanes(general::MUL, dtype),
        (Binary::Div, I32 | I64) => return Instruction::ByLanes(general::SDIV, dtype),
        (Binary::Add, _) => sized(dtype, FADD, ADD),
        (Binary::Sub, _) => sized(dtype, FSUB, SUB),
        (Binary::Mul, _) => sized(dtype, FMUL, MUL),
        (Binary::Div, _) => sized(dtype, FDIV, FDIV),
        (Binary::Max, _) => sized(dtype, FMAX, SMAX),
        (Binary::Min, _) => sized(dtype, FMIN, SMIN),
        (Binary::And, _) => AND,
        (Binary::Or, _) => ORR,
        (Binary::Xor, _) => EOR,
        _ => return Instruction::Call(Function::Binary(function), dtype),
    })
}

impl Selector<'_, Assembler> {
    fn plain(&mut self, opcode: Opcode, sources: &[Input]) -> Input {
        self.own(Instruction::Plain(opcode), sources)
    }

    fn chain(&mut self, opcodes: &[Opcode], a: Input) -> Input {
        opcodes.iter().fold(a, |a, &opcode| self.plain(opcode, &[a]))
    }

    /// A `Bool` in lanes of another type's size.
    fn mask(&mut self, test: Input, dtype: DType) -> Input {
        match dtype.size() {
            2 => self.plain(XTN_32_TO_16, &[test]),
            8 => self.plain(SXTL_32_TO_64, &[test]),
            _ => test,
        }
    }

    pub fn select(&mut self, dtype: DType, test: Input, [then, otherwise]: [Input; 2]) -> Input {
        let mask = self.mask(test, dtype);
        match [then, otherwise].map(|choice| self.constant_of(choice)) {
            [_, Some(0)] => self.plain(AND, &[then, mask]),
            [Some(0), _] => self.plain(BIC, &[otherwise, mask]),
            _ => self.own(Instruction::Select, &[mask, then, otherwise]),
        }
    }

    pub fn unary(&mut self, function: Unary, dtype: DType, a: Input) -> Input {
        let float = |opcode: Opcode| sized(dtype, opcode, opcode);
        let opcode = match function {
            Unary::Not => NOT,
            Unary::Neg => sized(dtype, FNEG, NEG),
            Unary::Abs => sized(dtype, FABS, ABS),
            Unary::Sqrt => float(FSQRT),
            Unary::Round => float(FRINTN),
            Unary::Floor => float(FRINTM),
            Unary::Ceil => float(FRINTP),
            Unary::Trunc => float(FRINTZ),
            // In `F32` the rest have been expanded.
            _ => return self.own(Instruction::Call(Function::Unary(function), dtype), &[a]),
        };
        self.plain(opcode, &[a])
    }

    pub fn binary(&mut self, function: Binary, dtype: DType, a: Input, b: Input) -> Input {
        let mut compare = |float: Opcode, integer: Opcode| {
            let mask = self.plain(sized(dtype, float, integer), &[b, a]);
            if dtype.size() == 8 { self.plain(XTN_64_TO_32, &[mask]) } else { mask }
        };
        match function {
            Binary::Eq => compare(FCMEQ, CMEQ),
            Binary::Lt => compare(FCMGT, CMGT),
            Binary::Le => compare(FCMGE, CMGE),
            Binary::Ne => {
                let equal = compare(FCMEQ, CMEQ);
                self.plain(NOT, &[equal])
            }
            Binary::ShiftLeft | Binary::ShiftRight => self.shift(function == Binary::ShiftLeft, dtype, a, b),
            Binary::Rem if dtype.is_integer() => {
                let quotient = self.binary(Binary::Div, dtype, a, b);
                let multiple = self.binary(Binary::Mul, dtype, quotient, b);
                let rest = self.binary(Binary::Sub, dtype, a, multiple);
                let divides = self.plain(sized(dtype, CMTST, CMTST), &[b, b]);
                self.plain(AND, &[rest, divides])
            }
            _ => self.own(arithmetic(function, dtype), &[a, b]),
        }
    }

    fn shift(&mut self, is_left: bool, dtype: DType, a: Input, count: Input) -> Input {
        let bits = 8 * dtype.size() as u32;
        match self.constant_of(count).map(|count| count as u32 % bits) {
            Some(0) => a,
            Some(count) => self.plain(if is_left { shl(bits, count) } else { ushr(bits, count) }, &[a]),
            None => {
                let most = self.constant(dtype, Scalar::Int(i64::from(bits) - 1));
                let count = self.plain(AND, &[count, most]);
                let count = if is_left { count } else { self.unary(Unary::Neg, dtype, count) };
                self.plain(sized(dtype, USHL, USHL), &[a, count])
            }
        }
    }

    /// To the nearest, with ties to even. A NaN becomes all ones, since the carry could make a number of it.
    fn round_to_bf16(&mut self, a: Input) -> Input {
        let [last_kept, below_half] = [1 << 16, 0x7fff].map(|bits| self.word(bits));
        let sources = [self.plain(ADD, &[a, below_half]), self.plain(CMTST, &[a, last_kept])];
        let sources = [self.plain(SUB, &sources), self.plain(FCMEQ, &[a, a])];
        let rounded = self.plain(ORN, &sources);
        self.plain(SHRN_32_TO_16, &[rounded])
    }

    pub fn cast(&mut self, from: DType, to: DType, a: Input) -> Input {
        let opcodes: &[Opcode] = match (from, to) {
            _ if from == to => &[],
            (Bool, _) => {
                let sources = [self.mask(a, to), self.constant(to, Scalar::Int(1))];
                return self.plain(AND, &sources);
            }
            (F16 | BF16, _) => {
                let wide = self.plain(if from == F16 { FCVTL_16_TO_32 } else { SHLL_16_TO_32 }, &[a]);
                return self.cast(F32, to, wide);
            }
            (_, Bool) => {
                let zero = self.word(0);
                return self.binary(Binary::Ne, from, a, zero);
            }
            (F32, F16) => &[FCVTN_32_TO_16],
            (F32, BF16) if is_aarch64_feature_detected!("bf16") => &[BFCVTN],
            (F32, BF16) => return self.round_to_bf16(a),
            // By way of `F32` it would round twice.
            (_, F16 | BF16) => return self.own(Instruction::Call(Function::Cast(to), from), &[a]),
            (F32, F64) => &[FCVTL_32_TO_64],
            (F32, I32) => &[FCVTZS],
            (F32, _) => &[FCVTL_32_TO_64, FCVTZS | LANES_OF_64],
            (F64, F32) => &[FCVTN_64_TO_32],
            (F64, I32) => &[FCVTZS | LANES_OF_64, SQXTN_64_TO_32],
            (F64, _) => &[FCVTZS | LANES_OF_64],
            (I32, F32) => &[SCVTF],
            (I32, F64) => &[SXTL_32_TO_64, SCVTF | LANES_OF_64],
            (I32, _) => &[SXTL_32_TO_64],
            (I64, F32) => return self.own(Instruction::LongToFloat, &[a]),
            (I64, F64) => &[SCVTF | LANES_OF_64],
            (I64, _) => &[XTN_64_TO_32],
        };
        self.chain(opcodes, a)
    }
}
