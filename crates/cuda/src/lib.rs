//! The NVIDIA GPU back end.
//!
//! A program is lowered to launches of generated kernels (`lower`, `source`) over addresses that are
//! still symbolic (`memory`). Only `runtime` touches the GPU, and it finds NVIDIA's libraries when
//! they are first needed, so the build needs no toolkit. `trials` tests a GPU before a program relies on it.

// The tests need the emulator, which needs Linux.
#![cfg(any(not(test), target_os = "linux"))]

#[cfg(any(test, feature = "emulator"))]
#[allow(unsafe_code)] // Emulates the device in host memory.
mod emulator;
mod lower;
mod memory;
#[allow(unsafe_code)] // Calls NVIDIA's libraries, and shares memory with the device.
mod runtime;
mod scratch;
mod source;
#[cfg(test)]
#[allow(unsafe_code)] // Borrows external memory and streams.
mod tests;
mod trials;
mod vacancies;

use std::sync::{Arc, Mutex};

use anfora_core::Tensor;
use anfora_program::{Communicator, Device, Executable, Program, Rendezvous, RunError, Storage, Target};
use rustc_hash::FxHashSet;

use lower::Limits;
use memory::MemoryMap;
use runtime::{Backend, CudaExecutable, Driver, Gpu, Heap, KernelCompiler};

pub use lower::{ArrayLayout, PlainAttention};
pub use runtime::{Allocator, HostKernels, Stream};

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Which of the visible GPUs to use.
    pub ordinal: usize,
    /// Lets `F32` matmuls round their operands to TF32.
    pub tf32: bool,
    /// The same for convolutions by cuDNN.
    pub conv_tf32: bool,
    /// Where all work is queued.
    pub stream: Stream,
}

/// One GPU, used through its primary context, which PyTorch also uses.
pub struct Cuda<D: Driver = Gpu> {
    backend: Backend<D>,
    /// The paths that have passed their trials.
    tried: Mutex<FxHashSet<trials::Path>>,
}

impl Cuda {
    /// Fails with [`RunError::Device`] if the driver, the GPU or NVRTC is missing.
    pub fn new(options: Options) -> Result<Self, RunError> {
        Self::open(options, None, u32::MAX)
    }

    /// A device that takes all its memory from a framework, and may call its kernels.
    pub fn in_framework(
        options: Options,
        allocator: Box<dyn Allocator>,
        kernels: Arc<dyn HostKernels>,
    ) -> Result<Self, RunError> {
        let mut cuda = Self::open(options, Some(allocator), u32::MAX)?;
        cuda.backend.host = Some(kernels);
        Ok(cuda)
    }

    fn open(options: Options, allocator: Option<Box<dyn Allocator>>, latest: u32) -> Result<Self, RunError> {
        let gpu = Gpu::open(options.ordinal, options.stream, latest)?;
        // NVIDIA's libraries obey this, so the generated kernels must too.
        let allows_tf32 =
            gpu.limits.tf32 && std::env::var_os("NVIDIA_TF32_OVERRIDE").is_none_or(|value| value != "0");
        let limits = Limits {
            tf32: options.tf32 && allows_tf32,
            conv_tf32: options.conv_tf32 && allows_tf32,
            ..gpu.limits
        };
        Ok(Self {
            backend: Backend::new(Arc::new(Heap { driver: Arc::new(gpu), allocator }), limits),
            tried: Mutex::default(),
        })
    }

    /// Queues later runs, of programs already loaded too, on another stream. They follow those queued so far.
    /// A stream that is being captured is refused.
    pub fn set_stream(&self, stream: Stream) -> Result<(), RunError> {
        self.backend.heap.driver.set_stream(stream)
    }
}

impl<D: Driver> Device for Cuda<D> {
    fn target(&self) -> Target {
        self.backend.target()
    }

    fn store(&self, tensor: Tensor) -> Result<Box<dyn Storage>, RunError> {
        self.backend.store(tensor)
    }

    fn load(&self, program: Program) -> Result<Box<dyn Executable>, RunError> {
        let mut paths = trials::paths_of(&program, &self.backend.limits);
        let executable = CudaExecutable::new(&self.backend, program)?;
        paths.extend(executable.library_attentions().iter().map(trials::Path::of_library));
        // The trials' sizes should not become arguments of the program's kernels.
        let apart = |limits| self.backend.apart(limits);
        trials::try_paths(apart, self.backend.limits, &paths, &mut runtime::lock(&self.tried))?;
        Ok(Box::new(executable))
    }

    fn extra_bytes(&self, program: &Program) -> Result<usize, RunError> {
        self.backend.extra_bytes(program)
    }

    fn connect(&self, rendezvous: Rendezvous<'_>) -> Result<Option<Box<dyn Communicator + Send>>, RunError> {
        self.backend.connect(rendezvous)
    }
}

/// For tests: a device that compiles the generated source with g++ and runs it on the CPU, slowly. Its
/// addresses are the host's. Any `kernels` get every attention that they take, and only then are there trials.
#[cfg(feature = "emulator")]
pub fn emulated(
    allocator: Option<Box<dyn Allocator>>,
    kernels: Option<Arc<dyn HostKernels>>,
) -> Arc<dyn Device> {
    let heap = Heap { driver: Arc::<emulator::Emulator>::default(), allocator };
    let mut backend = Backend::new(Arc::new(heap), Limits::of_capability(90, false));
    if kernels.is_none() {
        return Arc::new(backend);
    }
    (backend.host, backend.limits.cudnn_attends, backend.limits.tuning.always_calls_host) =
        (kernels, [false; 2], true);
    Arc::new(Cuda { backend, tried: Mutex::default() })
}

/// Compiles the programs' kernels, with and without TF32, for a compute capability such as 90, and
/// gives the number of distinct ones. It needs no GPU and uses no cache.
///
/// Fails with [`RunError::Device`] if NVRTC is missing, and with [`RunError::Invalid`] if it refuses
/// a kernel.
pub fn compile(programs: &[Program], capability: u32) -> Result<usize, RunError> {
    let compiler = KernelCompiler::new(capability, capability, None)?;
    let mut sources = FxHashSet::default();
    for program in programs {
        let aligned = vec![true; program.arguments().count()];
        for tf32 in [false, true] {
            let limits = Limits::of_capability(compiler.capability, tf32);
            // A program that was planned for Hopper may ask for more, which an older GPU's lowering does without.
            Limits::of_capability(90, tf32).target().accept(program)?;
            sources.extend(
                lower::lower(program, &MemoryMap::new(program), limits, &aligned, false, &|_| None).sources,
            );
        }
    }
    let sources: Vec<_> = sources.iter().collect();
    // Large units save most of the compiler's start-up time.
    runtime::in_parallel(&sources.chunks(16).collect::<Vec<_>>(), |unit| {
        compiler.compile(&source::unit(unit))
    })?;
    Ok(sources.len())
}
