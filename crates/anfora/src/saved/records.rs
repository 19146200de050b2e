//! The JSON in a saved trainer. A change here is a change of format: files of every version must open.

use std::collections::BTreeMap;

use anfora_ir::{Module, Weight};
use serde::{Deserialize, Serialize};

use super::graph::SavedProgram;
use crate::lora::Adapter;
use crate::recipe::{Method, ParameterSet};
use crate::trainer::{Accumulation, Curve};
use crate::{Error, Optimizer, Schedule};

/// A float in a string. JSON's numbers lack infinity, and its readers may round their last digit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Exact(pub f64);

impl From<Exact> for String {
    fn from(number: Exact) -> Self {
        format!("{:?}", number.0)
    }
}

impl TryFrom<String> for Exact {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

/// The handle for a position in a file, which need not exist. The largest number is no handle at all.
pub(super) fn weight(position: u32) -> Weight {
    Weight::from_u32(position.min(u32::MAX - 1))
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedContents {
    pub model: ModelRecord,
    pub origins: Vec<String>,
    pub method: MethodRecord,
    pub progress: Progress,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ModelRecord {
    /// Each one's name, and whether it is trainable. The other records give positions in this list.
    pub weights: Vec<(String, bool)>,
    pub training: SavedProgram,
    pub inference: Option<SavedProgram>,
    pub adapters: Vec<AdapterRecord>,
    pub fresh: Vec<u32>,
    /// Absent in version 1.
    #[serde(default)]
    pub file: Option<FileRecord>,
}

/// What the model's own file said, and what writing that file again needs. The fields are those of `Additions`.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct FileRecord {
    pub calls_as_stated: bool,
    pub heads: Vec<(SavedProgram, Vec<u32>)>,
    /// Each one's matrix, scale and type.
    #[serde(default)]
    pub branches: Vec<(String, f64, String)>,
    pub doubtful: Vec<u32>,
    pub parted: Vec<(String, String)>,
    pub is_unrepaired: bool,
    pub warnings: Vec<String>,
    pub layout: Option<String>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct AdapterRecord {
    base: u32,
    a: u32,
    b: u32,
    scale: Exact,
    is_transposed: bool,
}

impl AdapterRecord {
    pub fn of(adapter: &Adapter) -> Self {
        let [base, a, b] = [adapter.base, adapter.a, adapter.b].map(Weight::as_u32);
        Self { base, a, b, scale: Exact(adapter.scale), is_transposed: adapter.is_transposed }
    }

    pub fn adapter(&self) -> Adapter {
        let [base, a, b] = [self.base, self.a, self.b].map(weight);
        Adapter { base, a, b, scale: self.scale.0, is_transposed: self.is_transposed }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct MethodRecord {
    loss: String,
    #[serde(default)]
    class_axis: Option<i64>,
    #[serde(default)]
    precision: Option<String>,
    optimizers: Vec<(String, BTreeMap<String, Exact>)>,
    parts: Vec<PartRecord>,
    schedule: ScheduleRecord,
    accumulate: std::num::NonZero<usize>,
}

#[derive(Serialize, Deserialize)]
struct PartRecord {
    weights: Vec<u32>,
    optimizer: usize,
    decays: bool,
    lag: u64,
}

#[derive(Serialize, Deserialize)]
struct ScheduleRecord {
    decay: String,
    warmup: u64,
    steps: u64,
    floor: Exact,
    start: u64,
}

impl MethodRecord {
    pub fn of(method: &Method) -> Self {
        let optimizer = |optimizer: &Optimizer| {
            let settings = optimizer.settings().map(|(name, value)| (name.into(), Exact(value)));
            (optimizer.name().into(), settings.collect())
        };
        let part = |&ParameterSet { ref weights, optimizer, decays, lag }| PartRecord {
            weights: weights.iter().map(|weight| weight.as_u32()).collect(),
            optimizer,
            decays,
            lag,
        };
        let Schedule { decay, warmup, steps, floor, start } = method.schedule;
        Self {
            loss: method.loss.to_string(),
            class_axis: method.class_axis,
            precision: Some(method.precision.to_string()),
            optimizers: method.optimizers.iter().map(optimizer).collect(),
            parts: method.parts.iter().map(part).collect(),
            schedule: ScheduleRecord { decay: decay.to_string(), warmup, steps, floor: Exact(floor), start },
            accumulate: method.accumulate.try_into().unwrap_or(std::num::NonZero::<usize>::MIN),
        }
    }

    pub fn method(&self, module: &Module) -> Result<Method, Error> {
        let optimizer = |(name, settings): &(String, BTreeMap<String, Exact>)| {
            settings
                .iter()
                .try_fold(Optimizer::new(name)?, |optimizer, (name, value)| optimizer.with(name, value.0))
        };
        let part = |&PartRecord { ref weights, optimizer, decays, lag }| ParameterSet {
            weights: weights.iter().copied().map(weight).collect(),
            optimizer,
            decays,
            lag,
        };
        let ScheduleRecord { ref decay, warmup, steps, floor, start } = self.schedule;
        let method = Method {
            loss: self.loss.parse()?,
            class_axis: self.class_axis,
            precision: self.precision.as_deref().map(str::parse).transpose()?.unwrap_or_default(),
            optimizers: self.optimizers.iter().map(optimizer).collect::<Result<_, _>>()?,
            parts: self.parts.iter().map(part).collect(),
            schedule: Schedule { decay: decay.parse()?, warmup, steps, floor: floor.0, start }.checked()?,
            accumulate: self.accumulate.get(),
        };
        let is_float =
            |&weight: &Weight| module.weights.get(weight).is_some_and(|data| data.ty.dtype.is_float());
        let exists = |part: &ParameterSet| {
            part.optimizer < method.optimizers.len() && part.weights.iter().all(is_float)
        };
        if method.optimizers.is_empty() || !method.parts.iter().all(exists) {
            return Err(Error::Usage("it names an optimizer or a weight that it does not have".into()));
        }
        Ok(method)
    }
}

/// How far a trainer has come. Nothing here depends on how many threads or processes took it there.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub steps: u64,
    pub examples: u64,
    pub curve: Curve,
    /// The step and the loss of the best validation, and how many have followed it.
    pub best: Option<(u64, Exact)>,
    pub stalled: u64,
    pub notes: BTreeMap<String, String>,
    #[serde(default)]
    pub accumulation: Accumulation,
    #[serde(default)]
    pub kept: Kept,
    /// For the step, and for the one that makes no update. It is up to date only in a file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shapes: Vec<crate::engine::ShapeHistory>,
}

/// Which of a file's weights are its model. A run always resumes from the current ones.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kept {
    #[default]
    Current,
    Best,
    /// The weights after the run's last, partly accumulated update.
    Last,
}
