//! Reductions, running totals and sorting.

use anfora_ir::ops::{Combine, CumSum, with_gradient_of};
use anfora_ir::{DType, Dim, Reduction, Val};

use super::AtenTable;
use super::arithmetic::log_add_exp;
use crate::call::{AtenCall, with_an_axis};

pub const TABLE: AtenTable = &[
    ("sum prims.sum", |c| reduce(c, c.number(0), Reduction::Sum)),
    ("prod", |c| reduce(c, c.number(0), Reduction::Product)),
    ("amax", |c| reduce(c, c.number(0), Reduction::Max)),
    ("amin", |c| reduce(c, c.number(0), Reduction::Min)),
    ("any", |c| reduce(c, c.operand(0, DType::Bool).cast(DType::I32), Reduction::Max).greater(0)),
    ("all _is_all_true", |c| {
        reduce(c, c.operand(0, DType::Bool).cast(DType::I32), Reduction::Min).greater(0)
    }),
    ("mean", |c| c.number(0).mean(axes(c), c.flag("keepdim"))),
    ("max", |c| extreme(c, Reduction::Max)),
    ("min", |c| extreme(c, Reduction::Min)),
    ("argmax", |c| position_of(c, Reduction::Max)),
    ("argmin", |c| position_of(c, Reduction::Min)),
    ("var", variance),
    ("std", |c| root(variance(c), 2.0)),
    ("var_mean", |c| c.b.tuple(&[variance(c), c.number(0).mean(axes(c), c.flag("keepdim"))])),
    ("std_mean", |c| c.b.tuple(&[root(variance(c), 2.0), c.number(0).mean(axes(c), c.flag("keepdim"))])),
    ("linalg_vector_norm", |c| norm(c.number(0), c.real("ord"), axes(c), c.flag("keepdim"))),
    ("norm", |c| norm(c.number(0), c.constant("p").unwrap_or(2.0), axes(c), c.flag("keepdim"))),
    ("logsumexp", |c| {
        let largest = c.number(0).amax(axes(c), true).stop_gradient();
        let shift = largest.abs().equal(f64::INFINITY).select(0, largest);
        (c.number(0) - shift).exp().sum(axes(c), true).log() + shift
    }),
    ("cumsum", |c| with_an_axis(c.number(0)).apply(CumSum { axis: c.axis("dim").into() })),
    ("cumprod", |c| {
        let rows = with_an_axis(c.number(0)).move_axis(c.axis("dim"), 0);
        let ones = c.b.full(rows.dtype(), &rows.shape()[1..], 1);
        let products =
            c.b.scan(&[ones], &[rows], rows.dim(0), false, |total, row| vec![total[0] * row[0]; 2]);
        products[1].move_axis(0, c.axis("dim"))
    }),
    ("cummax", |c| running_extreme(c, Val::at_least)),
    ("cummin", |c| running_extreme(c, Val::at_most)),
    ("logcumsumexp", |c| {
        let rows = with_an_axis(c.number(0)).move_axis(c.axis("dim"), 0);
        let none = c.b.full(rows.dtype(), &rows.shape()[1..], f64::NEG_INFINITY);
        let sums = c
            .b
            .scan(&[none], &[rows], rows.dim(0), false, |total, row| vec![log_add_exp(total[0], row[0]); 2]);
        sums[1].move_axis(0, c.axis("dim"))
    }),
    ("kthvalue", |c| ranked(c, |_| c.operand("k", DType::I64) - 1)),
    ("median", |c| ranked(c, |x| median_rank(x, false))),
    ("nanmedian", |c| ranked(c, |x| median_rank(x, true))),
    ("sort", |c| sorted(c, c.flag("descending"))),
    ("topk", |c| sorted(c, c.flag("largest"))),
    ("searchsorted", |c| {
        let sorted = c.optional("sorter").map_or(c.tensor(0), |order| c.tensor(0).gather_elements(order, -1));
        count_below(c, sorted, 1, c.flag("right") || c.text("side") == "right")
    }),
    ("histc", |c| {
        let (x, low, high, bins) = (c.number(0), c.real("min"), c.real("max"), c.int("bins"));
        if low == high {
            return c.refuse("without `min` and `max`");
        }
        let x = x.flatten(0..x.rank()).cast(if x.dtype().is_float() { x.dtype() } else { DType::F64 });
        let bin = ((x - low) * bins / (high - low)).cast(DType::I64).min(bins - 1);
        let counted = (x.at_least(low) & x.at_most(high)).cast(DType::I32);
        c.b.full(DType::I32, &[bins.into()], 0).scatter_rows(bin, counted, Combine::By(Reduction::Sum))
    }),
    ("bucketize", |c| count_below(c, c.tensor(1), 0, c.flag("right"))),
];

/// The axes to reduce. For `any` and `all` an empty list means none, and for the others all.
pub fn axes(c: &AtenCall<'_, '_>) -> Vec<usize> {
    let (rank, key) = (c.input_shape().len(), if c.has("dims") { "dims" } else { "dim" });
    let keeps_shape = c.has(key) && *c.input_shape() == *c.shape();
    match c.axes(key) {
        axes if rank == 0 || axes.is_empty() && !keeps_shape => (0..rank).collect(),
        axes => axes,
    }
}

fn reduce<'g>(c: &AtenCall<'_, 'g>, x: Val<'g>, how: Reduction) -> Val<'g> {
    x.reduce(how, axes(c), c.flag("keepdim"))
}

/// The first argument, with `false` below `true`.
fn ordered<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let x = with_an_axis(c.tensor(0));
    if x.dtype() == DType::Bool { x.cast(DType::I32) } else { x }
}

fn position_of<'g>(c: &AtenCall<'_, 'g>, how: Reduction) -> Val<'g> {
    let x = ordered(c);
    let x = match how {
        Reduction::Max => x,
        _ if x.dtype().is_float() => -x,
        _ => !x,
    };
    if c.has("dim") { x.argmax(c.axis("dim"), true) } else { x.flatten(0..x.rank()).argmax(0, false) }
}

/// Along one axis, the first of equal elements gets the whole gradient.
fn extreme<'g>(c: &AtenCall<'_, 'g>, how: Reduction) -> Val<'g> {
    if c.has("other") {
        return c.number(0).binary(how.combiner(), c.number(1));
    }
    if !c.has("dim") {
        return reduce(c, c.number(0), how);
    }
    let (x, axis, position) = (ordered(c), c.axis("dim"), position_of(c, how));
    let is_chosen = x.coordinates(axis, DType::I32).equal(position.cast(DType::I32));
    c.b.tuple(&[is_chosen.select(x, 0).sum([axis], true), position])
}

fn variance<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (x, axes) = (c.number(0), axes(c));
    let squares = (x - x.mean(axes.clone(), true)).square();
    match c.constant("correction").or(c.constant("unbiased")).unwrap_or(1.0) {
        0.0 => squares.mean(axes, c.flag("keepdim")),
        correction => {
            let count = c.b.size(x.dtype(), &axes.iter().map(|&axis| x.dim(axis)).product::<Dim>());
            squares.sum(axes, c.flag("keepdim")) / (count - correction).max(0)
        }
    }
}

/// A root that has no gradient at zero.
pub fn root(x: Val<'_>, degree: f64) -> Val<'_> {
    let nonzero = x.equal(0).select(1, x);
    let at_zero = if degree > 0.0 { 0.0 } else { f64::INFINITY };
    x.equal(0).select(at_zero, if degree == 2.0 { nonzero.sqrt() } else { nonzero.pow(1.0 / degree) })
}

pub fn norm(x: Val<'_>, order: f64, axes: Vec<usize>, keep: bool) -> Val<'_> {
    match order {
        0.0 => x.not_equal(0).cast(x.dtype()).sum(axes, keep),
        1.0 => x.abs().sum(axes, keep),
        2.0 => root(x.square().sum(axes, keep), 2.0),
        f64::INFINITY => x.abs().amax(axes, keep),
        f64::NEG_INFINITY => x.abs().amin(axes, keep),
        _ => root(root(x.abs(), 1.0 / order).sum(axes, keep), order),
    }
}

fn sorted<'g>(c: &AtenCall<'_, 'g>, descending: bool) -> Val<'g> {
    let (x, axis) = (ordered(c), c.axis("dim"));
    let order = x.sort_order(axis, descending, c.shape().get(axis).unwrap_or(&Dim::ONE));
    c.b.tuple(&[x.gather_elements(order, axis), order])
}

/// The element whose rank along an axis `rank` gives, and its position. `rank` gets that axis last.
fn ranked<'g>(c: &AtenCall<'_, 'g>, rank: impl Fn(Val<'g>) -> Val<'g>) -> Val<'g> {
    let x = ordered(c);
    let x = if c.has("dim") { x.move_axis(c.axis("dim"), -1) } else { x.flatten(0..x.rank()) };
    let order = x.sort_order(-1, false, &x.dim(-1));
    let position = order.coordinates(-1, DType::I64).equal(rank(x)).select(order, 0).sum([-1], true);
    let value = x.gather_elements(position, -1);
    if c.has("dim") {
        return c.b.tuple(&[value, position]);
    }
    // Over all elements, equal ones share the gradient.
    let is_equal = x.equal(value) | x.not_equal(x) & value.not_equal(value);
    let mean = is_equal.select(x, 0).sum_all() / is_equal.cast(x.dtype()).sum_all();
    with_gradient_of(mean, value.reshape(&[]))
}

/// NaN sorts last. Unless it is ignored, the first one is the median.
fn median_rank(x: Val<'_>, ignores_nan: bool) -> Val<'_> {
    let length = x.builder().size(DType::I64, &x.dim(-1));
    let numbers = x.equal(x).cast(DType::I64).sum([-1], true);
    let middle = (numbers - 1).max(0) / 2;
    if ignores_nan { middle } else { numbers.less(length).select(numbers, middle) }
}

/// The best element so far and its position. A later one wins a tie, and NaN beats every number.
fn running_extreme<'g>(c: &AtenCall<'_, 'g>, wins: fn(Val<'g>, Val<'g>) -> Val<'g>) -> Val<'g> {
    let (x, axis) = (ordered(c), c.axis("dim"));
    let rows = x.stop_gradient().move_axis(axis, 0);
    let first = [rows.index(0, 0), c.b.full(DType::I64, &rows.shape()[1..], 0)];
    let sequences = [rows, c.b.iota(DType::I64, rows.dim(0))];
    let results = c.b.scan(&first, &sequences, rows.dim(0), false, |best, next| {
        let is_better = wins(next[0], best[0]) | next[0].not_equal(next[0]);
        let position = is_better.select(next[1], best[1]);
        vec![is_better.select(next[0], best[0]), position, position]
    });
    let positions = results[2].move_axis(0, axis);
    c.b.tuple(&[x.gather_elements(positions, axis), positions])
}

/// How many of the sorted boundaries come before each of the argument `values`.
fn count_below<'g>(c: &AtenCall<'_, 'g>, boundaries: Val<'g>, values: usize, counts_equal: bool) -> Val<'g> {
    /// Up to this many boundaries, each is compared.
    const FEW: usize = 64;
    let (boundaries, values) = (boundaries.cast(DType::F64), with_an_axis(c.operand(values, DType::F64)));
    let is_below = |boundary: Val<'g>, value: Val<'g>| {
        !if counts_equal { boundary.greater(value) } else { boundary.at_least(value) }
    };
    let Some(length) = boundaries.dim(-1).size().filter(|&length| length > FEW) else {
        return is_below(boundaries.unsqueeze(-2), values.unsqueeze(-1)).cast(DType::I32).sum([-1], false);
    };
    // A binary search finds each bit of the count, the highest first.
    (0..=length.ilog2()).rev().fold(c.b.full(DType::I64, &values.shape(), 0), |count, bit| {
        let more = (count + (1i64 << bit)).min(length as i64);
        let last = match boundaries.rank() {
            1 => boundaries.gather_clamped(more - 1, 0),
            _ => boundaries.gather_elements(more - 1, -1),
        };
        is_below(last, values).select(more, count)
    })
}
