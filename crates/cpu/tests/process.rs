//! Guard pages and forking.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anfora_conformance::{Case, cases};
use anfora_cpu::Cpu;
use anfora_program::{Argument, Device};
use memmap2::MmapMut;

use crate::conformance::executors;
use crate::executor::{parallel_case, with_threads};

/// A multiple of any page size.
const GUARD: usize = 1 << 16;

/// A copy of `bytes` that touches a page which cannot be read or written, and its offset.
fn guarded(bytes: &[u8], at_end: bool) -> (MmapMut, usize) {
    let room = bytes.len().next_multiple_of(GUARD);
    let mut pages = MmapMut::map_anon(room + 2 * GUARD).unwrap();
    let start = GUARD + if at_end { room - bytes.len() } else { 0 };
    pages[start..][..bytes.len()].copy_from_slice(bytes);
    for guard in [0, GUARD + room] {
        // SAFETY: the pages are inside the mapping, and nothing is meant to touch them.
        let status = unsafe { libc::mprotect(pages.as_mut_ptr().add(guard).cast(), GUARD, libc::PROT_NONE) };
        assert_eq!(status, 0);
    }
    (pages, start)
}

/// A stray access ends the test with a fault.
#[test]
fn no_case_reaches_past_its_arguments() {
    for case in cases() {
        for options in executors() {
            let mut executable = Cpu::new(options).load(case.program.clone()).unwrap();
            let [low, high] = [false, true].map(|at_end| {
                let mut held: Vec<_> =
                    case.arguments.iter().map(|tensor| guarded(tensor.bytes(), at_end)).collect();
                let places = held.iter_mut().zip(&case.arguments);
                let mut places: Vec<_> = places
                    .map(|((pages, start), tensor)| &mut pages[*start..][..tensor.bytes().len()])
                    .collect();
                let result = executable.run(&mut places.iter_mut().map(|bytes| Argument::Write(bytes)));
                (result, places.concat())
            });
            assert!(low == high, "{}: alignment changes the result", case.name);
        }
    }
}

fn processor_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a live value of the right type.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// Whether `body` succeeds in a forked child, where no other test's threads are running.
fn passes_in_child(body: impl FnOnce()) -> bool {
    // SAFETY: the child leaves by `_exit`, or by the alarm if it hangs.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}

#[test]
fn a_forked_child_runs_steps_and_then_idles() {
    let (case, cpu): (Case, _) = (parallel_case(), with_threads(3));
    let expected = case.run(&cpu).unwrap();
    assert!(passes_in_child(|| {
        assert!(case.run(&cpu).unwrap() == expected);
        let before = processor_seconds();
        std::thread::sleep(std::time::Duration::from_millis(500));
        // Workers that never slept would use the whole half second, each.
        assert!(processor_seconds() - before < 0.05);
    }));
}
