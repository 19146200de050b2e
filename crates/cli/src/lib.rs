//! The `anfora` command. It sits on top of the pipeline: it turns data files into batches, runs the training
//! loop and reports, and the `anfora` crate does all the compiling.

mod dataset;
mod explain;
mod export;
mod learner;
mod opt;
mod predict;
mod settings;
mod subject;
mod train;
mod training;
mod verify;

use std::ffi::OsString;
use std::io::Write;

use anfora::Error;
use clap::{Parser, Subcommand};

/// A training compiler. MODEL is an .onnx, .mindir, .anf or .anfora file.
#[derive(Parser)]
#[command(name = "anfora", bin_name = "anfora", version)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train a model on a table, on arrays or on images
    Train(Box<train::TrainArgs>),
    /// Compute a model's outputs
    Run(Box<predict::PredictArgs>),
    /// Write a training step to ship, or a model's weights
    Export(Box<export::ExportArgs>),
    /// Print a model's IR after the passes
    Opt(Box<opt::OptArgs>),
    /// Write a page on how a step is compiled, and where its time and memory go
    Explain(Box<explain::ExplainArgs>),
    /// Check compiled steps against the reference, or rules on random cases
    Verify(Box<verify::VerifyArgs>),
}

/// Runs a command line, whose first item is the program's name. The exit code is 0 for success, 2 for
/// wrong arguments, 1 for any other failure, and 128 plus the signal's number for a run that one stopped.
pub fn run(arguments: impl IntoIterator<Item: Into<OsString> + Clone>) -> u8 {
    let command = match CommandLine::try_parse_from(arguments) {
        Ok(arguments) => arguments.command,
        Err(complaint) => {
            _ = complaint.print();
            return complaint.exit_code() as u8;
        }
    };
    let outcome = match command {
        Command::Train(arguments) => match train::train(&arguments) {
            Ok(train::RunOutcome::Interrupted { signal }) => return 128 + signal,
            other => other.map(drop),
        },
        Command::Export(arguments) => export::export(&arguments),
        Command::Run(arguments) => predict::predict(&arguments),
        Command::Opt(arguments) => opt::opt(&arguments),
        Command::Explain(arguments) => explain::explain(&arguments),
        Command::Verify(arguments) => verify::verify(&arguments),
    };
    let Err(error) = outcome else { return 0 };
    _ = writeln!(std::io::stderr(), "error: {error}");
    if matches!(error, Error::Usage(_)) { 2 } else { 1 }
}

/// Prints a line. A reader that has gone away does not stop the work.
fn say(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stdout(), "{line}");
}

#[cfg(not(all(feature = "images", feature = "text")))]
fn left_out(feature: &str) -> String {
    format!("this build reads no {feature}: build it again without --no-default-features")
}

/// A fault in a file, or in a place within one.
fn fault(place: impl std::fmt::Display, why: impl std::fmt::Display) -> Error {
    Error::File(format!("{place}: {why}"))
}
