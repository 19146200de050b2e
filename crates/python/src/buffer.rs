//! Reads an object's buffer. The stable ABI of Python 3.10 can do so only by way of a `memoryview`.

use std::ffi::c_int;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PySlice;

/// CPython's `PyBUF_WRITE`.
const WRITABLE: c_int = 0x200;

/// Fails unless `source` is a flat buffer of as many bytes.
pub fn copy(source: &Bound<'_, PyAny>, target: &mut [u8]) -> PyResult<()> {
    let py = source.py();
    // SAFETY: the view goes to no other code, and is dropped while `target` is still borrowed. The call gives a
    // new reference, or null with an error set.
    let view = unsafe {
        let view = ffi::PyMemoryView_FromMemory(target.as_mut_ptr().cast(), target.len() as isize, WRITABLE);
        Bound::from_owned_ptr_or_err(py, view)?
    };
    view.set_item(PySlice::full(py), source)
}
