//! What the CPU keeps from a forward pass for the backward pass.

use anfora_ir::{DType, Module, text};
use anfora_program::Step;

use crate::claims::temporaries;
use crate::operators::with_gradients;
use crate::support::{Planned, Random, check_planned, options};

fn planned(module: &Module, disabled: &[&str]) -> Planned {
    let mut compiler = options(&[disabled, &["blocks", "in_place"]].concat()).compiler().unwrap();
    compiler.plan.rematerialise_from.iter_mut().for_each(|points| *points = 2);
    check_planned(module, &Random(1).inputs(module), &compiler).unwrap()
}

fn differentiated(source: &str, dtype: DType) -> Module {
    with_gradients(&text::parse("case", source).unwrap(), dtype)
}

#[test]
fn a_written_out_activation_is_computed_again_with_the_same_bits() {
    for dtype in [DType::BF16, DType::F32] {
        let source = format!(
            "fn main(x: {dtype}[64, 8], w: {dtype}[32, 8], v: {dtype}[32, 8]) {{
               h = linear(x * 0.3, w);
               g = h * h * 0.7 + h;
               sin((g * 0.5 * (sigmoid(g * h - 0.1) + 1)) @ v * 0.05)
             }}"
        );
        let module = differentiated(&source, dtype);
        let [repeated, stored] = [&[][..], &["rematerialise"]].map(|disabled| planned(&module, disabled));
        assert!(repeated.program.arena_bytes < stored.program.arena_bytes, "{}", repeated.program);
        assert!(temporaries(&repeated, 64 * 32).iter().all(|&it| it == dtype), "{}", repeated.program);
        assert_eq!(repeated.outputs, stored.outputs);
    }
}

#[test]
fn a_copy_fuses_a_product_into_its_sum_only_where_the_original_does() {
    // Any other rounding would leave the differences far from zero.
    let source = "fn main(x: f32[32, 32]) {
                    shared = x * 1.1;
                    apart = (shared + 0.3) * 1e9;
                    fused = (x * 1.3 + 0.7) * 1e9;
                    (apart @ diagonal() - apart + x, fused @ diagonal() - fused + x, shared @ x)
                  }
                  fn diagonal() { i = iota(size=32, dtype=i32); cast(eq(reshape(i, shape=[32, 1]), i), to=f32) }";
    planned(&text::parse("case", source).unwrap(), &[]);
}

#[test]
fn attention_reads_slices_of_half_floats_and_its_output_as_they_are() {
    let source = "fn main(x: bf16[40, 8], w: bf16[8, 24]) {
                    h = x @ w * 0.3;
                    y = attention(slice(h, axis=1, size=8), slice(h, axis=1, start=8, size=8), slice(h, axis=1, start=16, size=8));
                    sin(y @ w * 0.1)
                  }";
    let Planned { program, .. } = planned(&differentiated(source, DType::BF16), &[]);
    let inputs = program.steps.iter().flat_map(|step| match step {
        Step::Attention(it) => it.multiplied().map(|view| program.buffer(view.buffer).dtype).collect(),
        _ => Vec::new(),
    });
    assert_eq!(inputs.collect::<Vec<_>>(), [DType::BF16; 3 + 5], "{program}");
}

#[test]
fn logits_in_half_floats_are_never_stored_wide() {
    let source = "fn main(x: bf16[16, 8], w: bf16[8, 100], labels: i64[16]) {
                    cast(cross_entropy(cast(x @ w, to=f32), labels), to=bf16)
                  }";
    let planned = planned(&text::parse("case", source).unwrap(), &[]);
    assert_eq!(temporaries(&planned, 16 * 100), [DType::BF16], "{}", planned.program);
}

#[test]
fn nothing_is_computed_again_from_a_matmuls_sums_or_from_overwritten_state() {
    for first in ["h = x @ x + bias;", "h = mean * 0.9 + x; assign(mean, h);"] {
        let source = format!(
            "frozen mean: f32[32, 32] = 0.5;
             fn main(x: f32[32, 32], bias: f32[32]) {{ {first} (tanh(h) @ x @ x) * h * x }}"
        );
        let module = text::parse("case", &source).unwrap();
        let [repeated, stored] = [&[][..], &["rematerialise"]].map(|disabled| planned(&module, disabled));
        assert_eq!(repeated.program.to_string(), stored.program.to_string());
    }
}
