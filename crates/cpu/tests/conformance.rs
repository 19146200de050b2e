//! Every case against the reference, on each executor, with the same bits at any thread count.

use anfora_conformance::matmuls::MatmulCase;
use anfora_conformance::{Case, RunResult, attention, control, formulas, kernels, matmuls, ragged, random};
use anfora_core::DType::{BF16, F16, F32};
use anfora_core::{Reduction, Tensor};
use anfora_cpu::{Bf16Unit, Cpu, Options, Vectors};
use anfora_program::Role;

/// The JIT at each width that this processor has, and the portable code. With `ANFORA_WIDEST` set, only
/// the last of them, which spares an emulator the rest.
pub fn executors() -> Vec<Options> {
    let all = [Vectors::Portable, Vectors::Neon, Vectors::Avx2, Vectors::Avx512]
        .map(|vectors| Options { vectors, ..Options::default() });
    let mut present: Vec<_> =
        all.into_iter().filter(|&options| Cpu::new(options).vectors() == options.vectors).collect();
    present.split_off(std::env::var_os("ANFORA_WIDEST").map_or(0, |_| present.len() - 1))
}

fn check_case(case: &Case) -> Result<(), String> {
    let expected = case.expected();
    executors().into_iter().try_for_each(|options| {
        let run = |threads| case.run(&Cpu::new(Options { threads: Some(threads), ..options }));
        let alone = run(1)?;
        case.compare(&alone, &expected).map_err(|why| format!("{:?}: {why}", options.vectors))?;
        [2, 5].into_iter().try_for_each(|threads| match run(threads)? == alone {
            true => Ok(()),
            false => Err(format!("{:?}: {}: {threads} threads give other bits", options.vectors, case.name)),
        })
    })
}

pub fn check(cases: impl IntoIterator<Item = Case>) {
    let failures: Vec<_> = cases.into_iter().filter_map(|case| check_case(&case).err()).collect();
    assert!(
        failures.is_empty(),
        "{} failed:\n{}",
        failures.len(),
        failures[..failures.len().min(20)].join("\n")
    );
    #[cfg(target_arch = "aarch64")]
    assert_eq!(anfora_cpu::SweepCounts::so_far().declined, 0, "on Arm the JIT takes every sweep");
}

/// `ANFORA_SEEDS=100000` makes a long run.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("ANFORA_SEEDS").map_or(usual, |count| count.parse().expect("a number of seeds"))
}

/// Matmuls and interpreted kernels together, as where executable memory is refused.
#[test]
fn without_the_jit() {
    anfora_conformance::check_cases(
        &Cpu::new(Options { jit: false, ..Options::default() }),
        matmuls::epilogues(),
    );
}

/// Shapes that cross the limits of blocks: deep, wide, tall, and too deep to keep packed.
#[test]
fn large_matmuls() {
    let sizes = [[200, 530, 260], [400, 100, 300], [26, 80, 9000], [7, 2100, 520]];
    let layouts = [[false; 3], [false, true, false], [true, false, true]];
    check(
        sizes
            .into_iter()
            .flat_map(|mnk| layouts.map(|layout| MatmulCase::new(F32, &[], mnk, layout).stored())),
    );
    let too_deep_to_keep = MatmulCase::new(F32, &[], [400, 96, 4200], [true, false, false]);
    check([too_deep_to_keep.with_epilogue("adamw", |k, matmul| formulas::adamw(k, matmul * 0.01))]);
}

/// An epilogue may also keep a value for each row, in place.
#[test]
fn epilogue_with_a_row_output() {
    check([MatmulCase::new(F32, &[], [50, 1100, 20], [false; 3]).with_epilogue(
        "row output",
        |k, matmul| {
            let view = k.view(Role::State, F32, &k.per_row());
            let old = k.load(&view);
            (matmul * old).output();
            (old + 1.0).write(&view, None);
        },
    )]);
}

/// More operands, totals and live values than there are registers.
#[test]
fn crowded_kernel() {
    check([[5, 43], [40, 3]].map(|extents| {
        Case::of_kernel("crowded", 40.0, &extents, 1, |k| {
            let values: Vec<_> = (0..40).map(|_| k.floats() * k.input(F32, &k.per_row())).collect();
            let sum = values[1..].iter().fold(values[0], |sum, &value| sum + value);
            for (&value, reduction) in values.iter().zip([Reduction::Sum, Reduction::Max].into_iter().cycle())
            {
                (value * sum).reduce(reduction).store(&k.per_row());
                (value - sum).output();
            }
        })
    }));
}

#[test]
fn functions() {
    check(kernels::functions());
}

#[test]
fn casts() {
    check(kernels::casts());
}

#[test]
fn tails() {
    check(kernels::tails());
}

#[test]
fn layouts() {
    check(kernels::layouts());
}

#[test]
fn reductions() {
    check(kernels::reductions());
}

#[test]
fn matmul_shapes() {
    check(matmuls::shapes());
}

#[test]
fn half_matmuls() {
    check(matmuls::halves().chain(matmuls::of_bf16()));
}

#[test]
fn ragged_matmuls() {
    check([F32, F16].into_iter().flat_map(|dtype| ragged::grouped(dtype).chain(ragged::live(dtype))));
}

fn check_bf16(unit: Bf16Unit) {
    check_in_unit(unit, matmuls::of_bf16().chain(ragged::grouped(BF16)).chain(ragged::live(BF16)));
    if matches!(unit, Bf16Unit::Avx512 | Bf16Unit::ModelOfAvx512) {
        check_in_unit(unit, matmuls::rounded());
    }
    if unit != Bf16Unit::Neon {
        let (lengths, widths) = ([[1, 7, 48, 65], [97, 131, 200, 331]], [[3, 32, 72, 255], [1, 8, 17, 24]]);
        check_in_unit(unit, seeds(40).map(|seed| attention::with_sizes(seed, BF16, lengths, widths)));
    }
}

pub fn check_in_unit(unit: Bf16Unit, cases: impl Iterator<Item = Case>) {
    let cpu =
        |threads| Cpu::new(Options { threads: Some(threads), ..Options::default() }).with_bf16_unit(unit);
    let (Some(one), Some(three)) = (cpu(1), cpu(3)) else { return println!("there is no {unit:?} here") };
    let failure = |case: Case| {
        let alone = case.run(&one).unwrap();
        let bits =
            || (case.run(&three).unwrap() != alone).then(|| format!("{}: threads change bits", case.name));
        case.compare(&alone, &case.expected()).err().or_else(bits)
    };
    let failures: Vec<_> = cases.filter_map(failure).collect();
    assert!(failures.is_empty(), "{unit:?}: {} failed:\n{}", failures.len(), failures.join("\n"));
}

#[test]
fn bf16_in_models_of_their_units() {
    [Bf16Unit::ModelOfAvx512, Bf16Unit::ModelOfAmx].into_iter().for_each(check_bf16);
}

#[test]
fn bf16_in_avx512_if_it_is_at_hand() {
    check_bf16(Bf16Unit::Avx512);
}

#[test]
fn bf16_in_amx_if_it_is_at_hand() {
    check_bf16(Bf16Unit::Amx);
}

#[test]
fn bf16_in_neon_if_it_is_at_hand() {
    check_bf16(Bf16Unit::Neon);
}

/// Rounding adds to a float's bits, and the carry could make a number of a NaN.
#[test]
fn a_chain_of_roundings_keeps_its_nans() {
    let specials = [f32::NAN, f32::from_bits(!0 >> 1), f32::from_bits(!0), f32::INFINITY, 0.0, 257.0, 3.0];
    let values = specials.map(|x| f64::from(x).into());
    for dtype in [BF16, F32] {
        let case = Case::of_kernel("chain", 0.0, &[values.len(); 2], 0, |k| {
            let [a, b] =
                [(BF16, [1, 0]), (dtype, [0, 1])].map(|(dtype, at)| k.listed(dtype, &values, &at).cast(F32));
            (((a * b).cast(BF16).cast(F32) - b).cast(BF16).cast(F32) / a).cast(BF16).output()
        });
        executors().into_iter().for_each(|options| case.check(&Cpu::new(options)).unwrap());
    }
}

/// Every half float, and the `f32` on either side of each tie between two of them.
#[test]
fn halves_are_converted_exactly() {
    for dtype in [F16, BF16] {
        let halves: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        let halves: Vec<_> = Tensor::from_bytes(dtype, &[1 << 16], &halves).unwrap().scalars().collect();
        let ties = halves.windows(2).map(|pair| ((pair[0].as_f64() + pair[1].as_f64()) / 2.0) as f32);
        let others = [65519.0, 65520.0, f32::MAX, f32::from_bits(!0 >> 1), f32::from_bits(0x7f80_0001)];
        let floats = ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]).chain(others);
        let floats: Vec<_> = floats.map(|x| f64::from(x).into()).collect();
        for (from, to, values) in [(dtype, F32, halves), (F32, dtype, floats)] {
            let case = Case::of_kernel("cast", 0.0, &[values.len()], 0, |k| {
                k.listed(from, &values, &[1]).cast(to).output()
            });
            let bits = |result: RunResult| -> Vec<_> {
                let values = result.arguments.last().unwrap().scalars().map(|x| x.as_f64());
                values.map(|x| (!x.is_nan()).then_some(x.to_bits())).collect()
            };
            let expected = bits(case.expected());
            for options in executors() {
                let found = bits(case.run(&Cpu::new(options)).unwrap());
                let wrong = (0..values.len()).filter(|&at| found[at] != expected[at]);
                let wrong: Vec<_> =
                    wrong.map(|at| (values[at], found[at].map(f64::from_bits))).take(8).collect();
                assert!(wrong.is_empty(), "{from} to {to}, {options:?}: {wrong:?}");
            }
        }
    }
}

#[test]
fn matmul_epilogues() {
    check(matmuls::epilogues());
}

#[test]
fn control_flow() {
    check(control::cases());
}

#[test]
fn random_kernels() {
    check(seeds(500).map(random::kernel));
}

#[test]
fn random_matmuls() {
    check(seeds(200).map(random::matmul));
}

#[test]
fn random_attention() {
    check(seeds(150).map(attention::random));
}
