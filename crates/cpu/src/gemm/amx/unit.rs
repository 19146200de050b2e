//! AMX's tile registers, and the microkernel that is written over them.
//!
//! A tile has 16 rows of 16 words. Four hold sums, two a strip of the tall operand, and two of the wide one.

use crate::gemm::pairs::PairDot;

/// The rows and columns of the sums that stay in the tiles.
pub const SIDE: usize = 32;
/// The pairs along `k` that one instruction takes.
pub const PAIRS: usize = 16;
/// A large matmul packs both operands in rows of [`SIDE`] words.
pub const ROW_BYTES: usize = 4 * SIDE;

/// # Safety
/// Only a processor that has the unit may make one. Addresses must be valid for 16 rows of 64 bytes.
pub trait Tiles {
    unsafe fn new() -> Self;
    unsafe fn zero<const T: usize>(&mut self);
    unsafe fn load<const T: usize>(&mut self, from: *const u8, step: usize);
    unsafe fn store<const T: usize>(&mut self, to: *mut u8, step: usize);
    /// `SUMS += A · B`, where each word is a pair of `bf16` along `k`.
    unsafe fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self);
}

/// A packed strip of each operand, and the rows of their sums.
#[derive(Clone, Copy)]
pub struct Strips {
    /// In chunks of [`SIDE`] rows by as many words along `k`.
    pub tall: *const u8,
    /// A row for each word along `k`.
    pub wide: *const u8,
    /// To the next row of the tall operand, to its next chunk, and to the next row of the wide one.
    pub steps: [usize; 3],
    /// Along `k`. It is a multiple of [`PAIRS`].
    pub words: usize,
    pub sums: *mut u8,
    pub sums_step: usize,
    pub accumulates: bool,
}

/// # Safety
/// The strips must be valid for their words, and the sums for [`SIDE`] rows and columns.
#[inline(always)]
pub unsafe fn multiply(tiles: &mut impl Tiles, strips: Strips) {
    let Strips { tall, wide, steps, words, sums, sums_step: step, accumulates } = strips;
    let [tall_step, chunk_step, wide_step] = steps;
    let half = SIDE / 2;
    let corners = [0, 4 * half, half * step, half * step + 4 * half].map(|offset| sums.wrapping_add(offset));
    // SAFETY: the caller's promise.
    unsafe {
        if accumulates {
            tiles.load::<0>(corners[0], step);
            tiles.load::<1>(corners[1], step);
            tiles.load::<2>(corners[2], step);
            tiles.load::<3>(corners[3], step);
        } else {
            tiles.zero::<0>();
            tiles.zero::<1>();
            tiles.zero::<2>();
            tiles.zero::<3>();
        }
        for word in (0..words).step_by(PAIRS) {
            let (a, b) = (tall.add(word / SIDE * chunk_step + word % SIDE * 4), wide.add(word * wide_step));
            tiles.load::<4>(a, tall_step);
            tiles.load::<6>(b, wide_step);
            tiles.dot::<0, 4, 6>();
            tiles.load::<7>(b.add(4 * half), wide_step);
            tiles.dot::<1, 4, 7>();
            tiles.load::<5>(a.add(half * tall_step), tall_step);
            tiles.dot::<2, 5, 6>();
            tiles.dot::<3, 5, 7>();
        }
        tiles.store::<0>(corners[0], step);
        tiles.store::<1>(corners[1], step);
        tiles.store::<2>(corners[2], step);
        tiles.store::<3>(corners[3], step);
    }
}

/// Slow, portable code with the same layout.
pub struct Model([[[f32; 16]; 16]; 8]);

impl Tiles for Model {
    unsafe fn new() -> Self {
        Self([[[f32::NAN; 16]; 16]; 8])
    }

    unsafe fn zero<const T: usize>(&mut self) {
        self.0[T] = [[0.0; 16]; 16];
    }

    unsafe fn load<const T: usize>(&mut self, from: *const u8, step: usize) {
        // SAFETY: the caller's promise.
        self.0[T] = std::array::from_fn(|row| unsafe { *from.add(row * step).cast() });
    }

    unsafe fn store<const T: usize>(&mut self, to: *mut u8, step: usize) {
        // SAFETY: the caller's promise.
        self.0[T].iter().enumerate().for_each(|(row, &words)| unsafe { *to.add(row * step).cast() = words });
    }

    unsafe fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        let (a, b) = (self.0[A], self.0[B]);
        for (sums, a) in self.0[SUMS].iter_mut().zip(a) {
            // SAFETY: the model of a dot product needs no instruction.
            *sums = a.into_iter().zip(b).fold(*sums, |sums, (pair, b)| unsafe { [pair; 16].dot(b, sums) });
        }
    }
}

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub mod hardware {
    use std::arch::asm;

    use super::Tiles;

    /// The registers of this thread, which are given up when it is dropped.
    pub struct Amx(());

    /// Palette 1, and eight tiles of 16 rows by 64 bytes.
    static CONFIGURATION: [u8; 64] = {
        let (mut bytes, mut tile) = ([0; 64], 0);
        bytes[0] = 1;
        while tile < 8 {
            (bytes[16 + 2 * tile], bytes[48 + tile]) = (64, 16);
            tile += 1;
        }
        bytes
    };

    // The compiler never puts values in tiles, and keeps these blocks in their order.
    impl Tiles for Amx {
        #[inline(always)]
        unsafe fn new() -> Self {
            // SAFETY: the caller's promise.
            unsafe { asm!("ldtilecfg [{}]", in(reg) CONFIGURATION.as_ptr(), options(nostack, readonly)) };
            Self(())
        }

        #[inline(always)]
        unsafe fn zero<const T: usize>(&mut self) {
            // SAFETY: the tiles are configured.
            unsafe { asm!("tilezero tmm{}", const T, options(nostack, nomem)) }
        }

        #[inline(always)]
        unsafe fn load<const T: usize>(&mut self, from: *const u8, step: usize) {
            // SAFETY: the caller's promise.
            unsafe {
                asm!("tileloadd tmm{}, [{} + {}]", const T, in(reg) from, in(reg) step, options(nostack, readonly))
            }
        }

        #[inline(always)]
        unsafe fn store<const T: usize>(&mut self, to: *mut u8, step: usize) {
            // SAFETY: the caller's promise.
            unsafe {
                asm!("tilestored [{} + {}], tmm{}", in(reg) to, in(reg) step, const T, options(nostack))
            }
        }

        #[inline(always)]
        unsafe fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
            // SAFETY: the tiles are configured.
            unsafe {
                asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const A, const B, options(nostack, nomem))
            }
        }
    }

    impl Drop for Amx {
        fn drop(&mut self) {
            // SAFETY: the processor has the unit. Tiles in use would be saved at every switch of threads.
            unsafe { asm!("tilerelease", options(nostack, nomem)) }
        }
    }
}
