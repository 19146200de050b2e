//! Evenly spaced picks along one axis, and their transposes.

use crate::error::ensure;
use crate::eval::ExactArray;
use crate::operator::operator;
use crate::{
    Axis, Backward, Binary, Builder, Class, Dim, Gradients, Operand, Operator, TensorType, Type, Val,
};

/// Checks that `size` picks, `step` apart from `start`, lie on an axis of length `extent`.
fn check_picks(start: &Dim, size: &Dim, step: i64, extent: &Dim) -> Result<(), String> {
    ensure!(step != 0, "the step is zero");
    let last = start + (size - 1) * step;
    let inside = |at: &Dim| Dim::ZERO.may_fit(at) && (at + 1).may_fit(extent);
    let may_be_empty = size.may_equal(&Dim::ZERO);
    ensure!(
        may_be_empty || inside(start) && inside(&last),
        "positions {start} to {last} leave an axis of size {extent}"
    );
    Ok(())
}

fn pick(start: &Dim, step: i64, at: usize) -> usize {
    (start.known().unwrap_or(0) + step * at as i64) as usize
}

operator! {
    /// The positions `start + i · step`, for `i < size`. The step may be negative.
    Slice = "slice"("x") { axis: Axis, start: Dim = Dim::ZERO, size: Dim, step: i64 = 1 }
}

impl Operator for Slice {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let x = inputs[0].as_tensor()?;
        check_picks(&self.start, &self.size, self.step, &x.shape[self.axis.index()])?;
        Ok(x.replace_axis(self.axis.index(), std::slice::from_ref(&self.size)).into())
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        let axis = self.axis.index();
        Some(ExactArray::from_fn(result, |at| {
            inputs[0].at_replacing(at, axis..axis + 1, &[pick(&self.start, self.step, at[axis])])
        }))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (axis, start, step) = (self.axis, self.start.clone(), self.step);
        Some(vec![Some(call.dy.apply(Unslice { axis, start, extent: call.inputs[0].dim(axis), step }))])
    }
}

operator! {
    /// Zeros along an axis of size `extent`, with `x` at the positions `start + i · step`.
    Unslice = "unslice"("x") { axis: Axis, start: Dim = Dim::ZERO, extent: Dim, step: i64 = 1 }
}

impl Operator for Unslice {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let x = inputs[0].as_tensor()?;
        check_picks(&self.start, &x.shape[self.axis.index()], self.step, &self.extent)?;
        Ok(x.replace_axis(self.axis.index(), std::slice::from_ref(&self.extent)).into())
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        let axis = self.axis.index();
        Some(inputs[0].combine_into(result, 0.into(), Binary::Add, |at| {
            at[axis] = pick(&self.start, self.step, at[axis])
        }))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (axis, start, step) = (self.axis, self.start.clone(), self.step);
        Some(vec![Some(call.dy.apply(Slice { axis, start, size: call.inputs[0].dim(axis), step }))])
    }
}

fn window_count(extent: &Dim, size: usize, stride: usize, dilation: usize) -> Result<Dim, String> {
    ensure!(size > 0 && stride > 0 && dilation > 0, "the size, the stride and the dilation must be positive");
    let span = Dim::from(size - 1) * dilation + 1;
    ensure!(span.may_fit(extent), "a window that spans {span} does not fit an axis of size {extent}");
    Ok((extent - span) / stride + 1)
}

operator! {
    /// Replaces an axis by two: element `[i, j]` is position `i · stride + j · dilation`, for `j < size`.
    Windows = "windows"("x") { axis: Axis, size: usize, stride: usize = 1, dilation: usize = 1 }
}

impl Operator for Windows {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let (x, axis) = (inputs[0].as_tensor()?, self.axis.index());
        let count = window_count(&x.shape[axis], self.size, self.stride, self.dilation)?;
        Ok(x.replace_axis(axis, &[count, self.size.into()]).into())
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        let axis = self.axis.index();
        Some(ExactArray::from_fn(result, |at| {
            inputs[0].at_replacing(
                at,
                axis..axis + 2,
                &[at[axis] * self.stride + at[axis + 1] * self.dilation],
            )
        }))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let Self { axis, stride, dilation, .. } = *self;
        Some(vec![Some(call.dy.apply(Fold { axis, extent: call.inputs[0].dim(axis), stride, dilation }))])
    }
}

operator! {
    /// Adds the windows that span `axis` and the next one back onto an axis of size `extent`.
    Fold = "fold"("x") { axis: Axis, extent: Dim, stride: usize = 1, dilation: usize = 1 }
}

impl Operator for Fold {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let (x, axis) = (inputs[0].as_tensor()?, self.axis.index());
        let size =
            x.shape.get(axis + 1).and_then(Dim::size).ok_or("the windows need an axis of fixed size")?;
        let count = window_count(&self.extent, size, self.stride, self.dilation)?;
        ensure!(count.may_equal(&x.shape[axis]), "an axis of size {} has {count} windows", self.extent);
        ensure!(Binary::Add.domain().contains(x.dtype), "it is not defined for {}", x.dtype);
        Ok(x.replace_axis(axis + 1, &[]).replace_axis(axis, std::slice::from_ref(&self.extent)).into())
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        let axis = self.axis.index();
        Some(inputs[0].combine_into(result, 0.into(), Binary::Add, |at| {
            at[axis] = at[axis] * self.stride + at.remove(axis + 1) * self.dilation;
        }))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let Self { axis, stride, dilation, .. } = *self;
        let size = call.inputs[0].dim(axis.index() + 1).size()?;
        Some(vec![Some(call.dy.apply(Windows { axis, size, stride, dilation }))])
    }
}

operator! {
    /// Adds copies of the scalar `value` at both ends of an axis.
    Pad = "pad"("x, value") { axis: Axis, before: Dim = Dim::ZERO, after: Dim = Dim::ZERO }
}

impl Operator for Pad {
    fn class(&self) -> Class {
        Class::Arithmetic
    }

    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, value) = (inputs[0], inputs[1].reshape(&[]));
        let border = |size: &Dim| {
            (*size != 0).then(|| {
                value.broadcast(
                    &x.tensor_type().replace_axis(self.axis.index(), std::slice::from_ref(size)).shape,
                )
            })
        };
        let parts: Vec<_> =
            [border(&self.before), Some(x), border(&self.after)].into_iter().flatten().collect();
        Some(b.concat(&parts, self.axis))
    }
}

impl<'g> Val<'g> {
    pub fn slice(self, axis: impl Into<Axis>, start: impl Into<Dim>, size: impl Into<Dim>) -> Self {
        self.apply(Slice { axis: axis.into(), start: start.into(), size: size.into(), step: 1 })
    }

    /// One position of an axis, without that axis.
    pub fn index(self, axis: impl Into<Axis>, position: impl Into<Dim>) -> Self {
        let axis = axis.into();
        self.slice(axis, position, 1).squeeze(axis)
    }

    pub fn split(self, axis: impl Into<Axis>, sizes: &[Dim]) -> Vec<Self> {
        let (axis, mut start) = (axis.into(), Dim::ZERO);
        let mut next = |size: &Dim| {
            let part = self.slice(axis, &start, size);
            start = &start + size;
            part
        };
        sizes.iter().map(&mut next).collect()
    }

    pub fn flip(self, axis: impl Into<Axis>) -> Self {
        let axis = axis.into();
        self.apply(Slice { axis, start: self.dim(axis) - 1, size: self.dim(axis), step: -1 })
    }

    pub fn pad(
        self,
        axis: impl Into<Axis>,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        value: impl Operand<'g>,
    ) -> Self {
        let (b, op) = (self.builder(), Pad { axis: axis.into(), before: before.into(), after: after.into() });
        if op.before == 0 && op.after == 0 { self } else { b.apply(op, &[self, value.into_val(b)]) }
    }
}
