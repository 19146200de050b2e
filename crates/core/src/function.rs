//! The scalar functions that graphs apply element by element and that every back end implements.

use crate::{DType, Scalar};

/// The element types that a function accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AcceptedTypes {
    Any,
    Number,
    Float,
    Integer,
    /// Integers, bit by bit, and booleans.
    Bits,
}

impl AcceptedTypes {
    pub fn contains(self, dtype: DType) -> bool {
        match self {
            Self::Any => true,
            Self::Number => dtype != DType::Bool,
            Self::Float => dtype.is_float(),
            Self::Integer => dtype.is_integer(),
            Self::Bits => !dtype.is_float(),
        }
    }
}

macro_rules! functions {
    ($(#[$doc:meta])* $set:ident { $($(#[doc = $note:literal])* $variant:ident = $name:literal on $domain:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $set { $($(#[doc = $note])* $variant,)* }

        impl $set {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The manual's note on a function whose name does not say all.
            pub fn note(self) -> &'static str {
                match self { $(Self::$variant => concat!($($note),*),)* }
            }

            pub fn domain(self) -> AcceptedTypes {
                match self { $(Self::$variant => AcceptedTypes::$domain,)* }
            }
        }
    };
}

functions! {
    /// A function of one element. The result has the operand's type.
    Unary {
        Neg = "neg" on Number,
        Abs = "abs" on Number,
        Not = "not" on Bits,
        Floor = "floor" on Float,
        Ceil = "ceil" on Float,
        /// Ties go to the even neighbour.
        Round = "round" on Float,
        Trunc = "trunc" on Float,
        Sqrt = "sqrt" on Float,
        Exp = "exp" on Float,
        Expm1 = "expm1" on Float,
        Log = "log" on Float,
        Log1p = "log1p" on Float,
        Tanh = "tanh" on Float,
        Erf = "erf" on Float,
        Sin = "sin" on Float,
        Cos = "cos" on Float,
    }
}

impl Unary {
    /// The reference meaning, in f64 or in wrapping integers of type `dtype`.
    pub fn apply(self, dtype: DType, x: Scalar) -> Scalar {
        match (self, x) {
            (Self::Not, _) if dtype == DType::Bool => (!x.is_true()).into(),
            (Self::Not, _) => Scalar::Int(!x.as_i64()),
            (Self::Neg, Scalar::Int(x)) => Scalar::Int(x.wrapping_neg()).cast(dtype),
            (Self::Abs, Scalar::Int(x)) => Scalar::Int(x.wrapping_abs()).cast(dtype),
            (Self::Neg, _) => (-x.as_f64()).into(),
            (Self::Abs, _) => x.as_f64().abs().into(),
            (Self::Floor, _) => x.as_f64().floor().into(),
            (Self::Ceil, _) => x.as_f64().ceil().into(),
            (Self::Round, _) => x.as_f64().round_ties_even().into(),
            (Self::Trunc, _) => x.as_f64().trunc().into(),
            (Self::Sqrt, _) => x.as_f64().sqrt().into(),
            (Self::Exp, _) => x.as_f64().exp().into(),
            (Self::Expm1, _) => x.as_f64().exp_m1().into(),
            (Self::Log, _) => x.as_f64().ln().into(),
            (Self::Log1p, _) => x.as_f64().ln_1p().into(),
            (Self::Tanh, _) => x.as_f64().tanh().into(),
            (Self::Erf, _) => libm::erf(x.as_f64()).into(),
            (Self::Sin, _) => x.as_f64().sin().into(),
            (Self::Cos, _) => x.as_f64().cos().into(),
        }
    }
}

functions! {
    /// A function of two elements of one type. Comparisons give `Bool`, the rest that type.
    Binary {
        Add = "add" on Number,
        Sub = "sub" on Number,
        Mul = "mul" on Number,
        /// Integers round toward zero, and give 0 for a zero divisor.
        Div = "div" on Number,
        /// Has the sign of the dividend. Integers give 0 for a zero divisor.
        Rem = "rem" on Number,
        Pow = "pow" on Float,
        Atan2 = "atan2" on Float,
        /// NaN if either operand is.
        Max = "max" on Number,
        /// NaN if either operand is.
        Min = "min" on Number,
        And = "and" on Bits,
        Or = "or" on Bits,
        Xor = "xor" on Bits,
        /// The count is taken modulo the width of the type.
        ShiftLeft = "shift_left" on Integer,
        /// Shifts zeros in. The count is taken modulo the width of the type.
        ShiftRight = "shift_right" on Integer,
        Eq = "eq" on Any,
        Ne = "ne" on Any,
        Lt = "lt" on Number,
        Le = "le" on Number,
    }
}

impl Binary {
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le)
    }

    pub fn is_commutative(self) -> bool {
        use Binary::*;
        matches!(self, Add | Mul | Max | Min | And | Or | Xor | Eq | Ne)
    }

    pub fn result_type(self, operands: DType) -> DType {
        if self.is_comparison() { DType::Bool } else { operands }
    }

    /// The reference meaning, in f64 or in wrapping integers of type `dtype`.
    pub fn apply(self, dtype: DType, a: Scalar, b: Scalar) -> Scalar {
        let (x, y, i, j) = (a.as_f64(), b.as_f64(), a.as_i64(), b.as_i64());
        let either =
            |float: f64, int: i64| if dtype.is_float() { float.into() } else { Scalar::Int(int).cast(dtype) };
        let test = |float: bool, int: bool| Scalar::from(if dtype.is_float() { float } else { int });
        let unless_nan = |value: f64| if x.is_nan() || y.is_nan() { f64::NAN } else { value };
        let bits = 8 * dtype.size() as u32;
        let (unsigned, count) = (i as u64 & (u64::MAX >> (64 - bits)), j as u32 % bits);
        match self {
            Self::Add => either(x + y, i.wrapping_add(j)),
            Self::Sub => either(x - y, i.wrapping_sub(j)),
            Self::Mul => either(x * y, i.wrapping_mul(j)),
            Self::Div => either(x / y, if j == 0 { 0 } else { i.wrapping_div(j) }),
            Self::Rem => either(x % y, if j == 0 { 0 } else { i.wrapping_rem(j) }),
            Self::Pow => x.powf(y).into(),
            Self::Atan2 => x.atan2(y).into(),
            Self::Max => either(unless_nan(x.max(y)), i.max(j)),
            Self::Min => either(unless_nan(x.min(y)), i.min(j)),
            Self::And => Scalar::Int(i & j),
            Self::Or => Scalar::Int(i | j),
            Self::Xor => Scalar::Int(i ^ j),
            Self::ShiftLeft => Scalar::Int(i << count).cast(dtype),
            Self::ShiftRight => Scalar::Int((unsigned >> count) as i64).cast(dtype),
            Self::Eq => test(x == y, i == j),
            Self::Ne => test(x != y, i != j),
            Self::Lt => test(x < y, i < j),
            Self::Le => test(x <= y, i <= j),
        }
    }
}

functions! {
    /// A way to combine many elements into one. The order of combination is not defined.
    Reduction {
        Sum = "sum" on Number,
        Product = "prod" on Number,
        Max = "amax" on Number,
        Min = "amin" on Number,
    }
}

impl Reduction {
    pub fn combiner(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Product => Binary::Mul,
            Self::Max => Binary::Max,
            Self::Min => Binary::Min,
        }
    }

    /// The result for no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        let value = match self {
            Self::Sum => 0.0,
            Self::Product => 1.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        };
        Scalar::Float(value).cast(dtype)
    }
}
