//! Readers and writers of model and data files.
//!
//! Wire formats stay in this crate. A module that it returns has been verified, a file that it
//! writes appears whole or not at all, and every error names its file.

mod element;
mod error;
pub mod file;
mod known;
mod lower;
pub mod numpy;
pub mod onnx;
pub mod safetensors;

use std::path::Path;

use anfora_core::Tensor;
pub use error::Error;

/// Tensors with their names, in the order of their file.
pub type Named = Vec<(String, Tensor)>;

/// The tensors of a `.safetensors`, `.npz` or `.npy` file.
pub fn read_tensors(path: &Path) -> Result<Named, Error> {
    match file::extension(path).as_str() {
        "safetensors" => safetensors::read(path),
        "npz" => numpy::read_npz(path),
        "npy" => Ok(vec![(file::stem(path), numpy::read_npy(path)?)]),
        _ => Err(Error::new(path, "expected a .safetensors, .npz or .npy file")),
    }
}
