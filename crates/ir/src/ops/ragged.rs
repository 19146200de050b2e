//! Matmuls whose rows come from data.

use crate::error::ensure;
use crate::operator::{operator, tensors};
use crate::{Backward, Builder, DType, Gradients, Operator, Type, Val};

operator! {
    /// Multiplies each run of rows by a matrix of its own. A row takes the first matrix whose end, an `i32`, lies
    /// past it, and gives zeros if there is none.
    GroupedMatMul = "grouped_matmul"("rows, matrices, ends")
}

impl Operator for GroupedMatMul {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let [rows, matrices, ends] = tensors(inputs)?[..] else { return Ok(Type::Unknown) };
        ensure!(
            [rows, matrices, ends].map(|x| x.rank()) == [2, 3, 1]
                && ends.dtype == DType::I32
                && ends.shape[0].may_equal(&matrices.shape[0]),
            "it needs rows, a stack of matrices, and an i32 end for each of those"
        );
        let all_pairs = super::MatMul {}.infer(&inputs[..2])?;
        Ok(all_pairs.as_tensor()?.replace_axis(0, &[]).into())
    }

    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let is_own = in_ranges(inputs[0], ranges_of(inputs[2]));
        Some(is_own.select(inputs[0].matmul(inputs[1]), 0).sum([0], false))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let &[rows, matrices, ends] = call.inputs else { return None };
        Some(vec![
            call.of(0, || call.dy.grouped_matmul(matrices.t(), ends)),
            call.of(1, || call.b.apply(GroupedMatMulGrad {}, &[rows, call.dy, ranges_of(ends)])),
            None,
        ])
    }
}

/// Each group's start and end. It starts where the furthest of those before it ends.
fn ranges_of(ends: Val<'_>) -> Val<'_> {
    let numbers = ends.coordinates(0, DType::I32);
    let starts = numbers.less(numbers.unsqueeze(1)).select(ends, 0).amax([1], false);
    ends.builder().stack(&[starts, ends], 1)
}

/// Axes: the ranges, the rows, and 1.
fn in_ranges<'g>(rows: Val<'g>, ranges: Val<'g>) -> Val<'g> {
    let numbers = rows.builder().iota(DType::I32, rows.dim(0));
    (numbers.at_least(ranges.slice(1, 0, 1)) & numbers.less(ranges.slice(1, 1, 1))).unsqueeze(2)
}

operator! {
    /// For each range, an `i32` start and end, `rowsᵀ @ dy` over the rows in it.
    GroupedMatMulGrad = "grouped_matmul_grad"("rows, dy, ranges")
}

impl Operator for GroupedMatMulGrad {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let [rows, dy, ranges] = tensors(inputs)?[..] else { return Ok(Type::Unknown) };
        ensure!(
            [rows, dy, ranges].map(|x| x.rank()) == [2; 3]
                && ranges.dtype == DType::I32
                && ranges.shape[1] == 2,
            "it needs two matrices, and pairs of i32"
        );
        ensure!(
            rows.dtype == dy.dtype && rows.dtype.is_float() && rows.shape[0].may_equal(&dy.shape[0]),
            "{dy} does not fit the rows {rows}"
        );
        Ok(rows.with_shape([&ranges.shape[0], &rows.shape[1], &dy.shape[1]]).into())
    }

    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let is_own = in_ranges(inputs[0], inputs[2]);
        Some(is_own.select(inputs[0], 0).t().matmul(is_own.select(inputs[1], 0)))
    }
}

operator! {
    /// `a @ b`, with zeros in `a` where `live` is false. The pass `live_rows` makes it where those would change nothing.
    LiveMatMul = "live_matmul"("a, b, live")
}

impl Operator for LiveMatMul {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(inputs[2].select(inputs[0], 0).matmul(inputs[1]))
    }
}

impl Val<'_> {
    pub fn grouped_matmul(self, matrices: Self, ends: Self) -> Self {
        self.builder().apply(GroupedMatMul {}, &[self, matrices, ends])
    }
}
