//! Decides whether a shape gets a program of its own, or shares a padded one with its bucket.
//!
//! A shape gets its own once padding has wasted as much work on it as planning would take. So shapes that seldom come
//! cost no planning, and common or large ones little padding. Work is counted and never timed, and a checkpoint holds
//! the counts, so every run of the same batches has the same programs and the same bits.

use anfora_ir::{Bindings, Dim, Graph, Module, Node, Op, TensorType, Type};
use serde::{Deserialize, Serialize};

/// The first shapes get their own programs at once, as most runs have no others.
const FIRST_OWN: usize = 4;
pub const MAX_OWN: usize = 64;
const MAX_WATCHED: usize = 1024;

/// The unit of work is an element of a fused kernel, or about a tenth of a nanosecond.
const MULTIPLIES_PER_UNIT: i64 = 8;
const PLANNING_AT_LEAST: i64 = 50_000_000;
const PLANNING_PER_NODE: i64 = 300_000;
/// A padded program does more than one of its size by this fraction, for its masks.
const MASKING: i64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buckets {
    Never,
    WhereTheyPay,
    /// For every symbol, from the first shape on. It is for tests.
    Always,
}

/// A shape is the values of the symbols.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ShapeHistory {
    /// Those with programs of their own, in the order in which they first ran.
    own: Vec<Vec<usize>>,
    wasted: Vec<(Vec<usize>, i64)>,
}

/// There are four buckets from one power of two to the next.
fn bound(size: usize) -> usize {
    size.next_multiple_of((size.next_power_of_two() / 8).max(8))
}

impl ShapeHistory {
    /// For each symbol its bound and `true`, or, if it is as in the first shape, its value and `false`.
    pub fn bucket(&self, shape: &[usize], buckets: Buckets) -> Option<Vec<(usize, bool)>> {
        let first = match buckets {
            Buckets::WhereTheyPay
                if self.own.len() >= FIRST_OWN && !self.own.iter().any(|own| own == shape) =>
            {
                &self.own[0][..]
            }
            Buckets::Always => &[],
            _ => return None,
        };
        // A size of 1 may broadcast.
        let of_size = |(at, &size): (usize, &usize)| match size > 1 && first.get(at) != Some(&size) {
            true => (bound(size), true),
            false => (size, false),
        };
        let bucket: Vec<_> = shape.iter().enumerate().map(of_size).collect();
        bucket.iter().any(|size| size.1).then_some(bucket)
    }

    pub fn earns_own(&self, shape: &[usize], waste: i64, work: &Work) -> bool {
        let so_far = self.wasted.iter().find(|(own, _)| own == shape).map_or(0, |(_, wasted)| *wasted);
        waste.saturating_add(so_far) >= work.planning
    }

    /// Counts a run, with the work that it has wasted if it was padded.
    pub fn note(&mut self, shape: Vec<usize>, waste: Option<i64>) {
        if self.own.len() >= MAX_OWN || self.own.contains(&shape) {
            return;
        }
        let so_far =
            self.wasted.iter().position(|(own, _)| *own == shape).map_or(0, |at| self.wasted.remove(at).1);
        match waste {
            Some(waste) => self.wasted.push((shape, so_far.saturating_add(waste))),
            None => self.own.push(shape),
        }
        let kept = if self.own.len() < MAX_OWN { MAX_WATCHED } else { 0 };
        self.wasted.drain(..self.wasted.len().saturating_sub(kept));
    }
}

/// A rough count of what a module costs.
pub struct Work {
    /// Of one run, as far as it depends on sizes.
    varying: Dim,
    planning: i64,
}

impl Work {
    pub fn of(module: &Module) -> Self {
        let planning = PLANNING_AT_LEAST + module.node_count() as i64 * PLANNING_PER_NODE;
        Self { varying: multiplies(module, module.entry, &mut Bindings::new()), planning }
    }

    /// By a run for these bounds, on inputs of these sizes.
    pub fn wasted(&self, sizes: &Bindings, bounds: &Bindings) -> Option<i64> {
        let [own, padded] = [sizes, bounds].map(|it| self.varying.substitute(it).known());
        Some(
            (padded?.saturating_sub(own?).max(0) / MULTIPLIES_PER_UNIT)
                + padded? / (MULTIPLIES_PER_UNIT * MASKING),
        )
    }
}

/// The work of a graph's nodes whose sizes vary, in multiplications. `lengths` gains the bounds of sizes that come from data.
fn multiplies(module: &Module, graph: Graph, lengths: &mut Bindings) -> Dim {
    let of_node = |node: Node| {
        let data = &module[node];
        let tensor = |ty: &Type| ty.items().first().and_then(|ty| ty.as_tensor().ok()).cloned();
        let operand = |at: usize| {
            tensor(&module[data.inputs[at]].ty).unwrap_or(TensorType::scalar(anfora_ir::DType::Bool))
        };
        let back = |x: TensorType, back: usize| x.shape.iter().rev().nth(back).cloned().unwrap_or(Dim::ONE);
        let count = tensor(&data.ty).map_or(Dim::ZERO, |ty| ty.count());
        let filter = || operand(1).shape.iter().skip(1).product::<Dim>();
        let work = match &data.op {
            Op::Length(length) => {
                let bound = length.bound.substitute(lengths);
                lengths.extend(length.size.as_symbol().map(|name| (name.clone(), bound)));
                Dim::ZERO
            }
            Op::Function(_) | Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Get(_) => Dim::ZERO,
            Op::MatMul(_) | Op::GroupedMatMul(_) => count * back(operand(0), 0),
            Op::Conv(_) => count * filter(),
            Op::ConvGrad(_) => operand(2).count() * filter() * 2,
            Op::FusedAttention(_) => count * back(operand(1), 1) * 2,
            Op::FusedAttentionGrad(_) => count * back(operand(1), 1) * 5,
            op @ (Op::If(_) | Op::While(_) | Op::Scan(_)) => {
                let roots =
                    data.inputs.iter().map(|&input| module[input].inputs.first().copied().unwrap_or(input));
                let graphs = roots.filter_map(|node| {
                    if let Op::Function(it) = &module[node].op { Some(it.graph) } else { None }
                });
                let once: Dim = graphs.map(|graph| multiplies(module, graph, lengths)).sum();
                if let Op::Scan(scan) = op { once * scan.length.clone().unwrap_or(Dim::ONE) } else { once }
            }
            _ => count * MULTIPLIES_PER_UNIT,
        };
        work.substitute(lengths)
    };
    let all: Vec<_> = module.body_by_sizes(graph).into_iter().map(of_node).collect();
    all.into_iter().filter(|work| graph != module.entry || work.known().is_none()).sum()
}
