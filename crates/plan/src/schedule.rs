//! Orders a block's groups so that weights and carried values are updated in place.
//!
//! A store that overwrites something waits for everything that reads the old value, and for every
//! check. Only where that cannot be arranged is it staged: written aside, and copied at the end.

use std::collections::{BTreeSet, VecDeque};

use anfora_program::{CollectiveHalf, CollectiveKind};
use rustc_hash::FxHashSet;

use crate::cluster::Clusters;
use crate::graph::{Kind, Map, OpId};

/// With shards, so many buckets travel at once. The memory of those before them is used again.
const MOST_IN_FLIGHT: usize = 3;

pub struct GroupOrder {
    pub order: Vec<usize>,
    /// The stores that are written aside.
    pub staged: FxHashSet<OpId>,
}

/// How many things a group still waits for.
#[derive(Clone, Copy, Default)]
struct Waiting {
    producers: usize,
    /// Readers of what it overwrites, and checks.
    hazards: usize,
}

/// The most urgent first. A bucket so travels for as long as there is other work.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    Starts,
    FreesMemory,
    Ordinary,
    Waits,
}

pub fn schedule(clusters: &Clusters<'_>) -> GroupOrder {
    let (graph, groups) = (clusters.graph, &clusters.groups);
    let live: Vec<_> = (0..groups.len()).filter(|&group| !groups[group].members.is_empty()).collect();
    let may_fail = |&group: &usize| match graph[groups[group].members[0]].kind {
        Kind::Collective(kind, CollectiveHalf::Wait) => kind.precedes_commit(),
        Kind::Check { .. } | Kind::Control(_) => true,
        _ => false,
    };
    let checks: Vec<_> = live.iter().copied().filter(may_fail).collect();

    let mut staged = FxHashSet::default();
    let mut waiting = vec![Waiting::default(); groups.len()];
    let (mut consumers, mut writers) = (vec![Vec::new(); groups.len()], vec![Vec::new(); groups.len()]);
    for &group in &live {
        for producer in clusters.producers(group).collect::<BTreeSet<_>>() {
            waiting[group].producers += 1;
            consumers[producer].push(group);
        }
        let mut hazards = BTreeSet::new();
        for (store, old) in overwrites(clusters, group) {
            let readers = || clusters.users(old).map(|reader| clusters.group_of[&reader]);
            // Waiting for a reader that needs this group's results would only put all other work before both.
            let is_cycle = readers().any(|reader| clusters.producers(reader).any(|it| it == group));
            if is_cycle || reads_out_of_step(clusters, store, old) {
                staged.insert(store);
            } else {
                hazards.extend(readers().chain(checks.iter().copied()));
            }
        }
        hazards.remove(&group);
        waiting[group].hazards = hazards.len();
        hazards.into_iter().for_each(|hazard| writers[hazard].push(group));
    }

    // Among the groups whose operands are ready: those free of hazards, and of them the most urgent, and
    // then the first in the program's own order.
    let urgencies: Vec<_> = (0..groups.len()).map(|group| urgency(clusters, group)).collect();
    // What needs nothing, such as a fill with zeros, waits until it is needed, and so does its buffer.
    let position = |group: usize| {
        let first_use = consumers[group].iter().map(|&consumer| groups[consumer].position).min();
        first_use.filter(|_| clusters.producers(group).next().is_none()).unwrap_or(groups[group].position)
    };
    let positions: Vec<_> = (0..groups.len()).map(position).collect();
    let priority =
        |group: usize, waiting: Waiting| (waiting.hazards > 0, urgencies[group], positions[group], group);
    let mut ready: BTreeSet<_> = live
        .iter()
        .filter(|&&group| waiting[group].producers == 0)
        .map(|&group| priority(group, waiting[group]))
        .collect();
    let (mut order, mut in_flight) = (Vec::new(), InFlight::default());
    loop {
        let overdue = in_flight.overdue().and_then(|wait| ready.take(&priority(wait, waiting[wait])));
        let Some((is_blocked, .., group)) = overdue.or_else(|| ready.pop_first()) else { break };
        in_flight.note(clusters, group);
        if is_blocked {
            staged.extend(overwrites(clusters, group).map(|(store, _)| store));
        }
        order.push(group);
        for &writer in &writers[group] {
            let was_ready = ready.remove(&priority(writer, waiting[writer]));
            waiting[writer].hazards -= 1;
            ready.extend(was_ready.then(|| priority(writer, waiting[writer])));
        }
        for &consumer in &consumers[group] {
            waiting[consumer].producers -= 1;
            ready.extend((waiting[consumer].producers == 0).then(|| priority(consumer, waiting[consumer])));
        }
    }
    GroupOrder { order, staged }
}

/// The groups that will await the collectives under way, the earliest first.
#[derive(Default)]
struct InFlight {
    waits: VecDeque<usize>,
    /// Whether the latest works on shards. An all-reduce's bucket holds its sums until the update, so waiting frees nothing.
    is_sharded: bool,
}

impl InFlight {
    fn note(&mut self, clusters: &Clusters<'_>, group: usize) {
        let (graph, id) = (clusters.graph, clusters.groups[group].members[0]);
        match graph[id].kind {
            Kind::Collective(kind, CollectiveHalf::Start) => {
                let wait = clusters.users(id).find(|&user| graph[user].home == graph[id].home);
                self.waits.extend(wait.map(|wait| clusters.group_of[&wait]));
                self.is_sharded = kind != CollectiveKind::AllReduce;
            }
            Kind::Collective(_, CollectiveHalf::Wait) => _ = self.waits.pop_front(),
            _ => {}
        }
    }

    fn overdue(&self) -> Option<usize> {
        (self.is_sharded && self.waits.len() > MOST_IN_FLIGHT).then(|| self.waits[0])
    }
}

/// The stores of a group that replace something, each with the node that it replaces.
fn overwrites<'a>(clusters: &'a Clusters<'_>, group: usize) -> impl Iterator<Item = (OpId, OpId)> + 'a {
    clusters.groups[group].members.iter().filter_map(|&id| match clusters.graph[id].kind {
        Kind::Store { into, .. } if clusters.graph[into].kind == Kind::Given => Some((id, into)),
        _ => None,
    })
}

/// Whether the store's own kernel reads the old value anywhere but at the point being written.
fn reads_out_of_step(clusters: &Clusters<'_>, store: OpId, old: OpId) -> bool {
    let graph = clusters.graph;
    let Kind::Store { target, .. } = &graph[store].kind else { return false };
    let mut readers =
        clusters.users(old).filter(|reader| clusters.group_of[reader] == clusters.group_of[&store]);
    readers.any(|reader| {
        let mut reads = graph[reader]
            .operands
            .iter()
            .filter(|operand| operand.node == old)
            .map(|operand| &operand.layout);
        matches!(graph[reader].kind, Kind::Matmul { .. } | Kind::Map(Map::Gather { .. }))
            || reads.any(|read| read.coalesced() != target.coalesced())
    })
}

fn urgency(clusters: &Clusters<'_>, group: usize) -> Urgency {
    match clusters.groups[group].members.first().map(|&first| &clusters.graph[first].kind) {
        Some(Kind::Collective(_, CollectiveHalf::Start)) => Urgency::Starts,
        Some(Kind::Collective(_, CollectiveHalf::Wait)) => Urgency::Waits,
        _ if frees_memory(clusters, group) => Urgency::FreesMemory,
        _ => Urgency::Ordinary,
    }
}

/// Whether a group lets go of more memory than it takes.
fn frees_memory(clusters: &Clusters<'_>, group: usize) -> bool {
    let (graph, members) = (clusters.graph, &clusters.groups[group].members);
    let bytes = |id: OpId| graph[id].len() * graph[id].dtype.size();
    let operands = members.iter().flat_map(|&member| &graph[member].operands).map(|operand| operand.node);
    let read: FxHashSet<_> =
        operands.filter(|node| clusters.group_of.get(node).is_some_and(|&other| other != group)).collect();
    let taken: usize =
        members.iter().filter(|&&member| clusters.escapes(member)).map(|&member| bytes(member)).sum();
    2 * taken <= read.into_iter().map(bytes).sum()
}
