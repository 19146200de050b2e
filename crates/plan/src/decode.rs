//! Gives each matmul its own copy of the kernels that decode a quantised weight.
//!
//! The forward and the backward pass would otherwise share the floats, and so keep them all. A copy with one
//! user is [blocked](crate::block) together with that matmul, and is never whole.

use anfora_ir::post_order;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::{ArrayGraph, ArrayOp, Kind, OpId, Region};

/// A decoder has at most this many operations.
const MAX_OPERATIONS: usize = 64;

pub fn decode_for_each_matmul(graph: &mut ArrayGraph, block: &Region) {
    for matmul in graph.live(block) {
        for at in (0..2).filter(|_| graph[matmul].is_matmul()).collect::<Vec<_>>() {
            let operand = &graph[matmul].operands[at];
            let row = operand.layout.strides.iter().rev().take(2).map(|stride| stride.unsigned_abs()).max();
            let rows = graph[operand.node].len() / row.unwrap_or(1).max(1);
            if let Some(decoder) = decoder_of(graph, operand.node) {
                graph.nodes[matmul].operands[at].node = copy(graph, &decoder, rows);
            }
        }
    }
}

/// The operations that make `root`, which is last, if they are element-wise, and start from integers and scales
/// that take at most half of its room.
fn decoder_of(graph: &ArrayGraph, root: OpId) -> Option<Vec<OpId>> {
    let (mut seen, mut is_elementwise) = (FxHashSet::default(), true);
    let is_new = |id: OpId| {
        let node = &graph[id];
        let is_assembled = node.kind == Kind::Join && node.home == id;
        let is_own = matches!(node.kind, Kind::Map(_) | Kind::Store { .. }) || is_assembled;
        is_elementwise &= node.is_leaf() || is_own && node.block == graph[root].block;
        is_elementwise &= seen.len() < MAX_OPERATIONS;
        is_elementwise && seen.insert(id)
    };
    let all = post_order([root], is_new, |id| graph[id].operands.iter().map(|x| x.node));
    let (leaves, operations): (Vec<_>, Vec<_>) = all.into_iter().partition(|&id| graph[id].is_leaf());
    let bytes = |node: &ArrayOp| node.len() * node.dtype.size();
    let stored =
        || leaves.iter().map(|&id| &graph[id]).filter(|x| matches!(x.kind, Kind::Given | Kind::Constant(_)));
    // Rows that are picked from a table, or a mask that is broadcast, start from far fewer integers.
    let holds_a_bit_each = |x: &ArrayOp| x.dtype.is_integer() && 8 * bytes(x) >= graph[root].len();
    let is_compact = 2 * stored().map(bytes).sum::<usize>() <= bytes(&graph[root]).max(4 * graph[root].len());
    (is_elementwise && is_compact && !operations.is_empty() && stored().any(holds_a_bit_each))
        .then_some(operations)
}

/// Gives the copy of the last operation.
fn copy(graph: &mut ArrayGraph, operations: &[OpId], rows: usize) -> OpId {
    let copies: FxHashMap<_, _> = operations.iter().copied().zip(graph.nodes.len()..).collect();
    let new = |id: OpId| copies.get(&id).copied().unwrap_or(id);
    for &id in operations {
        let mut node = ArrayOp { home: new(graph[id].home), ..graph[id].clone() };
        node.operands.iter_mut().for_each(|operand| operand.node = new(operand.node));
        if let Kind::Store { into, .. } = &mut node.kind {
            *into = new(*into);
        }
        graph.decoded.insert(graph.nodes.len(), rows);
        graph.nodes.push(node);
    }
    graph.nodes.len() - 1
}
