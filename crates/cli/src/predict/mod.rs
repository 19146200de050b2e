//! `anfora run`.

mod table;

use std::num::NonZero;
use std::path::PathBuf;

use anfora::{Error, Model, Tensor};
use anfora_formats::{Named, file, numpy, safetensors};
use anfora_ir::TensorType;
use clap::Args;

use crate::dataset::{Dataset, ModelInputs, Reading};
use crate::say;
use crate::settings::MachineArgs;

#[derive(Args)]
pub struct PredictArgs {
    /// An .onnx, .mindir, .anf or .anfora file
    model: PathBuf,
    /// Arrays named after the model's inputs (.npz, .npy or .safetensors), a table (.csv, .tsv or .jsonl), or images
    #[arg(long, value_name = "FILE")]
    inputs: PathBuf,
    /// Where the outputs go: an .npz or .safetensors file, or a .csv file of predictions
    #[arg(long, value_name = "FILE")]
    outputs: PathBuf,
    /// Columns or arrays that are not inputs
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    target: Vec<String>,
    /// Rows that are computed at a time
    #[arg(long, value_name = "N", default_value = "32")]
    batch_size: NonZero<usize>,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    machine: MachineArgs,
}

pub fn predict(arguments: &PredictArgs) -> Result<(), Error> {
    let PredictArgs { inputs: source, outputs: destination, target, batch_size, reading, machine, .. } =
        arguments;
    let form = file::extension(destination);
    if !matches!(form.as_str(), "npz" | "safetensors" | "csv") {
        return Err(Error::Usage("--outputs must end in .npz, .safetensors or .csv".into()));
    }
    machine
        .sources(&arguments.model, [source].into_iter().chain(&reading.tokenizer))
        .spare(destination, "--outputs")?;
    let model = machine.load(&arguments.model)?;
    if form == "csv" {
        table::check(destination, &model)?;
    }
    let (outputs, captions) =
        match reading.for_model(&model, false)?.inputs(source, model.inputs(), target)? {
            ModelInputs::Whole(inputs) => (model.predict(&inputs, Some(*batch_size))?, Vec::new()),
            ModelInputs::Examples(data) => (in_batches(&model, &data, *batch_size)?, data.captions()),
        };
    let named: Named = model.outputs().iter().map(|port| port.name.clone()).zip(outputs).collect();
    match form.as_str() {
        "npz" => numpy::write_npz(destination, &named)?,
        "safetensors" => safetensors::write(destination, &named)?,
        _ => return table::write(destination, &model, &named[0].1, &captions),
    }
    named.iter().for_each(|(name, output)| say(format!("{name}: {}", TensorType::of(output))));
    Ok(())
}

/// The outputs for all examples. Those that have a value for each token are padded with zeros.
fn in_batches(model: &Model, data: &Dataset, size: NonZero<usize>) -> Result<Vec<Tensor>, Error> {
    let examples: Vec<_> = (0..data.len()).collect();
    let has_rows = model.outputs().iter().all(|port| port.ty.rank() > 0) || model.fixed_rows() == Some(1);
    if !has_rows || data.len() <= size.get() {
        return model.predict(&data.batch(&examples)?, Some(size));
    }
    // One row by itself would keep the shape of a model that drops the axis of rows.
    let ends = (1..=examples.len())
        .filter(|end| *end == examples.len() || end % size.get().max(2) == 0 && end + 1 < examples.len());
    let (mut parts, mut start) = (vec![Vec::new(); model.outputs().len()], 0);
    for end in ends {
        let outputs = model.predict(&data.batch(&examples[start..end])?, Some(size))?;
        parts.iter_mut().zip(outputs).for_each(|(all, output)| all.push(output));
        start = end;
    }
    parts.iter().map(|parts| joined(parts)).collect()
}

/// Tensors of one type and rank, one after another along their first axis.
fn joined(parts: &[Tensor]) -> Result<Tensor, Error> {
    let sizes = |axis: usize| parts.iter().map(move |part| part.shape()[axis]);
    let extent = |axis: usize| if axis == 0 { sizes(0).sum() } else { sizes(axis).max().unwrap_or(0) };
    let (dtype, shape): (_, Vec<_>) = (parts[0].dtype(), (0..parts[0].shape().len()).map(extent).collect());
    let (mut whole, strides, mut first) =
        (Tensor::zeros(dtype, &shape)?, anfora_core::contiguous_strides(&shape), 0);
    let bytes = whole.bytes_mut();
    for part in parts {
        let Some((&run, outer)) = part.shape().split_last() else { continue };
        for (at, elements) in part.bytes().chunks((run * dtype.size()).max(1)).enumerate() {
            let place = |(rest, offset), (&size, &stride): (&usize, &isize)| {
                (rest / size, offset + rest % size * stride as usize)
            };
            let (_, offset): (usize, usize) = outer.iter().zip(&strides).rev().fold((at, first), place);
            bytes[offset * dtype.size()..][..elements.len()].copy_from_slice(elements);
        }
        first += part.shape()[0] * strides[0] as usize;
    }
    Ok(whole)
}
