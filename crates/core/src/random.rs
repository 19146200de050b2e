//! Repeatable random bits: SplitMix64 for initial weights, shuffles and tests, and the hash behind dropout.

const INCREMENT: u64 = 0x9e37_79b9_7f4a_7c15;

/// One round of the generator, which also serves as a hash.
#[inline]
pub fn split_mix(state: u64) -> u64 {
    mix(state.wrapping_add(INCREMENT))
}

#[inline]
fn mix(state: u64) -> u64 {
    let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ (state >> 31)
}

/// The next bits of the stream that is in `state`.
#[inline]
pub fn split_mix_next(state: &mut u64) -> u64 {
    split_mix(std::mem::replace(state, state.wrapping_add(INCREMENT)))
}

/// The stream of `random_uniform` for a key and a site.
pub fn random_stream(key: i64, site: i64) -> u64 {
    mix(mix((key as u64).wrapping_add(1)).wrapping_add(site as u64))
}

/// The number in `[0, 1)` that `random_uniform` has at a position of a stream. The operator's expansion
/// spells the same hash in the IR, for kernels to fuse.
#[inline(always)]
pub fn uniform(stream: u64, position: u32) -> f32 {
    let mix = |x: u32| {
        let x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
        let x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
        x ^ (x >> 16)
    };
    let bits = mix(mix(position ^ stream as u32).wrapping_add((stream >> 32) as u32));
    (bits >> 8) as i32 as f32 / (1 << 24) as f32
}
