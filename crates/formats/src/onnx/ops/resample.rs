//! Operators that read an axis at computed positions: padding, resizing and sampling.

use anfora_ir::ops::{Interpolation, ResizeFilter};
use anfora_ir::{DType, Dim, Unary, Val};

use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};
use crate::onnx::call::{missing, unsupported};

pub const TABLE: OnnxTable = &[
    ("AffineGrid", affine_grid),
    ("CenterCropPad", center),
    ("GridSample", sample),
    ("Pad", pad),
    ("Resize", resize),
    ("Upsample", resize),
];

fn all_axes(x: Val<'_>, named: Option<Vec<i64>>) -> Vec<i64> {
    named.unwrap_or_else(|| (0..x.rank() as i64).collect())
}

/// Adds `value` at both ends of an axis. A negative amount cuts.
fn pad_or_cut<'g>(x: Val<'g>, axis: i64, before: &Dim, after: &Dim, value: Val<'g>) -> Val<'g> {
    let padded = x.pad(axis, before.maximum(0), after.maximum(0), value);
    let size = x.dim(axis) + before + after;
    if size == padded.dim(axis) { padded } else { padded.slice(axis, (before * -1).maximum(0), size) }
}

fn cycle<'g>(position: Val<'g>, period: Val<'g>) -> Val<'g> {
    (position % period + period) % period
}

fn center<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let x = n.x()?;
    Ok(all_axes(x, n.ints("axes").map(Vec::from)).into_iter().zip(n.sizes(1)?).fold(x, |x, (axis, size)| {
        let growth = size - x.dim(axis);
        let before = growth.maximum(0) / 2 - (&growth * -1).maximum(0) / 2;
        pad_or_cut(x, axis, &before, &(growth - &before), n.b.scalar(x.dtype(), 0))
    }))
}

fn pad<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (mut x, b, mode) = (n.x()?, n.b, n.text("mode", "constant"));
    let (pads, axes) = (n.sizes_from("pads", 1)?.ok_or_else(|| missing("pads"))?, all_axes(x, n.axes(3)?));
    ensure!(pads.len() == 2 * axes.len(), "it needs two amounts for each of {} axes", axes.len());
    let value = n.optional(2).unwrap_or(b.scalar(x.dtype(), n.real("value", 0.0)));
    for (at, &axis) in axes.iter().enumerate() {
        let (before, after) = (&pads[at], &pads[axes.len() + at]);
        let added = [before.maximum(0), after.maximum(0)];
        if mode == "constant" || added.iter().all(|amount| *amount == 0) {
            x = pad_or_cut(x, axis, before, after, value);
            continue;
        }
        x = pad_or_cut(x, axis, &before.minimum(0), &after.minimum(0), value);
        let (extent, size) = (x.dim(axis), |dim: &Dim| b.size(DType::I32, dim));
        let position = b.iota(DType::I32, &extent + &added[0] + &added[1]) - size(&added[0]);
        let source = match mode {
            "edge" => position,
            "wrap" => cycle(position, size(&extent)),
            "reflect" => {
                let period = size(&(extent * 2 - 2).maximum(1));
                cycle(position, period).min(period - cycle(position, period))
            }
            other => return Err(unsupported("mode", other)),
        };
        x = x.gather_clamped(source, axis);
    }
    Ok(x)
}

/// For ONNX Runtime, a position this close to the middle between two elements is a tie.
const TIE: f64 = 1e-6;

/// One axis of a resize.
struct Stretch {
    axis: i64,
    from: Dim,
    to: Dim,
    /// The factor, if it is not just `to / from`.
    scale: Option<f64>,
}

impl Stretch {
    fn factor(&self) -> Option<f64> {
        self.scale.or_else(|| Some(self.to.known()? as f64 / self.from.known()? as f64))
    }
}

/// In `f32`, as in ONNX Runtime: exactly, the `f32` nearest to 0.7 would make 10 elements into 6.
fn scaled(size: i64, scale: f64) -> f64 {
    (size as f32 * scale as f32).into()
}

fn stretches<'g>(n: &OnnxCall<'_, 'g>, x: Val<'g>) -> Fallible<Vec<Stretch>> {
    let axes = all_axes(x, n.ints("axes").map(Vec::from));
    let policy = n.text("keep_aspect_ratio_policy", "stretch");
    let scales = match n.input_count() {
        1 => n.floats("scales").ok_or_else(|| missing("scales"))?.iter().map(|&scale| scale.into()).collect(),
        2 => n.numbers(1)?,
        _ => n.given(2, OnnxCall::numbers)?.unwrap_or_default(),
    };
    let sizes = n.given(3, OnnxCall::sizes)?.unwrap_or_default();
    ensure!(
        scales.len() + sizes.len() == axes.len(),
        "it needs a scale or a size for each of {} axes",
        axes.len()
    );
    ensure!(scales.is_empty() || sizes.is_empty(), "it has both scales and sizes");
    let ratio =
        |(&axis, size): (&i64, &Dim)| Some(f64::from(size.known()? as f32 / x.dim(axis).known()? as f32));
    let ratios = || axes.iter().zip(&sizes).map(ratio).collect::<Option<Vec<_>>>().into_iter().flatten();
    let common = match policy {
        _ if sizes.is_empty() => None,
        "stretch" => None,
        "not_larger" => Some(ratios().reduce(f64::min).ok_or("keeping the aspect ratio needs fixed sizes")?),
        "not_smaller" => Some(ratios().reduce(f64::max).ok_or("keeping the aspect ratio needs fixed sizes")?),
        other => return Err(unsupported("keep_aspect_ratio_policy", other)),
    };
    let stretch = |(at, &axis): (usize, &i64)| {
        let (from, scale) = (x.dim(axis), common.or(scales.get(at).copied()));
        let to = match (scale, from.known()) {
            (None, _) => sizes[at].clone(),
            (Some(scale), Some(from)) => {
                Dim::from((scaled(from, scale) + common.map_or(0.0, |_| 0.5)) as i64)
            }
            (Some(scale), None) => {
                ensure!((scale * 1024.0).fract() == 0.0, "the scale {scale} needs an axis of fixed size");
                &from * (scale * 1024.0) as i64 / 1024
            }
        };
        Ok(Stretch { axis, from, to, scale })
    };
    axes.iter().enumerate().map(stretch).collect()
}

/// Where on the input's axis each element of the result lies. Each step rounds to `f32` as ONNX Runtime's
/// does, since the last bit decides which element is the nearest.
fn positions<'g>(n: &OnnxCall<'_, 'g>, stretch: &Stretch, mode: &str) -> Fallible<Val<'g>> {
    let single = |x: Val<'g>| x.cast(DType::F32).cast(DType::F64);
    let [from, to] = [&stretch.from, &stretch.to].map(|dim| n.b.size(DType::F64, dim));
    let scale = stretch.scale.map_or_else(|| single(to / from), |scale| n.b.scalar(DType::F64, scale));
    let unscaled = |at: Val<'g>| single(at / scale);
    let at = n.b.iota(DType::F64, &stretch.to);
    let centered = single(unscaled(at + 0.5) - 0.5);
    Ok(match mode {
        "asymmetric" => unscaled(at),
        "half_pixel" => centered,
        "half_pixel_symmetric" => {
            let offset = single(from * 0.5 * single(1.0 - single(to / single(scale * from))));
            single(offset + (at + 0.5) / scale - 0.5)
        }
        "pytorch_half_pixel" => to.greater(1).select(centered, 0),
        "tf_half_pixel_for_nn" => unscaled(at + 0.5),
        "align_corners" => {
            let size = stretch.scale.zip(stretch.from.known()).map(|(scale, from)| scaled(from, scale));
            let is_whole = size.is_none_or(|size| size.fract() == 0.0);
            ensure!(is_whole, "runtimes disagree on `align_corners` where a scale gives no whole size");
            single(single(at * (from - 1)) / (to - 1).max(1))
        }
        other => return Err(unsupported("coordinate_transformation_mode", other)),
    })
}

fn resize<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (region, outside) = (n.optional(1), n.real("extrapolation_value", 0.0));
    let is_old = n.opset < 11;
    let (mut x, mode) = (n.x()?, n.text("mode", "nearest"));
    let transformation =
        n.text("coordinate_transformation_mode", if is_old { "asymmetric" } else { "half_pixel" });
    let stated_rounding = n.text("nearest_mode", "round_prefer_floor");
    let cubic = ResizeFilter::Cubic(n.real("cubic_coeff_a", -0.75));
    let filter = if mode == "cubic" { cubic } else { ResizeFilter::Linear };
    let (antialias, excludes_outside) = (n.flag("antialias", false), n.flag("exclude_outside", false));
    let (stretches, crops) = (stretches(n, x)?, transformation == "tf_crop_and_resize");
    let mut is_inside = n.b.scalar(DType::Bool, true);
    // ONNX Runtime copies an input whose shape stays, whatever the scales are.
    let keeps_shape = stretches.iter().fold(is_inside, |all, Stretch { from, to, .. }| {
        all & n.b.size(DType::I64, from).equal(n.b.size(DType::I64, to))
    });
    for (at, stretch) in stretches.iter().enumerate() {
        let position = if crops {
            ensure!(stretch.scale.is_none(), "cropping by scales is not supported");
            let region = region.ok_or("cropping needs a region")?.cast(DType::F64);
            let [start, end] = [at, stretches.len() + at].map(|at| region.index(0, at));
            let [last, steps] = [&stretch.from, &stretch.to].map(|dim| n.b.size(DType::F64, &(dim - 1)));
            let spread =
                start * last + n.b.iota(DType::F64, &stretch.to) * (end - start) * last / steps.max(1);
            let position = steps.greater(0).select(spread, (start + end) * 0.5 * last);
            let along = position
                .reshape_axes(1..1, &vec![Dim::ONE; x.rank().saturating_sub(x.axis(stretch.axis) + 1)]);
            is_inside = is_inside & along.at_least(0) & along.at_most(last);
            position
        } else {
            keeps_shape.select(n.b.iota(DType::F64, &stretch.to), positions(n, stretch, transformation)?)
        };
        let shrinks = stretch.scale.is_some_and(|scale| scale < 1.0);
        let rounding = match is_old {
            true if shrinks => "ceil",
            true => "floor",
            false => stated_rounding,
        };
        let is_same = !crops && stretch.from == stretch.to && stretch.scale.is_none_or(|scale| scale == 1.0);
        let nearest = |offset, rounds_up| Interpolation::Nearest { offset, rounds_up };
        let interpolation = match (mode, rounding) {
            _ if is_same => continue,
            ("linear" | "cubic", _) => {
                let factor = if antialias { stretch.factor() } else { Some(1.0) };
                let factor = factor.ok_or("antialiasing needs fixed sizes")?;
                Interpolation::Filtered { filter, stretch: 1.0 / factor.min(1.0), excludes_outside }
            }
            ("nearest", "round_prefer_floor") => nearest(-(0.5 + TIE), true),
            ("nearest", "round_prefer_ceil") => nearest(0.5 + TIE, false),
            ("nearest", "floor") => nearest(0.0, false),
            ("nearest", "ceil") => nearest(0.0, true),
            ("nearest", other) => return Err(unsupported("nearest_mode", other)),
            (other, _) => return Err(unsupported("mode", other)),
        };
        x = x.resized(x.axis(stretch.axis), position, interpolation);
    }
    Ok(if crops { is_inside.select(x, n.b.scalar(x.dtype(), outside)) } else { x })
}

/// A grid gives each point's coordinates from -1 to 1, for the last spatial axis first.
fn affine_grid<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (matrices, sizes) = (n.x()?, n.sizes(1)?);
    let (extents, dtype) = (sizes.get(2..).unwrap_or_default(), matrices.dtype());
    let (ones, gap) = (n.b.full(dtype, extents, 1), i64::from(n.flag("align_corners", false)));
    let coordinate = |axis: usize| {
        let steps = n.b.size(dtype, &(&extents[axis] - gap).maximum(1));
        ((ones.coordinates(axis, dtype) * 2 + (1 - gap)) / steps - 1).broadcast(extents)
    };
    let points = n.b.stack(&(0..extents.len()).rev().map(coordinate).chain([ones]).collect::<Vec<_>>(), -1);
    Ok(points.flatten(0..extents.len()).matmul(matrices.t()).reshape_axes(1..2, extents))
}

fn sample<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (b, x, grid, is_aligned) = (n.b, n.x()?, n.input(1)?, n.flag("align_corners", false));
    let (mode, padding, rank) = (n.text("mode", "linear"), n.text("padding_mode", "zeros"), x.rank());
    ensure!(
        rank > 2 && grid.rank() == rank && grid.dim(-1) == rank as i64 - 2,
        "{} is no grid for {}",
        grid.ty(),
        x.ty()
    );
    // Both are `[batch, point, tap]`, and each axis multiplies the taps.
    let points = grid.flatten(1..rank - 1);
    let mut rows = points.coordinates(0, DType::I64);
    let mut weights = rows.cast(x.dtype()).full_like(1);
    for axis in 2..rank {
        let extent = b.size(grid.dtype(), &x.dim(axis));
        let unit = (points.slice(2, rank - 1 - axis, 1) + 1) * 0.5;
        let position = if is_aligned { unit * (extent - 1) } else { unit * extent - 0.5 };
        let offsets = |count: i32| b.iota(grid.dtype(), count) - (count / 2 - 1);
        let (taps, shares) = match mode {
            "nearest" => (position.apply(Unary::Round), position.full_like(1)),
            "linear" | "bilinear" => {
                let fraction = position - position.floor();
                (position.floor() + offsets(2), b.concat(&[1.0 - fraction, fraction], 2))
            }
            "cubic" | "bicubic" if padding != "border" => {
                let taps = position.floor() + offsets(4);
                (taps, ResizeFilter::Cubic(-0.75).weights((taps - position).abs()))
            }
            other => return Err(unsupported("mode", other)),
        };
        let (taps, shares) = match padding {
            "zeros" => (taps, (taps.at_least(0) & taps.less(extent)).select(shares, 0)),
            "border" => (taps, shares),
            "reflection" => {
                let period = if is_aligned { (extent * 2 - 2).max(1) } else { extent * 2 };
                let folded = cycle(taps, period);
                (folded.min(period - i32::from(!is_aligned) - folded), shares)
            }
            other => return Err(unsupported("padding_mode", other)),
        };
        let taps = taps.clamp(0, extent - 1).cast(DType::I64);
        rows = (rows.unsqueeze(3) * b.size(DType::I64, &x.dim(axis)) + taps.unsqueeze(2)).flatten(2..4);
        weights = (weights.unsqueeze(3) * shares.cast(x.dtype()).unsqueeze(2)).flatten(2..4);
    }
    let picked = x.move_axis(1, -1).flatten(0..rank - 1).gather_clamped(rows, 0);
    let sums = (picked * weights.unsqueeze(3)).sum([2], false);
    Ok(sums.swap_axes(1, 2).reshape_axes(2..3, &grid.shape()[1..rank - 1]))
}
