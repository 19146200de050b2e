//! Decides which operations share a kernel.
//!
//! First each operation joins the earliest of its users, so that values are computed as late as they
//! can be and cheap ones never reach memory. Then kernels that sweep the same data are merged. The
//! cost model is memory traffic: every join saves some, so a kernel is split only where it would
//! outgrow the registers and the prefetcher, or where its sweeps cannot be reconciled.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::Options;
use crate::domain::Domain;
use crate::graph::{Array, ArrayGraph, Kind, Map, OpId, Region};

pub const MAX_OPERATIONS: usize = 192;
/// A bound on the arrays that a kernel sweeps.
const MAX_STREAMS: usize = 24;
/// How many groups are searched to prove that a merge makes no cycle, which keeps clustering linear.
const MAX_SEARCHED: usize = 48;

/// The operations of one step.
#[derive(Default)]
pub struct Group {
    /// Each after its operands. Empty once merged into another group.
    pub members: Vec<OpId>,
    /// `None` for a step that is no kernel or matmul.
    pub domain: Option<Domain>,
    /// No group has a lower position than one that it depends on.
    pub position: usize,
    streams: FxHashSet<OpId>,
    /// Whether a library runs it, so that it merges with no other.
    is_closed: bool,
}

impl Group {
    fn open_domain(&self) -> Option<&Domain> {
        self.domain.as_ref().filter(|_| !self.is_closed)
    }
}

pub struct Clusters<'a> {
    pub graph: &'a ArrayGraph,
    pub groups: Vec<Group>,
    /// The group of each operation that the region computes.
    pub group_of: FxHashMap<OpId, usize>,
    /// The users of each operation that the region reads.
    pub users: FxHashMap<OpId, Vec<OpId>>,
}

impl<'a> Clusters<'a> {
    pub fn new(graph: &'a ArrayGraph, block: &Region, options: Options) -> Self {
        let order = graph.live(block);
        let mut clusters =
            Self { graph, groups: Vec::new(), group_of: FxHashMap::default(), users: FxHashMap::default() };
        // For each value that comes from a row reduction, the length of the rows.
        let mut rows = FxHashMap::default();
        for &id in &order {
            let node = &graph[id];
            node.operands.iter().for_each(|operand| clusters.users.entry(operand.node).or_default().push(id));
            let inherited = node
                .operands
                .iter()
                .find_map(|x| rows.get(&x.node).filter(|_| x.layout.sweeps(graph[x.node].len(), 1)));
            match node.kind {
                Kind::ReduceRows { row, .. } => _ = rows.insert(id, row),
                Kind::Map(_) => rows.extend(inherited.copied().map(|row| (id, row))),
                _ => {}
            }
        }
        for (position, &id) in order.iter().enumerate().rev() {
            let may_join = options.fuse
                && (options.epilogues || !graph[id].is_matmul())
                && !graph.epilogue_ends.contains(&id);
            let joined = may_join.then(|| clusters.join_earliest_user(id, rows.get(&id).copied())).flatten();
            let group = joined.unwrap_or_else(|| {
                clusters.groups.push(Group { domain: Domain::of(graph, id), position, ..Group::default() });
                clusters.groups.len() - 1
            });
            clusters.add(id, group);
        }
        if options.fuse {
            clusters.merge_neighbours(options);
        }
        let rank: FxHashMap<_, _> = order.into_iter().zip(0..).collect();
        clusters
            .groups
            .iter_mut()
            .for_each(|group| group.members.sort_by_key(|member| -> usize { rank[member] }));
        clusters
    }

    pub fn users(&self, id: OpId) -> impl Iterator<Item = OpId> + '_ {
        self.users.get(&id).into_iter().flatten().copied()
    }

    /// Whether a computed value must be written to a buffer of its own.
    pub fn escapes(&self, id: OpId) -> bool {
        self.users(id).any(|user| self.group_of[&user] != self.group_of[&id])
    }

    /// The groups whose results a group uses. One may be listed several times.
    pub fn producers(&self, group: usize) -> impl Iterator<Item = usize> + '_ {
        let operands = self.groups[group].members.iter().flat_map(|&member| &self.graph[member].operands);
        operands
            .filter_map(|operand| self.group_of.get(&operand.node).copied())
            .filter(move |&other| other != group)
    }

    fn add(&mut self, id: OpId, group: usize) {
        let (graph, data) = (self.graph, &mut self.groups[group]);
        data.members.push(id);
        data.is_closed |= graph.epilogue_ends.contains(&id);
        data.streams.remove(&id);
        // An array that is read over and over, by broadcasting or im2col, is small beside the kernel's results.
        let is_swept = |x: &&Array| !x.layout.repeats() && x.layout.count() / 2 < graph[x.node].len();
        // Sweeping the same weight is no reason for two of its decoders to merge.
        let is_own = |x: &&Array| !graph.decoded.contains_key(&id) || graph.decoded.contains_key(&x.node);
        let swept = graph[id].operands.iter().filter(is_swept).filter(is_own).map(|operand| operand.node);
        data.streams
            .extend(swept.filter(|node| graph[*node].len() > 1 && self.group_of.get(node) != Some(&group)));
        self.group_of.insert(id, group);
    }

    /// Finds the group that `id` can join, and makes room for it in the group's domain.
    fn join_earliest_user(&mut self, id: OpId, row: Option<usize>) -> Option<usize> {
        let group = self
            .users(id)
            .map(|user| self.group_of[&user])
            .min_by_key(|&group| self.groups[group].position)?;
        let (data, own) = (&self.groups[group], Domain::of(self.graph, id)?);
        let domain = data.domain.as_ref()?;
        let own =
            if own.points == domain.points { own } else { own.as_rows(row.filter(|_| own.row.is_none())?)? };
        let merged = domain.merge(&own)?;
        // Half floats that come of a matmul are rounded in its epilogue, so that its sums are never stored.
        let sums = self.graph[id].operands.first().map(|x| x.node).filter(|&it| self.graph[it].is_matmul());
        if let Some(sums) = sums.filter(|_| self.graph[id].dtype.is_half()) {
            merged.merge(&Domain::of(self.graph, sums)?)?;
        }
        let has_room = data.members.len() < MAX_OPERATIONS && data.streams.len() < MAX_STREAMS;
        (has_room && self.feeds_in_step(id, group, &merged)).then(|| {
            self.groups[group].domain = Some(merged);
            group
        })
    }

    /// Whether every use of `id` in `group` wants the element that the kernel has just computed.
    fn feeds_in_step(&self, id: OpId, group: usize, domain: &Domain) -> bool {
        let node = &self.graph[id];
        let is_in_step = |user: OpId, (at, operand): (usize, &Array)| {
            let needs_memory = match self.graph[user].kind {
                Kind::Map(Map::Gather { .. }) => at == 0,
                _ => self.graph[user].is_matmul(),
            };
            operand.node != id
                || !needs_memory && operand.layout.sweeps(node.len(), operand.layout.count() / node.len())
        };
        // A reduction of everything stays apart from its users, so that threads can share its one row.
        let is_value = matches!(node.kind, Kind::Map(_) | Kind::ReduceRows { .. } | Kind::Matmul { .. })
            && (node.len() > 1 || domain.points == 1);
        let mut users = self.users(id).filter(|user| self.group_of[user] == group);
        users.all(|user| {
            is_value && self.graph[user].operands.iter().enumerate().all(|operand| is_in_step(user, operand))
        })
    }

    /// Merges each kernel with those that write or read an array that it sweeps.
    fn merge_neighbours(&mut self, options: Options) {
        // For each array, a member of the last few groups that swept it. Scalars count as one array.
        let mut sweepers = FxHashMap::<Option<OpId>, Vec<OpId>>::default();
        // The largest go first, since merging two small kernels can put one between two large ones.
        let mut groups: Vec<_> = (0..self.groups.len()).rev().collect();
        groups.sort_by_key(|&group| Reverse(self.groups[group].domain.as_ref().map(|domain| domain.points)));
        for group in groups {
            let Some(domain) = &self.groups[group].domain else { continue };
            if domain.matrix.is_some() && !options.epilogues {
                continue;
            }
            let member = self.groups[group].members[0];
            let mut arrays: Vec<_> = self.groups[group].streams.iter().copied().map(Some).collect();
            arrays.extend((domain.points == 1).then_some(None));
            arrays.sort_unstable();
            for array in arrays {
                let readers = sweepers.entry(array).or_default();
                let writer = array.filter(|array| {
                    self.group_of.contains_key(array)
                        && (options.epilogues || !self.graph[*array].is_matmul())
                });
                for other in writer.into_iter().chain(readers.iter().rev().take(4).copied()) {
                    let pair = [other, member].map(|id| self.group_of[&id]);
                    let [Some(a), Some(b)] = pair.map(|it| self.groups[it].open_domain()) else { continue };
                    if let Some(domain) = a.merge(b) {
                        self.try_merge(pair, domain);
                    }
                }
                readers.push(member);
            }
        }
    }

    /// Makes kernels the epilogues of the library's matmuls that they read. Of several, a kernel takes that with the
    /// longest sums, which can hide the most work.
    pub fn extend_library_epilogues(&mut self, least_points: usize) {
        let graph = self.graph;
        for kernel in (0..self.groups.len()).rev() {
            let Group { members, domain: Some(domain), .. } = &self.groups[kernel] else { continue };
            let reduces_rows = members.iter().any(|&id| matches!(graph[id].kind, Kind::ReduceRows { .. }));
            if reduces_rows || domain.points < least_points {
                continue;
            }
            let candidate = |group: usize| {
                let Group { members, domain: Some(own), is_closed: true, .. } = &self.groups[group] else {
                    return None;
                };
                let matmul = members.iter().find(|&&id| graph[id].is_matmul())?;
                let k = *graph[*matmul].operands[0].shape().last()?;
                Some((k, group, own.with_epilogue(domain)?))
            };
            let mut matmuls: Vec<_> = self.producers(kernel).filter_map(candidate).collect();
            matmuls.sort_by_key(|&(k, group, _)| Reverse((k, self.groups[group].position)));
            matmuls.into_iter().find_map(|(_, matmul, domain)| self.try_merge([matmul, kernel], domain));
        }
    }

    /// `domain` must serve both groups.
    fn try_merge(&mut self, [a, b]: [usize; 2], domain: Domain) -> Option<()> {
        let (early, late) = if self.groups[a].position <= self.groups[b].position { (a, b) } else { (b, a) };
        let (first, second) = (&self.groups[early], &self.groups[late]);
        let feeds =
            |from: &Group, to: usize| from.members.iter().all(|&id| self.feeds_in_step(id, to, &domain));
        if a == b
            || first.members.len() + second.members.len() > MAX_OPERATIONS
            || first.streams.union(&second.streams).count() > MAX_STREAMS
            || !feeds(first, late)
            || !feeds(second, early)
        {
            return None;
        }
        self.needed_since(early, late)?;
        for group in self.needed_since(late, early)? {
            self.groups[group].position = self.groups[early].position;
        }
        self.groups[early].domain = Some(domain);
        let members = std::mem::take(&mut self.groups[late]).members;
        members.into_iter().for_each(|member| self.add(member, early));
        Some(())
    }

    /// The other groups that `group` needs, from the position of `other` on; `None` if one of them may
    /// in turn need `other`.
    fn needed_since(&self, group: usize, other: usize) -> Option<Vec<usize>> {
        let (mut needed, mut next) = (vec![group], 0);
        while let Some(&current) = needed.get(next) {
            next += 1;
            for producer in self.producers(current) {
                if producer == other && current != group || needed.len() > MAX_SEARCHED {
                    return None;
                }
                let is_between = self.groups[producer].position >= self.groups[other].position;
                if producer != other && is_between && !needed.contains(&producer) {
                    needed.push(producer);
                }
            }
        }
        Some(needed.split_off(1))
    }
}
