//! ONNX models: import, and writing trained weights back.

mod call;
mod damage;
mod import;
mod narrow;
mod ops;
mod proto;
mod roles;
mod support;
mod tensor;
mod write;

use std::path::Path;

use anfora_ir::Module;
pub use damage::warnings;
pub use ops::operator_names;
use prost::Message;
pub use write::write;

use crate::{Error, Options, file};

/// The newest version of the standard operators whose meaning is known here.
pub const NEWEST_OPSET: i64 = 29;

/// Imports a model. Its result is one tensor, or a tuple if the graph has several outputs.
pub fn read(path: &Path) -> Result<Module, Error> {
    read_with(path, &Options::default())
}

pub fn read_with(path: &Path, options: &Options) -> Result<Module, Error> {
    import::import(path, &decode(path)?, options)
}

fn decode(path: &Path) -> Result<proto::Model, Error> {
    proto::Model::decode(file::read_message(path)?).map_err(|why| damaged(path, why))
}

fn damaged(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::new(path, format!("it is truncated, or not an ONNX model ({why})"))
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}
