//! The measurements behind the defaults. They print tables of microseconds:
//! `cargo test -p anfora-cuda tests::speed -- --ignored --nocapture --test-threads 1`.

use std::time::Instant;

use anfora_conformance::attention::PlainCase;
use anfora_conformance::matmuls::MatmulCase;
use anfora_conformance::{Case, KernelBuilder, formulas};
use anfora_core::{DType, Reduction};
use anfora_program::{Device, Executable, Place, Role, Step};

use super::gpu::{hold, open, overlapping, tuned};
use super::protocol::Placed;
use super::{cases, forcing};
use crate::lower::{Matmuls, TILES, Tuning};
use crate::runtime::in_parallel;
use crate::{Options, Stream};

/// The median over `samples` of the time of `run`.
fn median(samples: usize, mut run: impl FnMut()) -> f64 {
    let mut times = Vec::from_iter((0..samples).map(|_| {
        let start = Instant::now();
        run();
        start.elapsed().as_secs_f64() * 1e6
    }));
    times.sort_by(f64::total_cmp);
    times[samples / 2]
}

/// The time that a case's steps add to a chain of dependent launches, on each of several devices.
fn in_a_chain(mut case: Case, devices: &[&dyn Device]) -> Vec<f64> {
    const ITERATIONS: [usize; 2] = [4, 36];
    for buffer in &mut case.program.buffers {
        if let Place::Argument(role @ Role::Input) = &mut buffer.place {
            *role = Role::Frozen;
        }
    }
    let repeated = ITERATIONS.map(|count| {
        let steps = vec![Step::Repeat {
            count,
            inductions: Vec::new(),
            body: case.program.steps.clone(),
            independent: false,
        }];
        anfora_program::Program { steps, ..case.program.clone() }
    });
    let load =
        |device: &&dyn Device| Ok([device.load(repeated[0].clone())?, device.load(repeated[1].clone())?]);
    let mut placed = Placed::new(devices[0], &case.arguments, 0);
    let mut time =
        |mut executable: Box<dyn Executable>| median(7, || executable.run(&mut placed.arguments()).unwrap());
    let loaded = in_parallel(devices, load).unwrap().into_iter();
    loaded.map(|[few, many]| (time(many) - time(few)) / (ITERATIONS[1] - ITERATIONS[0]) as f64).collect()
}

fn print_row(name: &str, times: &[f64]) {
    println!("{name:44}{}", times.iter().map(|time| format!(" {time:6.1}")).collect::<String>());
}

#[test]
#[ignore = "a benchmark"]
fn matmuls() {
    // The three matmuls of each linear layer, as rows, inputs and outputs.
    let layers = [
        [64, 784, 512],
        [64, 512, 256],
        [64, 256, 10],
        [768, 128, 384],
        [768, 128, 128],
        [768, 128, 512],
        [768, 128, 65],
        [512, 384, 384],
        [512, 384, 1536],
        [128, 576, 576],
        [128, 576, 1536],
        [128, 576, 8],
        [16, 128, 512],
        [512, 416, 256],
        [256, 32, 32],
        [8192, 288, 32],
    ];
    let linear = layers.into_iter().flat_map(|[rows, from, to]| {
        [([rows, to, from], [false, true]), ([rows, from, to], [false; 2]), ([to, from, rows], [true, false])]
            .map(|(mnk, [a, b])| (&[][..], mnk, [a, b, false]))
    });
    let attention = [
        (&[48][..], [64, 64, 32], [false, true, false]),
        (&[96], [64, 32, 64], [false; 3]),
        (&[18], [64; 3], [true, false, false]),
    ];
    let tiles = TILES.map(|(tile, _)| tile);
    let serial = |matmuls| Tuning {
        branches: false,
        merge: false,
        early_launch: false,
        row_loops: false,
        ..forcing(matmuls)
    };
    let (cuda, tf32) = (open(Options::default()), open(Options { tf32: true, ..Options::default() }));
    let mut devices = Vec::new();
    for choice in [Matmuls::Library, Matmuls::Fastest] {
        devices.extend([&cuda, &tf32].map(|cuda| tuned(cuda, serial(choice))));
    }
    devices.extend(tiles.map(|tile| tuned(&tf32, serial(Matmuls::Generated(tile)))));
    let devices: Vec<_> = devices.iter().map(|device| device as &dyn Device).collect();
    println!(
        "cuBLASLt and the default, without and with TF32, and then {:?}",
        tiles.map(|tile| (tile.block, tile.tf32))
    );
    for (batch, mnk, transposed) in linear.chain(attention) {
        let case = MatmulCase::new(DType::F32, batch, mnk, transposed).stored();
        print_row(&format!("{batch:?} {mnk:?} {:?}", &transposed[..2]), &in_a_chain(case, &devices));
    }
}

#[test]
#[ignore = "a benchmark"]
fn attention() {
    let cuda = open(Options::default());
    let mut devices = [(); 3].map(|()| tuned(&cuda, Tuning::default()));
    devices[0].limits.cudnn_attends = [false; 2];
    devices[1].limits.cudnn_attends[1] = false;
    println!("Both passes: generated, the forward one by cuDNN, and both by cuDNN, as far as it takes them");
    for (length, width) in [(2048, 64), (2048, 128), (8192, 64), (8192, 128), (8192, 256)] {
        for causal in [true, false] {
            let case = PlainCase { group: 8, ..PlainCase::new(DType::BF16, [length; 2], [width; 2], causal) };
            let times =
                in_a_chain(case.with_backward().build(), &devices.each_ref().map(|it| it as &dyn Device));
            print_row(&format!("32 heads of {length} by {width}, causal: {causal}"), &times);
        }
    }
}

#[test]
#[ignore = "a benchmark"]
fn kernels() {
    type Formula = fn(&KernelBuilder);
    let formulas: [(&str, Formula, &[[usize; 2]]); 8] = [
        ("adamw", |k| formulas::adamw(k, k.floats()), &[[1, 128], [512, 128], [30522, 384]]),
        ("bias and gelu", |k| formulas::bias_gelu(k, k.floats()), &[[768, 512]]),
        ("softmax", formulas::softmax, &[[3072, 64], [128, 49152], [1, 1 << 22]]),
        ("layer norm", formulas::layer_norm, &[[768, 128], [512, 384], [8192, 1024]]),
        ("layer norm backward", formulas::layer_norm_backward, &[[768, 128], [512, 384], [8192, 1024]]),
        ("cross-entropy", formulas::cross_entropy, &[[64, 10], [768, 65]]),
        ("column sum", cases::column_sum, &[[64, 512], [768, 128], [512, 1536], [32768, 16], [8192, 1024]]),
        ("sum", |k| k.floats().reduce(Reduction::Sum).store(&[0, 0]), &[[1, 1 << 24]]),
    ];
    let kernels = formulas.into_iter().flat_map(|(name, formula, shapes)| {
        shapes.iter().map(move |extents| Case::of_kernel(name, 0.0, extents, 1, formula))
    });
    let scatters =
        [[768, 128, 65], [512, 384, 30522], [512, 384, 1], [13312, 16, 200_000], [13312, 1, 200_000]];
    let cuda = open(Options::default());
    let [early, late] = [true, false].map(|early_launch| {
        tuned(
            &cuda,
            Tuning { branches: false, merge: false, early_launch, row_loops: false, ..Tuning::default() },
        )
    });
    println!("with and without early launch");
    for case in
        kernels.chain(scatters.map(|[count, inner, extent]| cases::scatter(DType::F32, count, inner, extent)))
    {
        print_row(&case.name.clone(), &in_a_chain(case, &[&early, &late]));
    }
}

#[test]
#[ignore = "a benchmark"]
fn steps() {
    let deep: Vec<_> = [128, 512].repeat(8).into_iter().chain([65]).collect();
    for (batch, widths) in [(1, &[1, 1][..]), (64, &[784, 512, 256, 10]), (256, &[32; 24]), (768, &deep)] {
        let (case, cuda) = (cases::training_step(batch, widths), open(Options::default()));
        let (mut held, mut placed) = (hold(&cuda, &case), Placed::new(&cuda, &case.arguments, 0));
        let start = Instant::now();
        let mut executable = cuda.load(case.program.clone()).unwrap();
        executable.run(&mut placed.arguments()).unwrap();
        println!(
            "{}: {} steps, first run after {:.2?}",
            case.name,
            case.program.steps.len(),
            start.elapsed()
        );
        println!("inputs on the host, on the device, and on the device with overlap");
        for bits in 0..8 {
            let [branches, early_launch, merge] = [4, 2, 1].map(|bit| bits & bit != 0);
            let device = tuned(&cuda, Tuning { branches, early_launch, merge, ..Tuning::default() });
            let mut executable = device.load(case.program.clone()).unwrap();
            let from_host = median(200, || {
                executable.run(&mut held.iter_mut().map(|(storage, role)| storage.argument(*role))).unwrap();
            });
            let [overlapped, waiting] = [overlapping(), Stream::default()].map(|stream| {
                cuda.set_stream(stream).unwrap();
                median(200, || executable.run(&mut placed.arguments()).unwrap())
            });
            print_row(
                &format!("branches {branches}, early {early_launch}, merge {merge}"),
                &[from_host, waiting, overlapped],
            );
        }
        executable.profile(&mut placed.arguments()).unwrap();
        println!("{:.1?}", &executable.profile(&mut placed.arguments()).unwrap()[..7]);
    }
}
