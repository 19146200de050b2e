//! Lets matmuls skip the rows that cannot reach a result: padding that no attention reads, positions whose label is
//! ignored, and the zeros in their gradients.
//!
//! No row moves, so dropout, batch norm and returned tensors are as they were. A skipped row holds zeros, and what is
//! computed from it is right only where it is needed. A product with zero hides only what is [`finite`], which it then
//! is for those zeros too.

mod analysis;
mod finite;
mod keys;
mod range;
mod region;

use analysis::{Analysis, shape};
use anfora_ir::{Builder, Error, Module, Op, Val, ops};
use anfora_program::{Claim, Target};
use anfora_rewrite::Trace;
use region::Region;

/// An input of this name is a result's gradient. If that is a batch of sequences, the program finds its rows of zeros.
pub const SEED: &str = "dy";

/// A mask for each query is made for no more scores than this, so that memory stays linear in a long sequence.
const MAX_MASK: usize = 512 * 512;

pub fn run(module: Module, target: &Target, trace: &mut Trace) -> Result<Module, Error> {
    if !target.claims.iter().any(|claim| matches!(claim, Claim::LiveRows { .. })) {
        return Ok(module);
    }
    let b = Builder::new(module);
    let entry = b.module().entry;
    let has_changed = b.within(entry, || {
        let body = b.module().body(entry);
        let body: Vec<_> = body.into_iter().map(|node| b.val(node)).collect();
        let sides = |&y: &Val<'_>| worthwhile(y, target).map(|[m, _, k]| m.max(k));
        let Some(most_rows) = body.iter().filter_map(sides).max() else { return false };
        // The planner will name a size that nothing has given a value.
        if body.iter().any(|y| !y.ty().symbols().is_empty()) {
            return false;
        }
        let mut analysis = Analysis::new(&b, &body, most_rows);
        let live = body.iter().map(|&y| (y, live_part(&mut analysis, y, target)));
        let changes: Vec<_> = live.filter(|(_, live)| !live.is_all()).collect();
        if !changes.is_empty() {
            analysis.masks.everywhere = analysis.finite.failure();
        }
        for (y, live) in &changes {
            let (data, mut inputs, masks) = (y.data(), y.inputs(), &mut analysis.masks);
            trace.record(&"live_rows".into(), &data.origin);
            let new = b.with_origin(data.origin.clone(), || match data.op {
                Op::MatMul(_) => {
                    b.apply(ops::LiveMatMul {}, &[inputs[0], inputs[1], masks.booleans(live, 2)])
                }
                _ => {
                    inputs[3] = masks.hidden_outside(live, inputs[3], inputs[0].rank());
                    b.apply_exact(data.op.clone(), &inputs)
                }
            });
            b.redirect(*y, new);
        }
        !changes.is_empty()
    });
    if has_changed { crate::algebra::tidy(b.finish()?, trace) } else { b.finish() }
}

/// The sizes of a large matmul of two matrices.
fn worthwhile(y: Val<'_>, target: &Target) -> Option<[usize; 3]> {
    let [m, n] = matches!(y.data().op, Op::MatMul(_)).then(|| shape(y))?[..] else { return None };
    let k = *shape(y.input(0)).last()?;
    (m.min(n).min(k) > 1 && (m * n).saturating_mul(k) >= target.live_rows_from(y.dtype())?)
        .then_some([m, n, k])
}

/// For a matmul, the live part of its first operand. For attention, the scores that its mask need not hide.
fn live_part<'g>(analysis: &mut Analysis<'g>, y: Val<'g>, target: &Target) -> Region {
    match &y.data().op {
        Op::MatMul(_) if worthwhile(y, target).is_some() => {
            let rows = analysis.needed(y).and(&analysis.nonzero(y)).lines(0);
            if rows.is_all() { analysis.terms([y.input(0), y.input(1)]) } else { rows }
        }
        Op::FusedAttention(op) => {
            let queries = analysis.needed_rows(y);
            scored(analysis, y, op, queries)
        }
        Op::FusedAttentionGrad(op) => {
            let queries = analysis.rows_with_gradient(y);
            scored(analysis, y, &op.forward(), queries)
        }
        _ => Region::all(),
    }
}

/// Leaves out the queries that do not count, and the keys that are only far below others, so that the device skips both.
fn scored<'g>(analysis: &mut Analysis<'g>, y: Val<'g>, op: &ops::FusedAttention, queries: Region) -> Region {
    let (inputs, rank) = (y.inputs(), y.input(0).rank());
    let scores = shape(inputs[0])[rank - 2] * shape(inputs[1])[rank - 3];
    if scores > MAX_MASK || inputs[3].as_uniform().is_some() {
        return Region::all();
    }
    let queries = if op.zero_if_masked { queries } else { Region::all() };
    if !inputs[3].dtype().is_float() {
        return queries;
    }
    let (keys, by_keys) = (analysis.keys_of(y, op.causal, &Region::all()), shape(inputs[1]));
    let (batch, length) = (&by_keys[..rank - 3], by_keys[rank - 3]);
    let [from, to] = [&[length, 1][..], &[1, 1, length]].map(|last| [batch, last].concat());
    queries.and(&analysis.masks.reshaped(&keys, &from, &to))
}
