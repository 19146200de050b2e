//! Attention, as one launch for the forward pass and two or three for the backward.

use anfora_core::DType;
use anfora_program::{Attention, Step, View};

use super::{LaunchLowerer, Limits};
use crate::source::{self, AttentionPass, AttentionScratch, TILE};

/// With fewer queries or keys, the scores of `F32`s take less memory than a usual head's operands, and are stored.
pub const MIN_FLOAT_LENGTH: usize = 256;
/// Saved bits add a sixteenth to the arena at most, or a mebibyte.
const ARENA_BYTES_PER_WORD: usize = 16 * size_of::<u32>();

/// Whether the second is that same forward pass, or its backward pass over the same tiles.
fn is_pair(forward: &Attention, other: &Attention) -> bool {
    forward.log_sum_exp == other.log_sum_exp
        && (&forward.dropout, &forward.mask, forward.causal) == (&other.dropout, &other.mask, other.causal)
        && forward.rows_by(&[forward.keys]) == other.rows_by(&[other.keys])
}

impl LaunchLowerer<'_> {
    /// Gives forward passes memory in which to leave dropout's bits for their backward passes, while there is some to spare.
    pub(super) fn reserve_dropout_bits(&mut self) {
        let all = Vec::from_iter(self.program.steps.iter().filter_map(|step| match step {
            Step::Attention(attention) => Some(&**attention),
            _ => None,
        }));
        let Limits { tuning, shared_bytes, .. } = self.limits;
        let mut spare = (self.program.arena_bytes / ARENA_BYTES_PER_WORD).max(tuning.dropout_words / 64);
        for (at, &forward) in all.iter().enumerate().filter(|(_, it)| it.gradients.is_none()) {
            if let Some(words) = source::dropout_words(&self.memory, forward, shared_bytes)
                && words <= spare.min(tuning.dropout_words)
                && all[at..].iter().any(|other| other.gradients.is_some() && is_pair(forward, other))
            {
                spare -= words;
                self.saved_bits.push((forward.clone(), self.memory.lasting(DType::I32, words)));
            }
        }
    }

    pub(super) fn attention(&mut self, attention: &Attention) {
        if self.attend_by_library(attention).is_some() {
            return;
        }
        let visibilities = attention.mask.as_ref().map(|mask| self.visibilities(mask, attention));
        let heads = attention.batch.iter().product::<usize>() * attention.group;
        let notes = (attention.gradients.is_some()).then(|| {
            self.memory.scratch(DType::F32, &[3 * heads * attention.queries.next_multiple_of(TILE)])
        });
        let words = source::dropout_words(&self.memory, attention, self.limits.shared_bytes);
        let saved = self.saved_bits.iter().find(|(forward, _)| is_pair(forward, attention));
        let kept = saved.map(|(_, words)| (words.clone(), AttentionPass::Forward)).or_else(|| {
            let words =
                words.filter(|&words| notes.is_some() && words <= self.limits.tuning.dropout_words)?;
            Some((self.memory.scratch(DType::I32, &[words]), AttentionPass::QueryGradient))
        });
        let scratch = AttentionScratch { visibilities, notes, kept };
        for pass in AttentionPass::all_of(attention, self.memory.dtype(attention.query.buffer)) {
            self.launch(source::attention(&self.memory, attention, pass, &scratch, &self.limits));
        }
    }

    /// Finds the tiles that a mask hides, or leaves as they are, so that no head need read those.
    fn visibilities(&mut self, mask: &View, attention: &Attention) -> View {
        let mut extents = attention.rows_by(&[attention.keys]);
        extents
            .iter_mut()
            .zip(&mask.strides)
            .filter(|(_, stride)| **stride == 0)
            .for_each(|(extent, _)| *extent = 1);
        let mut tiles = extents.clone();
        tiles.iter_mut().rev().take(2).for_each(|extent| *extent = extent.div_ceil(TILE));
        let visibilities = self.memory.scratch(DType::I32, &tiles);
        self.launch(source::classify_mask(&self.memory, mask, &extents, &visibilities));
        visibilities
    }
}
