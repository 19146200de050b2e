//! Turns nests into launches.

use super::tiling::{Tiling, grown_block};
use super::{Lookaheads, Nest, NestLaunch};
use crate::Cpu;
use crate::executable::Action;
use crate::memory::Scratch;
use crate::sweep::Routines;

pub struct Planner {
    pub cpu: Cpu,
    routines: Routines,
    lookaheads: Lookaheads,
    /// The shared scratch that the current step has reserved.
    pub shared: Scratch,
    /// The most that a thread needs for any launch.
    pub local: Scratch,
}

impl Planner {
    pub fn new(cpu: &Cpu, lookaheads: Lookaheads) -> Self {
        Self {
            cpu: cpu.clone(),
            routines: Routines::new(cpu),
            lookaheads,
            shared: Scratch::default(),
            local: Scratch::default(),
        }
    }

    pub fn plan(&mut self, nest: Nest) -> Vec<Action> {
        if nest.outputs.is_empty() {
            return Vec::new();
        }
        let (before, nest) = self.preludes(nest.normalised());
        let mut actions = self.plan_all(before);
        let mut nest = nest.normalised();
        if let Some(nests) = nest.widened(&mut self.shared) {
            actions.extend(self.plan_all(nests));
            return actions;
        }
        let lane = nest.lane_axis(&nest.extents, self.cpu.isa.lanes());
        let after = if nest.is_flat() || nest.has_handy_rows(lane) {
            let tiling = nest.tiling(lane);
            let combiners = nest.divide_sums(&tiling.tile, &mut self.shared);
            let launch = NestLaunch::new(&nest, tiling, &self.lookaheads, &mut self.routines);
            self.local = self.local.max(launch.local());
            actions.push(Action::Launch(launch));
            combiners
        } else {
            let (phases, points, rows) = nest.flattened(&mut self.shared);
            phases.into_iter().chain([points, rows]).collect()
        };
        actions.extend(self.plan_all(after));
        actions
    }

    /// The nests to run first, and what is left.
    fn preludes(&mut self, nest: Nest) -> (Vec<Nest>, Nest) {
        let (repeated, nest) = nest.hoisted(&mut self.shared);
        let (wide, nest) =
            if self.cpu.compiles() { nest.narrowed(&mut self.shared) } else { (Vec::new(), nest) };
        ([repeated, wide].concat(), nest)
    }

    fn plan_all(&mut self, nests: Vec<Nest>) -> Vec<Action> {
        nests.into_iter().flat_map(|nest| self.plan(nest)).collect()
    }

    /// Plans a nest without reductions to run on blocks of about this size, with its axes as they are.
    /// Gives what must run before the first block, the epilogue, and what must run after the last.
    pub fn epilogue(&mut self, nest: Nest, block: Vec<usize>) -> (Vec<Action>, NestLaunch, Vec<Action>) {
        let (_, points, rows) = nest.flattened(&mut self.shared);
        let (before, nest) = self.preludes(points);
        let lane = nest.lane_axis(&block, self.cpu.isa.lanes());
        let transposed = lane.and_then(|lane| nest.transposed_block(lane, &block));
        let inner = transposed.map_or_else(|| block.clone(), |least| grown_block(least, &block));
        let tiling = Tiling { tile: block, block: inner, lane, second: None };
        // The matmul does the prefetching.
        let epilogue = NestLaunch::new(&nest, tiling, &Lookaheads::default(), &mut self.routines);
        (self.plan_all(before), epilogue, self.plan(rows))
    }
}
