//! Elements as files store them, which is in more types than a tensor has.

use anfora_core::{DType, Scalar, Tensor, element_count};

use crate::error::{Fallible, ensure};

#[derive(Clone, Copy)]
pub(crate) enum StoredType {
    Native(DType),
    /// An integer of `size` bytes, which is read into a type that holds its values.
    Integer {
        size: usize,
        signed: bool,
    },
}

impl StoredType {
    pub fn integer(size: usize, signed: bool) -> Self {
        match (size, signed) {
            (4, true) => Self::Native(DType::I32),
            (8, true) => Self::Native(DType::I64),
            _ => Self::Integer { size, signed },
        }
    }

    pub fn size(self) -> usize {
        match self {
            Self::Native(dtype) => dtype.size(),
            Self::Integer { size, .. } => size,
        }
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::Native(dtype) => dtype,
            Self::Integer { size: ..4, .. } => DType::I32,
            Self::Integer { .. } => DType::I64,
        }
    }

    /// The bytes that an array of this shape takes.
    pub fn length(self, shape: &[usize]) -> Fallible<u64> {
        let length = element_count(shape).and_then(|count| count.checked_mul(self.size()));
        Ok(length.ok_or_else(|| format!("shape {shape:?} is too large"))? as u64)
    }

    pub fn require_length(self, shape: &[usize], length: u64) -> Fallible<()> {
        let expected = self.length(shape)?;
        ensure!(expected == length, "shape {shape:?} needs {expected} bytes, but has {length}");
        Ok(())
    }

    /// A tensor from row-major, little-endian elements.
    pub fn decode(self, shape: &[usize], bytes: &[u8]) -> Fallible<Tensor> {
        self.require_length(shape, bytes.len() as u64)?;
        match self {
            Self::Native(dtype) => Tensor::from_bytes(dtype, shape, bytes),
            Self::Integer { size, signed } => {
                let fits = size < 8 || bytes.chunks(8).all(|element| element[7] < 0x80);
                ensure!(fits, "an unsigned value does not fit a 64-bit signed integer");
                Tensor::from_fn(self.dtype(), shape, |at| {
                    let element = &bytes[at * size..][..size];
                    let mut wide = [if signed && element[size - 1] >= 0x80 { 0xff } else { 0 }; 8];
                    wide[..size].copy_from_slice(element);
                    Scalar::Int(i64::from_le_bytes(wide))
                })
            }
        }
        .map_err(|error| error.to_string())
    }
}

/// The type that ONNX and MindIR both give this code.
pub(crate) fn dtype_of_code(code: i64) -> Fallible<DType> {
    let missing = match code {
        1 => return Ok(DType::F32),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        16 => return Ok(DType::BF16),
        2 => "uint8",
        3 => "int8",
        4 => "uint16",
        5 => "int16",
        8 => "string",
        12 => "uint32",
        13 => "uint64",
        14 | 15 => "complex",
        _ => return Err(format!("element type {code} is not supported")),
    };
    Err(format!("the element type {missing} is not supported"))
}

pub(crate) fn code_of(dtype: DType) -> i64 {
    (1..=16).find(|&code| dtype_of_code(code) == Ok(dtype)).unwrap_or_default()
}

pub(crate) fn shape_of(dims: &[i64]) -> Fallible<Vec<usize>> {
    dims.iter()
        .map(|&dim| dim.try_into().map_err(|_| format!("shape {dims:?} has a negative size")))
        .collect()
}
