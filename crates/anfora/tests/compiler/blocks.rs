//! What the planner does to large steps: blocks, Winograd's convolution and recomputation.

use anfora::Tensor;
use anfora::engine::Compiler;
use anfora_ir::{DType, Module, text};
use anfora_program::Step;

use crate::operators::with_gradients;
use crate::support::{Planned, Random, check_planned, in_tiny_blocks, options};

pub fn gradients(source: &str) -> (Module, Vec<Tensor>) {
    let module = with_gradients(&text::parse("case.anf", source).unwrap(), DType::F32);
    let inputs = Random(1).inputs(&module);
    (module, inputs)
}

pub fn compiler(disable: &[&str], threads: usize) -> Compiler {
    let mut options = options(disable);
    options.threads = Some(threads);
    for_usual_cache(options.compiler().unwrap())
}

/// The cases are sized for a second-level cache of 512 KiB, whatever this processor has.
fn for_usual_cache(mut compiler: Compiler) -> Compiler {
    compiler.passes.target.caches.private = 512 << 10;
    let usual = anfora_plan::Options::of(&compiler.passes.target);
    compiler.plan.blocks = compiler.plan.blocks.and(usual.blocks);
    compiler.plan.shared_copy_bytes = usual.shared_copy_bytes;
    compiler
}

/// The largest temporary, in elements.
fn largest(planned: &Planned) -> usize {
    let temporaries =
        planned.program.buffers.iter().filter(|b| matches!(b.place, anfora_program::Place::Arena(_)));
    temporaries.map(|buffer| buffer.len).max().unwrap()
}

fn has_loop(steps: &[Step], wanted: bool) -> bool {
    steps.iter().any(|step| {
        matches!(step, Step::Repeat { independent, .. } if *independent == wanted)
            || step.blocks().into_iter().any(|block| has_loop(block, wanted))
    })
}

#[test]
fn attention_that_is_not_claimed_never_holds_all_its_scores() {
    let (module, inputs) = gradients(
        "fn main(q: f32[2, 2, 256, 8], k: f32[2, 2, 256, 8], v: f32[2, 2, 256, 8]) {
           attention(sin(q), sin(k), v, causal=true)
         }",
    );
    // The mask is the size of one head's scores.
    let blocked = check_planned(&module, &inputs, &compiler(&["claims"], 2)).unwrap();
    assert!(largest(&blocked) <= 256 * 256, "{}", blocked.program);
    assert_eq!(blocked.outputs, Planned::new(&module, &inputs, &compiler(&["claims"], 5)).unwrap().outputs);
    let whole = Planned::new(&module, &inputs, &compiler(&["blocks", "skip_masked_blocks"], 2)).unwrap();
    assert_eq!(largest(&whole), 4 * 256 * 256);
}

#[test]
fn bands_of_attention_keep_its_masks_and_its_dropout() {
    let cases = [
        ([389, 5], "true", "ratio=0.3"),
        ([2053, 9], "row", "causal=true"),
        ([259, 270], "column > 0", "causal=true, ratio=0.3"),
        ([259, 131], "row * column", "causal=true, ratio=0.3"),
        ([389, 5], "row * column", "ratio=0.3"),
    ];
    for ([queries, keys], mask, settings) in cases {
        let (module, inputs) = gradients(&format!(
            "fn main(q: f32[2, 2, {queries}, 2], k: f32[2, {keys}, 2], row: f32[{keys}], column: f32[{queries}, 1], key: i64) {{
               fused_attention(q, k, sin(k), stop_gradient({mask}), key, {settings})[0]
             }}"
        ));
        // With so small a cache, a band is a loop.
        for cache in [8, 1 << 20] {
            let mut compiler = compiler(&["claims", "blocks"], 2);
            compiler.passes.target.caches.private = cache;
            let planned = check_planned(&module, &inputs, &compiler).unwrap();
            let is_cut = largest(&planned) < 4 * queries * keys;
            assert_eq!(is_cut, cache == 8 || settings.contains("causal"), "{}", planned.program);
            assert_eq!(has_loop(&planned.program.steps, false), cache == 8);
        }
    }
}

#[test]
fn a_huge_causal_mask_is_not_stored() {
    let (module, inputs) = gradients(
        "fn main(q: f32[4, 32, 2], k: f32[4, 32, 2], v: f32[4, 32, 2]) { attention(sin(q), k, v, causal=true) }",
    );
    let largest_with = |huge_mask: usize| {
        let mut compiler = in_tiny_blocks(compiler(&["claims"], 2));
        compiler.plan.huge_mask = huge_mask;
        largest(&check_planned(&module, &inputs, &compiler).unwrap())
    };
    assert!(largest_with(32 * 32) < 32 * 32 && largest_with(usize::MAX) == 32 * 32);
}

#[test]
fn blocks_keep_positions_biases_and_dropout_masks() {
    let (module, inputs) = gradients(
        "fn main(q: f32[3, 2, 8, 4], k: f32[3, 2, 12, 4], v: f32[3, 2, 12, 4], bias: f32[2, 8, 12], key: i64) {
           scores = q @ transpose(k, axes=[0, 1, 3, 2]) + bias;
           (dropout(softmax(scores), key, ratio=0.3) @ v, attention(v, k, k, causal=true))
         }",
    );
    let planned = check_planned(&module, &inputs, &in_tiny_blocks(compiler(&["claims"], 3))).unwrap();
    assert!(has_loop(&planned.program.steps, true), "{}", planned.program);
}

#[test]
fn logits_are_computed_a_chunk_at_a_time() {
    let (module, inputs) = gradients(
        "fn main(x: f32[96, 4], w: f32[50, 4], bias: f32[50], labels: i64[96]) {
           sum(cross_entropy(linear(x, w, bias), labels, ignore=1), axes=[0])
         }",
    );
    let mut compiler = compiler(&[], 2);
    let sizes = compiler.plan.blocks.as_mut().unwrap();
    (sizes.cached_bytes, sizes.least_bytes, sizes.most_bytes, sizes.huge_bytes) = (64, 4, 1024, 4096);
    let planned = check_planned(&module, &inputs, &compiler).unwrap();
    assert!(has_loop(&planned.program.steps, false) && largest(&planned) <= 32 * 50, "{}", planned.program);
}

fn recurrence(next: &str) -> (Module, Vec<Tensor>) {
    gradients(&format!(
        "fn main(h: f32[32, 8], xs: f32[5, 32, 8], w: f32[8, 8]) {{
           step = fn(h: f32[32, 8], x: f32[32, 8]) {{ y = tanh(linear(h, w) + x); ({next}, y * h) }};
           scan(step, h, xs, carried=1)
         }}"
    ))
}

fn banded_loops(steps: &[Step]) -> usize {
    steps
        .iter()
        .filter(|step| matches!(step, Step::Repeat { independent: true, body, .. } if has_loop(body, false)))
        .count()
}

#[test]
fn a_recurrence_runs_in_bands_with_its_weights_transposed_once() {
    for next in ["y", "softmax(y) + h", "y * reshape(iota(size=32, dtype=f32), shape=[32, 1]) / 32"] {
        let (module, inputs) = recurrence(next);
        let planned = check_planned(&module, &inputs, &compiler(&[], 2)).unwrap();
        // The backward loop sums the weights' gradient over the rows.
        assert_eq!(banded_loops(&planned.program.steps), 1, "{}", planned.program);
        assert!(
            !planned
                .program
                .to_string()
                .lines()
                .any(|line| line.contains("x 16x8x8") && line.contains("[1, 8]"))
        );
        for threads in [1, 5] {
            assert_eq!(
                planned.outputs,
                Planned::new(&module, &inputs, &compiler(&[], threads)).unwrap().outputs
            );
        }
        check_planned(&module, &inputs, &in_tiny_blocks(compiler(&[], 3))).unwrap();
    }
}

#[test]
fn a_recurrence_whose_rows_meet_is_left_whole() {
    let turned = "concat(slice(y, axis=0, start=1, size=31), slice(y, axis=0, start=0, size=1), axis=0)";
    for next in [
        "y - mean(y, axes=[0], keep=true)",
        "softmax(y, axis=0)",
        "(y @ transpose(h, axes=[1, 0])) @ x * 0.1",
        turned,
    ] {
        let (module, inputs) = recurrence(next);
        let planned = check_planned(&module, &inputs, &compiler(&[], 2)).unwrap();
        assert_eq!(banded_loops(&planned.program.steps), 0, "{}", planned.program);
    }
}

#[test]
fn narrow_layers_keep_their_rows_on_one_thread_until_rows_meet() {
    let layers = "x = tanh(linear(x, w, bias));".repeat(5);
    for between in ["", "x = x - mean(x, axes=[0], keep=true);"] {
        let (module, inputs) = gradients(&format!(
            "fn main(x: f32[512, 32], w: f32[32, 32], bias: f32[32]) {{ {layers} {between} {layers} x }}"
        ));
        let planned = check_planned(&module, &inputs, &compiler(&[], 2)).unwrap();
        let outside = planned.program.steps.iter().filter(|step| matches!(step, Step::Matmul(_))).count();
        assert!(has_loop(&planned.program.steps, true) && outside < 3, "{}", planned.program);
        assert_eq!(planned.outputs, Planned::new(&module, &inputs, &compiler(&[], 5)).unwrap().outputs);
    }
}

#[test]
fn unpadded_windows_are_unfolded_again_and_never_whole() {
    let (module, inputs) = gradients("fn main(x: f32[16, 3, 32, 32], w: f32[6, 3, 5, 5]) { conv(x, w) }");
    let planned = check_planned(&module, &inputs, &compiler(&[], 2)).unwrap();
    assert!(largest(&planned) < 16 * 28 * 28 * 75 / 4, "{}", planned.program);
}

#[test]
fn winograd_convolution_is_right_at_every_edge() {
    for (x, pads) in
        [("8, 16, 8, 8", "1, 1, 1, 1"), ("3, 16, 13, 10", "0, 2, 0, 1"), ("6, 16, 7, 7", "1, 1, 1, 1")]
    {
        let (module, inputs) =
            gradients(&format!("fn main(x: f32[{x}], w: f32[17, 16, 3, 3]) {{ conv(x, w, pads=[{pads}]) }}"));
        for compiler in [compiler(&[], 2), in_tiny_blocks(compiler(&[], 3))] {
            let text = check_planned(&module, &inputs, &compiler).unwrap().program.to_string();
            assert!(text.contains("f32 0.625"), "{text}");
        }
    }
}

#[test]
fn a_volume_takes_winograds_convolution_plane_by_plane() {
    for (depth, settings) in [
        (3, "pads=[1, 1, 1, 1, 1, 1]"),
        (2, "pads=[0, 2, 0, 1, 0, 1], strides=[2, 1, 1]"),
        (2, "pads=[1, 1, 1, 0, 1, 1], dilations=[2, 1, 1]"),
    ] {
        let (module, inputs) = gradients(&format!(
            "fn main(x: f32[2, 8, 5, 8, 9], w: f32[16, 8, {depth}, 3, 3]) {{ conv(x, w, {settings}) }}"
        ));
        let text = check_planned(&module, &inputs, &compiler(&[], 2)).unwrap().program.to_string();
        assert!(text.contains("f32 0.625"), "{text}");
    }
}

#[test]
fn a_memory_budget_is_met_with_the_same_bits_or_refused() {
    let layer = "x = x + gelu(layer_norm(x, g, g)[0] @ up) @ down;".repeat(8);
    let (module, inputs) = gradients(&format!(
        "fn main(x: f32[1024, 16], up: f32[16, 64], down: f32[64, 16], g: f32[16]) {{ {layer} x }}"
    ));
    let within = |budget: Option<usize>| {
        let mut options = options(&[]);
        options.memory_budget = budget;
        Planned::new(&module, &inputs, &for_usual_cache(options.compiler().unwrap()))
    };
    let free = within(None).unwrap();
    let mut steps = free.program.steps.len();
    for tenths in [10, 7, 4] {
        let budget = free.program.arena_bytes * tenths / 10;
        let planned = within(Some(budget)).unwrap();
        assert!(planned.program.arena_bytes <= budget && planned.outputs == free.outputs);
        assert_eq!(planned.program.steps.len() > steps, tenths < 10);
        steps = planned.program.steps.len();
    }
    let refusal = within(Some(1000)).err().unwrap();
    assert!(refusal.contains("even with recomputation, but may take only 0.001 MB"), "{refusal}");
}
