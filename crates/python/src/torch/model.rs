use std::collections::HashSet;

use anfora::engine::{gradient_module, intrinsic, split_gradient};
use anfora::ir::Module;
use anfora_aten::ImportedTape;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::device::TorchDevice;
use super::program::TorchProgram;
use crate::error;

/// A recorded tape, as an IR module.
#[pyclass(frozen, module = "anfora._native")]
pub struct TorchModel(pub(super) ImportedTape);

#[pymethods]
impl TorchModel {
    #[new]
    fn new(py: Python<'_>, tape: &str, constants: Vec<PyBackedBytes>) -> PyResult<Self> {
        let constants: Vec<&[u8]> = constants.iter().map(AsRef::as_ref).collect();
        py.detach(|| anfora_aten::import(tape, &constants, intrinsic))
            .map(Self)
            .map_err(|faults| error(faults.join("\n")))
    }

    #[getter]
    fn takes_key(&self) -> bool {
        self.0.takes_key
    }

    #[getter]
    fn pinned(&self) -> Vec<usize> {
        self.0.pinned.clone()
    }

    #[getter]
    fn written_inputs(&self) -> Vec<usize> {
        self.0.written_inputs.clone()
    }

    /// The positions of the inputs whose values count.
    #[getter]
    fn read_inputs(&self) -> Vec<usize> {
        let module = &self.0.module;
        let body: HashSet<_> = module.body(module.entry).into_iter().collect();
        let parameters = &module[module.entry].parameters;
        (0..parameters.len()).filter(|&at| body.contains(&parameters[at])).collect()
    }

    fn program(&self, py: Python<'_>, device: &TorchDevice) -> PyResult<TorchProgram> {
        py.detach(|| TorchProgram::new(self.0.module.clone(), device)).map_err(error)
    }

    /// The forward and the backward program, and which inputs the latter reads. Positions count the
    /// numbers and the sizes. The values that pass between the two should keep their addresses.
    fn split(
        &self,
        py: Python<'_>,
        device: &TorchDevice,
        results: Vec<usize>,
        variables: Vec<usize>,
    ) -> PyResult<(TorchProgram, TorchProgram, Vec<bool>)> {
        let build = || -> Result<_, anfora::Error> {
            let split = split_gradient(self.0.module.clone(), &results, &variables, &device.compiler)?;
            let (mut giver, mut taker, inputs) = (device.clone(), device.clone(), split.reads_input.len());
            taker.compiler.steady.inputs.extend(inputs..inputs + split.saved.len());
            giver.compiler.steady.outputs.extend(split.saved);
            Ok((
                TorchProgram::new(split.forward, &giver)?,
                TorchProgram::new(split.backward, &taker)?,
                split.reads_input,
            ))
        };
        py.detach(build).map_err(error)
    }

    /// The model that takes a gradient for each of `results` too, and gives those of `variables`.
    fn gradient(
        &self,
        py: Python<'_>,
        device: &TorchDevice,
        results: Vec<usize>,
        variables: Vec<usize>,
    ) -> PyResult<Self> {
        let build = || gradient_module(self.0.module.clone(), &results, &variables, &device.compiler);
        let module: Module = py.detach(build).map_err(error)?;
        let [pinned, written_inputs, written_weights] = Default::default();
        Ok(Self(ImportedTape { module, takes_key: false, pinned, written_inputs, written_weights }))
    }
}
