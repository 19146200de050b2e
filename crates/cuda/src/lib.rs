//! The NVIDIA GPU back end.
//!
//! A program is lowered to launches of generated kernels (`lower`, `source`) over addresses that are
//! still symbolic (`memory`). Only `runtime` touches the GPU, and it finds NVIDIA's libraries when
//! they are first needed, so the build needs no toolkit.

#[cfg(any(test, feature = "emulator"))]
#[allow(unsafe_code)] // Emulates the device in host memory.
mod emulator;
mod lower;
mod memory;
#[allow(unsafe_code)] // Calls NVIDIA's libraries, and shares memory with the device.
mod runtime;
mod source;
#[cfg(test)]
#[allow(unsafe_code)] // Borrows external memory and streams.
mod tests;

use std::sync::Arc;

use anfora_core::Tensor;
use anfora_program::{Device, Executable, Program, RunError, Storage, Target};
use rustc_hash::FxHashSet;

use lower::{Limits, Tuning};
use memory::MemoryMap;
use runtime::{Backend, FIRST_WITH_TF32, Gpu, KernelCompiler};

pub use runtime::Stream;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Which of the visible GPUs to use.
    pub ordinal: usize,
    /// Lets `F32` matmuls round their operands to TF32.
    pub tf32: bool,
    /// Where all work is queued.
    pub stream: Stream,
}

/// One GPU, used through its primary context, which PyTorch also uses.
pub struct Cuda(Backend<Gpu>);

impl Cuda {
    /// Fails with [`RunError::Device`] if the driver, the GPU or NVRTC is missing.
    pub fn new(options: Options) -> Result<Self, RunError> {
        let gpu = Gpu::open(options.ordinal, options.stream)?;
        let tf32 = options.tf32 && gpu.has_tf32;
        let limits = Limits {
            multiprocessors: gpu.multiprocessors,
            shared_bytes: gpu.shared_bytes(),
            tf32,
            tuning: Tuning::default(),
        };
        Ok(Self(Backend { driver: Arc::new(gpu), limits }))
    }

    /// Queues later work, of programs already loaded too, on another stream. If it differs from the
    /// present one, this waits for that one first.
    pub fn set_stream(&self, stream: Stream) -> Result<(), RunError> {
        self.0.driver.set_stream(stream)
    }
}

impl Device for Cuda {
    fn target(&self) -> Target {
        self.0.target()
    }

    fn store(&self, tensor: Tensor) -> Result<Box<dyn Storage>, RunError> {
        self.0.store(tensor)
    }

    fn load(&self, program: Program) -> Result<Box<dyn Executable>, RunError> {
        self.0.load(program)
    }
}

/// For tests: a device that compiles the generated source with g++ and runs it on the CPU, slowly. Its
/// addresses are the host's.
#[cfg(feature = "emulator")]
pub fn emulated() -> impl Device {
    emulator::Emulator::device(Tuning::default())
}

/// Compiles the programs' kernels, with and without TF32, for a compute capability such as 90, and
/// gives the number of distinct ones. It needs no GPU and uses no cache.
///
/// Fails with [`RunError::Device`] if NVRTC is missing, and with [`RunError::Invalid`] if it refuses
/// a kernel.
pub fn compile(programs: &[Program], capability: u32) -> Result<usize, RunError> {
    let compiler = KernelCompiler::new(capability, None)?;
    let mut sources = FxHashSet::default();
    for program in programs {
        let aligned = vec![true; program.arguments().count()];
        for tf32 in [false, capability >= FIRST_WITH_TF32] {
            let limits = Limits { shared_bytes: 163 << 10, ..Limits::hopper(tf32, Tuning::default()) };
            limits.target().accept(program)?;
            sources.extend(lower::lower(program, &MemoryMap::new(program), limits, &aligned, false).sources);
        }
    }
    let sources: Vec<_> = sources.iter().collect();
    // Large units save most of the compiler's start-up time.
    runtime::in_parallel(&sources.chunks(16).collect::<Vec<_>>(), |unit| {
        compiler.compile(&source::unit(unit))
    })?;
    Ok(sources.len())
}
