//! Rounds floats to `bf16` in [pairs](super::pairs), so that a cast takes no pass of its own.

use super::pack::Matrix;
use super::vector::Vector;
#[cfg(target_arch = "x86_64")]
use crate::isa::Bf16Unit;
use crate::isa::Isa;

/// The words that are written at once.
pub const GRANULE: usize = 16;

/// Rounds so many lines of so many terms to so many words, which end in zeros.
///
/// # Safety
/// The processor must be the one that [`for_unit`] was told of, and `from` valid for the lines and terms. If its
/// lines are neighbours, those of `to` must be, and otherwise its words. That axis of `to` must be valid for whole
/// [granules](GRANULE). The two may be one matrix.
pub type Round = unsafe fn(from: Matrix, to: Matrix, [usize; 3]);

/// Unlike `bf16::from_f32` it has no branch, so loops of it become vector instructions.
#[inline(always)]
pub fn nearest_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if x.is_nan() { f32::NAN.to_bits() } else { nearest } >> 16) as u16
}

pub fn for_unit(isa: Isa) -> Round {
    match isa.bf16_unit() {
        #[cfg(target_arch = "x86_64")]
        Some(Bf16Unit::Avx512 | Bf16Unit::Amx) if Bf16Unit::Avx512.is_present() => avx512,
        _ => portable,
    }
}

/// Dense room at `start` for the words of `from`.
pub fn room(start: *mut u8, from: Matrix, [count, words]: [usize; 2]) -> Matrix {
    let padded = |length: usize| 4 * length.next_multiple_of(GRANULE) as isize;
    match from.step {
        4 => Matrix { start, step: 4, k_step: padded(count) },
        _ => Matrix { start, step: padded(words), k_step: 4 },
    }
}

/// `join` rounds two vectors into one, and `interleave` does so lane by lane.
#[inline(always)]
unsafe fn round<V: Vector<Element = f32>>(
    [from, to]: [Matrix; 2],
    [count, depth, words]: [usize; 3],
    join: impl Fn(V, V) -> V,
    interleave: impl Fn(V, V) -> V,
) {
    // SAFETY: the promise of `Round`. No word is written before the terms in its place have been read.
    unsafe {
        let load = |first: Matrix, left: usize| match left {
            GRANULE.. => V::load(first.start),
            _ => V::load_some(first.start, left),
        };
        if from.step == 4 {
            for word in 0..words {
                for line in (0..count).step_by(GRANULE) {
                    let term = |k: usize| load(from.at(line, k), if k < depth { count - line } else { 0 });
                    interleave(term(2 * word), term(2 * word + 1)).store(to.at(line, word).start);
                }
            }
        } else if from.k_step == 4 {
            for line in 0..count {
                for word in (0..words).step_by(GRANULE) {
                    let terms = |k: usize| load(from.at(line, k), depth.saturating_sub(k));
                    join(terms(2 * word), terms(2 * word + GRANULE)).store(to.at(line, word).start);
                }
            }
        } else {
            for (line, word) in (0..count).flat_map(|line| (0..words).map(move |word| (line, word))) {
                let term = |k: usize| if k < depth { *from.at(line, k).start.cast() } else { 0.0 };
                *to.at(line, word).start.cast() = [term(2 * word), term(2 * word + 1)].map(nearest_bf16);
            }
        }
    }
}

unsafe fn portable(from: Matrix, to: Matrix, extents: [usize; 3]) {
    type Floats = [f32; GRANULE];
    let join = |a: Floats, b: Floats| bytemuck::cast([a, b].map(|x| x.map(nearest_bf16)));
    let interleave = |low: Floats, high: Floats| {
        let pair = |at: usize| [low[at], high[at]].map(nearest_bf16);
        bytemuck::cast(std::array::from_fn::<_, GRANULE, _>(pair))
    };
    // SAFETY: the caller makes the same promise.
    unsafe { round([from, to], extents, join, interleave) }
}

/// `VCVTNE2PS2BF16` takes subnormal numbers for zeros, as the units would.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
unsafe fn avx512(from: Matrix, to: Matrix, extents: [usize; 3]) {
    use std::arch::x86_64::*;
    let order = bytemuck::cast(std::array::from_fn::<_, GRANULE, _>(|at| [at as u16, (GRANULE + at) as u16]));
    // SAFETY: both types are 64 bytes, of which any are valid.
    let join = |a, b| unsafe { std::mem::transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(b, a)) };
    let interleave =
        |a, b| _mm512_castsi512_ps(_mm512_permutexvar_epi16(order, _mm512_castps_si512(join(a, b))));
    // SAFETY: the caller makes the same promise.
    unsafe { round([from, to], extents, join, interleave) }
}
