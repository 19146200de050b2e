//! The process's one pool of threads.
//!
//! The caller works too, and never waits for a worker that has not started: a worker that is asleep
//! or has lost its core costs only its share of the speed.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::float_mode::FlushDenormals;

pub const MAX_THREADS: usize = 256;

/// How long a worker waits for a job before it sleeps. Waking it costs about 30 µs, and the gaps
/// inside a training loop are shorter than this.
const PATIENCE: Duration = Duration::from_micros(1500);

/// Spins between offers of the core to other threads.
const SPINS: usize = 512;

type Work<'a> = &'a (dyn Fn(usize, Tasks) + Sync);

/// Keeps a value off its neighbours' cache lines, and off the lines prefetched with them.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// What the caller announces to the workers.
#[derive(Default)]
struct Notice {
    /// A serial number above [`TEAM_BITS`], and below them the size of the open job's team, or zero.
    ticket: AtomicU64,
    /// Valid for a worker that has counted itself as working and then seen the ticket unchanged.
    work: AtomicPtr<Work<'static>>,
    count: AtomicUsize,
}

const TEAM_BITS: u64 = 0xffff;

#[derive(Default)]
struct Seat {
    /// The next task of this seat's range.
    next: Padded<AtomicUsize>,
    asleep: AtomicBool,
    thread: OnceLock<Thread>,
}

pub struct Pool {
    process: u32,
    notice: Padded<Notice>,
    working: Padded<AtomicUsize>,
    taken: Padded<AtomicBool>,
    /// Seats below this have been given a thread. Seat 0 is the caller's.
    staffed: AtomicUsize,
    seats: Box<[Seat]>,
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
        let (notice, working, taken) = Default::default();
        let seats = (0..MAX_THREADS).map(|_| Seat::default()).collect();
        Self { process, notice, working, taken, staffed: AtomicUsize::new(1), seats }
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
    pub fn run(&self, threads: usize, count: usize, work: Work) {
        let team = threads.min(count);
        if team <= 1 || self.taken.0.swap(true, Acquire) {
            return work(0, Tasks { alone: 0..count, seats: &[], count, seat: 0, visited: 0 });
        }
        let (notice, seats, bomb) = (&self.notice.0, &self.seats[..team], AbortOnPanic);
        for (at, seat) in seats.iter().enumerate() {
            seat.next.0.store(share(count, team, at), Relaxed);
        }
        let closed = notice.ticket.load(Relaxed) + TEAM_BITS + 1;
        notice.work.store((&raw const work).cast_mut().cast(), Relaxed);
        notice.count.store(count, Relaxed);
        notice.ticket.store(closed + team as u64, SeqCst);
        for seat in &seats[1..] {
            if seat.asleep.load(SeqCst) && seat.asleep.swap(false, SeqCst) {
                seat.thread.get().inspect(|thread| thread.unpark());
            }
        }
        work(0, Tasks { alone: 0..0, seats, count, seat: 0, visited: 0 });
        notice.ticket.store(closed, SeqCst);
        while !spin_until(|| self.working.0.load(SeqCst) == 0) {
            thread::yield_now();
        }
        self.taken.0.store(false, Release);
        std::mem::forget(bomb);
    }

    fn serve(&self, seat: usize) {
        let (_mode, _bomb) = (FlushDenormals::new(), AbortOnPanic);
        self.seats[seat].thread.get_or_init(thread::current);
        let (notice, mut ticket) = (&self.notice.0, 0);
        loop {
            ticket = self.next_ticket(seat, ticket);
            self.working.0.fetch_add(1, SeqCst);
            if notice.ticket.load(SeqCst) == ticket {
                // SAFETY: the job is still open, and its caller does not return before `working` is zero.
                let work = unsafe { *notice.work.load(Relaxed) };
                let (seats, count) =
                    (&self.seats[..(ticket & TEAM_BITS) as usize], notice.count.load(Relaxed));
                work(seat, Tasks { alone: 0..0, seats, count, seat, visited: 0 });
            }
            self.working.0.fetch_sub(1, Release);
        }
    }

    /// Waits for a job, other than `last`, whose team includes `seat`.
    fn next_ticket(&self, seat: usize, last: u64) -> u64 {
        let mut ticket = last;
        let mut is_wanted = || {
            ticket = self.notice.0.ticket.load(SeqCst);
            ticket != last && (seat as u64) < ticket & TEAM_BITS
        };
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

/// Whether `condition` comes true within a few microseconds.
fn spin_until(mut condition: impl FnMut() -> bool) -> bool {
    (0..SPINS).any(|_| {
        condition() || {
            std::hint::spin_loop();
            false
        }
    })
}

/// The first task of a seat's range.
fn share(count: usize, team: usize, seat: usize) -> usize {
    seat * (count / team) + seat.min(count % team)
}

/// Unwinding out of a job would free memory that other threads still use, or leave tasks undone.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// The tasks that one thread gets: its own range in order, then what is left of the others'. From
/// step to step, a thread so meets the same rows and finds them in its own cache.
pub struct Tasks<'a> {
    alone: Range<usize>,
    seats: &'a [Seat],
    count: usize,
    seat: usize,
    visited: usize,
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let team = self.seats.len();
        while self.visited < team {
            let seat = (self.seat + self.visited) % team;
            let (next, end) = (&self.seats[seat].next.0, share(self.count, team, seat + 1));
            // Looking first spares the owner's cache line a write from each thread that passes by.
            if next.load(Relaxed) < end
                && let task = next.fetch_add(1, Relaxed)
                && task < end
            {
                return Some(task);
            }
            self.visited += 1;
        }
        self.alone.next()
    }
}
