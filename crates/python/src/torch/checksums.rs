use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use pyo3::prelude::*;

/// Threads take pieces of this size, and each thread is worth starting for this many of them.
const PIECE_BYTES: usize = 1 << 18;
const PIECES_PER_THREAD: usize = 8;

/// A checksum of each span of host memory, given by its address and its bytes.
#[pyfunction]
#[allow(unsafe_code)]
pub fn checksums(py: Python<'_>, spans: Vec<(usize, usize)>, threads: usize) -> Vec<u32> {
    let pieces_of = |at: usize| (0..spans[at].1).step_by(PIECE_BYTES).map(move |start| (at, start));
    let pieces: Vec<_> = (0..spans.len()).flat_map(pieces_of).collect();
    let (sums, next) = (Vec::from_iter(spans.iter().map(|_| AtomicU32::new(0))), AtomicUsize::new(0));
    let work = || {
        while let Some(&(at, start)) = pieces.get(next.fetch_add(1, Relaxed)) {
            let (address, bytes) = spans[at];
            // SAFETY: `anfora.torch` holds the tensors that these spans are the memory of.
            let piece = unsafe {
                std::slice::from_raw_parts((address + start) as *const u8, PIECE_BYTES.min(bytes - start))
            };
            // With its place in the sum, a piece that has moved counts as changed.
            let mut sum = crc32fast::Hasher::new_with_initial((start / PIECE_BYTES) as u32);
            sum.update(piece);
            sums[at].fetch_add(sum.finalize(), Relaxed);
        }
    };
    let worth = spans.iter().map(|span| span.1).sum::<usize>() / (PIECE_BYTES * PIECES_PER_THREAD);
    py.detach(|| {
        std::thread::scope(|scope| {
            // The caller does the work of a thread that cannot be started.
            (1..threads.min(worth)).for_each(|_| _ = std::thread::Builder::new().spawn_scoped(scope, work));
            work();
        });
    });
    sums.into_iter().map(AtomicU32::into_inner).collect()
}
