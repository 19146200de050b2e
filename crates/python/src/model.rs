//! Models. Arrays cross as a type name, a shape and bytes, so NumPy stays in Python.

use std::path::PathBuf;

use anfora::{DType, Options, Port, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::{buffer, error};

pub type Incoming = (String, Vec<usize>, Py<PyAny>);
pub type Outgoing<'py> = (&'static str, Vec<usize>, Bound<'py, PyByteArray>);
/// A name, a type name, and each size as text.
pub type Described = (String, &'static str, Vec<String>);

pub fn tensor(py: Python<'_>, (dtype, shape, bytes): &Incoming) -> PyResult<Tensor> {
    let dtype =
        DType::from_name(dtype).ok_or_else(|| error(format!("there is no element type `{dtype}`")))?;
    let mut tensor = Tensor::zeros(dtype, shape).map_err(error)?;
    buffer::copy(bytes.bind(py), tensor.bytes_mut())?;
    Ok(tensor)
}

pub fn tensors(py: Python<'_>, arrays: &[Incoming]) -> PyResult<Vec<Tensor>> {
    arrays.iter().map(|array| tensor(py, array)).collect()
}

/// NumPy has no `bf16`, so that goes out as `f32`.
pub fn array<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Outgoing<'py>> {
    let tensor = tensor
        .cast(if tensor.dtype() == DType::BF16 { DType::F32 } else { tensor.dtype() })
        .map_err(error)?;
    // Unlike `new`, this raises an error where there is no memory.
    let bytes = PyByteArray::new_with(py, tensor.bytes().len(), |bytes| {
        bytes.copy_from_slice(tensor.bytes());
        Ok(())
    })?;
    Ok((tensor.dtype().name(), tensor.shape().to_vec(), bytes))
}

pub fn describe(ports: &[Port]) -> Vec<Described> {
    let sizes = |port: &Port| port.ty.shape.iter().map(ToString::to_string).collect();
    ports.iter().map(|port| (port.name.clone(), port.ty.dtype.name(), sizes(port))).collect()
}

/// How a model is compiled and where it runs, as `anfora.load` takes it.
#[derive(FromPyObject)]
pub struct Settings {
    device: String,
    threads: Option<usize>,
    seed: u64,
    disable: Vec<String>,
    rules: Option<PathBuf>,
    memory_budget: Option<usize>,
}

impl Settings {
    pub fn options(self) -> Result<Options, anfora::Error> {
        let mut options = Options::default();
        options.rules = self.rules.map_or(Ok(Vec::new()), anfora::rewrite::read_rules)?;
        (options.device, options.threads, options.seed, options.disable) =
            (self.device.parse()?, self.threads, self.seed, self.disable);
        options.memory_budget = self.memory_budget;
        Ok(options)
    }
}

/// The summary of a verification, or an `anfora.Error` if it has found a fault.
pub fn agreed(outcome: Result<anfora::Verification, anfora::Error>) -> PyResult<String> {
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

#[pyclass(frozen, name = "Model")]
pub struct PyModel(pub anfora::Model);

#[pymethods]
impl PyModel {
    #[new]
    fn load(py: Python<'_>, path: PathBuf, settings: Settings, update_batch_norm: bool) -> PyResult<Self> {
        let load =
            if update_batch_norm { anfora::Model::load_updating_batch_norm } else { anfora::Model::load };
        py.detach(|| load(path, &settings.options()?)).map(Self).map_err(error)
    }

    fn warnings(&self, py: Python<'_>) -> Vec<String> {
        py.detach(|| self.0.warnings())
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

    fn predict<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Incoming>,
        batch_size: usize,
    ) -> PyResult<Vec<Outgoing<'py>>> {
        let (inputs, size) = (tensors(py, &inputs)?, batch_size.try_into().ok());
        py.detach(|| self.0.predict(&inputs, size))
            .map_err(error)?
            .iter()
            .map(|output| array(py, output))
            .collect()
    }

    fn layout(&self, py: Python<'_>) -> Option<String> {
        py.detach(|| self.0.layout())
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

    fn with_new_head(&self, py: Python<'_>, outputs: usize) -> PyResult<Self> {
        py.detach(|| self.0.with_new_head(outputs)).map(Self).map_err(error)
    }

    fn with_lora(&self, py: Python<'_>, patterns: Vec<String>, rank: usize, alpha: f64) -> PyResult<Self> {
        py.detach(|| self.0.with_lora(&patterns, rank, alpha)).map(Self).map_err(error)
    }

    fn save(&self, py: Python<'_>, path: PathBuf, original: Option<PathBuf>) -> PyResult<()> {
        let save = || match original {
            Some(original) => self.0.save_onnx(original, path),
            None => self.0.save(path),
        };
        py.detach(save).map_err(error)
    }

    fn load_weights(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.load_weights(path)).map_err(error)
    }
}
