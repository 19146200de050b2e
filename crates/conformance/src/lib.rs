//! Programs that every back end must run as [`anfora_program::reference`] does.
//!
//! A back end's tests call [`check`], or run the groups of [`cases`] one by one.

pub mod attention;
mod build;
mod case;
pub mod control;
pub mod conv;
pub mod formulas;
pub mod kernels;
pub mod matmuls;
pub mod ragged;
pub mod random;

use anfora_program::Device;

pub use build::{KernelBuilder, KernelVal, ProgramBuilder, Rng};
pub use case::{Case, RunResult};

/// Every fixed case, and a few hundred random ones. They are built one at a time.
pub fn cases() -> impl Iterator<Item = Case> {
    (kernels::functions().chain(kernels::casts()).chain(kernels::tails()))
        .chain(kernels::layouts())
        .chain(kernels::reductions())
        .chain(matmuls::shapes())
        .chain(matmuls::epilogues())
        .chain(control::cases())
        .chain((0..200).map(random::kernel))
        .chain((0..60).map(random::matmul))
}

/// Runs `cases` on a device.
///
/// # Panics
/// With a list of the cases that fail.
pub fn check_cases(device: &dyn Device, cases: impl IntoIterator<Item = Case>) {
    let failures: Vec<_> = cases.into_iter().filter_map(|case| case.check(device).err()).collect();
    assert!(failures.is_empty(), "{} cases failed:\n{}", failures.len(), failures.join("\n"));
}

/// Runs all of [`cases`] on a device.
///
/// # Panics
/// With a list of the cases that fail.
pub fn check(device: &dyn Device) {
    check_cases(device, cases());
}
