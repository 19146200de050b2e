//! Operators whose positions are data.

use anfora_ir::ops::Combine;
use anfora_ir::{DType, Reduction, Val};

use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};
use crate::lower;
use crate::onnx::call::unsupported;

pub const TABLE: OnnxTable = &[
    ("Gather", gather),
    ("GatherElements", |n| {
        let (x, axis) = (n.x()?, n.axis(0));
        Ok(x.gather_elements(element_indices(n, axis)?, axis))
    }),
    ("GatherND", |n| {
        let (rows, positions) = as_rows(n.x()?, n.input(1)?, n.int("batch_dims").unwrap_or(0))?;
        Ok(rows.gather_clamped(positions, 0))
    }),
    ("ReverseSequence", |n| {
        let [batch, time] =
            [("batch_axis", 1), ("time_axis", 0)].map(|(name, axis)| n.int(name).unwrap_or(axis));
        let (x, steps) = (n.x()?, n.x()?.coordinates(time, DType::I64));
        let lengths = n.input(1)?.gather_clamped(x.coordinates(batch, DType::I64), 0);
        Ok(x.gather_elements(
            steps.less(lengths).select(lengths - 1 - steps, steps).broadcast(&x.shape()),
            time,
        ))
    }),
    ("Scatter", scatter_elements),
    ("ScatterElements", scatter_elements),
    ("ScatterND", |n| {
        let (rows, positions) = as_rows(n.x()?, n.input(1)?, 0)?;
        let (all, shape) = (0..positions.rank(), n.x()?.shape());
        let (positions, updates) = (positions.flatten(all.clone()), n.input(2)?.flatten(all));
        Ok(combine(n, rows, updates, |x, updates, how| x.scatter_rows(positions, updates, how))?
            .reshape(&shape))
    }),
    ("TensorScatter", update_cache),
    ("TopK", |n| {
        let (x, axis) = (n.x()?, n.axis(-1));
        n.ignore(&["sorted"]);
        let count = if n.opset < 10 { n.required_int("k")?.into() } else { n.size(1)? };
        let order = x.sort_order(axis, n.flag("largest", true), &count);
        Ok(n.b.tuple(&[x.gather_elements(order, axis), order]))
    }),
];

/// Overwrites a run of positions, which starts at another one in each example.
fn update_cache<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (cache, update, axis) = (n.x()?, n.input(1)?, n.axis(-2));
    let [room, length] = [cache, update].map(|x| n.b.size(DType::I64, &x.dim(axis)));
    let starts = n.optional(2).unwrap_or(n.b.full(DType::I64, &[cache.dim(0)], 0));
    let offsets = |starts: Val<'g>| {
        cache.coordinates(axis, DType::I64) - starts.gather_clamped(cache.coordinates(0, DType::I64), 0)
    };
    let offsets = match n.text("mode", "linear") {
        "linear" => offsets(starts.check_range(0, cache.dim(axis) - update.dim(axis) + 1, "write index")),
        "circular" => (offsets(starts) % room + room) % room,
        other => return Err(unsupported("mode", other)),
    };
    let moved = update.gather_elements(offsets.clamp(0, length - 1).broadcast(&cache.shape()), axis);
    Ok((offsets.at_least(0) & offsets.less(length)).select(moved, cache))
}

fn gather<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, indices) = (n.x()?, n.input(1)?);
    let axis = x.axis(n.axis(0));
    // One fixed position is a slice, which later passes can move and which needs no copy.
    Ok(match n.size(1) {
        Ok(position) if indices.dtype().is_integer() => x
            .slice(axis, lower::wrapped(&position, &x.dim(axis)), 1)
            .reshape_axes(axis..axis + 1, &indices.shape()),
        _ => x.gather_clamped(indices.wrap_indices(&x.dim(axis)), axis),
    })
}

/// The second input, checked against the first, and counting from the front of `axis`.
fn element_indices<'g>(n: &OnnxCall<'_, 'g>, axis: i64) -> Fallible<Val<'g>> {
    let (x, indices) = (n.x()?, n.input(1)?);
    let fits = |other: usize| other == x.axis(axis) || indices.dim(other).may_fit(&x.dim(other));
    ensure!(
        x.rank() == indices.rank() && (0..x.rank()).all(fits),
        "{} cannot index {}",
        indices.ty(),
        x.ty()
    );
    Ok(indices.wrap_indices(&x.dim(axis)))
}

/// `x` with the axes that each tuple of `indices` addresses merged into one, and the positions on that axis.
fn as_rows<'g>(x: Val<'g>, indices: Val<'g>, batch: i64) -> Fallible<(Val<'g>, Val<'g>)> {
    let (b, depth) =
        (x.builder(), indices.dim(-1).size().ok_or("the index tuples must have a fixed length")?);
    let fits = (0..indices.rank() as i64).contains(&batch) && batch as usize + depth <= x.rank();
    ensure!(fits, "{} cannot index {}", indices.ty(), x.ty());
    let (batch, shape) = (batch as usize, indices.shape());
    let zeros = b.full(DType::I64, &shape[..shape.len() - 1], 0);
    let coordinate = |axis: usize| match axis.checked_sub(batch) {
        Some(at) => indices.index(-1, at).wrap_indices(&x.dim(axis)).cast(DType::I64),
        None => zeros.coordinates(axis, DType::I64),
    };
    let positions = (0..batch + depth)
        .fold(zeros, |outer, axis| outer * b.size(DType::I64, &x.dim(axis)) + coordinate(axis));
    Ok((x.flatten(0..batch + depth), positions))
}

/// Runs `scatter` on `x` and the updates, as the attribute `reduction` says.
fn combine<'g>(
    n: &OnnxCall<'_, 'g>,
    x: Val<'g>,
    updates: Val<'g>,
    scatter: impl Fn(Val<'g>, Val<'g>, Combine) -> Val<'g>,
) -> Fallible<Val<'g>> {
    let by = |reduction| scatter(x, updates, Combine::By(reduction));
    Ok(match n.text("reduction", "none") {
        "none" => scatter(x, updates, Combine::Overwrite),
        "add" => by(Reduction::Sum),
        "mul" => by(Reduction::Product),
        "max" => by(Reduction::Max),
        "min" => by(Reduction::Min),
        "mean" if x.dtype().is_float() => {
            by(Reduction::Sum) / scatter(x.full_like(1), updates.full_like(1), Combine::By(Reduction::Sum))
        }
        other => return Err(unsupported("reduction", other)),
    })
}

fn scatter_elements<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let axis = n.axis(0);
    let indices = element_indices(n, axis)?;
    combine(n, n.x()?, n.input(2)?, |x, updates, how| x.scatter_elements(indices, updates, axis, how))
}
