//! The files that a run leaves.
//!
//! Invariant: whenever the process dies, the folder holds a whole checkpoint or none, and the metrics
//! hold at least the lines that the checkpoint counts. A run that is being replaced stays whole until
//! the new one has finished, whose two growing files have `.new` in their names until then.
//! No input, and no file that a run has not written, is ever removed or replaced.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anfora::{Error, Scores, Trainer};
use anfora_formats::file;

use super::authorship::written_by_a_run;
use super::lock::lock;
use crate::dataset::{DataLayout, LAYOUT};
use crate::settings::Sources;
use crate::{fault, say};

pub const METRICS: &str = "metrics.jsonl";
pub const CHECKPOINT: &str = "checkpoint.safetensors";
pub const NEW_METRICS: &str = "metrics.new.jsonl";
pub const NEW_CHECKPOINT: &str = "checkpoint.new.safetensors";
pub const WEIGHTS: &str = "weights.safetensors";
pub const ONNX: &str = "model.onnx";
pub const CLASSES: &str = "classes.json";
pub const CURVE: &str = "loss.svg";
/// What only a run that has reached its end leaves.
const RESULTS: [&str; 5] = [WEIGHTS, ONNX, CLASSES, CURVE, LAYOUT];

/// The checkpoint's note of how many bytes of metrics belong to it.
pub const METRICS_BYTES: &str = "metrics_bytes";

pub struct RunFolder {
    path: PathBuf,
    /// The files that earlier runs have left, and the results that this one will.
    old: Vec<&'static str>,
    results: Vec<&'static str>,
    /// The model that the trained weights go back into.
    original: Option<PathBuf>,
    metrics_name: &'static str,
    checkpoint_name: &'static str,
    /// Whether the folder's checkpoint is this run's.
    has_checkpoint: bool,
    /// Opened at the first step, so that a run that cannot start changes nothing.
    metrics: Option<File>,
    metrics_bytes: u64,
    /// Keeps other runs out until the process ends.
    lock: Option<File>,
}

impl RunFolder {
    pub fn claim(path: &Path, overwrite: bool, resume: bool, sources: &Sources) -> Result<Self, Error> {
        if path.exists() && !path.is_dir() {
            return Err(fault(path.display(), "--out must be a folder, but this is a file"));
        }
        let lock = lock(path)?;
        let old = written_by_a_run(path);
        old.iter().try_for_each(|name| sources.spare(&path.join(name), "--out"))?;
        let has = |name: &str| old.contains(&name);
        let result = RESULTS.into_iter().find(|name| has(name));
        let any = result.or([CHECKPOINT, METRICS].into_iter().find(|name| has(name)));
        let replaces = overwrite && (result.is_some() || has(NEW_METRICS));
        let (metrics_name, checkpoint_name, has_checkpoint) = match any {
            _ if resume && has(NEW_CHECKPOINT) => {
                (if has(NEW_METRICS) { NEW_METRICS } else { METRICS }, NEW_CHECKPOINT, true)
            }
            _ if resume && has(CHECKPOINT) && !replaces => (METRICS, CHECKPOINT, true),
            None => (METRICS, CHECKPOINT, false),
            Some(_) if overwrite => (NEW_METRICS, NEW_CHECKPOINT, false),
            Some(METRICS) if resume => (METRICS, CHECKPOINT, false),
            Some(name) => {
                let advice = match (has(CHECKPOINT), resume) {
                    (true, _) => {
                        "continue it with --resume, choose another --out, or replace it with --overwrite"
                    }
                    (_, true) => {
                        "it has no checkpoint to resume from; choose another --out, or replace it with --overwrite"
                    }
                    _ => "choose another --out, or replace it with --overwrite",
                };
                return Err(fault(path.display(), format!("it already holds a run ({name}): {advice}")));
            }
        };
        Ok(Self {
            path: path.into(),
            old,
            results: Vec::new(),
            original: None,
            metrics_name,
            checkpoint_name,
            has_checkpoint,
            metrics: None,
            metrics_bytes: 0,
            lock,
        })
    }

    /// Settles which results the run leaves, and refuses if some other file has one of its names.
    pub fn reserve(
        &mut self,
        layout: &DataLayout,
        original: Option<PathBuf>,
        sources: &Sources,
    ) -> Result<(), Error> {
        let optional =
            [(ONNX, original.is_some()), (CLASSES, layout.classes.is_some()), (LAYOUT, layout.has_inputs())];
        self.results = vec![WEIGHTS, METRICS, CHECKPOINT, CURVE];
        self.results.extend(optional.into_iter().filter(|(_, is_written)| *is_written).map(|(name, _)| name));
        self.original = original;
        for name in
            self.results.iter().chain(&[NEW_METRICS, NEW_CHECKPOINT]).filter(|name| !self.old.contains(name))
        {
            let path = self.path.join(name);
            sources.spare(&path, "--out")?;
            if path.symlink_metadata().is_ok() {
                return Err(fault(
                    path.display(),
                    "no run here has written it, and this one would replace it: choose another --out",
                ));
            }
        }
        Ok(())
    }

    pub fn checkpoint(&self) -> Option<PathBuf> {
        self.has_checkpoint.then(|| self.path.join(self.checkpoint_name))
    }

    /// Takes a trainer to the checkpoint, and the metrics back to the same step.
    pub fn restore(&mut self, trainer: &mut Trainer) -> Result<(), Error> {
        trainer.restore(self.path.join(self.checkpoint_name))?;
        self.metrics_bytes =
            trainer.notes().get(METRICS_BYTES).and_then(|bytes| bytes.parse().ok()).unwrap_or(0);
        let path = self.path.join(self.metrics_name);
        if path.metadata().map_or(0, |file| file.len()) < self.metrics_bytes {
            say(format!("note: {} has lost lines, which stay missing", path.display()));
            let left = fs::read(path).unwrap_or_default();
            self.metrics_bytes = left.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at as u64 + 1);
        }
        Ok(())
    }

    pub fn save(&mut self, trainer: &mut Trainer) -> Result<(), Error> {
        self.metrics()?.sync_all().map_err(|why| self.unwritable(self.metrics_name, why))?;
        trainer.notes().insert(METRICS_BYTES.into(), self.metrics_bytes.to_string());
        trainer.save(self.path.join(self.checkpoint_name))?;
        self.has_checkpoint = true;
        Ok(())
    }

    pub fn record(&mut self, step: u64, epoch: u64, loss: f64, scores: Option<Scores>) -> Result<(), Error> {
        let mut line = serde_json::json!({ "step": step, "epoch": epoch, "loss": loss });
        if let Some(scores) = scores {
            line["validation_loss"] = scores.loss.into();
            scores.accuracy.inspect(|&accuracy| line["validation_accuracy"] = accuracy.into());
        }
        let line = format!("{line}\n");
        self.metrics()?.write_all(line.as_bytes()).map_err(|why| self.unwritable(self.metrics_name, why))?;
        self.metrics_bytes += line.len() as u64;
        Ok(())
    }

    fn metrics(&mut self) -> Result<&mut File, Error> {
        let file = match self.metrics.take() {
            Some(file) => file,
            None => self.open()?,
        };
        Ok(self.metrics.insert(file))
    }

    /// Clears away what a run that died has left, and opens the metrics where they go on.
    fn open(&mut self) -> Result<File, Error> {
        let is_new = self.lock.is_none() && !self.has_checkpoint && self.metrics_name == METRICS;
        fs::create_dir_all(&self.path)
            .map_err(|why| fault(self.path.display(), format!("cannot make it: {why}")))?;
        if self.lock.is_none() {
            self.lock = lock(&self.path)?;
        }
        let ours = || RESULTS.iter().chain(&[CHECKPOINT, NEW_CHECKPOINT]);
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.ends_with(".draft") && ours().any(|ours| name.starts_with(&format!(".{ours}."))) {
                self.remove(&name)?;
            }
        }
        if !self.has_checkpoint {
            self.remove(NEW_CHECKPOINT)?;
        }
        let open = || {
            // Of two runs that start in one new folder, the second fails here or at the lock.
            let mut options = File::options();
            let mut file = options
                .write(true)
                .create(true)
                .create_new(is_new)
                .open(self.path.join(self.metrics_name))?;
            file.set_len(self.metrics_bytes)?;
            file.seek(SeekFrom::End(0)).map(|_| file)
        };
        open().map_err(|why| self.unwritable(self.metrics_name, why))
    }

    fn remove(&self, name: &str) -> Result<(), Error> {
        match fs::remove_file(self.path.join(name)) {
            Err(why) if why.kind() != io::ErrorKind::NotFound => Err(self.unwritable(name, why)),
            _ => Ok(()),
        }
    }

    fn unwritable(&self, name: &str, why: io::Error) -> Error {
        fault(self.path.join(name).display(), format!("cannot write it: {why}"))
    }

    /// Writes the results after the last checkpoint, and gives the names of the run's files.
    pub fn finish(&mut self, trainer: &Trainer) -> Result<Vec<&'static str>, Error> {
        self.metrics()?.sync_all().map_err(|why| self.unwritable(self.metrics_name, why))?;
        let (model, layout) = (trainer.model(), DataLayout::of(trainer.model())?);
        trainer.conclude(&self.path.join(self.checkpoint_name))?;
        for &name in &self.results {
            let path = self.path.join(name);
            match (name, &self.original) {
                (WEIGHTS, _) => model.save(path)?,
                (ONNX, Some(original)) => model.save_onnx(original, path)?,
                (CURVE, _) => file::write(&path, |out| out.write_all(trainer.curve().as_bytes()))?,
                (CLASSES, _) => {
                    file::write(&path, |out| writeln!(out, "{}", serde_json::json!(layout.classes)))?
                }
                (LAYOUT, _) => file::write(&path, |out| writeln!(out, "{}", layout.to_json()))?,
                _ => {}
            }
        }
        let mut stale =
            RESULTS.into_iter().filter(|name| self.old.contains(name) && !self.results.contains(name));
        stale.try_for_each(|name| self.remove(name))?;
        // `claim` relies on this order.
        for (from, to) in [(self.metrics_name, METRICS), (self.checkpoint_name, CHECKPOINT)] {
            if from != to {
                file::rename(&self.path.join(from), &self.path.join(to))
                    .map_err(|why| self.unwritable(to, why))?;
            }
        }
        self.remove(NEW_METRICS)?;
        Ok(self.results.clone())
    }
}
