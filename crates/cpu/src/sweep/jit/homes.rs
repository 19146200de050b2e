//! Decides how many vectors a sweep's main loop interleaves, so that their chains of dependent instructions
//! overlap, and where its totals and fixed vectors are kept.

use std::cmp::Reverse;
use std::ops::Range;

use super::Machine;
use super::allocate::{Allocator, VirtualRegister};
use super::select::{Fixed, Input, LoopBody};
use crate::memory::Scratch;

/// The registers that are always left for a body's own values.
const LEAST_WORKING: usize = 4;

impl<M: Machine> LoopBody<M> {
    /// The most results that are needed at once.
    fn pressure(&self) -> usize {
        let (mut is_live, mut live, mut most) = (vec![false; self.steps.len()], 0, 0);
        for (at, step) in self.steps.iter().enumerate().rev() {
            live -= usize::from(is_live[at]);
            for source in &step.sources {
                if let Input::Step(source) = *source {
                    live += usize::from(!std::mem::replace(&mut is_live[source], true));
                }
            }
            most = most.max(live);
        }
        most
    }

    /// The fixed vectors, those that gain most from a register first.
    fn fixed_by_use(&self) -> Vec<usize> {
        let mut gains = vec![0; self.fixed.len()];
        for step in &self.steps {
            for (position, source) in step.sources.iter().enumerate() {
                if let Input::Fixed(at) = *source {
                    gains[at] += M::gain(step.kind, position);
                }
            }
        }
        let mut order: Vec<_> = (0..self.fixed.len()).filter(|&at| gains[at] > 0).collect();
        order.sort_by_key(|&at| (Reverse(gains[at]), matches!(self.fixed[at], Fixed::Bits(_))));
        order
    }
}

pub struct Homes<M: Machine> {
    /// The vectors that the main loop interleaves.
    pub copies: usize,
    /// For each total: its identity, and an accumulator for each copy.
    pub totals: Vec<(M::Place, Vec<M::Place>)>,
    /// Where each fixed vector is kept.
    pub fixed: Vec<M::Place>,
    /// The registers that are left.
    working: Range<u32>,
}

/// A step of the body, for one of the interleaved vectors. Its values are numbered for the allocator.
pub struct Issue {
    pub step: usize,
    pub copy: usize,
    pub result: usize,
    pub sources: Vec<usize>,
}

impl<M: Machine> Homes<M> {
    pub fn new(body: &LoopBody<M>, asm: &mut M, frame: &mut Scratch) -> Self {
        let (mut working, pressure) = (asm.working(), body.pressure());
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
            (working.len() > leaving).then(|| working.next_back()).flatten().map(M::register)
        };
        let totals = body.totals.iter().map(|total| {
            let accumulators =
                (0..copies).map(|_| pin(LEAST_WORKING).unwrap_or_else(|| M::frame_slot(frame)));
            (asm.repeated(total.identity), accumulators.collect())
        });
        let totals = totals.collect();
        let (mut pinned, needed) = (vec![None; body.fixed.len()], copies * pressure + M::TEMPORARIES);
        body.fixed_by_use().into_iter().for_each(|at| pinned[at] = pin(LEAST_WORKING.max(needed)));
        let fixed = body.fixed.iter().zip(pinned).map(|(fixed, register)| match (register, *fixed) {
            (Some(register), _) => register,
            (None, Fixed::Bits(bits)) => asm.repeated(bits),
            (None, _) => M::frame_slot(frame),
        });
        Self { copies, totals, fixed: fixed.collect(), working }
    }

    /// Each step of the body for each of `copies` vectors in turn, and an allocator for their values.
    pub fn iteration(&self, body: &LoopBody<M>, copies: usize, frame: Scratch) -> (Vec<Issue>, Allocator<M>) {
        let issue = |step: usize, copy: usize| {
            let number = |&source: &Input| match source {
                Input::Fixed(at) => at,
                Input::Step(at) => body.fixed.len() + at * copies + copy,
            };
            let sources = body.steps[step].sources.iter().map(number).collect();
            Issue { step, copy, result: number(&Input::Step(step)), sources }
        };
        let issues: Vec<_> =
            (0..body.steps.len() * copies).map(|time| issue(time / copies, time % copies)).collect();
        let homes = self.fixed.iter().copied().map(Some).chain(issues.iter().map(|_| None));
        let mut values: Vec<_> = homes.map(|home| VirtualRegister { home, uses: Vec::new() }).collect();
        for (time, issue) in issues.iter().enumerate().rev() {
            issue.sources.iter().for_each(|&source| values[source].uses.push(time));
        }
        (issues, Allocator::new(values, self.working.clone(), frame))
    }
}
