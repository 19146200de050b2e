//! How data became a model's inputs and classes. It travels with the model, so later data is read alike.

use std::fs;
use std::path::Path;

use anfora::{Error, Model};
use serde::{Deserialize, Serialize};

use super::picture::Preparation;
use super::text::Tokenizing;
use crate::fault;

pub const LAYOUT: &str = "layout.json";
const VERSION: u32 = 2;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DataLayout {
    pub anfora_layout: u32,
    /// A table's header, or else the numbers of its columns.
    pub columns: Vec<String>,
    pub has_header: bool,
    pub features: Vec<String>,
    pub target: Vec<String>,
    pub loss: Option<String>,
    pub classes: Option<Vec<String>>,
    pub images: Option<Preparation>,
    pub text: Option<Tokenizing>,
}

impl DataLayout {
    fn parse(text: &str, place: impl std::fmt::Display) -> Result<Self, Error> {
        let layout: Self = serde_json::from_str(text).map_err(|why| fault(&place, why))?;
        if layout.anfora_layout > VERSION {
            return Err(fault(place, "a newer version of Anfora wrote it"));
        }
        Ok(layout)
    }

    /// An empty one for a model that has none.
    pub fn of(model: &Model) -> Result<Self, Error> {
        model.layout().map_or_else(|| Ok(Self::default()), |text| Self::parse(&text, "the model's layout"))
    }

    /// The text of the `layout.json` in a file's folder, unless another program has written it.
    pub fn beside(file: &Path) -> Result<Option<String>, Error> {
        let path = file.with_file_name(LAYOUT);
        let text = fs::read_to_string(&path).ok().filter(|text| text.contains("anfora_layout"));
        text.map(|text| Self::parse(&text, path.display()).map(|_| text)).transpose()
    }

    /// Whether it says how the inputs are made. Arrays need nothing said.
    pub fn has_inputs(&self) -> bool {
        !self.features.is_empty() || self.images.is_some()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(&Self { anfora_layout: VERSION, ..self.clone() }).unwrap_or_default()
    }
}
