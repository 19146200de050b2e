//! Trainers. Python owns the hyperparameters and the schedule, and hands them to each call that uses them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anfora::{Error, Optimizer, Recipe, Schedule};
use pyo3::prelude::*;

use crate::collective::PyCollective;
use crate::error;
use crate::model::{Described, Incoming, Outgoing, PyModel, Settings, agreed, array, describe, tensors};
use crate::optimizer::{OptimizerSettings, optimizer};

/// A schedule's fields, in order.
type ScheduleFields = (String, u64, u64, f64, u64);
type Hyperparameters = (Vec<OptimizerSettings>, ScheduleFields);
type Notes = BTreeMap<String, String>;

fn set_hyperparameters(
    trainer: &mut anfora::Trainer,
    (optimizers, fields): &Hyperparameters,
) -> Result<(), Error> {
    let mut schedule = Schedule::default();
    (schedule.decay, schedule.warmup, schedule.steps, schedule.floor, schedule.start) =
        (fields.0.parse()?, fields.1, fields.2, fields.3, fields.4);
    trainer.set_schedule(schedule)?;
    trainer.set_optimizers(optimizers.iter().map(optimizer).collect::<Result<_, _>>()?)
}

#[pyclass(frozen, name = "Scores")]
pub struct PyScores(anfora::Scores);

#[pymethods]
impl PyScores {
    fn values(&self) -> (f64, Option<f64>) {
        (self.0.loss, self.0.accuracy)
    }
}

#[pyclass(frozen, name = "Trainer")]
pub struct PyTrainer(Mutex<anfora::Trainer>);

impl PyTrainer {
    /// The lock is taken without the interpreter's, which another thread's step may be waiting for.
    fn with<T: Send>(&self, py: Python<'_>, call: impl FnOnce(&mut anfora::Trainer) -> T + Send) -> T {
        py.detach(|| call(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

#[pymethods]
impl PyTrainer {
    /// `patterns` are those to train, to freeze and to spare decay.
    #[new]
    fn new(
        model: &Bound<'_, PyModel>,
        loss: &str,
        hyperparameters: Hyperparameters,
        accumulate: usize,
        patterns: (Vec<String>, Vec<String>, Vec<String>),
        class_axis: Option<i64>,
        precision: &str,
    ) -> PyResult<Self> {
        let (py, model) = (model.py(), model.get());
        let build = || {
            let first =
                hyperparameters.0.first().ok_or_else(|| Error::Usage("there is no optimizer".into()))?;
            let mut recipe = Recipe::new(loss.parse()?, optimizer(first)?);
            (recipe.accumulate, (recipe.train, recipe.freeze, recipe.no_decay)) = (accumulate, patterns);
            (recipe.class_axis, recipe.precision) = (class_axis, precision.parse()?);
            let mut trainer = anfora::Trainer::with_recipe(&model.0, &recipe)?;
            set_hyperparameters(&mut trainer, &hyperparameters).map(|()| Self(trainer.into()))
        };
        py.detach(build).map_err(error)
    }

    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf, settings: Settings) -> PyResult<Self> {
        py.detach(|| anfora::Trainer::load(path, &settings.options()?))
            .map(|trainer| Self(trainer.into()))
            .map_err(error)
    }

    fn join(&self, py: Python<'_>, collective: Bound<'_, PyAny>, shard: bool) -> PyResult<()> {
        let collective = PyCollective::new(collective)?;
        self.with(
            py,
            |trainer| if shard { trainer.join_sharded(collective) } else { trainer.join(collective) },
        )
        .map_err(error)
    }

    fn save(
        &self,
        py: Python<'_>,
        path: PathBuf,
        hyperparameters: Hyperparameters,
        notes: Notes,
        together: bool,
    ) -> PyResult<()> {
        let save = |trainer: &mut anfora::Trainer| {
            *trainer.notes() = notes;
            set_hyperparameters(trainer, &hyperparameters)?;
            if together { trainer.save_together(path) } else { trainer.save(path) }
        };
        self.with(py, save).map_err(error)
    }

    fn restore(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.with(py, |trainer| trainer.restore(path)).map_err(error)
    }

    fn hyperparameters(&self, py: Python<'_>) -> Hyperparameters {
        self.with(py, |trainer| {
            let spelled = |optimizer: &Optimizer| {
                (
                    optimizer.name().into(),
                    optimizer.settings().map(|(name, value)| (name.into(), value)).collect(),
                )
            };
            let Schedule { decay, warmup, steps, floor, start, .. } = trainer.schedule();
            (
                trainer.optimizers().iter().map(spelled).collect(),
                (decay.to_string(), warmup, steps, floor, start),
            )
        })
    }

    fn notes(&self, py: Python<'_>) -> Notes {
        self.with(py, |trainer| trainer.notes().clone())
    }

    fn model(&self, py: Python<'_>) -> PyModel {
        self.with(py, |trainer| PyModel(trainer.model().clone()))
    }

    fn batch(&self, py: Python<'_>) -> Vec<Described> {
        self.with(py, |trainer| describe(trainer.batch()))
    }

    fn steps(&self, py: Python<'_>) -> u64 {
        self.with(py, |trainer| trainer.steps())
    }

    fn examples(&self, py: Python<'_>) -> u64 {
        self.with(py, |trainer| trainer.examples())
    }

    /// `gather` gives the batch and the hyperparameters. If it fails, other ranks are told so too.
    fn step(&self, py: Python<'_>, gather: Bound<'_, PyAny>) -> PyResult<f64> {
        let gathered = gather.call0().and_then(|gathered| {
            let (batch, hyperparameters): (Vec<Incoming>, Hyperparameters) = gathered.extract()?;
            Ok((tensors(py, &batch)?, hyperparameters))
        });
        let (batch, hyperparameters) = gathered.inspect_err(|why| {
            let why = why.value(py).to_string();
            self.with(py, |trainer| trainer.refuse(&why));
        })?;
        let step = |trainer: &mut anfora::Trainer| {
            let ready = set_hyperparameters(trainer, &hyperparameters)
                .inspect_err(|why| trainer.refuse(&why.to_string()));
            ready.and_then(|()| trainer.step(&batch)).map_err(|why| {
                let cause = matches!(why, Error::NonFiniteLoss | Error::NonFiniteGradient)
                    .then(|| trainer.why_not_finite(&batch).ok().flatten());
                cause.flatten().map_or_else(|| why.to_string(), |cause| format!("{why}: {cause}"))
            })
        };
        self.with(py, step).map_err(error)
    }

    fn flush(&self, py: Python<'_>, hyperparameters: Hyperparameters) -> PyResult<()> {
        self.with(py, |trainer| set_hyperparameters(trainer, &hyperparameters).and_then(|()| trainer.flush()))
            .map_err(error)
    }

    fn evaluate<'py>(
        &self,
        py: Python<'py>,
        batch: Vec<Incoming>,
        gives_outputs: bool,
    ) -> PyResult<(PyScores, Vec<Outgoing<'py>>)> {
        let batch = tensors(py, &batch)?;
        let (scores, outputs) = self.with(py, |trainer| trainer.evaluate(&batch)).map_err(error)?;
        let outputs = outputs.iter().filter(|_| gives_outputs).map(|output| array(py, output));
        Ok((PyScores(scores), outputs.collect::<PyResult<_>>()?))
    }

    fn conclude_validation(&self, py: Python<'_>, parts: Vec<PyRef<'_, PyScores>>) -> PyResult<PyScores> {
        let parts: Vec<_> = parts.iter().map(|part| part.0).collect();
        self.with(py, |trainer| trainer.conclude_validation(&parts)).map(PyScores).map_err(error)
    }

    fn best(&self, py: Python<'_>) -> Option<(u64, f64)> {
        self.with(py, |trainer| trainer.best())
    }

    fn stalled(&self, py: Python<'_>) -> u64 {
        self.with(py, |trainer| trainer.stalled())
    }

    fn restore_best(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |trainer| trainer.restore_best()).map_err(error)
    }

    fn peak_memory(&self, py: Python<'_>, batch: Vec<Incoming>) -> PyResult<usize> {
        let batch = tensors(py, &batch)?;
        self.with(py, |trainer| trainer.peak_memory(&batch)).map_err(error)
    }

    fn summary(&self, py: Python<'_>) -> String {
        self.with(py, |trainer| trainer.summary())
    }

    fn curve(&self, py: Python<'_>) -> String {
        self.with(py, |trainer| trainer.curve())
    }

    fn verify(&self, py: Python<'_>, batch: Vec<Incoming>, steps: u16) -> PyResult<String> {
        let batches = vec![tensors(py, &batch)?; steps.into()];
        agreed(self.with(py, |trainer| trainer.verify(&batches)))
    }

    fn explain(&self, py: Python<'_>, batch: Vec<Incoming>) -> PyResult<String> {
        let batch = tensors(py, &batch)?;
        self.with(py, |trainer| trainer.explain(&batch)).map_err(error)
    }
}
