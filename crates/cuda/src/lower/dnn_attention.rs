//! Attention's forward pass, by cuDNN. Its backward pass would sum the queries' gradient in no fixed order.

use anfora_core::{DType, Unary};
use anfora_program::{Attention, Inst, Kernel, Output, Value, View};

use super::{DnnCall, LaunchLowerer, Limits};
use crate::memory::{PACK, PACK_BYTES};
use crate::source::TILE;

/// An attention with no mask but a causal one, and no dropout, as cuDNN describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DnnAttention {
    pub dtype: DType,
    pub causal: bool,
    scale_bits: u32,
    operands: [DnnLayout; 4],
}

/// Extents and strides, along the batch, heads, rows and columns.
type DnnLayout = ([usize; 4], [usize; 4]);

impl DnnAttention {
    /// The queries, the keys, the values and the output, and then two arrays of `F32`: each row's largest score, and
    /// its sum of exponentials.
    pub fn arrays(&self) -> [DnnLayout; 6] {
        let [batch, heads, queries, _] = self.operands[0].0;
        let per_row = ([batch, heads, queries, 1], [heads * queries, queries, 1, 1]);
        std::array::from_fn(|at| *self.operands.get(at).unwrap_or(&per_row))
    }

    pub fn scale(&self) -> f32 {
        f32::from_bits(self.scale_bits)
    }
}

impl Limits {
    /// Whether cuDNN is offered this step, if its arrays suit. The generated kernels skip what a mask hides, draw the
    /// CPU's dropout, and on Hopper are as fast for narrow heads.
    pub fn offers_to_cudnn(&self, attention: &Attention, dtype: DType) -> bool {
        let &Attention { queries, keys, width, value_width, scale, .. } = attention;
        self.has_cudnn_attention
            && dtype.is_half()
            && attention.gradients.is_none()
            && attention.mask.is_none()
            && attention.dropout.is_none()
            && (scale as f32).is_normal()
            && scale > 0.0
            && [queries, keys].iter().all(|length| length.is_multiple_of(self.tuning.cudnn_lengths))
            && [width, value_width].iter().all(|width| width.is_multiple_of(PACK))
            && !(self.is_hopper && width.max(value_width) <= TILE)
    }
}

/// Joins an array's outer axes into a batch, which ends at `split`, and heads. cuDNN does not check that its
/// strides are aligned, and gives wrong results otherwise.
fn four_axes(view: &View, extents: &[usize], split: usize) -> Option<DnnLayout> {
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
    (is_aligned && i32::try_from(span).is_ok()).then_some((joined, strides))
}

impl LaunchLowerer<'_> {
    /// `None` if cuDNN does not take the step.
    pub(super) fn attend_by_cudnn(&mut self, attention: &Attention) -> Option<()> {
        let (dtype, rank) = (self.memory.dtype(attention.query.buffer), attention.batch.len());
        let mut operands = Vec::from_iter(
            attention.operands().into_iter().take(4).map(|it| (it.view.clone(), it.extents, it.is_written)),
        );
        if !self.limits.offers_to_cudnn(attention, dtype)
            || operands.iter().any(|(view, ..)| !self.memory.is_aligned(view, PACK_BYTES))
            || self.memory.is_guarded(&attention.output)
        {
            return None;
        }
        let joined = |split: usize| {
            operands
                .iter()
                .map(|(view, extents, _)| four_axes(view, extents, split))
                .collect::<Option<Vec<_>>>()
        };
        let joined = (rank.min(1)..=rank).chain([0]).find_map(joined)?;
        let call = DnnCall::Attention(DnnAttention {
            dtype,
            causal: attention.causal,
            scale_bits: (attention.scale as f32).to_bits(),
            operands: joined.try_into().ok()?,
        });
        let workspace_bytes = (self.workspace_bytes)(&call)?;

        let extents = attention.rows_by(&[]);
        let [largest, sum] = [(); 2].map(|()| self.memory.scratch(DType::F32, &extents));
        operands.extend([&largest, &sum].map(|view| (view.clone(), extents.clone(), true)));
        self.call_cudnn(call, operands, workspace_bytes);
        let body = vec![Inst::Load(largest), Inst::Load(sum), Inst::Unary(Unary::Log, Value(1))];
        let terms = attention.log_sum_exp.iter().zip([Value(0), Value(2)]);
        let outputs =
            terms.map(|(view, value)| Output { view: view.clone(), value, across_rows: None }).collect();
        self.kernel(Kernel { row_axis: extents.len() - 1, extents, body, outputs });
        Some(())
    }
}
