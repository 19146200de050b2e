//! Operators that combine the elements along axes.

use crate::error::ensure;
use crate::eval::ExactArray;
use crate::operator::{Given, Spelled, operator};
use crate::{
    Attr, Attribute, Axis, Backward, Builder, DType, Declaration, Dim, Gradients, Operator, Reduction,
    TensorType, Type, Val,
};

/// `sum`, `prod`, `amax` or `amin`, over all axes unless some are given.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reduce {
    pub how: Reduction,
    /// Present and sorted once the operand has a type.
    pub axes: Option<Vec<Axis>>,
    /// Whether those axes stay, with size 1.
    pub keep: bool,
}

impl Attribute for Reduction {
    fn to_attr(&self) -> Attr {
        Attr::Text(self.name().into())
    }

    fn from_attr(attr: &Attr) -> Option<Self> {
        Self::ALL.iter().copied().find(|how| how.to_attr() == *attr)
    }
}

impl Spelled for Reduce {
    fn manual() -> Vec<super::ManualEntry> {
        let attributes =
            vec![("axes", Some(Attr::None), " All, unless given."), ("keep", Some(Attr::Bool(false)), "")];
        let entry = |how: &Reduction| super::ManualEntry {
            name: how.name(),
            operands: "x",
            attributes: attributes.clone(),
            note: "",
        };
        Reduction::ALL.iter().map(entry).collect()
    }

    fn read(name: &str, given: &mut Given<'_>) -> Result<Self, String> {
        let how = Reduction::ALL.iter().copied().find(|how| how.name() == name).ok_or("unknown")?;
        Ok(Self { how, axes: given.take("axes", Some(None))?, keep: given.take("keep", Some(false))? })
    }
}

impl Declaration for Reduce {
    fn name(&self) -> &'static str {
        self.how.name()
    }

    fn operands(&self) -> &'static str {
        "x"
    }

    fn attributes(&self) -> Vec<(&'static str, Attr, bool)> {
        vec![("axes", self.axes.to_attr(), self.axes.is_none()), ("keep", self.keep.to_attr(), !self.keep)]
    }

    fn wrap_axes(&mut self, rank: usize) -> Result<(), String> {
        self.axes.wrap_axes(rank)
    }
}

fn canonical_axes(axes: &mut Option<Vec<Axis>>, x: &Type) -> Result<(), String> {
    let rank = x.as_tensor()?.rank();
    let axes = axes.get_or_insert_with(|| (0..rank).map(Axis::from).collect());
    axes.sort_unstable();
    ensure!(axes.windows(2).all(|pair| pair[0] != pair[1]), "an axis is named twice");
    Ok(())
}

impl Reduce {
    pub fn reduces(&self, axis: usize) -> bool {
        self.axes.as_ref().is_none_or(|axes| axes.contains(&axis.into()))
    }

    /// `kept` takes the place of each axis that it reduces.
    pub fn result_shape<T: Clone>(&self, shape: &[T], kept: Option<T>) -> Vec<T> {
        let size =
            |(axis, size): (usize, &T)| if self.reduces(axis) { kept.clone() } else { Some(size.clone()) };
        shape.iter().enumerate().filter_map(size).collect()
    }
}

impl Operator for Reduce {
    fn canonicalize(&mut self, inputs: &[Type]) -> Result<(), String> {
        canonical_axes(&mut self.axes, &inputs[0])
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let x = inputs[0].as_tensor()?;
        ensure!(self.how.domain().contains(x.dtype), "it is not defined for {}", x.dtype);
        Ok(x.with_shape(self.result_shape(&x.shape, self.keep.then_some(Dim::ONE))).into())
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        Some(inputs[0].combine_into(result, self.how.identity(result.dtype), self.how.combiner(), |at| {
            *at = self.result_shape(at, self.keep.then_some(0));
        }))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let x = call.inputs[0];
        let kept = self.result_shape(&x.shape(), Some(Dim::ONE));
        let (y, dy) = (call.y.reshape(&kept), call.dy.reshape(&kept));
        let along = |how: Reduction, x: Val<'g>| x.apply(Self { how, keep: true, ..self.clone() });
        Some(vec![Some(match self.how {
            Reduction::Sum => dy.broadcast(&x.shape()),
            // Ties share the gradient evenly.
            Reduction::Max | Reduction::Min => {
                let is_extreme = x.equal(y).cast(x.dtype());
                dy / along(Reduction::Sum, is_extreme) * is_extreme
            }
            Reduction::Product => dy * product_of_others(x, along),
        })])
    }
}

/// For each element, the product of the others in its group. `over_group` combines each element's group. Zeros are
/// set apart, so that nothing is divided by them.
pub(super) fn product_of_others<'g>(
    x: Val<'g>,
    over_group: impl Fn(Reduction, Val<'g>) -> Val<'g>,
) -> Val<'g> {
    let is_zero = x.equal(0);
    let of_others = |x: Val<'g>| over_group(Reduction::Sum, x) - x;
    let (nonzero, other_zeros) = (is_zero.select(1, x), of_others(is_zero.cast(x.dtype())));
    let zeros =
        other_zeros.equal(0).select(1, other_zeros.equal(1).select(of_others(is_zero.select(x, 0)), 0));
    over_group(Reduction::Product, nonzero) / nonzero * zeros
}

operator!(Mean = "mean"("x") { axes: Option<Vec<Axis>> = None, keep: bool = false });

impl Operator for Mean {
    fn canonicalize(&mut self, inputs: &[Type]) -> Result<(), String> {
        canonical_axes(&mut self.axes, &inputs[0])
    }

    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, axes) = (inputs[0], self.axes.as_deref().unwrap_or_default());
        Some(x.sum(axes, self.keep) / b.size(x.dtype(), &axes.iter().map(|axis| x.dim(axis)).product()))
    }
}

operator! {
    /// The first position of the largest element along an axis, where NaN counts as largest.
    ArgMax = "argmax"("x") { axis: Axis = Axis::LAST, keep: bool = false }
}

impl Operator for ArgMax {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let x = inputs[0];
        let is_largest = x.equal(x.amax([self.axis], true)) | x.not_equal(x);
        Some(
            is_largest
                .select(x.coordinates(self.axis, DType::I32), i32::MAX)
                .amin([self.axis], self.keep)
                .cast(DType::I64),
        )
    }
}

operator! {
    /// Running sums along an axis.
    CumSum = "cumsum"("x") { axis: Axis = Axis::LAST }
}

impl CumSum {
    /// Many short rows would each take an iteration. They are cut into runs, which are summed side by side.
    fn in_two_levels<'g>(&self, rows: Val<'g>) -> Option<Val<'g>> {
        const LONG: usize = 256;
        let (length, count) = (rows.dim(0).size()?, rows.tensor_type().count().size()?);
        if length <= LONG || count >= LONG * length {
            return None;
        }
        let (run, runs) = (length.isqrt(), length.div_ceil(length.isqrt()));
        let cut = rows.pad(0, 0, run * runs - length, 0).reshape_axes(0..1, &[runs.into(), run.into()]);
        let within = cut.apply(Self { axis: Axis(1) });
        let totals = within.slice(1, run - 1, 1).apply(Self { axis: Axis(0) });
        Some((within + totals.slice(0, 0, runs - 1).pad(0, 1, 0, 0)).flatten(0..2).slice(0, 0, length))
    }
}

impl Operator for CumSum {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let rows = inputs[0].move_axis(self.axis, 0);
        if let Some(sums) = self.in_two_levels(rows) {
            return Some(sums.move_axis(0, self.axis));
        }
        let zeros = b.full(rows.dtype(), rows.shape().get(1..)?, 0);
        let sums = b.scan(&[zeros], &[rows], rows.dim(0), false, |total, row| vec![total[0] + row[0]; 2]);
        Some(sums.get(1).map_or(zeros, |sums| sums.move_axis(0, self.axis)))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.dy.flip(self.axis).apply(self.clone()).flip(self.axis))])
    }
}

fn axis_list(axes: impl IntoIterator<Item: Into<Axis>>) -> Vec<Axis> {
    axes.into_iter().map(Into::into).collect()
}

impl Val<'_> {
    pub fn reduce(self, how: Reduction, axes: impl IntoIterator<Item: Into<Axis>>, keep: bool) -> Self {
        let axes = axis_list(axes);
        if axes.is_empty() { self } else { self.apply(Reduce { how, axes: Some(axes), keep }) }
    }

    pub fn sum(self, axes: impl IntoIterator<Item: Into<Axis>>, keep: bool) -> Self {
        self.reduce(Reduction::Sum, axes, keep)
    }

    pub fn amax(self, axes: impl IntoIterator<Item: Into<Axis>>, keep: bool) -> Self {
        self.reduce(Reduction::Max, axes, keep)
    }

    pub fn amin(self, axes: impl IntoIterator<Item: Into<Axis>>, keep: bool) -> Self {
        self.reduce(Reduction::Min, axes, keep)
    }

    pub fn mean(self, axes: impl IntoIterator<Item: Into<Axis>>, keep: bool) -> Self {
        self.apply(Mean { axes: Some(axis_list(axes)), keep })
    }

    pub fn sum_all(self) -> Self {
        self.sum(0..self.rank(), false)
    }

    pub fn mean_all(self) -> Self {
        self.mean(0..self.rank(), false)
    }

    pub fn argmax(self, axis: impl Into<Axis>, keep: bool) -> Self {
        self.apply(ArgMax { axis: axis.into(), keep })
    }
}
