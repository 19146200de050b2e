//! Builds the IR of one parameter's update from an optimizer's entry in the table.

use anfora_ir::{Op, Val};

use super::algorithm::{Algorithm, SlotSpec};
use super::table::ALGORITHMS;

/// All of an optimizer that a compiled step depends on. Its hyperparameters are an input of that step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OptimizerForm {
    /// A position in the table.
    algorithm: usize,
    /// A bit for each setting, set if it is a term or a switch and not zero.
    on: u64,
}

impl OptimizerForm {
    /// The optimizer of this name, with the terms and switches that `is_on` picks.
    pub fn new(name: &str, is_on: impl Fn(&str) -> bool) -> Option<Self> {
        Some(Self::at(super::position_of(name)?, is_on))
    }

    pub(super) fn at(algorithm: usize, is_on: impl Fn(&str) -> bool) -> Self {
        let settings = ALGORITHMS[algorithm].settings().enumerate();
        let on = settings.filter(|(_, setting)| setting.shapes_step && is_on(setting.name));
        Self { algorithm, on: on.map(|(at, _)| 1 << at).sum() }
    }

    fn algorithm(self) -> &'static Algorithm {
        &ALGORITHMS[self.algorithm]
    }

    fn is_on(self, name: &str) -> bool {
        let position = self.algorithm().settings().position(|setting| setting.name == name);
        position.is_some_and(|at| self.on & (1 << at) != 0)
    }

    pub(super) fn slot_specs(self) -> impl Iterator<Item = &'static SlotSpec> {
        self.algorithm().slots.iter().filter(move |slot| slot.condition.is_none_or(|name| self.is_on(name)))
    }

    /// The names of the state that each parameter has.
    pub(crate) fn slots(self) -> impl Iterator<Item = &'static str> {
        self.slot_specs().map(|slot| slot.name)
    }

    /// How many scalars an update takes: the hyperparameters, and its own number.
    pub(crate) fn scalar_count(self) -> usize {
        self.algorithm().hyperparameters().count() + 1
    }

    fn update<'a, 'g>(self, state: &'a [Val<'g>], grad: Val<'g>, scalars: &'a [Val<'g>]) -> Update<'a, 'g> {
        let mut u = Update { form: self, state, scalars, grad };
        if u.is_on("maximize") {
            u.grad = -u.grad;
        }
        if u.is_on("weight_decay") {
            u.grad = u.grad + u.parameter() * u.like_parameter(u.get("weight_decay"));
        }
        u
    }

    /// The new value of each of `state`, which are the values of a parameter and then of its slots.
    pub(crate) fn updated<'g>(self, state: &[Val<'g>], grad: Val<'g>, scalars: &[Val<'g>]) -> Vec<Val<'g>> {
        let update = self.update(state, grad, scalars);
        match (self.algorithm().rule)(&update) {
            UpdateRule::Operator(op, operands) => update.evaluate(op, &operands),
            UpdateRule::Values(values) => values,
        }
    }

    /// Overwrites `state`, which is a parameter and then its slots.
    pub(crate) fn apply<'g>(self, state: &[Val<'g>], grad: Val<'g>, scalars: &[Val<'g>]) {
        match (self.algorithm().rule)(&self.update(state, grad, scalars)) {
            UpdateRule::Operator(op, operands) => _ = grad.builder().apply(op, &[state, &operands].concat()),
            UpdateRule::Values(values) => state.iter().zip(values).for_each(|(old, new)| _ = old.assign(new)),
        }
    }
}

/// What an optimizer's rule gives.
pub(super) enum UpdateRule<'g> {
    /// One of the IR's optimizer operators, and its operands after the parameter and the slots.
    Operator(Op, Vec<Val<'g>>),
    /// The new values of the parameter and the slots, in plain tensor code.
    Values(Vec<Val<'g>>),
}

/// What an optimizer's rule is given.
pub(super) struct Update<'a, 'g> {
    form: OptimizerForm,
    state: &'a [Val<'g>],
    scalars: &'a [Val<'g>],
    /// After `maximize`, and after `weight_decay` if that is a term.
    pub grad: Val<'g>,
}

impl<'g> Update<'_, 'g> {
    /// Whether a term or a switch is in use.
    pub fn is_on(&self, setting: &str) -> bool {
        self.form.is_on(setting)
    }

    /// A hyperparameter, as an `f64` scalar.
    pub fn get(&self, name: &str) -> Val<'g> {
        match self.form.algorithm().hyperparameters().position(|setting| setting.name == name) {
            Some(at) => self.scalars[at],
            None => self.grad.builder().fail(format!("the optimizer has no hyperparameter `{name}`")),
        }
    }

    /// The number of this update, from 1.
    pub fn step(&self) -> Val<'g> {
        self.scalars[self.scalars.len() - 1]
    }

    pub fn parameter(&self) -> Val<'g> {
        self.state[0].loaded()
    }

    /// The values of the slots that exist, in the table's order.
    pub fn slots(&self) -> Vec<Val<'g>> {
        self.state[1..].iter().map(|slot| slot.loaded()).collect()
    }

    /// Rounds a scalar to the parameter's type. Done last, it keeps `1 - beta` exact.
    pub fn like_parameter(&self, scalar: Val<'g>) -> Val<'g> {
        scalar.cast(self.state[0].dtype())
    }

    pub fn operator(&self, op: impl Into<Op>, operands: impl Into<Vec<Val<'g>>>) -> UpdateRule<'g> {
        UpdateRule::Operator(op.into(), operands.into())
    }

    /// The new values of the parameter and the slots, from an optimizer operator used as a pure function.
    pub fn evaluate(&self, op: Op, operands: &[Val<'g>]) -> Vec<Val<'g>> {
        let new = self.grad.builder().apply(op, &[&[self.parameter()], &self.slots()[..], operands].concat());
        (0..self.state.len()).map(|at| new.get(at)).collect()
    }
}
