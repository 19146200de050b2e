//! How far ahead a sweep prefetches the arrays that it runs through.
//!
//! The processor's own guesses stop at each page and start slowly, and they do not keep enough cache lines
//! on their way while a kernel is busy with arithmetic.

use anfora_program::{BufferId, Program, Step};
use rustc_hash::FxHashMap;

use super::{Access, Base, Nest};
use crate::sweep::{Prefetched, SweepOp};

/// A smaller array is taken to be in this core's cache.
const DISTANT_BYTES: usize = 128 << 10;
/// A loop's iteration is through with a smaller window too soon to gain from prefetching inside it.
const BRIEF_BYTES: usize = 24 << 10;
/// Enough to cover the wait for memory.
const STREAM_BYTES: usize = 2048;

#[derive(Clone, Copy)]
enum Lookahead {
    /// A little further in the sweep's own order.
    Stream,
    /// The same place in the loop's next iteration, so many bytes on.
    NextIteration(isize),
}

/// The buffers that are worth prefetching, and how.
#[derive(Default)]
pub struct Lookaheads(FxHashMap<BufferId, Lookahead>);

impl Lookaheads {
    pub fn new(program: &Program, steps: &[Step]) -> Self {
        let large = (0..program.buffers.len() as u32).map(BufferId);
        let large = large.filter(|&id| program.buffer(id).bytes() >= DISTANT_BYTES);
        let mut all = Self(large.map(|id| (id, Lookahead::Stream)).collect());
        all.add_inductions(program, steps);
        all
    }

    fn add_inductions(&mut self, program: &Program, steps: &[Step]) {
        for step in steps {
            let inductions = if let Step::Repeat { inductions, .. } = step { &inductions[..] } else { &[] };
            for induction in inductions {
                let window = program.buffer(induction.buffer);
                let advance = induction.advance.saturating_mul(window.dtype.size() as isize);
                let is_brief = window.bytes().min(advance.unsigned_abs()) <= BRIEF_BYTES;
                let own = if is_brief { Lookahead::NextIteration(advance) } else { Lookahead::Stream };
                self.0.extend(self.0.contains_key(&induction.base).then_some((induction.buffer, own)));
            }
            step.blocks().into_iter().for_each(|block| self.add_inductions(program, block));
        }
    }

    /// The accesses to prefetch and their distances in bytes, for a sweep with so many lanes in a row.
    pub fn of_sweep(&self, nest: &Nest, row: Option<usize>, lane: usize, lanes: usize) -> Vec<Prefetched> {
        let distance = |access: &Access| {
            let Base::Buffer(buffer) = access.base else { return None };
            let row_bytes = lanes.saturating_mul(access.dtype.size());
            Some(match (self.0.get(&buffer)?, row.map(|row| access.strides[row])) {
                (&Lookahead::NextIteration(advance), _) => advance,
                (_, Some(step)) if row_bytes <= STREAM_BYTES && step != row_bytes as isize => {
                    step.saturating_mul(STREAM_BYTES.div_ceil(row_bytes) as isize)
                }
                _ => STREAM_BYTES as isize,
            })
        };
        let is_adjacent = |&(at, access): &(usize, &Access)| {
            matches!((access.dtype.size(), access.strides[lane]), (2, 2) | (4, 4))
                && !nest.accesses[..at].contains(access)
                && !nest.body.iter().any(|node| matches!(node.op, SweepOp::Gather(own, _) if own == at))
        };
        let runs = nest.accesses.iter().enumerate().filter(is_adjacent);
        let distances = runs.filter_map(|(at, access)| Some((at, distance(access)?)));
        let is_near = |&(_, distance): &(usize, isize)| (1..1 << 29).contains(&distance.unsigned_abs());
        distances
            .filter(is_near)
            .map(|(operand, distance)| Prefetched {
                operand,
                size: nest.accesses[operand].dtype.size(),
                distance: distance as i32,
                is_written: nest.outputs.iter().any(|it| nest.accesses[it.access] == nest.accesses[operand]),
            })
            .collect()
    }
}
