//! Attention's generated kernels, and what is given to cuDNN instead.

use anfora_conformance::attention::{plain, random_floats, random_halves, with_sizes};
use anfora_conformance::{Case, check_cases};
use anfora_core::DType::{BF16, F16, F32};
use anfora_program::{Attention, Step};

use super::{emulate, schedule, schedule_for};
use crate::emulator::Emulator;
use crate::lower::{self, DeviceWork, DnnCall, LaunchSchedule, Limits, Tuning};
use crate::memory::MemoryMap;
use crate::source::KernelKind;

/// With the least shared memory of any.
pub fn ampere() -> Limits {
    Limits { shared_bytes: 99 << 10, is_hopper: false, ..Limits::hopper(false, Tuning::default()) }
}

pub fn causal(length: usize) -> Case {
    plain(BF16, [length; 2], [16; 2], true)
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

pub fn cudnn_calls(schedule: &LaunchSchedule) -> Vec<DnnCall> {
    let call = |work: DeviceWork| if let DeviceWork::Dnn(call) = work { Some(call) } else { None };
    schedule.runs.iter().flatten().filter_map(|op| call(op.work)).collect()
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
fn what_is_claimed_fits_shared_memory() {
    for (kibibytes, widest) in [(99, 64), (163, 96), (227, 128)] {
        let limits = Limits { shared_bytes: kibibytes << 10, ..ampere() };
        let claims = |dtype, width| limits.target().claims_attention(dtype, width, usize::MAX);
        assert!(claims(BF16, 128) && claims(F32, widest) && !claims(F32, widest + 1));
        let floats = (0..40).map(|seed| with_sizes(seed, F32, [[70; 4]; 2], [[widest; 4]; 2]));
        for case in (0..40).map(random_halves).chain(floats) {
            let fits =
                schedule_for(&case, limits).sources.iter().all(|it| it.shared_bytes <= limits.shared_bytes);
            assert!(fits, "{}", case.name);
        }
    }
}

#[test]
fn cudnn_takes_the_forward_passes_that_suit_it() {
    let is_taken = |case: &Case, limits| !cudnn_calls(&schedule_for(case, limits)).is_empty();
    let (hopper, of) =
        (Limits::hopper(false, Tuning::default()), |lengths, width| plain(F16, lengths, [width; 2], true));
    assert!(is_taken(&of([512, 1024], 128), hopper) && is_taken(&of([512; 2], 64), ampere()));
    assert!(!is_taken(&of([512; 2], 64), hopper) && !is_taken(&of([512, 500], 128), hopper));
    assert!(!is_taken(&of([512; 2], 64), Limits { has_cudnn_attention: false, ..ampere() }));
    let spoilers: [fn(&mut Attention); 4] = [
        |it| it.scale = -1.0,
        |it| it.key.offset = 4,
        |it| it.key.strides[2] -= 4,
        |it| it.key.strides[0] = 0,
    ];
    for spoil in spoilers {
        let mut case = of([512; 2], 64);
        let Step::Attention(attention) = &mut case.program.steps[0] else { unreachable!() };
        spoil(attention);
        assert!(!is_taken(&case, ampere()));
    }
}

#[test]
fn what_cudnn_refuses_gets_a_generated_kernel() {
    let Case { program, arguments, .. } = causal(512);
    let aligned = vec![true; arguments.len()];
    let refused = lower::lower(&program, &MemoryMap::new(&program), ampere(), &aligned, false, &|_| None);
    assert!(
        cudnn_calls(&refused).is_empty() && refused.sources.iter().any(|it| it.kind == KernelKind::Attention)
    );
}

/// Forward passes of many layouts, most of them with a generated backward pass.
fn for_cudnn(tuning: Tuning) -> impl Iterator<Item = Case> {
    let random = (0..).map(|seed| {
        with_sizes(seed, [BF16, F16][seed as usize % 2], [[7, 33, 48, 65]; 2], [[72, 72, 80, 128]; 2])
    });
    let taken = random.filter(move |case| !cudnn_calls(&schedule(case, tuning)).is_empty());
    taken.take(8).chain([plain(BF16, [40, 24], [72, 8], true)])
}

#[test]
fn emulated_forward_passes_by_cudnn() {
    let tuning = Tuning { cudnn_lengths: 1, ..Tuning::default() };
    emulate(tuning, for_cudnn(tuning));
}
