//! Sizes that are known only at run time: those from data, and those of inputs that share a program.

use anfora::engine::{Buckets, Compiled};
use anfora::{DType, Loss, Model, Optimizer, Options, Tensor, Trainer};
use anfora_ir::{Bindings, Builder, Module, text};

use crate::blocks::compiler;
use crate::support::{Planned, Random, check_outputs, check_planned, in_tiny_blocks};

/// Each takes `x: f32[m, n, 8]` and `w: f32[8, 8]`.
const BODIES: [&str; 16] = [
    "layer_norm(x @ w, sum(w, axes=[0]), sum(w, axes=[1]))[0]",
    "mean(gelu(reshape(x, shape=[m * n, 8]) @ w), axes=[0])",
    "reshape(sin(reshape(x, shape=[m * n * 8])), shape=[n, 8, m])",
    "reshape(slice(x, axis=1, start=1, size=n - 1), shape=[m * (n - 1), 8]) @ w",
    "attention(x @ w, x, sin(x), causal=true)",
    "attention(x, x @ w, x, transpose(slice(x, axis=2, size=1), axes=[0, 2, 1]), zero_if_masked=false)",
    "dropout(x @ w, i64{7}, ratio=0.3)",
    "fused_attention(reshape(x @ w, shape=[m, 1, n, 8]), x, x, bool{true}, i64{3}, ratio=0.2)[0]",
    "concat(x, x @ w, sin(x), axis=1)",
    "slice(x @ w, axis=1, start=n - 1, size=n, step=-1)",
    "cumsum(x @ w, axis=1)",
    "gather(x @ w, argsort(sum(x, axes=[0, 2]), descending=true), axis=1)",
    "conv(transpose(x, axes=[0, 2, 1]), stack3(w), strides=[2], pads=[1, 1])",
    "max_pool(transpose(x @ w, axes=[0, 2, 1]), sizes=[2])",
    "batch_norm(transpose(x, axes=[0, 2, 1]), sum(w, axes=[0]), sum(w, axes=[1]))[0]",
    "recurrent(x, w, sum(x, axes=[0]) * 0.1, cell=\"tanh\", reverse=true)[1]",
];

/// The results, and the gradients of the sum of their sines.
fn with_gradients(body: &str) -> Module {
    let source = format!(
        "fn stack3(w: f32[8, 8]) {{ v = reshape(w, shape=[8, 8, 1]); concat(v, sin(v), v * v, axis=2) }}
         fn main(x: f32[m, n, 8], w: f32[8, 8]) {{ {body} }}"
    );
    let module = text::parse("case.anf", &source).unwrap();
    let module = anfora_passes::prepare(module, &Default::default()).unwrap();
    let parameters: Vec<_> = module.parameters(module.entry).map(|(name, ty)| (name, ty.clone())).collect();
    let b = Builder::new(module.clone());
    b.main(&parameters, |inputs| {
        let y = b.inline(b.function(module.entry), inputs);
        let loss = y.sin().sum_all();
        let gradients = b.gradients(loss, loss.full_like(1), inputs).into_iter().flatten();
        b.tuple(&[y].into_iter().chain(gradients).collect::<Vec<_>>())
    });
    b.finish().unwrap().compact()
}

fn inputs(module: &Module, [m, n]: [usize; 2]) -> Vec<Tensor> {
    Random(5).inputs(&module.bind(&Bindings::from([("m".into(), m.into()), ("n".into(), n.into())])).unwrap())
}

#[test]
fn one_program_serves_every_shape_in_its_bucket() {
    let mut compiler = in_tiny_blocks(compiler(&[], 2));
    compiler.buckets = Buckets::Always;
    for body in BODIES {
        let module = with_gradients(body);
        let (mut compiled, mut programs) = (Compiled::new(module.clone(), &compiler).unwrap(), Vec::new());
        for sizes in [[8, 16], [2, 9], [5, 12], [7, 16]] {
            let inputs = inputs(&module, sizes);
            let planned = Planned::bound(&mut compiled, &module, &inputs, &compiler)
                .and_then(|planned| check_outputs(planned, &module, &inputs))
                .unwrap_or_else(|why| panic!("{body} at {sizes:?}: {why}"));
            assert!(planned.is_padded, "{body} at {sizes:?}");
            programs.push(planned.program.to_string());
        }
        assert!(programs.iter().all(|program| *program == programs[0]), "{body}");
    }
}

fn failure(source: &str, inputs: &[Tensor]) -> String {
    let mut compiler = compiler(&[], 1);
    compiler.buckets = Buckets::Always;
    Planned::new(&text::parse("case.anf", source).unwrap(), inputs, &compiler).err().unwrap()
}

#[test]
fn padding_hides_no_mistake() {
    let floats = |count: usize| Tensor::zeros(DType::F32, &[count]).unwrap();
    let integers = |values: &[i64]| Tensor::new(&[values.len()], values).unwrap();
    let gather = "fn main(x: f32[n], at: i64[m]) { gather(x, at) }";
    assert!(failure(gather, &[floats(3), integers(&[0, 3])]).ends_with("index 3 at [1] is outside 0 to 2"));
    let add = "fn main(x: f32[n], y: f32[m]) { x + y }";
    assert!(failure(add, &[floats(3), floats(5)]).contains("do not broadcast"));

    let cut = |rest: &str| {
        format!(
            "fn main(x: f32[6], count: i64) {{ y = slice(x, axis=0, size=k); depend({rest}, length(count, size=k, bound=6)) }}"
        )
    };
    let count = |value: i64| [floats(6), Tensor::scalar(DType::I64, value)];
    assert!(failure(&cut("y"), &count(7)).ends_with("the run-time size 7 at [] is outside 0 to 6"));
    assert!(
        failure(&cut("gather(y, i64[1]{0})"), &count(0))
            .ends_with("positions 0 to 0 leave an axis of size k")
    );
    assert!(
        failure(&cut("gather(y, i64[2]{1, 4})"), &count(4)).ends_with("index 4 at [1] is outside 0 to k - 1")
    );
    assert!(failure(&cut("y + x"), &count(4)).ends_with("the sizes k and 6 differ"));
    assert!(
        failure("fn main(x: f32[6]) { slice(x, axis=0, size=k) }", &[floats(6)])
            .contains("f32[k] do not follow")
    );
}

#[test]
fn a_resumed_run_pads_the_same_shapes() {
    let folder = tempfile::tempdir().unwrap();
    let (source, checkpoint) = (folder.path().join("model.anf"), folder.path().join("half.anfora"));
    let text = "weight w: f32[96, 96] = normal(0, 0.1);\nfn main(x: f32[n, 96]) { tanh(x @ w) @ w }";
    std::fs::write(&source, text).unwrap();
    let train = |trainer: &mut Trainer, steps: std::ops::Range<u64>| {
        let step = |step: u64| {
            let rows = 300 + Random(step).below(12) * 37;
            let x = Random(step).tensor(&anfora_ir::TensorType::new(DType::F32, [rows, 96]));
            trainer.step(&[x.clone(), x]).unwrap()
        };
        steps.map(step).collect::<Vec<_>>()
    };
    let new = |disable: &[&str]| {
        let model = Model::load(&source, &crate::support::options(disable)).unwrap();
        Trainer::new(&model, Loss::MeanSquared, Optimizer::new("adam").unwrap()).unwrap()
    };
    let mut unbroken = new(&[]);
    let first = train(&mut unbroken, 0..30);
    unbroken.save(&checkpoint).unwrap();
    let mut resumed = Trainer::load(&checkpoint, &Options::default()).unwrap();
    assert_eq!(train(&mut resumed, 30..90), train(&mut unbroken, 30..90));
    // Padding does change the rounding, and only that.
    let exact = train(&mut new(&["buckets"]), 0..30);
    assert!(exact != first && exact.iter().zip(&first).all(|(a, b)| (a - b).abs() < 1e-5 * a));
}

#[test]
fn matmuls_are_grouped_by_a_count_that_comes_from_a_matmul() {
    // The dead rows of `rows` are NaN.
    let source = "fn main(x: f32[40, 8], w: f32[8, 8], least: f32) {
        is_kept = cumsum(sum(abs(x @ w), axes=[1]), axis=0) < least;
        count = length(sum(cast(is_kept, to=i64)), size=k, bound=40);
        rows = slice(sqrt(select(reshape(is_kept, shape=[40, 1]), abs(x), -1.0)), axis=0, size=k);
        depend(transpose(rows, axes=[1, 0]) @ tanh(rows @ w), count)
    }";
    let module = text::parse("case.anf", source).unwrap();
    for least in [0.0, 10.0, 100.0, 1e6] {
        let mut inputs = Random(3).inputs(&module);
        inputs[2] = Tensor::scalar(DType::F32, least);
        let program = check_planned(&module, &inputs, &compiler(&[], 2)).unwrap().program.to_string();
        assert!(program.contains(" in 1 groups ") && program.contains(" over "), "{program}");
    }
}
