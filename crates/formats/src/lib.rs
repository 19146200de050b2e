//! Readers and writers of model and data files.
//!
//! It is a front end, at the start of the pipeline: ONNX and MindIR files become IR modules, which the
//! `anfora` crate makes into steps. Trained weights go back into files through it too.
//!
//! Wire formats stay in this crate. A module that it returns has been verified, a file that it
//! writes appears whole or not at all, and every error names its file.

mod array;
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
pub use array::StoredArray;
pub use error::FormatError;

/// Tensors with their names, in the order of their file.
pub type Named = Vec<(String, Tensor)>;

/// The key under which a model's file says how data becomes the model's inputs and classes.
pub const LAYOUT_KEY: &str = "anfora.layout";

/// How a model is imported.
#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    /// Whether the first axis of each input becomes the symbol `batch`, where the file fixes its size.
    pub free_batch: bool,
    pub statistics: Statistics,
}

/// What the batch norms of an ONNX model normalise by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Statistics {
    /// What each node's own mode says.
    #[default]
    AsStated,
    /// The batch, which also moves the running statistics.
    OfBatch,
    Running,
}

impl ImportOptions {
    fn input_type(&self, stated: TensorType) -> Type {
        let is_freed = self.free_batch && stated.shape.first().is_some_and(|size| size.known().is_some());
        if is_freed { stated.replace_axis(0, &["batch".into()]) } else { stated }.into()
    }
}

/// The tensors of a `.safetensors`, `.npz`, `.npy` or `.ckpt` file.
pub fn read_tensors(path: &Path) -> Result<Named, FormatError> {
    whole(open_arrays(path, u64::MAX)?)
}

/// The same, but one of more than `held` bytes stays in the file, if it is stored plainly there.
pub fn open_arrays(path: &Path, held: u64) -> Result<Vec<(String, StoredArray)>, FormatError> {
    match file::extension(path).as_str() {
        "safetensors" => safetensors::open(path, held),
        "npz" => numpy::open_npz(path, held, |_| true),
        "npy" => Ok(vec![(file::stem(path), numpy::open_npy(path, held)?)]),
        "ckpt" => Ok(mindir::read_checkpoint(path)?.into_iter().map(|(name, x)| (name, x.into())).collect()),
        _ => Err(FormatError::new(path, "expected a .safetensors, .npz, .npy or .ckpt file")),
    }
}

fn whole(arrays: Vec<(String, StoredArray)>) -> Result<Named, FormatError> {
    arrays.into_iter().map(|(name, array)| Ok((name, array.whole()?))).collect()
}
