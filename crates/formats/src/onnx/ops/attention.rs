//! Attention, and the rotation of its queries and keys.

use anfora_ir::{Axis, DType, Dim, Real, Val, ops};

use super::{OnnxCall, OnnxTable};
use crate::error::Fallible;

pub const TABLE: OnnxTable = &[("Attention", attention), ("RotaryEmbedding", rotate)];

/// `[batch, heads, length, width]`, from that or from `[batch, length, heads · width]`.
fn split_heads<'g>(n: &OnnxCall<'_, 'g>, x: Val<'g>, count: &'static str) -> Fallible<Val<'g>> {
    n.ignore(&[count]);
    if x.rank() != 3 {
        return Ok(x);
    }
    let heads = Dim::from(n.required_int(count)?);
    Ok(x.reshape_axes(2..3, &[heads.clone(), x.dim(2) / heads]).swap_axes(1, 2))
}

fn join_heads<'g>(y: Val<'g>, like: Val<'g>) -> Val<'g> {
    if like.rank() == 3 { y.swap_axes(1, 2).flatten(2..4) } else { y }
}

fn attention<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let query = split_heads(n, n.x()?, "q_num_heads")?;
    let with_past = |at: usize| -> Fallible<_> {
        let new = split_heads(n, n.input(at)?, "kv_num_heads")?;
        Ok(n.optional(at + 3).map_or(new, |past| n.b.concat(&[past, new], 2)))
    };
    let present = [with_past(1)?, with_past(2)?];
    let [key, value] = present.map(|x| {
        let shared = x.tensor_type().replace_axis(1, &[x.dim(1), query.dim(1) / x.dim(1)]);
        if x.dim(1) == query.dim(1) { x } else { x.unsqueeze(2).broadcast(&shared.shape).flatten(1..3) }
    });
    let (scale, cap, shown) =
        (n.float("scale"), n.real("softcap", 0.0), n.int("qk_matmul_output_mode").unwrap_or(0));
    let precision = n.dtype("softmax_precision")?.unwrap_or(query.dtype());
    let is_plain = cap <= 0.0 && !n.wants_output(3) && precision.computed_as() <= query.dtype().computed_as();
    // The IR's own causal mask has no offset.
    let causal = is_plain && n.flag("is_causal", false) && n.optional(4).or(n.optional(6)).is_none();
    let bias = bias(n, query, key, n.flag("is_causal", false) && !causal);
    if is_plain {
        let op = ops::Attention { scale: scale.map(Real), causal, zero_if_masked: true };
        let operands: Vec<_> =
            [query, present[0], present[1].cast(query.dtype())].into_iter().chain(bias).collect();
        let y = ops::with_grouped_heads(&operands, |operands| n.b.apply(op, operands));
        return Ok(n.b.tuple(&[join_heads(y, n.x()?), present[0], present[1]]));
    }
    let scale = scale.map_or(n.b.size(query.dtype(), &query.dim(-1)).rsqrt(), |scale| n.b.literal(scale));
    let scores = query.matmul(key.t()) * scale;
    let capped = if cap > 0.0 { (scores / cap).tanh() * cap } else { scores };
    let masked = bias.map_or(capped, |bias| capped + bias);
    let softmax = ops::Softmax { axis: Axis::LAST, zero_if_masked: true };
    let weights = masked.cast(precision).apply(softmax).cast(query.dtype());
    let shown = *[scores, capped, masked, weights]
        .get(shown as usize)
        .ok_or("`qk_matmul_output_mode` must be 0 to 3")?;
    Ok(n.b.tuple(&[
        join_heads(weights.matmul(value.cast(query.dtype())), n.x()?),
        present[0],
        present[1],
        shown,
    ]))
}

/// What the mask, the lengths and the windows add to the scores.
fn bias<'g>(n: &OnnxCall<'_, 'g>, query: Val<'g>, key: Val<'g>, is_causal: bool) -> Option<Val<'g>> {
    let (b, size) = (n.b, |dim: &Dim| n.b.size(DType::I64, dim));
    let hidden = b.scalar(query.dtype(), f64::NEG_INFINITY);
    let mask = n.optional(3).map(|mask| {
        let added =
            if mask.dtype() == DType::Bool { mask.select(0, hidden) } else { mask.cast(query.dtype()) };
        added.pad(-1, 0, key.dim(2) - mask.dim(-1), hidden)
    });
    let lengths = n.optional(6).map(|lengths| lengths.reshape_axes(1..1, &[Dim::ONE, Dim::ONE, Dim::ONE]));
    let past = size(&n.optional(4).map_or(Dim::ZERO, |past| past.dim(2)));
    let offset = lengths.map_or(past, |lengths| lengths - size(&query.dim(2)));
    let keys = b.iota(DType::I64, key.dim(2));
    let ahead = keys - (b.iota(DType::I64, query.dim(2)).unsqueeze(1) + offset);
    let window = |name| n.int(name).filter(|&width| width >= 0);
    let conditions = [
        is_causal.then(|| ahead.at_most(0)),
        window("left_window_size").map(|width| ahead.at_least(-width)),
        window("right_window_size").map(|width| ahead.at_most(width)),
        lengths.map(|lengths| keys.less(lengths)),
    ];
    let visible = conditions.into_iter().flatten().reduce(|all, condition| all & condition);
    mask.into_iter()
        .chain(visible.map(|visible| visible.select(0, hidden)))
        .reduce(|total, part| total + part)
}

fn rotate<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let x = split_heads(n, n.x()?, "num_heads")?;
    let width = n.int("rotary_embedding_dim").filter(|&width| width != 0).map_or(x.dim(3), Dim::from);
    let table =
        |at| n.input(at).map(|table| n.optional(3).map_or(table, |ids| table.gather(ids, 0)).unsqueeze(1));
    let (cos, sin, half) = (table(1)?, table(2)?, &width / 2);
    let (pairs, axis) =
        if n.flag("interleaved", false) { ([half, 2.into()], 4) } else { ([2.into(), half], 3) };
    let pairs = x.slice(3, 0, &width).reshape_axes(3..4, &pairs);
    let (real, imaginary) = (pairs.index(axis, 0), pairs.index(axis, 1));
    let turned = n.b.stack(&[real * cos - imaginary * sin, real * sin + imaginary * cos], axis).flatten(3..5);
    let rest = (width != x.dim(3)).then(|| x.slice(3, &width, x.dim(3) - &width));
    Ok(join_heads(n.b.concat(&[turned].into_iter().chain(rest).collect::<Vec<_>>(), 3), n.x()?))
}
