//! Casts between `f32` and `bf16`, in as few instructions as the value's history allows.
//!
//! `VCVTNEPS2BF16` is of no use here, as it takes subnormal numbers for zeros.

use super::assemble::*;
use super::select::{Instruction, SIGN};
use crate::sweep::jit::select::{Fixed, Input, InstructionKind, Selector};

const HIGH_HALF: u32 = 0xffff_0000;

/// What is known of the low 16 bits of a float, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LowHalf {
    Unknown,
    /// Arithmetic makes such NaNs, and hands on those that it gets.
    ZeroIfNan,
    Zero,
}

impl Selector<'_, Assembler> {
    fn low_half(&self, value: Input) -> LowHalf {
        let of = |value: Input, known: &[LowHalf]| match (value, self.constant_of(value)) {
            (Input::Step(at), _) => known[at],
            (_, Some(bits)) if bits as u16 == 0 => LowHalf::Zero,
            (_, Some(bits)) if !f32::from_bits(bits as u32).is_nan() => LowHalf::ZeroIfNan,
            _ => LowHalf::Unknown,
        };
        let mut known = Vec::with_capacity(self.steps().len());
        for step in self.steps() {
            let source = |at: usize| of(step.sources[at], &known);
            let least = |from: usize| (from..step.sources.len()).map(source).fold(LowHalf::Zero, Ord::min);
            known.push(match step.kind {
                InstructionKind::Own(Instruction::Plain(opcode, count)) => match opcode {
                    SHIFT_LEFT if count >= Some(16) => LowHalf::Zero,
                    // Clearing bits makes no NaN of a number.
                    AND => source(0).max(source(1)),
                    AND_NOT => source(1),
                    XOR if self.constant_of(step.sources[1]).is_some_and(|it| it as u32 == SIGN) => source(0),
                    MAX | MIN => least(0),
                    ADD | SUB | MUL | DIV | SQRT => least(0).min(LowHalf::ZeroIfNan),
                    _ => LowHalf::Unknown,
                },
                InstructionKind::Own(Instruction::Select) => least(1),
                InstructionKind::Fused(_) => least(0).min(LowHalf::ZeroIfNan),
                _ => LowHalf::Unknown,
            });
        }
        of(value, &known)
    }

    /// To the nearest, with ties to even.
    pub fn round_to_bf16(&mut self, mut a: Input) -> Input {
        let low_half = self.low_half(a);
        if low_half < LowHalf::Zero {
            // What is added depends on the last bit that stays.
            let sources = [self.fixed(Fixed::Bits(0x8000 << 32 | 0x7fff)), self.shift(SHIFT_RIGHT, a, 16)];
            let (exact, increment) = (a, self.plain(LOOK_UP, &sources));
            a = self.plain(INT_ADD, &[exact, increment]);
            if low_half == LowHalf::Unknown {
                // The carry could make a number of a NaN. All ones is a NaN.
                let is_nan = self.compare(predicate::UNORDERED, exact, exact);
                a = self.plain(OR, &[a, is_nan]);
            }
        }
        self.shift(SHIFT_RIGHT, a, 16)
    }

    pub fn widen_bf16(&mut self, a: Input) -> Input {
        if let Input::Step(at) = a
            && let step = &self.steps()[at]
            && let InstructionKind::Own(Instruction::Plain(SHIFT_RIGHT, Some(16))) = step.kind
        {
            let wide = step.sources[0];
            return if self.low_half(wide) == LowHalf::Zero { wide } else { self.with(AND, wide, HIGH_HALF) };
        }
        self.shift(SHIFT_LEFT, a, 16)
    }
}
