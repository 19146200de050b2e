//! Chooses what the forward pass saves, and what the backward pass computes again.
//!
//! Among element-wise operators that is a minimum cut, as in the planner's `rematerialise`: an activation after a
//! batch norm is computed again from the convolution's result, which is saved anyway.

use std::collections::{HashMap, HashSet};

use anfora_ir::{Builder, Node, Val};
use anfora_plan::Network;

use super::roles::{Role, Roles};

/// Where the backward pass gets each value that it needs.
#[derive(Default)]
pub struct BackwardCut {
    pub gradients: Vec<Node>,
    /// The inputs that it reads.
    pub given: HashSet<Node>,
    pub saved: Vec<Node>,
    /// Each after its operands.
    pub computed: Vec<Node>,
    /// Some of those are computed as another node is.
    pub aliases: HashMap<Node, Node>,
}

impl BackwardCut {
    pub fn new<'g>(b: &'g Builder, outputs: &[Val<'g>], gradients: &[Val<'g>], cost_of_byte: usize) -> Self {
        let [outputs, gradients] =
            [outputs, gradients].map(|all| Vec::from_iter(all.iter().map(|x| x.node())));
        let roles = Roles::new(b, &outputs, &gradients);
        let repeated = cheaper_to_repeat(&roles, &gradients, cost_of_byte);
        let is_computed = |node: Node| roles.of(node) == Role::Free || repeated.contains(&node);
        let mut cut = Self::default();
        for node in roles.needed(&gradients, is_computed) {
            match roles.of(node) {
                _ if is_computed(node) => cut.computed.push(node),
                Role::Input => _ = cut.given.insert(node),
                _ => cut.saved.push(node),
            }
        }
        Self { gradients, aliases: roles.aliases, ..cut }
    }
}

fn cheaper_to_repeat(roles: &Roles<'_>, gradients: &[Node], cost_of_byte: usize) -> HashSet<Node> {
    let may_compute = |node: Node| matches!(roles.of(node), Role::Free | Role::Cheap(_));
    let (nodes, mut network) = (roles.needed(gradients, may_compute), Network::default());
    // A value is two vertices, for before and after it is saved.
    let vertices: HashMap<_, _> =
        nodes.iter().map(|&node| (node, [(); 2].map(|()| network.add_vertex()))).collect();
    for &node in &nodes {
        let ([before, after], [elements, bytes]) = (vertices[&node], roles.size(node));
        // A saved value is read and takes memory. One that is stored for this alone is written too.
        let (to_compute, to_save) = match roles.of(node) {
            Role::Input => (0, 0),
            Role::Free => (0, Network::UNCUT),
            Role::Cheap(instructions) => (instructions * elements, 3 * cost_of_byte * bytes),
            Role::Saved => (Network::UNCUT, 2 * cost_of_byte * bytes),
        };
        network.connect(Network::SOURCE, before, to_compute);
        network.connect(before, after, to_save);
        for operand in roles.operands(node).iter().filter(|_| may_compute(node)) {
            network.connect(vertices[operand][1], before, Network::UNCUT);
        }
    }
    gradients
        .iter()
        .for_each(|gradient| network.connect(vertices[gradient][1], Network::SINK, Network::UNCUT));
    let with_sink = network.sink_side();
    nodes
        .into_iter()
        .filter(|node| matches!(roles.of(*node), Role::Cheap(_)) && with_sink[vertices[node][0]])
        .collect()
}
