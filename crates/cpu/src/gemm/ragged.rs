//! The rows and the terms of a matmul that count in this run.
//!
//! Invariant: the pieces along `k` follow from the data alone, so the threads change no bit.

use std::ops::Range;

use crate::memory::Context;
use crate::nest::{Access, Span};

/// A smaller matmul takes a few tens of microseconds, which leaves little to pay for the kernels that make its mask.
pub const MIN_LIVE_WORK: usize = 1 << 22;

/// Fewer dead terms than this take less time than storing the sums and loading them again.
const MIN_GAP: usize = 16;

/// Like an operand, each access has strides along the box, and then one more.
#[derive(Clone)]
pub enum Ragged {
    LiveRows(Access),
    LiveTerms(Access),
    Groups { ends: Access, count: usize, stride: isize },
    Ranges(Access),
}

/// Booleans or `i32` along one axis.
#[derive(Clone, Copy)]
pub struct Line {
    start: *const u8,
    step: isize,
}

impl Line {
    pub fn new(access: &Access, axis: usize, spans: &[Span], context: &Context) -> Self {
        Self { start: access.corner(spans, context), step: access.strides[axis] }
    }

    /// # Safety
    /// The line must have this element, and of this type.
    pub unsafe fn get<T: Copy>(self, at: usize) -> T {
        // SAFETY: the caller's promise.
        unsafe { *self.start.offset(at as isize * self.step).cast::<T>() }
    }

    /// # Safety
    /// The line must have these booleans.
    pub unsafe fn first_live(self, mut range: Range<usize>) -> Option<usize> {
        // SAFETY: the caller's promise.
        range.find(|&at| unsafe { self.get::<u8>(at) } != 0)
    }
}

/// The terms that a task sums, in pieces that each lie within one block of `depth`.
pub struct Pieces {
    pub terms: Range<usize>,
    pub depth: usize,
    /// A piece starts at a multiple of this.
    pub granule: usize,
    pub live: Option<Line>,
}

impl Pieces {
    /// # Safety
    /// `live` must have a boolean for each term.
    pub unsafe fn take(&mut self) -> Option<Range<usize>> {
        let first_live = |mut range: Range<usize>| match self.live {
            // SAFETY: the caller's promise.
            Some(live) => unsafe { live.first_live(range) },
            None => range.next(),
        };
        let start = first_live(self.terms.clone())? / self.granule * self.granule;
        let limit = self.terms.end.min((start / self.depth + 1) * self.depth);
        let mut end = if self.live.is_some() { start + 1 } else { limit };
        while let Some(next) = first_live(end..limit.min(end + MIN_GAP)) {
            end = next + 1;
        }
        self.terms.start = end.next_multiple_of(self.granule).min(limit);
        Some(start..self.terms.start)
    }
}

/// Each group's rows are cut into tiles of at most `height`, and so are the rows after them. Gives one of those tiles,
/// and its group.
///
/// # Safety
/// `ends` must have `count` elements.
pub unsafe fn tile(
    ends: Line,
    [count, rows, height]: [usize; 3],
    mut index: usize,
) -> Option<(Span, Option<usize>)> {
    let mut start = 0;
    for group in (0..count).map(Some).chain([None]) {
        // SAFETY: the caller's promise.
        let end = group.map_or(rows as i64, |group| unsafe { ends.get::<i32>(group) }.into());
        let len = anfora_program::Ragged::range(start as i64, end, rows).len();
        let tiles = len.div_ceil(height);
        if index < tiles {
            let [from, to] = [index, index + 1].map(|index| start + len * index / tiles);
            return Some((Span { start: from, len: to - from }, group));
        }
        (start, index) = (start + len, index - tiles);
    }
    None
}
