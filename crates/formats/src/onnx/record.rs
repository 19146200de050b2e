//! What PyTorch's exporter records: the call that each node came from, and which tensors were parameters.
//!
//! Its optimiser removes and merges nodes and leaves these records alone, so they tell what the module did.

use rustc_hash::{FxHashMap, FxHashSet};

use super::proto;

const TRACED_CALL: &str = "pkg.torch.onnx.fx_node";
const SIGNATURE: &str = "pkg.torch.export.ExportedProgram.graph_signature";
const FOLDED_FROM: &str = "pkg.onnxscript.optimizer.folded_from";

/// Such as `%y : [num_users=1] = call_function[target=torch.ops.aten.mul.Tensor](args = (%x, 2), kwargs = {})`.
pub struct ExporterRecord<'m> {
    pub name: &'m str,
    /// Without its namespace and overload.
    pub operator: &'m str,
    /// A tensor's name starts with `%`.
    arguments: Vec<&'m str>,
    keywords: &'m str,
}

/// How a node holds an argument of its call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum OperandForm {
    Plain,
    Transposed,
    Reshaped,
}

/// What a node's input stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum RecordedOperand<'m> {
    Tensor(&'m str, OperandForm),
    /// A number in the call, or what the exporter fills in for a missing argument.
    Constant,
    Unknown,
}

impl<'m> ExporterRecord<'m> {
    pub fn of(node: &'m proto::Node) -> Option<Self> {
        let (name, rest) =
            proto::lookup(&node.metadata, TRACED_CALL)?.strip_prefix('%')?.split_once(" : ")?;
        let (target, rest) = rest.split_once("target=torch.ops.aten.")?.1.split_once("](args = (")?;
        let (listed, keywords) = rest.rsplit_once("), kwargs = ")?;
        let mut depth = 0_i64;
        let is_boundary = |c: char| {
            depth += i64::from(matches!(c, '(' | '[')) - i64::from(matches!(c, ')' | ']'));
            c == ',' && depth == 0
        };
        let arguments = listed.split(is_boundary).map(str::trim).filter(|text| !text.is_empty()).collect();
        Some(Self { name, operator: target.split('.').next()?, arguments, keywords })
    }

    /// The tensors among the arguments, also those in lists.
    pub fn tensors(&self) -> impl Iterator<Item = &'m str> {
        self.arguments.iter().chain([&self.keywords]).flat_map(|text| tensors_in(text))
    }

    /// The row of an embedding that gets no gradient.
    pub fn padding_index(&self) -> Option<i64> {
        let by_keyword = || self.keywords.split_once("padding_idx: ")?.1.split([',', '}']).next();
        let text =
            self.arguments.get(2).copied().or_else(by_keyword).filter(|_| self.operator == "embedding");
        text?.parse().ok().filter(|&index| index >= 0)
    }

    /// What input `at` of one of this call's nodes stands for, or would if the node had it.
    pub fn operand(&self, node: &proto::Node, at: usize) -> RecordedOperand<'m> {
        let (operator, op_type) = (self.operator.trim_matches('_'), node.op_type.as_str());
        let plain = |position| (self.arguments.get(position).copied(), OperandForm::Plain);
        let (argument, form) = match (operator, op_type, at) {
            ("linear", "MatMul", 1) => (plain(1).0, OperandForm::Transposed),
            ("linear", "Gemm", 1) if node.int("transB") != Some(1) => (plain(1).0, OperandForm::Transposed),
            ("linear", "Transpose", _) => plain(1),
            ("linear", "Add", 1) => plain(2),
            ("linear", "Gemm" | "MatMul", _) | ("embedding", "Gather", _) => plain(at),
            ("addmm", "Gemm", ..3) => plain((at + 1) % 3),
            (_, "Conv" | "ConvTranspose", _) if operator.starts_with("conv") => plain(at),
            (_, "BatchNormalization", _) if operator.contains("batch_norm") => plain(at),
            ("instance_norm", "InstanceNormalization", _) | ("prelu", "PRelu", 0) => plain(at),
            ("prelu", "PRelu", 1) => (plain(1).0, OperandForm::Reshaped),
            (
                "layer_norm" | "native_layer_norm" | "rms_norm",
                "LayerNormalization" | "RMSNormalization",
                1..,
            )
            | ("group_norm" | "native_group_norm", "GroupNormalization", 1..) => plain(at + 1),
            ("rms_norm", "Mul", 1) if node.outputs.iter().any(|name| name == self.name) => plain(2),
            ("group_norm", "InstanceNormalization", 1..) => return RecordedOperand::Constant,
            ("group_norm", "Mul", 1) => (plain(2).0, OperandForm::Reshaped),
            ("group_norm", "Add", 1) => (plain(3).0, OperandForm::Reshaped),
            ("cat", "Concat", _) => match self.tensors().collect::<Vec<_>>() {
                all if all.len() == node.inputs.len() && at < all.len() => {
                    return RecordedOperand::Tensor(all[at], OperandForm::Plain);
                }
                _ => return RecordedOperand::Unknown,
            },
            ("mm" | "bmm", "MatMul", _) => plain(at),
            // The arguments that follow a unary operator's first are not in the order of the node's inputs.
            (_, "Add" | "Sub" | "Mul" | "Div" | "Pow" | "MatMul" | "Where", _) | (_, _, 0)
                if operator.eq_ignore_ascii_case(op_type) =>
            {
                plain(at)
            }
            _ => return RecordedOperand::Unknown,
        };
        argument
            .and_then(|text| text.strip_prefix('%'))
            .map_or(RecordedOperand::Constant, |name| RecordedOperand::Tensor(name, form))
    }
}

fn tensors_in(text: &str) -> impl Iterator<Item = &str> {
    text.split('%').skip(1).filter_map(|rest| rest.split([',', ']', ')', '}', ' ']).next())
}

/// The module's parameters and buffers.
#[derive(Default)]
pub struct ExportSignature<'m> {
    /// Each one's name in the module, under its name in the records.
    pub targets: FxHashMap<&'m str, &'m str>,
    /// Whether each is a parameter, by its name in the module.
    pub is_parameter: FxHashMap<&'m str, bool>,
    /// What the exporter computed each of these initializers from.
    pub sources: FxHashMap<&'m str, Vec<&'m str>>,
}

impl<'m> ExportSignature<'m> {
    pub fn of(graph: &'m proto::Graph) -> Self {
        let mut signature = Self::default();
        for line in proto::lookup(&graph.metadata, SIGNATURE).unwrap_or_default().lines() {
            let Some((head, rest)) = line.split_once(" target='") else { continue };
            let Some(((name, kind), (target, _))) = head.split_once(": ").zip(rest.split_once('\'')) else {
                continue;
            };
            signature.targets.insert(name, target);
            signature.is_parameter.insert(target, kind == "PARAMETER");
        }
        let sources = graph.values.iter().filter_map(|value| {
            let quoted = proto::lookup(&value.metadata, FOLDED_FROM)?.split('\'').skip(1).step_by(2);
            Some((value.name.as_str(), quoted.collect()))
        });
        Self { sources: sources.collect(), ..signature }
    }

    /// The parameters that an initializer was computed from.
    pub fn parameters_in(&self, name: &str) -> impl Iterator<Item = &'m str> {
        let sources = self.sources.get(name).into_iter().flatten().copied();
        sources.filter(|source| self.is_parameter.get(source) == Some(&true))
    }
}

/// The inputs through which no gradient is to pass, where the optimiser has removed the `detach` itself.
#[derive(Default)]
pub struct Detached<'m> {
    /// A node's first output, and the position of the input.
    pub inputs: FxHashSet<(&'m str, usize)>,
    /// The calls that took a detached tensor, where it cannot be told which input that is.
    pub lost: Vec<&'m str>,
}

impl<'m> Detached<'m> {
    pub fn of(graph: &'m proto::Graph) -> Self {
        let nodes = proto::nested(&graph.nodes);
        let recorded: Vec<_> =
            nodes.into_iter().filter_map(|node| Some((node, ExporterRecord::of(node)?))).collect();
        let calls: FxHashSet<_> = recorded.iter().map(|(_, record)| record.name).collect();
        let makers: FxHashMap<_, _> = recorded
            .iter()
            .flat_map(|(node, record)| node.outputs.iter().map(|output| (output.as_str(), record.name)))
            .collect();
        let given: FxHashSet<_> = graph.inputs.iter().map(|input| input.name.as_str()).collect();
        let is_removed =
            |name: &str| name.starts_with("detach") && !calls.contains(name) && !given.contains(name);
        let (mut detached, mut found) = (Self::default(), FxHashSet::default());
        for (node, record) in recorded.iter().filter(|(_, record)| record.tensors().any(is_removed)) {
            let is_plain =
                |name| calls.contains(name) || given.contains(name) || is_stored(name) || is_removed(name);
            for (at, input) in node.inputs.iter().enumerate() {
                let is_detached = match (record.operand(node, at), makers.get(&**input)) {
                    (RecordedOperand::Tensor(name, _), _) => is_removed(name),
                    // It comes from another call, which this one does not name.
                    (RecordedOperand::Unknown, Some(&maker)) => {
                        maker != record.name && record.tensors().all(|name| name != maker && is_plain(name))
                    }
                    (RecordedOperand::Unknown, None) => {
                        given.contains(&**input) && record.tensors().all(is_removed)
                    }
                    (RecordedOperand::Constant, _) => false,
                };
                if let Some(output) = node.outputs.first().filter(|_| is_detached) {
                    detached.inputs.insert((output, at));
                    found.insert(record.name);
                }
            }
            detached.lost.push(record.name);
        }
        detached.lost.retain(|name| found.insert(name));
        detached
    }
}

/// The operators whose results may hold a part of a parameter many times.
pub const REPEATING: [&str; 3] = ["embedding", "expand", "repeat"];

/// The operator that a call is named after.
pub fn operator_of(call: &str) -> &str {
    call.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('_')
}

/// Whether a name in a record is that of a parameter, a buffer or a constant of the module.
pub fn is_stored(name: &str) -> bool {
    ["p_", "b_", "c_"].iter().any(|prefix| name.starts_with(prefix))
}
