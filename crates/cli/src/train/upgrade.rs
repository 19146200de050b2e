//! Runs that were begun in version 1 of the format, when no export was repaired and some targets got
//! another loss. They go on as they began.

use std::collections::BTreeMap;
use std::path::Path;

use anfora::{Error, Model, Trainer};

use super::TrainArgs;
use crate::say;

/// The note that marks the later checkpoints of such a run.
pub const BEGUN: &str = "begun_in_version";

/// A checkpoint's notes, if it is of such a run.
pub fn notes(checkpoint: &Path) -> Option<BTreeMap<String, String>> {
    let (version, notes) = Trainer::peek(checkpoint)?;
    (version == 1 || notes.contains_key(BEGUN)).then_some(notes)
}

/// The checkpoint's own trainer, if `trainer` differs from it in the ways that the releases do.
pub fn older_trainer(
    arguments: &TrainArgs,
    trainer: &mut Trainer,
    checkpoint: &Path,
) -> Result<Option<Trainer>, Error> {
    if trainer.restore(checkpoint).is_ok() {
        return Ok(None);
    }
    let older = Trainer::load(checkpoint, &arguments.machine.options())?;
    let has_other_loss = older.minimises() != trainer.minimises();
    let has_same_inputs = |a: &Model, b: &Model| {
        a.inputs().iter().map(|port| &port.name).eq(b.inputs().iter().map(|port| &port.name))
    };
    let is_same_run = has_same_inputs(older.model(), trainer.model())
        && older.optimizer().name() == trainer.optimizer().name()
        && if has_other_loss { arguments.training.loss.is_none() } else { trainer.model().is_onnx() };
    if is_same_run {
        say("note: an earlier release began this run, and it goes on with the step in its checkpoint");
    }
    Ok(is_same_run.then_some(older))
}
