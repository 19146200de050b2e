//! Graphs and whole training steps that MindSpore exported, compiled, against the values that it gave.

use std::collections::BTreeMap;
use std::path::Path;

use anfora::{Model, Options, Tensor};

const TOLERANCE: f64 = 1e-5;

fn assert_close(what: &str, ours: &Tensor, expected: &Tensor) {
    assert_eq!((ours.dtype(), ours.shape()), (expected.dtype(), expected.shape()), "{what}");
    for (ours, expected) in ours.scalars().zip(expected.scalars()).map(|(a, b)| (a.as_f64(), b.as_f64())) {
        assert!(
            (ours - expected).abs() <= TOLERANCE * (1.0 + expected.abs()),
            "{what}: {ours} for {expected}"
        );
    }
}

fn replay(name: &str) {
    let case = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/mindspore").join(name);
    let model = Model::load(case.with_extension("mindir"), &Options::default()).unwrap();
    let recorded = BTreeMap::from_iter(anfora_formats::read_tensors(&case.with_extension("npz")).unwrap());
    let calls = (0..).take_while(|call| recorded.contains_key(&format!("call{call}.in0"))).count();
    assert!(calls > 0);
    for call in 0..calls {
        let group = |kind: &str| {
            let prefix = format!("call{call}.{kind}");
            recorded.iter().filter_map(move |(key, value)| Some((key.strip_prefix(&prefix)?, value)))
        };
        let outputs = model.run(&group("in").map(|(_, value)| value.clone()).collect::<Vec<_>>()).unwrap();
        assert_eq!(outputs.len(), group("out").count());
        for (ours, (name, expected)) in outputs.iter().zip(group("out")) {
            assert_close(&format!("call {call}, output {name}"), ours, expected);
        }
        for (name, expected) in group("param.") {
            assert_close(&format!("call {call}, weight {name}"), &model.weight(name).unwrap(), expected);
        }
    }
}

macro_rules! cases {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            replay(stringify!($name));
        }
    )*};
}

cases! {
    mlp lenet transformer control_flow dynamic assign convnet encoder activations arithmetic
    train_momentum train_rmsprop train_centered_rmsprop train_ftrl train_lenet train_transformer
    train_convnet train_encoder train_activations train_arithmetic
}
