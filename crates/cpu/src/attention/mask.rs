//! What the masks do to a tile of scores: hide all of it, which saves its work, some of it, or nothing.

use std::ops::Range;

use anfora_core::DType;
use half::bf16;

use super::FlashAttention;
use super::tile::{GRANULE, LANES, Strided};
use crate::memory::Context;

/// The queries and keys of a tile that is not hidden.
pub struct VisibleTile {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    /// The part of the mask to add, unless it is all zeros.
    mask: Option<Strided>,
}

/// Whether all the elements of a matrix are `hidden`, and whether all are `neutral`.
///
/// # Safety
/// The matrix must be valid for these extents.
unsafe fn classify<T: Copy + PartialEq>(
    mask: Strided,
    extents: [usize; 2],
    hidden: T,
    neutral: T,
) -> [bool; 2] {
    let [rows, columns] = [0, 1].map(|axis| if mask.steps[axis] == 0 { 1 } else { extents[axis] });
    let mut all = [true; 2];
    for row in 0..rows {
        let note = |[a, b]: [bool; 2], x: T| [a & (x == hidden), b & (x == neutral)];
        let first = mask.at(row, 0);
        // SAFETY: the caller's promise.
        all = unsafe {
            if mask.steps[1] == size_of::<T>() as isize {
                std::slice::from_raw_parts(first.start.cast::<T>(), columns).iter().copied().fold(all, note)
            } else {
                (0..columns).map(|column| *first.at(0, column).start.cast::<T>()).fold(all, note)
            }
        };
        if all == [false; 2] {
            break;
        }
    }
    all
}

impl FlashAttention {
    /// The floats of the scratch that holds nothing from one use to the next. Masks take the most of it.
    pub(super) fn spare_floats(&self) -> usize {
        2 * self.rows * LANES
    }

    /// One head of the mask, with a row for each query.
    pub(super) fn mask(&self, head: usize, context: &Context) -> Option<Strided> {
        self.step.mask.as_ref().map(|mask| self.matrix(mask, 2, head, self.mask_type.size(), context))
    }

    /// `None` if these queries see none of these keys. The last keys and queries are left out if they are hidden.
    ///
    /// # Safety
    /// `mask` must be the step's, and the ranges inside its extents.
    pub(super) unsafe fn visible(
        &self,
        mask: Option<Strided>,
        mut queries: Range<usize>,
        mut keys: Range<usize>,
    ) -> Option<VisibleTile> {
        if self.step.causal {
            keys.end = keys.end.min(queries.end);
        }
        if keys.is_empty() {
            return None;
        }
        let Some(mask) = mask.map(|mask| mask.at(queries.start, keys.start)) else {
            return Some(VisibleTile { queries, keys, mask });
        };
        // SAFETY: the caller's promise, for a part of the tile.
        let classify = |part: Strided, extents: [usize; 2]| unsafe {
            match self.mask_type {
                DType::Bool => classify(part, extents, 0u8, 1),
                DType::BF16 => classify(part, extents, bf16::NEG_INFINITY.to_bits(), 0),
                _ => classify(part, extents, f32::NEG_INFINITY, 0.0),
            }
        };
        let mut extents = [queries.len(), keys.len()];
        let [is_hidden, mut is_neutral] = classify(mask, extents);
        if !is_hidden && !is_neutral {
            // Either axis may lie along the vectors, and the loops over rows take the widest at a time.
            for axis in 0..2 {
                loop {
                    let (mut start, mut last) = ([0; 2], extents);
                    start[axis] = (extents[axis] - 1) / GRANULE * GRANULE;
                    last[axis] -= start[axis];
                    if !classify(mask.at(start[0], start[1]), last)[0] {
                        break;
                    }
                    extents[axis] = start[axis];
                }
            }
            (queries.end, keys.end) = (queries.start + extents[0], keys.start + extents[1]);
            is_neutral = classify(mask, extents)[1];
        }
        (!is_hidden).then(|| VisibleTile { queries, keys, mask: (!is_neutral).then_some(mask) })
    }

    /// Applies the masks to the scores of a visible tile. The tile's rows are its queries, or else its keys.
    ///
    /// # Safety
    /// The tile must come from [`visible`](Self::visible), and fit the scores.
    pub(super) unsafe fn apply_masks(
        &self,
        scores: &mut [f32],
        visible: &VisibleTile,
        rows_are_queries: bool,
        scratch: &mut [f32],
    ) {
        let VisibleTile { queries, keys, mask } = visible;
        if let Some(mut mask) = *mask {
            let (added, widened) = scratch.split_at_mut(self.rows * LANES);
            let mut extents = [queries.len(), keys.len()];
            // SAFETY: the caller's promise.
            mask = unsafe {
                match self.mask_type {
                    DType::Bool => {
                        widen(mask, extents, widened, |x: u8| if x == 0 { f32::NEG_INFINITY } else { 0.0 })
                    }
                    DType::BF16 => widen(mask, extents, widened, bf16::to_f32),
                    _ => mask,
                }
            };
            if !rows_are_queries {
                (mask, extents) = (mask.transposed(), [extents[1], extents[0]]);
            }
            // SAFETY: the caller's promise, and the loops suit the processor.
            unsafe {
                added[..extents[0] * LANES].fill(0.0);
                (self.row_loops.copy)(mask, Strided::of(added, LANES), extents);
                (self.row_loops.add)(scores, added);
            }
        }
        // The last vector may reach keys that the tile leaves out.
        let end = if rows_are_queries { keys.start + self.whole_vectors(keys.len()) } else { keys.end };
        if !self.step.causal || end <= queries.start + 1 {
            return;
        }
        for (at, row) in scores.chunks_exact_mut(LANES).enumerate() {
            let hidden = match rows_are_queries {
                true => (queries.start + at + 1).saturating_sub(keys.start).min(LANES)..LANES,
                false => 0..(keys.start + at).saturating_sub(queries.start).min(LANES),
            };
            row[hidden].fill(f32::NEG_INFINITY);
        }
    }
}

/// A mask as the floats that it adds. An axis along which it repeats stays one element long.
///
/// # Safety
/// The mask must be valid for these extents.
unsafe fn widen<T: Copy>(
    mask: Strided,
    extents: [usize; 2],
    floats: &mut [f32],
    added: impl Fn(T) -> f32,
) -> Strided {
    let [rows, columns] = [0, 1].map(|axis| if mask.steps[axis] == 0 { 1 } else { extents[axis] });
    for (at, row) in floats[..rows * columns].chunks_exact_mut(columns).enumerate() {
        let first = mask.at(at, 0);
        // SAFETY: the caller's promise.
        unsafe {
            if mask.steps[1] == size_of::<T>() as isize {
                row.iter_mut()
                    .zip(std::slice::from_raw_parts(first.start.cast(), columns))
                    .for_each(|(x, &element)| *x = added(element));
            } else {
                row.iter_mut()
                    .enumerate()
                    .for_each(|(column, x)| *x = added(*first.at(0, column).start.cast()));
            }
        }
    }
    let dense = Strided::of(floats, columns);
    Strided {
        widen: None,
        steps: [0, 1].map(|axis| if mask.steps[axis] == 0 { 0 } else { dense.steps[axis] }),
        ..dense
    }
}
