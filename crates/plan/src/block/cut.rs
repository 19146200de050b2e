//! Writes the loop that runs a chain part by part.

use std::ops::Range;

use anfora_core::{Binary, DType, Reduction, Scalar, Tensor};
use anfora_program::{
    BufferId, Destination, InductionPointer, Inst, Kernel, Matmul, Output, Place, Program, Step, Value, View,
};
use rustc_hash::FxHashMap;

use super::access::{accesses, is_depth};
use super::chain::{Chain, Sequence};
use crate::emit::view;
use crate::layout::Layout;

pub struct Cut {
    /// What must run before the loop.
    pub before: Vec<Step>,
    pub inductions: Vec<InductionPointer>,
    pub body: Vec<Step>,
    /// For each step of the chain, what finishes its sums.
    pub after: Vec<(usize, Vec<Step>)>,
    /// The buffers that stand for the chain's inner ones.
    pub shrunk: Range<usize>,
}

/// With `accumulates`, each part of a matmul's sum is added to the total, so the iterations depend on each
/// other. Otherwise the parts are kept, and added after the loop.
pub fn cut(
    sequence: &Sequence,
    chain: &Chain,
    parts: usize,
    accumulates: bool,
    program: &mut Program,
) -> Cut {
    let first = program.buffers.len();
    let mut cutter = Cutter { accumulates, ..Cutter::new(program, parts) };
    let shrunk: FxHashMap<_, _> =
        chain.inner.iter().map(|(&id, &period)| (id, (cutter.shrunk(id, period), period))).collect();
    let (mut body, mut after) = (Vec::new(), Vec::new());
    for member in sequence.members(chain) {
        let (mut step, axis) = (sequence.steps[member].clone(), chain.axes[&member]);
        cutter.shorten(&mut step, axis);
        let (own, waits) = (accesses(&step), is_depth(&step, axis));
        for (view, access) in step.views_mut().into_iter().zip(own) {
            match shrunk.get(&view.buffer) {
                Some(&(buffer, period)) => *view = shrink(view, buffer, period, parts),
                None if access.period(axis) == 0 || waits && access.is_sink => {}
                None => view.buffer = cutter.induction(view.buffer, access.period(axis), access.end()),
            }
        }
        if !waits {
            cutter.move_indices(&mut step, axis);
        }
        let finish = match &mut step {
            Step::Matmul(matmul) if waits => cutter.divide_matmul(matmul),
            Step::Kernel(kernel) => cutter.divide_reductions(kernel, axis),
            _ => Vec::new(),
        };
        body.push(step);
        after.push((member, finish));
    }
    Cut {
        before: cutter.before,
        inductions: cutter.inductions,
        body,
        after,
        shrunk: first..first + shrunk.len(),
    }
}

fn kernel_of(step: &mut Step) -> Option<&mut Kernel> {
    match step {
        Step::Kernel(kernel) | Step::Matmul(Matmul { destination: Destination::Epilogue(kernel), .. }) => {
            Some(kernel)
        }
        _ => None,
    }
}

/// The same view, in a buffer that keeps only the first share of each period.
fn shrink(view: &View, buffer: BufferId, period: usize, parts: usize) -> View {
    let stride =
        |&stride: &isize| if stride % period as isize == 0 { stride / parts as isize } else { stride };
    let offset = view.offset / period * (period / parts) + view.offset % period;
    View { buffer, offset, strides: view.strides.iter().map(stride).collect() }
}

/// A kernel that puts one value at each point.
fn transfer(extents: &[usize], value: Inst, to: View, across_rows: Option<Reduction>) -> Kernel {
    let outputs = vec![Output { view: to, value: Value(0), across_rows }];
    let row_axis = if across_rows.is_some() { 1 } else { extents.len() - 1 };
    Kernel { extents: extents.to_vec(), row_axis, body: vec![value], outputs }
}

pub struct Cutter<'p> {
    program: &'p mut Program,
    parts: usize,
    accumulates: bool,
    before: Vec<Step>,
    pub inductions: Vec<InductionPointer>,
}

impl<'p> Cutter<'p> {
    pub fn new(program: &'p mut Program, parts: usize) -> Self {
        Self { program, parts, accumulates: false, before: Vec::new(), inductions: Vec::new() }
    }

    /// Leaves the first part of an axis.
    pub fn shorten(&self, step: &mut Step, axis: usize) {
        let divide = |extent: &mut usize| *extent /= self.parts;
        if let Step::Matmul(Matmul { batch, m, n, k, .. }) = step {
            batch.iter_mut().chain([m, n, k]).nth(axis).into_iter().for_each(divide);
        }
        kernel_of(step).and_then(|kernel| kernel.extents.get_mut(axis)).into_iter().for_each(divide);
    }

    fn temporary(&mut self, dtype: DType, len: usize) -> BufferId {
        self.program.add_buffer(dtype, len, Place::Arena(0))
    }

    fn shrunk(&mut self, id: BufferId, period: usize) -> BufferId {
        let buffer = self.program.buffer(id);
        self.temporary(buffer.dtype, buffer.len.div_ceil(period) * (period / self.parts))
    }

    /// An induction pointer over at least the first `len` elements of `base`, that moves on in each iteration.
    pub fn induction(&mut self, base: BufferId, advance: usize, len: usize) -> BufferId {
        let (mut inductions, advance) = (std::mem::take(&mut self.inductions), advance as isize);
        let buffer =
            self.pointer(&mut inductions, InductionPointer { buffer: base, base, start: 0, advance }, len);
        self.inductions = inductions;
        buffer
    }

    /// The one of a loop's induction pointers that moves as `like` does, with at least `len` elements. It may be new.
    pub fn pointer(
        &mut self,
        inductions: &mut Vec<InductionPointer>,
        like: InductionPointer,
        len: usize,
    ) -> BufferId {
        let course = |induction: &InductionPointer| (induction.base, induction.start, induction.advance);
        if let Some(known) = inductions.iter().find(|known| course(known) == course(&like)) {
            let pointer = &mut self.program.buffers[known.buffer.index()];
            pointer.len = pointer.len.max(len);
            return known.buffer;
        }
        let buffer = self.program.add_buffer(self.program.buffer(like.base).dtype, len, Place::Induction);
        inductions.push(InductionPointer { buffer, ..like });
        buffer
    }

    /// Adds the start of the iteration's part to each index that counts along the axis.
    pub fn move_indices(&mut self, step: &mut Step, axis: usize) {
        let Some(kernel) = kernel_of(step) else { return };
        let mut values = Vec::new();
        for mut inst in std::mem::take(&mut kernel.body) {
            inst.operands_mut().for_each(|operand| *operand = values[operand.index()]);
            let starts = match &inst {
                Inst::Index { dtype, strides, .. } if strides[axis] != 0 => {
                    let advance = strides[axis] as i64 * kernel.extents[axis] as i64;
                    let start =
                        |iteration: usize| Scalar::Int(advance.wrapping_mul(iteration as i64)).cast(*dtype);
                    Some(
                        Tensor::from_fn(*dtype, &[self.parts], start)
                            .expect("an axis has fewer parts than points"),
                    )
                }
                _ => None,
            };
            let own = kernel.body.len() as u32;
            kernel.body.push(inst);
            if let Some(starts) = starts {
                let starts = self.program.add_buffer(starts.dtype(), self.parts, Place::Constant(starts));
                let (buffer, strides) = (self.induction(starts, 1, 1), vec![0; kernel.extents.len()]);
                let start = Inst::Load(View { buffer, offset: 0, strides });
                kernel.body.extend([start, Inst::Binary(Binary::Add, Value(own), Value(own + 1))]);
            }
            values.push(Value(kernel.body.len() as u32 - 1));
        }
        kernel.outputs.iter_mut().for_each(|output| output.value = values[output.value.index()]);
    }

    /// Points `result` at the iteration's own copy, and gives the step that combines the copies into it.
    fn partial(&mut self, result: &mut View, extents: &[usize], how: Reduction) -> Step {
        let kept = extents
            .iter()
            .zip(&result.strides)
            .map(|(&extent, &stride)| if stride == 0 { 1 } else { extent });
        let kept: Vec<_> = kept.collect();
        let (all, len) = ([&[self.parts], &kept[..]].concat(), kept.iter().product::<usize>());
        let copies = self.temporary(self.program.buffer(result.buffer).dtype, self.parts * len);
        let total = View { strides: [&[0], &result.strides[..]].concat(), ..result.clone() };
        *result = view(self.induction(copies, len, len), &Layout::row_major(&kept));
        Step::Kernel(transfer(&all, Inst::Load(view(copies, &Layout::row_major(&all))), total, Some(how)))
    }

    fn divide_reductions(&mut self, kernel: &mut Kernel, axis: usize) -> Vec<Step> {
        let sums = kernel.outputs.iter_mut().filter(|output| output.view.strides[axis] == 0);
        sums.filter_map(|output| Some(self.partial(&mut output.view, &kernel.extents, output.across_rows?)))
            .collect()
    }

    fn divide_matmul(&mut self, matmul: &mut Matmul) -> Vec<Step> {
        let extents = [&matmul.batch[..], &[matmul.m, matmul.n]].concat();
        let dtype = matmul.accumulator;
        let (mut total, epilogue) = match matmul.destination.clone() {
            // A state buffer must not be written before the checks.
            Destination::Store(to) if matches!(self.program.buffer(to.buffer).place, Place::Arena(_)) => {
                (to, None)
            }
            destination => {
                let total =
                    view(self.temporary(dtype, extents.iter().product()), &Layout::row_major(&extents));
                let mut epilogue = match destination {
                    Destination::Store(to) => transfer(&extents, Inst::Matmul(dtype), to, None),
                    Destination::Epilogue(kernel) => kernel,
                };
                let matmuls = epilogue.body.iter_mut().filter(|inst| matches!(inst, Inst::Matmul(_)));
                matmuls.for_each(|inst| *inst = Inst::Load(total.clone()));
                (total, Some(Step::Kernel(epilogue)))
            }
        };
        if !self.accumulates {
            let sum = self.partial(&mut total, &extents, Reduction::Sum);
            matmul.destination = Destination::Store(total);
            return [sum].into_iter().chain(epilogue).collect();
        }
        let zero = Inst::Const(dtype, Scalar::Float(0.0));
        self.before.push(Step::Kernel(transfer(&extents, zero, total.clone(), None)));
        let mut add = transfer(&extents, Inst::Matmul(dtype), total.clone(), None);
        add.body.extend([Inst::Load(total), Inst::Binary(Binary::Add, Value(1), Value(0))]);
        add.outputs[0].value = Value(2);
        matmul.destination = Destination::Epilogue(add);
        epilogue.into_iter().collect()
    }
}
