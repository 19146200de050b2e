//! Convolution and pooling.

use anfora_ir::{Dim, Val, ops};

use super::{Call, Table};
use crate::error::{Outcome, ensure};
use crate::lower;
use crate::onnx::call::{missing, unsupported};

pub const TABLE: Table = &[
    ("AveragePool", |n| {
        let (x, stated) = (n.x()?, windows(n, n.x()?, None)?);
        let counted = if n.flag("count_include_pad", false) { stated.pads.clone() } else { Vec::new() };
        Ok(x.average_pool(rounded(n, x, stated), &counted))
    }),
    ("CausalConvWithState", causal_convolution),
    ("Conv", |n| {
        let (x, weight) = (n.x()?, n.input(1)?);
        let ops::SumPool { strides, dilations, pads, .. } = windows(n, x, Some(weight))?;
        Ok(biased(n, n.b.apply(ops::Conv { strides, dilations, pads, groups: groups(n)? }, &[x, weight])))
    }),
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
    ("MaxPool", |n| {
        n.ignore(&["storage_order"]);
        let ops::SumPool { sizes, strides, dilations, pads } = rounded(n, n.x()?, windows(n, n.x()?, None)?);
        Ok(n.x()?.apply(ops::MaxPool { sizes, strides, dilations, pads }))
    }),
];

fn positive(value: i64) -> Outcome<usize> {
    ensure!((1..=i64::from(i32::MAX)).contains(&value), "{value} cannot be a size, a stride or a count");
    Ok(value as usize)
}

fn groups(n: &Call<'_, '_>) -> Outcome<usize> {
    positive(n.int("group").unwrap_or(1))
}

fn biased<'g>(n: &Call<'_, 'g>, y: Val<'g>) -> Val<'g> {
    n.optional(2).map_or(y, |bias| y + bias.per_channel(y))
}

fn norm<'g>(n: &Call<'_, 'g>, x: Val<'g>, sum: impl FnOnce(Val<'g>) -> Val<'g>) -> Val<'g> {
    let p = n.int("p").unwrap_or(2) as f64;
    sum(x.abs().pow(p)).pow(1.0 / p)
}

fn spans(windows: &ops::SumPool) -> Vec<usize> {
    windows.sizes.iter().zip(&windows.dilations).map(|(size, dilation)| (size - 1) * dilation + 1).collect()
}

/// The windows that a node's attributes describe, with every list at its full length.
fn windows<'g>(n: &Call<'_, 'g>, x: Val<'g>, weight: Option<Val<'g>>) -> Outcome<ops::SumPool> {
    let of_weight = || weight?.shape().iter().skip(2).map(Dim::known).collect::<Option<Vec<_>>>();
    let sizes =
        n.ints("kernel_shape").map(Vec::from).or_else(of_weight).ok_or_else(|| missing("kernel_shape"))?;
    let rank = sizes.len();
    ensure!(x.rank() == rank + 2, "its input must have {rank} spatial axes, but is {}", x.ty());
    let list = |name, length: usize, default: i64| {
        let values = n.ints(name).map_or(vec![default; length], Vec::from);
        ensure!(values.len() == length, "`{name}` must have {length} entries");
        Ok(values)
    };
    let all_positive = |values: Vec<i64>| values.into_iter().map(positive).collect::<Outcome<Vec<_>>>();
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
fn rounded<'g>(n: &Call<'_, 'g>, x: Val<'g>, mut windows: ops::SumPool) -> ops::SumPool {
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

/// A depthwise convolution over the past alone. It also gives the inputs that the next call needs.
fn causal_convolution<'g>(n: &Call<'_, 'g>) -> Outcome<Val<'g>> {
    let (x, weight, dilation) = (n.x()?, n.input(1)?, positive(n.int("dilation").unwrap_or(1))?);
    let memory = (weight.dim(2) - 1) * dilation;
    let all = n.optional(3).map_or(x.pad(2, &memory, 0, 0), |past| n.b.concat(&[past, x], 2));
    let groups = weight.dim(0).size().ok_or("the number of channels must be fixed")?;
    let op = ops::Conv { strides: Vec::new(), dilations: vec![dilation], pads: Vec::new(), groups };
    let y = if x.dim(2) == 0 { x } else { biased(n, n.b.apply(op, &[all, weight])) };
    let y = match n.text("activation", "none") {
        "none" => y,
        "silu" | "swish" => y.apply(ops::Silu {}),
        other => return Err(unsupported("activation", other)),
    };
    Ok(n.b.tuple(&[y, all.slice(2, x.dim(2), memory)]))
}

fn transposed_convolution<'g>(n: &Call<'_, 'g>) -> Outcome<Val<'g>> {
    let (x, weight) = (n.x()?, n.input(1)?);
    let stated = windows(n, x, Some(weight))?;
    let (spans, extra, mode) =
        (spans(&stated), n.ints("output_padding").unwrap_or_default(), n.text("auto_pad", ""));
    let ops::SumPool { strides, dilations, mut pads, .. } = stated;
    let rank = spans.len();
    let full = |at: usize| (x.dim(at + 2) - 1) * strides[at] + spans[at] + extra.get(at).unwrap_or(&0);
    let wanted: Option<Vec<_>> = match n.ints("output_shape") {
        Some(shape) => Some(shape[shape.len().saturating_sub(rank)..].iter().map(Dim::from).collect()),
        None => mode.starts_with("SAME").then(|| (0..rank).map(|at| x.dim(at + 2) * strides[at]).collect()),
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
