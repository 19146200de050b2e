//! How a fused kernel is dealt to threads. The order of its work depends on the kernel alone, never on the
//! device, so sums are combined in the same order everywhere.

use anfora_program::{Kernel, View};

use super::axes::needs_whole_rows;
use crate::memory::Memory;
use crate::source::ThreadTiling;

pub const WARP: usize = 32;
const USUAL_THREADS: usize = 256;
const MOST_THREADS: usize = 1024;
/// About how many blocks fill a large device.
const FULL_GRID: usize = 528;
/// Smaller kernels wait on latency, not on bandwidth, and do better with a thread for each point.
const PACKED_POINTS: usize = 16384;
/// The points of a row that a thread keeps in registers, if they come in packs.
const RESIDENT_POINTS: usize = 16;
/// From this length on, a row's last chunk may be short.
const LEAST_WITH_TAIL: usize = 1024;

/// The neighbouring points that a thread takes at once: those of one access to its widest elements.
fn lanes(memory: &Memory, kernel: &Kernel, whole_rows: bool) -> usize {
    let (length, last) = (kernel.row_length(), kernel.extents[kernel.extents.len() - 1]);
    let (points, views) = (kernel.row_count() * length, || kernel.reads().chain(kernel.writes()));
    let is_worth = |lanes: usize| points >= PACKED_POINTS * lanes / 4 || whole_rows && length >= lanes * WARP;
    let fits = |lanes: usize| last.is_multiple_of(lanes) || last == length && length >= LEAST_WITH_TAIL;
    // Eight wider elements would take two accesses, each with gaps between the threads.
    let is_swept = |view: &&View| !view.strides.contains(&0);
    let is_narrow = views().filter(is_swept).all(|view| memory.dtype(view.buffer).size() <= 2);
    let has_packed = |lanes: usize| {
        views().any(|view| {
            memory.is_packed(view, lanes) && (lanes == 4 || is_narrow && memory.dtype(view.buffer).is_half())
        })
    };
    [8, 4].into_iter().find(|&lanes| is_worth(lanes) && fits(lanes) && has_packed(lanes)).unwrap_or(1)
}

pub fn choose(memory: &Memory, kernel: &Kernel, shared_bytes: usize) -> ThreadTiling {
    let (whole_rows, length) = (needs_whole_rows(kernel), kernel.row_length());
    let across: Vec<_> = kernel.outputs.iter().filter(|output| output.across_rows.is_some()).collect();
    let (reduced_axes, kept_axes): (Vec<_>, Vec<_>) = (0..kernel.row_axis)
        .partition(|&axis| !across.is_empty() && across.iter().all(|output| output.combines(axis)));
    let reduced: usize = reduced_axes.iter().map(|&axis| kernel.extents[axis]).product();
    let (kept, points) = (kernel.row_count() / reduced, kernel.row_count() * length);

    let lanes = lanes(memory, kernel, whole_rows);
    let packs = length.div_ceil(lanes);

    let resident_chunks = RESIDENT_POINTS / lanes.max(2);
    let group = if whole_rows {
        let threads = packs.div_ceil(resident_chunks).next_power_of_two().max(WARP);
        // A longer row is swept several times. With two blocks on a multiprocessor, one reads while the other computes.
        if threads <= MOST_THREADS { threads } else { MOST_THREADS / 2 }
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
    // A few blocks too many would run after all the others.
    let wanted = (FULL_GRID / (kept.div_ceil(keepers) * segments)).max(1);
    let parts = if fits(threads) { 1 } else { wanted.min(reduced.div_ceil(reducers * cheap_iterations / 2)) };

    let resident = chunks <= resident_chunks;
    // The device keeps a kibibyte for each of the two blocks.
    let cache_bytes = if resident || !kernel.reduces_along_rows() { 0 } else { shared_bytes / 2 - 1024 };
    ThreadTiling {
        reduced_axes,
        kept_axes,
        lanes,
        group,
        segments,
        chunks,
        resident,
        cache_bytes,
        reducers,
        parts,
        keepers,
    }
}
