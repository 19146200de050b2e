//! Models from and to files.

use std::io::Write;
use std::path::Path;

use anfora_formats::file::{self, extension};
use anfora_ir::Module;

use crate::{Error, Model, Options};

/// Reads a model's graph and weights, in the format that its extension names.
pub fn read_module(path: &Path) -> Result<Module, Error> {
    let fail = |why: &dyn std::fmt::Display| Error::File(format!("{}: {why}", path.display()));
    match extension(path).as_str() {
        "anf" => {
            let text = std::fs::read_to_string(path).map_err(|why| fail(&why))?;
            Ok(anfora_ir::text::parse(&path.display().to_string(), &text)?)
        }
        "onnx" => Ok(anfora_formats::onnx::read(path)?),
        "mindir" => Ok(anfora_formats::mindir::read(path)?),
        _ => Err(fail(&"a model's name must end in .onnx, .mindir or .anf")),
    }
}

impl Model {
    /// Reads a model, in the format that its extension names.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        let path = path.as_ref();
        let onnx =
            (extension(path) == "onnx").then(|| std::path::absolute(path).unwrap_or_else(|_| path.into()));
        Self::from_file(read_module(path)?, onnx, options)
    }

    /// Whether the model was read from an ONNX file, and so can be saved as one.
    pub fn is_onnx(&self) -> bool {
        self.definition.onnx.is_some()
    }

    /// Writes the weights alone to a `.safetensors` file, the model with them to an `.anf` file, or
    /// the ONNX file that the model came from, with them, to an `.onnx` file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let fail = |why: &str| Err(Error::Usage(format!("{}: {why}", path.display())));
        match (extension(path).as_str(), &self.definition.onnx) {
            ("safetensors", _) => Ok(anfora_formats::safetensors::write(path, &self.weights()?)?),
            ("anf", _) => {
                let module = self.module()?;
                Ok(file::write(path, |file| write!(file, "{module}"))?)
            }
            ("onnx", Some(source)) => Ok(anfora_formats::onnx::write(source, &self.weights()?, path)?),
            ("onnx", None) => fail("only a model that was read from an ONNX file can be saved as one"),
            _ => fail("the name must end in .safetensors, .onnx or .anf"),
        }
    }

    /// Replaces weights by those of the same names in a `.safetensors`, `.npz` or `.ckpt` file. If the
    /// file has a name or a shape that the model lacks, nothing changes.
    pub fn load_weights(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let weights = anfora_formats::read_tensors(path)?;
        self.set_weights(&weights).map_err(|why| Error::File(format!("{}: {why}", path.display())))
    }
}
