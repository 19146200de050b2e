//! Moves a slice ahead of the work that it discards, so that a classifier which reads one position of
//! its last layer computes that position alone, and so does its gradient.
//!
//! Legal where the sliced axis is one along which the operator works position by position. Done only
//! where nothing else wants the whole value, and the slice may be half of it or less.

use anfora_ir::{Dim, Op, Val, ops};
use anfora_rewrite::{Rule, Site};

pub fn rules() -> Vec<Rule> {
    vec![Rule::visitor("push_slice", &["slice"], push)]
}

fn push<'g>(site: &Site<'_, 'g>) -> Option<Val<'g>> {
    let (Op::Slice(slice), whole) = (site.op, site.inputs[0]) else { return None };
    let (data, inputs, axis, extent) =
        (whole.data(), whole.inputs(), slice.axis.index(), whole.dim(slice.axis));
    if site.is_shared(whole) || !(&slice.size * 2).may_fit(&extent) {
        return None;
    }
    let along = |x: Val<'g>, axis: usize| x.apply(ops::Slice { axis: axis.into(), ..slice.clone() });
    let from_end = whole.rank() - axis;
    // An operand whose axes line up with the result's from the end, and may broadcast.
    let aligned = |x: Val<'g>| match x.rank().checked_sub(from_end) {
        Some(own) if x.dim(own) == extent => Some(along(x, own)),
        Some(own) => (x.dim(own) == 1).then_some(x),
        None => Some(x),
    };
    let operands = match &data.op {
        Op::Unary(_)
        | Op::Binary(_)
        | Op::Select(_)
        | Op::Cast(_)
        | Op::Relu(_)
        | Op::Sigmoid(_)
        | Op::Silu(_)
        | Op::Gelu(_) => inputs.iter().map(|&x| aligned(x)).collect::<Option<_>>()?,
        Op::MatMul(_) | Op::Linear(_)
            if from_end > 1 && inputs[1].rank() == 2 && inputs.get(2).is_none_or(|bias| bias.rank() < 2) =>
        {
            [&[along(inputs[0], axis)], &inputs[1..]].concat()
        }
        Op::Attention(attention) if from_end == 2 && !attention.causal => {
            let mask = inputs.get(3).map_or(Some(None), |&mask| aligned(mask).map(Some))?;
            [aligned(inputs[0])?, inputs[1], inputs[2]].into_iter().chain(mask).collect()
        }
        Op::RmsNorm(norm) if axis < norm.axis.index() => vec![along(inputs[0], axis)],
        Op::Transpose(transpose) => vec![along(inputs[0], transpose.axes[axis].index())],
        Op::Reshape(_) => {
            let (before, shape) = (whole.shape()[..axis].iter().product::<Dim>(), inputs[0].shape());
            let own = (0..shape.len())
                .find(|&own| shape[own] == extent && shape[..own].iter().product::<Dim>() == before)?;
            return Some(along(inputs[0], own).reshape(&site.root.shape()));
        }
        // The mask depends on positions in the whole, so it is drawn whole.
        Op::Dropout(_) if inputs[0].as_uniform().is_none() => {
            let mask = site.b.apply(data.op.clone(), &[inputs[0].full_like(1), inputs[1]]);
            return Some(along(inputs[0], axis) * along(mask, axis));
        }
        Op::Get(ops::Get { index: 0 }) if !site.is_shared(inputs[0]) => {
            let (norm, mut operands) = (inputs[0].data(), inputs[0].inputs());
            let Op::LayerNorm(ops::LayerNorm { axis: first, parameter_axis, .. }) = norm.op else {
                return None;
            };
            (axis < first.min(parameter_axis).index()).then(|| operands[0] = along(operands[0], axis))?;
            return Some(site.b.apply(norm.op.clone(), &operands).get(0));
        }
        _ => return None,
    };
    Some(site.b.with_origin(data.origin.clone(), || site.b.apply(data.op.clone(), &operands)))
}
