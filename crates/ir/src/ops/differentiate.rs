//! Operators that ask for gradients or steer them.

use crate::error::ensure;
use crate::operator::operator;
use crate::{Backward, Builder, Class, Effect, Gradients, Operator, Signature, Type, Val};

operator! {
    /// The function that gives the gradients of `function`: by its first argument, or by those chosen.
    /// With weights, it gives a tuple of theirs; with both, `(by arguments, by weights)`.
    Grad = "grad"("function, weights...") deriving Default {
        /// The arguments to differentiate by, from 0. A single one's gradient comes bare.
        positions: Option<Vec<usize>> = None,
        /// Whether to give a tuple over every argument but the first `skip`. `positions` overrides it.
        all: bool = false,
        skip: usize = 0,
        /// Whether an extra last argument, shaped like the value, weights it. Otherwise ones do.
        sensitivity: bool = false,
        /// Whether only the first output is differentiated, giving `(gradients, (other outputs...))`.
        aux: bool = false,
        /// Whether to give `(whole value, gradients)`.
        value: bool = false,
    }
}

impl Grad {
    /// The positions that are differentiated by, out of `count` arguments.
    pub fn chosen(&self, count: usize, has_weights: bool) -> Result<Vec<usize>, String> {
        let chosen = match &self.positions {
            Some(positions) => positions.clone(),
            None if self.all => (self.skip..count).collect(),
            None if has_weights => Vec::new(),
            None => vec![0],
        };
        match chosen.iter().find(|&&position| position >= count) {
            Some(position) => Err(format!("there is no position {position} among {count} arguments")),
            None => Ok(chosen),
        }
    }

    /// Lays out the result, as types or as values. `outputs` are the items of `value`.
    pub fn arrange<T: Clone>(
        &self,
        (value, outputs): (T, &[T]),
        (mut by_arguments, by_weights): (Vec<T>, Vec<T>),
        tuple: impl Fn(Vec<T>) -> T,
    ) -> T {
        let is_bare = by_arguments.len() == 1 && (self.positions.is_some() || !self.all);
        let wants_arguments = self.positions.is_some() || self.all;
        let by_arguments = by_arguments.pop_if(|_| is_bare).unwrap_or_else(|| tuple(by_arguments));
        let gradients = match (wants_arguments, by_weights.is_empty()) {
            (_, true) => by_arguments,
            (true, false) => tuple(vec![by_arguments, tuple(by_weights)]),
            (false, false) => tuple(by_weights),
        };
        match (self.value, self.aux) {
            (true, _) => tuple(vec![value, gradients]),
            (false, true) => tuple(vec![gradients, tuple(outputs.iter().skip(1).cloned().collect())]),
            (false, false) => gradients,
        }
    }
}

impl Operator for Grad {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let by_weights = inputs[1..].iter().map(|input| match input {
            Type::Weight(tensor) if tensor.dtype.is_float() => Ok(tensor.clone().into()),
            Type::Unknown => Ok(Type::Unknown),
            other => Err(format!("expected a weight of a float type, found {other}")),
        });
        let by_weights = by_weights.collect::<Result<Vec<_>, _>>()?;
        let Some(function) = super::structure::applied(&inputs[0], &[])? else { return Ok(Type::Unknown) };
        let effect = function.effect.max(if by_weights.is_empty() { Effect::None } else { Effect::Reads });
        let Signature { mut parameters, result, .. } = function;
        if !result.is_decided() || !parameters.iter().all(Type::is_decided) {
            return Ok(Type::Function(super::calling::undecided(effect).into()));
        }
        ensure!(!self.aux || result.items().len() > 1, "with `aux`, the function must give several outputs");
        let chosen = self.chosen(parameters.len(), !by_weights.is_empty())?;
        let by_arguments = chosen.into_iter().map(|at| parameters[at].clone()).collect();
        parameters
            .extend(self.sensitivity.then(|| if self.aux { &result.items()[0] } else { &result }.clone()));
        let result = self.arrange((result.clone(), result.items()), (by_arguments, by_weights), Type::tuple);
        Ok(Type::Function(Signature { parameters, result, effect }.into()))
    }
}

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
    Backprop = "backprop"("y, dy, variables...") {
        /// Whether a gradient stops at the first variable that it meets.
        partial: bool = false,
    }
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
        let differentiate = if self.partial { Builder::partial_gradients } else { Builder::gradients };
        let gradients = differentiate(b, inputs[0], inputs[1], &inputs[2..]).into_iter().zip(&inputs[2..]);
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

/// `new`, whose gradient goes to `old` unchanged.
pub fn with_gradient_of<'g>(old: Val<'g>, new: Val<'g>) -> Val<'g> {
    if !old.dtype().is_float() {
        return new;
    }
    let b = old.builder();
    let pass_on = b.lambda("pass_on", &[old.ty()], |dy| b.tuple(dy));
    b.apply(CustomGradient {}, &[new.stop_gradient(), pass_on, old])
}

impl Val<'_> {
    /// The gradient function of this function, also by `weights`.
    pub fn grad(self, options: Grad, weights: &[Self]) -> Self {
        self.builder().apply(options, &[&[self], weights].concat())
    }

    pub fn stop_gradient(self) -> Self {
        self.apply(StopGradient {})
    }

    pub fn watch(self) -> Self {
        self.apply(Watch {})
    }
}
