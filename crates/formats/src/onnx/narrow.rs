//! Integer types that the IR lacks. Their values are carried in `i32` or `i64`, and brought back
//! into range after each operator.

use std::fmt;

use anfora_ir::{DType, Val};

use crate::element::dtype_of_code;
use crate::error::Fallible;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Narrow {
    pub bits: u32,
    pub is_signed: bool,
}

pub const UINT8: Narrow = Narrow { bits: 8, is_signed: false };
/// Carried as the `i64` with the same bits.
pub const UINT64: Narrow = Narrow { bits: 64, is_signed: false };

/// The type that carries the elements of an ONNX type, and what they are if it is another.
pub fn element_of_code(code: i64) -> Fallible<(DType, Option<Narrow>)> {
    let (bits, is_signed) = match code {
        2 | 3 => (8, code == 3),
        4 | 5 => (16, code == 5),
        12 => (32, false),
        13 => (64, false),
        21 | 22 => (4, code == 22),
        _ => return Ok((dtype_of_code(code)?, None)),
    };
    let narrow = Narrow { bits, is_signed };
    Ok((narrow.carrier(), Some(narrow)))
}

impl Narrow {
    pub fn carrier(self) -> DType {
        if self.bits < 32 { DType::I32 } else { DType::I64 }
    }

    /// The least and the greatest value that is carried.
    pub fn range(self) -> (i64, i64) {
        match (self.bits, self.is_signed) {
            (64, _) => (i64::MIN, i64::MAX),
            (bits, true) => (-(1 << (bits - 1)), (1 << (bits - 1)) - 1),
            (bits, false) => (0, (1 << bits) - 1),
        }
    }

    /// Keeps the low bits of an integer.
    pub fn wrap(self, x: Val<'_>) -> Val<'_> {
        let (x, (low, high)) = (x.cast(self.carrier()), self.range());
        match low {
            i64::MIN => x,
            0 => x & high,
            _ => ((x - low) & (high - low)) + low,
        }
    }

    pub fn saturate(self, x: Val<'_>) -> Val<'_> {
        let (low, high) = self.range();
        x.clamp(low, high)
    }

    /// Integers that compare as these values do. It is its own inverse.
    pub fn ordered(self, x: Val<'_>) -> Val<'_> {
        if self == UINT64 { x ^ i64::MIN } else { x }
    }
}

impl fmt::Display for Narrow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}int{}", if self.is_signed { "" } else { "u" }, self.bits)
    }
}

const TOP_BIT: f64 = (1u64 << 63) as f64;

/// ONNX's `Cast`.
pub fn convert<'g>(x: Val<'g>, from: Option<Narrow>, (to, narrow): (DType, Option<Narrow>)) -> Val<'g> {
    match narrow {
        // Halving keeps the lowest bit, so that the result is rounded only once.
        None if from == Some(UINT64) && to.is_float() => {
            x.less(0).select((x >> 1 | x & 1).cast(to) * 2, x.cast(to))
        }
        None => x.cast(to),
        Some(UINT64) if x.dtype().is_float() => {
            let x = x.cast(DType::F64);
            x.less(TOP_BIT).select(x.cast(to), (x - TOP_BIT).cast(to) ^ i64::MIN)
        }
        Some(narrow) => narrow.wrap(if x.dtype().is_float() { x.cast(DType::I64) } else { x }),
    }
}

/// The quotient of two `uint64` values.
pub fn unsigned_quotient<'g>(x: Val<'g>, divisor: Val<'g>) -> Val<'g> {
    // Half of `x` is not negative, and twice its quotient falls short by at most one.
    let estimate = divisor.greater(0).select(((x >> 1) / divisor) << 1, 0);
    let is_short = UINT64.ordered(x - estimate * divisor).at_least(UINT64.ordered(divisor));
    estimate + (is_short & divisor.not_equal(0)).cast(DType::I64)
}

/// How an operator that is written for the carrying types serves the carried ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NarrowRule {
    /// It moves elements, or the low bits of its result depend on those of its operands alone.
    Wraps,
    /// It picks elements by their order.
    Picks,
    /// It gives truth values or positions, by the order of the elements.
    Compares,
    /// It reads only the shape.
    Measures,
}

/// An operator with no rule refuses these types, unless it asks for them.
pub fn rule(operator: &str, narrow: Narrow) -> Option<NarrowRule> {
    Some(match operator {
        "Abs" | "Relu" | "Sign" if narrow != UINT64 => NarrowRule::Wraps,
        "Add" | "BitwiseAnd" | "BitwiseNot" | "BitwiseOr" | "BitwiseXor" | "CenterCropPad" | "Compress"
        | "Concat" | "CumProd" | "CumSum" | "DepthToSpace" | "Expand" | "Flatten" | "Gather"
        | "GatherElements" | "GatherND" | "Identity" | "MatMul" | "Mul" | "Neg" | "Pad" | "ReduceProd"
        | "ReduceSum" | "ReduceSumSquare" | "Reshape" | "Resize" | "ReverseSequence" | "Slice"
        | "SpaceToDepth" | "Split" | "Squeeze" | "Sub" | "Tile" | "Transpose" | "Trilu" | "Unsqueeze"
        | "Where" => NarrowRule::Wraps,
        "ScatterElements" | "ScatterND" if narrow != UINT64 => NarrowRule::Wraps,
        "Clip" | "Max" | "MaxPool" | "Min" | "ReduceMax" | "ReduceMin" | "TopK" | "Unique" => {
            NarrowRule::Picks
        }
        "ArgMax" | "ArgMin" | "Equal" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual" => {
            NarrowRule::Compares
        }
        "NonZero" | "Shape" | "Size" => NarrowRule::Measures,
        _ => return None,
    })
}
