//! What a trainer is asked to do, and the same with the patterns resolved to weights.

use anfora_ir::Weight;

use crate::engine::{Ownership, ParameterGroup, StepSpec};
use crate::pattern::WeightNames;
use crate::{Error, Loss, Model, Optimizer, Precision, Schedule};

/// How a model is trained. Start from [`new`](Self::new), and set fields.
///
/// A pattern matches a name if it is a run of the name's dotted parts: `layer4`, `fc.bias`, or with
/// `*` for any characters `layer.*.query`. One that matches nothing is an error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recipe {
    pub loss: Loss,
    pub optimizer: Optimizer,
    pub schedule: Schedule,
    /// For cross-entropy, the output's axis of classes, where neither the model nor the target shows it.
    pub class_axis: Option<i64>,
    /// With `BF16`, parameters, optimizer state and evaluation stay in `f32`.
    pub precision: Precision,
    /// Every step of this many makes an update, with their mean gradient. With cross-entropy, each counts
    /// as often as it has labels.
    pub accumulate: usize,
    /// Patterns of the only parameters to train, besides a new head and LoRA's factors. With none, all
    /// are trained, apart from those that may be constants, unless the model has LoRA.
    pub train: Vec<String>,
    /// Patterns of parameters to leave as they are, whatever `train` says.
    pub freeze: Vec<String>,
    /// Patterns of parameters that are spared weight decay.
    pub no_decay: Vec<String>,
}

impl Recipe {
    pub fn new(loss: Loss, optimizer: Optimizer) -> Self {
        let (train, freeze, no_decay) = Default::default();
        Self {
            loss,
            class_axis: None,
            precision: Precision::F32,
            optimizer,
            schedule: Schedule::default(),
            accumulate: 1,
            train,
            freeze,
            no_decay,
        }
    }

    pub(crate) fn resolve(&self, model: &Model) -> Result<Method, Error> {
        if self.accumulate == 0 {
            return Err(Error::Usage("`accumulate` must be at least 1".into()));
        }
        let (module, additions) = (&model.definition.module, &model.definition.additions);
        let trainable = || module.weights.keys().filter(|&weight| module[weight].trainable);
        let names = WeightNames::new(module, trainable());
        let pick = |patterns| names.pick(patterns, "trainable parameter");
        let (chosen, frozen, spared) = (pick(&self.train)?, pick(&self.freeze)?, pick(&self.no_decay)?);
        let takes_all = self.train.is_empty() && !additions.has_lora();
        let (spared, decayed): (Vec<_>, Vec<_>) = trainable()
            .filter(|weight| {
                takes_all && !additions.doubtful.contains(weight)
                    || chosen.contains(weight)
                    || additions.fresh.contains(weight)
            })
            .filter(|weight| !frozen.contains(weight))
            .partition(|weight| spared.contains(weight));
        let parts = [(decayed, true), (spared, false)].into_iter().filter(|(weights, _)| !weights.is_empty());
        let parts: Vec<_> =
            parts.map(|(weights, decays)| ParameterSet { weights, optimizer: 0, decays, lag: 0 }).collect();
        if parts.is_empty() {
            let why = if frozen.is_empty() && !additions.doubtful.is_empty() {
                "each of the model's weights may be a constant: choose those to train with --train, or `train` in the library"
            } else if frozen.is_empty() {
                "the loss depends on no trainable parameter"
            } else {
                "every parameter is frozen"
            };
            return Err(Error::Usage(why.into()));
        }
        Ok(Method {
            loss: self.loss,
            class_axis: self.class_axis,
            precision: self.precision,
            optimizers: vec![self.optimizer.clone()],
            parts,
            schedule: self.schedule.checked()?,
            accumulate: self.accumulate,
        })
    }
}

/// Parameters that share all their hyperparameters.
#[derive(Clone, Debug)]
pub(crate) struct ParameterSet {
    pub weights: Vec<Weight>,
    /// A position in [`Method::optimizers`].
    pub optimizer: usize,
    /// Whether the optimizer's weight decay applies.
    pub decays: bool,
    /// How many of the trainer's updates they have missed, as those that PyTorch's user unfroze late have.
    pub lag: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Method {
    pub loss: Loss,
    pub class_axis: Option<i64>,
    pub precision: Precision,
    /// At least one. The first says how gradients are clipped.
    pub optimizers: Vec<Optimizer>,
    /// Empty if the model is a whole step, with an optimizer of its own.
    pub parts: Vec<ParameterSet>,
    pub schedule: Schedule,
    pub accumulate: usize,
}

impl Method {
    /// All that the compiled step depends on.
    pub fn spec(&self) -> StepSpec {
        let group = |part: &ParameterSet| ParameterGroup {
            weights: part.weights.clone(),
            form: self.optimizers[part.optimizer].form(part.decays),
        };
        StepSpec {
            groups: self.parts.iter().map(group).collect(),
            clips: self.optimizers[0].get("max_grad_norm").is_some(),
            micro_batches: self.accumulate,
            requires_finite_loss: true,
            precision: self.precision,
            rank: None,
        }
    }

    pub fn ownership(&self) -> Ownership {
        Ownership { has_masters: true, weighs: self.accumulate > 1, shards: None }
    }

    /// The optimizer's hyperparameters for the update that follows `updates` others, and whose first step
    /// follows `taken` others.
    pub fn hyper_values(&self, updates: u64, taken: u64) -> impl Iterator<Item = f64> {
        let share = self.schedule.share(taken);
        let of_parts = self.parts.iter().flat_map(move |part| {
            self.optimizers[part.optimizer].scalars(updates.saturating_sub(part.lag), share, part.decays)
        });
        of_parts.chain([self.optimizers[0].get("max_grad_norm").unwrap_or_default()])
    }
}
