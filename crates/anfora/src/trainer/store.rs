//! A trainer to and from its file.

use std::collections::BTreeMap;
use std::path::Path;

use anfora_formats::Named;
use anfora_ir::{TensorType, Weight, WeightData};

use super::Trainer;
use super::sharded::Sharding;
use crate::engine::MASTER;
use crate::recipe::Method;
use crate::saved::{self, BEST, Kept, MethodRecord, Progress, STATE, Saved, WEIGHT};
use crate::{Error, Options, Tensor};

impl Trainer {
    /// Writes all that training needs to go on: the graph, the weights, the optimizer with its state,
    /// and the progress. The name ends in `.anfora`, or for a checkpoint in `.safetensors`.
    ///
    /// An older file stays until the new one is whole and on the disk. It also stays, with an error,
    /// if training has made a weight NaN or infinite.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        if self.sharding().is_some() {
            return Err(Error::Usage(
                "ranks that share out their state must all call `save_together`".into(),
            ));
        }
        self.write(path.as_ref(), self.slot_values()?)
    }

    /// `slots` are those of a process alone.
    pub(super) fn write(&self, path: &Path, slots: Named) -> Result<(), Error> {
        if !saved::has_extension(path) {
            return Err(Error::Usage(format!(
                "{}: the name must end in .anfora or .safetensors",
                path.display()
            )));
        }
        if self.membership.is_some() && self.sharding().is_none() && self.pending() > 0 {
            let why = "between the micro-batches of an update, each rank holds only a part of the gradient";
            return Err(Error::Usage(format!("{}: not written, because {why}", path.display())));
        }
        let weights = self.model.weights()?;
        for (weight, (name, value)) in (0..).map(Weight::from_u32).zip(weights.iter().chain(&slots)) {
            let is_trained = self.trained.contains(&weight);
            let is_bad = |x: f64| x.is_nan() || is_trained && x.is_infinite();
            if let Some(bad) = self.written.contains(&weight).then(|| find(value, is_bad)).flatten() {
                let place = path.display();
                return Err(Error::File(format!(
                    "{place}: not written, because `{name}` holds {bad} after step {}",
                    self.steps()
                )));
            }
        }
        let best: Vec<_> = self
            .best_weights
            .iter()
            .zip(&weights)
            .filter(|(best, now)| best != now)
            .map(|(best, _)| best.clone())
            .collect();
        let folders = [(WEIGHT, weights), (STATE, slots), (BEST, best)].into_iter();
        let tensors = folders.flat_map(|(folder, all)| {
            all.into_iter().map(move |(name, value)| (format!("{folder}{name}"), value))
        });
        saved::write(
            path,
            &self.model,
            MethodRecord::of(&self.method),
            Progress { shapes: self.shape_histories(), ..self.progress.clone() },
            tensors.collect(),
        )
    }

    /// Reads what [`save`](Self::save) wrote, and compiles it for this machine. The checkpoint of a
    /// run gives the weights that the run has left, which may be its best ones.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        let saved = Saved::read(path.as_ref())?;
        let model = saved.model(options)?;
        let method = saved.method().method(&model.definition.module).map_err(|why| saved.damaged(why))?;
        let mut trainer = Self::from_method(&model, method.clone())?;
        let kept = model.weights()?;
        trainer.continue_from(&saved, method)?;
        if saved.progress().kept != Kept::Current {
            trainer.flush()?;
            model.set_weights(&kept)?;
        }
        Ok(trainer)
    }

    /// Says whether the model in later checkpoints is the best one that validation has found.
    #[doc(hidden)]
    pub fn keep_best(&mut self, keeps: bool) {
        self.progress.kept = if keeps { Kept::Best } else { Kept::Current };
    }

    /// Makes the model's weights those that an earlier checkpoint gives as a model. It resumes as before.
    #[doc(hidden)]
    pub fn conclude(&self, checkpoint: &Path) -> Result<(), Error> {
        Saved::read(checkpoint)?.keep(self.model.weights()?)
    }

    /// The version of a saved trainer's format, and its notes, if the file is one.
    #[doc(hidden)]
    pub fn peek(path: &Path) -> Option<(u32, BTreeMap<String, String>)> {
        saved::peek(path)
    }

    /// Goes back to what [`save`](Self::save) wrote, with the optimizer's hyperparameters and the schedule of
    /// that moment. The same batches then give the same bits as if nothing had happened.
    ///
    /// The file of another model, or of a step of another shape, is refused, and nothing changes.
    pub fn restore(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        let saved = Saved::read(path.as_ref())?;
        saved.require_model(&self.model)?;
        let method =
            saved.method().method(&self.model.definition.module).map_err(|why| saved.damaged(why))?;
        if let Some(difference) = difference(&method, &self.method) {
            return Err(saved.fault(format!("it was saved with {difference}")));
        }
        self.continue_from(&saved, method)
    }

    fn continue_from(&mut self, saved: &Saved<'_>, method: Method) -> Result<(), Error> {
        let read = |folder, weight: &WeightData| match saved.tensor(folder, &weight.name)? {
            value if TensorType::of(&value) == weight.ty => Ok((weight.name.clone(), value)),
            _ => Err(saved.damaged(format!("`{folder}{}` is not {}", weight.name, weight.ty))),
        };
        let own = || self.model.definition.module.weights.values();
        let weights = own().map(|weight| read(WEIGHT, weight)).collect::<Result<Vec<_>, _>>()?;
        let best = own().filter(|_| saved.progress().best.is_some());
        let best = best
            .map(|weight| read(if saved.find(BEST, &weight.name).is_some() { BEST } else { WEIGHT }, weight));
        let best = best.collect::<Result<_, _>>()?;
        // Version 1 has no master copies, and has slots in the precision of their weights.
        let slot = |slot: &WeightData| match (saved.version, saved.find(STATE, &slot.name), slot.ty.sizes()) {
            (1, None, Some(shape)) if slot.name.ends_with(MASTER) => {
                Ok(Tensor::zeros(slot.ty.dtype, &shape)?)
            }
            (1, Some(value), Some(shape)) if value.shape() == shape => Ok(value.cast(slot.ty.dtype)?),
            _ => Ok::<_, Error>(read(STATE, slot)?.1),
        };
        let slots = self.slot_data().enumerate().map(|(at, data)| {
            let value = match self.sharding() {
                Some(sharding @ Sharding { whole, .. }) => sharding.part(at, data, |at| slot(&whole[at]))?,
                None => slot(data)?,
            };
            Ok(self.model.definition.compiler.device.store(value)?)
        });
        let slots = slots.collect::<Result<_, Error>>()?;
        self.model.set_weights(&weights)?;
        (self.method, self.slots, self.best_weights, self.progress) =
            (method, slots, best, saved.progress().clone());
        self.progress.kept = Kept::Current;
        self.set_shape_histories(&saved.progress().shapes);
        saved.layout().into_iter().for_each(|layout| self.model.set_layout(layout));
        self.keep_sums_once()
    }

    /// Sets slots by name, as from another library's optimizer. Those that `state` lacks keep their values.
    pub(crate) fn adopt(&mut self, state: &[(String, Tensor)], steps: u64) -> Result<(), Error> {
        for (at, slot) in self.slot_data().cloned().enumerate().collect::<Vec<_>>() {
            let Some((name, value)) = state.iter().find(|(name, _)| *name == slot.name) else { continue };
            if slot.ty.sizes().as_deref() != Some(value.shape()) {
                return Err(Error::Usage(format!(
                    "`{name}` must be {}, but is {}",
                    slot.ty,
                    TensorType::of(value)
                )));
            }
            self.slots[at] = self.model.definition.compiler.device.store(value.cast(slot.ty.dtype)?)?;
        }
        self.progress.steps = steps;
        Ok(())
    }
}

fn find(tensor: &Tensor, test: impl Fn(f64) -> bool) -> Option<f64> {
    match tensor.as_slice::<f32>() {
        Some(values) => values.iter().map(|&value| f64::from(value)).find(|&value| test(value)),
        None => tensor.scalars().map(|value| value.as_f64()).find(|&value| test(value)),
    }
}

/// The first difference between two methods that would compile to different steps.
fn difference(saved: &Method, ours: &Method) -> Option<String> {
    let (specs, names) =
        ([saved, ours].map(Method::spec), [saved, ours].map(|method| method.optimizers[0].name()));
    let weights = |method: &Method| {
        method.parts.iter().map(|part| (part.weights.clone(), part.decays)).collect::<Vec<_>>()
    };
    Some(match () {
        () if saved.loss != ours.loss => format!("the loss {}, and not {}", saved.loss, ours.loss),
        () if saved.class_axis != ours.class_axis => "another class axis".into(),
        () if saved.precision != ours.precision => {
            format!("the precision {}, and not {}", saved.precision, ours.precision)
        }
        () if names[0] != names[1] => format!("the optimizer {}, and not {}", names[0], names[1]),
        () if saved.accumulate != ours.accumulate => {
            format!("accumulation over {}, and not {}", saved.accumulate, ours.accumulate)
        }
        () if weights(saved) != weights(ours) => {
            "another choice of weights to train or to spare decay".into()
        }
        () if specs[0] != specs[1] => format!("other settings: {}", saved.optimizers[0]),
        () => return None,
    })
}
