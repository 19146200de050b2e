//! Matmuls whose rows come from data.

use anfora_core::DType;
use anfora_ir::Op;

use super::arrays::Arrays;
use crate::graph::{Array, Kind, Raggedness};
use crate::layout::Layout;

impl Arrays {
    /// Takes the operator's operands. No side of a matrix may be 1.
    pub fn ragged_matmul(
        &mut self,
        op: &Op,
        [a, b, rows]: [&Array; 3],
        precision: DType,
        shape: &[usize],
    ) -> Array {
        let (a, b) = (self.as_matrices(a), self.as_matrices(b));
        let rows = self.in_memory(rows);
        let (raggedness, operands) = match op {
            Op::GroupedMatMul(_) => {
                let first = b.view(|all| all.splice(0..1, []));
                (Raggedness::Groups { stride: b.layout.strides[0] }, vec![a, first, rows])
            }
            Op::GroupedMatMulGrad(_) => {
                let for_each_group = |layout: &Layout| layout.splice(0..0, [(shape[0], 0)]);
                let a = a.view(|layout| for_each_group(&layout.permute(&[1, 0])));
                let ranges = rows.view(|layout| layout.splice(1..1, [(1, 0)]));
                (Raggedness::Ranges, vec![a, b.view(for_each_group), ranges])
            }
            _ => {
                let live = rows.view(|layout| layout.broadcast(a.shape()));
                (Raggedness::Live, vec![a, b, live])
            }
        };
        self.pure(
            Kind::Matmul { ragged: Some(raggedness), precision },
            operands,
            precision.computed_as(),
            shape,
        )
    }
}
