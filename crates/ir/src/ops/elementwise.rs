//! Functions applied element by element, with broadcasting.

use std::f64::consts::FRAC_2_SQRT_PI;

use crate::error::ensure;
use crate::eval::ExactArray;
use crate::operator::{Given, Spelled, operator, tensors};
use crate::{
    Backward, Binary, Builder, Class, DType, Declaration, Dim, Gradients, Operand, Operator, TensorType,
    Type, Unary, Val, broadcast_shapes,
};

macro_rules! function_family {
    ($($family:ident($operands:literal)),*) => {$(
        impl Spelled for $family {
            fn manual() -> Vec<super::ManualEntry> {
                let entry = |function: Self| super::ManualEntry { name: function.name(), operands: $operands, attributes: Vec::new(), note: function.note() };
                Self::ALL.iter().copied().map(entry).collect()
            }

            fn read(name: &str, _: &mut Given<'_>) -> Result<Self, String> {
                Self::ALL.iter().copied().find(|function| function.name() == name).ok_or_else(|| "unknown".into())
            }
        }

        impl Declaration for $family {
            fn name(&self) -> &'static str {
                $family::name(*self)
            }

            fn operands(&self) -> &'static str {
                $operands
            }
        }
    )*};
}
function_family!(Unary("x"), Binary("a, b"));

fn common_shape(inputs: &[&TensorType]) -> Result<Vec<Dim>, String> {
    inputs.iter().try_fold(Vec::new(), |shape, input| broadcast_shapes(&shape, &input.shape))
}

impl Operator for Unary {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let dtype = inputs[0].as_tensor()?.dtype;
        ensure!(self.domain().contains(dtype), "it is not defined for {dtype}");
        Ok(inputs[0].clone())
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        Some(ExactArray::map(inputs, result, |x| self.apply(result.dtype, x[0])))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (x, y, dy) = (call.inputs[0], call.y, call.dy);
        Some(vec![Some(match self {
            Self::Neg => -dy,
            Self::Abs => dy * x.sign(),
            Self::Not | Self::Floor | Self::Ceil | Self::Round | Self::Trunc => dy.zeros_like(),
            Self::Sqrt => dy * 0.5 / y,
            Self::Exp => dy * y,
            Self::Expm1 => dy * (y + 1),
            Self::Log => dy / x,
            Self::Log1p => dy / (x + 1),
            Self::Tanh => dy * (1.0 - y * y),
            Self::Erf => dy * (-(x * x)).exp() * FRAC_2_SQRT_PI,
            Self::Sin => dy * x.cos(),
            Self::Cos => -dy * x.sin(),
        })])
    }
}

impl Operator for Binary {
    fn class(&self) -> Class {
        Class::Arithmetic
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let inputs = tensors(inputs)?;
        let dtype = inputs[0].dtype;
        ensure!(dtype == inputs[1].dtype, "the element types differ");
        ensure!(self.domain().contains(dtype), "it is not defined for {dtype}");
        Ok(Type::tensor(self.result_type(dtype), common_shape(&inputs)?))
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        Some(ExactArray::map(inputs, result, |x| self.apply(inputs[0].dtype, x[0], x[1])))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (a, b, y, dy) = (call.inputs[0], call.inputs[1], call.y, call.dy);
        // A tie shares the gradient evenly.
        let unless_less = |a: Val<'g>, b: Val<'g>| a.less(b).select(0, a.equal(b).select(dy * 0.5, dy));
        let both = |of_a: &dyn Fn() -> Val<'g>, of_b: &dyn Fn() -> Val<'g>| {
            Some(vec![call.summed(0, of_a), call.summed(1, of_b)])
        };
        match self {
            Self::Add => both(&|| dy, &|| dy),
            Self::Sub => both(&|| dy, &|| -dy),
            Self::Mul => both(&|| dy * b, &|| a * dy),
            Self::Div => both(&|| dy / b, &|| -(dy / b * y)),
            Self::Rem => both(&|| dy, &|| -dy * (a / b).apply(Unary::Trunc)),
            Self::Pow => both(&|| b.equal(0).select(0, dy * b * a.pow(b - 1)), &|| {
                (a.equal(0) & !b.less(0)).select(0, dy * y * a.log())
            }),
            Self::Atan2 => both(&|| dy * b / (a * a + b * b), &|| -dy * a / (a * a + b * b)),
            Self::Max => both(&|| unless_less(a, b), &|| unless_less(b, a)),
            Self::Min => both(&|| unless_less(b, a), &|| unless_less(a, b)),
            _ => None,
        }
    }
}

operator!(Select = "select"("condition, if_true, if_false"));

impl Operator for Select {
    fn class(&self) -> Class {
        Class::Arithmetic
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let inputs = tensors(inputs)?;
        ensure!(inputs[0].dtype == DType::Bool, "the condition must be a bool");
        ensure!(inputs[1].dtype == inputs[2].dtype, "the element types differ");
        Ok(Type::tensor(inputs[1].dtype, common_shape(&inputs)?))
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        Some(ExactArray::map(inputs, result, |x| if x[0].is_true() { x[1] } else { x[2] }))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let condition = call.inputs[0];
        Some(vec![
            None,
            call.summed(1, || condition.select(call.dy, 0)),
            call.summed(2, || condition.select(0, call.dy)),
        ])
    }
}

operator!(Cast = "cast"("x") { to: DType });

impl Operator for Cast {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        Ok(inputs[0].as_tensor()?.with_dtype(self.to).into())
    }

    fn reference(&self, inputs: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        Some(ExactArray::map(inputs, result, |x| x[0].cast(self.to)))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.dy.cast(call.inputs[0].dtype()))])
    }
}

operator! {
    /// -1, 0 or 1; 0 for NaN.
    Sign = "sign"("x")
}

impl Operator for Sign {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let x = inputs[0];
        Some(x.greater(0).select(1, x.less(0).select(-1, b.scalar(x.dtype(), 0))))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.dy.zeros_like())])
    }
}

operator! {
    /// `min(max(x, low), high)`. At a bound, `x` gets the whole gradient.
    Clamp = "clamp"("x, low, high")
}

impl Operator for Clamp {
    fn class(&self) -> Class {
        Class::Arithmetic
    }

    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(inputs[0].max(inputs[1]).min(inputs[2]))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (x, low, high) = (call.inputs[0], call.inputs[1], call.inputs[2]);
        Some(vec![
            call.summed(0, || (low.at_most(x) & x.at_most(high)).select(call.dy, 0)),
            call.summed(1, || (x.less(low) & low.less(high)).select(call.dy, 0)),
            call.summed(2, || (high.less(x) | high.less(low)).select(call.dy, 0)),
        ])
    }
}

macro_rules! shorthands {
    (unary { $($unary:ident $of_one:ident),* } binary { $($binary:ident $of_two:ident),* }) => {
        impl<'g> Val<'g> {
            $(pub fn $unary(self) -> Self { self.apply(Unary::$of_one) })*
            $(pub fn $binary(self, other: impl Operand<'g>) -> Self { self.binary(Binary::$of_two, other) })*
        }
    };
}
shorthands! {
    unary { abs Abs, floor Floor, sqrt Sqrt, exp Exp, log Log, log1p Log1p, tanh Tanh, erf Erf, sin Sin, cos Cos }
    binary { pow Pow, max Max, min Min, equal Eq, not_equal Ne, less Lt, at_most Le }
}

impl<'g> Val<'g> {
    pub fn greater(self, other: impl Operand<'g>) -> Self {
        other.into_val(self.builder()).less(self)
    }

    pub fn at_least(self, other: impl Operand<'g>) -> Self {
        other.into_val(self.builder()).at_most(self)
    }

    pub fn square(self) -> Self {
        self * self
    }

    pub fn rsqrt(self) -> Self {
        1.0 / self.sqrt()
    }

    pub fn sign(self) -> Self {
        self.apply(Sign {})
    }

    pub fn select(self, if_true: impl Operand<'g>, if_false: impl Operand<'g>) -> Self {
        let b = self.builder();
        b.apply(Select {}, &[self, if_true.into_val(b), if_false.into_val(b)])
    }

    pub fn clamp(self, low: impl Operand<'g>, high: impl Operand<'g>) -> Self {
        let b = self.builder();
        b.apply(Clamp {}, &[self, low.into_val(b), high.into_val(b)])
    }

    pub fn cast(self, to: DType) -> Self {
        if self.ty().as_tensor().is_ok_and(|tensor| tensor.dtype == to) {
            self
        } else {
            self.apply(Cast { to })
        }
    }
}
