//! What the values of a target ask for: a loss, a shape, and a number of classes.

use std::collections::HashSet;

use anfora::{Activation, Ending, Error, IGNORED_LABEL, Loss, Trainer};
use anfora_ir::TensorType;

use super::{Column, DataLayout, Dataset, abridged, without_units};
use crate::fault;

/// How far from 1 probabilities that were written with two digits may add up.
const ROUNDING: f64 = 0.02;

impl Dataset {
    fn target_column(&self) -> Option<&Column> {
        self.columns.last().filter(|_| !self.target.is_empty())
    }

    /// Whether the target has one value for each row, and not one for each token or pixel.
    pub fn has_one_label_a_row(&self) -> bool {
        self.target_column().is_some_and(|target| target.width() == 1)
    }

    /// How many outputs a new head needs: one for each name, for each class number, or for each column.
    pub fn class_count(&self) -> Result<Option<usize>, Error> {
        let Some(target) = self.target_column().filter(|_| self.classes.is_none()) else {
            return Ok(self.classes.as_ref().map(Vec::len));
        };
        if self.target.len() > 1 {
            return Ok(Some(self.target.len()));
        }
        let mut labels = HashSet::new();
        for chunk in target.chunks(&self.rows) {
            for value in chunk?.1.scalars().filter(|value| value.as_f64() != IGNORED_LABEL as f64) {
                if value.as_f64().fract() != 0.0 || value.as_i64() < 0 {
                    return Ok(None);
                }
                labels.insert(value.as_i64() as usize);
            }
        }
        // Whole numbers with wide gaps between them are a regression target, not class numbers.
        let count = labels.iter().max().map(|last| last + 1);
        Ok(count.filter(|&count| count > 1 && count <= 2 * labels.len() && target.width() == 1))
    }

    /// The loss that suits this target and a model's output.
    pub fn natural_loss(&self, output: &TensorType, ending: Ending) -> Result<Loss, Error> {
        let Some(target) = self.target_column() else {
            return Ok(if self.predicts_next_token() { Loss::CrossEntropy } else { Loss::Output });
        };
        let is_fixed = output.shape.iter().skip(1).all(|size| size.size().is_some());
        let shaped = self.shaped(target, "", output).ok();
        let Some(shaped) = shaped.filter(|_| {
            is_fixed || target.shape.len() == output.rank() || without_units(&target.shape, output).is_some()
        }) else {
            // A target of the output's size that cannot take its shape is refused later, for that.
            let per_row = output.shape.iter().skip(1).map(|size| size.size()).product::<Option<usize>>();
            return Ok(if per_row == Some(target.width()) { Loss::MeanSquared } else { Loss::CrossEntropy });
        };
        let axes = ending.class_axis.map_or(1..output.rank(), |axis| axis..axis + 1);
        for axis in axes.filter(|_| ending.activation != Some(Activation::Sigmoid)) {
            if self.adds_up_to_one(&shaped, axis)? {
                return Ok(Loss::CrossEntropy);
            }
        }
        let is_binary = self.check(target, |x| (x != 0.0 && x != 1.0).then(String::new)).is_ok();
        Ok(if is_binary { Loss::BinaryCrossEntropy } else { Loss::MeanSquared })
    }

    /// Whether a column holds the probabilities of two classes or more along an axis.
    fn adds_up_to_one(&self, column: &Column, axis: usize) -> Result<bool, Error> {
        let Some((&classes @ 2.., inner)) =
            column.shape.get(axis..).and_then(<[_]>::split_first).filter(|_| axis > 0)
        else {
            return Ok(false);
        };
        let stride: usize = inner.iter().product();
        for chunk in column.chunks(&self.rows) {
            let values = chunk?.1;
            let is_whole = |first: usize| {
                let each = (0..classes).map(|class| values.get(first + class * stride).as_f64());
                each.clone().all(|share| share >= 0.0) && (each.sum::<f64>() - 1.0).abs() <= ROUNDING
            };
            if !(0..values.len()).filter(|at| (at / stride).is_multiple_of(classes)).all(is_whole) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Gives the target the type that the trainer takes, and checks each of its values before any step.
    pub fn fit_target(&mut self, trainer: &Trainer) -> Result<(), Error> {
        let Some(target) = self.target_column() else { return Ok(()) };
        let (Some(port), class_count) = trainer.target_for(&target.shape)? else { return Ok(()) };
        let (at, name, loss) = (self.columns.len() - 1, self.target.join(", "), trainer.minimises());
        if let Some(names) = &self.classes {
            let allowed = if loss == Loss::BinaryCrossEntropy { Some(2) } else { class_count };
            let complaint = match allowed {
                Some(allowed) if names.len() <= allowed => None,
                Some(allowed) => Some(format!(
                    "names {} classes, but the model has {allowed} (see --new-head)",
                    names.len()
                )),
                None => Some("holds names, but this loss needs numbers".into()),
            };
            let rarest = self.rarest_class()?;
            if let Some(complaint) = complaint {
                let rarest = rarest.map(|(_, whereabouts)| format!("; {whereabouts}")).unwrap_or_default();
                let why = format!("`{name}` {complaint}: {}{rarest}", abridged(names));
                return Err(fault(self.path.display(), why));
            }
            // A misspelt label shows as a class with very few examples.
            if let Some((1, whereabouts)) = rarest.filter(|_| self.len() >= 3 * names.len()) {
                self.notes.push(format!("note: {whereabouts}"));
            }
        }
        if self.tokens().is_some() && port.ty.shape.iter().skip(1).any(|size| size.size().is_none()) {
            let why = format!(
                "the model has an output for each token, and `{name}` a value for each text: add --new-head"
            );
            return Err(Error::Usage(why));
        }
        let shaped = self.shaped(&self.columns[at], &format!("the target `{name}`"), &port.ty)?;
        let has_labels = port.ty.dtype.is_integer();
        self.check(&shaped, |value| match (loss, class_count) {
            _ if has_labels && value == IGNORED_LABEL as f64 => None,
            _ if has_labels && value.fract() != 0.0 => Some(format!("label {value} is not a whole number")),
            (_, Some(count)) if has_labels && !(0.0..count as f64).contains(&value) => {
                Some(format!("label {value} is outside 0 to {}", count - 1))
            }
            (Loss::CrossEntropy | Loss::BinaryCrossEntropy, _)
                if !has_labels && !(0.0..=1.0).contains(&value) =>
            {
                Some(format!("target {value} is outside 0 to 1"))
            }
            _ => (!value.is_finite()).then(|| format!("the target is {value}")),
        })?;
        self.columns[at] = shaped.cast(port.ty.dtype)?;
        Ok(())
    }

    /// How many examples the rarest class has, and a sentence that says where to find it.
    fn rarest_class(&self) -> Result<Option<(usize, String)>, Error> {
        let (Some(names), Some(target)) = (&self.classes, self.columns.last()) else { return Ok(None) };
        // For each class, its count and its first example.
        let mut seen = vec![(0, usize::MAX); names.len()];
        for (example, label) in target.rows(&self.rows)?.scalars().enumerate() {
            let (count, first) = &mut seen[label.as_i64() as usize];
            (*count, *first) = (*count + 1, example.min(*first));
        }
        let rarest = seen.into_iter().zip(names).filter(|((count, _), _)| *count > 0).min();
        Ok(rarest.map(|((count, first), name)| {
            let share = format!("{count} of {} examples", self.len());
            (count, format!("the rarest class, {name:?}, has {share}, starting at {}", self.place(first)))
        }))
    }

    /// Records in the trainer's model how this data was read. What the data does not say stays as it was.
    pub fn record_layout(&self, trainer: &Trainer) -> Result<(), Error> {
        let earlier = DataLayout::of(trainer.model())?;
        let classes = self.classes.clone().or_else(|| earlier.classes.clone());
        let is_bare = !self.layout.has_header
            && self.layout.columns.len() == earlier.columns.len()
            && earlier.has_header;
        let keeps =
            earlier.has_inputs() && (!self.layout.has_inputs() || is_bare && self.layout.text.is_none());
        let inputs =
            if keeps { earlier } else { DataLayout { target: self.target.clone(), ..self.layout.clone() } };
        let layout = DataLayout { classes, loss: Some(trainer.minimises().to_string()), ..inputs };
        trainer.model().set_layout(layout.to_json());
        Ok(())
    }
}
