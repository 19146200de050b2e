//! Tests on a real GPU: `cargo test -p anfora-cuda tests::gpu -- --ignored`.

use std::time::Duration;

use anfora_conformance::attention::PlainCase;
use anfora_conformance::matmuls::{self, MatmulCase};
use anfora_conformance::{Case, ProgramBuilder, attention, conv};
use anfora_core::{DType, Reduction, Scalar, Tensor};
use anfora_program::CollectiveKind::{AllGather, AllReduce, Broadcast, ReduceScatter};
use anfora_program::{Argument, Device, DeviceBucket, Rendezvous, Role, Step, Storage, View};

use super::attention::{with_backward_apart, with_dropout};
use super::libraries::cudnn_calls;
use super::{cases, forcing, loops, planned, protocol};
use crate::lower::{AMPERE, DeviceWork, Limits, Matmuls, TILES, Tuning};
use crate::runtime::{Backend, Driver, Gpu, in_parallel};
use crate::trials::TF32_SLACK;
use crate::{Cuda, Options, Stream};

pub fn open(options: Options) -> Cuda {
    Cuda::new(options).unwrap_or_else(|error| panic!("{error}"))
}

pub fn tuned(cuda: &Cuda, tuning: Tuning) -> Backend<Gpu> {
    Backend::new(cuda.backend.heap.clone(), Limits { tuning, ..cuda.backend.limits })
}

pub fn overlapping() -> Stream {
    // SAFETY: the tests pass only the device's own storage.
    unsafe { Stream::default().overlapping() }
}

/// Compilation takes most of the time, so the cases run on many threads.
fn check(device: &dyn Device, cases: impl IntoIterator<Item = Case>) {
    let results = in_parallel(&Vec::from_iter(cases), |case| Ok(case.check(device))).unwrap();
    let failures: Vec<_> = results.iter().filter_map(|result| result.clone().err()).collect();
    assert!(
        failures.is_empty(),
        "{} of {} cases failed:\n{}",
        failures.len(),
        results.len(),
        failures.join("\n")
    );
}

#[test]
#[ignore = "needs a GPU"]
fn conformance() {
    check(&open(Options::default()), anfora_conformance::cases());
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_and_steps() {
    let steps = [cases::training_step(64, &[784, 512, 256, 10]), cases::training_step(96, &[64; 20])];
    let cases = cases::kernels()
        .into_iter()
        .chain(steps)
        .chain([cases::writes_after_a_failed_check(), planned::unclaimed_attention()]);
    check(
        &open(Options::default()),
        cases.chain(planned::cases()).chain(loops::cases().map(|(case, _)| case)),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn matmuls_every_way() {
    let cuda = open(Options::default());
    let rounding = open(Options { tf32: true, ..Options::default() });
    for (tile, _) in TILES {
        let (cuda, slack) = if tile.tf32 { (&rounding, TF32_SLACK) } else { (&cuda, 1.0) };
        let cases = cases::matmuls().into_iter().map(|case| Case { scale: case.scale * slack, ..case });
        check(&tuned(cuda, forcing(Matmuls::Generated(tile))), cases);
    }
    let steps = [cases::writes_after_a_failed_check(), cases::training_step(96, &[64; 20])];
    let cases = matmuls::shapes().chain(matmuls::epilogues().step_by(5)).chain(cases::matmuls()).chain(steps);
    check(&tuned(&cuda, forcing(Matmuls::Library)), cases);
}

#[test]
#[ignore = "needs a GPU"]
fn half_floats_and_claims() {
    let claimed = (0..60).map(attention::random_halves).chain((0..90).map(conv::random));
    check(&open(Options::default()), claimed.chain(cases::half_matmuls()).chain(cases::odd_matmuls()));
    let cuda = open(Options::default());
    check(
        &cuda,
        (0..24).map(attention::random_wide_halves).filter(|case| cuda.target().accept(&case.program).is_ok()),
    );
    let drawing = tuned(&open(Options::default()), Tuning { dropout_words: 0, ..Tuning::default() });
    check(&drawing, with_dropout().take(8));
    check(&open(Options::default()), with_dropout().take(8).map(with_backward_apart));
}

#[test]
#[ignore = "needs a GPU"]
fn attention_in_floats() {
    for (tf32, slack) in [(false, 1.0), (true, TF32_SLACK)] {
        let cuda = open(Options { tf32, ..Options::default() });
        let claimed = attention::random_floats().filter(|case| cuda.target().accept(&case.program).is_ok());
        check(&cuda, claimed.take(24).map(|case| Case { scale: case.scale * slack, ..case }));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention_by_cudnn() {
    let cuda = open(Options::default());
    assert!(cuda.backend.limits.cudnn_attends[0], "this test needs cuDNN 9.21");
    let cases = [
        PlainCase::new(DType::BF16, [512; 2], [128; 2], true),
        PlainCase::new(DType::F16, [1024, 512], [80, 64], false),
        PlainCase::new(DType::F16, [512, 1024], [96; 2], true),
    ];
    let cases = Vec::from_iter(cases.iter().flat_map(|case| [case.build(), case.with_backward().build()]));
    for call in cases.iter().flat_map(|case| cudnn_calls(&super::schedule_for(case, cuda.backend.limits))) {
        cuda.backend.heap.driver.prepare(&DeviceWork::Dnn(call)).unwrap();
    }
    check(&cuda, cases);
}

#[test]
#[ignore = "needs a GPU"]
fn pipelines() {
    let cuda = open(Options::default());
    for columns in [64, 128, 256] {
        let mut device = tuned(&cuda, forcing(Matmuls::Pipeline(columns)));
        check(&device, cases::pipelined_matmuls());
        device.limits.multiprocessors = 2;
        check(&device, cases::pipelined_matmuls());
    }
    super::padding::check(|columns, multiprocessors| {
        let mut device = tuned(&cuda, forcing(Matmuls::Pipeline(columns)));
        device.limits.multiprocessors = multiprocessors;
        device
    });
    check(&tuned(&cuda, forcing(Matmuls::Pipeline(64))), [super::planned::padded()]);
}

/// This is how a GPU that is later than its NVRTC runs, and it takes the tensor cores' older instructions.
#[test]
#[ignore = "needs a GPU"]
fn code_for_an_earlier_gpu() {
    let cuda = Cuda::open(Options::default(), None, AMPERE).unwrap();
    check(&cuda, (0..24).map(attention::random_halves).chain([cases::training_step(96, &[64; 20])]));
    check(
        &Cuda::open(Options::default(), None, 75).unwrap(),
        super::attention::on_turing().chain(planned::on_turing()),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn arguments() {
    for stream in [Stream::default(), overlapping()] {
        let cuda = open(Options { stream, ..Options::default() });
        protocol::check(&cuda);
        protocol::check(&tuned(&cuda, forcing(Matmuls::Library)));
    }
}

/// A race between branches, or between a run and the next, would change some bit sooner or later.
#[test]
#[ignore = "needs a GPU"]
fn branches_and_overlap_keep_the_bits_of_a_serial_run() {
    let case = cases::training_step(256, &[300, 512, 128, 512, 128, 512, 128, 10]);
    let train = |stream, tuning| {
        let device = tuned(&open(Options { stream, ..Options::default() }), tuning);
        let mut executable = device.load(case.program.clone()).unwrap();
        let mut held = hold(&device, &case);
        let mut results = Vec::new();
        for _ in 0..300 {
            executable.run(&mut held.iter_mut().map(|(storage, role)| storage.argument(*role))).unwrap();
            results.push(held[1].0.to_tensor().unwrap());
        }
        results.extend(held.iter().map(|(storage, _)| storage.to_tensor().unwrap()));
        results
    };
    for matmuls in [Matmuls::Fastest, Matmuls::Library] {
        let serial = train(
            Stream::default(),
            Tuning { branches: false, early_launch: false, merge: false, ..forcing(matmuls) },
        );
        assert!(serial[299].get(0).as_f64() < serial[0].get(0).as_f64());
        assert!(serial == train(overlapping(), forcing(matmuls)));
    }
}

/// Inputs and outputs in host memory, and the rest on the device.
pub fn hold(device: &dyn Device, case: &Case) -> Vec<(Box<dyn Storage>, Role)> {
    let arguments = case.program.arguments().zip(case.arguments.iter().cloned());
    let place = |role, tensor: Tensor| match role {
        Role::Input | Role::Output => Box::new(tensor),
        Role::Frozen | Role::State => device.store(tensor).unwrap(),
    };
    arguments.map(|((_, role), tensor)| (place(role, tensor), role)).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn tf32_is_used_only_when_asked_for() {
    let case = MatmulCase::new(DType::F32, &[], [256; 3], [false; 3]).stored();
    for matmuls in [Matmuls::Library, Matmuls::Fastest] {
        let device = |tf32| tuned(&open(Options { tf32, ..Options::default() }), forcing(matmuls));
        case.check(&device(false)).unwrap();
        assert!(case.check(&device(true)).is_err());
        Case { scale: case.scale * TF32_SLACK, ..case.clone() }.check(&device(true)).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU with 5 GB"]
fn offsets_beyond_32_bits() {
    const EXTENTS: [usize; 2] = [4100, 1 << 20];
    let mut b = ProgramBuilder::default();
    let flags =
        View { buffer: b.temporary(DType::Bool, EXTENTS[0] << 20), offset: 0, strides: vec![1 << 20, 1] };
    let total = View { strides: vec![0, 0], ..b.dense(Role::Output, DType::I64, &[1]) };
    let fill = b.kernel(&EXTENTS, 1, |k| {
        let index = k.index(DType::I64, 0, &k.per_point());
        index.like(1i64 << 32).binary(anfora_core::Binary::Le, index).write(&flags, None);
    });
    let count = b.kernel(&EXTENTS, 1, |k| {
        k.load(&flags).cast(DType::I64).reduce(Reduction::Sum).write(&total, Some(Reduction::Sum));
    });
    let case = b.finish("wide", 0.0, vec![Step::Kernel(fill), Step::Kernel(count)]);
    assert_eq!(case.run(&open(Options::default())).unwrap().arguments[0].get(0), Scalar::Int(4 << 20));
}

/// NCCL refuses two ranks on one GPU. A rank alone still calls all its functions, in place.
#[test]
#[ignore = "needs a GPU"]
fn collectives_of_one_rank() {
    let (cuda, values) = (open(Options::default()), Tensor::new(&[3], &[1.5f32, -2.0, 7.0]).unwrap());
    let rendezvous =
        Rendezvous { rank: 0, ranks: 1, time_limit: Duration::from_secs(60), broadcast: &mut |_| Ok(()) };
    let (mut nccl, mut stored) =
        (cuda.connect(rendezvous).unwrap().unwrap(), cuda.store(values.clone()).unwrap());
    let Argument::Device(slice) = stored.argument(Role::State) else { panic!("it is on the host") };
    let bucket = DeviceBucket { dtype: DType::F32, address: slice.address(), len: 3 };
    let kinds = [AllReduce, ReduceScatter, AllGather, Broadcast];
    kinds.into_iter().for_each(|kind| nccl.start(kind, bucket).unwrap());
    kinds.into_iter().for_each(|_| nccl.wait().unwrap());
    assert_eq!(stored.to_tensor().unwrap(), values);
    assert!(nccl.wait().is_err());
}
