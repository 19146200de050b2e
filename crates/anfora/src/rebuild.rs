//! Walks a module, and copies it with some nodes replaced.

use std::collections::{HashMap, HashSet};

use anfora_ir::{Builder, Class, Graph, Module, Node, NodeData, Op, Type, Val, Weight, post_order};

use crate::pattern::live_nodes;

/// The weights that a module writes.
pub(crate) fn written_weights(module: &Module) -> HashSet<Weight> {
    let operands = live_nodes(module).flat_map(|node| match module[node].op.class() {
        Class::Updates(count) => &module[node].inputs[..count],
        _ => &[],
    });
    operands.filter_map(|&operand| module.referent(operand)).collect()
}

/// The live graphs, each after those that it names, as far as recursion allows. The entry is last.
pub(crate) fn callees_first(module: &Module) -> Vec<Graph> {
    let callee =
        |node: Node| if let Op::Function(function) = &module[node].op { Some(function.graph) } else { None };
    let mut seen = HashSet::new();
    post_order(
        [module.entry],
        |graph| seen.insert(graph),
        |graph| module.body(graph).into_iter().filter_map(callee),
    )
}

/// Builds the graphs of `old` again with `b`, inferring each type afresh, and makes that the entry.
/// `replace` gets each node with its new operands, and may give a value in its place.
pub(crate) fn rebuild<'g>(
    old: &Module,
    b: &'g Builder,
    replace: impl FnMut(&NodeData, &[Val<'g>]) -> Option<Val<'g>>,
) -> Graph {
    rebuild_as(old, b, Type::clone, replace)
}

/// The same with other types for the parameters.
pub(crate) fn rebuild_as<'g>(
    old: &Module,
    b: &'g Builder,
    retype: fn(&Type) -> Type,
    mut replace: impl FnMut(&NodeData, &[Val<'g>]) -> Option<Val<'g>>,
) -> Graph {
    let (order, mut graphs) = (callees_first(old), HashMap::new());
    for &graph in &order {
        let parameters: Vec<_> = old.parameters(graph).map(|(name, ty)| (name, retype(ty))).collect();
        graphs.insert(graph, b.declare(&old[graph].name, &parameters));
    }
    for graph in order {
        b.define(graphs[&graph], |arguments| {
            let mut copies: HashMap<_, _> =
                old[graph].parameters.iter().copied().zip(arguments.to_vec()).collect();
            let body = old.body(graph);
            for &node in body.iter().filter(|&&node| !matches!(old[node].op, Op::Parameter(_))) {
                let data = &old[node];
                let inputs: Vec<_> = data.inputs.iter().map(|input| copies[input]).collect();
                let copy = b.with_origin(data.origin.clone(), || match &data.op {
                    Op::Function(function) => b.function(graphs[&function.graph]),
                    Op::State(_) => b.entry_state(),
                    op => replace(data, &inputs).unwrap_or_else(|| b.apply_exact(op.clone(), &inputs)),
                });
                copies.insert(node, copy);
            }
            body.last().map_or_else(|| b.fail("the function has no body"), |result| copies[result])
        });
        b.module_mut()[graphs[&graph]].result_names.clone_from(&old[graph].result_names);
    }
    b.module_mut().entry = graphs[&old.entry];
    graphs[&old.entry]
}

/// A builder of a module that has these weights and no graph yet.
pub(crate) fn builder_with<'w>(weights: impl IntoIterator<Item = &'w anfora_ir::WeightData>) -> Builder {
    let b = Builder::default();
    weights.into_iter().for_each(|weight| _ = b.add_weight(weight.clone()));
    b
}
