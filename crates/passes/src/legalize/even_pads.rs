//! A library pads both ends of an axis alike. Padding the rest first keeps a convolution there, with its precision.

use anfora_ir::{Dim, Op, Val, ops};
use anfora_program::Target;

pub fn rewrite<'g>(op: &Op, inputs: &[Val<'g>], target: &Target) -> Option<Val<'g>> {
    let conv = match op {
        Op::ConvGrad(gradient) => gradient.forward(),
        Op::Conv(conv) => conv.clone(),
        _ => return None,
    };
    let (b, x) = (inputs[0].builder(), inputs[0]);
    let pads = conv.pads.iter().map(Dim::size).collect::<Option<Vec<_>>>()?;
    let (before, after) = pads.split_at(pads.len() / 2);
    if before == after || target.conv_layout(x.dtype()).is_none() {
        return None;
    }
    let even: Vec<_> = before.iter().zip(after).map(|(before, after)| *before.min(after)).collect();
    let padded =
        (0..even.len()).fold(x, |x, at| x.pad(2 + at, before[at] - even[at], after[at] - even[at], 0));
    let ops::Conv { strides, dilations, groups, .. } = conv;
    let (pads, operands) =
        (even.repeat(2).iter().map(Dim::from).collect(), [&[padded], &inputs[1..]].concat());
    if let Op::Conv(_) = op {
        return Some(b.apply(ops::Conv { strides, dilations, pads, groups }, &operands));
    }
    let both = b.apply(ops::ConvGrad { strides, dilations, pads, groups }, &operands);
    let dx =
        (0..even.len()).fold(both.get(0), |dx, at| dx.slice(2 + at, before[at] - even[at], x.dim(2 + at)));
    Some(b.tuple(&[dx, both.get(1)]))
}
