//! Mixed precision for model files. Parameters are trained in `f32`, where small updates do not vanish,
//! whatever their type in the file. The matmuls may then be given narrower operands.

use std::fmt;
use std::str::FromStr;

use anfora_ir::{DType, Module, Op, Type, Val};

use crate::Error;
use crate::rebuild::{builder_with, rebuild, rebuild_as};

/// The type of the operands of a training step's matmuls, convolutions and attention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    #[default]
    F32,
    BF16,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::F32 { "f32" } else { "bf16" })
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name.to_lowercase().as_str() {
            "f32" | "fp32" | "float32" => Ok(Self::F32),
            "bf16" | "bfloat16" => Ok(Self::BF16),
            _ => Err(Error::Usage(format!("the precision must be f32 or bf16, but is `{name}`"))),
        }
    }
}

/// A matmul with shorter sums gains nothing from narrow operands. Those that make rotary angles of positions
/// are such, and must stay exact.
const LEAST_DEPTH: usize = 16;

pub(crate) fn has_half_weights(module: &Module) -> bool {
    module.weights.values().any(|weight| weight.ty.dtype.is_half())
}

fn wide_type(ty: &Type) -> Type {
    match ty {
        Type::Tensor(tensor) => tensor.with_dtype(tensor.dtype.computed_as()).into(),
        Type::Tuple(items) => Type::tuple(items.iter().map(wide_type)),
        other => other.clone(),
    }
}

fn wide(x: Val<'_>) -> Val<'_> {
    if matches!(x.ty(), Type::Tensor(_)) { x.widened() } else { x }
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

/// Whether an operand is a table that an importer has worked out, such as a Fourier transform's.
fn is_table(mut x: Val<'_>) -> bool {
    while matches!(x.data().op, Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice(_)) {
        x = x.input(0);
    }
    matches!(x.data().op, Op::Constant(_))
}

/// The module with operands of this precision where that pays. Everything else stays in `f32`.
pub(crate) fn autocast(old: Module, precision: Precision) -> Result<Module, Error> {
    if precision == Precision::F32 {
        return Ok(old);
    }
    let b = builder_with(old.weights.values());
    rebuild(&old, &b, |data, inputs| {
        let is_single = |x: &Val<'_>| x.ty().as_tensor().is_ok_and(|ty| ty.dtype == DType::F32);
        if !inputs.first().is_some_and(is_single) {
            return None;
        }
        let (op, mut inputs) = (data.op.clone(), inputs.to_vec());
        match op {
            Op::Attention(_) | Op::FusedAttention(_) => {
                // A mask stays wide: its large negative numbers would become infinite, and a bias by position coarse.
                inputs[..3].iter_mut().for_each(|x| *x = x.cast(DType::BF16));
                let results = b.apply_exact(op, &inputs);
                let wide: Vec<_> = results.items().into_iter().map(|x| x.cast(DType::F32)).collect();
                return Some(if let [y] = wide[..] { y } else { b.tuple(&wide) });
            }
            Op::Recurrent(_) if inputs[1].dim(-1).size().is_none_or(|depth| depth >= LEAST_DEPTH) => {
                inputs[1] = inputs[1].cast(DType::BF16);
                return Some(b.apply_exact(op, &inputs));
            }
            Op::MatMul(_) | Op::Linear(_)
                if inputs[0].dim(-1).size().is_none_or(|depth| depth >= LEAST_DEPTH) => {}
            Op::Conv(_) | Op::ConvTranspose(_) => {}
            _ => return None,
        }
        if inputs[..2].iter().copied().any(is_table) {
            return None;
        }
        inputs.iter_mut().for_each(|x| *x = x.cast(DType::BF16));
        Some(b.apply_exact(op, &inputs).cast(DType::F32))
    });
    Ok(b.finish()?)
}
