//! Matmuls.
//!
//! This file picks the way to compute one. `blocking` sizes its blocks, `driver` walks them, `small`
//! takes matrices that need none, and `pack` and `micro` are the inner loops, written once over the `vector` types.
//! Half floats are widened on their way to those loops, or put in `pairs`, or in quads for `neon`. `rounding` makes pairs of floats. `amx` has
//! loops of its own, and `accelerate` calls Apple's. `ragged` finds the rows that count.

#[cfg(all(target_os = "macos", target_arch = "aarch64"))]
mod accelerate;
mod ahead;
mod amx;
mod blocking;
mod driver;
mod micro;
#[cfg(target_arch = "aarch64")]
mod neon;
mod pack;
mod pairs;
mod ragged;
pub mod rounding;
mod small;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use anfora_core::{Binary, DType, Reduction};
use anfora_program::{Destination, Matmul, Program, View};

use crate::executable::Action;
use crate::nest::{Access, Axes, Base, Nest, Planner};
use crate::sweep::{Id, SweepNode, SweepOp};
#[cfg(all(target_os = "macos", target_arch = "aarch64"))]
pub use accelerate::AccelerateGemm;
pub use amx::{AmxGemm, SIDE as AMX_SIDE, amx_loop};
pub use blocking::TASK_WORK;
pub use driver::Gemm;
pub use micro::{GemmBlock, ROWS, Series};
pub use pack::Matrix;
pub use ragged::MIN_LIVE_WORK;
use ragged::Ragged;
pub use small::Small;
pub use vector::{Loops, Vector};

/// A matmul over a box whose last two axes are `m` and `n`.
#[derive(Clone)]
struct Problem {
    /// The type of the sums. An operand may be a half float instead.
    dtype: DType,
    /// What an operand may be rounded to.
    precision: DType,
    /// The box, and what becomes of each result, which it loads from [`Base::Matmul`].
    sink: Nest,
    /// The strides of both are those along the box, and then that along `k`.
    a: Access,
    b: Access,
    k: usize,
    /// If the first axis counts parts of a longer sum, `k` for the last part.
    last_k: Option<usize>,
    ragged: Option<Ragged>,
}

pub fn plan(matmul: &Matmul, program: &Program, planner: &mut Planner) -> Vec<Action> {
    let problem = Problem::new(matmul, program);
    let (m, n) = (matmul.m, matmul.n);
    if matmul.is_grouped() {
        return Gemm::plan(problem, planner);
    }
    if m.min(n) == 1 || m * n <= 16 {
        return problem.by_reduction(planner);
    }
    if let Some(small) = Small::plan(&problem, planner) {
        return vec![Action::Small(Box::new(small))];
    }
    match blocking::parts(&problem) {
        1 => Gemm::plan(problem, planner),
        parts => problem.in_parts(parts, planner),
    }
}

/// A nest that stores the matmul.
fn store_into(target: Access, extents: Vec<usize>) -> Nest {
    let matmul = Access::new(Base::Matmul, 0, vec![1; extents.len()], target.dtype);
    Nest::transfer(extents, matmul, target, None)
}

impl Problem {
    fn new(matmul: &Matmul, program: &Program) -> Self {
        let Matmul { batch, m, n, k, a, b, ragged, precision, accumulator, destination } = matmul;
        let extents = [&batch[..], &[*m, *n]].concat();
        let operand = |view: &View, [along_m, along_n, along_k]: [Option<usize>; 3]| {
            let stride = |axis: Option<usize>| axis.map_or(0, |axis| view.strides[batch.len() + axis]);
            let strides = [&view.strides[..batch.len()], &[stride(along_m), stride(along_n)]].concat();
            let mut access = Access::of_view(&View { strides, ..view.clone() }, &extents, program);
            access.strides.push(if *k > 1 { stride(along_k) } else { 1 } * access.dtype.size() as isize);
            access
        };
        let sink = match destination {
            Destination::Epilogue(kernel) => Nest::from_kernel(kernel, program),
            Destination::Store(view) => {
                let long = extents.iter().copied().filter(|&extent| extent > 1);
                store_into(Access::of_view(view, &extents, program), long.collect())
            }
        };
        let (a, b) = (operand(a, [Some(0), None, Some(1)]), operand(b, [None, Some(1), Some(0)]));
        let along_last = |view: &View| {
            let mut access = operand(view, [None, None, Some(0)]);
            access.strides.pop();
            access.strides.push(view.strides[batch.len()] * access.dtype.size() as isize);
            access
        };
        let ragged = ragged.as_ref().map(|ragged| match ragged {
            anfora_program::Ragged::Live(live) => {
                let kind = if live.strides[batch.len() + 1] == 0 || *k == 1 {
                    Ragged::LiveRows
                } else {
                    Ragged::LiveTerms
                };
                kind(operand(live, [Some(0), None, Some(1)]))
            }
            &anfora_program::Ragged::Groups { ref ends, count, stride } => {
                Ragged::Groups { ends: along_last(ends), count, stride: stride * b.dtype.size() as isize }
            }
            anfora_program::Ragged::Ranges(ranges) => Ragged::Ranges(along_last(ranges)),
        });
        Self { dtype: *accumulator, precision: *precision, sink, a, b, k: *k, last_k: None, ragged }
    }

    fn is_grouped(&self) -> bool {
        matches!(self.ragged, Some(Ragged::Groups { .. } | Ragged::Ranges(_)))
    }

    fn is_matmul(&self, id: Id) -> bool {
        matches!(self.sink.body[id].op, SweepOp::Load(at) if self.sink.accesses[at].base == Base::Matmul)
    }

    /// Where the matmul goes, if nothing else is done with it.
    fn plain_target(&self) -> Option<&Access> {
        let [only] = self.sink.outputs[..] else { return None };
        self.is_matmul(only.value).then(|| &self.sink.accesses[only.access])
    }

    /// Where the matmul goes, if it is only rounded to `bf16`.
    fn rounded_target(&self) -> Option<&Access> {
        let Nest { accesses, body, outputs, .. } = &self.sink;
        let [only] = outputs[..] else { return None };
        let SweepNode { op: SweepOp::Cast(sums), dtype: DType::BF16 } = body[only.value] else { return None };
        (self.dtype == DType::F32 && self.is_matmul(sums)).then(|| &accesses[only.access])
    }

    /// Where the matmul is added to what is there, if nothing else is done with it.
    fn added_target(&self) -> Option<&Access> {
        let Nest { accesses, body, outputs, .. } = &self.sink;
        let [only] = outputs[..] else { return None };
        let SweepOp::Binary(Binary::Add, x, y) = body[only.value].op else { return None };
        let loaded =
            [x, y].map(|id| if let SweepOp::Load(at) = body[id].op { Some(&accesses[at]) } else { None });
        let target = &accesses[only.access];
        (loaded.contains(&Some(target)) && loaded.iter().flatten().any(|access| access.base == Base::Matmul))
            .then_some(target)
    }

    /// Gives the sink the sum of `value` along the last axis of `sums`, whose other axes are the box's.
    fn sum_into_sink(mut self, mut sums: Nest, value: Id, planner: &mut Planner) -> Vec<Action> {
        let plain = self.plain_target().cloned();
        let is_plain = plain.is_some();
        let mut target = plain.unwrap_or_else(|| {
            Access::reserve(Base::Shared, &mut planner.shared, &self.sink.extents, Axes::MAX, self.dtype)
        });
        self.sink.read_matmul_from(&target);
        target.strides.push(0);
        sums.add_output(target, value, (sums.extents.last() != Some(&1)).then_some(Reduction::Sum));
        let nests = [Some(sums), (!is_plain).then_some(self.sink)];
        nests.into_iter().flatten().flat_map(|nest| planner.plan(nest)).collect()
    }

    /// A matmul too thin to fill register tiles is an ordinary reduction, whose vectors may run along `k`.
    fn by_reduction(self, planner: &mut Planner) -> Vec<Action> {
        let mut sums = Nest::flat([&self.sink.extents[..], &[self.k]].concat());
        let [a, b] = [&self.a, &self.b].map(|operand| {
            let loaded = sums.add_load(operand.clone());
            if operand.dtype == self.dtype {
                loaded
            } else {
                sums.add_node(SweepOp::Cast(loaded), self.dtype)
            }
        });
        let term = sums.add_node(SweepOp::Binary(Binary::Mul, a, b), self.dtype);
        self.sum_into_sink(sums, term, planner)
    }

    /// A small result of a long sum has work for all threads only if `k` is divided among them.
    fn in_parts(self, parts: usize, planner: &mut Planner) -> Vec<Action> {
        let k = self.k.div_ceil(parts).next_multiple_of(16);
        let parts = self.k.div_ceil(k);
        let extents = [&[parts], &self.sink.extents[..]].concat();
        let mut partials =
            Access::reserve(Base::Shared, &mut planner.shared, &extents, Axes::MAX, self.dtype);
        let cut = |whole: &Access| {
            let part = whole.strides[whole.strides.len() - 1] * k as isize;
            Access { strides: [&[part], &whole.strides[..]].concat(), ..whole.clone() }
        };
        let ragged = match &self.ragged {
            Some(Ragged::LiveRows(live)) => Some(Ragged::LiveRows(cut(live))),
            Some(Ragged::LiveTerms(live)) => Some(Ragged::LiveTerms(cut(live))),
            _ => None,
        };
        let [a, b] = [&self.a, &self.b].map(cut);
        let (sink, last_k) = (store_into(partials.clone(), extents), Some(self.k - (parts - 1) * k));
        let mut actions = Gemm::plan(
            Self { dtype: self.dtype, precision: self.precision, sink, a, b, k, last_k, ragged },
            planner,
        );

        let mut sums = Nest::flat([&self.sink.extents[..], &[parts]].concat());
        partials.strides.rotate_left(1);
        let term = sums.add_load(partials);
        actions.extend(self.sum_into_sink(sums, term, planner));
        actions
    }
}
