//! A convolution whose im2col leaves out the last axis. The taps along that axis count as further outputs, so much less is
//! copied and the matmul is wider. The price is a sum of shifted results, and products for the pads of each line.

use anfora_core::element_count;

use crate::ops::{Sliding, Windows};
use crate::{Dim, Val};

/// The taps along the last axis, and how far apart they are.
fn last_axis(sliding: &Sliding) -> (usize, usize) {
    let last = sliding.sizes.len() - 1;
    (sliding.sizes[last], sliding.dilation(last))
}

/// The copies that it saves must outweigh the results that it shifts, and the work on the pads.
pub fn pays(sliding: &Sliding, x: Val<'_>, weight: Val<'_>) -> bool {
    let (size, dilation) = last_axis(sliding);
    let (Some(shape), Some(line)) = (weight.tensor_type().sizes(), x.dim(-1).size()) else { return false };
    let (outputs, terms) = (shape[0], element_count(&shape[1..shape.len() - 1]).unwrap_or(0));
    size > 2
        && sliding.stride(sliding.sizes.len() - 1) == 1
        && terms / 3 >= outputs
        && (size - 1).saturating_mul(dilation).saturating_mul(outputs.max(64)) / 10 <= line
}

/// `[batch, position..., offset... and channel]`, with a position for each element of a padded line.
fn columns<'g>(sliding: &Sliding, x: Val<'g>) -> Val<'g> {
    let rank = sliding.sizes.len();
    let sizes = [&sliding.sizes[..rank - 1], &[1]].concat();
    Sliding { sizes: &sizes, ..*sliding }.patches(x, 0.into()).flatten(rank + 1..2 * rank + 2)
}

pub fn result<'g>(sliding: &Sliding, x: Val<'g>, weight: Val<'g>) -> Val<'g> {
    let (rank, (size, dilation), columns) = (sliding.sizes.len(), last_axis(sliding), columns(sliding, x));
    // [offset... and channel, tap and output]
    let filters = weight.move_axis(1, rank).move_axis(0, -1).flatten(rank..rank + 2).flatten(0..rank);
    // Half floats would be rounded before the sum as well as after it.
    let products = columns.flatten(0..rank + 1).widened().matmul(filters.widened());
    let terms = products.reshape(&[&columns.shape()[..=rank], &[size.into(), weight.dim(0)]].concat());
    let extent = terms.dim(rank) - (size - 1) * dilation;
    let tap = |offset: usize| terms.index(rank + 1, offset).slice(rank, offset * dilation, &extent);
    let sum = (1..size).fold(tap(0), |total, offset| total + tap(offset));
    // A kernel of its own can run in the matmul's blocks, whatever follows it.
    sum.cast(x.dtype()).materialized().move_axis(-1, 1)
}

/// Each element of a line meets a window of `dy`, whose taps are mirrored.
pub fn weight_gradient<'g>(sliding: &Sliding, x: Val<'g>, dy: Val<'g>) -> Val<'g> {
    let (rank, (size, dilation)) = (sliding.sizes.len(), last_axis(sliding));
    let reach = (size - 1) * dilation;
    let padded = dy.move_axis(1, -1).pad(rank, reach, reach, 0).packed(rank..rank + 2);
    let windows = padded.apply(Windows { axis: rank.into(), size, stride: 1, dilation });
    let rows = windows.flatten(rank + 1..rank + 3).flatten(0..rank + 1);
    let sums = rows.t().matmul(columns(sliding, x).flatten(0..rank + 1)).materialized();
    let offsets = sliding.sizes[..rank - 1].iter().map(|&size| Dim::from(size));
    let shape = Vec::from_iter([size.into(), dy.dim(1)].into_iter().chain(offsets).chain([x.dim(1)]));
    sums.reshape(&shape).flip(0).move_axis(-1, 2).move_axis(0, -1).packed(0..rank + 2)
}
