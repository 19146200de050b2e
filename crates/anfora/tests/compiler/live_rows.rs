//! Skipping a row changes no result, not even one that is NaN.

use std::sync::Arc;

use anfora::Tensor;
use anfora::engine::gradient_module;
use anfora_cpu::{Bf16Unit, Cpu, Vectors};
use anfora_ir::{DType, Module, text};
use anfora_program::{Matmul, Step};

use crate::blocks::{compiler, gradients};
use crate::operators::with_gradients;
use crate::support::{Planned, Random, check_planned, in_tiny_blocks, options};

const BODIES: [&str; 13] = [
    "h * cast(live, to=f32)",
    "select(live, h @ v, 0)",
    "select(live, concat(h, h * h, axis=2) @ concat(v, v, axis=0), 0)",
    "cast(live, to=f32) / (h * h + 2)",
    "select(live, layer_norm(h, sum(v, axes=[0]), sum(v, axes=[1]))[0], 0)",
    "softmax(silu(h) @ v) * cast(live, to=f32)",
    "select(live, attention(h, h, h @ v, transpose(live, axes=[0, 2, 1])), 0)",
    "select(live, attention(h, h, h, select(transpose(live, axes=[0, 2, 1]), f32{0}, -1e30)), 0)",
    "select(live, attention(h, h, h @ v, causal=true), 0)",
    "g = attention(h, h, h, causal=true) @ v / 8; select(live, attention(g, g, g, causal=true), 0)",
    "bias = select(transpose(live, axes=[0, 2, 1]), sum(x, axes=[0, 2]) / 8, -1e30);
     select(live, attention(h, h, h @ v, bias), 0)",
    "gather(reshape(h @ v, shape=[120, 24]), i64[3]{5, 47, 5})",
    "slice(h @ v, axis=1, start=3, size=2)",
];

fn case(h: &str, body: &str) -> (Module, Vec<Tensor>) {
    gradients(&format!(
        "fn main(x: f32[3, 40, 24], w: f32[24, 24], v: f32[24, 24], live: bool[3, 40, 1]) {{
           y = x @ w;
           h = {h};
           {body}
         }}"
    ))
}

fn checked(module: &Module, inputs: &[Tensor], name: &str) -> Planned {
    // Slices would otherwise move up by themselves.
    check_planned(module, inputs, &in_tiny_blocks(compiler(&["push_slices", "blocks"], 2)))
        .unwrap_or_else(|why| panic!("{name}: {why}"))
}

fn skipping(steps: &[Step]) -> usize {
    let own = |step: &Step| usize::from(matches!(step, Step::Matmul(Matmul { ragged: Some(_), .. })));
    steps.iter().map(|step| own(step) + step.blocks().into_iter().map(skipping).sum::<usize>()).sum()
}

/// The inputs, with this value in the first element of each dead row of `x`, and long runs of such rows.
fn with_dead_rows_of(value: f32, mut inputs: Vec<Tensor>) -> Vec<Tensor> {
    let is_live = |row: usize| row % 40 < 7;
    let element = |at: usize| {
        if at.is_multiple_of(24) && !is_live(at / 24) { f64::from(value).into() } else { inputs[0].get(at) }
    };
    inputs[0] = Tensor::from_fn(inputs[0].dtype(), inputs[0].shape(), element).unwrap();
    inputs[3] = Tensor::from_fn(inputs[3].dtype(), inputs[3].shape(), |row| is_live(row).into()).unwrap();
    inputs
}

#[test]
fn rows_that_reach_no_result_are_skipped() {
    for body in BODIES {
        let (module, inputs) = case("y / sqrt(sum(y * y, axes=[2], keep=true) + 1e-3)", body);
        let count = skipping(&checked(&module, &with_dead_rows_of(0.5, inputs), body).program.steps);
        assert!(count >= 3, "{body}: {count} matmuls skip rows");
    }
}

#[test]
fn a_nan_in_a_dead_row_of_an_input_reaches_what_it_would_have() {
    for body in BODIES {
        let (module, inputs) = case("tanh(y)", body);
        let outputs = checked(&module, &with_dead_rows_of(f32::NAN, inputs), body).outputs;
        assert!(outputs[0][2].scalars().any(|x| x.as_f64().is_nan()), "{body}");
    }
}

/// A formula that grew with each layer would be given up after eight.
#[test]
fn a_deep_causal_model_skips_the_rows_after_its_last_label_in_every_layer() {
    let layer = "h = h + attention(h @ w / 8, h, tanh(h @ v), causal=true);";
    let (module, inputs) = case("tanh(y)", &format!("{} select(live, h, 0) / 8", layer.repeat(12)));
    let steps = checked(&module, &with_dead_rows_of(0.5, inputs), "deep").program.steps;
    assert!(skipping(&steps) >= 12 * 6, "{} matmuls skip rows", skipping(&steps));
}

#[test]
fn a_backward_pass_that_is_apart_finds_the_dead_rows_of_its_seed() {
    let source = "fn main(x: f32[3, 40, 24], w: f32[24, 24], v: f32[24, 24]) { tanh(x @ w / 4) @ v }";
    let compiler = in_tiny_blocks(compiler(&["blocks"], 2));
    let module =
        gradient_module(text::parse("case.anf", source).unwrap(), &[0], &[0, 1, 2], &compiler).unwrap();
    for (in_x, in_seed) in [(0.5, 0.0), (f64::NAN, 0.0), (0.5, f64::NAN), (0.5, 1e-3)] {
        let mut inputs = Random(2).inputs(&module);
        for (at, value, rest) in [(0, in_x, 0.5), (3, in_seed, 0.0)] {
            let element = |position: usize| match position / 24 % 40 {
                0..7 => inputs[at].get(position),
                _ => if position == 24 * 20 + 5 { value } else { rest }.into(),
            };
            inputs[at] = Tensor::from_fn(DType::F32, &[3, 40, 24], element).unwrap();
        }
        assert_eq!(skipping(&check_planned(&module, &inputs, &compiler).unwrap().program.steps), 5);
    }
}

#[test]
fn rows_are_hidden_in_a_mask_of_half_floats() {
    let source = "fn main(x: bf16[3, 40, 24], w: bf16[24, 24], mask: bf16[3, 1, 40], live: bool[3, 40, 1]) {
           h = x @ w / 4;
           select(live, attention(h, h, h, mask) @ w / 4, 0) / 16
         }";
    let module = with_gradients(&text::parse("case.anf", source).unwrap(), DType::BF16);
    let inputs = Random(1).inputs(&module);
    let cpu = Cpu::new(anfora_cpu::Options { vectors: Vectors::Portable, ..Default::default() });
    let cpu = cpu.with_bf16_unit(Bf16Unit::ModelOfAvx512).unwrap();
    let compiler = in_tiny_blocks(options(&["blocks"]).compiler_on(Arc::new(cpu)).unwrap());
    assert!(skipping(&check_planned(&module, &inputs, &compiler).unwrap().program.steps) > 0);
}

/// The first makes NaN of a skipped row's zeros, and the others of what the row really holds.
#[test]
fn what_may_be_nan_is_computed_in_every_row() {
    for h in ["y / sqrt(sum(y * y, axes=[2], keep=true))", "log(y + 20)", "sqrt(y + 20)"] {
        for body in BODIES {
            let (module, inputs) = case(&format!("{h} / 8"), body);
            checked(&module, &with_dead_rows_of(100.0, inputs), &format!("{h}, {body}"));
        }
    }
}
