//! Operators whose results have sizes that come from data.

use anfora_ir::ops::{Combine, CumSum};
use anfora_ir::{DType, Dim, Reduction, Val};

use super::{OnnxCall, OnnxTable};
use crate::error::Fallible;

/// Slices are sorted once for each of their elements.
const MAX_SLICE: usize = 256;

pub const TABLE: OnnxTable = &[
    ("NonZero", |n| {
        let x = n.x()?;
        let mask = if x.dtype() == DType::Bool { x } else { x.not_equal(0) };
        let positions = true_positions(n, mask.flatten(0..x.rank()));
        Ok(match &positions.unravelled(&x.shape())[..] {
            [] => n.b.full(DType::I64, &[Dim::ZERO, positions.dim(0)], 0),
            coordinates => n.b.stack(coordinates, 0),
        })
    }),
    ("Compress", |n| {
        let (x, axis) = along_axis(n)?;
        Ok(x.gather(true_positions(n, n.input(1)?), axis))
    }),
    ("Unique", unique),
];

fn true_positions<'g>(n: &OnnxCall<'_, 'g>, mask: Val<'g>) -> Val<'g> {
    mask.true_positions(&n.length(mask, &mask.dim(0)))
}

/// The first input and the axis, which without the attribute is that of all its elements.
fn along_axis<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<(Val<'g>, usize)> {
    let x = n.x()?;
    Ok(n.int("axis").map_or_else(|| (x.flatten(0..x.rank()), 0), |axis| (x, x.axis(axis))))
}

/// Gives the distinct slices, where each first occurs, which each slice is, and how often each occurs.
fn unique<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, axis) = along_axis(n)?;
    let (b, count) = (n.b, x.dim(axis));
    let keys = if x.dtype() == DType::Bool { x.cast(DType::I32) } else { x };
    let keys = keys.move_axis(axis, 0).flatten(1..x.rank());
    let width = keys.dim(1).size().filter(|&width| width <= MAX_SLICE);
    let width =
        width.ok_or_else(|| format!("each slice must have a fixed size, of at most {MAX_SLICE} elements"))?;
    let order = (0..width).rev().fold(b.iota(DType::I64, &count), |order, column| {
        let sorted = keys.index(1, column).gather_clamped(order, 0).sort_order(0, false, &count);
        order.gather_clamped(sorted, 0)
    });
    let (sorted, ranks) = (keys.gather_clamped(order, 0), b.iota(DType::I64, &count));
    let differences = sorted.not_equal(sorted.gather_clamped(ranks - 1, 0)).cast(DType::I32).sum([1], false);
    let starts = ranks.equal(0) | differences.not_equal(0);
    let mut firsts = order.gather_clamped(true_positions(n, starts), 0);
    let (distinct, add) = (firsts.dim(0), Combine::By(Reduction::Sum));
    let zeros = |size: &Dim| b.full(DType::I64, std::slice::from_ref(size), 0);
    let groups = starts.cast(DType::I64).apply(CumSum { axis: 0.into() }) - 1;
    let mut inverse = zeros(&count).scatter_rows(order, groups, add);
    if !n.flag("sorted", true) {
        let by_place = firsts.sort_order(0, false, &distinct);
        firsts = firsts.gather_clamped(by_place, 0);
        inverse = zeros(&distinct)
            .scatter_rows(by_place, b.iota(DType::I64, &distinct), add)
            .gather_clamped(inverse, 0);
    }
    let counts = zeros(&distinct).scatter_rows(inverse, inverse.full_like(1), add);
    Ok(b.tuple(&[x.gather_clamped(firsts, axis), firsts, inverse, counts]))
}
