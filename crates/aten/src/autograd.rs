//! The calls on a tape that are about gradients and not about values.

use anfora_ir::Val;
use anfora_ir::ops::{Backprop, CustomGradient};

use crate::import::Importer;
use crate::tape::{Argument, Backward, Id, Record};

/// Gradients, with the arguments `outputs`, `seeds`, `variables` and `partial`.
pub const GRAD: &str = "autograd.grad";
/// Gives the variable that a tensor now is, with the arguments `self` and `is_written`.
pub const WATCH: &str = "autograd.watch";

fn tensors(record: &Record, position: usize) -> Vec<Id> {
    record.arguments.get(position).map(|(_, argument)| argument.tensors()).unwrap_or_default()
}

fn flag(record: &Record, position: usize) -> bool {
    matches!(record.arguments.get(position), Some((_, Argument::Bool(true))))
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
        for (id, &variable) in tensors(record, 0).into_iter().zip(&record.results) {
            let value = self.memory.watch(id, flag(record, 1));
            self.memory.define(variable, value);
        }
    }

    pub fn grad(&mut self, record: &Record) -> Vec<Val<'g>> {
        let b = self.b;
        let [outputs, seeds, variables] = [0, 1, 2].map(|position| self.read_all(record, position));
        let seeds: Vec<_> = seeds.into_iter().zip(&outputs).map(|(dy, y)| dy.cast(y.dtype())).collect();
        let operands = [&[b.tuple(&outputs), b.tuple(&seeds)], &variables[..]].concat();
        let gradients = b.apply(Backprop { partial: flag(record, 3) }, &operands).items();
        let keep = |gradient: Val<'g>| if record.grad { gradient } else { gradient.stop_gradient() };
        gradients.into_iter().map(keep).collect()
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
