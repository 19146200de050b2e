//! The layers whose matrices are quantised. LoRA cannot be merged into those, so it is written beside them.

use anfora_core::{DType, Tensor};
use rustc_hash::{FxHashMap, FxHashSet};

use super::edit::Edits;
use super::proto::{self, Node};
use crate::element::code_of;
use crate::error::Fallible;

/// `output` is `input` times the initializer `matrix`.
pub struct QuantisedLayer<'m> {
    pub matrix: &'m str,
    pub input: &'m str,
    /// The position of the node that gives the output.
    pub node: usize,
}

/// LoRA on a quantised matrix. Its factors are the weights `MATRIX.lora_a` and `MATRIX.lora_b`.
#[derive(Clone, Debug, PartialEq)]
pub struct Branch {
    pub matrix: String,
    pub scale: f64,
    /// That of the layer's output.
    pub dtype: DType,
}

/// Those of a main graph, in the three forms that ONNX Runtime's quantisers write.
pub fn layers(graph: &proto::Graph) -> Vec<QuantisedLayer<'_>> {
    let narrow =
        graph.initializers.iter().filter(|tensor| tensor.narrow().is_some() && tensor.dims.len() > 1);
    let stored: FxHashSet<_> = narrow.map(|tensor| &tensor.name).collect();
    let makers: FxHashMap<_, _> =
        graph.nodes.iter().filter_map(|node| Some((node.outputs.first()?, node))).collect();
    let maker = |node: &Node, at: usize, op_type: &str| {
        makers.get(node.inputs.get(at)?).copied().filter(|maker| maker.op_type == op_type)
    };
    let operands = |node| -> Option<[Option<&String>; 2]> {
        let node: &Node = node;
        Some(match &*node.op_type {
            "MatMulNBits" => [node.inputs.first(), node.inputs.get(1)],
            "MatMul" | "Gemm" if node.int("transA").unwrap_or(0) == 0 => {
                let last = maker(node, 1, "Transpose").map_or((node, 1), |transpose| (transpose, 0));
                [node.inputs.first(), maker(last.0, last.1, "DequantizeLinear")?.inputs.first()]
            }
            "Mul" => {
                let sums = (0..2).find_map(|at| maker(maker(node, at, "Cast")?, 0, "MatMulInteger"))?;
                [maker(sums, 0, "DynamicQuantizeLinear")?.inputs.first(), sums.inputs.get(1)]
            }
            _ => return None,
        })
    };
    let layer = |(at, node)| match operands(node)? {
        [Some(input), Some(matrix)] if stored.contains(matrix) => {
            Some(QuantisedLayer { matrix, input, node: at })
        }
        _ => None,
    };
    graph.nodes.iter().enumerate().filter_map(layer).collect()
}

/// The changes that add each branch's term to the outputs of its layers, unless the file has it already.
pub fn branch_off(
    model: &proto::Model,
    branches: &[Branch],
    weights: &[(String, Tensor)],
) -> Fallible<Edits> {
    let (Some(graph), mut edits) = (&model.graph, Edits::default()) else { return Ok(Edits::default()) };
    let layers = layers(graph);
    for Branch { matrix, scale, dtype } in branches {
        let [a, b, factor] = ["a", "b", "scale"].map(|part| format!("{matrix}.lora_{part}"));
        if graph.initializers.iter().any(|tensor| tensor.name == a) {
            continue;
        }
        let factors = weights.iter().filter(|(name, _)| [&a, &b].contains(&name));
        edits.added.extend(factors.map(|(name, value)| proto::Tensor::new(name, value)));
        let wide = dtype.computed_as();
        let number = Tensor::from_fn(wide, &[], |_| (*scale).into()).map_err(|why| why.to_string())?;
        edits.added.push(proto::Tensor::new(&factor, &number));

        let mut own = layers.iter().filter(|layer| layer.matrix == matrix).peekable();
        own.peek().ok_or_else(|| format!("it has no quantised matrix `{matrix}` to put LoRA beside"))?;
        for &QuantisedLayer { input, node, .. } in own {
            let (output, mut nodes) =
                (graph.nodes[node].outputs.first().ok_or("a node has no output")?, Vec::new());
            let mut add = |op_type: &str, inputs: &[&str], to: Option<DType>| {
                let name = format!("{output}/lora.{}", nodes.len());
                let mut node = Node::new(op_type, inputs.iter().map(|&name| name.into()).collect(), &name);
                node.attributes.extend(to.map(|dtype| proto::int("to", code_of(dtype))));
                nodes.push(node);
                name
            };
            let mut term = add("Cast", &[input], Some(wide));
            for factor in [&a, &b] {
                let transposed = add("Transpose", &[factor], None);
                term = add("MatMul", &[&term, &transposed], None);
            }
            let term = add("Mul", &[&term, &factor], None);
            let (term, base) = (add("Cast", &[&term], Some(*dtype)), format!("{output}/base"));
            nodes.push(Node::new("Add", vec![base.clone(), term], output));
            edits.followed.insert(node, (base, nodes));
        }
    }
    Ok(edits)
}
