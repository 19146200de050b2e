//! Kernels without a rival, and fixed costs.

use anfora_conformance::{Case, KernelBuilder, ProgramBuilder, formulas};
use anfora_core::DType::F32;
use anfora_core::Reduction::Sum;
use anfora_cpu::{Cpu, Options};
use anfora_program::{Device, Step};

use crate::race::{Race, runner};

type KernelFormula = fn(&KernelBuilder);

const KERNELS: [(&str, [usize; 2], KernelFormula); 15] = [
    ("softmax", [6144, 64], formulas::softmax),
    ("softmax", [20_000, 10], formulas::softmax),
    ("softmax", [50_000, 3], formulas::softmax),
    ("LayerNorm", [512, 384], formulas::layer_norm),
    ("LayerNorm backward", [512, 384], formulas::layer_norm_backward),
    ("cross-entropy", [768, 65], formulas::cross_entropy),
    ("cross-entropy", [128, 49152], formulas::cross_entropy),
    ("dropout", [512, 384], formulas::dropout),
    ("bias and GELU", [512, 1536], |k| formulas::bias_gelu(k, k.floats())),
    ("AdamW", [1, 4_000_000], |k| formulas::adamw(k, k.floats())),
    ("copy", [512, 1536], |k| k.floats().output()),
    ("transpose", [512, 1536], |k| k.input(F32, &[1, 512]).output()),
    ("column sums", [512, 1536], |k| k.floats().accumulate(Sum, &[0, 1])),
    ("column sums", [32768, 16], |k| k.floats().accumulate(Sum, &[0, 1])),
    ("sum of squares", [1, 1_000_000], |k| {
        let x = k.floats();
        (x * x).reduce(Sum).accumulate(Sum, &[0, 0]);
    }),
];

pub fn table(race: &Race) {
    println!("\n| kernel | compiled, µs | ns a point | interpreted, µs |\n|---|---|---|---|");
    for (name, extents, body) in KERNELS {
        let case = Case::of_kernel(name, 100.0, &extents, 1, body);
        let runners = [true, false].map(|jit| runner(&case, Options { jit, ..race.options }));
        let [compiled, interpreted] = race.rivals(&case, runners).map(|seconds| seconds * 1e6);
        let each = compiled * 1e3 / (extents[0] * extents[1]) as f64;
        println!("| {} | {compiled:.0} | {each:.2} | {interpreted:.0} |", case.name);
    }
}

pub fn overheads(race: &Race) {
    println!("\n| what | µs |\n|---|---|");
    let mut builder = ProgramBuilder::default();
    let kernels = KERNELS.map(|(_, _, body)| Step::Kernel(builder.kernel(&[512, 384], 1, body)));
    let case = builder.finish("load", 0.0, kernels.into_iter().cycle().take(500).collect());
    let [load] =
        race.time(|_| drop(Cpu::new(race.options).load(case.program.clone()).expect("a valid program")));
    println!("| loading 500 kernels | {:.0} |", load * 1e6);

    let small: [(&str, [usize; 2], KernelFormula); 3] = [
        ("add", [1, 8], |k| (k.floats() + k.floats()).output()),
        ("softmax", [16, 64], formulas::softmax),
        ("bias and GELU", [16, 512], |k| formulas::bias_gelu(k, k.floats())),
    ];
    for (name, extents, body) in small {
        let mut case = Case::of_kernel(name, 1.0, &extents, 1, body);
        let body = std::mem::take(&mut case.program.steps);
        case.program.steps =
            vec![Step::Repeat { count: 200, inductions: Vec::new(), body, independent: false }];
        let [time] = race.rivals(&case, [runner(&case, race.options)]);
        println!("| an iteration of {} | {:.2} |", case.name, time * 1e6 / 200.0);
    }
}
