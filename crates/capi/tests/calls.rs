//! Compiles `calls.c` against the header and the shared library, and runs it.
#![cfg(unix)]

use std::path::Path;
use std::process::Command;

use anfora::{Loss, Model, Optimizer, Options, Trainer};

#[test]
fn c_trains_and_survives_wrong_calls() {
    let (folder, source) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let text = "weight w: f32[2] = 0;  fn main(x: f32[n, 2]) -> (y) { x @ w }";
    let model = Model::parse(text, &Options::default()).unwrap();
    model.set_layout(r#"{"classes":[]}"#.into());
    let sgd = Optimizer::new("sgd").unwrap().with("lr", 0.5).unwrap();
    Trainer::new(&model, Loss::MeanSquared, sgd).unwrap().save(folder.path().join("step.anfora")).unwrap();

    let library = std::env::current_exe().unwrap().parent().unwrap().display().to_string();
    let mut compile = Command::new("cc");
    compile.args(["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-o", "calls", "-I"]);
    compile.args([source.join("include"), source.join("tests/calls.c")]);
    compile.args(["-L", &library, "-lanfora_c", &format!("-Wl,-rpath,{library}")]);
    for mut command in [compile, Command::new(folder.path().join("calls"))] {
        // Cargo's search path would put an older build of the library first.
        let output = command.current_dir(&folder).env_remove("LD_LIBRARY_PATH").output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
        );
    }
    model.load_weights(folder.path().join("weights.safetensors")).unwrap();
    assert_eq!(model.weight("w").unwrap().as_slice::<f32>().unwrap(), [4.0, -2.0]);
}
