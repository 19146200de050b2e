//! ONNX models: import, and writing trained weights back.

mod call;
mod damage;
mod edit;
mod head;
mod import;
mod narrow;
mod ops;
mod proto;
mod quantised;
mod record;
mod repair;
mod roles;
mod support;
mod tensor;
mod wire;
mod write;

use std::path::{Path, PathBuf};

use anfora_ir::{Module, Weight};
pub use head::Head;
pub use ops::operator_names;
use prost::Message;
use prost::bytes::Bytes;
pub use quantised::Branch;
pub use write::{Changes, check_heads, write};

use crate::{FormatError, ImportOptions, LAYOUT_KEY, Statistics, file};

/// The newest version of the standard operators whose meaning is known here.
pub const NEWEST_OPSET: i64 = 29;

/// A model as it is trained, with what its file says besides.
pub struct ImportedOnnx {
    /// Its result is one tensor, or a tuple if the graph has several outputs.
    pub module: Module,
    /// The graph with the running statistics, if some batch norm uses those of its batch.
    pub evaluation: Option<Module>,
    /// Initializers that could be parameters or constants, and so are trained only on request.
    pub doubtful: Vec<Weight>,
    /// Each weight that the exporter had merged with another, and that other.
    pub parted: Vec<(String, String)>,
    /// What someone should know before training it, a sentence each.
    pub warnings: Vec<String>,
    pub layout: Option<String>,
}

pub fn read(path: &Path) -> Result<Module, FormatError> {
    Ok(read_with(path, &ImportOptions::default())?.module)
}

pub fn read_with(path: &Path, options: &ImportOptions) -> Result<ImportedOnnx, FormatError> {
    let mut source = SourceFile::read(path)?;
    let repair = repair::repair(path, &source.model);
    source.edit(&repair.edits)?;
    let model = &source.model;
    let (module, doubtful) = import::import(path, model, options)?;
    let bodies = model.graph.iter().map(|graph| &graph.nodes).chain(model.functions.iter().map(|f| &f.nodes));
    let mut norms =
        bodies.flat_map(|nodes| proto::nested(nodes)).filter(|node| node.op_type == "BatchNormalization");
    let running = ImportOptions { statistics: Statistics::Running, ..options.clone() };
    let has_modes = options.statistics == Statistics::OfBatch || norms.any(damage::is_training);
    Ok(ImportedOnnx {
        module,
        evaluation: has_modes
            .then(|| import::import(path, model, &running))
            .transpose()?
            .map(|(module, _)| module),
        doubtful,
        parted: repair.parted,
        warnings: damage::warnings(model, options),
        layout: proto::lookup(&model.metadata, LAYOUT_KEY).map(String::from),
    })
}

/// The values that a file holds for these initializers of its main graph, and its layout.
pub fn peek(path: &Path, names: &[&str]) -> Result<(crate::Named, Option<String>), FormatError> {
    let model = SourceFile::read(path)?.model;
    let stored =
        model.graph.iter().flat_map(|graph| &graph.initializers).filter(|x| names.contains(&&*x.name));
    let values =
        stored.map(|x| Ok((x.name.clone(), x.value(path).map_err(|why| FormatError::new(path, why))?)));
    Ok((
        values.collect::<Result<_, FormatError>>()?,
        proto::lookup(&model.metadata, LAYOUT_KEY).map(String::from),
    ))
}

/// The files that hold a model's external data.
pub fn data_files(path: &Path) -> Result<Vec<PathBuf>, FormatError> {
    let model = SourceFile::read(path)?.model;
    let stored = model.graph.iter().flat_map(|graph| &graph.initializers);
    let mut names: Vec<_> = stored.filter_map(|tensor| proto::lookup(&tensor.external, "location")).collect();
    names.dedup();
    Ok(names.into_iter().map(|name| path.with_file_name(name)).collect())
}

/// A file's bytes, and what they decode to.
struct SourceFile<'p> {
    path: &'p Path,
    bytes: Bytes,
    model: proto::Model,
}

impl<'p> SourceFile<'p> {
    fn read(path: &'p Path) -> Result<Self, FormatError> {
        let bytes = file::read_message(path)?;
        Ok(Self {
            path,
            model: proto::Model::decode(bytes.clone()).map_err(|why| damaged(path, why))?,
            bytes,
        })
    }

    fn edit(&mut self, edits: &edit::Edits) -> Result<(), FormatError> {
        if !edits.is_empty() {
            self.bytes =
                edits.apply(self.bytes.clone(), &self.model).map_err(|why| damaged(self.path, why))?;
            self.model = proto::Model::decode(self.bytes.clone()).map_err(|why| damaged(self.path, why))?;
        }
        Ok(())
    }
}

fn damaged(path: &Path, why: impl std::fmt::Display) -> FormatError {
    FormatError::new(path, format!("it is truncated, or not an ONNX model ({why})"))
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}
