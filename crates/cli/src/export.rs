//! `anfora export`.

use std::num::NonZero;
use std::path::PathBuf;

use anfora::Error;
use anfora_formats::file;
use clap::Args;

use crate::dataset::Reading;
use crate::learner::{Learner, description};
use crate::say;
use crate::settings::MachineArgs;
use crate::training::Training;

#[derive(Args)]
pub struct ExportArgs {
    /// An .onnx, .mindir, .anf or .anfora file, or a checkpoint
    model: PathBuf,
    /// An .anfora file for the whole step, or a .safetensors, .onnx or .anf file for the weights
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// For an .onnx file from a saved step: the ONNX model that the step was made from
    #[arg(long, value_name = "MODEL.onnx")]
    original: Option<PathBuf>,
    /// Choose the loss, and the size of a new head, for this data, as `train` does
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// The columns or the array to predict
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "data")]
    target: Vec<String>,
    /// The length of the --schedule
    #[arg(long, value_name = "N")]
    steps: Option<NonZero<u64>>,
    /// Has no effect, since a step is compiled for each size of batch that it meets
    #[arg(long, value_name = "N", hide = true)]
    batch_size: Option<NonZero<usize>>,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    training: Training,
    #[command(flatten)]
    machine: MachineArgs,
}

pub fn export(arguments: &ExportArgs) -> Result<(), Error> {
    let ExportArgs { model: source, out, original, training, machine, .. } = arguments;
    let others = [original, &arguments.data, &arguments.reading.tokenizer, &training.choice.head];
    machine.sources(source, others.into_iter().flatten()).spare(out, "--out")?;
    let usage = |why: &str| Err(Error::Usage(why.into()));
    let onnx = original.as_ref().or((file::extension(source) == "onnx").then_some(source));
    match (file::extension(out).as_str(), onnx) {
        (extension, _) if extension != "onnx" && original.is_some() => {
            return usage("--original is for an .onnx file");
        }
        ("anfora", _) => arguments.save_step()?,
        ("onnx" | "safetensors" | "anf", _) if *training != Training::default() => {
            return usage("the training options are for an .anfora file");
        }
        ("onnx", Some(original)) => machine.load(source)?.save_onnx(original, out)?,
        ("onnx", None) => return usage("name the ONNX model that the weights go into with --original"),
        ("safetensors" | "anf", _) => machine.load(source)?.save(out)?,
        _ => return usage("--out must end in .anfora, .safetensors, .onnx or .anf"),
    }
    say(format!("wrote {}", out.display()));
    Ok(())
}

impl ExportArgs {
    fn save_step(&self) -> Result<(), Error> {
        let learner = Learner::open(&self.model, &self.machine, &self.training)?;
        let target = learner.has_target().then_some(&self.target[..]);
        let mut data =
            self.data.as_ref().map(|file| learner.read(&self.reading, file, target)).transpose()?;
        let mut trainer = learner.into_trainer(data.as_mut())?;
        let start = trainer.steps();
        self.training.set_schedule(&mut trainer, start, self.steps.map(NonZero::get))?;
        trainer.forget_history();
        say(description(&trainer, data.as_ref()));
        trainer.save(&self.out)
    }
}
