//! A sweep that only transposes, a square of 16-byte rows at a time. That is several times faster than moving lanes
//! one by one.

use anfora_core::DType;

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

    /// The elements along a side of a square.
    pub fn side(self) -> usize {
        ROW_BYTES / self.size
    }

    /// # Safety
    /// Both operands must be valid at every point, and must not overlap.
    pub unsafe fn call(self, operands: &[SweepOperand], Points { rows, lanes, .. }: Points) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.size {
                2 => transpose::<u16, 8>([operands[0], operands[1]], [rows, lanes], self.ahead),
                _ => transpose::<u32, 4>([operands[0], operands[1]], [rows, lanes], self.ahead),
            }
        }
    }
}

unsafe fn transpose<T: Copy, const SIDE: usize>(
    [from, to]: [SweepOperand; 2],
    [rows, lanes]: [usize; 2],
    ahead: isize,
) {
    let at = |operand: SweepOperand, row: usize, lane: usize| {
        operand.address.wrapping_offset(row as isize * operand.row_step + lane as isize * operand.lane_step)
    };
    if rows.min(lanes) < SIDE {
        for (lane, row) in (0..lanes).flat_map(|lane| (0..rows).map(move |row| (lane, row))) {
            // SAFETY: the promise of `call`.
            unsafe { *at(to, row, lane).cast::<T>() = *at(from, row, lane).cast() };
        }
        return;
    }
    // The last square overlaps the one before it.
    let starts = |extent: usize| (0..extent).step_by(SIDE).map(move |start| start.min(extent - SIDE));
    let (across, [from_step, to_step]) = match from.lane_step == size_of::<T>() as isize {
        true => (to, [from.row_step, to.lane_step]),
        false => (from, [from.lane_step, to.row_step]),
    };
    // The processor prefetches lanes that follow each other closely.
    let lines = match across.lane_step.unsigned_abs() > 2 * CACHE_LINE {
        true => (rows * size_of::<T>()).div_ceil(CACHE_LINE),
        false => 0,
    };
    for lane in starts(lanes) {
        for line in 0..lines {
            let first = at(across, 0, lane).wrapping_offset(ahead).wrapping_add(line * CACHE_LINE);
            (0..SIDE as isize).for_each(|lane| prefetch(first.wrapping_offset(lane * across.lane_step)));
        }
        for row in starts(rows) {
            let (from, to) = (at(from, row, lane), at(to, row, lane));
            // SAFETY: the promise of `call`, as the square lies inside the points.
            unsafe {
                let mut square: [Row; SIDE] = std::array::from_fn(|line| {
                    from.offset(line as isize * from_step).cast::<Row>().read_unaligned()
                });
                for _ in 0..SIDE.ilog2() {
                    square = std::array::from_fn(|line| {
                        interleave::<T>(square[line / 2], square[(SIDE + line) / 2])[line % 2]
                    });
                }
                for (line, row) in (0..).zip(square) {
                    to.offset(line * to_step).cast::<Row>().write_unaligned(row);
                }
            }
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
