//! What PyTorch lends to programs on a GPU: its memory, and its kernels for attention.

use anfora::engine::RunError;
use anfora_cuda::{Allocator, ArrayLayout, HostKernels, PlainAttention};
use pyo3::prelude::*;

use crate::interrupt::in_python;

fn failure(action: &str) -> impl Fn(String) -> RunError {
    move |why| RunError::Device(format!("PyTorch could not {action}: {why}"))
}

/// PyTorch's cache of GPU memory, by way of `anfora.torch._run.allocator`.
pub struct TorchAllocator(pub Py<PyAny>);

// SAFETY: PyTorch's blocks are aligned to 512 bytes, and the Python side waits for their last users.
unsafe impl Allocator for TorchAllocator {
    fn allocate(&self, bytes: usize) -> Result<u64, RunError> {
        let address =
            in_python(|py| self.0.call_method1(py, "allocate", (bytes,))?.extract::<Option<u64>>(py));
        address.map_err(failure("allocate memory"))?.ok_or(RunError::OutOfMemory { bytes })
    }

    fn free(&self, address: u64) {
        // An interpreter that is ending gives all its memory back.
        Python::try_attach(|py| {
            // A program may be dropped while an exception unwinds, which a call would swallow.
            let unwinding = PyErr::take(py);
            self.0.call_method1(py, "free", (address,)).ok();
            unwinding.into_iter().for_each(|error| error.restore(py));
        });
    }
}

/// The `AttentionKernels` of `anfora.torch._run.attention`.
pub struct TorchKernels(pub Py<PyAny>);

/// The fields of that module's `Pass`.
fn describe(it: &PlainAttention) -> (&'static str, bool, bool, f32, Vec<ArrayLayout>) {
    (it.dtype.name(), it.causal, it.is_backward, it.scale(), [it.arrays(), vec![it.per_query()]].concat())
}

// SAFETY: the Python side makes the stream PyTorch's current one, and copies only to the results.
unsafe impl HostKernels for TorchKernels {
    fn workspace_bytes(&self, attention: &PlainAttention) -> Result<Option<usize>, RunError> {
        in_python(|py| self.0.call_method1(py, "workspace_bytes", (describe(attention),))?.extract(py))
            .map_err(failure("choose a kernel for attention"))
    }

    fn reserve(&self, bytes: usize, stream: usize) -> Result<(), RunError> {
        let fits = in_python(|py| self.0.call_method1(py, "reserve", (bytes, stream))?.extract::<bool>(py));
        fits.map_err(failure("allocate memory"))?.then_some(()).ok_or(RunError::OutOfMemory { bytes })
    }

    unsafe fn attend(
        &self,
        attention: &PlainAttention,
        pointers: &[u64],
        stream: usize,
    ) -> Result<(), RunError> {
        in_python(|py| self.0.call_method1(py, "attend", (describe(attention), pointers, stream)).map(drop))
            .map_err(failure("run an attention"))
    }
}
