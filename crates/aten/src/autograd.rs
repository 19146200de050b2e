//! The calls on a tape that are about gradients and not about values.

use anfora_ir::ops::{Backprop, CustomGradient};
use anfora_ir::{Op, Val};
use rustc_hash::FxHashSet;

use crate::import::Importer;
use crate::tape::{Backward, Id, Record};

/// `torch.autograd.grad`, with the arguments `outputs`, `grad_outputs`, `inputs` and `create_graph`.
pub const GRAD: &str = "autograd.grad";
/// `Tensor.requires_grad_`.
pub const WATCH: &str = "autograd.watch";

fn tensors(record: &Record, position: usize) -> Vec<Id> {
    record.arguments.get(position).map(|(_, argument)| argument.tensors()).unwrap_or_default()
}

/// The tensors that `calls` differentiate by.
pub fn variables(calls: &[Record]) -> FxHashSet<Id> {
    let own = calls.iter().filter(|call| call.operator == GRAD).flat_map(|call| tensors(call, 2));
    let nested = calls.iter().filter_map(|call| call.backward.as_ref());
    own.chain(nested.flat_map(|backward| variables(&backward.calls))).collect()
}

/// `new`, whose gradient goes to `old` unchanged.
pub fn with_gradient_of<'g>(old: Val<'g>, new: Val<'g>) -> Val<'g> {
    if !old.dtype().is_float() {
        return new;
    }
    let b = old.builder();
    let pass_on = b.lambda("pass_on", &[old.ty()], |dy| b.tuple(dy));
    b.apply(CustomGradient {}, &[new.stop_gradient(), pass_on, old])
}

impl<'g> Importer<'_, 'g> {
    fn read_all(&mut self, record: &Record, position: usize) -> Vec<Val<'g>> {
        tensors(record, position).into_iter().map(|id| self.memory.read(id)).collect()
    }

    pub fn watch(&mut self, record: &Record) {
        tensors(record, 0).into_iter().for_each(|id| self.memory.watch(id));
    }

    pub fn grad(&mut self, record: &Record) -> Vec<Val<'g>> {
        let b = self.b;
        let [outputs, seeds, variables] = [0, 1, 2].map(|position| self.read_all(record, position));
        if variables.iter().any(|variable| !matches!(variable.data().op, Op::Watch(_))) {
            return vec![b.fail("a tensor to differentiate by is not a variable")];
        }
        let parts = outputs.into_iter().zip(seeds).map(|(y, dy)| {
            b.apply(Backprop {}, &[&[y, dy.cast(y.dtype())], &variables[..]].concat()).items()
        });
        let sums = parts.reduce(|total, part| total.into_iter().zip(part).map(|(a, b)| a + b).collect());
        let keep = |gradient: Val<'g>| if record.grad { gradient } else { gradient.stop_gradient() };
        sums.unwrap_or_default().into_iter().map(keep).collect()
    }

    /// A custom autograd function, with the arguments `values` and `inputs`. Its forward pass is
    /// already on the tape, untracked.
    pub fn custom_function(&mut self, record: &Record, backward: &Backward) -> Vec<Val<'g>> {
        let b = self.b;
        let values: Vec<_> = self.read_all(record, 0).into_iter().map(Val::stop_gradient).collect();
        let inputs = self.read_all(record, 1);
        // What the closure computes must not be seen outside it.
        let outside = self.memory.clone();
        let types: Vec<_> = values.iter().map(|value| value.ty()).collect();
        let function = b.lambda("backward", &types, |gradients| {
            backward.gradients.iter().zip(gradients).for_each(|(&id, &dy)| self.memory.define(id, dy));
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
