//! Matmuls and Einstein sums.

use anfora_ir::ops::CumSum;
use anfora_ir::{DType, Dim, Val};

use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};

pub const TABLE: OnnxTable = &[
    ("Einsum", einsum),
    ("Gemm", gemm),
    ("GroupedMatMul", grouped),
    ("MatMul", |n| Ok(n.x()?.matmul(n.input(1)?))),
];

/// The pairs of a row and a group are sorted by the group.
fn grouped<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, weights, groups) = (n.x()?, n.input(1)?, n.input(2)?);
    ensure!(
        [x, weights, groups].map(Val::rank) == [2, 3, 2],
        "it needs rows, a stack of matrices, and groups for each row"
    );
    let flat = groups.check_range(0, weights.dim(0), "index").flatten(0..2);
    let (order, ones) = (flat.sort_order(0, false, &flat.dim(0)), n.b.full(DType::I32, &flat.shape(), 1));
    let sizes = n.b.full(DType::I32, &[weights.dim(0)], 0).scatter_add(flat, ones, 0);
    let sorted = x.gather_clamped(order / n.b.size(order.dtype(), &groups.dim(1)), 0).grouped_matmul(
        if n.flag("transB", false) { weights.t() } else { weights },
        sizes.apply(CumSum { axis: 0.into() }),
    );
    let product = sorted.zeros_like().scatter_add(order, sorted, 0).reshape_axes(0..1, &groups.shape());
    Ok(n.optional(3).map_or(product, |bias| product + bias.gather(groups, 0)))
}

fn gemm<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (a, b) = (n.x()?, n.input(1)?);
    ensure!(
        b.rank() == 2 && (a.rank() == 2 || n.opset >= 29),
        "it cannot multiply {} and {}",
        a.ty(),
        b.ty()
    );
    let turned = |x: Val<'g>, name| if n.flag(name, false) && x.rank() > 1 { x.t() } else { x };
    let scaled = |x: Val<'g>, factor: f64| if factor == 1.0 { x } else { x * factor };
    let product = scaled(turned(a, "transA").matmul(turned(b, "transB")), n.real("alpha", 1.0));
    let beta = n.real("beta", 1.0);
    Ok(n.optional(2).filter(|_| beta != 0.0).map_or(product, |bias| product + scaled(bias, beta)))
}

/// A letter's code; or, below zero, a place within `...`, counted from its end.
type Label = i64;

/// A tensor with a label for each axis.
struct EinsumTerm<'g> {
    value: Val<'g>,
    labels: Vec<Label>,
}

/// The labels of a subscript whose `...` stands for `hidden` axes.
fn labels(subscript: &str, hidden: usize) -> Fallible<Vec<Label>> {
    let (before, after, hidden) = match subscript.split_once("...") {
        Some((before, after)) => (before, after, hidden as i64),
        None => (subscript, "", 0),
    };
    ensure!(
        before.chars().chain(after.chars()).all(|c| c.is_ascii_alphabetic()),
        "`{subscript}` is not a subscript"
    );
    Ok(before.bytes().map(Label::from).chain(-hidden..0).chain(after.bytes().map(Label::from)).collect())
}

impl<'g> EinsumTerm<'g> {
    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    /// Takes the diagonals of repeated labels, and sums over those that are not `needed`.
    fn reduced(mut self, needed: &[Label]) -> Self {
        for axis in (0..self.labels.len()).rev() {
            let (label, x) = (self.labels[axis], self.value);
            self.value = match self.axis(&label).filter(|&first| first < axis) {
                Some(first) => {
                    x.coordinates(first, DType::I32).equal(x.coordinates(axis, DType::I32)).select(x, 0)
                }
                None if needed.contains(&label) => continue,
                None => x,
            }
            .sum([axis], false);
            self.labels.remove(axis);
        }
        self
    }

    fn arranged(&self, order: &[Label]) -> Val<'g> {
        self.value.transpose(order.iter().filter_map(|label| self.axis(label)))
    }

    /// One batched matmul, which sums over the shared labels that are not `needed`.
    fn times(self, other: Self, needed: &[Label]) -> Self {
        let (a, b) = (self.reduced(&[needed, &other.labels].concat()), other);
        let b = b.reduced(&[needed, &a.labels].concat());
        let (shared, rows): (Vec<_>, Vec<_>) = a.labels.iter().partition(|label| b.labels.contains(label));
        let (batch, summed): (Vec<_>, Vec<_>) = shared.iter().partition(|label| needed.contains(label));
        let columns: Vec<_> = b.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let matrices = |term: &Self, first: &[Label], second: &[Label]| {
            let (x, middle) = (term.arranged(&[&batch, first, second].concat()), batch.len() + first.len());
            x.flatten(middle..x.rank()).flatten(batch.len()..middle)
        };
        let sizes = |term: &Self, labels: &[Label]| -> Vec<Dim> {
            labels.iter().filter_map(|label| term.axis(label)).map(|axis| term.value.dim(axis)).collect()
        };
        let product = matrices(&a, &rows, &summed).matmul(matrices(&b, &summed, &columns));
        let value = product
            .reshape_axes(batch.len()..batch.len() + 2, &[sizes(&a, &rows), sizes(&b, &columns)].concat());
        Self { value, labels: [batch, rows, columns].concat() }
    }
}

fn einsum<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (equation, operands) = (n.text("equation", "").replace(' ', ""), n.inputs_from(0)?);
    let (left, right) =
        equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    ensure!(
        left.split(',').count() == operands.len(),
        "`{equation}` does not have {} operands",
        operands.len()
    );
    let terms = left.split(',').zip(operands).map(|(subscript, value)| {
        let labels = labels(subscript, value.rank().saturating_sub(labels(subscript, 0)?.len()))?;
        ensure!(labels.len() == value.rank(), "`{subscript}` does not fit {}", value.ty());
        Ok(EinsumTerm { value, labels })
    });
    let mut terms = terms.collect::<Fallible<Vec<_>>>()?;
    let mut all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort_unstable();
    let result = match right {
        Some(subscript) => labels(subscript, all.first().map_or(0, |&least| -least.min(0)) as usize)?,
        None => {
            all.chunk_by(|a, b| a == b).filter(|run| run.len() == 1 || run[0] < 0).map(|run| run[0]).collect()
        }
    };
    ensure!(result.iter().all(|label| all.contains(label)), "the result of `{equation}` has a new label");
    let mut total = terms.remove(0);
    while !terms.is_empty() {
        let next = terms.remove(0);
        total = total.times(
            next,
            &terms.iter().flat_map(|term| &term.labels).chain(&result).copied().collect::<Vec<_>>(),
        );
    }
    Ok(total.reduced(&result).arranged(&result))
}
