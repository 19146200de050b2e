//! The options for reading data.

use std::collections::HashSet;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anfora::{Error, Model, Port, Tensor};
use anfora_formats::table::folded;
use clap::Args;

use super::picture::ImageOptions;
use super::{DataLayout, Dataset, Wanted, arrays};

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Data")]
pub struct Reading {
    /// The columns of a table that form the input, in order; of text, one or a pair [default: all but the target]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub(super) features: Vec<String>,
    /// Make the model's inputs from text, with this tokenizer.json
    #[arg(long, value_name = "FILE")]
    pub tokenizer: Option<PathBuf>,
    /// Cut each text to this many tokens [default: the tokenizer's limit, or 512]
    #[arg(long, value_name = "N")]
    pub(super) max_length: Option<NonZero<usize>>,
    #[command(flatten)]
    pub(super) images: ImageOptions,
    /// How the run that made the model's weights read its data.
    #[arg(skip)]
    pub(super) earlier: DataLayout,
    /// Whether the model is to get a new head, and so may be put to another task.
    #[arg(skip)]
    pub(super) renews_head: bool,
    /// How many outputs the model has for each token, if it has any.
    #[arg(skip)]
    pub(super) vocabulary: Option<usize>,
}

enum DataForm {
    Table,
    Arrays,
    Images,
}

/// A model's inputs without a target.
pub enum ModelInputs {
    /// The model itself may tell whether their rows belong together.
    Whole(Vec<Tensor>),
    /// Images or texts, which are prepared batch by batch.
    Examples(Box<Dataset>),
}

impl Reading {
    /// These options, with what the model says of its data.
    pub fn for_model(&self, model: &Model, renews_head: bool) -> Result<Self, Error> {
        let per_token = model.outputs().first().filter(|port| port.ty.rank() == 3 && !renews_head);
        let vocabulary = per_token.and_then(|port| port.ty.shape[2].size());
        Ok(Self { earlier: DataLayout::of(model)?, renews_head, vocabulary, ..self.clone() })
    }

    pub fn read(&self, path: &Path, wanted: Wanted<'_>) -> Result<Dataset, Error> {
        match self.form(path)? {
            DataForm::Table => Dataset::from_table(path, wanted, self, &[]),
            DataForm::Arrays => Dataset::from_arrays(path, wanted),
            DataForm::Images => Dataset::from_images(path, wanted, self),
        }
    }

    /// The model's inputs, from everything apart from the columns or arrays named.
    pub fn inputs(&self, path: &Path, ports: &[Port], left_out: &[String]) -> Result<ModelInputs, Error> {
        let wanted = Wanted { inputs: ports, target: None, like: None };
        let data = match self.form(path)? {
            DataForm::Table => Dataset::from_table(path, wanted, self, left_out)?,
            DataForm::Arrays => return arrays::inputs(path, ports, left_out).map(ModelInputs::Whole),
            DataForm::Images => Dataset::from_images(path, wanted, self)?,
        };
        data.notes.iter().for_each(crate::say);
        let are_numbers = data.layout.text.is_none() && data.layout.images.is_none();
        Ok(if are_numbers {
            ModelInputs::Whole(data.batch(&data.rows)?)
        } else {
            ModelInputs::Examples(data.into())
        })
    }

    fn form(&self, path: &Path) -> Result<DataForm, Error> {
        let form = match arrays::files(path)?.is_empty() {
            false => DataForm::Arrays,
            true if path.is_dir() || super::picture::is_image(path) => DataForm::Images,
            true => DataForm::Table,
        };
        let misplaced = |what: &str| Err(Error::Usage(format!("{what}, which {} is not", path.display())));
        match form {
            DataForm::Arrays | DataForm::Images if !self.features.is_empty() => {
                misplaced("--features is for a table")
            }
            DataForm::Arrays | DataForm::Images if self.tokenizer.is_some() || self.max_length.is_some() => {
                misplaced("--tokenizer and --max-length are for a table of text")
            }
            DataForm::Arrays | DataForm::Table if self.images != ImageOptions::default() => {
                misplaced("the --image options are for a folder of images")
            }
            form => Ok(form),
        }
    }

    /// The model's classes with their numbers, and then those of `found` that are new to it. A new head
    /// for data that shares no class with the model starts afresh.
    pub(super) fn classes(&self, found: Vec<String>, notes: &mut Vec<String>) -> Vec<String> {
        let Some(earlier) = &self.earlier.classes else { return found };
        let known: HashSet<_> = earlier.iter().map(|name| folded(name)).collect();
        let new: Vec<_> = found.iter().filter(|name| !known.contains(&folded(name))).cloned().collect();
        if self.renews_head && new.len() == found.len() {
            return found;
        }
        if !new.is_empty() {
            notes.push(format!(
                "note: new classes follow the model's {}: {}",
                earlier.len(),
                super::abridged(&new)
            ));
        }
        [earlier.clone(), new].concat()
    }
}
