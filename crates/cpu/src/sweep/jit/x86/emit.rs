//! Lays out a sweep's function.
//!
//! For each row there is a loop that interleaves several vectors, a loop over single vectors, and a masked tail.

use iced_x86::Code::*;
use iced_x86::Register::{EAX, RAX};

use super::assemble::Arg::{Immediate, Register as R};
use super::assemble::*;
use super::fallback::Fallback;
use super::operands::{LANE, LANES, LIMIT, Operands, PLANE_STEPS, PLANES, ROWS, VectorPosition, frame_slot};
use super::select::{Instruction, arithmetic};
use crate::memory::Scratch;
use crate::sweep::jit::Image;
use crate::sweep::jit::homes::{Homes, Issue};
use crate::sweep::jit::select::{Fixed, Input, InstructionKind, Total, VectorInstruction};
use crate::sweep::{Signs, Sweep};

type Allocator = crate::sweep::jit::allocate::Allocator<Assembler>;
type LoopBody = crate::sweep::jit::select::LoopBody<Assembler>;

pub fn function(sweep: &Sweep, body: &LoopBody, is_wide: bool) -> Image {
    let mut emitter = CodeEmitter::new(sweep, body, is_wide);
    let entry = emitter.asm.position();
    emitter.function();
    Image { bytes: emitter.asm.finish(), entry, frame_bytes: emitter.frame_with_spills.bytes() }
}

impl LoopBody {
    /// Whether each step's result has one use, with no store before it. Such a load can wait for that use.
    fn used_once_and_soon(&self) -> Vec<bool> {
        let (mut costs, mut after_store) = (vec![0; self.steps.len()], 0);
        for (at, step) in self.steps.iter().enumerate() {
            for source in &step.sources {
                if let Input::Step(source) = *source {
                    costs[source] += if source < after_store { 2 } else { 1 };
                }
            }
            if let InstructionKind::Store(..) = step.kind {
                after_store = at + 1;
            }
        }
        costs.into_iter().map(|cost| cost == 1).collect()
    }
}

struct CodeEmitter<'s> {
    asm: Assembler,
    sweep: &'s Sweep,
    body: &'s LoopBody,
    homes: Homes<Assembler>,
    operands: Operands<'s>,
    /// The constant 0, 1, 2...
    lane_numbers: Arg,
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
        let homes = Homes::new(body, &mut asm, &mut frame);
        let lane_numbers = asm.constant(|lane| lane as u32);
        let operands = Operands::new(sweep, &mut frame);
        let counters = std::array::from_fn(|_| frame_slot(&mut frame));
        let falls_back = body.steps.iter().any(|step| matches!(step.kind, InstructionKind::Fallback(_)));
        let fallback = falls_back.then(|| Fallback::new(&mut asm, &mut frame));
        Self {
            asm,
            sweep,
            body,
            homes,
            operands,
            lane_numbers,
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
        for (&fixed, &home) in self.body.fixed.iter().zip(&self.homes.fixed) {
            let is_in_code = matches!(fixed, Fixed::Bits(_)) && home.is_memory();
            if is_in_code || per_row != fixed.changes_with_the_row(self.sweep) {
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
        for (identity, accumulators) in &self.homes.totals {
            self.asm.copy(SPARE[0], *identity);
            accumulators.iter().for_each(|&accumulator| self.asm.copy(accumulator, SPARE[0]));
        }
        self.asm.emit(Xor_r64_rm64, &[R(LANE), R(LANE)]);
        self.lane_loop(self.homes.copies);
        self.asm.emit(Cmp_r64_rm64, &[R(LANE), R(LANES)]);
        let is_whole = self.asm.jump(Je_rel32_64);
        if self.homes.copies > 1 {
            self.lane_loop(1);
        }
        self.asm.emit(Mov_r64_rm64, &[R(LIMIT), R(LANES)]);
        self.asm.emit(Sub_r64_rm64, &[R(LIMIT), R(LANE)]);
        let has_no_tail = self.asm.jump(Je_rel32_64);
        self.iteration(1, true);
        self.asm.land(is_whole);
        self.asm.land(has_no_tail);
        (0..self.homes.totals.len()).for_each(|total| self.finish_total(total));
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

    fn iteration(&mut self, copies: usize, is_tail: bool) {
        let body = self.body;
        let is_foldable = body.used_once_and_soon();
        let (issues, mut allocator) = self.homes.iteration(body, copies, self.frame);
        for Issue { step: at, copy, result, mut sources } in issues {
            // Only the second source can be read straight from memory.
            if matches!(body.steps[at].kind, InstructionKind::Own(Instruction::Plain(opcode, None)) if [ADD, MUL, AND].contains(&opcode))
            {
                sources.sort_by_key(|&source| allocator.anywhere(source).is_memory());
            }
            let place = VectorPosition { ahead: copy * self.asm.lanes(), is_tail };
            if let InstructionKind::Load(operand, None, dtype) = body.steps[at].kind
                && dtype.size() == 4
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
        step: &VectorInstruction<Instruction>,
        result: usize,
        sources: &[usize],
        place: VectorPosition,
        allocator: &mut Allocator,
    ) {
        use InstructionKind::Own;
        // With AVX2, separate loads beat the gather instruction.
        let is_by_lanes = !place.is_tail && self.asm.lanes() == 8;
        let may_be_memory = match step.kind {
            Own(Instruction::LoadApart(_)) if is_by_lanes => Some(0),
            InstructionKind::Fused(signs) => return self.fused(signs, result, sources, allocator),
            Own(Instruction::Plain(SHIFT_LEFT | SHIFT_RIGHT, _)) => None,
            Own(Instruction::Plain(..)) => Some(sources.len() - 1),
            Own(Instruction::Select) => Some(1),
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
            Own(Instruction::Plain(opcode, immediate)) => {
                asm.vector(
                    opcode,
                    &[out].into_iter().chain(args).chain(immediate.map(Immediate)).collect::<Vec<_>>(),
                );
            }
            Own(Instruction::Select) => asm.select(out, args[0], args[1], args[2]),
            InstructionKind::Fallback(function) => {
                self.fallback.iter().for_each(|fallback| fallback.call_where_nan(asm, function, out, &args))
            }
            InstructionKind::Load(operand, offsets, dtype) if dtype.size() == 4 => {
                operands.load(asm, out, operand, offsets, place)
            }
            InstructionKind::Load(operand, offsets, dtype) => {
                operands.load_narrow(asm, out, operand, offsets, dtype, place)
            }
            Own(Instruction::WidenF16) => asm.widen_f16(out, args[0]),
            Own(Instruction::NarrowF16) => asm.narrow_f16(out, args[0]),
            Own(Instruction::LoadApart(operand)) if is_by_lanes => {
                operands.load_apart(asm, out, operand, place)
            }
            Own(Instruction::LoadApart(operand) | Instruction::Gather(operand)) => {
                operands.gather(asm, out, operand, args[0], place)
            }
            Own(Instruction::GatherNarrow(operand, dtype)) => {
                operands.gather_narrow(asm, out, (operand, dtype), args[0], place)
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
        let Total { function, dtype, .. } = self.body.totals[total];
        let opcode = arithmetic(function, dtype).expect("an instruction for each reduction");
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
            (self.homes.totals[total].0, self.homes.totals[total].1[place.ahead / self.asm.lanes()]);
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
        let ([other, sum], accumulators) = (SPARE, self.homes.totals[total].1.clone());
        self.asm.copy(sum, accumulators[0]);
        accumulators[1..].iter().for_each(|&accumulator| self.combine(total, sum, sum, accumulator));
        for distance in (0..self.asm.lanes().ilog2()).rev() {
            self.asm.swap_lanes(other, sum, 1 << distance);
            self.combine(total, sum, sum, other);
        }
        let Total { operand, dtype, .. } = self.body.totals[total];
        self.operands.splat(&mut self.asm, other, Fixed::Element(operand, dtype));
        self.combine(total, sum, sum, other);
        self.operands.store_first(&mut self.asm, operand);
    }
}
