mod accumulate;
mod among;
mod blank;
mod curve;
mod diagnose;
mod evaluate;
mod sharded;
mod store;
mod summary;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

pub(crate) use accumulate::Accumulation;
use among::{Membership, RankSpec};
use anfora_formats::Named;
use anfora_ir::{Dim, Module, Weight, WeightData};
use blank::BlankSlot;
pub(crate) use curve::Curve;
pub use evaluate::Scores;

use crate::engine::{
    Arguments, Bound, Companions, Compiled, Compiler, GRADIENT_SUM, Ownership, ProcessGroup, ShapeHistory,
    StepSpec, Storage, TrainingStep, owned_step,
};
use crate::inspect::{Subject, Verification};
use crate::model::conform;
use crate::objective::{Objective, spare_axis};
use crate::rebuild::written_weights;
use crate::recipe::Method;
use crate::saved::Progress;
use crate::{DType, Error, Loss, Model, Optimizer, Port, Precision, Recipe, Schedule, Tensor};

/// A compiled training step. It updates the weights of its model in place.
pub struct Trainer {
    model: Model,
    method: Method,
    /// The model's inputs, and the target if the loss has one.
    batch: Vec<Port>,
    /// The form of the loss that the steps are compiled for.
    objective: Objective,
    step: Compiled,
    /// With accumulation, the step that makes no update.
    micro_step: Option<Compiled>,
    /// The update from pending micro-batches, and the evaluation. Each is compiled when first needed.
    flush: Option<Compiled>,
    evaluation: Option<(Objective, Compiled)>,
    /// The parameters that get a gradient; then every parameter, buffer and slot that a step writes.
    trained: HashSet<Weight>,
    written: HashSet<Weight>,
    slots: Vec<Box<dyn Storage>>,
    progress: Progress,
    best_weights: Named,
    hyper: Tensor,
    loss: [Tensor; 1],
    membership: Option<Membership>,
}

impl Trainer {
    pub fn new(model: &Model, loss: Loss, optimizer: Optimizer) -> Result<Self, Error> {
        Self::with_recipe(model, &Recipe::new(loss, optimizer))
    }

    pub fn with_recipe(model: &Model, recipe: &Recipe) -> Result<Self, Error> {
        Self::from_method(model, recipe.resolve(model)?)
    }

    /// For a model that [is a whole step](Model::is_step). Its first output is the loss, and the
    /// trainer's optimizer has no effect.
    pub fn of_step(model: &Model) -> Result<Self, Error> {
        if !model.is_step() {
            return Err(Error::Usage("the model has no optimizer of its own".into()));
        }
        let (optimizers, schedule) = (vec![Optimizer::new("sgd")?], Schedule::default());
        Self::from_method(
            model,
            Method {
                loss: Loss::Output,
                class_axis: None,
                precision: Precision::F32,
                optimizers,
                parts: Vec::new(),
                schedule,
                accumulate: 1,
            },
        )
    }

    pub(crate) fn from_method(model: &Model, method: Method) -> Result<Self, Error> {
        let compiler = &model.definition.compiler;
        let objective = Objective::usual(model, &method)?;
        let step = Self::build(model, &method, objective, None)?.0;
        let slots = step.slots.iter().zip(step.update.weights.values().skip(model.weight_names().count()));
        let slots = slots.map(|(slot, WeightData { ty, .. })| {
            let part = method.parts.iter().find(|part| part.weights.contains(&slot.of));
            let mut known = method.optimizers[part.map_or(0, |part| part.optimizer)].slots();
            let initial = known.find(|(name, _)| *name == slot.name).map_or(0.0, |(_, initial)| initial);
            BlankSlot::boxed(&compiler.device, ty, initial)
        });
        let output = &model.outputs()[0].ty;
        let hyper_count = method.hyper_values(0, 0).count() + 2 * usize::from(method.ownership().weighs);
        Ok(Self {
            model: model.clone(),
            batch: objective.batch(model),
            objective,
            slots: slots.collect(),
            trained: step.trained.into_iter().collect(),
            written: written_weights(&step.update),
            step: Compiled::new(step.update, compiler)?,
            micro_step: step.accumulate.map(|module| Compiled::new(module, compiler)).transpose()?,
            flush: None,
            evaluation: None,
            progress: Progress::default(),
            best_weights: Vec::new(),
            hyper: Tensor::zeros(DType::F64, &[hyper_count])?,
            loss: [Tensor::scalar(output.dtype.computed_as(), 0)],
            membership: None,
            method,
        })
    }

    fn with_loss(model: &Model, objective: Objective) -> Result<Module, Error> {
        let (module, compiler) = (&model.definition.module, &model.definition.compiler);
        objective.attach(model, anfora_passes::run_until(module.clone(), "specialise", &compiler.passes)?)
    }

    /// The unoptimised step.
    pub(crate) fn build(
        model: &Model,
        method: &Method,
        objective: Objective,
        rank_spec: Option<RankSpec>,
    ) -> Result<(TrainingStep, Companions), Error> {
        let (rank, shards) = (rank_spec.map(|spec| spec.rank), rank_spec.and_then(|spec| spec.shards));
        let (module, spec) = (Self::with_loss(model, objective)?, StepSpec { rank, ..method.spec() });
        let (step, companions) = owned_step(
            module,
            &spec,
            Ownership { shards, ..method.ownership() },
            &model.definition.compiler,
        )?;
        if step.trained.is_empty() && !method.parts.is_empty() {
            return Err(Error::Usage("the loss depends on no trainable parameter".into()));
        }
        Ok((step, companions))
    }

    fn rank_spec(&self) -> Option<RankSpec> {
        self.membership.as_ref().map(|membership| membership.rank_spec)
    }

    fn compiler(&self) -> Compiler {
        let alone = &self.model.definition.compiler;
        if self.membership.is_some() { ProcessGroup::compiler(alone) } else { alone.clone() }
    }

    fn shape_histories(&self) -> Vec<ShapeHistory> {
        [&self.step].into_iter().chain(&self.micro_step).map(Compiled::history).collect()
    }

    fn set_shape_histories(&mut self, histories: &[ShapeHistory]) {
        for (at, step) in [&mut self.step].into_iter().chain(&mut self.micro_step).enumerate() {
            step.set_history(histories.get(at).cloned().unwrap_or_default());
        }
    }

    /// Compiles the steps again if this batch asks for another form of the loss, and conforms it to that.
    fn adapt_to<'t>(&mut self, batch: &'t [Tensor]) -> Result<Cow<'t, [Tensor]>, Error> {
        let objective = self.objective.for_batch(&self.model, batch)?;
        if objective != self.objective {
            let (step, compiler) =
                (Self::build(&self.model, &self.method, objective, self.rank_spec())?.0, self.compiler());
            if !step.update.weights.values().eq(self.step.module().weights.values()) {
                return Err(Error::Usage(
                    "this form of batch gives other weights a gradient: make a new trainer".into(),
                ));
            }
            let micro_step = step.accumulate.map(|module| Compiled::new(module, &compiler)).transpose()?;
            let histories = self.shape_histories();
            (self.step, self.micro_step) = (Compiled::new(step.update, &compiler)?, micro_step);
            self.set_shape_histories(&histories);
            (self.objective, self.batch) = (objective, objective.batch(&self.model));
            self.membership.iter_mut().for_each(|membership| membership.digest = step.digest);
        }
        self.conform(batch, &self.batch)
    }

    /// The form of the loss for a batch that no step is taken on, and the batch in that form.
    fn fitted<'t>(&self, batch: &'t [Tensor]) -> Result<(Objective, Cow<'t, [Tensor]>), Error> {
        let objective = self.objective.for_batch(&self.model, batch)?;
        Ok((objective, self.conform(batch, &objective.batch(&self.model))?))
    }

    /// The type that a target of about this shape must have, and the number of classes if that is fixed.
    #[doc(hidden)]
    pub fn target_for(&self, shape: &[usize]) -> Result<(Option<Port>, Option<usize>), Error> {
        let objective = self.objective.in_groups(&self.model).for_target(&self.model, shape)?;
        Ok((
            objective.batch(&self.model).into_iter().nth(self.model.inputs().len()),
            objective.classes(&self.model),
        ))
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    /// What a batch holds: the model's inputs, and then the target if the loss has one. With
    /// cross-entropy, the target's type follows the last step's.
    pub fn batch(&self) -> &[Port] {
        &self.batch
    }

    /// The loss that the steps minimise.
    pub fn minimises(&self) -> Loss {
        self.method.loss
    }

    /// Whether it trains any weight that came with the model, and not only a new head or LoRA's factors.
    #[doc(hidden)]
    pub fn trains_old_weights(&self) -> bool {
        self.trained.iter().any(|weight| !self.model.definition.additions.fresh.contains(weight))
    }

    /// How many steps have been taken.
    pub fn steps(&self) -> u64 {
        self.progress.steps
    }

    /// How many rows the steps have taken. It says where in its data a restored run goes on, whatever
    /// the size of a batch and however many processes share one.
    pub fn examples(&self) -> u64 {
        self.progress.examples
    }

    /// The caller's own facts, which are saved and restored with the trainer.
    pub fn notes(&mut self) -> &mut BTreeMap<String, String> {
        &mut self.progress.notes
    }

    /// Forgets the examples, the curve, the best validation and the notes, for a run on other data.
    pub fn forget_history(&mut self) {
        self.progress =
            Progress { steps: self.steps(), accumulation: self.progress.accumulation, ..Progress::default() };
        self.best_weights.clear();
    }

    /// The losses of the steps and of the validations, as an SVG image.
    pub fn curve(&self) -> String {
        self.progress.curve.svg()
    }

    /// Whether the losses of the steps so far have fallen by more than their noise, if there are enough to tell.
    pub fn has_learned(&self) -> Option<bool> {
        self.progress.curve.has_fallen()
    }

    /// The first of the [`optimizers`](Self::optimizers).
    pub fn optimizer(&self) -> &Optimizer {
        &self.method.optimizers[0]
    }

    /// One, or for a step from PyTorch one for each group of parameters. The first says how gradients
    /// are clipped.
    pub fn optimizers(&self) -> &[Optimizer] {
        &self.method.optimizers
    }

    /// Changes the optimizer's hyperparameters, such as its learning rate. Nothing is compiled again, so what
    /// shapes the step must stay: the kind of optimizer, its switches, and whether it has momentum,
    /// weight decay and clipping at all.
    pub fn set_optimizer(&mut self, optimizer: Optimizer) -> Result<(), Error> {
        self.set_optimizers(vec![optimizer])
    }

    /// Changes the hyperparameters of all the [`optimizers`](Self::optimizers), or of none.
    pub fn set_optimizers(&mut self, optimizers: Vec<Optimizer>) -> Result<(), Error> {
        let (old, count) = (self.optimizers(), optimizers.len());
        if count != old.len() {
            return Err(Error::Usage(format!("the trainer has {} optimizers, but got {count}", old.len())));
        }
        let shape = |optimizer: &Optimizer| (optimizer.form(true), optimizer.get("max_grad_norm").is_some());
        if !optimizers.iter().map(shape).eq(old.iter().map(shape)) {
            return Err(Error::Usage("this change to the optimizer needs a new trainer".into()));
        }
        self.method.optimizers = optimizers;
        Ok(())
    }

    pub fn schedule(&self) -> Schedule {
        self.method.schedule
    }

    pub fn set_schedule(&mut self, schedule: Schedule) -> Result<(), Error> {
        self.method.schedule = schedule.checked()?;
        Ok(())
    }

    /// Takes one step, and gives the loss before it. A step that fails changes nothing.
    ///
    /// The first few shapes, and any that come often, get programs of their own. With one, a batch in the types of
    /// [`batch`](Self::batch) allocates nothing.
    pub fn step(&mut self, batch: &[Tensor]) -> Result<f64, Error> {
        let (rows, accumulation) = if self.membership.is_some() {
            self.step_among(batch)?
        } else {
            let batch = self.prepare(batch)?;
            // A batch whose labels are all ignored costs nothing, but an empty one has no mean.
            if self.method.loss == Loss::CrossEntropy && batch.last().is_some_and(Tensor::is_empty) {
                return Err(Error::NonFiniteLoss);
            }
            let (weight, accumulation) = self.progress.accumulation.with(self.objective.labels(&batch));
            self.set_hyper([weight, accumulation.total(self.pending() + 1)], []);
            self.run(&batch, Bound::run)?;
            (rows_of(&batch), accumulation)
        };
        let loss = self.loss[0].get(0).as_f64();
        self.progress.accumulation = if self.is_last() { accumulation.restarted(0) } else { accumulation };
        self.progress.steps += 1;
        self.progress.examples += rows;
        self.progress.curve.add(loss);
        Ok(loss)
    }

    /// The batch as the next step takes it, if that step can be taken.
    fn prepare<'t>(&mut self, batch: &'t [Tensor]) -> Result<Cow<'t, [Tensor]>, Error> {
        self.optimizer().check_share(self.method.schedule.share(self.first_step()))?;
        self.adapt_to(batch)
    }

    /// Gives `run` the next step's program for this batch, and its arguments.
    fn run<T>(
        &mut self,
        batch: &[Tensor],
        run: impl FnOnce(&mut Bound, Arguments<'_, '_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let updates = self.is_last();
        let compiled = self.micro_step.as_mut().filter(|_| !updates).unwrap_or(&mut self.step);
        let inputs = batch.iter().chain([&self.hyper]);
        let program = compiled.bind(inputs.clone().map(|input| (input.dtype(), input.shape())))?;
        program.with_arguments(
            inputs,
            &mut self.loss,
            self.model.lock().weights.iter_mut().chain(&mut self.slots),
            run,
        )
    }

    /// The bytes that a step on a batch of these shapes needs for its temporaries, beside the weights and
    /// the optimizer's state. It compiles the step, and does not take it.
    pub fn peak_memory(&mut self, batch: &[Tensor]) -> Result<usize, Error> {
        let batch = self.adapt_to(batch)?;
        let inputs = batch.iter().chain([&self.hyper]).map(|input| (input.dtype(), input.shape()));
        let mut steps = self.micro_step.iter_mut().chain([&mut self.step]);
        steps.try_fold(0, |peak, step| Ok(step.bind(inputs.clone())?.peak_memory()?.max(peak)))
    }

    /// Takes a step on each batch with a copy of the weights, compiled and on the unoptimised f64
    /// reference. It compares the losses, gradients, weights, buffers and optimizer state, and names
    /// the first pass at fault. The reference is slow: keep batches small.
    pub fn verify(&self, batches: &[Vec<Tensor>]) -> Result<Verification, Error> {
        let objective = batches
            .first()
            .map_or(Ok(self.objective), |batch| self.objective.for_batch(&self.model, batch))?;
        let ports = objective.batch(&self.model);
        let batches = batches.iter().map(|batch| Ok(self.conform(batch, &ports)?.into_owned()));
        self.subject(objective)?.verify(&batches.collect::<Result<Vec<_>, Error>>()?)
    }

    /// One HTML page on how the step is compiled for this batch, with each kernel timed on a copy of
    /// the weights.
    pub fn explain(&self, batch: &[Tensor]) -> Result<String, Error> {
        let (objective, batch) = self.fitted(batch)?;
        self.subject(objective)?.explain(&batch)
    }

    /// Each of its steps is an update of its own, so the sums of accumulation are left out.
    fn subject(&self, objective: Objective) -> Result<Subject, Error> {
        let slots = self.slot_values()?.into_iter().filter(|(name, _)| !name.ends_with(GRADIENT_SUM));
        let state = self.model.weights()?.into_iter().chain(slots).collect();
        let training = (objective, Method { accumulate: 1, ..self.method.clone() }, self.updates());
        Ok(Subject {
            model: self.model.clone(),
            training: Some(training).filter(|_| !self.method.parts.is_empty()),
            state,
        })
    }

    fn slot_data(&self) -> impl Iterator<Item = &WeightData> {
        self.step.module().weights.values().skip(self.model.definition.module.weights.len())
    }

    /// The slots of a process alone.
    fn slot_values(&self) -> Result<Named, Error> {
        if self.sharding().is_some() {
            return Err(Error::Usage(
                "this needs all of the optimizer's state, which the ranks have shared out".into(),
            ));
        }
        self.slot_data()
            .zip(&self.slots)
            .map(|(slot, storage)| Ok((slot.name.clone(), storage.to_tensor()?)))
            .collect()
    }

    /// Converts element types, and lets a target have a spare axis of size 1, or lack a last one.
    fn conform<'t>(&self, batch: &'t [Tensor], ports: &[Port]) -> Result<Cow<'t, [Tensor]>, Error> {
        let (mut batch, at) = (conform(batch, ports)?, self.model.inputs().len());
        if let Some((Port { ty, .. }, target)) = ports.get(at).zip(batch.get(at)) {
            let shape = match (target.shape(), spare_axis(ty.shape.iter(), target.shape())) {
                (all, Some(Some(spare))) => [&all[..spare], &all[spare + 1..]].concat(),
                (all, None) if all.len() + 1 == ty.rank() && ty.shape.last() == Some(&Dim::ONE) => {
                    [all, &[1]].concat()
                }
                _ => return Ok(batch),
            };
            batch.to_mut()[at] = target.reshape(&shape)?;
        }
        Ok(batch)
    }
}

/// The first axis of the first tensor that has one.
fn rows_of(batch: &[Tensor]) -> u64 {
    batch.iter().find_map(|tensor| tensor.shape().first()).map_or(1, |&rows| rows as u64)
}
