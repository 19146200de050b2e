use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};

use crate::DType;

/// One element at full precision. Booleans are the integers 0 and 1.
///
/// Equality compares bits, so that NaN equals itself and the two zeros differ.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    Int(i64),
    Float(f64),
}

/// The `f32` next to `x` whose last bit is set, unless one equals `x`. Rounding that to a half float gives what
/// a single rounding would, where `half`'s own conversion ignores the low bits of an `f64`.
fn rounded_to_odd(x: f64) -> f32 {
    let nearest = x as f32;
    match x.partial_cmp(&nearest.into()).filter(|_| nearest.to_bits() & 1 == 0) {
        Some(Ordering::Less) => nearest.next_down(),
        Some(Ordering::Greater) => nearest.next_up(),
        _ => nearest,
    }
}

impl Scalar {
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// Floats round toward zero and saturate; NaN gives 0.
    pub fn as_i64(self) -> i64 {
        match self {
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    pub fn is_true(self) -> bool {
        self.as_f64() != 0.0
    }

    /// The meaning of a cast: floats round to nearest, integers wrap, and a float becomes an
    /// integer toward zero, saturating, with NaN giving 0.
    pub fn cast(self, to: DType) -> Self {
        match (to, self) {
            (DType::Bool, _) => self.is_true().into(),
            (DType::I32, Self::Int(value)) => Self::Int(i64::from(value as i32)),
            (DType::I32, Self::Float(value)) => Self::Int(i64::from(value as i32)),
            (DType::I64, _) => Self::Int(self.as_i64()),
            (DType::F16, _) => Self::Float(f16::from_f32(rounded_to_odd(self.as_f64())).to_f64()),
            (DType::BF16, _) => Self::Float(bf16::from_f32(rounded_to_odd(self.as_f64())).to_f64()),
            (DType::F32, _) => Self::Float(f64::from(self.as_f64() as f32)),
            (DType::F64, _) => Self::Float(self.as_f64()),
        }
    }

    /// Decodes one element from exactly `dtype.size()` bytes.
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        match dtype {
            DType::Bool => (bytes[0] != 0).into(),
            DType::I32 => Self::Int(read::<i32>(bytes).into()),
            DType::I64 => Self::Int(read(bytes)),
            DType::F16 => Self::Float(read::<f16>(bytes).to_f64()),
            DType::BF16 => Self::Float(read::<bf16>(bytes).to_f64()),
            DType::F32 => Self::Float(read::<f32>(bytes).into()),
            DType::F64 => Self::Float(read(bytes)),
        }
    }

    /// Casts to `dtype` and encodes into exactly `dtype.size()` bytes.
    pub fn write(self, dtype: DType, bytes: &mut [u8]) {
        let value = self.cast(dtype);
        match dtype {
            DType::Bool => bytes[0] = value.as_i64() as u8,
            DType::I32 => bytes.copy_from_slice(&(value.as_i64() as i32).to_ne_bytes()),
            DType::I64 => bytes.copy_from_slice(&value.as_i64().to_ne_bytes()),
            DType::F16 => bytes.copy_from_slice(&f16::from_f64(value.as_f64()).to_ne_bytes()),
            DType::BF16 => bytes.copy_from_slice(&bf16::from_f64(value.as_f64()).to_ne_bytes()),
            DType::F32 => bytes.copy_from_slice(&(value.as_f64() as f32).to_ne_bytes()),
            DType::F64 => bytes.copy_from_slice(&value.as_f64().to_ne_bytes()),
        }
    }

    fn bits(self) -> (bool, u64) {
        match self {
            Self::Int(value) => (false, value as u64),
            Self::Float(value) => (true, value.to_bits()),
        }
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

impl From<i32> for Scalar {
    fn from(value: i32) -> Self {
        Self::Int(value.into())
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::Int(value.into())
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) if value.is_nan() => f.write_str("nan"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}
