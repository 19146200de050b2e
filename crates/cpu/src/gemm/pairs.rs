//! Matmuls of `bf16` by dot products of pairs, as AVX512-BF16 has them.
//!
//! Two neighbours along `k` share a 32-bit word, the earlier in its low half. Packing and the microkernel take
//! such words for floats, so only the multiplication differs from that of `f32`.

use super::pack::Matrix;
use super::vector::Vector;

/// A vector that has the instruction, or stands in for one that has.
pub trait PairDot: Vector<Element = f32> {
    /// Adds to each lane of `sums` the two products of that lane's pairs.
    ///
    /// # Safety
    /// The processor must have the instruction.
    unsafe fn dot(self, other: Self, sums: Self) -> Self;

    /// As [`Vector::store_bf16`], but a subnormal sum may become zero.
    ///
    /// # Safety
    /// As for both of those.
    #[inline(always)]
    unsafe fn store_sums(self, to: *mut u8) {
        // SAFETY: the caller makes the same promise.
        unsafe { self.store_bf16(to) }
    }
}

#[cfg(target_arch = "x86_64")]
impl PairDot for std::arch::x86_64::__m512 {
    #[inline(always)]
    unsafe fn dot(self, other: Self, sums: Self) -> Self {
        use std::arch::x86_64::{__m512bh, _mm512_dpbf16_ps};
        let pairs = std::mem::transmute::<Self, __m512bh>;
        // SAFETY: the caller's promise. Both types are 64 bytes, of which any are valid.
        unsafe { _mm512_dpbf16_ps(sums, pairs(self), pairs(other)) }
    }

    #[inline(always)]
    unsafe fn store_sums(self, to: *mut u8) {
        use std::arch::x86_64::{__m256bh, _mm512_cvtneps_pbh};
        // SAFETY: the caller's promise.
        unsafe { to.cast::<__m256bh>().write_unaligned(_mm512_cvtneps_pbh(self)) }
    }
}

/// A model of `VDPBF16PS` after Intel's manual: the high halves first, and subnormal numbers as zeros.
impl PairDot for [f32; 16] {
    // Copied into every unrolled tile, it would take longer to compile than the rest of the crate.
    #[inline(never)]
    unsafe fn dot(self, other: Self, sums: Self) -> Self {
        let flushed = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
        let halves =
            |word: f32| [word.to_bits() & !0xffff, word.to_bits() << 16].map(f32::from_bits).map(flushed);
        std::array::from_fn(|lane| {
            let (a, b) = (halves(self[lane]), halves(other[lane]));
            (0..2).fold(flushed(sums[lane]), |sum, at| flushed(a[at] * b[at] + sum))
        })
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Paired<V, const WIDTH: usize = 4>(V);

impl<V: PairDot, const WIDTH: usize> Vector for Paired<V, WIDTH> {
    type Element = f32;
    const WIDTH: usize = WIDTH;
    const SQUARE: usize = V::SQUARE;
    const TERMS: usize = 2;

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: the caller makes the same promise.
        Self(unsafe { V::zero() })
    }

    #[inline(always)]
    unsafe fn splat(element: *const u8) -> Self {
        // SAFETY: the caller makes the same promise.
        Self(unsafe { V::splat(element) })
    }

    #[inline(always)]
    unsafe fn load_some(from: *const u8, count: usize) -> Self {
        // SAFETY: the caller makes the same promise.
        Self(unsafe { V::load_some(from, count) })
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        // SAFETY: the caller makes the same promise.
        Self(unsafe { self.0.add(other.0) })
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        // SAFETY: the caller makes the same promise.
        Self(unsafe { self.0.dot(factor.0, addend.0) })
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u8) {
        // SAFETY: the caller makes the same promise.
        unsafe { self.0.store_sums(to) }
    }

    #[inline(always)]
    unsafe fn transpose(from: *const u8, from_step: isize, to: *mut u8, to_step: isize) {
        // SAFETY: the caller makes the same promise.
        unsafe { V::transpose(from, from_step, to, to_step) }
    }
}

/// `count` by `depth` half floats as words of pairs, with a zero after an odd last one. They are copied to `to`,
/// unless they lie so already.
///
/// # Safety
/// `source` must be valid for these extents, and `to` for the words.
#[inline(always)]
pub unsafe fn paired(source: Matrix, [count, depth]: [usize; 2], to: *mut u8) -> Matrix {
    if source.k_step == 2
        && (source.start.addr() | source.step.unsigned_abs() | (2 * depth)).is_multiple_of(4)
    {
        return Matrix { k_step: 4, ..source };
    }
    let words = depth.div_ceil(2);
    // SAFETY: the caller's promise.
    unsafe {
        if source.step == 2 {
            let to = Matrix { start: to, step: 4, k_step: 4 * count as isize };
            interleave(source, to, [count, depth]);
            return to;
        }
        let to_words = std::slice::from_raw_parts_mut(to.cast::<u32>(), count * words);
        for (line, words) in to_words.chunks_exact_mut(words).enumerate() {
            if source.k_step == 2 {
                words[depth.saturating_sub(1) / 2..].fill(0);
                words.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(source.at(line, 0).start, 2 * depth);
                continue;
            }
            let half =
                |k: usize| if k < depth { u32::from(*source.at(line, k).start.cast::<u16>()) } else { 0 };
            for (at, word) in words.iter_mut().enumerate() {
                *word = half(2 * at) | half(2 * at + 1) << 16;
            }
        }
    }
    Matrix { start: to, step: 4 * words as isize, k_step: 4 }
}

/// As [`paired`] for lines that are neighbours, as those of `to` must be.
///
/// # Safety
/// Both matrices must be valid for these extents.
#[inline(always)]
pub unsafe fn interleave(source: Matrix, to: Matrix, [count, depth]: [usize; 2]) {
    // SAFETY: the caller makes the same promise.
    unsafe {
        match count {
            // A whole panel is unrolled.
            64 => interleave_by::<16>(source, to, [64, depth]),
            16.. => interleave_by::<16>(source, to, [count, depth]),
            8.. => interleave_by::<8>(source, to, [count, depth]),
            _ => interleave_by::<1>(source, to, [count, depth]),
        }
    }
}

/// `N` lines at a time. The last of them may overlap those before.
#[inline(always)]
unsafe fn interleave_by<const N: usize>(source: Matrix, to: Matrix, [count, depth]: [usize; 2]) {
    for k in (0..depth).step_by(2) {
        let (next, kept) = if k + 1 < depth { (k + 1, !0) } else { (k, 0) };
        let (low, high, to) = (source.at(0, k).start, source.at(0, next).start, to.at(0, k / 2).start);
        for piece in 0..count.div_ceil(N) {
            let (line, mut words) = ((piece * N).min(count - N), [0; N]);
            // SAFETY: the promise of `interleave`.
            unsafe {
                let (low, high) =
                    (*low.add(2 * line).cast::<[u16; N]>(), *high.add(2 * line).cast::<[u16; N]>());
                for at in 0..N {
                    words[at] = u32::from(low[at]) | u32::from(high[at]) << 16 & kept;
                }
                *to.add(4 * line).cast() = words;
            }
        }
    }
}
