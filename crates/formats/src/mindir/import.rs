//! Runs through a model's graphs with compile-time values, and builds what is left in the IR.
//!
//! Calls are built in place. Only a graph at which a loop closes becomes a function of its own.

use std::cell::{Cell, RefCell};
use std::path::Path;

use anfora_ir::{Builder, Dim, Graph, Module, Origin, TensorType, Type, Val, WeightData, ops};
use rustc_hash::{FxHashMap, FxHashSet};

use super::call::MindirCall;
use super::proto::{self, kind};
use super::value::MindirValue;
use super::{damaged, ops as lowerings};
use crate::error::{Fallible, ensure};
use crate::known::ConstantFolder;
use crate::{FormatError, ImportOptions, Statistics, lower};

const MAX_CALL_DEPTH: usize = 150;
/// The nodes and operands of a model once its calls are built in place.
const MAX_PARTS: usize = 2_000_000;

/// The operators that act on functions, tuples and tokens.
const STRUCTURAL: &[&str] = &[
    "Constant",
    "Depend",
    "ListGetItem",
    "Load",
    "MakeList",
    "MakeTuple",
    "Partial",
    "Switch",
    "TupleGetItem",
    "UpdateState",
    "make_list",
];

pub fn import(path: &Path, model: &proto::Model, options: &ImportOptions) -> Result<Module, FormatError> {
    let graph = model.graph.as_ref().filter(|graph| !graph.outputs.is_empty());
    let graph = graph.ok_or_else(|| damaged(path, "it has no graph"))?;
    let b = Builder::default();
    let build = || {
        ensure!(model.little_endian != Some(false), "big-endian files are not supported");
        let importer =
            MindirImporter { statistics: options.statistics, ..MindirImporter::new(&b, path, model, graph)? };
        let inputs = graph.inputs.iter().map(|input| {
            let name = bare(&input.name);
            let tensor = input.tensors.first().ok_or_else(|| format!("input `{name}` is not a tensor"))?;
            let ty = stated_type(tensor, name).map_err(|why| format!("input `{name}`: {why}"))?;
            Ok((name, options.input_type(ty)))
        });
        b.main(&inputs.collect::<Fallible<Vec<_>>>()?, |arguments| {
            let arguments: Vec<_> = arguments.iter().copied().map(MindirValue::Data).collect();
            importer.as_result(importer.inline(graph, &arguments))
        });
        Ok(())
    };
    b.with_origin(Origin::new(path.display().to_string()), build)
        .map_err(|why| FormatError::new(path, why))?;
    let module = b.finish()?.compact();
    module.verify()?;
    Ok(module)
}

/// A name without its graph's.
fn bare(name: &str) -> &str {
    name.split_once(':').map_or(name, |(_, own)| own)
}

fn stated_type(tensor: &proto::Tensor, name: &str) -> Fallible<TensorType> {
    ensure!(tensor.dims.iter().all(|&size| size >= -1), "the file does not say how many axes it has");
    let dim = |(axis, &size): (usize, &i64)| {
        if size < 0 { Dim::symbol(format!("{name}.{axis}")) } else { size.into() }
    };
    Ok(TensorType::new(tensor.dtype()?, tensor.dims.iter().enumerate().map(dim)))
}

/// A loop's function, for arguments of these types whose compile-time parts are these.
struct Instance<'g> {
    name: &'g str,
    arguments: Vec<MindirValue<'g>>,
    types: Vec<Type>,
    graph: Graph,
}

pub struct MindirImporter<'g> {
    pub b: &'g Builder,
    pub path: &'g Path,
    pub folder: ConstantFolder,
    pub statistics: Statistics,
    graphs: FxHashMap<&'g str, &'g proto::Graph>,
    primitives: FxHashMap<&'g str, &'g proto::Primitive>,
    weights: FxHashMap<&'g str, MindirValue<'g>>,
    /// A constant is listed by one graph, but any may use it.
    constants: FxHashMap<&'g str, &'g proto::Attribute>,
    loop_heads: FxHashSet<&'g str>,
    instances: RefCell<Vec<Instance<'g>>>,
    depth: Cell<usize>,
    parts: Cell<usize>,
}

impl<'g> MindirImporter<'g> {
    fn new(
        b: &'g Builder,
        path: &'g Path,
        model: &'g proto::Model,
        entry: &'g proto::Graph,
    ) -> Fallible<Self> {
        let weights = entry.weights.iter().map(|stored| {
            let name = if stored.key.is_empty() { bare(&stored.name) } else { &stored.key };
            let value = stored.value(path).map_err(|why| format!("weight `{name}`: {why}"))?;
            let trainable = value.dtype().is_float();
            Ok((
                stored.name.as_str(),
                MindirValue::Weight(b.add_weight(WeightData::new(name, value, trainable))),
            ))
        });
        let nodes = model.functions.iter().chain([entry]).flat_map(|graph| &graph.nodes);
        let constants = nodes.filter(|node| node.op_type == "Constant");
        let mut importer = Self {
            b,
            path,
            folder: ConstantFolder::default(),
            statistics: Statistics::AsStated,
            graphs: model.functions.iter().chain([entry]).map(|graph| (graph.name.as_str(), graph)).collect(),
            primitives: model
                .primitives
                .iter()
                .map(|primitive| (primitive.name.as_str(), primitive))
                .collect(),
            weights: weights.collect::<Fallible<_>>()?,
            constants: constants.filter_map(|node| Some((&*node.output, node.attributes.first()?))).collect(),
            loop_heads: FxHashSet::default(),
            instances: RefCell::default(),
            depth: Cell::new(0),
            parts: Cell::new(0),
        };
        importer.check_support(model.functions.iter().chain([entry]))?;
        importer.find_loops(entry, &mut Vec::new(), &mut FxHashSet::default())?;
        Ok(importer)
    }

    /// The operator that a node applies, with its attributes. Older files give both in the node.
    fn primitive(&self, node: &'g proto::Node) -> Option<(&'g str, &'g [proto::Attribute])> {
        match self.primitives.get(node.callee()) {
            Some(primitive) => Some((&primitive.op_type, &primitive.attributes)),
            None if node.callee().starts_with("MetaFuncGraph::") => Some((node.callee(), &[])),
            None => (node.callee() == node.op_type).then_some((&node.op_type, &node.attributes)),
        }
    }

    fn check_support(&self, graphs: impl Iterator<Item = &'g proto::Graph>) -> Fallible<()> {
        lower::refuse_unsupported(graphs.flat_map(|graph| &graph.nodes).filter_map(|node| {
            let (name, _) = self.primitive(node)?;
            (!STRUCTURAL.contains(&name) && lowerings::lookup(name).is_none())
                .then(|| (name.into(), node.label()))
        }))
    }

    fn find_loops(
        &mut self,
        graph: &'g proto::Graph,
        open: &mut Vec<&'g str>,
        seen: &mut FxHashSet<&'g str>,
    ) -> Fallible<()> {
        ensure!(open.len() < MAX_CALL_DEPTH, "calls nest more than {MAX_CALL_DEPTH} deep");
        open.push(&graph.name);
        for name in
            graph.nodes.iter().flat_map(|node| node.inputs.iter().map(String::as_str).chain([node.callee()]))
        {
            match self.graphs.get(name) {
                Some(_) if open.contains(&name) => _ = self.loop_heads.insert(name),
                Some(&callee) if seen.insert(name) => self.find_loops(callee, open, seen)?,
                _ => {}
            }
        }
        open.pop();
        Ok(())
    }

    fn as_result(&self, value: Fallible<MindirValue<'g>>) -> Val<'g> {
        value.and_then(|value| value.val(self.b)).unwrap_or_else(|why| self.b.fail(why))
    }

    fn inline(&self, graph: &'g proto::Graph, arguments: &[MindirValue<'g>]) -> Fallible<MindirValue<'g>> {
        let expected = graph.inputs.len();
        ensure!(
            arguments.len() == expected,
            "`{}` takes {expected} arguments, not {}",
            graph.name,
            arguments.len()
        );
        let mut values: FxHashMap<_, _> =
            graph.inputs.iter().map(|input| input.name.as_str()).zip(arguments.iter().cloned()).collect();
        for node in &graph.nodes {
            let operator = self.primitive(node).map_or("call", |(name, _)| name);
            let place = format!("{}, node `{}` ({operator})", self.path.display(), node.label());
            let value = self.b.with_origin(Origin::new(place), || {
                self.node(node, &values).inspect_err(|why| _ = self.b.fail(why))
            })?;
            ensure!(!self.b.has_failed(), "a node is faulty");
            values.insert(&node.output, value);
        }
        self.lookup(&graph.outputs.first().ok_or("a function has no result")?.name, &values)
    }

    fn lookup(&self, name: &str, values: &FxHashMap<&str, MindirValue<'g>>) -> Fallible<MindirValue<'g>> {
        let function = || self.graphs.get(name).map(|graph| MindirValue::Closure(&graph.name, Vec::new()));
        let value = values.get(name).or_else(|| self.weights.get(name)).cloned().or_else(function);
        match (value, self.constants.get(name)) {
            (Some(value), _) => Ok(value),
            (None, Some(constant)) => MindirValue::of(self.b, self.path, constant),
            (None, None) => Err(format!("nothing before it computes `{name}`")),
        }
    }

    fn count_parts(&self, more: usize) -> Fallible<()> {
        self.parts.update(|parts| parts + more);
        ensure!(
            self.parts.get() <= MAX_PARTS,
            "the model has more than {MAX_PARTS} parts once its calls are inlined"
        );
        Ok(())
    }

    fn node(
        &self,
        node: &'g proto::Node,
        values: &FxHashMap<&str, MindirValue<'g>>,
    ) -> Fallible<MindirValue<'g>> {
        let b = self.b;
        self.count_parts(1)?;
        let input = |name: &String| {
            let value = self.lookup(name, values)?;
            self.count_parts(value.parts()).map(|()| value)
        };
        let inputs = node.inputs.iter().map(input).collect::<Fallible<Vec<_>>>()?;
        let Some((operator, attributes)) = self.primitive(node) else {
            return self.call(&self.lookup(node.callee(), values)?, &inputs);
        };
        Ok(match (operator, &inputs[..]) {
            ("Constant", []) => MindirValue::of(b, self.path, attributes.first().ok_or("it has no value")?)?,
            ("UpdateState", _) => MindirValue::Token,
            ("Depend", [value, _]) => value.clone(),
            ("Load", [weight, _]) => MindirValue::Data(weight.val(b)?.loaded()),
            ("MakeTuple" | "MakeList" | "make_list", _) => MindirValue::Tuple(inputs),
            ("TupleGetItem" | "ListGetItem", [tuple, MindirValue::Data(index)]) => {
                let (items, index) =
                    (tuple.items(), index.as_uniform().ok_or("the index is not a constant")?.as_i64());
                let item = items.get((if index < 0 { index + items.len() as i64 } else { index }) as usize);
                item.cloned().ok_or_else(|| format!("there is no item {index}"))?
            }
            ("Partial", [MindirValue::Closure(graph, bound), more @ ..]) => {
                MindirValue::Closure(graph, [bound, more].concat())
            }
            ("Switch", [MindirValue::Data(condition), then, otherwise]) => {
                let condition = condition.cast(anfora_ir::DType::Bool).reshape(&[]);
                MindirValue::Choice(condition, Box::new([then.clone(), otherwise.clone()]))
            }
            _ => {
                let result = MindirCall::new(self, inputs, attributes).lower(operator)?;
                check_stated_type(node, result)?;
                MindirValue::Data(self.folder.fold(result))
            }
        })
    }

    fn call(&self, function: &MindirValue<'g>, arguments: &[MindirValue<'g>]) -> Fallible<MindirValue<'g>> {
        ensure!(self.depth.get() < MAX_CALL_DEPTH, "calls nest more than {MAX_CALL_DEPTH} deep");
        self.depth.update(|depth| depth + 1);
        let result = match function {
            MindirValue::Closure(name, bound) if self.loop_heads.contains(name) => {
                Ok(self.call_loop(name, &[bound, arguments].concat()))
            }
            MindirValue::Closure(name, bound) => self.inline(self.graphs[name], &[bound, arguments].concat()),
            MindirValue::Choice(condition, branches) => {
                let [then, otherwise] = branches.each_ref().map(|branch| {
                    self.b.lambda("branch", &[], |_| self.as_result(self.call(branch, arguments)))
                });
                Ok(MindirValue::Data(self.b.apply(ops::If {}, &[*condition, then, otherwise])))
            }
            _ => Err("it calls something that is not a function".into()),
        };
        self.depth.update(|depth| depth - 1);
        result
    }

    fn call_loop(&self, name: &'g str, given: &[MindirValue<'g>]) -> MindirValue<'g> {
        let (b, mut operands) = (self.b, Vec::new());
        let mut collect = |value: Val<'g>| {
            operands.push(self.folder.fold(value));
            MindirValue::None
        };
        let arguments: Vec<_> = given.iter().map(|value| value.map(&mut collect)).collect();
        let types: Vec<_> = operands.iter().map(|operand| operand.ty()).collect();
        let is_same = |known: &&Instance<'g>| {
            (known.name, &known.arguments, &known.types) == (name, &arguments, &types)
        };
        let known = self.instances.borrow().iter().find(is_same).map(|known| known.graph);
        let graph = known.unwrap_or_else(|| {
            let graph = b.declare("loop", &types.iter().map(|ty| ("", ty.clone())).collect::<Vec<_>>());
            self.instances.borrow_mut().push(Instance { name, arguments, types, graph });
            b.define(graph, |parameters| {
                let mut parameters = parameters.iter().copied();
                let mut next = |value| MindirValue::Data(parameters.next().unwrap_or(value));
                let arguments: Vec<_> = given.iter().map(|value| value.map(&mut next)).collect();
                self.as_result(self.inline(self.graphs[name], &arguments))
            });
            graph
        });
        MindirValue::Data(b.function(graph).call(&operands))
    }
}

/// The file records each node's type, which shows whether the node was understood.
fn check_stated_type(node: &proto::Node, result: Val<'_>) -> Fallible<()> {
    let stated =
        node.attributes.iter().find(|attribute| attribute.name == "shape" && attribute.kind == kind::TENSOR);
    let stated = stated.and_then(|attribute| stated_type(attribute.tensors.first()?, "_").ok());
    if let (Some(stated), Type::Tensor(ours)) = (stated, result.ty()) {
        ensure!(
            stated.may_equal(&ours),
            "the file says that it gives {stated}, but its operands give {ours}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tuple_that_doubles_without_bound_is_refused() {
        let pair = |at: usize| proto::Node {
            inputs: if at == 0 { Vec::new() } else { vec![(at - 1).to_string(); 2] },
            output: at.to_string(),
            op_type: "MakeTuple".into(),
            ..Default::default()
        };
        let outputs = vec![proto::ValueInfo { name: "0".into(), ..Default::default() }];
        let graph = proto::Graph { nodes: (0..60).map(pair).collect(), outputs, ..Default::default() };
        let model = proto::Model { graph: Some(graph), ..Default::default() };
        assert!(
            import(Path::new("m"), &model, &ImportOptions::default()).unwrap_err().message.contains("parts")
        );
    }
}
