//! Tells weights from constants. ONNX stores both as initializers.
//!
//! PyTorch's exporter records which ones were parameters. For the others, the evidence is how the
//! graph uses them, what they are called and what they hold.

use anfora_core::Tensor;
use rustc_hash::{FxHashMap, FxHashSet};

use super::proto::{self, Functions, Key};
use super::record::ExportSignature;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InitializerRole {
    Constant,
    /// A weight that no optimizer changes.
    Frozen,
    /// It may be learned, or fixed as a table of positions is. It is trained only on request.
    Doubtful,
    Trained,
}

/// How an operator uses an operand, from the weakest sign of a weight to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum OperandUse {
    /// A bound, an exponent, a mask or a size.
    Setting,
    /// What data is standardised by: it is subtracted, or it divides.
    Standard,
    Arithmetic,
    /// It is added to a matmul, or scales or shifts the result of a norm.
    Bias,
    /// The operand of a layer that exists to be learned.
    Layer,
    Statistic,
    /// What quantised integers are multiplied or divided by.
    Scale,
}

const EXPORTED_KIND: &str = "pkg.torch.export.graph_signature.InputSpec.kind";

/// Adding a value this low to a logit hides it.
const MASKING: f64 = -1e4;

pub struct Roles<'m> {
    uses: FxHashMap<&'m str, OperandUse>,
    /// Whether each tensor that the exporter describes was a parameter.
    declared: FxHashMap<&'m str, bool>,
    /// What the exporter computed from parameters.
    derived: FxHashSet<&'m str>,
    /// How many subgraphs store a tensor of each name.
    nested: FxHashMap<&'m str, usize>,
}

impl<'m> Roles<'m> {
    pub fn new(graph: &'m proto::Graph, functions: &Functions<'m>) -> Self {
        let signature = ExportSignature::of(graph);
        let (derived, fixed): (FxHashSet<_>, FxHashSet<_>) =
            signature.sources.keys().partition(|name| signature.parameters_in(name).next().is_some());
        let marked = graph.values.iter().chain(&graph.inputs).filter_map(|value| {
            Some((value.name.as_str(), proto::lookup(&value.metadata, EXPORTED_KIND)? == "PARAMETER"))
        });
        // What the exporter computed from buffers and constants alone is a constant.
        let fixed = fixed.into_iter().filter(|_| !signature.targets.is_empty()).map(|name| (name, false));
        let mut declared: FxHashMap<_, _> = fixed.chain(marked).collect();
        // What a repair has parted is named after the module's tensor, perhaps with its form.
        for tensor in &graph.initializers {
            let stem = tensor.name.trim_end_matches(".T").trim_end_matches(".reshaped");
            declared.extend(signature.is_parameter.get(stem).map(|&is| (tensor.name.as_str(), is)));
        }
        let stored: FxHashSet<_> = graph.initializers.iter().map(|tensor| &tensor.name).collect();
        let given = graph.inputs.iter().map(|input| &input.name).filter(|name| !stored.contains(name));
        let narrow = graph.initializers.iter().filter(|tensor| tensor.narrow().is_some());
        let levels = narrow.map(|tensor| tensor.name.as_str()).collect();
        let mut nested = FxHashMap::default();
        let nodes = proto::nested(&graph.nodes);
        for tensor in nodes.iter().flat_map(|node| node.subgraphs()).flat_map(|graph| &graph.initializers) {
            *nested.entry(tensor.name.as_str()).or_default() += 1;
        }
        Self {
            uses: uses(functions, &graph.nodes, given, &levels, &mut FxHashMap::default()),
            declared,
            derived,
            nested,
        }
    }

    pub fn is_nested(&self, name: &str) -> bool {
        self.nested.contains_key(name)
    }

    pub fn of(&self, name: &str, value: &Tensor) -> InitializerRole {
        // Weights are written back by name, so each needs a name of its own.
        let is_ambiguous = self.nested.get(name).is_some_and(|&count| count > 1);
        if !value.dtype().is_float() || value.is_empty() || is_ambiguous {
            return InitializerRole::Constant;
        }
        let last_word = name.rsplit(['.', '/', '_']).next().unwrap_or(name).to_lowercase();
        let sounds_learned = matches!(&*last_word, "weight" | "bias" | "gamma" | "beta" | "kernel");
        let is_learned = match (self.uses.get(name), self.declared.get(name)) {
            (Some(OperandUse::Statistic), _) => return InitializerRole::Frozen,
            (Some(OperandUse::Scale), _) | (None | Some(OperandUse::Setting), None) => false,
            (_, Some(&is_parameter)) => is_parameter,
            // The exporter fills in the scale or the bias that a layer does not have.
            (Some(OperandUse::Layer), _) => sounds_learned || self.declared.is_empty() || !is_neutral(value),
            _ if is_mask(value) => false,
            _ if sounds_learned || self.derived.contains(name) => true,
            (Some(OperandUse::Bias), _) if value.shape().iter().filter(|&&size| size > 1).count() <= 1 => {
                !value.shape().is_empty()
            }
            (Some(OperandUse::Bias | OperandUse::Arithmetic), _) if value.len() > 1 => {
                return InitializerRole::Doubtful;
            }
            _ => false,
        };
        if is_learned { InitializerRole::Trained } else { InitializerRole::Constant }
    }
}

fn is_neutral(value: &Tensor) -> bool {
    value.shape().len() == 1
        && [0.0, 1.0].iter().any(|&same| value.scalars().all(|number| number.as_f64() == same))
}

/// Whether a tensor hides logits, or is a pattern of zeros and ones.
fn is_mask(value: &Tensor) -> bool {
    let numbers = || value.scalars().map(|number| number.as_f64());
    let has = |wanted: f64| numbers().any(|number| number == wanted);
    numbers().any(|number| number <= MASKING || !number.is_finite())
        || numbers().all(|number| number == 0.0 || number == 1.0) && has(0.0) && has(1.0)
}

/// The strongest use of each value. `bodies` remembers them for the model's functions, none of which recurses.
fn uses<'m>(
    functions: &Functions<'m>,
    nodes: &'m [proto::Node],
    inputs: impl Iterator<Item = &'m String>,
    levels: &FxHashSet<&'m str>,
    bodies: &mut FxHashMap<Key<'m>, Vec<Option<OperandUse>>>,
) -> FxHashMap<&'m str, OperandUse> {
    let nodes = proto::nested(nodes);
    let flow = DataFlow::of(&nodes, inputs, levels);
    let mut found = FxHashMap::<&str, OperandUse>::default();
    for node in nodes.iter().rev() {
        let (key, callee) = (node.key(), functions.get(&node.key()));
        if let Some(function) = callee.filter(|_| !bodies.contains_key(&key)) {
            let inner = uses(functions, &function.nodes, function.inputs.iter(), levels, bodies);
            bodies.insert(key, function.inputs.iter().map(|name| inner.get(&**name).copied()).collect());
        }
        let of_result = node.outputs.iter().filter_map(|name| found.get(&**name).copied()).max();
        for (at, input) in node.inputs.iter().enumerate() {
            let usage = match callee {
                Some(_) => bodies[&key].get(at).copied().flatten(),
                None if only_moves(&node.op_type, at) => of_result.or(Some(OperandUse::Arithmetic)),
                None if at == 0 && flow.picks_fixed_rows(node) => of_result.or(Some(OperandUse::Arithmetic)),
                None => flow.use_beside(node, at).or(Some(direct_use(&node.op_type, at))),
            };
            if let Some(usage) = usage {
                found
                    .entry(input)
                    .and_modify(|strongest| *strongest = usage.max(*strongest))
                    .or_insert(usage);
            }
        }
    }
    found
}

/// What is known of the values that nodes compute.
struct DataFlow<'a, 'm> {
    makers: FxHashMap<&'m str, &'m proto::Node>,
    /// Those that depend on the contents of an input.
    data: FxHashSet<&'m str>,
    /// The stored tensors of narrow integers, which quantised weights are.
    levels: &'a FxHashSet<&'m str>,
}

impl<'a, 'm> DataFlow<'a, 'm> {
    fn of(
        nodes: &[&'m proto::Node],
        inputs: impl Iterator<Item = &'m String>,
        levels: &'a FxHashSet<&'m str>,
    ) -> Self {
        let (mut makers, mut data) =
            (FxHashMap::default(), inputs.map(String::as_str).collect::<FxHashSet<_>>());
        for &node in nodes {
            let outputs = || node.outputs.iter().map(String::as_str);
            makers.extend(outputs().map(|output| (output, node)));
            data.extend(node.subgraphs().flat_map(|graph| &graph.inputs).map(|input| input.name.as_str()));
            let measures = matches!(&*node.op_type, "Shape" | "Size");
            if node.subgraphs().next().is_some()
                || !measures && node.inputs.iter().any(|name| data.contains(&**name))
            {
                data.extend(outputs());
            }
        }
        Self { makers, data, levels }
    }

    /// As a table of positions is read, and no embedding of tokens.
    fn picks_fixed_rows(&self, node: &proto::Node) -> bool {
        node.op_type == "Gather" && node.inputs.get(1).is_some_and(|rows| !self.data.contains(&**rows))
    }

    /// The node that computes a value, through any that only move it.
    fn maker(&self, name: &str) -> Option<&'m proto::Node> {
        let before = |node: &&'m proto::Node| {
            self.makers.get(&**node.inputs.first()?).copied().filter(|_| only_moves(&node.op_type, 0))
        };
        // A faulty file may hold a cycle.
        std::iter::successors(self.makers.get(name).copied(), before).take(8).last()
    }

    /// Whether a value is the result of a norm that has no scale of its own, or is written out.
    fn is_normalised(&self, name: &str) -> bool {
        let is_root = |name: &String| {
            self.maker(name).is_some_and(|node| matches!(&*node.op_type, "Sqrt" | "Reciprocal"))
        };
        self.maker(name).is_some_and(|node| match &*node.op_type {
            "Div" | "Mul" => node.inputs.iter().any(is_root),
            other => other.ends_with("Normalization"),
        })
    }

    /// The use that the other operand of a sum or a product shows.
    fn use_beside(&self, node: &proto::Node, at: usize) -> Option<OperandUse> {
        let other = node.inputs.get(at ^ 1).filter(|_| node.inputs.len() == 2)?;
        let is_quantised = || {
            self.maker(other).is_some_and(|maker| {
                matches!(&*maker.op_type, "DynamicQuantizeLinear" | "MatMulInteger" | "ConvInteger")
                    || maker.op_type == "Cast"
                        && maker.inputs.iter().any(|name| self.levels.contains(&**name))
            })
        };
        match (&*node.op_type, self.maker(other)?) {
            ("Mul", _) if is_quantised() => Some(OperandUse::Scale),
            ("Mul", _) => self.is_normalised(other).then_some(OperandUse::Bias),
            ("Add", maker) => match &*maker.op_type {
                "MatMul" | "MatMulNBits" | "Einsum" | "Gemm" | "Conv" | "ConvTranspose" => {
                    Some(OperandUse::Bias)
                }
                "Mul" => maker.inputs.iter().any(|name| self.is_normalised(name)).then_some(OperandUse::Bias),
                _ => None,
            },
            _ => None,
        }
    }
}

fn only_moves(op_type: &str, operand: usize) -> bool {
    let is_view = matches!(
        op_type,
        "Identity"
            | "Cast"
            | "CastLike"
            | "Transpose"
            | "Reshape"
            | "Flatten"
            | "Squeeze"
            | "Unsqueeze"
            | "Slice"
            | "Split"
    );
    is_view && operand == 0
}

fn direct_use(op_type: &str, operand: usize) -> OperandUse {
    match (op_type, operand) {
        ("BatchNormalization", 3 | 4) => OperandUse::Statistic,
        ("QuantizeLinear" | "DequantizeLinear" | "QLinearConv" | "QLinearMatMul", 1..)
        | ("MatMulNBits", 1..=4) => OperandUse::Scale,
        ("MatMulNBits", 5) => OperandUse::Bias,
        ("MatMul" | "Gemm" | "Einsum", _)
        | ("Gather", 0)
        | ("Conv" | "ConvTranspose" | "PRelu", 1..)
        | ("RNN" | "GRU" | "LSTM", 1..=3 | 7) => OperandUse::Layer,
        (norm, 1 | 2) if norm.ends_with("Normalization") => OperandUse::Layer,
        ("Attention" | "LinearAttention", 0..=2)
        | ("CausalConvWithState", 1 | 2)
        | ("GroupedMatMul", 1 | 3) => OperandUse::Layer,
        ("Sub" | "Div", 1) => OperandUse::Standard,
        ("Add" | "Sum" | "Mul" | "Sub" | "Concat", _) => OperandUse::Arithmetic,
        ("Shape" | "Size" | "Range" | "Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual", _)
        | ("Max" | "Min" | "Pow" | "Trilu", _)
        | (_, 1..) => OperandUse::Setting,
        _ => OperandUse::Arithmetic,
    }
}
