//! Which operators a target takes whole.

use anfora_ir::{Op, Val};
use anfora_program::{Claim, Target};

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
        Op::Conv(_) | Op::ConvGrad(_) => has(Claim::Conv { dtype: inputs[0].dtype() }),
        Op::SoftmaxGradExt(_) => has(Claim::SoftmaxGrad) && inputs.iter().all(is_native),
        Op::LayerNormXBackprop(_) => has(Claim::LayerNormRows) && inputs.iter().all(is_native),
        Op::LayerNormBetaGammaBackprop(_) => has(Claim::LayerNormColumns) && inputs.iter().all(is_native),
        _ => false,
    }
}
