//! Attention's generated kernels.

use anfora_conformance::attention::{
    PlainCase, random_floats, random_halves, random_wide_halves, with_sizes,
};
use anfora_conformance::{Case, check_cases};
use anfora_core::DType::{BF16, F16, F32};
use anfora_ir::text;
use anfora_program::Step;

use super::{emulate, planned, schedule_for};
use crate::emulator::Emulator;
use crate::lower::{Limits, Tuning};

/// With the least shared memory of any.
pub fn ampere() -> Limits {
    Limits { shared_bytes: 99 << 10, is_hopper: false, ..Limits::hopper(false, Tuning::default()) }
}

pub fn causal(length: usize) -> Case {
    PlainCase::new(BF16, [length; 2], [16; 2], true).build()
}

/// Attention in half floats, forward and backward.
pub fn with_dropout() -> impl Iterator<Item = Case> {
    (0..).map(random_halves).filter(|case| case.name.contains("dropout"))
}

/// In a loop of its own, the backward pass gets no saved bits from the forward pass.
pub fn with_backward_apart(mut case: Case) -> Case {
    let body = case.program.steps.split_off(1);
    case.program.steps.push(Step::Repeat { count: 1, inductions: Vec::new(), body, independent: false });
    case
}

#[test]
fn emulated_half_floats() {
    emulate(Tuning::default(), (0..24).map(random_halves));
    emulate(Tuning { dropout_words: 0, ..Tuning::default() }, with_dropout().skip(8).take(3));
    emulate(Tuning::default(), with_dropout().skip(11).take(3).map(with_backward_apart));
}

#[test]
fn emulated_floats() {
    emulate(Tuning::default(), random_floats().take(12));
    check_cases(
        &Emulator::with_limits(Limits::hopper(true, Tuning::default())),
        random_floats().skip(12).take(2),
    );
}

#[test]
fn emulated_wide_heads() {
    emulate(Tuning::default(), (0..5).map(random_wide_halves));
    // These have room for a single stage.
    let cases = [1, 2].map(|seed| with_sizes(seed, BF16, [[65, 70, 130, 130]; 2], [[192; 4]; 2]));
    check_cases(&Emulator::with_limits(ampere()), cases);
}

pub fn on_turing() -> impl Iterator<Item = Case> {
    (0..6).map(|seed| with_sizes(seed, F16, [[7, 48, 65, 130]; 2], [[3, 16, 40, 64]; 2]))
}

#[test]
fn emulated_on_turing() {
    let limits = Limits::of_capability(75, false);
    let claims = |dtype, width| limits.target().claims_attention(dtype, width, usize::MAX);
    assert!(claims(F16, 64) && !claims(F16, 65) && !claims(BF16, 8) && !claims(F32, 8));
    check_cases(&Emulator::with_limits(limits), on_turing());
}

#[test]
fn what_is_claimed_fits_shared_memory() {
    for (kibibytes, widths) in [(99, [192, 96]), (163, [256, 128]), (227, [256, 128])] {
        let limits = Limits { shared_bytes: kibibytes << 10, ..ampere() };
        let claims = |dtype, width| limits.target().claims_attention(dtype, width, usize::MAX);
        let sizes = [BF16, F32].into_iter().zip(widths);
        assert!(sizes.clone().all(|(dtype, widest)| claims(dtype, widest) && !claims(dtype, widest + 1)));
        let cases = sizes.flat_map(|(dtype, widest)| {
            (0..60).map(move |seed| {
                with_sizes(seed, dtype, [[70; 4]; 2], [[widest, widest / 2, 64, 128.min(widest)]; 2])
            })
        });
        for case in cases.filter(|case| limits.target().accept(&case.program).is_ok()) {
            let fits =
                schedule_for(&case, limits).sources.iter().all(|it| it.shared_bytes <= limits.shared_bytes);
            assert!(fits, "{}", case.name);
        }
    }
}

#[test]
fn emulated_attention_in_blocks() {
    let case = planned::unclaimed_attention();
    assert!(case.program.steps.iter().any(|step| matches!(step, anfora_program::Step::Repeat { .. })));
    emulate(Tuning::default(), [case]);
}

/// The arena of a step of two layers of attention, whose operands have this type and shape.
fn arena_bytes(dtype: &str, [heads, length, width]: [usize; 3], options: &str) -> usize {
    let x = format!("{dtype}[1, {heads}, 1, {length}, {width}]");
    let source = format!(
        "fn layer(x: {x}, random: i64) {{
           y = reshape(cos(x), shape=[1, {heads}, {length}, {width}]);
           get(fused_attention(x, y, y, true, random, {options}), index=0)
         }}
         fn loss(x: {x}, random: i64) {{ sum(layer(layer(x, random), random), axes=[0, 1, 2, 3, 4]) }}
         fn main(x: {x}, random: i64) {{ grad(loss)(x, random) }}"
    );
    let target = Limits::hopper(false, Tuning::default()).target();
    planned::program(text::parse("layers.anf", &source).unwrap(), target, 0).arena_bytes
}

#[test]
fn memory_is_linear_in_the_length() {
    let claimed = [("f32", 8, 64), ("bf16", 8, 256)];
    let in_blocks = [("f32", 8, 256), ("f32", 1, 512), ("f64", 7, 64)];
    for (dtype, heads, width) in claimed.into_iter().chain(in_blocks) {
        for options in ["causal=false", "causal=true", "causal=true, ratio=0.1"] {
            // The powers of two, and the primes after them.
            for lengths in [[1 << 16, 1 << 18], [65_537, 262_147]] {
                let [short, long] = lengths.map(|length| arena_bytes(dtype, [heads, length, width], options));
                assert!(
                    long <= 5 * short,
                    "{heads} heads of {dtype}[{width}], {options}: {short} bytes, then {long}"
                );
            }
        }
    }
}
