//! An attention as the libraries describe it: no mask but a causal one, no dropout, and four axes.

use anfora_core::DType;
use anfora_program::{Attention, StepOperand, View};

use crate::memory::PACK;

/// Extents and strides, along the batch, heads, rows and columns.
pub type ArrayLayout = ([usize; 4], [usize; 4]);

/// One pass of an attention with no mask but a causal one, and no dropout. Its arrays start at multiples of 16
/// bytes, and so do their rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlainAttention {
    pub dtype: DType,
    /// Whether query `i` sees only the keys up to `i`.
    pub causal: bool,
    pub is_backward: bool,
    scale_bits: u32,
    arrays: [[[u32; 4]; 2]; 8],
}

impl PlainAttention {
    /// `None` if it is not plain, or its strides do not suit. The operands are those of [`arrays`](Self::arrays).
    pub(super) fn new(attention: &Attention, dtype: DType, operands: &[StepOperand]) -> Option<Self> {
        let &Attention { width, value_width, causal, .. } = attention;
        let (scale, rank) = (attention.scale as f32, attention.batch.len());
        if attention.mask.is_some()
            || attention.dropout.is_some()
            || !(scale.is_normal() && scale > 0.0)
            || [width, value_width].iter().any(|width| !width.is_multiple_of(PACK))
        {
            return None;
        }
        let joined = |split: usize| {
            let mut arrays = [[[0; 4]; 2]; 8];
            for (array, operand) in arrays.iter_mut().zip(operands) {
                *array = four_axes(operand.view, &operand.extents, split)?;
            }
            Some(arrays)
        };
        let arrays = (rank.min(1)..=rank).chain([0]).find_map(joined)?;
        let is_backward = attention.gradients.is_some();
        Some(Self { dtype, causal, is_backward, scale_bits: scale.to_bits(), arrays })
    }

    /// The queries, the keys, the values and the output. A backward pass has their gradients too: the output's, which
    /// it reads, and then the other three, which it writes.
    pub fn arrays(&self) -> Vec<ArrayLayout> {
        let arrays = &self.arrays[..if self.is_backward { 8 } else { 4 }];
        arrays.iter().map(|array| array.map(|numbers| numbers.map(|it| it as usize)).into()).collect()
    }

    /// That of a statistic, such as the log-sum-exp, which has an `F32` for each query.
    pub fn per_query(&self) -> ArrayLayout {
        let [batch, heads, queries, _] = self.arrays()[0].0;
        ([batch, heads, queries, 1], [heads * queries, queries, 1, 1])
    }

    pub fn scale(&self) -> f32 {
        f32::from_bits(self.scale_bits)
    }
}

/// Joins an array's outer axes into a batch, which ends at `split`, and heads. Neither cuDNN nor FlashAttention checks that
/// strides are aligned, and they go wrong otherwise.
fn four_axes(view: &View, extents: &[usize], split: usize) -> Option<[[u32; 4]; 2]> {
    let rows = extents.len() - 2;
    let (mut joined, mut strides) = ([1; 4], [PACK, PACK, PACK, 1]);
    for (at, axes) in [0..split, split..rows, rows..rows + 1, rows + 1..rows + 2].into_iter().enumerate() {
        for axis in axes.rev().filter(|&axis| extents[axis] > 1) {
            let stride = usize::try_from(view.strides[axis]).ok().filter(|&stride| stride > 0)?;
            if joined[at] == 1 {
                strides[at] = stride;
            }
            joined[at] *= (stride == strides[at] * joined[at]).then_some(extents[axis])?;
        }
    }
    let span = (0..4).map(|at| joined[at] * strides[at]).max()?;
    (0..3).filter(|&at| joined[at] == 1).for_each(|at| strides[at] = span);
    let is_aligned = strides[3] == 1 && strides[..3].iter().all(|stride| stride.is_multiple_of(PACK));
    (is_aligned && i32::try_from(span).is_ok()).then(|| [joined, strides].map(|all| all.map(|it| it as u32)))
}
