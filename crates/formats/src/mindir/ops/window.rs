//! Convolution and pooling over two spatial axes, and their gradients.

use anfora_ir::{Dim, Val, ops};

use super::layer::channels_first;
use super::{MindirCall, MindirTable, pullback};
use crate::error::{Fallible, ensure};
use crate::lower;
use crate::mindir::call::At;

pub const TABLE: MindirTable = &[
    ("AvgPool", |n| n.x().and_then(|x| Ok(x.average_pool(pool(n, x, 1)?, &[])))),
    ("AvgPoolGrad", |n| {
        let [x, _, dy] = n.inputs()?;
        pool(n, x, 3).map(|pool| pullback(x, dy, |x| x.average_pool(pool, &[])))
    }),
    ("Conv2D", |n| {
        let [x, weight] = n.inputs()?;
        Ok(n.b.apply(convolution(n, x, weight)?, &[x, weight]))
    }),
    ("Conv2DBackpropFilter", |n| {
        let [dy, x] = n.inputs()?;
        let weight = n.b.full(x.dtype(), &n.sizes(2)?, 0);
        convolution(n, x, weight).map(|op| pullback(weight, dy, |weight| n.b.apply(op, &[x, weight])))
    }),
    ("Conv2DBackpropInput Conv2DTranspose", |n| {
        let [dy, weight] = n.inputs()?;
        let x = n.b.full(dy.dtype(), &n.sizes(2)?, 0);
        let ops::Conv { strides, dilations, pads, groups } = convolution(n, x, weight)?;
        let extents = vec![x.dim(2), x.dim(3)];
        Ok(n.b.apply(ops::ConvTranspose { extents, strides, dilations, pads, groups }, &[dy, weight]))
    }),
    ("MaxPool", |n| n.x().and_then(|x| Ok(x.apply(max_pool(n, x, 1)?)))),
    ("MaxPoolGrad", |n| {
        let [x, _, dy] = n.inputs()?;
        max_pool(n, x, 3).map(|op| pullback(x, dy, |x| x.apply(op)))
    }),
];

const PAD_MODES: &[&str] = &["pad", "same", "valid"];

/// A setting for height and width, which may come after two for the batch and the channels.
fn spatial(n: &MindirCall<'_, '_>, at: At) -> Fallible<Vec<usize>> {
    match n.ints(at)?[..] {
        [.., height @ 1..=0xffff, width @ 1..=0xffff] => Ok(vec![height as usize, width as usize]),
        _ => Err(format!("{at} must give a height and a width")),
    }
}

fn convolution<'g>(n: &MindirCall<'_, 'g>, x: Val<'g>, weight: Val<'g>) -> Fallible<ops::Conv> {
    channels_first(n, "format".into())?;
    let (strides, dilations) = (spatial(n, "stride".into())?, spatial(n, "dilation".into())?);
    let pads = match n.choice("pad_mode", PAD_MODES)? {
        "valid" => Vec::new(),
        "same" => {
            let span = |at: usize| {
                weight.dim(at + 2).size().unwrap_or(1).saturating_sub(1).saturating_mul(dilations[at]) + 1
            };
            lower::same_pads(x, &[span(0), span(1)], &strides, false)
        }
        _ => match &n.sizes("pad")?[..] {
            [top, bottom, left, right] => [top, left, bottom, right].map(Dim::clone).into(),
            _ => return Err("`pad` must have four entries".into()),
        },
    };
    Ok(ops::Conv { strides, dilations, pads, groups: n.int("group")? as usize })
}

/// The settings are attributes, or the operands from `first` on.
fn pool<'g>(n: &MindirCall<'_, 'g>, x: Val<'g>, first: usize) -> Fallible<ops::SumPool> {
    let (sizes, strides) =
        (spatial(n, n.either(first, "kernel_size"))?, spatial(n, n.either(first + 1, "strides"))?);
    let mode = n.choice(n.either(first + 2, "pad_mode"), PAD_MODES)?;
    ensure!(mode != "pad", "explicit padding is not supported");
    channels_first(n, n.either(first + 3, "format"))?;
    let pads = if mode == "same" { lower::same_pads(x, &sizes, &strides, false) } else { Vec::new() };
    Ok(ops::SumPool { sizes, strides, dilations: Vec::new(), pads })
}

fn max_pool<'g>(n: &MindirCall<'_, 'g>, x: Val<'g>, first: usize) -> Fallible<ops::MaxPool> {
    let ops::SumPool { sizes, strides, dilations, pads } = pool(n, x, first)?;
    Ok(ops::MaxPool { sizes, strides, dilations, pads })
}
