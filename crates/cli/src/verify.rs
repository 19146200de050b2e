//! `anfora verify`.

use std::path::PathBuf;

use anfora::Error;
use anfora::rewrite::Verdict;
use clap::Args;

use crate::{fault, say, subject};

#[derive(Args)]
pub struct VerifyArgs {
    /// An .onnx, .mindir, .anf or .anfora file. Without one, only the rules are tried
    #[arg(required_unless_present = "rules")]
    model: Option<PathBuf>,
    /// How many steps to compare
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    steps: u16,
    #[command(flatten)]
    subject: subject::Choice,
}

pub fn verify(arguments: &VerifyArgs) -> Result<(), Error> {
    let (machine, mut failures) = (&arguments.subject.machine, Vec::new());
    for rule in machine.rewriting.rules() {
        let verdict = rule.test(machine.seed);
        say(format!("rule `{}` {verdict}", rule.name()));
        match verdict {
            Verdict::Fails(_) => failures.push(format!("`{}` is unsound", rule.name())),
            Verdict::Untested if arguments.model.is_none() => {
                failures.push(format!("`{}` is untested", rule.name()))
            }
            _ => {}
        }
    }
    if let Some(path) = &arguments.model {
        let subject = arguments.subject.load(path, arguments.steps.into(), 4)?;
        let verification = match &subject.trainer {
            Some(trainer) => trainer.verify(&subject.batches)?,
            None => subject.model.verify(&subject.batches)?,
        };
        say(&verification);
        failures.extend(verification.fault.map(|_| format!("{} is compiled wrongly", path.display())));
    }
    if failures.is_empty() { Ok(()) } else { Err(fault("verification failed", failures.join("; "))) }
}
