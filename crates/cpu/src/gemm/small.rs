//! Matrices so small that walking their blocks would cost as much as multiplying them.

use super::Problem;
use super::blocking::{MAX_DEPTH, NEAR_BYTES, TASK_WORK};
use super::micro::{GemmBlock, Series};
use super::pack::Matrix;
use super::vector::Loops;
use crate::memory::Context;
use crate::nest::{Access, MAX_RANK, Planner, Span};

pub struct Small {
    extents: Vec<usize>,
    k: usize,
    /// `a`, `b` and the result.
    accesses: [Access; 3],
    accumulates: bool,
    /// The matrices of a task, along the batch's last axis.
    per_task: usize,
    loops: &'static Loops,
}

impl Small {
    /// `None` unless both operands are near, and `b` and the result have rows of whole vectors.
    pub(super) fn plan(problem: &Problem, planner: &Planner) -> Option<Self> {
        let Problem { dtype, sink, a, b, k, .. } = problem;
        // A single matrix is a batch of one.
        let added = usize::from(sink.extents.len() == 2);
        let extents = [&[1][..added], &sink.extents].concat();
        let [.., count, m, n] = extents[..] else { return None };
        let target = problem.plain_target().or_else(|| problem.added_target())?;
        let (loops, k_axis) = (Loops::new(planner.cpu.isa, *dtype), sink.extents.len());
        let has_vectors = |access: &Access| access.strides[k_axis - 1] == dtype.size() as isize;
        let is_near =
            |access: &Access| access.strides[k_axis].unsigned_abs().saturating_mul(*k) <= NEAR_BYTES;
        let work = (m * n).saturating_mul(*k);
        ([a, b].iter().all(|operand| operand.dtype == *dtype)
            && *k <= MAX_DEPTH
            && work <= if count > 1 { 4 * TASK_WORK } else { TASK_WORK }
            && n.is_multiple_of(loops.lanes)
            && [b, target].into_iter().all(has_vectors)
            && [a, b].into_iter().all(is_near))
        .then(|| Self {
            extents,
            k: *k,
            accesses: [a, b, target]
                .map(|x| Access { strides: [&[0][..added], &x.strides].concat(), ..x.clone() }),
            accumulates: problem.plain_target().is_none(),
            per_task: if planner.cpu.threads == 1 { count } else { TASK_WORK.div_ceil(work) },
            loops,
        })
    }

    /// # Safety
    /// `context` must be that of this matmul's program.
    pub unsafe fn run(&self, context: &Context) {
        let (axis, [a, b, target]) = (self.extents.len() - 3, &self.accesses);
        let (outer, count) = (&self.extents[..axis], self.extents[axis]);
        let (m_axis, n_axis, k_axis, runs) = (axis + 1, axis + 2, axis + 3, count.div_ceil(self.per_task));
        context.parallel(runs * outer.iter().product::<usize>(), |_, tasks| {
            let mut spans = [Span::default(); MAX_RANK];
            for task in tasks {
                let (mut rest, start) = (task / runs, task % runs * self.per_task);
                spans[axis].start = start;
                for (span, extent) in spans.iter_mut().zip(outer).rev() {
                    (rest, span.start) = (rest / extent, rest % extent);
                }
                let corner = |access: &Access| access.corner(&spans[..=axis], context);
                let panel = b.strides[n_axis] * self.loops.panel() as isize;
                let first = GemmBlock {
                    windows: None,
                    tall: Matrix { start: corner(a), step: a.strides[m_axis], k_step: a.strides[k_axis] },
                    panels: Matrix { start: corner(b), step: panel, k_step: b.strides[k_axis] },
                    result: corner(target),
                    result_step: target.strides[m_axis],
                    prefetches_result: false,
                    columns: self.extents[n_axis],
                    depth: self.k,
                    accumulates: self.accumulates,
                    streams: &[],
                    written_streams: 0,
                };
                let steps = [a, b, target].map(|access| access.strides[axis]);
                let series =
                    Series { count: self.per_task.min(count - start), rows: self.extents[m_axis], steps };
                // SAFETY: the matrices are inside the box, their rows are whole vectors, no two tasks share
                // one, and `loops` suits the processor.
                unsafe { (self.loops.multiply_series)(&first, &series) };
            }
        });
    }
}
