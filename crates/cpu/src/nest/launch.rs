//! Runs a nest: threads take tiles, a tile is run block by block, and a block stage by stage.

use std::ops::Range;
use std::sync::Arc;

use super::stages::Stage;
use super::tiling::Tiling;
use super::{Access, Base, Lookaheads, Nest, contains};
use crate::memory::{CACHE_LINE, Context, Scratch};
use crate::sweep::{
    Follower, POINTER_REGISTERS, Points, Prefetched, Routine, Routines, Spacing, Store, Sweep, SweepOp,
    SweepOperand, see_new_code, shift,
};

pub const MAX_RANK: usize = 64;

/// A sweep adds at most this many lanes into its accumulators, which keeps long sums accurate.
const MAX_SUMMED_LANES: usize = if cfg!(target_arch = "aarch64") { 2048 } else { 4096 };

/// Each region of scratch ends on a cache line, so it has room for a multiple of this many elements.
const PADDED_LANES: usize = CACHE_LINE / 8;

/// A range of coordinates along one axis.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub start: usize,
    pub len: usize,
}

impl Access {
    /// The address at a block's first point, for a base that all threads share.
    #[inline]
    pub fn corner(&self, block: &[Span], context: &Context) -> *mut u8 {
        let base = match self.base {
            Base::Buffer(buffer) => context.address(buffer),
            Base::Shared => context.shared,
            _ => std::ptr::null_mut(),
        };
        let moves =
            block.iter().zip(&self.strides).map(|(span, stride)| stride.wrapping_mul(span.start as isize));
        moves.fold(base.wrapping_offset(self.offset), <*mut u8>::wrapping_offset)
    }
}

impl Nest {
    /// The accesses that move in step with another, such as the taps of a window. Distances are part of
    /// the code, which is then shared less, so there are none unless registers are short.
    fn followers(&self, spacings: &[Spacing]) -> Vec<Follower> {
        let is_plain = |&at: &usize| {
            let is_special =
                |op: SweepOp| matches!(op, SweepOp::Gather(own, _) | SweepOp::Index(own) if own == at);
            spacings[at] == Spacing::Adjacent
                && matches!(self.accesses[at].dtype.size(), 2 | 4)
                && !self.body.iter().any(|node| is_special(node.op))
        };
        let mut plain: Vec<_> =
            (0..spacings.len()).filter(|_| spacings.len() > POINTER_REGISTERS).filter(is_plain).collect();
        plain.sort_by_key(|&at| self.accesses[at].offset);
        let (mut leaders, mut followers) = (Vec::<usize>::new(), Vec::new());
        for operand in plain {
            let own = &self.accesses[operand];
            let follow = |&leader: &usize| {
                let other = &self.accesses[leader];
                let distance = own.offset.abs_diff(other.offset);
                let is_in_step = (own.base, &own.strides, &own.tile_strides)
                    == (other.base, &other.strides, &other.tile_strides);
                (is_in_step && distance < 1 << 30).then_some(Follower { operand, leader, distance })
            };
            match leaders.iter().find_map(follow) {
                Some(follower) => followers.push(follower),
                None => leaders.push(operand),
            }
        }
        followers
    }

    /// Takes the body. `outer` are the axes of the sweep's planes and rows.
    fn sweep(
        &mut self,
        operands: Vec<Spacing>,
        outer: [Option<usize>; 2],
        prefetched: Vec<Prefetched>,
    ) -> Sweep {
        let is_still = |access: &Access| outer.into_iter().flatten().all(|axis| access.strides[axis] == 0);
        let stores =
            self.outputs.iter().map(|it| Store { operand: it.access, value: it.value, combine: it.combine });
        Sweep {
            is_still: self.accesses.iter().map(is_still).collect(),
            followers: self.followers(&operands),
            stores: stores.collect(),
            body: std::mem::take(&mut self.body),
            operands,
            prefetched,
        }
    }
}

/// A stage, ready to run.
struct ReadyStage {
    routine: Arc<Routine>,
    /// The positions of the stage's operands among those of the launch.
    operands: Range<usize>,
    /// The axes of the sweep's planes, rows and lanes, and the others that the stage runs over.
    plane: Option<usize>,
    row: Option<usize>,
    lane: Option<usize>,
    others: Vec<usize>,
    max_lanes: usize,
    /// Whether it may run past the last lane to a multiple of [`PADDED_LANES`], which spares it a masked tail.
    is_padded: bool,
}

impl ReadyStage {
    /// Adds the stage's accesses to `all`.
    fn new(
        Stage { mut nest, axes, transposition }: Stage,
        tiling: &Tiling,
        lookaheads: &Lookaheads,
        all: &mut Vec<Placed>,
        routines: &mut Routines,
    ) -> Self {
        let mut others: Vec<_> = (0..nest.rank()).filter(|&axis| contains(axes, axis)).collect();
        let mut take = |preferred: Option<usize>| {
            // The innermost axis that is long enough to be worth a call.
            let merit = |&at: &usize| (Some(others[at]) == preferred, tiling.block[others[at]].min(8));
            (0..others.len()).max_by_key(merit).map(|at| others.remove(at))
        };
        let (lane, row) =
            (take(tiling.lane), take(transposition.map(|(across, _)| across).or(tiling.second)));
        others.retain(|&axis| tiling.tile[axis] > 1);
        let plane = others.pop();
        let spacing = |access: &Access| match lane.map(|lane| (lane, access.strides[lane])) {
            Some((_, 0)) => Spacing::Same,
            Some((lane, stride)) if access.is_apart(lane) && stride.unsigned_abs() >= 1 << 26 => Spacing::Far,
            Some((lane, _)) if access.is_apart(lane) => Spacing::Apart,
            _ => Spacing::Adjacent,
        };
        let spacings: Vec<_> = nest.accesses.iter().map(spacing).collect();
        let sums_lanes = nest.outputs.iter().any(|output| spacings[output.access] == Spacing::Same);
        let is_in_scratch =
            |(access, &spacing): (&Access, _)| access.base == Base::Local && spacing == Spacing::Adjacent;
        let is_padded = row.is_none() && nest.accesses.iter().zip(&spacings).all(is_in_scratch);
        let operands = all.len()..all.len() + spacings.len();
        let routine = match transposition {
            Some((_, transposer)) => Arc::new(Routine::Transposing(transposer)),
            None => {
                let prefetched = lane.map(|lane| lookaheads.of_sweep(&nest, row, lane, tiling.block[lane]));
                routines.get(nest.sweep(spacings, [plane, row], prefetched.unwrap_or_default()))
            }
        };
        all.extend(nest.accesses.into_iter().map(|access| {
            let row_step = row.map_or(0, |row| access.strides[row]);
            // A single lane counts as adjacent, and the lanes of its padding must not fall on it.
            let lane_step = lane.map_or(access.dtype.size() as isize, |lane| access.strides[lane]);
            Placed { access, row_step, lane_step }
        }));
        let max_lanes = if sums_lanes { MAX_SUMMED_LANES } else { usize::MAX };
        Self { routine, operands, plane, row, lane, others, max_lanes, is_padded }
    }
}

/// An access, and its steps along its pass's rows and lanes.
struct Placed {
    access: Access,
    row_step: isize,
    lane_step: isize,
}

pub struct NestLaunch {
    extents: Vec<usize>,
    tile: Vec<usize>,
    block: Vec<usize>,
    /// The number of tiles along each axis.
    counts: Vec<usize>,
    /// Run once for each tile.
    clearing: Vec<ReadyStage>,
    /// Run for each block.
    passes: Vec<ReadyStage>,
    /// The operands of all passes, one pass after another.
    placed: Vec<Placed>,
    /// For each axis, how each operand moves from point to point, and from block to block.
    point_steps: Vec<Vec<isize>>,
    block_steps: Vec<Vec<isize>>,
    local: Scratch,
    /// Offsets in the thread's scratch.
    operands: usize,
    frame: usize,
}

impl NestLaunch {
    pub(super) fn new(nest: &Nest, tiling: Tiling, lookaheads: &Lookaheads, routines: &mut Routines) -> Self {
        let (mut local, mut placed) = (Scratch::default(), Vec::new());
        let [clearing, passes] = [nest.clearing_stages(), nest.stages(&tiling, &mut local)].map(|stages| {
            stages
                .into_iter()
                .map(|stage| ReadyStage::new(stage, &tiling, lookaheads, &mut placed, routines))
                .collect::<Vec<_>>()
        });
        let operands = local.reserve(placed.len(), size_of::<SweepOperand>());
        let frames = clearing.iter().chain(&passes).map(|pass| pass.routine.frame_bytes());
        let frame = local.reserve(frames.max().unwrap_or(0), 1);
        let (extents, Tiling { tile, block, .. }) = (nest.extents.clone(), tiling);
        let steps = |step: &dyn Fn(&Access, usize) -> isize| {
            (0..extents.len())
                .map(|axis| placed.iter().map(|placed| step(&placed.access, axis)).collect())
                .collect()
        };
        Self {
            counts: extents.iter().zip(&tile).map(|(extent, &tile)| extent.div_ceil(tile)).collect(),
            point_steps: steps(&|access, axis| access.strides[axis]),
            block_steps: steps(&|access, axis| match access.base {
                Base::Local => 0,
                _ => access.strides[axis].wrapping_mul(block[axis] as isize),
            }),
            extents,
            tile,
            block,
            clearing,
            passes,
            placed,
            local,
            operands,
            frame,
        }
    }

    /// The scratch that each thread needs.
    pub fn local(&self) -> Scratch {
        self.local
    }

    /// # Safety
    /// `context` must be that of this launch's program.
    pub unsafe fn run(&self, context: &Context) {
        context.parallel(self.counts.iter().product(), |local, tasks| {
            let mut spans = [Span::default(); MAX_RANK];
            let tile = &mut spans[..self.extents.len()];
            for mut task in tasks {
                for (axis, &count) in self.counts.iter().enumerate().rev() {
                    let start = task % count * self.tile[axis];
                    tile[axis] = Span { start, len: self.tile[axis].min(self.extents[axis] - start) };
                    task /= count;
                }
                // SAFETY: the tile is inside the nest, and tiles write different elements: plain outputs
                // have one for each point, and combined ones have partial results.
                unsafe { self.run_tile(context, local, tile, std::ptr::null_mut()) };
            }
        });
    }

    /// Runs the nest on one box, and leaves `tile` as it was.
    ///
    /// # Safety
    /// `context` must be that of this launch's program, and `local` this thread's scratch. `tile` must lie
    /// inside the nest, and no other thread may be writing the elements that it uses. In an epilogue,
    /// `matmul` must hold the tile's matmuls at the planned strides.
    pub unsafe fn run_tile(&self, context: &Context, local: *mut u8, tile: &mut [Span], matmul: *mut u8) {
        // SAFETY: both regions were reserved, and any bits are a valid operand. Each access is inside its
        // verified view, or inside scratch that was reserved for it.
        unsafe {
            let operands = std::slice::from_raw_parts_mut(local.add(self.operands).cast(), self.placed.len());
            for (operand, &Placed { ref access, row_step, lane_step }) in
                operands.iter_mut().zip(&self.placed)
            {
                let mut address = match access.base {
                    Base::Local => local.wrapping_offset(access.offset),
                    Base::Matmul => matmul,
                    _ => access.corner(tile, context),
                };
                for (axis, &stride) in access.tile_strides.iter().enumerate() {
                    address = address.wrapping_offset(stride * (tile[axis].start / self.tile[axis]) as isize);
                }
                *operand = SweepOperand { address, row_step, lane_step };
            }
            let frame = local.add(self.frame);
            see_new_code();
            self.clearing.iter().for_each(|pass| self.run_pass(pass, &pass.others, tile, operands, frame));
            self.run_blocks(0, tile, operands, frame);
        }
    }

    /// Cuts `spans` into blocks along the axes from `axis` on. Leaves the spans and the operands as they were.
    unsafe fn run_blocks(
        &self,
        axis: usize,
        spans: &mut [Span],
        operands: &mut [SweepOperand],
        frame: *mut u8,
    ) {
        // SAFETY: the promise of `run_tile`; the operands stay inside the tile.
        unsafe {
            let Some(axis) = (axis..spans.len()).find(|&axis| spans[axis].len > self.block[axis]) else {
                return self
                    .passes
                    .iter()
                    .for_each(|pass| self.run_pass(pass, &pass.others, spans, operands, frame));
            };
            let (whole, size, mut blocks) = (spans[axis].len, self.block[axis], 0);
            while blocks * size < whole {
                spans[axis].len = size.min(whole - blocks * size);
                self.run_blocks(axis + 1, spans, operands, frame);
                shift(operands, &self.block_steps[axis], 1);
                blocks += 1;
            }
            spans[axis].len = whole;
            shift(operands, &self.block_steps[axis], -(blocks as isize));
        }
    }

    /// Runs a pass's sweep at each point along `others`. Leaves the operands as they were.
    unsafe fn run_pass(
        &self,
        pass: &ReadyStage,
        others: &[usize],
        block: &[Span],
        operands: &mut [SweepOperand],
        frame: *mut u8,
    ) {
        let own = || pass.operands.clone();
        let advance = |operands: &mut [SweepOperand], axis: usize, count: isize| {
            shift(&mut operands[own()], &self.point_steps[axis][own()], count);
        };
        let extent = |axis: Option<usize>| axis.map_or(1, |axis| block[axis].len);
        let [planes, rows, lanes] = [pass.plane, pass.row, pass.lane].map(extent);
        let plane_steps = pass.plane.map_or(&[][..], |axis| &self.point_steps[axis][own()]);
        let points = |lanes: usize| Points { planes, rows, lanes, plane_steps };
        // SAFETY: the promise of `run_tile`; the operands stay inside the block, or their padding.
        unsafe {
            match (others, pass.lane) {
                (&[axis, ref inner @ ..], _) => {
                    for _ in 0..block[axis].len {
                        self.run_pass(pass, inner, block, operands, frame);
                        advance(operands, axis, 1);
                    }
                    advance(operands, axis, -(block[axis].len as isize));
                }
                ([], Some(lane)) if lanes > pass.max_lanes => {
                    for start in (0..lanes).step_by(pass.max_lanes) {
                        advance(operands, lane, start as isize);
                        pass.routine.call(
                            &mut operands[own()],
                            points(pass.max_lanes.min(lanes - start)),
                            frame,
                        );
                        advance(operands, lane, -(start as isize));
                    }
                }
                ([], _) if pass.is_padded => pass.routine.call(
                    &mut operands[own()],
                    points(lanes.next_multiple_of(PADDED_LANES)),
                    frame,
                ),
                ([], _) => pass.routine.call(&mut operands[own()], points(lanes), frame),
            }
        }
    }
}
