//! Loops with a fixed count. One whose rows never meet, as the sequences of a recurrent layer's batch do
//! not, needs no barrier between blocks, and so can be a single launch. Any other is unrolled.

use std::ops::Range;

use anfora_program::simplify::LoopNest;
use anfora_program::{InductionPointer, Inst, Kernel, Matmul, Step, View};

use super::axes::{needs_whole_rows, push_unit_row};
use super::epilogue::epilogue_of;
use super::{LaunchLowerer, MOST_POINTERS};
use crate::memory::{Memory, MemoryAccess};
use crate::source::{self, Launch, LoopSource, LoopStage};

/// With fewer iterations, loading the matrices into every block costs more than the launches do.
const FEWEST_ITERATIONS: usize = 4;
/// Many more rows than multiprocessors keep ordinary launches busy.
const MOST_ROWS: usize = 256;

impl LaunchLowerer<'_> {
    pub(super) fn repeat(&mut self, count: usize, inductions: &[InductionPointer], body: &[Step]) {
        for iteration in 0..count {
            inductions.iter().for_each(|induction| self.memory.move_induction(induction, iteration));
            if iteration == 0
                && let Some(launch) = self.as_one_launch(LoopSource { count, inductions }, body)
            {
                return self.launch(launch);
            }
            body.iter().for_each(|step| self.step(step));
        }
    }

    fn as_one_launch(&self, iterations: LoopSource, body: &[Step]) -> Option<Launch> {
        let matmul_rows = |step: &Step| if let Step::Matmul(matmul) = step { Some(matmul.m) } else { None };
        let kernel_rows =
            |step: &Step| if let Step::Kernel(kernel) = step { Some(kernel.row_count()) } else { None };
        let rows = body.iter().find_map(matmul_rows).or_else(|| body.iter().filter_map(kernel_rows).max())?;
        if !self.limits.tuning.row_loops || iterations.count < FEWEST_ITERATIONS || rows > MOST_ROWS {
            return None;
        }
        let stages: Vec<_> =
            body.iter().map(|step| stage(&self.memory, step, rows)).collect::<Option<_>>()?;
        let launch = source::row_loop(&self.memory, iterations, &stages, self.limits.shared_bytes)?;
        (launch.pointers.len() <= MOST_POINTERS && rows_never_meet(&self.memory, iterations, &stages))
            .then_some(launch)
    }
}

fn stage(memory: &Memory, step: &Step, rows: usize) -> Option<LoopStage> {
    match step {
        Step::Kernel(kernel) => Some(LoopStage { matmul: None, kernel: in_rows(kernel.clone(), rows)? }),
        Step::Matmul(matmul)
            if matmul.batch.is_empty() && matmul.m == rows && !memory.dtype(matmul.a.buffer).is_half() =>
        {
            let epilogue = epilogue_of(matmul);
            Some(LoopStage { matmul: Some(matmul.clone()), kernel: in_rows(epilogue, rows)? })
        }
        _ => None,
    }
}

/// Splits the first axis of an element-wise kernel in two, so that it has this many rows.
fn in_rows(mut kernel: Kernel, rows: usize) -> Option<Kernel> {
    let reduces = kernel.reduces_along_rows() || kernel.reduces_across_rows();
    if reduces || needs_whole_rows(&kernel) || !kernel.extents[0].is_multiple_of(rows) {
        return None;
    }
    let rest = kernel.extents[0] / rows;
    if rest > 1 {
        kernel.extents.splice(..1, [rows, rest]);
        kernel.strides_mut().for_each(|strides| strides.insert(0, strides[0].wrapping_mul(rest as isize)));
    }
    if kernel.extents.len() == 1 {
        push_unit_row(&mut kernel);
    }
    Some(Kernel { row_axis: 1, ..kernel })
}

/// How a loop's iterations use one view.
struct Use {
    all: MemoryAccess,
    /// The bytes from one row to the next; none for a matrix that is read once, by every row.
    pitch: Option<isize>,
    /// What the first row touches, but for moves by whole multiples of `rows · pitch`.
    first_row: Range<usize>,
}

/// Whether no row touches what another writes, and the matmuls' second operands stay the same.
fn rows_never_meet(memory: &Memory, iterations: LoopSource, stages: &[LoopStage]) -> bool {
    let rows = stages[0].kernel.extents[0];
    let by_rows = |view: &View, extents: &[usize], writes| {
        let (swept, mut extents) = iterations.sweep(view, extents);
        let (all, stride) = (memory.access(&swept, &extents, writes), view.strides[0]);
        let period = rows * stride.unsigned_abs();
        for (axis, (extent, step)) in extents.iter_mut().zip(&swept.strides).enumerate() {
            if axis == 1 || step.unsigned_abs().is_multiple_of(period) {
                *extent = 1;
            }
        }
        let pitch = Some(stride * memory.dtype(view.buffer).size() as isize);
        Use { all, pitch, first_row: memory.access(&swept, &extents, writes).bytes }
    };
    let mut uses = Vec::new();
    for LoopStage { matmul, kernel } in stages {
        if let Some(&Matmul { m, n, k, ref a, ref b, .. }) = matmul.as_ref() {
            if iterations.advance(b) != 0 {
                return false;
            }
            let all = memory.access(b, &[k, n], false);
            uses.extend([by_rows(a, &[m, k], false), Use { all, pitch: None, first_row: 0..0 }]);
        }
        uses.extend(kernel.writes().map(|view| by_rows(view, &kernel.extents, true)));
        uses.extend(kernel.body.iter().filter_map(|inst| match inst {
            Inst::Gather { view, extent, stride, .. } => {
                let reach = View { strides: [&view.strides[..], &[*stride]].concat(), ..view.clone() };
                Some(by_rows(&reach, &[&kernel.extents[..], &[*extent]].concat(), false))
            }
            _ => Some(by_rows(inst.view()?, &kernel.extents, false)),
        }));
    }
    // Modulo `rows · pitch`, each row must keep within a window of its own, one pitch wide.
    let apart = |a: &Use, b: &Use| match (a.pitch, b.pitch) {
        (Some(_), Some(_)) if rows == 1 => true,
        (Some(pitch), Some(other)) if pitch == other && pitch != 0 => {
            let (width, period) = (pitch.unsigned_abs(), rows * pitch.unsigned_abs());
            let holds = |a: &Range<usize>, b: &Range<usize>| {
                a.len().max((b.start + period - a.start % period) % period + b.len()) <= width
            };
            holds(&a.first_row, &b.first_row) || holds(&b.first_row, &a.first_row)
        }
        _ => false,
    };
    uses.iter().all(|a| uses.iter().all(|b| !a.all.conflicts_with(&b.all) || apart(a, b)))
}
