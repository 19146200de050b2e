//! What only the JIT for 64-bit Arm promises, and the limits of its instructions.

use anfora_conformance::matmuls::MatmulCase;
use anfora_conformance::{Case, RunResult, kernels};
use anfora_core::DType::{BF16, F32, F64, I32, I64};
use anfora_core::{Binary, Reduction, Unary};
use anfora_cpu::{Bf16Unit, Cpu, Options, SweepCounts};
use anfora_program::{Role, View};

use crate::conformance::{check, check_in_unit};

/// Any NaN is as good as another.
fn bits(result: RunResult) -> Vec<Option<(u64, i64)>> {
    let values = result.arguments.iter().flat_map(|tensor| tensor.scalars());
    values.map(|x| (!x.as_f64().is_nan()).then(|| (x.as_f64().to_bits(), x.as_i64()))).collect()
}

#[test]
fn every_function_is_compiled_and_gives_the_interpreters_bits() {
    let [compiling, interpreting] = [true, false].map(|jit| Cpu::new(Options { jit, ..Options::default() }));
    for case in kernels::functions().chain(kernels::casts()) {
        let before = SweepCounts::so_far().compiled;
        let found = bits(case.run(&compiling).unwrap());
        assert!(SweepCounts::so_far().compiled > before, "{}", case.name);
        assert!(found == bits(case.run(&interpreting).unwrap()), "{}", case.name);
    }
    assert_eq!(SweepCounts::so_far().declined, 0);
}

/// Over a megabyte of code, and more constants than an offset reaches.
#[test]
fn long_kernel() {
    let case = Case::of_kernel("long", 0.0, &[2, 11], 1, |k| {
        let last = (0..8000i64).fold(k.input(I32, &[13, 1]), |x, at| {
            x.binary(Binary::Div, x.like(3 + at % 5)).binary(Binary::Xor, x.like(at << 12)) + x
        });
        last.output();
    });
    case.check(&Cpu::default()).unwrap();
}

/// A call must keep every pointer, total and live value.
#[test]
fn crowded_kernel_with_calls() {
    check([F32, F64].map(|dtype| {
        Case::of_kernel("crowded", 40.0, &[3, 23], 1, |k| {
            let values: Vec<_> = (0..36).map(|_| k.input(dtype, &[25, 1])).collect();
            let sum = values[1..].iter().fold(values[0], |sum, &value| sum + value);
            let angle = sum.binary(Binary::Atan2, sum.like(30.0)) + (values[0] * 1048576.0).unary(Unary::Sin);
            for value in values {
                (value * angle).reduce(Reduction::Max).store(&k.per_row());
                (value + angle).output();
            }
        })
    }));
}

/// Taps share a pointer, at distances that take none, one, two and more instructions.
#[test]
fn windows_of_many_taps() {
    let distances = (0..12).chain([1024, 1025, 5000, 1 << 22, (1 << 22) + 3]);
    check([Case::of_kernel("taps", 8.0, &[2, 23], 1, |k| {
        let whole = k.builder.borrow_mut().dense(Role::Input, F32, &[(1 << 22) + 64]);
        let taps = distances.map(|offset| k.load(&View { offset, strides: vec![30, 1], ..whole.clone() }));
        taps.reduce(|sum, tap| sum + tap).unwrap().output();
    })]);
}

#[test]
fn totals_of_every_type_at_every_tail() {
    let cases = [I32, I64, F32, F64].into_iter().flat_map(|dtype| (2..12).map(move |length| (dtype, length)));
    check(cases.map(|(dtype, length)| {
        Case::of_kernel(format!("totals {dtype} {length}"), 4.0, &[length], 0, |k| {
            let x = k.input(dtype, &[1]);
            Reduction::ALL.iter().for_each(|&reduction| x.reduce(reduction).store(&[0]));
        })
    }));
}

/// Every number of rows and of vectors in a register tile, and every remainder of a quad.
fn edges() -> impl Iterator<Item = MatmulCase> {
    let sizes = (2..=9).flat_map(|m| [9, 15, 18, 22, 28, 32].map(|n| [m, n, 14 + (m + n) % 7]));
    let layouts = [[false; 3], [false, true, false], [true, false, false], [true; 3]];
    let sizes = sizes.chain([[7, 20, 1030], [53, 9, 516]]);
    sizes.flat_map(move |mnk| layouts.map(|layout| MatmulCase::new(F32, &[], mnk, layout)))
}

#[test]
fn microkernel_at_its_edges() {
    check(edges().map(|case| case.stored()));
}

/// `ANFORA_BF16` says that the processor has the unit, so that the tests of it cannot pass by finding none.
#[test]
fn bfmmla_at_its_edges_if_it_is_at_hand() {
    let is_found = Cpu::default().with_bf16_unit(Bf16Unit::Neon).is_some();
    assert!(is_found || std::env::var_os("ANFORA_BF16").is_none());
    check_in_unit(Bf16Unit::Neon, edges().map(|case| MatmulCase { operands: [BF16; 2], ..case }.stored()));
}
