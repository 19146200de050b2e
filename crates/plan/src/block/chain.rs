//! Finds steps that can be cut into the same parts, so that what they pass each other is never whole.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use anfora_program::{BufferId, Place, Program, Role, Step};
use rustc_hash::{FxHashMap, FxHashSet};

use super::access::{ViewAccess, accesses, can_cut, extents, is_depth};

/// The most steps in a chain, and from its first to its last, which keeps the search linear.
const MAX_STEPS: usize = 32;
const MAX_SPAN: usize = 128;
/// The most matmuls in a chain, which is as many as attention has.
pub const MAX_MATMULS: usize = 8;

/// Stands for the outcome of the checks, which every write to a state buffer depends on.
const CHECKS: BufferId = BufferId(u32::MAX);

/// A list of steps that is being rearranged. A step keeps its number.
pub struct Sequence {
    pub steps: Vec<Step>,
    /// The numbers of the steps, in their order. Those of a finished chain stay, with its loop first.
    pub order: Vec<usize>,
    position: Vec<usize>,
    /// Each step's accesses, found on demand.
    accesses: Vec<OnceCell<Vec<ViewAccess>>>,
    /// The buffers that each step reads and writes.
    effects: Vec<[Vec<BufferId>; 2]>,
    users: FxHashMap<BufferId, Vec<usize>>,
    /// Whether each step is part of a loop.
    pub is_taken: Vec<bool>,
    most_plain_matmuls: usize,
}

#[derive(Clone)]
pub struct Chain {
    /// For each step, the axis that is cut.
    pub axes: BTreeMap<usize, usize>,
    /// The most parts that they can all be cut into. Any divisor will do.
    pub parts: usize,
    /// The buffers that only these steps use, with their periods.
    pub inner: BTreeMap<BufferId, usize>,
    /// Other buffers that lead from step to step, and stay whole.
    pub passed: Vec<BufferId>,
}

/// The buffers that a group of steps reads and writes.
#[derive(Default)]
struct Effects([FxHashSet<BufferId>; 2]);

impl Effects {
    fn add(&mut self, step: &[Vec<BufferId>; 2]) {
        self.0.iter_mut().zip(step).for_each(|(all, own)| all.extend(own));
    }

    fn must_precede(&self, [reads, writes]: &[Vec<BufferId>; 2]) -> bool {
        let [read, written] = &self.0;
        reads.iter().chain(writes).any(|id| written.contains(id)) || writes.iter().any(|id| read.contains(id))
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Sequence {
    pub fn new(steps: Vec<Step>, program: &Program, most_plain_matmuls: usize) -> Self {
        let (mut effects, mut users) = (Vec::new(), FxHashMap::<_, Vec<_>>::default());
        for (at, step) in steps.iter().enumerate() {
            let mut footprint = step.footprint();
            for id in footprint.buffers() {
                let users = users.entry(id).or_default();
                users.extend((users.last() != Some(&at)).then_some(at));
            }
            let commits = |&id: &BufferId| matches!(program.buffer(id).place, Place::Argument(Role::State));
            if footprint.writes.iter().any(commits) || matches!(step, Step::While { .. }) {
                footprint.reads.push(CHECKS);
            }
            footprint.writes.extend(footprint.may_fail.then_some(CHECKS));
            effects.push([footprint.reads, footprint.writes]);
        }
        let order: Vec<_> = (0..steps.len()).collect();
        let (accesses, is_taken) = (vec![OnceCell::new(); steps.len()], vec![false; steps.len()]);
        Self { most_plain_matmuls, position: order.clone(), order, accesses, effects, users, is_taken, steps }
    }

    pub fn accesses(&self, step: usize) -> &[ViewAccess] {
        self.accesses[step].get_or_init(|| accesses(&self.steps[step]))
    }

    /// Grows a chain from one step, through each buffer that `is_wanted`.
    pub fn grow(&self, seed: usize, axis: usize, is_wanted: impl Fn(BufferId) -> bool) -> Option<Chain> {
        let parts = extents(&self.steps[seed])?[axis];
        let mut chain =
            Chain { axes: [(seed, axis)].into(), parts, inner: BTreeMap::new(), passed: Vec::new() };
        if parts < 2 || !self.can_cut(seed, axis) {
            return None;
        }
        loop {
            let edges: BTreeSet<_> = (self.inside(&chain))
                .filter(|(access, _)| !chain.inner.contains_key(&access.buffer) && is_wanted(access.buffer))
                .map(|(access, axis)| (access.buffer, access.period(axis)))
                .collect();
            let before = chain.inner.len();
            for (buffer, period) in edges {
                chain = self.absorb(&chain, buffer, period).unwrap_or(chain);
            }
            if chain.inner.len() == before {
                return (before > 0).then_some(chain);
            }
        }
    }

    /// Follows a matmul's rows through all the later steps that are `is_narrow`. Cutting those costs nothing,
    /// so the chain may be long, and a thread then keeps its rows from the first step to the last.
    pub fn follow_rows(
        &self,
        seed: usize,
        is_narrow: impl Fn(usize, usize) -> bool,
        is_own: impl Fn(BufferId) -> bool,
    ) -> Option<Chain> {
        let parts = extents(&self.steps[seed])?[0];
        let mut chain = Chain { axes: BTreeMap::new(), parts, inner: BTreeMap::new(), passed: Vec::new() };
        let mut periods = BTreeMap::new();
        for &at in self.order[self.position[seed]..].iter().take(MAX_SPAN).filter(|&&at| !self.is_taken[at]) {
            let (own, Some(extents)) = (self.accesses(at), extents(&self.steps[at])) else { continue };
            let follows = |&axis: &usize| {
                extents[axis] == parts && own.iter().any(|x| periods.get(&x.buffer) == Some(&x.period(axis)))
            };
            let has_rows =
                matches!(self.steps[at], Step::Matmul(_)) && extents.len() == 3 && extents[0] == parts;
            let axis = (0..extents.len()).find(follows).or(has_rows.then_some(0));
            let Some(axis) = axis.filter(|&axis| self.can_cut(at, axis) && is_narrow(at, axis)) else {
                continue;
            };
            chain.axes.insert(at, axis);
            if self.parts_are_independent(&chain) && self.gathered(&chain).is_some() {
                let written = own.iter().filter(|x| x.writes && x.period(axis) > 0);
                periods.extend(written.map(|x| (x.buffer, x.period(axis))));
            } else {
                chain.axes.remove(&at);
            }
        }
        let is_inside = |id: BufferId| {
            self.users[&id].iter().all(|at| {
                let waits = |&axis: &usize| {
                    is_depth(&self.steps[*at], axis)
                        && self.accesses(*at).iter().any(|x| x.buffer == id && x.is_sink)
                };
                chain.axes.get(at).is_some_and(|axis| !waits(axis))
            })
        };
        let (inner, passed): (BTreeMap<_, _>, BTreeMap<_, _>) =
            periods.into_iter().partition(|&(id, _)| is_own(id) && is_inside(id));
        (chain.inner, chain.passed) = (inner, passed.into_keys().collect());
        (!self.has_few_matmuls(&chain) && self.parts_are_independent(&chain)).then_some(chain)
    }

    /// Each access inside the loop, with its axis. A matmul's destination waits outside for a sum that is cut.
    fn inside<'a>(&'a self, chain: &'a Chain) -> impl Iterator<Item = (&'a ViewAccess, usize)> {
        chain.axes.iter().flat_map(|(&at, &axis)| {
            let waits = is_depth(&self.steps[at], axis);
            let inside = self.accesses(at).iter().filter(move |access| !(waits && access.is_sink));
            inside.map(move |access| (access, axis))
        })
    }

    fn can_cut(&self, step: usize, axis: usize) -> bool {
        can_cut(&self.steps[step], self.accesses(step), axis)
    }

    fn absorb(&self, chain: &Chain, buffer: BufferId, period: usize) -> Option<Chain> {
        let mut chain = chain.clone();
        for &user in &self.users[&buffer] {
            let (step, own) = (&self.steps[user], self.accesses(user));
            let (extents, access) = (extents(step)?, own.iter().find(|access| access.buffer == buffer)?);
            let fits = |&axis: &usize| period > 0 && extents[axis] > 1 && access.period(axis) == period;
            let axis = chain.axes.get(&user).copied().or_else(|| (0..extents.len()).find(fits))?;
            let waits = is_depth(step, axis) && own.iter().any(|own| own.buffer == buffer && own.is_sink);
            if self.is_taken[user] || !self.can_cut(user, axis) || waits {
                return None;
            }
            chain.axes.insert(user, axis);
            chain.parts = gcd(chain.parts, extents[axis]);
        }
        chain.inner.insert(buffer, period);
        (chain.parts > 1
            && chain.axes.len() <= MAX_STEPS
            && self.has_few_matmuls(&chain)
            && self.parts_are_independent(&chain)
            && self.gathered(&chain).is_some())
        .then_some(chain)
    }

    /// A chain does not mix the two kinds: plain matrices would keep a batch from being cut along its
    /// inner axes.
    fn has_few_matmuls(&self, chain: &Chain) -> bool {
        let matmuls = chain.axes.keys().filter_map(|&at| match &self.steps[at] {
            Step::Matmul(matmul) => Some(matmul.batch.is_empty()),
            _ => None,
        });
        match matmuls.partition::<Vec<_>, _>(|&is_plain| is_plain) {
            (plain, batches) if plain.is_empty() => batches.len() <= MAX_MATMULS,
            (plain, batches) => batches.is_empty() && plain.len() <= self.most_plain_matmuls,
        }
    }

    /// Whether each part reads, of what the chain writes, only what that part has written.
    fn parts_are_independent(&self, chain: &Chain) -> bool {
        let mut by_buffer = FxHashMap::<_, Vec<_>>::default();
        self.inside(chain).for_each(|access| by_buffer.entry(access.0.buffer).or_default().push(access));
        by_buffer.iter().all(|(buffer, all)| {
            let period = all[0].0.period(all[0].1);
            let is_passed = all.len() > 1 && all.iter().any(|(access, _)| access.writes);
            let stays = |(access, axis): &(&ViewAccess, usize)| {
                access.period(*axis) == period && access.stays_in_its_share(*axis, chain.parts)
            };
            !is_passed && !chain.inner.contains_key(buffer) || all.iter().all(stays)
        })
    }

    /// The steps from the chain's first to its last, as those that can come before all of it, its own, and
    /// those that must come after. `None` if one of its own needs one of the last kind.
    fn gathered(&self, chain: &Chain) -> Option<[Vec<usize>; 3]> {
        let positions = || chain.axes.keys().map(|&at| self.position[at]);
        let span = positions().min()?..positions().max()? + 1;
        let (mut groups, mut inside, mut later) =
            (<[Vec<_>; 3]>::default(), Effects::default(), Effects::default());
        for &at in (span.len() <= MAX_SPAN).then(|| &self.order[span])? {
            let (effects, step) = (&self.effects[at], &self.steps[at]);
            match chain.axes.get(&at) {
                Some(&axis) => {
                    let (waits, own) = (is_depth(step, axis), self.accesses(at));
                    let operands =
                        [own.iter().filter(|x| !x.is_sink).map(|x| x.buffer).collect(), Vec::new()];
                    let in_loop = if waits { &operands } else { effects };
                    if later.must_precede(in_loop) {
                        return None;
                    }
                    inside.add(in_loop);
                    groups[1].push(at);
                    // A sum along the cut is finished after the loop.
                    let sums = own.iter().filter(|x| x.writes && x.period(axis) == 0).map(|x| x.buffer);
                    let finishing = own.iter().filter(|x| waits && x.is_sink).map(|x| x.buffer);
                    later.add(&[finishing.collect(), sums.collect()]);
                    groups[2].push(at);
                }
                None if inside.must_precede(effects) || later.must_precede(effects) => {
                    later.add(effects);
                    groups[2].push(at);
                }
                None => groups[0].push(at),
            }
        }
        Some(groups)
    }

    /// The chain's steps, in their order.
    pub fn members(&self, chain: &Chain) -> Vec<usize> {
        let mut members: Vec<_> = chain.axes.keys().copied().collect();
        members.sort_by_key(|&at| self.position[at]);
        members
    }

    /// Moves the other steps out of the chain's way, and puts `step` where its loop belongs.
    /// Its own steps stay after that, as the places where their sums are finished.
    pub fn take(&mut self, chain: &Chain, step: Step) -> Option<()> {
        let [before, members, after] = self.gathered(chain)?;
        let (start, number) = (self.position[members[0]], self.steps.len());
        let mut effects = [Vec::new(), Vec::new()];
        for &member in &members {
            self.is_taken[member] = true;
            effects.iter_mut().zip(&self.effects[member]).for_each(|(all, own)| all.extend(own));
        }
        self.steps.push(step);
        self.effects.push(effects);
        self.is_taken.push(true);
        self.position.push(0);
        let span = start..start + before.len() + after.len();
        self.order.splice(span, before.into_iter().chain([number]).chain(after));
        self.order.iter().enumerate().skip(start).for_each(|(position, &at)| self.position[at] = position);
        Some(())
    }
}
