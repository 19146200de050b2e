//! The IR's primitives as array operations.

use anfora_ir::ops::{Fold, Unslice};
use anfora_ir::{Dim, Op, Type, Val};

use super::{Lowerer, sizes};
use crate::CheckSite;
use crate::graph::{Array, Kind, Map};

/// Spells the transposes of slicing as concatenations, now that their sizes are known.
pub(super) fn rewrite<'g>(op: &Op, inputs: &[Val<'g>]) -> Option<Val<'g>> {
    let x = *inputs.first()?;
    let zero = || x.builder().scalar(x.dtype(), 0);
    match *op {
        Op::Unslice(Unslice { axis, ref start, ref extent, step }) => {
            let (at, size, gap) = (axis.index(), x.dim(axis), step.saturating_abs());
            if size == 0 || size == 1 {
                let start = start * &size;
                return Some(x.pad(axis, &start, extent - &start - size, zero()));
            }
            let span = (&size - 1) * gap + 1;
            let (x, start) = if step < 0 { (x.flip(axis), start - &span + 1) } else { (x, start.clone()) };
            let spread =
                x.unsqueeze(at + 1).pad(at + 1, 0, gap - 1, zero()).flatten(at..at + 2).slice(axis, 0, &span);
            Some(spread.pad(axis, &start, extent - &start - span, zero()))
        }
        Op::Fold(Fold { axis, ref extent, stride, dilation }) => {
            let tap = |offset: usize| {
                let op = Unslice {
                    axis,
                    start: Dim::from(offset * dilation),
                    extent: extent.clone(),
                    step: stride as i64,
                };
                x.index(axis.index() + 1, offset).apply(op)
            };
            (0..x.dim(axis.index() + 1).size()?).map(tap).reduce(|total, tap| total + tap)
        }
        _ => None,
    }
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
            (Op::MatMul(_), [a, b]) => arrays.matmul(a, b, shape),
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
