//! What importers do with 16-bit floats.
//!
//! One operator of a source format rounds its result once. So an importer writes it in `f32`, where it may
//! take several of ours. If it takes only one, the casts are dropped, and the compiler chooses the precision.

use crate::{DType, Op, Val};

/// Whether an operator and its gradient lose no more than a rounding on half floats. That is not so for one
/// that is differentiated through its expansion, like `rms_norm`, whose squares would overflow.
fn takes_halves(op: &Op) -> bool {
    let is_primitive =
        matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Select(_) | Op::Reduce(_) | Op::Concat(_));
    let multiplies = matches!(op, Op::MatMul(_) | Op::Linear(_) | Op::Conv(_) | Op::ConvTranspose(_));
    is_primitive || multiplies || matches!(op, Op::Relu(_) | Op::MaxPool(_))
}

impl Val<'_> {
    /// This value in the type that it is computed in: `f32` for a half float.
    pub fn widened(self) -> Self {
        self.cast(self.dtype().computed_as())
    }

    /// This value, which an importer has computed from `operands`, as the type `to`. If it is one operator
    /// on operands that were widened from that type, it is that operator on the operands themselves.
    pub fn narrowed(self, to: DType, operands: &[Self]) -> Self {
        let is_wide = to.computed_as() != to && self.dtype() == to.computed_as();
        is_wide.then(|| self.on_halves(to, operands, true)).flatten().unwrap_or_else(|| self.cast(to))
    }

    fn on_halves(self, half: DType, operands: &[Self], may_compute: bool) -> Option<Self> {
        let dtype = self.ty().as_tensor().ok()?.dtype;
        if !dtype.is_float() || operands.iter().any(|x| x.node() == self.node()) {
            return (!dtype.is_float() || dtype == half).then_some(self);
        }
        let op = self.data().op.clone();
        let operands_may_compute = match op {
            Op::Cast(_) => {
                let source = self.input(0).on_halves(half, operands, false);
                return source.filter(|source| source.dtype() == half);
            }
            Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice(_) => may_compute,
            _ if may_compute && takes_halves(&op) => false,
            _ => return None,
        };
        let inputs = self.inputs().into_iter().map(|x| x.on_halves(half, operands, operands_may_compute));
        let inputs = inputs.collect::<Option<Vec<_>>>()?;
        inputs.iter().any(|x| x.dtype() == half).then(|| self.builder().apply_exact(op, &inputs))
    }
}
