//! What a trainer promises besides its numbers, which the Python tests compare with PyTorch's.

use anfora::{Error, Loss, Model, Optimizer, Options, Tensor, Trainer};
use anfora_ir::TensorType;

use crate::support::Random;

const CLASSIFIER: &str = "
    weight table: f32[50, 48] = normal(0, 1);
    weight gamma: f32[48] = 1;
    weight beta: f32[48] = 0;
    weight head: f32[48, 3] = normal(0, 0.1);
    frozen calls: i64 = 0;
    fn main(ids: i64[batch, length]) -> (logits) {
      assign(calls, calls + 1);
      mean(gelu(layer_norm(gather(table, ids), gamma, beta)[0]), axes=1) @ head
    }";

fn trainer(threads: usize) -> Trainer {
    let mut options = Options::default();
    options.threads = Some(threads);
    let optimizer =
        Optimizer::new("adamw").unwrap().with("lr", 0.01).unwrap().with("max_grad_norm", 1).unwrap();
    Trainer::new(&Model::parse(CLASSIFIER, &options).unwrap(), Loss::CrossEntropy, optimizer).unwrap()
}

fn batch(rows: usize, length: usize) -> [Tensor; 2] {
    let mut random = Random(rows as u64);
    [vec![rows, length], vec![rows]].map(|shape| random.tensor(&TensorType::new(anfora::DType::I64, shape)))
}

fn changed(mut batch: [Tensor; 2], array: usize, at: usize, value: i64) -> [Tensor; 2] {
    batch[array].as_mut_slice::<i64>().unwrap()[at] = value;
    batch
}

#[test]
fn a_step_that_fails_changes_nothing() {
    let (mut failing, mut untroubled) = (trainer(2), trainer(2));
    failing.step(&batch(4, 5)).unwrap();
    untroubled.step(&batch(4, 5)).unwrap();
    let [ids, labels] = batch(4, 5);
    let faults = [
        (changed(batch(4, 5), 1, 2, 3).to_vec(), "the loss: label 3 at [2] is outside 0 to 2"),
        (changed(batch(4, 5), 1, 0, -1).to_vec(), "the loss: label -1 at [0] is outside 0 to 2"),
        (changed(batch(4, 5), 0, 7, 50).to_vec(), "<text>:9:28: index 50 at [1, 2] is outside 0 to 49"),
        (
            vec![ids.clone(), batch(3, 5)[1].clone()],
            "input `target` must be i64[batch], here i64[4], but is i64[3]",
        ),
        (
            vec![labels.clone(), labels],
            "input `ids` must be i64[batch, length], here i64[4, length], but is i64[4]",
        ),
        (
            vec![ids.clone(), Tensor::new(&[4], &[0., 1., 1.5, 2.]).unwrap()],
            "`target` must hold values of type i64, but element 2 is 1.5",
        ),
        (vec![ids], "expected 2 arrays (ids, target), but got 1"),
        (batch(0, 5).to_vec(), "the loss is not finite, so the step was not taken"),
    ];
    for (batch, message) in faults {
        assert_eq!(failing.step(&batch).unwrap_err().to_string(), message);
    }
    // The next step shows that the optimizer's state is untouched too.
    assert_eq!(failing.step(&batch(4, 5)).unwrap(), untroubled.step(&batch(4, 5)).unwrap());
    assert_eq!(failing.model().weights().unwrap(), untroubled.model().weights().unwrap());
}

#[test]
fn any_number_of_threads_gives_the_same_bits() {
    let train = |threads| {
        let mut trainer = trainer(threads);
        for rows in [300, 7, 300] {
            trainer.step(&batch(rows, 20)).unwrap();
        }
        trainer.model().weights().unwrap()
    };
    assert_eq!(train(1), train(5));
}

#[test]
fn a_new_rate_applies_and_a_new_kind_is_refused() {
    let mut trainer = trainer(1);
    let before = trainer.model().weight("head").unwrap();
    trainer.set_optimizer(trainer.optimizer().clone().with("lr", 0).unwrap()).unwrap();
    trainer.step(&batch(4, 5)).unwrap();
    assert_eq!(trainer.model().weight("head").unwrap(), before);
    assert_eq!(trainer.model().weight("calls").unwrap().get(0).as_i64(), 1);
    assert!(matches!(trainer.set_optimizer(Optimizer::new("sgd").unwrap()), Err(Error::Usage(_))));
}

#[test]
fn a_head_sees_outputs_and_inputs_by_name() {
    let body = Model::parse(
        "weight w: f32 = 2; fn main(x: f32[n]) -> (y, z) { (x * w, x + 1) }",
        &Options::default(),
    );
    let body = body.unwrap();
    let model =
        body.with_head("weight v: f32 = 10; fn main(z, x, y: f32[m]) -> (total) { z * v + x + y }").unwrap();
    let outputs = model.run(&[Tensor::new(&[2], &[1f32, 2.]).unwrap()]).unwrap();
    assert_eq!(
        (model.outputs()[0].name.as_str(), outputs[0].as_slice::<f32>()),
        ("total", Some(&[23., 36.][..]))
    );
    let unknown = body.with_head("fn main(q) { q }").err().unwrap();
    assert_eq!(unknown.to_string(), "there is no output or input `q`; the choices are: y, z, x");
}

#[test]
fn faults_in_text_name_their_place() {
    let faults = [
        ("fn main(x: f32[2]) { frobnicate(x) }", "<text>:1:22: unknown operator `frobnicate`"),
        (
            "fn main(x: f32[2, 3]) {\n x @ x }",
            "<text>:2:4: matmul(f32[2, 3], f32[2, 3]): the inner sizes 3 and 2 differ",
        ),
        ("fn main(x: i64[2]) { x * 0.5 }", "<text>:1:24: mul(i64[2], f32): the element types differ"),
        ("fn main(x: f32[2]) { y }", "<text>:1:22: `y` is not defined"),
        (
            "fn main(x: f32[2]) { sum(x, axis=0) }",
            "<text>:1:22: sum has no attribute `axis` (it has: axes, keep)",
        ),
        ("fn main(x: f32[2]) { x +", "<text>:1:25: expected an expression, found the end of the file"),
        ("weight w: f32[2]; fn main() { w }", "weight `w` has no value"),
    ];
    for (text, message) in faults {
        assert_eq!(Model::parse(text, &Options::default()).err().unwrap().to_string(), message);
    }
    let deep = format!("fn main(x: f32) {{ {}x }}", "(".repeat(100_000));
    assert!(Model::parse(&deep, &Options::default()).err().unwrap().to_string().contains("nests more than"));
}

#[test]
fn a_cut_file_is_an_error_wherever_it_ends() {
    for end in 0..CLASSIFIER.len() {
        assert!(Model::parse(&CLASSIFIER[..end], &Options::default()).is_err());
    }
}
