//! What a run promises besides its results.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;

use anfora_conformance::matmuls::MatmulCase;
use anfora_conformance::{Case, control, formulas, kernels, matmuls};
use anfora_core::DType::F32;
use anfora_core::Tensor;
use anfora_cpu::{Cpu, Options};
use anfora_program::{Argument, Device, Program, RunError, Storage};

use crate::conformance::executors;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn with_threads(threads: usize) -> Cpu {
    Cpu::new(Options { threads: Some(threads), ..Options::default() })
}

/// Large enough that every worker gets a share.
pub fn parallel_case() -> Case {
    MatmulCase::new(F32, &[], [120, 200, 90], [false; 3]).with_epilogue("bias and gelu", formulas::bias_gelu)
}

fn arguments(case: &mut Case) -> Vec<Argument<'_>> {
    case.arguments
        .iter_mut()
        .zip(case.program.arguments())
        .map(|(tensor, (_, role))| tensor.argument(role))
        .collect()
}

/// Counts on the calling thread, which runs the same code as the workers.
#[test]
fn a_run_allocates_nothing() {
    for mut case in control::cases().chain(matmuls::epilogues()).chain(kernels::reductions().take(11)) {
        for options in executors() {
            let mut executable =
                Cpu::new(Options { threads: Some(3), ..options }).load(case.program.clone()).unwrap();
            let name = case.name.clone();
            let (mut arguments, before) = (arguments(&mut case).into_iter(), ALLOCATIONS.get());
            let result = executable.run(&mut arguments);
            assert_eq!(ALLOCATIONS.get(), before, "{name}: {result:?}");
        }
    }
}

#[test]
fn subnormal_numbers_count_on_every_thread() {
    let case = Case::of_kernel("tiny", 0.0, &[1 << 20], 0, |k| (k.floats() * 1e-20 * 1e-20).output());
    for options in executors() {
        let outcome = case.run(&Cpu::new(Options { threads: Some(4), ..options })).unwrap();
        let [inputs, outputs] = [0, 1].map(|at| &outcome.arguments[at].as_slice::<f32>().unwrap()[..1 << 20]);
        assert!(outputs.iter().any(|y| y.is_subnormal()));
        assert!(inputs.iter().zip(outputs).all(|(x, &y)| y == black_box(x * 1e-20) * 1e-20));
    }
}

#[test]
fn several_threads_may_run_steps_at_once() {
    let case = parallel_case();
    let expected = case.run(&with_threads(1)).unwrap();
    std::thread::scope(|scope| {
        for threads in 2..6 {
            let (case, expected) = (&case, &expected);
            scope.spawn(move || {
                (0..40).for_each(|_| assert!(case.run(&with_threads(threads)).unwrap() == *expected))
            });
        }
    });
}

#[test]
fn programs_of_one_device_take_turns_in_its_memory_or_run_at_once() {
    let cases: Vec<_> = control::cases().chain(matmuls::epilogues()).chain([parallel_case()]).collect();
    let expected: Vec<_> = cases.iter().map(|case| case.run(&with_threads(1)).unwrap().arguments).collect();
    let cpu = with_threads(1);
    let take_turns = || {
        let mut loaded: Vec<_> = cases.iter().map(|case| cpu.load(case.program.clone()).unwrap()).collect();
        for at in (0..cases.len()).chain((0..cases.len()).rev()) {
            let mut case = cases[at].clone();
            _ = loaded[at].run(&mut arguments(&mut case).into_iter());
            assert!(case.arguments == expected[at], "{}", case.name);
        }
    };
    take_turns();
    std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(take_turns)));
}

#[test]
fn an_arena_too_large_is_an_error() {
    for arena_bytes in [1 << 60, usize::MAX] {
        let refusal = Cpu::default().load(Program { arena_bytes, ..Program::default() }).err();
        assert!(matches!(refusal, Some(RunError::OutOfMemory { bytes }) if bytes >= 1 << 60), "{refusal:?}");
    }
}

#[test]
fn wrong_arguments_are_refused() {
    let mut case = Case::of_kernel("copy", 0.0, &[8], 0, |k| k.floats().output());
    let mut executable = Cpu::default().load(case.program.clone()).unwrap();
    let (input, output, short) =
        (case.arguments[0].clone(), case.arguments[1].clone(), Tensor::zeros(F32, &[7]).unwrap());
    let mut refuses =
        |given: Vec<Argument>| matches!(executable.run(&mut given.into_iter()), Err(RunError::Invalid(_)));
    assert!(refuses(vec![Argument::Read(input.bytes())]));
    assert!(refuses(vec![Argument::Read(input.bytes()), Argument::Read(output.bytes())]));
    assert!(refuses(vec![Argument::Read(short.bytes()), Argument::Write(case.arguments[1].bytes_mut())]));
    assert!(refuses(arguments(&mut case).into_iter().chain([Argument::Read(&[])]).collect()));
    assert_eq!(case.arguments[1], output);
}

#[test]
fn a_profile_runs_the_program_and_times_each_outer_step() {
    let mut case = control::cases().find(|case| case.name == "while below 7").unwrap();
    let expected = case.run(&Cpu::default()).unwrap();
    let mut executable = Cpu::default().load(case.program.clone()).unwrap();
    let times = executable.profile(&mut arguments(&mut case).into_iter()).unwrap();
    assert_eq!((times.len(), case.arguments), (2, expected.arguments));
}
