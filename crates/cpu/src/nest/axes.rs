//! The order of a nest's loops, and the axis along which its vectors run.

use anfora_program::simplify::LoopNest;

use super::{Base, Nest, contains};
use crate::memory::CACHE_LINE;
use crate::sweep::SweepOp;

impl LoopNest for Nest {
    fn axes_mut(&mut self) -> (&mut Vec<usize>, &mut usize) {
        (&mut self.extents, &mut self.row_axis)
    }

    fn strides_mut(&mut self) -> impl Iterator<Item = &mut Vec<isize>> {
        self.accesses.iter_mut().map(|access| &mut access.strides)
    }
}

impl Nest {
    /// The same nest with as few axes as possible, in the order of its largest operand's memory.
    pub(super) fn normalised(self) -> Self {
        let mut nest = self.pruned();
        let in_memory = nest.accesses.iter().filter(|access| access.base != Base::Number);
        // Of equals this picks the last, which is an output.
        if let Some(largest) = in_memory.max_by_key(|access| nest.points(access.axes())).cloned() {
            nest.sort_axes(|_, axis| largest.strides[axis].unsigned_abs());
            nest.merge_axes();
        }
        nest
    }

    /// A rough count of the instructions per point, if vectors of `lanes` run along `axis` in boxes of this size.
    fn lane_cost(&self, axis: usize, sizes: &[usize], lanes: usize) -> f64 {
        let (mut per_vector, mut per_run, length) = (self.work(), 6, sizes[axis]);
        let (varying, ragged) = (self.varying_axes(), !length.is_multiple_of(lanes));
        let apart = |at: usize, cost: usize| match &self.accesses[at] {
            access if !access.is_apart(axis) => 0,
            _ if self.transposition(at, axis, sizes).is_some() => lanes,
            access if access.strides[axis].unsigned_abs() < CACHE_LINE => cost * lanes,
            _ => (cost + 1) * lanes,
        };
        for node in &self.body {
            match node.op {
                SweepOp::Gather(_, offset) if contains(varying[offset], axis) => per_vector += 4 * lanes,
                SweepOp::Load(access) | SweepOp::Byte(access) | SweepOp::Gather(access, _) => {
                    per_vector += apart(access, 3);
                    per_run += 1 + usize::from(ragged);
                }
                SweepOp::ReduceRow(..) if axis >= self.row_axis => per_run += 12,
                _ => {}
            }
        }
        for output in self.outputs.iter().filter(|output| !output.per_row) {
            per_vector += apart(output.access, if output.combine.is_some() { 8 } else { 4 });
            per_run +=
                if self.accesses[output.access].strides[axis] == 0 { 12 } else { 12 * usize::from(ragged) };
        }
        (length.div_ceil(lanes) as f64 * per_vector as f64 + per_run as f64) / length as f64
    }

    /// The cheapest axis for vectors to run along, in boxes of this size. Of equals, the innermost.
    pub(super) fn lane_axis(&self, sizes: &[usize], lanes: usize) -> Option<usize> {
        let costs = (0..self.rank()).rev().map(|axis| (axis, self.lane_cost(axis, sizes, lanes)));
        costs.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(axis, _)| axis)
    }

    /// If some operand's lanes lie in different cache lines, the axis along which the rest of those
    /// lines is used.
    pub(super) fn transposed_axis(&self, lane: usize) -> Option<usize> {
        let in_memory = self.accesses.iter().filter(|access| access.base != Base::Number);
        in_memory.filter(|access| access.strides[lane].unsigned_abs() >= CACHE_LINE).find_map(|access| {
            (0..self.rank()).rfind(|&axis| (1..CACHE_LINE).contains(&access.strides[axis].unsigned_abs()))
        })
    }
}
