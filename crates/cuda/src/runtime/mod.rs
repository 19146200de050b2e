//! Runs lowered programs. All that it asks of a device is in [`Driver`], which tests emulate.

mod blas;
mod cache;
mod executable;
mod gpu;
mod graph;
mod library;
mod nvrtc;
mod staging;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anfora_core::{DType, Tensor};
use anfora_program::{Argument, Device, DeviceSlice, Executable, Program, Role, RunError, Storage};

use crate::lower::{DeviceWork, Limits};
use crate::source::KernelSource;

#[cfg(test)]
pub use cache::Cache;
pub use gpu::{FIRST_WITH_TF32, Gpu, Stream};
pub use nvrtc::KernelCompiler;

pub type Result<T = ()> = std::result::Result<T, RunError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residence {
    Device,
    /// Host memory that the device reaches at the same address.
    Pinned,
}

/// An operation of a graph, with its addresses.
pub struct GraphNode {
    pub work: DeviceWork,
    pub pointers: Vec<u64>,
    /// The earlier nodes that must finish first.
    pub after: Vec<usize>,
    /// Whether the node has priority over others that are ready.
    pub urgent: bool,
}

/// A device with one queue of work.
pub trait Driver: Send + Sync + 'static {
    type Function: Send;
    type Graph: Send;

    /// `bytes` is not zero, and the address is a multiple of 256.
    fn allocate(&self, bytes: usize, residence: Residence) -> Result<u64>;

    /// Waits for queued work, and frees.
    ///
    /// # Safety
    /// The arguments must describe a live allocation, which nothing may use afterwards.
    unsafe fn free(&self, address: u64, residence: Residence);

    /// Copies between any two memories after the queued work, and waits for the copy.
    ///
    /// # Safety
    /// Both addresses must be valid for `bytes` bytes.
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result;

    /// The functions stay valid for as long as the driver lives.
    fn compile(&self, sources: &[KernelSource]) -> Result<Vec<Self::Function>>;

    /// `functions` has one for each source that the nodes name.
    fn record(
        &self,
        nodes: &[GraphNode],
        functions: &[Self::Function],
        early_launch: bool,
    ) -> Result<Self::Graph>;

    /// Queues a graph.
    ///
    /// # Safety
    /// The memory that its nodes use must be valid until it has run.
    unsafe fn launch(&self, graph: &Self::Graph) -> Result;

    /// Waits for the queued work.
    fn finish(&self) -> Result;

    fn is_finished(&self) -> Result<bool>;

    /// Whether the owner of the queue lets a run return while it is still updating state.
    fn may_overlap(&self) -> bool;
}

pub struct Allocation<D: Driver> {
    driver: Arc<D>,
    residence: Residence,
    pub address: u64,
}

impl<D: Driver> Allocation<D> {
    pub fn new(driver: &Arc<D>, bytes: usize, residence: Residence) -> Result<Self> {
        Ok(Self { driver: driver.clone(), residence, address: driver.allocate(bytes.max(1), residence)? })
    }
}

impl<D: Driver> Drop for Allocation<D> {
    fn drop(&mut self) {
        // SAFETY: `new` made the allocation, and its users keep this value alive.
        unsafe { self.driver.free(self.address, self.residence) }
    }
}

pub struct Backend<D> {
    pub driver: Arc<D>,
    pub limits: Limits,
}

impl<D: Driver> Device for Backend<D> {
    fn target(&self) -> anfora_program::Target {
        self.limits.target()
    }

    fn store(&self, tensor: Tensor) -> Result<Box<dyn Storage>> {
        let bytes = tensor.bytes();
        let memory = Allocation::new(&self.driver, bytes.len(), Residence::Device)?;
        // SAFETY: both are `bytes.len()` long.
        unsafe { self.driver.copy(memory.address, bytes.as_ptr() as u64, bytes.len())? };
        Ok(Box::new(Stored {
            memory,
            bytes: bytes.len(),
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
        }))
    }

    fn load(&self, program: Program) -> Result<Box<dyn Executable>> {
        Ok(Box::new(executable::CudaExecutable::new(&self.driver, self.limits, program)?))
    }
}

struct Stored<D: Driver> {
    memory: Allocation<D>,
    bytes: usize,
    dtype: DType,
    shape: Vec<usize>,
}

impl<D: Driver> Storage for Stored<D> {
    fn argument(&mut self, _: Role) -> Argument<'_> {
        // SAFETY: the slice borrows the allocation exclusively.
        Argument::Device(unsafe { DeviceSlice::new(self.memory.address, self.bytes) })
    }

    fn to_tensor(&self) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(self.dtype, &self.shape)
            .map_err(|_| RunError::OutOfMemory { bytes: self.bytes })?;
        // SAFETY: the tensor has the type of the one that was stored, and so its size.
        unsafe {
            self.memory.driver.copy(
                tensor.bytes_mut().as_mut_ptr() as u64,
                self.memory.address,
                self.bytes,
            )?
        };
        Ok(tensor)
    }
}

/// Maps `items` on as many threads as there are cores, keeping their order.
pub fn in_parallel<T: Sync, U: Send>(items: &[T], map: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
    /// NVRTC recurses deeply on long kernels.
    const STACK_BYTES: usize = 32 << 20;
    let next = AtomicUsize::new(0);
    let work = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        taken.map_while(|at| Some((at, map(items.get(at)?)))).collect::<Vec<_>>()
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut results = std::thread::scope(|scope| {
        let spawn = |_| std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).ok();
        let threads: Vec<_> = (0..cores.min(items.len())).filter_map(spawn).collect();
        let joined =
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|e| std::panic::resume_unwind(e)));
        joined.flatten().collect::<Vec<_>>()
    });
    // Anything is left only if no thread could be started.
    results.extend(work());
    results.sort_by_key(|(at, _)| *at);
    results.into_iter().map(|(_, result)| result).collect()
}
