//! The operators for which positions along one axis count.

use anfora_ir::{DType, Dim, Op, Reduction, Val, ops};

use super::Padder;
use super::layout::{Padded, picked, resized};
use super::sizes::Sizes;

/// Whether an operator has fixed sizes, and takes `x`.
fn fits(mut op: Op, x: Val<'_>) -> bool {
    op.symbols().is_empty() && op.type_check(&[x.ty()]).is_ok()
}

impl<'g> Padder<'g> {
    pub fn along_an_axis(&mut self, old: Val<'g>, inputs: &[Padded<'g>]) -> Option<Padded<'g>> {
        let (op, shape) = (&old.data().op, old.shape());
        let dense = |axes: std::ops::Range<usize>| shape[axes].iter().map(|dim| vec![dim.clone()]);
        Some(match (op, inputs) {
            (Op::Concat(concat), _) => self.concat(inputs, concat.axis.index(), &shape),
            (Op::Slice(slice), [x]) => self.slice(slice, x),
            (Op::Unslice(unslice), [x]) => self.unslice(unslice, x),
            (Op::CumSum(ops::CumSum { axis }), [x]) => {
                let x = self.dense_along(x, axis.index());
                Padded { val: x.val.apply(op.clone()), ..x }
            }
            (Op::Windows(windows), [x]) => {
                let (axis, span) = (windows.axis.index(), (windows.size - 1) * windows.dilation + 1);
                let x = self.dense_along(x, axis);
                self.sizes
                    .require_not_negative(x.dim(axis) - span, || "a window does not fit its axis".into());
                let val = resized(x.val, axis, self.extent(&x.axes[axis]).max(span)).apply(op.clone());
                self.laid_out(val, x.axes_with(axis, dense(axis..axis + 2)))
            }
            (Op::Fold(fold), [x]) => {
                let axis = fold.axis.index();
                let x = self.dense_along(x, axis);
                let count = self.extent(&x.axes[axis]).max(1);
                let extent = (x.dim(axis + 1) - 1) * fold.dilation + (count - 1) * fold.stride + 1;
                let windows = resized(self.filled(&x, [axis], 0.into()).val, axis, count);
                let mut axes = x.axes;
                axes.splice(axis..axis + 2, dense(axis..axis + 1));
                self.laid_out(windows.apply(ops::Fold { extent, ..fold.clone() }), axes)
            }
            (Op::ArgSort(sort), [x]) => {
                let (axis, dtype) = (sort.axis.index(), x.val.dtype());
                let x = self.dense_along(x, axis);
                self.sizes.require_not_negative(x.dim(axis) - &shape[axis], || {
                    "the axis has too few elements".into()
                });
                // The sort is stable, so dead elements that equal live ones stay behind them.
                let last = match (sort.descending, dtype.is_float()) {
                    (true, _) => Reduction::Max.identity(dtype),
                    (false, true) => f64::NAN.into(),
                    (false, false) => Reduction::Min.identity(dtype),
                };
                let count = self.sizes.extent(&shape[axis]).min(self.extent(&x.axes[axis]));
                let order =
                    self.filled(&x, [axis], last).val.sort_order(axis, sort.descending, &count.into());
                self.laid_out(order, x.axes_with(axis, dense(axis..axis + 1)))
            }
            (Op::Gather(ops::Gather { axis, clamp: true }), [x, indices]) => {
                let (x, axis) = (self.dense_along(x, axis.index()), axis.index());
                let val = picked(x.val, self.clamped(indices, &x, axis), axis);
                Padded::tensor(val, x.axes_with(axis, indices.axes.clone()))
            }
            (Op::ScatterAdd(ops::ScatterAdd { axis, clamp: true }), _) => {
                self.scatter(op, Reduction::Sum, axis.index(), inputs)
            }
            (Op::ScatterReduce(ops::ScatterReduce { axis, how }), _) => {
                self.scatter(op, *how, axis.index(), inputs)
            }
            _ => return None,
        })
    }

    /// Indices that pick no dead element of `x`.
    fn clamped(&mut self, indices: &Padded<'g>, x: &Padded<'g>, axis: usize) -> Val<'g> {
        match x.varies(axis) {
            true => indices.val.min(self.sizes.value(&(x.dim(axis) - 1)).cast(indices.val.dtype())),
            false => indices.val,
        }
    }

    fn scatter(&mut self, op: &Op, how: Reduction, axis: usize, inputs: &[Padded<'g>]) -> Padded<'g> {
        let (x, mut indices, mut updates) =
            (self.dense_along(&inputs[0], axis), inputs[1].clone(), inputs[2].clone());
        let own = axis..axis + indices.axes.len();
        for at in own.clone() {
            indices = self.moved(&indices, at - axis, &updates.axes[at]);
        }
        for (at, factors) in x.axes_with(axis, indices.axes.clone()).iter().enumerate() {
            updates = self.moved(&updates, at, factors);
        }
        let updates = self.filled(&updates, own, how.identity(x.val.dtype())).val;
        let target = resized(x.val, axis, self.extent(&x.axes[axis]).max(1));
        let val = self.b.apply_exact(op.clone(), &[target, self.clamped(&indices, &x, axis), updates]);
        self.laid_out(val, x.axes)
    }

    fn concat(&mut self, parts: &[Padded<'g>], axis: usize, shape: &[Dim]) -> Padded<'g> {
        let (b, axes) = (self.b, parts[0].axes_with(axis, [vec![shape[axis].clone()]]));
        let like_first = |part: &Padded<'g>| {
            let wanted = parts[0].axes_with(axis, [vec![part.dim(axis)]]);
            wanted.iter().enumerate().fold(part.clone(), |x, (at, factors)| self.moved(&x, at, factors))
        };
        let parts: Vec<_> = parts.iter().map(like_first).collect();
        let joined = b.concat(&parts.iter().map(|part| part.val).collect::<Vec<_>>(), axis);
        let dtype = Sizes::index_type(joined.dim(axis).size().unwrap_or(0));
        let positions = b.iota(dtype, self.sizes.extent(&shape[axis]));
        // A position moves on by the dead elements of each part that ends before it.
        let (mut places, mut end) = (positions, Dim::ZERO);
        for part in &parts[..parts.len() - 1] {
            end = end + part.dim(axis);
            if part.varies(axis) {
                let gap = self.sizes.value(&(part.val.dim(axis) - part.dim(axis))).cast(dtype);
                places = places + positions.less(self.sizes.value(&end).cast(dtype)).select(0, gap);
            }
        }
        self.laid_out(if places == positions { joined } else { picked(joined, places, axis) }, axes)
    }

    /// Requires `size` picks, `step` apart from `start`, to lie on an axis.
    fn require_picks(&mut self, start: &Dim, size: &Dim, step: i64, extent: &Dim) {
        let last = start + (size - 1) * step;
        let (low, high) = if step > 0 { (start, &last) } else { (&last, start) };
        let margin = low.minimum(extent - high - 1).maximum(size * -1);
        self.sizes.require_not_negative(margin, || {
            format!("positions {start} to {last} leave an axis of size {extent}")
        });
    }

    fn slice(&mut self, slice: &ops::Slice, x: &Padded<'g>) -> Padded<'g> {
        let (axis, count) = (slice.axis.index(), self.sizes.extent(&slice.size));
        let x = self.dense_along(x, axis);
        self.require_picks(&slice.start, &slice.size, slice.step, &x.dim(axis));
        let fixed = ops::Slice { size: count.into(), ..slice.clone() };
        let val = if fits(fixed.clone().into(), x.val) {
            x.val.apply(fixed)
        } else {
            picked(x.val, self.b.iota(DType::I64, count) * slice.step + self.sizes.value(&slice.start), axis)
        };
        self.laid_out(val, x.axes_with(axis, [vec![slice.size.clone()]]))
    }

    fn unslice(&mut self, unslice: &ops::Unslice, x: &Padded<'g>) -> Padded<'g> {
        let (axis, step, extent) = (unslice.axis.index(), unslice.step, self.sizes.extent(&unslice.extent));
        let x = self.dense_along(x, axis);
        self.require_picks(&unslice.start, &x.dim(axis), step, &unslice.extent);
        let fixed = ops::Unslice { extent: extent.into(), ..unslice.clone() };
        let val = if fits(fixed.clone().into(), x.val) {
            self.filled(&x, [axis], 0.into()).val.apply(fixed)
        } else {
            let distances = self.b.iota(DType::I64, extent) - self.sizes.value(&unslice.start);
            let sources = distances / step;
            let is_pick = (distances % step).equal(0)
                & sources.at_least(0)
                & sources.less(self.sizes.value(&x.dim(axis)));
            let is_pick = is_pick.reshape_axes(1..1, &vec![Dim::ONE; x.axes.len() - 1 - axis]);
            is_pick.select(picked(x.val, sources, axis), self.b.scalar(x.val.dtype(), 0))
        };
        self.laid_out(val, x.axes_with(axis, [vec![unslice.extent.clone()]]))
    }
}
