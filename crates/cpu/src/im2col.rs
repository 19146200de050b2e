//! Finds the copies that a matmul can do without, above all those of a convolution's windows.
//!
//! Invariant: the matmul is planned as if for the copy, and only its addresses differ. So no bit depends on whether
//! a copy is skipped, which the arena's layout may decide.

use anfora_program::{BufferId, Inst, Place, Program, Step, View};
use rustc_hash::FxHashMap;

use crate::executable::Action;

/// What a program does with each of its buffers.
#[derive(Default)]
pub struct Uses {
    /// How many views and induction pointers name it.
    counts: FxHashMap<BufferId, usize>,
    /// For an induction pointer, the buffer that it moves over.
    bases: FxHashMap<BufferId, BufferId>,
}

impl Uses {
    pub fn of(steps: &[Step]) -> Self {
        let mut uses = Self::default();
        uses.add(steps);
        uses
    }

    fn add(&mut self, steps: &[Step]) {
        for step in steps {
            let mut named: Vec<_> =
                step.reads().into_iter().chain(step.writes()).map(|it| it.buffer).collect();
            if let Step::Repeat { inductions, .. } = step {
                named.extend(inductions.iter().map(|it| it.base));
                self.bases.extend(inductions.iter().map(|it| (it.buffer, it.base)));
            }
            named.into_iter().for_each(|buffer| *self.counts.entry(buffer).or_default() += 1);
            step.blocks().into_iter().for_each(|block| self.add(block));
        }
    }

    /// Drops the copies just before a matmul whose sources it reads instead. `actions` has those of each step.
    pub fn skip_copies(&self, program: &Program, steps: &[Step], actions: &mut [Vec<Action>]) {
        for matmul in (0..steps.len()).filter(|&at| matches!(steps[at], Step::Matmul(_))) {
            // There is at most one for each operand.
            for at in (0..matmul).rev().take(2) {
                let Some(copy) = Im2col::of(&steps[at], program) else { break };
                let (own, later) = actions.split_at_mut(matmul);
                // The planner takes a source for dead once it is copied, and may have given its room away.
                let running = (at + 1..=matmul).filter(|&at| own.get(at).is_none_or(|it| !it.is_empty()));
                let mut written = running.flat_map(|at| steps[at].writes());
                let is_needed = self.counts[&copy.buffer] > 2
                    || written.any(|view| self.may_overlap(program, [view.buffer, copy.source.buffer]));
                let takes = |action: &mut Action| match action {
                    Action::Gemm(gemm) => gemm.read_in_place(&copy),
                    _ => false,
                };
                if !is_needed && later[0].iter_mut().any(takes) {
                    own[at].clear();
                }
            }
        }
    }

    fn may_overlap(&self, program: &Program, buffers: [BufferId; 2]) -> bool {
        let root = |buffer| std::iter::successors(Some(buffer), |it| self.bases.get(it).copied()).last();
        let [a, b] = buffers.map(|buffer| root(buffer).unwrap_or(buffer));
        let [first, second] = [a, b].map(|id| program.buffer(id));
        match (&first.place, &second.place) {
            (&Place::Arena(a), &Place::Arena(b)) => a < b + second.bytes() && b < a + first.bytes(),
            // It may be lent anew between two steps.
            (_, Place::Bucket) => true,
            _ => a == b,
        }
    }
}

/// A kernel that only fills a temporary, in order, from a view.
pub struct Im2col<'k> {
    pub buffer: BufferId,
    pub source: &'k View,
    pub len: usize,
    /// The bytes of an element.
    pub size: usize,
    extents: &'k [usize],
}

impl<'k> Im2col<'k> {
    fn of(step: &'k Step, program: &Program) -> Option<Self> {
        let Step::Kernel(kernel) = step else { return None };
        let ([Inst::Load(source)], [output]) = (&kernel.body[..], &kernel.outputs[..]) else { return None };
        let (extents, id) = (&kernel.extents, output.view.buffer);
        let buffer = program.buffer(id);
        let fills = leading_run(extents, &output.view.strides) == buffer.len
            && extents.iter().product::<usize>() == buffer.len
            && matches!(buffer.place, Place::Arena(_));
        let (len, size) = (buffer.len, buffer.dtype.size());
        (fills && source.buffer != id).then_some(Self { buffer: id, source, len, size, extents })
    }

    /// The bytes from the source's first element to that at a position of the copy.
    pub fn offset(&self, mut position: usize) -> isize {
        let along = |(&extent, &stride): (&usize, &isize)| {
            let coordinate = position % extent;
            position /= extent;
            coordinate as isize * stride * self.size as isize
        };
        self.extents.iter().zip(&self.source.strides).rev().map(along).sum()
    }

    /// If all rows of this width lie alike in the source, how many of their elements at a time are neighbours there.
    pub fn run_in_rows_of(&self, width: usize) -> Option<usize> {
        let divide = |left: usize, &extent: &usize| {
            (left.is_multiple_of(extent) || extent.is_multiple_of(left)).then(|| left.div_ceil(extent))
        };
        let are_alike = self.extents.iter().rev().try_fold(width, divide) == Some(1);
        are_alike.then(|| leading_run(self.extents, &self.source.strides).min(width))
    }
}

/// How many elements, from the first, lie one after another.
fn leading_run(extents: &[usize], strides: &[isize]) -> usize {
    let mut axes = extents.iter().zip(strides).rev().filter(|(extent, _)| **extent > 1);
    let longer = |run: usize, (extent, &stride): (&usize, &isize)| {
        if stride == run as isize { Ok(run * extent) } else { Err(run) }
    };
    axes.try_fold(1, longer).unwrap_or_else(|run| run)
}
