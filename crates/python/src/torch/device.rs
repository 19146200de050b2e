use std::sync::{Arc, Mutex, PoisonError};

use anfora::Options;
use anfora::engine::{Argument, Compiler, DeviceSlice, ProcessGroup, Role};
use anfora_cpu::Cpu;
use anfora_cuda::{Cuda, Stream};
use pyo3::prelude::*;

use super::framework::{TorchAllocator, TorchKernels};
use crate::error;

/// The device on which PyTorch keeps a step's tensors.
#[pyclass(frozen, module = "anfora._native")]
#[derive(Clone)]
pub struct TorchDevice {
    pub compiler: Compiler,
    options: Options,
    /// The same processor and arena, on PyTorch's threads.
    on_openmp: Option<Arc<Cpu>>,
    /// The lock keeps threads with different CUDA streams from using the device at once.
    cuda: Option<Arc<Mutex<Arc<Cuda>>>>,
}

#[pymethods]
impl TorchDevice {
    #[staticmethod]
    fn cpu(threads: usize) -> PyResult<Self> {
        let mut options = Options::default();
        options.threads = Some(threads);
        let cpu = options.cpu();
        let compiler = options.compiler_on(Arc::new(cpu.clone())).map_err(error)?;
        Ok(Self { compiler, options, on_openmp: Some(Arc::new(cpu.with_openmp())), cuda: None })
    }

    #[staticmethod]
    fn cuda(
        ordinal: usize,
        tf32: bool,
        conv_tf32: bool,
        allocator: Py<PyAny>,
        kernels: Py<PyAny>,
    ) -> PyResult<Self> {
        let options = anfora_cuda::Options { ordinal, tf32, conv_tf32, ..Default::default() };
        let cuda =
            Cuda::in_framework(options, Box::new(TorchAllocator(allocator)), Arc::new(TorchKernels(kernels)));
        let cuda = Arc::new(cuda.map_err(error)?);
        let mut options = Options::default();
        options.device = anfora::Device::Cuda(ordinal);
        let compiler = options.compiler_on(cuda.clone()).map_err(error)?;
        Ok(Self { compiler, options, on_openmp: None, cuda: Some(Arc::new(cuda.into())) })
    }

    /// Plans as for a GPU, and runs the generated source on tensors in host memory.
    #[cfg(feature = "emulator")]
    #[staticmethod]
    #[pyo3(signature = (allocator=None, kernels=None))]
    fn emulated_cuda(allocator: Option<Py<PyAny>>, kernels: Option<Py<PyAny>>) -> PyResult<Self> {
        let allocator = allocator.map(|allocator| Box::new(TorchAllocator(allocator)) as _);
        let kernels = kernels.map(|kernels| Arc::new(TorchKernels(kernels)) as _);
        let mut options = Options::default();
        options.device = anfora::Device::Cuda(0);
        let compiler = options.compiler_on(anfora_cuda::emulated(allocator, kernels)).map_err(error)?;
        Ok(Self { compiler, options, on_openmp: None, cuda: None })
    }

    /// The same device, whose programs keep their temporaries within this many bytes, and go without
    /// these optimisations.
    fn within(&self, memory_budget: Option<usize>, disable: Vec<String>) -> PyResult<Self> {
        let mut options = self.options.clone();
        // The JIT belongs to the processor, whose programs otherwise share their arena.
        let is_another = self.cuda.is_none() && disable.iter().any(|name| name == "jit");
        let on_openmp = self.on_openmp.clone().filter(|_| !is_another);
        (options.memory_budget, options.disable) = (memory_budget, disable);
        let compiler =
            if is_another { options.compiler() } else { options.compiler_on(self.compiler.device.clone()) };
        Ok(Self { compiler: compiler.map_err(error)?, options, on_openmp, cuda: self.cuda.clone() })
    }

    /// The same device, whose programs recompute values to bring their temporaries down toward this many bytes.
    fn recomputing(&self, bytes: usize) -> Self {
        let mut device = self.clone();
        device.compiler.plan.memory_target = Some(bytes);
        device
    }

    /// The same device, for programs that take turns with PyTorch's operators.
    fn interleaved(&self) -> Self {
        let mut device = self.clone();
        if let Some(cpu) = &self.on_openmp {
            device.compiler.device = cpu.clone();
        }
        device
    }

    /// The same device, for programs whose inputs at these positions seldom move.
    fn with_steady(&self, inputs: Vec<usize>) -> Self {
        let mut device = self.clone();
        device.compiler.steady.inputs = inputs;
        device
    }

    /// The same device, for programs whose sums travel among ranks.
    fn with_peers(&self) -> Self {
        Self { compiler: ProcessGroup::compiler(&self.compiler), ..self.clone() }
    }
}

impl TorchDevice {
    /// Queues the work of `run` on a `CUstream`. The CPU has none.
    ///
    /// # Safety
    /// It must be PyTorch's current stream, in whose order it uses and frees the tensors that programs borrow.
    pub unsafe fn on_stream(
        &self,
        handle: usize,
        run: impl FnOnce() -> Result<(), anfora::Error>,
    ) -> Result<(), anfora::Error> {
        let Some(cuda) = &self.cuda else { return run() };
        let cuda = cuda.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's promise.
        cuda.set_stream(unsafe { Stream::from_raw(handle).overlapping() })?;
        let result = run();
        // The stream may be destroyed before the device is next used.
        cuda.set_stream(Stream::default())?;
        result
    }

    /// # Safety
    /// The address must start `bytes` bytes on this device. They must stay allocated while the
    /// argument lives, and have no other user if the role writes them.
    pub unsafe fn argument<'a>(&self, address: usize, bytes: usize, role: Role) -> Argument<'a> {
        // SAFETY: the caller's promise. An empty tensor's address may be null, which no slice's may.
        unsafe {
            match role {
                _ if self.options.device != anfora::Device::Cpu => {
                    Argument::Device(DeviceSlice::new(address as u64, bytes))
                }
                _ if bytes == 0 => Argument::Write(&mut []),
                Role::Input | Role::Frozen => Argument::Read(std::slice::from_raw_parts(address as _, bytes)),
                Role::Output | Role::State => {
                    Argument::Write(std::slice::from_raw_parts_mut(address as _, bytes))
                }
            }
        }
    }
}
