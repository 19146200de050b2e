//! The files that a run leaves.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anfora::{Error, Model};
use anfora_formats::{file, onnx, safetensors};

use super::learner::Scores;
use crate::fault;

const WEIGHTS: &str = "weights.safetensors";
const METRICS: &str = "metrics.jsonl";
const ONNX: &str = "model.onnx";
const CLASSES: &str = "classes.json";

pub struct Folder {
    path: PathBuf,
    /// Where the metrics grow. A run that is being replaced stays whole until the new one has finished.
    metrics_name: &'static str,
    /// Opened at the first step, so that a run that cannot start leaves nothing.
    metrics: Option<File>,
}

impl Folder {
    pub fn claim(path: &Path, overwrite: bool) -> Result<Self, Error> {
        if path.exists() && !path.is_dir() {
            return Err(fault(path.display(), "--out must be a folder, but this is a file"));
        }
        let metrics_name =
            match [WEIGHTS, METRICS, ONNX, CLASSES].iter().find(|name| path.join(name).exists()) {
                None => METRICS,
                Some(_) if overwrite => "metrics.new.jsonl",
                Some(name) => {
                    let advice = "choose another --out, or replace it with --overwrite";
                    return Err(fault(path.display(), format!("it already holds a run ({name}): {advice}")));
                }
            };
        Ok(Self { path: path.into(), metrics_name, metrics: None })
    }

    pub fn record(&mut self, step: u64, epoch: u64, loss: f64, scores: Option<&Scores>) -> Result<(), Error> {
        let mut line = serde_json::json!({ "step": step, "epoch": epoch, "loss": loss });
        if let Some(scores) = scores {
            line["validation_loss"] = scores.loss.into();
            scores.accuracy.inspect(|&accuracy| line["validation_accuracy"] = accuracy.into());
        }
        self.append(&format!("{line}\n")).map_err(|why| self.unwritable(self.metrics_name, why))
    }

    fn append(&mut self, line: &str) -> io::Result<()> {
        let file = match &mut self.metrics {
            Some(file) => file,
            none => {
                fs::create_dir_all(&self.path)?;
                let path = self.path.join(self.metrics_name);
                // Of two runs that start in one new folder, the second fails here.
                none.insert(if self.metrics_name == METRICS {
                    File::create_new(path)
                } else {
                    File::create(path)
                }?)
            }
        };
        file.write_all(line.as_bytes())
    }

    fn unwritable(&self, name: &str, why: io::Error) -> Error {
        fault(self.path.join(name).display(), format!("cannot write it: {why}"))
    }

    /// Saves the model that was read from `source`, and gives the names of the run's files.
    pub fn finish(
        self,
        model: &Model,
        source: &Path,
        classes: Option<&[String]>,
    ) -> Result<Vec<&'static str>, Error> {
        let (weights, mut written) = (model.weights()?, vec![WEIGHTS, METRICS]);
        // The last update can overflow without any loss having shown it.
        let has_nan = |tensor: &anfora::Tensor| match tensor.as_slice::<f32>() {
            Some(values) => values.iter().any(|value| value.is_nan()),
            None => tensor.scalars().any(|value| value.as_f64().is_nan()),
        };
        if let Some((name, _)) = weights.iter().find(|(_, value)| has_nan(value)) {
            return Err(fault(
                format!("weight `{name}`"),
                "it holds NaN, so no weights were saved; a lower --lr may help",
            ));
        }
        safetensors::write(&self.path.join(WEIGHTS), &weights)?;
        fs::rename(self.path.join(self.metrics_name), self.path.join(METRICS))
            .map_err(|why| self.unwritable(METRICS, why))?;
        if file::extension(source) == "onnx" {
            onnx::write(source, &weights, &self.path.join(ONNX))?;
            written.push(ONNX);
        }
        if let Some(classes) = classes {
            file::write(&self.path.join(CLASSES), |out| writeln!(out, "{}", serde_json::json!(classes)))?;
            written.push(CLASSES);
        }
        for stale in [ONNX, CLASSES]
            .into_iter()
            .filter(|name| !written.contains(name) && self.path.join(name).exists())
        {
            fs::remove_file(self.path.join(stale)).map_err(|why| self.unwritable(stale, why))?;
        }
        Ok(written)
    }
}
