//! Runs a nest: threads take tiles, a tile is run block by block, and a block stage by stage.

use std::sync::Arc;

use super::stages::Stage;
use super::tiling::Tiling;
use super::{Access, Base, Nest, contains};
use crate::memory::{Context, Scratch};
use crate::sweep::{Operand, Routine, Routines, Spacing, Store, Sweep};

pub const MAX_RANK: usize = 64;

/// A sweep adds at most this many lanes into its accumulators, which keeps long sums accurate.
const MAX_SUMMED_LANES: usize = 4096;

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

/// A stage, ready to run.
struct Pass {
    routine: Arc<Routine>,
    accesses: Vec<Access>,
    /// The axes of the sweep's rows and lanes, and the others that the stage runs over.
    row: Option<usize>,
    lane: Option<usize>,
    others: Vec<usize>,
    max_lanes: usize,
}

impl Pass {
    fn new(Stage { nest, axes }: Stage, tiling: &Tiling, routines: &mut Routines) -> Self {
        let mut others: Vec<_> = (0..nest.rank()).filter(|&axis| contains(axes, axis)).collect();
        let mut take = |preferred: Option<usize>| {
            // The innermost axis that is long enough to be worth a call.
            let merit = |&at: &usize| (Some(others[at]) == preferred, tiling.block[others[at]].min(8));
            (0..others.len()).max_by_key(merit).map(|at| others.remove(at))
        };
        let (lane, row) = (take(tiling.lane), take(tiling.second));
        let spacing = |access: &Access| match lane.map(|lane| (lane, access.strides[lane])) {
            Some((_, 0)) => Spacing::Same,
            Some((lane, stride)) if access.is_apart(lane) && stride.unsigned_abs() >= 1 << 26 => Spacing::Far,
            Some((lane, _)) if access.is_apart(lane) => Spacing::Apart,
            _ => Spacing::Adjacent,
        };
        let operands: Vec<_> = nest.accesses.iter().map(spacing).collect();
        let stores = nest.outputs.iter().map(|out| Store {
            operand: out.access,
            value: out.value,
            combine: out.combine,
        });
        let sums_lanes = nest.outputs.iter().any(|output| operands[output.access] == Spacing::Same);
        let routine = routines.get(Sweep { operands, body: nest.body, stores: stores.collect() });
        let max_lanes = if sums_lanes { MAX_SUMMED_LANES } else { usize::MAX };
        Self { routine, accesses: nest.accesses, row, lane, others, max_lanes }
    }

    /// Loops over `others`, and leaves the operands as they were.
    unsafe fn walk(&self, others: &[usize], block: &[Span], operands: &mut [Operand], frame: *mut u8) {
        let shift = |operands: &mut [Operand], axis: usize, count: isize| {
            for (operand, access) in operands.iter_mut().zip(&self.accesses) {
                operand.address = operand.address.wrapping_offset(access.strides[axis].wrapping_mul(count));
            }
        };
        let [rows, lanes] = [self.row, self.lane].map(|axis| axis.map_or(1, |axis| block[axis].len));
        // SAFETY: the promise of `Launch::run_pass`; the operands stay inside the block.
        unsafe {
            match (others, self.lane) {
                (&[axis, ref inner @ ..], _) => {
                    for _ in 0..block[axis].len {
                        self.walk(inner, block, operands, frame);
                        shift(operands, axis, 1);
                    }
                    shift(operands, axis, -(block[axis].len as isize));
                }
                ([], Some(lane)) if lanes > self.max_lanes => {
                    for start in (0..lanes).step_by(self.max_lanes) {
                        shift(operands, lane, start as isize);
                        self.routine.call(operands, rows, self.max_lanes.min(lanes - start), frame);
                        shift(operands, lane, -(start as isize));
                    }
                }
                ([], _) => self.routine.call(operands, rows, lanes, frame),
            }
        }
    }
}

/// What the bases of accesses stand for, on one thread.
#[derive(Clone, Copy)]
struct Bases<'a> {
    context: &'a Context,
    local: *mut u8,
    product: *mut u8,
}

pub struct Launch {
    extents: Vec<usize>,
    tile: Vec<usize>,
    block: Vec<usize>,
    /// Run once for each tile.
    clearing: Vec<Pass>,
    /// Run for each block.
    passes: Vec<Pass>,
    local: Scratch,
    /// Offsets in the thread's scratch.
    operands: usize,
    frame: usize,
}

impl Launch {
    pub(super) fn new(nest: &Nest, tiling: Tiling, routines: &mut Routines) -> Self {
        let mut local = Scratch::default();
        let [clearing, passes] =
            [nest.clearing_stages(), nest.stages(&tiling.block, &mut local)].map(|stages| {
                stages.into_iter().map(|stage| Pass::new(stage, &tiling, routines)).collect::<Vec<_>>()
            });
        let most = |need: fn(&Pass) -> usize| clearing.iter().chain(&passes).map(need).max().unwrap_or(0);
        let operands = local.reserve(most(|pass| pass.accesses.len()), size_of::<Operand>());
        let frame = local.reserve(most(|pass| pass.routine.frame_bytes()), 1);
        let Tiling { tile, block, .. } = tiling;
        Self { extents: nest.extents.clone(), tile, block, clearing, passes, local, operands, frame }
    }

    /// The scratch that each thread needs.
    pub fn local(&self) -> Scratch {
        self.local
    }

    /// # Safety
    /// `context` must be that of this launch's program.
    pub unsafe fn run(&self, context: &Context) {
        let counts = || self.extents.iter().zip(&self.tile).map(|(extent, &tile)| extent.div_ceil(tile));
        context.parallel(counts().product(), |local, tasks| {
            let bases = Bases { context, local, product: std::ptr::null_mut() };
            let mut spans = [Span::default(); MAX_RANK];
            let tile = &mut spans[..self.extents.len()];
            for mut task in tasks {
                for (axis, count) in counts().enumerate().rev() {
                    let start = task % count * self.tile[axis];
                    tile[axis] = Span { start, len: self.tile[axis].min(self.extents[axis] - start) };
                    task /= count;
                }
                // SAFETY: the tile is inside the nest, and tiles write different elements: plain outputs
                // have one for each point, and combined ones have partial results.
                unsafe {
                    self.clearing.iter().for_each(|pass| self.run_pass(pass, tile, bases));
                    self.run_blocks(0, tile, bases);
                }
            }
        });
    }

    /// Cuts `spans` into blocks along the axes from `axis` on, and leaves it as it was.
    unsafe fn run_blocks(&self, axis: usize, spans: &mut [Span], bases: Bases) {
        // SAFETY: the promise of `run_pass`, which holds for any part of the box.
        unsafe {
            let Some(axis) = (axis..spans.len()).find(|&axis| spans[axis].len > self.block[axis]) else {
                return self.passes.iter().for_each(|pass| self.run_pass(pass, spans, bases));
            };
            let (whole, size) = (spans[axis], self.block[axis]);
            for done in (0..whole.len).step_by(size) {
                spans[axis] = Span { start: whole.start + done, len: size.min(whole.len - done) };
                self.run_blocks(axis + 1, spans, bases);
            }
            spans[axis] = whole;
        }
    }

    /// The address of an access at a block's first point.
    #[inline]
    fn corner(&self, access: &Access, block: &[Span], bases: Bases) -> *mut u8 {
        match access.base {
            Base::Local => bases.local.wrapping_offset(access.offset),
            Base::Product => bases.product,
            _ => {
                let tiles = access.tile_strides.iter().zip(block).zip(&self.tile);
                let part = tiles.map(|((stride, span), tile)| stride * (span.start / tile) as isize);
                access.corner(block, bases.context).wrapping_offset(part.sum())
            }
        }
    }

    /// # Safety
    /// `bases` must be this thread's, for this launch's program. `block` must lie inside the nest, and no
    /// other thread may be writing the elements that it uses.
    unsafe fn run_pass(&self, pass: &Pass, block: &[Span], bases: Bases) {
        // SAFETY: both regions were reserved for the largest pass, and any bits are a valid operand.
        // Each access is inside its verified view, or inside scratch that was reserved for it.
        unsafe {
            let operands =
                std::slice::from_raw_parts_mut(bases.local.add(self.operands).cast(), pass.accesses.len());
            for (operand, access) in operands.iter_mut().zip(&pass.accesses) {
                let [row_step, lane_step] =
                    [pass.row, pass.lane].map(|axis| axis.map_or(0, |axis| access.strides[axis]));
                *operand = Operand { address: self.corner(access, block, bases), row_step, lane_step };
            }
            pass.walk(&pass.others, block, operands, bases.local.add(self.frame));
        }
    }
}

/// A flat nest that a matrix product runs on each finished block.
pub struct Epilogue {
    launch: Launch,
    /// The distinct accesses to buffers.
    buffers: Vec<Access>,
}

impl Epilogue {
    pub(super) fn new(launch: Launch) -> Self {
        let mut buffers: Vec<Access> = Vec::new();
        for access in launch.passes.iter().flat_map(|pass| &pass.accesses) {
            if matches!(access.base, Base::Buffer(_)) && !buffers.contains(access) {
                buffers.push(access.clone());
            }
        }
        Self { launch, buffers }
    }

    /// The memory that running on `block` streams through, row by row, as far as `room` allows.
    pub fn streams<'a>(
        &self,
        context: &Context,
        block: &[Span],
        [row, lane]: [usize; 2],
        room: &'a mut [Operand; 8],
    ) -> &'a [Operand] {
        let streams = self
            .buffers
            .iter()
            .filter(|access| access.strides[row] != 0 && access.strides[lane] != 0 && !access.is_apart(lane));
        let mut count = 0;
        for (place, access) in room.iter_mut().zip(streams) {
            let (row_step, lane_step) = (access.strides[row], access.strides[lane]);
            *place = Operand { address: access.corner(block, context), row_step, lane_step };
            count += 1;
        }
        &room[..count]
    }

    /// The part of each thread's scratch that this needs.
    pub fn local(&self) -> Scratch {
        self.launch.local
    }

    /// # Safety
    /// `context` must be that of this epilogue's program, and `local` this thread's scratch. `block` must lie
    /// inside the nest and be this thread's alone, and `product` must hold its elements at the planned strides.
    pub unsafe fn run(&self, context: &Context, local: *mut u8, block: &[Span], product: *mut u8) {
        for pass in &self.launch.passes {
            // SAFETY: the caller's promise.
            unsafe { self.launch.run_pass(pass, block, Bases { context, local, product }) };
        }
    }
}
