//! Runs steps compiled and on the reference, and finds the first pass at fault.
//!
//! Each step starts, on both sides, from the state that the compiled step left. So rounding does not
//! add up, and the tolerance of one step serves for any number.

use std::fmt;

use anfora_ir::eval::{Evaluator, ExactArray, ExactValue};
use anfora_ir::{Binary, Module};

use super::tolerance::{Expectation, Quantity, Results};
use super::{BuildPhase, StepVariant, Subject};
use crate::engine::Compiled;
use crate::{Error, Tensor};

/// The outcome of checking compiled steps against the reference.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verification {
    /// How many steps agreed.
    pub steps: usize,
    /// How many tensors were compared.
    pub tensors: usize,
    pub fault: Option<Fault>,
}

/// The first disagreement.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fault {
    /// What differs, and how.
    pub difference: String,
    /// The first pass after which the graph is wrong. `None` if the kernels are at fault.
    pub pass: Option<String>,
    /// The rules that fired in that pass.
    pub rules: Vec<String>,
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Fault { difference, pass, rules }) = &self.fault else {
            return write!(
                f,
                "{} compiled steps agree with the reference, in {} tensors",
                self.steps, self.tensors
            );
        };
        writeln!(f, "step {} disagrees with the reference: {difference}", self.steps + 1)?;
        match pass {
            Some(pass) if rules.is_empty() => write!(f, "the first pass at fault is `{pass}`"),
            Some(pass) => write!(f, "the first pass at fault is `{pass}`, in which these rules fired: {}", rules.join(", ")),
            None => f.write_str("every pass keeps the values, so the kernels are at fault; disabling fusion, epilogues or jit narrows it down"),
        }
    }
}

/// The weights with these names hold gradients.
const GRADIENT: &str = ".gradient_sum";

/// A variant of the step, for the reference and compiled.
struct Pair {
    variant: StepVariant,
    reference: Module,
    compiled: Compiled,
}

impl Subject {
    pub(crate) fn verify(mut self, batches: &[Vec<Tensor>]) -> Result<Verification, Error> {
        if batches.is_empty() {
            return Err(Error::Usage("there is no step to verify".into()));
        }
        // The reference holds each element as a wide scalar: before a step, after it, and to compare.
        let given = self.state.values().chain(&batches[0]);
        let bytes = 4 * size_of::<crate::Scalar>() * given.map(Tensor::len).sum::<usize>();
        anfora_core::require_room(bytes, "the reference").map_err(Error::Device)?;
        let pair = |variant: StepVariant, reference: StepVariant| {
            let reference =
                self.complete(self.model.definition.module.clone(), BuildPhase::Model, reference)?;
            let compiled = Compiled::new(self.build(variant, &mut |_, _| {})?, self.compiler())?;
            Ok::<_, Error>(Pair { variant, reference, compiled })
        };
        let mut gradients = self
            .training
            .as_ref()
            .map(|_| pair(StepVariant::Gradients, StepVariant::Gradients))
            .transpose()?;
        let mut whole = pair(StepVariant::Whole, StepVariant::FromGradients)?;
        let mut outcome = Verification { steps: 0, tensors: 0, fault: None };
        for batch in batches {
            let (inputs, mut known) = (self.inputs(batch, outcome.steps)?, None);
            for pair in gradients.iter_mut().chain([&mut whole]) {
                match self.check(pair, &inputs, known.as_ref())? {
                    Ok((expectation, found)) => {
                        outcome.tensors += expectation.results.len();
                        known = Some(expectation);
                        for (quantity, value) in found.iter().filter(|_| pair.variant == StepVariant::Whole) {
                            if let Quantity::Kept(name) = quantity {
                                self.state.insert(name.clone(), value.to_tensor()?);
                            }
                        }
                    }
                    Err(fault) => return Ok(Verification { fault: Some(fault), ..outcome }),
                }
            }
            outcome.steps += 1;
        }
        Ok(outcome)
    }

    /// Compares one run. The reference for a whole training step is handed the exact `gradients`.
    fn check(
        &self,
        pair: &mut Pair,
        inputs: &[Tensor],
        gradients: Option<&Expectation>,
    ) -> Result<Result<(Expectation, Results), Fault>, Error> {
        // Wrong sizes are the caller's fault, and binding says so best.
        pair.compiled.bind(inputs.iter().map(|input| (input.dtype(), input.shape())))?;
        let (variant, reference) = (pair.variant, &pair.reference);
        let run = |error: f64, rounds: bool| {
            self.evaluate(reference, variant, inputs, &sums(gradients, error)?, rounds)
        };
        let mut expectation =
            Expectation::new(run(0.0, false)?, |name| self.state.get(name).map(ExactArray::from));
        let found = self.execute(&mut pair.compiled, variant, inputs);
        if self.complaint(&expectation, &found).is_some() {
            expectation.allow_rounding(&run(0.0, true)?);
            for error in [-1.0, 1.0].into_iter().filter(|_| gradients.is_some()) {
                expectation.allow_variation(&run(error, false)?);
            }
        }
        let Some(difference) = self.complaint(&expectation, &found) else {
            return Ok(Ok((expectation, found?)));
        };

        let (mut fault, mut last_text) = (Fault { difference, pass: None, rules: Vec::new() }, String::new());
        let mut observer = |phase: BuildPhase, step: anfora_passes::PassRun<'_>| {
            if fault.pass.is_some() {
                return;
            }
            let text = step.module.outline().to_string();
            if text != last_text {
                let module = self.complete(step.module.compact(), phase, variant);
                let found =
                    module.and_then(|module| self.evaluate(&module, variant, inputs, &Results::new(), false));
                if self.complaint(&expectation, &found).is_some() {
                    fault.pass = Some(step.pass.name.into());
                    fault.rules = step.trace.counts().map(|(rule, _)| rule.into()).collect();
                }
            }
            last_text = text;
        };
        self.compiler().replay(self.build(variant, &mut observer)?, inputs, &mut observer)?;
        Ok(Err(fault))
    }

    fn complaint(&self, expectation: &Expectation, found: &Result<Results, Error>) -> Option<String> {
        let (quantity, how) = match found {
            Ok(found) => expectation.violation(found)?,
            Err(error) => return Some(format!("it fails, and the reference does not: {error}")),
        };
        let weights = &self.model.definition.module.weights;
        let what = match quantity {
            Quantity::Output(_) if self.training.is_some() => "the loss".into(),
            Quantity::Output(at) => {
                format!("output `{}`", self.model.outputs().get(*at).map_or("", |port| &port.name))
            }
            Quantity::Gradient(name) => format!("the gradient of `{name}`"),
            Quantity::Kept(name) => match weights.values().find(|weight| weight.name == *name) {
                Some(weight) if weight.trainable => format!("weight `{name}`"),
                Some(_) => format!("buffer `{name}`"),
                None => format!("optimizer state `{name}`"),
            },
        };
        Some(format!("{what} {how}"))
    }

    /// What the weight at this position of a step counts as, if it is compared at all.
    fn quantity(&self, variant: StepVariant, position: usize, name: &str) -> Option<Quantity> {
        let is_slot = position >= self.model.definition.module.weights.len();
        match (name.strip_suffix(GRADIENT).filter(|_| is_slot), variant) {
            (Some(weight), StepVariant::Gradients) => Some(Quantity::Gradient(weight.into())),
            (None, StepVariant::Whole) => Some(Quantity::Kept(name.into())),
            _ => None,
        }
    }

    fn evaluate(
        &self,
        module: &Module,
        variant: StepVariant,
        inputs: &[Tensor],
        sums: &Results,
        rounds: bool,
    ) -> Result<Results, Error> {
        // A snapshot may still ask for gradients, which have no value until the required passes have run.
        let module = &anfora_passes::Pipeline::stages("specialise", "differentiate")?
            .required()
            .run(module.clone(), &Default::default())?;
        let mut evaluator = Evaluator::new(module);
        evaluator.rounds = rounds;
        for (weight, data) in &module.weights {
            let sum =
                data.name.strip_suffix(GRADIENT).and_then(|name| sums.get(&Quantity::Gradient(name.into())));
            if let Some(value) = self.state.get(&data.name).map(ExactArray::from).or_else(|| sum.cloned()) {
                evaluator.set_weight(weight, value);
            }
        }
        let outputs = evaluator.run(&inputs.iter().map(ExactValue::from).collect::<Vec<_>>())?;
        let mut results: Results =
            (0..).map(Quantity::Output).zip(outputs.arrays().into_iter().cloned()).collect();
        for (position, (weight, data)) in module.weights.iter().enumerate() {
            if let Some(quantity) = self.quantity(variant, position, &data.name) {
                results.insert(quantity, evaluator.weight(weight).map_err(Error::Usage)?);
            }
        }
        Ok(results)
    }

    fn execute(
        &self,
        compiled: &mut Compiled,
        variant: StepVariant,
        inputs: &[Tensor],
    ) -> Result<Results, Error> {
        let mut weights = self.store(compiled.module())?;
        let program = compiled.bind(inputs.iter().map(|input| (input.dtype(), input.shape())))?;
        let mut outputs = program.new_outputs()?;
        program.run_on(inputs.iter(), &mut outputs, weights.iter_mut())?;
        let mut results: Results =
            (0..).map(Quantity::Output).zip(outputs.iter().map(ExactArray::from)).collect();
        for (position, (data, storage)) in compiled.module().weights.values().zip(&weights).enumerate() {
            if let Some(quantity) = self.quantity(variant, position, &data.name) {
                results.insert(quantity, (&storage.to_tensor()?).into());
            }
        }
        Ok(results)
    }
}

/// Gradient sums for a first micro-batch, such that the mean with the second is off by `error` margins.
fn sums(gradients: Option<&Expectation>, error: f64) -> Result<Results, Error> {
    let Some(Expectation { results, margins, .. }) = gradients else { return Ok(Results::new()) };
    let shifted = |(quantity, gradient): (&Quantity, &ExactArray)| {
        let shift = (2.0 * error * margins[quantity]).into();
        let add = |x: &[crate::Scalar]| Binary::Add.apply(gradient.dtype, x[0], shift);
        Ok((
            quantity.clone(),
            ExactArray::map(std::slice::from_ref(gradient), &gradient.ty(), add).map_err(Error::Usage)?,
        ))
    };
    results.iter().filter(|(quantity, _)| matches!(quantity, Quantity::Gradient(_))).map(shifted).collect()
}
