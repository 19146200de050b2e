//! Every case against the reference, on each executor, with the same bits at any thread count.

use anfora_conformance::{Case, control, kernels, products, random};
use anfora_cpu::{Cpu, Options, Vectors};

/// The JIT at each width that this processor has, and the portable code.
pub fn executors() -> Vec<Options> {
    let all = [Vectors::Portable, Vectors::Avx2, Vectors::Avx512]
        .map(|vectors| Options { vectors, ..Options::default() });
    all.into_iter().filter(|&options| Cpu::new(options).vectors() == options.vectors).collect()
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
}

/// `ANFORA_SEEDS=100000` makes a long run.
fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("ANFORA_SEEDS").map_or(usual, |count| count.parse().expect("a number of seeds"))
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
fn product_shapes() {
    check(products::shapes());
}

#[test]
fn product_epilogues() {
    check(products::epilogues());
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
fn random_products() {
    check(seeds(200).map(random::product));
}
