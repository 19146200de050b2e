//! The options that say what is trained, and how.

use std::num::NonZero;
use std::path::PathBuf;

use anfora::{Decay, Error, Loss, Model, Optimizer, Precision, Recipe, Schedule, Trainer};
use clap::Args;

use crate::dataset::Dataset;
use crate::fault;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Loss and optimizer")]
pub struct Training {
    /// cross-entropy, binary-cross-entropy, mse, l1, or output for the model's own [default: by the target]
    #[arg(long, value_name = "NAME")]
    pub loss: Option<Loss>,
    /// For cross-entropy, the output's axis of classes [default: the one that the target lacks]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub class_axis: Option<i64>,
    /// The operands of matmuls: f32, or bf16 with f32 parameters [default: f32]
    #[arg(long, value_name = "TYPE")]
    pub precision: Option<Precision>,
    #[arg(long, value_name = "NAME", help = optimizer_help())]
    pub optimizer: Option<String>,
    /// Learning rate [default: the optimizer's; for adam and adamw on pretrained weights, 5e-5 with text and 1e-4 with --new-head]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    lr: Option<f64>,
    /// For an optimizer that has this setting, as sgd does
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    momentum: Option<f64>,
    /// Added to the gradient, or for adamw decoupled from it
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    weight_decay: Option<f64>,
    /// Scale the gradients down to this global norm
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    max_grad_norm: Option<f64>,
    /// Any other setting of the optimizer, such as beta2=0.98 or nesterov=true
    #[arg(long = "set", value_name = "NAME=X", value_parser = setting)]
    settings: Vec<(String, f64)>,
    /// How the learning rate falls until the last step: constant, linear or cosine [default: constant]
    #[arg(long, value_name = "NAME")]
    schedule: Option<Decay>,
    /// Raise the learning rate evenly over this many steps first
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,
    /// The share of the learning rate that is left at the last step [default: 0]
    #[arg(long, value_name = "SHARE", requires = "schedule")]
    lr_floor: Option<f64>,
    #[command(flatten)]
    pub choice: WeightChoice,
}

#[derive(Args, Default, PartialEq)]
#[command(
    next_help_heading = "What is trained (a PATTERN is a run of a name's dotted parts, with * for anything)"
)]
pub struct WeightChoice {
    /// Train only these weights, besides a new head and LoRA's factors
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    train: Vec<String>,
    /// Leave these weights as they are
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    freeze: Vec<String>,
    /// Spare these weights the weight decay
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    no_decay: Vec<String>,
    /// Update on every Nth step, with the mean gradient
    #[arg(long, value_name = "N")]
    accumulate: Option<NonZero<usize>>,
    /// Train low-rank additions to the matrices of these matmuls, and merge them at the end
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    lora: Vec<String>,
    /// [default: 8]
    #[arg(long, value_name = "N", requires = "lora")]
    lora_rank: Option<NonZero<usize>>,
    /// The additions count alpha / rank times [default: the rank]
    #[arg(long, value_name = "X", requires = "lora")]
    lora_alpha: Option<f64>,
    /// Replace the last linear layer by a fresh one with N outputs, or pool an encoder and add one [default: one for each class]
    #[arg(long, value_name = "N")]
    pub new_head: Option<Option<NonZero<usize>>>,
    /// Put this .anf function after the model; its parameters name the model's outputs or inputs
    #[arg(long, value_name = "FILE", conflicts_with = "new_head")]
    pub head: Option<PathBuf>,
}

fn optimizer_help() -> String {
    format!("One of {} [default: adam]", Optimizer::names().collect::<Vec<_>>().join(", "))
}

fn setting(text: &str) -> Result<(String, f64), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=X")?;
    let number = value.parse().or_else(|_| value.parse::<bool>().map(f64::from));
    Ok((
        name.replace('-', "_"),
        number.map_err(|_| format!("`{value}` is neither a number, true nor false"))?,
    ))
}

impl Training {
    /// It has no schedule yet, since that needs the length of the run.
    pub fn recipe(&self, loss: Loss) -> Result<Recipe, Error> {
        let WeightChoice { train, freeze, no_decay, .. } = &self.choice;
        let mut recipe =
            Recipe::new(loss, self.set(Optimizer::new(self.optimizer.as_deref().unwrap_or("adam"))?)?);
        (recipe.train, recipe.freeze, recipe.no_decay) = (train.clone(), freeze.clone(), no_decay.clone());
        (recipe.accumulate, recipe.class_axis) =
            (self.choice.accumulate.map_or(1, NonZero::get), self.class_axis);
        recipe.precision = self.precision.unwrap_or_default();
        Ok(recipe)
    }

    /// Adam's usual rate wrecks pretrained weights, which a tokenizer or a new head says that these are.
    pub fn set_rate_for_pretrained(&self, trainer: &mut Trainer, is_text: bool) -> Result<(), Error> {
        let is_stated = self.lr.is_some() || self.settings.iter().any(|(name, _)| name == "lr");
        let is_pretrained = (is_text || self.choice.new_head.is_some()) && trainer.trains_old_weights();
        if is_stated || !is_pretrained || !trainer.optimizer().name().starts_with("adam") {
            return Ok(());
        }
        trainer.set_optimizer(trainer.optimizer().clone().with("lr", if is_text { 5e-5 } else { 1e-4 })?)
    }

    fn set(&self, optimizer: Optimizer) -> Result<Optimizer, Error> {
        let flags = [
            ("lr", self.lr),
            ("momentum", self.momentum),
            ("weight_decay", self.weight_decay),
            ("max_grad_norm", self.max_grad_norm),
        ];
        let flags = flags.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let mut all = flags.chain(self.settings.iter().map(|(name, value)| (name.as_str(), *value)));
        all.try_fold(optimizer, |optimizer, (name, value)| optimizer.with(name, value))
    }

    /// Gives a trainer that was saved the hyperparameters that the options state. It keeps the others.
    pub fn set_hyperparameters(&self, trainer: &mut Trainer) -> Result<(), Error> {
        let optimizers = trainer.optimizers().iter().map(|optimizer| self.set(optimizer.clone()));
        trainer.set_optimizers(optimizers.collect::<Result<_, _>>()?).map_err(|_| {
            Error::Usage(
                "these settings change the form of the saved optimizer; start a new one with --optimizer"
                    .into(),
            )
        })
    }

    /// Gives a trainer the schedule that the options state, if any, for a run that follows its step `start`.
    pub fn set_schedule(&self, trainer: &mut Trainer, start: u64, steps: Option<u64>) -> Result<(), Error> {
        if self.schedule.is_none() && self.warmup.is_none() {
            return Ok(());
        }
        let mut schedule = Schedule::default();
        (schedule.decay, schedule.warmup) = (self.schedule.unwrap_or_default(), self.warmup.unwrap_or(0));
        (schedule.start, schedule.floor) = (start, self.lr_floor.unwrap_or(0.0));
        if schedule.decay != Decay::Constant {
            schedule.steps = steps.ok_or_else(|| Error::Usage("this --schedule needs --steps".into()))?;
        }
        trainer.set_schedule(schedule)
    }

    pub fn with_head(&self, model: Model) -> Result<Model, Error> {
        let Some(path) = &self.choice.head else { return Ok(model) };
        let text = std::fs::read_to_string(path).map_err(|why| fault(path.display(), why))?;
        model.with_head(&text).map_err(|why| fault(path.display(), why))
    }

    /// The model with its new head and its LoRA.
    pub fn adapted(&self, mut model: Model, data: Option<&Dataset>) -> Result<Model, Error> {
        let WeightChoice { lora, lora_rank, lora_alpha, new_head, .. } = &self.choice;
        if let Some(outputs) = new_head {
            let counted = data.filter(|_| outputs.is_none()).map(Dataset::class_count).transpose()?.flatten();
            let outputs = outputs.map(NonZero::get).or(counted).ok_or_else(|| {
                Error::Usage(
                    "no data gives the classes, so --new-head needs their number, or 1 to predict an amount"
                        .into(),
                )
            })?;
            let is_per_token = model.outputs().first().is_some_and(|port| port.ty.rank() == 3);
            let is_text = data.is_some_and(|data| data.tokens().is_some());
            if is_per_token && is_text && model.attention_mask().is_none() {
                return Err(Error::Usage(
                    "the model takes no attention_mask, so a new head would pool the padding too".into(),
                ));
            }
            let pools = is_per_token && (is_text || data.is_some_and(Dataset::has_one_label_a_row));
            model = if pools { model.with_pooled_head(outputs) } else { model.with_new_head(outputs) }?;
        }
        if !lora.is_empty() {
            let rank = lora_rank.map_or(8, NonZero::get);
            model = model.with_lora(lora, rank, lora_alpha.unwrap_or(rank as f64))?;
        }
        Ok(model)
    }
}
