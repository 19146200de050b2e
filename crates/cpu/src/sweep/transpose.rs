//! A sweep that only transposes, a square of 16-byte rows at a time.

use anfora_core::DType;
use bytemuck::Zeroable;

use super::{Points, SweepOperand};
use crate::memory::{CACHE_LINE, prefetch};

const ROW_BYTES: usize = 16;

/// Copies the first operand to the second. One of them is adjacent along the lanes, and the other along the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transposer {
    size: usize,
    /// How many bytes further on the operand that is adjacent along the rows is prefetched.
    pub ahead: isize,
}

impl Transposer {
    pub fn of(dtype: DType) -> Option<Self> {
        matches!(dtype.size(), 2 | 4).then_some(Self { size: dtype.size(), ahead: 0 })
    }

    /// The elements along a side of a square. Fewer lanes than that are moved one by one.
    pub fn side(self) -> usize {
        ROW_BYTES / self.size
    }

    /// # Safety
    /// Both operands must be valid at every point, and must not overlap.
    pub unsafe fn call(self, operands: &[SweepOperand], Points { rows, lanes, .. }: Points) {
        let is_load = operands[1].lane_step == self.size as isize;
        let [across, along] = if is_load { [operands[0], operands[1]] } else { [operands[1], operands[0]] };
        let plane = Plane { across, along, is_load, rows, lanes, ahead: self.ahead };
        // SAFETY: the caller's promise, and each loop gets at least the rows and lanes that it takes at once.
        unsafe {
            match (self.size, rows) {
                (2, _) if lanes < 8 => plane.one_by_one::<u16>(),
                (2, 8..) => plane.in_squares::<u16, 8, 8>(),
                (2, 4..) => plane.in_squares::<u16, 8, 4>(),
                (2, 3) => plane.in_squares::<u16, 8, 3>(),
                (2, _) => plane.one_by_one::<u16>(),
                _ if lanes < 4 => plane.one_by_one::<u32>(),
                (_, 4..) => plane.in_squares::<u32, 4, 4>(),
                (_, 3) => plane.in_squares::<u32, 4, 3>(),
                _ => plane.one_by_one::<u32>(),
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Plane {
    /// The operands that are adjacent along the rows, and along the lanes.
    across: SweepOperand,
    along: SweepOperand,
    /// Whether the first is the source.
    is_load: bool,
    rows: usize,
    lanes: usize,
    ahead: isize,
}

impl Plane {
    #[inline(always)]
    fn at(self, row: usize, lane: usize) -> [*mut u8; 2] {
        [self.across, self.along]
            .map(|x| x.address.wrapping_offset(row as isize * x.row_step + lane as isize * x.lane_step))
    }

    unsafe fn one_by_one<T: Copy>(self) {
        for (lane, row) in (0..self.lanes).flat_map(|lane| (0..self.rows).map(move |row| (lane, row))) {
            let [across, along] = self.at(row, lane).map(<*mut u8>::cast::<T>);
            // SAFETY: the promise of `call`.
            unsafe { if self.is_load { *along = *across } else { *across = *along } }
        }
    }

    /// `SIDE` lanes and `ROWS` rows at a time. The last of either may overlap those before.
    unsafe fn in_squares<T, const SIDE: usize, const ROWS: usize>(self) {
        let starts =
            |extent: usize, step: usize| (0..extent).step_by(step).map(move |at| at.min(extent - step));
        let (lane_step, row_step) = (self.across.lane_step, self.along.row_step);
        // The processor prefetches lanes that follow each other closely.
        let is_distant = lane_step.unsigned_abs() > 2 * CACHE_LINE;
        let lines = if is_distant { (self.rows * size_of::<T>()).div_ceil(CACHE_LINE) } else { 0 };
        for lane in starts(self.lanes, SIDE) {
            for line in 0..lines {
                let first = self.at(0, lane)[0].wrapping_offset(self.ahead).wrapping_add(line * CACHE_LINE);
                (0..SIDE as isize).for_each(|lane| prefetch(first.wrapping_offset(lane * lane_step)));
            }
            for row in starts(self.rows, ROWS) {
                let [across, along] = self.at(row, lane);
                // SAFETY: the promise of `call`, as the square lies inside the points.
                unsafe {
                    match self.is_load {
                        true => square::<T, SIDE, SIDE, ROWS>(across, lane_step, along, row_step),
                        false => square::<T, SIDE, ROWS, SIDE>(along, row_step, across, lane_step),
                    }
                }
            }
        }
    }
}

/// Transposes `COUNT` lines of `LENGTH` elements, as a part of a square of `SIDE`.
#[inline(always)]
unsafe fn square<T, const SIDE: usize, const COUNT: usize, const LENGTH: usize>(
    from: *const u8,
    from_step: isize,
    to: *mut u8,
    to_step: isize,
) {
    let mut square = [Row::zeroed(); SIDE];
    // SAFETY: the caller's promise for the lines, none of which is longer than a `Row`.
    unsafe {
        for (line, row) in (0..).zip(&mut square[..COUNT]) {
            from.offset(line * from_step)
                .copy_to_nonoverlapping((&raw mut *row).cast(), LENGTH * size_of::<T>());
        }
        for _ in 0..SIDE.ilog2() {
            square =
                std::array::from_fn(|at| interleave::<T>(square[at / 2], square[(SIDE + at) / 2])[at % 2]);
        }
        for (line, row) in (0..).zip(&square[..LENGTH]) {
            to.offset(line * to_step)
                .copy_from_nonoverlapping((&raw const *row).cast(), COUNT * size_of::<T>());
        }
    }
}

#[cfg(target_arch = "x86_64")]
type Row = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Row = std::arch::aarch64::uint16x8_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Row = [u8; ROW_BYTES];

/// The elements of both rows in turn.
#[inline(always)]
fn interleave<T>(a: Row, b: Row) -> [Row; 2] {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE2.
    unsafe {
        use std::arch::x86_64::*;
        match size_of::<T>() {
            2 => [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)],
            _ => [_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)],
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every 64-bit Arm processor has NEON.
    unsafe {
        use std::arch::aarch64::*;
        let [x, y] = [vreinterpretq_u32_u16(a), vreinterpretq_u32_u16(b)];
        match size_of::<T>() {
            2 => [vzip1q_u16(a, b), vzip2q_u16(a, b)],
            _ => [vreinterpretq_u16_u32(vzip1q_u32(x, y)), vreinterpretq_u16_u32(vzip2q_u32(x, y))],
        }
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        let size = size_of::<T>();
        let byte = |at: usize| [a, b][at / size % 2][at / size / 2 * size + at % size];
        [0, ROW_BYTES].map(|first| std::array::from_fn(|at| byte(first + at)))
    }
}
