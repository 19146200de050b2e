//! Writes to weights.

use anfora_ir::{Op, Val, ops};

use super::{MindirCall, MindirTable};
use crate::error::{Fallible, ensure};

pub const TABLE: MindirTable = &[
    ("Adam", |n| {
        ensure!(!n.flag("use_nesterov")?, "Nesterov's form is not supported");
        let [_, _, _, power1, power2, lr, beta1, beta2, epsilon, grad] = n.inputs()?;
        let corrected = lr * (1.0 - power2).sqrt() / (1.0 - power1);
        adam(n, grad, [corrected, beta1, beta2, epsilon, n.b.literal(0.0)])
    }),
    ("AdamWeightDecay", |n| {
        let [_, _, _, lr, beta1, beta2, epsilon, decay, grad] = n.inputs()?;
        n.ignore([9]);
        adam(n, grad, [lr, beta1, beta2, epsilon, decay])
    }),
    ("ApplyAdagrad", |n| {
        ensure!(n.flag("update_slots")?, "it is supported only with `update_slots`");
        update(n, ops::ApplyAdagrad {}, 2, &[n.input(3)?, n.input(2)?, n.b.literal(0.0)])
    }),
    ("ApplyCenteredRMSProp", |n| {
        update(n, ops::ApplyCenteredRmsProp { pytorch: false, unified: false }, 4, &n.inputs::<9>()?[4..])
    }),
    ("ApplyFtrl", |n| update(n, ops::ApplyFtrl { unified: false }, 3, &n.inputs::<8>()?[3..])),
    ("ApplyMomentum", |n| {
        let [_, _, lr, grad, momentum] = n.inputs()?;
        let scale = n.given("gradient_scale", MindirCall::real)?.filter(|&scale| scale != 1.0);
        let op = ops::ApplyMomentum { nesterov: n.flag("use_nesterov")?, unified: false };
        update(n, op, 2, &[lr, scale.map_or(grad, |scale| grad * scale), momentum])
    }),
    ("ApplyRMSProp", |n| {
        update(n, ops::ApplyRmsProp { pytorch: false, unified: false }, 3, &n.inputs::<8>()?[3..])
    }),
    ("Assign", |n| assign(n, |_, value| value)),
    ("AssignAdd", |n| assign(n, |old, value| old + value)),
    ("AssignSub", |n| assign(n, |old, value| old - value)),
    ("SGD", sgd),
];

fn assign<'g>(n: &MindirCall<'_, 'g>, combine: fn(Val<'g>, Val<'g>) -> Val<'g>) -> Fallible<Val<'g>> {
    let [old, value] = n.inputs()?;
    n.freeze(0)?;
    Ok(n.place(0)?.assign(combine(old, value.cast(old.dtype()).reshape(&old.shape()))))
}

/// Applies an optimizer to the first `count` operands: a weight and its state.
fn update<'g>(
    n: &MindirCall<'_, 'g>,
    op: impl Into<Op>,
    count: usize,
    operands: &[Val<'g>],
) -> Fallible<Val<'g>> {
    (1..count).try_for_each(|at| n.freeze(at))?;
    let weights = (0..count).map(|at| n.place(at)).collect::<Fallible<Vec<_>>>()?;
    // A hyperparameter may come as a vector of one element.
    let operands = operands.iter().map(|&x| if x.tensor_type().count() == 1 { x.reshape(&[]) } else { x });
    Ok(n.b.apply(op, &weights.into_iter().chain(operands).collect::<Vec<_>>()))
}

/// Adam with no bias correction of its own, which is Adam at a very late step.
fn adam<'g>(n: &MindirCall<'_, 'g>, grad: Val<'g>, scalars: [Val<'g>; 5]) -> Fallible<Val<'g>> {
    update(n, ops::ApplyAdam {}, 3, &[&[grad], &scalars[..], &[n.b.literal(1e30)]].concat())
}

/// `is_first` holds ones until the momentum has been started from a gradient.
fn sgd<'g>(n: &MindirCall<'_, 'g>) -> Fallible<Val<'g>> {
    let [var, grad, lr, accum, momentum, is_first] = n.inputs()?;
    let grad = grad + var * n.real("weight_decay")?;
    let has_momentum = momentum.greater(0);
    let moved = is_first.greater(0).select(grad, accum * momentum + grad * (1.0 - n.real("dampening")?));
    [3, 5].into_iter().try_for_each(|at| n.freeze(at))?;
    n.place(3)?.assign(has_momentum.select(moved, accum));
    n.place(5)?.assign(has_momentum.select(0, is_first));
    let direction = if n.flag("nesterov")? { grad + moved * momentum } else { moved };
    Ok(update(n, ops::ApplySgd {}, 1, &[lr, has_momentum.select(direction, grad)])?.get(0))
}
