//! Operators that ask for gradients or steer them.

use crate::error::ensure;
use crate::operator::operator;
use crate::{Backward, Builder, Class, Gradients, Operator, Type, Val};

operator! {
    /// Its operand, as a variable of its own to differentiate by. Rules leave it alone until every
    /// `backprop` is gone.
    Watch = "watch"("x")
}

impl Operator for Watch {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(inputs[0])
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.dy)])
    }
}

operator! {
    /// The tuple of the gradients of `y`, weighted by `dy`, by each of the variables, which are
    /// `watch` nodes or parameters. A variable that `y` does not use gets zeros.
    Backprop = "backprop"("y, dy, variables...")
}

impl Operator for Backprop {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        ensure!(inputs[0].may_equal(&inputs[1]), "the sensitivity must have the type of the value");
        Ok(Type::Tuple(inputs[2..].into()))
    }

    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let gradients = b.gradients(inputs[0], inputs[1], &inputs[2..]).into_iter().zip(&inputs[2..]);
        Some(b.tuple(
            &gradients.map(|(gradient, x)| gradient.unwrap_or_else(|| x.zeros_like())).collect::<Vec<_>>(),
        ))
    }
}

operator! {
    /// Its operand, as a constant to differentiation.
    StopGradient = "stop_gradient"("x")
}

impl Operator for StopGradient {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(inputs[0])
    }

    fn vjp<'g>(&self, _: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![None])
    }
}

operator! {
    /// `value`, a tensor or a tuple of them, with a gradient of the user's: `backward` takes a
    /// gradient for each item of `value` and returns a tuple with one for each input, where `()`
    /// stands for none.
    CustomGradient = "custom_gradient"("value, backward, inputs...")
}

impl Operator for CustomGradient {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let returned = super::structure::returned(&inputs[1], inputs[0].items())?;
        let fits = |(got, input): (&Type, &Type)| got.items().is_empty() || got.may_equal(input);
        let all_fit =
            returned.items().len() == inputs.len() - 2 && returned.items().iter().zip(&inputs[2..]).all(fits);
        ensure!(returned == Type::Unknown || all_fit, "the backward function returns {returned}");
        Ok(inputs[0].clone())
    }

    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(inputs[0])
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let gradients = call.b.inline(call.inputs[1], &call.dy_items()).items();
        Some([None, None].into_iter().chain(gradients.into_iter().map(Val::unless_unit)).collect())
    }
}

impl Val<'_> {
    pub fn stop_gradient(self) -> Self {
        self.apply(StopGradient {})
    }

    pub fn watch(self) -> Self {
        self.apply(Watch {})
    }
}
