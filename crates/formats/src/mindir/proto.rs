//! The part of MindIR's schema that import reads.

use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;

use crate::element::{StoredType, dtype_of_code, shape_of};
use crate::error::{Fallible, ensure};
use crate::file;

#[derive(Clone, Message)]
pub struct Model {
    #[prost(message, optional, tag = "7")]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = "8")]
    pub functions: Vec<Graph>,
    #[prost(bool, optional, tag = "10")]
    pub little_endian: Option<bool>,
    #[prost(message, repeated, tag = "12")]
    pub primitives: Vec<Primitive>,
}

#[derive(Clone, Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<Node>,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, repeated, tag = "3")]
    pub weights: Vec<Tensor>,
    #[prost(message, repeated, tag = "5")]
    pub inputs: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "6")]
    pub outputs: Vec<ValueInfo>,
}

#[derive(Clone, Message)]
pub struct Node {
    #[prost(string, repeated, tag = "1")]
    pub inputs: Vec<String>,
    #[prost(string, tag = "2")]
    pub output: String,
    /// `Constant`, or `REF::` and the name of a primitive, a function or a value.
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attributes: Vec<Attribute>,
    /// The layers that enclose the node, as a path.
    #[prost(string, tag = "7")]
    pub scope: String,
}

impl Node {
    pub fn callee(&self) -> &str {
        self.op_type.strip_prefix("REF::").unwrap_or(&self.op_type)
    }

    /// What messages call this node.
    pub fn label(&self) -> &str {
        if self.scope.is_empty() { &self.output } else { &self.scope }
    }
}

#[derive(Clone, Message)]
pub struct Primitive {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub op_type: String,
    #[prost(message, repeated, tag = "3")]
    pub attributes: Vec<Attribute>,
}

#[derive(Clone, Message)]
pub struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub tensors: Vec<Tensor>,
}

#[derive(Clone, Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, tag = "2")]
    pub float: f32,
    #[prost(int64, tag = "3")]
    pub int: i64,
    #[prost(double, tag = "4")]
    pub double: f64,
    #[prost(bytes = "vec", tag = "5")]
    pub text: Vec<u8>,
    #[prost(float, repeated, tag = "8")]
    pub floats: Vec<f32>,
    #[prost(double, repeated, tag = "9")]
    pub doubles: Vec<f64>,
    #[prost(int64, repeated, tag = "10")]
    pub ints: Vec<i64>,
    #[prost(bytes = "vec", repeated, tag = "11")]
    pub texts: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "12")]
    pub tensors: Vec<Tensor>,
    #[prost(int32, tag = "16")]
    pub kind: i32,
    #[prost(message, repeated, tag = "17")]
    pub items: Vec<Attribute>,
}

/// The codes of attribute types. Those of integers lie between `FLOAT` and `TEXT`, and at 12 and 13.
pub mod kind {
    pub const FLOAT: i32 = 1;
    pub const TEXT: i32 = 8;
    pub const BOOL: i32 = 9;
    pub const DOUBLE: i32 = 11;
    pub const TENSOR: i32 = 19;
    pub const TUPLE: i32 = 20;
    pub const LIST: i32 = 21;
    pub const MEMORY_TOKEN: i32 = 23;
    pub const PRINT_TOKEN: i32 = 24;
    pub const NONE: i32 = 25;
}

#[derive(Clone, Message)]
pub struct Tensor {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int64, tag = "2")]
    pub data_type: i64,
    #[prost(string, tag = "7")]
    pub name: String,
    #[prost(bytes = "bytes", optional, tag = "9")]
    pub raw: Option<Bytes>,
    #[prost(message, optional, tag = "12")]
    pub external: Option<External>,
    /// A weight's name in a checkpoint.
    #[prost(string, tag = "13")]
    pub key: String,
    #[prost(int32, tag = "16")]
    pub compression: i32,
}

#[derive(Clone, Message)]
pub struct External {
    #[prost(string, tag = "1")]
    pub location: String,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    #[prost(uint64, tag = "3")]
    pub length: u64,
}

impl Tensor {
    pub fn dtype(&self) -> Fallible<anfora_core::DType> {
        const OTHER_F64: i64 = 17;
        if self.data_type == OTHER_F64 { Ok(anfora_core::DType::F64) } else { dtype_of_code(self.data_type) }
    }

    /// `model` is the file that holds this tensor.
    pub fn value(&self, model: &Path) -> Fallible<anfora_core::Tensor> {
        ensure!(self.compression == 0, "compressed tensors are not supported");
        let (stored, shape) = (StoredType::Native(self.dtype()?), shape_of(&self.dims)?);
        match &self.external {
            Some(at) => {
                stored.decode(&shape, &file::read_beside(model, &at.location, at.offset, Some(at.length))?)
            }
            None => stored.decode(&shape, self.raw.as_deref().unwrap_or_default()),
        }
    }
}
