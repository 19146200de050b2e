//! The portable executor. It runs a sweep one tile of points at a time: each node is a short loop
//! from slots of the frame to another, which the compiler vectorises for the processor at hand.

use super::tile::{self, Slot, Tile};
use super::{Node, Op, Operand, Sweep};

/// Small enough that a long body's slots stay in the first-level cache.
const TILE_POINTS: usize = 256;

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

        let (mut slots, mut frame_bytes) = (Vec::with_capacity(body.len()), 0);
        let mut free: Vec<(usize, usize)> = Vec::new();
        for (id, node) in body.iter().enumerate() {
            // A constant is filled once for all tiles, so its slot is never shared.
            let fits = |&(size, _): &(usize, usize)| size == node.dtype.size() && !is_constant(node);
            slots.push(free.iter().rposition(fits).map(|at| free.remove(at).1).unwrap_or_else(|| {
                frame_bytes += TILE_POINTS * node.dtype.size();
                frame_bytes - TILE_POINTS * node.dtype.size()
            }));
            for input in node.op.inputs() {
                if last_use[input] == id && !is_constant(&body[input]) {
                    last_use[input] = usize::MAX;
                    free.push((body[input].dtype.size(), slots[input]));
                }
            }
        }
        Self { sweep: sweep.clone(), slots, frame_bytes, arch: pulp::Arch::new() }
    }

    pub fn frame_bytes(&self) -> usize {
        self.frame_bytes
    }

    /// # Safety
    /// As for [`Routine::call`](super::Routine::call).
    pub unsafe fn call(&self, operands: &[Operand], rows: usize, lanes: usize, frame: *mut u8) {
        self.arch.dispatch(Call { interpreter: self, operands, rows, lanes, frame });
    }
}

fn is_constant(node: &Node) -> bool {
    matches!(node.op, Op::Const(_))
}

/// Invariant: the fields keep the promise of [`Interpreter::call`].
struct Call<'a> {
    interpreter: &'a Interpreter,
    operands: &'a [Operand],
    rows: usize,
    lanes: usize,
    frame: *mut u8,
}

impl pulp::WithSimd for Call<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        let lanes = self.lanes.min(TILE_POINTS);
        let rows = self.rows.min(TILE_POINTS / lanes);
        for row in (0..self.rows).step_by(rows) {
            for lane in (0..self.lanes).step_by(lanes) {
                self.tile(Tile {
                    row,
                    lane,
                    rows: rows.min(self.rows - row),
                    lanes: lanes.min(self.lanes - lane),
                });
            }
        }
    }
}

impl Call<'_> {
    #[inline(always)]
    fn tile(&self, tile: Tile) {
        let Interpreter { sweep, slots, .. } = self.interpreter;
        let slot = |id: usize| {
            // SAFETY: the slot lies in the frame and holds a tile of its node's type. A node's slot
            // differs from those of its inputs.
            unsafe { Slot::new(self.frame.add(slots[id]), tile.rows * tile.lanes, sweep.body[id].dtype) }
        };
        for (id, node) in sweep.body.iter().enumerate() {
            let out = slot(id);
            match node.op {
                // The first tile is the largest.
                Op::Const(value) if tile.row + tile.lane == 0 => out.fill(value),
                Op::Const(_) => {}
                Op::Index(operand) => tile.index(out, self.operands[operand]),
                // SAFETY: the operand is valid at every point, and the tile is inside the sweep.
                Op::Load(operand) => unsafe { tile.load(out, self.operands[operand]) },
                // SAFETY: as above, and offsets are in bounds.
                Op::Gather(operand, offset) => unsafe {
                    tile.gather(out, self.operands[operand], slot(offset))
                },
                Op::Unary(function, a) => tile::unary(function, out, slot(a)),
                Op::Binary(function, a, b) => tile::binary(function, out, slot(a), slot(b)),
                Op::Fused(signs, a, b, c) => tile::fused(signs, out, [slot(a), slot(b), slot(c)]),
                Op::Select(test, a, b) => tile::select(out, [slot(test), slot(a), slot(b)]),
                Op::Cast(a) => tile::cast(out, slot(a)),
                Op::Reinterpret(a) => tile::reinterpret(out, slot(a)),
                Op::ReduceRow(..) => unreachable!("a sweep has no rows to reduce"),
            }
        }
        for store in &sweep.stores {
            let (operand, value) = (self.operands[store.operand], slot(store.value));
            // SAFETY: the operand is valid for writing at every point.
            unsafe {
                match store.combine {
                    None => tile.store(operand, value),
                    Some(reduction) => tile.combine(reduction, operand, value),
                }
            }
        }
    }
}
