//! Moves a power of two from a matmul's operand to its smaller result, as in the backward pass of LoRA. That
//! saves a scaled copy of the operand, and changes no bit unless a value overflows or becomes subnormal.

use anfora_ir::{DType, Op, Val};
use anfora_rewrite::Rule;

use super::{number, operand_of};

/// How many times larger than the result the operand must be, to pay for a kernel on that.
const LEAST_RATIO: usize = 8;

pub fn scale_after_matmul() -> Rule {
    Rule::visitor("scale_after_matmul", &["matmul"], |site| {
        let count = |x: Val<'_>| x.tensor_type().count().size();
        // A factor may well be there to keep `f16` in its range.
        let least = count(site.root).filter(|_| site.root.dtype() != DType::F16)?.checked_mul(LEAST_RATIO)?;
        (0..2).filter(|&at| count(site.inputs[at]).is_some_and(|count| count >= least)).find_map(|at| {
            let (mut operands, (x, factor)) = (site.inputs.to_vec(), unscaled(site.inputs[at])?);
            operands[at] = x;
            Some(operands[0].matmul(operands[1]) * factor)
        })
    })
    .finite()
}

/// What `x` is a power of two times, and that factor.
fn unscaled(x: Val<'_>) -> Option<(Val<'_>, f64)> {
    if let op @ (Op::Reshape(_) | Op::Transpose(_)) = x.data().op.clone() {
        return unscaled(x.input(0)).map(|(inner, factor)| (inner.apply(op), factor));
    }
    // A product of half floats is written in `f32`.
    let product = operand_of("cast", x).unwrap_or(x);
    operand_of("mul", product)?;
    let (inner, factor) = (0..2).find_map(|at| Some((product.input(at), number(product.input(1 - at))?)))?;
    let inner = if product == x { inner } else { operand_of("cast", inner)? };
    let is_power = (1e-6..1e6).contains(&factor) && factor.log2().fract() == 0.0;
    (is_power
        && x.dtype().is_float()
        && product.dtype().holds_every_value_of(x.dtype())
        && inner.ty() == x.ty())
    .then_some((inner, factor))
}
