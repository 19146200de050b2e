//! Gives each user its own copy of a value that is one instruction away from an array in memory.
//! Storing such a value would cost a sweep, and save nothing over reading that array. The same goes for a huge
//! matrix that is a few instructions away from vectors, as a causal mask is.

use anfora_core::{Binary, Unary};
use rustc_hash::FxHashMap;

use crate::graph::{Array, ArrayGraph, ArrayOp, Kind, Map, OpId, Region};
use crate::layout::Layout;

/// Users of parts, such as slices, compute their own unless they read each element more often than this, as the taps
/// of a window do. They then share the original.
const MAX_READS: usize = 4;
/// The longest way from a huge matrix to its vectors.
const MAX_DEPTH: usize = 4;

/// A matrix is `huge` from so many elements on.
pub fn duplicate_cheap_values(graph: &mut ArrayGraph, block: &Region, huge: usize) {
    for user in graph.live(block) {
        for at in 0..graph[user].operands.len() {
            let x = &graph[user].operands[at];
            if is_simple(&graph[user]) && graph[x.node].len() >= huge && x.layout.repeats() {
                let x = x.clone();
                graph.nodes[user].operands[at] = from_vectors(graph, &x, huge, MAX_DEPTH).unwrap_or(x);
            }
        }
    }
    let order = graph.live(block);
    let users = graph.users(&order);
    let repeated: Vec<_> = order
        .into_iter()
        .filter(|&id| users.contains_key(&id) && is_worth_repeating(graph, id, &users))
        .collect();
    for id in repeated {
        give_copies(graph, id, &users[&id]);
    }
}

/// One instruction, which no back end fuses with another.
fn is_simple(node: &ArrayOp) -> bool {
    use Binary::{Add, And, Le, Lt, Or, Sub};
    matches!(node.kind, Kind::Map(Map::Select | Map::Cast | Map::Binary(Add | Sub | Lt | Le | And | Or)))
}

/// A view's elements, computed at each of its points from arrays that are not huge.
fn from_vectors(graph: &mut ArrayGraph, x: &Array, huge: usize, depth: usize) -> Option<Array> {
    let node = graph[x.node].clone();
    if node.len() < huge {
        return Some(x.clone());
    }
    let depth = depth.checked_sub(1).filter(|_| is_simple(&node))?;
    let through = |own: &Array| {
        from_vectors(graph, &Array { node: own.node, layout: x.layout.through(&own.layout)? }, huge, depth)
    };
    let operands = node.operands.iter().map(through).collect::<Option<_>>()?;
    let copy = graph.push_copy(ArrayOp { operands, shape: x.layout.shape.clone(), ..node });
    Some(graph.whole(copy))
}

fn give_copies(graph: &mut ArrayGraph, id: OpId, users: &[OpId]) {
    let (mut parts, mut wholes) = (Vec::new(), Vec::new());
    for &user in users {
        for (at, operand) in graph[user].operands.iter().enumerate().filter(|(_, x)| x.node == id) {
            let (layout, len) = (&operand.layout, graph[id].len());
            let is_table = at == 0 && matches!(graph[user].kind, Kind::Map(Map::Gather { .. }));
            if is_table || layout.sweeps(len, layout.count() / len) {
                wholes.push((user, at));
            } else {
                parts.extend(part_of(&graph[id], layout).map(|part| (user, at, part)));
            }
        }
    }
    for own in wholes.chunk_by(|a, b| a.0 == b.0).skip(1) {
        let copy = graph.push_copy(graph[id].clone());
        own.iter().for_each(|&(user, at)| graph.nodes[user].operands[at].node = copy);
    }
    if parts.iter().map(|(.., part)| part.len()).sum::<usize>() <= MAX_READS * graph[id].len() {
        for (user, at, part) in parts {
            let copy = graph.push_copy(part);
            graph.nodes[user].operands[at] = graph.whole(copy);
        }
    }
}

/// The operation that computes only a view of `node`, if strides can express it.
fn part_of(node: &ArrayOp, view: &Layout) -> Option<ArrayOp> {
    let through = |x: &Array| Some(Array { node: x.node, layout: view.through(&x.layout)? });
    let operands = node.operands.iter().map(through).collect::<Option<_>>().filter(|_| !view.repeats())?;
    Some(ArrayOp { operands, shape: view.shape.clone(), ..node.clone() })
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
