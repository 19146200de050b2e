//! Matmuls: by cuBLASLt where it is faster, and otherwise by a generated kernel.

use anfora_core::DType;
use anfora_program::simplify::LoopNest;
use anfora_program::{Destination, Kernel, Matmul, View};

use super::axes::needs_whole_rows;
use super::epilogue::{SplitEpilogue, epilogue_of, reading};
use super::{LaunchLowerer, Matmuls};
use crate::source::{self, MatmulTile};

impl LaunchLowerer<'_> {
    pub(super) fn matmul(&mut self, matmul: &Matmul) {
        let (operands, dtype) = (self.memory.dtype(matmul.a.buffer), matmul.accumulator);
        let (mut matmul, epilogue) = row_major(matmul);
        let tf32 = self.limits.tf32 && operands == DType::F32;
        let wants_library = match self.limits.tuning.matmuls {
            Matmuls::Fastest => operands.is_half() || library_is_faster(&matmul, tf32),
            Matmuls::Library | Matmuls::Pipeline(_) => true,
            Matmuls::Generated(_) => false,
        };
        let split = SplitEpilogue::new(&self.memory, &epilogue, operands);
        if let Some(pipeline) = self.pipeline_for(&matmul, &split, self.skips_padding) {
            return self.by_pipeline(&matmul, &split, pipeline);
        }
        if wants_library && self.by_library(&matmul, &epilogue, split, tf32).is_some() {
            return;
        }
        if operands != dtype {
            let Matmul { batch, m, n, k, a, b, .. } = &mut matmul;
            *a = self.widened(a, &[&batch[..], &[*m, *k]].concat());
            *b = self.widened(b, &[&batch[..], &[*k, *n]].concat());
        }
        let fits = |tile: &MatmulTile| {
            (tf32 || !tile.tf32) && tile.shared_len() * dtype.size() <= self.limits.shared_bytes
        };
        let tile = match self.limits.tuning.matmuls {
            Matmuls::Generated(tile) if fits(&tile) => tile,
            _ => fastest_tile(&matmul, self.limits.multiprocessors, fits),
        };
        if !epilogue.reduces_across_rows() && !needs_whole_rows(&epilogue) {
            return self.launch(source::matmul(&self.memory, &matmul, &epilogue, tile));
        }
        let sums = self.memory.scratch(dtype, &epilogue.extents);
        matmul.destination = Destination::Store(sums.clone());
        self.launch(source::matmul(&self.memory, &matmul, &epilogue_of(&matmul), tile));
        self.kernel(reading(epilogue, &sums));
    }

    /// A copy of half floats in `F32`, which repeats where they do.
    fn widened(&mut self, view: &View, extents: &[usize]) -> View {
        let distinct =
            extents.iter().zip(&view.strides).map(|(&extent, &stride)| if stride == 0 { 1 } else { extent });
        let distinct: Vec<_> = distinct.collect();
        let wide = self.memory.scratch(DType::F32, &distinct);
        self.copy(view, &wide, &distinct);
        wide
    }
}

/// Transposes a matmul and its epilogue if that makes the stores contiguous.
pub fn row_major(matmul: &Matmul) -> (Matmul, Kernel) {
    let (mut matmul, mut epilogue, rank) = (matmul.clone(), epilogue_of(matmul), matmul.batch.len());
    if matmul.m > 1
        && !epilogue.reduces_across_rows()
        && matmul.n > 1
        && epilogue.writes().all(|view| view.strides[rank] == 1 && view.strides[rank + 1] != 0)
    {
        std::mem::swap(&mut matmul.a, &mut matmul.b);
        std::mem::swap(&mut matmul.m, &mut matmul.n);
        // A mask of rows would now be one of columns.
        matmul.ragged.take_if(|live| live.view().strides[rank] != 0);
        epilogue.extents.swap(rank, rank + 1);
        let strides = epilogue.strides_mut().chain([&mut matmul.a.strides, &mut matmul.b.strides]);
        strides.for_each(|strides| strides.swap(rank, rank + 1));
    }
    (matmul, epilogue)
}

/// Generated kernels have no tile for large matmuls, and never share `k` among blocks.
fn library_is_faster(&Matmul { ref batch, m, n, k, .. }: &Matmul, tf32: bool) -> bool {
    let work = batch.iter().product::<usize>() as f64 * m as f64 * n as f64 * k as f64;
    work > if tf32 { 6e7 } else { 4e8 } || k > 4096
}

/// The tiles, each with the microseconds that it should take on Hopper: once, for each wave of blocks, for
/// each fetch along `k`, and for each fetch of each wave. The first fits every device.
pub const TILES: [(MatmulTile, [f64; 4]); 11] = [
    (tile([16, 16], [4, 4], 8, 32, false), [0.89, 0.14, 0.11, 0.09]),
    (tile([8, 8], [4, 4], 32, 128, false), [0.89, 0.18, 0.14, 0.19]),
    (tile([16, 16], [4, 4], 16, 128, false), [0.79, 0.35, 0.15, 0.35]),
    (tile([16, 32], [4, 4], 8, 64, false), [0.79, 0.25, 0.11, 0.33]),
    (tile([32, 32], [4, 4], 4, 32, false), [0.77, 0.26, 0.14, 0.27]),
    (tile([32, 64], [8, 4], 4, 32, false), [0.0, 1.1, 0.24, 0.36]),
    (tile([16, 16], [2, 4], 8, 128, true), [0.8, 0.25, 0.13, 0.25]),
    (tile([16, 32], [2, 8], 8, 64, true), [0.8, 0.25, 0.12, 0.19]),
    (tile([32, 32], [4, 4], 4, 64, true), [0.8, 0.26, 0.12, 0.25]),
    (tile([32, 64], [4, 4], 2, 32, true), [0.8, 0.4, 0.12, 0.19]),
    (tile([64, 64], [4, 8], 2, 32, true), [0.8, 0.7, 0.12, 0.26]),
];

const fn tile(block: [usize; 2], thread: [usize; 2], slices: usize, depth: usize, tf32: bool) -> MatmulTile {
    MatmulTile { block, thread, slices, depth, stages: 4, tf32 }
}

/// A `wave` is the blocks that run at once.
fn fastest_tile(
    &Matmul { ref batch, m, n, k, .. }: &Matmul,
    wave: usize,
    fits: impl Fn(&MatmulTile) -> bool,
) -> MatmulTile {
    let time = |(tile, [once, per_wave, per_fetch, per_both]): &(MatmulTile, [f64; 4])| {
        let blocks = batch.iter().product::<usize>() * m.div_ceil(tile.block[0]) * n.div_ceil(tile.block[1]);
        let (waves, fetches) = (blocks.div_ceil(wave) as f64, k.div_ceil(tile.depth) as f64);
        once + per_wave * waves + (per_fetch + per_both * waves) * fetches
    };
    let fitting = TILES.into_iter().filter(|(tile, _)| fits(tile));
    fitting.min_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or(TILES[0]).0
}
