//! Matmuls.

use anfora_conformance::formulas;
use anfora_conformance::matmuls::MatmulCase;
use anfora_core::DType::F32;
use anfora_core::{Tensor, strided_offsets};
use gemm::Parallelism;

use crate::race::{Race, Runner, runner};

/// Whether `a` and `b` are stored by columns: NN, NT and TN.
const LAYOUTS: [[bool; 3]; 3] = [[false; 3], [false, true, false], [true, false, false]];

fn gemm_crate(shape: &MatmulCase, threads: usize) -> Runner<'_> {
    let ([m, n, k], rank) = (shape.mnk, shape.batch.len());
    let starts =
        shape.strides.each_ref().map(|strides| strided_offsets(&shape.batch, strides, 0).collect::<Vec<_>>());
    let [a, b, c] = shape.strides.each_ref().map(|strides| (strides[rank + 1], strides[rank]));
    let parallelism = if threads == 1 { Parallelism::None } else { Parallelism::Rayon(threads) };
    Box::new(move |tensors: &mut [Tensor]| {
        let [left, right] = [0, 1].map(|at| tensors[at].bytes().as_ptr().cast::<f32>());
        let result = tensors[2].bytes_mut().as_mut_ptr().cast::<f32>();
        for ((&i, &j), &at) in starts[0].iter().zip(&starts[1]).zip(&starts[2]) {
            // SAFETY: the tensors were made for these extents and strides.
            unsafe {
                let (left, right, result) = (left.offset(i), right.offset(j), result.offset(at));
                #[rustfmt::skip]
                gemm::gemm(
                    m, n, k, result, c.0, c.1, false, left, a.0, a.1, right, b.0, b.1,
                    0.0, 1.0, false, false, false, parallelism,
                );
            }
        }
    })
}

fn gigaflops(shape: &MatmulCase, seconds: f64) -> f64 {
    2e-9 * shape.batch.iter().chain(&shape.mnk).product::<usize>() as f64 / seconds
}

fn against_gemm_crate(race: &Race, sizes: &[(usize, [usize; 3])]) {
    println!("\n| batch x m,n,k | GFLOP/s, NN / NT / TN | `gemm` crate | ratio |\n|---|---|---|---|");
    let mut ratios = Vec::new();
    for &(batch, mnk) in sizes {
        let cells = LAYOUTS.map(|layout| {
            let shape = MatmulCase::new(F32, &[batch], mnk, layout);
            let (case, threads) = (shape.stored(), race.options.threads.unwrap_or(1));
            let times = race.rivals(&case, [runner(&case, race.options), gemm_crate(&shape, threads)]);
            ratios.push(times[1] / times[0]);
            [gigaflops(&shape, times[0]), gigaflops(&shape, times[1]), times[1] / times[0]]
        });
        let column =
            |at: usize, digits: usize| cells.map(|cell| format!("{:.digits$}", cell[at])).join(" / ");
        let [m, n, k] = mnk;
        println!("| {batch} x {m},{n},{k} | {} | {} | {} |", column(0, 0), column(1, 0), column(2, 2));
    }
    let mean = ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64;
    println!("| geometric mean | | | {:.2} |", mean.exp());
}

pub fn large(race: &Race) {
    let sizes = [
        [64, 512, 784],
        [768, 384, 128],
        [768, 512, 128],
        [128, 512, 768],
        [512, 1536, 384],
        [384, 1536, 512],
        [64, 64, 32],
        [1024, 1024, 1024],
    ];
    against_gemm_crate(race, &sizes.map(|mnk| (1, mnk)));
}

pub fn skinny(race: &Race) {
    let sizes = [
        (96, [64, 64, 32]),
        (96, [64, 32, 64]),
        (1, [1, 1024, 1024]),
        (1, [16, 512, 128]),
        (1, [16, 128, 512]),
        (1, [512, 1, 128]),
        (1, [512, 2, 384]),
        (1, [128, 8, 576]),
        (1, [64, 10, 256]),
        (1, [512, 128, 1]),
        (1, [1024, 32, 2]),
        (1, [128, 576, 8]),
        (1, [16, 144, 32768]),
        (1, [32768, 16, 144]),
        (1, [128, 49152, 576]),
        (1, [128, 576, 49152]),
    ];
    against_gemm_crate(race, &sizes);
}

pub fn epilogues(race: &Race) {
    println!("\n| m,n,k | epilogue | stored, µs | with the epilogue, µs |\n|---|---|---|---|");
    for (mnk, layout, name) in [
        ([512, 1536, 384], LAYOUTS[1], "bias and GELU"),
        ([16, 512, 128], LAYOUTS[1], "bias and GELU"),
        ([1536, 384, 512], LAYOUTS[2], "AdamW"),
        ([512, 784, 64], LAYOUTS[2], "AdamW"),
        ([4096, 2048, 128], LAYOUTS[2], "AdamW"),
    ] {
        let shape = MatmulCase::new(F32, &[], mnk, layout);
        let fused =
            shape.with_epilogue(name, if name == "AdamW" { formulas::adamw } else { formulas::bias_gelu });
        let mut cases = [shape.stored(), fused].map(|case| (runner(&case, race.options), case.arguments));
        let [plain, fused] = race.time(|at| cases[at].0(&mut cases[at].1)).map(|seconds| seconds * 1e6);
        println!("| {},{},{} | {name} | {plain:.0} | {fused:.0} |", mnk[0], mnk[1], mnk[2]);
    }
}
