//! Kernels of the framework that a step came from.

use super::Result;
use crate::lower::PlainAttention;

/// A framework's own kernels, which the host calls between two graphs of a step. A `stream` is a `CUstream`.
///
/// # Safety
/// A call must queue all its work on the stream that it is given, and write only its results.
pub unsafe trait HostKernels: Send + Sync {
    /// The most bytes that the call allocates. `None` if it has no kernel that gives the same bits in every run.
    fn workspace_bytes(&self, attention: &PlainAttention) -> Result<Option<usize>>;

    /// Comes before a step, and fails if the step's calls could not allocate this much.
    fn reserve(&self, bytes: usize, stream: usize) -> Result;

    /// The pointers are those of [`PlainAttention::arrays`], and then of the log-sum-exp.
    ///
    /// # Safety
    /// They must be valid until the work has run, and the stream must be live.
    unsafe fn attend(&self, attention: &PlainAttention, pointers: &[u64], stream: usize) -> Result;
}
