//! Scatters, checks, branches and loops.

use anfora_core::DType::{self, Bool, F32, F64, I32, I64};
use anfora_core::Reduction;
use anfora_core::{Binary, Scalar, Tensor, Unary};
use anfora_program::{
    BufferId, Check, Destination, InductionPointer, Inst, Matmul, Place, Role, Scatter, Step, View,
};

use crate::{Case, KernelBuilder, ProgramBuilder};

pub fn cases() -> impl Iterator<Item = Case> {
    let sizes = [[1, 1, 1, 1], [1, 300, 130, 15], [3, 50, 1, 9], [40, 30, 33, 25], [1, 5000, 4, 30]];
    let sums =
        [F32, F64, I32, I64].map(|dtype| (Reduction::Sum, dtype)).into_iter().chain([(Reduction::Max, I32)]);
    let scatters = sums.flat_map(move |(how, dtype)| {
        sizes
            .into_iter()
            .flat_map(move |size| [false, true].map(|strided| scatter(how, dtype, size, strided)))
    });
    let others = [Reduction::Max, Reduction::Min, Reduction::Product].into_iter().flat_map(move |how| {
        [(F32, 3), (F64, 2), (I32, 2), (I64, 3)].map(|(dtype, at)| scatter(how, dtype, sizes[at], at == 2))
    });
    let checks =
        [I32, I64].into_iter().flat_map(|dtype| [check(dtype, 0, 9), check(dtype, 1, 9), check(dtype, 0, 8)]);
    let loops = [count_to(0), count_to(7), recurrence()].into_iter().chain([1, 2, 3, 7].map(side_by_side));
    scatters.chain(others).chain(checks).chain([branch(true), branch(false)]).chain(loops)
}

fn view(buffer: BufferId, strides: &[isize]) -> View {
    View { buffer, offset: 0, strides: strides.to_vec() }
}

/// A kernel with one row.
fn flat(builder: &mut ProgramBuilder, length: usize, body: impl FnOnce(&KernelBuilder)) -> Step {
    Step::Kernel(builder.kernel(&[length], 0, body))
}

fn scatter(how: Reduction, dtype: DType, [outer, count, inner, extent]: [usize; 4], strided: bool) -> Case {
    let mut builder = ProgramBuilder::default();
    let mut operand = |role, rows: usize| match strided {
        true => {
            builder.strided(role, dtype, &[outer, rows, inner], &[rows as isize, -1, (outer * rows) as isize])
        }
        false => builder.dense(role, dtype, &[outer, rows, inner]),
    };
    let (target, updates) = (operand(Role::State, extent), operand(Role::Input, count));
    let indices = builder.dense(Role::Input, if strided { I32 } else { I64 }, &[count]);
    let step = Step::Scatter(Scatter { how, outer, count, inner, extent, target, indices, updates });
    let name = format!("scatter {how:?} {dtype} {outer}x{count}x{inner} into {extent}, strided: {strided}");
    builder.finish(name, count as f64 / 10.0 + 1.0, vec![step])
}

/// Checks the values 0 to 8 against `low..high`, and then updates a state buffer.
fn check(dtype: DType, low: i64, high: i64) -> Case {
    let mut builder = ProgramBuilder::default();
    let values: Vec<_> = (0..3000).map(|at| Scalar::Int((at / 100 + 3) % 9)).collect();
    let values = view(builder.listed(dtype, &values), &[2]);
    let state = builder.dense(Role::State, F32, &[40]);
    let steps = vec![
        Step::Check(Check { id: 4, len: 1500, values: values.clone(), allowed: -5..50 }),
        Step::Check(Check { id: 7, len: 1500, values, allowed: low..high }),
        flat(&mut builder, 40, |k| (k.load(&state) + 1.0).write(&state, None)),
    ];
    builder.finish(format!("check {dtype} in {low}..{high}"), 1.0, steps)
}

fn branch(taken: bool) -> Case {
    let mut builder = ProgramBuilder::default();
    let condition = view(builder.listed(Bool, &[taken.into()]), &[]);
    let table = Tensor::new(&[3], &[1.5f32, -2.0, 4.0]).expect("three elements");
    let table = view(builder.program.add_buffer(F32, 3, Place::Constant(table)), &[1]);
    let result = builder.dense(Role::Output, F32, &[3]);
    let then = vec![flat(&mut builder, 3, |k| (k.load(&table) * k.floats()).write(&result, None))];
    let otherwise = vec![flat(&mut builder, 3, |k| k.load(&table).write(&result, None))];
    let read_back = flat(&mut builder, 3, |k| (k.load(&result) * 2.0).output());
    builder.finish(format!("if {taken}"), 1.0, vec![Step::If { condition, then, otherwise }, read_back])
}

fn count_to(limit: i64) -> Case {
    let mut builder = ProgramBuilder::default();
    let limit_view = view(builder.listed(I64, &[limit.into()]), &[0]);
    let (counter, flag) = (view(builder.temporary(I64, 1), &[0]), builder.temporary(Bool, 1));
    let state = builder.dense(Role::State, F32, &[21]);
    let start = flat(&mut builder, 1, |k| k.constant(I64, 0).write(&counter, None));
    let test = vec![flat(&mut builder, 1, |k| {
        k.load(&counter).binary(Binary::Lt, k.load(&limit_view)).write(&view(flag, &[0]), None);
    })];
    let body = vec![
        flat(&mut builder, 21, |k| (k.load(&state) * 0.5 + k.load(&counter).cast(F32)).write(&state, None)),
        flat(&mut builder, 1, |k| (k.load(&counter) + 1.0).write(&counter, None)),
    ];
    let steps = vec![start, Step::While { test, condition: view(flag, &[]), body }];
    builder.finish(format!("while below {limit}"), 1.0, steps)
}

/// `h[t + 1] = tanh(h[t] w + x[t])`, with `x` read backwards and a nested loop over its rows.
fn recurrence() -> Case {
    const ITERATIONS: usize = 20;
    const SIZE: usize = 4 * 24;
    let mut builder = ProgramBuilder::default();
    let states = builder.dense(Role::State, F32, &[ITERATIONS + 1, SIZE]).buffer;
    let inputs = builder.dense(Role::Input, F32, &[ITERATIONS, SIZE]).buffer;
    let (b, total) = (builder.dense(Role::Frozen, F32, &[24, 24]), builder.dense(Role::State, F32, &[24]));
    let mut induction = |len, base, start, advance| InductionPointer {
        buffer: builder.program.add_buffer(F32, len, Place::Induction),
        base,
        start,
        advance,
    };
    let inductions = vec![
        induction(SIZE, states, 0, SIZE as isize),
        induction(SIZE, states, SIZE, SIZE as isize),
        induction(SIZE, inputs, (ITERATIONS - 1) * SIZE, -(SIZE as isize)),
    ];
    let row = induction(24, inductions[2].buffer, 0, 24);
    let [a, next, x] = [0, 1, 2].map(|at| view(inductions[at].buffer, &[24, 1]));
    let destination = Destination::Epilogue(builder.kernel(&[4, 24], 1, |k| {
        (k.push(Inst::Matmul(F32)) * 0.1 + k.load(&x)).unary(Unary::Tanh).write(&next, None);
    }));
    let add_row =
        flat(&mut builder, 24, |k| (k.load(&total) + k.load(&view(row.buffer, &[1]))).write(&total, None));
    let body = vec![
        Step::Matmul(Matmul {
            batch: Vec::new(),
            m: 4,
            n: 24,
            k: 24,
            a,
            b,
            ragged: None,
            precision: F32,
            accumulator: F32,
            destination,
        }),
        Step::Repeat { count: 4, inductions: vec![row], body: vec![add_row], independent: false },
    ];
    builder.finish(
        "recurrence",
        2.0,
        vec![Step::Repeat { count: ITERATIONS, inductions, body, independent: false }],
    )
}

/// Independent iterations that each pass a matmul on through a temporary, to a loop of the same kind.
fn side_by_side(count: usize) -> Case {
    let (m, n, k, mut builder) = (240, 64, 40, ProgramBuilder::default());
    let inputs = builder.dense(Role::Input, F32, &[count, m, k]).buffer;
    let outputs = builder.dense(Role::Output, F32, &[count, m, n]).buffer;
    let (b, passed) = (builder.dense(Role::Frozen, F32, &[k, n]), builder.temporary(F32, m * n));
    let mut induction = |base, len: usize| InductionPointer {
        buffer: builder.program.add_buffer(F32, len, Place::Induction),
        base,
        start: 0,
        advance: len as isize,
    };
    let inductions = vec![induction(inputs, m * k), induction(outputs, m * n)];
    let thirds = vec![induction(passed, m * n / 3), induction(inductions[1].buffer, m * n / 3)];
    let (a, to) = (view(inductions[0].buffer, &[k as isize, 1]), view(passed, &[n as isize, 1]));
    let squash = flat(&mut builder, m * n / 3, |k| {
        let [from, to] = [0, 1].map(|at| view(thirds[at].buffer, &[1]));
        k.load(&from).unary(Unary::Tanh).write(&to, None);
    });
    let body = vec![
        Step::Matmul(Matmul {
            batch: Vec::new(),
            m,
            n,
            k,
            a,
            b,
            ragged: None,
            precision: F32,
            accumulator: F32,
            destination: Destination::Store(to),
        }),
        Step::Repeat { count: 3, inductions: thirds, body: vec![squash], independent: true },
    ];
    let steps = vec![Step::Repeat { count, inductions, body, independent: true }];
    builder.finish(format!("{count} iterations side by side"), 7.0, steps)
}
