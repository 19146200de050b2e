//! Runs lowered programs. All that it asks of a device is in [`Driver`], which tests emulate.

mod allocation;
mod arena;
mod blas;
mod cache;
mod dnn;
mod executable;
mod families;
mod gpu;
mod graph;
mod host;
mod library;
mod modules;
mod nccl;
mod nvrtc;
mod staging;

use std::cell::OnceCell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anfora_core::{DType, Tensor};
use anfora_program::{
    Argument, Communicator, Device, DeviceSlice, Executable, Program, Rendezvous, Role, RunError, Storage,
};

use self::arena::Arena;
use crate::lower::{self, DeviceWork, DnnCall, LaunchSchedule, LibraryCall, Limits};
use crate::memory::MemoryMap;
use crate::source::KernelSource;

pub use allocation::{Allocation, Allocator, Heap};
pub use executable::CudaExecutable;
pub use families::Families;
pub use gpu::{Gpu, Stream};
pub use host::HostKernels;
pub use nvrtc::KernelCompiler;
#[cfg(test)]
pub use {cache::Cache, dnn::Dnn, library::NVRTC};

pub type Result<T = ()> = std::result::Result<T, RunError>;

/// NVRTC recurses deeply on long kernels.
const STACK_BYTES: usize = 32 << 20;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residence {
    Device,
    /// Host memory that the device reaches at the same address.
    Pinned,
}

/// An operation of a graph, with its addresses.
pub struct GraphNode {
    pub work: DeviceWork,
    /// For a kernel, all its parameters.
    pub pointers: Vec<u64>,
    /// The earlier nodes that must finish first.
    pub after: Vec<usize>,
    /// Whether the node has priority over others that are ready.
    pub urgent: bool,
}

/// A device with one queue of work.
pub trait Driver: Send + Sync + 'static {
    type Function: Clone + Send;
    type Graph: Send;

    /// `bytes` is not zero, and the address is a multiple of 256.
    fn allocate(&self, bytes: usize, residence: Residence) -> Result<u64>;

    /// # Safety
    /// The arguments must describe a live allocation, which nothing, queued or not, may use afterwards.
    unsafe fn free(&self, address: u64, residence: Residence);

    /// Copies between any two memories after the queued work, and waits for the copy.
    ///
    /// # Safety
    /// Both addresses must be valid for `bytes` bytes.
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result;

    /// The sources differ from each other. A function must outlive the graphs that launch it.
    fn compile(&self, sources: &[KernelSource]) -> Result<Vec<Self::Function>>;

    /// Readies the library that some work needs. For cuDNN, gives the bytes of its workspace.
    fn prepare(&self, work: &DeviceWork) -> Result<usize>;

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

    /// Lends the queue's stream, which is live until `work` returns.
    fn queue(&self, work: impl FnOnce(usize) -> Result) -> Result;

    /// Waits for the queued work.
    fn finish(&self) -> Result;

    fn is_finished(&self) -> Result<bool>;

    /// Whether the owner of the queue lets a run return while it is still updating state.
    fn may_overlap(&self) -> bool;

    fn connect(self: Arc<Self>, rendezvous: Rendezvous<'_>) -> Result<Box<dyn Communicator + Send>>;
}

pub struct Backend<D: Driver> {
    pub heap: Arc<Heap<D>>,
    pub limits: Limits,
    pub host: Option<Arc<dyn HostKernels>>,
    /// It goes with the last program that uses it.
    arena: Mutex<Weak<Mutex<Arena<D>>>>,
    families: Arc<Mutex<Families>>,
}

impl<D: Driver> Backend<D> {
    pub fn new(heap: Arc<Heap<D>>, limits: Limits) -> Self {
        Self { heap, limits, host: None, arena: Mutex::default(), families: Arc::default() }
    }

    /// Another on the same device, which shares no arena and no kernels with this one.
    pub fn apart(&self, limits: Limits) -> Self {
        Self { host: self.host.clone(), ..Self::new(self.heap.clone(), limits) }
    }

    fn arena(&self) -> Arc<Mutex<Arena<D>>> {
        let mut known = lock(&self.arena);
        let arena = known.upgrade().unwrap_or_else(|| Arc::new(Mutex::new(Arena::empty())));
        *known = Arc::downgrade(&arena);
        arena
    }
}

impl<D: Driver> Device for Backend<D> {
    fn target(&self) -> anfora_program::Target {
        self.limits.target()
    }

    fn store(&self, tensor: Tensor) -> Result<Box<dyn Storage>> {
        let bytes = tensor.bytes();
        let memory = Allocation::new(&self.heap, bytes.len(), Residence::Device)?;
        // SAFETY: both are `bytes.len()` long.
        unsafe { self.heap.driver.copy(memory.address, bytes.as_ptr() as u64, bytes.len())? };
        Ok(Box::new(Stored {
            memory,
            bytes: bytes.len(),
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
        }))
    }

    fn load(&self, program: Program) -> Result<Box<dyn Executable>> {
        Ok(Box::new(CudaExecutable::new(self, program)?))
    }

    fn extra_bytes(&self, program: &Program) -> Result<usize> {
        self.target().accept(program)?;
        let (layout, aligned) = (MemoryMap::new(program), vec![true; program.arguments().count()]);
        let schedule = lower_for(
            &*self.heap.driver,
            self.host.as_deref(),
            program,
            &layout,
            self.limits,
            &aligned,
            false,
        )?;
        let parts = [layout.temporary_bytes, layout.own_bytes, schedule.scratch_bytes, schedule.host_bytes];
        let bytes = parts.into_iter().fold(0, usize::saturating_add);
        Ok(bytes.saturating_sub(program.arena_bytes))
    }

    fn connect(&self, rendezvous: Rendezvous<'_>) -> Result<Option<Box<dyn Communicator + Send>>> {
        self.heap.driver.clone().connect(rendezvous).map(Some)
    }
}

/// Lowers a program with the workspaces that its libraries need. An attention that they refuse gets a generated kernel.
fn lower_for(
    driver: &impl Driver,
    host: Option<&dyn HostKernels>,
    program: &Program,
    layout: &MemoryMap,
    limits: Limits,
    aligned: &[bool],
    timed: bool,
) -> Result<LaunchSchedule> {
    let ask = |call: &LibraryCall| match *call {
        LibraryCall::Cudnn(call @ DnnCall::Conv(_)) => driver.prepare(&DeviceWork::Dnn(call)).map(Some),
        LibraryCall::Cudnn(call) => Ok(driver.prepare(&DeviceWork::Dnn(call)).ok()),
        LibraryCall::Host(attention) => host.map_or(Ok(None), |host| host.workspace_bytes(&attention)),
    };
    let failure = OnceCell::new();
    let workspace = |call: &LibraryCall| {
        ask(call).unwrap_or_else(|why| {
            failure.get_or_init(|| why);
            None
        })
    };
    let schedule = lower::lower(program, layout, limits, aligned, timed, &workspace);
    failure.into_inner().map_or(Ok(schedule), Err)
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
            self.memory.heap.driver.copy(
                tensor.bytes_mut().as_mut_ptr() as u64,
                self.memory.address,
                self.bytes,
            )?
        };
        Ok(tensor)
    }
}

/// Runs the second job on another thread, if one can be started.
fn side_by_side<A, B: Send>(first: impl FnOnce() -> A, second: impl Fn() -> B + Sync) -> (A, B) {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, &second);
        let joined = |thread: std::thread::ScopedJoinHandle<B>| {
            thread.join().unwrap_or_else(|e| std::panic::resume_unwind(e))
        };
        (first(), thread.map_or_else(|_| second(), joined))
    })
}

/// Maps `items` on as many threads as there are cores, keeping their order.
pub fn in_parallel<T: Sync, U: Send>(items: &[T], map: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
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
