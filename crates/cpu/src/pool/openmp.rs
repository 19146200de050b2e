//! Runs on the threads of the OpenMP that the process has loaded, as PyTorch does.
//!
//! Those spin for milliseconds after each of its operators, and would meanwhile take the cores of our own workers.

use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use super::fork_join::AbortOnPanic;
use super::{MAX_THREADS, ThreadPool};
use crate::float_mode::StandardMode;

/// `GOMP_parallel`, which GNU's, LLVM's and Intel's libraries all have. The numbers are the threads, and flags.
type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// How long a thread sleeps at a time, once a step has had no work for it for a while.
const NAP: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, Debug)]
pub struct OpenMp {
    parallel: Parallel,
    process: u32,
}

/// What the threads of one parallel region share.
struct Region<'a> {
    pool: &'static ThreadPool,
    caller: std::thread::ThreadId,
    lead: Mutex<&'a mut (dyn FnMut() + 'a)>,
    arrived: AtomicUsize,
    is_over: AtomicBool,
}

impl OpenMp {
    /// `None` without one, and in a forked child, where GNU's would wait for its parent's threads.
    pub fn find() -> Option<Self> {
        const FORKED_WITHOUT_EXEC: u64 = 0x40;
        let status = std::fs::read_to_string("/proc/self/stat").ok()?;
        let flags: u64 = status.rsplit(')').next()?.split_whitespace().nth(6)?.parse().ok()?;
        let address =
            crate::affinity::openmp_symbol(c"GOMP_parallel").filter(|_| flags & FORKED_WITHOUT_EXEC == 0)?;
        // SAFETY: that is the function's signature in all three libraries.
        let parallel = unsafe { std::mem::transmute::<*mut c_void, Parallel>(address) };
        Some(Self { parallel, process: std::process::id() })
    }

    /// Calls `run` on this thread, with a pool whose workers are the others of a parallel region. `None`, without a
    /// call, if the process has forked since or another thread has that pool.
    pub fn with_pool<T>(self, threads: usize, run: impl FnOnce(&'static ThreadPool) -> T) -> Option<T> {
        static POOL: OnceLock<ThreadPool> = OnceLock::new();
        static USER: Mutex<()> = Mutex::new(());
        let user = (self.process == std::process::id()).then(|| USER.try_lock().ok())??;
        let (pool, mut run, mut outcome) =
            (POOL.get_or_init(|| ThreadPool::new(MAX_THREADS)), Some(run), None);
        let mut lead = || outcome = run.take().map(|run| catch_unwind(AssertUnwindSafe(|| run(pool))));
        let (caller, arrived, is_over) =
            (std::thread::current().id(), AtomicUsize::new(1), AtomicBool::new(false));
        let region = Region { pool, caller, lead: Mutex::new(&mut lead), arrived, is_over };
        // SAFETY: it returns once every thread has left `take_part`, which takes a `Region`.
        unsafe { (self.parallel)(take_part, (&raw const region).cast_mut().cast(), threads as c_uint, 0) };
        drop(user);
        outcome.map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

extern "C" fn take_part(region: *mut c_void) {
    // SAFETY: it outlives the parallel region. Only the caller's own thread touches `lead`.
    let region = unsafe { &*region.cast::<Region<'_>>() };
    if std::thread::current().id() == region.caller {
        region.lead.lock().into_iter().for_each(|mut lead| lead());
        return region.is_over.store(true, Relaxed);
    }
    let (_mode, bomb) = (StandardMode::new(), AbortOnPanic);
    let worker = region.arrived.fetch_add(1, Relaxed);
    region.pool.serve_until(worker, || region.is_over.load(Relaxed), || std::thread::sleep(NAP));
    std::mem::forget(bomb);
}
