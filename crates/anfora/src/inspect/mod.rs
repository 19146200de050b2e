//! Shows what the compiler does to a model, and checks it. All of it works on copies of the weights.

mod explain;
mod peak;
mod tolerance;
mod verify;

use std::collections::BTreeMap;

use anfora_ir::{Module, TensorType, Type};
use anfora_passes::{PassRun as PassStep, Pipeline};
pub use explain::explain_module;
pub use verify::{Fault, Verification};

use crate::engine::{Compiler, Ownership, Storage, owned_step};
use crate::model::conform;
use crate::objective::Objective;
use crate::recipe::Method;
use crate::{DType, Error, Model, Recipe, Tensor};

/// Weights and optimizer state, by name.
pub(crate) type NamedState = BTreeMap<String, Tensor>;

/// A forward pass or a training step, with the state that it starts from.
pub(crate) struct Subject {
    pub model: Model,
    /// The loss, the optimizer, and how many steps it has taken.
    pub training: Option<(Objective, Method, u64)>,
    pub state: NamedState,
}

/// What a module that passes work on is, from first to last.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum BuildPhase {
    Model,
    /// The model with its loss.
    Objective,
    Step,
    /// The step, with sizes in place of its symbols.
    Bound,
}

/// Which training step to build. The last two are the halves of one with two micro-batches, which is
/// how gradients are seen and supplied: they lie in the slots called `gradient_sum`.
#[derive(Clone, Copy, PartialEq)]
enum StepVariant {
    Whole,
    Gradients,
    FromGradients,
}

impl Subject {
    fn of_model(model: &Model) -> Result<Self, Error> {
        Ok(Self { model: model.clone(), training: None, state: model.weights()?.into_iter().collect() })
    }

    fn compiler(&self) -> &Compiler {
        &self.model.definition.compiler
    }

    /// Takes a module of this phase to the step, with no optimisation.
    fn complete(&self, mut module: Module, phase: BuildPhase, variant: StepVariant) -> Result<Module, Error> {
        let mut plain = self.compiler().clone();
        let optional = anfora_passes::passes().iter().filter(|pass| pass.is_optional);
        plain.passes.disabled = optional.map(|pass| pass.name.into()).collect();
        if phase < BuildPhase::Step {
            module = anfora_passes::prepare(module, &plain.passes)?;
        }
        let Some((loss, method, _)) = self.training.as_ref().filter(|_| phase < BuildPhase::Step) else {
            return Ok(module);
        };
        if phase == BuildPhase::Model {
            module = loss.attach(&self.model, module)?;
        }
        let mut spec = method.spec();
        spec.micro_batches = if variant == StepVariant::Whole { 1 } else { 2 };
        let (step, _) = owned_step(module, &spec, Ownership { weighs: false, ..method.ownership() }, &plain)?;
        Ok(step.accumulate.filter(|_| variant == StepVariant::Gradients).unwrap_or(step.update))
    }

    /// The step as a trainer builds it, before it is optimised. `observer` sees each pass on the way.
    fn build(
        &self,
        variant: StepVariant,
        observer: &mut dyn FnMut(BuildPhase, PassStep<'_>),
    ) -> Result<Module, Error> {
        let module = self.model.definition.module.clone();
        let Some((loss, ..)) = &self.training else { return Ok(module) };
        let model =
            self.compiler().run_passes(module, BuildPhase::Model, ("specialise", "specialise"), observer)?;
        let objective = loss.attach(&self.model, model)?;
        let prepared = self.compiler().run_passes(
            objective,
            BuildPhase::Objective,
            ("specialise", "differentiate"),
            observer,
        )?;
        self.complete(prepared, BuildPhase::Objective, variant)
    }

    /// A batch, and for a trainer the hyperparameters of the step that comes after `earlier` more.
    fn inputs(&self, batch: &[Tensor], earlier: usize) -> Result<Vec<Tensor>, Error> {
        let Some((_, method, taken)) = &self.training else {
            return Ok(conform(batch, self.model.inputs())?.into_owned());
        };
        let values: Vec<_> = method.hyper_values(taken + earlier as u64, taken + earlier as u64).collect();
        let hyper = Tensor::from_fn(DType::F64, &[values.len()], |at| values[at].into())?;
        Ok([batch, &[hyper]].concat())
    }

    /// A copy on the device of each weight of `module`. One that has no value yet is zeros.
    fn store(&self, module: &Module) -> Result<Vec<Box<dyn Storage>>, Error> {
        let store = |weight: &anfora_ir::WeightData| {
            let zeros = || Tensor::zeros(weight.ty.dtype, &weight.ty.sizes().unwrap_or_default());
            Ok(self.compiler().device.store(self.state.get(&weight.name).cloned().map_or_else(zeros, Ok)?)?)
        };
        module.weights.values().map(store).collect()
    }
}

impl Compiler {
    /// Runs the passes that compiling `step` for these inputs runs.
    fn replay(
        &self,
        step: Module,
        inputs: &[Tensor],
        observer: &mut dyn FnMut(BuildPhase, PassStep<'_>),
    ) -> Result<(), Error> {
        let step = self.run_passes(step, BuildPhase::Step, ("specialise", "fuse"), observer)?;
        let given: Vec<Type> = inputs.iter().map(|input| TensorType::of(input).into()).collect();
        let bound = step.bind(&Type::match_symbols(&step.signature(step.entry).parameters, &given))?;
        let bound = if bound.has_lengths() { anfora_passes::pad(bound, &[])?.module } else { bound };
        self.run_passes(bound, BuildPhase::Bound, ("simplify", "legalize"), observer).map(drop)
    }

    fn run_passes(
        &self,
        module: Module,
        phase: BuildPhase,
        (first, last): (&str, &str),
        observer: &mut dyn FnMut(BuildPhase, PassStep<'_>),
    ) -> Result<Module, Error> {
        Ok(Pipeline::stages(first, last)?.observe(module, &self.passes, &mut |step| observer(phase, step))?)
    }
}

impl Model {
    /// Calls a copy of the model on each of `calls` in turn, compiled and on the unoptimised f64
    /// reference, and compares the outputs and the weights. The reference is slow: keep inputs small.
    pub fn verify(&self, calls: &[Vec<Tensor>]) -> Result<Verification, Error> {
        Subject::of_model(self)?.verify(calls)
    }

    /// One HTML page on how the model is compiled for these inputs, with each kernel timed.
    pub fn explain(&self, inputs: &[Tensor]) -> Result<String, Error> {
        Subject::of_model(self)?.explain(inputs)
    }

    /// The training step, as it enters the passes.
    #[doc(hidden)]
    pub fn training_step(&self, recipe: &Recipe) -> Result<Module, Error> {
        let method = recipe.resolve(self)?;
        Ok(crate::Trainer::build(self, &method, Objective::usual(self, &method)?, None)?.0.update)
    }
}
