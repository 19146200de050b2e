//! Sorting, in terms of gathers and comparisons. The method is chosen once the sizes are known.

use crate::error::ensure;
use crate::operator::operator;
use crate::{Axis, Builder, DType, Dim, Operator, Reduction, Scalar, Tensor, Type, Val};

/// Up to this length, comparing every pair is faster than a network, and is one kernel.
const SHORT: usize = 64;
/// A position, and a bit to each side of it, must fit an `i32`.
const LONGEST: usize = 1 << 30;

operator! {
    /// The positions along an axis of the first `count` elements of a stable sort, where NaN counts as
    /// largest.
    ArgSort = "argsort"("x") {
        axis: Axis = Axis::LAST,
        descending: bool = false,
        /// All, unless given.
        count: Option<Dim> = None,
    }
}

impl ArgSort {
    fn count(&self, shape: &[Dim]) -> Dim {
        self.count.as_ref().unwrap_or(&shape[self.axis.index()]).clone()
    }
}

impl Operator for ArgSort {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let x = inputs[0].as_tensor()?;
        let (length, count) = (&x.shape[self.axis.index()], self.count(&x.shape));
        ensure!(x.dtype != DType::Bool, "it is not defined for bool");
        ensure!(count.may_fit(length), "an axis of size {length} has no {count} elements");
        ensure!(length.may_fit(&LONGEST.into()), "the axis is longer than {LONGEST}");
        Ok(x.replace_axis(self.axis.index(), &[count]).with_dtype(DType::I64).into())
    }

    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, count) = (inputs[0].move_axis(self.axis, -1), self.count(&inputs[0].shape()));
        let outer = &x.shape()[..x.rank() - 1];
        let rows = x.reshape(&[outer.iter().product(), x.dim(-1)]);
        let order = first_of(rows, self.descending, &count).cast(DType::I64);
        Some(order.reshape(&[outer, &[count]].concat()).move_axis(-1, self.axis))
    }
}

/// For each row of a matrix, the `i32` positions of its first `count` elements.
fn first_of<'g>(rows: Val<'g>, descending: bool, count: &Dim) -> Val<'g> {
    match (rows.dim(1).size(), count.size()) {
        (Some(length), Some(wanted @ 1..)) if length > SHORT => match 1 << ((length / wanted).ilog2() / 2) {
            width @ 4.. => by_best_blocks(rows, descending, count, width),
            _ => by_network(rows, descending, length).slice(1, 0, count),
        },
        _ => by_ranks(rows, descending, count),
    }
}

/// An element's rank is the number of those that come before it.
fn by_ranks<'g>(rows: Val<'g>, descending: bool, count: &Dim) -> Val<'g> {
    let (own, other) = (rows.unsqueeze(-1), rows.unsqueeze(-2));
    let less = |a: Val<'g>, b: Val<'g>| a.less(b) | (a.equal(a) & b.not_equal(b));
    let (before, after) = (less(other, own), less(own, other));
    let (before, after) = if descending { (after, before) } else { (before, after) };
    let is_earlier = before.coordinates(-1, DType::I32).less(before.coordinates(-2, DType::I32));
    let ranks = (before | (is_earlier & !after)).cast(DType::I32).sum([-1], false);
    let has_rank = ranks.unsqueeze(-2).equal(rows.builder().iota(DType::I32, count).unsqueeze(1));
    has_rank.select(has_rank.coordinates(-1, DType::I32), 0).sum([-1], false)
}

/// The first `count` elements lie in the `count` blocks whose own first elements come first. So one pass
/// leaves two much shorter sorts. `width` is a power of two.
fn by_best_blocks<'g>(rows: Val<'g>, descending: bool, count: &Dim, width: usize) -> Val<'g> {
    let (b, dtype, is_float) = (rows.builder(), rows.dtype(), rows.dtype().is_float());
    let last: Scalar = match (descending, is_float) {
        (true, _) => Reduction::Max.identity(dtype),
        (false, true) => f64::NAN.into(),
        (false, false) => Reduction::Min.identity(dtype),
    };
    let shape = [rows.dim(0), (rows.dim(1) + (width - 1)) / width, width.into()];
    let blocks = rows.pad(1, 0, &shape[1] * width - rows.dim(1), b.scalar(dtype, last)).reshape(&shape);
    let best = match (descending, is_float) {
        (true, _) => blocks.amax([2], false),
        (false, false) => blocks.amin([2], false),
        (false, true) => {
            let is_number = blocks.equal(blocks);
            let least = is_number.select(blocks, f64::INFINITY).amin([2], false);
            is_number.cast(DType::I32).amax([2], false).equal(0).select(f64::NAN, least)
        }
    };
    // The chosen blocks keep their order, and so do equal elements.
    let chosen = first_of(best, descending, count);
    let chosen = picked(chosen, first_of(chosen, false, count));
    let places = first_of(picked(blocks, chosen).flatten(1..3), descending, count);
    picked(chosen, places >> i64::from(width.ilog2())) * width as i64 + (places & (width as i64 - 1))
}

/// `x[i, positions[i, j], ...]`.
fn picked<'g>(x: Val<'g>, positions: Val<'g>) -> Val<'g> {
    let starts = positions.coordinates(0, DType::I64) * x.builder().size(DType::I64, &x.dim(1));
    x.flatten(0..2).gather_clamped(starts + positions.cast(DType::I64), 0)
}

/// Batcher's bitonic network. In each stage, positions `i` and `i ^ mask` put the lesser of their elements
/// first. What lies past the end would be greatest and never move, so it need not exist.
fn by_network(rows: Val<'_>, descending: bool, length: usize) -> Val<'_> {
    let (b, span) = (rows.builder(), length.next_power_of_two() as i32);
    let masks = (1..=span.ilog2())
        .flat_map(|level| [(1 << level) - 1].into_iter().chain((0..level - 1).rev().map(|bit| 1 << bit)));
    let masks: Vec<i32> = masks.collect();
    // The positions break ties. A NaN is an infinity whose position lies beyond all the others.
    let positions = rows.coordinates(1, DType::I32).broadcast(&rows.shape());
    let start = if rows.dtype().is_float() {
        let (is_nan, sign) = (rows.not_equal(rows), if descending { -1 } else { 1 });
        [is_nan.select(f64::INFINITY, rows) * sign, is_nan.select(positions + sign * span, positions)]
    } else {
        [if descending { !rows } else { rows }, positions]
    };
    // With many rows, vectors run across them, and need no gather.
    let axis = usize::from(rows.dim(0).size() < Some(8));
    let table = Tensor::new(&[masks.len()], &masks).map_or_else(|why| b.fail(why), |masks| b.constant(masks));
    let sorted = b.scan(&start.map(|x| x.move_axis(1, axis)), &[table], masks.len(), false, |own, mask| {
        let here = b.iota(DType::I32, length);
        let there = (here ^ mask[0]).less(length as i64).select(here ^ mask[0], here);
        let other = [own[0], own[1]].map(|x| x.gather_clamped(there, axis));
        let is_less = other[0].less(own[0]) | other[0].equal(own[0]) & other[1].less(own[1]);
        let swaps = is_less ^ there.less(here).unsqueeze(1 - axis);
        vec![swaps.select(other[0], own[0]), swaps.select(other[1], own[1])]
    });
    sorted[1].move_axis(axis, 1) & (span - 1)
}

impl Val<'_> {
    pub fn sort_order(self, axis: impl Into<Axis>, descending: bool, count: &Dim) -> Self {
        self.apply(ArgSort { axis: axis.into(), descending, count: Some(count.clone()) })
    }
}
