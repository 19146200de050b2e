//! Recurrences whose rows keep apart, and others that only look as if they did.

use anfora_conformance::{Case, ProgramBuilder};
use anfora_core::DType::{F32, F64, I32};
use anfora_core::{DType, Unary};
use anfora_program::{Destination, InductionPointer, Inst, Matmul, Place, Role, Step, View};

const ITERATIONS: usize = 5;
const ROWS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Twist {
    None,
    Transposed,
    BatchFirst,
    GathersFromItsRow,
    GathersFromAnyRow,
    ReadsTheNextRow,
    ReadsOneElementMore,
    ChangesTheMatrix,
}

/// Each case, and whether it can be one launch.
pub fn cases() -> impl Iterator<Item = (Case, bool)> {
    [
        (F32, [7, 21], Twist::None, true),
        (F64, [40, 132], Twist::Transposed, true),
        // These matrices overflow the registers, and the last the shared memory too.
        (F32, [128, 512], Twist::Transposed, true),
        (F32, [250, 252], Twist::None, true),
        (F32, [400, 400], Twist::None, false),
        (F32, [12, 24], Twist::BatchFirst, true),
        (F32, [12, 24], Twist::GathersFromItsRow, true),
        (F32, [12, 24], Twist::GathersFromAnyRow, false),
        (F32, [12, 24], Twist::ReadsTheNextRow, false),
        (F32, [12, 24], Twist::ReadsOneElementMore, false),
        (F32, [12, 24], Twist::ChangesTheMatrix, false),
    ]
    .into_iter()
    .map(|(dtype, [k, n], twist, is_one_launch)| (recurrence(dtype, k, n, twist), is_one_launch))
}

/// `gates = h w + x[t]`, with `x` read backwards, and `h = tanh(h + the last k gates)`, which is saved.
fn recurrence(dtype: DType, k: usize, n: usize, twist: Twist) -> Case {
    let mut builder = ProgramBuilder::default();
    let h = builder.dense(Role::State, dtype, &[ROWS, k]);
    let strides = if twist == Twist::Transposed { [1, k as isize] } else { [n as isize, 1] };
    let matrix = builder.strided(Role::State, dtype, &[k, n], &strides);
    let gates = builder.dense(Role::State, dtype, &[ROWS + 1, n]);
    let inputs = builder.dense(Role::Input, dtype, &[ITERATIONS, ROWS, n]).buffer;
    let history = builder.dense(Role::Output, dtype, &[ITERATIONS, ROWS, k]).buffer;
    let (pitch, advance) = if twist == Twist::BatchFirst { (ITERATIONS * k, k) } else { (k, ROWS * k) };
    let mut inductions = Vec::new();
    let mut induction = |base, start, advance, pitch: usize, width: usize| {
        let buffer = builder.program.add_buffer(dtype, (ROWS - 1) * pitch + width, Place::Induction);
        inductions.push(InductionPointer { buffer, base, start, advance });
        View { buffer, offset: 0, strides: vec![pitch as isize, 1] }
    };
    let x = induction(inputs, (ITERATIONS - 1) * ROWS * n, -((ROWS * n) as isize), n, n);
    let saved = induction(history, 0, advance as isize, pitch, k);

    let destination = Destination::Epilogue(builder.kernel(&[ROWS, n], 1, |e| {
        (e.push(Inst::Matmul(dtype)) / k as f64 + e.load(&x)).write(&gates, None);
    }));
    let update = builder.kernel(&[ROWS, k], 1, |e| {
        let shifted = |by| e.load(&View { offset: n - k + by, ..gates.clone() });
        let gathered = |pitch, extent| {
            let (view, index) = (View { strides: vec![pitch, 0], ..gates.clone() }, e.index(I32, 0, &[1, 5]));
            e.push(Inst::Gather { view, index: index.value, extent, stride: 1 })
        };
        let gate = match twist {
            Twist::GathersFromItsRow => gathered(n as isize, n),
            Twist::GathersFromAnyRow => gathered(0, ROWS * n),
            Twist::ReadsTheNextRow => shifted(n),
            Twist::ReadsOneElementMore => shifted(1),
            _ => shifted(0),
        };
        let next = (e.load(&h) + gate).unary(Unary::Tanh);
        next.write(&h, None);
        next.write(&saved, None);
        if twist == Twist::ChangesTheMatrix {
            next.write(&matrix, None);
        }
    });
    let matmul = Matmul {
        batch: Vec::new(),
        m: ROWS,
        n,
        k,
        a: h,
        b: matrix,
        ragged: None,
        precision: dtype,
        accumulator: dtype,
        destination,
    };
    let body = vec![Step::Matmul(matmul), Step::Kernel(update)];
    let name = format!("recurrence of {dtype} by {k}x{n}, {twist:?}");
    builder.finish(name, 2.0, vec![Step::Repeat { count: ITERATIONS, inductions, body, independent: false }])
}
