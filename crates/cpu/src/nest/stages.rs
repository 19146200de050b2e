//! Cuts a nest's body into stages, each a sweep over a block.
//!
//! A nest with rows alternates two kinds: a stage over the points, which ends in row reductions, and a
//! stage over the rows alone, which finishes their values with one row in each lane. They talk through
//! the thread's scratch.

use anfora_core::Reduction;

use super::tiling::Tiling;
use super::{Access, Axes, Base, Nest, NestOutput, cost};
use crate::memory::Scratch;
use crate::sweep::{Id, SweepOp, Transposer};

/// A value that costs more than this to compute again is kept for later stages.
const SAVING_COST: usize = 5;

/// A flat nest, and the axes of the block that it runs over.
pub struct Stage {
    pub nest: Nest,
    pub axes: Axes,
    /// If it only copies an operand that lies across the lanes, the axis of that one's neighbours.
    pub transposition: Option<(usize, Transposer)>,
}

impl Stage {
    pub fn new(nest: Nest, axes: Axes) -> Self {
        Self { nest, axes, transposition: None }
    }
}

impl Nest {
    fn stage(&self, axes: Axes, add_outputs: impl FnOnce(&mut Nest)) -> Stage {
        let mut nest = Self { outputs: Vec::new(), ..self.clone() };
        add_outputs(&mut nest);
        Stage::new(nest.pruned(), axes)
    }

    fn add_identity(&mut self, access: &Access, reduction: Reduction) {
        let identity = self.add_node(SweepOp::Const(reduction.identity(access.dtype)), access.dtype);
        self.add_output(access.clone(), identity, None);
    }

    /// The stages that set a tile's combined outputs to their identities.
    pub(super) fn clearing_stages(&self) -> Vec<Stage> {
        let combined =
            self.outputs.iter().filter_map(|output| Some((&self.accesses[output.access], output.combine?)));
        let stage = |(access, reduction): (&Access, _)| {
            let mut nest = Self::flat(self.extents.clone());
            nest.add_identity(access, reduction);
            Stage::new(nest, access.axes())
        };
        combined.map(stage).collect()
    }

    /// The stages that compute a block, in order.
    pub(super) fn stages(&self, Tiling { block, lane, .. }: &Tiling, local: &mut Scratch) -> Vec<Stage> {
        if self.is_flat() {
            return self.flat_stages(*lane, block, local);
        }
        let (all, outer, depths) = (self.all_axes(), self.outer_axes(), self.depths());
        let per_row: Vec<_> = self.varying_axes().into_iter().map(|axes| axes & !outer == 0).collect();
        let roots = self.sweep_roots(&depths);
        let kept = self.kept_values(&roots, &depths, &per_row);
        let mut home = |id: Id| {
            Access::reserve(
                Base::Local,
                local,
                block,
                if per_row[id] { outer } else { all },
                self.body[id].dtype,
            )
        };
        let reductions: Vec<_> = (self.body.iter().enumerate())
            .filter_map(|(id, node)| match node.op {
                SweepOp::ReduceRow(reduction, input) => Some((id, reduction, input, home(id))),
                _ => None,
            })
            .collect();
        let kept: Vec<_> = kept.into_iter().map(|(id, phase)| (id, phase, home(id))).collect();

        // In `rest`, the values that earlier stages have left in scratch are loads.
        let (mut rest, mut stages) = (self.clone(), Vec::new());
        let forward = |rest: &mut Nest, id: Id, home: &Access| {
            rest.body[id].op = SweepOp::Load(rest.add_access(home.clone()))
        };
        for (phase, roots) in roots.iter().enumerate() {
            for axes in [outer, all] {
                let saved = kept.iter().filter(|&&(id, at, _)| at == phase && per_row[id] == (axes == outer));
                stages.push(rest.stage(axes, |stage| {
                    saved.clone().for_each(|(id, _, home)| stage.add_output(home.clone(), *id, None));
                    for (id, reduction, input, home) in &reductions {
                        if axes == outer && phase == 0 {
                            stage.add_identity(home, *reduction);
                        } else if axes == all && depths[*id] == phase + 1 {
                            stage.add_output(home.clone(), *input, Some(*reduction));
                        }
                    }
                    stage.outputs.extend(roots.outputs.iter().filter(|_| axes == all));
                }));
                saved.for_each(|(id, _, home)| forward(&mut rest, *id, home));
            }
            let finished = reductions.iter().filter(|(id, ..)| depths[*id] == phase + 1);
            finished.for_each(|(id, .., home)| forward(&mut rest, *id, home));
        }
        stages.push(
            rest.stage(outer, |stage| stage.outputs.extend(self.outputs.iter().filter(|out| out.per_row))),
        );
        stages.retain(|stage| !stage.nest.outputs.is_empty());
        stages
    }

    /// What each phase's sweep over the points is for. Plain stores wait for the last, so that every
    /// sweep loads old values.
    fn sweep_roots(&self, depths: &[usize]) -> Vec<Roots> {
        let outputs = || self.outputs.iter().filter(|output| !output.per_row);
        let reduced = || {
            self.body.iter().filter_map(|node| {
                if let SweepOp::ReduceRow(_, input) = node.op { Some(input) } else { None }
            })
        };
        let last =
            reduced().chain(outputs().map(|output| output.value)).map(|id| depths[id]).max().unwrap_or(0);
        let mut phases = vec![Roots::default(); last + 1];
        reduced().for_each(|input| phases[depths[input]].values.push(input));
        for output in outputs() {
            let phase = &mut phases[if output.combine.is_some() { depths[output.value] } else { last }];
            phase.values.push(output.value);
            phase.outputs.push(*output);
        }
        phases
    }

    /// The values that one stage leaves in scratch for later ones, each with the phase that computes it:
    /// all that the points need from their row, and the points' own costly values.
    fn kept_values(&self, phases: &[Roots], depths: &[usize], per_row: &[bool]) -> Vec<(Id, usize)> {
        let mut costs: Vec<usize> = Vec::with_capacity(self.body.len());
        for (id, node) in self.body.iter().enumerate() {
            let is_scattered = |access: usize| {
                (0..self.rank()).all(|axis| {
                    self.accesses[access].strides[axis] == 0 || self.accesses[access].is_apart(axis)
                })
            };
            let own = if matches!(node.op, SweepOp::Load(access) if is_scattered(access)) {
                24
            } else {
                cost(node.op)
            };
            costs.push(if per_row[id] {
                0
            } else {
                node.op.inputs().map(|input| costs[input]).fold(own, usize::saturating_add)
            });
        }
        let mut first_phase = vec![None; self.body.len()];
        let mut kept = Vec::new();
        for (phase, roots) in phases.iter().enumerate() {
            let mut needed = vec![false; self.body.len()];
            roots.values.iter().for_each(|&id| needed[id] = true);
            for (id, node) in self.body.iter().enumerate().rev() {
                match *first_phase[id].as_ref().unwrap_or(&phase) {
                    _ if !needed[id] || matches!(node.op, SweepOp::ReduceRow(..)) => {}
                    _ if per_row[id] => kept.extend((!node.op.is_leaf()).then_some((id, depths[id]))),
                    first if first < phase && costs[id] > SAVING_COST => kept.push((id, first)),
                    first => {
                        first_phase[id] = Some(first);
                        node.op.inputs().for_each(|input| needed[input] = true);
                    }
                }
            }
        }
        kept.sort_unstable();
        kept.dedup();
        kept
    }
}

#[derive(Clone, Default)]
struct Roots {
    values: Vec<Id>,
    outputs: Vec<NestOutput>,
}
