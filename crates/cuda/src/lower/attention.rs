//! Attention, as one launch for the forward pass and two for the backward.

use anfora_core::DType;
use anfora_program::{Attention, View};

use super::LaunchLowerer;
use crate::source::{self, AttentionPass, AttentionScratch, TILE};

/// A wider head would not fit a thread's registers.
pub const MAX_WIDTH: usize = 128;

impl LaunchLowerer<'_> {
    pub(super) fn attention(&mut self, attention: &Attention) {
        let visibilities = attention.mask.as_ref().map(|mask| self.visibilities(mask, attention));
        let heads = attention.batch.iter().product::<usize>() * attention.group;
        let notes = (attention.gradients.is_some()).then(|| {
            self.memory.scratch(DType::F32, &[3 * heads * attention.queries.next_multiple_of(TILE)])
        });
        let passes = match notes {
            None => &[AttentionPass::Forward][..],
            Some(_) => &[AttentionPass::QueryGradient, AttentionPass::KeyGradient],
        };
        let scores = [attention.queries, attention.keys].map(|length| length.next_multiple_of(TILE));
        let words = heads.saturating_mul(scores[0]).saturating_mul(scores[1]) / 32;
        let has_room = words <= self.limits.tuning.dropout_words
            && source::can_note_dropout(attention, self.limits.shared_bytes);
        let kept = (notes.is_some() && attention.dropout.is_some() && has_room)
            .then(|| (self.memory.scratch(DType::I32, &[words]), words));
        let scratch = AttentionScratch { visibilities, notes, kept };
        for &pass in passes {
            self.launch(source::attention(&self.memory, attention, pass, &scratch, self.limits.shared_bytes));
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
