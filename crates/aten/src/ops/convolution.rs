//! Convolution and pooling.

use anfora_ir::ops::{Conv, ConvTranspose, MaxPool, SumPool};
use anfora_ir::{DType, Dim, Val};

use super::AtenTable;
use crate::call::{AtenCall, AtenValue};

pub const TABLE: AtenTable = &[
    ("conv1d conv2d conv3d convolution _convolution", |c| convolution(c, c.flag("transposed"))),
    ("conv_transpose1d conv_transpose2d conv_transpose3d", |c| convolution(c, true)),
    ("max_pool1d max_pool1d_with_indices", |c| max_pool(c, 1)),
    ("max_pool2d max_pool2d_with_indices", |c| max_pool(c, 2)),
    ("max_pool3d max_pool3d_with_indices", |c| max_pool(c, 3)),
    ("avg_pool1d", |c| average_pool(c, 1)),
    ("avg_pool2d", |c| average_pool(c, 2)),
    ("avg_pool3d", |c| average_pool(c, 3)),
    ("adaptive_avg_pool1d", |c| adaptive_average(c, 1)),
    ("adaptive_avg_pool2d _adaptive_avg_pool2d", |c| adaptive_average(c, 2)),
    ("adaptive_avg_pool3d _adaptive_avg_pool3d", |c| adaptive_average(c, 3)),
    ("adaptive_max_pool2d", |c| adaptive_max(c, 2)),
    ("adaptive_max_pool3d", |c| adaptive_max(c, 3)),
    // A custom function's backward pass may call these, as `torch.nn.grad` does.
    ("convolution_backward", convolution_backward),
    ("avg_pool2d_backward", |c| c.gradients_of(1, |c| average_pool(c, 2))[0]),
    ("_adaptive_avg_pool2d_backward", |c| c.gradients_of(1, |c| adaptive_average(c, 2))[0]),
];

/// The first argument, with a batch axis even if it had none.
fn batched<'g>(c: &AtenCall<'_, 'g>, spatial: usize) -> Val<'g> {
    let x = c.number(0);
    if x.rank() == spatial + 1 { x.unsqueeze(0) } else { x }
}

/// The result's spatial sizes.
fn extents<'a>(c: &AtenCall<'a, '_>, spatial: usize) -> &'a [Dim] {
    &c.shape()[c.shape().len().saturating_sub(spatial)..]
}

fn convolution<'g>(c: &AtenCall<'_, 'g>, transposed: bool) -> Val<'g> {
    let weight = c.number(1);
    let rank = weight.rank().saturating_sub(2);
    let (x, groups) = (batched(c, rank), c.int("groups") as usize);
    let (strides, dilations) = (c.sizes("stride", rank), c.sizes("dilation", rank));
    let pads: Vec<Dim> = match c.get("padding") {
        AtenValue::Text("same") => {
            let total = |at: usize| (weight.dim(at + 2) - 1) * dilations[at];
            (0..rank).map(|at| total(at) / 2).chain((0..rank).map(|at| total(at) - total(at) / 2)).collect()
        }
        AtenValue::Text(_) => Vec::new(),
        _ => c.sizes("padding", rank).repeat(2).into_iter().map(Dim::from).collect(),
    };
    let y = if transposed {
        let extents = extents(c, rank).to_vec();
        c.b.apply(ConvTranspose { extents, strides, dilations, pads, groups }, &[x, weight])
    } else {
        c.b.apply(Conv { strides, dilations, pads, groups }, &[x, weight])
    };
    // As in PyTorch on a GPU, the bias is added to a convolution that has been rounded already.
    if c.has("bias") { c.narrowed(y, 0).cast(y.dtype()) + c.number("bias").per_channel(y) } else { y }
}

/// Gives those of the gradients by the input, the weight and the bias that `output_mask` asks for.
fn convolution_backward<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (dy, mut gradients) = (c.tensor(0), c.gradients_of(2, |c| convolution(c, c.flag("transposed"))));
    gradients.push(dy.sum((0..dy.rank()).filter(|&axis| axis != 1), false));
    let mut mask = c.list("output_mask").iter();
    gradients.retain(|_| matches!(mask.next(), Some(AtenValue::Bool(true))));
    c.b.tuple(&gradients)
}

/// The windows of a pooling call. The padding after each axis grows to fit those that `ceil_mode` adds.
fn windows(c: &AtenCall<'_, '_>, x: Val<'_>, rank: usize) -> SumPool {
    let (sizes, before) = (c.sizes("kernel_size", rank), c.sizes("padding", rank));
    let strides = if c.list("stride").is_empty() { sizes.clone() } else { c.sizes("stride", rank) };
    let dilations = if c.has("dilation") { c.sizes("dilation", rank) } else { vec![1; rank] };
    let after = (0..rank).map(|at| {
        let covered = (&extents(c, rank)[at] - 1) * strides[at] + (sizes[at] - 1) * dilations[at] + 1;
        let given = Dim::from(before[at]);
        if c.flag("ceil_mode") { (covered - x.dim(at + 2) - &given).maximum(given) } else { given }
    });
    let pads = before.iter().map(Dim::from).chain(after).collect();
    SumPool { sizes, strides, dilations, pads }
}

/// Crops what generous padding has added to a pooled tensor.
fn cropped<'g>(c: &AtenCall<'_, 'g>, y: Val<'g>, rank: usize) -> Val<'g> {
    let crop = |y: Val<'g>, (at, size): (usize, &Dim)| {
        if c.hint(&y.dim(at + 2)) > c.hint(size) { y.slice(at + 2, 0, size) } else { y }
    };
    extents(c, rank).iter().enumerate().fold(y, crop)
}

/// The row-major position of each element within its channel.
fn spatial_positions(x: Val<'_>) -> Val<'_> {
    let spatial = &x.shape()[2..];
    x.builder().iota(DType::I64, spatial.iter().product::<Dim>()).reshape(spatial).broadcast(&x.shape())
}

fn max_pool<'g>(c: &AtenCall<'_, 'g>, rank: usize) -> Val<'g> {
    let x = batched(c, rank);
    let SumPool { sizes, strides, dilations, pads } = windows(c, x, rank);
    let pool = MaxPool { sizes, strides, dilations, pads };
    let positions = (c.results.len() > 1).then(|| {
        let positions = pool.flat_patches(spatial_positions(x), 0.into());
        pool.choices(x).select(positions, 0).amax([-2], false).move_axis(-1, 1)
    });
    let results = [x.apply(pool)].into_iter().chain(positions);
    c.b.tuple(&results.map(|y| cropped(c, y, rank)).collect::<Vec<_>>())
}

fn average_pool<'g>(c: &AtenCall<'_, 'g>, rank: usize) -> Val<'g> {
    let x = batched(c, rank);
    let pool = windows(c, x, rank);
    if c.has("divisor_override") {
        return cropped(c, x.apply(pool), rank) / c.number("divisor_override");
    }
    // What `ceil_mode` adds never counts.
    let counted = if c.flag("count_include_pad") { [&pool.pads[..rank]; 2].concat() } else { Vec::new() };
    cropped(c, x.average_pool(pool, &counted), rank)
}

/// Replaces an axis by one for `size` windows and one for their elements. The mask has those that a window holds,
/// which come first.
fn adaptive_windows<'g>(x: Val<'g>, axis: usize, size: &Dim) -> (Val<'g>, Val<'g>) {
    let (b, extent, width) = (x.builder(), x.dim(axis), x.dim(axis) / size);
    let along = |holds: Val<'g>| holds.reshape_axes(2..2, &vec![Dim::ONE; x.rank() - axis - 1]);
    if &width * size == extent {
        let shape = [size.clone(), width];
        return (x.reshape_axes(axis..axis + 1, &shape), along(b.full(DType::Bool, &shape, true)));
    }
    let (window, taps) = (b.iota(DType::I64, size).unsqueeze(1), b.iota(DType::I64, width + 2));
    let [extent, size] = [&extent, size].map(|dim| b.size(DType::I64, dim));
    let positions = window * extent / size + taps;
    (x.gather_clamped(positions, axis), along((positions * size).less((window + 1) * extent)))
}

fn adaptive_average<'g>(c: &AtenCall<'_, 'g>, rank: usize) -> Val<'g> {
    let x = batched(c, rank);
    if extents(c, rank).iter().all(|size| *size == 1) {
        return x.mean(2..x.rank(), true);
    }
    let pooled = extents(c, rank).iter().zip(1..).fold(x.move_axis(1, -1), |x, (size, axis): (_, usize)| {
        let (windows, holds) = adaptive_windows(x, axis, size);
        holds.select(windows, 0).sum([axis + 1], false) / holds.cast(x.dtype()).sum([1], false)
    });
    pooled.move_axis(-1, 1)
}

/// One axis at a time from the last, so that the first of equal elements wins.
fn adaptive_max<'g>(c: &AtenCall<'_, 'g>, rank: usize) -> Val<'g> {
    let x = batched(c, rank);
    let both = [x, spatial_positions(x)].map(|x| x.move_axis(1, -1));
    let pooled = extents(c, rank).iter().enumerate().rev().fold(both, |both, (at, size)| {
        let [(values, holds), (positions, _)] = both.map(|x| adaptive_windows(x, at + 1, size));
        let candidates = holds.select(values, f64::NEG_INFINITY);
        let first = candidates.argmax(at + 2, true).cast(DType::I32);
        let is_chosen = candidates.coordinates(at + 2, DType::I32).equal(first);
        [values, positions].map(|x| is_chosen.select(x, 0).sum([at + 2], false))
    });
    c.b.tuple(&pooled.map(|x| x.move_axis(-1, 1)))
}
