//! Branches and loops.

use anfora_ir::{DType, Dim, Val};

use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};
use crate::onnx::proto;

pub const TABLE: OnnxTable = &[("If", branch), ("Loop", repeat), ("Scan", scan)];

fn branch<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (then, otherwise) = (n.subgraph("then_branch")?, n.subgraph("else_branch")?);
    // The branch that known sizes rule out need not even fit them.
    Ok(n.b.tuple(&match n.integer(0) {
        Ok(holds) => n.inline(if holds != 0 { then } else { otherwise }, &[]),
        Err(_) => n.b.branch(n.x()?.reshape(&[]), || n.build(then, &[]), || n.build(otherwise, &[])),
    }))
}

/// Whether a loop's body passes its condition on unchanged, or gives a constant that is true.
fn never_stops(body: &proto::Graph) -> bool {
    let mut name = &body.outputs[0].name;
    for node in body.nodes.iter().rev() {
        if node.outputs.first() != Some(name) {
            continue;
        }
        match (&*node.op_type, &node.inputs[..], &node.attributes[..]) {
            ("Identity", [source], _) => name = source,
            ("Constant", _, [value]) => {
                return value.tensor.as_ref().is_some_and(|flag| flag.raw[..] == [1] || flag.int32s == [1]);
            }
            _ => return false,
        }
    }
    *name == body.inputs[1].name
}

fn repeat<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (b, body, first) = (n.b, n.subgraph("body")?, n.inputs_from(2)?);
    let carried = first.len();
    ensure!(
        body.inputs.len() == carried + 2 && body.outputs.len() > carried,
        "its body must take a counter, a condition and {carried} values, and give the last two kinds back"
    );
    let holds = b.scalar(DType::Bool, true);
    let condition = n.optional(1).map(|condition| condition.reshape(&[]));
    let is_counted = condition.is_none() || n.integer(1) == Ok(1) && never_stops(body);
    if let Some(count) = n.size(0).ok().filter(|_| is_counted).map(|count| count.maximum(0)) {
        let results = b.scan(&first, &[b.iota(DType::I64, &count)], count, false, |values, round| {
            n.build(body, &[&[round[0], holds], values].concat()).split_off(1)
        });
        return Ok(b.tuple(&results));
    }
    ensure!(
        body.outputs.len() == carried + 1,
        "it stacks an output of each iteration, so the number of iterations must be known before the model runs"
    );
    let limit = n.optional(0).map(|limit| limit.reshape(&[]));
    let last = b.repeat_while(
        &[&[b.scalar(DType::I64, 0), condition.unwrap_or(holds)], &first[..]].concat(),
        |now| limit.map_or(now[1], |limit| now[1] & now[0].less(limit)),
        |now| {
            let next = n.build(body, now);
            [&[now[0] + 1, if condition.is_some() { next[0].reshape(&[]) } else { holds }], &next[1..]]
                .concat()
        },
    );
    Ok(b.tuple(&last[2..]))
}

fn scan<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    ensure!(n.opset >= 9, "Scan is supported from opset 9 on");
    let (body, inputs, scanned) =
        (n.subgraph("body")?, n.inputs_from(0)?, n.required_int("num_scan_inputs")?);
    ensure!((1..=inputs.len() as i64).contains(&scanned), "it cannot scan {scanned} inputs");
    let (first, sequences) = inputs.split_at(inputs.len() - scanned as usize);
    ensure!(body.outputs.len() >= first.len(), "its body must give back {} values", first.len());
    let [input_axes, input_directions, output_axes, output_directions] =
        ["scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions"]
            .map(|name| n.ints(name).unwrap_or_default());
    let setting = |list: &[i64], at: usize| list.get(at).copied().unwrap_or(0);
    let ordered = |x: Val<'g>, direction: i64| if direction == 0 { x } else { x.flip(0) };

    let sequences: Vec<_> = (0..sequences.len())
        .map(|at| ordered(sequences[at].move_axis(setting(input_axes, at), 0), setting(input_directions, at)))
        .collect();
    let length: Dim = sequences[0].dim(0);
    let mut results =
        n.b.scan(first, &sequences, length, false, |values, items| n.build(body, &[values, items].concat()));
    for (at, stacked) in results.iter_mut().skip(first.len()).enumerate() {
        *stacked = ordered(*stacked, setting(output_directions, at)).move_axis(0, setting(output_axes, at));
    }
    Ok(n.b.tuple(&results))
}
