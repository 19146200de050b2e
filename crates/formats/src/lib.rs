//! Readers and writers of model and data files.
//!
//! Wire formats stay in this crate. A module that it returns has been verified, a file that it
//! writes appears whole or not at all, and every error names its file.

mod element;
mod error;
pub mod file;
mod known;
mod lower;
pub mod mindir;
pub mod numpy;
pub mod onnx;
pub mod safetensors;
pub mod table;

use std::path::Path;

use anfora_ir::{Tensor, TensorType, Type};
pub use error::Error;

/// Tensors with their names, in the order of their file.
pub type Named = Vec<(String, Tensor)>;

/// How a model is imported.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Whether the first axis of each input becomes the symbol `batch`, where the file fixes its size.
    pub free_batch: bool,
}

impl Options {
    fn input_type(&self, stated: TensorType) -> Type {
        let is_freed = self.free_batch && stated.shape.first().is_some_and(|size| size.known().is_some());
        if is_freed { stated.replace_axis(0, &["batch".into()]) } else { stated }.into()
    }
}

/// The tensors of a `.safetensors`, `.npz`, `.npy` or `.ckpt` file.
pub fn read_tensors(path: &Path) -> Result<Named, Error> {
    match file::extension(path).as_str() {
        "safetensors" => safetensors::read(path),
        "npz" => numpy::read_npz(path),
        "npy" => Ok(vec![(file::stem(path), numpy::read_npy(path)?)]),
        "ckpt" => mindir::read_checkpoint(path),
        _ => Err(Error::new(path, "expected a .safetensors, .npz, .npy or .ckpt file")),
    }
}
