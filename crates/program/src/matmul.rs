//! Matmuls, with their epilogues and the rows that data leaves out.

use std::ops::Range;

use anfora_core::DType;

use crate::{Kernel, View};

/// A batch of matmuls of floats. No extent is zero, and nothing that is written
/// overlaps `a` or `b`. Any strides may occur; in practice each matrix has a unit stride.
#[derive(Clone, Debug)]
pub struct Matmul {
    pub batch: Vec<usize>,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Axes: the batch, `m`, `k`.
    pub a: View,
    /// Axes: the batch, `k`, `n`.
    pub b: View,
    pub ragged: Option<Ragged>,
    /// A back end may round an operand of the accumulator's type to this one.
    pub precision: DType,
    /// The type of the sums, and so of the result: `F32`, or `F64` for operands of that type.
    pub accumulator: DType,
    pub destination: Destination,
}

#[derive(Clone, Debug)]
pub enum Destination {
    /// Axes: the batch, `m`, `n`.
    Store(View),
    /// A kernel with the extents of the batch, `m` and `n`, whose rows span `n`. It gets the matmul
    /// from [`Inst::Matmul`](crate::Inst::Matmul), and has no reductions along rows. Those across rows need
    /// [`Claim::Epilogues`](crate::Claim::Epilogues).
    Epilogue(Kernel),
}

/// Which rows, or which terms of the sums, count in this run. Integers are `I32`, and [clamped](Ragged::range).
#[derive(Clone, Debug)]
pub enum Ragged {
    /// A `Bool` with the axes of `a`, which moves along `m` or along `k`. Where it is false, a back end may take `a`
    /// for zeros.
    Live(View),
    /// A row belongs to the first group whose end lies past it, and gives zeros if there is none. Each group's
    /// matrix lies `stride` elements after the one before. There is no batch, and `ends` has one axis, `count`.
    Groups { ends: View, count: usize, stride: isize },
    /// The start and the end, along `k`, of the terms that each matrix sums. Axes: the batch, and 2.
    Ranges(View),
}

impl Ragged {
    pub fn view(&self) -> &View {
        let (Self::Live(view) | Self::Groups { ends: view, .. } | Self::Ranges(view)) = self;
        view
    }

    pub fn view_mut(&mut self) -> &mut View {
        let (Self::Live(view) | Self::Groups { ends: view, .. } | Self::Ranges(view)) = self;
        view
    }

    /// The part of `start..end` that lies on an axis.
    pub fn range(start: i64, end: i64, extent: usize) -> Range<usize> {
        let start = start.clamp(0, extent as i64);
        start as usize..end.clamp(start, extent as i64) as usize
    }
}

impl Matmul {
    /// Whether it needs [`Claim::GroupedMatmul`](crate::Claim::GroupedMatmul).
    pub fn is_grouped(&self) -> bool {
        matches!(self.ragged, Some(Ragged::Groups { .. } | Ragged::Ranges(_)))
    }

    /// All that it reads, but for its epilogue's.
    pub fn operands(&self) -> impl Iterator<Item = &View> {
        [&self.a, &self.b].into_iter().chain(self.ragged.iter().map(Ragged::view))
    }

    /// The operands, and then the destination's.
    pub fn views_mut(&mut self) -> Vec<&mut View> {
        let mut all = vec![&mut self.a, &mut self.b];
        all.extend(self.ragged.iter_mut().map(Ragged::view_mut));
        match &mut self.destination {
            Destination::Store(view) => all.push(view),
            Destination::Epilogue(kernel) => all.extend(kernel.views_mut()),
        }
        all
    }
}
