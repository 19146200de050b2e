//! Ctrl-C during a loop that takes long.

use pyo3::{Python, ffi};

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
