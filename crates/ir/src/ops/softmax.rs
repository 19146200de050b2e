//! Softmax and its gradients.

use crate::operator::operator;
use crate::{Axis, Backward, Builder, Class, Gradients, Operator, Val};

operator! {
    /// With `zero_if_masked`, a row that is all minus infinity gives zeros and not NaN.
    Softmax = "softmax"("x") { axis: Axis = Axis::LAST, zero_if_masked: bool = false }
}

impl Operator for Softmax {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let x = inputs[0];
        let largest = x.amax([self.axis], true).stop_gradient();
        let unless_masked = |row: Val<'g>| {
            if self.zero_if_masked { largest.equal(f64::NEG_INFINITY).select(0, row) } else { row }
        };
        let powers = (x - unless_masked(largest)).exp();
        Some(powers * unless_masked(1.0 / powers.sum([self.axis], true)))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.b.apply(SoftmaxGrad { axis: self.axis }, &[call.dy, call.y]))])
    }
}

fn softmax_gradient<'g>(dy: Val<'g>, y: Val<'g>, axes: &[Axis]) -> Val<'g> {
    y * (dy - (y * dy).sum(axes, true))
}

operator!(SoftmaxGrad = "softmax_grad"("dy, y") { axis: Axis = Axis::LAST });

impl Operator for SoftmaxGrad {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(softmax_gradient(inputs[0], inputs[1], &[self.axis]))
    }
}

operator! {
    /// The gradient of `y = softmax(scale · x)` by `x`.
    SoftmaxGradExt = "softmax_grad_ext"("dy, y, scale") { axes: Vec<Axis> }
}

impl Operator for SoftmaxGradExt {
    fn class(&self) -> Class {
        Class::Arithmetic
    }

    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(softmax_gradient(inputs[0], inputs[1], &self.axes) * inputs[2])
    }
}

operator!(LogSoftmax = "log_softmax"("x") { axis: Axis = Axis::LAST });

impl Operator for LogSoftmax {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let shifted = inputs[0] - inputs[0].amax([self.axis], true).stop_gradient();
        Some(shifted - shifted.exp().sum([self.axis], true).log())
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.dy - call.y.exp() * call.dy.sum([self.axis], true))])
    }
}

impl Val<'_> {
    pub fn softmax(self, axis: impl Into<Axis>) -> Self {
        self.apply(Softmax { axis: axis.into(), zero_if_masked: false })
    }

    pub fn log_softmax(self, axis: impl Into<Axis>) -> Self {
        self.apply(LogSoftmax { axis: axis.into() })
    }
}
