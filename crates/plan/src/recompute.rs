//! Rematerialisation, for a memory budget: drops values that lie idle, and computes them again when they are next needed.
//!
//! A step is repeated as it stands, on the same operands, so no bit changes. Each is repeated at most once,
//! and only while the weights that it reads are unchanged; otherwise the old value is kept after all.

use std::collections::BTreeSet;

use anfora_program::{BufferId, Footprint, Place, Program, Step};
use rustc_hash::{FxHashMap, FxHashSet};

/// How many arithmetic operations take as long as moving a byte.
const OPERATIONS_PER_BYTE: f64 = 8.0;

/// The numbers of stretches that are tried, where single drops do not suffice.
const STRETCHES: [i128; 10] = [2, 3, 4, 6, 8, 12, 16, 24, 32, 64];

pub struct Recomputation<'a> {
    program: &'a Program,
    footprints: Vec<Footprint>,
    /// By buffer, the steps that use it and those that write it, in order.
    users: Vec<Vec<usize>>,
    writers: Vec<Vec<usize>>,
    /// By step, the last step before which it can be repeated. Zero if it never can.
    repeatable_until: Vec<usize>,
    /// By buffer, the last step for which its first value is kept.
    kept_until: Vec<usize>,
}

/// A step, and those of its buffers for which it uses second copies.
struct Execution {
    step: usize,
    copies: Vec<BufferId>,
}

/// A loop may overwrite a value that it starts with and never reads. That still has to be made first.
fn footprint(step: &Step) -> Footprint {
    let mut footprint = step.footprint();
    if matches!(step, Step::While { .. } | Step::Repeat { independent: false, .. }) {
        footprint.reads.extend(&footprint.writes);
    }
    footprint
}

fn running_sums(changes: Vec<i128>) -> Vec<i128> {
    changes.into_iter().scan(0, |sum, change| Some(*sum + change).inspect(|&new| *sum = new)).collect()
}

impl<'a> Recomputation<'a> {
    pub fn new(program: &'a Program) -> Self {
        let steps = &program.steps;
        let footprints: Vec<_> = steps.iter().map(footprint).collect();
        let mut users = vec![Vec::new(); program.buffers.len()];
        let mut writers = users.clone();
        for (at, footprint) in footprints.iter().enumerate() {
            footprint.buffers().for_each(|id| users[id.index()].push(at));
            footprint.writes.iter().for_each(|id| writers[id.index()].push(at));
        }
        let kept_until = users.iter().map(|users| users.last().copied().unwrap_or(0)).collect();
        let repeatable_until = Vec::new();
        let mut this = Self { program, footprints, users, writers, repeatable_until, kept_until };
        for step in 0..steps.len() {
            this.repeatable_until.push(this.last_chance(step));
        }
        this
    }

    fn is_temporary(&self, id: BufferId) -> bool {
        matches!(self.program.buffer(id).place, Place::Arena(_))
    }

    fn last_chance(&self, step: usize) -> usize {
        let Footprint { reads, writes, may_fail } = &self.footprints[step];
        let limit = |&id: &BufferId| {
            let (earlier, later) = {
                let writers = &self.writers[id.index()];
                writers.split_at(writers.partition_point(|&writer| writer < step))
            };
            match later {
                // A buffer that the step updates in place must be recomputed before it.
                [only] if *only == step => earlier.iter().map(|&at| self.repeatable_until[at]).min(),
                [_, ..] if self.is_temporary(id) => Some(0),
                _ => later.first().copied(),
            }
        };
        let is_pure = !may_fail && writes.iter().all(|&id| self.is_temporary(id));
        if is_pure { reads.iter().filter_map(limit).min().unwrap_or(usize::MAX) } else { 0 }
    }

    /// Whether a second copy of a buffer serves a step that runs just before, or is, the step `now`.
    fn needs_copy(&self, id: BufferId, now: usize) -> bool {
        let can_repeat = |&writer: &usize| writer < now && now <= self.repeatable_until[writer];
        self.is_temporary(id)
            && self.kept_until[id.index()] < now
            && self.writers[id.index()].iter().all(can_repeat)
    }

    fn repeat(&self, step: usize, now: usize) -> Execution {
        let Footprint { reads, writes, .. } = &self.footprints[step];
        let reads = reads.iter().filter(|&&id| self.needs_copy(id, now));
        Execution { step, copies: reads.chain(writes).copied().collect() }
    }

    /// The steps that make second copies of these buffers before `now`, less those `repeated` already.
    fn makers(&self, wanted: &[BufferId], now: usize, repeated: &mut FxHashSet<usize>) -> BTreeSet<usize> {
        let (mut wanted, mut makers) = (wanted.to_vec(), BTreeSet::new());
        while let Some(id) = wanted.pop() {
            for &writer in self.writers[id.index()].iter().filter(|&&writer| repeated.insert(writer)) {
                let Footprint { reads, writes, .. } = &self.footprints[writer];
                wanted.extend(reads.iter().filter(|&id| writes.contains(id) || self.needs_copy(*id, now)));
                makers.insert(writer);
            }
        }
        makers
    }

    fn visits(&self) -> Vec<Execution> {
        let (mut visits, mut repeated) = (Vec::new(), FxHashSet::default());
        for (now, footprint) in self.footprints.iter().enumerate() {
            let copies: Vec<_> =
                footprint.reads.iter().copied().filter(|&id| self.needs_copy(id, now)).collect();
            let makers = self.makers(&copies, now, &mut repeated).into_iter();
            visits.extend(makers.map(|step| self.repeat(step, now)));
            visits.push(Execution { step: now, copies });
        }
        visits
    }

    /// The most bytes of temporaries that are alive at once.
    pub fn peak(&self) -> usize {
        usize::try_from(self.levels().into_iter().max().unwrap_or(0)).unwrap_or(usize::MAX)
    }

    /// The bytes of temporaries that are alive at each step, repeated ones included.
    fn levels(&self) -> Vec<i128> {
        let visits = self.visits();
        let mut spans = vec![[None; 2]; self.program.buffers.len()];
        for (now, Execution { step, copies }) in visits.iter().enumerate() {
            for id in self.footprints[*step].buffers().filter(|&id| self.is_temporary(id)) {
                spans[id.index()][usize::from(copies.contains(&id))].get_or_insert((now, now)).1 = now;
            }
        }
        let mut changes = vec![0i128; visits.len() + 1];
        for (spans, buffer) in spans.into_iter().zip(&self.program.buffers) {
            for (first, last) in spans.into_iter().flatten() {
                changes[first] += buffer.bytes() as i128;
                changes[last + 1] -= buffer.bytes() as i128;
            }
        }
        running_sums(changes)
    }

    /// The steps on either side of a buffer's longest idle time, if it could be made again for the second.
    fn gap(&self, id: BufferId) -> Option<(usize, usize)> {
        let (users, writers) = (&self.users[id.index()], &self.writers[id.index()]);
        let complete = *writers.last().filter(|_| self.is_temporary(id))?;
        let gaps = users.windows(2).map(|pair| (pair[0], pair[1])).filter(|gap| gap.0 >= complete);
        let (last, next) = gaps.max_by_key(|(last, next)| next - last)?;
        (next > last + 1 && writers.iter().all(|&at| next <= self.repeatable_until[at]))
            .then_some((last, next))
    }

    fn buffers(&self) -> impl Iterator<Item = BufferId> + use<> {
        (0..self.program.buffers.len() as u32).map(BufferId)
    }

    /// Drops the values that save the most for the least work until the peak is at most `bytes`, or no
    /// drop lowers it. Tells whether it has dropped any.
    pub fn drop_down_to(&mut self, bytes: usize) -> bool {
        let times: Vec<_> = (self.program.steps.iter().map(|step| step.work(self.program)))
            .map(|work| work.operations + OPERATIONS_PER_BYTE * work.bytes)
            .collect();
        let first_peak = self.peak();
        let mut peak = first_peak;
        loop {
            let candidate = |id: BufferId| {
                let size = self.program.buffer(id).bytes();
                let (last, next) =
                    self.gap(id).filter(|gap| gap.0 < self.kept_until[id.index()] && size > peak >> 12)?;
                let makers = self.makers(&[id], next, &mut FxHashSet::default());
                Some((makers.iter().map(|&at| times[at]).sum::<f64>() / size as f64, last, id))
            };
            let mut candidates: Vec<_> = self.buffers().filter_map(candidate).collect();
            candidates.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
            let before = peak;
            for (_, last, id) in candidates {
                if peak <= bytes {
                    break;
                }
                let kept = std::mem::replace(&mut self.kept_until[id.index()], last);
                match self.peak() {
                    lower if lower < peak => peak = lower,
                    _ => self.kept_until[id.index()] = kept,
                }
            }
            if peak == before && peak > bytes {
                peak = self.drop_between_cuts(peak);
            }
            if peak == before || peak <= bytes {
                return peak < first_peak;
            }
        }
    }

    /// For each temporary that is complete before `turn`, its first step and its last up to there.
    fn spans_before(&self, turn: usize) -> Vec<(BufferId, usize, usize)> {
        let span = |id: BufferId| {
            self.writers[id.index()].last().filter(|&&at| at < turn && self.is_temporary(id))?;
            let users = &self.users[id.index()];
            Some((id, users[0], users[users.partition_point(|&at| at <= turn) - 1]))
        };
        self.buffers().filter_map(span).collect()
    }

    /// Single drops get stuck where a value's operands are long dead, and theirs too. This cuts the steps up to the
    /// peak into stretches, keeps what passes between them, and drops the rest. Gives the peak, which it never raises.
    fn drop_between_cuts(&mut self, mut peak: usize) -> usize {
        let whole: Vec<_> = self.users.iter().map(|users| users.last().copied().unwrap_or(0)).collect();
        let mut best = std::mem::replace(&mut self.kept_until, whole.clone());
        let Some((turn, _)) = self.levels().into_iter().enumerate().max_by_key(|&(_, level)| level) else {
            return peak;
        };
        let spans = self.spans_before(turn);
        // Before each step: the bytes that pass it, and those that have been made for use after the turn.
        let (mut passing, mut saved) = (vec![0i128; turn + 2], vec![0i128; turn + 2]);
        for &(id, first, last) in &spans {
            let bytes = self.program.buffer(id).bytes() as i128;
            passing[first + 1] += bytes;
            passing[last + 1] -= bytes;
            saved[first + 1] += if whole[id.index()] > turn { bytes } else { 0 };
        }
        let [passing, saved] = [passing, saved].map(running_sums);
        for count in STRETCHES {
            let place =
                |halves: i128| saved.partition_point(|&bytes| bytes < saved[turn] * halves / (2 * count));
            let cut =
                |at: i128| (place(2 * at - 1)..=place(2 * at + 1).min(turn)).min_by_key(|&at| passing[at]);
            let cuts: Vec<_> = (1..=count).filter_map(cut).collect();
            self.kept_until.clone_from(&whole);
            for &(id, first, last) in &spans {
                if let Some(&next) = cuts.get(cuts.partition_point(|&cut| cut <= first)) {
                    self.kept_until[id.index()] = if next <= last { usize::MAX } else { last };
                }
            }
            let lower = self.peak();
            if lower < peak {
                (peak, best) = (lower, self.kept_until.clone());
            }
        }
        self.kept_until = best;
        peak
    }

    /// The program with the repeated steps, and for each of its steps the position of the old one.
    pub fn apply(&self) -> (Program, Vec<usize>) {
        let mut program = Program { buffers: self.program.buffers.clone(), ..Program::default() };
        let (mut second, mut sources) = (FxHashMap::default(), Vec::new());
        for Execution { step: at, copies } in self.visits() {
            for &id in &copies {
                let buffer = self.program.buffer(id);
                second
                    .entry(id)
                    .or_insert_with(|| program.add_buffer(buffer.dtype, buffer.len, Place::Arena(0)));
            }
            let mut step = self.program.steps[at].clone();
            step.rename(&|id| if copies.contains(&id) { second[&id] } else { id });
            program.steps.push(step);
            sources.push(at);
        }
        (program, sources)
    }
}

#[cfg(test)]
mod tests {
    use anfora_core::DType;
    use anfora_program::Role;

    use super::*;
    use crate::check::tests::copy;

    #[test]
    fn a_repeated_loop_follows_the_first_values_that_it_replaces() {
        let (input, output, first, second) = (0, 1, 2, 3);
        let body = vec![copy(input, first), copy(input, second)];
        let repeat = Step::Repeat { count: 2, inductions: Vec::new(), body, independent: false };
        let steps = vec![copy(input, second), repeat, copy(first, output), copy(second, output)];
        let mut program = Program { steps, ..Program::default() };
        for place in
            [Place::Argument(Role::Input), Place::Argument(Role::Output), Place::Arena(0), Place::Arena(0)]
        {
            program.add_buffer(DType::F32, 32, place);
        }
        let mut recomputation = Recomputation::new(&program);
        recomputation.kept_until.fill(1);
        assert_eq!(recomputation.apply().1, [0, 1, 0, 1, 2, 3]);
    }

    #[test]
    fn a_chain_whose_links_are_dead_is_cut_into_stretches() {
        const LAYERS: u32 = 36;
        let (input, output) = (0, 1);
        let link = |layer: u32| if layer == 0 { input } else { 2 * layer };
        // Each layer makes a link for the next, and a value that is used only on the way back.
        let forward = (1..=LAYERS).flat_map(|at| [copy(link(at - 1), link(at)), copy(link(at), 2 * at + 1)]);
        let backward = (1..=LAYERS).rev().map(|at| copy(2 * at + 1, output));
        let mut program = Program { steps: forward.chain(backward).collect(), ..Program::default() };
        let arguments = [Place::Argument(Role::Input), Place::Argument(Role::Output)];
        for place in arguments.into_iter().chain(vec![Place::Arena(0); 2 * LAYERS as usize]) {
            program.add_buffer(DType::F32, 32, place);
        }
        let mut recomputation = Recomputation::new(&program);
        let whole = recomputation.peak();
        assert!(recomputation.drop_between_cuts(whole) < whole / 2);
        assert!(recomputation.apply().1.len() < 5 * LAYERS as usize);
    }
}
