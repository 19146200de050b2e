//! The backward pass. A task takes some keys of one head through all the queries that share it. Its tiles have
//! a row for each query and a lane for each key.
//!
//! A head's keys are dealt out in spans to a number of parts that follows from the shapes. Each part sums its
//! own terms of the queries' gradient, and the parts are added in order, so threads change no bit.

use std::ops::Range;

use anfora_program::{Attention, AttentionGradients};

use super::rows::QueryStatistics;
use super::tile::{LANES, Strided, padded};
use super::{FlashAttention, blocks, carve};
use crate::memory::Context;
use crate::nest::Planner;

/// Heads are cut into parts until there are this many tasks, or a head has this many parts.
const ENOUGH_TASKS: usize = 32;
const MAX_PARTS: usize = 8;

/// The floats of the five tiles that each tile of keys has: the keys twice, the values, and two gradients.
fn key_tiles(step: &Attention) -> [usize; 5] {
    [step.width, padded(step.width), step.value_width, step.width, step.value_width].map(|rows| rows * LANES)
}

impl FlashAttention {
    /// Gives the number of tasks, and the floats of a thread's scratch.
    pub(super) fn plan_backward(&mut self, planner: &mut Planner) -> (usize, usize) {
        let (tiles, wanted) =
            (self.step.keys.div_ceil(LANES), ENOUGH_TASKS.div_ceil(self.heads()).min(MAX_PARTS));
        let fitting =
            planner.cpu.caches.private / 2 / (key_tiles(&self.step).iter().sum::<usize>() * size_of::<f32>());
        // Under a causal mask, parts are even only if each has spans from both ends.
        self.span = fitting.min(tiles.div_ceil(wanted)).max(1);
        self.parts = wanted.min(tiles.div_ceil(self.span));
        if self.parts > 1 {
            self.partials =
                planner.shared.reserve(self.heads() * self.parts, self.partial_floats() * size_of::<f32>());
        }
        (self.heads() * self.parts, self.backward_scratch().iter().sum())
    }

    /// Those of one part's gradient by the queries.
    fn partial_floats(&self) -> usize {
        self.step.group * self.step.queries * padded(self.step.width)
    }

    fn backward_scratch(&self) -> [usize; 8] {
        let (step, rows) = (&self.step, self.rows);
        [
            self.span * key_tiles(step).iter().sum::<usize>(),
            rows * padded(step.width),
            rows * padded(step.value_width),
            rows * LANES.max(padded(step.value_width)),
            rows * LANES,
            self.mask_floats(),
            if self.parts == 1 { self.partial_floats() } else { 0 },
            step.group * step.queries * size_of::<QueryStatistics>() / size_of::<f32>(),
        ]
    }

    pub(super) unsafe fn backward(&self, gradients: &AttentionGradients, context: &Context) {
        let (parts, floats) = (self.parts, self.backward_scratch().iter().sum());
        let partial = |task: usize| {
            // SAFETY: it was reserved for each task, and only one thread at a time asks for that of a task.
            unsafe {
                let first = context.shared.add(self.partials).cast::<f32>();
                std::slice::from_raw_parts_mut(first.add(task * self.partial_floats()), self.partial_floats())
            }
        };
        // SAFETY: the caller's promise, with the scratch that was planned. Each task has keys of its own, and
        // then each has a head.
        unsafe {
            self.for_each_task(self.heads() * parts, floats, context, |task, scratch| {
                let shared = (parts > 1).then(|| partial(task));
                self.differentiate([task / parts, task % parts], gradients, shared, scratch, context);
            });
            if parts > 1 {
                context.parallel(self.heads(), |_, heads| {
                    for head in heads {
                        let total = partial(head * parts);
                        (1..parts).for_each(|part| (self.row_loops.add)(total, partial(head * parts + part)));
                        self.store_query_gradient(head, total, gradients, context);
                    }
                });
            }
        }
    }

    /// # Safety
    /// `context` must be that of this step's program, and no other thread may take this head.
    unsafe fn store_query_gradient(
        &self,
        head: usize,
        total: &mut [f32],
        gradients: &AttentionGradients,
        context: &Context,
    ) {
        let Attention { group, queries, width, .. } = self.step;
        for (member, total) in total.chunks_exact_mut(queries * padded(width)).enumerate() {
            let to = self.floats(&gradients.query, head * group + member, context);
            // SAFETY: the caller's promise.
            unsafe { (self.row_loops.copy)(Strided::of(total, padded(width)), to, [queries, width]) };
        }
    }

    /// Gathers what is known of each query of one head.
    ///
    /// # Safety
    /// `context` must be that of this step's program.
    unsafe fn gather_saved(
        &self,
        head: usize,
        d_output: Strided,
        saved: &mut [QueryStatistics],
        tiles: [&mut [f32]; 2],
        context: &Context,
    ) {
        let (output, terms) =
            (self.floats(&self.step.output, head, context), self.log_sum_exp(head, context));
        let ([ys, dys], width) = (tiles, self.step.value_width);
        let (stride, length) = (padded(width), width.next_multiple_of(4));
        for block in blocks(0..saved.len(), self.rows) {
            // SAFETY: the caller's promise.
            unsafe {
                self.load(ys, stride, output.at(block.start, 0), [block.len(), width]);
                self.load(dys, stride, d_output.at(block.start, 0), [block.len(), width]);
                for (query, (y, dy)) in block.zip(ys.chunks_exact(stride).zip(dys.chunks_exact(stride))) {
                    let pairs = y[..length].as_chunks::<4>().0.iter().zip(dy.as_chunks::<4>().0);
                    let sums = pairs
                        .fold([0.0; 4], |sums, (y, dy)| std::array::from_fn(|at| sums[at] + y[at] * dy[at]));
                    saved[query] = [*terms[0].float(query, 0), *terms[1].float(query, 0), sums.iter().sum()];
                }
            }
        }
    }

    /// One part of one head. Without a `shared` place for its gradient by the queries, it is the only part.
    ///
    /// # Safety
    /// `context` must be that of this step's program, and no other thread may take this part.
    unsafe fn differentiate(
        &self,
        [head, part]: [usize; 2],
        gradients: &AttentionGradients,
        shared: Option<&mut [f32]>,
        scratch: &mut [f32],
        context: &Context,
    ) {
        let (step @ &Attention { group, queries, width, value_width, .. }, loops) =
            (&self.step, self.row_loops);
        let [packed, query_tile, dy_tile, scores, d_scores, spare, own, saved] =
            carve(scratch, self.backward_scratch());
        let (d_queries, saved) = (shared.unwrap_or(own), saved.as_chunks_mut().0);
        let [key, value, d_key, d_value] = [&step.key, &step.value, &gradients.key, &gradients.value]
            .map(|view| self.floats(view, head, context));
        let (stride, dy_stride, tile_floats) =
            (padded(width), padded(value_width), key_tiles(step).iter().sum());
        // Dealing the spans back and forth evens out a causal mask.
        let is_own = |at: usize| [part, 2 * self.parts - 1 - part].contains(&(at % (2 * self.parts)));
        let spans = blocks(0..step.keys, self.span * LANES).enumerate().filter(|(at, _)| is_own(*at));
        // SAFETY: the verifier has checked the views at the step's extents, inside which all these ranges lie.
        // The pieces of scratch have room for these tiles, and the loops suit the processor.
        unsafe {
            d_queries.fill(0.0);
            for (member, saved) in saved.chunks_exact_mut(queries).enumerate() {
                let d_output = self.floats(&gradients.output, head * group + member, context);
                self.gather_saved(head * group + member, d_output, saved, [scores, dy_tile], context);
            }
            for (_, span) in spans {
                for (range, tiles) in blocks(span.clone(), LANES).zip(packed.chunks_exact_mut(tile_floats)) {
                    self.pack_keys(tiles, [key, value].map(|x| x.at(range.start, 0)), range.len());
                }
                for member in 0..group {
                    let own_head = head * group + member;
                    let [query, d_output] =
                        [&step.query, &gradients.output].map(|view| self.floats(view, own_head, context));
                    let (mask, draws) = (self.mask(own_head, context), self.draws(own_head, context));
                    for block in blocks(if step.causal { span.start } else { 0 }..queries, self.rows) {
                        let (rows, first, mut is_packed) =
                            (block.len(), member * queries + block.start, false);
                        for (range, tiles) in
                            blocks(span.clone(), LANES).zip(packed.chunks_exact_mut(tile_floats))
                        {
                            let Some(visible) = self.visible(mask, block.clone(), range) else { continue };
                            if !std::mem::replace(&mut is_packed, true) {
                                self.load(query_tile, stride, query.at(block.start, 0), [rows, width]);
                                (loops.scale)(&mut query_tile[..rows * stride], step.scale as f32);
                                self.load(
                                    dy_tile,
                                    dy_stride,
                                    d_output.at(block.start, 0),
                                    [rows, value_width],
                                );
                            }
                            let [keys_t, keys, values_t, d_keys_t, d_values_t] =
                                carve(tiles, key_tiles(step));
                            let (count, lanes) = (visible.keys.len(), self.whole_vectors(visible.keys.len()));
                            let (scores, d_scores) =
                                (&mut scores[..rows * LANES], &mut d_scores[..rows * LANES]);
                            let (q, dy) = (Strided::of(query_tile, stride), Strided::of(dy_tile, dy_stride));
                            let tile = |floats: &mut [f32]| Strided::of(floats, LANES);

                            self.multiply(tile(scores), [q, tile(keys_t)], [rows, lanes, width], false);
                            self.apply_masks(scores, &visible, true, spare);
                            self.multiply(
                                tile(d_scores),
                                [dy, tile(values_t)],
                                [rows, lanes, value_width],
                                false,
                            );
                            if let Some(draws) = draws {
                                (loops.draw)(
                                    &mut spare[..rows * LANES],
                                    draws.at(block.start, visible.keys.start),
                                    lanes,
                                );
                                (loops.multiply)(d_scores, spare, lanes);
                            }
                            (loops.unfold)(scores, d_scores, &saved[first..], lanes);
                            if draws.is_some() {
                                (loops.multiply)(scores, spare, lanes);
                            }
                            self.multiply(
                                tile(d_values_t),
                                [dy.transposed(), tile(scores)],
                                [value_width, lanes, rows],
                                true,
                            );
                            self.multiply(
                                tile(d_keys_t),
                                [q.transposed(), tile(d_scores)],
                                [width, lanes, rows],
                                true,
                            );
                            let d_query = Strided::of(&mut d_queries[first * stride..], stride);
                            self.multiply(
                                d_query,
                                [tile(d_scores), Strided::of(keys, stride)],
                                [rows, width, count],
                                true,
                            );
                        }
                    }
                }
                for (range, tiles) in blocks(span, LANES).zip(packed.chunks_exact_mut(tile_floats)) {
                    self.store_key_gradients(tiles, [d_key, d_value], range);
                }
            }
            if self.parts == 1 {
                self.store_query_gradient(head, d_queries, gradients, context);
            }
        }
    }

    /// Fills the [`key_tiles`] from `count` keys and values.
    ///
    /// # Safety
    /// Both matrices must have that many rows.
    unsafe fn pack_keys(&self, tiles: &mut [f32], [key, value]: [Strided; 2], count: usize) {
        let Attention { width, value_width, scale, .. } = self.step;
        let [keys_t, keys, values_t, d_keys_t, d_values_t] = carve(tiles, key_tiles(&self.step));
        // SAFETY: the caller's promise, and the loops suit the processor.
        unsafe {
            self.load(keys, padded(width), key, [count, width]);
            self.load(keys_t, LANES, Strided::of(keys, padded(width)).transposed(), [width, count]);
            self.load(values_t, LANES, value.transposed(), [value_width, count]);
            (self.row_loops.scale)(&mut keys[..count * padded(width)], scale as f32);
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
            unsafe {
                (self.row_loops.copy)(Strided::of(total, LANES).transposed(), to.at(keys.start, 0), extents)
            };
        }
    }
}
