//! Chains of operators that only rearrange elements.

use anfora_ir::{Dim, Op, Val, ops};
use anfora_rewrite::{Rule, Site};

use super::operand_of;

pub fn rules() -> Vec<Rule> {
    vec![
        // The driver refuses these unless the type stays the same.
        Rule::visitor("drop_idle_view", &["reshape", "broadcast", "sum_to", "cast"], |site| {
            Some(site.inputs[0])
        }),
        Rule::visitor("drop_adaptable", &["adaptable"], |site| Some(site.inputs[0])),
        Rule::visitor("drop_whole_slice", &["slice", "unslice"], |site| match site.op {
            Op::Slice(ops::Slice { step: 1, start, .. })
            | Op::Unslice(ops::Unslice { step: 1, start, .. }) => (*start == 0).then_some(site.inputs[0]),
            _ => None,
        }),
        Rule::visitor("decide_sum_to", &["sum_to"], |site| site.op.expand(site.b, site.inputs)),
        Rule::visitor("merge_reshapes", &["reshape"], |site| {
            Some(operand_of("reshape", site.inputs[0])?.reshape(&site.root.shape()))
        }),
        Rule::visitor("merge_transposes", &["transpose"], |site| {
            match (site.op, &site.inputs[0].data().op) {
                (Op::Transpose(outer), Op::Transpose(inner)) => Some(
                    site.inputs[0].input(0).transpose(outer.axes.iter().map(|axis| inner.axes[axis.index()])),
                ),
                _ => None,
            }
        }),
        // PyTorch's exporter transposes a batch of matrices so.
        Rule::visitor("transpose_of_flat_batch", &["reshape"], |site| {
            let Op::Transpose(transpose) = site.inputs[0].data().op.clone() else { return None };
            let flat = site.inputs[0].input(0);
            let x = operand_of("reshape", flat).filter(|x| x.rank() > 2)?;
            let is_swap = transpose.axes.iter().map(|axis| axis.index()).eq([0, 2, 1]);
            (is_swap && flat.shape()[1..] == x.shape()[x.rank() - 2..] && x.t().ty() == site.root.ty())
                .then(|| x.t())
        }),
        Rule::visitor("transpose_of_unit_axes", &["transpose"], |site| {
            let (Op::Transpose(transpose), shape) = (site.op, site.inputs[0].shape()) else { return None };
            let keeps_order = transpose.axes.iter().filter(|axis| shape[axis.index()] != 1).is_sorted();
            keeps_order.then(|| site.inputs[0].reshape(&site.root.shape()))
        }),
        Rule::visitor("merge_broadcasts", &["broadcast"], |site| {
            Some(unbroadcast(site.inputs[0])?.broadcast(&site.root.shape()))
        }),
        Rule::visitor("merge_slices", &["slice"], merge_slices),
        Rule::visitor("slice_of_concat", &["slice"], slice_of_concat),
        Rule::visitor("merge_concats", &["concat"], merge_concats),
        Rule::visitor("gather_one", &["gather"], |site| {
            let (Op::Gather(gather), &[x, index]) = (site.op, site.inputs) else { return None };
            let position = index.as_uniform().filter(|_| index.tensor_type().count() == 1)?.as_i64();
            // With a symbolic extent the check moves to where sizes are bound.
            let fits = position >= 0 && (Dim::from(position) + 1).may_fit(&x.dim(gather.axis));
            let is_safe = !gather.clamp || x.dim(gather.axis).known().is_some();
            (fits && is_safe).then(|| x.slice(gather.axis, position, 1).reshape(&site.root.shape()))
        }),
        Rule::visitor("reduce_unit_axes", &["sum", "prod", "amax", "amin", "mean"], |site| {
            let (Op::Reduce(ops::Reduce { axes, .. }) | Op::Mean(ops::Mean { axes, .. })) = site.op else {
                return None;
            };
            let shape = site.inputs[0].ty().as_tensor().ok()?.shape.clone();
            axes.as_ref()?
                .iter()
                .all(|axis| shape[axis.index()] == 1)
                .then(|| site.inputs[0].reshape(&site.root.shape()))
        }),
        Rule::visitor("keep_reduced_axes", &["reshape"], keep_reduced_axes),
        Rule::visitor("merge_casts", &["cast"], |site| {
            let (x, middle, to) =
                (operand_of("cast", site.inputs[0])?, site.inputs[0].dtype(), site.root.dtype());
            // An integer wraps where a float saturates.
            let keeps_kind = x.dtype().is_float() == middle.is_float() || to.is_float() || to == x.dtype();
            (middle.holds_every_value_of(x.dtype()) && keeps_kind).then(|| x.cast(to))
        }),
    ]
}

/// A smaller value that broadcasts to `value`.
pub fn unbroadcast(value: Val<'_>) -> Option<Val<'_>> {
    let module = value.builder().module();
    let data = &module[value.node()];
    let inner = value.builder().val(*data.inputs.first()?);
    match &data.op {
        Op::Broadcast(_) => Some(inner),
        Op::Reshape(reshape) => {
            let added = reshape.shape.strip_suffix(&inner.shape()[..])?;
            added.iter().all(|dim| *dim == 1).then_some(inner)
        }
        _ => None,
    }
}

fn merge_slices<'g>(site: &Site<'_, 'g>) -> Option<Val<'g>> {
    let (Op::Slice(outer), x) = (site.op, site.inputs[0]) else { return None };
    match &x.data().op {
        // Until its size is known, the inner one may be what shows the outer one to be out of range.
        Op::Slice(inner) if inner.axis == outer.axis && inner.size.known().is_some() => {
            let (start, step) =
                (&inner.start + &outer.start * inner.step, inner.step.checked_mul(outer.step)?);
            Some(x.input(0).apply(ops::Slice { start, step, ..outer.clone() }))
        }
        Op::Unslice(inner)
            if (inner.axis, &inner.start, inner.step) == (outer.axis, &outer.start, outer.step) =>
        {
            Some(x.input(0))
        }
        _ => None,
    }
}

/// A slice that lies within one part of a concatenation is a slice of that part.
fn slice_of_concat<'g>(site: &Site<'_, 'g>) -> Option<Val<'g>> {
    let (Op::Slice(slice), Op::Concat(concat)) = (site.op, &site.inputs[0].data().op) else { return None };
    if slice.axis != concat.axis || slice.step != 1 {
        return None;
    }
    let mut start = slice.start.clone();
    for part in site.inputs[0].inputs() {
        let extent = part.dim(slice.axis);
        if start.is_never_negative() && (&extent - &start - &slice.size).is_never_negative() {
            return Some(part.slice(slice.axis, start, &slice.size));
        }
        start = start - extent;
    }
    None
}

/// Opens nested concatenations, drops empty parts, and joins neighbouring slices of one tensor.
fn merge_concats<'g>(site: &Site<'_, 'g>) -> Option<Val<'g>> {
    let &Op::Concat(ops::Concat { axis }) = site.op else { return None };
    let mut parts: Vec<Val<'g>> = Vec::new();
    for &part in site.inputs.iter().filter(|part| part.dim(axis) != 0) {
        let last = parts.last().map(|last| last.data());
        match (last.as_ref().map(|last| (&last.op, &last.inputs)), &part.data().op) {
            (_, Op::Concat(inner)) if inner.axis == axis && !site.is_shared(part) => {
                parts.extend(part.inputs())
            }
            (Some((Op::Slice(a), source)), Op::Slice(b))
                if (a.axis, a.step, b.axis, b.step) == (axis, 1, axis, 1)
                    && source[0] == part.input(0).node()
                    && &a.start + &a.size == b.start =>
            {
                parts.pop();
                parts.push(part.input(0).slice(axis, &a.start, &a.size + &b.size));
            }
            _ => parts.push(part),
        }
    }
    (!parts.is_empty() && (parts != site.inputs || parts.len() == 1)).then(|| site.b.concat(&parts, axis))
}

fn keep_reduced_axes<'g>(site: &Site<'_, 'g>) -> Option<Val<'g>> {
    let reduced = site.inputs[0];
    let mut op = Some(&reduced.data().op).filter(|op| matches!(op, Op::Reduce(_) | Op::Mean(_)))?.clone();
    let (Op::Reduce(ops::Reduce { axes, keep, .. }) | Op::Mean(ops::Mean { axes, keep })) = &mut op else {
        return None;
    };
    let mut shape = reduced.input(0).shape().to_vec();
    axes.as_ref()?.iter().for_each(|axis| shape[axis.index()] = Dim::ONE);
    let is_worth_it = !std::mem::replace(keep, true) && !site.is_shared(reduced);
    (is_worth_it && *site.root.shape() == shape).then(|| reduced.input(0).apply(op))
}
