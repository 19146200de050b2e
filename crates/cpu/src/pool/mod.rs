//! The process's one pool of threads, and the subpools that it can split into.

mod fork_join;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::float_mode::StandardMode;
pub use fork_join::Tasks;
use fork_join::{AbortOnPanic, ForkJoin, Job, Padded, spin_until, wait_until};

pub const MAX_THREADS: usize = 256;

/// How long a worker waits for a job before it sleeps. Waking it costs about 30 µs, and the gaps
/// inside a training loop are shorter than this.
const PATIENCE: Duration = Duration::from_micros(1500);

#[derive(Default)]
struct Worker {
    asleep: AtomicBool,
    thread: OnceLock<Thread>,
}

pub struct ThreadPool {
    process: u32,
    fork_join: ForkJoin,
    taken: Padded<AtomicBool>,
    /// Workers below this index have a thread. Worker 0 is the caller.
    spawned: AtomicUsize,
    workers: Box<[Worker]>,
}

/// Some of the pool's threads, whose first takes tasks and shares out their parts among them.
pub struct Subpool {
    fork_join: ForkJoin,
    size: usize,
    is_led: Padded<AtomicBool>,
}

impl ThreadPool {
    /// The pool, with at least `threads` workers.
    ///
    /// A forked child has none of its parent's workers, so it gets a new pool. No lock is taken, since
    /// a fork could leave it held for ever.
    pub fn get(threads: usize) -> &'static Self {
        static CURRENT: AtomicPtr<ThreadPool> = AtomicPtr::new(std::ptr::null_mut());
        let process = std::process::id();
        loop {
            let current = CURRENT.load(Acquire);
            // SAFETY: a pool that has been published is never freed.
            if let Some(pool) = unsafe { current.as_ref() }.filter(|pool| pool.process == process) {
                pool.spawn_workers(threads);
                return pool;
            }
            let new = Box::into_raw(Box::new(Self::new(process)));
            if CURRENT.compare_exchange(current, new, Release, Relaxed).is_err() {
                // SAFETY: `new` came from a box, and was not published.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    fn new(process: u32) -> Self {
        let workers = (0..MAX_THREADS).map(|_| Worker::default()).collect();
        Self {
            process,
            fork_join: ForkJoin::new(MAX_THREADS),
            taken: Padded::default(),
            spawned: AtomicUsize::new(1),
            workers,
        }
    }

    fn spawn_workers(&'static self, threads: usize) {
        while let Ok(worker) =
            self.spawned.fetch_update(Relaxed, Relaxed, |worker| (worker < threads).then_some(worker + 1))
        {
            // If the system refuses a thread, the others steal its tasks.
            let _ = thread::Builder::new().name(format!("anfora-{worker}")).spawn(move || self.serve(worker));
        }
    }

    /// Runs the tasks `0..count` on up to `threads` threads, each of which calls `work` once with its
    /// worker index. If another thread has the pool, the caller does them all.
    pub fn run(&self, threads: usize, count: usize, work: impl Fn(usize, Tasks) + Sync) {
        let workers = threads.min(count);
        if workers <= 1 || !self.take() {
            return work(0, Tasks::all(count));
        }
        let tasks = self.fork_join.deal(count, workers);
        self.lead_and_release(workers, &move |worker| work(worker, tasks(worker)));
    }

    /// The same, but only the first thread of each subpool calls `work`. The subpools have one size.
    pub fn run_in_subpools(
        &self,
        subpools: &[Subpool],
        count: usize,
        work: impl Fn(usize, &Subpool, Tasks) + Sync,
    ) {
        if !self.take() {
            return work(0, &subpools[0], Tasks::all(count));
        }
        let (tasks, size) = (self.fork_join.deal(count, subpools.len()), subpools[0].size);
        self.lead_and_release(subpools.len() * size, &|worker| {
            let subpool = &subpools[worker / size];
            if worker % size > 0 {
                return subpool.follow(worker % size, || self.fork_join.has_open_job());
            }
            subpool.is_led.0.store(true, SeqCst);
            work(worker, subpool, tasks(worker / size));
            subpool.is_led.0.store(false, SeqCst);
        });
    }

    fn take(&self) -> bool {
        !self.taken.0.swap(true, Acquire)
    }

    fn lead_and_release(&self, workers: usize, job: Job) {
        self.fork_join.lead(workers, job, || {
            for worker in &self.workers[1..workers] {
                if worker.asleep.load(SeqCst) && worker.asleep.swap(false, SeqCst) {
                    worker.thread.get().inspect(|thread| thread.unpark());
                }
            }
        });
        self.taken.0.store(false, Release);
    }

    fn serve(&self, worker: usize) {
        let (_mode, _bomb) = (StandardMode::new(), AbortOnPanic);
        crate::affinity::leave_the_callers_core();
        self.workers[worker].thread.get_or_init(thread::current);
        let mut epoch = 0;
        loop {
            epoch = self.next_epoch(worker, epoch);
            self.fork_join.join(worker, epoch);
        }
    }

    /// Waits for a job, other than `last`, that is open to this worker.
    fn next_epoch(&self, worker: usize, last: u64) -> u64 {
        let mut epoch = last;
        let mut is_wanted = || self.fork_join.offer(worker, last).inspect(|&new| epoch = new).is_some();
        let (asleep, mut since) = (&self.workers[worker].asleep, None);
        while !spin_until(&mut is_wanted) {
            if since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                thread::yield_now();
                continue;
            }
            asleep.store(true, SeqCst);
            if !is_wanted() {
                thread::park();
            }
            asleep.store(false, SeqCst);
            since = None;
        }
        epoch
    }
}

impl Subpool {
    pub fn new(size: usize) -> Self {
        Self { fork_join: ForkJoin::new(size), size, is_led: Padded::default() }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Like [`ThreadPool::run`], for the subpool's first thread. Worker indices count from its own.
    pub fn run(&self, count: usize, work: impl Fn(usize, Tasks) + Sync) {
        let workers = self.size.min(count);
        if workers <= 1 {
            return work(0, Tasks::all(count));
        }
        let tasks = self.fork_join.deal(count, workers);
        self.fork_join.lead(workers, &move |worker| work(worker, tasks(worker)), || {});
    }

    /// Joins the leader's jobs until it has finished, or if it has not come, for as long as it `may_come`.
    fn follow(&self, worker: usize, may_come: impl Fn() -> bool) {
        let mut last = 0;
        wait_until(|| {
            if let Some(epoch) = self.fork_join.offer(worker, last) {
                self.fork_join.join(worker, epoch);
                last = epoch;
            }
            !may_come() && !self.is_led.0.load(SeqCst)
        });
    }
}
