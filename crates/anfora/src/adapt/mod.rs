//! Models made from other models: with a head, with LoRA, or from a step that PyTorch lends.

mod head;
mod lent;
mod lora;
mod widen;

use std::collections::{HashMap, HashSet};

use anfora_formats::onnx::Head;
use anfora_ir::{Builder, Class, Graph, Module, Node, NodeData, Op, Type, Val, Weight, post_order};
pub use lent::{Lent, LentGraph, LentPart};
pub(crate) use lora::Adapter;
pub(crate) use widen::{has_half_weights, widened};

use crate::pattern::live_nodes;
use crate::{Error, Model};

/// What a model has besides its graph and weights.
#[derive(Clone, Default)]
pub(crate) struct Additions {
    /// The graph outside training, where that is another. It has the same inputs and weights.
    pub inference: Option<Module>,
    pub adapters: Vec<Adapter>,
    /// Weights that were added to a pretrained model, and so are trained whichever others are.
    pub fresh: Vec<Weight>,
    /// Whether a plain call runs the graph of training all the same, as its file says.
    pub calls_as_stated: bool,
    /// What has been put after the outputs of the model's file. Their modules have the model's weights.
    pub heads: Vec<Head>,
    /// Weights that may be constants, and so are trained only where a pattern asks for them.
    pub doubtful: Vec<Weight>,
    /// Each weight that an exporter had merged with another, and that other.
    pub parted: Vec<(String, String)>,
    /// Whether a release that repaired no export has read the graph.
    pub is_unrepaired: bool,
    pub warnings: Vec<String>,
    /// The [layout](Model::layout) that the model starts with.
    pub layout: Option<String>,
}

impl Additions {
    /// Whether the graph outside training takes and gives what `module` does.
    pub fn is_like(&self, module: &Module) -> bool {
        let types = |module: &Module| {
            let signature = module.signature(module.entry);
            (signature.parameters, signature.result)
        };
        self.inference.as_ref().is_none_or(|other| types(other) == types(module))
    }
}

impl Model {
    /// The graph with its calls inlined and the weights' current values.
    fn specialised(&self) -> Result<Module, Error> {
        Ok(anfora_passes::run_until(self.module()?, "specialise", &self.definition.target.passes)?)
    }

    /// The additions of a model made from this one, whose graph outside training has had `change`.
    fn additions_after(&self, change: impl Fn(Module) -> Result<Module, Error>) -> Result<Additions, Error> {
        let mut additions = Additions { layout: self.layout(), ..self.definition.additions.clone() };
        let changed =
            |module| change(anfora_passes::run_until(module, "specialise", &self.definition.target.passes)?);
        additions.inference = additions.inference.map(changed).transpose()?;
        Ok(additions)
    }
}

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
fn rebuild_as<'g>(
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
