//! The axes of a kernel as a GPU wants them.

use anfora_program::simplify::LoopNest;
use anfora_program::{Kernel, Level, Output};

pub fn is_per_row(kernel: &Kernel, output: &Output) -> bool {
    kernel.level_of(&output.view.strides) < Level::Element
}

/// Whether the points of a row depend on each other, so that one block must take it whole.
pub fn needs_whole_rows(kernel: &Kernel) -> bool {
    kernel.row_length() > 1
        && (kernel.reduces_along_rows() || kernel.outputs.iter().any(|output| is_per_row(kernel, output)))
}

/// Neighbouring threads take neighbouring points, so the shortest steps go last, and rows are made as long
/// as they can be.
pub fn simplify(kernel: Kernel) -> Kernel {
    let mut kernel = kernel.simplified();
    if needs_whole_rows(&kernel) {
        kernel.sort_axes(distance);
    } else {
        kernel.row_axis = kernel.extents.len();
        kernel.sort_axes(distance);
        let is_combined = |&axis: &usize| kernel.outputs.iter().any(|output| output.combines(axis));
        kernel.row_axis = (0..kernel.row_axis).rfind(is_combined).map_or(0, |axis| axis + 1);
    }
    kernel.merge_axes();
    if kernel.row_axis == kernel.extents.len() {
        push_unit_row(&mut kernel);
    }
    kernel
}

/// How far a step along an axis moves in memory, on a logarithmic scale. Broadcast views stay in cache
/// and do not count, and a scattered write costs more than a scattered read. A warp reads a few planes, such as an
/// image's colours, about as fast as one.
pub fn distance(kernel: &Kernel, axis: usize) -> u32 {
    let farthest_read = if kernel.extents[axis] <= 4 { 1 } else { u32::MAX };
    let reads = kernel.reads().map(|view| (view, 2, farthest_read));
    let views = reads.chain(kernel.writes().map(|view| (view, 3, u32::MAX)));
    let dense = views.filter(|(view, ..)| !view.strides.contains(&0));
    dense.map(|(view, weight, most)| weight * view.strides[axis].unsigned_abs().ilog2().min(most)).sum()
}

/// Makes each point a row of its own.
pub fn push_unit_row(kernel: &mut Kernel) {
    kernel.row_axis = kernel.extents.len();
    kernel.extents.push(1);
    kernel.strides_mut().for_each(|strides| strides.push(0));
}
