//! The loop of `anfora train`, and the way back into it.

use std::num::NonZero;
use std::time::{Duration, Instant};

use anfora::{Error, Scores, Tensor, Trainer};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::batches::{BatchStream, Batching};
use super::folder::RunFolder;
use super::signals::Signals;
use crate::dataset::Dataset;
use crate::{fault, say};

/// Without `--checkpoint-every`, a crash costs about this much at most.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(300);

/// The steps since the last checkpoint are taken again to find a fault, if they took no longer.
const MAX_REPLAY: Duration = Duration::from_secs(60);

/// Weight initialisation assumes features of about 1. Above this size, the advice is to scale them.
const LARGE_FEATURE: f64 = 50.0;

/// A checkpoint is taken before its step is measured and recorded, and this note holds the step's loss.
/// So a run that is made longer has the metrics of one that was as long from the start.
const UNRECORDED: &str = "unrecorded_loss";
const EPOCH_LOSS: &str = "epoch_loss";
const EPOCH_ROWS: &str = "epoch_rows";

/// What a resumed run must share with the one that it continues: the note, what a difference is
/// called, and the value.
pub type Fact = (&'static str, &'static str, String);

pub enum RunOutcome {
    Finished,
    Interrupted { signal: u8 },
}

pub struct Run {
    pub trainer: Trainer,
    pub folder: RunFolder,
    pub data: Dataset,
    pub validation: Option<Dataset>,
    pub batching: Batching,
    pub stream: BatchStream,
    /// The trainer's steps before the run's first.
    pub start: u64,
    pub total: u64,
    pub checkpoint_every: Option<NonZero<u64>>,
    pub patience: Option<NonZero<u64>>,
    pub tally: Tally,
}

/// The loop's state between two steps.
#[derive(Default)]
pub struct Tally {
    unrecorded: Option<f64>,
    /// The sum over this epoch's rows so far, and their number.
    epoch_loss: f64,
    epoch_rows: f64,
    /// The step that the folder's checkpoint is of.
    saved: Option<u64>,
    /// The time that the steps since then have taken.
    unsaved: Duration,
}

impl Run {
    /// How many steps the run has taken.
    pub fn step(&self) -> u64 {
        self.trainer.steps().saturating_sub(self.start)
    }

    /// Goes to the folder's checkpoint if it has one, which must agree with `facts`.
    pub fn begin(&mut self, facts: Vec<Fact>) -> Result<(), Error> {
        let Some(checkpoint) = self.folder.checkpoint() else {
            self.trainer.notes().extend(facts.into_iter().map(|(note, _, value)| (note.into(), value)));
            return Ok(());
        };
        self.folder.restore(&mut self.trainer)?;
        let notes = self.trainer.notes();
        if let Some((_, what, _)) = facts.iter().find(|(note, _, value)| notes.get(*note) != Some(value)) {
            let advice = "repeat its command with --resume, or choose another --out";
            return Err(fault(checkpoint.display(), format!("that run had {what}: {advice}")));
        }
        let [unrecorded, epoch_loss, epoch_rows] =
            [UNRECORDED, EPOCH_LOSS, EPOCH_ROWS].map(|note| notes.get(note)?.parse().ok());
        let (step, total) = (self.step(), self.total);
        self.tally = Tally {
            unrecorded,
            epoch_loss: epoch_loss.unwrap_or(0.0),
            epoch_rows: epoch_rows.unwrap_or(0.0),
            saved: Some(step),
            unsaved: Duration::ZERO,
        };
        if step > total {
            return Err(fault(
                checkpoint.display(),
                format!("that run has taken {step} steps, and this one has only {total}"),
            ));
        }
        say(format!("resuming after step {step}"));
        Ok(())
    }

    pub fn go(&mut self) -> Result<RunOutcome, Error> {
        let style = ProgressStyle::with_template("{wide_bar} step {pos}/{len}  {msg}  {eta} left");
        let bar =
            ProgressBar::new(self.total).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let bar = bar.with_position(self.step()).with_finish(ProgressFinish::AndClear);
        bar.reset_eta();
        let signals = Signals::catch()?;
        loop {
            let started = Instant::now();
            self.record(&bar)?;
            if self.step() == self.total {
                return Ok(RunOutcome::Finished);
            }
            if self.patience.is_some_and(|patience| self.trainer.stalled() >= patience.get()) {
                bar.suspend(|| {
                    say(format!(
                        "stopping early: {} validations brought no lower loss",
                        self.trainer.stalled()
                    ))
                });
                return self.save().map(|()| RunOutcome::Finished);
            }
            if let Some(signal) = signals.caught() {
                return self.save().map(|()| RunOutcome::Interrupted { signal });
            }
            self.take_step()?;
            self.tally.unsaved += started.elapsed();
            bar.set_message(format!("loss {:.4}", self.tally.epoch_loss / self.tally.epoch_rows));
            bar.inc(1);
            let is_due = match self.checkpoint_every {
                Some(every) => self.step().is_multiple_of(every.get()),
                None => self.tally.unsaved > CHECKPOINT_INTERVAL,
            };
            if is_due || self.step() == self.total {
                self.save()?;
            }
        }
    }

    /// A failure, with the operator at fault if the last step has spoilt a weight. Only the state before
    /// that step can show it, so the run is repeated, from its checkpoint or with a trainer made `afresh`.
    pub fn traced(&mut self, error: Error, afresh: impl FnOnce(Dataset) -> Result<Trainer, Error>) -> Error {
        let is_spoilt = |(_, value): &(_, Tensor)| value.scalars().any(|x| !x.as_f64().is_finite());
        let last = self.step();
        if last == self.tally.saved.unwrap_or(0)
            || self.tally.unsaved > MAX_REPLAY
            || !self.trainer.model().weights().is_ok_and(|weights| weights.iter().any(is_spoilt))
        {
            return error;
        }
        let replay = || {
            let (optimizers, schedule) = (self.trainer.optimizers().to_vec(), self.trainer.schedule());
            match self.folder.checkpoint() {
                Some(path) => self.trainer.restore(path)?,
                None => {
                    self.trainer = afresh(self.data.clone())?;
                    self.trainer.forget_history();
                }
            }
            self.trainer.set_optimizers(optimizers)?;
            self.trainer.set_schedule(schedule)?;
            while self.step() + 1 < last {
                self.take_step()?;
            }
            self.trainer.why_not_finite(&self.data.batch(self.stream.after(self.trainer.examples()))?)
        };
        match replay() {
            Ok(Some(cause)) => Error::File(format!("{error}\nit began in step {last}: {cause}")),
            _ => error,
        }
    }

    /// A failure, with what can be done about it.
    pub fn explained(&self, error: Error) -> Error {
        let Some((step, path)) = self.tally.saved.zip(self.folder.checkpoint()) else { return error };
        Error::File(format!(
            "{error}\n{} holds step {step}, and --resume continues from there",
            path.display()
        ))
    }

    /// What to try, if the loss has not fallen.
    pub fn advice(&self) -> Result<Option<String>, Error> {
        if self.trainer.has_learned() != Some(false) {
            return Ok(None);
        }
        let (largest, rate) =
            (self.data.largest_feature()?, self.trainer.optimizer().get("lr").unwrap_or_default());
        let cause = match () {
            () if self.trainer.model().is_step() => "the model's own learning rate may not suit it".into(),
            () if largest > LARGE_FEATURE => {
                format!(
                    "the features are unscaled and reach {largest:.0}: scale them to about 1, or change --lr from {rate}"
                )
            }
            () => format!(
                "the learning rate {rate} may not suit it: try a tenth of it with --lr, or ten times as much"
            ),
        };
        Ok(Some(format!("warning: the loss has not fallen; {cause}")))
    }

    fn take_step(&mut self) -> Result<(), Error> {
        let (step, is_first) = (self.step() + 1, self.step().is_multiple_of(self.stream.epoch_steps()));
        let rows = self.stream.after(self.trainer.examples());
        let batch = self.data.batch(rows)?;
        let loss = self.trainer.step(&batch).map_err(|error| match error {
            Error::NonFiniteLoss | Error::NonFiniteGradient => {
                let what = if matches!(error, Error::NonFiniteLoss) { "the loss" } else { "a gradient" };
                let cause =
                    self.trainer.why_not_finite(&batch).ok().flatten().map(|cause| format!(": {cause}"));
                let advice = "a lower --lr, --max-grad-norm or smaller inputs may help";
                fault(
                    format!("step {step}"),
                    format!("{what} is not finite{}; {advice}", cause.unwrap_or_default()),
                )
            }
            other => in_rows(other, &self.data, rows),
        })?;
        let (tally, count) = (&mut self.tally, rows.len() as f64);
        if is_first {
            (tally.epoch_loss, tally.epoch_rows) = (0.0, 0.0);
        }
        (tally.epoch_loss, tally.epoch_rows) = (tally.epoch_loss + loss * count, tally.epoch_rows + count);
        tally.unrecorded = Some(loss);
        Ok(())
    }

    fn save(&mut self) -> Result<(), Error> {
        let Tally { unrecorded, epoch_loss, epoch_rows, .. } = self.tally;
        for (note, value) in
            [(UNRECORDED, unrecorded), (EPOCH_LOSS, Some(epoch_loss)), (EPOCH_ROWS, Some(epoch_rows))]
        {
            self.trainer
                .notes()
                .insert(note.into(), value.map(|value| format!("{value:?}")).unwrap_or_default());
        }
        self.folder.save(&mut self.trainer)?;
        (self.tally.saved, self.tally.unsaved) = (Some(self.step()), Duration::ZERO);
        Ok(())
    }

    /// Writes the last step's line, with the validation if the step ends an epoch or the run.
    fn record(&mut self, bar: &ProgressBar) -> Result<(), Error> {
        let Some(loss) = self.tally.unrecorded.take() else { return Ok(()) };
        let (step, per_epoch) = (self.step(), self.stream.epoch_steps());
        let (epoch, epochs) = (step.div_ceil(per_epoch), self.total.div_ceil(per_epoch));
        if !step.is_multiple_of(per_epoch) && step != self.total {
            return self.folder.record(step, epoch, loss, None);
        }
        if step == self.total {
            self.trainer.flush()?;
        }
        let scores = self.validate()?;
        self.folder.record(step, epoch, loss, scores)?;
        let (width, mean) = (epochs.to_string().len(), self.tally.epoch_loss / self.tally.epoch_rows);
        let mut line = format!("epoch {epoch:width$}/{epochs}  loss {mean:.4}");
        line.extend(scores.map(|scores| format!("  validation loss {:.4}", scores.loss)));
        line.extend(
            scores
                .and_then(|scores| scores.accuracy)
                .map(|share| format!("  accuracy {:.2}%", 100.0 * share)),
        );
        bar.suspend(|| say(line));
        Ok(())
    }

    fn validate(&mut self) -> Result<Option<Scores>, Error> {
        let Some(data) = &self.validation else { return Ok(None) };
        let rows: Vec<_> = (0..self.batching.used(data.len())).collect();
        let batches = rows.chunks(self.batching.size).map(|rows| data.batch(rows));
        self.trainer.validate(batches).map(Some).map_err(|error| in_rows(error, data, &rows))
    }
}

/// Traces a bad index in a batch back to its row of the file, where the row can be told.
fn in_rows(error: Error, data: &Dataset, rows: &[usize]) -> Error {
    let Error::OutOfRange { origin, what, value, allowed, .. } = &error else { return error };
    let is_culprit =
        |tensor: &Tensor| tensor.dtype().is_integer() && tensor.scalars().any(|held| held.as_i64() == *value);
    let row = rows
        .iter()
        .filter(|&&row| data.batch(&[row]).is_ok_and(|example| example.iter().any(is_culprit)))
        .min();
    let Some(&row) = row else { return error };
    fault(
        data.place(row),
        format!("{what} {value} is outside {} to {}, in {origin}", allowed.start, allowed.end - 1),
    )
}
