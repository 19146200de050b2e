//! ONNX models: import, and writing trained weights back.

mod call;
mod import;
mod ops;
mod proto;
mod roles;
mod tensor;
mod write;

use std::path::Path;

use anfora_ir::Module;
pub use ops::operator_names;
use prost::Message;
use prost::bytes::Bytes;
pub use write::write;

use crate::{Error, file};

/// The newest version of the standard operators whose meaning is known here.
pub const NEWEST_OPSET: i64 = 29;

/// The weight that a model's random operators draw from. It is no part of the file.
const RANDOM_STATE: &str = "anfora.random_state";

/// Imports a model. Its result is one tensor, or a tuple if the graph has several outputs.
pub fn read(path: &Path) -> Result<Module, Error> {
    import::import(path, &decode(path, file::read(path)?.into())?)
}

fn decode(path: &Path, bytes: Bytes) -> Result<proto::Model, Error> {
    proto::Model::decode(bytes).map_err(|why| damaged(path, why))
}

fn damaged(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::new(path, format!("it is truncated, or not an ONNX model ({why})"))
}
