//! A collective that is written in Python, and the buffers that it works on in place.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anfora::engine::{Communicator, DeviceBucket, RunError};
use anfora::{CollectiveKind, DType, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::interrupt::in_python;

/// An `anfora._ranks.Collective`.
pub struct PyCollective {
    object: Py<PyAny>,
    rank: usize,
    ranks: usize,
    away: VecDeque<Py<SharedVector>>,
}

/// What NumPy sees as an array, with no copy. The array keeps this alive, so if a collective never finishes, the
/// library that may still write to it keeps the memory.
#[pyclass(frozen, module = "anfora._native")]
struct SharedVector(Mutex<Option<Tensor>>);

#[pymethods]
impl SharedVector {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (mut tensor, interface) =
            (self.0.lock().unwrap_or_else(PoisonError::into_inner), PyDict::new(py));
        let tensor = tensor.as_mut().ok_or_else(|| crate::error("the vector has been taken back"))?;
        let kind = if tensor.dtype() == DType::I64 { 'i' } else { 'f' };
        interface.set_item("version", 3)?;
        interface.set_item("shape", (tensor.len(),))?;
        interface.set_item("typestr", format!("={kind}{}", tensor.dtype().size()))?;
        interface.set_item("data", (tensor.bytes_mut().as_mut_ptr() as usize, false))?;
        Ok(interface)
    }
}

impl PyCollective {
    pub fn new(object: Bound<'_, PyAny>) -> PyResult<Self> {
        let (rank, ranks) = (object.getattr("rank")?.extract()?, object.getattr("ranks")?.extract()?);
        Ok(Self { object: object.unbind(), rank, ranks, away: VecDeque::new() })
    }
}

impl anfora::Collective for PyCollective {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn start_sum(&mut self, vector: Tensor) -> Result<(), String> {
        anfora::Collective::start(self, CollectiveKind::AllReduce, vector)
    }

    fn finish_sum(&mut self) -> Result<Tensor, String> {
        in_python(|py| {
            self.object.call_method0(py, "wait")?;
            let vector = self.away.pop_front();
            let tensor = vector
                .and_then(|vector| vector.get().0.lock().unwrap_or_else(PoisonError::into_inner).take());
            tensor.ok_or_else(|| crate::error("no collective was started"))
        })
    }

    fn start(&mut self, kind: CollectiveKind, vector: Tensor) -> Result<(), String> {
        in_python(|py| {
            let vector = Py::new(py, SharedVector(Some(vector).into()))?;
            self.away.push_back(vector.clone_ref(py));
            self.object.call_method1(py, "start", (kind.name(), vector)).map(drop)
        })
    }

    fn time_limit(&self) -> Duration {
        let seconds = in_python(|py| self.object.getattr(py, "timeout")?.extract(py));
        seconds.ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or(Duration::MAX)
    }

    fn on_device(&mut self) -> Option<&mut dyn Communicator> {
        Some(self)
    }
}

impl Communicator for PyCollective {
    fn start(&mut self, kind: CollectiveKind, bucket: DeviceBucket) -> Result<(), RunError> {
        let arguments = (kind.name(), bucket.dtype.name(), bucket.address, bucket.len);
        in_python(|py| self.object.call_method1(py, "start_on_device", arguments).map(drop))
            .map_err(RunError::Peers)
    }

    fn wait(&mut self) -> Result<(), RunError> {
        in_python(|py| self.object.call_method0(py, "wait").map(drop)).map_err(RunError::Peers)
    }
}
