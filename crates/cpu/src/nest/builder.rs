//! Adds nodes to a nest, sharing equal ones and keeping 64-bit integers out of the way.

use anfora_core::DType::{self, Bool, I32, I64};
use anfora_core::{Binary, Scalar, Unary};
use rustc_hash::FxHashMap;

use super::{Access, Nest};
use crate::sweep::{Id, SweepNode, SweepOp};

/// The least and the greatest value that an integer can have.
pub type Bounds = [i128; 2];

#[derive(Default)]
pub struct NestBuilder {
    pub nest: Nest,
    known: FxHashMap<SweepNode, Id>,
    /// Of those `I32` values about which something is known.
    bounds: FxHashMap<Id, Bounds>,
}

pub fn fits_i32(bounds: Bounds) -> bool {
    bounds.iter().all(|&bound| i32::try_from(bound).is_ok())
}

impl NestBuilder {
    pub fn access(&mut self, access: Access) -> usize {
        self.nest
            .accesses
            .iter()
            .position(|known| *known == access)
            .unwrap_or_else(|| self.nest.add_access(access))
    }

    pub fn push(&mut self, op: SweepOp, dtype: DType) -> Id {
        *self.known.entry(SweepNode { op, dtype }).or_insert_with(|| self.nest.add_node(op, dtype))
    }

    pub fn dtype(&self, id: Id) -> DType {
        self.nest.body[id].dtype
    }

    pub fn constant(&mut self, dtype: DType, value: impl Into<Scalar>) -> Id {
        self.push(SweepOp::Const(value.into().cast(dtype)), dtype)
    }

    pub fn unary(&mut self, function: Unary, a: Id) -> Id {
        self.push(SweepOp::Unary(function, a), self.dtype(a))
    }

    pub fn select(&mut self, test: Id, a: Id, b: Id) -> Id {
        self.push(SweepOp::Select(test, a, b), self.dtype(a))
    }

    pub fn cast(&mut self, a: Id, dtype: DType) -> Id {
        match self.nest.body[a].op {
            _ if self.dtype(a) == dtype => a,
            SweepOp::Const(value) => self.constant(dtype, value),
            SweepOp::Cast(narrow) if self.dtype(a) == I64 && matches!(self.dtype(narrow), Bool | I32) => {
                self.cast(narrow, dtype)
            }
            _ => self.push(SweepOp::Cast(a), dtype),
        }
    }

    /// A function of a value and a constant of its type.
    pub fn with(&mut self, function: Binary, a: Id, constant: impl Into<Scalar>) -> Id {
        let constant = self.constant(self.dtype(a), constant);
        self.binary(function, a, constant)
    }

    pub fn clamp(&mut self, a: Id, low: impl Into<Scalar>, high: impl Into<Scalar>) -> Id {
        let raised = self.with(Binary::Max, a, low);
        self.with(Binary::Min, raised, high)
    }

    /// The `I64` form of an `I32` that stays within `bounds`.
    pub fn widen(&mut self, narrow: Id, bounds: Bounds) -> Id {
        self.bounds.insert(narrow, bounds);
        self.cast(narrow, I64)
    }

    /// The bounds of an `I64` that is known to fit an `I32`.
    fn narrow_bounds(&self, id: Id) -> Option<Bounds> {
        let bounds = match self.nest.body[id] {
            SweepNode { dtype: I64, op: SweepOp::Const(value) } => [value.as_i64().into(); 2],
            SweepNode { dtype: I64, op: SweepOp::Cast(narrow) } => match self.dtype(narrow) {
                Bool => [0, 1],
                I32 => self.bounds.get(&narrow).copied().unwrap_or([i32::MIN.into(), i32::MAX.into()]),
                _ => return None,
            },
            _ => return None,
        };
        fits_i32(bounds).then_some(bounds)
    }

    /// Vectors hold 32-bit lanes, so arithmetic on positions is done in `I32` wherever that is exact.
    pub fn binary(&mut self, function: Binary, a: Id, b: Id) -> Id {
        let bounds = [a, b].map(|id| self.narrow_bounds(id));
        let is_interior = |[low, high]: Bounds| fits_i32([low - 1, high + 1]);
        if function.is_comparison() && bounds.into_iter().flatten().any(is_interior) {
            // Clamping one side cannot carry it past, or onto, a value strictly inside the range.
            let [a, b] = [(a, bounds[0]), (b, bounds[1])].map(|(id, bounds)| {
                let clamped = if bounds.is_some() { id } else { self.clamp(id, i32::MIN, i32::MAX) };
                self.cast(clamped, I32)
            });
            return self.push(SweepOp::Binary(function, a, b), Bool);
        }
        if let [Some(x), Some(y)] = bounds
            && let Some(bounds) = result_bounds(function, x, y).filter(|&bounds| fits_i32(bounds))
        {
            let (a, b) = (self.cast(a, I32), self.cast(b, I32));
            let narrow = self.push(SweepOp::Binary(function, a, b), I32);
            return self.widen(narrow, bounds);
        }
        self.push(SweepOp::Binary(function, a, b), function.result_type(self.dtype(a)))
    }
}

fn result_bounds(function: Binary, [a, b]: Bounds, [c, d]: Bounds) -> Option<Bounds> {
    let corners = [a * c, a * d, b * c, b * d].into_iter();
    Some(match function {
        Binary::Add => [a + c, b + d],
        Binary::Sub => [a - d, b - c],
        Binary::Mul => [corners.clone().min()?, corners.max()?],
        Binary::Max => [a.max(c), b.max(d)],
        Binary::Min => [a.min(c), b.min(d)],
        _ => return None,
    })
}
