//! Operands that lie across the lanes. Each block of one is transposed into the thread's scratch before the sweep, or
//! out of it afterwards.

use super::stages::Stage;
use super::{Access, Base, Nest, contains};
use crate::memory::{CACHE_LINE, Scratch};
use crate::sweep::{SweepOp, Transposer};

/// Shorter runs of neighbours are as quick to move lane by lane.
const LEAST_RUN: usize = 3;
/// A block takes this much of each run...
const RUN_BYTES: usize = 4 * CACHE_LINE;
/// ...and this many lanes.
const LANES: usize = 64;

impl Nest {
    /// If an access is transposed when vectors run along `lane`, in boxes of this size: the axis of its neighbours.
    pub(super) fn transposition(
        &self,
        at: usize,
        lane: usize,
        sizes: &[usize],
    ) -> Option<(usize, Transposer)> {
        let access = &self.accesses[at];
        if !self.is_flat() || !access.is_apart(lane) {
            return None;
        }
        let transposer = Transposer::of(access.dtype)?;
        let is_adjacent = |&axis: &usize| access.strides[axis] == access.dtype.size() as isize;
        let across = (0..self.rank()).filter(is_adjacent).max_by_key(|&axis| sizes[axis])?;
        let is_plain = !self.body.iter().any(|node| matches!(node.op, SweepOp::Gather(own, _) if own == at))
            && !self.outputs.iter().any(|output| output.access == at && output.combine.is_some());
        (is_plain && sizes[lane] >= transposer.side() && sizes[across] >= LEAST_RUN)
            .then_some((across, transposer))
    }

    /// The least block, in boxes of this size, that uses up the cache lines of the transposed operands. `None` if
    /// there are none.
    pub(super) fn transposed_block(&self, lane: usize, sizes: &[usize]) -> Option<Vec<usize>> {
        let mut block = None;
        for (at, access) in self.accesses.iter().enumerate() {
            let mut next = self.transposition(at, lane, sizes).map(|(across, _)| across);
            let mut bytes = access.dtype.size();
            while let Some(axis) = next.filter(|_| bytes < RUN_BYTES) {
                let block = block.get_or_insert_with(|| vec![1; self.rank()]);
                block[lane] = block[lane].max(LANES.min(sizes[lane]));
                block[axis] = block[axis].max(RUN_BYTES.div_ceil(bytes).min(sizes[axis]));
                bytes = bytes.saturating_mul(sizes[axis]);
                next =
                    (0..self.rank()).find(|&axis| sizes[axis] > 1 && access.strides[axis] == bytes as isize);
            }
        }
        block
    }

    /// The stages of a flat nest: the transposed loads, the sweep, and the transposed stores.
    pub(super) fn flat_stages(
        &self,
        lane: Option<usize>,
        block: &[usize],
        local: &mut Scratch,
    ) -> Vec<Stage> {
        let Some(lane) = lane else { return vec![Stage::new(self.clone(), self.all_axes())] };
        let (mut nest, mut loads, mut stores) = (self.clone(), Vec::new(), Vec::new());
        for (at, access) in self.accesses.iter().enumerate() {
            let Some((across, mut transposer)) = self.transposition(at, lane, block) else { continue };
            let (axes, size) = (access.axes(), access.dtype.size());
            // The lanes go innermost.
            let mut home = Access::new(Base::Local, 0, vec![0; self.rank()], access.dtype);
            let others = (0..self.rank()).rev().filter(|&axis| axis != lane && contains(axes, axis));
            let bytes = [lane].into_iter().chain(others).fold(size, |bytes, axis| {
                home.strides[axis] = bytes as isize;
                bytes * block[axis]
            });
            home.offset = local.reserve(bytes, 1) as isize;
            nest.accesses[at] = home.clone();
            let (stages, from, to) = match self.outputs.iter().any(|output| output.access == at) {
                true => (&mut stores, home, access.clone()),
                false => (&mut loads, access.clone(), home),
            };
            let next = (0..self.rank()).rfind(|&axis| block[axis] < self.extents[axis]);
            transposer.ahead = next.map_or(0, |axis| access.strides[axis].wrapping_mul(block[axis] as isize));
            let nest = Self::transfer(self.extents.clone(), from, to, None);
            stages.push(Stage { nest, axes, transposition: Some((across, transposer)) });
        }
        loads.into_iter().chain([Stage::new(nest, self.all_axes())]).chain(stores).collect()
    }
}
