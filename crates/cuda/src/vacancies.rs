//! The parts of the planner's arena that are empty for a while. The arena is full only at the step's peak, so scratch
//! memory and the copies of inputs can mostly lie there.

use std::ops::Range;

use anfora_program::{BufferId, Place, Program};

use crate::memory::ALIGNMENT;

/// Time goes in periods of several steps, and in so few that finding all their vacancies is cheap.
const LEAST_STEPS: usize = 4;
const MOST_PERIODS: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Vacancies {
    arena_bytes: usize,
    steps_per_period: usize,
    /// For each buffer, the first and the last period in which it is used.
    lifetimes: Vec<Option<[usize; 2]>>,
    /// The bytes that are taken, in ascending order, each with such periods.
    taken: Vec<(Range<usize>, [usize; 2])>,
}

impl Vacancies {
    pub fn new(program: &Program) -> Self {
        let steps_per_period = program.steps.len().div_ceil(MOST_PERIODS).max(LEAST_STEPS);
        let mut lifetimes = vec![None; program.buffers.len()];
        for (at, step) in program.steps.iter().enumerate() {
            let period = at / steps_per_period;
            step.footprint()
                .buffers()
                .for_each(|id| lifetimes[id.index()].get_or_insert([period; 2])[1] = period);
        }
        let in_arena = program.buffers.iter().zip(&lifetimes).filter_map(|(buffer, &lifetime)| {
            let Place::Arena(offset) = buffer.place else { return None };
            Some((offset..offset + buffer.bytes(), lifetime?))
        });
        let mut taken: Vec<_> = in_arena.collect();
        taken.sort_by_key(|(bytes, _)| bytes.start);
        Self { arena_bytes: program.arena_bytes, steps_per_period, lifetimes, taken }
    }

    pub fn period_of(&self, step: usize) -> usize {
        step / self.steps_per_period
    }

    /// The most bytes that are empty in a period and its neighbours, whose steps may run beside its own.
    pub fn around(&self, period: usize) -> Range<usize> {
        self.largest([period.saturating_sub(1), period + 1])
    }

    /// Takes bytes for an input, from the start of the run until its last use.
    pub fn take(&mut self, input: BufferId, bytes: usize) -> Option<usize> {
        let periods = [0, self.lifetimes[input.index()].map_or(0, |[_, last]| last)];
        let start = Some(self.largest(periods)).filter(|vacancy| vacancy.len() >= bytes)?.start;
        let place = self.taken.partition_point(|(bytes, _)| bytes.start < start);
        self.taken.insert(place, (start..start + bytes, periods));
        Some(start)
    }

    fn largest(&self, [first, last]: [usize; 2]) -> Range<usize> {
        let taken = self.taken.iter().filter(|(_, [from, until])| *from <= last && first <= *until);
        let (mut largest, mut start) = (0..0, 0);
        for bytes in taken.map(|(bytes, _)| bytes).chain([&(self.arena_bytes..self.arena_bytes)]) {
            largest = std::cmp::max_by_key(largest, start..bytes.start.max(start), Range::len);
            start = start.max(bytes.end.next_multiple_of(ALIGNMENT));
        }
        largest
    }
}

#[cfg(test)]
mod tests {
    use anfora_core::DType;
    use anfora_program::{Check, Role, Step, View};

    use super::*;

    #[test]
    fn a_vacancy_avoids_what_is_live_and_the_inputs_taken() {
        let mut program = Program { arena_bytes: 8192, ..Program::default() };
        let input = program.add_buffer(DType::I32, 256, Place::Argument(Role::Input));
        let [early, late] = [0, 3072].map(|offset| program.add_buffer(DType::I32, 500, Place::Arena(offset)));
        let used =
            (0..6 * LEAST_STEPS).map(|step| [input, early, early, late, late, late][step / LEAST_STEPS]);
        let values = used.map(|buffer| View { buffer, offset: 0, strides: vec![1] });
        program.steps =
            values.map(|values| Step::Check(Check { id: 0, len: 1, values, allowed: 0..1 })).collect();

        let mut vacancies = Vacancies::new(&program);
        assert_eq!([0, 2, 5].map(|period| vacancies.around(period)), [2048..8192, 5120..8192, 5120..8192]);
        assert_eq!([9000, 4096].map(|bytes| vacancies.take(input, bytes)), [None, Some(0)]);
        assert_eq!(vacancies.around(0), 4096..8192);
    }
}
