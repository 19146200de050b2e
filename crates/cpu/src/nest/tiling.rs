//! Divides a nest's points into tiles, which threads take, and tiles into blocks, which fit the cache.
//!
//! Invariant: the division depends on the nest alone, because it fixes the order of sums.

use super::{Axes, Nest, contains, volume};

/// A tile is worth handing to another thread from this many points times instructions: about 2 µs.
const TILE_WORK: usize = 100_000;
const MAX_TILE_POINTS: usize = 1 << 16;
/// Beyond this many tiles, both their number and their size grow as the root of the work.
const ENOUGH_TILES: usize = 8;

/// The sweeps over the rows of a block find them in the first-level cache.
const BLOCK_POINTS: usize = 2048;
/// With only two sweeps, starting them less often gains more than the first-level cache does.
const TWO_SWEEP_BLOCK_POINTS: usize = 1 << 15;

/// A tile's partial result combines at least this many values, so that partial results stay small...
const MIN_DEPTH: usize = 128;
/// ...and adds at most this many one after another, so that they stay accurate.
const MAX_DEPTH: usize = 256;

/// Runs of lanes are cut at multiples of this, which leaves no tails but the last.
const LANE_GRANULE: usize = 32;

/// Each lane of a transposed operand keeps a cache line in use, and they may all fall in one set.
const TRANSPOSED_LANES: usize = 16;

/// Sizes along each axis, and the two axes that sweeps prefer to run over.
pub struct Tiling {
    pub tile: Vec<usize>,
    pub block: Vec<usize>,
    pub lane: Option<usize>,
    pub second: Option<usize>,
}

impl Nest {
    /// Whether threads can take whole rows. If not, the nest has to be [flattened](Self::flattened).
    pub(super) fn has_handy_rows(&self, lane: Option<usize>) -> bool {
        let (rows, length) = (self.points(self.outer_axes()), self.points(self.row_axes()));
        let depth = self.points(self.row_axes() & !lane.map_or(0, |lane| 1 << lane));
        let reduces = self.depths().into_iter().any(|depth| depth > 0);
        reduces && depth <= MAX_DEPTH && length <= if rows < 16 { 1 << 13 } else { 1 << 18 }
    }

    pub(super) fn tiling(&self, lane: Option<usize>) -> Tiling {
        let total = self.points(self.all_axes());
        let least = TILE_WORK.div_ceil(self.work());
        let budget = least.max((total / ENOUGH_TILES).saturating_mul(least).isqrt()).min(MAX_TILE_POINTS);
        let whole_rows =
            (0..self.rank()).map(|axis| if axis < self.row_axis { 1 } else { self.extents[axis] });
        let mut sizes = Sizes { nest: self, lane, sizes: whole_rows.collect() };
        let second = lane.and_then(|lane| self.transposed_axis(lane));
        let transposed = lane.and_then(|lane| self.transposed_block(lane, &self.extents));
        transposed.iter().flatten().enumerate().for_each(|(axis, &size)| sizes.grow(axis, size));
        lane.inspect(|&lane| sizes.grow(lane, if second.is_some() || !self.is_flat() { 32 } else { 256 }));
        second.inspect(|&second| sizes.grow(second, 32));
        let smallest = sizes.sizes.clone();

        let mut deep = 0;
        for output in self.outputs.iter().filter(|output| !output.per_row) {
            let reduced = self.reduced_axes(output);
            sizes.fill(reduced, reduced, MIN_DEPTH);
            deep |= reduced;
        }
        // Long runs of memory come first, then deep sums, which save partial results.
        if let Some(lane) = lane.filter(|_| second.is_none()) {
            sizes.grow(lane, (budget / sizes.points(!(1 << lane))).min(2048));
        }
        sizes.fill(deep, Axes::MAX, budget);
        sizes.fill(Axes::MAX, Axes::MAX, budget);
        let tile = sizes.sizes;

        let mut block = if self.is_flat() { tile.clone() } else { smallest.clone() };
        if !self.is_flat() {
            let has_two_sweeps = self.depths().into_iter().all(|depth| depth < 2);
            let points = if has_two_sweeps { TWO_SWEEP_BLOCK_POINTS } else { BLOCK_POINTS };
            block = grown(block, &tile[..self.row_axis], points);
        } else if transposed.is_some() {
            block = grown_block(smallest, &tile);
        } else if let (Some(lane), Some(_)) = (lane, second) {
            block[lane] = TRANSPOSED_LANES;
        }
        Tiling { tile, block, lane, second }
    }
}

/// Grows a block whose operands are transposed until it is worth the calls.
pub fn grown_block(block: Vec<usize>, tile: &[usize]) -> Vec<usize> {
    grown(block, tile, 2 * BLOCK_POINTS)
}

/// Grows the axes that have a limit, the last first, toward so many points.
fn grown(mut block: Vec<usize>, limits: &[usize], points: usize) -> Vec<usize> {
    for (axis, &limit) in limits.iter().enumerate().rev() {
        let times = (points / volume(&block, Axes::MAX)).max(1);
        block[axis] = limit.min(block[axis] * times);
    }
    block
}

/// A tile that is growing.
struct Sizes<'a> {
    nest: &'a Nest,
    lane: Option<usize>,
    sizes: Vec<usize>,
}

impl Sizes<'_> {
    fn points(&self, axes: Axes) -> usize {
        volume(&self.sizes, axes)
    }

    /// Grows an axis toward `wanted`, to a size that cuts it evenly and keeps every sum shallow.
    fn grow(&mut self, axis: usize, mut wanted: usize) {
        let (extent, is_lane) = (self.nest.extents[axis], self.lane == Some(axis));
        for output in &self.nest.outputs {
            let serial = self.nest.reduced_axes(output) & !self.lane.map_or(0, |lane| 1 << lane);
            if contains(serial, axis) {
                wanted = wanted.min(MAX_DEPTH / self.points(serial & !(1 << axis)));
            }
        }
        let pieces = extent.div_ceil(wanted.max(1));
        // A few pieces share out best among the usual numbers of threads if they are a power of two.
        let pieces = if pieces < 16 { pieces.next_power_of_two() } else { pieces };
        let size = extent.div_ceil(pieces).next_multiple_of(if is_lane { LANE_GRANULE } else { 1 });
        self.sizes[axis] = size.clamp(self.sizes[axis], extent);
    }

    /// Grows `axes`, innermost first, until the tile has about `target` points along `measured`.
    fn fill(&mut self, axes: Axes, measured: Axes, target: usize) {
        for axis in (0..self.sizes.len()).rev().filter(|&axis| contains(axes, axis)) {
            self.grow(axis, target.div_ceil(self.points(measured & !(1 << axis))));
        }
    }
}
