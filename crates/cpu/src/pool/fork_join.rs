//! Fork and join: a leader opens one job at a time to the workers, and waits for those that joined it.
//!
//! The leader works too, and never waits for a worker that has not started: one that is asleep or has lost
//! its core costs only its share of the speed.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::{AtomicPtr, AtomicU64, AtomicUsize, SPINS, fence, thread};

/// Called once by each thread that takes part, with its worker index. The leader's is 0.
pub type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Keeps a value off its neighbours' cache lines, and off the lines prefetched with them.
#[derive(Default)]
#[repr(align(128))]
pub struct Padded<T>(pub T);

/// What the leader announces.
#[derive(Default)]
struct Notice {
    /// A serial number above [`WORKER_BITS`], and below them how many workers the open job has, or zero.
    epoch: AtomicU64,
    /// Valid for a worker that has counted itself as working and then seen the epoch unchanged.
    job: AtomicPtr<Job<'static>>,
}

const WORKER_BITS: u64 = 0xffff;

pub struct ForkJoin {
    notice: Padded<Notice>,
    working: Padded<AtomicUsize>,
    /// For each worker, the next task of its range.
    next: Box<[Padded<AtomicUsize>]>,
}

impl ForkJoin {
    pub fn new(workers: usize) -> Self {
        let (notice, working) = Default::default();
        Self { notice, working, next: (0..workers).map(|_| Padded::default()).collect() }
    }

    /// Divides the tasks `0..count` into a range for each of `takers`, and gives each one's tasks.
    pub fn deal<'t>(&'t self, count: usize, takers: usize) -> impl Fn(usize) -> Tasks<'t> + Sync {
        let next = &self.next[..takers];
        next.iter().enumerate().for_each(|(at, next)| next.0.store(share(count, takers, at), Relaxed));
        move |worker| Tasks { alone: 0..0, next, count, worker, visited: 0 }
    }

    /// Opens a job to so many workers, calls `wake`, and does the job. Only one thread at a time may lead.
    pub fn lead(&self, workers: usize, job: Job, wake: impl FnOnce()) {
        let (notice, bomb) = (&self.notice.0, AbortOnPanic);
        let closed = notice.epoch.load(Relaxed) + WORKER_BITS + 1;
        notice.job.store((&raw const job).cast_mut().cast(), Relaxed);
        notice.epoch.store(closed + workers as u64, Release);
        wake();
        job(0);
        notice.epoch.store(closed, Relaxed);
        // With the fence in `join`: either a late worker sees the job closed, or this sees it working.
        fence(SeqCst);
        wait_until(|| self.working.0.load(Acquire) == 0);
        std::mem::forget(bomb);
    }

    pub fn has_open_job(&self) -> bool {
        self.notice.0.epoch.load(Relaxed) & WORKER_BITS != 0
    }

    /// The epoch of an open job, other than `last`, that is open to this worker.
    pub fn offer(&self, worker: usize, last: u64) -> Option<u64> {
        let epoch = self.notice.0.epoch.load(Relaxed);
        (epoch != last && (worker as u64) < epoch & WORKER_BITS).then_some(epoch)
    }

    /// Takes part in a job, unless it has closed since it was offered.
    pub fn join(&self, worker: usize, epoch: u64) {
        let notice = &self.notice.0;
        self.working.0.fetch_add(1, Relaxed);
        fence(SeqCst);
        if notice.epoch.load(Acquire) == epoch {
            // SAFETY: the job is still open, and its leader does not return before `working` is zero.
            let job = unsafe { *notice.job.load(Relaxed) };
            job(worker);
        }
        self.working.0.fetch_sub(1, Release);
    }
}

/// Whether `condition` comes true within a few microseconds.
pub fn spin_until(mut condition: impl FnMut() -> bool) -> bool {
    (0..SPINS).any(|_| {
        condition() || {
            std::hint::spin_loop();
            false
        }
    })
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    while !spin_until(&mut condition) {
        thread::yield_now();
    }
}

/// The first task of a worker's range.
fn share(count: usize, takers: usize, worker: usize) -> usize {
    worker * (count / takers) + worker.min(count % takers)
}

/// Unwinding out of a job would free memory that other threads still use, or leave tasks undone.
pub struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// The tasks that one thread gets: its own range in order, then what is left of the others'. From
/// step to step, a thread so meets the same rows and finds them in its own cache.
pub struct Tasks<'a> {
    alone: Range<usize>,
    next: &'a [Padded<AtomicUsize>],
    count: usize,
    worker: usize,
    visited: usize,
}

impl Tasks<'_> {
    pub fn all(count: usize) -> Self {
        Self { alone: 0..count, next: &[], count, worker: 0, visited: 0 }
    }

    /// Takes neighbouring tasks together: at most as many as `most` allows from the first of them, and half
    /// of what is left of their range, so that threads still finish together.
    pub fn next_run(&mut self, most: impl Fn(usize) -> usize) -> Option<Range<usize>> {
        let takers = self.next.len();
        while self.visited < takers {
            let worker = (self.worker + self.visited) % takers;
            let end = share(self.count, takers, worker + 1);
            let end_of_run = |first: usize| first + most(first).min((end - first).div_ceil(2));
            let take = |first: usize| (first < end).then(|| end_of_run(first));
            if let Ok(first) = self.next[worker].0.fetch_update(Relaxed, Relaxed, take) {
                return Some(first..end_of_run(first));
            }
            self.visited += 1;
        }
        let first = self.alone.next()?;
        self.alone.start = self.alone.end.min(first + most(first));
        Some(first..self.alone.start)
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        self.next_run(|_| 1).map(|run| run.start)
    }
}
