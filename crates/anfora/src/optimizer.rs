use crate::Error;
use crate::engine::{Algorithm, Group, Hyper, StepSpec};
use crate::error::unknown;

/// Each optimizer's settings, with their defaults. RMSProp and FTRL follow MindSpore, and the others
/// PyTorch. A switch is 0 or 1.
const OPTIMIZERS: [(&str, &[(&str, f64)]); 7] = [
    ("sgd", &[("lr", 0.01), ("momentum", 0.0), ("nesterov", 0.0), ("weight_decay", 0.0)]),
    ("momentum", &[("lr", 0.01), ("momentum", 0.9), ("nesterov", 0.0), ("weight_decay", 0.0)]),
    (
        "rmsprop",
        &[
            ("lr", 0.1),
            ("rho", 0.9),
            ("momentum", 0.0),
            ("eps", 1e-10),
            ("centered", 0.0),
            ("weight_decay", 0.0),
        ],
    ),
    (
        "ftrl",
        &[
            ("lr", 0.001),
            ("l1", 0.0),
            ("l2", 0.0),
            ("lr_power", -0.5),
            ("initial_accum", 0.1),
            ("weight_decay", 0.0),
        ],
    ),
    ("adam", &[("lr", 0.001), ("beta1", 0.9), ("beta2", 0.999), ("eps", 1e-8), ("weight_decay", 0.0)]),
    ("adamw", &[("lr", 0.001), ("beta1", 0.9), ("beta2", 0.999), ("eps", 1e-8), ("weight_decay", 0.01)]),
    ("adagrad", &[("lr", 0.01), ("eps", 1e-10), ("initial_accum", 0.0), ("weight_decay", 0.0)]),
];

/// An optimizer and its settings.
///
/// ```
/// let optimizer = anfora::Optimizer::new("momentum")?.with("lr", 0.1)?.with("nesterov", true)?;
/// assert_eq!(optimizer.get("momentum"), Some(0.9));
/// # Ok::<(), anfora::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer {
    name: &'static str,
    settings: Vec<(&'static str, f64)>,
    max_grad_norm: Option<f64>,
}

impl Optimizer {
    pub fn names() -> impl Iterator<Item = &'static str> {
        OPTIMIZERS.iter().map(|(name, _)| *name)
    }

    /// One of [`names`](Self::names), with its default settings.
    pub fn new(name: &str) -> Result<Self, Error> {
        let known = OPTIMIZERS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        let (name, settings) = known.ok_or_else(|| unknown("optimizer", name, Self::names()))?;
        Ok(Self { name, settings: settings.to_vec(), max_grad_norm: None })
    }

    /// Changes a setting. Besides its own, each optimizer has `max_grad_norm`, which scales the
    /// gradients down to that global norm.
    pub fn with(mut self, setting: &str, value: impl Into<f64>) -> Result<Self, Error> {
        let value = value.into();
        let (is_valid, rule) = match setting {
            "nesterov" | "centered" => (value == 0.0 || value == 1.0, "true or false"),
            "beta1" | "beta2" | "rho" => ((0.0..1.0).contains(&value), "at least 0 and below 1"),
            "lr_power" => (value <= 0.0, "0 or less"),
            "max_grad_norm" => (value > 0.0, "above 0"),
            "lr" if self.name == "ftrl" => (value > 0.0, "above 0"),
            _ => (value >= 0.0, "0 or more"),
        };
        match self.settings.iter_mut().find(|(name, _)| *name == setting) {
            Some((_, current)) => *current = value,
            None if setting == "max_grad_norm" => self.max_grad_norm = Some(value),
            None => {
                let names = self.settings.iter().map(|(name, _)| *name).chain(["max_grad_norm"]);
                return Err(unknown(&format!("{} setting", self.name), setting, names));
            }
        }
        if is_valid && value.is_finite() {
            Ok(self)
        } else {
            Err(Error::Usage(format!("`{setting}` must be {rule}, but is {value}")))
        }
    }

    pub fn get(&self, setting: &str) -> Option<f64> {
        let own = self.settings.iter().find(|(name, _)| *name == setting).map(|&(_, value)| value);
        own.or(self.max_grad_norm.filter(|_| setting == "max_grad_norm"))
    }

    fn is_set(&self, setting: &str) -> bool {
        self.get(setting).is_some_and(|value| value != 0.0)
    }

    pub(crate) fn spec(&self, weights: Vec<anfora_ir::Weight>) -> StepSpec {
        let algorithm = match self.name {
            "sgd" if !self.is_set("momentum") => Algorithm::Sgd,
            "sgd" | "momentum" => Algorithm::Momentum { nesterov: self.is_set("nesterov") },
            "rmsprop" => Algorithm::RmsProp {
                centered: self.is_set("centered"),
                momentum: self.is_set("momentum"),
                pytorch: false,
            },
            "ftrl" => Algorithm::Ftrl,
            "adagrad" => Algorithm::Adagrad,
            _ => Algorithm::Adam { amsgrad: false },
        };
        let decays = self.name != "adamw" && self.is_set("weight_decay");
        StepSpec {
            groups: vec![Group { weights, algorithm, decays, dampens: false, maximize: false }],
            clips: self.max_grad_norm.is_some(),
            requires_finite_loss: true,
            ..StepSpec::default()
        }
    }

    /// The hyper-parameters of the step with this number, from 1.
    pub(crate) fn hyper(&self, step: u64) -> Hyper {
        let mut hyper = Hyper { step: step as f64, ..Hyper::default() };
        for &(name, value) in &self.settings {
            if let Some(field) = hyper.field(if (self.name, name) == ("adamw", "weight_decay") {
                "decoupled_decay"
            } else {
                name
            }) {
                *field = value;
            }
        }
        hyper
    }

    /// What a slot is filled with before the first step.
    pub(crate) fn initial(&self, slot: &str) -> f64 {
        match slot {
            "square_avg" => 1.0,
            "accum" | "sum" => self.get("initial_accum").unwrap_or(0.0),
            _ => 0.0,
        }
    }
}
