//! Which attention goes to cuDNN or to a framework's kernels, and how it gets there.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anfora_conformance::attention::{PlainCase, with_sizes};
use anfora_conformance::{Case, check_cases};
use anfora_core::DType::{self, BF16, F16, F32};
use anfora_program::{Attention, Device, Place, Role, RunError, Step};

use super::attention::{ampere, with_backward_apart};
use super::{emulate, lowered, schedule};
use crate::emulator::{self, Emulator};
use crate::lower::AttentionLibrary::{self, Cudnn, Host};
use crate::lower::{DeviceWork, DnnCall, LaunchSchedule, Limits, Tuning};
use crate::runtime::{Backend, Result};
use crate::source::KernelKind;
use crate::{HostKernels, PlainAttention};

const WORKSPACE_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Framework {
    calls: AtomicUsize,
    is_full: bool,
    is_broken: bool,
}

impl Framework {
    pub fn device(self, limits: Limits) -> (Backend<Emulator>, Arc<Self>) {
        let (mut device, framework) = (Emulator::with_limits(limits), Arc::new(self));
        device.host = Some(framework.clone());
        (device, framework)
    }
}

// SAFETY: it works at once, as the emulator does, and writes only the results.
unsafe impl HostKernels for Framework {
    fn workspace_bytes(&self, _: &PlainAttention) -> Result<Option<usize>> {
        Ok(Some(WORKSPACE_BYTES))
    }

    fn reserve(&self, bytes: usize, _: usize) -> Result {
        if self.is_full { Err(RunError::OutOfMemory { bytes }) } else { Ok(()) }
    }

    unsafe fn attend(&self, attention: &PlainAttention, pointers: &[u64], _: usize) -> Result {
        self.calls.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { emulator::attention::attend(attention, pointers) };
        if self.is_broken { Err(RunError::Device("it is broken".into())) } else { Ok(()) }
    }
}

pub fn cudnn_calls(schedule: &LaunchSchedule) -> Vec<DnnCall> {
    let call = |work: DeviceWork| if let DeviceWork::Dnn(call) = work { Some(call) } else { None };
    schedule.runs.iter().flatten().filter_map(|op| call(op.work)).collect()
}

/// Who takes the forward pass, and the backward pass, if the libraries refuse nothing.
fn takers(case: &Case, limits: Limits) -> [Option<AttentionLibrary>; 2] {
    let taken = lowered(case, limits, |_| Some(0)).attentions;
    [false, true].map(|pass| taken.iter().find(|(_, it)| it.is_backward == pass).map(|&(library, _)| library))
}

/// Eight heads, forward and backward.
fn pair(dtype: DType, lengths: [usize; 2], width: usize) -> Case {
    PlainCase { sums_terms: true, ..PlainCase::new(dtype, lengths, [width; 2], true) }.with_backward().build()
}

fn hopper() -> Limits {
    Limits::hopper(false, Tuning::default())
}

fn always_by_host() -> Limits {
    Limits {
        cudnn_attends: [false; 2],
        tuning: Tuning { always_calls_host: true, ..Tuning::default() },
        ..ampere()
    }
}

#[test]
fn cudnn_takes_the_passes_that_suit_it() {
    let forward_only = Limits { cudnn_attends: [true, false], ..ampere() };
    assert_eq!(takers(&pair(F16, [512, 1024], 128), hopper()), [Some(Cudnn); 2]);
    assert_eq!(takers(&pair(F16, [512; 2], 64), forward_only), [Some(Cudnn), None]);
    assert_eq!(takers(&pair(F16, [512; 2], 64), Limits { cudnn_attends: [false; 2], ..ampere() }), [None; 2]);
    for case in [pair(F16, [512; 2], 64), pair(F16, [512, 500], 128), pair(F32, [512; 2], 128)] {
        assert_eq!(takers(&case, hopper()), [None; 2], "{}", case.name);
    }
}

#[test]
fn a_framework_takes_the_large_passes_that_should_gain() {
    let small = Limits { multiprocessors: 4, cudnn_attends: [false; 2], ..ampere() };
    let [halves, floats] = [BF16, F32].map(|dtype| pair(dtype, [3000; 2], 64));
    let [on_hopper, with_tf32] = [Limits { is_hopper: true, ..small }, Limits { tf32: true, ..small }];
    for (case, limits) in [(&halves, small), (&halves, with_tf32), (&floats, small), (&floats, on_hopper)] {
        assert_eq!(takers(case, limits), [Some(Host); 2], "{}", case.name);
    }
    assert_eq!([takers(&halves, on_hopper), takers(&floats, with_tf32)], [[None; 2]; 2]);
    // Eight heads leave the second wave of seven nearly empty.
    assert_eq!(takers(&halves, Limits { multiprocessors: 7, ..small }), [Some(Host), None]);
    assert_eq!(takers(&pair(BF16, [2000; 2], 64), small), [None, Some(Host)]);
    assert_eq!(
        takers(&pair(BF16, [3072; 2], 64), Limits { cudnn_attends: [true, false], ..small }),
        [Some(Cudnn), Some(Host)]
    );
}

#[test]
fn no_library_gets_what_it_cannot_describe() {
    let spoilers: [fn(&mut Attention); 5] = [
        |it| it.scale = -1.0,
        |it| it.key.offset = 4,
        |it| it.key.strides[2] -= 4,
        |it| it.key.strides[0] = 0,
        |it| it.mask = Some(anfora_program::View { strides: vec![0; 5], ..it.query.clone() }),
    ];
    for spoil in spoilers {
        let mut case = pair(F16, [512; 2], 64);
        for step in &mut case.program.steps {
            if let Step::Attention(attention) = step {
                spoil(attention);
            }
        }
        assert_eq!([takers(&case, ampere()), takers(&case, always_by_host())], [[None; 2]; 2]);
    }
}

#[test]
fn what_the_libraries_refuse_gets_a_generated_kernel() {
    for limits in [ampere(), always_by_host()] {
        let refused = lowered(&pair(BF16, [512; 2], 16), limits, |_| None);
        assert!(
            refused.attentions.is_empty()
                && refused.sources.iter().any(|it| it.kind == KernelKind::Attention)
        );
    }
}

/// Passes of many layouts. Where a library takes only one of a pair, the other is generated.
fn for_cudnn(tuning: Tuning) -> impl Iterator<Item = Case> {
    let random = (0..).map(|seed| {
        with_sizes(seed, [BF16, F16][seed as usize % 2], [[7, 33, 48, 65]; 2], [[72, 72, 80, 128]; 2])
    });
    let with_calls =
        move |count| random.clone().filter(move |case| cudnn_calls(&schedule(case, tuning)).len() == count);
    let crossed = PlainCase::new(BF16, [40, 24], [72, 8], true).with_backward().build();
    with_calls(1).take(4).chain(with_calls(2).take(6)).chain([crossed])
}

#[test]
fn emulated_passes_by_cudnn() {
    let tuning = Tuning { cudnn_lengths: 1, ..Tuning::default() };
    emulate(tuning, for_cudnn(tuning));
}

#[test]
fn emulated_passes_by_a_framework() {
    let (device, framework) = Framework::default().device(always_by_host());
    let cases = [pair(BF16, [40, 24], 8), with_backward_apart(pair(F32, [256, 260], 16))];
    check_cases(&device, cases);
    // Each case runs twice.
    assert_eq!(framework.calls.load(Ordering::Relaxed), 8);
}

#[test]
fn a_frameworks_memory_is_counted_and_asked_for_before_the_step() {
    let case = pair(BF16, [16; 2], 8);
    let (device, framework) = Framework { is_full: true, ..Framework::default() }.device(always_by_host());
    assert!((WORKSPACE_BYTES..2 * WORKSPACE_BYTES).contains(&device.extra_bytes(&case.program).unwrap()));
    let found = case.run(&device).unwrap();
    assert_eq!(found.result, Err(RunError::OutOfMemory { bytes: WORKSPACE_BYTES }));
    assert!(found.arguments == case.arguments && framework.calls.load(Ordering::Relaxed) == 0);
}

#[test]
fn a_call_that_fails_has_changed_no_state() {
    let (device, _) = Framework { is_broken: true, ..Framework::default() }.device(always_by_host());
    let mut case = pair(BF16, [16; 2], 8);
    // The kernel between the two passes now writes state.
    let written = case.program.steps[1].writes()[0].buffer;
    case.program.buffers[written.index()].place = Place::Argument(Role::State);
    assert_eq!(takers(&case, always_by_host()), [Some(Host), None]);
    let found = case.run(&device).unwrap();
    assert_eq!(found.result, Err(RunError::Device("it is broken".into())));
    assert!(found.arguments == case.arguments);
}
