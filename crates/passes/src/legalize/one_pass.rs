//! Batch norm of bf16 values with both statistics from one sweep, for a device that has no cache to keep them in.
//!
//! A mean of squares less the squared mean loses about 2⁻²³ of the latter. That is less than the variance that
//! rounding to bf16 has already added, which is not so for any other type.

use anfora_ir::{DType, Op, Val};
use anfora_program::Target;

pub fn batch_norm<'g>(op: &Op, inputs: &[Val<'g>], target: &Target) -> Option<Val<'g>> {
    let (Op::BatchNorm(norm), x) = (op, inputs[0]) else { return None };
    let is_bf16 = matches!(x.data().op, Op::Cast(_)) && x.input(0).dtype() == DType::BF16;
    (is_bf16 && target.caches.private == 0).then(|| {
        let (mean, squares) = (x.mean_of_channels(), x.square().mean_of_channels());
        let difference = squares - mean.square();
        // Squares that overflow give an infinite variance, as centred ones do.
        let variance = squares.equal(f64::INFINITY).select(squares, difference.less(0).select(0, difference));
        norm.normalised(inputs, x - mean.per_channel(x), mean, variance)
    })
}
