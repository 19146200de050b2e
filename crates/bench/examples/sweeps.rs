//! Takes one step of each saved trainer, and counts the sweeps that the JIT leaves to the interpreter.
//! `export_workloads.py` writes the files: `NAME.anfora`, and a batch and its loss in `NAME.npz`.

use std::error::Error;
use std::path::PathBuf;

use anfora::{Options, Trainer};
use anfora_cpu::SweepCounts;

/// Of the loss, as in the race.
const TOLERANCE: f64 = 2e-3;

fn main() -> Result<(), Box<dyn Error>> {
    println!("{:10} {:>9} {:>12} {:>11} {:>11}", "step", "compiled", "interpreted", "loss", "PyTorch's");
    let mut is_right = true;
    for path in std::env::args_os().skip(1).map(PathBuf::from) {
        let tensors = anfora_formats::read_tensors(&path.with_extension("npz"))?;
        let mut batch: Vec<_> = tensors.into_iter().map(|(_, tensor)| tensor).collect();
        let expected = batch.pop().ok_or("the batch's file is empty")?.get(0).as_f64();
        let before = SweepCounts::so_far();
        let loss = Trainer::load(&path, &Options::default())?.step(&batch)?;
        let after = SweepCounts::so_far();
        let (compiled, declined) = (after.compiled - before.compiled, after.declined - before.declined);
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        println!("{name:10} {compiled:9} {declined:12} {loss:11.6} {expected:11.6}");
        is_right &= compiled > 0 && declined == 0 && (loss - expected).abs() <= TOLERANCE * expected.abs();
    }
    if is_right { Ok(()) } else { Err("a sweep was interpreted, or a loss is wrong".into()) }
}
