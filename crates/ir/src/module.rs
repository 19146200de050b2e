use std::ops::{Index, IndexMut};

use cranelift_entity::{EntityRef, EntitySet, PrimaryMap, SecondaryMap, entity_impl};
use rustc_hash::FxHashSet;

use crate::{Effect, Node, NodeData, Op, Operation, Signature, Type, Weight, WeightData, ops, post_order};

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Graph(u32);
entity_impl!(Graph, "graph");

#[derive(Clone, Debug, Default)]
pub struct GraphData {
    pub name: String,
    pub parameters: Vec<Node>,
    /// `None` while the graph is only declared.
    pub result: Option<Node>,
    /// What users call the items of the result. May be empty.
    pub result_names: Vec<String>,
    pub effect: Effect,
}

/// Graphs and weights. Editing adds nodes and leaves the old ones until [`Module::compact`].
#[derive(Clone, Debug, Default)]
pub struct Module {
    pub(crate) nodes: PrimaryMap<Node, NodeData>,
    pub(crate) graphs: PrimaryMap<Graph, GraphData>,
    pub weights: PrimaryMap<Weight, WeightData>,
    /// The graph that running the module calls.
    pub entry: Graph,
}

impl Module {
    /// Dead nodes included.
    #[inline]
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Refuses to go on without the memory for a copy of the nodes, and for a pass's tables on them.
    pub fn require_room(&self) -> Result<(), String> {
        const BYTES_PER_NODE: usize = 256;
        crate::require_room(self.node_count().saturating_mul(BYTES_PER_NODE), "the program's nodes")
    }

    pub fn graphs(&self) -> impl Iterator<Item = Graph> + use<> {
        self.graphs.keys()
    }

    pub fn graph_named(&self, name: &str) -> Option<Graph> {
        self.graphs().find(|&graph| self[graph].name == name)
    }

    pub fn weight_named(&self, name: &str) -> Option<Weight> {
        self.weights.keys().find(|&weight| self[weight].name == name)
    }

    /// The name and type of each parameter.
    pub fn parameters(&self, graph: Graph) -> impl Iterator<Item = (&str, &Type)> {
        self[graph].parameters.iter().map(|&node| match &self[node].op {
            Op::Parameter(parameter) => (parameter.name.as_str(), &self[node].ty),
            _ => ("", &self[node].ty),
        })
    }

    pub fn signature(&self, graph: Graph) -> Signature {
        Signature {
            parameters: self.parameters(graph).map(|(_, ty)| ty.clone()).collect(),
            result: self[graph].result.map_or(Type::Unknown, |result| self[result].ty.clone()),
            effect: self[graph].effect,
        }
    }

    /// The live nodes of a graph, each after its inputs.
    pub fn body(&self, graph: Graph) -> Vec<Node> {
        self.reached(self[graph].result)
    }

    /// Like [`post_order`](Self::post_order), for walks that cover much of the module.
    fn reached(&self, roots: impl IntoIterator<Item = Node>) -> Vec<Node> {
        let mut seen = EntitySet::with_capacity(self.node_count());
        post_order(roots, |node| seen.insert(node), |node| self[node].inputs.iter().copied())
    }

    /// The nodes that `roots` reach, each after its inputs. Nodes that `enter` refuses are listed,
    /// but their inputs are not followed.
    pub fn post_order(
        &self,
        roots: impl IntoIterator<Item = Node>,
        enter: impl Fn(Node) -> bool,
    ) -> Vec<Node> {
        let mut seen = FxHashSet::default();
        let inputs = |node: Node| if enter(node) { &self[node].inputs[..] } else { &[] }.iter().copied();
        post_order(roots, |node| seen.insert(node), inputs)
    }

    /// `root`, then every graph that it names, directly or not.
    pub fn reachable_graphs(&self, root: Graph) -> Vec<Graph> {
        if self.graphs.len() == 1 {
            return vec![root];
        }
        let (mut graphs, mut seen, mut next) = (vec![root], FxHashSet::from_iter([root]), 0);
        while let Some(&graph) = graphs.get(next) {
            next += 1;
            for node in self.body(graph) {
                if let Op::Function(ops::Function { graph }) = self[node].op {
                    graphs.extend(seen.insert(graph).then_some(graph));
                }
            }
        }
        graphs
    }

    /// Drops the graphs and nodes that the entry does not reach. Weights keep their handles.
    pub fn compact(&self) -> Self {
        let mut compact = Self { weights: self.weights.clone(), ..Self::default() };
        compact.entry = compact.append_graphs(self, 0);
        compact
    }

    /// Adds another module's weights and live graphs, and returns its entry.
    pub fn absorb(&mut self, other: &Self) -> Graph {
        let first_weight = self.weights.len();
        other.weights.values().for_each(|weight| _ = self.weights.push(weight.clone()));
        self.append_graphs(other, first_weight)
    }

    fn append_graphs(&mut self, source: &Self, first_weight: usize) -> Graph {
        let live = source.reachable_graphs(source.entry);
        let mut graphs = SecondaryMap::new();
        live.iter().for_each(|&graph| graphs[graph] = self.graphs.push(source[graph].clone()));
        let mut nodes = SecondaryMap::with_default(Node::new(0));
        nodes.resize(source.node_count());
        for old in live {
            let graph = graphs[old];
            let body = source.reached(source[old].parameters.iter().copied().chain(source[old].result));
            self.nodes.reserve(body.len());
            for node in body {
                let mut data = NodeData { graph, ..source[node].clone() };
                data.inputs.iter_mut().for_each(|input| *input = nodes[*input]);
                let renumbered: Option<Op> = match &data.op {
                    Op::Function(function) => Some(ops::Function { graph: graphs[function.graph] }.into()),
                    Op::WeightRef(reference) if first_weight > 0 => Some(
                        ops::WeightRef { weight: Weight::new(first_weight + reference.weight.index()) }
                            .into(),
                    ),
                    _ => None,
                };
                if let Some(op) = renumbered {
                    data.operation = Operation::new(op, data.ty.clone());
                }
                nodes[node] = self.nodes.push(data);
            }
            let GraphData { parameters, result, .. } = &mut self[graph];
            parameters.iter_mut().chain(result).for_each(|node| *node = nodes[*node]);
        }
        graphs[source.entry]
    }
}

impl Index<Node> for Module {
    type Output = NodeData;
    #[inline]
    fn index(&self, node: Node) -> &NodeData {
        &self.nodes[node]
    }
}

impl Index<Graph> for Module {
    type Output = GraphData;
    fn index(&self, graph: Graph) -> &GraphData {
        &self.graphs[graph]
    }
}

impl IndexMut<Graph> for Module {
    fn index_mut(&mut self, graph: Graph) -> &mut GraphData {
        &mut self.graphs[graph]
    }
}

impl Index<Weight> for Module {
    type Output = WeightData;
    fn index(&self, weight: Weight) -> &WeightData {
        &self.weights[weight]
    }
}
