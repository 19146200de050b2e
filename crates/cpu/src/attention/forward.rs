//! The forward pass. A task takes some queries of one head through all its keys. Its tiles have a row for
//! each key and a lane for each query.

use anfora_program::Attention;

use super::rows::{NextRows, Running};
use super::tile::{LANES, Strided, padded};
use super::{FlashAttention, blocks, carve};
use crate::memory::Context;
use crate::nest::Planner;

/// With this many tiles of queries to a task, packing the keys and values costs little.
const MAX_SPAN: usize = 8;

impl FlashAttention {
    /// Gives the number of tasks, and the floats of a thread's scratch. No query depends on another, so the
    /// threads may decide how many a task takes.
    pub(super) fn plan_forward(&mut self, planner: &Planner) -> (usize, usize) {
        let tiles = self.step.queries.div_ceil(LANES);
        let wanted = self.wanted_tasks(planner).div_ceil(self.heads() * self.step.group);
        let tile_bytes = 4 * LANES * (self.step.width + self.step.value_width);
        let fitting = (planner.cpu.caches.private / 2 / tile_bytes).clamp(1, MAX_SPAN);
        self.span = tiles.div_ceil(tiles.div_ceil(fitting).max(wanted));
        (self.forward_tasks(), self.forward_scratch().iter().sum())
    }

    fn forward_tasks(&self) -> usize {
        self.heads() * self.step.group * self.step.queries.div_ceil(self.span * LANES)
    }

    fn forward_scratch(&self) -> [usize; 7] {
        let (&Attention { width, value_width, .. }, rows) = (&self.step, self.rows);
        let queries = self.span * LANES;
        [
            padded(width) * queries,
            value_width * queries,
            rows * padded(width),
            rows * padded(value_width),
            self.transpose_floats(value_width),
            rows * LANES,
            self.spare_floats(),
        ]
    }

    pub(super) unsafe fn forward(&self, context: &Context) {
        let (queries, size) = (self.step.queries, self.span * LANES);
        let (per_head, floats) = (queries.div_ceil(size), self.forward_scratch().iter().sum());
        // SAFETY: the caller's promise, with the scratch that was planned. Each task has queries of its own.
        unsafe {
            self.for_each_task(self.forward_tasks(), floats, context, |task, scratch| {
                // Under a causal mask the last queries take longest, so they start first.
                let start = (per_head - 1 - task % per_head) * size;
                self.attend(task / per_head, start..queries.min(start + size), scratch, context);
            });
        }
    }

    /// # Safety
    /// `context` must be that of this step's program, and no other thread may take these queries.
    unsafe fn attend(
        &self,
        head: usize,
        own: std::ops::Range<usize>,
        scratch: &mut [f32],
        context: &Context,
    ) {
        let (step @ &Attention { width, value_width, .. }, loops) = (&self.step, self.row_loops);
        let [queries, outputs, keys, values, paired_values, scores, spare] =
            carve(scratch, self.forward_scratch());
        let [key, value] = [&step.key, &step.value].map(|view| self.floats(view, head / step.group, context));
        let (query, mask) = (self.floats(&step.query, head, context), self.mask(head, context));
        let mut running = [Running { largest: [f32::NEG_INFINITY; LANES], sum: [0.0; LANES] }; MAX_SPAN];
        let tiles = blocks(own.clone(), LANES);
        // SAFETY: the verifier has checked the views at the step's extents, inside which all these ranges lie.
        // The pieces of scratch have room for these tiles, and the loops suit the processor.
        unsafe {
            let draws = self.draws(head, context);
            outputs.fill(0.0);
            for (range, tile) in tiles.clone().zip(queries.chunks_exact_mut(padded(width) * LANES)) {
                if range.len() < LANES {
                    tile.fill(0.0);
                }
                self.load(tile, LANES, query.at(range.start, 0).transposed(), [width, range.len()]);
                self.scale_early(&mut tile[..width * LANES]);
                self.make_wide(Strided::of(tile, LANES), [width, range.len()]);
            }
            for block in blocks(0..if step.causal { step.keys.min(own.end) } else { step.keys }, self.rows) {
                let mut packed = None;
                let mut next = [(key, width), (value, value_width)]
                    .map(|(matrix, width)| NextRows::of(matrix.at(block.end, 0), width))
                    .into_iter();
                for (at, range) in tiles.clone().enumerate() {
                    let Some(visible) = self.visible(mask, range, block.clone()) else { continue };
                    let [keys, values_t] = *packed.get_or_insert_with(|| {
                        let [key_extents, value_extents] =
                            [width, value_width].map(|width| [block.len(), width]);
                        self.load(keys, padded(width), key.at(block.start, 0), key_extents);
                        self.load(values, padded(value_width), value.at(block.start, 0), value_extents);
                        let (keys, values) =
                            (Strided::of(keys, padded(width)), Strided::of(values, padded(value_width)));
                        [
                            self.tall(keys, key_extents, keys),
                            self.tall_transpose(values, value_extents, paired_values),
                        ]
                    });
                    let (rows, lanes) = (visible.keys.len(), self.whole_vectors(visible.queries.len()));
                    let used = ..rows * LANES;
                    let output = &mut outputs[at * value_width * LANES..][..value_width * LANES];
                    let queries = Strided::of(&mut queries[at * padded(width) * LANES..], LANES);
                    self.multiply(Strided::of(scores, LANES), [keys, queries], [rows, lanes, width], false);
                    self.scale_late(&mut scores[used]);
                    self.apply_masks(&mut scores[used], &visible, false, spare);
                    (loops.fold)(
                        &mut scores[used],
                        &mut running[at],
                        output,
                        lanes,
                        next.next().unwrap_or_default(),
                    );
                    if let Some(draws) = draws {
                        let draws = draws.at(visible.queries.start, block.start).transposed();
                        (loops.draw)(&mut spare[used], draws, lanes);
                        (loops.multiply)(&mut scores[used], spare, lanes);
                    }
                    let powers = Strided::of(scores, LANES);
                    self.make_wide(powers, [rows, lanes]);
                    self.multiply(
                        Strided::of(output, LANES),
                        [values_t, powers],
                        [value_width, lanes, rows],
                        true,
                    );
                }
            }
            for ((range, output), running) in
                tiles.zip(outputs.chunks_exact_mut(value_width * LANES)).zip(&running)
            {
                self.finish(head, range, output, running, context);
            }
        }
    }

    /// Divides a tile of outputs by their sums, and stores them with their log-sum-exp.
    ///
    /// # Safety
    /// As for [`attend`](Self::attend).
    unsafe fn finish(
        &self,
        head: usize,
        queries: std::ops::Range<usize>,
        output: &mut [f32],
        running: &Running,
        context: &Context,
    ) {
        let (terms, mut factors) = (self.log_sum_exp(head, context), [0.0; LANES]);
        let to = self.floats(&self.step.output, head, context).at(queries.start, 0);
        // SAFETY: the caller's promise.
        unsafe {
            for (lane, query) in queries.clone().enumerate() {
                let (largest, sum) = (running.largest[lane], running.sum[lane]);
                let is_zero = sum == 0.0 && self.step.zero_if_masked;
                factors[lane] = if is_zero { 0.0 } else { sum.recip() };
                *terms[0].float(query, 0) = if is_zero { 0.0 } else { largest };
                *terms[1].float(query, 0) = if is_zero {
                    0.0
                } else if sum == 0.0 {
                    f32::NAN
                } else {
                    sum.ln()
                };
            }
            (self.row_loops.scale_lanes)(output, &factors, self.whole_vectors(queries.len()));
            self.store(Strided::of(output, LANES).transposed(), to, [queries.len(), self.step.value_width]);
        }
    }
}
