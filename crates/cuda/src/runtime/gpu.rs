//! The real device, through the CUDA driver.

use std::ffi::{CString, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anfora_program::RunError;
use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use rustc_hash::FxHashMap;

use super::blas::Blas;
use super::cache::Cache;
use super::graph::CudaGraph;
use super::{Driver, GraphNode, KernelCompiler, Residence, Result, in_parallel};
use crate::lower::DeviceWork;
use crate::source::{self, KernelSource};

/// The compute capability from which on tensor cores multiply in TF32.
pub const FIRST_WITH_TF32: u32 = 80;

/// A CUDA stream. The default is the legacy default stream, which is also PyTorch's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream {
    handle: usize,
    overlaps: bool,
}

impl Stream {
    /// Borrows a `CUstream`, such as PyTorch's `current_stream().cuda_stream`.
    ///
    /// # Safety
    /// The stream must belong to the GPU's primary context, and outlive its use by the device and by
    /// all that the device has made.
    pub unsafe fn from_raw(handle: usize) -> Self {
        Self { handle, overlaps: false }
    }

    /// Lets a run return as soon as its checks have passed and its outputs are written. The rest of
    /// the step, typically the backward pass and the update, then overlaps with the caller's work.
    ///
    /// # Safety
    /// After a run, the frozen and state memory that it borrowed may be used or freed only in this stream's
    /// order. PyTorch's tensors on this stream and the device's own storage are.
    pub unsafe fn overlapping(self) -> Self {
        Self { overlaps: true, ..self }
    }

    fn raw(self) -> sys::CUstream {
        self.handle as sys::CUstream
    }
}

pub fn check(status: CUresult, action: &str) -> Result {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let error = DriverError(status);
    let reason = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
    Err(RunError::Device(format!("CUDA could not {action}: {reason} (error {})", status as u32)))
}

/// A hold on a GPU's primary context.
pub struct PrimaryContext {
    device: sys::CUdevice,
    handle: usize,
}

/// Keeps a context current on this thread, and then restores the one that was.
pub struct Entered(std::marker::PhantomData<*const ()>);

impl PrimaryContext {
    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is retained.
        check(unsafe { sys::cuCtxPushCurrent_v2(self.handle as sys::CUcontext) }, "use the GPU")?;
        Ok(Entered(std::marker::PhantomData))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: undoes the push that `enter` made on this thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        // SAFETY: undoes the retain that `Gpu::open` made.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// A loaded kernel, with the module that holds it.
#[derive(Clone, Copy)]
pub struct Function {
    module: usize,
    pub handle: usize,
    pub threads: u32,
    pub shared_bytes: u32,
    pub pointers: usize,
}

pub struct Gpu {
    context: Arc<PrimaryContext>,
    stream: Mutex<Stream>,
    /// The newest major version of CUDA that the driver runs.
    major_version: u32,
    shared_bytes: usize,
    pub multiprocessors: usize,
    pub has_tf32: bool,
    can_launch_early: bool,
    compiler: KernelCompiler,
    cache: Cache,
    functions: Mutex<FxHashMap<KernelSource, Function>>,
    /// Opened by the first program that needs it, because that takes a while.
    blas: Mutex<Option<Blas>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    pub fn open(ordinal: usize, stream: Stream) -> Result<Self> {
        let refuse = |reason: String| Err(RunError::Device(format!("no CUDA device can be used: {reason}")));
        let (mut version, mut count, mut device, mut handle) = (0, 0, 0, null_mut());
        // SAFETY: each call writes only the variable that it is given. cudarc panics on a missing
        // library or function, which the first two tests rule out.
        unsafe {
            if !sys::is_culib_present() {
                return refuse("the NVIDIA driver (libcuda.so.1) was not found".into());
            }
            check(sys::cuDriverGetVersion(&mut version), "start")?;
            if version < 12000 {
                return refuse(format!(
                    "the driver supports CUDA {}, and 12 or later is needed",
                    version / 1000
                ));
            }
            check(sys::cuInit(0), "start")?;
            check(sys::cuDeviceGetCount(&mut count), "count the GPUs")?;
            if ordinal >= count as usize {
                return refuse(format!("GPU {ordinal} was asked for, but the number of GPUs is {count}"));
            }
            check(sys::cuDeviceGet(&mut device, ordinal as c_int), "find the GPU")?;
            check(sys::cuDevicePrimaryCtxRetain(&mut handle, device), "open the GPU")?;
        }
        let context = Arc::new(PrimaryContext { device, handle: handle as usize });
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            check(unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) }, "describe the GPU")?;
            Ok(value as u32)
        };
        let capability = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if capability < 75 {
            return refuse(format!("the GPU is sm_{capability}, and sm_75 or later is needed"));
        }
        let major_version = version as u32 / 1000;
        Ok(Self {
            context,
            stream: Mutex::new(stream),
            major_version,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1) as usize,
            has_tf32: capability >= FIRST_WITH_TF32,
            can_launch_early: capability >= 90 && version >= 12030,
            compiler: KernelCompiler::new(capability, Some(major_version))?,
            cache: Cache::for_user(),
            functions: Mutex::default(),
            blas: Mutex::default(),
        })
    }

    pub fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }

    pub fn set_stream(&self, stream: Stream) -> Result {
        if self.stream() != stream.raw() {
            self.finish()?;
        }
        *lock(&self.stream) = stream;
        Ok(())
    }

    fn stream(&self) -> sys::CUstream {
        lock(&self.stream).raw()
    }

    fn load(&self, source: &KernelSource, image: &[u8]) -> Result<Function> {
        let _entered = self.context.enter()?;
        let mut functions = lock(&self.functions);
        if let Some(&function) = functions.get(source) {
            return Ok(function);
        }
        let name = CString::new(source.name()).unwrap_or_default();
        let (mut module, mut handle, shared_bytes) = (null_mut(), null_mut(), source.shared_bytes as u32);
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the image is NVRTC's, and it has passed its checksum if it came from the cache.
        unsafe {
            check(sys::cuModuleLoadData(&mut module, image.as_ptr().cast()), "load a kernel")?;
            check(sys::cuModuleGetFunction(&mut handle, module, name.as_ptr()), "find a kernel")?;
            check(
                sys::cuFuncSetAttribute(handle, limit, shared_bytes as c_int),
                "give a kernel its shared memory",
            )?;
        }
        let (module, handle, threads) = (module as usize, handle as usize, source.threads as u32);
        let pointers = source.pointers * source.copies;
        Ok(*functions.entry(source.clone()).or_insert(Function {
            module,
            handle,
            threads,
            shared_bytes,
            pointers,
        }))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        lock(&self.blas).take();
        for function in lock(&self.functions).values() {
            // SAFETY: whatever could launch the function held this driver, and has waited and gone.
            unsafe { sys::cuModuleUnload(function.module as sys::CUmodule) };
        }
    }
}

impl Driver for Gpu {
    type Function = Function;
    type Graph = CudaGraph;

    fn allocate(&self, bytes: usize, residence: Residence) -> Result<u64> {
        let _entered = self.context.enter()?;
        let (mut address, mut host) = (0, null_mut());
        // SAFETY: each writes one address. With unified addressing, the device's is the host's.
        let status = unsafe {
            match residence {
                Residence::Device => sys::cuMemAlloc_v2(&mut address, bytes),
                Residence::Pinned => sys::cuMemHostAlloc(&mut host, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP),
            }
        };
        if matches!(status, CUresult::CUDA_ERROR_OUT_OF_MEMORY | CUresult::CUDA_ERROR_INVALID_VALUE) {
            return Err(RunError::OutOfMemory { bytes });
        }
        check(status, "allocate memory").map(|()| address | host as u64)
    }

    unsafe fn free(&self, address: u64, residence: Residence) {
        let _entered = self.context.enter();
        self.finish().ok();
        // SAFETY: the caller's promise.
        unsafe {
            match residence {
                Residence::Device => sys::cuMemFree_v2(address),
                Residence::Pinned => sys::cuMemFreeHost(address as *mut c_void),
            }
        };
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result {
        let _entered = self.context.enter()?;
        if bytes > 0 {
            // SAFETY: the caller's promise, which holds until the wait below is over.
            check(unsafe { sys::cuMemcpyAsync(to, from, bytes, self.stream()) }, "copy memory")?;
        }
        self.finish()
    }

    fn compile(&self, sources: &[KernelSource]) -> Result<Vec<Function>> {
        in_parallel(sources, |source| {
            if let Some(&function) = lock(&self.functions).get(source) {
                return Ok(function);
            }
            let text = source::unit(&[source]);
            let key = format!("// {}\n{text}", self.compiler.identity);
            self.load(source, &self.cache.get_or_make(&key, || self.compiler.compile(&text))?)
        })
    }

    fn record(&self, nodes: &[GraphNode], functions: &[Function], early_launch: bool) -> Result<CudaGraph> {
        let _entered = self.context.enter()?;
        let mut blas = lock(&self.blas);
        for node in nodes {
            if let DeviceWork::Gemm(gemm) = node.work {
                let blas = match &mut *blas {
                    Some(blas) => blas,
                    none => none.insert(Blas::open(self.major_version)?),
                };
                blas.prepare(gemm, &node.pointers)?;
            }
        }
        CudaGraph::record(
            &self.context,
            nodes,
            functions,
            blas.as_ref(),
            early_launch && self.can_launch_early,
        )
    }

    unsafe fn launch(&self, graph: &CudaGraph) -> Result {
        let _entered = self.context.enter()?;
        // SAFETY: the caller's promise.
        check(unsafe { sys::cuGraphLaunch(graph.raw(), self.stream()) }, "start a step")
    }

    fn finish(&self) -> Result {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is live, as its lender has promised.
        check(unsafe { sys::cuStreamSynchronize(self.stream()) }, "finish its work")
    }

    fn is_finished(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is live, as its lender has promised.
        match unsafe { sys::cuStreamQuery(self.stream()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check(status, "finish its work").map(|()| true),
        }
    }

    fn may_overlap(&self) -> bool {
        lock(&self.stream).overlaps
    }
}
