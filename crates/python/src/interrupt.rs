//! Ctrl-C during a step.

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::ffi;
use pyo3::prelude::*;

/// Whether Ctrl-C has been pressed. It stays pending: a handler that ran now could wait for ever for a
/// lock that the step holds.
pub fn is_pending() -> bool {
    // SAFETY: the thread is attached to the interpreter, which is all that these functions ask.
    let ask = |_: Python<'_>| unsafe {
        let is_pending = ffi::PyOS_InterruptOccurred() != 0;
        if is_pending {
            ffi::PyErr_SetInterrupt();
        }
        is_pending
    };
    Python::try_attach(ask).unwrap_or(false)
}

/// Calls Python from within a step, which knows a failure only by its text.
pub fn in_python<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
    Python::attach(|py| {
        call(py).map_err(|why| {
            if !why.is_instance_of::<PyKeyboardInterrupt>(py) {
                return why.value(py).to_string();
            }
            // The interrupt is raised again once the step has returned.
            _ = py.import("_thread").and_then(|thread| thread.call_method0("interrupt_main"));
            "it was interrupted".into()
        })
    })
}
