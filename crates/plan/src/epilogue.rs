//! Ends the epilogue of a library's matmul with what the library can do: add a bias, and round.
//!
//! Anything more would be a kernel of its own, which reads the sums in their full width. Left out of the
//! epilogue, it reads half floats, and may join the kernels around it.

use anfora_core::Binary;
use anfora_program::Target;

use crate::graph::{Array, ArrayGraph, ArrayOp, Kind, Map, OpId, Region};

const CAST: Kind = Kind::Map(Map::Cast);

pub fn close_for_libraries(graph: &mut ArrayGraph, block: &Region, target: &Target) {
    if !target.matrix.iter().any(|unit| unit.is_library) {
        return;
    }
    let order = graph.live(block);
    let users = graph.users(&order);
    // A value's one user, if it is of the wanted kind and takes the elements in order.
    let next = |graph: &ArrayGraph, id: OpId, is_wanted: &dyn Fn(&Kind) -> bool| {
        let &[user] = &users.get(&id)?[..] else { return None };
        let is_in_step = |x: &Array| x.node != id || x.layout.sweeps(graph[id].len(), 1);
        (is_wanted(&graph[user].kind) && graph[user].operands.iter().all(is_in_step)).then_some(user)
    };
    let cast = |graph: &ArrayGraph, id: OpId| next(graph, id, &|kind| *kind == CAST);
    for matmul in order.into_iter().filter(|&id| graph[id].is_matmul()).collect::<Vec<_>>() {
        let half = graph[graph[matmul].operands[0].node].dtype;
        let is_library = target.matrix_unit(half).is_some_and(|unit| unit.is_library);
        let Some(rounded) = cast(graph, matmul).filter(|_| is_library) else { continue };
        let biased = cast(graph, rounded).and_then(|widened| {
            let sum = next(graph, widened, &|kind| *kind == Kind::Map(Map::Binary(Binary::Add)))?;
            let end = cast(graph, sum).filter(|&end| graph[end].dtype == half)?;
            widen_bias_at_each_point(graph, matmul, sum, widened).map(|()| end)
        });
        let end = biased.unwrap_or(rounded);
        let store = next(graph, end, &|kind| matches!(kind, Kind::Store { .. }));
        graph.epilogue_ends.insert(store.unwrap_or(end));
    }
}

/// Has `sum` read its other operand as half floats, if that is a vector of them, with one for each column.
fn widen_bias_at_each_point(graph: &mut ArrayGraph, matmul: OpId, sum: OpId, sums: OpId) -> Option<()> {
    let at = graph[sum].operands.iter().position(|x| x.node != sums)?;
    let (bias, columns) = (&graph[sum].operands[at], *graph[matmul].shape.last()?);
    let (wide, rows) = (&graph[bias.node], graph[matmul].len() / columns);
    let source = wide.operands.first().filter(|_| wide.kind == CAST)?;
    let is_per_column =
        bias.layout.offset == 0 && bias.layout.coalesced().axes().eq([(rows, 0), (columns, 1)]);
    let is_half = graph[source.node].dtype == graph[graph[matmul].operands[0].node].dtype;
    if !is_per_column || !is_half || !source.layout.sweeps(columns, 1) {
        return None;
    }
    let (id, operands) = (graph.nodes.len(), vec![Array { node: source.node, layout: bias.layout.clone() }]);
    graph.nodes.push(ArrayOp { kind: CAST, operands, home: id, ..graph[sum].clone() });
    graph.nodes[sum].operands[at] = graph.whole(id);
    Some(())
}
