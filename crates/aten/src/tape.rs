//! The tape, as the recorder writes it in JSON.

use anfora_ir::{DType, Dim, TensorType};
use serde::Deserialize;

/// A position in [`Tape::tensors`].
pub type TensorId = usize;

#[derive(Deserialize)]
pub struct Tape {
    pub tensors: Vec<Description>,
    /// Each symbol, with the size that it had during the recording.
    pub symbols: Vec<(String, i64)>,
    /// The same for the symbols whose sizes come from data.
    pub lengths: Vec<(String, i64)>,
    /// Guards on those: each in words, and as a size that must not be negative.
    pub guards: Vec<(String, Size)>,
    /// How many Python numbers each run is given. Without any, the module is one that can be saved.
    pub numbers: Option<usize>,
    pub inputs: Vec<PlacedTensor>,
    /// External buffers: each run works in place on memory that the caller owns.
    pub weights: Vec<PlacedTensor>,
    /// The bytes of these tensors are passed apart from the JSON.
    pub constants: Vec<TensorId>,
    pub calls: Vec<CallRecord>,
    pub results: Vec<PlacedTensor>,
}

#[derive(Deserialize)]
pub struct Description {
    pub dtype: TorchDType,
    /// That of a complex tensor ends with an axis of size 2, for the parts.
    pub shape: Vec<Size>,
    /// Whether a gradient may flow through it at any time.
    pub requires_grad: bool,
}

impl Description {
    pub fn ty(&self) -> TensorType {
        TensorType::new(self.dtype.stored_as(), self.shape.iter().map(Size::dim))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TorchDType {
    Bool,
    Uint8,
    Int8,
    Int16,
    Int32,
    Int64,
    Float16,
    Bfloat16,
    Float32,
    Float64,
    Complex64,
    Complex128,
}

impl TorchDType {
    pub fn stored_as(self) -> DType {
        match self {
            Self::Bool => DType::Bool,
            Self::Uint8 | Self::Int8 | Self::Int16 | Self::Int32 => DType::I32,
            Self::Int64 => DType::I64,
            Self::Float16 => DType::F16,
            Self::Bfloat16 => DType::BF16,
            Self::Float32 | Self::Complex64 => DType::F32,
            Self::Float64 | Self::Complex128 => DType::F64,
        }
    }

    pub fn is_complex(self) -> bool {
        matches!(self, Self::Complex64 | Self::Complex128)
    }

    /// The lowest value and the mask of the bits, of an integer that is stored in a wider one.
    pub fn narrow_range(self) -> Option<(i32, i32)> {
        match self {
            Self::Uint8 => Some((0, 0xff)),
            Self::Int8 => Some((-0x80, 0xff)),
            Self::Int16 => Some((-0x8000, 0xffff)),
            _ => None,
        }
    }
}

/// A tensor that lies dense in the caller's memory.
#[derive(Deserialize)]
pub struct PlacedTensor {
    #[serde(default)]
    pub name: String,
    pub tensor: TensorId,
    #[serde(default)]
    pub trainable: bool,
    /// Whether an input of bytes comes as it lies, four to a word.
    #[serde(default)]
    pub packed: bool,
    /// The axes as they lie in memory, outermost first.
    pub order: Vec<usize>,
}

#[derive(Deserialize)]
pub struct CallRecord {
    /// The name and the overload, as in `add_.Tensor`.
    pub operator: String,
    /// In the schema's order, with defaults filled in.
    pub arguments: Vec<(String, TapeArgument)>,
    pub results: Vec<TensorId>,
    pub kind: ResultKind,
    /// Whether gradients were being tracked.
    pub grad: bool,
    pub origin: String,
    /// The position, among the run's numbers, of the key for this call's random draws.
    pub key: Option<usize>,
    /// Present for a custom autograd function whose backward pass is recorded ahead of its use.
    pub backward: Option<TapeBody>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ResultKind {
    /// The results have memory of their own.
    Fresh,
    /// The results share the first argument's memory.
    View,
    /// The results exist already, and are overwritten.
    Write,
}

/// The calls of a branch, of a loop, or of a custom backward pass.
#[derive(Deserialize)]
pub struct TapeBody {
    pub parameters: Vec<TensorId>,
    pub calls: Vec<CallRecord>,
    /// A gradient may be absent.
    pub results: Vec<Option<TensorId>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum TapeArgument {
    None,
    Bool(bool),
    Int(i64),
    Text(String),
    List(Vec<TapeArgument>),
    Tensor {
        tensor: TensorId,
    },
    /// In text, as JSON has no infinity.
    Real {
        real: String,
    },
    Complex {
        complex: [String; 2],
    },
    Size {
        size: Size,
    },
    Body {
        body: TapeBody,
    },
    /// One of the numbers that each run is given, by its position, and what it was in the recording.
    Number {
        number: usize,
        recorded: Box<TapeArgument>,
    },
}

impl TapeArgument {
    pub fn tensors(&self) -> Vec<TensorId> {
        match self {
            Self::Tensor { tensor } => vec![*tensor],
            Self::List(items) => items.iter().flat_map(Self::tensors).collect(),
            _ => Vec::new(),
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Size {
    Known(i64),
    Symbol(String),
    Formula(SizeFunction, Box<Size>, Box<Size>),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SizeFunction {
    Add,
    Mul,
    /// Rounds down.
    Div,
    Mod,
    Min,
    Max,
}

impl Size {
    pub fn dim(&self) -> Dim {
        match self {
            Self::Known(value) => value.into(),
            Self::Symbol(name) => Dim::symbol(name.as_str()),
            Self::Formula(function, a, b) => {
                let (a, b) = (a.dim(), b.dim());
                match function {
                    SizeFunction::Add => a + b,
                    SizeFunction::Mul => a * b,
                    SizeFunction::Div => a / b,
                    SizeFunction::Mod => &a - &a / &b * b,
                    SizeFunction::Min => a.minimum(b),
                    SizeFunction::Max => a.maximum(b),
                }
            }
        }
    }
}
