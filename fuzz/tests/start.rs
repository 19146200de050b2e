//! Without `cargo fuzz` the targets have no coverage to follow, but they still run the inputs that they are given.

use std::process::Command;

const TARGETS: [&str; 8] = [
    env!("CARGO_BIN_EXE_anf"),
    env!("CARGO_BIN_EXE_ckpt"),
    env!("CARGO_BIN_EXE_mindir"),
    env!("CARGO_BIN_EXE_onnx"),
    env!("CARGO_BIN_EXE_rules"),
    env!("CARGO_BIN_EXE_saved"),
    env!("CARGO_BIN_EXE_table"),
    env!("CARGO_BIN_EXE_tensors"),
];

#[test]
fn every_target_runs_an_input() {
    anfora_fuzz::as_file("input", b"fn main(x: f32[2]) { x }", |input| {
        for target in TARGETS {
            let output = Command::new(target).arg(input).output().unwrap();
            let log = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success() && log.contains("Executed"), "{target}: {log}");
        }
    });
}
