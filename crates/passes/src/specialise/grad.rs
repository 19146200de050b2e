//! Lowers a call of a gradient function to `watch` and `backprop`.

use anfora_ir::{Op, Val, ops};

use super::call::named;
use super::{PartialValue, Specialised, Specialiser, Time};

fn is_float(value: &Val<'_>) -> bool {
    value.dtype().is_float()
}

impl<'g> Specialiser<'g> {
    /// `operands` are the function and the weights.
    pub(super) fn gradient(
        &mut self,
        grad: &ops::Grad,
        operands: &[PartialValue<'g>],
        mut arguments: Vec<PartialValue<'g>>,
        time: Time,
    ) -> Specialised<PartialValue<'g>> {
        let b = self.b;
        let Some(weights) = operands[1..].iter().map(PartialValue::as_weight).collect::<Option<Vec<_>>>()
        else {
            return self.fault("grad: the operands after the function must be weights");
        };
        let sensitivity = arguments.pop_if(|_| grad.sensitivity);
        if grad.sensitivity && sensitivity.is_none() {
            return self.fault("grad: the sensitivity is missing");
        }
        let chosen = grad
            .chosen(arguments.len(), !weights.is_empty())
            .or_else(|why| self.fault(format!("grad: {why}")))?;
        for (at, argument) in arguments.iter_mut().enumerate().filter(|(at, _)| chosen.contains(at)) {
            let value = named(argument).1;
            let is_asked_for = grad.positions.is_some() || !grad.all;
            if !value.ty().is_decided() || is_asked_for && !value.leaves().iter().any(is_float) {
                return self
                    .fault(format!("grad: position {at} holds {}, which has no gradient", value.describe()));
            }
            *argument = argument.map(&mut Val::watch);
        }
        let by_arguments =
            PartialValue::tuple(chosen.iter().map(|&at| named(&arguments[at]).1.clone()).collect());

        // Inside the function, every read of a weight is one variable.
        let unwatched: Vec<_> = weights.iter().map(|&weight| *self.memory.at(weight, time)).collect();
        weights
            .iter()
            .zip(&unwatched)
            .for_each(|(&weight, value)| *self.memory.at(weight, time) = value.watch());
        let by_weights = PartialValue::tuple(
            weights.iter().map(|&weight| PartialValue::Tensor(*self.memory.at(weight, time))).collect(),
        );
        let value = self.call(&operands[0], arguments, time)?;
        weights.iter().zip(unwatched).for_each(|(&weight, value)| *self.memory.at(weight, time) = value);

        if grad.aux && value.items().len() < 2 {
            return self.fault("grad: with `aux`, the function must give several outputs");
        }
        let y = if grad.aux { &value.items()[0] } else { &value };
        let dy = self.seed(y, sensitivity.as_ref())?;
        let variables = [by_arguments.leaves(), by_weights.leaves()].concat();
        let gradients = b.apply_exact(
            ops::Backprop { partial: false },
            &[&[y.build(b), dy.build(b)], &variables[..]].concat(),
        );
        let mut gradients = gradients.items().into_iter();
        let parts = [by_arguments, by_weights].map(|part| part.refill(&mut gradients).items().to_vec());
        Ok(grad.arrange((value.clone(), value.items()), parts.into(), PartialValue::tuple))
    }

    /// The gradient with which to start at `y`.
    fn seed(
        &self,
        y: &PartialValue<'g>,
        sensitivity: Option<&PartialValue<'g>>,
    ) -> Specialised<PartialValue<'g>> {
        let Some(given) = sensitivity else { return Ok(y.map(&mut |leaf| leaf.full_like(1))) };
        let mut outputs = y.leaves().into_iter();
        let given = given.map(&mut |leaf| match (&leaf.data().op, outputs.next()) {
            (Op::Literal(literal), Some(output)) => output.full_like(literal.value),
            _ => leaf,
        });
        if !given.has_form_of(y) {
            return self.fault(format!(
                "grad: the sensitivity must be {}, but is {}",
                y.describe(),
                given.describe()
            ));
        }
        Ok(given)
    }

    pub(super) fn custom_gradient(
        &mut self,
        inputs: &[PartialValue<'g>],
        time: Time,
    ) -> Specialised<PartialValue<'g>> {
        let (b, value, before) = (self.b, self.tensor(&inputs[0], time), self.memory.now());
        let (backward, ()) = self.region("backward", value.ty().items(), |this, gradients| {
            let result =
                this.call(&inputs[1], gradients.iter().copied().map(PartialValue::of).collect(), time)?;
            if this.memory.now() > before {
                return this.fault("custom_gradient: the backward function may not write to a weight");
            }
            Ok((result.build(b), ()))
        })?;
        let sources = inputs[2..].iter().map(|input| self.tensor(input, time));
        let operands: Vec<_> = [value, backward].into_iter().chain(sources).collect();
        Ok(PartialValue::of(b.apply_exact(ops::CustomGradient {}, &operands)))
    }
}
