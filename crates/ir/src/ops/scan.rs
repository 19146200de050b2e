//! The loop whose length is a size.

use super::control::{closure_gradient, open, or_zeros};
use super::structure::returned;
use crate::error::ensure;
use crate::operator::operator;
use crate::{Backward, Builder, Class, Dim, Gradients, Op, Operator, Type, Val};

operator! {
    /// The first `carried` values pass from iteration to iteration; the others are sequences, along their
    /// first axis. `body(carried..., items...)` gives a tuple of the next carried values and then
    /// any outputs. The result is a tuple of the last carried values and the stacked outputs.
    Scan = "scan"("body, values...") {
        carried: usize,
        /// By default, the length of the first sequence.
        length: Option<Dim> = None,
        /// Whether the iterations go from the last position to the first.
        reverse: bool = false,
    }
}

impl Operator for Scan {
    fn class(&self) -> Class {
        Class::Calls
    }

    fn canonicalize(&mut self, inputs: &[Type]) -> Result<(), String> {
        ensure!(self.carried < inputs.len(), "there are fewer than {} values to carry", self.carried);
        if let (None, Some(Type::Tensor(sequence))) = (&self.length, inputs.get(1 + self.carried)) {
            self.length = sequence.shape.first().cloned();
        }
        Ok(())
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        if !inputs.iter().all(Type::is_decided) {
            return Ok(Type::Unknown);
        }
        let (carried, sequences) = inputs[1..].split_at(self.carried);
        let length = self.length.as_ref().ok_or("the attribute `length` is missing")?;
        ensure!(Dim::ZERO.may_fit(length), "the length is negative");
        let mut arguments = carried.to_vec();
        for sequence in sequences {
            let sequence = sequence.as_tensor()?;
            ensure!(
                sequence.shape.first().is_some_and(|dim| dim.may_equal(length)),
                "each sequence must have length {length}"
            );
            arguments.push(sequence.replace_axis(0, &[]).into());
        }
        let result = returned(&inputs[0], &arguments)?;
        if !result.is_decided() {
            return Ok(Type::Unknown);
        }
        let expected = Type::Tuple(carried.into());
        let (next, outputs) = result.items().split_at(self.carried.min(result.items().len()));
        let fits = matches!(result, Type::Tuple(_)) && expected.may_equal(&Type::Tuple(next.into()));
        ensure!(fits, "the body must give a tuple that starts with {expected}, but gives {result}");
        let stacked = outputs.iter().map(|output| {
            output
                .as_tensor()
                .map(|item| item.with_shape([length].into_iter().chain(item.shape.iter())).into())
        });
        Ok(Type::Tuple(carried.iter().cloned().map(Ok).chain(stacked).collect::<Result<_, _>>()?))
    }

    /// The forward loop is replaced by one that also keeps each iteration's carried values and
    /// matmuls. The backward loop recomputes the rest.
    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (b, body, length) = (call.b, call.inputs[0], self.length.as_ref()?);
        let (first, sequences) = call.inputs[1..].split_at(self.carried);
        let (function, captured) = open(body);
        let mut matmuls = b.module().body(function.as_closure()?.0);
        matmuls.retain(|&node| matches!(b.module()[node].op, Op::MatMul(_)));

        let mut results = b.scan(first, sequences, length, self.reverse, |carried, items| {
            let (result, copies) = b.inline_traced(body, &[carried, items].concat());
            let kept = matmuls.iter().filter_map(|matmul| copies.get(matmul).copied());
            result.items().into_iter().chain(carried.iter().copied()).chain(kept).collect()
        });
        if b.has_failed() {
            return Some(Vec::new());
        }
        let result_count = call.y.ty().items().len();
        let kept = results.split_off(result_count);
        b.redirect(call.y, b.tuple(&results));

        // The body's arguments are the captured values, the carried ones, and an item of each sequence.
        let arguments = [&captured, &call.inputs[1..]].concat();
        let carried = captured.len()..captured.len() + self.carried;
        let wanted = |at: usize| {
            if carried.contains(&at) { arguments[at].dtype().is_float() } else { call.wants(arguments[at]) }
        };
        let live: Vec<_> = (0..arguments.len()).filter(|&at| wanted(at)).collect();
        let seed = |at: usize| {
            or_zeros(at.checked_sub(carried.start).and_then(|item| call.dy_item(item)), arguments[at])
        };
        let seeds: Vec<_> = live.iter().filter(|&&at| at < carried.end).map(|&at| seed(at)).collect();
        let of_outputs: Vec<_> = (self.carried..result_count).map(|at| call.dy_item(at)).collect();
        let histories: Vec<_> =
            sequences.iter().chain(&kept).chain(of_outputs.iter().flatten()).copied().collect();

        let totals = b.scan(&seeds, &histories, length, !self.reverse, |so_far, items| {
            let (items, rest) = items.split_at(sequences.len());
            let (states, rest) = rest.split_at(self.carried);
            let (saved, rest) = rest.split_at(matmuls.len());
            let mut rest = rest.iter().copied();
            let of_carried =
                carried.clone().map(|at| live.iter().position(|&other| other == at).map(|slot| so_far[slot]));
            let dy =
                b.gradient_tuple(of_carried.chain(of_outputs.iter().map(|dy| dy.and_then(|_| rest.next()))));
            let (inputs, mut copies) = ([&captured, states, items].concat(), None);
            let gradients = b.vjp(&inputs, wanted, |values| {
                let (result, traced) = b.inline_traced(function, values);
                copies = Some(traced);
                (result, dy)
            });
            for (matmul, &value) in matmuls.iter().zip(saved) {
                copies
                    .as_ref()
                    .and_then(|copies| copies.get(matmul))
                    .inspect(|&&copy| b.redirect(copy, value));
            }
            let next = live.iter().enumerate().map(|(slot, &at)| match gradients[at] {
                gradient if at < carried.start => gradient.map_or(so_far[slot], |part| so_far[slot] + part),
                gradient => or_zeros(gradient, inputs[at]),
            });
            next.collect()
        });
        let mut totals = totals.into_iter();
        let of_body = closure_gradient(call, &captured, &mut totals);
        let of_values =
            (carried.start..arguments.len()).map(|at| if wanted(at) { totals.next() } else { None });
        Some([of_body].into_iter().chain(of_values).collect())
    }
}

impl Builder {
    /// The items of a [`Scan`]'s result. `body` takes the carried values and an item of each sequence.
    pub fn scan<'g>(
        &'g self,
        first: &[Val<'g>],
        sequences: &[Val<'g>],
        length: impl Into<Dim>,
        reverse: bool,
        body: impl FnOnce(&[Val<'g>], &[Val<'g>]) -> Vec<Val<'g>>,
    ) -> Vec<Val<'g>> {
        let items = sequences.iter().map(|sequence| sequence.tensor_type().replace_axis(0, &[]).into());
        let types: Vec<_> = first.iter().map(|value| value.loaded().ty()).chain(items).collect();
        let mut count = 0;
        let function = self.lambda("iteration", &types, |arguments| {
            let results = body(&arguments[..first.len()], &arguments[first.len()..]);
            count = results.len();
            self.tuple(&results)
        });
        let op = Scan { carried: first.len(), length: Some(length.into()), reverse };
        let result = self.apply(op, &[&[function], first, sequences].concat());
        (0..count).map(|at| result.get(at)).collect()
    }
}
