//! Indexing element by element, and overwriting scatters, in terms of `gather` and `scatter_add`.

use crate::{Axis, DType, Dim, Reduction, Val};

/// What a scatter does with an element and the updates that name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    /// The last update wins.
    Overwrite,
    /// Sums take time in proportion to the updates; the others to the updates times the destinations.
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

    /// `result[i, j, k] = self[i, indices[i, j, k], k]`, here for axis 1.
    pub fn gather_elements(self, indices: Self, axis: impl Into<Axis>) -> Self {
        self.flatten(0..self.rank()).gather_clamped(self.element_positions(indices, self.axis(axis)), 0)
    }

    /// Combines each update, of the indices' shape, with the element that `gather_elements` picks.
    pub fn scatter_elements(self, indices: Self, updates: Self, axis: impl Into<Axis>, how: Combine) -> Self {
        let flat = |x: Self| x.flatten(0..x.rank());
        let positions = flat(self.element_positions(indices, self.axis(axis)));
        flat(self).scatter_rows(positions, flat(updates), how).reshape(&self.shape())
    }

    /// Combines `updates[i]` with `self[positions[i]]`. The positions must be known to be in range.
    pub fn scatter_rows(self, positions: Self, updates: Self, how: Combine) -> Self {
        let b = self.builder();
        if self.dtype().size() < 4 {
            let wide = if self.dtype() == DType::Bool { DType::I32 } else { DType::F32 };
            return self.cast(wide).scatter_rows(positions, updates.cast(wide), how).cast(self.dtype());
        }
        let add = |x: Self, updates: Self| {
            b.apply(super::ScatterAdd { axis: Axis(0), clamp: true }, &[x, positions, updates])
        };
        let per_row = |x: Self| x.reshape_axes(x.rank()..x.rank(), &vec![Dim::ONE; self.rank() - 1]);
        match how {
            Combine::By(Reduction::Sum) => add(self, updates),
            Combine::By(reduction) => {
                let names_row = b.iota(positions.dtype(), self.dim(0)).unsqueeze(1).equal(positions);
                let candidates = per_row(names_row).select(updates, reduction.identity(self.dtype()));
                b.concat(&[self.unsqueeze(1), candidates], 1).reduce(reduction, [1], false)
            }
            Combine::Overwrite => {
                let count =
                    |chosen: Self| add(b.full(DType::I32, &[self.dim(0)], 0), chosen.cast(DType::I32));
                let mut is_last = b.full(DType::Bool, &positions.shape(), true);
                let is_named = per_row(count(is_last).greater(0));
                if let Some(value) = updates.as_uniform() {
                    return is_named.select(value, self);
                }
                // The updates of one row contest each bit of their own numbers, the highest first.
                let bits =
                    positions.dim(0).size().map_or(31, |size| size.min(1 << 31).next_power_of_two().ilog2());
                for bit in (0..bits).rev() {
                    let has_bit = (b.iota(DType::I32, positions.dim(0)) & (1 << bit)).not_equal(0);
                    is_last =
                        is_last & (has_bit | count(is_last & has_bit).gather_clamped(positions, 0).equal(0));
                }
                is_named.select(add(self.zeros_like(), per_row(is_last).select(updates, 0)), self)
            }
        }
    }
}
