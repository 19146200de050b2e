//! How a fused kernel is dealt to threads. The choice depends on the kernel alone, never on the
//! device, so sums are combined in the same order everywhere.

use anfora_program::Kernel;

use super::axes::needs_whole_rows;
use crate::memory::Memory;
use crate::source::ThreadTiling;

pub const WARP: usize = 32;
const USUAL_THREADS: usize = 256;
const MOST_THREADS: usize = 1024;
/// About how many blocks fill a large device.
const FULL_GRID: usize = 512;
/// Smaller kernels wait on latency, not on bandwidth, and do better with a thread for each point.
const PACKED_POINTS: usize = 16384;

pub fn choose(memory: &Memory, kernel: &Kernel) -> ThreadTiling {
    let (whole_rows, length) = (needs_whole_rows(kernel), kernel.row_length());
    let across: Vec<_> = kernel.outputs.iter().filter(|output| output.across_rows.is_some()).collect();
    let (reduced_axes, kept_axes): (Vec<_>, Vec<_>) = (0..kernel.row_axis)
        .partition(|&axis| !across.is_empty() && across.iter().all(|output| output.combines(axis)));
    let reduced: usize = reduced_axes.iter().map(|&axis| kernel.extents[axis]).product();
    let (kept, points) = (kernel.row_count() / reduced, kernel.row_count() * length);

    let can_pack = kernel.extents.last().is_some_and(|extent| extent.is_multiple_of(4))
        && kernel.reads().chain(kernel.writes()).any(|view| memory.is_packed(view, 4));
    let lanes = if can_pack && (points >= PACKED_POINTS || whole_rows && length >= 4 * WARP) { 4 } else { 1 };
    let packs = length / lanes;

    let resident_chunks = if lanes == 1 { 8 } else { 4 };
    let group = if whole_rows {
        packs.div_ceil(resident_chunks).next_power_of_two().clamp(WARP, MOST_THREADS)
    } else {
        // Narrow strips of columns let one block see all of a short column.
        let narrowest = if points < 1 << 21 { 8 } else { WARP };
        (USUAL_THREADS / reduced.next_power_of_two()).max(narrowest)
    };
    let group = group.min(packs.next_power_of_two());
    let (chunks, segments) = if whole_rows { (packs.div_ceil(group), 1) } else { (1, packs.div_ceil(group)) };

    // A second launch to add up the parts costs about as much as this many iterations in one block. What
    // needs only the kernel's other outputs does not wait for it.
    let cheap_iterations = if whole_rows || across.len() < kernel.outputs.len() { 2 } else { 8 };
    let fits = |threads: usize| reduced <= threads / group * cheap_iterations;
    let is_light = chunks * lanes <= 4 && kept * segments < FULL_GRID / 2;
    let is_crowded = reduced * group > USUAL_THREADS * cheap_iterations / 2;
    let threads =
        if is_light && is_crowded && fits(MOST_THREADS) { MOST_THREADS } else { USUAL_THREADS.max(group) };
    let reducers = reduced.next_power_of_two().min(threads / group);
    let keepers = (threads / (group * reducers)).min(kept.next_power_of_two().max(WARP / (group * reducers)));
    let wanted = FULL_GRID.div_ceil(kept.div_ceil(keepers) * segments);
    let parts = if fits(threads) { 1 } else { wanted.min(reduced.div_ceil(reducers * cheap_iterations / 2)) };

    let resident = chunks <= resident_chunks;
    ThreadTiling {
        reduced_axes,
        kept_axes,
        lanes,
        group,
        segments,
        chunks,
        resident,
        reducers,
        parts,
        keepers,
    }
}
