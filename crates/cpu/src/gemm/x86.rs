//! The microkernel's vectors with AVX2 and AVX-512.

use std::arch::x86_64::*;

use super::vector::Vector;

macro_rules! vector {
    ($V:ty, $width:literal, $zero:ident, $splat:ident, $load_some:ident, $add:ident, $mul_add:ident, $store_bf16:ident) => {
        impl Vector for $V {
            type Element = f32;
            const WIDTH: usize = $width;
            const SQUARE: usize = 8;

            #[inline(always)]
            unsafe fn zero() -> Self {
                // SAFETY: the caller's promise.
                unsafe { $zero() }
            }

            #[inline(always)]
            unsafe fn splat(element: *const u8) -> Self {
                // SAFETY: the caller's promise.
                unsafe { $splat(element.cast::<f32>().read_unaligned()) }
            }

            #[inline(always)]
            unsafe fn load_some(from: *const u8, count: usize) -> Self {
                // SAFETY: the caller's promise.
                unsafe { $load_some(from.cast(), count) }
            }

            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                // SAFETY: the caller's promise.
                unsafe { $add(self, other) }
            }

            #[inline(always)]
            unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
                // SAFETY: the caller's promise.
                unsafe { $mul_add(self, factor, addend) }
            }

            #[inline(always)]
            unsafe fn store_bf16(self, to: *mut u8) {
                // SAFETY: the caller's promise.
                unsafe { to.cast::<[u16; Self::LANES]>().write(bytemuck::cast($store_bf16(self))) }
            }

            #[inline(always)]
            unsafe fn transpose(from: *const u8, from_step: isize, to: *mut u8, to_step: isize) {
                // SAFETY: the caller's promise.
                unsafe {
                    transpose_8_by_4(from, from_step, to, to_step);
                    transpose_8_by_4(from.add(16), from_step, to.offset(4 * to_step), to_step);
                }
            }
        }
    };
}
vector! { __m256, 2, _mm256_setzero_ps, _mm256_set1_ps, load_some_of_8, _mm256_add_ps, _mm256_fmadd_ps, round_8 }
vector! { __m512, 4, _mm512_setzero_ps, _mm512_set1_ps, load_some_of_16, _mm512_add_ps, _mm512_fmadd_ps, round_16 }

/// What rounding adds to a float, by the last bit that stays.
const INCREMENTS: i64 = 0x8000 << 32 | 0x7fff;

/// To the nearest `bf16`. A NaN becomes all ones.
#[inline(always)]
unsafe fn round_8(x: __m256) -> __m128i {
    // SAFETY: the promise of `Vector::store_bf16`.
    unsafe {
        let (bits, table) = (_mm256_castps_si256(x), _mm256_castsi256_ps(_mm256_set1_epi64x(INCREMENTS)));
        let increments = _mm256_castps_si256(_mm256_permutevar_ps(table, _mm256_srli_epi32::<16>(bits)));
        let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(x, x));
        let rounded = _mm256_or_si256(_mm256_add_epi32(bits, increments), is_nan);
        let high_halves = _mm256_shuffle_epi8(rounded, _mm256_set1_epi64x(0x0f0e_0b0a_0706_0302));
        _mm256_castsi256_si128(_mm256_permute4x64_epi64::<0b1000>(high_halves))
    }
}

#[inline(always)]
unsafe fn round_16(x: __m512) -> __m256i {
    // SAFETY: as above.
    unsafe {
        let (bits, table) = (_mm512_castps_si512(x), _mm512_castsi512_ps(_mm512_set1_epi64(INCREMENTS)));
        let increments = _mm512_castps_si512(_mm512_permutevar_ps(table, _mm512_srli_epi32::<16>(bits)));
        let is_number = _mm512_cmp_ps_mask::<_CMP_ORD_Q>(x, x);
        let rounded = _mm512_mask_add_epi32(_mm512_set1_epi32(!0), is_number, bits, increments);
        _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(rounded))
    }
}

#[inline(always)]
unsafe fn load_some_of_8(from: *const f32, count: usize) -> __m256 {
    // SAFETY: the promise of `Vector::load_some`. A lane that is masked out touches no memory.
    unsafe {
        let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
        _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), lanes))
    }
}

#[inline(always)]
unsafe fn load_some_of_16(from: *const f32, count: usize) -> __m512 {
    // SAFETY: as above.
    unsafe { _mm512_maskz_loadu_ps((1 << count) - 1, from) }
}

/// Loading rows into the halves of vectors saves the shuffles that would cross between halves.
#[inline(always)]
unsafe fn transpose_8_by_4(from: *const u8, from_step: isize, to: *mut u8, to_step: isize) {
    let row = |row: isize| from.wrapping_offset(row * from_step).cast();
    // SAFETY: the promise of `Vector::transpose`.
    unsafe {
        let (a, b) = (_mm256_loadu2_m128(row(4), row(0)), _mm256_loadu2_m128(row(5), row(1)));
        let (c, d) = (_mm256_loadu2_m128(row(6), row(2)), _mm256_loadu2_m128(row(7), row(3)));
        let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
        let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
        _mm256_shuffle_ps::<0x44>(ab_low, cd_low).store(to);
        _mm256_shuffle_ps::<0xee>(ab_low, cd_low).store(to.offset(to_step));
        _mm256_shuffle_ps::<0x44>(ab_high, cd_high).store(to.offset(2 * to_step));
        _mm256_shuffle_ps::<0xee>(ab_high, cd_high).store(to.offset(3 * to_step));
    }
}
