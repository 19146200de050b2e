//! Operators that rearrange elements.

use crate::error::ensure;
use crate::eval::ExactArray;
use crate::operator::{operator, tensors};
use crate::{Axis, Backward, Builder, Dim, Gradients, Operator, TensorType, Type, Val};

operator! {
    /// The same elements in the same order. One size may be -1, for whatever fits.
    Reshape = "reshape"("x") { shape: Vec<Dim> }
}

impl Operator for Reshape {
    fn canonicalize(&mut self, inputs: &[Type]) -> Result<(), String> {
        if let Some(open) = self.shape.iter().position(|dim| *dim == -1) {
            ensure!(self.shape.iter().filter(|dim| **dim == -1).count() == 1, "only one size may be -1");
            let rest: Dim = self.shape.iter().filter(|dim| **dim != -1).product();
            self.shape[open] = inputs[0].as_tensor()?.count() / rest;
        }
        Ok(())
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let x = inputs[0].as_tensor()?;
        let result = x.with_shape(&self.shape);
        ensure!(result.count().may_equal(&x.count()), "the elements do not fit the shape {:?}", self.shape);
        Ok(result.into())
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        let mut elements = inputs[0].elements.iter();
        Some(ExactArray::from_fn(result, |_| elements.next().copied().unwrap_or(0.into())))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.dy.reshape(&call.inputs[0].shape()))])
    }
}

operator! {
    /// Axis `i` of the result is axis `axes[i]` of `x`.
    Transpose = "transpose"("x") { axes: Vec<Axis> }
}

impl Transpose {
    /// For each axis of the operand, where it goes.
    pub fn inverse(&self) -> Vec<usize> {
        let mut inverse: Vec<_> = (0..self.axes.len()).collect();
        inverse.sort_by_key(|&at| self.axes[at]);
        inverse
    }
}

impl Operator for Transpose {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let x = inputs[0].as_tensor()?;
        let sorted = self.inverse().into_iter().map(|at| self.axes[at].index());
        ensure!(sorted.eq(0..x.rank()), "the axes must name each axis once");
        Ok(x.with_shape(self.axes.iter().map(|axis| &x.shape[axis.index()])).into())
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        let inverse = self.inverse();
        Some(ExactArray::from_fn(result, |at| inputs[0].at(inverse.iter().map(|&axis| at[axis]))))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.dy.transpose(self.inverse()))])
    }
}

operator! {
    /// Repeats `x` along new leading axes and along its axes of size 1.
    Broadcast = "broadcast"("x") { shape: Vec<Dim> }
}

fn broadcasts_to(small: &[Dim], large: &[Dim]) -> bool {
    let fits = |(a, b): (&Dim, &Dim)| a.may_equal(b) || a.may_equal(&Dim::ONE);
    small.len() <= large.len() && small.iter().rev().zip(large.iter().rev()).all(fits)
}

impl Operator for Broadcast {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let x = inputs[0].as_tensor()?;
        ensure!(broadcasts_to(&x.shape, &self.shape), "it does not broadcast to {:?}", self.shape);
        Ok(x.with_shape(&self.shape).into())
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        Some(ExactArray::map(inputs, result, |x| x[0]))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![call.summed(0, || call.dy)])
    }
}

operator! {
    /// Sums over the axes along which `shape` broadcasts to `x`. Which those are may depend on symbols.
    SumTo = "sum_to"("x") { shape: Vec<Dim> }
}

impl SumTo {
    /// The axes to sum over, if the sizes decide them.
    fn axes(&self, x: &[Dim]) -> Option<Vec<usize>> {
        let added = x.len().checked_sub(self.shape.len())?;
        let changed = (added..x.len()).filter(|&axis| x[axis] != self.shape[axis - added]);
        changed.clone().all(|axis| self.shape[axis - added] == 1).then(|| (0..added).chain(changed).collect())
    }
}

impl Operator for SumTo {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let x = inputs[0].as_tensor()?;
        ensure!(broadcasts_to(&self.shape, &x.shape), "{:?} does not broadcast to it", self.shape);
        Ok(x.with_shape(&self.shape).into())
    }

    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        self.axes(&inputs[0].shape()).map(|_| inputs[0].sum_to(&self.shape))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.dy.broadcast(&call.inputs[0].shape()))])
    }
}

operator!(Concat = "concat"("first, rest...") { axis: Axis });

impl Operator for Concat {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let (parts, axis) = (tensors(inputs)?, self.axis.index());
        let others = |part: &TensorType| part.replace_axis(axis, &[]);
        let fits =
            |part: &&TensorType| part.rank() == parts[0].rank() && others(part).may_equal(&others(parts[0]));
        ensure!(parts.iter().all(fits), "the operands may differ only along axis {axis}");
        Ok(parts[0].replace_axis(axis, &[parts.iter().map(|part| &part.shape[axis]).sum()]).into())
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        let axis = self.axis.index();
        let sources: Vec<_> =
            inputs.iter().flat_map(|part| (0..part.shape[axis]).map(move |at| (part, at))).collect();
        Some(ExactArray::from_fn(result, |at| {
            let (part, coordinate) = sources[at[axis]];
            part.at_replacing(at, axis..axis + 1, &[coordinate])
        }))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let sizes: Vec<_> = call.inputs.iter().map(|part| part.dim(self.axis)).collect();
        Some(call.dy.split(self.axis, &sizes).into_iter().map(Some).collect())
    }
}

operator! {
    /// `x`, written to memory: no kernel both computes it and uses it.
    Materialize = "materialize"("x")
}

impl Operator for Materialize {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn reference(&self, inputs: &[ExactArray], _: &TensorType) -> Option<Result<ExactArray, String>> {
        Some(Ok(inputs[0].clone()))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.dy)])
    }
}

impl Builder {
    pub fn concat<'g>(&'g self, parts: &[Val<'g>], axis: impl Into<Axis>) -> Val<'g> {
        if let [only] = parts { *only } else { self.apply(Concat { axis: axis.into() }, parts) }
    }

    /// Joins tensors along a new axis.
    pub fn stack<'g>(&'g self, parts: &[Val<'g>], axis: impl Into<Axis>) -> Val<'g> {
        let axis = axis.into();
        self.concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Vec<_>>(), axis)
    }
}

impl Val<'_> {
    fn has_shape(self, shape: &[Dim]) -> bool {
        self.ty().as_tensor().is_ok_and(|tensor| *tensor.shape == *shape)
    }

    /// A tensor with axes as [`Materialize`] gives it, and anything else as it is.
    pub fn materialized(self) -> Self {
        if matches!(self.ty(), Type::Tensor(ty) if ty.rank() > 0) { self.apply(Materialize {}) } else { self }
    }

    pub fn reshape(self, shape: &[Dim]) -> Self {
        if self.has_shape(shape) { self } else { self.apply(Reshape { shape: shape.to_vec() }) }
    }

    /// Reshapes a run of axes into `dims`.
    pub fn reshape_axes(self, axes: std::ops::Range<usize>, dims: &[Dim]) -> Self {
        let shape = self.shape();
        let (before, after) = (shape.iter().take(axes.start), shape.iter().skip(axes.end));
        self.reshape(&before.chain(dims).chain(after).cloned().collect::<Vec<_>>())
    }

    /// Merges a run of axes into one.
    pub fn flatten(self, axes: std::ops::Range<usize>) -> Self {
        self.reshape_axes(axes.clone(), &[self.shape().iter().take(axes.end).skip(axes.start).product()])
    }

    /// Adds an axis of size 1, at this position of the result.
    pub fn unsqueeze(self, axis: impl Into<Axis>) -> Self {
        let mut axis = axis.into();
        match crate::Attribute::wrap_axes(&mut axis, self.rank() + 1) {
            Ok(()) => self.reshape_axes(axis.index()..axis.index(), &[Dim::ONE]),
            Err(why) => self.builder().fail(why),
        }
    }

    /// Removes an axis of size 1.
    pub fn squeeze(self, axis: impl Into<Axis>) -> Self {
        let axis = self.axis(axis);
        self.reshape_axes(axis..axis + 1, &[])
    }

    pub fn transpose(self, axes: impl IntoIterator<Item: Into<Axis>>) -> Self {
        let axes: Vec<Axis> = axes.into_iter().map(Into::into).collect();
        if axes.iter().copied().eq((0..self.rank()).map(Axis::from)) {
            self
        } else {
            self.apply(Transpose { axes })
        }
    }

    pub fn swap_axes(self, a: impl Into<Axis>, b: impl Into<Axis>) -> Self {
        let (a, b) = (self.axis(a), self.axis(b));
        self.transpose((0..self.rank()).map(|axis| if axis == a || axis == b { a + b - axis } else { axis }))
    }

    pub fn move_axis(self, from: impl Into<Axis>, to: impl Into<Axis>) -> Self {
        let (from, to) = (self.axis(from), self.axis(to));
        let others = (0..self.rank()).filter(|&axis| axis != from);
        self.transpose(others.clone().take(to).chain([from]).chain(others.skip(to)))
    }

    /// Swaps the last two axes.
    pub fn t(self) -> Self {
        self.swap_axes(-2, -1)
    }

    pub fn broadcast(self, shape: &[Dim]) -> Self {
        if self.has_shape(shape) { self } else { self.apply(Broadcast { shape: shape.to_vec() }) }
    }

    pub fn sum_to(self, shape: &[Dim]) -> Self {
        let op = SumTo { shape: shape.to_vec() };
        match op.axes(&self.shape()) {
            Some(axes) => self.sum(axes, false).reshape(shape),
            None => self.apply(op),
        }
    }
}
