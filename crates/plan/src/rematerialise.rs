//! Lets each kernel compute again whatever is cheaper to compute than to store and load. A backward kernel
//! so reads an activation's input, and none of the values between.
//!
//! The values that a kernel loads are a minimum cut through the element-wise operations that lead to it.
//!
//! Invariant: a copy rounds as its original does.

use anfora_core::{Binary, Unary};
use anfora_program::Target;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Options;
use crate::cluster::{Clusters, MAX_OPERATIONS};
use crate::domain::Domain;
use crate::graph::{Array, ArrayGraph, ArrayOp, Kind, Map, OpId, Region};
use crate::min_cut::Network;

/// How many operations are looked at for one kernel.
const MAX_CANDIDATES: usize = 96;
/// Costs are for one point, in simple instructions.
const COST_OF_FUNCTION: usize = 10;

struct Kernel {
    group: usize,
    members: Vec<OpId>,
    domain: Domain,
}

#[derive(Default)]
struct Traffic {
    cost_of_byte: usize,
    /// The element-wise operations that may be copied, each with its group.
    movable: FxHashMap<OpId, usize>,
    /// The products among them that are fused into their sums. Storing one would round it.
    contracted: FxHashSet<OpId>,
    /// The other groups that load each element-wise operation, or matmul that has an epilogue.
    readers: FxHashMap<OpId, FxHashSet<usize>>,
    /// The values that are stored whatever the kernels load.
    stored: FxHashSet<OpId>,
}

pub fn rematerialise(graph: &mut ArrayGraph, block: &Region, target: &Target, options: Options) {
    let Some(least_points) = options.rematerialise_from else { return };
    if graph.nodes.iter().all(|node| node.len() < least_points) {
        return;
    }
    let clusters = Clusters::new(graph, block, options);
    let mut traffic = Traffic::new(graph, &clusters, target, least_points);
    let mut groups: Vec<_> = clusters.groups.into_iter().enumerate().collect();
    groups.sort_by_key(|(_, data)| data.position);
    for (group, data) in groups {
        if let Some(domain) = data.domain.filter(|it| is_kernel(it, target) && it.points >= least_points) {
            let members = data.members.into_iter().filter(|&id| !graph[id].is_matmul()).collect();
            let kernel = Kernel { group, members, domain };
            let repeated = traffic.cheaper_to_repeat(graph, &kernel);
            traffic.copy_into(graph, &kernel, &repeated);
        }
    }
}

/// A library's matmul takes no epilogue that is worth adding to.
fn is_kernel(domain: &Domain, target: &Target) -> bool {
    domain.matrix.is_none() || !target.matrix.iter().any(|unit| unit.is_library)
}

fn is_in_step(graph: &ArrayGraph, operand: &Array, points: usize) -> bool {
    graph[operand.node].len() == points && operand.layout.sweeps(points, 1)
}

fn cost_of_computing(node: &ArrayOp) -> usize {
    match node.kind {
        Kind::Map(Map::Binary(Binary::Div | Binary::Rem | Binary::Pow | Binary::Atan2)) => COST_OF_FUNCTION,
        Kind::Map(Map::Unary(function)) if !matches!(function, Unary::Neg | Unary::Abs | Unary::Not) => {
            COST_OF_FUNCTION
        }
        _ => 1,
    }
}

impl Traffic {
    fn new(graph: &ArrayGraph, clusters: &Clusters, target: &Target, least_points: usize) -> Self {
        let has_kernel =
            |group: usize| clusters.groups[group].domain.as_ref().is_some_and(|it| is_kernel(it, target));
        let is = |id: OpId, function: Binary| graph[id].kind == Kind::Map(Map::Binary(function));
        let mut traffic = Self { cost_of_byte: target.vector.cost_of_byte, ..Self::default() };
        // A later reader of a large weight's old value would keep its update from being in place.
        let overwritten: FxHashSet<_> = (clusters.group_of.keys())
            .filter_map(|&id| if let Kind::Store { into, .. } = graph[id].kind { Some(into) } else { None })
            .filter(|&into| graph[into].kind == Kind::Given && graph[into].len() >= least_points)
            .collect();
        for (&id, &group) in clusters.group_of.iter().filter(|&(_, &group)| has_kernel(group)) {
            let is_elementwise =
                matches!(graph[id].kind, Kind::Map(map) if !matches!(map, Map::Gather { .. }));
            // The gradient of a maximum looks for it among its operands, so those have one definition.
            let is_sought = |id: OpId| clusters.users(id).any(|user| is(user, Binary::Eq));
            let is_sought_widened =
                clusters.users(id).any(|user| graph[user].kind == Kind::Map(Map::Cast) && is_sought(user));
            if !(is_elementwise || graph[id].is_matmul()) || is_sought(id) || is_sought_widened {
                continue;
            }
            let readers: FxHashSet<_> =
                clusters.users(id).map(|user| clusters.group_of[&user]).filter(|&it| it != group).collect();
            let may_contract = target.vector.contracts
                && is(id, Binary::Mul)
                && clusters.users(id).any(|user| is(user, Binary::Add) || is(user, Binary::Sub));
            let is_contracted = may_contract && readers.is_empty() && clusters.users(id).count() == 1;
            let is_movable = is_elementwise
                && may_contract == is_contracted
                && !graph[id].operands.iter().any(|operand| overwritten.contains(&operand.node));
            let is_in_kernel = |user: OpId| has_kernel(clusters.group_of[&user]) && !graph[user].is_matmul();
            traffic.stored.extend((!clusters.users(id).all(is_in_kernel)).then_some(id));
            traffic.contracted.extend(is_contracted.then_some(id));
            traffic.movable.extend(is_movable.then_some((id, group)));
            traffic.readers.insert(id, readers);
        }
        traffic
    }

    /// The readers of a value share the cost of storing it.
    fn cost_of_loading(&self, graph: &ArrayGraph, id: OpId, kernel: &Kernel) -> usize {
        let node = &graph[id];
        if matches!(node.kind, Kind::Scalar(_) | Kind::Iota) {
            return 0;
        }
        if self.contracted.contains(&id) {
            return Network::UNCUT;
        }
        let load = self.cost_of_byte * node.dtype.size() * node.len().min(kernel.domain.points)
            / kernel.domain.points;
        let readers = self.readers.get(&id).filter(|_| !self.stored.contains(&id));
        load + readers
            .map_or(0, |readers| load / (readers.len() + usize::from(!readers.contains(&kernel.group))))
    }

    fn cheaper_to_repeat(&self, graph: &ArrayGraph, kernel: &Kernel) -> Vec<OpId> {
        let own: FxHashSet<_> = kernel.members.iter().copied().collect();
        let (mut domain, mut room) =
            (kernel.domain.clone(), MAX_CANDIDATES.min(MAX_OPERATIONS.saturating_sub(own.len())));
        // A value is two vertices, for before and after it is stored. It is listed twice if it is also read out of step.
        let (mut network, mut values, mut known) = (Network::default(), Vec::new(), FxHashMap::default());
        let mut reads: Vec<_> = kernel.members.iter().map(|&member| (member, Network::SINK)).collect();
        let mut next = 0;
        while let Some(&(reader, vertex)) = reads.get(next) {
            next += 1;
            for operand in graph[reader].operands.iter().filter(|operand| !own.contains(&operand.node)) {
                let (id, is_in_step) = (operand.node, is_in_step(graph, operand, domain.points));
                let after = *known.entry((id, is_in_step)).or_insert_with(|| {
                    let [before, after] = [(); 2].map(|()| network.add_vertex());
                    network.connect(before, after, self.cost_of_loading(graph, id, kernel));
                    let may_move = is_in_step && room > 0 && self.movable.contains_key(&id);
                    match may_move.then(|| domain.merge(&Domain::of(graph, id)?)).flatten() {
                        Some(merged) => {
                            (domain, room) = (merged, room - 1);
                            network.connect(Network::SOURCE, before, cost_of_computing(&graph[id]));
                            values.push((id, before));
                            reads.push((id, before));
                        }
                        None => network.connect(Network::SOURCE, before, Network::UNCUT),
                    }
                    after
                });
                network.connect(after, vertex, Network::UNCUT);
            }
        }
        let with_sink = network.sink_side();
        values.into_iter().filter(|&(_, before)| with_sink[before]).map(|(id, _)| id).collect()
    }

    fn copy_into(&mut self, graph: &mut ArrayGraph, kernel: &Kernel, repeated: &[OpId]) {
        let (first, points) = (graph.nodes.len(), kernel.domain.points);
        let copies: FxHashMap<_, _> = repeated.iter().copied().zip(first..).collect();
        for &id in repeated {
            graph.push_copy(graph[id].clone());
            self.readers.entry(id).or_default().remove(&kernel.group);
            self.readers.insert(copies[&id], FxHashSet::default());
            self.movable.insert(copies[&id], kernel.group);
        }
        for id in kernel.members.iter().copied().chain(first..graph.nodes.len()) {
            for at in 0..graph[id].operands.len() {
                let operand = &graph[id].operands[at];
                match copies.get(&operand.node).filter(|_| is_in_step(graph, operand, points)) {
                    Some(&copy) => graph.nodes[id].operands[at].node = copy,
                    None if self.movable.get(&operand.node).is_some_and(|&group| group != kernel.group) => {
                        self.readers.entry(operand.node).or_default().insert(kernel.group);
                    }
                    None => {}
                }
            }
        }
    }
}
