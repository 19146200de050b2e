//! Attention through a matrix of state that each token updates.

use anfora_ir::{Dim, Val};

use super::window::positive;
use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};
use crate::onnx::call::unsupported;

pub const TABLE: OnnxTable = &[("LinearAttention", attend)];

fn attend<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    n.ignore(&["chunk_size"]);
    let (is_gated, is_delta) = match n.text("update_rule", "gated_delta") {
        "linear" => (false, false),
        "gated" => (true, false),
        "delta" => (false, true),
        "gated_delta" => (true, true),
        other => return Err(unsupported("update_rule", other)),
    };
    let (query_heads, key_heads) =
        (positive(n.required_int("q_num_heads")?)?, positive(n.required_int("kv_num_heads")?)?);
    let heads = n.int("v_num_heads").filter(|&count| count != 0).map_or(Ok(key_heads), positive)?;
    let (b, dtype, readers) = (n.b, n.x()?.dtype(), heads.max(query_heads));
    ensure!(heads % key_heads == 0 && readers % heads == 0, "its numbers of heads do not divide each other");
    // `[time, batch, head, width, 1]`, with each of `own` heads repeated to make `count`.
    let columns = |at: usize, own: usize, count: usize| -> Fallible<_> {
        let x = n.input(at)?.cast(dtype.computed_as()).swap_axes(0, 1);
        let x = x.reshape_axes(2..3, &[own.into(), Dim::ONE, x.dim(2) / own, Dim::ONE]);
        Ok(x.broadcast(&x.tensor_type().replace_axis(3, &[(count / own).into()]).shape).flatten(2..4))
    };
    let (query, key, value) =
        (columns(0, query_heads, readers)?, columns(1, key_heads, heads)?, columns(2, heads, heads)?);
    let query = query.reshape_axes(2..5, &[heads.into(), (readers / heads).into(), query.dim(3)]);
    let mut sequences = vec![query, key, value];
    if is_gated {
        sequences.push(columns(4, heads, heads)?.exp());
    }
    if is_delta {
        sequences.push(columns(5, if n.input(5)?.dim(2) == 1 { 1 } else { heads }, heads)?);
    }
    let empty = b.full(dtype, &[key.dim(1), heads.into(), key.dim(3), value.dim(3)], 0);
    let past = n.optional(3).unwrap_or(empty);
    let results = b.scan(&[past.cast(key.dtype())], &sequences, key.dim(0), false, |state, items| {
        let kept = if is_gated { state[0] * items[3] } else { state[0] };
        let (key, value, rate) = (items[1], items[2].t(), items[items.len() - 1]);
        let next = kept + key * if is_delta { rate * (value - key.t().matmul(kept)) } else { value };
        [next, items[0].matmul(next)].into_iter().chain(n.wants_output(2).then_some(next)).collect()
    });
    let scale = n.float("scale").filter(|&scale| scale != 0.0);
    let scale = scale.map_or(b.size(key.dtype(), &key.dim(3)).rsqrt(), |scale| b.literal(scale));
    let output = (results[1] * scale).flatten(2..5).swap_axes(0, 1).cast(dtype);
    let states = [results[0]].into_iter().chain(results.get(2).map(|all| all.swap_axes(0, 1)));
    Ok(b.tuple(&[output].into_iter().chain(states.map(|state| state.cast(past.dtype()))).collect::<Vec<_>>()))
}
