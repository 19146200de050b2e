//! The portable executor. It runs a sweep one tile of points at a time: each node is a short loop
//! from slots of the frame to another, which the compiler vectorises for the processor at hand.

use super::tile::{self, Slot, Tile};
use super::{Sweep, SweepNode, SweepOp, SweepOperand};
use crate::memory::{CACHE_LINE, Scratch};

/// Small enough that a long body's slots stay in the first-level cache.
const TILE_POINTS: usize = 512;

/// Runs a loop in the version that `pulp` has compiled for the processor at hand.
macro_rules! vectorised {
    ($arch:expr, $body:expr) => {
        $arch.dispatch(once(
            #[inline(always)]
            || $body,
        ))
    };
}

/// Makes a closure one that is called by value, without a shim that would keep it from being inlined.
#[inline(always)]
fn once(body: impl FnOnce()) -> impl FnOnce() {
    body
}

pub struct Interpreter {
    sweep: Sweep,
    /// The offset in the frame of each node's result.
    slots: Vec<usize>,
    frame_bytes: usize,
    arch: pulp::Arch,
}

impl Interpreter {
    pub fn new(sweep: &Sweep) -> Self {
        let body = &sweep.body;
        let mut last_use = vec![0; body.len()];
        for (id, node) in body.iter().enumerate() {
            node.op.inputs().for_each(|input| last_use[input] = id);
        }
        sweep.stores.iter().for_each(|store| last_use[store.value] = usize::MAX);

        let (mut slots, mut frame) = (Vec::with_capacity(body.len()), Scratch::default());
        let mut free: Vec<(usize, usize)> = Vec::new();
        for (id, node) in body.iter().enumerate() {
            // A constant is filled once for all tiles, so its slot is never shared.
            let fits = |&(size, _): &(usize, usize)| size == node.dtype.size() && !is_constant(node);
            slots.push(free.iter().rposition(fits).map(|at| free.remove(at).1).unwrap_or_else(|| {
                // The odd cache line keeps slots from being a page apart, which delays loads behind stores.
                frame.reserve(TILE_POINTS * node.dtype.size() + CACHE_LINE, 1)
            }));
            for input in node.op.inputs() {
                if last_use[input] == id && !is_constant(&body[input]) {
                    last_use[input] = usize::MAX;
                    free.push((body[input].dtype.size(), slots[input]));
                }
            }
        }
        Self { sweep: sweep.clone(), slots, frame_bytes: frame.bytes(), arch: pulp::Arch::new() }
    }

    pub fn frame_bytes(&self) -> usize {
        self.frame_bytes
    }

    /// # Safety
    /// As for [`Routine::call`](super::Routine::call), for one plane.
    pub unsafe fn call(&self, operands: &[SweepOperand], rows: usize, lanes: usize, frame: *mut u8) {
        let tile_lanes = lanes.min(TILE_POINTS);
        let tile_rows = rows.min(TILE_POINTS / tile_lanes);
        for row in (0..rows).step_by(tile_rows) {
            for lane in (0..lanes).step_by(tile_lanes) {
                let tile =
                    Tile { row, lane, rows: tile_rows.min(rows - row), lanes: tile_lanes.min(lanes - lane) };
                // SAFETY: the caller's promise.
                unsafe { self.run_tile(tile, operands, frame) };
            }
        }
    }

    unsafe fn run_tile(&self, tile: Tile, operands: &[SweepOperand], frame: *mut u8) {
        let arch = self.arch;
        // SAFETY: each slot lies in the frame and holds a tile of its node's type, and a node's slot differs
        // from those of its inputs. The operands are valid at every point, and offsets are in bounds.
        unsafe {
            let slot = |id: usize| {
                Slot::new(frame.add(self.slots[id]), tile.rows * tile.lanes, self.sweep.body[id].dtype)
            };
            for (id, node) in self.sweep.body.iter().enumerate() {
                let out = slot(id);
                match node.op {
                    // The first tile is the largest.
                    SweepOp::Const(value) if tile.row + tile.lane == 0 => out.fill(value),
                    SweepOp::Const(_) => {}
                    SweepOp::Index(operand) => vectorised!(arch, tile.index(out, operands[operand])),
                    SweepOp::Load(operand) => vectorised!(arch, tile.load(out, operands[operand])),
                    SweepOp::Byte(operand) => vectorised!(arch, tile.load_bytes(out, operands[operand])),
                    SweepOp::Gather(operand, offset) => tile.gather(out, operands[operand], slot(offset)),
                    SweepOp::Unary(function, a) => vectorised!(arch, tile::unary(function, out, slot(a))),
                    SweepOp::Binary(function, a, b) => {
                        vectorised!(arch, tile::binary(function, out, slot(a), slot(b)))
                    }
                    SweepOp::Fused(signs, a, b, c) => {
                        vectorised!(arch, tile::fused(signs, out, [slot(a), slot(b), slot(c)]))
                    }
                    SweepOp::Select(test, a, b) => {
                        vectorised!(arch, tile::select(out, [slot(test), slot(a), slot(b)]))
                    }
                    SweepOp::Fallback(function, usual, a, b) => {
                        tile::fallback(function, out, [slot(usual), slot(a), slot(b)])
                    }
                    SweepOp::Cast(a) => vectorised!(arch, tile::cast(out, slot(a))),
                    SweepOp::Reinterpret(a) => tile::reinterpret(out, slot(a)),
                    SweepOp::ReduceRow(..) => unreachable!("a sweep has no rows to reduce"),
                }
            }
            for store in &self.sweep.stores {
                let (operand, value) = (operands[store.operand], slot(store.value));
                match store.combine {
                    None => tile.store(operand, value),
                    Some(reduction) => vectorised!(arch, tile.combine(reduction, operand, value)),
                }
            }
        }
    }
}

fn is_constant(node: &SweepNode) -> bool {
    matches!(node.op, SweepOp::Const(_))
}
