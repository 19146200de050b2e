//! Describes attention's forward pass to cuDNN.

use std::rc::Rc;

use anfora_core::DType;
use cudarc::cudnn::sys::cudnnPointwiseMode_t as Pointwise;

use super::descriptor::{Descriptor, Kept, Value};
use super::{Class, Cudnn, Kind, Name, Result};
use crate::lower::DnnAttention;

/// The first in which the operation takes a causal mask, and gives the two terms of a log-sum-exp.
pub const FIRST_VERSION: usize = 92100;

/// The scale, and what a causal mask puts in the place of a score. Their ids follow those of the arrays.
pub fn scalars(attention: &DnnAttention) -> Vec<f32> {
    [attention.scale()].into_iter().chain(attention.causal.then_some(f32::NEG_INFINITY)).collect()
}

pub(super) fn operation(cudnn: &'static Cudnn, attention: &DnnAttention) -> Result<Rc<Descriptor>> {
    let mut last_id = 0;
    let mut tensor = |dtype: DType, (extents, strides): ([usize; 4], [usize; 4]), kept: Kept| {
        last_id += 1;
        Descriptor::tensor(cudnn, last_id, dtype, [&extents, &strides], kept).map(|it| (it, [last_id]))
    };
    let mut arrays = Vec::new();
    for (at, layout) in attention.arrays().into_iter().enumerate() {
        arrays.push(tensor(if at < 4 { attention.dtype } else { DType::F32 }, layout, Kept::OnDevice)?.0);
    }
    let mut scalar = || tensor(DType::F32, ([1; 4], [1; 4]), Kept::OnHost).map(|(it, _)| it);
    let (scale, hidden) = (scalar()?, scalar()?);
    let [([batch, heads, queries, _], _), ([_, _, keys, _], _), ..] = attention.arrays();
    let of_scores = ([batch, heads, queries, keys], [heads * queries * keys, queries * keys, keys, 1]);
    let mut scores = || tensor(DType::F32, of_scores, Kept::Nowhere);

    let (logits, weights) = (scores()?.0, scores()?.0);
    let softmax = [
        (Name::CUDNN_ATTR_OPERATION_SOFTMAX_XDESC, Value::Part(&logits)),
        (Name::CUDNN_ATTR_OPERATION_SOFTMAX_YDESC, Value::Part(&weights)),
        (Name::CUDNN_ATTR_OPERATION_SOFTMAX_MAX_DESC, Value::Part(&arrays[4])),
        (Name::CUDNN_ATTR_OPERATION_SOFTMAX_SUM_EXP_DESC, Value::Part(&arrays[5])),
    ];
    let softmax = Descriptor::new(cudnn, Class::CUDNN_BACKEND_OPERATION_SOFTMAX_DESCRIPTOR, &softmax)?;
    let ((whole, whole_id), (masked, masked_id)) = (scores()?, scores()?);
    let mask = attention.causal.then(|| causal_mask(cudnn, &whole, &hidden, &masked)).transpose()?;
    let mut attributes = vec![
        (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, Value::Part(&arrays[0])),
        (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, Value::Part(&arrays[1])),
        (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, Value::Part(&arrays[2])),
        (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, Value::Part(&arrays[3])),
        (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_SOFTMAX_DESC, Value::Part(&softmax)),
        (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, Value::Part(&scale)),
    ];
    if let Some(mask) = &mask {
        attributes.extend([
            (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH, Value::Part(mask)),
            (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH_INPUT_UID, Value::Integers(&whole_id)),
            (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH_OUTPUT_UID, Value::Integers(&masked_id)),
        ]);
    }
    Descriptor::new(cudnn, Class::CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR, &attributes)
}

/// A graph that keeps the scores whose row is at least their column.
fn causal_mask(
    cudnn: &'static Cudnn,
    whole: &Rc<Descriptor>,
    hidden: &Rc<Descriptor>,
    masked: &Rc<Descriptor>,
) -> Result<Rc<Descriptor>> {
    let at_least = Value::Choice(Kind::CUDNN_TYPE_POINTWISE_MODE, Pointwise::CUDNN_POINTWISE_CMP_GE as u32);
    let band = [
        (Name::CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_XDESC, Value::Part(whole)),
        (Name::CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_BDESC, Value::Part(hidden)),
        (Name::CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_YDESC, Value::Part(masked)),
        (Name::CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_COMPARISON_MODE, at_least),
    ];
    let band = Descriptor::new(cudnn, Class::CUDNN_BACKEND_OPERATION_DIAGONAL_BAND_MASK_DESCRIPTOR, &band)?;
    let graph = [(Name::CUDNN_ATTR_OPERATIONGRAPH_OPS, Value::Part(&band))];
    Descriptor::new(cudnn, Class::CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &graph)
}
