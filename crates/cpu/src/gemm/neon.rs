//! The microkernel's vectors on 64-bit Arm: of `f32`, and of sums whose operands are `bf16`.
//!
//! A register tile is six rows of sixteen sums, which leaves eight registers for the operands.

use std::arch::aarch64::*;
use std::arch::asm;

use super::pack::Matrix;
use super::vector::Vector;

/// The compiler would move the floats one by one.
///
/// # Safety
/// As for [`Vector::transpose`].
#[inline(always)]
pub unsafe fn transpose_4_by_4(from: *const u8, from_step: isize, to: *mut u8, to_step: isize) {
    // SAFETY: the caller's promise.
    unsafe {
        let [a, b, c, d] = [0, 1, 2, 3].map(|row| vld1q_f32(from.offset(row * from_step).cast()));
        let (ac, bd) = (vzipq_f32(a, c), vzipq_f32(b, d));
        let (first, last) = (vzipq_f32(ac.0, bd.0), vzipq_f32(ac.1, bd.1));
        for (at, column) in (0..).zip([first.0, first.1, last.0, last.1]) {
            vst1q_f32(to.offset(at * to_step).cast(), column);
        }
    }
}

/// The methods that do not multiply, for a wrapper of four floats.
macro_rules! sums_of_four {
    () => {
        type Element = f32;
        const WIDTH: usize = 4;
        const SQUARE: usize = 4;

        #[inline(always)]
        unsafe fn zero() -> Self {
            Self(bytemuck::Zeroable::zeroed())
        }

        #[inline(always)]
        unsafe fn splat(element: *const u8) -> Self {
            // SAFETY: the caller's promise.
            Self(unsafe { vld1q_dup_f32(element.cast()) })
        }

        #[inline(always)]
        unsafe fn load_some(from: *const u8, count: usize) -> Self {
            // SAFETY: the caller makes the same promise.
            Self(bytemuck::cast(unsafe { <[f32; 4]>::load_some(from, count) }))
        }

        #[inline(always)]
        unsafe fn add(self, other: Self) -> Self {
            // SAFETY: the caller's promise.
            Self(unsafe { vaddq_f32(self.0, other.0) })
        }

        #[inline(always)]
        unsafe fn transpose(from: *const u8, from_step: isize, to: *mut u8, to_step: isize) {
            // SAFETY: the caller makes the same promise.
            unsafe { <[f32; 4]>::transpose(from, from_step, to, to_step) }
        }
    };
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats(float32x4_t);

impl Vector for Floats {
    sums_of_four!();

    /// A load that fills all lanes would take a turn of the vector units, which a load of one does not.
    #[inline(always)]
    unsafe fn factor(rows: &[*const u8], along: isize) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { vld1q_lane_f32::<0>(rows[0].offset(along).cast(), vdupq_n_f32(0.0)) })
    }

    #[inline(always)]
    unsafe fn mul_add(self, other: Self, mut addend: Self) -> Self {
        // SAFETY: it only computes. With an intrinsic, the compiler would go back to filling all lanes.
        unsafe {
            asm!(
                "fmla {:v}.4s, {:v}.4s, {:v}.s[0]", inout(vreg) addend.0, in(vreg) other.0, in(vreg) self.0,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        addend
    }
}

/// Sums for `BFMMLA`, which multiplies two rows by two columns. An operand's element is a *quad*: four neighbours
/// along `k`, in 64 bits.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct OfQuads(float32x4_t);

impl Vector for OfQuads {
    sums_of_four!();
    const TERMS: usize = 4;
    const WORD: usize = 8;
    const HEIGHT: usize = 2;

    #[inline(always)]
    unsafe fn factor(rows: &[*const u8], along: isize) -> Self {
        // SAFETY: the caller's promise.
        Self(bytemuck::cast([0, 1].map(|row| unsafe { *rows[row].offset(along).cast::<u64>() })))
    }

    #[inline(always)]
    unsafe fn mul_add(self, other: Self, mut addend: Self) -> Self {
        // SAFETY: the caller's promise. Rust has no stable intrinsic for it.
        unsafe {
            asm!(
                ".arch_extension bf16",
                "bfmmla {:v}.4s, {:v}.8h, {:v}.8h", inout(vreg) addend.0, in(vreg) self.0, in(vreg) other.0,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        addend
    }

    /// Of the two vectors for two rows and four columns, each has both rows of two columns.
    #[inline(always)]
    unsafe fn add_products<const R: usize, const W: usize>(
        sums: &mut [[Self; W]; R],
        rows: [*const u8; R],
        along: isize,
        wide: *const u8,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut factors = [Self::zero(); R];
            for row in (0..R).step_by(2) {
                factors[row] = Self::factor(&rows[row..], along);
            }
            for pair in 0..2 * W {
                let columns = Self::load(wide.add(pair * size_of::<Self>()));
                for row in (0..R).step_by(2) {
                    let sum = &mut sums[row + pair % 2][pair / 2];
                    *sum = factors[row].mul_add(columns, *sum);
                }
            }
        }
    }

    #[inline(always)]
    fn untangle<const R: usize, const W: usize>(sums: &mut [[Self; W]; R]) {
        for [upper, lower] in sums.as_chunks_mut::<2>().0 {
            for (upper, lower) in upper.iter_mut().zip(lower) {
                let [[a, b], [c, d]]: [[u64; 2]; 2] = bytemuck::cast([upper.0, lower.0]);
                (upper.0, lower.0) = (bytemuck::cast([a, c]), bytemuck::cast([b, d]));
            }
        }
    }
}

/// `count` by `depth` half floats as quads, with zeros after the last. They are copied to `to`, unless they lie
/// so already.
///
/// # Safety
/// `source` must be valid for these extents, and `to` for the quads.
pub unsafe fn in_quads(source: Matrix, [count, depth]: [usize; 2], to: *mut u8) -> Matrix {
    if source.k_step == 2
        && (source.start.addr() | source.step.unsigned_abs() | (2 * depth)).is_multiple_of(8)
    {
        return Matrix { k_step: 8, ..source };
    }
    let half = |line: usize, k: usize| source.at(line, k).start.cast::<u16>();
    let (words, whole) = (depth.div_ceil(4), depth / 4);
    let quads = match source.step {
        2 => Matrix { start: to, step: 8, k_step: 8 * count as isize },
        _ => Matrix { start: to, step: 8 * words as isize, k_step: 8 },
    };
    // The lines and the quads along them that the fast loops cover.
    let mut done = (0, 0);
    // SAFETY: the caller's promise.
    unsafe {
        if source.step == 2 {
            done = (count - count % 8, whole);
            for word in 0..whole {
                for line in (0..done.0).step_by(8) {
                    let [a, b, c, d] = [0, 1, 2, 3].map(|at| vld1q_u16(half(line, 4 * word + at)));
                    vst4q_u16(quads.at(line, word).start.cast(), uint16x8x4_t(a, b, c, d));
                }
            }
        } else if source.k_step == 2 {
            done = (count, whole);
            for line in 0..count {
                quads.at(line, 0).start.copy_from_nonoverlapping(source.at(line, 0).start, 8 * whole);
            }
        }
        for line in 0..count {
            for word in if line < done.0 { done.1 } else { 0 }..words {
                let quad =
                    [0, 1, 2, 3].map(|at| 4 * word + at).map(|k| if k < depth { *half(line, k) } else { 0 });
                *quads.at(line, word).start.cast() = quad;
            }
        }
    }
    quads
}
