//! The real device, through the CUDA driver.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use anfora_program::{Communicator, Rendezvous, RunError};
use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::blas::Blas;
use super::dnn::Dnn;
use super::graph::CudaGraph;
use super::modules::{Function, Modules};
use super::nccl::Nccl;
use super::{Driver, GraphNode, KernelCompiler, Residence, Result, lock};
use crate::lower::{AMPERE, DeviceWork, Limits, Tuning};
use crate::source::KernelSource;

const START: &str = "start a step";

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
    /// The stream must belong to the GPU's primary context, and stay live for as long as it is
    /// the device's stream.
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

pub struct Gpu {
    pub(super) context: Arc<PrimaryContext>,
    /// The stream for the next launch, and that of the last.
    streams: Mutex<(Stream, usize)>,
    /// It follows the last launch, whose stream may be gone by the time that anything waits for it.
    last_launch: usize,
    /// For copies, which are made between runs.
    own_stream: usize,
    /// The newest major version of CUDA that the driver runs.
    pub(super) major_version: u32,
    /// With TF32 wherever the GPU has it.
    pub limits: Limits,
    can_launch_early: bool,
    modules: Modules,
    /// Opened by the first program that needs it, because that takes a while.
    blas: Mutex<Option<Blas>>,
    dnn: Mutex<Option<Dnn>>,
}

impl Gpu {
    /// Its kernels use no instructions later than those of the compute capability `latest`.
    pub fn open(ordinal: usize, stream: Stream, latest: u32) -> Result<Self> {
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
        let compiler = KernelCompiler::new(capability, latest, Some(major_version))?;
        let (dnn, is_ampere) = (Dnn::open(major_version, capability).ok(), compiler.capability >= AMPERE);
        let limits = Limits {
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1) as usize,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
            is_ampere,
            has_cudnn: dnn.is_some(),
            cudnn_attends: dnn.as_ref().map_or([false; 2], Dnn::attends),
            is_hopper: compiler.is_hopper(),
            tf32: is_ampere,
            conv_tf32: is_ampere,
            tuning: Tuning::default(),
        };
        let (_entered, mut event, mut own_stream) = (context.enter()?, null_mut(), null_mut());
        // SAFETY: each writes one handle.
        unsafe {
            check(
                sys::cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32),
                "open the GPU",
            )?;
            check(
                sys::cuStreamCreate(&mut own_stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32),
                "open the GPU",
            )?;
        }
        Ok(Self {
            streams: Mutex::new((stream, stream.handle)),
            last_launch: event as usize,
            own_stream: own_stream as usize,
            major_version,
            limits,
            can_launch_early: compiler.capability >= 90 && version >= 12030,
            modules: Modules::new(context.clone(), compiler),
            blas: Mutex::default(),
            dnn: Mutex::new(dnn),
            context: context.clone(),
        })
    }

    pub fn set_stream(&self, stream: Stream) -> Result {
        // The legacy stream cannot be captured.
        if stream.handle != 0 {
            let (_entered, idle) =
                (self.context.enter()?, sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
            let mut status = idle;
            // SAFETY: the stream is live, as its lender has promised, and the call writes one status.
            check(unsafe { sys::cuStreamIsCapturing(stream.raw(), &mut status) }, "use a stream")?;
            if status != idle {
                return Err(RunError::Device(
                    "a step is a CUDA graph already, and cannot be captured in another".into(),
                ));
            }
        }
        lock(&self.streams).0 = stream;
        Ok(())
    }

    pub(super) fn last_launch(&self) -> sys::CUevent {
        self.last_launch as sys::CUevent
    }

    fn opened<'b>(&self, blas: &'b mut Option<Blas>) -> Result<&'b mut Blas> {
        Ok(match blas {
            Some(blas) => blas,
            none => none.insert(Blas::open(self.major_version)?),
        })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        lock(&self.blas).take();
        lock(&self.dnn).take();
        // SAFETY: `open` made both, and this is their only owner.
        unsafe {
            sys::cuEventDestroy_v2(self.last_launch());
            sys::cuStreamDestroy_v2(self.own_stream as sys::CUstream);
        }
    }
}

impl Driver for Gpu {
    type Function = Arc<Function>;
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
        // SAFETY: the caller's promise.
        unsafe {
            match residence {
                Residence::Device => sys::cuMemFree_v2(address),
                Residence::Pinned => sys::cuMemFreeHost(address as *mut c_void),
            }
        };
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result {
        self.finish()?;
        let (_entered, stream) = (self.context.enter()?, self.own_stream as sys::CUstream);
        // SAFETY: the caller's promise, which holds until the wait is over.
        unsafe {
            if bytes > 0 {
                check(sys::cuMemcpyAsync(to, from, bytes, stream), "copy memory")?;
            }
            check(sys::cuStreamSynchronize(stream), "copy memory")
        }
    }

    fn compile(&self, sources: &[KernelSource]) -> Result<Vec<Arc<Function>>> {
        self.modules.functions(sources)
    }

    fn prepare(&self, work: &DeviceWork) -> Result<usize> {
        let _entered = self.context.enter()?;
        match work {
            DeviceWork::Kernel { .. } | DeviceWork::Pipeline { .. } => Ok(0),
            // Most operands will be as well aligned as this.
            DeviceWork::Gemm(gemm) => self
                .opened(&mut lock(&self.blas))?
                .prepare(*gemm, &[256; 5][..4 + usize::from(gemm.has_bias)])
                .map(|()| 0),
            DeviceWork::Dnn(call) => lock(&self.dnn).as_mut().map_or(Ok(0), |dnn| dnn.prepare(call)),
        }
    }

    fn record(
        &self,
        nodes: &[GraphNode],
        functions: &[Arc<Function>],
        early_launch: bool,
    ) -> Result<CudaGraph> {
        let _entered = self.context.enter()?;
        let (mut blas, dnn) = (lock(&self.blas), lock(&self.dnn));
        for node in nodes {
            if let DeviceWork::Gemm(gemm) = node.work {
                self.opened(&mut blas)?.prepare(gemm, &node.pointers)?;
            }
        }
        let (libraries, early_launch) =
            ((blas.as_ref(), dnn.as_ref()), early_launch && self.can_launch_early);
        CudaGraph::record(&self.context, nodes, functions, libraries, early_launch)
    }

    unsafe fn launch(&self, graph: &CudaGraph) -> Result {
        // SAFETY: the caller's promise, and the stream is live, as its lender has promised.
        self.queue(|stream| check(unsafe { sys::cuGraphLaunch(graph.raw(), stream as sys::CUstream) }, START))
    }

    fn queue(&self, work: impl FnOnce(usize) -> Result) -> Result {
        let (_entered, mut streams) = (self.context.enter()?, lock(&self.streams));
        let (stream, last) = *streams;
        if stream.handle != last {
            // SAFETY: the stream is live, as its lender has promised, and the event lives as long as this value.
            check(unsafe { sys::cuStreamWaitEvent(stream.raw(), self.last_launch(), 0) }, START)?;
        }
        streams.1 = stream.handle;
        // Work that fails may have queued a part.
        let outcome = work(stream.handle);
        // SAFETY: likewise.
        outcome.and(check(unsafe { sys::cuEventRecord(self.last_launch(), stream.raw()) }, START))
    }

    fn finish(&self) -> Result {
        let _entered = self.context.enter()?;
        // SAFETY: the event lives as long as this value.
        check(unsafe { sys::cuEventSynchronize(self.last_launch()) }, "finish its work")
    }

    fn is_finished(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the event lives as long as this value.
        match unsafe { sys::cuEventQuery(self.last_launch()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check(status, "finish its work").map(|()| true),
        }
    }

    fn may_overlap(&self) -> bool {
        lock(&self.streams).0.overlaps
    }

    fn connect(self: Arc<Self>, rendezvous: Rendezvous<'_>) -> Result<Box<dyn Communicator + Send>> {
        Ok(Box::new(Nccl::connect(self, rendezvous)?))
    }
}
