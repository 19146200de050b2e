//! Walks a model's graphs and functions, and builds each node in the IR.

use std::cell::RefCell;
use std::path::Path;

use anfora_ir::{Builder, DType, Dim, Module, Node, Origin, TensorType, Type, Val, Weight, WeightData};
use rustc_hash::{FxHashMap, FxHashSet};

use super::call::OnnxCall;
use super::narrow::{Narrow, UINT64, element_of_code};
use super::quantised::{self, QuantisedLayer};
use super::record::{Detached, ExporterRecord};
use super::roles::{InitializerRole, Roles};
use super::support::{self, SupportSurvey};
use super::{NEWEST_OPSET, damaged, is_standard, proto};
use crate::error::{Fallible, ensure};
use crate::known::ConstantFolder;
use crate::{FormatError, ImportOptions, Statistics};

/// The module, and those of its weights that may be constants.
pub fn import(
    path: &Path,
    model: &proto::Model,
    options: &ImportOptions,
) -> Result<(Module, Vec<Weight>), FormatError> {
    let graph = model.graph.as_ref().ok_or_else(|| damaged(path, "it has no graph"))?;
    let opset = standard_opset(&model.opsets).ok_or_else(|| damaged(path, "it names no opset"))?;
    let at_file = |why: String| FormatError::new(path, why);
    let newest = model.functions.iter().filter_map(|f| standard_opset(&f.opsets)).fold(opset, i64::max);
    if newest > NEWEST_OPSET {
        return Err(at_file(format!(
            "it uses opset {newest}, and the newest that is supported is {NEWEST_OPSET}"
        )));
    }
    let (b, functions) = (Builder::default(), model.functions());
    let missing = SupportSurvey::missing(graph, &functions).map_err(at_file)?;
    let stored: FxHashSet<_> = graph.initializers.iter().map(|tensor| &tensor.name).collect();
    let given = || graph.inputs.iter().filter(|input| !stored.contains(&input.name));
    let first = given().find_map(|input| declared_type(input).ok().filter(|(ty, _)| ty.rank() > 0));
    let importer = OnnxImporter {
        b: &b,
        path,
        statistics: options.statistics,
        stated_batch: first.filter(|_| options.free_batch).and_then(|(ty, _)| ty.shape.first()?.known()),
        folder: ConstantFolder::default(),
        narrow: RefCell::default(),
        levels: RefCell::default(),
        roles: Roles::new(graph, &functions),
        detached: Detached::of(graph),
        doubtful: RefCell::default(),
        lengths: RefCell::default(),
        functions,
    };

    let (mut inputs, mut narrows, mut faults) = (Vec::new(), Vec::new(), Vec::new());
    for input in given() {
        match declared_type(input) {
            Ok((ty, narrow)) => {
                inputs.push((input.name.as_str(), options.input_type(ty)));
                narrows.push(narrow);
            }
            Err(why) => faults.push(at_file(format!("input `{}`: {why}", input.name))),
        }
    }
    let main = b.with_origin(Origin::new(path.display().to_string()), || {
        b.main(&inputs, |arguments| {
            let values = inputs.iter().zip(arguments).zip(narrows).map(|(((name, _), &value), narrow)| {
                let checked = narrow.filter(|&narrow| narrow != UINT64).map_or(value, |narrow| {
                    value.check_range(narrow.range().0, narrow.range().1 + 1, &format!("{narrow} value"))
                });
                (*name, importer.tagged(checked, narrow))
            });
            let scope = NameScope { values: values.collect(), opset, ..NameScope::default() };
            match importer.main(graph, scope, !missing.is_empty(), &mut faults)[..] {
                [output] => output,
                ref outputs => b.tuple(outputs),
            }
        })
    });
    support::refuse(path, missing, faults)?;
    b.module_mut()[main].result_names = graph.outputs.iter().map(|output| output.name.clone()).collect();
    let doubtful = importer.doubtful.take();
    drop(importer);
    let module = b.finish()?.compact();
    module.verify()?;
    Ok((module, doubtful))
}

pub fn standard_opset(opsets: &[proto::Opset]) -> Option<i64> {
    let standard = opsets.iter().find(|opset| is_standard(&opset.domain));
    standard.map(|opset| opset.version).or((!opsets.is_empty()).then_some(NEWEST_OPSET))
}

/// Axes of one name are one symbol, and an axis with no name is a symbol of its own.
fn declared_type(input: &proto::ValueInfo) -> Fallible<(TensorType, Option<Narrow>)> {
    let tensor = input.ty.as_ref().and_then(|ty| ty.tensor.as_ref()).ok_or("it is not a tensor")?;
    let shape = tensor.shape.as_ref().ok_or("the file does not say how many axes it has")?;
    let dims = shape.dims.iter().enumerate().map(|(axis, dim)| match (dim.value, dim.name.as_str()) {
        (Some(size @ 0..), _) => size.into(),
        (_, "" | "?" | "None" | "-1") => Dim::symbol(format!("{}.{axis}", input.name)),
        (_, name) => Dim::symbol(name),
    });
    let (dtype, narrow) = element_of_code(tensor.element)?;
    let ty = TensorType::new(dtype, dims);
    ty.validate()?;
    Ok((ty, narrow))
}

/// The names that a graph or a function's body can see.
#[derive(Default)]
pub struct NameScope<'a, 'g> {
    pub values: FxHashMap<&'a str, Val<'g>>,
    pub outer: Option<&'a NameScope<'a, 'g>>,
    pub opset: i64,
    /// The attributes of the function's call, and then their defaults.
    pub attributes: Vec<(&'a str, &'a proto::Attribute)>,
    /// The nodes that called the enclosing functions, outermost first.
    pub callers: Vec<&'a str>,
    /// The inputs of the innermost function, of which its caller may have left some out.
    pub parameters: &'a [String],
}

impl<'g> NameScope<'_, 'g> {
    fn get(&self, name: &str) -> Option<Val<'g>> {
        self.values.get(name).copied().or_else(|| self.outer?.get(name))
    }
}

pub struct OnnxImporter<'g> {
    pub b: &'g Builder,
    pub path: &'g Path,
    pub statistics: Statistics,
    /// The size that the file gives the inputs' first axis, if that has been freed.
    pub stated_batch: Option<i64>,
    pub folder: ConstantFolder,
    /// The values that carry integers of another type.
    narrow: RefCell<FxHashMap<Node, Narrow>>,
    /// For integers that quantisation has made, the same numbers as floats, through which gradients pass.
    pub levels: RefCell<FxHashMap<Node, Val<'g>>>,
    functions: proto::Functions<'g>,
    roles: Roles<'g>,
    detached: Detached<'g>,
    doubtful: RefCell<Vec<Weight>>,
    /// Each mask that has been counted, its `length`, and the size that this defines.
    lengths: RefCell<Vec<(Val<'g>, Val<'g>, Dim)>>,
}

impl<'g> OnnxImporter<'g> {
    pub fn narrow(&self, value: Val<'g>) -> Option<Narrow> {
        self.narrow.borrow().get(&value.node()).copied()
    }

    /// `value` as a node of its own, which is remembered to carry `narrow`, or no other type.
    pub fn tagged(&self, value: Val<'g>, narrow: Option<Narrow>) -> Val<'g> {
        if narrow.is_none() && self.narrow(value).is_none() {
            return value;
        }
        let copy = value.apply(anfora_ir::ops::Identity {});
        self.narrow.borrow_mut().extend(narrow.map(|narrow| (copy.node(), narrow)));
        copy
    }

    pub fn length(&self, mask: Val<'g>, bound: &Dim) -> Dim {
        let mut lengths = self.lengths.borrow_mut();
        if let Some((.., size)) =
            lengths.iter().find(|(own, length, _)| *own == mask && length.data().graph == self.b.graph())
        {
            return size.clone();
        }
        let size = Dim::symbol(format!("count#{}", lengths.len() + 1));
        let length =
            mask.count_true().apply(anfora_ir::ops::Length { size: size.clone(), bound: bound.clone() });
        lengths.push((mask, length, size.clone()));
        size
    }

    /// An output of the current graph, which keeps that graph's lengths alive.
    pub fn after_lengths(&self, output: Val<'g>) -> Val<'g> {
        let lengths = self.lengths.borrow();
        let own = lengths.iter().filter(|(_, length, _)| length.data().graph == self.b.graph());
        own.fold(output, |y, (_, length, _)| self.tagged(y.depend(*length), self.narrow(output)))
    }

    fn fold(&self, value: Val<'g>) -> Val<'g> {
        let folded = self.folder.fold(value);
        if folded == value { value } else { self.tagged(folded, self.narrow(value)) }
    }

    /// The outputs of the main graph. After a fault it goes on with stand-ins, to find the others too.
    fn main<'a>(
        &self,
        graph: &'a proto::Graph,
        mut scope: NameScope<'a, 'g>,
        lacks_operators: bool,
        faults: &mut Vec<FormatError>,
    ) -> Vec<Val<'g>> {
        let at_file = |why: String| FormatError::new(self.path, why);
        faults.extend(self.store(graph, &mut scope).into_iter().map(at_file));
        let declared: FxHashMap<_, _> = graph.values.iter().map(|value| (&value.name, value)).collect();
        let given =
            graph.inputs.iter().map(|input| &input.name).chain(graph.initializers.iter().map(|x| &x.name));
        // The values that are stand-ins, or are computed from one.
        let mut doubtful: FxHashSet<_> = given.filter(|name| scope.get(name).is_none()).collect();
        let unknown = self.b.scalar(DType::F32, 0);
        scope.values.extend(doubtful.iter().map(|name| (name.as_str(), unknown)));
        let layers: FxHashMap<_, _> = quantised::layers(graph).into_iter().map(|x| (x.node, x)).collect();
        for (position, node) in graph.nodes.iter().enumerate() {
            // Whatever a subgraph reads may be a stand-in.
            let mut is_doubtful = node.inputs.iter().any(|name| doubtful.contains(name))
                || !doubtful.is_empty() && node.subgraphs().next().is_some();
            let mut results = self.placed(node, &scope).unwrap_or_default();
            if let (Some(layer), [y], false) = (layers.get(&position), &mut results[..], is_doubtful) {
                *y = self.adaptable(*y, node, layer, &scope).unwrap_or(*y);
            }
            if let Err(fault) = self.b.check() {
                let is_listed = lacks_operators && fault.message == super::call::UNKNOWN_OPERATOR;
                if !is_listed && (!is_doubtful || support::is_about_a_setting(&fault.message)) {
                    faults.push(fault.into());
                }
                let first = node.inputs.first().and_then(|name| scope.get(name)).unwrap_or(unknown);
                let stand_in = |name| match declared.get(name).map(|value| declared_type(value)) {
                    Some(Ok((ty, _))) => self.b.full(ty.dtype, &ty.shape, 1),
                    _ => first,
                };
                (results, is_doubtful) = (node.outputs.iter().map(stand_in).collect(), true);
            }
            doubtful.extend(node.outputs.iter().filter(|name| is_doubtful && !name.is_empty()));
            scope.values.extend(node.outputs.iter().map(String::as_str).zip(results));
        }
        let output = |output: &proto::ValueInfo| match scope.get(&output.name) {
            Some(value) if !matches!(value.ty(), Type::Tuple(_)) => Ok(self.after_lengths(value.loaded())),
            Some(_) => Err(format!("the output `{}` is not a tensor", output.name)),
            None => Err(format!("nothing computes the output `{}`", output.name)),
        };
        graph
            .outputs
            .iter()
            .map(output)
            .filter_map(|found| found.map_err(|why| faults.push(at_file(why))).ok())
            .collect()
    }

    fn adaptable(
        &self,
        y: Val<'g>,
        node: &proto::Node,
        layer: &QuantisedLayer<'_>,
        scope: &NameScope<'_, 'g>,
    ) -> Option<Val<'g>> {
        let x = scope.get(layer.input).filter(|_| !self.b.has_failed())?.loaded();
        let mark = || self.b.apply(anfora_ir::ops::Adaptable { name: layer.matrix.into() }, &[y, x]);
        let is_layer = x.rank() == y.rank() && x.rank() > 0 && x.dtype().is_float() && y.dtype().is_float();
        is_layer.then(|| self.b.with_origin(self.origin(node, scope), mark))
    }

    /// The outputs of a subgraph whose inputs are in `scope`.
    pub fn graph<'a>(&self, graph: &'a proto::Graph, mut scope: NameScope<'a, 'g>) -> Fallible<Vec<Val<'g>>> {
        self.store(graph, &mut scope).into_iter().next().map_or(Ok(()), Err)?;
        self.body(&graph.nodes, graph.outputs.iter().map(|output| &output.name), scope)
    }

    /// Puts a graph's initializers in `scope`, and gives a complaint for each that cannot be read.
    fn store<'a>(&self, graph: &'a proto::Graph, scope: &mut NameScope<'a, 'g>) -> Vec<String> {
        let sparse =
            (!graph.sparse_initializers.is_empty()).then_some("sparse initializers are not supported");
        let (mut complaints, mut names) = (Vec::from_iter(sparse.map(String::from)), FxHashSet::default());
        for stored in &graph.initializers {
            let name = &stored.name;
            let words = stored.words(self.path);
            let packed = stored.narrow().filter(|_| words.is_some());
            let value = match names.insert(name) {
                true => words.unwrap_or_else(|| stored.value(self.path)),
                false => Err("it is stored twice".into()),
            };
            let value = match value.map(|value| (self.roles.of(name, &value), value)) {
                Ok((InitializerRole::Constant, value)) => {
                    let value = self.b.constant(value);
                    self.tagged(
                        packed.map_or(value, |ty| value.unpack(ty.bits as usize, ty.is_signed)),
                        stored.narrow(),
                    )
                }
                Ok((role, value)) => {
                    let weight = self.weight(WeightData::new(name, value, role != InitializerRole::Frozen));
                    self.doubtful.borrow_mut().extend((role == InitializerRole::Doubtful).then_some(weight));
                    self.b.weight(weight)
                }
                Err(why) => {
                    complaints.push(format!("tensor `{name}`: {why}"));
                    continue;
                }
            };
            scope.values.insert(name, value);
        }
        complaints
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
        mut scope: NameScope<'a, 'g>,
    ) -> Fallible<Vec<Val<'g>>> {
        for node in nodes {
            let results = self.placed(node, &scope)?;
            scope.values.extend(node.outputs.iter().map(String::as_str).zip(results));
        }
        outputs
            .map(|name| scope.get(name).ok_or_else(|| format!("nothing computes the output `{name}`")))
            .collect()
    }

    fn origin(&self, node: &proto::Node, scope: &NameScope<'_, 'g>) -> Origin {
        let names: Vec<_> = scope.callers.iter().copied().chain([node.label()]).collect();
        Origin::new(format!("{}, node `{}` ({})", self.path.display(), names.join(" > "), node.op_type))
    }

    /// A node's outputs. A fault is also left with the builder, under the node's name.
    fn placed<'a>(&self, node: &'a proto::Node, scope: &'a NameScope<'a, 'g>) -> Fallible<Vec<Val<'g>>> {
        self.b.with_origin(self.origin(node, scope), || {
            self.node(node, scope).inspect_err(|why| _ = self.b.fail(why))
        })
    }

    fn node<'a>(&self, node: &'a proto::Node, scope: &'a NameScope<'a, 'g>) -> Fallible<Vec<Val<'g>>> {
        let input = |name: &String| match scope.get(name).filter(|_| !name.is_empty()) {
            // Sizes from an enclosing graph are built again here, so that they stay known.
            Some(value) if value.data().graph != self.b.graph() => Ok(Some(self.fold(value))),
            Some(value) => Ok(Some(value)),
            None if name.is_empty() || scope.parameters.contains(name) => Ok(None),
            None => Err(format!("nothing before it computes its input `{name}`")),
        };
        let mut inputs = node.inputs.iter().map(input).collect::<Fallible<Vec<_>>>()?;
        let (record, label) = (ExporterRecord::of(node), node.outputs.first().map_or("", String::as_str));
        let detaches = record.as_ref().is_some_and(|record| record.operator.starts_with("detach"));
        for (at, input) in inputs.iter_mut().enumerate() {
            if detaches || scope.callers.is_empty() && self.detached.inputs.contains(&(label, at)) {
                *input = input.map(|x| if x.dtype().is_float() { x.loaded().stop_gradient() } else { x });
            }
        }
        let padding = record.and_then(|record| record.padding_index()).filter(|_| node.op_type == "Gather");
        let padding = padding.zip(inputs.get(1).copied().flatten());
        let attribute = |attribute: &'a proto::Attribute| match attribute.reference.as_str() {
            "" => Some((attribute.name.as_str(), attribute)),
            wanted => {
                Some((attribute.name.as_str(), scope.attributes.iter().find(|(name, _)| *name == wanted)?.1))
            }
        };
        let attributes: Vec<_> = node.attributes.iter().filter_map(attribute).collect();
        let mut results = match self.functions.get(&node.key()) {
            Some(function) => {
                let arguments = function.inputs.iter().zip(inputs);
                let defaults = function.defaults.iter().map(|default| (default.name.as_str(), default));
                let inner = NameScope {
                    values: arguments.filter_map(|(name, value)| Some((name.as_str(), value?))).collect(),
                    outer: None,
                    opset: standard_opset(&function.opsets).unwrap_or(scope.opset),
                    attributes: attributes.into_iter().chain(defaults).collect(),
                    callers: [&scope.callers[..], &[node.label()]].concat(),
                    parameters: &function.inputs,
                };
                self.body(&function.nodes, function.outputs.iter(), inner)?
            }
            None => OnnxCall::new(self, scope, node, inputs, attributes).lower()?,
        };
        if let (Some((index, indices)), [rows]) = (padding, &mut results[..])
            && rows.dtype().is_float()
        {
            *rows = indices.equal(index).unsqueeze(-1).select(rows.stop_gradient(), *rows);
        }
        if let Some(extra) = node.outputs.iter().skip(results.len()).find(|name| !name.is_empty()) {
            return Err(format!("its output `{extra}` is not supported"));
        }
        ensure!(!self.b.has_failed(), "a node is faulty");
        Ok(results.into_iter().map(|result| self.fold(result)).collect())
    }
}
