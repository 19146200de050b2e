//! Operators that a target claims, against their expansions.

use std::sync::Arc;
use std::time::Duration;

use anfora::Tensor;
use anfora::engine::Compiler;
use anfora_cpu::{Bf16Unit, Cpu, Vectors};
use anfora_ir::{Bindings, DType, text};
use anfora_passes::Pipeline;
use anfora_program::{
    Argument, Arguments, Claim, Destination, Device, Executable, MatrixUnit, Place, Program, RunError, Step,
    Storage, Target, reference,
};

use crate::blocks::{compiler, gradients};
use crate::operators::{cases, with_gradients};
use crate::support::{Planned, Random, check_planned, compare, expected, options};

/// A device like a GPU that claims all that can be claimed, and runs it on the programs' plain interpreter.
struct Omnivore;

struct Interpreted(Program);

impl Device for Omnivore {
    fn target(&self) -> Target {
        let mut target = Target::default();
        let unit =
            |operand| MatrixUnit { operand, is_library: true, ..MatrixUnit::plain(DType::F32, [16, 16]) };
        target.matrix.extend([DType::F16, DType::BF16].map(unit));
        let columns = Claim::LayerNormColumns { max_elements: usize::MAX };
        target.claims =
            vec![Claim::SoftmaxGrad, Claim::LayerNormRows, columns, Claim::Epilogues { min_points: 2 }];
        (target.caches.private, target.overlaps_steps) = (0, true);
        for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
            let conv = Claim::Conv { dtype, channels_last: dtype != DType::F64 };
            target.claims.extend([Claim::Attention { dtype, max_width: 64, min_length: 1 }, conv]);
        }
        target
    }

    fn store(&self, tensor: Tensor) -> Result<Box<dyn Storage>, RunError> {
        Ok(Box::new(tensor))
    }

    fn load(&self, program: Program) -> Result<Box<dyn Executable>, RunError> {
        self.target().accept(&program)?;
        Ok(Box::new(Interpreted(program)))
    }
}

impl Executable for Interpreted {
    fn run(&mut self, arguments: Arguments<'_, '_>) -> Result<(), RunError> {
        let arguments: Vec<_> = arguments.collect();
        let copy = |((id, _), argument): ((_, _), &Argument)| {
            let bytes: &[u8] = match argument {
                Argument::Read(bytes) => bytes,
                Argument::Write(bytes) => bytes,
                Argument::Device(_) => unreachable!(),
            };
            Tensor::from_bytes(self.0.buffer(id).dtype, &[self.0.buffer(id).len], bytes).unwrap()
        };
        let mut tensors: Vec<_> = self.0.arguments().zip(&arguments).map(copy).collect();
        reference::run(&self.0, &mut tensors)?;
        for (argument, tensor) in arguments.into_iter().zip(tensors) {
            if let Argument::Write(bytes) = argument {
                bytes.copy_from_slice(tensor.bytes());
            }
        }
        Ok(())
    }

    fn profile(&mut self, _: Arguments<'_, '_>) -> Result<Vec<Duration>, RunError> {
        unreachable!()
    }
}

/// Plans the smallest programs as it would a GPU's largest.
pub fn omnivore(options: &anfora::Options) -> Compiler {
    let mut compiler = options.compiler_on(Arc::new(Omnivore)).unwrap();
    compiler.plan.rematerialise_from.iter_mut().for_each(|points| *points = 2);
    compiler.plan.align_from = (1, 2);
    compiler.plan.in_place_from.iter_mut().for_each(|bytes| *bytes = 0);
    compiler
}

fn count(planned: &Planned, is_wanted: fn(&Step) -> bool) -> usize {
    planned.program.steps.iter().filter(|step| is_wanted(step)).count()
}

fn attentions(planned: &Planned) -> usize {
    count(planned, |step| matches!(step, Step::Attention(_)))
}

fn kernels(planned: &Planned) -> usize {
    count(planned, |step| matches!(step, Step::Kernel(_)))
}

#[test]
fn every_operator_is_right_on_a_target_that_claims_everything() {
    let claiming = omnivore(&options(&[]));
    let (mut convs, mut attended) = (0, 0);
    for (name, case) in cases() {
        let module = with_gradients(&case, DType::F32);
        let planned = check_planned(&module, &Random(3).inputs(&module), &claiming);
        let planned = planned.unwrap_or_else(|why| panic!("{name}: {why}"));
        convs += count(&planned, |step| matches!(step, Step::Conv(_)));
        attended += attentions(&planned);
    }
    assert!(convs >= 10 && attended >= 10, "{convs} convolutions, {attended} attentions");
}

#[test]
fn a_filter_of_nan_shows_in_a_claimed_convolutions_padding() {
    let source =
        "fn main(x: f32[1, 2, 3, 3], w: f32[3, 2, 2, 2]) { conv(x, log(-exp(w)), pads=[2, 2, 2, 2]) }";
    let module = text::parse("case", source).unwrap();
    let planned = check_planned(&module, &Random(1).inputs(&module), &omnivore(&options(&[]))).unwrap();
    assert_eq!(count(&planned, |step| matches!(step, Step::Conv(_))), 1);
    assert!(planned.outputs[0][0].scalars().all(|y| y.as_f64().is_nan()));
}

#[test]
fn half_floats_reach_a_matrix_unit_as_they_are_or_are_widened() {
    let module =
        text::parse("case", "fn main(x: bf16[5, 40], w: bf16[7, 40]) { tanh(linear(x, w)) @ w }").unwrap();
    let inputs = Random(1).inputs(&module);
    let operands = |planned: &Planned| {
        let of_step = |step: &Step| match step {
            Step::Matmul(matmul) => Some((planned.program.buffer(matmul.a.buffer).dtype, matmul.accumulator)),
            _ => None,
        };
        planned.program.steps.iter().filter_map(of_step).collect::<Vec<_>>()
    };
    let native = check_planned(&module, &inputs, &omnivore(&options(&[]))).unwrap();
    assert_eq!(operands(&native), [(DType::BF16, DType::F32); 2]);
    let mut cpu = compiler(&[], 2);
    assert_eq!(operands(&check_planned(&module, &inputs, &cpu).unwrap()), [(DType::BF16, DType::F32); 2]);
    cpu.passes.target.matrix.retain(|unit| !unit.operand.is_half());
    assert_eq!(operands(&check_planned(&module, &inputs, &cpu).unwrap()), [(DType::F32, DType::F32); 2]);
    let refusal = cpu.passes.target.accept(&native.program).unwrap_err().to_string();
    assert!(refusal.contains("does not claim `matmul"), "{refusal}");
}

/// The type of each temporary with at least this many elements.
pub fn temporaries(planned: &Planned, least: usize) -> Vec<DType> {
    let is_large =
        |buffer: &&anfora_program::Buffer| matches!(buffer.place, Place::Arena(_)) && buffer.len >= least;
    planned.program.buffers.iter().filter(is_large).map(|buffer| buffer.dtype).collect()
}

#[test]
fn a_gpu_keeps_only_the_input_of_a_written_out_activation() {
    let source = "fn main(x: bf16[64, 8], w: bf16[32, 8], bias: bf16[32], v: bf16[32, 8]) {
                    h = cast(linear(x * 0.3, w, bias), to=f32);
                    sin(cast(h * 0.5 * (tanh(h + h * h * h * 0.04) + 1), to=bf16) @ v * 0.05)
                  }";
    let module = with_gradients(&text::parse("case", source).unwrap(), DType::BF16);
    let plan =
        |disabled| check_planned(&module, &Random(1).inputs(&module), &omnivore(&options(disabled))).unwrap();
    let (repeated, stored) = (plan(&["in_place"]), plan(&["in_place", "rematerialise"]));
    assert_eq!(repeated.outputs, stored.outputs);
    // The activation's input and result, and the gradient of its input.
    assert_eq!(temporaries(&repeated, 64 * 32), [DType::BF16; 3], "{}", repeated.program);
    assert!(temporaries(&stored, 64 * 32).contains(&DType::F32), "{}", stored.program);
    let mut unclaimed = omnivore(&options(&[]));
    unclaimed.plan.library_epilogues_from = None;
    let apart = check_planned(&module, &Random(1).inputs(&module), &unclaimed).unwrap();
    assert_eq!(apart.outputs, repeated.outputs);
    // A library's own epilogue is at most the loading, adding and rounding of a bias.
    let lengths = apart.program.steps.iter().filter_map(|step| match step {
        Step::Matmul(anfora_program::Matmul { destination: Destination::Epilogue(kernel), .. }) => {
            Some(kernel.body.len())
        }
        _ => None,
    });
    assert_eq!(lengths.max(), Some(7));
}

#[test]
fn a_pointwise_convolution_gives_batch_norm_its_statistics() {
    let source = "fn main(x: bf16[2, 8, 5, 3], w: bf16[16, 8, 1, 1], gamma: f32[16]) {
                    batch_norm(cast(conv(x, w), to=f32), gamma, gamma)
                  }";
    let module = text::parse("case", source).unwrap();
    let mut compiler = omnivore(&options(&[]));
    compiler.passes.target.matrix.iter_mut().for_each(|unit| unit.speed = 16);
    let planned = Planned::new(&module, &Random(1).inputs(&module), &compiler).unwrap();
    let sums = |step: &Step| matches!(step, Step::Matmul(_)) && step.kernel().unwrap().reduces_across_rows();
    assert_eq!(count(&planned, sums), 1, "{}", planned.program);
    let expected = expected(&module, &Random(1).inputs(&module), false).unwrap();
    for (found, expected) in planned.outputs[0].iter().zip(&expected[0]) {
        // The convolution's results are rounded to bf16.
        compare(found, expected, 2e-2 / 5e-5).unwrap();
    }
    assert!(Target::default().accept(&planned.program).is_err());
}

#[test]
fn a_library_gets_matrices_whose_rows_are_aligned() {
    let source = "fn main(x: bf16[9, 13], w: bf16[21, 13]) { log_softmax(linear(x, w)) * 0.1 }";
    let module = with_gradients(&text::parse("case", source).unwrap(), DType::BF16);
    let program =
        check_planned(&module, &Random(1).inputs(&module), &omnivore(&options(&[]))).unwrap().program;
    let mut matmuls: Vec<_> =
        program.steps.into_iter().filter(|step| matches!(step, Step::Matmul(_))).collect();
    assert_eq!(matmuls.len(), 3);
    for step in &mut matmuls {
        let Step::Matmul(matmul) = &step else { continue };
        let is_aligned = |strides: &[isize]| strides.iter().all(|stride| *stride == 1 || stride % 8 == 0);
        assert!(matmul.operands().all(|view| is_aligned(&view.strides)), "{}", step.summary());
    }
}

#[test]
fn attention_writes_the_gradient_of_a_packed_projection_in_place() {
    let (module, inputs) = gradients(
        "fn main(x: f32[40, 6], w: f32[6, 24]) {
           p = x @ w;
           attention(slice(p, axis=1, size=8), slice(p, axis=1, start=8, size=8), slice(p, axis=1, start=16, size=8))
         }",
    );
    for compiler in [omnivore(&options(&[])), compiler(&["blocks"], 2)] {
        let program = check_planned(&module, &inputs, &compiler).unwrap().program;
        let gradients = program.steps.iter().find_map(|step| match step {
            Step::Attention(attention) => attention.gradients.as_ref(),
            _ => None,
        });
        let it = gradients.unwrap();
        assert_eq!([it.key.buffer, it.value.buffer], [it.query.buffer; 2], "{program}");
    }
}

/// In `bf16` the last keys of this bias would share one value.
#[test]
fn attention_on_half_floats_keeps_a_wide_mask_whole() {
    let source = "fn main(q: bf16[40, 8]) { attention(q, q, q, iota(size=40, dtype=f32) + 1000) }";
    let module = text::parse("case", source).unwrap();
    for compiler in [omnivore(&options(&[])), compiler(&[], 2)] {
        assert_eq!(attentions(&check_planned(&module, &Random(1).inputs(&module), &compiler).unwrap()), 1);
    }
}

#[test]
fn batch_norm_of_bf16_far_from_zero_keeps_its_variance() {
    let source = "fn main(x: bf16[8, 3, 50], gamma: f32[3]) { batch_norm(cast(x, to=f32), gamma, gamma) }";
    let module = text::parse("case", source).unwrap();
    // The channels are spread over the whole range, over two neighbouring numbers, and not at all.
    let element = |at: usize| [(at % 17) as f64 - 8.0, 200.0 + (at % 2) as f64, 37.25][at / 50 % 3].into();
    let inputs = [
        Tensor::from_fn(DType::BF16, &[8, 3, 50], element).unwrap(),
        Tensor::new(&[3], &[1.0f32; 3]).unwrap(),
    ];
    let expected = &expected(&module, &inputs, false).unwrap()[0][2];
    let found = &Planned::new(&module, &inputs, &omnivore(&options(&[]))).unwrap().outputs[0][2];
    for (at, rounding) in [1e-4, 1.0 / 12.0, 0.25 * 0.25 / 12.0].into_iter().enumerate() {
        let (found, expected) = (found.get(at).as_f64(), expected.to_tensor().unwrap().get(at).as_f64());
        assert!(found >= 0.0 && (found - expected).abs() < rounding / 4.0, "{found}, not {expected}");
    }
}

#[test]
fn a_power_of_two_scales_the_smaller_result_of_a_matmul() {
    let large_temporaries = |factor: f64| {
        let source = format!(
            "fn main(x: bf16[64, 32], w: bf16[32, 2]) {{ cast(cast(x, to=f32) * {factor}, to=bf16) @ w }}"
        );
        let module = text::parse("case", &source).unwrap();
        temporaries(
            &check_planned(&module, &Random(1).inputs(&module), &omnivore(&options(&[]))).unwrap(),
            64 * 32,
        )
        .len()
    };
    assert_eq!([0.25, 0.3].map(large_temporaries), [0, 1]);
}

#[test]
fn uneven_padding_leaves_a_convolution_with_the_library() {
    let (module, inputs) = gradients(
        "fn main(x: f32[2, 3, 7, 6], w: f32[4, 3, 2, 3]) { conv(x, w, strides=[1, 2], pads=[0, 2, 1, 1]) }",
    );
    let planned = check_planned(&module, &inputs, &omnivore(&options(&[]))).unwrap();
    assert_eq!(count(&planned, |step| matches!(step, Step::Conv(_))), 3);
}

#[test]
fn a_convolution_stays_in_bf16_where_a_unit_makes_that_faster() {
    let keeps_bf16 = |unit: Option<Bf16Unit>, batch: usize, window: usize, call: &str| {
        let source = format!(
            "fn main(x: bf16[{batch}, 16, 16, 16], w: bf16[16, 16, {window}, {window}]) {{ {call} * 0.1 }}"
        );
        let module = with_gradients(&text::parse("case", &source).unwrap(), DType::BF16);
        let cpu = Cpu::new(anfora_cpu::Options { vectors: Vectors::Portable, ..Default::default() });
        let cpu = unit.and_then(|unit| cpu.clone().with_bf16_unit(unit)).unwrap_or(cpu);
        let compiler = options(&["blocks"]).compiler_on(Arc::new(cpu)).unwrap();
        let program = check_planned(&module, &Random(1).inputs(&module), &compiler).unwrap().program;
        let of_step = |step: &Step| match step {
            Step::Matmul(matmul) => Some([&matmul.a, &matmul.b].map(|x| program.buffer(x.buffer).dtype)),
            _ => None,
        };
        program.steps.iter().filter_map(of_step).all(|pair| pair == [DType::BF16; 2])
    };
    // With enough tiles, Winograd's transform gains more than AVX512-BF16 does, and less than AMX.
    let units = [None, Some(Bf16Unit::ModelOfAvx512), Some(Bf16Unit::ModelOfAmx)];
    assert_eq!(units.map(|unit| keeps_bf16(unit, 2, 2, "conv(x, w)")), [false, true, true]);
    assert_eq!(units.map(|unit| keeps_bf16(unit, 2, 3, "conv(x, w)")), [false, true, true]);
    assert_eq!(units.map(|unit| keeps_bf16(unit, 12, 3, "conv(x, w)")), [false, false, true]);
    let transposed = "conv_transpose(x, w, extents=[32, 32], strides=[2, 2], pads=[1, 1, 1, 1])";
    assert_eq!(units.map(|unit| keeps_bf16(unit, 2, 4, transposed)), [false, true, true]);
}

#[test]
fn attention_is_claimed_however_it_is_written() {
    let scores = "s = q @ transpose(k, axes=[0, 1, 3, 2]) * 0.3;";
    for body in [
        "attention(q, k, k, causal=true)",
        "attention(q, k, k, mask)",
        "cast(attention(cast(q, to=f16), cast(k, to=f16), cast(k, to=f16)), to=f32) * 0.001",
        "softmax(s + select(mask, 0, -1e9)) @ k",
        "dropout(softmax(s), key, ratio=0.2, site=3) @ k",
    ] {
        let source = format!(
            "fn main(q: f32[2, 3, 70, 8], k: f32[2, 1, 50, 8], mask: bool[2, 1, 1, 50], key: i64) {{
               grad(fn(q, k) {{ {scores} y = {body}; sin(y) }}, all=true, value=true)(q, k)
             }}"
        );
        let plain = Pipeline::stages("specialise", "differentiate").unwrap().required();
        let module = text::parse("case", &source).unwrap();
        let inputs = Random(1).inputs(&module);
        let expected =
            expected(&plain.run(module.clone(), &Default::default()).unwrap(), &inputs, false).unwrap();
        for (disabled, claimed) in [(&[][..], 2), (&["claims"], 0)] {
            let planned = Planned::new(&module, &inputs, &compiler(disabled, 2)).unwrap();
            assert_eq!(attentions(&planned), claimed, "{body}: {}", planned.program);
            for (got, expected) in planned.outputs[0].iter().zip(&expected[0]) {
                compare(got, expected, 1.0).unwrap_or_else(|why| panic!("{body}: {why}"));
            }
        }
    }
}

/// In one float, the log-sum-exp of such a row would lose the logarithm of its length.
#[test]
fn a_row_that_a_finite_mask_hides_whole_has_the_gradient_of_a_mean() {
    let (module, inputs) = gradients(
        "fn main(q: f32[32, 8], k: f32[32, 8], v: f32[32, 8], shown: bool[32, 1]) {
           attention(q, k, v, select(shown, 0, -3e38))
         }",
    );
    assert_eq!(attentions(&check_planned(&module, &inputs, &compiler(&[], 2)).unwrap()), 2);
}

#[test]
fn a_query_that_sees_no_key_gives_zeros_or_nan() {
    for zero in [true, false] {
        let source = format!(
            "fn main(q: f32[32, 8], shown: bool[32, 1]) {{ attention(q, q, q, shown, zero_if_masked={zero}) }}"
        );
        let module = text::parse("case", &source).unwrap();
        let planned = check_planned(&module, &Random(1).inputs(&module), &compiler(&[], 2)).unwrap();
        assert_eq!(planned.outputs[0][0].scalars().any(|x| x.as_f64().is_nan()), !zero);
    }
}

#[test]
fn the_temporaries_of_attention_are_linear_in_a_symbolic_length() {
    let source = "fn main(x: f32[2, n, 8]) { y = attention(sin(x), x, x, causal=true); attention(y, y, y) }";
    let module = text::parse("case", source).unwrap();
    let arena = |length: usize| {
        let bindings = Bindings::from_iter([("n".into(), length.into())]);
        let bound = with_gradients(&module.bind(&bindings).unwrap(), DType::F32);
        Planned::new(&bound, &Random(1).inputs(&bound), &compiler(&[], 2)).unwrap().program.arena_bytes
    };
    assert!(arena(1280) <= 10 * arena(128));
}

#[test]
fn each_of_mindspores_passes_saves_a_kernel_or_memory() {
    let update = |call: &str| {
        format!(
            "weight w: f32[64, 64] = 1; weight a: f32[64, 64] = 1; weight b: f32[64, 64] = 1; weight c: f32[64, 64] = 0;
             fn main(x: f32[64, 64]) {{ g = x @ x * 0.01; {call}; 0.0 }}"
        )
    };
    let softmax = |gradient: &str| {
        format!(
            "fn main(g: f32[8, 16, 32], y: f32[8, 16, 32]) {{ d = g - sum(y * g, axes=[1], keep=true); {gradient} }}"
        )
    };
    let norm = "fn main(x: f32[64, 32], dy: f32[64, 32], s: f32[64, 1], g: f32[32]) {
                  layer_norm_grad(x, dy * x, s * s, s, g)[0] + x
                }";
    for (pass, source) in [
        ("layer_norm_grad_split", norm.into()),
        ("softmax_grad_ext_fusion", softmax("0.3 * y * d")),
        ("softmax_grad_ext_fusion_v2", softmax("0.3 * (y * d)")),
        ("softmax_grad_ext_fusion_v3", softmax("y * d * 0.3")),
        ("momentum_unify_output", update("apply_momentum(w, a, 0.1, g, 0.9)")),
        ("rmsprop_unify_output", update("apply_rmsprop(w, a, b, 0.1, g, 0.9, 0.5, 1e-3)")),
        (
            "centered_rmsprop_unify_output",
            update("apply_centered_rmsprop(w, c, a, b, g, 0.1, 0.9, 0.5, 1e-3)"),
        ),
        ("ftrl_unify_output", update("apply_ftrl(w, a, b, g, 0.1, 0.0, 0.0, -0.5)")),
        ("expand_updates", update("apply_sgd(w, 0.1, g)")),
        ("split_assign", update("assign(w, w + g)")),
    ] {
        let module = text::parse("case", &source).unwrap();
        let inputs = Random(1).inputs(&module);
        let [on, off] = [&[][..], &[pass]]
            .map(|disabled| check_planned(&module, &inputs, &compiler(disabled, 2)).unwrap());
        assert!(
            kernels(&on) < kernels(&off) && on.program.arena_bytes < off.program.arena_bytes,
            "{pass}:\n{}\n{}",
            on.program,
            off.program
        );
    }
}
