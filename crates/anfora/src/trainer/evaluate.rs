//! Measurements that change no weight, and the best weights that validation has found.

use super::{Trainer, rows_of};
use crate::engine::Compiled;
use crate::saved::Exact;
use crate::{Error, Loss, Tensor};

/// How well a model does on some rows.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    pub rows: u64,
    /// What the loss is a mean over: for cross-entropy the labels that are not ignored, and else the rows.
    pub count: u64,
    pub loss: f64,
    /// For the two cross-entropies, the share of the answers that are right.
    pub accuracy: Option<f64>,
}

impl Trainer {
    /// The loss on a batch, as [`evaluate`](Self::evaluate) finds it.
    pub fn loss(&mut self, batch: &[Tensor]) -> Result<f64, Error> {
        Ok(self.evaluate(batch)?.0.loss)
    }

    /// The scores and the model's outputs for a batch. Dropout is off, and nothing changes, not even
    /// what the model itself writes.
    pub fn evaluate(&mut self, batch: &[Tensor]) -> Result<(Scores, Vec<Tensor>), Error> {
        let (objective, batch) = self.fitted(batch)?;
        let compiled = match &mut self.evaluation {
            Some((known, compiled)) if *known == objective => compiled,
            other => {
                let module = objective.attach_scores(&self.model, self.model.evaluation_module()?)?;
                &mut other.insert((objective, Compiled::new(module, &self.model.definition.compiler)?)).1
            }
        };
        let mut outputs = self.model.run_on_copies(compiled, &batch)?;
        let [loss, accuracy] = [(); 2].map(|()| outputs.remove(0).get(0).as_f64());
        let accuracy =
            matches!(objective.loss, Loss::CrossEntropy | Loss::BinaryCrossEntropy).then_some(accuracy);
        let rows = rows_of(&batch);
        Ok((Scores { rows, count: objective.labels(&batch).unwrap_or(rows), loss, accuracy }, outputs))
    }

    /// The scores over all the rows of these batches. If the loss is the lowest so far, the weights
    /// are kept for [`restore_best`](Self::restore_best).
    pub fn validate<B: AsRef<[Tensor]>>(
        &mut self,
        batches: impl IntoIterator<Item = Result<B, Error>>,
    ) -> Result<Scores, Error> {
        let parts = batches.into_iter().map(|batch| Ok(self.evaluate(batch?.as_ref())?.0));
        let parts = parts.collect::<Result<Vec<_>, Error>>()?;
        self.conclude_validation(&parts)
    }

    /// The second half of `validate`, for callers who evaluate the batches themselves.
    #[doc(hidden)]
    pub fn conclude_validation(&mut self, parts: &[Scores]) -> Result<Scores, Error> {
        let (rows, parts) =
            (parts.iter().map(|part| part.rows).sum(), || parts.iter().filter(|part| part.count > 0));
        let count: u64 = parts().map(|part| part.count).sum();
        if count == 0 {
            return Err(Error::Usage(format!(
                "there are no {} to validate on",
                if rows == 0 { "rows" } else { "labels" }
            )));
        }
        let loss = parts().map(|part| part.loss * part.count as f64).sum::<f64>() / count as f64;
        let right: Option<f64> = parts().map(|part| Some(part.accuracy? * part.count as f64)).sum();
        if loss < self.best().map_or(f64::INFINITY, |(_, lowest)| lowest) {
            self.best_weights = self.model.weights()?;
            (self.progress.best, self.progress.stalled) = (Some((self.steps(), Exact(loss))), 0);
        } else {
            self.progress.stalled += 1;
        }
        self.progress.curve.add_validation(loss);
        Ok(Scores { rows, count, loss, accuracy: right.map(|right| right / count as f64) })
    }

    /// The number of steps at which validation found its lowest loss, and that loss.
    pub fn best(&self) -> Option<(u64, f64)> {
        self.progress.best.map(|(steps, loss)| (steps, loss.0))
    }

    /// How many validations in a row have failed to lower that loss. Stop early when it is too many.
    pub fn stalled(&self) -> u64 {
        self.progress.stalled
    }

    /// Gives the model the weights that it had at its best validation. The optimizer stays as it is.
    pub fn restore_best(&mut self) -> Result<(), Error> {
        self.best().ok_or_else(|| Error::Usage("no validation has given a finite loss".into()))?;
        self.model.set_weights(&self.best_weights)
    }
}
