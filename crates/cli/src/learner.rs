//! From a MODEL and the training options to a trainer, for every command that needs one.

use std::path::{Path, PathBuf};

use anfora::{Activation, Error, Loss, Model, Trainer};

use crate::dataset::{Dataset, Reading, Wanted};
use crate::settings::MachineArgs;
use crate::training::{Training, WeightChoice};

/// A model that waits for its data, which may decide the loss and the size of a new head.
pub struct Learner<'a> {
    pub model: Model,
    path: PathBuf,
    training: &'a Training,
    loss: Option<Loss>,
    /// A saved step, unless the options replace its optimizer.
    saved: Option<Trainer>,
}

/// The loss to assume when there is no target to go by.
pub fn usual_loss(model: &Model) -> Loss {
    match model.outputs().first().map(|port| &port.ty.shape[..]) {
        None | Some([]) => Loss::Output,
        _ if model.ending().is_ok_and(|ending| ending.activation == Some(Activation::Sigmoid)) => {
            Loss::BinaryCrossEntropy
        }
        Some([_, .., classes]) if *classes != 1 => Loss::CrossEntropy,
        _ => Loss::MeanSquared,
    }
}

impl<'a> Learner<'a> {
    pub fn open(path: &Path, machine: &MachineArgs, training: &'a Training) -> Result<Self, Error> {
        let saved = machine.load_trainer(path)?;
        let model = saved.as_ref().map_or_else(|| machine.load(path), |saved| Ok(saved.model().clone()))?;
        if model.is_step() && *training != Training::default() {
            return Err(Error::Usage(
                "the model has a loss and an optimizer of its own, so it takes no options for them".into(),
            ));
        }
        let own_loss = saved.as_ref().map(Trainer::minimises).or(model.is_step().then_some(Loss::Output));
        let loss = training.loss.or(own_loss.filter(|_| training.choice.head.is_none()));
        let saved = saved.filter(|_| training.optimizer.is_none());
        if saved.is_some()
            && (loss != own_loss
                || training.class_axis.is_some()
                || training.precision.is_some()
                || training.choice != WeightChoice::default())
        {
            return Err(Error::Usage(
                "these options change the saved step, and so need a new optimizer: name one with --optimizer"
                    .into(),
            ));
        }
        Ok(Self { model: training.with_head(model)?, path: path.into(), training, loss, saved })
    }

    pub fn has_target(&self) -> bool {
        self.loss.unwrap_or_else(|| usual_loss(&self.model)) != Loss::Output
    }

    /// Reads data for the model. `target` is `None` if there is none, and empty if it has not been named.
    pub fn read(&self, reading: &Reading, path: &Path, target: Option<&[String]>) -> Result<Dataset, Error> {
        let reading = reading.for_model(&self.model, self.training.choice.new_head.is_some())?;
        reading.read(path, Wanted { inputs: self.model.inputs(), target, like: None })
    }

    /// Also fits the data's target to the trainer, and records the data's layout in the model.
    pub fn into_trainer(self, data: Option<&mut Dataset>) -> Result<Trainer, Error> {
        let trainer = match self.saved {
            Some(mut saved) => self.training.set_hyperparameters(&mut saved).map(|()| saved)?,
            None if self.model.is_step() => Trainer::of_step(&self.model)?,
            None => {
                let (data, model) = (data.as_deref(), self.training.adapted(self.model, data.as_deref())?);
                let loss = match (self.loss, data.zip(model.batch_output())) {
                    (Some(loss), _) => loss,
                    (None, None) => usual_loss(&model),
                    (None, Some((data, output))) => {
                        let (mut ending, rank) = (model.ending()?, model.outputs()[0].ty.rank());
                        let stated =
                            self.training.class_axis.map(|axis| axis.rem_euclid(rank.max(1) as i64) as usize);
                        ending.class_axis =
                            stated.or(ending.class_axis).map(|axis| axis + output.rank() - rank);
                        data.natural_loss(&output, ending)?
                    }
                };
                let mut trainer = Trainer::with_recipe(&model, &self.training.recipe(loss)?)?;
                self.training.set_rate_for_pretrained(
                    &mut trainer,
                    data.is_some_and(|data| data.tokens().is_some()),
                )?;
                trainer
            }
        };
        if let Some(data) = data {
            if data.predicts_next_token() {
                data.require_causal(trainer.model(), &self.path)?;
            }
            data.fit_target(&trainer)?;
            data.record_layout(&trainer)?;
        }
        Ok(trainer)
    }
}

/// What is trained, and how, for the user.
pub fn description(trainer: &Trainer, data: Option<&Dataset>) -> String {
    let goal = match (trainer.minimises(), data.map_or(&[][..], |data| &data.target)) {
        (Loss::Output, _) => "its output".into(),
        (loss, _) if data.is_some_and(Dataset::predicts_next_token) => format!("{loss} on the next token"),
        (loss, []) => loss.to_string(),
        (loss, names) => format!("{loss} on `{}`", names.join(", ")),
    };
    let optimizers: Vec<_> = trainer.optimizers().iter().map(ToString::to_string).collect();
    let heading = match trainer.model().is_step() {
        true => "running the model's own step".into(),
        false => format!("training with {}, to minimise {goal}", optimizers.join(" and ")),
    };
    let warnings: String =
        trainer.model().warnings().iter().map(|text| format!("warning: {text}\n")).collect();
    format!("{warnings}{heading}\n\n{}\n", trainer.summary())
}
