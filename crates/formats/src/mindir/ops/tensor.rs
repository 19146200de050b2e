//! Operators that make, rearrange, index and reduce tensors.

use anfora_ir::ops::Combine;
use anfora_ir::{DType, Dim, Reduction, Val};

use super::{MindirCall, MindirTable, pullback};
use crate::error::{Fallible, ensure};
use crate::lower;
use crate::mindir::call::At;

pub const TABLE: MindirTable = &[
    ("Argmax", |n| Ok(n.x()?.argmax(n.int(1)?, false).cast(n.dtype(2)?))),
    ("BroadcastTo", |n| {
        let (x, shape) = (n.x()?, n.sizes(n.either(1, "shape"))?);
        let size = |(at, size): (usize, &Dim)| {
            if *size == -1 { x.dim(at as i64 - shape.len() as i64) } else { size.clone() }
        };
        Ok(x.broadcast(&shape.iter().enumerate().map(size).collect::<Vec<_>>()))
    }),
    ("Concat", |n| Ok(n.b.concat(&n.x()?.items(), n.int(n.either(1, "axis"))?))),
    ("ExpandDims", |n| Ok(n.x()?.unsqueeze(n.int(1)?))),
    ("FillV2", |n| Ok(n.input(1)?.broadcast(&n.sizes(0)?))),
    ("Flatten", |n| n.x().map(|x| x.flatten(1..x.rank()))),
    ("Gather", |n| {
        let ([x, indices], axis) = (n.inputs()?, n.int(2)?);
        ensure!(!n.flag(n.either(3, "batch_dims"))?, "batch axes are not supported");
        Ok(x.gather(indices, axis))
    }),
    ("GatherD", |n| {
        let (x, axis) = (n.x()?, n.int(1)?);
        Ok(x.gather_elements(n.input(2)?.wrap_indices(&x.dim(axis)), axis))
    }),
    ("GatherDGradV2", |n| {
        let ([x, _, indices, dy], axis) = (n.inputs()?, n.int(1)?);
        Ok(x.zeros_like().scatter_elements(
            indices.wrap_indices(&x.dim(axis)),
            dy,
            axis,
            Combine::By(Reduction::Sum),
        ))
    }),
    ("OneHot", |n| {
        let [indices, _, on, off] = n.inputs()?;
        let is_hot = indices.unsqueeze(-1).equal(n.b.iota(indices.dtype(), n.int(1)?));
        Ok(is_hot.select(on, off).move_axis(-1, n.int(n.either(4, "axis"))?))
    }),
    ("OnesLike OnesLikeExt", |n| filled_like(n, 1)),
    ("ReduceMax", |n| reduce(n, Val::amax)),
    ("ReduceMean", |n| reduce(n, Val::mean)),
    ("ReduceMin", |n| reduce(n, Val::amin)),
    ("ReduceSum", |n| {
        let skips = n.flag(n.either(3, "skip_mode"))? && n.ints(1)?.is_empty();
        reduce(n, if skips { |x, _, _| x } else { Val::sum })
    }),
    ("Reshape", |n| Ok(n.x()?.reshape(&n.sizes(1)?))),
    ("ScalarToTensor", |n| Ok(n.x()?.cast(n.dtype(1)?))),
    ("Shape", |n| {
        Ok(n.b.tuple(&n.x()?.shape().iter().map(|size| n.b.size(DType::I64, size)).collect::<Vec<_>>()))
    }),
    ("Split", |n| {
        let (x, axis, count) = (n.x()?, n.int(n.either(1, "axis"))?, n.int(n.either(2, "output_num"))?);
        ensure!((1..=1 << 16).contains(&count), "it cannot make {count} parts");
        Ok(n.b.tuple(&x.split(axis, &vec![x.dim(axis) / count; count as usize])))
    }),
    ("SplitWithSize", |n| Ok(n.b.tuple(&n.x()?.split(n.int(2)?, &n.sizes(1)?)))),
    ("Squeeze", |n| {
        let x = n.x()?;
        let named: Vec<_> = n.ints(n.either(1, "axis"))?.into_iter().map(|axis| x.axis(axis)).collect();
        let stays = |axis: &usize| if named.is_empty() { x.dim(*axis) != 1 } else { !named.contains(axis) };
        Ok(x.reshape(&(0..x.rank()).filter(stays).map(|axis| x.dim(axis)).collect::<Vec<_>>()))
    }),
    ("Stack", |n| Ok(n.b.stack(&n.x()?.items(), n.int(n.either(1, "axis"))?))),
    ("StridedSlice", |n| strided_slice(n, n.x()?, 1)),
    ("StridedSliceGrad", |n| {
        let dy = n.x()?;
        let slice = |x| strided_slice(n, x, 2).unwrap_or_else(|why| n.b.fail(why));
        Ok(pullback(n.b.full(dy.dtype(), &n.sizes(1)?, 0), dy, slice))
    }),
    ("SumExt", |n| {
        let x = n.x()?;
        let dtype = n.given(3, MindirCall::dtype)?.unwrap_or(x.dtype().max(DType::I64));
        reduce(n, |x, axes, keep| x.cast(dtype).sum(axes, keep))
    }),
    ("Tile", |n| {
        let (x, repeats) = (n.x()?, n.sizes(1)?);
        let ones = |length: usize, rank: usize| vec![Dim::ONE; rank.saturating_sub(length)];
        let x = x.reshape_axes(0..0, &ones(x.rank(), repeats.len()));
        Ok(x.tile(&[ones(repeats.len(), x.rank()), repeats].concat()))
    }),
    ("Transpose", |n| Ok(n.x()?.transpose(n.ints(1)?))),
    ("UnsortedSegmentSum", |n| {
        let [rows, segments] = n.inputs()?;
        let shape: Vec<_> =
            n.sizes(2)?.into_iter().chain(rows.shape().iter().skip(segments.rank()).cloned()).collect();
        Ok(n.b.full(rows.dtype(), &shape, 0).scatter_add(segments, rows, 0))
    }),
    ("Unstack", |n| {
        let (x, axis) = (n.x()?, n.int("axis")?);
        let count = x
            .dim(axis)
            .size()
            .filter(|&count| count <= 1 << 16)
            .ok_or("the axis must have a small fixed size")?;
        Ok(n.b.tuple(&(0..count).map(|at| x.index(axis, at)).collect::<Vec<_>>()))
    }),
    ("ZerosLike ZerosLikeExt", |n| filled_like(n, 0)),
];

fn filled_like<'g>(n: &MindirCall<'_, 'g>, value: i64) -> Fallible<Val<'g>> {
    let x = n.x()?;
    Ok(n.b.full(n.given(1, MindirCall::dtype)?.unwrap_or(x.dtype()), &x.shape(), value))
}

/// No axes mean all of them.
fn reduce<'g>(
    n: &MindirCall<'_, 'g>,
    combine: impl FnOnce(Val<'g>, Vec<i64>, bool) -> Val<'g>,
) -> Fallible<Val<'g>> {
    let (x, named) = (n.x()?, n.given(1, MindirCall::ints)?.filter(|axes| !axes.is_empty()));
    Ok(combine(x, named.unwrap_or_else(|| (0..x.rank() as i64).collect()), n.flag(n.either(2, "keep_dims"))?))
}

/// A Python subscript. Its starts are operand `first`, and bit `i` of each mask describes its item `i`.
fn strided_slice<'g>(n: &MindirCall<'_, 'g>, mut x: Val<'g>, first: usize) -> Fallible<Val<'g>> {
    let (starts, ends, steps) = (n.sizes(first)?, n.sizes(first + 1)?, n.ints(first + 2)?);
    let count = steps.len();
    ensure!([starts.len(), ends.len()] == [count; 2] && count < 64, "its lists differ in length");
    ensure!(!steps.contains(&0), "a step is zero");
    let names = ["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"];
    let places = names.iter().enumerate().map(|(at, name)| n.either(first + 3 + at, name));
    let masks = places.map(|place: At| n.int(place)).collect::<Fallible<Vec<_>>>()?;
    let flags = |item: usize| -> [bool; 5] { std::array::from_fn(|mask| masks[mask] >> item & 1 == 1) };
    let mut axis = 0;
    for (item, &step) in steps.iter().enumerate() {
        let [from_edge, to_edge, is_ellipsis, is_new, is_index] = flags(item);
        let edge = |sign: i64| Dim::from(i64::MAX * sign * step.signum());
        if is_ellipsis {
            axis = x.rank() as i64 - (item + 1..count).filter(|&later| !flags(later)[3]).count() as i64;
        } else if is_new {
            (x, axis) = (x.unsqueeze(axis), axis + 1);
        } else if is_index {
            x = x.index(axis, lower::wrapped(&starts[item], &x.dim(axis)));
        } else {
            let start = if from_edge { edge(-1) } else { starts[item].clone() };
            let end = if to_edge { edge(1) } else { ends[item].clone() };
            (x, axis) = (lower::slice(x, axis, &start, &end, step), axis + 1);
        }
    }
    Ok(x)
}
