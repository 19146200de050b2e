//! Walks a model's graphs and functions, and builds each node in the IR.

use std::path::Path;

use anfora_ir::{Builder, Dim, Module, Origin, TensorType, Val, Weight, WeightData};
use rustc_hash::{FxHashMap, FxHashSet};

use super::call::Call;
use super::roles::{Role, Roles};
use super::{NEWEST_OPSET, damaged, ops, proto};
use crate::element::dtype_of_code;
use crate::error::{Outcome, ensure};
use crate::known::Folder;
use crate::{Error, Options, lower};

/// Functions may not recurse, so calls nest deeper than this only in a faulty file.
const MAX_CALL_DEPTH: usize = 64;

pub fn import(path: &Path, model: &proto::Model, options: &Options) -> Result<Module, Error> {
    let graph = model.graph.as_ref().ok_or_else(|| damaged(path, "it has no graph"))?;
    let opset = standard_opset(&model.opsets).ok_or_else(|| damaged(path, "it names no opset"))?;
    let at_file = |why: String| Error::new(path, why);
    let b = Builder::default();
    let importer = Importer {
        b: &b,
        path,
        folder: Folder::default(),
        functions: model.functions.iter().map(|f| ((&*f.domain, &*f.name, &*f.overload), f)).collect(),
        roles: Roles::new(model, graph),
    };
    importer.check_support(graph, opset).map_err(at_file)?;

    let stored: FxHashSet<_> = graph.initializers.iter().map(|tensor| &tensor.name).collect();
    let inputs = graph.inputs.iter().filter(|input| !stored.contains(&input.name)).map(|input| {
        let ty = input_type(input).map_err(|why| at_file(format!("input `{}`: {why}", input.name)))?;
        Ok((input.name.as_str(), options.input_type(ty)))
    });
    let inputs = inputs.collect::<Result<Vec<_>, Error>>()?;
    let main = b.with_origin(Origin::new(path.display().to_string()), || {
        b.main(&inputs, |arguments| {
            let values = inputs.iter().map(|(name, _)| *name).zip(arguments.iter().copied()).collect();
            match importer.graph(graph, Scope { values, opset, ..Scope::default() }) {
                Ok(outputs) if outputs.len() == 1 => outputs[0],
                Ok(outputs) => b.tuple(&outputs),
                Err(why) => b.fail(why),
            }
        })
    });
    b.module_mut()[main].result_names = graph.outputs.iter().map(|output| output.name.clone()).collect();
    drop(importer);
    let module = b.finish()?.compact();
    module.verify()?;
    Ok(module)
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn standard_opset(opsets: &[proto::Opset]) -> Option<i64> {
    let standard = opsets.iter().find(|opset| is_standard(&opset.domain));
    standard.map(|opset| opset.version).or((!opsets.is_empty()).then_some(NEWEST_OPSET))
}

/// Axes of one name are one symbol, and an axis with no name is a symbol of its own.
fn input_type(input: &proto::ValueInfo) -> Outcome<TensorType> {
    let tensor = input.ty.as_ref().and_then(|ty| ty.tensor.as_ref()).ok_or("it is not a tensor")?;
    let shape = tensor.shape.as_ref().ok_or("the file does not say how many axes it has")?;
    let dims = shape.dims.iter().enumerate().map(|(axis, dim)| match (dim.value, dim.name.as_str()) {
        (Some(size @ 0..), _) => size.into(),
        (_, "" | "?" | "None" | "-1") => Dim::symbol(format!("{}.{axis}", input.name)),
        (_, name) => Dim::symbol(name),
    });
    Ok(TensorType::new(dtype_of_code(tensor.element)?, dims))
}

/// The names that a graph or a function's body can see.
#[derive(Default)]
pub struct Scope<'a, 'g> {
    pub values: FxHashMap<&'a str, Val<'g>>,
    pub outer: Option<&'a Scope<'a, 'g>>,
    pub opset: i64,
    /// The attributes of the function's call, and then their defaults.
    pub attributes: Vec<(&'a str, &'a proto::Attribute)>,
    /// The nodes that called the enclosing functions, outermost first.
    pub callers: Vec<&'a str>,
}

impl<'g> Scope<'_, 'g> {
    fn get(&self, name: &str) -> Option<Val<'g>> {
        self.values.get(name).copied().or_else(|| self.outer?.get(name))
    }
}

pub struct Importer<'g> {
    pub b: &'g Builder,
    pub path: &'g Path,
    pub folder: Folder,
    /// By domain, name and overload.
    functions: FxHashMap<(&'g str, &'g str, &'g str), &'g proto::Function>,
    roles: Roles<'g>,
}

impl<'g> Importer<'g> {
    fn function(&self, node: &proto::Node) -> Option<&'g proto::Function> {
        self.functions
            .iter()
            .find(|(key, _)| **key == (&*node.domain, &*node.op_type, &*node.overload))
            .map(|(_, f)| *f)
    }

    /// Finds every operator that cannot be imported, so that one message can list them.
    fn check_support(&self, graph: &proto::Graph, opset: i64) -> Outcome<()> {
        ensure!(
            opset <= NEWEST_OPSET,
            "it uses opset {opset}, and the newest that is supported is {NEWEST_OPSET}"
        );
        let (mut bodies, mut called) = (vec![&graph.nodes], FxHashSet::default());
        let mut missing = Vec::new();
        while let Some(body) = bodies.pop() {
            for node in proto::nested(body) {
                let name = if is_standard(&node.domain) {
                    node.op_type.clone()
                } else {
                    format!("{}.{}", node.domain, node.op_type)
                };
                if let Some(function) = self.function(node) {
                    bodies.extend(called.insert((name, &node.overload)).then_some(&function.nodes));
                } else if ops::lookup(&name).is_none() {
                    missing.push((name, label(node)));
                }
            }
        }
        lower::refuse_unsupported(missing)
    }

    /// The outputs of a graph whose inputs are in `scope`.
    pub fn graph<'a>(&self, graph: &'a proto::Graph, mut scope: Scope<'a, 'g>) -> Outcome<Vec<Val<'g>>> {
        ensure!(graph.sparse_initializers.is_empty(), "sparse initializers are not supported");
        for stored in &graph.initializers {
            let name = &stored.name;
            let value = stored.value(self.path).map_err(|why| format!("tensor `{name}`: {why}"))?;
            let value = match self.roles.of(name, &value) {
                Role::Constant => self.b.constant(value),
                role => self.b.weight(self.weight(WeightData::new(name, value, role == Role::Trained))),
            };
            scope.values.insert(name, value);
        }
        self.body(&graph.nodes, graph.outputs.iter().map(|output| &output.name), scope)
    }

    /// A subgraph's weight is met again whenever that subgraph is built again.
    fn weight(&self, data: WeightData) -> Weight {
        let known = self.roles.is_nested(&data.name).then(|| self.b.module().weight_named(&data.name));
        known.flatten().unwrap_or_else(|| self.b.add_weight(data))
    }

    fn body<'a>(
        &self,
        nodes: &'a [proto::Node],
        outputs: impl Iterator<Item = &'a String>,
        mut scope: Scope<'a, 'g>,
    ) -> Outcome<Vec<Val<'g>>> {
        for node in nodes {
            let names: Vec<_> = scope.callers.iter().copied().chain([label(node)]).collect();
            let place = format!("{}, node `{}` ({})", self.path.display(), names.join(" > "), node.op_type);
            let results = self.b.with_origin(Origin::new(place), || {
                self.node(node, &scope).inspect_err(|why| _ = self.b.fail(why))
            })?;
            ensure!(!self.b.has_failed(), "a node is faulty");
            scope.values.extend(node.outputs.iter().map(String::as_str).zip(results));
        }
        outputs
            .map(|name| scope.get(name).ok_or_else(|| format!("nothing computes the output `{name}`")))
            .collect()
    }

    fn node<'a>(&self, node: &'a proto::Node, scope: &'a Scope<'a, 'g>) -> Outcome<Vec<Val<'g>>> {
        let input = |name: &String| match scope.get(name).filter(|_| !name.is_empty()) {
            // Sizes from an enclosing graph are built again here, so that they stay known.
            Some(value) if value.data().graph != self.b.graph() => Ok(Some(self.folder.fold(value))),
            Some(value) => Ok(Some(value)),
            None if name.is_empty() || self.is_absent_argument(name, scope) => Ok(None),
            None => Err(format!("nothing before it computes its input `{name}`")),
        };
        let inputs = node.inputs.iter().map(input).collect::<Outcome<Vec<_>>>()?;
        let attribute = |attribute: &'a proto::Attribute| match attribute.reference.as_str() {
            "" => Some((attribute.name.as_str(), attribute)),
            wanted => {
                Some((attribute.name.as_str(), scope.attributes.iter().find(|(name, _)| *name == wanted)?.1))
            }
        };
        let attributes: Vec<_> = node.attributes.iter().filter_map(attribute).collect();
        let results = match self.function(node) {
            Some(function) => {
                ensure!(scope.callers.len() < MAX_CALL_DEPTH, "the function calls itself");
                let arguments = function.inputs.iter().zip(inputs);
                let defaults = function.defaults.iter().map(|default| (default.name.as_str(), default));
                let inner = Scope {
                    values: arguments.filter_map(|(name, value)| Some((name.as_str(), value?))).collect(),
                    outer: None,
                    opset: standard_opset(&function.opsets).unwrap_or(scope.opset),
                    attributes: attributes.into_iter().chain(defaults).collect(),
                    callers: [&scope.callers[..], &[label(node)]].concat(),
                };
                self.body(&function.nodes, function.outputs.iter(), inner)?
            }
            None => Call::new(self, scope, node, inputs, attributes).lower()?,
        };
        if let Some(extra) = node.outputs.iter().skip(results.len()).find(|name| !name.is_empty()) {
            return Err(format!("its output `{extra}` is not supported"));
        }
        Ok(results.into_iter().map(|result| self.folder.fold(result)).collect())
    }

    /// Whether `name` is an optional input of a function, which its caller left out.
    fn is_absent_argument(&self, name: &String, scope: &Scope<'_, 'g>) -> bool {
        !scope.callers.is_empty() && self.functions.values().any(|function| function.inputs.contains(name))
    }
}

/// What messages call a node: its name, or else its first output's.
fn label(node: &proto::Node) -> &str {
    node.outputs.first().filter(|_| node.name.is_empty()).unwrap_or(&node.name)
}
