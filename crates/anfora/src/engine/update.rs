//! Which optimizer operator a weight gets, with which state and hyper-parameters.

use anfora_ir::{Op, Val, ops};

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

    /// Updates `state`, which is a weight and then its slots.
    pub(super) fn apply<'g>(self, state: &[Val<'g>], grad: Val<'g>, h: &Hyper<Val<'g>>) {
        let (b, unified) = (grad.builder(), false);
        let adam = vec![grad, h.lr, h.beta1, h.beta2, h.eps, h.decoupled_decay, h.step];
        let (op, rest): (Op, _) = match self {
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
            // The operator as a pure function, with a momentum of zeros that is never stored.
            let values = state.iter().map(|weight| weight.loaded()).chain([grad.zeros_like()]);
            let new = b.apply(op, &values.chain(rest).collect::<Vec<_>>());
            state.iter().enumerate().for_each(|(at, weight)| _ = weight.assign(new.get(at)));
        } else {
            b.apply(op, &[state, &rest].concat());
        }
    }
}
