//! Lays out a sweep's function.
//!
//! For each row there is a loop that interleaves several vectors, so that their chains of dependent
//! instructions overlap; a loop over single vectors; and a masked tail.

use std::cmp::Reverse;
use std::ops::Range;

use iced_x86::Code::*;
use iced_x86::Register::{EAX, RAX};

use super::allocate::{Allocator, VirtualRegister, frame_slot};
use super::assemble::Arg::{Immediate, Register as R};
use super::assemble::*;
use super::fallback::Fallback;
use super::operands::{LANE, LANES, LIMIT, Operands, PLANE_STEPS, PLANES, ROWS, VectorPosition};
use super::select::{Fixed, InstructionInput, InstructionKind, LoopBody, VectorInstruction};
use crate::memory::Scratch;
use crate::sweep::{Signs, Sweep};

/// The registers that are always left for a body's own values.
const LEAST_WORKING: usize = 4;

pub struct Image {
    pub bytes: Vec<u8>,
    pub entry: usize,
    pub frame_bytes: usize,
}

pub fn function(sweep: &Sweep, body: &LoopBody, is_wide: bool) -> Image {
    let mut emitter = CodeEmitter::new(sweep, body, is_wide);
    let entry = emitter.asm.position();
    emitter.function();
    Image { bytes: emitter.asm.finish(), entry, frame_bytes: emitter.frame_with_spills.bytes() }
}

impl LoopBody {
    /// The most results that are needed at once.
    fn pressure(&self) -> usize {
        let (mut is_live, mut live, mut most) = (vec![false; self.steps.len()], 0, 0);
        for (at, step) in self.steps.iter().enumerate().rev() {
            live -= usize::from(is_live[at]);
            for source in &step.sources {
                if let InstructionInput::Step(source) = *source {
                    live += usize::from(!std::mem::replace(&mut is_live[source], true));
                }
            }
            most = most.max(live);
        }
        most
    }

    /// Whether each step's result has one use, with no store before it. Such a load can wait for that use.
    fn used_once_and_soon(&self) -> Vec<bool> {
        let (mut costs, mut after_store) = (vec![0; self.steps.len()], 0);
        for (at, step) in self.steps.iter().enumerate() {
            for source in &step.sources {
                if let InstructionInput::Step(source) = *source {
                    costs[source] += if source < after_store { 2 } else { 1 };
                }
            }
            if let InstructionKind::Store(..) = step.kind {
                after_store = at + 1;
            }
        }
        costs.into_iter().map(|cost| cost == 1).collect()
    }

    /// The fixed vectors, those that gain most from a register first.
    fn fixed_by_use(&self) -> Vec<usize> {
        let mut gains = vec![0; self.fixed.len()];
        for step in &self.steps {
            for (position, source) in step.sources.iter().enumerate() {
                if let InstructionInput::Fixed(at) = *source {
                    // A first source cannot be read straight from memory.
                    gains[at] += if position == 0 { 2 } else { 1 };
                }
            }
        }
        let mut order: Vec<_> = (0..self.fixed.len()).filter(|&at| gains[at] > 0).collect();
        order.sort_by_key(|&at| (Reverse(gains[at]), matches!(self.fixed[at], Fixed::Bits(_))));
        order
    }
}

struct CodeEmitter<'s> {
    asm: Assembler,
    body: &'s LoopBody,
    operands: Operands<'s>,
    /// The vectors that the main loop interleaves.
    copies: usize,
    /// The constant 0, 1, 2...
    lane_numbers: Arg,
    /// For each total: its identity, and an accumulator for each copy.
    totals: Vec<(Arg, Vec<Arg>)>,
    /// Where each fixed vector is kept.
    fixed: Vec<Arg>,
    working: Range<u32>,
    /// Words of the frame.
    counters: [Arg; 4],
    fallback: Option<Fallback>,
    frame: Scratch,
    frame_with_spills: Scratch,
}

impl<'s> CodeEmitter<'s> {
    fn new(sweep: &'s Sweep, body: &'s LoopBody, is_wide: bool) -> Self {
        let mut frame = Scratch::default();
        let mut asm = Assembler::new(is_wide, frame_slot(&mut frame));
        let mut working = SPARE.len() as u32..asm.registers();
        let pressure = body.pressure();
        let for_four = 4 * (pressure + body.totals.len());
        let copies = match body.steps.len() {
            // A short body is bound by its loads, so its fixed vectors should have registers.
            ..=24 if for_four + body.fixed.len() < working.len() => 4,
            // A long one is mostly a chain of dependent steps, which costs more than a few spills.
            25..600 if for_four <= working.len() + 6 => 4,
            ..600 => 2,
            _ => 1,
        };
        let mut pin = |leaving: usize| {
            (working.len() > leaving).then(|| working.next_back()).flatten().map(Arg::Vector)
        };
        let totals = body.totals.iter().map(|total| {
            let accumulators =
                (0..copies).map(|_| pin(LEAST_WORKING).unwrap_or_else(|| frame_slot(&mut frame)));
            (asm.constant(|_| total.identity), accumulators.collect())
        });
        let totals = totals.collect();
        let mut pinned = vec![None; body.fixed.len()];
        body.fixed_by_use().into_iter().for_each(|at| pinned[at] = pin(LEAST_WORKING.max(copies * pressure)));
        let fixed = body.fixed.iter().zip(pinned).map(|(fixed, register)| match (register, *fixed) {
            (Some(register), _) => register,
            (None, Fixed::Bits(bits)) => asm.constant(|_| bits),
            (None, _) => frame_slot(&mut frame),
        });
        let fixed = fixed.collect();
        let lane_numbers = asm.constant(|lane| lane as u32);
        let operands = Operands::new(sweep, &mut frame);
        let counters = std::array::from_fn(|_| frame_slot(&mut frame));
        let falls_back = body.steps.iter().any(|step| matches!(step.kind, InstructionKind::Fallback(_)));
        let fallback = falls_back.then(|| Fallback::new(&mut asm, &mut frame));
        Self {
            asm,
            body,
            operands,
            copies,
            lane_numbers,
            totals,
            fixed,
            working,
            counters,
            fallback,
            frame,
            frame_with_spills: frame,
        }
    }

    fn function(&mut self) {
        let (lanes, [rows, rows_left, planes_left, plane_steps]) = (self.asm.lanes(), self.counters);
        for (word, argument) in [(rows, ROWS), (planes_left, PLANES), (plane_steps, PLANE_STEPS)] {
            self.asm.emit(Mov_rm64_r64, &[word, R(argument)]);
        }
        self.operands.enter(&mut self.asm);
        self.asm.emit(Mov_r64_rm64, &[R(RAX), R(LANES)]);
        self.asm.emit(And_rm32_imm8, &[R(EAX), Immediate(lanes as i32 - 1)]);
        self.operands.splat_eax(&mut self.asm, SPARE[0]);
        self.asm.vector(INT_GREATER, &[SPARE[0], SPARE[0], self.lane_numbers]);
        self.asm.set_tail(SPARE[0]);
        self.set_fixed(false);

        let plane = self.asm.position();
        self.asm.emit(Mov_r64_rm64, &[R(RAX), rows]);
        self.asm.emit(Mov_rm64_r64, &[rows_left, R(RAX)]);
        let row = self.asm.position();
        self.row();
        self.operands.next_row(&mut self.asm);
        self.asm.emit(Dec_rm64, &[rows_left]);
        self.asm.jump_to(Jne_rel32_64, row);
        self.asm.emit(Dec_rm64, &[planes_left]);
        let is_done = self.asm.jump(Je_rel32_64);
        self.operands.next_plane(&mut self.asm, rows, plane_steps);
        self.asm.jump_to(Jmp_rel32_64, plane);
        self.asm.land(is_done);

        self.operands.leave(&mut self.asm);
        self.asm.emit(VEX_Vzeroupper, &[]);
        self.asm.emit(Retnq, &[]);
    }

    /// Computes the fixed vectors that change from row to row, or else those that do not.
    fn set_fixed(&mut self, per_row: bool) {
        for (&fixed, &home) in self.body.fixed.iter().zip(&self.fixed) {
            let is_in_code = matches!(fixed, Fixed::Bits(_)) && home.is_memory();
            if is_in_code || per_row != self.operands.changes_with_the_row(fixed) {
                continue;
            }
            let register = if home.is_memory() { SPARE[0] } else { home };
            self.operands.splat(&mut self.asm, register, fixed);
            if let Fixed::Ramp(..) = fixed {
                self.asm.vector(INT_MUL, &[register, register, self.lane_numbers]);
            }
            self.asm.copy(home, register);
        }
    }

    fn row(&mut self) {
        self.set_fixed(true);
        for (identity, accumulators) in &self.totals {
            self.asm.copy(SPARE[0], *identity);
            accumulators.iter().for_each(|&accumulator| self.asm.copy(accumulator, SPARE[0]));
        }
        self.asm.emit(Xor_r64_rm64, &[R(LANE), R(LANE)]);
        self.lane_loop(self.copies);
        self.asm.emit(Cmp_r64_rm64, &[R(LANE), R(LANES)]);
        let is_whole = self.asm.jump(Je_rel32_64);
        if self.copies > 1 {
            self.lane_loop(1);
        }
        self.asm.emit(Mov_r64_rm64, &[R(LIMIT), R(LANES)]);
        self.asm.emit(Sub_r64_rm64, &[R(LIMIT), R(LANE)]);
        let has_no_tail = self.asm.jump(Je_rel32_64);
        self.iteration(1, true);
        self.asm.land(is_whole);
        self.asm.land(has_no_tail);
        (0..self.totals.len()).for_each(|total| self.finish_total(total));
    }

    /// Runs iterations of `copies` vectors while that many are left.
    fn lane_loop(&mut self, copies: usize) {
        let stride = Immediate((copies * self.asm.lanes()) as i32);
        self.asm.emit(Mov_r64_rm64, &[R(LIMIT), R(LANES)]);
        self.asm.emit(Sub_rm64_imm8, &[R(LIMIT), stride]);
        self.asm.emit(Cmp_r64_rm64, &[R(LANE), R(LIMIT)]);
        let too_few = self.asm.jump(Jg_rel32_64);
        let top = self.asm.position();
        self.operands.prefetch(&mut self.asm, copies);
        self.iteration(copies, false);
        self.asm.emit(Add_rm64_imm8, &[R(LANE), stride]);
        self.asm.emit(Cmp_r64_rm64, &[R(LANE), R(LIMIT)]);
        self.asm.jump_to(Jle_rel32_64, top);
        self.asm.land(too_few);
    }

    /// Each step of the body, for each of `copies` vectors in turn.
    fn iteration(&mut self, copies: usize, is_tail: bool) {
        let body = self.body;
        let number = |source: InstructionInput, copy: usize| match source {
            InstructionInput::Fixed(at) => at,
            InstructionInput::Step(at) => body.fixed.len() + at * copies + copy,
        };
        let order: Vec<_> =
            (0..body.steps.len()).flat_map(|at| (0..copies).map(move |copy| (at, copy))).collect();
        let mut values: Vec<_> =
            self.fixed.iter().map(|&home| VirtualRegister { home: Some(home), uses: Vec::new() }).collect();
        values.resize(values.len() + order.len(), VirtualRegister::default());
        for (time, &(at, copy)) in order.iter().enumerate().rev() {
            body.steps[at].sources.iter().for_each(|&source| values[number(source, copy)].uses.push(time));
        }
        let is_foldable = body.used_once_and_soon();
        let mut allocator = Allocator::new(values, self.working.clone(), self.frame);
        for (at, copy) in order {
            let mut sources: Vec<_> =
                body.steps[at].sources.iter().map(|&source| number(source, copy)).collect();
            // Only the second source can be read straight from memory.
            if matches!(body.steps[at].kind, InstructionKind::Plain(opcode, None) if [ADD, MUL, AND].contains(&opcode))
            {
                sources.sort_by_key(|&source| allocator.anywhere(source).is_memory());
            }
            let place = VectorPosition { ahead: copy * self.asm.lanes(), is_tail };
            let result = number(InstructionInput::Step(at), copy);
            if let InstructionKind::Load(operand, None) = body.steps[at].kind
                && is_foldable[at]
                && let Some(words) = self.operands.direct(operand, place)
            {
                allocator.leave_at(result, words);
                continue;
            }
            self.step(&body.steps[at], result, &sources, place, &mut allocator);
        }
        self.frame_with_spills = self.frame_with_spills.max(allocator.frame);
    }

    fn step(
        &mut self,
        step: &VectorInstruction,
        result: usize,
        sources: &[usize],
        place: VectorPosition,
        allocator: &mut Allocator,
    ) {
        // With AVX2, separate loads beat the gather instruction.
        let is_by_lanes = !place.is_tail && self.asm.lanes() == 8;
        let may_be_memory = match step.kind {
            InstructionKind::LoadApart(_) if is_by_lanes => Some(0),
            InstructionKind::Fused(signs) => return self.fused(signs, result, sources, allocator),
            InstructionKind::Plain(..) => Some(sources.len() - 1),
            InstructionKind::Select => Some(1),
            InstructionKind::Accumulate(_) if sources.len() == 2 => Some(1),
            _ => None,
        };
        let (asm, operands) = (&mut self.asm, &self.operands);
        let in_registers = (0..sources.len()).filter(|&at| Some(at) != may_be_memory);
        in_registers.for_each(|at| _ = allocator.in_register(sources[at], asm));
        let args: Vec<_> = sources.iter().map(|&source| allocator.anywhere(source)).collect();
        allocator.release(sources);
        let out = if step.has_result() { allocator.define(result, asm) } else { SPARE[0] };
        match step.kind {
            InstructionKind::Plain(opcode, immediate) => {
                asm.vector(
                    opcode,
                    &[out].into_iter().chain(args).chain(immediate.map(Immediate)).collect::<Vec<_>>(),
                );
            }
            InstructionKind::Select => asm.select(out, args[0], args[1], args[2]),
            InstructionKind::Fallback(function) => {
                self.fallback.iter().for_each(|fallback| fallback.call_where_nan(asm, function, out, &args))
            }
            InstructionKind::Load(operand, offsets) => operands.load(asm, out, operand, offsets, place),
            InstructionKind::LoadNarrow(operand, offsets, dtype) => {
                operands.load_narrow(asm, out, operand, offsets, dtype, place)
            }
            InstructionKind::WidenF16 => asm.widen_f16(out, args[0]),
            InstructionKind::NarrowF16 => asm.narrow_f16(out, args[0]),
            InstructionKind::LoadApart(operand) if is_by_lanes => {
                operands.load_apart(asm, out, operand, place)
            }
            InstructionKind::LoadApart(operand) | InstructionKind::Gather(operand) => {
                operands.gather(asm, out, operand, args[0], place)
            }
            InstructionKind::Address(operand) => operands.address(asm, out, operand, place),
            InstructionKind::Store(operand, dtype) => operands.store(asm, operand, dtype, args[0], place),
            InstructionKind::Accumulate(total) => self.accumulate(total, &args, place),
            InstructionKind::Fused(_) => unreachable!("handled above"),
        }
    }

    /// These instructions overwrite one of their three sources, and may read one other from memory.
    fn fused(&mut self, signs: Signs, result: usize, sources: &[usize], allocator: &mut Allocator) {
        let [factor_from_memory, addend_from_memory, into_addend] = match signs {
            Signs::Add => [MUL_ADD_132, MUL_ADD_213, MUL_ADD_231],
            Signs::Subtract => [MUL_SUB_132, MUL_SUB_213, MUL_SUB_231],
            Signs::SubtractFrom => [SUB_MUL_132, SUB_MUL_213, SUB_MUL_231],
        };
        let in_memory = |at: usize| allocator.anywhere(sources[at]).is_memory();
        let target = (0..3).max_by_key(|&at| (allocator.is_dying(sources[at]), in_memory(at))).unwrap_or(2);
        let (opcode, second, third) = match target {
            2 if in_memory(0) => (into_addend, 1, 0),
            2 => (into_addend, 0, 1),
            _ if in_memory(1 - target) => (factor_from_memory, 2, 1 - target),
            _ => (addend_from_memory, 1 - target, 2),
        };
        let second = allocator.in_register(sources[second], &mut self.asm);
        let (third, mut out) = (allocator.anywhere(sources[third]), allocator.anywhere(sources[target]));
        if allocator.is_dying(sources[target]) {
            allocator.inherit(result, sources[target]);
        } else {
            let from = std::mem::replace(&mut out, allocator.define(result, &mut self.asm));
            self.asm.copy(out, from);
        }
        self.asm.vector(opcode, &[out, second, third]);
        allocator.release(sources);
    }

    /// May change both spare registers. `a` may be the second of them, and `b` the first.
    fn combine(&mut self, total: usize, out: Arg, a: Arg, b: Arg) {
        let opcode = self.body.totals[total].opcode;
        if opcode != MAX && opcode != MIN {
            return self.asm.vector(opcode, &[out, a, b]);
        }
        // The first instruction keeps a NaN in `b`; the others make all ones of a NaN in `a`.
        self.asm.vector(opcode, &[SPARE[0], a, b]);
        self.asm.vector(COMPARE, &[SPARE[1], a, a, Immediate(predicate::UNORDERED)]);
        self.asm.vector(OR, &[out, SPARE[0], SPARE[1]]);
    }

    /// `factors` is the value, or two whose product is to be added.
    fn accumulate(&mut self, total: usize, factors: &[Arg], place: VectorPosition) {
        let (identity, accumulator) =
            (self.totals[total].0, self.totals[total].1[place.ahead / self.asm.lanes()]);
        let mut value = factors[0];
        match *factors {
            [a, b] if !place.is_tail && !accumulator.is_memory() => {
                return self.asm.vector(MUL_ADD_231, &[accumulator, a, b]);
            }
            [a, b] => {
                self.asm.vector(MUL, &[SPARE[1], a, b]);
                value = SPARE[1];
            }
            _ => {}
        }
        if place.is_tail {
            self.asm.pad_tail(SPARE[1], value, identity);
            value = SPARE[1];
        }
        let out = if accumulator.is_memory() { SPARE[1] } else { accumulator };
        self.combine(total, out, value, accumulator);
        self.asm.copy(accumulator, out);
    }

    /// Combines the accumulators, their lanes, and what the operand holds.
    fn finish_total(&mut self, total: usize) {
        let ([other, sum], accumulators) = (SPARE, self.totals[total].1.clone());
        self.asm.copy(sum, accumulators[0]);
        accumulators[1..].iter().for_each(|&accumulator| self.combine(total, sum, sum, accumulator));
        for distance in (0..self.asm.lanes().ilog2()).rev() {
            self.asm.swap_lanes(other, sum, 1 << distance);
            self.combine(total, sum, sum, other);
        }
        let operand = self.body.totals[total].operand;
        self.operands.splat(&mut self.asm, other, Fixed::Word(operand));
        self.combine(total, sum, sum, other);
        self.operands.store_first(&mut self.asm, operand);
    }
}
