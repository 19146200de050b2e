//! Optimizer steps: each overwrites a weight and its state, element by element.
//!
//! Hyperparameters are scalar operands of any float type. What depends on them alone is computed
//! in their own type, so `f64` ones lose nothing in `1 - beta`.
//!
//! The four that MindSpore has return the new weight until a pass sets `unified`; after that, like
//! the others, they return a tuple of everything that they update.

use super::effect::infer_update;
use crate::operator::operator;
use crate::{Builder, Class, DType, Operator, Type, Val};

macro_rules! optimizer {
    ($type:ident updates $count:literal, returns all if |$op:pat_param| $returns_all:expr, |$this:pat_param, $inputs:pat_param| $step:expr) => {
        impl Operator for $type {
            fn class(&self) -> Class {
                Class::Updates($count)
            }

            fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
                let $op = self;
                infer_update(self, inputs, $returns_all)
            }

            fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
                let ($this, &$inputs) = (self, inputs) else { return None };
                Some(b.tuple(&$step))
            }
        }
    };
}

/// A hyperparameter in the type of the weight.
fn like<'g>(var: Val<'g>, scalar: Val<'g>) -> Val<'g> {
    scalar.cast(var.dtype())
}

/// `average` moved toward `value`, keeping the share `decay` of itself.
fn decayed<'g>(average: Val<'g>, value: Val<'g>, decay: Val<'g>) -> Val<'g> {
    average + (value - average) * like(average, 1.0 - decay)
}

const LEAST_NORMAL: f64 = f32::MIN_POSITIVE as f64;

/// Decaying state as it is stored. Without gradients it would end as a subnormal number and stay one,
/// which many processors handle a hundred times slower. It is flushed to zero if it only adds to a step.
fn settled(state: Val<'_>) -> Val<'_> {
    if state.dtype() == DType::F32 { state.abs().less(LEAST_NORMAL).select(0, state) } else { state }
}

/// The same for state that divides a step, which only an `epsilon` keeps finite. `state` goes with `divisor`.
fn settled_with<'g>(state: Val<'g>, divisor: Val<'g>, epsilon: Val<'g>) -> Val<'g> {
    let least = like(divisor, epsilon).greater(0).cast(divisor.dtype()) * LEAST_NORMAL;
    if state.dtype() == DType::F32 { divisor.less(least).select(0, state) } else { state }
}

operator!(ApplySgd = "apply_sgd"("var, lr, grad"));
optimizer!(ApplySgd updates 1, returns all if |_| true, |_, [var, lr, grad]| [var - like(var, lr) * grad]);

operator!(ApplyMomentum = "apply_momentum"("var, accum, lr, grad, momentum") { nesterov: bool = false, unified: bool = false });
optimizer!(ApplyMomentum updates 2, returns all if |op| op.unified, |op, [var, accum, lr, grad, momentum]| {
    let accum = accum * like(var, momentum) + grad;
    let direction = if op.nesterov { accum * like(var, momentum) + grad } else { accum };
    [var - like(var, lr) * direction, settled(accum)]
});

/// The new weight and momentum of either RMSProp, given its estimate of the gradient's variance.
fn rms_step<'g>(
    pytorch: bool,
    [var, mom, grad, variance]: [Val<'g>; 4],
    scalars: [Val<'g>; 3],
) -> [Val<'g>; 2] {
    let [lr, momentum, epsilon] = scalars.map(|scalar| like(var, scalar));
    if pytorch {
        let mom = mom * momentum + grad / (variance.sqrt() + epsilon);
        [var - lr * mom, settled(mom)]
    } else {
        let mom = mom * momentum + lr * grad / (variance + epsilon).sqrt();
        [var - mom, settled(mom)]
    }
}

operator! {
    /// With `pytorch`, epsilon is added outside the root, and the momentum does not hold the rate.
    ApplyRmsProp = "apply_rmsprop"("var, ms, mom, lr, grad, rho, momentum, epsilon") { pytorch: bool = false, unified: bool = false }
}
optimizer!(ApplyRmsProp updates 3, returns all if |op| op.unified, |op, [var, ms, mom, lr, grad, rho, momentum, epsilon]| {
    let ms = decayed(ms, grad.square(), rho);
    let [var, mom] = rms_step(op.pytorch, [var, mom, grad, ms], [lr, momentum, epsilon]);
    [var, settled_with(ms, ms, epsilon), mom]
});

operator! {
    ApplyCenteredRmsProp = "apply_centered_rmsprop"("var, mg, ms, mom, grad, lr, rho, momentum, epsilon") {
        pytorch: bool = false,
        unified: bool = false,
    }
}
optimizer!(ApplyCenteredRmsProp updates 4, returns all if |op| op.unified, |op, [var, mg, ms, mom, grad, lr, rho, momentum, epsilon]| {
    let (mg, ms) = (decayed(mg, grad, rho), decayed(ms, grad.square(), rho));
    let [var, mom] = rms_step(op.pytorch, [var, mom, grad, ms - mg.square()], [lr, momentum, epsilon]);
    // A mean that outlived its mean square would make the variance negative.
    [var, settled_with(mg, ms, epsilon), settled_with(ms, ms, epsilon), mom]
});

operator!(ApplyFtrl = "apply_ftrl"("var, accum, linear, grad, lr, l1, l2, lr_power") { unified: bool = false });
optimizer!(ApplyFtrl updates 3, returns all if |op| op.unified, |_, [var, accum, linear, grad, lr, l1, l2, lr_power]| {
    let [lr, l1, l2, power] = [lr, l1, l2, -lr_power].map(|scalar| like(var, scalar));
    let new_accum = accum + grad.square();
    let scale = new_accum.pow(power);
    let linear = linear + grad - (scale - accum.pow(power)) / lr * var;
    [linear.abs().at_most(l1).select(0, (linear.sign() * l1 - linear) / (scale / lr + l2 * 2)), new_accum, linear]
});

/// Adam's new weight, given the new first moment and the second one to divide by.
fn adam_step<'g>(
    [var, m, v]: [Val<'g>; 3],
    [lr, beta1, beta2, epsilon, decay, step]: [Val<'g>; 6],
) -> Val<'g> {
    let rate = like(var, lr / (1.0 - beta1.pow(step)));
    let root = v.sqrt() * like(var, (1.0 - beta2.pow(step)).rsqrt()) + like(var, epsilon);
    var * like(var, 1.0 - lr * decay) - rate * m / root
}

operator! {
    /// `decay` is decoupled, as in AdamW, and `step` counts from 1.
    ApplyAdam = "apply_adam"("var, m, v, grad, lr, beta1, beta2, epsilon, decay, step")
}
optimizer!(ApplyAdam updates 3, returns all if |_| true, |_, [var, m, v, grad, lr, beta1, beta2, epsilon, decay, step]| {
    let (m, v) = (decayed(m, grad, beta1), decayed(v, grad.square(), beta2));
    [adam_step([var, m, v], [lr, beta1, beta2, epsilon, decay, step]), settled(m), settled_with(v, v, epsilon)]
});

operator! {
    /// Adam that divides by the largest second moment so far.
    ApplyAmsgrad = "apply_amsgrad"("var, m, v, max_v, grad, lr, beta1, beta2, epsilon, decay, step")
}
optimizer!(ApplyAmsgrad updates 4, returns all if |_| true, |_, [var, m, v, max_v, grad, lr, beta1, beta2, epsilon, decay, step]| {
    let (m, v) = (decayed(m, grad, beta1), decayed(v, grad.square(), beta2));
    let max_v = max_v.max(v);
    [adam_step([var, m, max_v], [lr, beta1, beta2, epsilon, decay, step]), settled(m), settled_with(v, v, epsilon), max_v]
});

operator!(ApplyAdagrad = "apply_adagrad"("var, sum, grad, lr, epsilon"));
optimizer!(ApplyAdagrad updates 2, returns all if |_| true, |_, [var, sum, grad, lr, epsilon]| {
    let sum = sum + grad.square();
    [var - like(var, lr) * grad / (sum.sqrt() + like(var, epsilon)), sum]
});
