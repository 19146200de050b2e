//! `anfora explain`.

use std::io::Write;
use std::path::PathBuf;

use anfora::Error;
use anfora_formats::file;
use clap::Args;

use crate::{say, subject};

#[derive(Args)]
pub struct ExplainArgs {
    /// An .onnx, .mindir, .anf or .anfora file
    model: PathBuf,
    /// The page to write
    #[arg(long, value_name = "REPORT.html")]
    out: PathBuf,
    #[command(flatten)]
    subject: subject::Choice,
}

pub fn explain(arguments: &ExplainArgs) -> Result<(), Error> {
    if !matches!(file::extension(&arguments.out).as_str(), "html" | "htm") {
        return Err(Error::Usage("--out must end in .html".into()));
    }
    arguments.subject.sources(&arguments.model).spare(&arguments.out, "--out")?;
    let subject = arguments.subject.load(&arguments.model, 1, 32)?;
    let page = match &subject.trainer {
        Some(trainer) => trainer.explain(&subject.batches[0])?,
        None => subject.model.explain(&subject.batches[0])?,
    };
    file::write(&arguments.out, |file| file.write_all(page.as_bytes()))?;
    say(format!("wrote {}", arguments.out.display()));
    Ok(())
}
