//! The table of optimizers, from which Python makes its classes.

use anfora::engine::{ALGORITHMS, Algorithm, Setting, SettingBounds};
use anfora::{Error, Optimizer};
use pyo3::prelude::*;

use crate::error;

/// An optimizer's name and settings.
pub type OptimizerSettings = (String, Vec<(String, f64)>);

pub fn optimizer((name, settings): &OptimizerSettings) -> Result<Optimizer, Error> {
    settings
        .iter()
        .try_fold(Optimizer::new(name)?, |optimizer, (setting, value)| optimizer.with(setting, *value))
}

#[pyfunction]
fn check_optimizer(settings: OptimizerSettings) -> PyResult<()> {
    optimizer(&settings).map(drop).map_err(error)
}

/// The name and first value of each slot. The settings are PyTorch's, whose bounds are looser than ours.
#[pyfunction]
fn optimizer_slots(settings: OptimizerSettings) -> PyResult<Vec<(&'static str, f64)>> {
    let set = |optimizer: Optimizer, (name, value): &(String, f64)| optimizer.with_unchecked(name, *value);
    let optimizer = Optimizer::new(&settings.0).and_then(|fresh| settings.1.iter().try_fold(fresh, set));
    Ok(optimizer.map_err(error)?.slots().collect())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let setting = |s: &Setting| (s.name, s.default, s.bounds == SettingBounds::Switch, s.shapes_step);
    let entry = |a: &Algorithm| (a.title, a.about, a.settings().map(setting).collect::<Vec<_>>());
    module.add("OPTIMIZERS", ALGORITHMS.iter().map(entry).collect::<Vec<_>>())?;
    module.add_function(wrap_pyfunction!(check_optimizer, module)?)?;
    module.add_function(wrap_pyfunction!(optimizer_slots, module)?)
}
