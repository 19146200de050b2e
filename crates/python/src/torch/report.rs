use anfora::engine::explain_module;
use anfora::{Error, Tensor};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::device::TorchDevice;
use super::model::TorchModel;
use super::program::shapes;
use crate::error;

/// The HTML page on a recording, timed on these copies of its inputs and then its weights.
#[pyfunction]
pub fn explain_recording(
    py: Python<'_>,
    model: &TorchModel,
    device: &TorchDevice,
    is_training: bool,
    numbers: Vec<f64>,
    sizes: Vec<usize>,
    tensors: Vec<PyBackedBytes>,
) -> PyResult<String> {
    let explain = || -> Result<String, Error> {
        let module = &model.0.module;
        let inputs = module.parameters(module.entry).filter_map(|(_, ty)| ty.as_tensor().ok());
        let types: Vec<_> = inputs.chain(module.weights.values().map(|weight| &weight.ty)).cloned().collect();
        let bytes =
            [bytemuck::cast_slice(&numbers), &[]].into_iter().chain(tensors.iter().map(AsRef::as_ref));
        let copy = |((ty, shape), bytes): ((&anfora::ir::TensorType, Vec<_>), _)| {
            Tensor::from_bytes(ty.dtype, &shape, bytes)
        };
        let copies =
            types.iter().zip(shapes(&types, &sizes)).zip(bytes).map(copy).collect::<Result<Vec<_>, _>>()?;
        let (inputs, weights) = copies.split_at(copies.len().saturating_sub(module.weights.len()));
        explain_module(module, is_training, &device.compiler, [&inputs[..2], &inputs[2..]], weights)
    };
    py.detach(explain).map_err(error)
}
