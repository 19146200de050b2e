//! Optimizers. `table.rs` defines them all, and the other files only interpret its entries.

mod algorithm;
mod table;
mod update;

use std::sync::LazyLock;

pub use algorithm::{Algorithm, Setting, SettingBounds};
pub use table::ALGORITHMS;
pub use update::OptimizerForm;

use crate::Error;
use crate::error::unknown;

static NAMES: LazyLock<Vec<String>> =
    LazyLock::new(|| ALGORITHMS.iter().map(|algorithm| algorithm.title.to_lowercase()).collect());

fn position_of(name: &str) -> Option<usize> {
    ALGORITHMS.iter().position(|algorithm| algorithm.title.eq_ignore_ascii_case(name))
}

/// An optimizer and its settings.
///
/// ```
/// let optimizer = anfora::Optimizer::new("momentum")?.with("lr", 0.1)?.with("nesterov", true)?;
/// assert_eq!(optimizer.get("momentum"), Some(0.9));
/// # Ok::<(), anfora::Error>(())
/// ```
#[derive(Clone, PartialEq)]
pub struct Optimizer {
    /// A position in the table.
    algorithm: usize,
    /// One for each of its settings.
    values: Vec<f64>,
    max_grad_norm: Option<f64>,
}

impl Optimizer {
    pub fn names() -> impl Iterator<Item = &'static str> {
        NAMES.iter().map(String::as_str)
    }

    /// One of [`names`](Self::names), with its default settings.
    pub fn new(name: &str) -> Result<Self, Error> {
        let algorithm = position_of(name).ok_or_else(|| unknown("optimizer", name, Self::names()))?;
        let values = ALGORITHMS[algorithm].settings().map(|setting| setting.default).collect();
        Ok(Self { algorithm, values, max_grad_norm: None })
    }

    /// Changes a setting. A switch is 0 or 1. Besides its own, each optimizer has `maximize`, and
    /// `max_grad_norm`, which scales the gradients down to that global norm.
    pub fn with(self, setting: &str, value: impl Into<f64>) -> Result<Self, Error> {
        let value = value.into();
        let changed = self.with_unchecked(setting, value)?;
        match changed.bounds(setting).check(value) {
            Ok(()) => Ok(changed),
            Err(rule) => Err(Error::Usage(format!("`{setting}` must be {rule}, but is {value}"))),
        }
    }

    /// The same for any value, where another library has its own say on what is valid.
    #[doc(hidden)]
    pub fn with_unchecked(mut self, setting: &str, value: f64) -> Result<Self, Error> {
        match self.algorithm().settings().position(|known| known.name == setting) {
            Some(at) => self.values[at] = value,
            None if setting == "max_grad_norm" => self.max_grad_norm = Some(value),
            None => {
                let names = self.algorithm().settings().map(|known| known.name).chain(["max_grad_norm"]);
                return Err(unknown(&format!("{} setting", self.name()), setting, names));
            }
        }
        Ok(self)
    }

    pub fn name(&self) -> &'static str {
        &NAMES[self.algorithm]
    }

    /// Each setting with its value.
    pub fn settings(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let own = self.algorithm().settings().map(|setting| setting.name).zip(self.values.iter().copied());
        own.chain(self.max_grad_norm.map(|norm| ("max_grad_norm", norm)))
    }

    pub fn get(&self, setting: &str) -> Option<f64> {
        self.settings().find(|(name, _)| *name == setting).map(|(_, value)| value)
    }

    /// The name of each slot, and what it is filled with before the first update.
    #[doc(hidden)]
    pub fn slots(&self) -> impl Iterator<Item = (&'static str, f64)> {
        self.form(true).slot_specs().map(|slot| (slot.name, (slot.initial)(self)))
    }

    fn algorithm(&self) -> &'static Algorithm {
        &ALGORITHMS[self.algorithm]
    }

    fn bounds(&self, setting: &str) -> SettingBounds {
        let own = self.algorithm().settings().find(|known| known.name == setting);
        own.map_or(SettingBounds::AboveZero, |known| known.bounds)
    }

    /// A setting that the optimizer lacks counts as zero.
    fn value(&self, setting: &str) -> f64 {
        self.get(setting).unwrap_or(0.0)
    }

    /// Without `decays`, it is that for parameters which are spared weight decay.
    pub(crate) fn form(&self, decays: bool) -> OptimizerForm {
        OptimizerForm::at(self.algorithm, |name| {
            self.value(name) != 0.0 && (decays || name != "weight_decay")
        })
    }

    /// The scalars of the update that follows `made` others, at this share of the learning rate.
    pub(crate) fn scalars(&self, made: u64, share: f64, decays: bool) -> impl Iterator<Item = f64> {
        let values = self.algorithm().hyperparameters().map(move |setting| match setting.name {
            "lr" => self.value("lr") * share,
            "weight_decay" if !decays => 0.0,
            name => self.value(name),
        });
        values.chain([made as f64 + 1.0])
    }

    /// Refuses a schedule's share that takes the learning rate to a zero which the rule would divide by.
    pub(crate) fn check_share(&self, share: f64) -> Result<(), Error> {
        if share != 0.0 || self.bounds("lr").check(0.0).is_ok() {
            return Ok(());
        }
        let title = self.algorithm().title;
        Err(Error::Usage(format!("{title} divides by its learning rate, which the schedule has taken to 0")))
    }
}

/// As in `adamw (lr 0.001, beta2 0.99)`: the rate, and the settings that are not the defaults.
impl std::fmt::Display for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let default = |setting| Self::new(self.name()).ok()?.get(setting);
        let shown = self.settings().filter(|&(name, value)| name == "lr" || default(name) != Some(value));
        let shown: Vec<_> = shown.map(|(name, value)| format!("{name} {value}")).collect();
        write!(f, "{} ({})", self.name(), shown.join(", "))
    }
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}
