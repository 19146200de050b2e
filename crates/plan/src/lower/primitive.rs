//! The IR's primitives as array operations.

use anfora_ir::{DType, Dim, Op, Type};
use anfora_program::{MatrixUnit, Target};

use super::arrays::Arrays;
use super::{Lowerer, sizes};
use crate::CheckSite;
use crate::graph::{Array, Kind, Map};

/// Where the matrix unit widens half floats itself, it reads them before they are cast.
pub(super) fn unwidened(arrays: &Arrays, x: &Array, target: &Target) -> Array {
    let is_widened = |source: &Array| arrays.dtype(x) == DType::F32 && target.widens(arrays.dtype(source));
    arrays.before_cast(x).filter(is_widened).unwrap_or_else(|| x.clone())
}

/// Where it narrows, it reads a weight before that is cast. It rounds as it packs, or else is only more exact.
fn matmul_operand(arrays: &Arrays, x: &Array, unit: &MatrixUnit, target: &Target) -> Array {
    let is_weight = |source: &Array| {
        arrays.dtype(source) == unit.accumulator && arrays.graph[source.node].kind == Kind::Given
    };
    arrays
        .before_cast(x)
        .filter(|source| unit.narrows && is_weight(source))
        .unwrap_or_else(|| unwidened(arrays, x, target))
}

/// Whether a matmul is long enough that an unaligned kernel would lose more than the copies cost.
fn pays_for_aligning(a: &Array, shape: &[usize], (least_work, least_side): (usize, usize)) -> bool {
    let k = a.shape()[a.shape().len() - 1];
    shape.iter().product::<usize>().saturating_mul(k) >= least_work
        && shape.iter().rev().take(2).chain([&k]).all(|&side| side >= least_side)
}

fn aligned_matmul(arrays: &mut Arrays, operands: [Array; 2], unit: &MatrixUnit, shape: &[usize]) -> Array {
    let [a, b] = operands.map(|x| {
        let matrices = arrays.as_matrices(&x);
        arrays.with_aligned_rows(&matrices)
    });
    let sums = arrays.matmul(&a, &b, unit.operand, shape);
    let result = arrays.cast(&sums, unit.operand);
    arrays.with_aligned_rows(&result)
}

impl Lowerer<'_> {
    pub(super) fn primitive(&mut self, op: &Op, inputs: &[Array], ty: &Type) -> Result<Array, String> {
        let ty = ty.as_tensor()?;
        let (arrays, dtype, shape) = (&mut self.arrays, ty.dtype, &sizes(ty)?[..]);
        let known = |dim: &Dim| {
            dim.known().ok_or_else(|| format!("the size {dim} does not follow from those of the inputs"))
        };
        Ok(match (op, inputs) {
            _ if shape.contains(&0) => arrays.full(dtype, shape, 0.into()),
            (Op::Constant(constant), _) => arrays.constant(&constant.value),
            (Op::Iota(_), _) => arrays.iota(dtype, shape[0]),
            (Op::Unary(function), _) => arrays.map(Map::Unary(*function), inputs, dtype, shape),
            (Op::Binary(function), _) => arrays.map(Map::Binary(*function), inputs, dtype, shape),
            (Op::Select(_), _) => arrays.map(Map::Select, inputs, dtype, shape),
            (Op::Cast(_), [x]) => arrays.cast(x, dtype),
            (Op::Materialize(_), [x]) => arrays.stored(x),
            (Op::Reshape(_), [x]) => arrays.reshape(x, shape),
            (Op::Broadcast(_), [x]) => x.view(|layout| layout.broadcast(shape)),
            (Op::Transpose(transpose), [x]) => x.view(|layout| {
                layout.permute(&transpose.axes.iter().map(|axis| axis.index()).collect::<Vec<_>>())
            }),
            (Op::Slice(slice), [x]) => {
                let (axis, start) = (slice.axis.index(), known(&slice.start)? as usize);
                x.view(|layout| layout.slice(axis, start, shape[axis], slice.step as isize))
            }
            (Op::Windows(windows), [x]) => {
                let axis = windows.axis.index();
                let step = |by: usize| x.layout.strides[axis].saturating_mul(by as isize);
                let axes = [(shape[axis], step(windows.stride)), (windows.size, step(windows.dilation))];
                x.view(|layout| layout.splice(axis..axis + 1, axes))
            }
            (Op::Concat(concat), _) => arrays.concat(inputs, concat.axis.index(), shape),
            (Op::Reduce(reduce), [x]) => {
                let kept = arrays.reduce(reduce.how, x, |axis| reduce.reduces(axis));
                arrays.reshape(&kept, shape)
            }
            (Op::Gather(gather), [x, indices]) => arrays.gather(x, indices, gather.axis.index()),
            (Op::ScatterAdd(scatter), [x, indices, updates]) => {
                arrays.scatter_add(x, indices, updates, scatter.axis.index(), self.options.sparse_rows)
            }
            (Op::ScatterReduce(scatter), [x, indices, updates]) => {
                arrays.scatter(scatter.how, x, indices, updates, scatter.axis.index())
            }
            (
                Op::MatMul(_) | Op::LiveMatMul(_) | Op::GroupedMatMul(_) | Op::GroupedMatMulGrad(_),
                [a, b, rest @ ..],
            ) => {
                let unit =
                    self.target.matrix_unit(dtype).ok_or("the target has no matrix unit for this type")?;
                let [a, b] = [a, b].map(|x| matmul_operand(arrays, x, unit, self.target));
                if unit.is_library && rest.is_empty() && pays_for_aligning(&a, shape, self.options.align_from)
                {
                    return Ok(aligned_matmul(arrays, [a, b], unit, shape));
                }
                let sums = match rest {
                    [rows] => arrays.ragged_matmul(op, [&a, &b, rows], dtype, shape),
                    _ => arrays.matmul(&a, &b, dtype, shape),
                };
                arrays.cast(&sums, dtype)
            }
            (Op::CheckRange(check), [x]) => {
                let flat = arrays.reshape(x, &[x.layout.count()]);
                let (values, low, high) = (arrays.in_memory(&flat), known(&check.low)?, known(&check.high)?);
                // A gradient repeats the checks of its forward operator.
                let repeats = |&root: &usize| {
                    let node = &arrays.graph[root];
                    matches!(node.kind, Kind::Check { low: a, high: b, .. } if (a, b) == (low, high))
                        && node.operands[0] == values
                };
                if !arrays.block.roots.iter().any(repeats) {
                    let node = arrays.push(
                        Kind::Check { id: self.checks.len(), low, high },
                        vec![values],
                        dtype,
                        &[],
                    );
                    arrays.block.roots.push(node);
                    self.checks.push(CheckSite {
                        op: check.clone(),
                        shape: shape.to_vec(),
                        origin: arrays.origin.clone(),
                    });
                }
                x.clone()
            }
            _ => return Err(format!("`{}` cannot be compiled here", op.name())),
        })
    }
}
