//! Predictions as a table: a row for each example, with its class and probabilities or with its values.

use std::fs::File;
use std::path::Path;

use anfora::{Activation, Error, Loss, Model, Tensor};
use anfora_formats::file;

use crate::dataset::DataLayout;
use crate::{fault, say};

const PREDICTION: &str = "prediction";

/// Refuses an output that is no row of values, and a file in the way that is some other table.
pub fn check(path: &Path, model: &Model) -> Result<(), Error> {
    let output = model.batch_output().ok_or_else(|| Error::Usage("the model has no output".into()))?;
    if output.rank() == 0 || output.shape[1..].iter().filter(|size| **size != 1).count() > 1 {
        return Err(Error::Usage(format!(
            "the output {output} is no row of values for each example: write an .npz file"
        )));
    }
    let Ok(old) = File::open(path) else { return Ok(()) };
    let is_ours = |header: &csv::ByteRecord| {
        header.is_empty() || header.iter().any(|name| name.starts_with(PREDICTION.as_bytes()))
    };
    match csv::Reader::from_reader(old).byte_headers().is_ok_and(is_ours) {
        true => Ok(()),
        false => {
            Err(fault(path.display(), "it holds no predictions, and would be lost: choose other --outputs"))
        }
    }
}

/// A spreadsheet shows a cell that starts with an apostrophe as text.
fn as_text(cell: &str) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']) || cell.starts_with(['\t', '\r']);
    let is_number = cell.parse::<f64>().is_ok_and(f64::is_finite);
    if is_formula && !is_number { format!("'{cell}") } else { cell.into() }
}

pub fn write(
    path: &Path,
    model: &Model,
    output: &Tensor,
    captions: &[(String, Vec<String>)],
) -> Result<(), Error> {
    let (layout, activation) = (DataLayout::of(model)?, model.ending()?.activation);
    let has_rows = model.batch_output().is_some_and(|ty| ty.rank() == output.shape().len());
    let rows = output.shape().first().copied().filter(|_| has_rows).unwrap_or(1);
    let width = output.len() / rows.max(1);
    let loss = match (layout.loss.as_deref().map(str::parse).transpose()?, activation) {
        (Some(loss), _) => loss,
        (None, Some(Activation::Sigmoid)) => Loss::BinaryCrossEntropy,
        (None, None) if layout.classes.is_none() => Loss::Output,
        _ => {
            if width == 1 {
                Loss::BinaryCrossEntropy
            } else {
                Loss::CrossEntropy
            }
        }
    };
    let is_binary = loss == Loss::BinaryCrossEntropy;
    let has_one_class = loss == Loss::CrossEntropy || is_binary && width == 1;
    let count = if is_binary && has_one_class { 2 } else { width };
    let named = layout.classes.as_ref().or(Some(&layout.target).filter(|names| names.len() == count));
    let names: Vec<_> = (0..count)
        .map(|at| named.and_then(|names| names.get(at)).cloned().unwrap_or_else(|| at.to_string()))
        .collect();
    let each = |word: &str| names.iter().map(|name| format!("{word}_{name}")).collect::<Vec<_>>();
    let header = match () {
        () if has_one_class => [vec![PREDICTION.into()], each("probability")].concat(),
        () if is_binary => [each(PREDICTION), each("probability")].concat(),
        () if width == 1 => vec![PREDICTION.into()],
        () => each(PREDICTION),
    };
    let cells = |row: usize| -> Vec<String> {
        let values = (0..width).map(|at| output.get(row * width + at));
        if !has_one_class && !is_binary {
            let narrow = output.dtype().is_float() && output.dtype().size() <= 4;
            return values
                .map(|x| if narrow { (x.as_f64() as f32).to_string() } else { x.to_string() })
                .collect();
        }
        let mut shares = probabilities(values.map(|x| x.as_f64()).collect(), activation, is_binary);
        if count > width {
            shares.insert(0, 1.0 - shares[0]);
        }
        let answers = match has_one_class {
            true => Vec::from_iter(
                (0..count)
                    .rev()
                    .max_by(|&a, &b| shares[a].total_cmp(&shares[b]))
                    .map(|at| as_text(&names[at])),
            ),
            false => shares.iter().map(|&share| u8::from(share > 0.5).to_string()).collect(),
        };
        answers.into_iter().chain(shares.iter().map(|share| format!("{share:.6}"))).collect()
    };
    file::write(path, |out| {
        let mut table = csv::Writer::from_writer(out);
        table.write_record(captions.iter().map(|(name, _)| as_text(name)).chain(header))?;
        for row in 0..rows {
            let known = captions
                .iter()
                .map(|(_, cells)| cells.get(row).map(|cell| as_text(cell)).unwrap_or_default());
            table.write_record(known.chain(cells(row)))?;
        }
        table.flush()
    })?;
    say(format!("wrote {rows} predictions to {}", path.display()));
    Ok(())
}

fn probabilities(values: Vec<f64>, activation: Option<Activation>, is_binary: bool) -> Vec<f64> {
    let largest = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = values.iter().map(|value| (value - largest).exp()).sum();
    let share = |value: f64| match activation {
        Some(Activation::LogSoftmax) => value.exp(),
        Some(_) => value,
        None if is_binary => 1.0 / (1.0 + (-value).exp()),
        None => (value - largest).exp() / total,
    };
    values.into_iter().map(share).collect()
}
