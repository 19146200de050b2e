//! Writes a model again with new weights.
//!
//! It copies the original field by field. Apart from repairs, new heads and branches it changes only the data of
//! tensors, so that it keeps whatever else the file holds, known here or not.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

use anfora_core::Tensor;
use anfora_ir::Dim;
use prost::Message;
use prost::bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};

use super::head::{self, Head};
use super::quantised::{self, Branch};
use super::tensor::raw;
use super::wire::{MAX_NESTING, Pieces, fields};
use super::{SourceFile, damaged, proto, repair};
use crate::element::{dtype_of_code, shape_of};
use crate::error::{Fallible, ensure};
use crate::lower::RANDOM_STATE;
use crate::{FormatError, ImportOptions, LAYOUT_KEY, file};

/// Protocol buffers stop at 2 GiB.
const MAX_FILE_BYTES: usize = i32::MAX as usize;

/// Tensors in a data file start at multiples of this, so that they can be mapped.
const ALIGNMENT: usize = 1 << 16;

/// Smaller tensors stay in the model, where shape inference can read them.
const MIN_EXTERNAL_BYTES: usize = 1024;

/// What a written model has that its source has not.
#[derive(Clone, Copy, Default)]
pub struct Changes<'a> {
    /// Values for the initializers of their names.
    pub weights: &'a [(String, Tensor)],
    /// Whether they are those of the graph as the exporter left it, without the repairs that import makes.
    pub is_unrepaired: bool,
    /// What follows the source's outputs, in order.
    pub heads: &'a [Head],
    pub branches: &'a [Branch],
    pub layout: Option<&'a str>,
}

/// Copies the model at `source` to `destination`, with these changes.
///
/// A value may have a new shape if the graph takes it, and the declared shapes then follow.
///
/// The result is one file, even if the source has external data. Only a model that is too large for
/// that gets a data file, which is named after its contents so that no older model loses its own.
pub fn write(source: &Path, changes: Changes<'_>, destination: &Path) -> Result<(), FormatError> {
    write_within(source, changes, destination, MAX_FILE_BYTES)
}

/// Whether [`write`] could spell these heads in the operators of the model at `source`.
pub fn check_heads(source: &Path, changes: Changes<'_>) -> Result<(), FormatError> {
    let edits = head::append(&SourceFile::read(source)?.model, changes.heads, changes.weights);
    edits.map(drop).map_err(|why| FormatError::new(source, why))
}

fn write_within(
    source: &Path,
    changes: Changes<'_>,
    destination: &Path,
    limit: usize,
) -> Result<(), FormatError> {
    let mut edited = SourceFile::read(source)?;
    if !changes.is_unrepaired {
        edited.edit(&repair::repair(source, &edited.model).edits)?;
    }
    let branches = quantised::branch_off(&edited.model, changes.branches, changes.weights);
    edited.edit(&branches.map_err(|why| FormatError::new(source, why))?)?;
    let mut edits = head::append(&edited.model, changes.heads, changes.weights)
        .map_err(|why| FormatError::new(source, why))?;
    edits
        .metadata
        .extend(changes.layout.map(|text| proto::Entry { key: LAYOUT_KEY.into(), value: text.into() }));
    edited.edit(&edits)?;
    let weights = changes.weights.iter().filter(|(name, _)| name != RANDOM_STATE);
    let weights: FxHashMap<_, _> = weights.map(|(name, value)| (name.as_str(), value)).collect();
    let (shapes, model) = (new_shapes(source, edited.model, &weights)?, edited.bytes);
    let copy = |data: Option<DataFile>| {
        let mut copier =
            WireCopier { source, weights: &weights, shapes: &shapes, written: FxHashSet::default(), data };
        let pieces = copier.message(MessageKind::Model, model.clone(), 0)?;
        match weights.keys().filter(|name| !copier.written.contains(**name)).min() {
            Some(name) => {
                Err(FormatError::new(source, format!("it has no initializer `{name}` to write a weight to")))
            }
            None => Ok((pieces, copier.data)),
        }
    };
    let (mut pieces, _) = copy(None)?;
    if pieces.length > limit {
        let mut hasher = DefaultHasher::new();
        pieces.parts.iter().for_each(|part| hasher.write(part));
        let name = format!("{}.{:016x}.data", file::stem(destination), hasher.finish());
        let data;
        (pieces, data) = copy(Some(DataFile { name: name.clone(), contents: Pieces::default() }))?;
        data.unwrap_or_default().contents.save(&destination.with_file_name(name))?;
    }
    pieces.save(destination)
}

/// If a weight changes its shape, the new shapes of such weights and of the model's outputs.
fn new_shapes(
    source: &Path,
    mut model: proto::Model,
    weights: &FxHashMap<&str, &Tensor>,
) -> Result<Shapes, FormatError> {
    let mut shapes = Shapes::default();
    for stored in model.graph.iter_mut().flat_map(|graph| &mut graph.initializers) {
        let Some(&value) = weights.get(&*stored.name) else { continue };
        let dims: Vec<_> = value.shape().iter().map(|&size| size as i64).collect();
        if dims != stored.dims {
            shapes.insert(stored.name.clone(), dims.iter().copied().map(Some).collect());
            (stored.dims, stored.raw, stored.is_external) = (dims, raw(value), false);
        }
    }
    if !shapes.is_empty() {
        let (module, _) = super::import::import(source, &model, &ImportOptions::default())?;
        let result = module.signature(module.entry).result;
        for (name, ty) in module[module.entry].result_names.iter().zip(result.items()) {
            shapes.extend(
                ty.as_tensor().ok().map(|ty| (name.clone(), ty.shape.iter().map(Dim::known).collect())),
            );
        }
    }
    Ok(shapes)
}

/// The sizes of values, where they are fixed.
type Shapes = FxHashMap<String, Vec<Option<i64>>>;

#[derive(Default)]
struct DataFile {
    name: String,
    contents: Pieces,
}

/// The messages that lead to tensors.
#[derive(Clone, Copy, PartialEq)]
enum MessageKind {
    Model,
    Training,
    Function,
    Graph,
    Node,
    Attribute,
    Sparse,
    Initializer,
    Tensor,
    /// An input or an output of a graph.
    Port,
    /// Any other value that a graph describes.
    Value,
}

impl MessageKind {
    fn field(self, number: u32) -> Option<Self> {
        use MessageKind::*;
        Some(match (self, number) {
            (Model, 7) | (Training, 1 | 2) | (Attribute, 6 | 11) => Graph,
            (Model, 20) => Training,
            (Model, 25) => Function,
            (Graph, 1) | (Function, 7) => Node,
            (Node, 5) | (Function, 11) => Attribute,
            (Graph, 15) | (Attribute, 22 | 23) => Sparse,
            (Graph, 5) => Initializer,
            (Graph, 11 | 12) => Port,
            (Graph, 13) => Value,
            (Attribute, 5 | 10) | (Sparse, 1 | 2) => Tensor,
            _ => return None,
        })
    }
}

const DIMS: u32 = 1;
const TYPE: u32 = 2;
const RAW_DATA: u32 = 9;
/// The fields of a tensor that hold its elements or say where they are.
const DATA_FIELDS: [u32; 8] = [4, 5, 7, RAW_DATA, 10, 11, 13, 14];

struct WireCopier<'a> {
    source: &'a Path,
    weights: &'a FxHashMap<&'a str, &'a Tensor>,
    shapes: &'a Shapes,
    written: FxHashSet<String>,
    data: Option<DataFile>,
}

impl WireCopier<'_> {
    fn message(&mut self, kind: MessageKind, message: Bytes, depth: usize) -> Result<Pieces, FormatError> {
        let source = self.source;
        if depth > MAX_NESTING {
            return Err(damaged(source, "its graphs nest too deeply"));
        }
        let mut new_data = None;
        // A field that is left out, and the bytes that take its place.
        let mut replaced = None;
        if matches!(kind, MessageKind::Port | MessageKind::Value) && !self.shapes.is_empty() {
            let value = proto::ValueInfo::decode(message.clone()).map_err(|why| damaged(source, why))?;
            replaced = if kind == MessageKind::Value { Some(Vec::new()) } else { self.new_type(value) }
                .map(|new| (TYPE, new));
        }
        if matches!(kind, MessageKind::Initializer | MessageKind::Tensor) {
            let stored = proto::Tensor::decode(message.clone()).map_err(|why| damaged(source, why))?;
            if let Some(sizes) = self.shapes.get(&stored.name).filter(|_| kind == MessageKind::Initializer) {
                let dims = sizes.iter().flatten().copied().collect();
                replaced = Some((DIMS, proto::Tensor { dims, ..Default::default() }.encode_to_vec()));
            }
            new_data = self
                .new_data(&stored, kind)
                .map_err(|why| FormatError::new(source, format!("tensor `{}`: {why}", stored.name)))?;
        }
        let mut copy = Pieces::default();
        for field in fields(message).map_err(|why| damaged(source, why))? {
            match kind.field(field.number).zip(field.contents) {
                Some((inner, contents)) => {
                    copy.push_message(field.number, self.message(inner, contents, depth + 1)?);
                }
                None if new_data.is_some() && DATA_FIELDS.contains(&field.number) => {}
                None if replaced.as_ref().is_some_and(|(number, _)| *number == field.number) => {}
                None => copy.push(field.whole),
            }
        }
        replaced.into_iter().for_each(|(_, bytes)| copy.push(bytes));
        if let Some(bytes) = new_data {
            self.store(bytes, &mut copy);
        }
        Ok(copy)
    }

    /// The field that gives a port its new sizes. The names of the other axes stay.
    fn new_type(&self, port: proto::ValueInfo) -> Option<Vec<u8>> {
        let (sizes, mut ty) = (self.shapes.get(&port.name)?, port.ty?);
        let dims = &mut ty.tensor.as_mut()?.shape.as_mut()?.dims;
        dims.resize(sizes.len(), proto::Dimension::default());
        dims.iter_mut()
            .zip(sizes)
            .filter(|(dim, _)| dim.name.is_empty())
            .for_each(|(dim, size)| dim.value = *size);
        Some(proto::ValueInfo { ty: Some(ty), ..Default::default() }.encode_to_vec())
    }

    /// The elements of a tensor that cannot be copied as it is.
    fn new_data(&mut self, stored: &proto::Tensor, kind: MessageKind) -> Fallible<Option<Bytes>> {
        let Some(&value) = self.weights.get(&*stored.name).filter(|_| kind == MessageKind::Initializer)
        else {
            return stored
                .is_external
                .then(|| stored.external_bytes(self.source).map(Into::into))
                .transpose();
        };
        let (dtype, shape) = (dtype_of_code(stored.data_type)?, shape_of(&stored.dims)?);
        ensure!(
            dtype == value.dtype() && (shape == value.shape() || self.shapes.contains_key(&stored.name)),
            "it is {dtype}{shape:?}, but the new value is {}{:?}",
            value.dtype(),
            value.shape()
        );
        self.written.insert(stored.name.clone());
        Ok(Some(raw(value)))
    }

    fn store(&mut self, bytes: Bytes, tensor: &mut Pieces) {
        let Some(DataFile { name, contents }) =
            self.data.as_mut().filter(|_| bytes.len() >= MIN_EXTERNAL_BYTES)
        else {
            return tensor.push_field(RAW_DATA, bytes);
        };
        contents.push(vec![0; contents.length.next_multiple_of(ALIGNMENT) - contents.length]);
        let place = [
            ("location", name.clone()),
            ("offset", contents.length.to_string()),
            ("length", bytes.len().to_string()),
        ];
        let external = place.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
        tensor.push(proto::Tensor { external, is_external: true, ..Default::default() }.encode_to_vec());
        contents.push(bytes);
    }
}

#[cfg(test)]
mod tests {
    use anfora_core::DType;

    use super::*;

    #[test]
    fn declared_shapes_follow_a_weight_with_a_new_one() {
        let port = |name: &str, sizes: [i64; 2]| {
            let dims = sizes.map(|size| proto::Dimension { value: Some(size), name: String::new() }).into();
            let tensor = Some(proto::TensorType { element: 1, shape: Some(proto::Shape { dims }) });
            proto::ValueInfo { name: name.into(), ty: Some(proto::Type { tensor }), ..Default::default() }
        };
        let model = |classes: usize| {
            let (inputs, outputs) = (vec!["x".into(), "w".into()], vec!["y".into()]);
            let (dims, raw) = (vec![2, classes as i64], vec![0; 8 * classes].into());
            let graph = proto::Graph {
                nodes: vec![proto::Node { inputs, outputs, op_type: "MatMul".into(), ..Default::default() }],
                initializers: vec![proto::Tensor {
                    name: "w".into(),
                    dims,
                    raw,
                    data_type: 1,
                    ..Default::default()
                }],
                inputs: vec![port("x", [3, 2]), port("w", [2, classes as i64])],
                outputs: vec![port("y", [3, classes as i64])],
                ..Default::default()
            };
            let opsets = vec![proto::Opset { domain: String::new(), version: 18 }];
            proto::Model { graph: Some(graph), opsets, ..Default::default() }.encode_to_vec()
        };
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.onnx");
        std::fs::write(&path, model(3)).unwrap();
        let resized = |shape| {
            let weights = &[("w".into(), Tensor::zeros(DType::F32, shape).unwrap())];
            write(&path, Changes { weights, ..Changes::default() }, &path)
        };
        assert!(resized(&[4, 5]).unwrap_err().place.contains("MatMul"));
        resized(&[2, 5]).unwrap();
        assert_eq!(SourceFile::read(&path).unwrap().model.encode_to_vec(), model(5));
    }

    #[test]
    fn a_model_too_large_for_one_file_gets_a_data_file() {
        let stored = |name: &str| proto::Tensor {
            name: name.into(),
            dims: vec![500],
            data_type: 1,
            floats: vec![1.0; 500],
            ..Default::default()
        };
        let graph = proto::Graph { initializers: ["a", "b", "c"].map(stored).into(), ..Default::default() };
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.onnx");
        std::fs::write(&path, proto::Model { graph: Some(graph), ..Default::default() }.encode_to_vec())
            .unwrap();

        let filled = |value: f64| Tensor::from_fn(DType::F32, &[500], |_| value.into()).unwrap();
        let weights = &[("a".into(), filled(2.0)), ("c".into(), filled(3.0))];
        write_within(&path, Changes { weights, ..Changes::default() }, &path, 4000).unwrap();
        let model = proto::Model::decode(&*std::fs::read(&path).unwrap()).unwrap();
        let written = model.graph.unwrap().initializers;
        assert_eq!(written.iter().map(|tensor| tensor.is_external).collect::<Vec<_>>(), [true, false, true]);
        let values: Vec<_> = written.iter().map(|tensor| tensor.value(&path).unwrap()).collect();
        assert_eq!(values, [2.0, 1.0, 3.0].map(filled));
    }
}
