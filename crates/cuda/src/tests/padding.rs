//! Pipelines that skip dead tiles.

use anfora_conformance::Case;
use anfora_conformance::matmuls::MatmulCase;
use anfora_core::{DType, Tensor};
use anfora_program::{Check, Device, Place, Ragged, Step, View};

use super::{cases, emulate, forcing, planned, schedule};
use crate::emulator::Emulator;
use crate::lower::{DeviceWork, HostStep, Matmuls, Tuning};
use crate::runtime::KernelCompiler;
use crate::source::{KernelKind, Skips};

/// A pipeline's case with a mask, and the same case with zeros in `a` where it should be skipped.
fn masked(case: &Case, skips: Skips, is_live: fn(usize) -> bool, columns: usize) -> Option<[Case; 2]> {
    let (mut masked, mut zeroed) = (case.clone(), case.clone());
    let Step::Matmul(matmul) = &case.program.steps[0] else { unreachable!() };
    let ([length, tile], axis) = (skips.lengths(matmul), usize::from(skips == Skips::Terms));
    // One element keeps its tile, and the last of all is that of a tile which the edge cuts.
    let element = |at: usize| (is_live(at / tile) && (at % tile == 37 || at + 1 == length)).into();
    let mask = Place::Constant(Tensor::from_fn(DType::Bool, &[length], element).unwrap());
    let buffer = masked.program.add_buffer(DType::Bool, length, mask);
    let Step::Matmul(own) = &mut masked.program.steps[0] else { unreachable!() };
    own.ragged = Some(Ragged::Live(View { buffer, offset: 0, strides: [[1, 0], [0, 1]][axis].into() }));
    Skips::of(own)?;

    let (a, live_tiles) = (&case.arguments[0], (0..length / tile).filter(|&at| is_live(at)).count());
    let is_padded = 4 * live_tiles <= 3 * (length / tile);
    let position = |at: usize| at / matmul.a.strides[axis] as usize % length;
    // The two blocks of a cluster multiply together, so after an odd number of live tiles comes the first dead one.
    let is_odd = (0..length.div_ceil(tile)).filter(|&at| is_live(at)).count() % 2 == 1;
    let has_partner = is_odd && skips == Skips::Rows && columns > 64 && matmul.k > 256;
    let partner = (0..length).find(|&at| has_partner && !is_live(at));
    let is_multiplied = |tile: usize| is_live(tile) || !is_padded || partner == Some(tile);
    let kept = |at: usize| if is_multiplied(position(at) / tile) { a.get(at) } else { 0.0.into() };
    zeroed.arguments[0] = Tensor::from_fn(a.dtype(), a.shape(), kept).unwrap();
    Some([masked, zeroed])
}

/// Some tiles live, only the later ones, none, and too many to skip any. Each case has the width of its tiles.
fn cases() -> impl Iterator<Item = ([Case; 2], usize)> {
    let masks: [fn(usize) -> bool; 5] =
        [|at| at % 3 == 1, |at| at >= 2, |at| at % 2 == 0, |_| false, |at| at != 5];
    let all = cases::pipelined_matmuls()
        .into_iter()
        .flat_map(|case| [(case.clone(), Skips::Rows), (case, Skips::Terms)]);
    let all = all.zip(masks.into_iter().cycle()).zip([256, 128, 64].into_iter().cycle());
    all.filter_map(|(((case, skips), is_live), columns)| {
        Some((masked(&case, skips, is_live, columns)?, columns))
    })
}

/// `device` has pipelines of so many columns, and few multiprocessors.
pub fn check<D: Device>(device: impl Fn(usize, usize) -> D) {
    for (at, ([masked, zeroed], columns)) in cases().enumerate() {
        let found = masked.run(&device(columns, 2 + at % 2 * 2)).unwrap();
        let mut expected = zeroed.expected();
        expected.arguments[0] = found.arguments[0].clone();
        zeroed.compare(&found, &expected).unwrap_or_else(|why| panic!("case {at}: {why}"));
    }
}

#[test]
fn emulated_dead_tiles_give_zeros() {
    check(|columns, multiprocessors| {
        let mut device = Emulator::device(forcing(Matmuls::Pipeline(columns)));
        device.limits.multiprocessors = multiprocessors;
        device
    });
}

#[test]
fn emulated_step_over_padded_sequences() {
    let (case, tuning) = (planned::padded(), forcing(Matmuls::Pipeline(64)));
    assert!(matches!(schedule(&case, tuning).control[..], [HostStep::If { .. }]));
    emulate(tuning, [case]);
}

#[test]
fn only_a_padded_batch_leaves_the_library() {
    let shape = MatmulCase::new(DType::F32, &[], [16384, 768, 64], [false, true, false]);
    let shape = MatmulCase { operands: [DType::BF16; 2], ..shape };
    let mut case = shape.with_epilogue("rounded", |_, sums| sums.cast(DType::BF16).output());
    [case, _] = masked(&case, Skips::Rows, |_| true, 256).unwrap();
    let Step::Matmul(matmul) = &mut case.program.steps[0] else { unreachable!() };
    // Lowering reads no element, so the operands need not be as long as they would be.
    (matmul.k, matmul.a.strides[0], matmul.b.strides[1]) = (3072, 3072, 3072);
    let schedule = schedule(&case, Tuning::default());
    let [HostStep::If { then, otherwise, .. }] = &schedule.control[..] else {
        panic!("{:?}", schedule.control)
    };
    let last = |steps: &[HostStep]| match steps {
        [HostStep::Run(run)] => schedule.runs[*run].last().unwrap().work,
        _ => panic!("{steps:?}"),
    };
    let matmuls = [last(then), last(otherwise)];
    assert!(matches!(matmuls, [DeviceWork::Pipeline { .. }, DeviceWork::Gemm(_)]), "{matmuls:?}");
}

#[test]
fn nvrtc_compiles_pipelines_that_skip() {
    let compiler = KernelCompiler::new(90, 90, None).unwrap();
    for ([case, _], columns) in cases().take(4) {
        let sources = schedule(&case, forcing(Matmuls::Pipeline(columns))).sources;
        let source = sources.iter().find(|it| it.kind == KernelKind::Pipeline).unwrap();
        compiler.compile(&crate::source::unit(&[source])).unwrap_or_else(|why| panic!("{why}"));
    }
}

#[test]
fn emulated_check_that_fails_before_the_question() {
    let ([mut case, _], columns) = cases().next().unwrap();
    let buffer = case.program.add_buffer(DType::I32, 1, Place::Constant(Tensor::scalar(DType::I32, 9)));
    let values = View { buffer, offset: 0, strides: vec![1] };
    case.program.steps.insert(0, Step::Check(Check { id: 3, len: 1, values, allowed: 0..8 }));
    emulate(forcing(Matmuls::Pipeline(columns)), [case]);
}
