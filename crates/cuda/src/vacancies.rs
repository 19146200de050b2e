//! The parts of the planner's arena that are empty for a while. The arena is full only at the step's peak, so scratch
//! memory, buckets and the copies of arguments can mostly lie there.

use std::ops::Range;

use anfora_program::{BufferId, Place, Program, Role};

use crate::memory::{ALIGNMENT, reserve};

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
        self.vacancies([period.saturating_sub(1), period + 1]).max_by_key(Range::len).unwrap_or_default()
    }

    /// Takes bytes for a buffer that has no place in the arena: a vacancy, or else more after `end`. An input needs them
    /// from the start of the run, and an output to its end.
    pub fn take(&mut self, id: BufferId, place: &Place, bytes: usize, end: &mut usize) -> usize {
        let [first, last] = self.lifetimes[id.index()].unwrap_or_default();
        let periods = match place {
            Place::Argument(Role::Input) => [0, last],
            Place::Argument(_) => [first, MOST_PERIODS],
            _ => [first, last],
        };
        let start = self.vacancies(periods).filter(|vacancy| vacancy.len() >= bytes).min_by_key(Range::len);
        let start = start.map_or_else(|| reserve(end, bytes), |vacancy| vacancy.start);
        let position = self.taken.partition_point(|(bytes, _)| bytes.start < start);
        self.taken.insert(position, (start..start.saturating_add(bytes), periods));
        self.arena_bytes = *end;
        start
    }

    fn vacancies(&self, [first, last]: [usize; 2]) -> impl Iterator<Item = Range<usize>> {
        let taken = self.taken.iter().filter(move |(_, [from, until])| *from <= last && first <= *until);
        let taken =
            taken.map(|(bytes, _)| bytes.clone()).chain(std::iter::once(self.arena_bytes..self.arena_bytes));
        taken.scan(0, |start: &mut usize, bytes| {
            let vacancy = *start..bytes.start.max(*start);
            *start = (*start).max(bytes.end.checked_next_multiple_of(ALIGNMENT)?);
            Some(vacancy)
        })
    }
}

#[cfg(test)]
mod tests {
    use anfora_core::DType;
    use anfora_program::{Check, Step, View};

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
        let (mut end, output) = (8192, Place::Argument(Role::Output));
        assert_eq!(vacancies.take(input, &program.buffer(input).place, 4096, &mut end), 0);
        assert_eq!(vacancies.around(0), 4096..8192);
        // The second finds room only after the arena, and the third has that before it.
        assert_eq!([3072, 4096].map(|bytes| vacancies.take(late, &output, bytes, &mut end)), [0, 8192]);
        assert_eq!((vacancies.take(early, &Place::Bucket, 10240, &mut end), end), (2048, 12288));
    }
}
