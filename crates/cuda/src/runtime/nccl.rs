//! Collectives by NCCL, for ranks that no framework has connected.
//!
//! They run on a stream of their own, beside the rest of the step. The host waits for each, so that no later
//! graph is launched, and no weight written, if a rank has been lost.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anfora_core::DType;
use anfora_program::{CollectiveKind, Communicator, DeviceBucket, Rendezvous, RunError};
use cudarc::driver::sys::{self, CUevent, CUresult, CUstream};

use super::Result;
use super::gpu::{Gpu, check};
use super::library::{self, functions};

type Comm = *mut c_void;

#[repr(C)]
struct UniqueId([u8; 128]);

functions!(Functions {
    ncclGetUniqueId(*mut UniqueId);
    ncclCommInitRank(*mut Comm, c_int, UniqueId, c_int);
    ncclCommGetAsyncError(Comm, *mut c_int);
    ncclCommAbort(Comm);
    ncclAllReduce(u64, u64, usize, c_int, c_int, Comm, CUstream);
    ncclReduceScatter(u64, u64, usize, c_int, c_int, Comm, CUstream);
    ncclAllGather(u64, u64, usize, c_int, Comm, CUstream);
    ncclBroadcast(u64, u64, usize, c_int, c_int, Comm, CUstream);
    ncclGetLastError(Comm) -> *const c_char;
});

const SUM: c_int = 0;
const ACTION: &str = "reach the other ranks";
/// How long the host polls without a pause, before it takes the others to be busy.
const EAGER: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_micros(200);

pub struct Nccl {
    gpu: Arc<Gpu>,
    nccl: Functions,
    /// Null before it is made, and once it has been aborted.
    comm: Comm,
    stream: CUstream,
    /// An event after each collective that is unfinished.
    away: VecDeque<CUevent>,
    rank: usize,
    ranks: usize,
    time_limit: Duration,
}

// SAFETY: a communicator, a stream and an event may be used by any one thread at a time.
unsafe impl Send for Nccl {}

impl Nccl {
    pub fn connect(gpu: Arc<Gpu>, rendezvous: Rendezvous<'_>) -> Result<Self> {
        let Rendezvous { rank, ranks, time_limit, broadcast } = rendezvous;
        let nccl = Functions::load(library::open(library::NCCL, Some(gpu.major_version))?)?;
        let (_entered, mut id) = (gpu.context.enter()?, UniqueId([0; 128]));
        let mut this = Self {
            gpu,
            nccl,
            comm: null_mut(),
            stream: null_mut(),
            away: VecDeque::new(),
            rank,
            ranks,
            time_limit,
        };
        let (flags, mut urgent) = (sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32, 0);
        // SAFETY: each call writes only the variables that it is given.
        unsafe {
            // Without priority, a collective would wait until the backward pass had left the GPU idle.
            check(sys::cuCtxGetStreamPriorityRange(&mut 0, &mut urgent), ACTION)?;
            check(sys::cuStreamCreateWithPriority(&mut this.stream, flags, urgent), ACTION)?;
            if rank == 0 {
                this.check((this.nccl.ncclGetUniqueId)(&mut id))?;
            }
            broadcast(&mut id.0)?;
            let mut comm = null_mut();
            this.check((this.nccl.ncclCommInitRank)(&mut comm, ranks as c_int, id, rank as c_int))?;
            this.comm = comm;
        }
        Ok(this)
    }

    fn check(&self, status: c_int) -> Result {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it ignores its argument, and gives a string of the library's own.
        let why = unsafe { CStr::from_ptr((self.nccl.ncclGetLastError)(self.comm)) }.to_string_lossy();
        Err(RunError::Device(format!("NCCL could not {ACTION}: {} (error {status})", why.trim())))
    }

    fn queue(&mut self, kind: CollectiveKind, DeviceBucket { dtype, address, len }: DeviceBucket) -> Result {
        let code = match dtype {
            DType::I64 => 4,
            DType::F32 => 7,
            DType::F64 => 8,
            _ => return Err(RunError::Invalid(format!("a collective cannot take {dtype}"))),
        };
        let (Self { nccl, comm, stream, .. }, share, mut event) = (&*self, len / self.ranks, null_mut());
        let (comm, stream, own) = (*comm, *stream, address + (self.rank * share * dtype.size()) as u64);
        // SAFETY: the bucket lasts until it has been awaited, and these are NCCL's forms for working in place.
        unsafe {
            check(sys::cuStreamWaitEvent(stream, self.gpu.last_launch(), 0), ACTION)?;
            self.check(match kind {
                CollectiveKind::AllReduce => {
                    (nccl.ncclAllReduce)(address, address, len, code, SUM, comm, stream)
                }
                CollectiveKind::ReduceScatter => {
                    (nccl.ncclReduceScatter)(address, own, share, code, SUM, comm, stream)
                }
                CollectiveKind::AllGather => (nccl.ncclAllGather)(own, address, share, code, comm, stream),
                CollectiveKind::Broadcast => {
                    (nccl.ncclBroadcast)(address, address, len, code, 0, comm, stream)
                }
            })?;
            check(
                sys::cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32),
                ACTION,
            )?;
            self.away.push_back(event);
            check(sys::cuEventRecord(event, stream), ACTION)
        }
    }

    fn poll(&mut self) -> Result {
        let event =
            *self.away.front().ok_or_else(|| RunError::Invalid("no collective was started".into()))?;
        let start = Instant::now();
        loop {
            let mut fault = 0;
            // SAFETY: the event and the communicator are live, and the second call writes one status.
            let status = unsafe {
                let status = sys::cuEventQuery(event);
                self.check((self.nccl.ncclCommGetAsyncError)(self.comm, &mut fault))?;
                status
            };
            self.check(fault)?;
            if status != CUresult::CUDA_ERROR_NOT_READY {
                check(status, ACTION)?;
                self.away.pop_front();
                // SAFETY: nothing else has the event.
                return check(unsafe { sys::cuEventDestroy_v2(event) }, ACTION);
            }
            if start.elapsed() > self.time_limit {
                let seconds = self.time_limit.as_secs_f64();
                return Err(RunError::Peers(format!("some rank has not answered in {seconds} s")));
            }
            std::thread::sleep(if start.elapsed() > EAGER { PAUSE } else { Duration::ZERO });
        }
    }

    /// After a failure, NCCL's kernels must not wait for a lost rank, or go on writing to the buckets.
    fn or_abort(&mut self, call: impl FnOnce(&mut Self) -> Result) -> Result {
        if self.comm.is_null() {
            return Err(RunError::Peers("the ranks are no longer connected".into()));
        }
        let _entered = self.gpu.context.enter()?;
        call(self).inspect_err(|_| self.abort())
    }

    fn abort(&mut self) {
        let comm = std::mem::replace(&mut self.comm, null_mut());
        // SAFETY: these are all this value's own, and the communicator is not used again.
        unsafe {
            if !comm.is_null() {
                (self.nccl.ncclCommAbort)(comm);
                sys::cuStreamSynchronize(self.stream);
            }
            self.away.drain(..).for_each(|event| _ = sys::cuEventDestroy_v2(event));
        }
    }
}

impl Communicator for Nccl {
    fn start(&mut self, kind: CollectiveKind, bucket: DeviceBucket) -> Result {
        self.or_abort(|this| this.queue(kind, bucket))
    }

    fn wait(&mut self) -> Result {
        self.or_abort(Self::poll)
    }
}

impl Drop for Nccl {
    /// `ncclCommDestroy` would wait for the other ranks of this machine, which may be gone.
    fn drop(&mut self) {
        let _entered = self.gpu.context.enter();
        self.abort();
        if !self.stream.is_null() {
            // SAFETY: `connect` made it, and this is its only owner.
            unsafe { sys::cuStreamDestroy_v2(self.stream) };
        }
    }
}
