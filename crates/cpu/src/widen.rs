//! Widens blocks of half floats to `f32`, for the microkernels that multiply only those.

use anfora_core::DType;
use half::{bf16, f16};

use crate::isa::Isa;

/// Rows of half floats, and the rows of `f32` that they become. Steps are in bytes.
#[derive(Clone, Copy)]
pub struct Rows {
    pub from: *const u8,
    /// To the next row, and to the next element of a row.
    pub from_steps: [isize; 2],
    pub to: *mut u8,
    pub to_step: isize,
    pub extents: [usize; 2],
}

/// # Safety
/// Both matrices must be valid for the extents, and the processor the one that [`for_type`] was told of.
pub type Widen = unsafe fn(Rows);

/// `None` unless the type is a half float.
pub fn for_type(dtype: DType, isa: Isa) -> Option<Widen> {
    Some(match (dtype, isa.vectors()) {
        (DType::BF16, crate::Vectors::Portable) => portable::<true>,
        (DType::F16, crate::Vectors::Portable) => portable::<false>,
        #[cfg(target_arch = "aarch64")]
        (DType::BF16, _) => neon::<true>,
        #[cfg(target_arch = "aarch64")]
        (DType::F16, _) => neon::<false>,
        #[cfg(target_arch = "x86_64")]
        (DType::BF16, _) => avx2::<true>,
        #[cfg(target_arch = "x86_64")]
        (DType::F16, _) => avx2::<false>,
        _ => return None,
    })
}

#[inline(always)]
fn one<const IS_BF16: bool>(bits: u16) -> f32 {
    if IS_BF16 { bf16::from_bits(bits).to_f32() } else { f16::from_bits(bits).to_f32() }
}

/// `eight` widens that many adjacent elements.
#[inline(always)]
unsafe fn in_eights<const IS_BF16: bool>(rows: Rows, eight: impl Fn([u16; 8]) -> [f32; 8]) {
    let Rows { from, from_steps: [row_step, step], to, to_step, extents: [count, length] } = rows;
    if step != 2 || length < 8 || count == 0 {
        // SAFETY: the promise of `Widen`.
        return unsafe { one_by_one::<IS_BF16>(rows) };
    }
    let is_dense = [row_step, to_step] == [2, 4].map(|size| size * length as isize);
    let [count, length] = if is_dense { [1, count * length] } else { [count, length] };
    for row in 0..count as isize {
        let (from, to) = (from.wrapping_offset(row * row_step), to.wrapping_offset(row * to_step));
        // SAFETY: as above.
        let widen = |at: usize| unsafe { *to.add(4 * at).cast() = eight(*from.add(2 * at).cast()) };
        let mut at = 0;
        while at + 16 < length {
            widen(at);
            widen(at + 8);
            at += 16;
        }
        // The last eights may overlap what is done.
        widen(length.saturating_sub(16));
        widen(length - 8);
    }
}

/// Inlined, it would take the registers of the usual case.
#[inline(never)]
unsafe fn one_by_one<const IS_BF16: bool>(rows: Rows) {
    let Rows { from, from_steps: [row_step, step], to, to_step, extents: [count, length] } = rows;
    for row in 0..count as isize {
        for at in 0..length as isize {
            // SAFETY: the promise of `Widen`.
            unsafe {
                let half = *from.offset(row * row_step + at * step).cast();
                *to.offset(row * to_step + 4 * at).cast() = one::<IS_BF16>(half);
            }
        }
    }
}

unsafe fn portable<const IS_BF16: bool>(rows: Rows) {
    // SAFETY: the caller makes the same promise.
    unsafe { in_eights::<IS_BF16>(rows, |halves| halves.map(one::<IS_BF16>)) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn avx2<const IS_BF16: bool>(rows: Rows) {
    use std::arch::x86_64::*;
    let eight = |halves: [u16; 8]| match IS_BF16 {
        true => bytemuck::cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(bytemuck::cast(halves)))),
        false => bytemuck::cast(_mm256_cvtph_ps(bytemuck::cast(halves))),
    };
    // SAFETY: the caller makes the same promise.
    unsafe { in_eights::<IS_BF16>(rows, eight) }
}

#[cfg(target_arch = "aarch64")]
unsafe fn neon<const IS_BF16: bool>(rows: Rows) {
    use std::arch::aarch64::{float32x4_t, uint16x8_t};
    macro_rules! widened {
        ($halves:expr, $($instruction:literal),*) => {{
            let (low, high): (float32x4_t, float32x4_t);
            std::arch::asm!(
                $($instruction,)*
                out(vreg) low, out(vreg) high, in(vreg) $halves,
                options(pure, nomem, nostack, preserves_flags),
            );
            bytemuck::cast([low, high])
        }};
    }
    // SAFETY: the caller makes the same promise, and every processor with NEON has these instructions.
    unsafe {
        in_eights::<IS_BF16>(rows, |halves| {
            let halves: uint16x8_t = bytemuck::cast(halves);
            match IS_BF16 {
                true => widened!(halves, "shll {0:v}.4s, {2:v}.4h, 16", "shll2 {1:v}.4s, {2:v}.8h, 16"),
                false => widened!(halves, "fcvtl {0:v}.4s, {2:v}.4h", "fcvtl2 {1:v}.4s, {2:v}.8h"),
            }
        })
    }
}
