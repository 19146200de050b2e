//! Tests that need no GPU. Those that need one are in `gpu`, and are ignored unless asked for.

mod attention;
mod cases;
mod cudnn;
mod gpu;
pub mod libraries;
mod loops;
mod padding;
pub mod planned;
mod protocol;
mod speed;

use std::sync::Arc;

use anfora_conformance::attention::{random_floats, random_halves, random_wide_halves};
use anfora_conformance::{Case, check_cases, control, conv, kernels};
use anfora_core::DType;
use anfora_program::RunError;
use rustc_hash::FxHashSet;

use crate::emulator::{self, Emulator};
use crate::lower::{self, DeviceWork, DnnCall, LibraryCall, Limits, Matmuls, TILES, Tuning};
use crate::memory::MemoryMap;
use crate::runtime::{Backend, Cache, Families, Heap, KernelCompiler, NVRTC};
use crate::source::{KernelKind, KernelSource};
use crate::{Cuda, Options};

impl Emulator {
    pub fn device(tuning: Tuning) -> Backend<Self> {
        let tf32 = matches!(tuning.matmuls, Matmuls::Generated(tile) if tile.tf32);
        Self::with_limits(Limits::hopper(tf32, tuning))
    }

    pub fn with_limits(limits: Limits) -> Backend<Self> {
        Backend::new(Arc::new(Heap { driver: Arc::default(), allocator: None }), limits)
    }
}

fn schedule(case: &Case, tuning: Tuning) -> lower::LaunchSchedule {
    schedule_for(case, Emulator::device(tuning).limits)
}

fn schedule_for(case: &Case, limits: Limits) -> lower::LaunchSchedule {
    lowered(case, limits, |call| {
        matches!(call, LibraryCall::Cudnn(_)).then_some(emulator::DNN_WORKSPACE_BYTES)
    })
}

fn lowered(
    case: &Case,
    limits: Limits,
    workspace: impl Fn(&LibraryCall) -> Option<usize>,
) -> lower::LaunchSchedule {
    let (program, aligned) = (&case.program, vec![true; case.arguments.len()]);
    lower::lower(program, &MemoryMap::new(program), limits, &aligned, false, &workspace)
}

fn emulate(tuning: Tuning, cases: impl IntoIterator<Item = Case>) {
    let mut cases = cases.into_iter().peekable();
    while cases.peek().is_some() {
        // One compilation serves many cases.
        let batch: Vec<_> = cases.by_ref().take(64).collect();
        let sources = batch.iter().flat_map(|case| schedule(case, tuning).sources);
        emulator::compile(&Vec::from_iter(sources.map(KernelSource::without_arguments)));
        // A device would pass as arguments the sizes in which a case differs from earlier ones.
        batch.into_iter().for_each(|case| check_cases(&Emulator::device(tuning), [case]));
    }
}

fn forcing(matmuls: Matmuls) -> Tuning {
    Tuning { matmuls, ..Tuning::default() }
}

#[test]
fn emulated_functions_and_casts() {
    emulate(Tuning::default(), kernels::functions().chain(kernels::casts()));
}

#[test]
fn emulated_sample_of_conformance() {
    emulate(Tuning::default(), anfora_conformance::cases().step_by(19));
}

#[test]
#[ignore = "takes minutes"]
fn emulated_conformance_in_full() {
    emulate(Tuning::default(), anfora_conformance::cases());
}

#[test]
fn emulated_control() {
    let cases = control::cases().filter(|case| !case.name.starts_with("scatter"));
    emulate(Tuning::default(), cases.chain([cases::writes_after_a_failed_check()]));
}

#[test]
fn emulated_kernels() {
    emulate(Tuning::default(), cases::kernels());
}

#[test]
fn emulated_steps_from_the_planner() {
    emulate(Tuning::default(), planned::cases());
}

#[test]
fn emulated_steps_on_turing() {
    let (limits, cases) = (Limits::of_capability(75, false), planned::on_turing());
    let works = Vec::from_iter(schedule_for(&cases[0], limits).runs.iter().flatten().map(|op| op.work));
    let is_gemm = |work: &DeviceWork| matches!(work, DeviceWork::Gemm(it) if it.dtype == DType::F16);
    let is_conv =
        |work: &DeviceWork| matches!(work, DeviceWork::Dnn(DnnCall::Conv(it)) if it.dtype == DType::F16);
    assert!(works.iter().any(is_gemm) && works.iter().any(is_conv));
    check_cases(&Emulator::with_limits(limits), cases);
}

#[test]
fn kernels_fit_the_shared_memory_of_turing() {
    let limits = Limits::of_capability(75, false);
    let cases = attention::on_turing()
        .chain(cases::kernels())
        .chain(cases::matmuls())
        .chain(loops::cases().map(|(case, _)| case));
    for case in cases
        .chain(anfora_conformance::cases().step_by(7))
        .filter(|it| limits.target().accept(&it.program).is_ok())
    {
        let most = schedule_for(&case, limits).sources.iter().map(|it| it.shared_bytes).max();
        assert!(most <= Some(limits.shared_bytes), "{}: {most:?} bytes", case.name);
    }
}

#[test]
fn emulated_loops() {
    for (case, is_one_launch) in loops::cases() {
        // Two more launches move the inputs and outputs.
        assert_eq!(schedule(&case, Tuning::default()).runs[0].len() == 3, is_one_launch, "{}", case.name);
    }
    emulate(Tuning::default(), loops::cases().map(|(case, _)| case));
}

#[test]
fn emulated_matmuls_with_each_tile() {
    for (at, (tile, _)) in TILES.into_iter().enumerate() {
        emulate(forcing(Matmuls::Generated(tile)), cases::matmuls().into_iter().skip(at % 2).step_by(2));
    }
}

#[test]
fn emulated_matmuls_by_the_library() {
    let shapes = anfora_conformance::matmuls::shapes().step_by(7);
    emulate(
        forcing(Matmuls::Library),
        shapes.chain(cases::matmuls()).chain([cases::writes_after_a_failed_check()]),
    );
}

#[test]
fn emulated_half_matmuls() {
    emulate(Tuning::default(), cases::half_matmuls());
}

#[test]
fn emulated_odd_ends() {
    let calls = |case: &Case| {
        let run = schedule(case, Tuning::default()).runs.swap_remove(0);
        run.iter().filter(|op| matches!(op.work, lower::DeviceWork::Gemm(_))).count()
    };
    assert_eq!(Vec::from_iter(cases::odd_matmuls().iter().map(calls)), [8, 8, 2, 2]);
    emulate(Tuning::default(), cases::odd_matmuls());
}

#[test]
fn emulated_pipelines() {
    for (at, case) in cases::pipelined_matmuls().into_iter().enumerate() {
        let tuning = forcing(Matmuls::Pipeline([256, 128, 64][at % 3]));
        assert!(
            schedule(&case, tuning).sources.iter().any(|it| it.kind == KernelKind::Pipeline),
            "{}",
            case.name
        );
        let mut device = Emulator::device(tuning);
        device.limits.multiprocessors = 2 + at % 2 * 2;
        check_cases(&device, [case]);
    }
}

#[test]
fn nvrtc_compiles_pipelines() {
    let compiler = KernelCompiler::new(90, 90, None).unwrap();
    for (case, columns) in cases::pipelined_matmuls().iter().zip([256, 128, 64, 256]) {
        let sources = schedule(case, forcing(Matmuls::Pipeline(columns))).sources;
        let source = sources.iter().find(|it| it.kind == KernelKind::Pipeline).unwrap();
        compiler.compile(&crate::source::unit(&[source])).unwrap_or_else(|why| panic!("{why}"));
    }
}

#[test]
fn emulated_epilogues_that_no_pipeline_takes() {
    let cases = || cases::pipelined_matmuls().into_iter().skip(6);
    emulate(Tuning::default(), cases());
    emulate(forcing(Matmuls::Generated(TILES[0].0)), cases());
}

#[test]
fn emulated_convolutions() {
    emulate(Tuning::default(), (0..60).map(conv::random));
}

fn of_length(rows: usize) -> [Case; 2] {
    [cases::training_step(rows, &[24, 40, 10]), attention::causal(rows)]
}

#[test]
fn emulated_kernels_whose_sizes_are_arguments() {
    check_cases(&Emulator::device(Tuning::default()), [66, 70, 71].into_iter().flat_map(of_length));
}

#[test]
fn few_new_lengths_compile_anything() {
    let (mut families, mut compiled) = (Families::default(), FxHashSet::default());
    let compiles = |&rows: &usize| {
        let before = compiled.len();
        let [step, mut attention] = of_length(rows);
        attention.program.steps.truncate(1);
        for case in [step, attention] {
            let mut sources = schedule(&case, Tuning::default()).sources;
            families.generalise(&mut sources);
            compiled.extend(sources.into_iter().map(KernelSource::without_arguments));
        }
        compiled.len() > before
    };
    let compiling: Vec<_> = (0..256).map(|at| 257 + at * 37 % 256).filter(compiles).collect();
    assert!(compiling.len() <= 10, "{compiling:?}");
}

#[test]
fn emulated_protocol() {
    protocol::check(&Emulator::device(Tuning::default()));
}

#[test]
fn independent_steps_get_branches_of_their_own() {
    let schedule = schedule(&cases::training_step(8, &[16, 4]), Tuning::default());
    // In, check, forward, loss, out, weight gradient, bias gradient, and the two updates.
    let expected: [&[usize]; 9] = [&[], &[0], &[0], &[2], &[3, 1], &[3], &[3], &[5, 1], &[6, 1]];
    assert_eq!(lower::dependencies(&schedule.runs[0]), expected);
}

#[test]
fn independent_launches_of_one_kernel_are_merged() {
    let case = cases::training_step(8, &[16; 9]);
    let launches = |merge| schedule(&case, Tuning { merge, ..Tuning::default() }).runs[0].len();
    // Eight updates of biases become one. Those of weights become two, because they share four buffers.
    assert_eq!([launches(false), launches(true)], [51, 51 - 7 - 6]);
    emulate(Tuning::default(), [case]);
}

#[test]
fn equal_steps_share_a_kernel() {
    let count =
        |layers| schedule(&cases::training_step(8, &vec![16; layers]), Tuning::default()).sources.len();
    assert_eq!(count(4), count(9));
}

#[test]
fn nvrtc_compiles_every_kind_of_kernel() {
    let functions = kernels::functions().step_by(9).chain(kernels::casts().step_by(3));
    let steps = [cases::training_step(64, &[784, 512, 10]), cases::writes_after_a_failed_check()];
    let is_narrow = |case: &Case| attention::ampere().target().accept(&case.program).is_ok();
    let cases = functions.chain(cases::kernels()).chain(cases::matmuls()).chain(steps);
    let cases = cases
        .chain((0..4).map(random_halves).chain([random_wide_halves(1)]))
        .chain(random_floats().filter(is_narrow).take(2));
    let cases = cases.chain(loops::cases().take(3).map(|(case, _)| case));
    let all: Vec<_> = cases
        .chain(planned::on_turing())
        .chain(attention::on_turing().take(3))
        .map(|case| case.program)
        .collect();
    for capability in [75, 80, 90] {
        let target = Limits::of_capability(capability, false).target();
        let programs =
            Vec::from_iter(all.iter().filter(|it| capability > 75 || target.accept(it).is_ok()).cloned());
        let kernels = crate::compile(&programs, capability).unwrap_or_else(|error| panic!("{error}"));
        assert!(kernels > programs.len());
    }
}

#[test]
fn a_missing_gpu_is_an_error() {
    let outcome = Cuda::new(Options { ordinal: usize::MAX, ..Options::default() });
    assert!(matches!(outcome, Err(RunError::Device(why)) if why.contains("CUDA")));
}

#[test]
fn the_cache_gives_only_what_it_was_given() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::new(Some(folder.path().join("new")), u64::MAX);
    let get = |key, fresh: u8| cache.get_or_make(key, || Ok(vec![fresh; 40])).unwrap()[0];
    assert_eq!([get("a", 1), get("a", 2), get("b", 3)], [1, 1, 3]);
    for file in folder.path().join("new").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let mut bytes = std::fs::read(&file).unwrap();
        bytes[20] ^= 1;
        std::fs::write(file, bytes).unwrap();
    }
    assert_eq!([get("a", 4), get("a", 5)], [4, 4]);

    std::fs::write(folder.path().join("file"), "").unwrap();
    let unwritable = Cache::new(Some(folder.path().join("file/cache")), u64::MAX);
    assert_eq!(unwritable.get_or_make("a", || Ok(vec![6])), Ok(vec![6]));
}

#[test]
fn the_cache_keeps_what_was_used_last() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::new(Some(folder.path().into()), 2500);
    let get = |key, fresh: u8| cache.get_or_make(key, || Ok(vec![fresh; 1000])).unwrap()[0];
    assert_eq!([get("a", 1), get("b", 2)], [1, 2]);
    for entry in folder.path().read_dir().unwrap() {
        std::fs::File::open(entry.unwrap().path()).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    assert_eq!([get("a", 3), get("c", 4)], [1, 4]);
    cache.prune();
    assert_eq!([get("a", 5), get("c", 6), get("b", 7)], [1, 4, 7]);
}

#[test]
fn a_gpu_later_than_nvrtc_gets_ptx() {
    let compiler = KernelCompiler::new(990, u32::MAX, None).unwrap();
    let source = &schedule(&attention::causal(70), Tuning::default()).sources[1];
    let code = compiler.compile(&crate::source::unit(&[source])).unwrap();
    assert!(String::from_utf8_lossy(&code).contains(&format!(".target sm_{}", compiler.capability)));
}

#[test]
fn an_older_driver_is_advised_its_own_packages() {
    assert_eq!(NVRTC.for_driver(Some(12)), (vec!["libnvrtc.so.12".into()], "nvidia-cuda-nvrtc-cu12"));
    assert_eq!(NVRTC.for_driver(Some(13)).1, "nvidia-cuda-nvrtc");
}
