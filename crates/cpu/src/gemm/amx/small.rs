//! Small matrices that are in pairs already, as attention's are, multiplied where they lie.

use super::unit::{self, SIDE, Strips, Tiles};
use crate::gemm::{GemmBlock, Series};
use crate::isa::{Bf16Unit, Isa};

/// A loop like [`Loops::multiply_series`](crate::gemm::Loops), if the unit is AMX.
///
/// It asks for more: one matrix, contiguous rows in both operands, and a depth of whole tiles. The operands must be
/// valid up to a multiple of [`SIDE`] rows and columns, but may hold anything there.
pub fn amx_loop(isa: Isa) -> Option<unsafe fn(&GemmBlock, &Series)> {
    match isa.bf16_unit()? {
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        Bf16Unit::Amx if crate::isa::may_use_tiles() => Some(multiply::<unit::hardware::Amx>),
        Bf16Unit::ModelOfAmx => Some(multiply::<unit::Model>),
        _ => None,
    }
}

unsafe fn multiply<T: Tiles>(block: &GemmBlock, &Series { rows, .. }: &Series) {
    let (&GemmBlock { tall, panels, accumulates, .. }, step) = (block, block.result_step as usize);
    let mut edge = [[0f32; SIDE]; SIDE];
    // SAFETY: the caller's promise. Only whole tiles are summed in the result itself.
    unsafe {
        let mut tiles = T::new();
        for row in (0..rows).step_by(SIDE) {
            for column in (0..block.columns).step_by(SIDE) {
                let [height, width] = [rows - row, block.columns - column].map(|left| left.min(SIDE));
                let corner = block.result.add(row * step + 4 * column);
                let line = |at: usize| std::slice::from_raw_parts_mut(corner.add(at * step).cast(), width);
                let is_whole = [height, width] == [SIDE; 2];
                let copied = if is_whole { 0..0 } else { 0..height };
                for at in copied.clone().filter(|_| accumulates) {
                    edge[at][..width].copy_from_slice(line(at));
                }
                let (sums, sums_step) =
                    if is_whole { (corner, step) } else { (edge.as_mut_ptr().cast(), 4 * SIDE) };
                let strips = Strips {
                    tall: tall.at(row, 0).start,
                    wide: panels.start.add(4 * column),
                    steps: [tall.step as usize, 4 * SIDE, panels.k_step as usize],
                    words: block.depth,
                    sums,
                    sums_step,
                    accumulates,
                };
                unit::multiply(&mut tiles, strips);
                copied.for_each(|at| line(at).copy_from_slice(&edge[at][..width]));
            }
        }
    }
}
