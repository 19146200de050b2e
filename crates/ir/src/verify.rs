//! Checks what every pass must preserve: scopes, types and the order of effects.

use rustc_hash::FxHashMap;

use crate::error::ensure;
use crate::{Class, Error, Graph, Module, Node, Op, Origin, Type, Weight};

impl Module {
    pub fn verify(&self) -> Result<(), Error> {
        if !self.graphs.is_valid(self.entry) {
            return Err(Error::new(&Origin::default(), "the module has no entry graph"));
        }
        for graph in self.reachable_graphs(self.entry) {
            if self[graph].result.is_none() {
                return Err(Error::new(&Origin::default(), format!("`{}` has no body", self[graph].name)));
            }
            let mut order = Order::default();
            for node in self.body(graph) {
                let checked = order.visit(self, node).and_then(|()| self.verify_node(graph, node));
                checked.map_err(|why| {
                    Error::new(&self[node].origin, format!("{}: {why}", self[node].op.name()))
                })?;
            }
        }
        Ok(())
    }

    /// The weight that a node of weight type refers to, if that is known.
    pub fn referent(&self, mut node: Node) -> Option<Weight> {
        loop {
            match &self[node].op {
                Op::WeightRef(reference) => return Some(reference.weight),
                Op::Depend(_) | Op::Identity(_) => node = self[node].inputs[0],
                _ => return None,
            }
        }
    }

    fn verify_node(&self, graph: Graph, node: Node) -> Result<(), String> {
        let data = &self[node];
        ensure!(
            data.graph == graph,
            "it belongs to `{}`, but is used in `{}`",
            self[data.graph].name,
            self[graph].name
        );
        let inputs: Vec<_> = data.inputs.iter().map(|&input| self[input].ty.clone()).collect();
        let expected = match &data.op {
            Op::Parameter(_) => {
                ensure!(self[graph].parameters.contains(&node), "it is not listed by its graph");
                data.ty.clone()
            }
            Op::Function(function) => Type::Function(self.signature(function.graph).into()),
            Op::WeightRef(reference) => Type::Weight(self[reference.weight].ty.clone()),
            op => op.clone().type_check(&inputs)?,
        };
        ensure!(expected.may_equal(&data.ty), "its type is {}, but its operands give {expected}", data.ty);
        if matches!(inputs.first(), Some(Type::Weight(_)))
            && (matches!(data.op, Op::Load(_)) || matches!(data.op.class(), Class::Updates(_)))
        {
            let has_token = |&input: &Node| {
                matches!((&self[input].ty, &self[input].op), (Type::State, _) | (_, Op::Depend(_)))
            };
            ensure!(data.inputs.iter().any(has_token), "it has no state token");
        }
        Ok(())
    }
}

/// Follows a graph's nodes in order, to find cycles and writes that nothing orders.
#[derive(Default)]
struct Order {
    /// For each node, the latest write that it depends on, counting from 1.
    times: FxHashMap<Node, usize>,
    last_writes: FxHashMap<Weight, usize>,
    writes: usize,
}

impl Order {
    fn visit(&mut self, module: &Module, node: Node) -> Result<(), String> {
        let data = &module[node];
        let times = data.inputs.iter().map(|input| self.times.get(input).ok_or("it depends on itself"));
        let mut time = times.collect::<Result<Vec<_>, _>>()?.into_iter().max().copied().unwrap_or(0);
        if let Class::Updates(count) = data.op.class() {
            self.writes += 1;
            for weight in data.inputs.iter().take(count).filter_map(|&input| module.referent(input)) {
                let previous = self.last_writes.insert(weight, self.writes).unwrap_or(0);
                ensure!(previous <= time, "nothing orders two writes to `{}`", module[weight].name);
            }
            time = self.writes;
        }
        self.times.insert(node, time);
        Ok(())
    }
}
