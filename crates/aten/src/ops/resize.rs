//! Resizing and padding of `[batch, channel, spatial...]` tensors.

use anfora_ir::ops::{FEW_CHANNELS, Interpolation, ResizeFilter};
use anfora_ir::{DType, Dim, Val};

use super::AtenTable;
use crate::call::{AtenCall, AtenValue};

pub const TABLE: AtenTable = &[
    ("upsample_nearest1d upsample_nearest2d upsample_nearest3d", |c| nearest(c, 0.0)),
    ("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", |c| nearest(c, 0.5)),
    ("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", |c| filtered(c, ResizeFilter::Linear)),
    ("upsample_bicubic2d", |c| filtered(c, ResizeFilter::Cubic(-0.75))),
    ("_upsample_bilinear2d_aa", |c| antialiased(c, ResizeFilter::Linear)),
    ("_upsample_bicubic2d_aa", |c| antialiased(c, ResizeFilter::Cubic(-0.5))),
    ("reflection_pad1d reflection_pad2d reflection_pad3d", |c| {
        pad_from_inside(c, |position, last| last - (last - position.abs()).abs())
    }),
    ("replication_pad1d replication_pad2d replication_pad3d", |c| pad_from_inside(c, |position, _| position)),
];

/// The factor that the caller gave for a spatial axis.
fn given_scale(c: &AtenCall<'_, '_>, at: usize) -> Option<f64> {
    let rank = c.shape().len().saturating_sub(2);
    let name =
        if rank == 1 { "scales" } else { ["scales_d", "scales_h", "scales_w"].get(at + 3 - rank.min(3))? };
    match c.list("scale_factors").get(at) {
        Some(AtenValue::Real(scale)) => Some(*scale),
        _ => c.constant(name),
    }
}

/// `center` is where in its cell an output element is taken to lie.
fn nearest<'g>(c: &AtenCall<'_, 'g>, center: f64) -> Val<'g> {
    with_channels_last(c.stored(0), |mut x, first| {
        // Whole factors are one broadcast, for all their axes.
        let (mut apart, mut repeated) = (x.shape()[..first].to_vec(), x.shape()[..first].to_vec());
        let mut shape = x.shape().to_vec();
        for (at, size) in c.shape().iter().skip(2).enumerate() {
            let (axis, scale) = (first + at, given_scale(c, at));
            let (extent, mut times) = (x.dim(axis), size / &x.dim(axis));
            if &times * &extent != *size
                || scale.is_some_and(|scale| times.known().map(|times| times as f64) != Some(scale))
            {
                // In f32, as PyTorch rounds it.
                let [from, to] = [&extent, size].map(|dim| c.b.size(DType::F32, dim));
                let step = scale.map_or(from / to, |scale| c.b.scalar(DType::F32, 1.0 / scale));
                let positions = (c.b.iota(DType::F32, size) + center) * step;
                x = x.resized(axis, positions, Interpolation::Nearest { offset: 0.0, rounds_up: false });
                times = Dim::ONE;
            }
            apart.extend([x.dim(axis), Dim::ONE]);
            repeated.extend([x.dim(axis), times]);
            shape[axis] = size.clone();
        }
        let channels = &shape[first + c.shape().len() - 2..];
        x.reshape(&[&apart, channels].concat()).broadcast(&[&repeated, channels].concat()).reshape(&shape)
    })
}

/// `source` takes the positions along an axis, some beyond its ends, and the last that it has.
fn pad_from_inside<'g>(c: &AtenCall<'_, 'g>, source: fn(Val<'g>, Val<'g>) -> Val<'g>) -> Val<'g> {
    let (x, amounts) = (c.stored(0), c.dims("padding"));
    amounts.chunks_exact(2).zip((0..x.rank()).rev()).fold(x, |x, (ends, axis)| {
        let [before, last] = [&ends[0], &(x.dim(axis) - 1)].map(|dim| c.b.size(DType::I32, dim));
        x.gather_clamped(source(c.b.iota(DType::I32, &c.shape()[axis]) - before, last), axis)
    })
}

/// With a vector's worth of channels, those go last, so that each tap reads whole rows of them. `resize` also gets the
/// first spatial axis.
fn with_channels_last<'g>(x: Val<'g>, resize: impl FnOnce(Val<'g>, usize) -> Val<'g>) -> Val<'g> {
    if x.dim(1).size().is_some_and(|channels| channels >= FEW_CHANNELS) {
        resize(x.move_axis(1, -1).packed(x.rank() - 2..x.rank()), 1).move_axis(-1, 1)
    } else {
        resize(x, 2)
    }
}

fn filtered<'g>(c: &AtenCall<'_, 'g>, filter: ResizeFilter) -> Val<'g> {
    let (x, rank) = (c.number(0), c.shape().len());
    if !x.dtype().is_float() || rank < 3 {
        return c.refuse("on integers");
    }
    let along = |x: Val<'g>, axis: usize, at: usize| {
        let size = &c.shape()[2 + at];
        // In the type of the elements, as PyTorch rounds it.
        let [from, to] = [&x.dim(axis), size].map(|dim| c.b.size(x.dtype(), dim));
        let steps = c.b.iota(x.dtype(), size);
        let positions = match given_scale(c, at) {
            _ if c.flag("align_corners") => steps * ((from - 1) / (to - 1).max(1)),
            Some(scale) => (steps + 0.5) * (1.0 / scale) - 0.5,
            None => (steps + 0.5) * (from / to) - 0.5,
        };
        // A linear filter leaves an axis alone that keeps its size, whatever the factor.
        let positions = match filter {
            ResizeFilter::Linear => from.equal(to).select(steps, positions.max(0)),
            ResizeFilter::Cubic(_) => positions,
        };
        x.resized(axis, positions, Interpolation::Filtered { filter, stretch: 1.0, excludes_outside: false })
    };
    with_channels_last(x, |x, first| (0..rank - 2).rev().fold(x, |x, at| along(x, first + at, at)))
}

/// The filter widens as the image shrinks.
fn antialiased<'g>(c: &AtenCall<'_, 'g>, filter: ResizeFilter) -> Val<'g> {
    c.shape().iter().enumerate().skip(2).fold(c.number(0), |x, (axis, size)| {
        let (Some(from), Some(to)) = (x.dim(axis).size(), size.size()) else {
            return c.refuse("with sizes that vary");
        };
        let step = match given_scale(c, axis - 2) {
            _ if from == to => return x,
            _ if !x.dtype().is_float() => return c.refuse("on integers"),
            _ if c.flag("align_corners") && to == 1 => 0.0,
            _ if c.flag("align_corners") => (from - 1) as f64 / (to - 1) as f64,
            Some(scale) => 1.0 / scale,
            None => from as f64 / to as f64,
        };
        let positions = (c.b.iota(DType::F64, size) + 0.5) * step - 0.5;
        let stretch = step.max(1.0);
        x.resized(axis, positions, Interpolation::Filtered { filter, stretch, excludes_outside: true })
    })
}
