//! The process's one thread pool. `tests/loom.rs` checks `threads` and `fork_join` under all interleavings.

mod fork_join;
mod openmp;
mod sync;
mod threads;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::float_mode::StandardMode;
use fork_join::AbortOnPanic;
pub use fork_join::{Tasks, wait_until};
pub use openmp::OpenMp;
pub use threads::{Subpool, ThreadPool};

pub const MAX_THREADS: usize = 256;

struct GlobalPool {
    process: u32,
    pool: ThreadPool,
    /// Workers below this index have a thread.
    spawned: AtomicUsize,
}

impl ThreadPool {
    /// The process's pool, with at least `threads` workers.
    ///
    /// A forked child has none of its parent's workers, so it gets a new pool. No lock is taken, since
    /// a fork could leave it held for ever.
    pub fn get(threads: usize) -> &'static Self {
        static CURRENT: AtomicPtr<GlobalPool> = AtomicPtr::new(std::ptr::null_mut());
        let process = std::process::id();
        loop {
            let current = CURRENT.load(Acquire);
            // SAFETY: a pool that has been published is never freed.
            if let Some(global) = unsafe { current.as_ref() }.filter(|global| global.process == process) {
                global.spawn_workers(threads);
                return &global.pool;
            }
            let new = GlobalPool { process, pool: Self::new(MAX_THREADS), spawned: AtomicUsize::new(1) };
            let new = Box::into_raw(Box::new(new));
            if CURRENT.compare_exchange(current, new, Release, Relaxed).is_err() {
                // SAFETY: `new` came from a box, and was not published.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

impl GlobalPool {
    fn spawn_workers(&'static self, threads: usize) {
        let next = |worker| (worker < threads).then_some(worker + 1);
        while let Ok(worker) = self.spawned.fetch_update(Relaxed, Relaxed, next) {
            // If the system refuses a thread, the others steal its tasks.
            let _ = std::thread::Builder::new().name(format!("anfora-{worker}")).spawn(move || {
                let (_mode, _bomb) = (StandardMode::new(), AbortOnPanic);
                crate::affinity::leave_the_callers_core();
                self.pool.serve(worker, || true);
            });
        }
    }
}
