//! The process's one pool of threads, and the groups that it can split into.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::float_mode::StandardMode;
use crate::team::{AbortOnPanic, Job, Padded, Tasks, Team, spin_until, wait_until};

pub const MAX_THREADS: usize = 256;

/// How long a worker waits for a job before it sleeps. Waking it costs about 30 µs, and the gaps
/// inside a training loop are shorter than this.
const PATIENCE: Duration = Duration::from_micros(1500);

#[derive(Default)]
struct Seat {
    asleep: AtomicBool,
    thread: OnceLock<Thread>,
}

pub struct Pool {
    process: u32,
    team: Team,
    taken: Padded<AtomicBool>,
    /// Seats below this have been given a thread. Seat 0 is the caller's.
    staffed: AtomicUsize,
    seats: Box<[Seat]>,
}

/// Some of the pool's threads, whose first takes tasks and shares out their parts among them.
pub struct Group {
    team: Team,
    size: usize,
    is_led: Padded<AtomicBool>,
}

impl Pool {
    /// The pool, with workers for a team of `threads`.
    ///
    /// A forked child has none of its parent's workers, so it gets a new pool. No lock is taken, since
    /// a fork could leave it held for ever.
    pub fn get(threads: usize) -> &'static Self {
        static CURRENT: AtomicPtr<Pool> = AtomicPtr::new(std::ptr::null_mut());
        let process = std::process::id();
        loop {
            let current = CURRENT.load(Acquire);
            // SAFETY: a pool that has been published is never freed.
            if let Some(pool) = unsafe { current.as_ref() }.filter(|pool| pool.process == process) {
                pool.staff(threads);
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
        let seats = (0..MAX_THREADS).map(|_| Seat::default()).collect();
        Self {
            process,
            team: Team::new(MAX_THREADS),
            taken: Padded::default(),
            staffed: AtomicUsize::new(1),
            seats,
        }
    }

    fn staff(&'static self, threads: usize) {
        while let Ok(seat) =
            self.staffed.fetch_update(Relaxed, Relaxed, |seat| (seat < threads).then_some(seat + 1))
        {
            // If the system refuses a thread, the others steal its tasks.
            let _ = thread::Builder::new().name(format!("anfora-{seat}")).spawn(move || self.serve(seat));
        }
    }

    /// Runs the tasks `0..count` on up to `threads` threads, each of which calls `work` once with its
    /// seat. If another thread has the pool, the caller does them all.
    pub fn run(&self, threads: usize, count: usize, work: impl Fn(usize, Tasks) + Sync) {
        let seats = threads.min(count);
        if seats <= 1 || !self.take() {
            return work(0, Tasks::all(count));
        }
        let tasks = self.team.deal(count, seats);
        self.lead_and_release(seats, &move |seat| work(seat, tasks(seat)));
    }

    /// The same, but only the first thread of each group calls `work`. The groups have one size.
    pub fn run_in_groups(&self, groups: &[Group], count: usize, work: impl Fn(usize, &Group, Tasks) + Sync) {
        if !self.take() {
            return work(0, &groups[0], Tasks::all(count));
        }
        let (tasks, size) = (self.team.deal(count, groups.len()), groups[0].size);
        self.lead_and_release(groups.len() * size, &|seat| {
            let group = &groups[seat / size];
            if seat % size > 0 {
                return group.follow(seat % size, || self.team.has_open_job());
            }
            group.is_led.0.store(true, SeqCst);
            work(seat, group, tasks(seat / size));
            group.is_led.0.store(false, SeqCst);
        });
    }

    fn take(&self) -> bool {
        !self.taken.0.swap(true, Acquire)
    }

    fn lead_and_release(&self, seats: usize, job: Job) {
        self.team.lead(seats, job, || {
            for seat in &self.seats[1..seats] {
                if seat.asleep.load(SeqCst) && seat.asleep.swap(false, SeqCst) {
                    seat.thread.get().inspect(|thread| thread.unpark());
                }
            }
        });
        self.taken.0.store(false, Release);
    }

    fn serve(&self, seat: usize) {
        let (_mode, _bomb) = (StandardMode::new(), AbortOnPanic);
        crate::affinity::leave_the_callers_core();
        self.seats[seat].thread.get_or_init(thread::current);
        let mut ticket = 0;
        loop {
            ticket = self.next_ticket(seat, ticket);
            self.team.join(seat, ticket);
        }
    }

    /// Waits for a job, other than `last`, that has this seat.
    fn next_ticket(&self, seat: usize, last: u64) -> u64 {
        let mut ticket = last;
        let mut is_wanted = || self.team.offer(seat, last).inspect(|&new| ticket = new).is_some();
        let (asleep, mut since) = (&self.seats[seat].asleep, None);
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
        ticket
    }
}

impl Group {
    pub fn new(size: usize) -> Self {
        Self { team: Team::new(size), size, is_led: Padded::default() }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Like [`Pool::run`], for the group's first thread. Seats count from its own.
    pub fn run(&self, count: usize, work: impl Fn(usize, Tasks) + Sync) {
        let seats = self.size.min(count);
        if seats <= 1 {
            return work(0, Tasks::all(count));
        }
        let tasks = self.team.deal(count, seats);
        self.team.lead(seats, &move |seat| work(seat, tasks(seat)), || {});
    }

    /// Joins the leader's jobs until it has finished, or if it has not come, for as long as it `may_come`.
    fn follow(&self, seat: usize, may_come: impl Fn() -> bool) {
        let mut last = 0;
        wait_until(|| {
            if let Some(ticket) = self.team.offer(seat, last) {
                self.team.join(seat, ticket);
                last = ticket;
            }
            !may_come() && !self.is_led.0.load(SeqCst)
        });
    }
}
