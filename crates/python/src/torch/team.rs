use std::sync::{Mutex, PoisonError};

use anfora::engine::Team;
use pyo3::prelude::*;

use crate::collective::Adapter;
use crate::error;

/// The ranks of a process group.
#[pyclass(frozen, module = "anfora._native")]
pub struct TorchTeam(Mutex<Team>);

impl TorchTeam {
    /// Must be called without the interpreter's lock, which the collective takes.
    pub fn with<T>(&self, call: impl FnOnce(&mut Team) -> T) -> T {
        call(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[pymethods]
impl TorchTeam {
    #[new]
    fn new(collective: Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(Team::new(Box::new(Adapter::new(collective)?)).map_err(error)?.into()))
    }

    fn meet(&self, py: Python<'_>, description: &str) -> PyResult<()> {
        py.detach(|| self.with(|team| team.meet(description))).map_err(error)
    }

    fn refuse(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.with(|team| team.refuse(why)));
    }
}
