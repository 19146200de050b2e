//! Attention with an online softmax, as in FlashAttention (Dao et al., 2022).
//!
//! The scores exist a `tile` at a time, in a core's first-level cache, and tiles that the `mask` hides are
//! skipped. Tiles are multiplied by the matmul's microkernel, and `rows` has the loops between the matmuls.
//! The `forward` pass runs its vectors along the queries, and the `backward` pass along the keys, so that
//! neither sums across a vector. A step in `bf16` multiplies its tiles in `pairs`.
//!
//! Invariant: both passes add the terms of a score in the same order, so they get the same bits for it.

mod backward;
mod forward;
mod mask;
mod pairs;
mod rows;
mod tile;

use anfora_core::{DType, random_stream};
use anfora_program::{Attention, BufferId, Claim, Program, View};

use crate::gemm::{AMX_SIDE, Loops, TASK_WORK};
use crate::isa::Isa;
use crate::memory::Context;
use crate::nest::Planner;
use crate::widen::{self, Widen};
use pairs::PairUnit;
use rows::{Draws, RowLoops};
use tile::Strided;

/// Wider heads would not leave their tiles in the cache, and do better as plain matmuls.
const MAX_WIDTH: usize = 256;
/// With fewer queries or keys, filling the tiles costs more than storing the scores does.
const MIN_LENGTH: usize = 32;

/// In `f32`, and in `bf16` where a unit multiplies pairs of that.
pub fn claims(isa: Isa) -> impl Iterator<Item = Claim> {
    let dtypes = [DType::F32].into_iter().chain(PairUnit::is_in(isa).then_some(DType::BF16));
    dtypes.map(|dtype| Claim::Attention { dtype, max_width: MAX_WIDTH, min_length: MIN_LENGTH })
}

pub struct FlashAttention {
    step: Attention,
    mask_type: DType,
    /// The operands that are half floats.
    halves: Vec<(BufferId, Widen)>,
    loops: &'static Loops,
    /// For a step in `bf16`, unless the system refuses it.
    unit: Option<PairUnit>,
    row_loops: &'static RowLoops,
    /// The rows of a tile.
    rows: usize,
    /// The tiles, side by side, that a task takes for each block of rows that it packs.
    span: usize,
    /// The tasks that are handed out together.
    run: usize,
    /// Offsets in the shared scratch, for the backward pass: of the queries' statistics, of each task's progress,
    /// and of the queries' gradient in `f32`, if several tasks add to one in `bf16`.
    statistics: usize,
    progress: usize,
    totals: Option<usize>,
}

impl FlashAttention {
    pub fn plan(step: &Attention, program: &Program, planner: &mut Planner) -> Self {
        let (isa, dtype) = (planner.cpu.isa, |view: &View| program.buffer(view.buffer).dtype);
        let result = dtype(step.result());
        let unit = (result == DType::BF16).then(|| PairUnit::new(isa)).flatten();
        let rows = tile::rows_that_fit(planner.cpu.caches.first);
        let mut this = Self {
            step: step.clone(),
            mask_type: step.mask.as_ref().map_or(DType::F32, dtype),
            halves: (step.operands().iter())
                .filter_map(|operand| Some((operand.view.buffer, widen::for_type(dtype(operand.view), isa)?)))
                .collect(),
            loops: Loops::new(isa, DType::F32),
            unit,
            row_loops: RowLoops::new(isa),
            rows: if unit.is_some_and(|unit| unit.is_amx) { rows.next_multiple_of(AMX_SIDE) } else { rows },
            span: 1,
            run: 1,
            statistics: 0,
            progress: 0,
            totals: None,
        };
        let (tasks, floats) = if step.gradients.is_some() {
            this.plan_backward(result, planner)
        } else {
            this.plan_forward(planner)
        };
        this.run = (2.0 * TASK_WORK as f64 * tasks as f64 / step.operations()).ceil() as usize;
        let mut local = crate::memory::Scratch::default();
        local.reserve(floats, size_of::<f32>());
        planner.local = planner.local.max(local);
        this
    }

    /// # Safety
    /// `context` must be that of this step's program.
    pub unsafe fn run(&self, context: &Context) {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.step.gradients {
                Some(gradients) => self.backward(gradients, context),
                None => self.forward(context),
            }
        }
    }

    /// With this many, the threads finish together.
    fn wanted_tasks(&self, planner: &Planner) -> usize {
        if planner.cpu.threads == 1 { 1 } else { 4 * planner.cpu.threads }
    }

    /// The heads of keys.
    fn heads(&self) -> usize {
        self.step.batch.iter().product()
    }

    /// Calls `work` for each of `count` tasks, with `floats` of the thread's scratch.
    ///
    /// # Safety
    /// That scratch must have been reserved.
    unsafe fn for_each_task(
        &self,
        count: usize,
        floats: usize,
        context: &Context,
        work: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        context.parallel(count.div_ceil(self.run), |local, runs| {
            // SAFETY: the caller's promise. Any bits are a float.
            let scratch = unsafe { std::slice::from_raw_parts_mut(local.cast(), floats) };
            runs.flat_map(|run| run * self.run..count.min((run + 1) * self.run))
                .for_each(|task| work(task, scratch));
        });
    }

    /// The matrix that the `axes` of a view span after its leading ones, which `head` counts through.
    fn matrix(&self, view: &View, axes: usize, mut head: usize, size: usize, context: &Context) -> Strided {
        let (leading, own) = view.strides.split_at(view.strides.len() - axes);
        let extents = self.step.batch.iter().chain([&self.step.group]);
        let mut offset = view.offset as isize;
        for (at, &extent) in extents.rev().skip(self.step.batch.len() + 1 - leading.len()).enumerate() {
            offset += (head % extent) as isize * leading[leading.len() - 1 - at];
            head /= extent;
        }
        let step = |axis: usize| own.get(axis).map_or(0, |stride| stride.wrapping_mul(size as isize));
        Strided {
            start: context.address(view.buffer).wrapping_offset(offset * size as isize),
            steps: [step(0), step(1)],
            widen: None,
        }
    }

    /// One head of an operand that has a row for each query or key.
    fn floats(&self, view: &View, head: usize, context: &Context) -> Strided {
        let widen = self.halves.iter().find(|(buffer, _)| *buffer == view.buffer).map(|&(_, widen)| widen);
        Strided { widen, ..self.matrix(view, 2, head, if widen.is_some() { 2 } else { 4 }, context) }
    }

    /// The two terms of the log-sum-exp of one head, each as a column.
    fn log_sum_exp(&self, head: usize, context: &Context) -> [Strided; 2] {
        [0, 1].map(|term| self.matrix(&self.step.log_sum_exp[term], 1, head, size_of::<f32>(), context))
    }

    /// The random numbers of one head, if there is dropout, with a row for each query.
    ///
    /// # Safety
    /// `context` must be that of this step's program.
    unsafe fn draws(&self, head: usize, context: &Context) -> Option<Draws> {
        let (&Attention { queries, keys, .. }, dropout) = (&self.step, self.step.dropout.as_ref()?);
        Some(Draws {
            // SAFETY: the verifier has checked the view.
            stream: random_stream(unsafe { *context.first::<i64>(&dropout.key) }, dropout.site),
            first: head.wrapping_mul(queries).wrapping_mul(keys) as u32,
            steps: [keys as u32, 1],
            ratio: dropout.ratio as f32,
            scale: dropout.scale() as f32,
        })
    }
}

/// Splits scratch into pieces of these lengths.
fn carve<const N: usize>(mut scratch: &mut [f32], lengths: [usize; N]) -> [&mut [f32]; N] {
    lengths.map(|length| scratch.split_off_mut(..length).unwrap_or_default())
}

/// The blocks of at most `size` that cover `0..extent`.
fn blocks(
    extent: std::ops::Range<usize>,
    size: usize,
) -> impl Iterator<Item = std::ops::Range<usize>> + Clone {
    extent.clone().step_by(size).map(move |start| start..extent.end.min(start + size))
}
