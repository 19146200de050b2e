//! Convolution and pooling.

use anfora_ir::{DType, Dim, Val, ops};

use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};
use crate::lower;
use crate::onnx::call::{missing, unsupported};

pub const TABLE: OnnxTable = &[
    ("AveragePool", |n| {
        let (x, stated) = (n.x()?, windows(n, n.x()?, None)?);
        let counted = if n.flag("count_include_pad", false) { stated.pads.clone() } else { Vec::new() };
        Ok(x.average_pool(rounded(n, x, stated), &counted))
    }),
    ("CausalConvWithState", causal_convolution),
    ("Col2Im", add_blocks),
    ("Conv", |n| Ok(biased(n, convolve(n, n.x()?, n.input(1)?)?))),
    ("ConvTranspose", transposed_convolution),
    ("GlobalAveragePool", |n| n.x().map(|x| x.mean(2..x.rank(), true))),
    ("GlobalLpPool", |n| n.x().map(|x| norm(n, x, |powers| powers.sum(2..x.rank(), true)))),
    ("GlobalMaxPool", |n| n.x().map(|x| x.amax(2..x.rank(), true))),
    ("LpPool", |n| {
        let (x, stated) = (n.x()?, windows(n, n.x()?, None)?);
        Ok(norm(n, x, |powers| powers.apply(rounded(n, x, stated))))
    }),
    ("LRN", |n| {
        let (x, size) = (n.x()?, positive(n.required_int("size")?)?);
        let padded = x.square().pad(1, (size - 1) / 2, size / 2, 0);
        let energy =
            padded.apply(ops::Windows { axis: 1.into(), size, stride: 1, dilation: 1 }).mean([2], false);
        Ok(x / (energy * n.real("alpha", 1e-4) + n.real("bias", 1.0)).pow(n.real("beta", 0.75)))
    }),
    ("MaxPool", max_pool),
    ("MaxUnpool", unpool),
];

pub fn positive(value: i64) -> Fallible<usize> {
    ensure!((1..=i64::from(i32::MAX)).contains(&value), "{value} cannot be a size, a stride or a count");
    Ok(value as usize)
}

fn groups(n: &OnnxCall<'_, '_>) -> Fallible<usize> {
    positive(n.int("group").unwrap_or(1))
}

pub fn convolve<'g>(n: &OnnxCall<'_, 'g>, x: Val<'g>, weight: Val<'g>) -> Fallible<Val<'g>> {
    let ops::SumPool { strides, dilations, pads, .. } = windows(n, x, Some(weight))?;
    Ok(n.b.apply(ops::Conv { strides, dilations, pads, groups: groups(n)? }, &[x, weight]))
}

fn biased<'g>(n: &OnnxCall<'_, 'g>, y: Val<'g>) -> Val<'g> {
    n.optional(2).map_or(y, |bias| n.rounded(y) + bias.per_channel(y))
}

fn norm<'g>(n: &OnnxCall<'_, 'g>, x: Val<'g>, sum: impl FnOnce(Val<'g>) -> Val<'g>) -> Val<'g> {
    let p = n.int("p").unwrap_or(2) as f64;
    sum(x.abs().pow(p)).pow(1.0 / p)
}

fn spans(windows: &ops::SumPool) -> Vec<usize> {
    windows.sizes.iter().zip(&windows.dilations).map(|(size, dilation)| (size - 1) * dilation + 1).collect()
}

/// The windows of a convolution or a pool. Where `SAME` leaves two elements over, ONNX Runtime may shift them.
fn windows<'g>(n: &OnnxCall<'_, 'g>, x: Val<'g>, weight: Option<Val<'g>>) -> Fallible<ops::SumPool> {
    let windows = stated_windows(n, x, weight)?;
    let leaves_two = |(at, (span, &stride)): (usize, (usize, &usize))| {
        x.dim(at + 2).size().map_or(stride, |extent| extent.saturating_sub(1) % stride + 1) >= span + 2
    };
    let skips = spans(&windows).into_iter().zip(&windows.strides).enumerate().any(leaves_two);
    ensure!(
        !(skips && n.text("auto_pad", "").starts_with("SAME")),
        "runtimes disagree on `auto_pad` where the stride is so much larger than the kernel: state `pads`"
    );
    Ok(windows)
}

/// The windows that a node's attributes describe, with every list at its full length.
fn stated_windows<'g>(n: &OnnxCall<'_, 'g>, x: Val<'g>, weight: Option<Val<'g>>) -> Fallible<ops::SumPool> {
    let of_weight = || weight?.shape().iter().skip(2).map(Dim::known).collect::<Option<Vec<_>>>();
    let sizes =
        n.ints("kernel_shape").map(Vec::from).or_else(of_weight).ok_or_else(|| missing("kernel_shape"))?;
    ensure!(
        x.rank() == sizes.len() + 2,
        "its input must have {} spatial axes, but is {}",
        sizes.len(),
        x.ty()
    );
    windows_of_sizes(n, x, sizes)
}

fn windows_of_sizes<'g>(n: &OnnxCall<'_, 'g>, x: Val<'g>, sizes: Vec<i64>) -> Fallible<ops::SumPool> {
    let rank = sizes.len();
    let list = |name, length: usize, default: i64| {
        let values = n.ints(name).map_or(vec![default; length], Vec::from);
        ensure!(values.len() == length, "`{name}` must have {length} entries");
        Ok(values)
    };
    let all_positive = |values: Vec<i64>| values.into_iter().map(positive).collect::<Fallible<Vec<_>>>();
    let mut windows = ops::SumPool {
        sizes: all_positive(sizes)?,
        strides: all_positive(list("strides", rank, 1)?)?,
        dilations: all_positive(list("dilations", rank, 1)?)?,
        pads: list("pads", 2 * rank, 0)?.into_iter().map(Dim::from).collect(),
    };
    match n.text("auto_pad", "NOTSET") {
        "NOTSET" | "VALID" => {}
        mode @ ("SAME_UPPER" | "SAME_LOWER") => {
            windows.pads = lower::same_pads(x, &spans(&windows), &windows.strides, mode == "SAME_LOWER");
        }
        other => return Err(unsupported("auto_pad", other)),
    }
    Ok(windows)
}

/// With `ceil_mode`, a last window may hang over the end, as long as it does not start in the padding.
fn rounded<'g>(n: &OnnxCall<'_, 'g>, x: Val<'g>, mut windows: ops::SumPool) -> ops::SumPool {
    if n.flag("ceil_mode", false) && n.text("auto_pad", "NOTSET") == "NOTSET" {
        let rank = windows.sizes.len();
        for (at, span) in spans(&windows).into_iter().enumerate() {
            let (stride, filled) = (windows.strides[at], x.dim(at + 2) + &windows.pads[at]);
            let padded = &filled + &windows.pads[rank + at];
            let last = ((&padded - span + (stride - 1)) / stride).minimum((filled - 1) / stride);
            windows.pads[rank + at] = &windows.pads[rank + at] + (last * stride + span - padded).maximum(0);
        }
    }
    windows
}

/// The second output is where each largest element lies in the flattened input.
fn max_pool<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, is_column_major) = (n.x()?, n.flag("storage_order", false));
    let ops::SumPool { sizes, strides, dilations, pads } = rounded(n, x, windows(n, x, None)?);
    let mut results = Vec::new();
    if n.wants_output(1) {
        let spatial = (2..x.rank()).map(|axis| if is_column_major { x.rank() + 1 - axis } else { axis });
        let positions = (0..2).chain(spatial).fold(n.b.scalar(DType::I64, 0), |outer, axis| {
            outer * n.b.size(DType::I64, &x.dim(axis)) + x.coordinates(axis, DType::I64)
        });
        let sliding = ops::Sliding { sizes: &sizes, strides: &strides, dilations: &dilations, pads: &pads };
        let offsets = sizes.len() + 1..2 * sizes.len() + 1;
        let patches = |x: Val<'g>, border| sliding.patches(x, border).flatten(offsets.clone());
        let best = patches(x, f64::NEG_INFINITY.into()).argmax(-2, true);
        let positions = patches(positions.broadcast(&x.shape()), (-1).into());
        results.push(positions.gather_elements(best, -2).squeeze(-2).move_axis(-1, 1));
    }
    results.insert(0, x.apply(ops::MaxPool { sizes, strides, dilations, pads }));
    Ok(n.b.tuple(&results))
}

fn unpool<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, stated) = (n.x()?, windows(n, n.x()?, None)?);
    let (spans, pads, rank) = (spans(&stated), &stated.pads, stated.sizes.len());
    let extent =
        |at: usize| (x.dim(at + 2) - 1) * stated.strides[at] + spans[at] - &pads[at] - &pads[rank + at];
    let shape: Vec<_> = [x.dim(0), x.dim(1)].into_iter().chain((0..rank).map(extent)).collect();
    ensure!(
        n.given(2, OnnxCall::sizes)?.is_none_or(|given| given == shape),
        "runtimes disagree on an `output_shape` that the windows do not give"
    );
    let [indices, values] = [n.input(1)?, x].map(|x| x.flatten(0..x.rank()));
    let zeros = n.b.full(x.dtype(), &[shape.iter().product()], 0);
    Ok(zeros.scatter_elements(indices, values, 0, ops::Combine::Overwrite).reshape(&shape))
}

/// Adds each column of `[batch, channel · block, position]` to the image at its position.
fn add_blocks<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, extents) = (n.x()?, n.sizes(1)?);
    let stated = windows_of_sizes(n, x, n.integers(2)?)?;
    let (rank, spans) = (stated.sizes.len(), spans(&stated));
    ensure!(
        extents.len() == rank && x.rank() == 3,
        "{} does not hold blocks of an image {extents:?}",
        x.ty()
    );
    let padded = |at: usize| &extents[at] + &stated.pads[at] + &stated.pads[rank + at];
    let block: Vec<_> = stated.sizes.iter().map(Dim::from).collect();
    let positions: Vec<_> = (0..rank).map(|at| (padded(at) - spans[at]) / stated.strides[at] + 1).collect();
    let channels = x.dim(1) / block.iter().product::<Dim>();
    let pairs = (2..rank + 2).flat_map(|axis| [axis + rank, axis]);
    let blocks =
        x.reshape_axes(1..3, &[vec![channels], block, positions].concat()).transpose((0..2).chain(pairs));
    Ok((0..rank).fold(blocks, |x, at| {
        let (stride, dilation) = (stated.strides[at], stated.dilations[at]);
        let folded = x.apply(ops::Fold { axis: (at + 2).into(), extent: padded(at), stride, dilation });
        folded.slice(at + 2, &stated.pads[at], &extents[at])
    }))
}

/// A depthwise convolution over the past alone. It also gives the inputs that the next call needs.
fn causal_convolution<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, weight, dilation) = (n.x()?, n.input(1)?, positive(n.int("dilation").unwrap_or(1))?);
    let memory = (weight.dim(2) - 1) * dilation;
    let all = n.optional(3).map_or(x.pad(2, &memory, 0, 0), |past| n.b.concat(&[past, x], 2));
    let groups = weight.dim(0).size().ok_or("the number of channels must be fixed")?;
    let op = ops::Conv { strides: Vec::new(), dilations: vec![dilation], pads: Vec::new(), groups };
    let y = biased(n, if x.dim(2) == 0 { x } else { n.b.apply(op, &[all, weight]) });
    let y = match n.text("activation", "none") {
        "none" => y,
        "silu" | "swish" => y.apply(ops::Silu {}),
        other => return Err(unsupported("activation", other)),
    };
    Ok(n.b.tuple(&[y, all.slice(2, x.dim(2), memory)]))
}

fn transposed_convolution<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, weight) = (n.x()?, n.input(1)?);
    let stated = stated_windows(n, x, Some(weight))?;
    let (spans, extra, mode) =
        (spans(&stated), n.ints("output_padding").unwrap_or_default(), n.text("auto_pad", ""));
    let ops::SumPool { strides, dilations, mut pads, .. } = stated;
    let rank = spans.len();
    let full = |at: usize| (x.dim(at + 2) - 1) * strides[at] + spans[at] + extra.get(at).unwrap_or(&0);
    let wanted: Option<Vec<_>> = match n.ints("output_shape") {
        Some(shape) => Some(shape[shape.len().saturating_sub(rank)..].iter().map(Dim::from).collect()),
        // As in ONNX Runtime, the result never reaches past the last window.
        None => mode
            .starts_with("SAME")
            .then(|| (0..rank).map(|at| (x.dim(at + 2) * strides[at]).minimum(full(at))).collect()),
    };
    if let Some(extents) = &wanted {
        ensure!(extents.len() == rank, "`output_shape` must have {rank} entries");
        pads = lower::halves((0..rank).map(|at| (full(at) - &extents[at]).maximum(0)), mode != "SAME_UPPER");
    }
    let extents =
        wanted.unwrap_or_else(|| (0..rank).map(|at| full(at) - &pads[at] - &pads[rank + at]).collect());
    let op = ops::ConvTranspose { extents, strides, dilations, pads, groups: groups(n)? };
    Ok(biased(n, n.b.apply(op, &[x, weight])))
}
