//! What `anfora.torch` calls. Tensors cross as addresses, and that package keeps them valid.

mod checksums;
mod device;
mod export;
mod framework;
mod guards;
mod model;
mod process_group;
mod program;
mod report;
mod spans;

use pyo3::prelude::*;

/// Whether a tape may hold an operator, named as in `add_.Tensor`.
#[pyfunction]
fn supports_aten(operator: &str, takes_complex: bool) -> bool {
    anfora_aten::is_supported(operator, takes_complex)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(supports_aten, module)?)?;
    module.add_function(wrap_pyfunction!(export::export_step, module)?)?;
    module.add_function(wrap_pyfunction!(checksums::checksums, module)?)?;
    module.add_function(wrap_pyfunction!(process_group::shard_layout, module)?)?;
    module.add_class::<device::TorchDevice>()?;
    module.add_function(wrap_pyfunction!(report::explain_recording, module)?)?;
    module.add_class::<guards::Guards>()?;
    module.add_class::<spans::Spans>()?;
    module.add_class::<process_group::TorchProcessGroup>()?;
    module.add_class::<model::TorchModel>()?;
    module.add_class::<program::TorchProgram>()
}
