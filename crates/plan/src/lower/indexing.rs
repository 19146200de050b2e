//! Gathers and scatters.

use anfora_core::{DType, Reduction};

use super::arrays::Arrays;
use crate::graph::{Array, Kind, Map};
use crate::layout::Layout;

/// A scatter into zeros stays a list of rows if the table has this many rows for each index, and a row
/// has at least `MIN_ROW` elements to pay for looking up its place.
const SPARSITY: usize = 4;
const MIN_ROW: usize = 8;

/// Moving whole rows is several times faster than transposing them. So where neighbours in memory lie along another axis
/// than the last or the indexed one, as an image's channels do, this gives the order of memory and `axis` in it.
fn order_that_keeps_rows(x: &Array, indices: &Array, axis: usize) -> Option<(Vec<usize>, usize)> {
    let (order, shape) = (x.layout.memory_order(), x.shape());
    let &inner = order.last().filter(|&&inner| inner != axis && inner + 1 != shape.len())?;
    let has_rows = x.layout.strides[inner] == 1 && shape[inner] >= MIN_ROW && !x.layout.repeats();
    let moved = order.iter().position(|&at| at == axis)?;
    (has_rows && indices.shape().len() == 1).then_some((order, moved))
}

impl Arrays {
    pub fn gather(&mut self, x: &Array, indices: &Array, axis: usize) -> Array {
        if let Some((order, axis)) = order_that_keeps_rows(x, indices, axis) {
            let gathered = self.gather(&x.view(|layout| layout.permute(&order)), indices, axis);
            return gathered.view(|layout| layout.unpermute(&order));
        }
        let x = self.in_memory(x);
        let function = Map::Gather { extent: x.shape()[axis], stride: x.layout.strides[axis] };
        let rows =
            x.view(|layout| layout.splice(axis..axis + 1, indices.shape().iter().map(|&size| (size, 0))));
        let (rank, after) = (indices.shape().len(), x.shape()[axis + 1..].iter().map(|&size| (size, 0)));
        let shape = rows.shape().to_vec();
        let indices = indices.view(|layout| layout.splice(rank..rank, after).broadcast(&shape));
        self.pure(Kind::Map(function), vec![rows, indices], self.dtype(&x), &shape)
    }

    pub fn scatter_add(
        &mut self,
        x: &Array,
        indices: &Array,
        updates: &Array,
        axis: usize,
        may_be_sparse: bool,
    ) -> Array {
        let (count, rows) = (indices.layout.count(), x.shape()[axis]);
        let is_zero = matches!(self.graph[x.node].kind, Kind::Scalar(value) if value.as_f64() == 0.0);
        let is_sparse = may_be_sparse && axis == 0 && count * SPARSITY <= rows && i32::try_from(rows).is_ok();
        if is_zero && is_sparse && updates.layout.count() >= MIN_ROW * count.max(1) {
            return self.sparse_rows(x, indices, updates);
        }
        self.scatter(Reduction::Sum, x, indices, updates, axis)
    }

    /// An embedding's gradient as a short list of rows, and for each row of the table its place in that
    /// list. The gather that gives the dense gradient joins the optimizer's kernel, so it is never stored.
    fn sparse_rows(&mut self, zeros: &Array, indices: &Array, updates: &Array) -> Array {
        // Place 0 is a row of zeros, and an index that occurs again takes the place of its last occurrence.
        let count = indices.layout.count();
        let numbers = self.iota(DType::I32, count + 1).view(|all| all.slice(0, 1, count, 1));
        let nowhere = self.full(DType::I32, &zeros.shape()[..1], 0.into());
        let places = self.scatter(Reduction::Max, &nowhere, indices, &numbers, 0);
        let own_places = self.gather(&places, indices, 0);
        let empty = zeros.view(|all| all.splice(0..1, [(count + 1, 0)]));
        let list = self.scatter(Reduction::Sum, &empty, &own_places, updates, 0);
        self.gather(&list, &places, 0)
    }

    pub fn scatter(
        &mut self,
        how: Reduction,
        x: &Array,
        indices: &Array,
        updates: &Array,
        axis: usize,
    ) -> Array {
        if updates.layout.count() == 0 {
            return x.clone();
        }
        if let Some((order, axis)) = order_that_keeps_rows(updates, indices, axis) {
            let [x, updates] = [x, updates].map(|x| x.view(|layout| layout.permute(&order)));
            return self.scatter(how, &x, indices, &updates, axis).view(|layout| layout.unpermute(&order));
        }
        let (outer, inner) = (x.shape()[..axis].iter().product(), x.shape()[axis + 1..].iter().product());
        let count = indices.layout.count();
        let target = self.fresh_copy(x).view(|_| Layout::row_major(&[outer, x.shape()[axis], inner]));
        let [indices, updates] =
            [(indices, vec![count]), (updates, vec![outer, count, inner])].map(|(x, shape)| {
                let x = self.reshape(x, &shape);
                self.in_memory(&x)
            });
        self.push_into(target.node, Kind::Scatter(how), vec![target, indices, updates])
    }
}
