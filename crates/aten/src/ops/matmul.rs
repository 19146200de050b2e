//! Matmuls, and distances between rows.

use anfora_ir::ops::Linear;
use anfora_ir::{DType, Val};

use super::AtenTable;
use crate::call::AtenCall;

pub const TABLE: AtenTable = &[
    ("matmul linalg_matmul mm bmm mv dot vdot", |c| c.number(0).matmul(c.number(1))),
    ("linear", |c| {
        let operands = (0..3).filter(|&at| c.has(at)).map(|at| c.number(at));
        c.b.apply(Linear {}, &operands.collect::<Vec<_>>())
    }),
    ("addmm", |c| match (c.stored(0).rank(), c.literal("alpha"), c.literal("beta")) {
        (1, Some(1.0), Some(1.0)) if c.dtype().is_float() && c.stored(0).dim(0) == c.shape()[1] => {
            c.b.apply(Linear {}, &[c.number(1), c.number(2).t(), c.number(0)])
        }
        _ => plus_first(c, c.number(1).matmul(c.number(2))),
    }),
    ("baddbmm addmv", |c| plus_first(c, c.number(1).matmul(c.number(2)))),
    ("addbmm", |c| plus_first(c, c.number(1).matmul(c.number(2)).sum([0], false))),
    ("_grouped_mm", |c| {
        let (rows, matrices) = (c.number(0), c.number(1));
        if (rows.rank(), matrices.rank()) != (2, 3) || c.has("bias") {
            return c.refuse("but for rows and a stack of matrices");
        }
        rows.grouped_matmul(matrices, c.stored("offs").cast(DType::I32))
    }),
    ("bilinear", |c| {
        let (first, second, weight) = (c.number(0), c.number(1), c.number(2));
        let mixed = first.matmul(weight.swap_axes(0, 1).flatten(1..3));
        let mixed = mixed.reshape_axes(first.rank() - 1..first.rank(), &[weight.dim(0), weight.dim(2)]);
        let y = (mixed * second.unsqueeze(-2)).sum([-1], false);
        c.optional("bias").map_or(y, |bias| y + bias)
    }),
    ("_pdist_forward", |c| {
        let Some(count) = c.stored(0).dim(0).known() else {
            return c.refuse("on a number of rows that varies");
        };
        let pairs = (0..count).flat_map(|first| (first + 1..count).map(move |second| (first, second)));
        let (firsts, seconds): (Vec<_>, Vec<_>) = pairs.unzip();
        let rows = |picks: &[i64]| c.number(0).gather_clamped(c.table(&[picks.len()], picks), 0);
        super::reduce::norm(rows(&firsts) - rows(&seconds), c.real("p"), vec![1], false)
    }),
    ("_cdist_forward cdist", distances),
];

/// As in PyTorch, Euclidean distances come from a matmul if `compute_mode` is 1, or by default for over 25 rows.
fn distances<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (a, b, p) = (c.number(0), c.number(1), c.real("p"));
    let mode = if c.has("compute_mode") { c.int("compute_mode") } else { 0 };
    let has_many_rows = [a, b].iter().any(|x| x.dim(-2).size().is_none_or(|rows| rows > 25));
    if p == 2.0 && (mode == 1 || mode == 0 && has_many_rows) {
        let [own, other] = [a, b].map(|x| x.square().sum([-1], true));
        let square = own + other.t() - a.matmul(b.t()) * 2;
        let is_zero = square.at_most(0);
        return is_zero.select(0, is_zero.select(1, square).sqrt());
    }
    let differences = a.unsqueeze(-2) - b.unsqueeze(-3);
    super::reduce::norm(differences, p, vec![differences.rank() - 1], false)
}

/// With a `beta` of zero, not even a NaN in the first argument counts.
fn plus_first<'g>(c: &AtenCall<'_, 'g>, product: Val<'g>) -> Val<'g> {
    let product = c.scaled(product, "alpha");
    if c.constant("beta") == Some(0.0) {
        return product + c.b.scalar(DType::Bool, false).select(c.number(0), 0);
    }
    product + c.scaled(c.number(0), "beta")
}
