//! Activation functions. Their gradients recompute what is cheaper than a trip through memory.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::operator::operator;
use crate::{Backward, Builder, Gradients, Operator, Val};

macro_rules! activation {
    ($type:ident = $name:literal, |$x:ident| $value:expr, |$input:pat_param, $y:pat_param, $dy:ident| $gradient:expr) => {
        operator!($type = $name("x"));

        impl Operator for $type {
            fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
                let $x = inputs[0];
                Some($value)
            }

            fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
                let ($input, $y, $dy) = (call.inputs[0], call.y, call.dy);
                Some(vec![Some($gradient)])
            }
        }
    };
}

activation!(Relu = "relu", |x| x.max(0), |_, y, dy| y.at_most(0).select(0, dy));
activation!(Sigmoid = "sigmoid", |x| 1.0 / ((-x).exp() + 1), |_, y, dy| dy * (y * (1.0 - y)));
activation!(Softplus = "softplus", |x| x.max(0) + (-x.abs()).exp().log1p(), |x, _, dy| dy * x.sigmoid());
activation!(Silu = "silu", |x| x / ((-x).exp() + 1), |x, _, dy| {
    let gate = x.sigmoid();
    dy * gate * (x * (1.0 - gate) + 1)
});

const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = 0.044715;

/// Twice the normal distribution function, less one.
fn gelu_gate(x: Val<'_>, tanh: bool) -> Val<'_> {
    if tanh {
        (x * (x * x * (CUBIC * SQRT_2_OVER_PI) + SQRT_2_OVER_PI)).tanh()
    } else {
        (x * FRAC_1_SQRT_2).erf()
    }
}

operator! {
    /// `x · Φ(x)`, or with `tanh` its usual approximation.
    Gelu = "gelu"("x") { tanh: bool = false }
}

impl Operator for Gelu {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(inputs[0] * (gelu_gate(inputs[0], self.tanh) * 0.5 + 0.5))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.b.apply(GeluGrad { tanh: self.tanh }, &[call.dy, call.inputs[0]]))])
    }
}

operator!(GeluGrad = "gelu_grad"("dy, x") { tanh: bool = false });

impl Operator for GeluGrad {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (dy, x) = (inputs[0], inputs[1]);
        let gate = gelu_gate(x, self.tanh);
        let density = if self.tanh {
            (1.0 - gate * gate) * (x * x * (1.5 * CUBIC * SQRT_2_OVER_PI) + 0.5 * SQRT_2_OVER_PI)
        } else {
            (x * x * -0.5).exp() * (0.5 * SQRT_2_OVER_PI)
        };
        Some(dy * (x * density + (gate * 0.5 + 0.5)))
    }
}

impl Val<'_> {
    pub fn relu(self) -> Self {
        self.apply(Relu {})
    }

    pub fn sigmoid(self) -> Self {
        self.apply(Sigmoid {})
    }

    pub fn softplus(self) -> Self {
        self.apply(Softplus {})
    }

    pub fn gelu(self) -> Self {
        self.apply(Gelu { tanh: false })
    }
}
