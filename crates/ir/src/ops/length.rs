//! Sizes that come from data.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{CheckRange, Combine, CumSum};
use crate::error::ensure;
use crate::operator::operator;
use crate::{
    Attr, Axis, Bindings, DType, Dim, Graph, Module, Node, Op, Operator, Reduction, Type, Val, post_order,
};

operator! {
    /// Gives the symbol `size` the value of `count`, an `i64` scalar, which fails the run if it exceeds `bound`. If
    /// `size` has a value already, the two must agree. A result must depend on it.
    Length = "length"("count") { size: Dim, bound: Dim }
}

impl Length {
    /// What a message calls a count that exceeds its bound.
    pub const WHAT: &str = "the run-time size";

    /// The check of the count, where it defines the size.
    pub fn check(&self) -> CheckRange {
        CheckRange { low: Dim::ZERO, high: &self.bound + 1, what: Self::WHAT.into() }
    }

    /// Its meaning, for the reference evaluator.
    pub(crate) fn define(&self, count: i64, sizes: &mut Bindings) -> Result<(), String> {
        let known = Self { size: self.size.substitute(sizes), bound: self.bound.substitute(sizes) };
        let Some(name) = known.size.as_symbol() else {
            ensure!(known.size == count, "a count differs from the size {}", self.size);
            return Ok(());
        };
        let fits = known.bound.known().is_some_and(|bound| (0..=bound).contains(&count));
        ensure!(fits, "{}", known.check().complaint(&[], count));
        sizes.insert(name.clone(), count.into());
        Ok(())
    }
}

impl Operator for Length {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        ensure!(inputs[0] == crate::TensorType::scalar(DType::I64).into(), "the count must be an i64 scalar");
        Ok(inputs[0].clone())
    }
}

impl Op {
    /// The symbols in its attributes.
    pub fn symbols(&self) -> Vec<Arc<str>> {
        fn of(attr: &Attr) -> Vec<Arc<str>> {
            match attr {
                Attr::Int(dim) => dim.symbols(),
                Attr::List(items) => items.iter().flat_map(of).collect(),
                _ => Vec::new(),
            }
        }
        self.attributes().iter().flat_map(|(_, attr, _)| of(attr)).collect()
    }
}

impl Module {
    /// Whether any size comes from data.
    pub fn has_lengths(&self) -> bool {
        let mut nodes = self.reachable_graphs(self.entry).into_iter().flat_map(|graph| self.body(graph));
        nodes.any(|node| matches!(self[node].op, Op::Length(_)))
    }

    /// Like [`body`](Self::body), with each node after the [`Length`] of every symbol that it names.
    pub fn body_by_sizes(&self, graph: Graph) -> Vec<Node> {
        let body = self.body(graph);
        let defined = |&node: &Node| match &self[node].op {
            Op::Length(length) => Some((length.size.as_symbol()?.clone(), node)),
            _ => None,
        };
        let lengths: FxHashMap<_, _> = body.iter().rev().filter_map(defined).collect();
        if lengths.is_empty() {
            return body;
        }
        let needs = |node: Node| {
            let named = match &self[node].op {
                Op::Function(function) => {
                    self.reachable_graphs(function.graph).into_iter().flat_map(|it| self.body(it)).collect()
                }
                _ => vec![node],
            };
            let symbols = named.into_iter().flat_map(|node| self[node].op.symbols());
            symbols.filter_map(|name| lengths.get(&name).copied()).chain(self[node].inputs.iter().copied())
        };
        let mut seen = FxHashSet::default();
        post_order(self[graph].result, |node| seen.insert(node), needs)
    }
}

impl Val<'_> {
    /// How many of these booleans are true.
    pub fn count_true(self) -> Self {
        self.cast(DType::I32).sum_all().cast(DType::I64)
    }

    /// The positions of the first `size` true elements of a vector, as `i64`, and -1 for each that it lacks.
    pub fn true_positions(self, size: &Dim) -> Self {
        let (b, end) = (self.builder(), self.builder().size(DType::I32, size));
        let places = self.select((self.cast(DType::I32).apply(CumSum { axis: Axis(0) }) - 1).min(end), end);
        let positions = self.coordinates(0, DType::I64);
        let list = b.full(DType::I64, &[size + 1], -1);
        list.scatter_rows(places, positions, Combine::By(Reduction::Max)).slice(0, 0, size)
    }

    /// For row-major positions in a tensor of this shape, the coordinate along each of its axes.
    pub fn unravelled(self, shape: &[Dim]) -> Vec<Self> {
        let size = |dim: &Dim| self.builder().size(self.dtype(), dim);
        let coordinate = |axis: usize| {
            let outer = self / size(&shape[axis + 1..].iter().product());
            if axis == 0 { outer } else { outer % size(&shape[axis]) }
        };
        (0..shape.len()).map(coordinate).collect()
    }
}
