//! Picks the instructions that compute.
//!
//! Every lane has 32 bits. A half float is its own 16 with zeros above, until it is cast.

use anfora_core::DType::{self, BF16, Bool, F16, F32, I32};
use anfora_core::{Binary, Scalar, Unary};

use super::assemble::*;
use crate::sweep::jit::select::{Fixed, Input, InstructionKind, Selector};

pub const SIGN: u32 = 1 << 31;

#[derive(Clone, Copy)]
pub enum Instruction {
    /// An instruction, and its immediate.
    Plain(Opcode, Option<i32>),
    Select,
    /// From `F16` to `F32`, and back.
    WidenF16,
    NarrowF16,
    /// Words of this operand that are evenly spaced. The source has their offsets.
    LoadApart(usize),
    /// Words at the source's offsets from the first lane's address.
    Gather(usize),
    /// Half floats or bytes, at the source's offsets from their own lanes' addresses.
    GatherNarrow(usize, DType),
}

/// For floats, `MAX` and `MIN` give their second source if either is NaN.
pub fn arithmetic(function: Binary, dtype: DType) -> Option<Opcode> {
    let (float, integer) = match function {
        Binary::Add => (ADD, INT_ADD),
        Binary::Sub => (SUB, INT_SUB),
        Binary::Mul => (MUL, INT_MUL),
        Binary::Max => (MAX, INT_MAX),
        Binary::Min => (MIN, INT_MIN),
        Binary::Div if dtype == F32 => return Some(DIV),
        Binary::And => return Some(AND),
        Binary::Or => return Some(OR),
        Binary::Xor => return Some(XOR),
        _ => return None,
    };
    Some(if dtype == F32 { float } else { integer })
}

impl Selector<'_, Assembler> {
    pub fn plain(&mut self, opcode: Opcode, sources: &[Input]) -> Input {
        self.own(Instruction::Plain(opcode, None), sources)
    }

    pub fn with(&mut self, opcode: Opcode, a: Input, bits: u32) -> Input {
        let constant = self.word(bits);
        self.plain(opcode, &[a, constant])
    }

    pub fn shift(&mut self, opcode: Opcode, a: Input, count: i32) -> Input {
        self.own(Instruction::Plain(opcode, Some(count)), &[a])
    }

    pub fn compare(&mut self, predicate: i32, a: Input, b: Input) -> Input {
        self.own(Instruction::Plain(COMPARE, Some(predicate)), &[a, b])
    }

    pub fn load_apart(&mut self, operand: usize, dtype: DType) -> Input {
        if dtype.size() < 4 {
            return self.step(InstructionKind::Load(operand, None, dtype), &[]);
        }
        let ramp = self.fixed(Fixed::Ramp(operand, 2));
        self.own(Instruction::LoadApart(operand), &[ramp])
    }

    pub fn gather(&mut self, operand: usize, dtype: DType, offsets: Input) -> Option<Input> {
        if dtype.size() < 4 {
            let loaded = self.own(Instruction::GatherNarrow(operand, dtype), &[offsets]);
            return if dtype == Bool { self.truth(loaded) } else { Some(loaded) };
        }
        let ramp = self.fixed(Fixed::Ramp(operand, 2));
        let offsets = self.plain(INT_ADD, &[offsets, ramp]);
        Some(self.own(Instruction::Gather(operand), &[offsets]))
    }

    pub fn select(&mut self, test: Input, [then, otherwise]: [Input; 2]) -> Input {
        match [then, otherwise].map(|choice| self.constant_of(choice)) {
            [_, Some(0)] => self.plain(AND, &[test, then]),
            [Some(0), _] => self.plain(AND_NOT, &[test, otherwise]),
            _ => self.own(Instruction::Select, &[test, then, otherwise]),
        }
    }

    pub fn unary(&mut self, function: Unary, dtype: DType, a: Input) -> Option<Input> {
        // Bit 3 keeps the instruction from signalling that it rounded.
        let round = |mode: i32| Instruction::Plain(ROUND, Some(mode | 8));
        Some(match (function, dtype) {
            (Unary::Neg, F32) => self.with(XOR, a, SIGN),
            (Unary::Abs, F32) => self.with(AND, a, !SIGN),
            (Unary::Neg, _) => {
                let zero = self.word(0);
                self.plain(INT_SUB, &[zero, a])
            }
            (Unary::Abs, _) => self.plain(INT_ABS, &[a]),
            (Unary::Not, _) => self.with(XOR, a, !0),
            (Unary::Sqrt, _) => self.plain(SQRT, &[a]),
            (Unary::Round, _) => self.own(round(0), &[a]),
            (Unary::Floor, _) => self.own(round(1), &[a]),
            (Unary::Ceil, _) => self.own(round(2), &[a]),
            (Unary::Trunc, _) => self.own(round(3), &[a]),
            _ => return None,
        })
    }

    pub fn binary(&mut self, function: Binary, dtype: DType, a: Input, b: Input) -> Option<Input> {
        use Binary::*;
        // Only the second source can be read straight from memory.
        let (a, b) = if function.is_commutative() && matches!(a, Input::Fixed(_)) { (b, a) } else { (a, b) };
        let is_number = |bits: u64| !f32::from_bits(bits as u32).is_nan();
        Some(match (function, dtype) {
            (Eq, F32) => self.compare(predicate::EQUAL, a, b),
            (Ne, F32) => self.compare(predicate::UNEQUAL, a, b),
            (Lt, F32) => self.compare(predicate::LESS, a, b),
            (Le, F32) => self.compare(predicate::AT_MOST, a, b),
            (Eq, _) => self.plain(INT_EQUAL, &[a, b]),
            (Lt, _) => self.plain(INT_GREATER, &[b, a]),
            (Ne | Le, _) => {
                let opposite = self.plain(if function == Ne { INT_EQUAL } else { INT_GREATER }, &[a, b]);
                self.with(XOR, opposite, !0)
            }
            (ShiftLeft | ShiftRight, _) => {
                let [by_constant, by_lane] = match function {
                    ShiftLeft => [SHIFT_LEFT, SHIFT_EACH_LEFT],
                    _ => [SHIFT_RIGHT, SHIFT_EACH_RIGHT],
                };
                if let Some(count) = self.constant_of(b) {
                    return Some(self.shift(by_constant, a, count as i32 & 31));
                }
                let count = self.with(AND, b, 31);
                self.plain(by_lane, &[a, count])
            }
            (Max | Min, F32) if self.constant_of(b).is_some_and(is_number) => {
                self.plain(arithmetic(function, dtype)?, &[b, a])
            }
            (Max | Min, F32) => {
                // All ones is a NaN.
                let sources = [
                    self.plain(arithmetic(function, dtype)?, &[a, b]),
                    self.compare(predicate::UNORDERED, a, b),
                ];
                self.plain(OR, &sources)
            }
            _ => self.plain(arithmetic(function, dtype)?, &[a, b]),
        })
    }

    pub fn cast(&mut self, from: DType, to: DType, a: Input) -> Option<Input> {
        Some(match (from, to) {
            (Bool, _) => {
                let one = self.constant(to, Scalar::Int(1));
                self.plain(AND, &[a, one])
            }
            (F16 | BF16, _) => {
                let wide =
                    if from == F16 { self.own(Instruction::WidenF16, &[a]) } else { self.widen_bf16(a) };
                return if to == F32 { Some(wide) } else { self.cast(F32, to, wide) };
            }
            // By way of `F32` it would round twice.
            (I32, F16 | BF16) => return None,
            (_, F16) => self.own(Instruction::NarrowF16, &[a]),
            (_, BF16) => self.round_to_bf16(a),
            (_, Bool) => {
                let zero = self.word(0);
                self.binary(Binary::Ne, from, a, zero)?
            }
            (I32, _) => self.plain(TO_FLOAT, &[a]),
            _ => {
                // The instruction gives `i32::MIN` for all that does not fit.
                let limit = self.word(2f32.powi(31).to_bits());
                let sources = [self.plain(TO_INT, &[a]), self.compare(predicate::AT_MOST, limit, a)];
                let sources = [self.plain(XOR, &sources), self.compare(predicate::EQUAL, a, a)];
                self.plain(AND, &sources)
            }
        })
    }
}
