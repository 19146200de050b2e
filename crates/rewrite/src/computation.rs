use std::hash::{Hash, Hasher};
use std::sync::Arc;

use anfora_ir::{Node, NodeData, Op};

/// A node, compared by what it computes.
pub struct Computation(pub Arc<NodeData>);

impl Computation {
    /// The operands of a commutative operator in one order.
    fn sorted_pair(&self) -> Option<[Node; 2]> {
        match (&self.0.op, &self.0.inputs[..]) {
            (Op::Binary(function), &[a, b]) if function.is_commutative() => Some([a.min(b), a.max(b)]),
            _ => None,
        }
    }
}

impl Hash for Computation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.graph, &self.0.op).hash(state);
        self.sorted_pair().as_ref().map_or(&self.0.inputs[..], |pair| pair).hash(state);
    }
}

impl PartialEq for Computation {
    fn eq(&self, other: &Self) -> bool {
        let has_same_inputs = match self.sorted_pair() {
            None => self.0.inputs == other.0.inputs,
            pair => pair == other.sorted_pair(),
        };
        has_same_inputs && self.0.graph == other.0.graph && self.0.op == other.0.op
    }
}

impl Eq for Computation {}
