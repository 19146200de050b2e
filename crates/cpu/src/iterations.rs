//! Loops with a fixed number of iterations.
//!
//! Independent iterations are dealt out whole. A thread then runs all the steps of an iteration by itself, with no
//! barrier between them, and the iteration's temporaries never leave its cache. Where there are too few iterations
//! for that, each goes to a subpool of threads.

use std::mem::{replace, take};

use anfora_program::{BufferId, Footprint, InductionPointer, Place, Program, Step};

use crate::executable::{Action, Loader, perform};
use crate::memory::Context;
use crate::pool::{Subpool, Tasks};

/// An iteration with more temporaries than this has work enough to share among threads.
const LARGE_ITERATION_BYTES: usize = 1 << 20;

pub struct Iterations {
    pub count: usize,
    /// Each with the size of its elements.
    inductions: Vec<(InductionPointer, usize)>,
}

impl Iterations {
    pub fn new(count: usize, inductions: &[InductionPointer], program: &Program) -> Self {
        let sized =
            |induction: &InductionPointer| (induction.clone(), program.buffer(induction.base).dtype.size());
        Self { count, inductions: inductions.iter().map(sized).collect() }
    }

    /// Moves the induction pointers to an iteration.
    pub fn enter(&self, iteration: usize, context: &mut Context) {
        for (induction, size) in &self.inductions {
            let start = (induction.start as isize + iteration as isize * induction.advance) as usize;
            context.addresses[induction.buffer.index()] =
                context.address(induction.base).wrapping_add(start * size);
        }
    }
}

/// Nested loops whose iterations are independent.
pub struct Spread {
    /// The outermost first.
    loops: Vec<Iterations>,
    /// Planned for one thread, or for a subpool.
    body: Vec<Action>,
    /// Empty if each thread takes iterations by itself.
    subpools: Vec<Subpool>,
    /// The buffers that all iterations find in one place.
    common: Vec<BufferId>,
    /// Offsets in the thread's scratch: of each iteration's own buffers, of what its steps take for shared
    /// scratch, and of its table of addresses.
    private: Vec<(BufferId, usize)>,
    shared: usize,
    addresses: usize,
}

/// How many threads should share each iteration.
fn subpool_size(iterations: usize, bytes: usize, threads: usize) -> usize {
    // What each thread after the first adds to an iteration's speed.
    let gain = if bytes > LARGE_ITERATION_BYTES { 0.7 } else { 0.25 };
    let time = |size: usize| iterations.div_ceil(threads / size) as f64 / (1.0 + gain * (size - 1) as f64);
    (1..=threads).min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(1)
}

impl Spread {
    /// `None` if the step is no such loop, or its iterations are better run one after another.
    pub fn plan(step: &Step, loader: &mut Loader<'_>) -> Option<Self> {
        let (program, threads) = (loader.program, loader.planner.cpu.threads);
        let (mut loops, mut steps) = (Vec::new(), std::slice::from_ref(step));
        while let [Step::Repeat { count, inductions, body, independent: true }] = steps {
            loops.push(Iterations::new(*count, inductions, program));
            steps = body;
        }
        let in_arena = |id: BufferId| match program.buffer(id).place {
            Place::Arena(start) => Some((id, start, start + program.buffer(id).bytes())),
            _ => None,
        };
        let private: Vec<_> = Footprint::of(steps).writes.into_iter().filter_map(in_arena).collect();
        let low = private.iter().map(|&(_, start, _)| start).min().unwrap_or(0);
        let bytes = private.iter().map(|&(.., end)| end - low).max().unwrap_or(0);
        let iterations =
            loops.iter().try_fold(1usize, |iterations, level| iterations.checked_mul(level.count))?;
        // A subpool is not split again.
        let size = if loader.is_spread { 1 } else { subpool_size(iterations, bytes, threads) };
        if loops.is_empty() || 2 * size > threads {
            return None;
        }
        let subpools = (0..threads / size).filter(|_| size > 1).map(|_| Subpool::new(size)).collect();

        loader.planner.cpu.threads = size;
        let was_spread = replace(&mut loader.is_spread, true);
        let outer_local = take(&mut loader.planner.local);
        let outer_shared = take(&mut loader.shared);
        let body = loader.block(steps);
        loader.is_spread = was_spread;
        let mut local = loader.planner.local;
        let shared = local.reserve(replace(&mut loader.shared, outer_shared).bytes(), 1);
        let own = local.reserve(bytes, 1);
        let addresses = local.reserve(program.buffers.len(), size_of::<*mut u8>());
        (loader.planner.local, loader.planner.cpu.threads) = (outer_local.max(local), threads);

        let bases = loops.iter().flat_map(|level| &level.inductions).map(|(induction, _)| induction.base);
        let common = step.footprint().buffers().chain(bases).collect();
        let private = private.into_iter().map(|(id, start, _)| (id, own + start - low)).collect();
        Some(Self { loops, body, subpools, common, private, shared, addresses })
    }

    /// # Safety
    /// `context` must be that of this loop's program.
    pub unsafe fn run(&self, context: &Context) {
        let iterations = self.loops.iter().map(|level| level.count).product();
        let work = |local: *mut u8, subpool: Option<&Subpool>, tasks: Tasks| {
            // SAFETY: the table was reserved for every buffer, and any bits are a valid address.
            let addresses = unsafe {
                std::slice::from_raw_parts_mut(local.add(self.addresses).cast(), context.addresses.len())
            };
            self.common.iter().for_each(|&id| addresses[id.index()] = context.address(id));
            self.private.iter().for_each(|&(id, offset)| addresses[id.index()] = local.wrapping_add(offset));
            let shared = local.wrapping_add(self.shared);
            let threads = subpool.map_or(1, Subpool::size);
            let mut own = Context { addresses, shared, locals: local, threads, subpool, ..*context };
            for task in tasks {
                let mut inside: usize = iterations;
                for level in &self.loops {
                    inside /= level.count;
                    level.enter(task / inside % level.count, &mut own);
                }
                // SAFETY: every buffer of the body has its address, both kinds of scratch were reserved
                // for it, and the iterations are independent. The verifier allows it no check, so it cannot fail.
                _ = unsafe { perform(&self.body, &mut own) };
            }
        };
        match &self.subpools[..] {
            [] => context.parallel(iterations, |local, tasks| work(local, None, tasks)),
            subpools => context.pool.run_in_subpools(subpools, iterations, |worker, subpool, tasks| {
                work(context.local(worker), Some(subpool), tasks)
            }),
        }
    }
}
