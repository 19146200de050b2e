//! Picks weights by name.

use anfora_ir::{Module, Node, Op, Weight};

use crate::Error;

/// Whether `pattern` is a run of whole parts of `name`, which dots or slashes divide. `*` stands for
/// any characters.
fn matches(pattern: &str, name: &str) -> bool {
    let [pattern, name] =
        [pattern, name].map(|text| format!(".{}.", text.replace('/', ".").trim_matches('.')));
    let after = |from: usize, piece: &str| Some(from + name[from..].find(piece)? + piece.len());
    pattern.split('*').try_fold(0, after).is_some()
}

/// The weight that a node is the value of, perhaps transposed or cast, and whether its axes are reversed.
pub(crate) fn viewed_weight(module: &Module, mut node: Node) -> Option<(Weight, bool)> {
    let mut reversed = false;
    loop {
        match &module[node].op {
            Op::Load(_) => return Some((module.referent(module[node].inputs[0])?, reversed)),
            Op::Identity(_) | Op::Cast(_) => {}
            Op::Transpose(op) => reversed ^= op.axes.first().is_some_and(|axis| axis.0 != 0),
            _ => return None,
        }
        node = module[node].inputs[0];
    }
}

/// The live nodes of all live graphs.
pub(crate) fn live_nodes(module: &Module) -> impl Iterator<Item = Node> {
    module.reachable_graphs(module.entry).into_iter().flat_map(|graph| module.body(graph))
}

/// What messages call the node of a model's file that an IR node comes from.
pub(crate) fn label_of(module: &Module, node: Node) -> Option<String> {
    module[node].origin.source.rsplit('`').nth(1).map(String::from)
}

/// Some weights, or other things, under each name that they answer to.
pub(crate) struct WeightNames<T = Weight>(pub Vec<(T, String)>);

impl WeightNames {
    /// PyTorch's exporter calls a transposed weight `onnx::MatMul_7`, and keeps the layer's name only
    /// in the node, so such a weight answers to that too.
    pub fn new(module: &Module, weights: impl IntoIterator<Item = Weight>) -> Self {
        let mut names: Vec<_> =
            weights.into_iter().map(|weight| (weight, module[weight].name.clone())).collect();
        let nameless: Vec<_> =
            names.iter().filter(|(_, name)| name.starts_with("onnx::")).map(|&(weight, _)| weight).collect();
        for node in live_nodes(module).filter(|_| !nameless.is_empty()) {
            let operands = module[node].inputs.iter().filter_map(|&input| viewed_weight(module, input));
            for (weight, _) in operands.filter(|(weight, _)| nameless.contains(weight)) {
                names.extend(label_of(module, node).map(|name| (weight, name)));
            }
        }
        Self(names)
    }
}

impl<T: Copy + Ord> WeightNames<T> {
    /// The weights that any pattern matches, in order. Each pattern must match some.
    pub fn pick(&self, patterns: &[impl AsRef<str>], what: &str) -> Result<Vec<T>, Error> {
        let mut picked = Vec::new();
        for pattern in patterns.iter().map(AsRef::as_ref) {
            let before = picked.len();
            picked
                .extend(self.0.iter().filter(|(_, name)| matches(pattern, name)).map(|&(weight, _)| weight));
            if picked.len() == before {
                let step = self.0.len().div_ceil(8).max(1);
                let some: Vec<_> = self.0.iter().step_by(step).map(|(_, name)| name.as_str()).collect();
                let others = match step {
                    _ if some.is_empty() => "the model has none".into(),
                    1 => format!("they are: {}", some.join(", ")),
                    _ => format!("among them are: {}", some.join(", ")),
                };
                return Err(Error::Usage(format!("`{pattern}` matches no {what}; {others}")));
            }
        }
        picked.sort_unstable();
        picked.dedup();
        Ok(picked)
    }
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_pattern_matches_whole_parts() {
        let name = "encoder.layer.11.query.weight";
        for pattern in [name, "query", "layer.11", "layer.*.query", "*.weight", "enc*", "*", "/layer.11/"] {
            assert!(matches(pattern, name), "{pattern}");
        }
        for pattern in ["layer.1", "quer", "query.bias", "weight.*", ""] {
            assert!(!matches(pattern, name), "{pattern}");
        }
    }
}
