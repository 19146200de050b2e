//! Describes attention to cuDNN.

use std::rc::Rc;

use anfora_core::DType;
use cudarc::cudnn::sys::{cudnnBackendKnobType_t as Knob, cudnnPointwiseMode_t as Pointwise};

use super::descriptor::{Descriptor, Kept, Value};
use super::{Class, Cudnn, Kind, Name, Result};
use crate::lower::{ArrayLayout, PlainAttention};

/// The first in which the forward pass takes a causal mask and gives the two terms of a log-sum-exp, and the first
/// with an engine for the backward pass as one operation.
pub const FIRST_VERSIONS: [usize; 2] = [92100, 92800];

/// Those of [`PlainAttention::arrays`], and then of the statistics, the scale, the mask, and the ids of the mask's
/// operand and result.
const FORWARD: &[Name] = &[
    Name::CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_FWD_SOFTMAX_DESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH,
    Name::CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH_INPUT_UID,
    Name::CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH_OUTPUT_UID,
];
const BACKWARD: &[Name] = &[
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_QDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_KDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_VDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_ODESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_DODDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_DQDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_DKDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_DVDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_STATSDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_SCALEDESC,
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_SUBGRAPH,
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_SUBGRAPH_INPUT_UID,
    Name::CUDNN_ATTR_OPERATION_SDPA_BWD_SUBGRAPH_OUTPUT_UID,
];

/// The scale, and what a causal mask puts in the place of a score. Their ids follow those of the arrays.
pub fn scalars(attention: &PlainAttention) -> Vec<f32> {
    [attention.scale()].into_iter().chain(attention.causal.then_some(f32::NEG_INFINITY)).collect()
}

pub(super) fn operation(cudnn: &'static Cudnn, attention: &PlainAttention) -> Result<Rc<Descriptor>> {
    let mut last_id = 0;
    let mut tensor = |dtype: DType, (extents, strides): ArrayLayout, kept: Kept| {
        last_id += 1;
        Descriptor::tensor(cudnn, last_id, dtype, [&extents, &strides], kept).map(|it| (it, [last_id]))
    };
    let mut arrays = Vec::new();
    for layout in attention.arrays() {
        arrays.push(tensor(attention.dtype, layout, Kept::OnDevice)?.0);
    }
    let mut statistic = || tensor(DType::F32, attention.per_query(), Kept::OnDevice).map(|(it, _)| it);
    let (first, sum) = (statistic()?, (!attention.is_backward).then(statistic).transpose()?);
    let mut scalar = || tensor(DType::F32, ([1; 4], [1; 4]), Kept::OnHost).map(|(it, _)| it);
    let (scale, hidden) = (scalar()?, scalar()?);
    let ([batch, heads, queries, _], [_, _, keys, _]) = (attention.arrays()[0].0, attention.arrays()[1].0);
    let of_scores = ([batch, heads, queries, keys], [heads * queries * keys, queries * keys, keys, 1]);
    let mut scores = || tensor(DType::F32, of_scores, Kept::Nowhere);

    let statistics = match sum {
        Some(sum) => softmax(cudnn, [&scores()?.0, &scores()?.0, &first, &sum])?,
        None => first,
    };
    let ((whole, whole_id), (masked, masked_id)) = (scores()?, scores()?);
    let mask = attention.causal.then(|| causal_mask(cudnn, &whole, &hidden, &masked)).transpose()?;
    let mut values = Vec::from_iter(arrays.iter().chain([&statistics, &scale]).map(Value::Part));
    if let Some(mask) = &mask {
        values.extend([Value::Part(mask), Value::Integers(&whole_id), Value::Integers(&masked_id)]);
    }
    let (class, names) = match attention.is_backward {
        true => (Class::CUDNN_BACKEND_OPERATION_SDPA_BWD_DESCRIPTOR, BACKWARD),
        false => (Class::CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR, FORWARD),
    };
    Descriptor::new(cudnn, class, &Vec::from_iter(names.iter().copied().zip(values)))
}

/// Left alone, the backward pass sums the queries' gradient with atomics, though it is not marked as nondeterministic.
/// These are the values of the knob `STAGES` with which NVIDIA's front end asks for a fixed order and linear memory.
pub fn stages_for_fixed_order(capability: u32) -> Option<i64> {
    match capability / 10 {
        // The blocks add in turn.
        9 => Some(4),
        // That gradient has a kernel of its own.
        10 => Some(2),
        _ => None,
    }
}

/// The same configuration of an engine, but for the knob `STAGES`.
pub(super) fn with_stages(
    cudnn: &'static Cudnn,
    configuration: &Rc<Descriptor>,
    stages: i64,
) -> Result<Rc<Descriptor>> {
    const MOST_KNOBS: usize = 32;
    let (knob, class) = (Knob::CUDNN_KNOB_TYPE_STAGES as u32, Class::CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR);
    let choice = [
        (Name::CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, Value::Choice(Kind::CUDNN_TYPE_KNOB_TYPE, knob)),
        (Name::CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, Value::Integers(&[stages])),
    ];
    let mut choices = vec![Descriptor::new(cudnn, class, &choice)?];
    for other in configuration.parts(Name::CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, class, MOST_KNOBS)? {
        let mut found = [0u32];
        // SAFETY: a knob's type is an enumeration of this size.
        unsafe { other.get(Name::CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, Kind::CUDNN_TYPE_KNOB_TYPE, &mut found)? };
        choices.extend((found != [knob]).then_some(other));
    }
    let engine =
        configuration.parts(Name::CUDNN_ATTR_ENGINECFG_ENGINE, Class::CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?;
    let attributes = [
        (Name::CUDNN_ATTR_ENGINECFG_ENGINE, Value::Parts(&engine)),
        (Name::CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, Value::Parts(&choices)),
    ];
    Descriptor::new(cudnn, Class::CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, &attributes)
}

/// Its arrays are the scores, their softmax, each row's largest score, and its sum of exponentials.
fn softmax(cudnn: &'static Cudnn, arrays: [&Rc<Descriptor>; 4]) -> Result<Rc<Descriptor>> {
    let names = [
        Name::CUDNN_ATTR_OPERATION_SOFTMAX_XDESC,
        Name::CUDNN_ATTR_OPERATION_SOFTMAX_YDESC,
        Name::CUDNN_ATTR_OPERATION_SOFTMAX_MAX_DESC,
        Name::CUDNN_ATTR_OPERATION_SOFTMAX_SUM_EXP_DESC,
    ];
    let attributes = Vec::from_iter(names.into_iter().zip(arrays.map(Value::Part)));
    Descriptor::new(cudnn, Class::CUDNN_BACKEND_OPERATION_SOFTMAX_DESCRIPTOR, &attributes)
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
