//! The optimizers. Each is one entry here, and the command, C, Python and saved files all read it.
//!
//! Names of optimizers, settings and slots are stored in saved files, so they never change. Slots have
//! PyTorch's names. RMSProp and FTRL follow MindSpore's formulas, and the others PyTorch's.

use anfora_ir::{Val, ops};

use super::algorithm::SettingBounds::{AboveZero, AtLeastZero, AtMostZero, Fraction};
use super::algorithm::{Algorithm, Setting, SlotSpec, number, slot, switch, term};
use super::update::{Update, UpdateRule};

/// Adds that multiple of the parameter to its gradient, before the rule sees it.
const L2_PENALTY: Setting = term("weight_decay", 0.0, AtLeastZero);

pub static ALGORITHMS: &[Algorithm] = &[
    Algorithm {
        title: "SGD",
        about: "Stochastic gradient descent. It keeps no state unless it has momentum.",
        settings: &[
            number("lr", 0.01, AtLeastZero),
            term("momentum", 0.0, AtLeastZero),
            switch("nesterov"),
            term("dampening", 0.0, AtLeastZero),
            L2_PENALTY,
        ],
        slots: &[slot("momentum_buffer").only_with("momentum")],
        rule: |u| match u.is_on("momentum") {
            true => momentum(u),
            false => u.operator(ops::ApplySgd {}, [u.get("lr"), u.grad]),
        },
    },
    Algorithm {
        title: "Momentum",
        about: "Stochastic gradient descent with momentum.",
        settings: &[
            number("lr", 0.01, AtLeastZero),
            number("momentum", 0.9, AtLeastZero),
            switch("nesterov"),
            term("dampening", 0.0, AtLeastZero),
            L2_PENALTY,
        ],
        slots: &[slot("momentum_buffer")],
        rule: momentum,
    },
    Algorithm {
        title: "RMSProp",
        about: "The mean square starts at 1, and `eps` is added under the root, unless `pytorch` is set.",
        settings: &[
            number("lr", 0.1, AtLeastZero),
            number("rho", 0.9, Fraction),
            term("momentum", 0.0, AtLeastZero),
            number("eps", 1e-10, AtLeastZero),
            switch("centered"),
            switch("pytorch"),
            L2_PENALTY,
        ],
        slots: &[
            slot("grad_avg").only_with("centered"),
            slot("square_avg").starting_at(|optimizer| 1.0 - optimizer.value("pytorch")),
            slot("momentum_buffer").only_with("momentum"),
        ],
        rule: rmsprop,
    },
    Algorithm {
        title: "FTRL",
        about: "Follow the regularised leader. `l1` drives parameters to exactly zero.",
        settings: &[
            number("lr", 0.001, AboveZero),
            number("l1", 0.0, AtLeastZero),
            number("l2", 0.0, AtLeastZero),
            number("lr_power", -0.5, AtMostZero),
            number("initial_accum", 0.1, AtLeastZero),
            L2_PENALTY,
        ],
        slots: &[slot("accum").starting_at(|optimizer| optimizer.value("initial_accum")), slot("linear")],
        rule: |u| {
            let [lr, l1, l2, lr_power] = ["lr", "l1", "l2", "lr_power"].map(|name| u.get(name));
            u.operator(ops::ApplyFtrl { unified: false }, [u.grad, lr, l1, l2, lr_power])
        },
    },
    Algorithm {
        title: "Adam",
        about: "Adaptive moment estimation.",
        settings: &adam_settings(L2_PENALTY),
        slots: ADAM_SLOTS,
        rule: |u| adam(u, u.get("lr").zeros_like()),
    },
    Algorithm {
        title: "AdamW",
        about: "Adam that shrinks each parameter by `lr * weight_decay` of itself, apart from the gradient.",
        settings: &adam_settings(number("weight_decay", 0.01, AtLeastZero)),
        slots: ADAM_SLOTS,
        rule: |u| adam(u, u.get("weight_decay")),
    },
    Algorithm {
        title: "Adagrad",
        about: "Divides each gradient by the root of the sum of its squares so far.",
        settings: &[
            number("lr", 0.01, AtLeastZero),
            number("lr_decay", 0.0, AtLeastZero),
            number("eps", 1e-10, AtLeastZero),
            number("initial_accum", 0.0, AtLeastZero),
            L2_PENALTY,
        ],
        slots: &[slot("sum").starting_at(|optimizer| optimizer.value("initial_accum"))],
        rule: |u| {
            let lr = u.get("lr") / (1.0 + (u.step() - 1) * u.get("lr_decay"));
            u.operator(ops::ApplyAdagrad {}, [u.grad, lr, u.get("eps")])
        },
    },
];

fn momentum<'g>(u: &Update<'_, 'g>) -> UpdateRule<'g> {
    let (momentum, mut grad) = (u.get("momentum"), u.grad);
    if u.is_on("dampening") {
        // As in PyTorch, the first gradient fills the buffer whole, and without momentum every one does.
        let dampening = (u.step().equal(1) | momentum.equal(0)).select(0, u.get("dampening"));
        grad = grad * u.like_parameter(1.0 - dampening);
    }
    let op = ops::ApplyMomentum { nesterov: u.is_on("nesterov"), unified: false };
    u.operator(op, [u.get("lr"), grad, momentum])
}

fn rmsprop<'g>(u: &Update<'_, 'g>) -> UpdateRule<'g> {
    let [lr, rho, momentum, eps] = ["lr", "rho", "momentum", "eps"].map(|name| u.get(name));
    let (pytorch, unified) = (u.is_on("pytorch"), false);
    let (op, operands) = match u.is_on("centered") {
        true => (ops::ApplyCenteredRmsProp { pytorch, unified }.into(), [u.grad, lr, rho, momentum, eps]),
        false => (ops::ApplyRmsProp { pytorch, unified }.into(), [lr, u.grad, rho, momentum, eps]),
    };
    match u.is_on("momentum") {
        true => UpdateRule::Operator(op, operands.into()),
        // A momentum of zeros stands in for the slot, and its new value is dropped.
        false => UpdateRule::Values(u.evaluate(op, &[&[u.grad.zeros_like()], &operands[..]].concat())),
    }
}

const fn adam_settings(weight_decay: Setting) -> [Setting; 6] {
    [
        number("lr", 0.001, AtLeastZero),
        number("beta1", 0.9, Fraction),
        number("beta2", 0.999, Fraction),
        number("eps", 1e-8, AtLeastZero),
        switch("amsgrad"),
        weight_decay,
    ]
}

const ADAM_SLOTS: &[SlotSpec] =
    &[slot("exp_avg"), slot("exp_avg_sq"), slot("max_exp_avg_sq").only_with("amsgrad")];

fn adam<'g>(u: &Update<'_, 'g>, decoupled_decay: Val<'g>) -> UpdateRule<'g> {
    let [lr, beta1, beta2, eps] = ["lr", "beta1", "beta2", "eps"].map(|name| u.get(name));
    let operands = [u.grad, lr, beta1, beta2, eps, decoupled_decay, u.step()];
    match u.is_on("amsgrad") {
        true => u.operator(ops::ApplyAmsgrad {}, operands),
        false => u.operator(ops::ApplyAdam {}, operands),
    }
}
