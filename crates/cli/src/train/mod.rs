//! `anfora train`.

mod authorship;
mod batches;
mod folder;
mod lock;
mod run;
mod signals;
mod upgrade;

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Instant;

use anfora::{Error, Model, Trainer};
use batches::{BatchStream, Batching};
use clap::{ArgGroup, Args};
use folder::RunFolder;
pub use run::RunOutcome;
use run::{Fact, Run};

use crate::dataset::{DataLayout, Dataset, Reading, Wanted, abridged, shuffled};
use crate::learner::{Learner, description};
use crate::settings::{MachineArgs, fixed_batch};
use crate::training::Training;
use crate::{fault, say};

#[derive(Args)]
#[command(group(ArgGroup::new("validates").args(["holdout", "validation"])))]
pub struct TrainArgs {
    /// An .onnx, .mindir, .anf or .anfora file
    model: PathBuf,
    /// A table (.csv, .tsv or .jsonl), arrays named after the model's inputs (.npz or .safetensors), or a folder of images by class
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The columns or the array to predict [default: one whose name or place leaves no doubt]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    target: Vec<String>,
    /// The folder for weights.safetensors, metrics.jsonl and, for an ONNX model, model.onnx
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Replace a run that is already in that folder
    #[arg(long)]
    overwrite: bool,
    /// Continue the run in that folder from its checkpoint, to the same bits as an unbroken one
    #[arg(long)]
    resume: bool,
    /// Write a checkpoint after every N steps [default: every five minutes, at Ctrl-C and at the end]
    #[arg(long, value_name = "N")]
    checkpoint_every: Option<NonZero<u64>>,
    /// Passes over the data [default: 1]
    #[arg(long, value_name = "N")]
    epochs: Option<NonZero<u64>>,
    /// Stop after this many steps, however many epochs that takes
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    steps: Option<NonZero<u64>>,
    /// Rows in a step [default: 32]
    #[arg(long, value_name = "N")]
    batch_size: Option<NonZero<usize>>,
    /// Take the rows in the file's order
    #[arg(long)]
    no_shuffle: bool,
    /// Keep this share of the rows out of training, and measure on them after each epoch
    #[arg(long, value_name = "SHARE", value_parser = share)]
    holdout: Option<f64>,
    /// Measure on this file after each epoch
    #[arg(long, value_name = "FILE")]
    validation: Option<PathBuf>,
    /// Leave the weights that had the lowest validation loss, and not the last ones
    #[arg(long, requires = "validates")]
    keep_best: bool,
    /// Stop once this many epochs in a row have not lowered the validation loss
    #[arg(long, value_name = "N", requires = "validates")]
    patience: Option<NonZero<u64>>,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    training: Training,
    #[command(flatten)]
    machine: MachineArgs,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| 0.0 < *share && *share < 1.0).ok_or("expected a number between 0 and 1")
}

pub fn train(arguments: &TrainArgs) -> Result<RunOutcome, Error> {
    let started = Instant::now();
    let mut run = arguments.prepare()?;
    let first = run.step();
    let ending = run.go().map_err(|error| {
        let afresh = |mut data| {
            Learner::open(&arguments.model, &arguments.machine, &arguments.training)?
                .into_trainer(Some(&mut data))
        };
        let error = run.traced(error, afresh);
        run.explained(error)
    })?;
    if let RunOutcome::Interrupted { .. } = ending {
        say(format!("stopped and saved after step {}; the same command with --resume continues", run.step()));
        return Ok(ending);
    }
    run.trainer.flush()?;
    if arguments.keep_best {
        run.trainer.restore_best().map_err(|why| fault("--keep-best", why))?;
        let (steps, loss) = run.trainer.best().unwrap_or_default();
        say(format!("keeping the weights of step {}, with validation loss {loss:.4}", steps - run.start));
    }
    let written = run.folder.finish(&run.trainer);
    let written = written.map_err(|error| run.explained(error))?.join(", ");
    let (steps, seconds) = (run.step() - first, started.elapsed().as_secs_f64());
    say(format!("{steps} steps in {seconds:.2} s; wrote {written} to {}", arguments.out.display()));
    run.advice()?.iter().for_each(say);
    Ok(ending)
}

/// A checksum of a model's weights.
fn fingerprint(model: &Model) -> Result<String, Error> {
    let mut sum = crc32fast::Hasher::new();
    model.weights()?.iter().for_each(|(_, value)| sum.update(value.bytes()));
    Ok(format!("{:08x}", sum.finalize()))
}

impl TrainArgs {
    /// Checks all that can be checked, and changes no file.
    fn prepare(&self) -> Result<Run, Error> {
        let others = [&self.validation, &self.reading.tokenizer, &self.training.choice.head];
        let sources = self.machine.sources(&self.model, others.into_iter().flatten().chain([&self.data]));
        let mut folder = RunFolder::claim(&self.out, self.overwrite, self.resume, &sources)?;
        let learner = Learner::open(&self.model, &self.machine, &self.training)?;
        if !learner.has_target() && !self.target.is_empty() {
            return Err(Error::Usage("the model's output is the loss, so there is no --target".into()));
        }
        let target = learner.has_target().then_some(&self.target[..]);
        let mut data = learner.read(&self.reading, &self.data, target)?;
        let mut trainer = learner.into_trainer(Some(&mut data))?;
        let (start, mut first_weights) = (trainer.steps(), Some(fingerprint(trainer.model())?));
        let mut original = self.original(trainer.model());
        let earlier = folder.checkpoint().and_then(|path| Some((upgrade::notes(&path)?, path)));
        if let Some((_, path)) = &earlier
            && let Some(older) = upgrade::older_trainer(self, &mut trainer, path)?
        {
            first_weights =
                first_weights.filter(|_| older.model().weight_names().eq(trainer.model().weight_names()));
            original = original.filter(|_| self.training.choice.head.is_none());
            trainer = older;
            data.fit_target(&trainer)?;
            data.record_layout(&trainer)?;
        }
        folder.reserve(&DataLayout::of(trainer.model())?, original, &sources)?;
        trainer.forget_history();
        say(description(&trainer, Some(&data)));
        data.notes.iter().for_each(say);

        let (data, validation) = self.divide(data, &trainer)?;
        // The first release gave a model that is fixed at one row batches of one.
        let asked = self
            .batch_size
            .map(NonZero::get)
            .or(earlier.as_ref().and_then(|(notes, _)| notes.get("batch_size")?.parse().ok()));
        let batching = self.batching(trainer.model(), asked, [&data].into_iter().chain(&validation))?;
        let held_out = validation.as_ref().map(|rows| format!(", and {} to validate on", rows.len()));
        say(format!("{} rows in batches of {}{}", data.len(), batching.size, held_out.unwrap_or_default()));
        if let Some(classes) = &data.classes {
            say(format!("{} classes: {}", classes.len(), abridged(classes)));
        }

        let mut first_rows: Vec<_> = (0..batching.used(data.len()).min(batching.size)).collect();
        first_rows[0] = data.longest().unwrap_or(0);
        let peak = trainer.peak_memory(&data.batch(&first_rows)?)?;
        say(format!(
            "each step needs {:.1$} MB for temporaries",
            peak as f64 / 1e6,
            if peak < 1_000_000 { 3 } else { 1 }
        ));

        let stream = BatchStream::new(data.len(), batching, (!self.no_shuffle).then_some(self.machine.seed));
        let whole_epochs = stream.epoch_steps().saturating_mul(self.epochs.map_or(1, NonZero::get));
        let mut run = Run {
            start,
            total: self.steps.map_or(whole_epochs, NonZero::get),
            checkpoint_every: self.checkpoint_every,
            patience: self.patience,
            tally: Default::default(),
            trainer,
            folder,
            data,
            validation,
            batching,
            stream,
        };
        run.begin(self.facts(&run, first_weights)?)?;
        run.trainer.notes().extend(earlier.map(|_| (upgrade::BEGUN.into(), "1".into())));
        run.trainer.keep_best(self.keep_best);
        self.set_hyperparameters(&mut run)?;
        Ok(run)
    }

    /// The ONNX file that the results go back into, if the model came from one and its head can follow.
    fn original(&self, model: &Model) -> Option<PathBuf> {
        let original = model.is_onnx().then(|| self.model.clone())?;
        let obstacle = model.check_heads(&original).err();
        obstacle
            .inspect(|why| say(format!("warning: the run will leave no model.onnx, because of {why}")))
            .is_none()
            .then_some(original)
    }

    /// The trainer itself compares the graph, the loss and the optimizer.
    fn facts(&self, run: &Run, first_weights: Option<String>) -> Result<Vec<Fact>, Error> {
        let validation = run.validation.as_ref().map(Dataset::fingerprint).transpose()?;
        let first_weights =
            first_weights.map(|sum| ("first_weights", "another model, with other first weights", sum));
        let facts = [
            ("data", "other data", run.data.fingerprint()?),
            ("validation", "other validation data", validation.unwrap_or_default()),
            ("batch_size", "another --batch-size", run.batching.size.to_string()),
            ("shuffles", "another order of the rows (--no-shuffle)", (!self.no_shuffle).to_string()),
        ];
        // Another seed changes the initial weights too, so the seed is reported first.
        let seed = ("seed", "another --seed", self.machine.seed.to_string());
        Ok([seed].into_iter().chain(first_weights).chain(facts).collect())
    }

    /// A resumed run keeps its hyperparameters and its schedule, unless the options state others.
    fn set_hyperparameters(&self, run: &mut Run) -> Result<(), Error> {
        let trainer = &mut run.trainer;
        let (optimizers, schedule) = (trainer.optimizers().to_vec(), trainer.schedule());
        self.training.set_hyperparameters(trainer)?;
        self.training.set_schedule(trainer, run.start, Some(run.total))?;
        if let Some((old, new)) = optimizers.iter().zip(trainer.optimizers()).find(|(old, new)| old != new) {
            say(format!("note: continuing with {new}, in place of {old}"));
        }
        if run.folder.checkpoint().is_some() && schedule != trainer.schedule() {
            say("note: continuing with another schedule than the run had so far");
        } else if self.resume && run.folder.checkpoint().is_none() {
            say("note: there is no checkpoint to resume from, so the run starts at its beginning");
        }
        Ok(())
    }

    /// The rows to train on, and those to validate on.
    fn divide(&self, data: Dataset, trainer: &Trainer) -> Result<(Dataset, Option<Dataset>), Error> {
        if let Some(path) = &self.validation {
            let target = Some(&data.target[..]).filter(|names| !names.is_empty());
            let wanted = Wanted { inputs: trainer.model().inputs(), target, like: Some(&data) };
            let mut validation = Dataset::read(path, wanted)?;
            validation.fit_target(trainer)?;
            return Ok((data, Some(validation)));
        }
        let Some(share) = self.holdout else { return Ok((data, None)) };
        let count = (share * data.len() as f64).round() as usize;
        if count == 0 || count == data.len() {
            return Err(Error::Usage(format!("--holdout {share} cannot divide {} rows", data.len())));
        }
        let mut kept = shuffled(data.len(), self.machine.seed, 0);
        let mut held = kept.split_off(data.len() - count);
        kept.sort_unstable();
        held.sort_unstable();
        Ok((data.subset(&kept)?, Some(data.subset(&held)?)))
    }

    fn batching<'a>(
        &self,
        model: &Model,
        asked: Option<usize>,
        sets: impl Iterator<Item = &'a Dataset>,
    ) -> Result<Batching, Error> {
        // A trainer runs the model on one group of rows after another, where it can join their outputs.
        let takes_several =
            !model.is_step() && model.batch_output().as_ref() != model.outputs().first().map(|port| &port.ty);
        let Some(size) = fixed_batch(model).filter(|&size| size != 1 || !takes_several) else {
            return Ok(Batching { size: asked.unwrap_or(32), multiple: 1 });
        };
        let fact = format!("the model takes only batches of {size}");
        let advice = "export it with a dynamic batch axis";
        if asked.is_some_and(|asked| asked != size && !(takes_several && asked.is_multiple_of(size)))
            || size == 0
        {
            let other =
                if takes_several { "give --batch-size a multiple of that" } else { "leave --batch-size out" };
            return Err(fault(self.model.display(), format!("{fact}: {advice}, or {other}")));
        }
        for data in sets {
            match data.len() % size {
                _ if data.len() < size => {
                    return Err(fault(
                        self.model.display(),
                        format!("{fact}, and has {} rows: {advice}", data.len()),
                    ));
                }
                0 => {}
                rest => say(format!("note: {fact}, so each pass leaves out {rest} of {} rows", data.len())),
            }
        }
        Ok(Batching { size: asked.unwrap_or(size), multiple: size })
    }
}
