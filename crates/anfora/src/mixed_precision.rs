//! A model in half precision is trained in `f32`, where small gradients do not vanish.

use anfora_ir::{DType, Module, Op, Type, Val};

use crate::Error;
use crate::rebuild::{builder_with, rebuild_as};

fn is_half(dtype: DType) -> bool {
    dtype.computed_as() != dtype
}

pub(crate) fn has_half_weights(module: &Module) -> bool {
    module.weights.values().any(|weight| is_half(weight.ty.dtype))
}

fn wide_type(ty: &Type) -> Type {
    match ty {
        Type::Tensor(tensor) => tensor.with_dtype(tensor.dtype.computed_as()).into(),
        Type::Tuple(items) => Type::tuple(items.iter().map(wide_type)),
        other => other.clone(),
    }
}

fn wide(x: Val<'_>) -> Val<'_> {
    if matches!(x.ty(), Type::Tensor(_)) { x.cast(x.dtype().computed_as()) } else { x }
}

/// The module with `f32` for every value of half precision. Its weights keep their types.
pub(crate) fn widened(old: &Module) -> Result<Module, Error> {
    let b = builder_with(old.weights.values());
    rebuild_as(old, &b, wide_type, |data, inputs| match &data.op {
        Op::UpdateState(_) => None,
        Op::Cast(cast) => Some(inputs[0].cast(cast.to.computed_as())),
        Op::Assign(_) => {
            let mut inputs = inputs.to_vec();
            inputs[1] = inputs[1].cast(inputs[0].dtype());
            Some(b.apply_exact(data.op.clone(), &inputs))
        }
        op => Some(wide(b.apply_exact(op.clone(), &inputs.iter().copied().map(wide).collect::<Vec<_>>()))),
    });
    Ok(b.finish()?)
}
