//! A pool of workers that sleep between jobs, and the subpools that it can split into.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Instant;

use super::fork_join::{ForkJoin, Job, Padded, Tasks, spin_until, wait_until};
use super::sync::{AtomicBool, PATIENCE, fence, thread};

#[derive(Default)]
struct Worker {
    asleep: AtomicBool,
    thread: OnceLock<thread::Thread>,
}

pub struct ThreadPool {
    fork_join: ForkJoin,
    taken: Padded<AtomicBool>,
    /// Worker 0 is the caller.
    workers: Box<[Worker]>,
}

/// Some of the pool's threads, whose first takes tasks and shares out their parts among them.
pub struct Subpool {
    fork_join: ForkJoin,
    size: usize,
    /// Only a hint: the leader does the tasks of workers that leave early.
    is_led: Padded<AtomicBool>,
}

impl ThreadPool {
    pub(super) fn new(capacity: usize) -> Self {
        let workers = (0..capacity).map(|_| Worker::default()).collect();
        Self { fork_join: ForkJoin::new(capacity), taken: Padded::default(), workers }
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
            subpool.is_led.0.store(true, Relaxed);
            work(worker, subpool, tasks(worker / size));
            subpool.is_led.0.store(false, Relaxed);
        });
    }

    fn take(&self) -> bool {
        self.taken.0.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }

    fn lead_and_release(&self, workers: usize, job: Job) {
        self.fork_join.lead(workers, job, || {
            // With a worker's fence before it parks: either it sees the job, or this sees it asleep.
            fence(SeqCst);
            for worker in &self.workers[1..workers] {
                if worker.asleep.load(Relaxed) && worker.asleep.swap(false, Acquire) {
                    worker.thread.get().inspect(|thread| thread.unpark());
                }
            }
        });
        self.taken.0.store(false, Release);
    }

    /// Makes this thread a worker, for as long as it `goes_on`, which is asked between jobs.
    pub(super) fn serve(&self, worker: usize, goes_on: impl Fn() -> bool) {
        self.workers[worker].thread.get_or_init(thread::current);
        let mut epoch = 0;
        while goes_on() {
            epoch = self.next_epoch(worker, epoch);
            self.fork_join.join(worker, epoch);
        }
    }

    /// The same for a thread that is only borrowed. Nobody wakes it, so past its patience it takes one `nap` after another.
    pub(super) fn serve_until(&self, worker: usize, is_over: impl Fn() -> bool, nap: impl Fn()) {
        let (mut last, mut since) = (0, None);
        while !is_over() {
            if !spin_until(|| is_over() || self.fork_join.offer(worker, last).is_some()) {
                let is_patient = since.get_or_insert_with(Instant::now).elapsed() < PATIENCE;
                if is_patient { thread::yield_now() } else { nap() }
            } else if let Some(epoch) = self.fork_join.offer(worker, last) {
                self.fork_join.join(worker, epoch);
                (last, since) = (epoch, None);
            }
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
            // Swaps, as loom does not order a plain store against the leader's swap.
            asleep.swap(true, Release);
            fence(SeqCst);
            if !is_wanted() {
                thread::park();
            }
            asleep.swap(false, Relaxed);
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
            !may_come() && !self.is_led.0.load(Relaxed)
        });
    }
}
