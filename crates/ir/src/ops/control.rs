//! Branches and loops whose length depends on data.

use super::structure::returned;
use crate::error::ensure;
use crate::operator::operator;
use crate::{Backward, Builder, Class, DType, Gradients, Operator, TensorType, Type, Val};

fn is_condition(ty: &Type) -> bool {
    ty.may_equal(&TensorType::scalar(DType::Bool).into())
}

/// The graph of a closure as a function value, and the values that it has captured.
pub(super) fn open<'g>(closure: Val<'g>) -> (Val<'g>, Vec<Val<'g>>) {
    match closure.as_closure() {
        Some((graph, captured)) if captured.is_empty() || closure.input(0).inputs().is_empty() => {
            (closure.builder().function(graph), captured)
        }
        _ => {
            (closure.builder().fail("a function must be specialised before it is differentiated"), Vec::new())
        }
    }
}

/// The gradient of a closure, from those of the captured values that are wanted.
pub(super) fn closure_gradient<'g>(
    call: &Backward<'_, 'g>,
    captured: &[Val<'g>],
    gradients: &mut impl Iterator<Item = Val<'g>>,
) -> Option<Val<'g>> {
    let items = captured.iter().map(|&value| if call.wants(value) { gradients.next() } else { None });
    (!captured.is_empty()).then(|| call.b.gradient_tuple([None].into_iter().chain(items)))
}

pub(super) fn or_zeros<'g>(gradient: Option<Val<'g>>, value: Val<'g>) -> Val<'g> {
    gradient.unwrap_or_else(|| value.zeros_like())
}

operator! {
    /// Calls one of two functions that take no arguments.
    If = "if"("condition, then, otherwise")
}

impl Operator for If {
    fn class(&self) -> Class {
        Class::Calls
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        ensure!(is_condition(&inputs[0]), "the condition must be a bool scalar");
        let (then, otherwise) = (returned(&inputs[1], &[])?, returned(&inputs[2], &[])?);
        ensure!(then.may_equal(&otherwise), "one branch gives {then} and the other {otherwise}");
        Ok(if then.is_decided() { then } else { otherwise })
    }

    /// The branch that was taken is computed again, and differentiated.
    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (b, branches) = (call.b, [open(call.inputs[1]), open(call.inputs[2])]);
        let backward = |taken: usize| {
            let mut gradients = Vec::new();
            for (at, (function, captured)) in branches.iter().enumerate() {
                let wanted = |at: usize| call.wants(captured[at]);
                let of_captured = match at == taken {
                    true => b.vjp(captured, wanted, |values| (b.inline(*function, values), call.dy)),
                    false => vec![None; captured.len()],
                };
                gradients.extend(
                    (0..captured.len())
                        .filter(|&at| wanted(at))
                        .map(|at| or_zeros(of_captured[at], captured[at])),
                );
            }
            gradients
        };
        let mut gradients = b.branch(call.inputs[0], || backward(0), || backward(1)).into_iter();
        let of_branches =
            branches.iter().map(|(_, captured)| closure_gradient(call, captured, &mut gradients));
        Some([None].into_iter().chain(of_branches).collect())
    }
}

operator! {
    /// Replaces the values by `body(values...)`, a tuple, for as long as `test(values...)` holds.
    While = "while"("test, body, values...")
}

/// How many evenly spaced states the gradient of a `while` keeps. It recomputes the others from them,
/// so its memory is fixed, and a loop of `n` iterations costs `n² / 128` more of them.
const CHECKPOINTS: i64 = 64;

impl Operator for While {
    fn class(&self) -> Class {
        Class::Calls
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let (values, next) = (Type::Tuple(inputs[2..].into()), returned(&inputs[1], &inputs[2..])?);
        ensure!(is_condition(&returned(&inputs[0], &inputs[2..])?), "the test must give a bool scalar");
        ensure!(values.may_equal(&next), "the body must give {values}, but gives {next}");
        Ok(values)
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (b, test, body, first) = (call.b, call.inputs[0], call.inputs[1], &call.inputs[2..]);
        let zero = b.scalar(DType::I64, 0);
        // Loops that carry an iteration counter ahead of the values.
        let counted = |values: &[Val<'g>], go_on: &dyn Fn(Val<'g>, &[Val<'g>]) -> Val<'g>| {
            b.repeat_while(
                &[&[zero], values].concat(),
                |now| go_on(now[0], &now[1..]),
                |now| [vec![now[0] + 1], b.inline(body, &now[1..]).items()].concat(),
            )
        };
        let advance = |values: &[Val<'g>], iterations: Val<'g>| {
            counted(values, &|done, _| done.less(iterations)).split_off(1)
        };

        let iterations = counted(first, &|_, values| b.inline(test, values))[0];
        let spacing = (iterations + (CHECKPOINTS - 1)) / CHECKPOINTS;
        let starts = b.iota(DType::I64, CHECKPOINTS) * spacing;
        let mut kept = b.scan(first, &[starts], CHECKPOINTS, false, |values, start| {
            [&advance(values, spacing.min(iterations - start[0])), values].concat()
        });
        let kept = kept.split_off(first.len());

        let (function, captured) = open(body);
        let arguments = [&captured, first].concat();
        let wanted = |at: usize| {
            if at < captured.len() { call.wants(arguments[at]) } else { arguments[at].dtype().is_float() }
        };
        let seeds = [captured.iter().map(|value| value.zeros_like()).collect(), call.dy_items()].concat();
        let live: Vec<_> = (0..arguments.len()).filter(|&at| wanted(at)).collect();
        let start: Vec<_> = [iterations].into_iter().chain(live.iter().map(|&at| seeds[at])).collect();
        let totals = b.repeat_while(
            &start,
            |now| now[0].greater(0),
            |now| {
                let (iteration, so_far) = (now[0] - 1, |at: usize| {
                    live.iter().position(|&other| other == at).map(|slot| now[slot + 1])
                });
                let checkpoint: Vec<_> =
                    kept.iter().map(|states| states.gather_clamped(iteration / spacing, 0)).collect();
                let inputs = [captured.clone(), advance(&checkpoint, iteration % spacing)].concat();
                let dy = b.gradient_tuple((captured.len()..arguments.len()).map(so_far));
                let gradients = b.vjp(&inputs, wanted, |values| (b.inline(function, values), dy));
                let next = live.iter().zip(&now[1..]).map(|(&at, &total)| match gradients[at] {
                    gradient if at >= captured.len() => or_zeros(gradient, total),
                    gradient => gradient.map_or(total, |part| total + part),
                });
                [iteration].into_iter().chain(next).collect()
            },
        );
        let mut totals = totals.into_iter().skip(1);
        let of_body = closure_gradient(call, &captured, &mut totals);
        let of_values = first.iter().map(|value| if value.dtype().is_float() { totals.next() } else { None });
        Some([None, of_body].into_iter().chain(of_values).collect())
    }
}

impl Builder {
    /// The values that one of two closures builds.
    pub fn branch<'g>(
        &'g self,
        condition: Val<'g>,
        then: impl FnOnce() -> Vec<Val<'g>>,
        otherwise: impl FnOnce() -> Vec<Val<'g>>,
    ) -> Vec<Val<'g>> {
        let then = self.lambda("then", &[], |_| self.tuple(&then()));
        let otherwise = self.lambda("otherwise", &[], |_| self.tuple(&otherwise()));
        self.apply(If {}, &[condition, then, otherwise]).items()
    }

    /// The values after a loop that runs `body` on them for as long as `test` holds.
    pub fn repeat_while<'g>(
        &'g self,
        first: &[Val<'g>],
        test: impl FnOnce(&[Val<'g>]) -> Val<'g>,
        body: impl FnOnce(&[Val<'g>]) -> Vec<Val<'g>>,
    ) -> Vec<Val<'g>> {
        let types: Vec<_> = first.iter().map(|value| value.loaded().ty()).collect();
        let functions =
            [self.lambda("test", &types, test), self.lambda("body", &types, |now| self.tuple(&body(now)))];
        let last = self.apply(While {}, &[&functions, first].concat());
        (0..first.len()).map(|at| last.get(at)).collect()
    }
}
