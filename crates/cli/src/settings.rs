//! The groups of options that several commands share.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use anfora::{Device, Error, Model, Options, Trainer};
use anfora_formats::{Statistics, file, onnx};
use clap::Args;

use crate::dataset::DataLayout;
use crate::fault;

/// Where a model runs, and what its weights start from.
#[derive(Args)]
#[command(next_help_heading = "Model and machine")]
pub struct MachineArgs {
    /// Start from these weights: a .safetensors, .npz, .ckpt or .anfora file
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// For random weights and the order of the data
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// cpu, cuda or cuda:N
    #[arg(long, value_name = "NAME", default_value = "cpu")]
    pub device: Device,
    /// CPU threads; results do not depend on them [default: all]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZero<usize>>,
    /// Recompute values so that a step's temporaries fit this size, such as 512MB; results do not change
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    memory_budget: Option<usize>,
    /// Train an ONNX model's batch norms on each batch's statistics, and update the running ones
    #[arg(long)]
    update_batch_norm: bool,
    #[command(flatten)]
    pub rewriting: Rewriting,
}

/// Changes to the passes.
#[derive(Args)]
pub struct Rewriting {
    /// Also apply the rewrite rules in this file
    #[arg(long, value_name = "FILE", value_parser = |path: &str| anfora::rewrite::read_rules(path).map(|rules| RuleFile(path.into(), rules)))]
    rules: Vec<RuleFile>,
    /// Switch off these optional passes or rules
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub disable: Vec<String>,
}

#[derive(Clone)]
struct RuleFile(PathBuf, Vec<anfora::rewrite::Rule>);

impl Rewriting {
    pub fn rules(&self) -> Vec<anfora::rewrite::Rule> {
        self.rules.iter().flat_map(|file| file.1.clone()).collect()
    }

    pub fn apply(&self, options: &mut Options) {
        (options.rules, options.disable) = (self.rules(), self.disable.clone());
    }
}

impl MachineArgs {
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        (options.device, options.threads, options.seed) =
            (self.device, self.threads.map(NonZero::get), self.seed);
        options.memory_budget = self.memory_budget;
        self.rewriting.apply(&mut options);
        options
    }

    /// Reads a model. One that was exported for one batch size takes any, if its graph allows that.
    pub fn load(&self, path: &Path) -> Result<Model, Error> {
        let statistics = if self.update_batch_norm { Statistics::OfBatch } else { Statistics::AsStated };
        let import = anfora_formats::ImportOptions { free_batch: false, statistics };
        let model = Model::import_for_any_batch(path, &import, &self.checked_options()?)?;
        self.complete(&model, path).map(|()| model)
    }

    /// Gives a model its `--weights`, and a layout that lies beside a file which has none in it.
    fn complete(&self, model: &Model, path: &Path) -> Result<(), Error> {
        if self.weights.is_some() || model.layout().is_none() {
            DataLayout::beside(self.weights.as_deref().unwrap_or(path))?
                .into_iter()
                .for_each(|text| model.set_layout(text));
        }
        self.weights.iter().try_for_each(|weights| model.load_weights(weights))
    }

    /// The files that a command reads: the model's, these options', and the `others`.
    pub fn sources<'p>(&self, model: &Path, others: impl IntoIterator<Item = &'p PathBuf>) -> Sources {
        let mut all: Vec<_> =
            others.into_iter().cloned().chain([model.into()]).chain(self.weights.clone()).collect();
        all.extend(self.rewriting.rules.iter().map(|file| file.0.clone()));
        Sources(all)
    }

    /// Reads a saved step or a checkpoint, if the name is that of one.
    pub fn load_trainer(&self, path: &Path) -> Result<Option<Trainer>, Error> {
        if !matches!(file::extension(path).as_str(), "anfora" | "safetensors") || self.update_batch_norm {
            return Ok(None);
        }
        let trainer = Trainer::load(path, &self.checked_options()?)?;
        self.complete(trainer.model(), path)?;
        Ok(Some(trainer))
    }

    fn checked_options(&self) -> Result<Options, Error> {
        if self.threads.is_some() && self.device != Device::Cpu {
            return Err(Error::Usage("--threads is for --device cpu".into()));
        }
        Ok(self.options())
    }
}

/// The number of rows that a model insists on.
pub fn fixed_batch(model: &Model) -> Option<usize> {
    model.inputs().iter().find_map(|input| input.ty.shape.first())?.size()
}

/// The files that a command reads, none of which it may replace.
pub struct Sources(Vec<PathBuf>);

impl Sources {
    /// Refuses to write `path` if it is one of them, or holds a model's external data. `option` names it.
    pub fn spare(&self, path: &Path, option: &str) -> Result<(), Error> {
        let is_source = |source: &PathBuf| {
            let holds_data =
                || onnx::data_files(source).is_ok_and(|all| all.iter().any(|data| file::is_same(data, path)));
            let is_neighbour =
                || file::is_same(&source.with_file_name(path.file_name().unwrap_or_default()), path);
            file::is_same(source, path) || file::extension(source) == "onnx" && is_neighbour() && holds_data()
        };
        match self.0.iter().any(is_source) {
            true => Err(fault(
                path.display(),
                format!("it is an input, and {option} would replace it: choose another {option}"),
            )),
            false => Ok(()),
        }
    }
}

/// Reads `512MB`, `1.5GiB` or a bare number of bytes.
fn bytes(text: &str) -> Result<usize, &'static str> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = text[number.len()..].to_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    let size =
        number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * base.powi(power as i32));
    size.filter(|&size| size >= 1.0).map(|size| size as usize).ok_or("expected a size such as 512MB or 2GiB")
}
