//! The native half of the Python package, `anfora._native`.
//!
//! It sits on top of the pipeline, and holds no compiler logic. It wraps the `anfora` crate's models and
//! trainers, and for `anfora.torch` passes a tape through `anfora-aten` and runs it on PyTorch's memory.

#[allow(unsafe_code)] // Lends memory to Python.
mod buffer;
mod collective;
#[allow(unsafe_code)] // Looks at a pending signal.
mod interrupt;
mod model;
mod optimizer;
#[allow(unsafe_code)] // Borrows PyTorch's memory and stream.
mod torch;
mod trainer;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pyo3::create_exception!(anfora, Error, PyException, "The base of every error that Anfora raises.");

/// Turns any of our errors into an `anfora.Error`. If Ctrl-C has caused it, Python's own comes instead.
fn error(cause: impl std::fmt::Display) -> PyErr {
    let interrupt = interrupt::is_pending().then(|| Python::attach(|py| py.check_signals().err()));
    interrupt.flatten().unwrap_or_else(|| Error::new_err(cause.to_string()))
}

/// Runs the `anfora` command, and gives its exit code.
#[pyfunction]
fn command_line(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| anfora_cli::run(arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    anfora::engine::set_interrupt_test(interrupt::is_pending);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_function(wrap_pyfunction!(command_line, module)?)?;
    module.add_class::<model::PyModel>()?;
    module.add_class::<trainer::PyTrainer>()?;
    module.add_class::<trainer::PyScores>()?;
    module.add_function(wrap_pyfunction!(model::verify_rules, module)?)?;
    optimizer::register(module)?;
    torch::register(module)
}
