//! The backward pass. A task takes a span of one head's keys through all the queries that share it. Its tiles
//! have a row for each query and a lane for each key.
//!
//! The spans of a head add to the queries' gradient in order: each follows the one before it down the queries,
//! a block behind at least. So threads change no bit, and the gradient needs no copy for each of them.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anfora_core::DType;
use anfora_program::{Attention, AttentionGradients};

use super::mask::VisibleTile;
use super::rows::{Draws, NextRows, QueryStatistics};
use super::tile::{LANES, Strided, padded};
use super::{FlashAttention, blocks, carve};
use crate::memory::{CACHE_LINE, Context};
use crate::nest::Planner;
use crate::pool::wait_until;

/// The floats of the five tiles that each tile of keys has: the keys twice, the values, and two gradients.
fn key_tiles(step: &Attention) -> [usize; 5] {
    let [width, value_width] = [step.width, step.value_width];
    [padded(width), padded(width), padded(value_width), width, value_width].map(|rows| rows * LANES)
}

/// A block of queries in a thread's scratch.
struct QueryBlock<'a> {
    /// The scaled queries, their gradient, and that of their outputs.
    tiles: [Strided; 3],
    /// Those of the first and the last.
    transposes: [Strided; 2],
    statistics: &'a [QueryStatistics],
    draws: Option<Draws>,
}

impl FlashAttention {
    /// Gives the number of tasks, and the floats of a thread's scratch.
    pub(super) fn plan_backward(&mut self, result: DType, planner: &mut Planner) -> (usize, usize) {
        let (tiles, tile_bytes) =
            (self.step.keys.div_ceil(LANES), 4 * key_tiles(&self.step).iter().sum::<usize>());
        let fitting = (planner.cpu.caches.private * 3 / 4 / tile_bytes).max(1);
        self.span =
            tiles.div_ceil(tiles.div_ceil(fitting).max(self.wanted_tasks(planner).div_ceil(self.heads())));
        let queries = self.heads() * self.step.group * self.step.queries;
        self.statistics = planner.shared.reserve(queries, size_of::<QueryStatistics>());
        let needs_totals = result.is_half() && self.spans() > 1;
        self.totals = needs_totals.then(|| planner.shared.reserve(queries, 4 * self.step.width));
        self.progress = planner.shared.reserve(self.heads() * self.spans(), CACHE_LINE);
        (self.heads() * self.spans(), self.backward_scratch().iter().sum())
    }

    fn spans(&self) -> usize {
        self.step.keys.div_ceil(self.span * LANES)
    }

    fn backward_scratch(&self) -> [usize; 9] {
        let (step, rows) = (&self.step, self.rows);
        [
            self.span * key_tiles(step).iter().sum::<usize>(),
            rows * padded(step.width),
            rows * padded(step.width),
            rows * padded(step.value_width),
            self.transpose_floats(step.width),
            self.transpose_floats(step.value_width),
            rows * LANES.max(padded(step.value_width)),
            rows * LANES,
            self.spare_floats(),
        ]
    }

    /// The rows of the queries' gradient that a task has finished, counting through a group's heads.
    ///
    /// # Safety
    /// `context` must be that of this step's program.
    unsafe fn progress<'c>(&self, task: usize, context: &'c Context) -> &'c AtomicUsize {
        // SAFETY: a cache line was reserved for each task, and nothing else uses it during this step.
        unsafe { AtomicUsize::from_ptr(context.shared.add(self.progress + task * CACHE_LINE).cast()) }
    }

    pub(super) unsafe fn backward(&self, gradients: &AttentionGradients, context: &Context) {
        let (tasks, next) = (self.heads() * self.spans(), AtomicUsize::new(0));
        // SAFETY: the caller's promise, with the scratch that was planned. Each task is taken once.
        unsafe {
            (0..tasks - self.heads()).for_each(|task| self.progress(task, context).store(0, Relaxed));
            self.for_each_task(tasks, self.backward_scratch().iter().sum(), context, |task, scratch| {
                // Tasks that wait for earlier ones must start after them.
                let task = if self.spans() > 1 { next.fetch_add(1, Relaxed) } else { task };
                self.differentiate(task, gradients, scratch, context);
            });
        }
    }

    /// # Safety
    /// `context` must be that of this step's program. No other thread may take this task, and all earlier ones
    /// must have been taken.
    unsafe fn differentiate(
        &self,
        task: usize,
        gradients: &AttentionGradients,
        scratch: &mut [f32],
        context: &Context,
    ) {
        let step @ &Attention { group, queries, width, value_width, .. } = &self.step;
        let (head, start) = (task % self.heads(), task / self.heads() * self.span * LANES);
        let (span, tile_floats) =
            (start..step.keys.min(start + self.span * LANES), key_tiles(step).iter().sum());
        let [packed, q, dq, dy, q_t, dy_t, scores, d_scores, spare] = carve(scratch, self.backward_scratch());
        let [key, value, d_key, d_value] = [&step.key, &step.value, &gradients.key, &gradients.value]
            .map(|view| self.floats(view, head, context));
        let (stride, dy_stride) = (padded(width), padded(value_width));
        // SAFETY: the verifier has checked the views at the step's extents, inside which all these ranges lie.
        // The scratch has room for these tiles, and the loops suit the processor. A row's gradient and
        // statistics are this task's alone from the end of its wait until it reports that row as finished.
        unsafe {
            for (range, tiles) in blocks(span.clone(), LANES).zip(packed.chunks_exact_mut(tile_floats)) {
                self.pack_keys(tiles, [key, value].map(|x| x.at(range.start, 0)), range.len());
            }
            // Blocks must not move with the span, as they decide the order of the keys' sums.
            let first_query = if step.causal { start - start % self.rows } else { 0 };
            for (member, own_head) in (head * group..(head + 1) * group).enumerate() {
                let [query, d_query, d_output] = [&step.query, &gradients.query, &gradients.output]
                    .map(|view| self.floats(view, own_head, context));
                let (mask, draws) = (self.mask(own_head, context), self.draws(own_head, context));
                let statistics =
                    context.shared.add(self.statistics).cast::<QueryStatistics>().add(own_head * queries);
                let totals = self.totals.map(|offset| Strided {
                    start: context.shared.add(offset + 4 * own_head * queries * width),
                    steps: [4 * width as isize, 4],
                    widen: None,
                });
                for block in blocks(first_query..queries, self.rows) {
                    let (rows, end) = (block.len(), member * queries + block.end);
                    if let Some(earlier) = task.checked_sub(self.heads()) {
                        wait_until(|| self.progress(earlier, context).load(Acquire) >= end);
                    }
                    let statistics = std::slice::from_raw_parts_mut(statistics.add(block.start), rows);
                    let mut visible = blocks(span.clone(), LANES)
                        .zip(packed.chunks_exact_mut(tile_floats))
                        .filter_map(|(keys, tiles)| Some((self.visible(mask, block.clone(), keys)?, tiles)))
                        .peekable();
                    if start == 0 || visible.peek().is_some() {
                        self.load(q, stride, query.at(block.start, 0), [rows, width]);
                        self.scale_early(&mut q[..rows * stride]);
                        self.load(dy, dy_stride, d_output.at(block.start, 0), [rows, value_width]);
                        if start == 0 {
                            dq[..rows * stride].fill(0.0);
                            self.find_statistics(own_head, block.start, statistics, [scores, dy], context);
                        } else {
                            self.load(
                                dq,
                                stride,
                                totals.unwrap_or(d_query).at(block.start, 0),
                                [rows, width],
                            );
                        }
                        let (q, dy) = (Strided::of(q, stride), Strided::of(dy, dy_stride));
                        let transposes = [
                            self.tall_transpose(q, [rows, width], q_t),
                            self.tall_transpose(dy, [rows, value_width], dy_t),
                        ];
                        let tiles = [
                            self.tall(q, [rows, width], q),
                            Strided::of(dq, stride),
                            self.tall(dy, [rows, value_width], dy),
                        ];
                        let own = QueryBlock { tiles, transposes, statistics, draws };
                        let mut next =
                            [(query, width), (totals.unwrap_or(d_query), width), (d_output, value_width)]
                                .map(|(matrix, width)| NextRows::of(matrix.at(block.end, 0), width))
                                .into_iter();
                        for (visible, keys) in visible {
                            let next = next.next().unwrap_or_default();
                            self.differentiate_tile(&own, &visible, keys, [scores, d_scores, spare], next);
                        }
                        for to in totals.into_iter().chain([d_query]) {
                            self.store(tiles[1], to.at(block.start, 0), [rows, width]);
                        }
                    }
                    if span.end < step.keys {
                        self.progress(task, context).store(end, Release);
                    }
                }
            }
            for (range, tiles) in blocks(span, LANES).zip(packed.chunks_exact_mut(tile_floats)) {
                self.store_key_gradients(tiles, [d_key, d_value], range);
            }
        }
    }

    /// Adds one tile's terms to the gradients of its queries, keys and values.
    ///
    /// # Safety
    /// `visible` must be a tile of these queries and keys.
    unsafe fn differentiate_tile(
        &self,
        queries: &QueryBlock,
        visible: &VisibleTile,
        keys: &mut [f32],
        [scores, d_scores, spare]: [&mut [f32]; 3],
        next: NextRows,
    ) {
        let (&Attention { width, value_width, .. }, loops) = (&self.step, self.row_loops);
        let [keys_t, keys, values_t, d_keys_t, d_values_t] = carve(keys, key_tiles(&self.step));
        let (rows, count, [q, dq, dy]) = (visible.queries.len(), visible.keys.len(), queries.tiles);
        let (used, [q_t, dy_t]) = (..rows * LANES, queries.transposes);
        let (lanes, tile) = (self.whole_vectors(count), |floats: &mut [f32]| Strided::of(floats, LANES));
        // SAFETY: the caller's promise, and the loops suit the processor.
        unsafe {
            self.multiply(tile(scores), [q, tile(keys_t)], [rows, lanes, width], false);
            self.scale_late(&mut scores[used]);
            self.apply_masks(&mut scores[used], visible, true, spare);
            self.multiply(tile(d_scores), [dy, tile(values_t)], [rows, lanes, value_width], false);
            if let Some(draws) = queries.draws {
                (loops.draw)(&mut spare[used], draws.at(visible.queries.start, visible.keys.start), lanes);
                (loops.multiply)(&mut d_scores[used], spare, lanes);
            }
            (loops.unfold)(&mut scores[used], d_scores, queries.statistics, lanes, next);
            if queries.draws.is_some() {
                (loops.multiply)(&mut scores[used], spare, lanes);
            }
            self.scale_late(&mut d_scores[used]);
            let by_rows = self.tall(tile(d_scores), [rows, count], tile(spare));
            self.multiply(dq, [by_rows, Strided::of(keys, padded(width))], [rows, width, count], true);
            self.make_wide(tile(d_scores), [rows, lanes]);
            self.multiply(tile(d_keys_t), [q_t, tile(d_scores)], [width, lanes, rows], true);
            self.make_wide(tile(scores), [rows, lanes]);
            self.multiply(tile(d_values_t), [dy_t, tile(scores)], [value_width, lanes, rows], true);
        }
    }

    /// Finds the statistics of a head's queries from `first` on. `dys` holds their outputs' gradient.
    ///
    /// # Safety
    /// `context` must be that of this step's program, and the head must have these queries.
    unsafe fn find_statistics(
        &self,
        head: usize,
        first: usize,
        statistics: &mut [QueryStatistics],
        [ys, dys]: [&mut [f32]; 2],
        context: &Context,
    ) {
        let (output, terms) =
            (self.floats(&self.step.output, head, context), self.log_sum_exp(head, context));
        let (width, stride) = (self.step.value_width, padded(self.step.value_width));
        // SAFETY: the caller's promise.
        unsafe {
            self.load(ys, stride, output.at(first, 0), [statistics.len(), width]);
            let rows = ys.chunks_exact(stride).zip(dys.chunks_exact(stride));
            for ((query, statistics), (y, dy)) in (first..).zip(statistics).zip(rows) {
                let pairs =
                    y[..width.next_multiple_of(4)].as_chunks::<4>().0.iter().zip(dy.as_chunks::<4>().0);
                let sums =
                    pairs.fold([0.0; 4], |sums, (y, dy)| std::array::from_fn(|at| sums[at] + y[at] * dy[at]));
                *statistics = [*terms[0].float(query, 0), *terms[1].float(query, 0), sums.iter().sum()];
            }
        }
    }

    /// Fills the [`key_tiles`] from `count` keys and values.
    ///
    /// # Safety
    /// Both matrices must have that many rows.
    unsafe fn pack_keys(&self, tiles: &mut [f32], [key, value]: [Strided; 2], count: usize) {
        let Attention { width, value_width, .. } = self.step;
        let [keys_t, keys, values_t, d_keys_t, d_values_t] = carve(tiles, key_tiles(&self.step));
        // SAFETY: the caller's promise, and the loops suit the processor.
        unsafe {
            self.load(keys, padded(width), key, [count, width]);
            self.load(keys_t, LANES, Strided::of(keys, padded(width)).transposed(), [width, count]);
            self.load(values_t, LANES, value.transposed(), [value_width, count]);
            self.scale_early(&mut keys[..count * padded(width)]);
            self.make_wide(Strided::of(keys, padded(width)), [count, width]);
            self.make_wide(Strided::of(keys_t, LANES), [width, count]);
            self.make_wide(Strided::of(values_t, LANES), [value_width, count]);
        }
        [d_keys_t, d_values_t].into_iter().for_each(|total| total.fill(0.0));
    }

    /// # Safety
    /// The gradients must have these rows, and no other thread may take them.
    unsafe fn store_key_gradients(&self, tiles: &mut [f32], gradients: [Strided; 2], keys: Range<usize>) {
        let [.., d_keys_t, d_values_t] = carve(tiles, key_tiles(&self.step));
        for (total, to) in [d_keys_t, d_values_t].into_iter().zip(gradients) {
            let extents = [keys.len(), total.len() / LANES];
            // SAFETY: the caller's promise.
            unsafe { self.store(Strided::of(total, LANES).transposed(), to.at(keys.start, 0), extents) };
        }
    }
}
