//! Programs that take the paths which only this back end has.

use anfora_conformance::matmuls::MatmulCase;
use anfora_conformance::{Case, KernelBuilder, KernelVal, ProgramBuilder, formulas};
use anfora_core::DType::{BF16, Bool, F16, F32, F64, I32, I64};
use anfora_core::{Binary, DType, Reduction, Scalar, Unary, contiguous_strides};
use anfora_program::{BufferId, Check, Destination, Inst, Kernel, Matmul, Role, Scatter, Step, View};

pub fn kernels() -> Vec<Case> {
    let mut cases = vec![
        Case::of_kernel("packed types", 1.0, &[64, 260], 1, |k| {
            for dtype in [Bool, BF16, I64] {
                k.input(dtype, &k.per_point()).output();
            }
            (k.input(F32, &[261, 1]) + k.input(F32, &[1, 64]) + k.index(I32, 0, &[3, 1]).cast(F32)).output();
        }),
        Case::of_kernel("bias gradient", 30.0, &[768, 36], 1, column_sum),
        Case::of_kernel("column sum in parts", 70.0, &[5000, 12], 1, column_sum),
        Case::of_kernel("batch statistics", 30.0, &[40, 5, 144], 2, |k| {
            k.floats().reduce(Reduction::Sum).accumulate(Reduction::Sum, &[0, 1, 0]);
        }),
        Case::of_kernel("rows against the order of memory", 30.0, &[516, 1024], 1, |k| {
            let x = k.input(F32, &[1, 516]);
            (x - x.reduce(Reduction::Sum)).store(&[1, 516]);
        }),
        Case::of_kernel("huge row", 0.1, &[2, 70_004], 1, formulas::softmax),
        Case::of_kernel("streamed rows", 0.1, &[2, 20_000], 1, formulas::softmax),
        Case::of_kernel("rows that shared memory holds in part", 0.1, &[2, 40_004], 1, formulas::softmax),
        // Contracting the product into the difference would leave its rounding error, about 1e30.
        Case::of_kernel("a row's maximum less itself", 0.0, &[3, 40], 1, |k| {
            let scaled = (k.floats() + -3.1e38) * 0.3;
            (scaled - scaled.reduce(Reduction::Max)).unary(Unary::Exp).output();
        }),
    ];
    for extents in [[70, 384], [5, 2048], [2, 17_000]] {
        cases.push(Case::of_kernel("layer norm backward", 8.0, &extents, 1, formulas::layer_norm_backward));
    }
    for extents in [[40usize, 1024], [33, 1029], [2, 20_003]] {
        cases.push(Case::of_kernel("half floats in rows with gaps", 1.0, &extents, 1, |k| {
            let strides = [extents[1].next_multiple_of(64) as isize, 1];
            let x = k.input(BF16, &strides).cast(F32);
            let centred = x - x.reduce(Reduction::Max);
            centred.cast(BF16).store(&strides);
            (centred * 0.01).accumulate(Reduction::Sum, &k.per_column());
        }));
    }
    for length in [3000, 70_000] {
        cases.push(Case::of_kernel("a row's value in place", 1.0, &[2, length], 1, |k| {
            let state = k.view(Role::State, F32, &k.per_row());
            (k.floats() * k.load(&state)).output();
            (k.load(&state) + 1.0).write(&state, None);
        }));
    }
    cases.extend([scatter(F32, 20_000, 3, 50), scatter(F32, 700, 40, 1), scatter(F32, 3000, 16, 5000)]);
    cases.extend([scatter(F64, 16_500, 16, 20), scatter(I64, 700, 3, 9)]);
    cases
}

pub fn column_sum(k: &KernelBuilder) {
    k.floats().accumulate(Reduction::Sum, &k.per_column());
}

pub fn scatter(dtype: DType, count: usize, inner: usize, extent: usize) -> Case {
    let mut builder = ProgramBuilder::default();
    let target = builder.dense(Role::State, dtype, &[1, extent, inner]);
    let updates = builder.dense(Role::Frozen, dtype, &[1, count, inner]);
    let indices: Vec<_> = (0..count).map(|_| Scalar::Int(builder.rng.below(extent) as i64)).collect();
    let indices = view(builder.listed(I64, &indices), &[1]);
    let step = Step::Scatter(Scatter {
        how: anfora_core::Reduction::Sum,
        outer: 1,
        count,
        inner,
        extent,
        target,
        indices,
        updates,
    });
    builder.finish(
        format!("scatter {count}x{inner} of {dtype} into {extent}"),
        (count / extent) as f64 / 10.0 + 1.0,
        vec![step],
    )
}

/// Each layout of the operands, ragged and aligned, with and without an epilogue.
pub fn matmuls() -> Vec<Case> {
    vec![
        MatmulCase::new(F32, &[], [72, 68, 300], [false, true, false])
            .with_epilogue("gelu", formulas::bias_gelu),
        MatmulCase::new(F32, &[2], [68, 36, 70], [true, false, false]).stored(),
        MatmulCase::new(F32, &[], [33, 70, 45], [false, false, true]).stored(),
        MatmulCase::new(F64, &[], [20, 18, 130], [true, true, false]).stored(),
    ]
}

/// Each way in which the library takes half floats, and those in which it does not.
pub fn half_matmuls() -> Vec<Case> {
    let mut cases = Vec::new();
    for (half, batch, mnk, transposed) in [
        (BF16, &[][..], [72, 64, 304], [false, true, false]),
        (F16, &[3], [20, 33, 17], [true, false, false]),
        (BF16, &[], [40, 24, 2100], [true, false, true]),
    ] {
        let shape = MatmulCase { operands: [half; 2], ..MatmulCase::new(F32, batch, mnk, transposed) };
        cases.extend([
            shape.stored(),
            shape.with_epilogue("rounded", |_, sums| sums.cast(half).output()),
            shape.with_epilogue("biased", |k, sums| {
                (sums + k.input(half, &k.per_column()).cast(F32)).cast(half).output()
            }),
            shape.with_epilogue("biased in f32", |k, sums| {
                (sums + k.input(half, &k.per_column()).cast(F32)).output()
            }),
        ]);
    }
    let strides = [&[0, 0, 1][..], &[1, 3, 0], &[1, -3, 40]].map(<[isize]>::to_vec);
    cases.push(
        MatmulCase {
            dtype: F32,
            operands: [BF16; 2],
            precision: F32,
            batch: vec![3],
            mnk: [13, 21, 17],
            strides,
        }
        .stored(),
    );
    cases
}

/// Epilogues for Hopper's pipeline, over tiles that the edges cut, and more of them than a small device has blocks.
pub fn pipelined_matmuls() -> Vec<Case> {
    let mut cases = Vec::new();
    for (half, mnk, [a, b]) in [
        (BF16, [136, 264, 328], [false, true]),
        (F16, [264, 72, 272], [true, false]),
        (BF16, [700, 136, 16], [false, false]),
        (BF16, [40, 520, 72], [true, true]),
    ] {
        let shape = MatmulCase { operands: [half; 2], ..MatmulCase::new(F32, &[], mnk, [a, b, false]) };
        cases.push(shape.with_epilogue("stored and gated", |k, sums| {
            let rounded = sums.cast(half);
            rounded.output();
            (rounded.cast(F32) * k.input(half, &k.per_point()).cast(F32)).cast(half).output();
        }));
        cases.push(crate::trials::with_totals(&shape));
    }
    cases
}

fn view(buffer: BufferId, strides: &[isize]) -> View {
    View { buffer, offset: 0, strides: strides.to_vec() }
}

/// A step of a perceptron with cross-entropy and momentum. Its first argument holds the labels, which
/// it checks. The weight gradients take turns in a few buffers, so their updates must not fall
/// far behind.
pub fn training_step(batch: usize, widths: &[usize]) -> Case {
    let mut b = ProgramBuilder::default();
    let (layers, classes) = (widths.len() - 1, widths[widths.len() - 1]);
    let labels: Vec<_> = (0..batch).map(|_| Scalar::Int(b.rng.below(classes) as i64)).collect();
    let labels = b.listed(I64, &labels);
    let loss = b.dense(Role::Output, F32, &[1]).buffer;
    let check = Check { id: 0, len: batch, values: view(labels, &[1]), allowed: 0..classes as i64 };
    let mut steps = vec![Step::Check(check)];
    let matrix = |b: &mut ProgramBuilder, shape: [usize; 2]| {
        view(b.temporary(F32, shape[0] * shape[1]), &contiguous_strides(&shape))
    };
    let transposed = |of: &View| view(of.buffer, &[of.strides[1], of.strides[0]]);
    let matmul = |[m, n, k]: [usize; 3], a: &View, b: &View, destination| {
        Step::Matmul(Matmul {
            batch: Vec::new(),
            m,
            n,
            k,
            a: a.clone(),
            b: b.clone(),
            ragged: None,
            precision: F32,
            accumulator: F32,
            destination,
        })
    };

    let (mut activations, mut parameters) =
        (vec![b.dense(Role::Input, F32, &[batch, widths[0]])], Vec::new());
    for (layer, &[from, to]) in widths.array_windows().enumerate() {
        let (weight, bias) =
            (b.dense(Role::State, F32, &[to, from]), b.dense(Role::State, F32, &[to]).buffer);
        let result = matrix(&mut b, [batch, to]);
        let epilogue = b.kernel(&[batch, to], 1, |k| {
            let sum = k.push(Inst::Matmul(F32)) / (from as f64).sqrt() + k.load(&view(bias, &[0, 1]));
            (if layer + 1 < layers { sum.unary(Unary::Tanh) } else { sum }).write(&result, None);
        });
        steps.push(matmul(
            [batch, to, from],
            &activations[layer],
            &transposed(&weight),
            Destination::Epilogue(epilogue),
        ));
        activations.push(result);
        parameters.push((weight, bias));
    }

    let mut gradient = matrix(&mut b, [batch, classes]);
    steps.push(Step::Kernel(b.kernel(&[batch, classes], 1, |k| {
        let x = k.load(&activations[layers]);
        let shifted = x - x.reduce(Reduction::Max);
        let log_p = shifted - shifted.unary(Unary::Exp).reduce(Reduction::Sum).unary(Unary::Log);
        let hot = k.index(I64, 0, &[0, 1]).binary(Binary::Eq, k.load(&view(labels, &[1, 0]))).cast(F32);
        ((hot * log_p).reduce(Reduction::Sum) / -(batch as f64))
            .write(&view(loss, &[0, 0]), Some(Reduction::Sum));
        ((log_p.unary(Unary::Exp) - hot) / batch as f64).write(&gradient, None);
    })));

    let largest = widths.array_windows().map(|[from, to]| from * to).max().unwrap();
    let shared: Vec<_> = (0..layers.div_ceil(2)).map(|_| b.temporary(F32, largest)).collect();
    for (layer, &[from, to]) in widths.array_windows().enumerate().rev() {
        let ((weight, bias), input) = (&parameters[layer], &activations[layer]);
        let next = matrix(&mut b, [batch, from]);
        if layer > 0 {
            let epilogue = b.kernel(&[batch, from], 1, |k| {
                let (y, dy) = (k.load(input), k.push(Inst::Matmul(F32)) / (from as f64).sqrt());
                (dy - dy * y * y).write(&next, None);
            });
            steps.push(matmul([batch, from, to], &gradient, weight, Destination::Epilogue(epilogue)));
        }
        let (d_weight, d_bias) = (shared[layer % shared.len()], b.temporary(F32, to));
        let stored = Destination::Store(view(d_weight, &weight.strides));
        steps.push(matmul([to, from, batch], &transposed(&gradient), input, stored));
        let sum = |k: &KernelBuilder| k.load(&gradient).write(&view(d_bias, &[0, 1]), Some(Reduction::Sum));
        steps.push(Step::Kernel(b.kernel(&[batch, to], 1, sum)));
        for (parameter, gradient, len) in [(weight.buffer, d_weight, from * to), (*bias, d_bias, to)] {
            steps.push(Step::Kernel(momentum(&mut b, parameter, gradient, len)));
        }
        gradient = next;
    }
    b.finish(format!("training step of {batch} x {widths:?}"), 2.0, steps)
}

fn momentum(builder: &mut ProgramBuilder, parameter: BufferId, gradient: BufferId, len: usize) -> Kernel {
    builder.kernel(&[len], 0, |k| {
        let (parameter, state) = (view(parameter, &[1]), k.view(Role::State, F32, &[1]));
        let velocity: KernelVal = k.load(&state) * 0.9 + k.load(&view(gradient, &[1]));
        velocity.write(&state, None);
        (k.load(&parameter) - velocity * 0.01).write(&parameter, None);
    })
}

/// A check that fails, and then each kind of step that writes state.
pub fn writes_after_a_failed_check() -> Case {
    let mut b = ProgramBuilder::default();
    let indices = view(b.listed(I32, &[1.into(), 9.into(), 8.into()]), &[1]);
    let (state, x) = (b.dense(Role::State, F32, &[1, 8, 8]), b.dense(Role::Input, F32, &[1, 8, 8]));
    let check = |id| Step::Check(Check { id, len: 3, values: indices.clone(), allowed: 0..8 });
    let destination = Destination::Store(state.clone());
    let forever = view(b.listed(Bool, &[true.into()]), &[]);
    let steps = vec![
        check(5),
        check(2),
        Step::Matmul(Matmul {
            batch: vec![1],
            m: 8,
            n: 8,
            k: 8,
            a: x.clone(),
            b: x.clone(),
            ragged: None,
            precision: F32,
            accumulator: F32,
            destination,
        }),
        Step::Kernel(b.kernel(&[5000, 4], 1, column_sum)),
        Step::Scatter(Scatter {
            how: anfora_core::Reduction::Sum,
            outer: 1,
            count: 3,
            inner: 8,
            extent: 8,
            target: state,
            indices,
            updates: x,
        }),
        Step::While { test: Vec::new(), condition: forever, body: Vec::new() },
    ];
    b.finish("writes after a failed check", 0.0, steps)
}

/// Matmuls that are large enough for cuBLASLt to get their odd ends apart, as a vocabulary's are.
pub fn odd_matmuls() -> Vec<Case> {
    let mut cases = Vec::new();
    for (mnk @ [m, n, k], by_columns) in [([515, 521, 1027], true), ([1024, 1031, 256], false)] {
        let whole = |length: usize| length.next_multiple_of(8) as isize;
        let a = if by_columns { vec![1, whole(m)] } else { vec![whole(k), 1] };
        let strides = [a, vec![1, whole(k)], vec![whole(n), 1]];
        let shape =
            MatmulCase { dtype: F32, operands: [BF16; 2], precision: F32, batch: vec![], mnk, strides };
        cases.push(shape.stored());
        cases.push(shape.with_epilogue("biased", |k, sums| {
            (sums + k.input(BF16, &k.per_column()).cast(F32)).cast(BF16).output()
        }));
    }
    cases
}
