//! Which operators a target takes whole.

use anfora_ir::{Dim, Op, Val, ops};
use anfora_program::{Claim, Conv, MatrixUnit, Target};

pub fn is_claimed(op: &Op, inputs: &[Val<'_>], target: &Target) -> bool {
    let sizes = |at: usize| inputs[at].tensor_type().sizes().filter(|sizes| !sizes.contains(&0));
    let has =
        |claim: Claim| target.claims.contains(&claim) && (0..inputs.len()).all(|at| sizes(at).is_some());
    let is_native = |x: &Val<'_>| target.vector.floats.contains(&x.dtype());
    match op {
        Op::FusedAttention(_) | Op::FusedAttentionGrad(_) => {
            let (Some(query), Some(value)) = (sizes(0), sizes(2)) else { return false };
            let ([.., queries, width], [.., keys, value_width]) = (&query[..], &value[..]) else {
                return false;
            };
            target.claims_attention(inputs[0].dtype(), *width.max(value_width), *queries.min(keys))
        }
        Op::GroupedMatMul(_) | Op::GroupedMatMulGrad(_) => {
            let is_matrix = |at: usize| sizes(at).is_some_and(|sizes| !sizes[sizes.len() - 2..].contains(&1));
            has(Claim::GroupedMatmul)
                && inputs[0].dtype().is_float()
                && is_matrix(0)
                && is_matrix(1)
                && target.matrix_unit(inputs[0].dtype()).is_some()
        }
        Op::Conv(conv) => claims_conv(conv, inputs, target),
        Op::ConvGrad(gradient) => claims_conv(&gradient.forward(), inputs, target),
        Op::SoftmaxGradExt(_) => has(Claim::SoftmaxGrad) && inputs.iter().all(is_native),
        Op::LayerNormXBackprop(_) => has(Claim::LayerNormRows) && inputs.iter().all(is_native),
        Op::LayerNormBetaGammaBackprop(_) => {
            let Some(elements) = sizes(0).map(|sizes| sizes.iter().product::<usize>()) else { return false };
            let fits = |&claim: &Claim| {
                matches!(claim, Claim::LayerNormColumns { max_elements } if elements <= max_elements)
                    && has(claim)
            };
            target.claims.iter().any(fits) && inputs.iter().all(is_native)
        }
        _ => false,
    }
}

/// Whether the target has convolutions of this type, and the step will be [usual](Conv::is_usual).
fn claims_conv(conv: &ops::Conv, inputs: &[Val<'_>], target: &Target) -> bool {
    if target.conv_layout(inputs[0].dtype()).is_none() {
        return false;
    }
    let (before, after) = conv.pads.split_at(conv.pads.len() / 2);
    let y = inputs.get(2).copied().unwrap_or_else(|| inputs[0].builder().apply(conv.clone(), inputs));
    if is_better_as_matmul(conv, [inputs[0], inputs[1], y], target) {
        return false;
    }
    let fits =
        |x: Val<'_>| x.tensor_type().count().size().is_some_and(|n| (1..=Conv::MAX_ELEMENTS).contains(&n));
    (3..=2 + Conv::MAX_AXES).contains(&inputs[0].rank())
        && before == after
        && before.iter().map(Dim::size).all(|pad| pad.is_some())
        && [inputs[0], inputs[1], y].into_iter().all(fits)
}

/// A convolution whose windows tile its input is a matmul, which may take the kernel after it as an epilogue.
fn is_better_as_matmul(conv: &ops::Conv, [x, weight, y]: [Val<'_>; 3], target: &Target) -> bool {
    let count = |x: Val<'_>| x.tensor_type().count().size().unwrap_or(0);
    let sizes = weight.tensor_type().sizes().unwrap_or_default();
    let [outputs, inputs, window @ ..] = &sizes[..] else { return false };
    let tiles = window.iter().enumerate().all(|(at, &taps)| conv.strides.get(at).unwrap_or(&1) == &taps)
        && conv.dilations.iter().all(|&dilation| dilation == 1)
        && conv.pads.iter().all(|pad| pad.size() == Some(0));
    let is_aligned = |length: usize| (length * x.dtype().size()).is_multiple_of(MatrixUnit::ROW_ALIGNMENT);
    target.epilogues_from().is_some_and(|least| count(x).max(count(y)) >= least)
        && target.matrix_unit(x.dtype()).is_some_and(|unit| unit.is_library)
        && conv.groups == 1
        && tiles
        && [*outputs, inputs * window.iter().product::<usize>()].into_iter().all(is_aligned)
}
