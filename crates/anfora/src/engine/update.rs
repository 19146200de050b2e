//! Which optimizer operator a weight gets, with which state and hyper-parameters.

use anfora_ir::{Op, Val, ops};

use super::Group;

/// What decides an optimizer's program. Its numbers are a [`Hyper`], and can change at every step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    Sgd,
    Momentum {
        nesterov: bool,
    },
    /// Without `momentum` there is no buffer for it. `pytorch` picks that library's formula.
    RmsProp {
        centered: bool,
        momentum: bool,
        pytorch: bool,
    },
    Ftrl,
    Adam {
        amsgrad: bool,
    },
    Adagrad,
}

macro_rules! hyper {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        /// The hyper-parameters of one group of weights: numbers, or the values that hold them.
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub struct Hyper<T = f64> { $($(#[$doc])* pub $field: T,)* }

        impl<T> Hyper<T> {
            pub const NAMES: &[&str] = &[$(stringify!($field)),*];

            /// In the order of [`NAMES`](Self::NAMES).
            pub fn into_values(self) -> impl Iterator<Item = T> {
                [$(self.$field),*].into_iter()
            }

            pub fn field(&mut self, name: &str) -> Option<&mut T> {
                match name {
                    $(stringify!($field) => Some(&mut self.$field),)*
                    _ => None,
                }
            }

            pub(super) fn from_fn(mut next: impl FnMut() -> T) -> Self {
                Self { $($field: next(),)* }
            }
        }
    };
}

hyper! {
    lr,
    /// Times the weight, added to the gradient, in a group that asks for it.
    weight_decay,
    /// Adam's: times the rate and the weight, taken from the weight.
    decoupled_decay,
    momentum,
    /// Momentum's: the share of the gradient that is dropped, in a group that asks for it.
    dampening,
    beta1,
    beta2,
    /// RMSProp's decay.
    rho,
    eps,
    l1,
    l2,
    lr_power,
    /// Adam's: the number of this step, from 1.
    step,
}

impl Algorithm {
    /// The state that each weight has, under PyTorch's names.
    pub fn slots(self) -> Vec<&'static str> {
        let optional = match self {
            Self::Sgd => vec![],
            Self::Momentum { .. } => vec![Some("momentum_buffer")],
            Self::RmsProp { centered, momentum, .. } => {
                vec![
                    centered.then_some("grad_avg"),
                    Some("square_avg"),
                    momentum.then_some("momentum_buffer"),
                ]
            }
            Self::Ftrl => vec![Some("accum"), Some("linear")],
            Self::Adam { amsgrad } => {
                vec![Some("exp_avg"), Some("exp_avg_sq"), amsgrad.then_some("max_exp_avg_sq")]
            }
            Self::Adagrad => vec![Some("sum")],
        };
        optional.into_iter().flatten().collect()
    }

    /// The operator, and its operands after the weight and its slots.
    fn operator<'g>(self, grad: Val<'g>, h: &Hyper<Val<'g>>) -> (Op, Vec<Val<'g>>) {
        let unified = false;
        let adam = vec![grad, h.lr, h.beta1, h.beta2, h.eps, h.decoupled_decay, h.step];
        let (op, mut rest): (Op, _) = match self {
            Self::Sgd => (ops::ApplySgd {}.into(), vec![h.lr, grad]),
            Self::Momentum { nesterov } => {
                (ops::ApplyMomentum { nesterov, unified }.into(), vec![h.lr, grad, h.momentum])
            }
            Self::RmsProp { centered: false, pytorch, .. } => {
                (ops::ApplyRmsProp { pytorch, unified }.into(), vec![h.lr, grad, h.rho, h.momentum, h.eps])
            }
            Self::RmsProp { pytorch, .. } => (
                ops::ApplyCenteredRmsProp { pytorch, unified }.into(),
                vec![grad, h.lr, h.rho, h.momentum, h.eps],
            ),
            Self::Ftrl => (ops::ApplyFtrl { unified }.into(), vec![grad, h.lr, h.l1, h.l2, h.lr_power]),
            Self::Adam { amsgrad: false } => (ops::ApplyAdam {}.into(), adam),
            Self::Adam { amsgrad: true } => (ops::ApplyAmsgrad {}.into(), adam),
            Self::Adagrad => (ops::ApplyAdagrad {}.into(), vec![grad, h.lr, h.eps]),
        };
        if let Self::RmsProp { momentum: false, .. } = self {
            rest.insert(0, grad.zeros_like());
        }
        (op, rest)
    }
}

impl Group {
    fn operator<'g>(&self, var: Val<'g>, grad: Val<'g>, h: &Hyper<Val<'g>>) -> (Op, Vec<Val<'g>>) {
        let like = |scalar: Val<'g>| scalar.cast(var.dtype());
        let grad = if self.maximize { -grad } else { grad };
        let grad = if self.decays { grad + var * like(h.weight_decay) } else { grad };
        self.algorithm.operator(if self.dampens { grad * like(1.0 - h.dampening) } else { grad }, h)
    }

    /// The new value of each of `state`, which are the values of a weight and then of its slots.
    pub(super) fn updated<'g>(&self, state: &[Val<'g>], grad: Val<'g>, h: &Hyper<Val<'g>>) -> Vec<Val<'g>> {
        let (op, rest) = self.operator(state[0], grad, h);
        let new = grad.builder().apply(op, &[state, &rest].concat());
        (0..state.len()).map(|at| new.get(at)).collect()
    }

    /// Updates `state`, which is a weight and then its slots.
    pub(super) fn apply<'g>(&self, state: &[Val<'g>], grad: Val<'g>, h: &Hyper<Val<'g>>) {
        if let Algorithm::RmsProp { momentum: false, .. } = self.algorithm {
            // Its momentum of zeros is never stored, so the operator serves as a pure function.
            let values: Vec<_> = state.iter().map(|weight| weight.loaded()).collect();
            state.iter().zip(self.updated(&values, grad, h)).for_each(|(weight, new)| _ = weight.assign(new));
        } else {
            let (op, rest) = self.operator(state[0], grad, h);
            grad.builder().apply(op, &[state, &rest].concat());
        }
    }
}
