//! Times every stage on training steps of growing size: `cargo bench -p anfora-passes`.
//!
//! The step is a deep stack of blocks with LayerNorm, attention and GELU written out, its gradients
//! and Momentum, so that each stage has work in proportion to the nodes.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anfora_ir::{Builder, DType, Dim, Initializer, Module, TensorType, Type, Val, WeightData, ops};
use anfora_passes::{Options, Pipeline};

const TARGET_NODES: usize = 100_000;
const TARGET_TIME: Duration = Duration::from_secs(1);

/// Growth counts as linear if a node costs at most this much more in the largest step than in the smallest.
const MAX_COST_RATIO: f64 = 2.0;

fn loss<'g>(mut x: Val<'g>, weights: &[Val<'g>]) -> Val<'g> {
    for block in weights.chunks(3) {
        let centred = x - x.mean([-1], true);
        let h = centred / (centred.pow(2).mean([-1], true) + 1e-5).sqrt() * block[0] + block[1];
        let h = (h.matmul(h.t()) / 4).softmax(-1).matmul(h).matmul(block[2].t());
        x = x + h * ((h / std::f64::consts::SQRT_2).erf() + 1) * 0.5 * 1;
    }
    x.square().mean_all()
}

/// The gradients are written out, as in an exported step, or else asked for with `grad`.
fn step(blocks: usize, is_written_out: bool) -> Module {
    let b = Builder::default();
    let weight = |name: String, shape: &[usize]| {
        let (ty, initial) = (TensorType::new(DType::F32, shape), Initializer::Fill(0.into()));
        b.weight(b.add_weight(WeightData { name, ty, trainable: true, initial }))
    };
    let ty = Type::tensor(DType::F32, [Dim::from("rows"), 16.into()]);
    b.main(&[("x", ty.clone())], |inputs| {
        let weights: Vec<_> =
            (0..3 * blocks).map(|at| weight(format!("w{at}"), &[16, 16][..1 + at % 3 / 2])).collect();
        let gradients = if is_written_out {
            let loads: Vec<_> = weights.iter().map(|weight| weight.loaded()).collect();
            let loss = loss(inputs[0], &weights);
            b.gradients(loss, loss.full_like(1), &loads).into_iter().flatten().collect()
        } else {
            b.lambda("loss", &[ty], |x| loss(x[0], &weights))
                .grad(ops::Grad::default(), &weights)
                .call(inputs)
                .items()
        };
        for (at, (var, gradient)) in weights.into_iter().zip(gradients).enumerate() {
            let accum = weight(format!("moment{at}"), &var.tensor_type().sizes().unwrap());
            let op = ops::ApplyMomentum { nesterov: false, unified: false };
            b.apply(op, &[var, accum, b.literal(0.1), gradient, b.literal(0.9)]);
        }
        b.tuple(&[])
    });
    b.finish().unwrap().compact()
}

/// The least time of three runs, and each pass's part in it.
fn time(module: &Module) -> (Duration, Vec<(&'static str, Duration)>) {
    let (options, pipeline) =
        (Options { verify: false, ..Options::default() }, Pipeline::stages("specialise", "fuse").unwrap());
    let run = |_| {
        let (copy, mut passes, start) = (module.clone(), Vec::new(), Instant::now());
        let result = pipeline.observe(copy, &options, &mut |step| passes.push((step.pass.name, step.time)));
        let time = start.elapsed();
        result.unwrap();
        (time, passes)
    };
    (0..3).map(run).min().unwrap()
}

fn main() -> ExitCode {
    let per_block = step(2, true).node_count() - step(1, true).node_count();
    let (blocks, mut holds) = (TARGET_NODES.div_ceil(per_block), true);
    for (is_written_out, title) in [(true, "gradients written out"), (false, "the same step, from `grad`")] {
        println!("{title}");
        let costs = [blocks / 4, blocks / 2, blocks].map(|size| {
            let (nodes, (time, passes)) = (size * per_block, time(&step(size, is_written_out)));
            println!("{nodes:8} nodes {time:9.1?} {:7.1?} a node", time / nodes as u32);
            if size == blocks {
                holds &= time < TARGET_TIME;
                passes.iter().for_each(|(name, time)| println!("{name:>36} {time:9.1?}"));
            }
            time / nodes as u32
        });
        holds &= costs[2].div_duration_f64(costs[0]) <= MAX_COST_RATIO;
    }
    println!("{TARGET_NODES} nodes in under {TARGET_TIME:?}, with linear growth: {holds}");
    if holds { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
