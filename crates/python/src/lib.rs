//! The native half of the Python package, `anfora._native`.

mod collective;
mod model;
#[allow(unsafe_code)] // Borrows PyTorch's memory and stream.
mod torch;
mod trainer;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pyo3::create_exception!(anfora, Error, PyException, "The base of every error that Anfora raises.");

/// Turns any of our errors into an `anfora.Error`.
fn error(cause: impl std::fmt::Display) -> PyErr {
    Error::new_err(cause.to_string())
}

/// Runs the `anfora` command, and gives its exit code.
#[pyfunction]
fn command_line(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| anfora_cli::run(arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_function(wrap_pyfunction!(command_line, module)?)?;
    module.add_class::<model::Model>()?;
    module.add_class::<trainer::Trainer>()?;
    module.add_class::<trainer::Scores>()?;
    module.add_function(wrap_pyfunction!(model::verify_rules, module)?)?;
    torch::register(module)
}
