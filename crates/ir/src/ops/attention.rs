use super::Softmax;
use crate::operator::operator;
use crate::{Axis, Builder, DType, Operator, Real, Val};

operator! {
    /// `softmax(scale · query @ keyᵀ + mask) @ value`. A `bool` mask hides the keys where it is false.
    Attention = "attention"("query, key, value, mask?") {
        /// By default, one over the root of the queries' width.
        scale: Option<Real> = None,
        /// Whether query `i` sees only the keys up to `i`.
        causal: bool = false,
        /// Whether a query that sees no key gives zeros and not NaN.
        zero_if_masked: bool = true,
    }
}

impl Operator for Attention {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (query, key, value) = (inputs[0], inputs[1], inputs[2]);
        let scale = match self.scale {
            Some(Real(scale)) => b.scalar(query.dtype(), scale),
            None => b.size(query.dtype(), &query.dim(-1)).rsqrt(),
        };
        let mut scores = query.matmul(key.t()) * scale;
        if let Some(&mask) = inputs.get(3) {
            let hidden = b.scalar(scores.dtype(), f64::NEG_INFINITY);
            scores = scores + if mask.dtype() == DType::Bool { mask.select(0, hidden) } else { mask };
        }
        if self.causal {
            let visible = scores.coordinates(-1, DType::I32).at_most(scores.coordinates(-2, DType::I32));
            scores = scores + visible.select(0, b.scalar(scores.dtype(), f64::NEG_INFINITY));
        }
        Some(scores.apply(Softmax { axis: Axis::LAST, zero_if_masked: self.zero_if_masked }).matmul(value))
    }
}
