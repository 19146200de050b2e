//! Indexing element by element, and overwriting scatters, in terms of those that move whole rows.

use super::{ScatterAdd, ScatterReduce};
use crate::{Axis, DType, Dim, Op, Reduction, Val};

/// What a scatter does with an element and the updates that name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    /// The last update wins.
    Overwrite,
    By(Reduction),
}

impl Val<'_> {
    /// The row-major position in this tensor that each index picks along `axis`. Its other
    /// coordinates are its own.
    fn element_positions(self, indices: Self, axis: usize) -> Self {
        let picked = indices.check_range(0, self.dim(axis), "index").cast(DType::I64);
        let coordinate = |at: usize| if at == axis { picked } else { indices.coordinates(at, DType::I64) };
        (1..self.rank()).fold(coordinate(0), |outer, at| {
            outer * self.builder().size(DType::I64, &self.dim(at)) + coordinate(at)
        })
    }

    /// The vector that `indices` repeat, if they pick whole slices of this tensor along `axis`.
    fn slice_positions(self, indices: Self, axis: usize) -> Option<Self> {
        let source = matches!(indices.data().op, Op::Broadcast(_)).then(|| indices.input(0))?;
        let own_axis = (axis + source.rank()).checked_sub(indices.rank())?;
        let is_vector = (0..source.rank())
            .all(|at| source.dim(at) == if at == own_axis { indices.dim(axis) } else { Dim::ONE });
        let is_whole = self.rank() == indices.rank()
            && (0..self.rank()).all(|at| at == axis || indices.dim(at) == self.dim(at));
        (is_vector && is_whole)
            .then(|| source.flatten(0..source.rank()).check_range(0, self.dim(axis), "index"))
    }

    /// `result[i, j, k] = self[i, indices[i, j, k], k]`, here for axis 1.
    pub fn gather_elements(self, indices: Self, axis: impl Into<Axis>) -> Self {
        let axis = self.axis(axis);
        match self.slice_positions(indices, axis) {
            Some(positions) => self.gather_clamped(positions, axis),
            None => self.flatten(0..self.rank()).gather_clamped(self.element_positions(indices, axis), 0),
        }
    }

    /// Combines each update, of the indices' shape, with the element that `gather_elements` picks.
    pub fn scatter_elements(self, indices: Self, updates: Self, axis: impl Into<Axis>, how: Combine) -> Self {
        let (axis, flat) = (self.axis(axis), |x: Self| x.flatten(0..x.rank()));
        if let Some(positions) = self.slice_positions(indices, axis) {
            return self
                .move_axis(axis, 0)
                .scatter_rows(positions, updates.move_axis(axis, 0), how)
                .move_axis(0, axis);
        }
        let positions = flat(self.element_positions(indices, axis));
        flat(self).scatter_rows(positions, flat(updates), how).reshape(&self.shape())
    }

    /// Combines `updates[i]` with `self[positions[i]]`. The positions must be known to be in range.
    pub fn scatter_rows(self, positions: Self, updates: Self, how: Combine) -> Self {
        let b = self.builder();
        if self.dtype().size() < 4 {
            let wide = if self.dtype() == DType::Bool { DType::I32 } else { DType::F32 };
            return self.cast(wide).scatter_rows(positions, updates.cast(wide), how).cast(self.dtype());
        }
        let axis = Axis(0);
        match how {
            Combine::By(Reduction::Sum) => {
                b.apply(ScatterAdd { axis, clamp: true }, &[self, positions, updates])
            }
            Combine::By(how) => b.apply(ScatterReduce { how, axis }, &[self, positions, updates]),
            Combine::Overwrite => {
                // Updates count from 1, and 0 stands for none.
                let (none, numbers) =
                    (b.full(DType::I64, &[self.dim(0)], 0), b.iota(DType::I64, positions.dim(0)) + 1);
                let last = none.scatter_rows(positions, numbers, Combine::By(Reduction::Max));
                let is_named = last.greater(0).reshape_axes(1..1, &vec![Dim::ONE; self.rank() - 1]);
                match updates.as_uniform() {
                    Some(value) => is_named.select(value, self),
                    None => is_named.select(updates.pad(0, 1, 0, 0).gather_clamped(last, 0), self),
                }
            }
        }
    }
}
