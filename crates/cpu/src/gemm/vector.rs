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
    /// The element need not be aligned: a pair of a window may start at any half float.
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
    /// Where words are pairs, the same for lines that are neighbours, into a given matrix.
    pub interleave: Option<Interleave>,
}

pub type Interleave = unsafe fn(from: Matrix, to: Matrix, [usize; 2]);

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
        $(#[target_feature(enable = $features)])?
        unsafe fn interleave(source: Matrix, to: Matrix, extents: [usize; 2]) {
            // SAFETY: the caller makes the same promise.
            unsafe { pairs::interleave(source, to, extents) }
        }
        Packing { wide, in_words, interleave: Some(interleave) }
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
                    let packing = Packing {
                        wide: pack::wide::<[f64; 4]>,
                        in_words: super::neon::in_quads,
                        interleave: None,
                    };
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
        [unsafe { element.cast::<T>().read_unaligned() }; N]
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
