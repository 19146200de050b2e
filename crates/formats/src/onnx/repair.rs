//! Undoes what PyTorch's exporters do to a module's parameters: merging those that are equal, copying
//! those that are shared or repeated, and dropping biases that are zero. No output changes.

use std::path::Path;

use anfora_core::Tensor;
use rustc_hash::{FxHashMap, FxHashSet};

use super::damage::has_folded_norm;
use super::edit::Edits;
use super::proto;
use super::record::{ExportSignature, ExporterRecord, OperandForm, REPEATING, RecordedOperand, operator_of};
use crate::element::dtype_of_code;

#[derive(Default)]
pub struct Repair {
    pub edits: Edits,
    /// Each initializer that undoes one of the exporter's merges, and the one that it is a copy of.
    pub parted: Vec<(String, String)>,
}

pub fn repair(path: &Path, model: &proto::Model) -> Repair {
    let Some(graph) = model.graph.as_ref().filter(|_| model.producer == "pytorch") else {
        return Repair::default();
    };
    let nested = proto::nested(&graph.nodes);
    let values =
        nested.iter().flat_map(|node| &node.outputs).chain(graph.inputs.iter().map(|input| &input.name));
    let floats = graph.initializers.iter().filter(|tensor| tensor.is_float());
    let mut mender = Mender {
        graph,
        signature: ExportSignature::of(graph),
        floats: floats.map(|tensor| (tensor.name.as_str(), tensor)).collect(),
        taken: values.chain(graph.initializers.iter().map(|tensor| &tensor.name)).cloned().collect(),
        homes: FxHashMap::default(),
        repair: Repair::default(),
    };
    mender.part_aliases();
    mender.part_by_records();
    mender.restore_biases();
    mender.drop_unused();
    mender.tie_transposes(path);
    mender.tie_repetitions(path);
    mender.repair
}

struct Mender<'m> {
    graph: &'m proto::Graph,
    signature: ExportSignature<'m>,
    floats: FxHashMap<&'m str, &'m proto::Tensor>,
    taken: FxHashSet<String>,
    /// The initializer for each of the module's tensors, in each form that nodes hold it in.
    homes: FxHashMap<(&'m str, OperandForm), String>,
    repair: Repair,
}

impl<'m> Mender<'m> {
    fn fresh_name(&mut self, wanted: &str) -> String {
        let numbered = (1..).map(|number| format!("{wanted}_{number}"));
        let name = [wanted.to_owned()].into_iter().chain(numbered).find(|name| !self.taken.contains(name));
        self.taken.extend(name.clone());
        name.unwrap_or_default()
    }

    fn copy(&mut self, original: &proto::Tensor, name: String) -> String {
        self.repair.edits.added.push(proto::Tensor { name: name.clone(), ..original.clone() });
        self.repair.parted.push((name.clone(), original.name.clone()));
        name
    }

    fn inputs(&self, node: usize) -> &[String] {
        self.repair.edits.rewired.get(&node).unwrap_or(&self.graph.nodes[node].inputs)
    }

    fn rewire(&mut self, node: usize, at: usize, name: String) {
        if self.inputs(node).get(at) != Some(&name) {
            let mut inputs = self.inputs(node).to_vec();
            inputs.resize(inputs.len().max(at + 1), String::new());
            inputs[at] = name;
            self.repair.edits.rewired.insert(node, inputs);
        }
    }

    /// The older exporter starts a graph with an `Identity` for each parameter that it has merged.
    fn part_aliases(&mut self) {
        let graph = self.graph;
        let is_alias = |node: &&proto::Node| node.op_type == "Identity" && node.metadata.is_empty();
        let mut layers = FxHashMap::<&str, String>::default();
        for node in &graph.nodes {
            let known = node.name.starts_with('/').then(|| layer_of(&node.name));
            layers.extend(node.inputs.iter().filter_map(|input| Some((input.as_str(), known.clone()?))));
        }
        for (at, node) in graph.nodes.iter().take_while(is_alias).enumerate() {
            let ([input], [output]) = (&node.inputs[..], &node.outputs[..]) else { continue };
            let Some(&original) = self.floats.get(&**input) else { continue };
            // A transposed weight has lost its name, and one layer that is called twice makes two of them.
            let is_another = match output.starts_with("onnx::") {
                true => layers.get(&**input).zip(layers.get(&**output)).is_some_and(|(a, b)| a != b),
                false => !output.starts_with('/') && output.parse::<u64>().is_err(),
            };
            if is_another && graph.outputs.iter().all(|port| port.name != *output) {
                self.copy(original, output.clone());
                self.repair.edits.dropped_nodes.insert(at);
            }
        }
    }

    /// Gives each of the module's tensors one initializer, and each initializer one meaning.
    fn part_by_records(&mut self) {
        let mut uses = Vec::new();
        for (position, node) in self.graph.nodes.iter().enumerate() {
            let record = ExporterRecord::of(node).filter(|_| !has_folded_norm(node));
            for (at, input) in node.inputs.iter().enumerate() {
                let Some(&tensor) = self.floats.get(&**input) else { continue };
                let operand = match record
                    .as_ref()
                    .map_or(RecordedOperand::Unknown, |record| record.operand(node, at))
                {
                    RecordedOperand::Tensor(name, form) => {
                        let target = self.signature.targets.get(name);
                        target
                            .map_or(RecordedOperand::Unknown, |target| RecordedOperand::Tensor(target, form))
                    }
                    other => other,
                };
                uses.push((position, at, tensor, operand));
            }
        }
        // An initializer stays with the tensor that it is named after, or was computed from.
        let mut claimed = FxHashSet::default();
        for &(.., tensor, operand) in &uses {
            let (name, RecordedOperand::Tensor(target, form)) = (tensor.name.as_str(), operand) else {
                continue;
            };
            let is_own = name == target && form != OperandForm::Transposed
                || self.signature.sources.get(name).is_some_and(|sources| sources.contains(&target));
            if is_own && !self.homes.contains_key(&(target, form)) && claimed.insert(name) {
                self.homes.insert((target, form), name.into());
            }
        }
        let mut constants = FxHashMap::<&str, String>::default();
        for (position, at, tensor, operand) in uses {
            let name = tensor.name.as_str();
            let is_learned = self.signature.is_parameter.get(name) == Some(&true)
                || self.signature.parameters_in(name).next().is_some();
            let home = match operand {
                RecordedOperand::Tensor(target, form) if self.homes.contains_key(&(target, form)) => {
                    let home = &self.homes[&(target, form)];
                    // Folding with a neighbour, as with a batch norm, makes another tensor of it.
                    let is_alike = self.floats.get(&**home).is_none_or(|home| home.dims == tensor.dims);
                    if !is_alike || self.signature.parameters_in(name).count() > 1 {
                        continue;
                    }
                    home.clone()
                }
                RecordedOperand::Tensor(target, form) => {
                    let suffix = match form {
                        OperandForm::Plain => "",
                        OperandForm::Transposed => ".T",
                        OperandForm::Reshaped => ".reshaped",
                    };
                    let own = self.fresh_name(&format!("{target}{suffix}"));
                    self.homes.insert((target, form), own.clone());
                    self.copy(tensor, own)
                }
                RecordedOperand::Constant if is_learned => match constants.get(name) {
                    Some(constant) => constant.clone(),
                    None => {
                        let own = self.fresh_name("val_constant");
                        constants.insert(name, own.clone());
                        self.copy(tensor, own)
                    }
                },
                _ => continue,
            };
            self.rewire(position, at, home);
        }
    }

    fn restore_biases(&mut self) {
        for (position, node) in self.graph.nodes.iter().enumerate() {
            let Some((target, zeros)) = self.dropped_bias(node) else { continue };
            if !self.homes.contains_key(&(target, OperandForm::Plain)) {
                let name = self.fresh_name(target);
                self.repair.edits.added.push(proto::Tensor::new(&name, &zeros));
                self.homes.insert((target, OperandForm::Plain), name);
            }
            self.rewire(position, 2, self.homes[&(target, OperandForm::Plain)].clone());
        }
    }

    fn dropped_bias(&self, node: &'m proto::Node) -> Option<(&'m str, Tensor)> {
        let ([_, weight], false) = (&node.inputs[..], has_folded_norm(node)) else { return None };
        let RecordedOperand::Tensor(name, _) = ExporterRecord::of(node)?.operand(node, 2) else {
            return None;
        };
        let weight = self.floats.get(&**weight)?;
        let size = match node.op_type.as_str() {
            "Conv" => *weight.dims.first()?,
            "ConvTranspose" => weight.dims.get(1)?.checked_mul(node.int("group").unwrap_or(1))?,
            "Gemm" => *weight.dims.get(usize::from(node.int("transB") != Some(1)))?,
            _ => return None,
        };
        let zeros = Tensor::zeros(dtype_of_code(weight.data_type).ok()?, &[size.try_into().ok()?]).ok()?;
        Some((self.signature.targets.get(name)?, zeros))
    }

    fn drop_unused(&mut self) {
        let (graph, rewired) = (self.graph, &self.repair.edits.rewired);
        let inner =
            graph.nodes.iter().flat_map(proto::Node::subgraphs).flat_map(|graph| proto::nested(&graph.nodes));
        let used: FxHashSet<_> = (0..graph.nodes.len())
            .flat_map(|node| self.inputs(node))
            .chain(inner.flat_map(|node| &node.inputs))
            .chain(graph.outputs.iter().map(|output| &output.name))
            .collect();
        let former = rewired.keys().flat_map(|&node| &graph.nodes[node].inputs);
        self.repair.edits.dropped = former.filter(|name| !used.contains(name)).cloned().collect();
    }

    /// Computes a stored transpose from its matrix again.
    fn tie_transposes(&mut self, path: &Path) {
        let edits = &self.repair.edits;
        let all = self.graph.initializers.iter().filter(|tensor| !edits.dropped.contains(&tensor.name));
        let matrices = all.chain(&edits.added).filter(|tensor| tensor.is_float() && tensor.dims.len() == 2);
        let by_name: FxHashMap<_, _> =
            matrices.clone().map(|tensor| (tensor.name.as_str(), tensor)).collect();
        let transposed: FxHashMap<_, _> = self
            .homes
            .iter()
            .filter(|((_, form), _)| *form == OperandForm::Transposed)
            .map(|(&(target, _), home)| (home.as_str(), target))
            .collect();
        let is_nameless =
            |tensor: &&proto::Tensor| tensor.name.starts_with("onnx::") || tensor.name.starts_with("val_");
        let named: Vec<_> = matrices.clone().filter(|tensor| !is_nameless(tensor)).collect();
        let mut ties = Vec::new();
        for copy in matrices {
            let source = transposed
                .get(&*copy.name)
                .copied()
                .or_else(|| self.signature.parameters_in(&copy.name).next());
            let recorded = source
                .map(|target| self.homes.get(&(target, OperandForm::Plain)).map_or(target, String::as_str));
            let candidates = match recorded {
                Some(name) => Vec::from_iter(by_name.get(name).copied()),
                None if is_nameless(&copy) => named.clone(),
                None => continue,
            };
            let mut candidates = candidates
                .into_iter()
                .filter(|matrix| matrix.name != copy.name && matrix.data_type == copy.data_type)
                .filter(|matrix| matrix.dims.iter().rev().eq(&copy.dims))
                .peekable();
            let Some(value) = candidates.peek().and_then(|_| copy.value(path).ok()) else { continue };
            // With no record to go by, matrices that were filled with one value are transposes by chance.
            if recorded.is_some() || value.scalars().any(|element| element != value.get(0)) {
                let matrix =
                    candidates.find(|matrix| matrix.value(path).is_ok_and(|x| is_transpose(&x, &value)));
                ties.extend(matrix.map(|matrix| (copy.name.clone(), matrix.name.clone())));
            }
        }
        for (copy, matrix) in ties {
            self.repair.edits.first.push(proto::Node::new("Transpose", vec![matrix], &copy));
            self.repair.edits.added.retain(|tensor| tensor.name != copy);
            self.repair.parted.retain(|(name, _)| *name != copy);
            self.repair.edits.dropped.insert(copy);
        }
    }

    /// Stores once what the exporter has stored for each row of its example, such as a class token.
    fn tie_repetitions(&mut self, path: &Path) {
        for tensor in self.graph.initializers.iter().filter(|tensor| tensor.is_float()) {
            let name = &tensor.name;
            let [target] = self.signature.parameters_in(name).collect::<Vec<_>>()[..] else { continue };
            let own = format!("{target}.reshaped");
            let is_elsewhere = self.taken.contains(target) || self.taken.contains(&own);
            if !REPEATING.contains(&operator_of(name))
                || is_elsewhere
                || self.repair.edits.dropped.contains(name)
            {
                continue;
            }
            let Some(once) = tensor.value(path).ok().and_then(|value| unrepeated(&value)) else { continue };
            let Ok(sizes) = Tensor::new(&[tensor.dims.len()], &tensor.dims) else { continue };
            let inputs = vec![self.fresh_name(&own), self.fresh_name(&format!("{name}_shape"))];
            let edits = &mut self.repair.edits;
            edits
                .added
                .extend([proto::Tensor::new(&inputs[0], &once), proto::Tensor::new(&inputs[1], &sizes)]);
            edits.first.push(proto::Node::new("Expand", inputs, name));
            edits.dropped.insert(name.clone());
        }
    }
}

/// A tensor without the leading axes along which it only repeats itself, if it has any. One that is
/// filled with a single value repeats along all by chance, and so loses only the first.
fn unrepeated(value: &Tensor) -> Option<Tensor> {
    let is_filled = value.scalars().all(|element| element == value.get(0));
    let (mut shape, mut bytes) = (value.shape().to_vec(), value.bytes());
    for size in shape.split_last_mut()?.1.iter_mut().take(if is_filled { 1 } else { usize::MAX }) {
        let first = bytes.get(..bytes.len().checked_div(*size)?).filter(|first| !first.is_empty())?;
        if bytes.chunks(first.len()).any(|part| part != first) {
            break;
        }
        (*size, bytes) = (1, first);
    }
    Tensor::from_bytes(value.dtype(), &shape, bytes).ok().filter(|_| shape != value.shape())
}

/// The layer in a node's name, such as `/fc_1/MatMul`, without the numbers that count its calls.
fn layer_of(name: &str) -> String {
    let plain = |part: &str| match part.rsplit_once('_') {
        Some((stem, number)) if number.parse::<u64>().is_ok() => stem.to_owned(),
        _ => part.to_owned(),
    };
    name.split('/').map(plain).collect::<Vec<_>>().join("/")
}

fn is_transpose(a: &Tensor, b: &Tensor) -> bool {
    let (rows, columns) = (a.shape()[0], a.shape()[1]);
    (0..a.len()).all(|at| a.get(at) == b.get(at % columns * rows + at / columns))
}
