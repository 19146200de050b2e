//! Hands out the memory that lowering needs within one step. It goes round a ring, so that steps which get different
//! parts of it can run side by side. The ring is a vacancy of the arena, or else [`Space::Scratch`].

use std::ops::Range;

use crate::memory::{ALIGNMENT, Address, Space, reserve};
use crate::vacancies::Vacancies;

const RING_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Scratch {
    /// The size of [`Space::Scratch`].
    pub bytes: usize,
    /// The part of it that has been handed out in this round. What lies before is kept.
    round: Range<usize>,
    /// The present period, its vacancy, and how far that has been handed out.
    period: Option<usize>,
    vacancy: Range<usize>,
    vacancy_end: usize,
}

impl Scratch {
    pub fn take(&mut self, bytes: usize) -> Address {
        if self.vacancy_end + bytes.next_multiple_of(ALIGNMENT) <= self.vacancy.end {
            return Address { space: Space::Temporaries, offset: reserve(&mut self.vacancy_end, bytes) };
        }
        let offset = reserve(&mut self.round.end, bytes);
        self.bytes = self.bytes.max(self.round.end);
        Address { space: Space::Scratch, offset }
    }

    /// Keeps for the whole run what has been taken before the first step.
    pub fn keep(&mut self) {
        self.round.start = self.round.end;
    }

    /// Comes before each outermost step.
    pub fn advance_to(&mut self, step: usize, vacancies: &Vacancies) {
        let period = vacancies.period_of(step);
        if self.period.replace(period) != Some(period) {
            self.vacancy = vacancies.around(period);
        }
        self.release();
    }

    /// Lets what is not kept be handed out again. The next step has half of the vacancy at least.
    pub fn release(&mut self) {
        if self.round.len() >= RING_BYTES {
            self.round.end = self.round.start;
        }
        if !(self.vacancy.start..=self.vacancy.start + self.vacancy.len() / 2).contains(&self.vacancy_end) {
            self.vacancy_end = self.vacancy.start;
        }
    }
}
