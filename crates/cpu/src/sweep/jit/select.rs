//! Picks the vector instructions for one vector of a sweep's points.
//!
//! Every lane has 32 bits. A half float is its own 16 with zeros above, until it is cast.

use anfora_core::DType::{self, BF16, Bool, F16, F32, I32};
use anfora_core::{Binary, Reduction, Scalar, Unary};

use super::assemble::*;
use crate::sweep::{Id, Libm, Signs, Spacing, Store, Sweep, SweepNode, SweepOp};

/// A vector that stays the same along a row: a constant, or one made from the operand at this position.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fixed {
    Bits(u32),
    Word(usize),
    Short(usize),
    Truth(usize),
    /// An index that does not move along the row.
    Address(usize),
    /// Each lane's distance from the first, shifted right this far.
    Ramp(usize, i32),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InstructionInput {
    /// A position in [`LoopBody::fixed`].
    Fixed(usize),
    /// The result of a step.
    Step(usize),
}

/// What a vector instruction does. Loads and stores name their operand by its position in the sweep.
#[derive(Clone, Copy)]
pub enum InstructionKind {
    /// An instruction, and its immediate.
    Plain(Opcode, Option<i32>),
    Select,
    Fused(Signs),
    Fallback(Libm),
    /// Adjacent words, moved on by the word that a second operand, if any, has for this row.
    Load(usize, Option<usize>),
    /// Elements of this type, which is narrower than a word, with zeros above. They may be moved on likewise.
    LoadNarrow(usize, Option<usize>, DType),
    /// From `F16` to `F32`, and back.
    WidenF16,
    NarrowF16,
    /// Words that are evenly spaced. The source has their offsets.
    LoadApart(usize),
    /// Words at the source's offsets from the first lane's address.
    Gather(usize),
    /// The first lane's address, in every lane.
    Address(usize),
    Store(usize, DType),
    /// Adds the source, or the product of two, to the total at this position of [`LoopBody::totals`].
    Accumulate(usize),
}

pub struct VectorInstruction {
    pub kind: InstructionKind,
    pub sources: Vec<InstructionInput>,
}

impl VectorInstruction {
    pub fn has_result(&self) -> bool {
        !matches!(self.kind, InstructionKind::Store(..) | InstructionKind::Accumulate(_))
    }
}

/// A reduction along the lanes.
pub struct Total {
    pub operand: usize,
    pub opcode: Opcode,
    pub identity: u32,
}

#[derive(Default)]
pub struct LoopBody {
    pub fixed: Vec<Fixed>,
    pub steps: Vec<VectorInstruction>,
    pub totals: Vec<Total>,
}

/// The instructions for a sweep, if there are any for all that it does.
pub fn body(sweep: &Sweep) -> Option<LoopBody> {
    if sweep.operands.contains(&Spacing::Far) || sweep.body.iter().any(|node| node.dtype.size() > 4) {
        return None;
    }
    let mut selector = Selector { sweep, body: LoopBody::default(), sources: vec![None; sweep.body.len()] };
    let reads_lanes = |node: &SweepNode| match node.op {
        SweepOp::Load(operand) => sweep.operands[operand] != Spacing::Same,
        op => matches!(op, SweepOp::Gather(..) | SweepOp::Byte(_)),
    };
    let mut loads: Vec<_> = (0..sweep.body.len()).filter(|&id| reads_lanes(&sweep.body[id])).collect();
    // To spare registers, leaves wait for their first use and stores come as early as they may.
    let mut stores = sweep.stores.clone();
    let summed: Vec<_> =
        stores.iter().filter(|store| sweep.is_sum_of_products(store)).map(|store| store.value).collect();
    let (leaves, inner): (Vec<_>, Vec<_>) =
        (0..sweep.body.len()).partition(|&id| sweep.body[id].op.is_leaf());
    let stored_leaves = leaves.into_iter().filter(|&id| sweep.stores.iter().any(|store| store.value == id));
    for id in stored_leaves.chain(inner) {
        if summed.contains(&id) {
            let factors =
                sweep.body[id].op.inputs().map(|input| selector.source(input)).collect::<Option<Vec<_>>>()?;
            let store = stores.extract_if(.., |store| store.value == id).next()?;
            selector.add_product(store.operand, factors[0], factors[1]);
        } else {
            selector.source(id)?;
        }
        loads.retain(|&load| selector.sources[load].is_none());
        let is_ready = |store: &mut Store| {
            selector.sources[store.value].is_some() && (loads.is_empty() || store.combine.is_some())
        };
        for store in stores.extract_if(.., is_ready).collect::<Vec<_>>() {
            selector.store(store)?;
        }
    }
    Some(selector.body)
}

impl Sweep {
    /// Whether a store sums a product that nothing else uses.
    fn is_sum_of_products(&self, store: &Store) -> bool {
        let uses = self
            .body
            .iter()
            .flat_map(|node| node.op.inputs())
            .chain(self.stores.iter().map(|store| store.value));
        matches!(self.body[store.value], SweepNode { op: SweepOp::Binary(Binary::Mul, ..), dtype: F32 })
            && store.combine == Some(Reduction::Sum)
            && uses.filter(|&id| id == store.value).count() == 1
    }
}

fn bits(dtype: DType, value: Scalar) -> u32 {
    match dtype {
        F32 => (value.as_f64() as f32).to_bits(),
        F16 | BF16 => {
            let mut bytes = [0; 4];
            value.write(dtype, &mut bytes[..2]);
            u32::from_le_bytes(bytes)
        }
        Bool => u32::from(value.is_true()).wrapping_neg(),
        _ => value.as_i64() as u32,
    }
}

/// For floats, `MAX` and `MIN` give their second source if either is NaN.
fn arithmetic(function: Binary, dtype: DType) -> Option<Opcode> {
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

struct Selector<'s> {
    sweep: &'s Sweep,
    body: LoopBody,
    sources: Vec<Option<InstructionInput>>,
}

impl Selector<'_> {
    fn fixed(&mut self, fixed: Fixed) -> InstructionInput {
        InstructionInput::Fixed(self.body.fixed.iter().position(|&known| known == fixed).unwrap_or_else(
            || {
                self.body.fixed.push(fixed);
                self.body.fixed.len() - 1
            },
        ))
    }

    fn constant_of(&self, source: InstructionInput) -> Option<u32> {
        let InstructionInput::Fixed(at) = source else { return None };
        if let Fixed::Bits(bits) = self.body.fixed[at] { Some(bits) } else { None }
    }

    fn step(&mut self, kind: InstructionKind, sources: &[InstructionInput]) -> InstructionInput {
        self.body.steps.push(VectorInstruction { kind, sources: sources.to_vec() });
        InstructionInput::Step(self.body.steps.len() - 1)
    }

    fn plain(&mut self, opcode: Opcode, sources: &[InstructionInput]) -> InstructionInput {
        self.step(InstructionKind::Plain(opcode, None), sources)
    }

    fn with(&mut self, opcode: Opcode, a: InstructionInput, bits: u32) -> InstructionInput {
        let constant = self.fixed(Fixed::Bits(bits));
        self.plain(opcode, &[a, constant])
    }

    fn compare(&mut self, predicate: i32, a: InstructionInput, b: InstructionInput) -> InstructionInput {
        self.step(InstructionKind::Plain(COMPARE, Some(predicate)), &[a, b])
    }

    fn source(&mut self, id: Id) -> Option<InstructionInput> {
        if self.sources[id].is_none() {
            self.sources[id] = Some(self.node(self.sweep.body[id])?);
        }
        self.sources[id]
    }

    fn node(&mut self, SweepNode { op, dtype }: SweepNode) -> Option<InstructionInput> {
        let Sweep { body, operands, .. } = self.sweep;
        if let SweepOp::Gather(operand, offset) = op
            && let SweepOp::Load(offsets) = body[offset].op
            && (operands[operand], operands[offsets]) == (Spacing::Adjacent, Spacing::Same)
            && dtype != Bool
        {
            let kind = if dtype.is_half() {
                InstructionKind::LoadNarrow(operand, Some(offsets), dtype)
            } else {
                InstructionKind::Load(operand, Some(offsets))
            };
            return Some(self.step(kind, &[]));
        }
        let inputs = op.inputs().map(|input| self.source(input)).collect::<Option<Vec<_>>>()?;
        Some(match op {
            SweepOp::Const(value) => self.fixed(Fixed::Bits(bits(dtype, value))),
            SweepOp::Index(operand) if operands[operand] == Spacing::Same => {
                self.fixed(Fixed::Address(operand))
            }
            SweepOp::Index(operand) => {
                let sources =
                    [self.step(InstructionKind::Address(operand), &[]), self.fixed(Fixed::Ramp(operand, 0))];
                self.plain(INT_ADD, &sources)
            }
            SweepOp::Load(operand) => self.load(operand, dtype),
            SweepOp::Byte(operand) => self.step(InstructionKind::LoadNarrow(operand, None, Bool), &[]),
            SweepOp::Gather(operand, _) if dtype.size() == 4 => {
                let ramp = self.fixed(Fixed::Ramp(operand, 2));
                let offsets = self.plain(INT_ADD, &[inputs[0], ramp]);
                self.step(InstructionKind::Gather(operand), &[offsets])
            }
            SweepOp::Unary(function, _) => self.unary(function, dtype, inputs[0])?,
            SweepOp::Binary(function, a, _) => self.binary(function, body[a].dtype, inputs[0], inputs[1])?,
            SweepOp::Fused(signs, ..) => self.step(InstructionKind::Fused(signs), &inputs),
            SweepOp::Fallback(function, ..) => self.step(InstructionKind::Fallback(function), &inputs),
            SweepOp::Select(..) if self.constant_of(inputs[2]) == Some(0) => self.plain(AND, &inputs[..2]),
            SweepOp::Select(..) if self.constant_of(inputs[1]) == Some(0) => {
                self.plain(AND_NOT, &[inputs[0], inputs[2]])
            }
            SweepOp::Select(..) => self.step(InstructionKind::Select, &inputs),
            SweepOp::Cast(a) => self.cast(body[a].dtype, dtype, inputs[0])?,
            SweepOp::Reinterpret(_) => inputs[0],
            SweepOp::Gather(..) | SweepOp::ReduceRow(..) => return None,
        })
    }

    fn load(&mut self, operand: usize, dtype: DType) -> InstructionInput {
        match (self.sweep.operands[operand], dtype) {
            (Spacing::Same, Bool) => self.fixed(Fixed::Truth(operand)),
            (Spacing::Same, F16 | BF16) => self.fixed(Fixed::Short(operand)),
            (_, F16 | BF16) => self.step(InstructionKind::LoadNarrow(operand, None, dtype), &[]),
            (Spacing::Same, _) => self.fixed(Fixed::Word(operand)),
            (_, Bool) => {
                let bytes = self.step(InstructionKind::LoadNarrow(operand, None, Bool), &[]);
                self.with(INT_GREATER, bytes, 0)
            }
            (Spacing::Adjacent, _) => self.step(InstructionKind::Load(operand, None), &[]),
            _ => {
                let ramp = self.fixed(Fixed::Ramp(operand, 2));
                self.step(InstructionKind::LoadApart(operand), &[ramp])
            }
        }
    }

    fn store(&mut self, Store { operand, value, combine }: Store) -> Option<()> {
        let (dtype, mut value) = (self.sweep.body[value].dtype, self.source(value)?);
        match combine {
            Some(reduction) if self.sweep.operands[operand] == Spacing::Same => {
                return self.accumulate(operand, reduction, dtype, value);
            }
            Some(reduction) => {
                let old = self.load(operand, dtype);
                value = self.binary(reduction.combiner(), dtype, value, old)?;
            }
            None if dtype == Bool => value = self.with(AND, value, 1),
            None => {}
        }
        self.step(InstructionKind::Store(operand, dtype), &[value]);
        Some(())
    }

    fn add_product(&mut self, operand: usize, a: InstructionInput, b: InstructionInput) {
        if self.sweep.operands[operand] == Spacing::Same {
            self.step(InstructionKind::Accumulate(self.body.totals.len()), &[a, b]);
            self.body.totals.push(Total { operand, opcode: ADD, identity: 0 });
        } else {
            let old = self.load(operand, F32);
            let new = self.step(InstructionKind::Fused(Signs::Add), &[a, b, old]);
            self.step(InstructionKind::Store(operand, F32), &[new]);
        }
    }

    fn accumulate(
        &mut self,
        operand: usize,
        reduction: Reduction,
        dtype: DType,
        value: InstructionInput,
    ) -> Option<()> {
        let opcode = arithmetic(reduction.combiner(), dtype)?;
        self.step(InstructionKind::Accumulate(self.body.totals.len()), &[value]);
        self.body.totals.push(Total { operand, opcode, identity: bits(dtype, reduction.identity(dtype)) });
        Some(())
    }

    fn unary(&mut self, function: Unary, dtype: DType, a: InstructionInput) -> Option<InstructionInput> {
        const SIGN: u32 = 1 << 31;
        // Bit 3 keeps the instruction from signalling that it rounded.
        let round = |mode: i32| InstructionKind::Plain(ROUND, Some(mode | 8));
        Some(match (function, dtype) {
            (Unary::Neg, F32) => self.with(XOR, a, SIGN),
            (Unary::Abs, F32) => self.with(AND, a, !SIGN),
            (Unary::Neg, _) => {
                let zero = self.fixed(Fixed::Bits(0));
                self.plain(INT_SUB, &[zero, a])
            }
            (Unary::Abs, _) => self.plain(INT_ABS, &[a]),
            (Unary::Not, _) => self.with(XOR, a, !0),
            (Unary::Sqrt, _) => self.plain(SQRT, &[a]),
            (Unary::Round, _) => self.step(round(0), &[a]),
            (Unary::Floor, _) => self.step(round(1), &[a]),
            (Unary::Ceil, _) => self.step(round(2), &[a]),
            (Unary::Trunc, _) => self.step(round(3), &[a]),
            _ => return None,
        })
    }

    fn binary(
        &mut self,
        function: Binary,
        dtype: DType,
        a: InstructionInput,
        b: InstructionInput,
    ) -> Option<InstructionInput> {
        use Binary::*;
        // Only the second source can be read straight from memory.
        let (a, b) = if function.is_commutative() && matches!(a, InstructionInput::Fixed(_)) {
            (b, a)
        } else {
            (a, b)
        };
        let is_number = |bits: u32| !f32::from_bits(bits).is_nan();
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
                let count = match self.constant_of(b) {
                    Some(count) => self.fixed(Fixed::Bits(count % 32)),
                    None => self.with(AND, b, 31),
                };
                self.plain(if function == ShiftLeft { SHIFT_LEFT } else { SHIFT_RIGHT }, &[a, count])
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

    /// To the nearest, with ties to even. A NaN becomes all ones, since the carry could make a number of it.
    fn round_to_bf16(&mut self, a: InstructionInput) -> InstructionInput {
        let upper = self.with(SHIFT_RIGHT, a, 16);
        let sources = [self.with(AND, upper, 1), self.with(INT_ADD, a, 0x7fff)];
        let sources = [self.plain(INT_ADD, &sources), self.compare(predicate::UNORDERED, a, a)];
        let rounded = self.plain(OR, &sources);
        self.with(SHIFT_RIGHT, rounded, 16)
    }

    fn cast(&mut self, from: DType, to: DType, a: InstructionInput) -> Option<InstructionInput> {
        Some(match (from, to) {
            (Bool, _) => self.with(AND, a, bits(to, Scalar::Int(1))),
            (F16 | BF16, _) => {
                let wide = if from == F16 {
                    self.step(InstructionKind::WidenF16, &[a])
                } else {
                    self.with(SHIFT_LEFT, a, 16)
                };
                return if to == F32 { Some(wide) } else { self.cast(F32, to, wide) };
            }
            // By way of `F32` it would round twice.
            (I32, F16 | BF16) => return None,
            (_, F16) => self.step(InstructionKind::NarrowF16, &[a]),
            (_, BF16) => self.round_to_bf16(a),
            (_, Bool) => {
                let zero = self.fixed(Fixed::Bits(0));
                self.binary(Binary::Ne, from, a, zero)?
            }
            (I32, _) => self.plain(TO_FLOAT, &[a]),
            _ => {
                // The instruction gives `i32::MIN` for all that does not fit.
                let limit = self.fixed(Fixed::Bits(2f32.powi(31).to_bits()));
                let sources = [self.plain(TO_INT, &[a]), self.compare(predicate::AT_MOST, limit, a)];
                let sources = [self.plain(XOR, &sources), self.compare(predicate::EQUAL, a, a)];
                self.plain(AND, &sources)
            }
        })
    }
}
