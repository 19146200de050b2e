use std::sync::{Mutex, PoisonError};

use anfora::DType;
use anfora::engine::{ProcessGroup, Shards};
use pyo3::prelude::*;

use crate::collective::PyCollective;
use crate::error;

/// The ranks of a process group.
#[pyclass(frozen, module = "anfora._native")]
pub struct TorchProcessGroup(Mutex<ProcessGroup>);

impl TorchProcessGroup {
    /// Must be called without the interpreter's lock, which the collective takes.
    pub fn with<T>(&self, call: impl FnOnce(&mut ProcessGroup) -> T) -> T {
        call(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[pymethods]
impl TorchProcessGroup {
    #[new]
    fn new(collective: Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(ProcessGroup::new(Box::new(PyCollective::new(collective)?)).map_err(error)?.into()))
    }

    fn meet(&self, py: Python<'_>, description: &str) -> PyResult<()> {
        py.detach(|| self.with(|process_group| process_group.meet(description))).map_err(error)
    }

    fn refuse(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.with(|process_group| process_group.refuse(why)));
    }
}

type ShardLayout = (Vec<Vec<usize>>, Vec<(usize, usize)>);

/// For tensors of these types and sizes, those that travel together, and the start and end of a rank's part of each.
#[pyfunction]
pub fn shard_layout(tensors: Vec<(String, usize)>, rank: usize, ranks: usize) -> PyResult<ShardLayout> {
    let dtype = |name: &str| DType::from_name(name).ok_or_else(|| error(format!("there is no type {name}")));
    let typed = |(name, count): (String, usize)| Ok((dtype(&name)?, count));
    let shards = Shards::new(&tensors.into_iter().map(typed).collect::<PyResult<Vec<_>>>()?, rank, ranks);
    Ok((shards.buckets().to_vec(), shards.ranges().map(|range| (range.start, range.end)).collect()))
}
