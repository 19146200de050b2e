//! Has attention write a result straight into the array that it would be copied to, as the gradients of a packed
//! projection are.

use anfora_program::{BufferId, Step};

use crate::graph::{ArrayGraph, Kind, OpId, Region};
use crate::layout::Layout;

pub fn redirect_attention(graph: &mut ArrayGraph, block: &Region) {
    if graph.claimed.is_empty() {
        return;
    }
    let order = graph.live(block);
    let users = graph.users(&order);
    for store in order {
        let is_only_user = graph[store].operands.first().is_some_and(|x| users[&x.node].len() == 1);
        if is_only_user {
            redirect(graph, store);
        }
    }
}

fn redirect(graph: &mut ArrayGraph, store: OpId) -> Option<()> {
    let (Kind::Store { target, into }, [copied]) = (&graph[store].kind, &graph[store].operands[..]) else {
        return None;
    };
    let result = &graph[copied.node];
    let (Kind::Join, [done]) = (&result.kind, &result.operands[..]) else { return None };
    let Kind::Claimed(index) = graph[done.node].kind else { return None };
    let is_whole = copied.layout.sweeps(result.len(), 1) && graph[*into].kind == Kind::Join;
    let target =
        target.reshape(&result.shape).filter(|target| is_whole && target.strides.last() == Some(&1))?;
    let (dense, [from, into], done) =
        (Layout::row_major(&result.shape), [result.home, *into].map(|id| BufferId(id as u32)), done.clone());
    let Step::Attention(attention) = &mut graph.claimed[index] else { return None };
    let view = attention.views_mut().into_iter().find(|view| view.buffer == from)?;
    let moved =
        |stride: &isize| dense.strides.iter().position(|own| own == stride).map(|axis| target.strides[axis]);
    view.strides = view.strides.iter().map(moved).collect::<Option<_>>()?;
    (view.buffer, view.offset) = (into, target.offset as usize);
    (graph.nodes[store].kind, graph.nodes[store].operands) = (Kind::Join, vec![done]);
    Some(())
}
