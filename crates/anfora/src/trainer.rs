use std::borrow::Cow;

use anfora_ir::{Dim, Module};

use crate::engine::{Compiled, Step, Storage, training_step};
use crate::inspect::{Subject, Verification};
use crate::model::conform;
use crate::{DType, Error, Loss, Model, Optimizer, Port, Tensor};

/// A compiled training step. It updates the weights of its model in place.
pub struct Trainer {
    model: Model,
    minimised: Loss,
    optimizer: Optimizer,
    /// The model's inputs, and the target if the loss has one.
    batch: Vec<Port>,
    /// The model with its loss, and its compiled form once it has been needed.
    objective: Module,
    evaluation: Option<Compiled>,
    step: Compiled,
    slots: Vec<Box<dyn Storage>>,
    steps: u64,
    hyper: Tensor,
    loss: [Tensor; 1],
}

impl Trainer {
    pub fn new(model: &Model, loss: Loss, optimizer: Optimizer) -> Result<Self, Error> {
        let target = &model.definition.target;
        let (objective, step) = Self::build(model, loss, &optimizer)?;
        let slots = step.slots.iter().map(|slot| {
            let (ty, initial) = (&step.update[slot.of].ty, optimizer.initial(slot.name));
            let shape = ty.sizes().unwrap_or_default();
            let filled = if initial == 0.0 {
                Tensor::zeros(ty.dtype, &shape)
            } else {
                Tensor::from_fn(ty.dtype, &shape, |_| initial.into())
            };
            Ok(target.device.store(filled?)?)
        });
        let output = &model.outputs()[0].ty;
        let target_port = loss.target(output).map(|ty| Port { name: "target".into(), ty });
        Ok(Self {
            model: model.clone(),
            minimised: loss,
            batch: model.inputs().iter().cloned().chain(target_port).collect(),
            objective,
            evaluation: None,
            slots: slots.collect::<Result<_, Error>>()?,
            step: Compiled::new(step.update, target)?,
            steps: 0,
            hyper: Tensor::zeros(DType::F64, &[Step::hyper_values([optimizer.hyper(1)], 0.0).count()])?,
            loss: [Tensor::scalar(output.dtype.computed_as(), 0)],
            optimizer,
        })
    }

    /// The model with its loss, and the unoptimised step.
    pub(crate) fn build(model: &Model, loss: Loss, optimizer: &Optimizer) -> Result<(Module, Step), Error> {
        let (module, target) = (&model.definition.module, &model.definition.target);
        let output = model.outputs().first().ok_or_else(|| Error::Usage("the model has no output".into()))?;
        let objective =
            loss.attach(anfora_passes::run_until(module.clone(), "specialise", &target.passes)?, &output.ty)?;
        let weights = module.weights.iter().filter(|(_, weight)| weight.trainable).map(|(weight, _)| weight);
        let step = training_step(objective.clone(), &optimizer.spec(weights.collect()), target)?;
        if step.trained.is_empty() {
            return Err(Error::Usage("the loss depends on no trainable weight".into()));
        }
        Ok((objective, step))
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    /// What a batch holds: the model's inputs, and then the target if the loss has one.
    pub fn batch(&self) -> &[Port] {
        &self.batch
    }

    /// How many steps have been taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    pub fn optimizer(&self) -> &Optimizer {
        &self.optimizer
    }

    /// Changes the optimizer's numbers, such as its learning rate. Nothing is compiled again, so what
    /// shapes the step must stay: the kind of optimizer, its switches, and whether it has momentum,
    /// weight decay and clipping at all.
    pub fn set_optimizer(&mut self, optimizer: Optimizer) -> Result<(), Error> {
        if optimizer.spec(Vec::new()) != self.optimizer.spec(Vec::new()) {
            return Err(Error::Usage("this change to the optimizer needs a new trainer".into()));
        }
        self.optimizer = optimizer;
        Ok(())
    }

    /// Takes one step, and gives the loss before it. A step that fails changes nothing.
    ///
    /// The first batch of each shape is compiled for. After that, a batch in the types of
    /// [`batch`](Self::batch) allocates nothing.
    pub fn step(&mut self, batch: &[Tensor]) -> Result<f64, Error> {
        let batch = self.conform(batch)?;
        let max_grad_norm = self.optimizer.get("max_grad_norm").unwrap_or_default();
        let values = Step::hyper_values([self.optimizer.hyper(self.steps + 1)], max_grad_norm);
        self.hyper
            .as_mut_slice::<f64>()
            .into_iter()
            .flatten()
            .zip(values)
            .for_each(|(slot, value)| *slot = value);
        let inputs = batch.iter().chain([&self.hyper]);
        let program = self.step.bind(inputs.clone().map(|input| (input.dtype(), input.shape())))?;
        program.run_on(
            inputs,
            &mut self.loss,
            self.model.lock().weights.iter_mut().chain(&mut self.slots),
        )?;
        self.steps += 1;
        Ok(self.loss[0].get(0).as_f64())
    }

    /// The loss on a batch, with no step taken.
    pub fn loss(&mut self, batch: &[Tensor]) -> Result<f64, Error> {
        let batch = self.conform(batch)?;
        let evaluation = match &mut self.evaluation {
            Some(compiled) => compiled,
            none => none.insert(Compiled::new(self.objective.clone(), &self.model.definition.target)?),
        };
        let program = evaluation.bind(batch.iter().map(|input| (input.dtype(), input.shape())))?;
        program.run_on(batch.iter(), &mut self.loss, self.model.lock().weights.iter_mut())?;
        Ok(self.loss[0].get(0).as_f64())
    }

    /// Takes a step on each batch with a copy of the weights, compiled and on the unoptimised f64
    /// reference. It compares the losses, gradients, weights, buffers and optimizer state, and names
    /// the first pass at fault. The reference is slow: keep batches small.
    pub fn verify(&self, batches: &[Vec<Tensor>]) -> Result<Verification, Error> {
        let batches = batches.iter().map(|batch| Ok(self.conform(batch)?.into_owned()));
        self.subject()?.verify(&batches.collect::<Result<Vec<_>, Error>>()?)
    }

    /// One HTML page on how the step is compiled for this batch, with each kernel timed on a copy of
    /// the weights.
    pub fn explain(&self, batch: &[Tensor]) -> Result<String, Error> {
        self.subject()?.explain(&self.conform(batch)?)
    }

    fn subject(&self) -> Result<Subject, Error> {
        let mut state = self.model.weights()?;
        for (slot, storage) in self.step.module().weights.values().skip(state.len()).zip(&self.slots) {
            state.push((slot.name.clone(), storage.to_tensor()?));
        }
        let training = Some((self.minimised, self.optimizer.clone(), self.steps));
        Ok(Subject { model: self.model.clone(), training, state: state.into_iter().collect() })
    }

    /// Converts element types, and lets a target have or lack a last axis of size 1.
    fn conform<'t>(&self, batch: &'t [Tensor]) -> Result<Cow<'t, [Tensor]>, Error> {
        let mut batch = conform(batch, &self.batch)?;
        let at = self.model.inputs().len();
        if let Some((port, target)) = self.batch.get(at).zip(batch.get(at)) {
            let shape = match target.shape() {
                [rest @ .., 1] if rest.len() == port.ty.rank() => rest.to_vec(),
                all if all.len() + 1 == port.ty.rank() && port.ty.shape.last() == Some(&Dim::ONE) => {
                    [all, &[1]].concat()
                }
                _ => return Ok(batch),
            };
            batch.to_mut()[at] = target.reshape(&shape)?;
        }
        Ok(batch)
    }
}
