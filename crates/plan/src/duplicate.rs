//! Gives each user its own copy of a value that is one instruction away from an array in memory.
//! Storing such a value would cost a sweep, and save nothing over reading that array.

use anfora_core::{Binary, Unary};
use rustc_hash::FxHashMap;

use crate::graph::{ArrayGraph, ArrayOp, Kind, Map, OpId, Region};

pub fn duplicate_cheap_values(graph: &mut ArrayGraph, block: &Region) {
    let order = graph.live(block);
    let users = graph.users(&order);
    let repeated: Vec<_> = order
        .into_iter()
        .filter(|&id| users.contains_key(&id) && is_worth_repeating(graph, id, &users))
        .collect();
    for id in repeated {
        for &user in &users[&id][1..] {
            let copy = graph.nodes.len();
            graph.nodes.push(ArrayOp { home: copy, ..graph[id].clone() });
            let operands = graph.nodes[user].operands.iter_mut();
            operands.filter(|operand| operand.node == id).for_each(|operand| operand.node = copy);
        }
    }
}

fn is_worth_repeating(graph: &ArrayGraph, id: OpId, users: &FxHashMap<OpId, Vec<OpId>>) -> bool {
    let node = &graph[id];
    // Not a product: a back end may fuse one into a sum, and then the copies would round differently.
    let is_cheap = matches!(
        node.kind,
        Kind::Map(Map::Unary(Unary::Neg) | Map::Binary(Binary::Add | Binary::Sub | Binary::Lt | Binary::Le))
    );
    let is_kernel = |&user: &OpId| {
        matches!(graph[user].kind, Kind::Map(_) | Kind::ReduceRows { .. } | Kind::ReduceColumns { .. })
    };
    if let Kind::Map(Map::Gather { .. }) = node.kind {
        return 4 * graph[node.operands[0].node].len() <= node.len() && users[&id].iter().all(is_kernel);
    }
    // What is kept for later users is then the half float.
    if node.kind == Kind::Map(Map::Cast) && graph[node.operands[0].node].dtype.is_half() {
        return users[&id].iter().all(is_kernel);
    }
    let mut streams = node.operands.iter().filter(|operand| !operand.layout.repeats());
    let (Some(stream), None) = (streams.next(), streams.next()) else { return false };
    // A matmul is in memory if anything else uses it, and so is whatever a matmul reads.
    let feeds_matmul = users[&stream.node].iter().any(|&user| graph[user].is_matmul());
    let is_in_memory = match graph[stream.node].kind {
        Kind::Matmul { .. } => users[&stream.node].len() > 1,
        Kind::Map(_) | Kind::ReduceRows { .. } => feeds_matmul,
        _ => true,
    };
    is_cheap && is_in_memory && users[&id].iter().all(is_kernel)
}
