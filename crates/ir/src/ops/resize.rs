//! Resizing, one axis at a time. An importer says where the new elements lie, by its own format's rounding,
//! and this reads the old ones there.

use crate::{DType, Dim, Unary, Val};

/// How a value is read at a position between elements.
#[derive(Clone, Copy)]
pub enum Interpolation {
    /// One element: the position plus `offset`, rounded up or down.
    Nearest { offset: f64, rounds_up: bool },
    /// A weighted mean of the elements around it.
    Filtered {
        filter: ResizeFilter,
        /// How many times wider than usual the filter is. Above 1, it antialiases.
        stretch: f64,
        /// Whether taps beyond the axis count for nothing. Otherwise they repeat its ends.
        excludes_outside: bool,
    },
}

#[derive(Clone, Copy)]
pub enum ResizeFilter {
    Linear,
    /// Keys' cubic, with its coefficient.
    Cubic(f64),
}

impl ResizeFilter {
    /// The weight of an element at this distance from a position.
    pub fn weights(self, distance: Val<'_>) -> Val<'_> {
        let Self::Cubic(a) = self else { return (1.0 - distance).max(0) };
        let near = (distance * (a + 2.0) - (a + 3.0)) * distance.square() + 1;
        let far = (((distance - 5) * distance + 8) * distance - 4) * a;
        distance.at_most(1).select(near, distance.less(2).select(far, 0))
    }

    fn radius(self) -> f64 {
        if let Self::Linear = self { 1.0 } else { 2.0 }
    }
}

impl Val<'_> {
    /// The values along `axis` at `positions`, a vector of floats in which element `i` lies at `i`.
    pub fn resized(self, axis: usize, positions: Self, interpolation: Interpolation) -> Self {
        let b = self.builder();
        match interpolation {
            Interpolation::Nearest { offset, rounds_up } => {
                let whole = (positions + offset).apply(if rounds_up { Unary::Ceil } else { Unary::Floor });
                self.gather_clamped(whole.cast(DType::I32), axis)
            }
            Interpolation::Filtered { .. } if !self.dtype().is_float() => {
                b.fail("only floats can be interpolated")
            }
            Interpolation::Filtered { filter, stretch, excludes_outside } => {
                let (dtype, reach) = (positions.dtype(), (filter.radius() * stretch).ceil());
                let positions = positions.unsqueeze(1);
                let taps = positions.floor() + (b.iota(dtype, (2.0 * reach) as i64) + (1.0 - reach));
                let mut weights = filter.weights((taps - positions).abs() / stretch);
                if excludes_outside {
                    let is_inside = taps.at_least(0) & taps.less(b.size(dtype, &self.dim(axis)));
                    weights = is_inside.select(weights, 0);
                }
                let weights = (weights / weights.sum([1], true)).cast(self.dtype());
                let inner = vec![Dim::ONE; self.rank().saturating_sub(axis + 1)];
                let (taps, weights) = (taps.cast(DType::I32), weights.reshape_axes(2..2, &inner));
                if stretch > 1.0 {
                    return (self.gather_clamped(taps, axis) * weights).sum([axis + 1], false);
                }
                // So few taps are combined in registers.
                let term = |at: usize| self.gather_clamped(taps.index(1, at), axis) * weights.index(1, at);
                (1..2 * reach as usize).fold(term(0), |total, at| total + term(at))
            }
        }
    }
}
