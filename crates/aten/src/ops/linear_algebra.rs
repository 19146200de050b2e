//! Linear systems, as loops that eliminate one column in each round, in `f64`. Their derivatives of every
//! order are those of the loops, which keep a matrix for each round. So large systems are left to LAPACK.

use anfora_ir::ops::with_gradient_of;
use anfora_ir::{DType, Dim, Reduction, Val, broadcast_shapes};

use super::{AtenTable, Lower};
use crate::call::AtenCall;

const MAX_ROWS: i64 = 128;

pub const TABLE: AtenTable = &[
    ("linalg_solve_triangular", |c| if_small(c, 0, triangular_solution)),
    ("cholesky_solve", |c| if_small(c, 1, solution_from_factor)),
    ("linalg_cholesky_ex", |c| unless_empty(c, factor)),
    ("linalg_inv_ex", |c| unless_empty(c, inverse)),
    ("linalg_solve_ex", |c| unless_empty(c, solution)),
    ("linalg_slogdet", |c| unless_empty(c, signed_log_determinant)),
];

/// The square matrix is the argument at `position`.
fn if_small<'g>(c: &AtenCall<'_, 'g>, position: usize, lower: Lower) -> Val<'g> {
    if c.hint(&c.stored(position).dim(-1)) > MAX_ROWS {
        return c.refuse(format_args!("with more than {MAX_ROWS} rows"));
    }
    lower(c)
}

/// Of matrices with no rows, a determinant's sign is 1, and any other result is zero or empty.
fn unless_empty<'g>(c: &AtenCall<'_, 'g>, lower: Lower) -> Val<'g> {
    if c.stored(0).dim(-1) != 0 {
        return if_small(c, 0, lower);
    }
    let (first, second) = (&c.results[0], &c.results[1]);
    let first = if first.count() == 0 { c.nothing(first) } else { c.b.full(first.dtype, &first.shape, 1) };
    c.b.tuple(&[first, c.b.full(second.dtype, &second.shape, 0)])
}

fn triangular_solution<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (upper, is_unit) = (c.flag("upper"), c.flag("unitriangular"));
    match c.flag("left") {
        true => substitute(wide(c, 0), wide(c, 1), upper, is_unit),
        false => substitute(wide(c, 0).t(), wide(c, 1).t(), !upper, is_unit).t(),
    }
}

fn solution_from_factor<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let lower = transposed_if(c.flag("upper"), wide(c, 1));
    substitute(lower.t(), substitute(lower, wide(c, 0), false, false), true, false)
}

fn factor<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (lower, failures) = cholesky(transposed_if(c.flag("upper"), wide(c, 0)));
    with_info(c, transposed_if(c.flag("upper"), lower), failures)
}

fn inverse<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let a = wide(c, 0);
    let solved =
        eliminate(a, a.coordinates(-2, DType::I32).equal(a.coordinates(-1, DType::I32)).cast(a.dtype()));
    with_info(c, solved.solution, solved.pivots.equal(0))
}

fn solution<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (a, b, is_right) = (wide(c, 0), wide(c, 1), !c.flag("left"));
    let of_rows = &a.shape()[..a.rank() - 1];
    let is_vector = b.rank() == 1 || b.shape()[..] == *of_rows;
    let solved = eliminate(
        transposed_if(is_right, a),
        if is_vector { b.unsqueeze(-1) } else { transposed_if(is_right, b) },
    );
    // A matrix that serves many right sides has been eliminated once for each.
    let failures = solved.pivots.equal(0).cast(DType::I32).sum_to(of_rows).greater(0);
    with_info(c, transposed_if(is_right, solved.solution), failures)
}

fn signed_log_determinant<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let Elimination { pivots, swaps, .. } = eliminate(wide(c, 0), wide(c, 0).slice(-1, 0, 0));
    let signs = swaps.select(-pivots, pivots).stop_gradient().sign();
    c.b.tuple(&[signs.reduce(Reduction::Product, [-1], false), pivots.abs().log().sum([-1], false)])
}

/// Fails the run unless each `info` is zero.
pub fn check_info(info: Val<'_>) -> Val<'_> {
    info.check_range(0, 1, "a matrix is singular or not positive-definite: its failed pivot")
}

fn wide<'g>(c: &AtenCall<'_, 'g>, position: usize) -> Val<'g> {
    c.operand(position, DType::F64)
}

fn transposed_if(condition: bool, x: Val<'_>) -> Val<'_> {
    if condition { x.t() } else { x }
}

/// Gives `x` the leading axes that it has together with `other`.
fn batched<'g>(x: Val<'g>, other: Val<'g>) -> Val<'g> {
    let leading = |x: Val<'g>| x.shape()[..x.rank().saturating_sub(2)].to_vec();
    let batch = broadcast_shapes(&leading(x), &leading(other)).unwrap_or_default();
    x.broadcast(&[&batch[..], &[x.dim(-2), x.dim(-1)]].concat())
}

/// The result, and LAPACK's `info`: the number of the first pivot that has failed, from 1, or else 0.
fn with_info<'g>(c: &AtenCall<'_, 'g>, result: Val<'g>, failures: Val<'g>) -> Val<'g> {
    let first = failures.select(failures.coordinates(-1, DType::I32) + 1, i32::MAX).amin([-1], false);
    let info = first.equal(i32::MAX).select(0, first);
    c.b.tuple(&[if c.flag("check_errors") { result.depend(check_info(info)) } else { result }, info])
}

/// Runs `round(matrices, number, rows)` for each row's number, with the numbers of all rows as a column.
/// A round gives the next matrices and any others. Gives the last matrices, and the others stacked.
fn for_each_row<'g>(
    start: Val<'g>,
    backwards: bool,
    round: impl FnOnce(Val<'g>, Val<'g>, Val<'g>) -> Vec<Val<'g>>,
) -> Vec<Val<'g>> {
    let (b, size) = (start.builder(), start.dim(-2));
    b.scan(&[start], &[b.iota(DType::I32, &size)], &size, backwards, |matrices, number| {
        round(matrices[0], number[0].reshape(&[Dim::ONE]), b.iota(DType::I32, &size).unsqueeze(1))
    })
}

/// Solves `a @ x = b`, reading only one triangle of `a`.
fn substitute<'g>(a: Val<'g>, b: Val<'g>, upper: bool, is_unit: bool) -> Val<'g> {
    let round = |x: Val<'g>, number: Val<'g>, rows: Val<'g>| {
        let (column, row) = (a.gather_clamped(number, -1), x.gather_clamped(number, -2));
        let row = if is_unit { row } else { row / column.gather_clamped(number, -2) };
        let is_pending = if upper { rows.less(number) } else { rows.greater(number) };
        vec![is_pending.select(x - is_pending.select(column, 0) * row, rows.equal(number).select(row, x))]
    };
    for_each_row(batched(b, a), upper, round)[0]
}

/// The lower factor, from the lower triangle, and which pivots are not positive. As in PyTorch, the
/// gradient is symmetric.
fn cholesky(a: Val<'_>) -> (Val<'_>, Val<'_>) {
    let results = for_each_row(with_gradient_of((a + a.t()) * 0.5, a), false, |rest, number, rows| {
        let column = rows.at_least(number).select(rest.gather_clamped(number, -1), 0);
        let pivot = column.gather_clamped(number, -2);
        let factor = column * pivot.rsqrt();
        vec![rest - factor * factor.t(), factor.squeeze(-1), pivot.squeeze(-1).squeeze(-1)]
    });
    (results[1].move_axis(0, -1), !results[2].move_axis(0, -1).greater(0))
}

struct Elimination<'g> {
    solution: Val<'g>,
    pivots: Val<'g>,
    /// Whether each pivot came from another row.
    swaps: Val<'g>,
}

/// Solves `a @ x = b` by Gauss-Jordan elimination with partial pivoting.
fn eliminate<'g>(a: Val<'g>, b: Val<'g>) -> Elimination<'g> {
    let both = a.builder().concat(&[batched(a, b), batched(b, a)], -1);
    let results = for_each_row(both, false, |both, number, rows| {
        let sizes = rows.at_least(number).select(both.gather_clamped(number, -1).stop_gradient().abs(), -1);
        let largest = sizes.argmax(-2, true).cast(DType::I32);
        let row = rows.equal(largest).select(both, 0).sum([-2], true);
        let others = rows.equal(largest).select(both.gather_clamped(number, -2), both);
        let pivot = row.gather_clamped(number, -1);
        let row = row / pivot.equal(0).select(1, pivot);
        let next = rows.equal(number).select(row, others - others.gather_clamped(number, -1) * row);
        vec![next, pivot.squeeze(-1).squeeze(-1), largest.not_equal(number).squeeze(-1).squeeze(-1)]
    });
    let [pivots, swaps] = [1, 2].map(|at| results[at].move_axis(0, -1));
    let is_singular = pivots.equal(0).cast(DType::I32).amax([-1], true).unsqueeze(-1).greater(0);
    let solution = is_singular.select(f64::NAN, results[0].slice(-1, a.dim(-1), b.dim(-1)));
    Elimination { solution, pivots, swaps }
}
