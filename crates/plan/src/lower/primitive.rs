//! The IR's primitives as array operations.

use anfora_ir::{Binary, DType, Dim, Op, Type};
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

/// A unit for half floats sums in `f32`, so it also takes two operands that have only been widened.
fn as_halves(arrays: &Arrays, operands: [&Array; 2], target: &Target) -> Option<([Array; 2], MatrixUnit)> {
    let [a, b] = [arrays.before_cast(operands[0])?, arrays.before_cast(operands[1])?];
    let unit = *target.matrix_unit(arrays.dtype(&a))?;
    let is_widened = unit.operand.is_half() && arrays.dtype(&b) == unit.operand;
    (is_widened && arrays.dtype(operands[0]) == unit.accumulator).then_some(([a, b], unit))
}

/// Where it narrows, it reads a weight before that is cast. It rounds as it packs, or else is only more exact. A faster
/// unit in a loop is better served by one rounded copy.
fn matmul_operand(arrays: &Arrays, x: &Array, unit: &MatrixUnit, target: &Target) -> Array {
    let is_weight = |source: &Array| {
        arrays.dtype(source) == unit.accumulator && arrays.graph[source.node].kind == Kind::Given
    };
    let narrows = unit.narrows && (unit.speed == 1 || arrays.around_loop.is_none());
    arrays
        .before_cast(x)
        .filter(|source| narrows && is_weight(source))
        .unwrap_or_else(|| unwidened(arrays, x, target))
}

/// A matmul's sums before they are rounded to half floats, and its bias. PyTorch's `linear` rounds only their total,
/// and a library does so by itself.
fn sums_and_bias(arrays: &Arrays, [product, bias]: [&Array; 2], target: &Target) -> Option<Vec<Array>> {
    let (rounded, narrow) = (arrays.before_cast(product)?, arrays.before_cast(bias)?);
    let (sums, half) = (arrays.before_cast(&rounded)?, arrays.dtype(&rounded));
    let is_bias = arrays.dtype(&narrow) == half
        && narrow.layout.count() < sums.layout.count()
        && arrays.graph[arrays.before_cast(&narrow).unwrap_or(narrow).node].kind == Kind::Given;
    let is_own = matches!(arrays.graph[sums.node].kind, Kind::Matmul { precision, .. } if precision == half)
        && target.matrix_unit(half).is_some_and(|unit| !unit.is_library);
    (is_bias && is_own).then(|| vec![sums, bias.clone()])
}

/// Whether a matmul is long enough that an unaligned kernel would lose more than the copies cost.
fn pays_for_aligning(a: &Array, shape: &[usize], (least_work, least_side): (usize, usize)) -> bool {
    let k = a.shape()[a.shape().len() - 1];
    shape.iter().product::<usize>().saturating_mul(k) >= least_work
        && shape.iter().rev().take(2).chain([&k]).all(|&side| side >= least_side)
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
            (Op::Binary(Binary::Add), [a, b]) => {
                let biased =
                    [[a, b], [b, a]].into_iter().find_map(|it| sums_and_bias(arrays, it, self.target));
                arrays.map(Map::Binary(Binary::Add), biased.as_deref().unwrap_or(inputs), dtype, shape)
            }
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
                let ([mut a, mut b], unit) = as_halves(arrays, [a, b], self.target)
                    .unwrap_or_else(|| ([a, b].map(|x| matmul_operand(arrays, x, unit, self.target)), *unit));
                let aligns = unit.is_library && pays_for_aligning(&a, shape, self.options.align_from);
                if aligns {
                    [a, b] = [a, b].map(|x| {
                        let matrices = arrays.as_matrices(&x);
                        arrays.with_aligned_rows(&matrices)
                    });
                }
                let sums = match rest {
                    [rows] => arrays.ragged_matmul(op, [&a, &b, rows], dtype, shape),
                    _ => arrays.matmul(&a, &b, dtype, shape),
                };
                let result = arrays.cast(&sums, dtype);
                if aligns { arrays.with_aligned_rows(&result) } else { result }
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
