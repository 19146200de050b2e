//! Graphs and values that MindSpore itself produced, against the reference evaluator.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anfora_formats::{mindir, numpy, read_tensors};
use anfora_ir::eval::{Evaluator, ExactArray, ExactValue};
use anfora_ir::{Initializer, Scalar, Tensor};

const TOLERANCE: f64 = 1e-5;

fn case(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/mindspore").join(file)
}

fn assert_close(what: &str, ours: &ExactArray, expected: &Tensor) {
    assert_eq!((ours.dtype, &ours.shape[..]), (expected.dtype(), expected.shape()), "{what}");
    for (ours, expected) in ours.to_f64().into_iter().zip(expected.scalars().map(Scalar::as_f64)) {
        assert!(
            (ours - expected).abs() <= TOLERANCE * (1.0 + expected.abs()),
            "{what}: {ours} for {expected}"
        );
    }
}

fn replay(model: &str, values: &str) {
    let module = mindir::read(&case(&format!("{model}.mindir"))).unwrap();
    let recorded: BTreeMap<_, _> =
        numpy::read_npz(&case(&format!("{values}.npz"))).unwrap().into_iter().collect();
    let mut evaluator = Evaluator::new(&module);
    let calls = (0..).take_while(|call| recorded.contains_key(&format!("call{call}.in0"))).count();
    assert!(calls > 0);
    for call in 0..calls {
        let group = |kind: &str| {
            let prefix = format!("call{call}.{kind}");
            recorded.iter().filter_map(move |(key, value)| Some((key.strip_prefix(&prefix)?, value)))
        };
        let result = evaluator
            .run(&group("in").map(|(_, value)| ExactValue::from(value)).collect::<Vec<_>>())
            .unwrap();
        assert_eq!(result.arrays().len(), group("out").count());
        for (ours, (name, expected)) in result.arrays().into_iter().zip(group("out")) {
            assert_close(&format!("call {call}, output {name}"), ours, expected);
        }
        for (name, expected) in group("param.") {
            let ours = evaluator.weight(module.weight_named(name).expect(name)).unwrap();
            assert_close(&format!("call {call}, weight {name}"), &ours, expected);
        }
    }
}

macro_rules! cases {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            replay(stringify!($name), stringify!($name));
        }
    )*};
}

cases! {
    mlp lenet transformer control_flow dynamic assign convnet encoder activations arithmetic
    train_momentum train_rmsprop train_centered_rmsprop train_ftrl train_lenet train_transformer
    train_convnet train_encoder train_activations train_arithmetic
}

#[test]
fn external_data() {
    replay("mlp_split_graph", "mlp");
}

/// The step fits `dropout(w · 1)` to zero, from weights of one, with a rate of 100.
#[test]
fn dropout_and_its_gradient_share_a_mask() {
    let module = mindir::read(&case("train_dropout.mindir")).unwrap();
    let batch = [Tensor::new(&[1, 1], &[1f32]), Tensor::new(&[1, 1000], &[0f32; 1000])];
    let mut evaluator = Evaluator::new(&module);
    let loss = evaluator.run(&batch.map(|tensor| ExactValue::from(&tensor.unwrap()))).unwrap().arrays()[0]
        .to_f64()[0];
    let mut moved = evaluator.weight(module.weight_named("0.weight").unwrap()).unwrap().to_f64();
    moved.retain(|&weight| weight != 1.0);
    let each_loss = 1.0 / (0.75 * 0.75 * 1000.0);
    assert!((700..800).contains(&moved.len()) && (loss - moved.len() as f64 * each_loss).abs() < TOLERANCE);
    assert!(moved.iter().all(|weight| (weight - (1.0 - 100.0 * 2.0 * each_loss)).abs() < TOLERANCE));
}

#[test]
fn running_statistics_are_not_trained() {
    let module = mindir::read(&case("convnet.mindir")).unwrap();
    let mut frozen: Vec<_> =
        module.weights.values().filter(|weight| !weight.trainable).map(|weight| &weight.name).collect();
    frozen.sort();
    assert_eq!(frozen, ["1.moving_mean", "1.moving_variance"]);
}

#[test]
fn an_attribute_that_is_not_read_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (path, bytes) = (folder.path().join("m.mindir"), std::fs::read(case("arithmetic.mindir")).unwrap());
    let minus_one = (-1f32).to_le_bytes();
    let changes: [(&[u8], &[u8], &str); 2] = [
        (b"input_names", b"other_names", "its attribute `other_names` is not supported"),
        (&[b"base\x15", &minus_one[..]].concat(), b"base\x15\0\0\0\x40", "`base` is supported only as -1"),
    ];
    for (old, new, message) in changes {
        let mut changed = bytes.clone();
        for at in (0..bytes.len()).filter(|&at| bytes[at..].starts_with(old)) {
            changed[at..at + old.len()].copy_from_slice(new);
        }
        std::fs::write(&path, changed).unwrap();
        assert!(mindir::read(&path).unwrap_err().to_string().contains(message));
    }
}

#[test]
fn checkpoints_hold_the_weights_of_the_graph() {
    let module = mindir::read(&case("mlp.mindir")).unwrap();
    for file in ["mlp.ckpt", "mlp_crc.ckpt"] {
        let saved: BTreeMap<_, _> = read_tensors(&case(file)).unwrap().into_iter().collect();
        assert_eq!(saved.len(), module.weights.len() + 1);
        assert_eq!((saved["epoch"].shape(), saved["epoch"].get(0)), (&[][..], Scalar::Int(3)));
        for weight in module.weights.values() {
            assert_eq!(weight.initial, Initializer::Value(saved[&weight.name].clone()));
        }
    }
}

#[test]
fn a_checksum_finds_a_changed_weight() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut bytes) = (folder.path().join("bad.ckpt"), std::fs::read(case("mlp_crc.ckpt")).unwrap());
    bytes[100] ^= 1;
    std::fs::write(&path, bytes).unwrap();
    assert!(read_tensors(&path).unwrap_err().to_string().contains("bad.ckpt: it is damaged"));
}

#[test]
fn damaged_files_are_errors_that_name_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bad.mindir");
    for file in ["control_flow.mindir", "convnet.mindir", "arithmetic.mindir"] {
        let bytes = std::fs::read(case(file)).unwrap();
        std::fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
        assert!(mindir::read(&path).unwrap_err().to_string().contains("bad.mindir: it is truncated"));
        for at in (0..bytes.len()).step_by(23) {
            let mut changed = bytes.clone();
            changed[at] ^= 1 << (at % 7);
            std::fs::write(&path, changed).unwrap();
            assert!(mindir::read(&path).err().is_none_or(|error| error.place.contains("bad.mindir")));
        }
    }
}
