//! The thread pool's own source, under the interleavings and reorderings that `loom` explores.
//!
//! Tasks write to cells that report a race. So a test fails if a task runs twice or never, if a worker is
//! still in a job that has returned, or if a wake-up is lost.

#![allow(unsafe_code)]

#[path = "../src/pool/fork_join.rs"]
mod fork_join;
#[path = "../src/pool/threads.rs"]
mod threads;

/// With no patience, a worker goes to sleep whenever it finds no job.
mod sync {
    pub use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
    pub use loom::thread;

    pub const SPINS: usize = 1;
    pub const PATIENCE: std::time::Duration = std::time::Duration::ZERO;
}

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fork_join::{ForkJoin, Tasks, wait_until};
use loom::cell::Cell;
use threads::{Subpool, ThreadPool};

/// How many times each task has run.
struct Tally(Vec<Cell<usize>>);

// SAFETY: loom runs one thread at a time, and panics at an access that is not ordered after the last.
unsafe impl Sync for Tally {}

impl Tally {
    fn new(tasks: usize) -> Self {
        Self((0..tasks).map(|_| Cell::new(0)).collect())
    }

    fn count(&self, tasks: impl Iterator<Item = usize>) {
        tasks.for_each(|task| self.0[task].set(self.0[task].get() + 1));
    }

    /// It writes, so that it races with any worker that is late.
    fn expect_each_once(&self) {
        assert!(self.0.iter().all(|cell| cell.replace(0) == 1));
    }
}

/// Explores `test` on a pool of `size` threads, with at most so many preemptions.
fn explore(size: usize, preemptions: usize, test: impl Fn(&Arc<ThreadPool>) + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = model.preemption_bound.or(Some(preemptions));
    model.check(move || {
        let pool = Arc::new(ThreadPool::new(size));
        // Unknown to loom, so that they order nothing.
        let is_done: Arc<Vec<std::sync::atomic::AtomicBool>> =
            Arc::new((0..size).map(|_| false.into()).collect());
        let spawn = |worker: usize| {
            let (pool, is_done) = (pool.clone(), is_done.clone());
            loom::thread::spawn(move || pool.serve(worker, || !is_done[worker].load(Relaxed)))
        };
        let workers: Vec<_> = (1..size).map(spawn).collect();
        test(&pool);
        // The last job stays open until every worker has come, which one that missed its wake-up never does.
        pool.run(size, size, |worker, _| {
            is_done[worker].store(true, Relaxed);
            wait_until(|| worker > 0 || is_done.iter().all(|it| it.load(Relaxed)));
        });
        workers.into_iter().for_each(|worker| worker.join().unwrap());
    });
}

fn run_one_job(pool: &ThreadPool, threads: usize, tasks: usize) {
    let tally = Tally::new(tasks);
    pool.run(threads, tasks, |worker, tasks| {
        assert!(worker < threads);
        tally.count(tasks);
    });
    tally.expect_each_once();
}

#[test]
fn jobs_in_a_row_run_each_task_once() {
    explore(2, 3, |pool| [2, 3].into_iter().for_each(|tasks| run_one_job(pool, 2, tasks)));
}

#[test]
fn a_job_for_fewer_threads_leaves_the_others_out() {
    explore(3, 2, |pool| run_one_job(pool, 2, 3));
}

#[test]
fn a_borrowed_thread_takes_part_until_the_run_is_over() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = model.preemption_bound.or(Some(2));
    model.check(|| {
        let (pool, is_over) =
            (Arc::new(ThreadPool::new(2)), Arc::new(std::sync::atomic::AtomicBool::new(false)));
        let (shared, flag) = (pool.clone(), is_over.clone());
        let guest = loom::thread::spawn(move || {
            shared.serve_until(1, || flag.load(Relaxed), loom::thread::yield_now)
        });
        [2, 3].into_iter().for_each(|tasks| run_one_job(&pool, 2, tasks));
        is_over.store(true, Relaxed);
        guest.join().unwrap();
    });
}

#[test]
fn two_callers_share_the_pool() {
    explore(2, 2, |pool| {
        let shared = pool.clone();
        let other = loom::thread::spawn(move || run_one_job(&shared, 2, 2));
        run_one_job(pool, 2, 2);
        other.join().unwrap();
    });
}

#[test]
fn a_subpool_shares_out_the_parts_of_each_task() {
    explore(2, 3, |pool| {
        let (outer, inner) = (Tally::new(2), Tally::new(2));
        pool.run_in_subpools(&[Subpool::new(2)], 2, |_, subpool, tasks| {
            outer.count(tasks.inspect(|_| {
                subpool.run(subpool.size(), |_, parts| inner.count(parts));
                inner.expect_each_once();
            }));
        });
        outer.expect_each_once();
    });
}

#[test]
fn runs_shrink_toward_the_end_of_each_range_and_cover_every_task_once() {
    loom::model(|| {
        let runs = |mut tasks: Tasks| {
            std::iter::from_fn(|| tasks.next_run(|first| 6 - first % 6)).collect::<Vec<_>>()
        };
        assert_eq!(runs(Tasks::all(14)), [0..6, 6..12, 12..14]);
        assert_eq!(runs(ForkJoin::new(2).deal(14, 2)(1)), [7..11, 11..12, 12..13, 13..14, 0..4, 4..6, 6..7]);
    });
}
