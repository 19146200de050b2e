//! Operators that combine the elements along axes.

use anfora_ir::{DType, Reduction, Val, ops};

use super::view::as_matrix;
use super::{OnnxCall, OnnxTable};
use crate::error::Fallible;

pub const TABLE: OnnxTable = &[
    ("ArgMax", |n| Ok(position_of_largest(n, n.x()?))),
    ("ArgMin", |n| n.x().map(|x| position_of_largest(n, if x.dtype().is_float() { -x } else { !x }))),
    ("CumProd", |n| cumulative(n, 1, |x, axis| running(x, axis, 1.0, |total, row| total * row))),
    ("CumSum", |n| cumulative(n, 0, |x, axis| x.apply(ops::CumSum { axis: axis.into() }))),
    ("Hardmax", |n| {
        along_classes(n, |x, axis| {
            x.coordinates(axis, DType::I64).equal(x.argmax(axis, true)).cast(x.dtype())
        })
    }),
    ("LogCumSumExp", |n| {
        let add = |total, row| log_sum_exp(n.b.stack(&[total, row], 0), vec![0], false);
        Ok(running(n.x()?, n.axis(0), f64::NEG_INFINITY, add))
    }),
    ("LogSoftmax", |n| along_classes(n, Val::log_softmax)),
    ("ReduceL1", |n| reduce(n, |x, axes, keep| x.abs().sum(axes, keep))),
    ("ReduceL2", |n| reduce(n, |x, axes, keep| in_floats(x, |x| x.square().sum(axes, keep).sqrt()))),
    ("ReduceLogSum", |n| reduce(n, |x, axes, keep| x.sum(axes, keep).log())),
    ("ReduceLogSumExp", |n| reduce(n, log_sum_exp)),
    ("ReduceMax", |n| reduce(n, |x, axes, keep| extreme(x, Reduction::Max, axes, keep))),
    ("ReduceMean", |n| reduce(n, |x, axes, keep| x.mean(axes, keep))),
    ("ReduceMin", |n| reduce(n, |x, axes, keep| extreme(x, Reduction::Min, axes, keep))),
    ("ReduceProd", |n| reduce(n, |x, axes, keep| x.reduce(Reduction::Product, axes, keep))),
    ("ReduceSum", |n| reduce(n, |x, axes, keep| x.sum(axes, keep))),
    ("ReduceSumSquare", |n| reduce(n, |x, axes, keep| x.square().sum(axes, keep))),
    ("Softmax", |n| along_classes(n, Val::softmax)),
];

fn reduce<'g>(n: &OnnxCall<'_, 'g>, combine: fn(Val<'g>, Vec<i64>, bool) -> Val<'g>) -> Fallible<Val<'g>> {
    let (x, mut axes) = (n.x()?, n.axes(1)?.unwrap_or_default());
    if !n.flag("noop_with_empty_axes", false) && axes.is_empty() {
        axes.extend(0..x.rank() as i64);
    }
    Ok(combine(x, axes, n.flag("keepdims", true)))
}

fn in_floats<'g>(x: Val<'g>, function: impl FnOnce(Val<'g>) -> Val<'g>) -> Val<'g> {
    function(if x.dtype().is_float() { x } else { x.cast(DType::F64) }).cast(x.dtype())
}

fn extreme(x: Val<'_>, how: Reduction, axes: Vec<i64>, keep: bool) -> Val<'_> {
    match x.dtype() {
        DType::Bool => x.cast(DType::I32).reduce(how, axes, keep).greater(0),
        _ => x.reduce(how, axes, keep),
    }
}

fn log_sum_exp(x: Val<'_>, axes: Vec<i64>, keep: bool) -> Val<'_> {
    let largest = x.amax(axes.clone(), true).stop_gradient();
    let shift = largest.abs().less(f64::INFINITY).select(largest, 0);
    let sum = (x - shift).exp().sum(axes, keep);
    sum.log() + shift.reshape(&sum.shape())
}

/// Before opset 13, the classes are all the axes from `axis` on.
fn along_classes<'g>(n: &OnnxCall<'_, 'g>, function: fn(Val<'g>, i64) -> Val<'g>) -> Fallible<Val<'g>> {
    let (x, axis) = (n.x()?, n.axis(if n.opset < 13 { 1 } else { -1 }));
    Ok(if n.opset >= 13 || x.axis(axis) + 1 == x.rank() {
        function(x, axis)
    } else {
        function(as_matrix(x, axis), 1).reshape(&x.shape())
    })
}

fn position_of_largest<'g>(n: &OnnxCall<'_, 'g>, x: Val<'g>) -> Val<'g> {
    let (axis, keep) = (n.axis(0), n.flag("keepdims", true));
    if n.flag("select_last_index", false) {
        n.b.size(DType::I64, &(x.dim(axis) - 1)) - x.flip(axis).argmax(axis, keep)
    } else {
        x.argmax(axis, keep)
    }
}

/// `identity` is what an exclusive result starts with.
fn cumulative<'g>(
    n: &OnnxCall<'_, 'g>,
    identity: i32,
    inclusive: fn(Val<'g>, i64) -> Val<'g>,
) -> Fallible<Val<'g>> {
    let axis = n.integer(1)?;
    let in_order = |x: Val<'g>| if n.flag("reverse", false) { x.flip(axis) } else { x };
    let x = in_order(n.x()?);
    let terms =
        if n.flag("exclusive", false) { x.pad(axis, 1, 0, identity).slice(axis, 0, x.dim(axis)) } else { x };
    Ok(in_order(inclusive(terms, axis)))
}

fn running<'g>(
    x: Val<'g>,
    axis: i64,
    first: f64,
    combine: impl FnOnce(Val<'g>, Val<'g>) -> Val<'g>,
) -> Val<'g> {
    let (b, rows) = (x.builder(), x.widened().move_axis(axis, 0));
    let first = b.full(rows.dtype(), &rows.tensor_type().replace_axis(0, &[]).shape, first);
    let totals =
        b.scan(&[first], &[rows], rows.dim(0), false, |total, row| vec![combine(total[0], row[0]); 2]);
    totals[1].move_axis(0, axis).cast(x.dtype())
}
