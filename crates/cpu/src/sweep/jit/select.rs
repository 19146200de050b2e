//! Picks the vector instructions for one vector of a sweep's points. The machine picks those that compute.

use anfora_core::DType::{self, Bool, F32, I32};
use anfora_core::{Binary, Reduction, Scalar};

use super::Machine;
use crate::sweep::{Id, Libm, Signs, Spacing, Store, Sweep, SweepNode, SweepOp};

/// A vector that stays the same along a row: a constant, or one made from the operand at this position.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fixed {
    /// These eight bytes, over and over.
    Bits(u64),
    Element(usize, DType),
    /// An index that does not move along the row.
    Address(usize),
    /// Each lane's distance from the first, shifted right this far.
    Ramp(usize, i32),
}

impl Fixed {
    pub fn changes_with_the_row(self, sweep: &Sweep) -> bool {
        matches!(self, Self::Element(operand, _) | Self::Address(operand) if !sweep.is_still[operand])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Input {
    /// A position in [`LoopBody::fixed`].
    Fixed(usize),
    /// The result of a step.
    Step(usize),
}

/// What a vector instruction does. Loads and stores name their operand by its position in the sweep.
#[derive(Clone, Copy)]
pub enum InstructionKind<Own> {
    Own(Own),
    Fused(Signs),
    Fallback(Libm),
    /// Elements of this type, moved on by the `I32` that a second operand, if any, has for this row.
    /// A `Bool` is still its byte, with zeros above.
    Load(usize, Option<usize>, DType),
    /// The first lane's address, in every lane.
    Address(usize),
    Store(usize, DType),
    /// Adds the source, or the product of two, to the total at this position of [`LoopBody::totals`].
    Accumulate(usize),
}

pub struct VectorInstruction<Own> {
    pub kind: InstructionKind<Own>,
    pub sources: Vec<Input>,
}

impl<Own> VectorInstruction<Own> {
    pub fn has_result(&self) -> bool {
        !matches!(self.kind, InstructionKind::Store(..) | InstructionKind::Accumulate(_))
    }
}

/// A reduction along the lanes.
pub struct Total {
    pub operand: usize,
    pub function: Binary,
    pub dtype: DType,
    pub identity: u64,
}

pub struct LoopBody<M: Machine> {
    pub fixed: Vec<Fixed>,
    pub steps: Vec<VectorInstruction<M::Instruction>>,
    pub totals: Vec<Total>,
}

/// The instructions for a sweep, if there are any for all that it does.
pub fn body<M: Machine>(sweep: &Sweep) -> Option<LoopBody<M>> {
    if !M::takes(sweep) {
        return None;
    }
    let body = LoopBody { fixed: Vec::new(), steps: Vec::new(), totals: Vec::new() };
    let mut selector = Selector { sweep, body, sources: vec![None; sweep.body.len()] };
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
            selector.add_product(store.operand, factors[0], factors[1])?;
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
    selector.body.drop_unused_steps();
    Some(selector.body)
}

impl<M: Machine> LoopBody<M> {
    /// A machine may look through a step to its sources.
    fn drop_unused_steps(&mut self) {
        let mut is_used: Vec<_> = self.steps.iter().map(|step| !step.has_result()).collect();
        for (at, step) in self.steps.iter().enumerate().rev() {
            for source in &step.sources {
                if let &Input::Step(source) = source {
                    is_used[source] |= is_used[at];
                }
            }
        }
        let mut positions = Vec::with_capacity(is_used.len());
        for (mut step, is_used) in std::mem::take(&mut self.steps).into_iter().zip(is_used) {
            positions.push(self.steps.len());
            for source in &mut step.sources {
                if let Input::Step(source) = source {
                    *source = positions[*source];
                }
            }
            self.steps.extend(is_used.then_some(step));
        }
    }
}

impl Sweep {
    /// The operands that have pointers of their own, those that gain most from a register first.
    pub(super) fn leaders(&self) -> Vec<usize> {
        let leads = |&operand: &usize| self.followers.iter().all(|follower| follower.operand != operand);
        let mut leaders: Vec<_> = (0..self.operands.len()).filter(leads).collect();
        leaders.sort_by_key(|&operand| (self.operands[operand] == Spacing::Same, self.is_still[operand]));
        leaders
    }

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

/// Eight bytes of a vector that has a value in every lane.
fn bits<M: Machine>(dtype: DType, value: Scalar) -> u64 {
    let mut bytes = [0; 8];
    match dtype {
        Bool => bytes.fill(u8::from(value.is_true()).wrapping_neg()),
        _ => bytes
            .chunks_mut(M::lane_bytes(dtype))
            .for_each(|lane| value.write(dtype, &mut lane[..dtype.size()])),
    }
    u64::from_le_bytes(bytes)
}

pub struct Selector<'s, M: Machine> {
    sweep: &'s Sweep,
    body: LoopBody<M>,
    sources: Vec<Option<Input>>,
}

impl<M: Machine> Selector<'_, M> {
    pub fn fixed(&mut self, fixed: Fixed) -> Input {
        Input::Fixed(self.body.fixed.iter().position(|&known| known == fixed).unwrap_or_else(|| {
            self.body.fixed.push(fixed);
            self.body.fixed.len() - 1
        }))
    }

    pub fn constant(&mut self, dtype: DType, value: Scalar) -> Input {
        self.fixed(Fixed::Bits(bits::<M>(dtype, value)))
    }

    /// A constant with these bits in each lane of 32.
    pub fn word(&mut self, bits: u32) -> Input {
        self.fixed(Fixed::Bits(u64::from(bits) << 32 | u64::from(bits)))
    }

    pub fn constant_of(&self, source: Input) -> Option<u64> {
        let Input::Fixed(at) = source else { return None };
        if let Fixed::Bits(bits) = self.body.fixed[at] { Some(bits) } else { None }
    }

    #[cfg(target_arch = "x86_64")]
    pub fn steps(&self) -> &[VectorInstruction<M::Instruction>] {
        &self.body.steps
    }

    pub fn step(&mut self, kind: InstructionKind<M::Instruction>, sources: &[Input]) -> Input {
        self.body.steps.push(VectorInstruction { kind, sources: sources.to_vec() });
        Input::Step(self.body.steps.len() - 1)
    }

    pub fn own(&mut self, instruction: M::Instruction, sources: &[Input]) -> Input {
        self.step(InstructionKind::Own(instruction), sources)
    }

    fn source(&mut self, id: Id) -> Option<Input> {
        if self.sources[id].is_none() {
            self.sources[id] = Some(self.node(self.sweep.body[id])?);
        }
        self.sources[id]
    }

    fn node(&mut self, SweepNode { op, dtype }: SweepNode) -> Option<Input> {
        let Sweep { body, operands, .. } = self.sweep;
        if let SweepOp::Gather(operand, offset) = op
            && let SweepNode { op: SweepOp::Load(offsets), dtype: I32 } = body[offset]
            && (operands[operand], operands[offsets]) == (Spacing::Adjacent, Spacing::Same)
            && dtype != Bool
        {
            return Some(self.step(InstructionKind::Load(operand, Some(offsets), dtype), &[]));
        }
        let inputs = op.inputs().map(|input| self.source(input)).collect::<Option<Vec<_>>>()?;
        Some(match op {
            SweepOp::Const(value) => self.constant(dtype, value),
            SweepOp::Index(operand) if operands[operand] == Spacing::Same => {
                self.fixed(Fixed::Address(operand))
            }
            SweepOp::Index(operand) => {
                let terms =
                    [self.step(InstructionKind::Address(operand), &[]), self.fixed(Fixed::Ramp(operand, 0))];
                M::binary(self, Binary::Add, dtype, terms)?
            }
            SweepOp::Load(operand) => self.load(operand, dtype)?,
            SweepOp::Byte(operand) => self.step(InstructionKind::Load(operand, None, Bool), &[]),
            SweepOp::Gather(operand, offset) => {
                M::gather(self, operand, dtype, (inputs[0], body[offset].dtype))?
            }
            SweepOp::Unary(function, _) => M::unary(self, function, dtype, inputs[0])?,
            SweepOp::Binary(function, a, _) => {
                M::binary(self, function, body[a].dtype, [inputs[0], inputs[1]])?
            }
            SweepOp::Fused(signs, ..) => self.step(InstructionKind::Fused(signs), &inputs),
            SweepOp::Fallback(function, ..) => self.step(InstructionKind::Fallback(function), &inputs),
            SweepOp::Select(..) => M::select(self, dtype, inputs[0], [inputs[1], inputs[2]]),
            SweepOp::Cast(a) => M::cast(self, body[a].dtype, dtype, inputs[0])?,
            SweepOp::Reinterpret(_) => inputs[0],
            SweepOp::ReduceRow(..) => return None,
        })
    }

    fn load(&mut self, operand: usize, dtype: DType) -> Option<Input> {
        let loaded = match self.sweep.operands[operand] {
            Spacing::Same => return Some(self.fixed(Fixed::Element(operand, dtype))),
            Spacing::Adjacent => self.step(InstructionKind::Load(operand, None, dtype), &[]),
            Spacing::Apart | Spacing::Far => M::load_apart(self, operand, dtype),
        };
        if dtype == Bool { self.truth(loaded) } else { Some(loaded) }
    }

    /// The `Bool` lanes for loaded bytes.
    pub fn truth(&mut self, bytes: Input) -> Option<Input> {
        let zero = self.word(0);
        M::binary(self, Binary::Lt, I32, [zero, bytes])
    }

    fn store(&mut self, Store { operand, value, combine }: Store) -> Option<()> {
        let (dtype, mut value) = (self.sweep.body[value].dtype, self.source(value)?);
        match combine {
            Some(reduction) if self.sweep.operands[operand] == Spacing::Same => {
                let identity = bits::<M>(dtype, reduction.identity(dtype));
                self.accumulate(Total { operand, function: reduction.combiner(), dtype, identity }, &[value]);
                return Some(());
            }
            Some(reduction) => {
                let old = self.load(operand, dtype)?;
                value = M::binary(self, reduction.combiner(), dtype, [value, old])?;
            }
            None if dtype == Bool => value = M::cast(self, Bool, I32, value)?,
            None => {}
        }
        self.step(InstructionKind::Store(operand, dtype), &[value]);
        Some(())
    }

    fn add_product(&mut self, operand: usize, a: Input, b: Input) -> Option<()> {
        if self.sweep.operands[operand] == Spacing::Same {
            self.accumulate(Total { operand, function: Binary::Add, dtype: F32, identity: 0 }, &[a, b]);
        } else {
            let old = self.load(operand, F32)?;
            let new = self.step(InstructionKind::Fused(Signs::Add), &[a, b, old]);
            self.step(InstructionKind::Store(operand, F32), &[new]);
        }
        Some(())
    }

    fn accumulate(&mut self, total: Total, factors: &[Input]) {
        self.step(InstructionKind::Accumulate(self.body.totals.len()), factors);
        self.body.totals.push(total);
    }
}
