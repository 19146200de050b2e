//! Orders of the rows. Each depends on the seed and the epoch alone, so a run can continue anywhere.

/// One round of SplitMix64.
fn mix(state: u64) -> u64 {
    let state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ (state >> 31)
}

/// `0..count` in a random order.
pub fn shuffled(count: usize, seed: u64, epoch: u64) -> Vec<usize> {
    let (mut rows, key): (Vec<_>, _) = ((0..count).collect(), mix(mix(seed) ^ epoch));
    rows.sort_by_cached_key(|&row| mix(key ^ mix(row as u64)));
    rows
}
