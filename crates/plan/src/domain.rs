//! The box that a kernel sweeps, as far as the operations in it have decided it.
//!
//! Operations in one kernel visit their points in one row-major order, so a reshape between them
//! costs nothing. Each operand's strides cut that order into axes, and the kernel has all the cuts.

use crate::graph::{ArrayGraph, Kind, OpId};
use crate::layout::Layout;

#[derive(Clone, Debug)]
pub struct Domain {
    pub points: usize,
    /// The length of a row, once a reduction has fixed it.
    pub row: Option<usize>,
    /// `m` and `n`, if the kernel is a matmul's epilogue.
    pub matrix: Option<(usize, usize)>,
    /// For each boundary between axes, the number of points inside it. Ascending; each divides the next.
    cuts: Vec<usize>,
}

fn cuts(layout: &Layout) -> impl Iterator<Item = usize> + use<> {
    layout.coalesced().shape.into_iter().rev().scan(1, |inside, size| {
        *inside *= size;
        Some(*inside)
    })
}

impl Domain {
    /// `None` for a node that no kernel computes.
    pub fn of(graph: &ArrayGraph, id: OpId) -> Option<Self> {
        let node = &graph[id];
        let mut layouts: Vec<_> = node.operands.iter().map(|operand| &operand.layout).collect();
        let row = match &node.kind {
            Kind::Map(_) => None,
            Kind::ReduceRows { row, .. } => Some(*row),
            Kind::ReduceColumns { target, row, .. } => {
                layouts.push(target);
                Some(*row)
            }
            Kind::Store { target, .. } => {
                layouts.push(target);
                None
            }
            Kind::Matmul { .. } => {
                let rank = node.shape.len();
                let (m, n) = (node.shape[rank - 2], node.shape[rank - 1]);
                let batches =
                    layouts.iter().flat_map(|layout| cuts(&layout.splice(rank - 2..layout.shape.len(), [])));
                let cuts = batches.map(|cut| cut * m * n).chain([n, m * n]).collect();
                return Self { points: node.len(), row: None, matrix: Some((m, n)), cuts }.checked();
            }
            _ => return None,
        };
        let (points, cuts) = (layouts[0].count(), layouts.into_iter().flat_map(cuts).chain(row).collect());
        let domain = Self { points, row, matrix: None, cuts }.checked()?;
        // With the axes of its matrix, a decoder can be blocked along either.
        let matrix_row =
            graph.decoded.get(&id).filter(|&&rows| points.is_multiple_of(rows)).map(|rows| points / rows);
        let cuts = domain.cuts.iter().copied().chain(matrix_row).collect();
        Self { cuts, ..domain }.checked().or(Some(domain))
    }

    /// The domain in which each point of this one is a row.
    pub fn as_rows(&self, row: usize) -> Option<Self> {
        let cuts = self.cuts.iter().map(|cut| cut * row).chain([row]).collect();
        Self { points: self.points * row, row: Some(row), matrix: None, cuts }.checked()
    }

    /// The domain that serves both, if there is one.
    pub fn merge(&self, other: &Self) -> Option<Self> {
        let rows_differ = self.row.zip(other.row).is_some_and(|(a, b)| a != b);
        if self.points != other.points || rows_differ || self.matrix.and(other.matrix).is_some() {
            return None;
        }
        let (row, matrix) = (self.row.or(other.row), self.matrix.or(other.matrix));
        Self { points: self.points, row, matrix, cuts: [&self.cuts[..], &other.cuts].concat() }.checked()
    }

    /// The domain of this matmul, if it has no batch, with a kernel as its epilogue that reduces only across rows.
    pub fn with_epilogue(&self, kernel: &Self) -> Option<Self> {
        let fits = |&(m, n): &(usize, usize)| m * n == self.points && kernel.row.is_none_or(|row| row == n);
        self.matrix.filter(fits).and_then(|_| self.merge(&Self { row: None, ..kernel.clone() }))
    }

    fn checked(mut self) -> Option<Self> {
        self.cuts.push(self.points);
        self.cuts.sort_unstable();
        self.cuts.dedup();
        let nests = self.cuts.windows(2).all(|pair| pair[1].is_multiple_of(pair[0]));
        let keeps_matrix =
            |(m, n)| self.row.is_none() && self.cuts.iter().all(|&cut| cut == n || cut >= m * n);
        (nests && self.matrix.is_none_or(keeps_matrix)).then_some(self)
    }

    /// The extents, and the first axis of a row.
    pub fn extents(&self) -> (Vec<usize>, usize) {
        let inner = [1].into_iter().chain(self.cuts.iter().copied());
        let mut extents: Vec<_> = self.cuts.iter().zip(inner).map(|(cut, inner)| cut / inner).collect();
        extents.reverse();
        let row = self.row.unwrap_or(self.cuts[0]);
        (extents, self.cuts.iter().filter(|&&cut| cut > row).count())
    }
}
