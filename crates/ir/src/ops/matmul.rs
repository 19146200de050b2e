//! Matmuls.

use crate::error::ensure;
use crate::eval::ExactArray;
use crate::operator::{operator, tensors};
use crate::{Backward, Builder, DType, Gradients, Operator, Scalar, TensorType, Type, Val, broadcast_shapes};

operator! {
    /// NumPy's `matmul`: leading axes broadcast, and a vector is a row on the left or a column on the right.
    MatMul = "matmul"("a, b")
}

impl Operator for MatMul {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let inputs = tensors(inputs)?;
        let (a, b) = (inputs[0], inputs[1]);
        ensure!(a.dtype == b.dtype && a.dtype != DType::Bool, "the operands must be numbers of one type");
        ensure!(a.rank() > 0 && b.rank() > 0, "a scalar is not a matrix");
        let (a_batch, a_matrix) = a.shape.split_at(a.rank().saturating_sub(2));
        let (b_batch, b_matrix) = b.shape.split_at(b.rank().saturating_sub(2));
        let (rows, depth) = a_matrix.split_at(a_matrix.len() - 1);
        ensure!(depth[0].may_equal(&b_matrix[0]), "the inner sizes {} and {} differ", depth[0], b_matrix[0]);
        Ok(a.with_shape(broadcast_shapes(a_batch, b_batch)?.iter().chain(rows).chain(&b_matrix[1..])).into())
    }

    /// What stays primitive is a matmul of float matrices.
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (a, b, dtype) = (inputs[0], inputs[1], inputs[0].dtype());
        Some(match (a.rank(), b.rank()) {
            (_, 1) => a.matmul(b.unsqueeze(1)).squeeze(-1),
            (1, _) => a.unsqueeze(0).matmul(b).squeeze(-2),
            _ if dtype.is_integer() => (a.unsqueeze(-1) * b.unsqueeze(-3)).sum([-2], false),
            (rank @ 3.., 2) => a.flatten(0..rank - 1).matmul(b).reshape_axes(0..1, &a.shape()[..rank - 1]),
            _ => return None,
        })
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        let (a, b, rank) = (&inputs[0], &inputs[1], result.rank());
        let element = |at: &[usize]| {
            let (mut left, mut right) = (at.to_vec(), at.to_vec());
            (left[rank - 1], right[rank - 2]) = (0, 0);
            let (row, column, width) =
                (a.position_broadcast(&left), b.position_broadcast(&right), b.shape[b.shape.len() - 1]);
            let term = |k: usize| a.elements[row + k].as_f64() * b.elements[column + k * width].as_f64();
            Scalar::Float((0..a.shape[a.shape.len() - 1]).fold(0.0, |sum, k| sum + term(k)))
        };
        (a.shape.len() > 1 && b.shape.len() > 1 && result.dtype.is_float())
            .then(|| ExactArray::from_fn(result, element))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (a, b, dy) = (call.inputs[0], call.inputs[1], call.dy);
        // One matrix shared by a batch gets one matmul, not a sum of many.
        let rows = |x: Val<'g>| if b.rank() == 2 { x.flatten(0..x.rank() - 1) } else { x };
        (a.rank() > 1 && b.rank() > 1).then(|| {
            vec![call.summed(0, || dy.matmul(b.t())), call.summed(1, || rows(a).t().matmul(rows(dy)))]
        })
    }
}

operator! {
    /// `x @ weightᵀ + bias`.
    Linear = "linear"("x, weight, bias?")
}

impl Operator for Linear {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let product = inputs[0].matmul(if inputs[1].rank() == 1 { inputs[1] } else { inputs[1].t() });
        Some(inputs.get(2).map_or(product, |&bias| product + bias))
    }
}

impl Val<'_> {
    pub fn matmul(self, other: Self) -> Self {
        self.builder().apply(MatMul {}, &[self, other])
    }
}
