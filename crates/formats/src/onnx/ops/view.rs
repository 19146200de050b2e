//! Operators that convert elements, or rearrange them by sizes alone.

use anfora_ir::{DType, Dim, Type, Val, broadcast_shapes, ops};

use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};
use crate::onnx::call::{missing, unsupported};
use crate::onnx::narrow::{self, Narrow};

pub const TABLE: OnnxTable = &[
    ("Cast", |n| cast(n, n.element("to")?.ok_or_else(|| missing("to"))?)),
    ("CastLike", |n| cast(n, (n.input(1)?.dtype(), n.narrow(1)))),
    ("Concat", |n| Ok(n.b.concat(&n.inputs_from(0)?, n.required_int("axis")?))),
    ("DepthToSpace", |n| {
        let (x, block) = (n.x()?, Dim::from(n.required_int("blocksize")?));
        let depth = x.dim(1) / (&block * &block);
        let blocks = match n.text("mode", "DCR") {
            "DCR" => x.reshape_axes(1..2, &[block.clone(), block, depth]).transpose([0, 3, 4, 1, 5, 2]),
            "CRD" => x.reshape_axes(1..2, &[depth, block.clone(), block]).transpose([0, 1, 4, 2, 5, 3]),
            other => return Err(unsupported("mode", other)),
        };
        Ok(blocks.flatten(4..6).flatten(2..4))
    }),
    ("Expand", |n| n.x().and_then(|x| Ok(x.broadcast(&broadcast_shapes(&x.shape(), &n.sizes(1)?)?)))),
    ("Flatten", |n| Ok(as_matrix(n.x()?, n.axis(1)))),
    ("Identity", |n| {
        let x = n.place(0).ok_or("its input is missing")?;
        // A sequence is one output.
        Ok(if matches!(x.ty(), Type::Tuple(_)) { n.b.tuple(&[x]) } else { x })
    }),
    ("Reshape", |n| {
        let (x, keeps_zero) = (n.x()?, n.flag("allowzero", false));
        let is_batch = |size: &Dim| x.shape().first().is_some_and(|rows| n.is_stated_batch(rows, size));
        let size = |(axis, size): (usize, Dim)| {
            if size == 0 && !keeps_zero || axis == 0 && is_batch(&size) { x.dim(axis) } else { size }
        };
        Ok(x.reshape(&n.sizes(1)?.into_iter().enumerate().map(size).collect::<Vec<_>>()))
    }),
    ("Slice", slice),
    ("SpaceToDepth", |n| {
        let (x, block) = (n.x()?, Dim::from(n.required_int("blocksize")?));
        let split = |x: Val<'_>, axis: usize| [x.dim(axis) / &block, block.clone()];
        let blocks = x.reshape_axes(3..4, &split(x, 3)).reshape_axes(2..3, &split(x, 2));
        match n.text("mode", "DCR") {
            "DCR" => Ok(blocks.transpose([0, 3, 5, 1, 2, 4]).flatten(1..4)),
            "CRD" => Ok(blocks.transpose([0, 1, 3, 5, 2, 4]).flatten(1..4)),
            other => Err(unsupported("mode", other)),
        }
    }),
    ("Split", split),
    ("Squeeze", |n| {
        let x = n.x()?;
        let named: Vec<_> = n.axes(1)?.into_iter().flatten().map(|axis| x.axis(axis)).collect();
        let goes = |axis: usize| if named.is_empty() { x.dim(axis) == 1 } else { named.contains(&axis) };
        Ok(x.reshape(&(0..x.rank()).filter(|&axis| !goes(axis)).map(|axis| x.dim(axis)).collect::<Vec<_>>()))
    }),
    ("Tile", |n| {
        let (x, repeats) = (n.x()?, n.sizes(1)?);
        ensure!(repeats.len() == x.rank(), "it needs one count for each of {} axes", x.rank());
        Ok(x.tile(&repeats))
    }),
    ("Transpose", |n| {
        let x = n.x()?;
        Ok(n.ints("perm")
            .map_or_else(|| x.transpose((0..x.rank()).rev()), |axes| x.transpose(axes.iter().copied())))
    }),
    ("Unsqueeze", |n| {
        let (x, mut axes) = (n.x()?, n.axes(1)?.ok_or_else(|| missing("axes"))?);
        let rank = (x.rank() + axes.len()) as i64;
        ensure!(axes.iter().all(|axis| (-rank..rank).contains(axis)), "{axes:?} are not axes of the result");
        axes.iter_mut().for_each(|axis| *axis = axis.rem_euclid(rank));
        axes.sort_unstable();
        Ok(axes.into_iter().fold(x, Val::unsqueeze))
    }),
];

fn cast<'g>(n: &OnnxCall<'_, 'g>, to: (DType, Option<Narrow>)) -> Fallible<Val<'g>> {
    // These two concern 8-bit floats.
    n.ignore(&["saturate", "round_mode"]);
    let is_level = n.x()?.dtype() == DType::I32 && to.0.is_float() && to.0 != DType::F64;
    let x = if is_level { n.levels(0, to.0)? } else { n.x()? };
    Ok(n.tagged(narrow::convert(x, n.narrow(0), to), to.1))
}

/// The axes before `axis` as rows, and the others as columns.
pub fn as_matrix(x: Val<'_>, axis: i64) -> Val<'_> {
    let axis = if axis == x.rank() as i64 { x.rank() } else { x.axis(axis) };
    let shape = x.shape();
    x.reshape(&[shape[..axis].iter().product(), shape[axis..].iter().product()])
}

fn slice<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let starts = n.sizes_from("starts", 1)?.ok_or_else(|| missing("starts"))?;
    let ends = n.sizes_from("ends", 2)?.ok_or_else(|| missing("ends"))?;
    let axes = n.axes(3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = n.given(4, OnnxCall::integers)?.unwrap_or_else(|| vec![1; starts.len()]);
    ensure!([ends.len(), axes.len(), steps.len()] == [starts.len(); 3], "its lists differ in length");
    ensure!(!steps.contains(&0), "a step is zero");
    Ok((0..starts.len()).fold(n.x()?, |x, at| {
        let (axis, mut start, mut end) = (axes[at], starts[at].clone(), ends[at].clone());
        if steps[at] < 0 {
            // Unlike Python's, a start before the axis is its first element.
            let first = x.dim(axis).maximum(1) * -1;
            start = match start.known() {
                Some(0..) => start,
                Some(..=-0x7fff_ffff) => Dim::ZERO,
                _ => start.maximum(first),
            };
            // ONNX Runtime takes the largest integer for the end in either direction.
            if matches!(end.known(), Some(0x7fff_ffff | i64::MAX)) {
                end = (-i64::MAX).into();
            }
        }
        crate::lower::slice(x, axis, &start, &end, steps[at])
    }))
}

fn split<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, axis) = (n.x()?, n.axis(0));
    let (extent, count) = (x.dim(axis), n.output_count());
    ensure!(n.int("num_outputs").is_none_or(|said| said == count as i64), "`num_outputs` must be {count}");
    let sizes = n.sizes_from("split", 1)?.unwrap_or_else(|| {
        let chunk = if n.opset < 18 { &extent / count } else { (&extent + count - 1) / count };
        let last = &extent - &chunk * count.saturating_sub(1);
        (1..count).map(|_| chunk.clone()).chain([last]).collect()
    });
    ensure!(sizes.iter().sum::<Dim>().may_equal(&extent), "the sizes {sizes:?} do not add up to {extent}");
    Ok(n.b.apply(ops::Tuple {}, &x.split(axis, &sizes)))
}
