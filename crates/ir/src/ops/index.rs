//! Operators whose positions are data.

use crate::error::ensure;
use crate::eval::ExactArray;
use crate::operator::{operator, tensors};
use crate::{Axis, Backward, Builder, DType, Dim, Gradients, Operator, Reduction, TensorType, Type, Val};

operator! {
    /// Its operand, after checking that every element lies in `low..high`. If one does not, the run
    /// fails and changes nothing. `what` names an element in the message.
    CheckRange = "check_range"("x") { low: Dim = Dim::ZERO, high: Dim, what: String = "index".into() }
}

impl CheckRange {
    /// The coordinates of a row-major position.
    pub fn coordinates(shape: &[usize], position: usize) -> Vec<usize> {
        let strides = anfora_core::contiguous_strides(shape);
        shape.iter().zip(strides).map(|(extent, stride)| position / stride as usize % extent).collect()
    }

    /// The message for a bad element at these coordinates.
    pub fn complaint(&self, at: &[usize], value: i64) -> String {
        format!("{} {value} at {at:?} is outside {} to {}", self.what, self.low, &self.high - 1)
    }
}

impl Operator for CheckRange {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        ensure!(inputs[0].as_tensor()?.dtype.is_integer(), "each {} must be an integer", self.what);
        Ok(inputs[0].clone())
    }

    fn reference(&self, inputs: &[ExactArray], _: &TensorType) -> Option<Result<ExactArray, String>> {
        let (x, allowed) = (&inputs[0], self.low.known()?..self.high.known()?);
        Some(match x.elements.iter().position(|value| !allowed.contains(&value.as_i64())) {
            Some(at) => Err(self.complaint(&Self::coordinates(&x.shape, at), x.elements[at].as_i64())),
            None => Ok(x.clone()),
        })
    }
}

fn gathered(x: &TensorType, indices: &TensorType, axis: Axis) -> Result<TensorType, String> {
    ensure!(indices.dtype.is_integer(), "the indices must be integers");
    let nothing_to_pick = x.shape[axis.index()] == 0 && indices.count().size().is_some_and(|count| count > 0);
    ensure!(!nothing_to_pick, "axis {} is empty", axis.0);
    Ok(x.replace_axis(axis.index(), &indices.shape))
}

/// The position that the index at `at`, a point of a gather's result, picks.
fn picked(indices: &ExactArray, at: &[usize], axis: usize, extent: usize) -> usize {
    indices.at(at[axis..].iter().copied()).as_i64().clamp(0, extent as i64 - 1) as usize
}

operator! {
    /// Replaces `axis` by the axes of `indices`. An index outside the axis, a negative one too, fails
    /// the run; with `clamp` it picks the nearest end.
    Gather = "gather"("x, indices") { axis: Axis = Axis(0), clamp: bool = false }
}

impl Operator for Gather {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        gathered(inputs[0].as_tensor()?, inputs[1].as_tensor()?, self.axis).map(Into::into)
    }

    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let checked = || inputs[1].check_range(0, inputs[0].dim(self.axis), "index");
        (!self.clamp).then(|| b.apply(Self { clamp: true, ..*self }, &[inputs[0], checked()]))
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        let (x, indices, axis) = (&inputs[0], &inputs[1], self.axis.index());
        let element = |at: &[usize]| {
            x.at_replacing(at, axis..axis + indices.shape.len(), &[picked(indices, at, axis, x.shape[axis])])
        };
        self.clamp.then(|| ExactArray::from_fn(result, element))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let scatter = ScatterAdd { axis: self.axis, clamp: self.clamp };
        Some(vec![Some(call.b.apply(scatter, &[call.inputs[0].zeros_like(), call.inputs[1], call.dy])), None])
    }
}

operator! {
    /// `x` with each of the updates added where `gather` would have picked it.
    ScatterAdd = "scatter_add"("x, indices, updates") { axis: Axis = Axis(0), clamp: bool = false }
}

impl Operator for ScatterAdd {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let types = tensors(inputs)?;
        let expected = gathered(types[0], types[1], self.axis)?;
        ensure!(expected.may_equal(types[2]), "the updates must be {expected}");
        ensure!(expected.dtype != DType::Bool, "it is not defined for bool");
        Ok(inputs[0].clone())
    }

    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let checked = || inputs[1].check_range(0, inputs[0].dim(self.axis), "index");
        (!self.clamp).then(|| b.apply(Self { clamp: true, ..*self }, &[inputs[0], checked(), inputs[2]]))
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        ScatterReduce { how: Reduction::Sum, axis: self.axis }
            .reference(inputs, result)
            .filter(|_| self.clamp)
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let gather =
            || call.b.apply(Gather { axis: self.axis, clamp: self.clamp }, &[call.dy, call.inputs[1]]);
        Some(vec![Some(call.dy), None, call.of(2, gather)])
    }
}

operator! {
    /// `x` with each of the updates combined where a `gather` with `clamp` would have picked it. `how` is
    /// `"sum"`, `"prod"`, `"amax"` or `"amin"`.
    ScatterReduce = "scatter_reduce"("x, indices, updates") { how: Reduction, axis: Axis = Axis(0) }
}

impl ScatterReduce {
    fn as_sum(&self) -> ScatterAdd {
        ScatterAdd { axis: self.axis, clamp: true }
    }
}

impl Operator for ScatterReduce {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        self.as_sum().infer(inputs)
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        let (x, indices, axis, combiner) = (&inputs[0], &inputs[1], self.axis.index(), self.how.combiner());
        let combined = inputs[2].combine_into(result, self.how.identity(result.dtype), combiner, |at| {
            let position = picked(indices, at, axis, x.shape[axis]);
            at.splice(axis..axis + indices.shape.len(), [position]);
        });
        Some(combined.and_then(|combined| {
            ExactArray::map(&[x.clone(), combined], result, |x| combiner.apply(result.dtype, x[0], x[1]))
        }))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (b, axis, &[x, indices, updates]) = (call.b, self.axis, call.inputs) else { return None };
        let pick = |x: Val<'g>| x.gather_clamped(indices, axis);
        let (dx, d_updates) = match self.how {
            Reduction::Sum => return self.as_sum().vjp(call),
            // Ties share the gradient evenly.
            Reduction::Max | Reduction::Min => {
                let [own, others] =
                    [x.equal(call.y), updates.equal(pick(call.y))].map(|it| it.cast(x.dtype()));
                let share = call.dy / b.apply(self.as_sum(), &[own, indices, others]);
                (share * own, pick(share) * others)
            }
            Reduction::Product => {
                let gathered = |how: Reduction, updates: Val<'g>| {
                    b.apply(Self { how, axis }, &[x.full_like(how.identity(x.dtype())), indices, updates])
                };
                let others = super::reduce::product_of_others(updates, |how, it| pick(gathered(how, it)));
                (call.dy * gathered(self.how, updates), pick(call.dy * x) * others)
            }
        };
        Some(vec![Some(dx), None, Some(d_updates)])
    }
}

impl Val<'_> {
    pub fn check_range(self, low: impl Into<Dim>, high: impl Into<Dim>, what: &str) -> Self {
        self.apply(CheckRange { low: low.into(), high: high.into(), what: what.into() })
    }

    /// Checks indices that may count from the end of an axis, and makes them count from the front.
    pub fn wrap_indices(self, extent: &Dim) -> Self {
        let indices = self.check_range(extent * -1, extent, "index");
        indices.less(0).select(indices + self.builder().size(self.dtype(), extent), indices)
    }

    pub fn gather(self, indices: Self, axis: impl Into<Axis>) -> Self {
        self.builder().apply(Gather { axis: axis.into(), clamp: false }, &[self, indices])
    }

    /// A gather by indices that are known to be in range.
    pub fn gather_clamped(self, indices: Self, axis: impl Into<Axis>) -> Self {
        self.builder().apply(Gather { axis: axis.into(), clamp: true }, &[self, indices])
    }

    pub fn scatter_add(self, indices: Self, updates: Self, axis: impl Into<Axis>) -> Self {
        self.builder().apply(ScatterAdd { axis: axis.into(), clamp: false }, &[self, indices, updates])
    }
}
