//! The vocabulary of the table of optimizers.

use super::Optimizer;
use super::update::{Update, UpdateRule};

/// All that defines an optimizer.
pub struct Algorithm {
    /// The name of its Python class. Everywhere else it is written in lower case.
    pub title: &'static str,
    pub about: &'static str,
    /// The first is `lr`.
    pub(super) settings: &'static [Setting],
    /// The state that it keeps for each parameter.
    pub(super) slots: &'static [SlotSpec],
    pub(super) rule: for<'a, 'g> fn(&Update<'a, 'g>) -> UpdateRule<'g>,
}

impl Algorithm {
    /// Its own settings, and then `maximize`, which every optimizer has.
    pub fn settings(&self) -> impl Iterator<Item = &'static Setting> + Clone + use<> {
        self.settings.iter().chain([&const { switch("maximize") }])
    }

    /// The settings that a compiled step reads at each run. The number of the update follows them.
    pub fn hyperparameters(&self) -> impl Iterator<Item = &'static Setting> + use<> {
        self.settings().filter(|setting| setting.bounds != SettingBounds::Switch)
    }
}

#[derive(Clone, Copy)]
pub struct Setting {
    pub name: &'static str,
    pub default: f64,
    pub bounds: SettingBounds,
    /// Whether the compiled step depends on its being zero or not.
    pub shapes_step: bool,
}

/// A hyperparameter, which may change between steps.
pub(super) const fn number(name: &'static str, default: f64, bounds: SettingBounds) -> Setting {
    Setting { name, default, bounds, shapes_step: false }
}

/// A hyperparameter whose term is left out of the compiled step while it is zero.
pub(super) const fn term(name: &'static str, default: f64, bounds: SettingBounds) -> Setting {
    Setting { name, default, bounds, shapes_step: true }
}

/// A choice that is fixed at compile time, and off by default.
pub(super) const fn switch(name: &'static str) -> Setting {
    term(name, 0.0, SettingBounds::Switch)
}

/// The valid values of a setting. All are finite.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SettingBounds {
    /// 0 or 1.
    Switch,
    Fraction,
    AtLeastZero,
    AtMostZero,
    AboveZero,
}

impl SettingBounds {
    /// The error completes "it must be".
    pub fn check(self, value: f64) -> Result<(), &'static str> {
        let (holds, words) = match self {
            Self::Switch => (value == 0.0 || value == 1.0, "true or false"),
            Self::Fraction => ((0.0..1.0).contains(&value), "at least 0 and below 1"),
            Self::AtLeastZero => (value >= 0.0, "0 or more"),
            Self::AtMostZero => (value <= 0.0, "0 or less"),
            Self::AboveZero => (value > 0.0, "above 0"),
        };
        if holds && value.is_finite() { Ok(()) } else { Err(words) }
    }
}

/// A tensor of state in the shape of its parameter.
pub(super) struct SlotSpec {
    pub name: &'static str,
    /// The term or switch without which it does not exist.
    pub condition: Option<&'static str>,
    pub initial: fn(&Optimizer) -> f64,
}

/// A slot that always exists, and starts as zeros.
pub(super) const fn slot(name: &'static str) -> SlotSpec {
    SlotSpec { name, condition: None, initial: |_| 0.0 }
}

impl SlotSpec {
    pub const fn only_with(self, setting: &'static str) -> Self {
        Self { condition: Some(setting), ..self }
    }

    pub const fn starting_at(self, initial: fn(&Optimizer) -> f64) -> Self {
        Self { initial, ..self }
    }
}
