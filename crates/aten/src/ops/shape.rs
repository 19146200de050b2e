//! Views, and the operators that join, pad and repeat.

use anfora_ir::ops::{Fold, Windows};
use anfora_ir::{DType, Dim, Val};

use super::{AtenTable, LowerViews};
use crate::call::{AtenCall, with_an_axis};
use crate::view::ViewStep;

pub const VIEWS: AtenTable<LowerViews> = &[
    ("alias detach lift_fresh contiguous resolve_conj resolve_neg prims.view_of", |_| vec![Vec::new()]),
    ("view view_as _unsafe_view reshape reshape_as _reshape_alias flatten unflatten ravel", reshape),
    ("squeeze unsqueeze prims.squeeze prims.split_dim prims.collapse_view", reshape),
    ("expand expand_as broadcast_to", |c| one([ViewStep::Broadcast(c.shape().to_vec())])),
    ("prims.broadcast_in_dim", broadcast_in_dim),
    ("permute prims.transpose", |c| one([ViewStep::transpose(c.axes(1))])),
    ("t numpy_T matrix_H", |c| one([ViewStep::transpose((0..c.shape().len()).rev())])),
    ("transpose", |c| {
        let (a, b) = (c.axis(1), c.axis(2));
        let swapped = |axis| if axis == a || axis == b { a + b - axis } else { axis };
        one([ViewStep::transpose((0..c.shape().len()).map(swapped))])
    }),
    ("slice", |c| one([slice(c, c.shape()[c.axis("dim")].clone())])),
    ("select", |c| one([select(c)])),
    ("split split_with_sizes unsafe_split unsafe_split_with_sizes chunk unsafe_chunk", |c| {
        let (axis, mut start) = (c.axis("dim"), Dim::ZERO);
        let mut next = |size: &Dim| {
            let part = ViewStep::slice(axis, start.clone(), size.clone(), 1);
            start = &start + size;
            vec![part]
        };
        c.results.iter().map(|part| next(&part.shape[axis])).collect()
    }),
    ("unbind", |c| {
        (0..c.results.len()).map(|at| vec![ViewStep::slice(c.axis("dim"), at.into(), Dim::ONE, 1)]).collect()
    }),
    ("diagonal", |c| vec![diagonal(c, c.shape()[c.shape().len() - 1].clone())]),
    // The recorder passes the whole of the tensor's memory, as a vector.
    ("as_strided.default", |c| {
        one([ViewStep::Strided(
            c.dim("storage_offset"),
            c.dims("size").into_iter().zip(c.dims("stride")).collect(),
        )])
    }),
    ("unfold", |c| {
        let (x, axis) = (with_an_axis(c.stored(0)), c.axis("dimension"));
        let (size, stride) = (c.int("size") as usize, c.int("step") as usize);
        let others = (0..=x.rank()).filter(|&other| other != axis + 1);
        one([
            ViewStep::Reshape(x.shape().to_vec()),
            ViewStep::Windows(Windows { axis: axis.into(), size, stride, dilation: 1 }),
            ViewStep::transpose(others.chain([axis + 1])),
        ])
    }),
];

pub const TABLE: AtenTable = &[
    // `istft` calls it, to add its frames up.
    ("unfold_backward", |c| {
        if c.shape().is_empty() {
            return c.number(0).reshape(&[]);
        }
        let axis = c.int("dim").rem_euclid(c.shape().len() as i64) as usize;
        let (extent, stride) = (c.shape()[axis].clone(), c.int("step") as usize);
        let fold = Fold { axis: axis.into(), extent, stride, dilation: 1 };
        c.number(0).move_axis(-1, axis + 1).apply(fold).broadcast(c.shape())
    }),
    ("cat concat prims.cat", |c| {
        // PyTorch lets an empty vector join tensors of any rank.
        let parts = c.tensors(0).into_iter().filter(|part| part.tensor_type().count() != 0);
        c.b.concat(&parts.map(|part| part.cast(c.results[0].dtype)).collect::<Vec<_>>(), c.int("dim"))
    }),
    ("stack", |c| {
        let parts: Vec<_> = c.tensors(0).iter().map(|part| part.cast(c.results[0].dtype)).collect();
        c.b.stack(&parts, c.int("dim"))
    }),
    ("flip prims.rev", |c| c.axes(1).into_iter().fold(with_an_axis(c.stored(0)), Val::flip)),
    ("roll", |c| {
        let (x, shifts) = (c.stored(0), c.dims("shifts"));
        let (x, axes) =
            if c.list("dims").is_empty() { (x.flatten(0..x.rank()), vec![0]) } else { (x, c.axes("dims")) };
        let rolled = axes.into_iter().zip(shifts).fold(x, |x, (axis, shift)| {
            let moved = &shift - &shift / x.dim(axis) * x.dim(axis);
            let kept = x.dim(axis) - &moved;
            if moved == 0 {
                x
            } else {
                c.b.concat(&[x.slice(axis, &kept, moved), x.slice(axis, 0, &kept)], axis)
            }
        });
        rolled.reshape(c.shape())
    }),
    ("constant_pad_nd", constant_pad),
    ("repeat", repeat),
    ("repeat_interleave.self_int", |c| {
        let x = with_an_axis(c.stored(0));
        let (x, axis) = if c.has("dim") { (x, c.axis("dim")) } else { (x.flatten(0..x.rank()), 0) };
        repeat_each(x, axis, c.dim("repeats"))
    }),
    ("slice_scatter", |c| overwritten(c, &[slice(c, c.stored(1).dim(c.axis("dim")))])),
    ("select_scatter", |c| overwritten(c, &[select(c)])),
    ("diagonal_scatter", |c| overwritten(c, &diagonal(c, c.stored(1).dim(-1)))),
    ("tril", |c| triangle(c, Val::at_most)),
    ("triu", |c| triangle(c, Val::at_least)),
];

fn one(steps: impl Into<Vec<ViewStep>>) -> Vec<Vec<ViewStep>> {
    vec![steps.into()]
}

fn reshape(c: &AtenCall<'_, '_>) -> Vec<Vec<ViewStep>> {
    one([ViewStep::Reshape(c.shape().to_vec())])
}

fn broadcast_in_dim(c: &AtenCall<'_, '_>) -> Vec<Vec<ViewStep>> {
    let mut shape = vec![Dim::ONE; c.shape().len()];
    for (axis, dim) in c.ints("broadcast_dimensions").into_iter().zip(c.stored(0).shape().iter()) {
        shape[axis as usize] = dim.clone();
    }
    one([ViewStep::Reshape(shape), ViewStep::Broadcast(c.shape().to_vec())])
}

/// A position as Python reads one in a slice: from the end if negative, and never outside the axis.
fn position(c: &AtenCall<'_, '_>, given: Dim, extent: Dim) -> Dim {
    let at = if c.hint(&given) < 0 { given + &extent } else { given };
    match c.hint(&at) {
        ..0 => Dim::ZERO,
        hint if hint > c.hint(&extent) => extent,
        _ => at,
    }
}

fn slice(c: &AtenCall<'_, '_>, size: Dim) -> ViewStep {
    part(c, "start", size, c.int("step"))
}

fn select(c: &AtenCall<'_, '_>) -> ViewStep {
    part(c, "index", Dim::ONE, 1)
}

/// The recorder has made sure that a `start` which varies leaves the part inside the axis.
fn part(c: &AtenCall<'_, '_>, start: &str, size: Dim, step: i64) -> ViewStep {
    let axis = c.axis("dim");
    if c.varies(start) && size != 0 {
        return ViewStep::Moving { axis, start: c.operand(start, DType::I64).node(), size, step };
    }
    let start = if c.has(start) { c.dim(start) } else { Dim::ZERO };
    ViewStep::slice(axis, position(c, start, c.stored(0).dim(axis)), size, step)
}

/// Evenly spaced elements of the two axes laid end to end.
fn diagonal(c: &AtenCall<'_, '_>, length: Dim) -> Vec<ViewStep> {
    let (x, rows, columns, offset) = (c.stored(0), c.axis("dim1"), c.axis("dim2"), c.int("offset"));
    let others: Vec<_> = (0..x.rank()).filter(|&axis| axis != rows && axis != columns).collect();
    let Some(width) = x.dim(columns).known() else {
        c.refuse("on an axis whose size varies");
        return Vec::new();
    };
    let flat = others.iter().map(|&axis| x.dim(axis)).chain([x.dim(rows) * width]).collect();
    let start = if length == 0 { 0 } else { offset.max(-offset * width) };
    vec![
        ViewStep::transpose(others.iter().copied().chain([rows, columns])),
        ViewStep::Reshape(flat),
        ViewStep::slice(others.len(), start.into(), length, width + 1),
    ]
}

/// The first argument, with a view of it replaced by the second.
fn overwritten<'g>(c: &AtenCall<'_, 'g>, steps: &[ViewStep]) -> Val<'g> {
    let base = c.stored(0);
    let shape = crate::view::read(steps, base).shape();
    crate::view::write(steps, base, c.stored(1).cast(base.dtype()).reshape(&shape))
}

/// `keeps` compares each element's height above the main diagonal with the argument `diagonal`.
fn triangle<'g>(c: &AtenCall<'_, 'g>, keeps: fn(Val<'g>, Val<'g>) -> Val<'g>) -> Val<'g> {
    let x = c.stored(0);
    let height = x.coordinates(-1, DType::I64) - x.coordinates(-2, DType::I64);
    keeps(height, c.operand("diagonal", DType::I64)).select(x, c.b.scalar(x.dtype(), 0))
}

/// Negative amounts crop.
fn constant_pad<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (x, amounts) = (c.stored(0), c.dims("pad"));
    amounts.chunks_exact(2).zip((0..x.rank()).rev()).fold(x, |x, (ends, axis)| {
        let added = |end: &Dim| if c.hint(end) < 0 { Dim::ZERO } else { end.clone() };
        let padded = x.pad(axis, added(&ends[0]), added(&ends[1]), c.operand("value", x.dtype()));
        let kept = ViewStep::slice(axis, added(&ends[0]) - &ends[0], x.dim(axis) + &ends[0] + &ends[1], 1);
        crate::view::read(&[kept], padded)
    })
}

fn repeat<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (x, repeats) = (c.stored(0), c.dims("repeats"));
    let shape = [&vec![Dim::ONE; repeats.len().saturating_sub(x.rank())][..], &x.shape()].concat();
    x.reshape(&shape).tile(&repeats)
}

/// Each position of an axis, `times` in a row.
pub fn repeat_each(x: Val<'_>, axis: usize, times: Dim) -> Val<'_> {
    let repeated = x.tensor_type().replace_axis(axis, &[x.dim(axis), times]);
    x.unsqueeze(axis + 1).broadcast(&repeated.shape).flatten(axis..axis + 2)
}
