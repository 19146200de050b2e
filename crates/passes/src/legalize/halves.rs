//! The policy on half floats. An operator that only moves elements keeps them as they are, and so does a
//! matmul that a matrix unit takes, a convolution that gains by one, and a depthwise one. Any other computes in
//! `f32`, and rounds once, at its results.

use anfora_ir::{Class, DType, Op, Type, Val};
use anfora_program::Target;
use anfora_rewrite::Site;

use super::winograd;

/// Whether an operator does more than move elements.
pub fn computes(op: &Op, inputs: &[Val<'_>]) -> bool {
    let only_moves = matches!(
        op,
        Op::Cast(_)
            | Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Broadcast(_)
            | Op::Concat(_)
            | Op::Slice(_)
            | Op::Unslice(_)
            | Op::Windows(_)
            | Op::Pad(_)
            | Op::Gather(_)
            // These widen each element as they read it.
            | Op::MaxPool(_)
            | Op::MaxPoolGrad(_)
            | Op::Materialize(_)
            | Op::StopGradient(_)
    );
    !only_moves
        && !matches!(op.class(), Class::Values | Class::Calls)
        && !inputs.iter().any(|x| x.is_weight())
}

pub fn widen<'g>(site: &Site<'_, 'g>, target: &Target) -> Option<Val<'g>> {
    let multiplies = |dtype: DType| {
        target.matrix_unit(dtype).is_some_and(|unit| match site.op {
            // One channel in each group makes too short a sum, and Winograd's transforms need `f32`.
            Op::Conv(_) | Op::ConvGrad(_) if site.inputs[1].dim(1) != 1 => {
                unit.speed as f64 > winograd::gain(site.op, site.inputs)
            }
            // It expands to a convolution's gradient, which decides for itself.
            Op::ConvTranspose(_) => true,
            // Its weight alone may be narrow.
            Op::Recurrent(_) => site.inputs[0].dtype() != dtype,
            _ => matches!(site.op, Op::MatMul(_)),
        })
    };
    let is_narrow = |x: &Val<'g>| {
        matches!(x.ty(), Type::Tensor(ty) if ty.dtype.is_float()
            && !target.vector.floats.contains(&ty.dtype)
            && !multiplies(ty.dtype))
    };
    // It widens each element as it reads it.
    let is_depthwise = match site.op {
        Op::Conv(conv) => conv.is_depthwise(site.inputs[1]),
        Op::ConvGrad(gradient) => gradient.forward().is_depthwise(site.inputs[1]),
        _ => false,
    };
    if is_depthwise || !computes(site.op, site.inputs) || !site.inputs.iter().any(is_narrow) {
        return None;
    }
    let widened = |x: &Val<'g>| if is_narrow(x) { x.widened() } else { *x };
    let wide = site.b.apply_exact(site.op.clone(), &site.inputs.iter().map(widened).collect::<Vec<_>>());
    let narrowed = |(x, ty): (Val<'g>, &Type)| ty.as_tensor().map_or(x, |ty| x.cast(ty.dtype));
    Some(match site.root.ty() {
        Type::Tuple(types) => {
            site.b.tuple(&wide.items().into_iter().zip(&*types).map(narrowed).collect::<Vec<_>>())
        }
        ty => narrowed((wide, &ty)),
    })
}
