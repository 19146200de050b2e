//! Builds the planner's graph one array operation at a time, choosing layouts as it goes.
//!
//! A result lies in memory in the order of its operands, so a transposition costs nothing until a
//! reshape needs it. Even then, whatever computes the elements stores them where they belong.

use anfora_core::{Binary, DType, Reduction, Scalar, Tensor};
use anfora_ir::Origin;
use anfora_program::MatrixUnit;
use rustc_hash::FxHashMap;

use crate::graph::{Array, ArrayGraph, ArrayOp, Kind, Map, OpId, Region};
use crate::layout::Layout;

/// Equal operations up to this size are computed once. Larger ones that only expansion has made equal
/// stay apart: recomputing them inside a kernel is cheaper than keeping them for the backward pass.
const SHARED_ELEMENTS: usize = 4096;

/// A part of an assembled array, and the axis and position at which it starts.
type Part = (Array, Option<(usize, usize)>);

/// A node's block, kind, operands, type and shape.
type Computation = (usize, Kind, Vec<Array>, DType, Vec<usize>);

#[derive(Default)]
pub struct Arrays {
    pub graph: ArrayGraph,
    /// The block being built.
    pub block: Region,
    pub origin: Origin,
    /// Inside a loop: the block around it, and the first node that may change from iteration to iteration.
    pub around_loop: Option<(usize, OpId)>,
    /// Inside a claimed kernel, the order of axes in which it visits its points.
    pub visiting_order: Option<Vec<usize>>,
    /// See [`Options::shared_copy_bytes`](crate::Options::shared_copy_bytes).
    shared_copy_bytes: usize,
    shared: FxHashMap<Computation, OpId>,
    /// By block, and by the elements copied in their order.
    copies: FxHashMap<(usize, Array), OpId>,
    /// The same, for copies with aligned rows.
    aligned_copies: FxHashMap<(usize, Array), OpId>,
    /// What each concatenation or copy was made from, in its own axis order.
    parts: FxHashMap<OpId, Vec<Part>>,
}

impl Arrays {
    pub fn new(shared_copy_bytes: usize) -> Self {
        Self { shared_copy_bytes, ..Self::default() }
    }

    pub fn dtype(&self, x: &Array) -> DType {
        self.graph[x.node].dtype
    }

    pub fn push(&mut self, kind: Kind, operands: Vec<Array>, dtype: DType, shape: &[usize]) -> OpId {
        let (home, block, origin) = (self.graph.nodes.len(), self.block.id, self.origin.clone());
        self.graph.nodes.push(ArrayOp { kind, operands, dtype, shape: shape.to_vec(), home, block, origin });
        home
    }

    /// A node whose elements are in the buffer of `home`.
    pub fn push_into(&mut self, home: OpId, kind: Kind, operands: Vec<Array>) -> Array {
        let ArrayOp { dtype, shape, home, .. } = self.graph[home].clone();
        let node = self.push(kind, operands, dtype, &shape);
        self.graph.nodes[node].home = home;
        self.graph.whole(node)
    }

    /// A node with no effect, which may be one that exists already.
    pub fn pure(&mut self, kind: Kind, operands: Vec<Array>, dtype: DType, shape: &[usize]) -> Array {
        let count = shape.iter().product::<usize>();
        if count == 0 {
            return self.full(dtype, shape, 0.into());
        }
        let key = (count <= SHARED_ELEMENTS)
            .then(|| (self.block.id, kind.clone(), operands.clone(), dtype, shape.to_vec()));
        let known = key.as_ref().and_then(|key| self.shared.get(key).copied());
        let node = known.unwrap_or_else(|| self.push(kind, operands, dtype, shape));
        self.shared.extend(key.map(|key| (key, node)));
        self.graph.whole(node)
    }

    pub fn given(&mut self, dtype: DType, shape: &[usize]) -> Array {
        let node = self.push(Kind::Given, Vec::new(), dtype, shape);
        self.graph.whole(node)
    }

    pub fn target(&mut self, dtype: DType, shape: &[usize]) -> OpId {
        self.push(Kind::Target, Vec::new(), dtype, shape)
    }

    pub fn full(&mut self, dtype: DType, shape: &[usize], value: Scalar) -> Array {
        self.pure(Kind::Scalar(value.cast(dtype)), Vec::new(), dtype, &[])
            .view(|layout| layout.broadcast(shape))
    }

    pub fn constant(&mut self, tensor: &Tensor) -> Array {
        match tensor.len() {
            1 => self.full(tensor.dtype(), tensor.shape(), tensor.get(0)),
            _ => self.pure(Kind::Constant(tensor.clone()), Vec::new(), tensor.dtype(), tensor.shape()),
        }
    }

    pub fn iota(&mut self, dtype: DType, size: usize) -> Array {
        let counter =
            if dtype != DType::I64 && i32::try_from(size).is_ok() { DType::I32 } else { DType::I64 };
        let positions = self.pure(Kind::Iota, Vec::new(), counter, &[size]);
        self.cast(&positions, dtype)
    }

    pub fn cast(&mut self, x: &Array, to: DType) -> Array {
        if self.dtype(x) == to {
            x.clone()
        } else {
            self.map(Map::Cast, std::slice::from_ref(x), to, x.shape())
        }
    }

    /// The array that `x` is a cast of, if its rows are contiguous too.
    pub fn before_cast(&self, x: &Array) -> Option<Array> {
        let node = &self.graph[x.node];
        let source = node.operands.first().filter(|_| node.kind == Kind::Map(Map::Cast))?;
        let has_rows = source.layout.coalesced().strides.last().is_none_or(|&stride| stride == 1);
        Some(Array { node: source.node, layout: x.layout.through(&source.layout).filter(|_| has_rows)? })
    }

    /// Applies a function to operands that broadcast to `shape`.
    pub fn map(&mut self, function: Map, operands: &[Array], dtype: DType, shape: &[usize]) -> Array {
        if let Some(value) = self.fold(function, operands) {
            return self.full(dtype, shape, value);
        }
        // Along an axis where no operand moves, one element is computed and then repeated.
        let mut operands: Vec<_> =
            operands.iter().map(|x| x.view(|layout| layout.broadcast(shape))).collect();
        let moves = |axis: usize| shape[axis] == 0 || operands.iter().any(|x| x.layout.strides[axis] != 0);
        let computed: Vec<_> =
            (0..shape.len()).map(|axis| if moves(axis) { shape[axis] } else { 1 }).collect();
        operands.iter_mut().for_each(|x| x.layout.shape.clone_from(&computed));
        let order = self.memory_order(&operands);
        let operands: Vec<_> = operands.iter().map(|x| x.view(|layout| layout.permute(&order))).collect();
        let stored = operands[0].shape().to_vec();
        let result = self.pure(Kind::Map(function), operands, dtype, &stored);
        self.in_order(result, &computed, &order).view(|layout| layout.broadcast(shape))
    }

    fn fold(&self, function: Map, operands: &[Array]) -> Option<Scalar> {
        let value =
            |x: &Array| if let Kind::Scalar(value) = self.graph[x.node].kind { Some(value) } else { None };
        let (values, dtype) =
            (operands.iter().map(value).collect::<Option<Vec<_>>>()?, self.dtype(&operands[0]));
        Some(match function {
            Map::Unary(function) => function.apply(dtype, values[0]),
            Map::Binary(function) => function.apply(dtype, values[0], values[1]),
            Map::Select => values[if values[0].is_true() { 1 } else { 2 }],
            Map::Cast | Map::Gather { .. } => values[0],
        })
    }

    /// The order of the first operand that has all its elements in memory.
    pub fn memory_order(&self, operands: &[Array]) -> Vec<usize> {
        if let Some(order) =
            self.visiting_order.as_ref().filter(|order| order.len() == operands[0].shape().len())
        {
            return order.clone();
        }
        let leader = operands.iter().find(|x| !x.layout.repeats() && self.graph[x.node].kind != Kind::Iota);
        leader.map_or_else(|| (0..operands[0].shape().len()).collect(), |x| x.layout.memory_order())
    }

    /// A whole node, whose axes are those of `shape` in `order`, seen with the axes of `shape`.
    fn in_order(&mut self, stored: Array, shape: &[usize], order: &[usize]) -> Array {
        match self.graph[stored.node].kind {
            Kind::Scalar(value) => self.full(self.dtype(&stored), shape, value),
            _ => Array { node: stored.node, layout: Layout::dense(shape, order) },
        }
    }

    /// The result keeps the reduced axes, with size 1.
    pub fn reduce(&mut self, how: Reduction, x: &Array, reduces: impl Fn(usize) -> bool) -> Array {
        let dtype = self.dtype(x);
        let shape: Vec<_> =
            (0..x.shape().len()).map(|axis| if reduces(axis) { 1 } else { x.shape()[axis] }).collect();
        if x.layout.count() == 0 {
            return self.full(dtype, &shape, how.identity(dtype));
        }
        if shape == x.shape() {
            return x.clone();
        }
        let order = self.memory_order(std::slice::from_ref(x));
        let kept: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        let mut x = x.view(|layout| layout.permute(&order));
        let first_in_row = kept.iter().rposition(|&size| size > 1).map_or(0, |axis| axis + 1);
        let row = x.shape()[first_in_row..].iter().product();
        if row > 1 {
            let rows = [&x.shape()[..first_in_row], &kept[first_in_row..]].concat();
            x = self.pure(Kind::ReduceRows { how, row }, vec![x], dtype, &rows);
        }
        if let Some(innermost) = (0..kept.len()).rfind(|&axis| kept[axis] != x.shape()[axis]) {
            let (target, row) =
                (Layout::row_major(&kept).broadcast(x.shape()), kept[innermost..].iter().product());
            x = self.pure(Kind::ReduceColumns { how, target, row }, vec![x], dtype, &kept);
        }
        self.in_order(x, &shape, &order)
    }

    /// The result has the type of the sums.
    pub fn matmul(&mut self, a: &Array, b: &Array, precision: DType, shape: &[usize]) -> Array {
        let (rank, k, dtype) = (shape.len(), a.shape()[a.shape().len() - 1], precision.computed_as());
        let (batch, m, n) = (&shape[..rank - 2], shape[rank - 2], shape[rank - 1]);
        let spread = |x: &Array, rows: usize, columns: usize| {
            x.view(|layout| layout.broadcast(&[batch, &[rows, columns]].concat()))
        };
        if m.min(n).min(k) > 1 {
            let (a, b) =
                (self.as_matrices(a), self.by_rows_before_loop(b).unwrap_or_else(|| self.as_matrices(b)));
            return self.pure(
                Kind::Matmul { ragged: None, precision },
                vec![spread(&a, m, k), spread(&b, k, n)],
                dtype,
                shape,
            );
        }
        // With a side of one, no element is reused, so this is an ordinary kernel that can be fused.
        let (a, b) = (&self.cast(a, dtype), &self.cast(b, dtype));
        let left = spread(a, m, k).view(|layout| layout.splice(rank..rank, [(1, 0)]));
        let right = spread(b, k, n).view(|layout| layout.splice(rank - 2..rank - 2, [(1, 0)]));
        let terms = self.map(Map::Binary(Binary::Mul), &[left, right], dtype, &[batch, &[m, k, n]].concat());
        self.reduce(Reduction::Sum, &terms, |axis| axis == rank - 1)
            .view(|layout| layout.splice(rank - 1..rank, []))
    }

    /// A copy of a loop's transposed weights, which the matmul would otherwise transpose in every iteration.
    fn by_rows_before_loop(&mut self, x: &Array) -> Option<Array> {
        let is_transposed = x.layout.strides.last() != Some(&1) && !x.layout.repeats();
        let (outer, _) = self.around_loop.filter(|&(_, changing)| x.node < changing && is_transposed)?;
        let inner = std::mem::replace(&mut self.block.id, outer);
        let copy = self.copy(x);
        self.block.id = inner;
        Some(copy)
    }

    /// `x` with its last two axes laid out as matrix libraries expect, by rows or by columns.
    pub fn as_matrices(&mut self, x: &Array) -> Array {
        let axes: Vec<_> = x.layout.axes().rev().take(2).collect();
        let is_dense = |inner: usize| axes[inner].1 == 1 && axes[1 - inner].1 >= axes[inner].0 as isize;
        if is_dense(0) || is_dense(1) { self.in_memory(x) } else { self.copy(x) }
    }

    /// `x`, copied if only a kernel could produce it.
    pub fn in_memory(&mut self, x: &Array) -> Array {
        if matches!(self.graph[x.node].kind, Kind::Scalar(_) | Kind::Iota) { self.copy(x) } else { x.clone() }
    }

    pub fn reshape(&mut self, x: &Array, shape: &[usize]) -> Array {
        match x.layout.reshape(shape) {
            Some(layout) => Array { node: x.node, layout },
            None => self.copy(x).view(|_| Layout::row_major(shape)),
        }
    }

    /// A row-major copy, which may be shared.
    fn copy(&mut self, x: &Array) -> Array {
        let (count, source) = (x.layout.count(), &self.graph[x.node]);
        if count / 2 >= source.len() && count.saturating_mul(source.dtype.size()) >= self.shared_copy_bytes {
            return self.fresh_copy(x);
        }
        let key = (self.block.id, x.view(Layout::coalesced));
        let node = self.copies.get(&key).copied().unwrap_or_else(|| self.fresh_copy(x).node);
        self.copies.insert(key, node);
        Array { node, layout: Layout::row_major(x.shape()) }
    }

    /// A row-major copy in a buffer of its own.
    pub fn fresh_copy(&mut self, x: &Array) -> Array {
        self.assemble(vec![(x.clone(), None)], x.shape())
    }

    /// `x`, such that its users cannot share a kernel with what computes it.
    pub fn stored(&mut self, x: &Array) -> Array {
        if self.graph[x.node].is_leaf() {
            return x.clone();
        }
        let whole = self.graph.whole(x.node);
        Array { node: self.push_into(x.node, Kind::Join, vec![whole]).node, layout: x.layout.clone() }
    }

    /// A copy whose axes lie in memory in `order`.
    pub fn stored_in_order(&mut self, x: &Array, order: &[usize]) -> Array {
        let copy = self.fresh_copy(&x.view(|layout| layout.permute(order)));
        self.in_order(copy, x.shape(), order)
    }

    /// `x` if it is dense in `order`, and otherwise a copy that is, which may be shared.
    pub fn dense_in_order(&mut self, x: &Array, order: &[usize]) -> Array {
        let ordered = x.view(|layout| layout.permute(order));
        if ordered.layout.strides == Layout::row_major(ordered.shape()).strides {
            return self.in_memory(x);
        }
        let copy = self.copy(&ordered);
        self.in_order(copy, x.shape(), order)
    }

    /// The matrices `x` if their rows in memory are aligned for a library, and otherwise a copy with a gap after
    /// each row, which may be shared.
    pub fn with_aligned_rows(&mut self, x: &Array) -> Array {
        /// Long rows start at a cache line, which costs them little room.
        const LINE_BYTES: usize = 128;
        let size = self.dtype(x).size();
        let is_aligned =
            |step: &isize| (step.unsigned_abs() * size).is_multiple_of(MatrixUnit::ROW_ALIGNMENT);
        let mut steps = x.layout.strides.iter().filter(|&&stride| stride != 1).chain([&x.layout.offset]);
        if steps.all(is_aligned) {
            return x.clone();
        }
        let (distinct, order) = (x.layout.without_repeats(), x.layout.memory_order());
        let (ordered, last) = (x.view(|_| distinct.permute(&order)), order.len() - 1);
        let (mut padded, length) = (distinct.shape.clone(), ordered.shape()[last]);
        let alignment = if length * size >= 8 * LINE_BYTES { LINE_BYTES } else { MatrixUnit::ROW_ALIGNMENT };
        padded[order[last]] = length.next_multiple_of(alignment / size);
        let layout = Layout::dense(&padded, &order).slice(order[last], 0, length, 1);
        let key = (self.block.id, ordered);
        let node = self.aligned_copies.get(&key).copied().unwrap_or_else(|| {
            let node = self.push(Kind::Join, Vec::new(), self.dtype(x), &[padded.iter().product()]);
            self.graph.nodes[node].operands =
                self.store_at(&key.1, node, &layout.permute(&order), MAX_REDIRECTIONS);
            node
        });
        self.aligned_copies.insert(key, node);
        Array { node, layout: layout.broadcast(x.shape()) }
    }

    pub fn concat(&mut self, parts: &[Array], axis: usize, shape: &[usize]) -> Array {
        let mut order = self.memory_order(parts);
        // A new axis goes just inside the one before it, so that the two can be flattened without a copy.
        let others: Vec<_> = order.iter().copied().filter(|&at| at != axis).collect();
        let before = others.iter().position(|&at| at + 1 == axis).filter(|&place| place + 1 < others.len());
        if let Some(place) = before.filter(|_| parts.iter().all(|part| part.shape()[axis] == 1)) {
            order = [&others[..=place], &[axis], &others[place + 1..]].concat();
        }
        let (stored_axis, mut end) = (order.iter().position(|&at| at == axis).unwrap_or(axis), 0);
        let place = |part: &Array| {
            end += part.shape()[axis];
            (part.view(|layout| layout.permute(&order)), Some((stored_axis, end - part.shape()[axis])))
        };
        let stored: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        let joined = self.assemble(parts.iter().map(place).collect(), &stored);
        self.in_order(joined, shape, &order)
    }

    fn assemble(&mut self, parts: Vec<Part>, shape: &[usize]) -> Array {
        let node = self.push(Kind::Join, Vec::new(), self.dtype(&parts[0].0), shape);
        let stores = self.store_parts(&parts, node, &Layout::row_major(shape), MAX_REDIRECTIONS);
        self.graph.nodes[node].operands = stores;
        self.parts.insert(node, parts);
        self.graph.whole(node)
    }

    /// Has the block write `x` over the whole of `home`.
    pub fn store(&mut self, x: &Array, home: OpId) {
        let target = Layout::row_major(x.shape());
        if x.node != home || x.layout != target {
            let stores = self.store_at(x, home, &target, MAX_REDIRECTIONS);
            self.block.roots.extend(stores.iter().map(|store| store.node));
        }
    }

    fn store_parts(
        &mut self,
        parts: &[Part],
        home: OpId,
        target: &Layout,
        redirections: usize,
    ) -> Vec<Array> {
        let mut stores = Vec::new();
        for (part, start) in parts {
            let region = start.map(|(axis, start)| target.slice(axis, start, part.shape()[axis], 1));
            stores.extend(self.store_at(part, home, region.as_ref().unwrap_or(target), redirections));
        }
        stores
    }

    fn store_at(&mut self, x: &Array, home: OpId, target: &Layout, redirections: usize) -> Vec<Array> {
        if x.layout.count() == 0 {
            return Vec::new();
        }
        let (source, order) = (&self.graph[x.node], x.layout.memory_order());
        let (mut x, mut target) = (x.clone(), target.clone());
        // Storing in the source's own order lets the store join the kernel that computes it.
        if !source.is_leaf() && x.layout.permute(&order).sweeps(source.len(), 1) {
            (x.layout, target) = (x.layout.permute(&order), target.permute(&order));
            let parts = self.parts.get(&x.node).filter(|_| redirections > 0 && source.block == self.block.id);
            if let Some((parts, target)) = parts.cloned().zip(target.reshape(&source.shape)) {
                return self.store_parts(&parts, home, &target, redirections - 1);
            }
        }
        vec![self.push_into(home, Kind::Store { target, into: home }, vec![x])]
    }
}

/// A copy of an assembled array is assembled from the same parts, through at most this many levels,
/// which keeps a chain of concatenations from growing quadratically.
const MAX_REDIRECTIONS: usize = 4;
