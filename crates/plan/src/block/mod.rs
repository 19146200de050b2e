//! Runs chains of steps in blocks, so that the large arrays between them are never whole: attention's
//! scores, a convolution's transformed tiles, the logits of a large vocabulary.
//!
//! A chain grows from a matmul, through each buffer whose users can all be cut into the same parts
//! ([`chain`]). It becomes a loop over the [`parts`], in which those buffers shrink to one part ([`cut`]), and
//! the loop's body is then blocked again. A recurrence is cut as a whole ([`bands`]). Shapes alone decide, so
//! the number of threads changes no bit.

mod access;
mod bands;
mod chain;
mod cut;
mod parts;

use std::cmp::Reverse;
use std::ops::Range;

use anfora_program::{BufferId, Footprint, Matmul, Place, Program, Step, Target};
use rustc_hash::FxHashSet;

use access::is_depth;
use chain::{Chain, Sequence};

/// The sizes that decide what is blocked. Tests shrink them.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    /// An iteration's temporaries should fit this, which is about half of a second-level cache.
    pub cached_bytes: usize,
    /// An iteration with less than this spends its time starting steps, whatever the caches hold.
    pub least_bytes: usize,
    /// With more than this, each thread cannot have an iteration of its own.
    pub most_bytes: usize,
    /// Arrays of this size are blocked to save memory, even where that costs time.
    pub huge_bytes: usize,
    /// A matmul is not cut to fewer rows, columns or terms.
    pub least_rows: usize,
    /// Nor is a large array cut into shorter runs of elements.
    pub least_run: usize,
    /// Steps on arrays up to this size lose more between them than in them, and make long chains.
    pub narrow_bytes: usize,
    /// The most that each band of a recurrence may read again in every iteration. At zero, neither a recurrence nor
    /// the decoding of a weight is cut.
    pub weight_bytes: usize,
    /// A part is at least so many times as large as the operands that it reads again.
    pub least_reuse: usize,
    /// The most matmuls in a chain that has no batch. Each loses speed by being cut into parts that fit a cache.
    pub most_plain_matmuls: usize,
}

impl Blocks {
    /// Blocks then only save memory. So each part fills the device, and reads little again.
    const WITHOUT_CACHE: Self = Self {
        cached_bytes: 512 << 20,
        least_bytes: 256 << 20,
        most_bytes: 0,
        huge_bytes: 0,
        least_rows: 128,
        least_run: 32,
        narrow_bytes: 0,
        weight_bytes: 0,
        least_reuse: 8,
        most_plain_matmuls: chain::MAX_MATMULS,
    };

    pub fn of(target: &Target) -> Self {
        let private = target.caches.private;
        if private == 0 {
            return Self::WITHOUT_CACHE;
        }
        Self {
            cached_bytes: private / 2,
            least_bytes: 24 << 10,
            most_bytes: 16 << 20,
            huge_bytes: 64 << 20,
            least_rows: 32,
            least_run: 32,
            narrow_bytes: private / 4,
            weight_bytes: private,
            least_reuse: 1,
            // As many as one layer has.
            most_plain_matmuls: 3,
        }
    }
}

/// Fewer iterations than this cannot be shared evenly among threads...
const LEAST_ITERATIONS: usize = 4;
/// ...and more than this gain nothing.
const ENOUGH_ITERATIONS: usize = 32;

/// A chain takes in the buffers that are within this factor of its seed's largest, and is taken to have no
/// more than this many of that size.
const SEED_SHARE: usize = 4;

/// Gives the new steps, each with the positions of the old ones that it stands for.
pub fn block(
    steps: Vec<Step>,
    program: &mut Program,
    sizes: Blocks,
    decoded: &FxHashSet<BufferId>,
) -> Vec<(Step, Vec<usize>)> {
    let in_bands = |step: Step| bands::in_bands(&step, program, sizes).unwrap_or(step);
    let steps = steps.into_iter().map(in_bands).collect();
    Blocker {
        own: 0..program.buffers.len(),
        program,
        sizes,
        decoded,
        outer_iterations: 1,
        rejected: FxHashSet::default(),
    }
    .steps(steps)
}

struct Blocker<'p> {
    program: &'p mut Program,
    sizes: Blocks,
    /// The buffers that the decoders of quantised weights write.
    decoded: &'p FxHashSet<BufferId>,
    /// The iterations of the loops around these steps.
    outer_iterations: usize,
    /// The buffers that nothing outside these steps uses.
    own: Range<usize>,
    /// The steps and axes of the chains that were not worth a loop.
    rejected: FxHashSet<(usize, usize)>,
}

struct BlockedLoop {
    before: Vec<Step>,
    repeat: Step,
    after: Vec<(usize, Vec<Step>)>,
}

impl Blocker<'_> {
    fn steps(&mut self, steps: Vec<Step>) -> Vec<(Step, Vec<usize>)> {
        let count = steps.len();
        let mut sequence = Sequence::new(steps, self.program, self.sizes.most_plain_matmuls);
        // For each number of the sequence: the steps that replace it, and the old steps that they stand for.
        let mut replaced: Vec<_> = (0..count).map(|at| (None, vec![at])).collect();
        // No other chain may take a decoder in.
        let (decoding, others): (Vec<_>, Vec<_>) =
            (0..count).partition(|&at| self.decodes(&sequence.steps[at]));
        for seed in decoding.into_iter().chain(others) {
            let Some((chain, BlockedLoop { mut before, repeat, after })) = self.loop_from(&sequence, seed)
            else {
                continue;
            };
            let members = sequence.members(&chain);
            if sequence.take(&chain, repeat.clone()).is_some() {
                before.push(repeat);
                replaced.push((Some(before), members));
                after.into_iter().for_each(|(member, steps)| replaced[member].0 = Some(steps));
            }
        }
        let mut old: Vec<_> = sequence.steps.into_iter().map(Some).collect();
        let mut steps = Vec::new();
        for at in sequence.order {
            let (new, sources) = std::mem::take(&mut replaced[at]);
            let new = new.unwrap_or_else(|| old[at].take().into_iter().collect());
            steps.extend(new.into_iter().map(|step| (step, sources.clone())));
        }
        steps
    }

    fn bytes(&self, id: BufferId) -> usize {
        self.program.buffer(id).bytes()
    }

    fn inner_bytes(&self, chain: &Chain) -> usize {
        chain.inner.keys().chain(&chain.passed).map(|&id| self.bytes(id)).sum()
    }

    fn is_own(&self, id: BufferId) -> bool {
        self.own.contains(&id.index()) && matches!(self.program.buffer(id).place, Place::Arena(_))
    }

    fn decodes(&self, step: &Step) -> bool {
        matches!(step, Step::Matmul(Matmul { a, b, .. }) if [a, b].iter().any(|x| self.decoded.contains(&x.buffer)))
    }

    fn loop_from(&mut self, sequence: &Sequence, seed: usize) -> Option<(Chain, BlockedLoop)> {
        let step = &sequence.steps[seed];
        let (Step::Matmul(matmul), false) = (step, sequence.is_taken[seed]) else { return None };
        if matmul.is_grouped() {
            return None;
        }
        if self.decodes(step) {
            return (self.sizes.weight_bytes > 0).then(|| self.decoding_loop(sequence, seed, matmul))?;
        }
        let largest =
            step.footprint().buffers().filter(|&id| self.is_own(id)).map(|id| self.bytes(id)).max()?;
        let tiled = self.row_tiling(sequence, seed, matmul, largest);
        tiled.and_then(|chain| self.try_loop(sequence, chain)).or_else(|| {
            let chains = self.chains(sequence, seed, matmul, largest);
            chains.into_iter().find_map(|chain| self.try_loop(sequence, chain))
        })
    }

    /// Decodes about as much of a weight at a time as the matmul packs. It is never cut along the sum, whose
    /// partial results would cost more than the other operand does to read again.
    fn decoding_loop(
        &mut self,
        sequence: &Sequence,
        seed: usize,
        matmul: &Matmul,
    ) -> Option<(Chain, BlockedLoop)> {
        let is_right = self.decoded.contains(&matmul.b.buffer);
        let (extent, weight) = if is_right { (matmul.n, &matmul.b) } else { (matmul.m, &matmul.a) };
        let axis = matmul.batch.len() + usize::from(is_right);
        let is_large = |id: BufferId| SEED_SHARE * self.bytes(id) >= self.bytes(weight.buffer);
        let chain = sequence.grow(seed, axis, |id| self.decoded.contains(&id) && is_large(id))?;
        let allowed = || {
            let most = extent / (2 * self.sizes.least_rows);
            (1..=most).filter(|&parts| chain.parts.is_multiple_of(parts))
        };
        let fits = |&parts: &usize| self.bytes(weight.buffer) / parts <= 2 * self.sizes.weight_bytes;
        let parts = allowed().find(fits).or_else(|| allowed().next_back()).filter(|&parts| parts > 1)?;
        let cut::Cut { before, inductions, body, after, .. } =
            cut::cut(sequence, &chain, parts, false, self.program);
        let independent = self.inner_bytes(&chain) / parts <= self.sizes.most_bytes;
        Some((
            chain,
            BlockedLoop {
                before,
                repeat: Step::Repeat { count: parts, inductions, body, independent },
                after,
            },
        ))
    }

    /// The many narrow layers that start at a matmul, whose largest temporary has this size.
    fn row_tiling(&self, sequence: &Sequence, seed: usize, matmul: &Matmul, largest: usize) -> Option<Chain> {
        let is_narrow =
            |at: usize, axis: usize| self.cost(sequence, at, axis).1 <= self.sizes.narrow_bytes / 3;
        let may_pay = self.outer_iterations == 1
            && matmul.batch.is_empty()
            && matmul.m >= LEAST_ITERATIONS * self.sizes.least_rows
            && largest <= self.sizes.narrow_bytes
            && largest.max(matmul.m * matmul.n * matmul.accumulator.size()) >= self.sizes.least_bytes
            && is_narrow(seed, 0)
            && !self.rejected.contains(&(seed, 0));
        may_pay.then(|| sequence.follow_rows(seed, is_narrow, |id| self.is_own(id)))?
    }

    /// The chains through that largest temporary and its like, the one that hides the most first.
    fn chains(&self, sequence: &Sequence, seed: usize, matmul: &Matmul, largest: usize) -> Vec<Chain> {
        let is_outermost = self.outer_iterations == 1 && largest < self.sizes.huge_bytes;
        if largest < 2 * self.sizes.least_bytes
            || is_outermost && SEED_SHARE * largest <= self.sizes.cached_bytes
        {
            return Vec::new();
        }
        // Growing a chain is costly, so it is not tried where the seed alone rules a loop out.
        let iterations = if is_outermost && matmul.batch.is_empty() { LEAST_ITERATIONS } else { 2 };
        let may_pay = |&axis: &usize| {
            let (most, repeated) = self.cost(sequence, seed, axis);
            most >= iterations
                && iterations * self.sizes.least_reuse * repeated <= SEED_SHARE * largest
                && !self.rejected.contains(&(seed, axis))
        };
        let grow = |axis: usize, share: usize| {
            sequence.grow(seed, axis, |id| self.is_own(id) && share * self.bytes(id) > largest)
        };
        let has_largest = |chain: &Chain| chain.inner.keys().any(|&id| self.bytes(id) >= largest);
        // The way to all the users of the largest buffer may lead through smaller ones.
        let grow = |axis: usize| match grow(axis, SEED_SHARE)? {
            chain if has_largest(&chain) => Some(chain),
            chain => grow(axis, SEED_SHARE * SEED_SHARE).filter(has_largest).or(Some(chain)),
        };
        let mut chains: Vec<_> = (0..matmul.batch.len() + 3).filter(may_pay).filter_map(grow).collect();
        // Such a step is better left to the chain that can hide what it writes.
        let makes_larger_whole = |chain: &Chain| {
            let mut written = chain.axes.keys().flat_map(|&at| sequence.accesses(at)).filter(|x| x.writes);
            written.any(|x| {
                self.is_own(x.buffer)
                    && !chain.inner.contains_key(&x.buffer)
                    && self.bytes(x.buffer) > SEED_SHARE * largest
            })
        };
        chains.retain(|chain| !makes_larger_whole(chain));
        chains.sort_by_key(|chain| Reverse(self.inner_bytes(chain)));
        chains
    }

    fn try_loop(&mut self, sequence: &Sequence, chain: Chain) -> Option<(Chain, BlockedLoop)> {
        let buffers = self.program.buffers.len();
        let found = self.worthwhile_loop(sequence, &chain);
        if found.is_none() {
            self.program.buffers.truncate(buffers);
            self.rejected.extend(chain.axes.iter().map(|(&step, &axis)| (step, axis)));
        }
        Some((chain, found?))
    }

    fn worthwhile_loop(&mut self, sequence: &Sequence, chain: &Chain) -> Option<BlockedLoop> {
        let (sizes, inner) = (self.sizes, self.inner_bytes(chain));
        // Row tiling saves barriers, also where the cache would hold the arrays.
        let enough = if chain.passed.is_empty() { sizes.cached_bytes } else { sizes.narrow_bytes };
        if inner <= enough && (self.outer_iterations == 1 || self.outer_iterations >= ENOUGH_ITERATIONS) {
            return None;
        }
        let parts = self.parts(sequence, chain, inner)?;
        let cuts_a_sum = chain.axes.iter().any(|(&at, &axis)| is_depth(&sequence.steps[at], axis));
        // A short axis, such as a batch of two, leaves large parts that may be cut again.
        let (is_large, is_short) = (inner / parts > sizes.most_bytes, chain.parts < LEAST_ITERATIONS);
        let accumulates = cuts_a_sum && (self.outer_iterations >= LEAST_ITERATIONS || is_large && !is_short);
        let cut::Cut { before, inductions, body, after, shrunk } =
            cut::cut(sequence, chain, parts, accumulates, self.program);

        let outer_iterations = self.outer_iterations * parts;
        let body = Blocker {
            program: self.program,
            sizes,
            decoded: self.decoded,
            outer_iterations,
            own: shrunk,
            rejected: FxHashSet::default(),
        }
        .steps(body);
        let body: Vec<_> = body.into_iter().map(|(step, _)| step).collect();
        let is_private = |id: &BufferId| matches!(self.program.buffer(*id).place, Place::Arena(_));
        let private: usize =
            Footprint::of(&body).writes.into_iter().filter(is_private).map(|id| self.bytes(id)).sum();
        let independent = !accumulates && private <= sizes.most_bytes;
        let repeat = Step::Repeat { count: parts, inductions, body, independent };
        let is_huge = chain.inner.keys().any(|&id| self.bytes(id) >= sizes.huge_bytes);
        let is_even = independent
            && (is_large || self.outer_iterations * independent_iterations(&repeat) >= LEAST_ITERATIONS);
        (is_even || self.outer_iterations > 1 || is_huge).then_some(BlockedLoop { before, repeat, after })
    }
}

/// The iterations of a loop, and of those that fill its body.
fn independent_iterations(step: &Step) -> usize {
    match step {
        Step::Repeat { count, body, independent: true, .. } => {
            count * if let [only] = &body[..] { independent_iterations(only) } else { 1 }
        }
        _ => 1,
    }
}
