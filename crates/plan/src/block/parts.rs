//! Into how many parts a chain is cut.

use anfora_program::Step;

use super::access::{ViewAccess, is_depth};
use super::chain::{Chain, Sequence};
use super::{Blocker, ENOUGH_ITERATIONS, LEAST_ITERATIONS, SEED_SHARE};

impl Blocker<'_> {
    /// The most parts that a step may be cut into along an axis, and the bytes that each of them then repeats:
    /// a matmul reads one operand whole, or else reads and writes the whole result.
    pub fn cost(&self, sequence: &Sequence, at: usize, axis: usize) -> (usize, usize) {
        let (step, operands) = (&sequence.steps[at], sequence.accesses(at).iter().take(2));
        let Step::Matmul(matmul) = step else { return (usize::MAX, 0) };
        let Some(&extent) = axis
            .checked_sub(matmul.batch.len())
            .and_then(|axis| [&matmul.m, &matmul.n, &matmul.k].get(axis).copied())
        else {
            return (usize::MAX, 0);
        };
        let repeated = match is_depth(step, axis) {
            true => 2 * matmul.batch.iter().product::<usize>() * matmul.m * matmul.n,
            false => operands.filter(|operand| operand.period(axis) == 0).map(ViewAccess::count).sum(),
        };
        (extent / self.sizes.least_rows, repeated * self.program.buffer(matmul.a.buffer).dtype.size())
    }

    /// The most parts that leave a step's large arrays in runs long enough for vectors and cache lines.
    fn runs(&self, sequence: &Sequence, at: usize, axis: usize) -> usize {
        // A kernel has no arithmetic to hide the start of each run behind.
        let least = self.sizes.least_run * if matches!(sequence.steps[at], Step::Kernel(_)) { 2 } else { 1 };
        let accesses = sequence.accesses(at);
        let largest = accesses.iter().map(ViewAccess::count).max().unwrap_or(0);
        let large = accesses.iter().filter(|access| SEED_SHARE * access.count() > largest);
        let periods = large.map(|access| access.period(axis)).filter(|&period| period > 0);
        periods.min().map_or(usize::MAX, |period| period / least)
    }

    /// Into how many parts to cut a chain that passes this many bytes from step to step.
    pub fn parts(&self, sequence: &Sequence, chain: &Chain, inner: usize) -> Option<usize> {
        let costs = chain.axes.iter().map(|(&member, &axis)| self.cost(sequence, member, axis));
        let (most, repeated) =
            costs.fold((chain.parts, 0), |(most, repeated), own| (most.min(own.0), repeated + own.1));
        let runs = chain.axes.iter().map(|(&member, &axis)| self.runs(sequence, member, axis));
        let mut most = runs
            .fold(most, usize::min)
            .min(inner / self.sizes.least_bytes.max(self.sizes.least_reuse * repeated));
        if !chain.passed.is_empty() {
            // Row tiling has many small steps, which need more rows to be worth starting.
            most = most.min((chain.parts / (2 * self.sizes.least_rows)).max(LEAST_ITERATIONS));
        }
        let allowed = || (2..=most).filter(|&parts| chain.parts.is_multiple_of(parts));
        let suffices = |&parts: &usize| {
            inner / parts <= self.sizes.cached_bytes && self.outer_iterations * parts >= ENOUGH_ITERATIONS
        };
        allowed().find(suffices).or_else(|| allowed().next_back())
    }
}
