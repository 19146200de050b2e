//! MindSpore's graphs (`.mindir`) and checkpoints (`.ckpt`).

mod attributes;
mod call;
mod checkpoint;
mod import;
mod ops;
mod proto;
mod value;

use std::path::Path;

use anfora_ir::Module;
pub use checkpoint::read_checkpoint;
pub use ops::operator_names;
use prost::Message;

use crate::{FormatError, ImportOptions, file};

/// Imports a model or a whole training step. Weights have their checkpoint names.
pub fn read(path: &Path) -> Result<Module, FormatError> {
    read_with(path, &ImportOptions::default())
}

pub fn read_with(path: &Path, options: &ImportOptions) -> Result<Module, FormatError> {
    let model = proto::Model::decode(file::read_message(path)?).map_err(|why| damaged(path, why))?;
    import::import(path, &model, options)
}

fn damaged(path: &Path, why: impl std::fmt::Display) -> FormatError {
    FormatError::new(path, format!("it is truncated, encrypted, or not a MindIR model ({why})"))
}
