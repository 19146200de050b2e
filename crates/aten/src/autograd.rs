//! The calls on a tape that are about gradients and not about values.

use anfora_ir::ops::{Backprop, CustomGradient, Grad, UnpackGraph};
use anfora_ir::{Op, Val};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::import::TapeImporter;
use crate::tape::{CallRecord, TapeArgument, TapeBody, TensorId};

/// Gradients, with the arguments `outputs`, `seeds`, `variables`, `partial` and `of_function`. The last
/// says that the variables are the arguments of a function under `torch.func.grad`.
pub const GRAD: &str = "autograd.grad";
/// Gives the variable that a tensor now is, with the arguments `self` and `is_written`.
pub const WATCH: &str = "autograd.watch";

fn tensors(record: &CallRecord, position: usize) -> Vec<TensorId> {
    record.arguments.get(position).map(|(_, argument)| argument.tensors()).unwrap_or_default()
}

fn flag(record: &CallRecord, position: usize) -> bool {
    matches!(record.arguments.get(position), Some((_, TapeArgument::Bool(true))))
}

/// `y`, with this derivative by each operand. That of its formula would be NaN at some point.
pub fn with_slopes<'g>(y: Val<'g>, slopes: &[(Val<'g>, Val<'g>)]) -> Val<'g> {
    let b = y.builder();
    let backward = b.lambda("slopes", &[y.ty()], |dy| {
        b.tuple(&slopes.iter().map(|&(x, slope)| (dy[0] * slope).sum_to(&x.shape())).collect::<Vec<_>>())
    });
    let inputs = [y, backward].into_iter().chain(slopes.iter().map(|&(x, _)| x));
    b.apply(CustomGradient {}, &inputs.collect::<Vec<_>>())
}

/// The closure that computes `y` from `variables`: a `partial` that binds every other value that it uses.
///
/// It holds copies of the nodes on the way. So there is none if another gradient starts or ends at one of
/// those, as it would miss the copy.
fn as_function_of<'g>(y: Val<'g>, variables: &[Val<'g>]) -> Option<Val<'g>> {
    let b = y.builder();
    let mut dependent: FxHashSet<_> = variables.iter().map(|x| x.node()).collect();
    // The tape watches each output, which is of no use inside the closure.
    let is_watched = matches!(y.data().op, Op::Watch(_)) && !dependent.contains(&y.node());
    let y = if is_watched { y.input(0) } else { y };
    let mut body = Vec::new();
    for node in b.module().post_order([y.node()], |_| true) {
        let data = b.val(node).data();
        if data.inputs.iter().any(|input| dependent.contains(input)) {
            if matches!(data.op, Op::Watch(_) | Op::Backprop(_)) {
                return None;
            }
            dependent.insert(node);
            body.push((node, data));
        }
    }
    let types: Vec<_> = variables.iter().map(|x| x.ty()).collect();
    Some(b.lambda("function", &types, |parameters| {
        let mut copies: FxHashMap<_, _> =
            variables.iter().map(|x| x.node()).zip(parameters.to_vec()).collect();
        for (node, data) in body {
            let copy = |input| copies.get(input).copied().unwrap_or_else(|| b.val(*input));
            let inputs: Vec<_> = data.inputs.iter().map(copy).collect();
            copies.insert(node, b.reapply(&data, &inputs));
        }
        copies.get(&y.node()).copied().unwrap_or(y)
    }))
}

impl<'g> TapeImporter<'_, 'g> {
    pub fn read_all(&mut self, record: &CallRecord, position: usize) -> Vec<Val<'g>> {
        tensors(record, position).into_iter().map(|id| self.memory.read(id)).collect()
    }

    pub fn watch(&mut self, record: &CallRecord) {
        for (id, &variable) in tensors(record, 0).into_iter().zip(&record.results) {
            let value = self.memory.watch(id, flag(record, 1));
            self.memory.define(variable, value);
        }
    }

    pub fn grad(&mut self, record: &CallRecord) -> Vec<Val<'g>> {
        let b = self.b;
        let [outputs, seeds, variables] = [0, 1, 2].map(|position| self.read_all(record, position));
        let seeds: Vec<_> = seeds.into_iter().zip(&outputs).map(|(dy, y)| dy.cast(y.dtype())).collect();
        let function = match outputs[..] {
            [y] if flag(record, 4) && !flag(record, 3) => as_function_of(y, &variables),
            _ => None,
        };
        let gradients = match function {
            Some(function) => {
                let function = b.apply(UnpackGraph {}, &[&[function], &variables[..]].concat());
                let gradient = function.grad(Grad { all: true, sensitivity: true, ..Grad::default() }, &[]);
                gradient.call(&[variables, seeds].concat()).items()
            }
            None => {
                let operands = [&[b.tuple(&outputs), b.tuple(&seeds)], &variables[..]].concat();
                b.apply(Backprop { partial: flag(record, 3) }, &operands).items()
            }
        };
        let keep = |gradient: Val<'g>| if record.grad { gradient } else { gradient.stop_gradient() };
        gradients.into_iter().map(keep).collect()
    }

    /// A custom autograd function, with the arguments `values` and `inputs`. Its forward pass is
    /// already on the tape, untracked.
    pub fn custom_function(&mut self, record: &CallRecord, backward: &TapeBody) -> Vec<Val<'g>> {
        let b = self.b;
        let values: Vec<_> = self.read_all(record, 0).into_iter().map(Val::stop_gradient).collect();
        let inputs = self.read_all(record, 1);
        // What the closure computes must not be seen outside it.
        let outside = self.memory.clone();
        let types: Vec<_> = values.iter().map(|value| value.ty()).collect();
        let function = b.lambda("backward", &types, |gradients| {
            backward.parameters.iter().zip(gradients).for_each(|(&id, &dy)| self.memory.define(id, dy));
            self.run(&backward.calls);
            let gradients = backward.results.iter().zip(&inputs).map(|(id, input)| {
                id.map(|id| self.memory.read(id).sum_to(&input.shape()).cast(input.dtype()))
            });
            b.gradient_tuple(gradients.collect::<Vec<_>>())
        });
        if std::mem::replace(&mut self.memory, outside).has_overwritten(&self.memory) {
            return vec![
                b.fail("a custom backward that writes to a tensor from outside it is not supported"),
            ];
        }
        b.apply(CustomGradient {}, &[&[b.tuple(&values), function], &inputs[..]].concat()).items()
    }
}
