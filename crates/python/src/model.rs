//! Models and trainers. Arrays cross as a type name, a shape and bytes, so NumPy stays in Python.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anfora::{DType, Optimizer, Options, Port, Tensor};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::error;

type Incoming = (String, Vec<usize>, PyBuffer<u8>);
type Outgoing<'py> = (&'static str, Vec<usize>, Bound<'py, PyByteArray>);
/// A name, a type name, and each size as text.
type Described = (String, &'static str, Vec<String>);

fn tensor(py: Python<'_>, (dtype, shape, bytes): &Incoming) -> PyResult<Tensor> {
    let dtype =
        DType::from_name(dtype).ok_or_else(|| error(format!("there is no element type `{dtype}`")))?;
    let mut tensor = Tensor::zeros(dtype, shape).map_err(error)?;
    bytes.copy_to_slice(py, tensor.bytes_mut())?;
    Ok(tensor)
}

pub(crate) fn tensors(py: Python<'_>, arrays: &[Incoming]) -> PyResult<Vec<Tensor>> {
    arrays.iter().map(|array| tensor(py, array)).collect()
}

/// NumPy has no `bf16`, so that goes out as `f32`.
fn array<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Outgoing<'py>> {
    let tensor = tensor
        .cast(if tensor.dtype() == DType::BF16 { DType::F32 } else { tensor.dtype() })
        .map_err(error)?;
    Ok((tensor.dtype().name(), tensor.shape().to_vec(), PyByteArray::new(py, tensor.bytes())))
}

fn describe(ports: &[Port]) -> Vec<Described> {
    let sizes = |port: &Port| port.ty.shape.iter().map(ToString::to_string).collect();
    ports.iter().map(|port| (port.name.clone(), port.ty.dtype.name(), sizes(port))).collect()
}

fn optimizer(name: &str, settings: &[(String, f64)]) -> PyResult<Optimizer> {
    let with = |optimizer: Optimizer, (setting, value): &(String, f64)| optimizer.with(setting, *value);
    Optimizer::new(name).and_then(|optimizer| settings.iter().try_fold(optimizer, with)).map_err(error)
}

/// A disagreement is raised.
fn agreed(outcome: Result<anfora::Verification, anfora::Error>) -> PyResult<String> {
    let verification = outcome.map_err(error)?;
    if verification.fault.is_none() { Ok(verification.to_string()) } else { Err(error(verification)) }
}

#[pyfunction]
pub fn verify_rules(py: Python<'_>, path: PathBuf, seed: u64) -> PyResult<String> {
    let rules = anfora::rewrite::read_rules(path).map_err(error)?;
    let verdicts: Vec<_> = py.detach(|| rules.iter().map(|rule| (rule.name(), rule.test(seed))).collect());
    let lines: Vec<_> = verdicts.iter().map(|(name, verdict)| format!("rule `{name}` {verdict}")).collect();
    let all_hold = verdicts.iter().all(|(_, verdict)| matches!(verdict, anfora::rewrite::Verdict::Holds(_)));
    if all_hold { Ok(lines.join("\n")) } else { Err(error(lines.join("\n"))) }
}

#[pyclass(frozen)]
pub struct Model(anfora::Model);

#[pymethods]
impl Model {
    #[new]
    fn load(
        py: Python<'_>,
        path: PathBuf,
        device: &str,
        threads: Option<usize>,
        seed: u64,
        disable: Vec<String>,
        rules: Option<PathBuf>,
    ) -> PyResult<Self> {
        let mut options = Options::default();
        options.rules = rules.map_or(Ok(Vec::new()), anfora::rewrite::read_rules).map_err(error)?;
        (options.device, options.threads, options.seed, options.disable) =
            (device.parse().map_err(error)?, threads, seed, disable);
        py.detach(|| anfora::Model::load(path, &options)).map(Self).map_err(error)
    }

    fn inputs(&self) -> Vec<Described> {
        describe(self.0.inputs())
    }

    fn outputs(&self) -> Vec<Described> {
        describe(self.0.outputs())
    }

    fn run<'py>(&self, py: Python<'py>, inputs: Vec<Incoming>) -> PyResult<Vec<Outgoing<'py>>> {
        let inputs = tensors(py, &inputs)?;
        py.detach(|| self.0.run(&inputs)).map_err(error)?.iter().map(|output| array(py, output)).collect()
    }

    fn verify(&self, py: Python<'_>, inputs: Vec<Incoming>, steps: u16) -> PyResult<String> {
        let calls = vec![tensors(py, &inputs)?; steps.into()];
        agreed(py.detach(|| self.0.verify(&calls)))
    }

    fn explain(&self, py: Python<'_>, inputs: Vec<Incoming>) -> PyResult<String> {
        let inputs = tensors(py, &inputs)?;
        py.detach(|| self.0.explain(&inputs)).map_err(error)
    }

    fn weight_names(&self) -> Vec<&str> {
        self.0.weight_names().collect()
    }

    fn weight<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Outgoing<'py>> {
        array(py, &py.detach(|| self.0.weight(name)).map_err(error)?)
    }

    fn set_weight(&self, py: Python<'_>, name: String, value: Incoming) -> PyResult<()> {
        let weights = [(name, tensor(py, &value)?)];
        py.detach(|| self.0.set_weights(&weights)).map_err(error)
    }

    fn with_head(&self, py: Python<'_>, head: &str) -> PyResult<Self> {
        py.detach(|| self.0.with_head(head)).map(Self).map_err(error)
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.save(path)).map_err(error)
    }

    fn load_weights(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.load_weights(path)).map_err(error)
    }
}

#[pyclass(frozen)]
pub struct Trainer(Mutex<anfora::Trainer>);

impl Trainer {
    /// Call this only without the interpreter's lock, which another thread's step may be waiting for.
    fn lock(&self) -> MutexGuard<'_, anfora::Trainer> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Trainer {
    #[new]
    fn new(
        py: Python<'_>,
        model: &Model,
        loss: &str,
        name: &str,
        settings: Vec<(String, f64)>,
    ) -> PyResult<Self> {
        let (loss, optimizer) = (loss.parse().map_err(error)?, optimizer(name, &settings)?);
        py.detach(|| anfora::Trainer::new(&model.0, loss, optimizer))
            .map(|trainer| Self(trainer.into()))
            .map_err(error)
    }

    fn batch(&self, py: Python<'_>) -> Vec<Described> {
        py.detach(|| describe(self.lock().batch()))
    }

    fn steps(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.lock().steps())
    }

    fn step(
        &self,
        py: Python<'_>,
        batch: Vec<Incoming>,
        name: &str,
        settings: Vec<(String, f64)>,
    ) -> PyResult<f64> {
        let (batch, optimizer) = (tensors(py, &batch)?, optimizer(name, &settings)?);
        let step = |trainer: &mut anfora::Trainer| {
            trainer.set_optimizer(optimizer).and_then(|()| trainer.step(&batch))
        };
        py.detach(|| step(&mut self.lock())).map_err(error)
    }

    fn verify(&self, py: Python<'_>, batch: Vec<Incoming>, steps: u16) -> PyResult<String> {
        let batches = vec![tensors(py, &batch)?; steps.into()];
        agreed(py.detach(|| self.lock().verify(&batches)))
    }

    fn explain(&self, py: Python<'_>, batch: Vec<Incoming>) -> PyResult<String> {
        let batch = tensors(py, &batch)?;
        py.detach(|| self.lock().explain(&batch)).map_err(error)
    }

    fn loss(&self, py: Python<'_>, batch: Vec<Incoming>) -> PyResult<f64> {
        let batch = tensors(py, &batch)?;
        py.detach(|| self.lock().loss(&batch)).map_err(error)
    }
}
