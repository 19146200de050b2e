//! The step that `explain` and `verify` look at, and its batches.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use anfora::{Error, Model, Port, Tensor, Trainer};
use anfora_ir::{Bindings, Dim};
use anfora_passes::compare::Random;
use clap::Args;

use crate::dataset::Reading;
use crate::learner::Learner;
use crate::settings::{MachineArgs, Sources, fixed_batch};
use crate::training::Training;

#[derive(Args)]
pub struct Choice {
    /// Take batches from this file, as `train` does [default: random ones]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// The columns or the array to predict
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "data")]
    target: Vec<String>,
    /// Rows in a step [default: 32 for explain, 4 for verify]
    #[arg(long, value_name = "N")]
    batch_size: Option<NonZero<usize>>,
    /// The value of a named size in random batches, such as sequence=64 [default: 8]
    #[arg(long = "size", value_name = "NAME=N", value_parser = size, conflicts_with = "data")]
    sizes: Vec<(String, usize)>,
    /// Look at a call of the model, not at its training step
    #[arg(long)]
    forward: bool,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    training: Training,
    #[command(flatten)]
    pub machine: MachineArgs,
}

const DEFAULT_SIZE: usize = 8;

fn size(text: &str) -> Result<(String, usize), &'static str> {
    text.split_once('=')
        .and_then(|(name, size)| Some((name.into(), size.parse().ok()?)))
        .ok_or("expected NAME=N")
}

pub struct SubjectArgs {
    pub model: Model,
    /// Absent for a model that is only called: one with nothing to train, or a whole step already.
    pub trainer: Option<Trainer>,
    pub batches: Vec<Vec<Tensor>>,
}

impl Choice {
    pub fn sources(&self, model: &Path) -> Sources {
        self.machine.sources(
            model,
            [&self.data, &self.reading.tokenizer, &self.training.choice.head].into_iter().flatten(),
        )
    }

    pub fn load(&self, path: &Path, count: usize, default_rows: usize) -> Result<SubjectArgs, Error> {
        let learner = Learner::open(path, &self.machine, &self.training)?;
        let has_weights = learner.model.module()?.weights.values().any(|weight| weight.trainable);
        let trains = !self.forward && !learner.model.is_step() && has_weights;
        if !trains && self.training != Training::default() {
            return Err(Error::Usage(
                "the model is only called here, so it takes no loss or optimizer".into(),
            ));
        }
        let has_target = trains && learner.has_target() || !self.target.is_empty();
        let target = has_target.then_some(&self.target[..]);
        let mut data =
            self.data.as_ref().map(|file| learner.read(&self.reading, file, target)).transpose()?;
        let model = learner.model.clone();
        let trainer = trains.then(|| learner.into_trainer(data.as_mut())).transpose()?;
        let model = trainer.as_ref().map_or(model, |trainer| trainer.model().clone());
        let ports = trainer.as_ref().map_or(model.inputs(), Trainer::batch);

        let rows = self.batch_size.map(NonZero::get).or(fixed_batch(&model)).unwrap_or(default_rows);
        let batches = match &data {
            Some(data) => {
                let batch = |at: usize| {
                    let mut batch = data.batch(
                        &(0..rows).map(|row| (at * rows + row) % data.len().max(1)).collect::<Vec<_>>(),
                    )?;
                    batch.truncate(ports.len());
                    Ok(batch)
                };
                (0..count).map(batch).collect::<Result<_, Error>>()?
            }
            None => self.random_batches(ports, count, rows)?,
        };
        Ok(SubjectArgs { model, trainer, batches })
    }

    fn random_batches(&self, ports: &[Port], count: usize, rows: usize) -> Result<Vec<Vec<Tensor>>, Error> {
        let mut sizes = Bindings::new();
        for (axis, dim) in ports.iter().flat_map(|port| port.ty.shape.iter().enumerate()) {
            if let Some(name) = dim.as_symbol() {
                sizes
                    .entry(name.clone())
                    .or_insert_with(|| Dim::from(if axis == 0 { rows } else { DEFAULT_SIZE }));
            }
        }
        for (name, size) in &self.sizes {
            let known = sizes.keys().map(|name| &**name).collect::<Vec<_>>().join(", ");
            let unknown = || Error::Usage(format!("the inputs have no size `{name}`; they have: {known}"));
            *sizes.get_mut(name.as_str()).ok_or_else(unknown)? = size.into();
        }
        let mut random = Random(self.machine.seed);
        let mut draw = |port: &Port| {
            let array = random
                .array(&port.ty.substitute(&sizes))
                .map_err(|why| Error::Usage(format!("input `{}`: {why}", port.name)))?;
            Ok(array.to_tensor()?)
        };
        (0..count).map(|_| ports.iter().map(&mut draw).collect()).collect()
    }
}
