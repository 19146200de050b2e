//! Writes a step from PyTorch to a file. `anfora/torch/_export` describes the arguments.

use std::path::PathBuf;

use anfora::engine::{ExternalGraph, ExternalPart, ExternalStep};
use anfora::ir::{Weight, WeightData};
use pyo3::prelude::*;

use super::model::TorchModel;
use crate::error;
use crate::model::{Incoming, tensor};
use crate::optimizer::{OptimizerSettings, optimizer};

#[derive(FromPyObject)]
pub struct CapturedGraph<'py> {
    model: PyRef<'py, TorchModel>,
    weights: Vec<(u32, Vec<usize>)>,
    copied: Vec<u32>,
    guards: Vec<(String, String)>,
}

impl CapturedGraph<'_> {
    fn external(self) -> ExternalGraph {
        let imported = &self.model.0;
        ExternalGraph {
            module: imported.module.clone(),
            weights: self.weights.into_iter().map(|(at, order)| (Weight::from_u32(at), order)).collect(),
            borrowed: handles(self.copied),
            takes_key: imported.takes_key,
            written_inputs: imported.written_inputs.clone(),
            guards: self.guards,
        }
    }
}

#[derive(FromPyObject)]
pub struct Export<'py> {
    training: CapturedGraph<'py>,
    inference: Option<CapturedGraph<'py>>,
    input_names: Vec<String>,
    weights: Vec<(String, Incoming, bool)>,
    random_key: i64,
    optimizers: Vec<OptimizerSettings>,
    parts: Vec<(Vec<u32>, usize, u64)>,
    state: Vec<(String, Incoming)>,
    accumulate: usize,
    pending: u64,
}

fn handles(positions: Vec<u32>) -> Vec<Weight> {
    positions.into_iter().map(Weight::from_u32).collect()
}

#[pyfunction]
pub fn export_step(py: Python<'_>, path: PathBuf, step: Export<'_>) -> PyResult<()> {
    let weight =
        |(name, value, trainable): &(String, _, _)| Ok(WeightData::new(name, tensor(py, value)?, *trainable));
    let slot = |(name, value): &(String, _)| Ok((name.clone(), tensor(py, value)?));
    let part = |(weights, optimizer, updates)| ExternalPart { weights: handles(weights), optimizer, updates };
    let external = ExternalStep {
        training: step.training.external(),
        inference: step.inference.map(CapturedGraph::external),
        input_names: step.input_names,
        weights: step.weights.iter().map(weight).collect::<PyResult<_>>()?,
        random_key: step.random_key,
        optimizers: step.optimizers.iter().map(optimizer).collect::<Result<_, _>>().map_err(error)?,
        parts: step.parts.into_iter().map(part).collect(),
        state: step.state.iter().map(slot).collect::<PyResult<_>>()?,
        accumulate: step.accumulate,
        pending: step.pending,
    };
    py.detach(|| external.into_trainer()?.save(path)).map_err(error)
}
