//! Lays out a sweep's function.
//!
//! For each row there is a loop that interleaves several vectors, a loop over single vectors, and a tail.

use super::assemble::*;
use super::call::Subroutine;
use super::opcodes::{BIF, BIT, BSL, CMGT, FMLA, FMLS, FNEG, LANES_OF_64, ext, general};
use super::operands::{Operands, VectorPosition};
use super::select::{Instruction, arithmetic};
use crate::memory::Scratch;
use crate::sweep::jit::homes::{Homes, Issue};
use crate::sweep::jit::select::{Fixed, InstructionKind, Total};
use crate::sweep::jit::{Image, Machine};
use crate::sweep::{Signs, Sweep};

type Allocator = crate::sweep::jit::allocate::Allocator<Assembler>;
type LoopBody = crate::sweep::jit::select::LoopBody<Assembler>;

pub fn function(sweep: &Sweep, body: &LoopBody) -> Image {
    let image = CodeEmitter::new(sweep, body, false).function();
    if image.bytes.len() < BRANCH_BYTES { image } else { CodeEmitter::new(sweep, body, true).function() }
}

fn register(place: Place) -> V {
    let Place::Register(register) = place else { unreachable!("the allocator was asked for a register") };
    register
}

struct CodeEmitter<'s> {
    asm: Assembler,
    sweep: &'s Sweep,
    body: &'s LoopBody,
    lanes: usize,
    homes: Homes<Assembler>,
    operands: Operands<'s>,
    subroutine: Option<Subroutine>,
    frame: Scratch,
    frame_with_spills: Scratch,
}

impl<'s> CodeEmitter<'s> {
    fn new(sweep: &'s Sweep, body: &'s LoopBody, is_long: bool) -> Self {
        let (mut asm, mut frame) = (Assembler::new(is_long), Scratch::default());
        let lanes = if sweep.body.iter().any(|node| node.dtype.size() == 8) { 2 } else { 4 };
        let homes = Homes::new(body, &mut asm, &mut frame);
        let operands = Operands::new(sweep, lanes, &mut frame);
        let calls = body.steps.iter().any(|step| {
            matches!(step.kind, InstructionKind::Fallback(_) | InstructionKind::Own(Instruction::Call(..)))
        });
        let subroutine = calls.then(|| Subroutine::new(&mut asm, lanes, &mut frame));
        Self { asm, sweep, body, lanes, homes, operands, subroutine, frame, frame_with_spills: frame }
    }

    fn function(mut self) -> Image {
        let entry = 4 * self.asm.label();
        // The caller's registers include the lower halves of eight vectors.
        let general: Vec<_> = [FRAME_POINTER, LINK].into_iter().chain(self.operands.saved()).collect();
        let vectors: Vec<_> = (8..16).map(V).collect();
        self.asm.stack(Direction::Store, &general, &vectors, 8);
        self.asm.point(FRAME_POINTER, STACK.plus(0));
        self.asm.point_at_the_start(CONSTANTS);
        self.operands.enter(&mut self.asm);
        self.set_fixed(false);

        let plane = self.asm.label();
        self.asm.point(ROWS_LEFT, ROWS.plus(0));
        let row = self.asm.label();
        self.row();
        self.operands.next_row(&mut self.asm);
        self.asm.count_down(ROWS_LEFT);
        self.asm.repeat_if(Condition::Unequal, row);
        self.asm.count_down(PLANES);
        let is_done = self.asm.jump_if(Condition::Equal);
        self.operands.next_plane(&mut self.asm);
        let again = self.asm.jump();
        self.asm.aim(again, plane);
        self.asm.land(is_done);

        self.asm.stack(Direction::Load, &general, &vectors, 8);
        self.asm.ret();
        Image { bytes: self.asm.finish(), entry, frame_bytes: self.frame_with_spills.bytes() }
    }

    /// Computes the fixed vectors that change from row to row, or else those that do not.
    fn set_fixed(&mut self, per_row: bool) {
        for (&fixed, &home) in self.body.fixed.iter().zip(&self.homes.fixed) {
            let register = match (home, fixed) {
                _ if per_row != fixed.changes_with_the_row(self.sweep) => continue,
                (Place::Memory(_), Fixed::Bits(_)) => continue,
                (Place::Memory(_), _) => SPARE[0],
                (Place::Register(register), _) => register,
            };
            self.operands.set_fixed(&mut self.asm, register, fixed);
            self.asm.copy(home, register);
        }
    }

    fn row(&mut self) {
        self.set_fixed(true);
        for (identity, accumulators) in &self.homes.totals {
            self.asm.copy(SPARE[0], *identity);
            accumulators.iter().for_each(|&accumulator| self.asm.copy(accumulator, SPARE[0]));
        }
        self.asm.set(LANE, 0);
        self.lane_loop(self.homes.copies);
        let mut exits = vec![self.leave_if_whole()];
        if self.homes.copies > 1 {
            self.lane_loop(1);
            exits.push(self.leave_if_whole());
        }
        self.iteration(1, true);
        exits.into_iter().for_each(|exit| self.asm.land(exit));
        (0..self.body.totals.len()).for_each(|total| self.finish_total(total));
    }

    fn leave_if_whole(&mut self) -> Jump {
        self.asm.compare(LANE, LANES);
        self.asm.jump_if(Condition::Equal)
    }

    /// Runs iterations of `copies` vectors while that many are left.
    fn lane_loop(&mut self, copies: usize) {
        let stride = (copies * self.lanes) as isize;
        self.asm.point(LIMIT, Address(LANES, -stride));
        self.asm.compare(LANE, LIMIT);
        let too_few = self.asm.jump_if(Condition::Greater);
        let top = self.asm.label();
        self.iteration(copies, false);
        self.asm.point(LANE, Address(LANE, stride));
        self.asm.compare(LANE, LIMIT);
        self.asm.repeat_if(Condition::AtMost, top);
        self.asm.land(too_few);
    }

    fn iteration(&mut self, copies: usize, is_tail: bool) {
        let (issues, mut allocator) = self.homes.iteration(self.body, copies, self.frame);
        self.operands.start_iteration();
        for issue in &issues {
            match self.body.steps[issue.step].kind {
                InstructionKind::Fused(signs) => self.fused(signs, issue, &mut allocator),
                InstructionKind::Own(Instruction::Select) => self.select(issue, &mut allocator),
                _ => self.step(issue, is_tail, &mut allocator),
            }
        }
        self.frame_with_spills = self.frame_with_spills.max(allocator.frame);
    }

    /// A step whose result may go in any register.
    fn step(&mut self, issue: &Issue, is_tail: bool, allocator: &mut Allocator) {
        let (asm, operands, step) = (&mut self.asm, &mut self.operands, &self.body.steps[issue.step]);
        let args: Vec<_> =
            issue.sources.iter().map(|&source| register(allocator.in_register(source, asm))).collect();
        allocator.release(&issue.sources);
        let out = if step.has_result() { register(allocator.define(issue.result, asm)) } else { SPARE[0] };
        let place = VectorPosition { ahead: issue.copy * self.lanes, is_tail };
        match step.kind {
            InstructionKind::Own(Instruction::Gather { operand, dtype, offsets }) => {
                let offsets = Lane { register: args[0], bytes: offsets.size(), index: 0 };
                operands.gather(asm, out, (operand, offsets), dtype, place);
            }
            InstructionKind::Own(instruction) => self.compute(instruction, out, &args),
            InstructionKind::Fallback(function) => {
                self.subroutine.iter().for_each(|it| it.call_where_nan(asm, function, out, &args));
            }
            InstructionKind::Load(operand, offsets, dtype) => {
                operands.load(asm, out, (operand, offsets), dtype, place);
            }
            InstructionKind::Address(operand) => operands.address(asm, out, operand, place),
            InstructionKind::Store(operand, dtype) => operands.store(asm, operand, dtype, args[0], place),
            InstructionKind::Accumulate(total) => self.accumulate(total, issue.copy, &args, is_tail),
            InstructionKind::Fused(_) => unreachable!("it overwrites a source"),
        }
    }

    /// `out` may be one of `args`. Of the spare registers, arithmetic changes only the last.
    fn compute(&mut self, instruction: Instruction, out: V, args: &[V]) {
        let (asm, spare, [a, b, _]) = (&mut self.asm, SPARE[2], SCRATCH);
        let lane = |register: V, bytes: usize, index: usize| Lane { register, bytes, index };
        match instruction {
            Instruction::Plain(opcode) => asm.vector(opcode, &[&[out], args].concat()),
            Instruction::Extreme { is_max } => {
                asm.vector(CMGT | LANES_OF_64, &[spare, args[0], args[1]]);
                asm.vector(BSL, &[spare, args[usize::from(!is_max)], args[usize::from(is_max)]]);
                asm.copy(out, spare);
            }
            Instruction::ByLanes(opcode, dtype) => self.operands.each_lane(asm, false, |asm, index| {
                asm.extract(a, lane(args[0], dtype.size(), index));
                asm.extract(b, lane(args[1], dtype.size(), index));
                asm.general(opcode, &[a, a, b]);
                asm.insert(lane(out, dtype.size(), index), a);
            }),
            Instruction::LongToFloat => self.operands.each_lane(asm, false, |asm, index| {
                asm.extract(a, lane(args[0], 8, index));
                asm.general(general::SCVTF, &[X(spare.0), a]);
                asm.insert_lane(lane(out, 4, index), spare, 0);
            }),
            Instruction::Call(function, dtype) => {
                self.subroutine.iter().for_each(|it| it.call(asm, function, dtype, out, args));
            }
            Instruction::Select | Instruction::Gather { .. } => unreachable!("it has a way of its own"),
        }
    }

    /// For an instruction that overwrites the source at `target`. Gives the registers of the result and of the
    /// other two sources, and where that source is, which is the result's register if nothing else needs it.
    fn overwriting(&mut self, target: usize, issue: &Issue, allocator: &mut Allocator) -> ([V; 3], Place) {
        let (overwritten, mut others) = (issue.sources[target], issue.sources.clone());
        others.remove(target);
        let [a, b] = [0, 1].map(|at| register(allocator.in_register(others[at], &mut self.asm)));
        let old = allocator.anywhere(overwritten);
        let out = if allocator.is_dying(overwritten) && !others.contains(&overwritten) {
            allocator.inherit(issue.result, overwritten);
            old
        } else {
            allocator.define(issue.result, &mut self.asm)
        };
        allocator.release(&issue.sources);
        ([register(out), a, b], old)
    }

    fn fused(&mut self, signs: Signs, issue: &Issue, allocator: &mut Allocator) {
        let (registers @ [out, ..], addend) = self.overwriting(2, issue, allocator);
        match (signs, addend) {
            (Signs::Subtract, Place::Register(addend)) => self.asm.vector(FNEG, &[out, addend]),
            (Signs::Subtract, _) => {
                self.asm.copy(out, addend);
                self.asm.vector(FNEG, &[out, out]);
            }
            _ => self.asm.copy(out, addend),
        }
        self.asm.vector(if signs == Signs::SubtractFrom { FMLS } else { FMLA }, &registers);
    }

    /// There is a form that overwrites each of the test and the two choices.
    fn select(&mut self, issue: &Issue, allocator: &mut Allocator) {
        let is_cheap = |&at: &usize| {
            let source = issue.sources[at];
            (allocator.is_dying(source), Assembler::is_memory(allocator.anywhere(source)))
        };
        let target = (0..3).max_by_key(is_cheap).unwrap_or(0);
        let ([out, a, b], old) = self.overwriting(target, issue, allocator);
        self.asm.copy(out, old);
        match target {
            0 => self.asm.vector(BSL, &[out, a, b]),
            1 => self.asm.vector(BIF, &[out, b, a]),
            _ => self.asm.vector(BIT, &[out, b, a]),
        }
    }

    fn combine(&mut self, total: usize, out: V, other: V) {
        let Total { function, dtype, .. } = self.body.totals[total];
        self.compute(arithmetic(function, dtype), out, &[out, other]);
    }

    /// The register that has a vector: its own, or the first spare.
    fn fetch(&mut self, place: Place) -> V {
        let register = if let Place::Register(own) = place { own } else { SPARE[0] };
        self.asm.copy(register, place);
        register
    }

    /// `factors` is the value, or two whose product is to be added.
    fn accumulate(&mut self, total: usize, copy: usize, factors: &[V], is_tail: bool) {
        let (home, bytes) = (self.homes.totals[total].1[copy], self.body.totals[total].dtype.size());
        let accumulator = self.fetch(home);
        // In the tail, only the lanes that it has are taken over.
        let new = if is_tail { SPARE[1] } else { accumulator };
        self.asm.copy(new, accumulator);
        match *factors {
            [a, b] => self.asm.vector(FMLA, &[new, a, b]),
            _ => self.combine(total, new, factors[0]),
        }
        if is_tail {
            self.operands.each_lane(&mut self.asm, true, |asm, index| {
                asm.insert_lane(Lane { register: accumulator, bytes, index }, new, index);
            });
        }
        self.asm.copy(home, accumulator);
    }

    /// Combines the accumulators, their lanes, and what the operand holds.
    fn finish_total(&mut self, total: usize) {
        let ([other, sum, _], accumulators) = (SPARE, self.homes.totals[total].1.clone());
        let Total { operand, dtype, .. } = self.body.totals[total];
        self.asm.copy(sum, accumulators[0]);
        for &accumulator in &accumulators[1..] {
            let accumulator = self.fetch(accumulator);
            self.combine(total, sum, accumulator);
        }
        for distance in (0..self.lanes.ilog2()).rev() {
            self.asm.vector(ext(dtype.size() << distance), &[other, sum, sum]);
            self.combine(total, sum, other);
        }
        self.operands.transfer_first(&mut self.asm, Direction::Load, other, operand, dtype.size());
        self.combine(total, sum, other);
        self.operands.transfer_first(&mut self.asm, Direction::Store, sum, operand, dtype.size());
    }
}
