//! Resizing of `[batch, channel, spatial...]` tensors. Plain interpolation comes from PyTorch's
//! decompositions.

use anfora_ir::Val;

use super::Table;
use super::shape::repeat_each;
use crate::call::{Call, Value};

pub const TABLE: Table = &[
    ("upsample_nearest1d upsample_nearest2d upsample_nearest3d", |c| nearest(c, 0.0)),
    ("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", |c| nearest(c, 0.5)),
    ("_upsample_bilinear2d_aa", |c| antialiased(c, 1.0, |x| 1.0 - x)),
    ("_upsample_bicubic2d_aa", |c| antialiased(c, 2.0, keys_cubic)),
];

/// The factor that the caller gave for a spatial axis.
fn given_scale(c: &Call<'_, '_>, at: usize) -> Option<f64> {
    let rank = c.shape().len().saturating_sub(2);
    let name =
        if rank == 1 { "scales" } else { ["scales_d", "scales_h", "scales_w"].get(at + 3 - rank.min(3))? };
    match c.list("scale_factors").get(at) {
        Some(Value::Real(scale)) => Some(*scale),
        _ => c.constant(name),
    }
}

/// `center` is where in its cell an output element is taken to lie.
fn nearest<'g>(c: &Call<'_, 'g>, center: f32) -> Val<'g> {
    c.shape().iter().enumerate().skip(2).fold(c.stored(0), |x, (axis, size)| {
        let (extent, scale) = (x.dim(axis), given_scale(c, axis - 2));
        let times = size / &extent;
        if &times * &extent == *size
            && scale.is_none_or(|scale| times.known().map(|times| times as f64) == Some(scale))
        {
            return repeat_each(x, axis, times);
        }
        let (Some(extent), Some(size)) = (extent.size(), size.size()) else {
            return c.refuse("with sizes that vary and are not multiples");
        };
        // In f32, as PyTorch rounds it.
        let step = scale.map_or(extent as f32 / size as f32, |scale| (1.0 / scale) as f32);
        let source = |to: usize| (((to as f32 + center) * step) as i64).min(extent as i64 - 1);
        x.gather_clamped(c.table(&[size], &(0..size).map(source).collect::<Vec<_>>()), axis)
    })
}

fn keys_cubic(x: f64) -> f64 {
    if x < 1.0 { (1.5 * x - 2.5) * x * x + 1.0 } else { ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0 }
}

/// One product for each axis. The filter, a function of the distance up to `reach`, widens as the
/// image shrinks.
fn antialiased<'g>(c: &Call<'_, 'g>, reach: f64, filter: fn(f64) -> f64) -> Val<'g> {
    c.shape().iter().enumerate().skip(2).fold(c.number(0), |x, (axis, size)| {
        let (Some(extent), Some(size)) = (x.dim(axis).size(), size.size()) else {
            return c.refuse("with sizes that vary");
        };
        let step = match given_scale(c, axis - 2) {
            _ if c.flag("align_corners") && size == 1 => 0.0,
            _ if c.flag("align_corners") => (extent - 1) as f64 / (size - 1) as f64,
            Some(scale) => 1.0 / scale,
            None => extent as f64 / size as f64,
        };
        let row = |to: usize| {
            let distance = |from: usize| (from as f64 + 0.5 - step * (to as f64 + 0.5)).abs() / step.max(1.0);
            let weights = (0..extent).map(distance).map(|x| if x < reach { filter(x) } else { 0.0 });
            let total: f64 = weights.clone().sum();
            weights.map(|weight| weight / total).collect::<Vec<_>>()
        };
        if size == extent {
            return x;
        }
        let weights = c.table(&[size, extent], &(0..size).flat_map(row).collect::<Vec<_>>());
        x.move_axis(axis, -1).matmul(weights.cast(x.dtype()).t()).move_axis(-1, axis)
    })
}
