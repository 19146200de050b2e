//! The vector types that the inner loops are written over, and those loops compiled for each.

use std::ops::{Add, Mul};

use anfora_core::DType;

use super::ahead::Prefetches;
use super::micro::{self, GemmBlock, Series, Sliver};
use super::pack::{self, Matrix};
use super::pairs::{self, Paired};
use super::rounding::nearest_bf16;
use crate::isa::{Bf16Unit, Isa};

/// # Safety
/// Each method may be called only on a processor that has the type's instructions, and with addresses
/// that are aligned for an element and valid for what it reads or writes.
pub trait Vector: Copy {
    type Element: Copy;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Element>();
    /// The vectors in a row of the register tile: 2 or 4.
    const WIDTH: usize;
    /// The side of the square that `transpose` moves. It divides `LANES`.
    const SQUARE: usize;
    /// The terms of a sum that one element of an operand holds.
    const TERMS: usize = 1;
    /// The bytes of such an element.
    const WORD: usize = size_of::<Self::Element>();
    /// The rows that one multiplication takes.
    const HEIGHT: usize = 1;

    unsafe fn zero() -> Self;
    unsafe fn splat(element: *const u8) -> Self;
    /// Reads fewer elements than there are lanes, and makes the rest zero.
    unsafe fn load_some(from: *const u8, count: usize) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    /// `self` must come from [`factor`](Self::factor).
    unsafe fn mul_add(self, other: Self, addend: Self) -> Self;
    unsafe fn transpose(from: *const u8, from_step: isize, to: *mut u8, to_step: isize);

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    /// Only for `f32`.
    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u8) {
        for lane in 0..Self::LANES {
            // SAFETY: the caller's promise.
            unsafe { *to.cast::<u16>().add(lane) = nearest_bf16(*(&raw const self).cast::<f32>().add(lane)) };
        }
    }

    /// The elements that lie `along` the first [`HEIGHT`](Self::HEIGHT) rows, ready to multiply a vector.
    #[inline(always)]
    unsafe fn factor(rows: &[*const u8], along: isize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::splat(rows[0].offset(along)) }
    }

    /// One step along `k`, for a register tile.
    #[inline(always)]
    unsafe fn add_products<const R: usize, const W: usize>(
        sums: &mut [[Self; W]; R],
        rows: [*const u8; R],
        along: isize,
        wide: *const u8,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut vectors = [Self::zero(); W];
            for (at, vector) in vectors.iter_mut().enumerate() {
                *vector = Self::load(wide.add(at * size_of::<Self>()));
            }
            for (sums, row) in sums.iter_mut().zip(&rows) {
                let factor = Self::factor(std::slice::from_ref(row), along);
                for (sum, &vector) in sums.iter_mut().zip(&vectors) {
                    *sum = factor.mul_add(vector, *sum);
                }
            }
        }
    }

    /// Puts the sums of a finished tile in their rows and columns.
    #[inline(always)]
    fn untangle<const R: usize, const W: usize>(_: &mut [[Self; W]; R]) {}
}

/// The inner loops for one vector type.
pub struct Loops {
    pub lanes: usize,
    width: usize,
    pub terms: usize,
    pub word: usize,
    pub multiply: unsafe fn(&GemmBlock, Sliver, &mut Prefetches),
    pub multiply_series: unsafe fn(&GemmBlock, &Series),
    pub pack_tall: unsafe fn(Matrix, usize, usize, *mut u8),
    pub packing: Packing,
}

/// The loops that AMX needs too.
pub struct Packing {
    pub wide: unsafe fn(Matrix, usize, usize, Matrix),
    /// Puts half floats, several along `k`, in the words that the microkernel takes.
    pub in_words: unsafe fn(Matrix, [usize; 2], *mut u8) -> Matrix,
}

macro_rules! packing {
    ($V:ty $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn wide(source: Matrix, columns: usize, depth: usize, panels: Matrix) {
            // SAFETY: the caller makes the same promise.
            unsafe { pack::wide::<$V>(source, columns, depth, panels) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn in_words(source: Matrix, extents: [usize; 2], to: *mut u8) -> Matrix {
            // SAFETY: the caller makes the same promise.
            unsafe { pairs::paired(source, extents, to) }
        }
        Packing { wide, in_words }
    }};
}

impl Packing {
    /// Into panels of 32 words.
    pub fn for_tiles(isa: Isa) -> Self {
        match isa.vectors() {
            #[cfg(target_arch = "x86_64")]
            crate::Vectors::Avx512 => packing!(Paired<std::arch::x86_64::__m512, 2>, "avx512f,avx2,fma"),
            _ => packing!(Paired<[f32; 16], 2>),
        }
    }
}

macro_rules! loops {
    ($V:ty $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn multiply(block: &GemmBlock, sliver: Sliver, prefetches: &mut Prefetches) {
            // SAFETY: the caller makes the same promise.
            unsafe { micro::multiply::<$V>(block, sliver, Some(prefetches)) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn multiply_series(first: &GemmBlock, series: &Series) {
            // SAFETY: the caller makes the same promise.
            unsafe { micro::multiply_series::<$V>(first, series) }
        }
        let (lanes, width, terms, word) = (<$V>::LANES, <$V>::WIDTH, <$V>::TERMS, <$V>::WORD);
        let pack_tall = pack::tall::<<$V as Vector>::Element>;
        let packing = packing!($V $(, $features)?);
        Loops { lanes, width, terms, word, multiply, multiply_series, pack_tall, packing }
    }};
}

impl Loops {
    pub fn new(isa: Isa, dtype: DType) -> &'static Self {
        match (isa.vectors(), dtype) {
            #[cfg(target_arch = "x86_64")]
            (crate::Vectors::Avx512, DType::F32) => {
                &const { loops!(std::arch::x86_64::__m512, "avx512f,avx2,fma") }
            }
            #[cfg(target_arch = "x86_64")]
            (crate::Vectors::Avx2, DType::F32) => &const { loops!(std::arch::x86_64::__m256, "avx2,fma") },
            #[cfg(target_arch = "x86_64")]
            (crate::Vectors::Avx2 | crate::Vectors::Avx512, _) => &const { loops!([f64; 4], "avx2,fma") },
            #[cfg(target_arch = "aarch64")]
            (crate::Vectors::Neon, DType::F32) => &const { loops!(super::neon::Floats) },
            (_, DType::F32) => &const { loops!([f32; 4]) },
            _ => &const { loops!([f64; 2]) },
        }
    }

    /// For two operands of `bf16`, if the processor multiplies those as they are.
    pub fn of_bf16(isa: Isa) -> Option<&'static Self> {
        Some(match isa.bf16_unit()? {
            #[cfg(target_arch = "x86_64")]
            Bf16Unit::Avx512 => {
                &const { loops!(Paired<std::arch::x86_64::__m512>, "avx512f,avx512bf16,avx2,fma") }
            }
            #[cfg(target_arch = "aarch64")]
            Bf16Unit::Neon => {
                &const {
                    // Packing only moves the quads, so it takes them for doubles.
                    let packing = Packing { wide: pack::wide::<[f64; 4]>, in_words: super::neon::in_quads };
                    Loops { pack_tall: pack::tall::<f64>, packing, ..loops!(super::neon::OfQuads) }
                }
            }
            Bf16Unit::ModelOfAvx512 => &const { loops!(Paired<[f32; 16]>) },
            _ => return None,
        })
    }

    /// The columns of a register tile.
    pub fn panel(&self) -> usize {
        self.lanes * self.width
    }
}

pub trait Float: Copy + Default + Add<Output = Self> + Mul<Output = Self> {
    fn fused(self, factor: Self, addend: Self) -> Self;
}

impl Float for f32 {
    #[inline(always)]
    fn fused(self, factor: Self, addend: Self) -> Self {
        self.mul_add(factor, addend)
    }
}

impl Float for f64 {
    #[inline(always)]
    fn fused(self, factor: Self, addend: Self) -> Self {
        self.mul_add(factor, addend)
    }
}

/// Arm always has fused multiplication and thirty-two vector registers.
const IS_ARM: bool = cfg!(target_arch = "aarch64");

/// Plain arrays, which the compiler keeps in whatever vector registers there are.
impl<T: Float, const N: usize> Vector for [T; N] {
    type Element = T;
    const WIDTH: usize = if IS_ARM { 4 } else { 2 };
    const SQUARE: usize = N;

    #[inline(always)]
    unsafe fn zero() -> Self {
        [T::default(); N]
    }

    #[inline(always)]
    unsafe fn splat(element: *const u8) -> Self {
        // SAFETY: the caller's promise.
        [unsafe { *element.cast() }; N]
    }

    #[inline(always)]
    unsafe fn load_some(from: *const u8, count: usize) -> Self {
        // SAFETY: the caller's promise.
        std::array::from_fn(|at| if at < count { unsafe { *from.cast::<T>().add(at) } } else { T::default() })
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        std::array::from_fn(|at| self[at] + other[at])
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        std::array::from_fn(|at| {
            if IS_ARM { self[at].fused(factor[at], addend[at]) } else { self[at] * factor[at] + addend[at] }
        })
    }

    #[inline(always)]
    unsafe fn transpose(from: *const u8, from_step: isize, to: *mut u8, to_step: isize) {
        // SAFETY: the caller's promise.
        unsafe {
            #[cfg(target_arch = "aarch64")]
            if (size_of::<T>(), N) == (4, 4) {
                return super::neon::transpose_4_by_4(from, from_step, to, to_step);
            }
            let rows: [Self; N] =
                std::array::from_fn(|row| Self::load(from.offset(row as isize * from_step)));
            (0..N).for_each(|column| rows.map(|row| row[column]).store(to.offset(column as isize * to_step)));
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Vector;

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
                    unsafe { $splat(*element.cast()) }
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
    vector!(
        __m256,
        2,
        _mm256_setzero_ps,
        _mm256_set1_ps,
        load_some_of_8,
        _mm256_add_ps,
        _mm256_fmadd_ps,
        round_8
    );
    vector!(
        __m512,
        4,
        _mm512_setzero_ps,
        _mm512_set1_ps,
        load_some_of_16,
        _mm512_add_ps,
        _mm512_fmadd_ps,
        round_16
    );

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
}
