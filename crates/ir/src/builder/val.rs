use std::{fmt, ops};

use crate::{Axis, Binary, Builder, DType, Dim, Node, NodeData, Op, Scalar, Shape, TensorType, Type, Unary};

/// A node, with the builder that makes more nodes from it. Most of its methods are defined beside
/// their operators.
#[derive(Clone, Copy)]
pub struct Val<'g> {
    builder: &'g Builder,
    node: Node,
}

impl<'g> Val<'g> {
    #[inline]
    pub(super) fn new(builder: &'g Builder, node: Node) -> Self {
        Self { builder, node }
    }

    #[inline]
    pub fn builder(self) -> &'g Builder {
        self.builder
    }

    #[inline]
    pub fn node(self) -> Node {
        self.node
    }

    #[inline]
    pub fn data(self) -> NodeData {
        self.builder.module().nodes[self.node].clone()
    }

    #[inline]
    pub fn input(self, index: usize) -> Self {
        self.builder.val(self.builder.module()[self.node].inputs[index])
    }

    pub fn inputs(self) -> Vec<Self> {
        self.builder.module()[self.node].inputs.iter().map(|&input| self.builder.val(input)).collect()
    }

    pub fn ty(self) -> Type {
        self.builder.module()[self.node].ty.clone()
    }

    /// The type of a tensor or weight. Anything else passes for a `Bool` scalar, so that code can
    /// carry on after a fault.
    pub fn tensor_type(self) -> TensorType {
        match &self.builder.module()[self.node].ty {
            Type::Tensor(tensor) | Type::Weight(tensor) => tensor.clone(),
            _ => TensorType::scalar(DType::Bool),
        }
    }

    pub fn dtype(self) -> DType {
        self.tensor_type().dtype
    }

    pub fn shape(self) -> Shape {
        self.tensor_type().shape
    }

    pub fn rank(self) -> usize {
        self.shape().len()
    }

    /// The position of an axis, counted from the front. It is a fault if there is none such.
    pub fn axis(self, axis: impl Into<Axis>) -> usize {
        let mut axis = axis.into();
        match crate::Attribute::wrap_axes(&mut axis, self.rank()) {
            Ok(()) => axis.index(),
            Err(why) => self.builder.fail(why).rank(),
        }
    }

    pub fn dim(self, axis: impl Into<Axis>) -> Dim {
        self.shape().get(self.axis(axis)).cloned().unwrap_or(Dim::ONE)
    }

    #[inline]
    pub fn is_weight(self) -> bool {
        matches!(self.builder.module()[self.node].ty, Type::Weight(_))
    }

    /// A weight's value at this point of the program; anything else unchanged.
    pub fn loaded(self) -> Self {
        if self.is_weight() { self.builder.load(self) } else { self }
    }

    /// The value of every element, if this is a constant number or a broadcast of one.
    pub fn as_uniform(self) -> Option<Scalar> {
        match &self.builder.module()[self.node].op {
            Op::Constant(constant) if constant.value.len() == 1 => Some(constant.value.get(0)),
            Op::Literal(literal) => Some(literal.beside(None).get(0)),
            Op::Broadcast(_) | Op::Reshape(_) => self.input(0).as_uniform(),
            _ => None,
        }
    }

    /// Applies an operator of one operand.
    pub fn apply(self, op: impl Into<Op>) -> Self {
        self.builder.apply(op, &[self])
    }

    pub fn binary(self, function: Binary, other: impl Operand<'g>) -> Self {
        self.builder.apply(function, &[self, other.into_val(self.builder)])
    }

    /// The values inside nested tuples, in order.
    pub fn leaves(self) -> Vec<Self> {
        if let Type::Tuple(_) = self.ty() {
            self.items().into_iter().flat_map(Self::leaves).collect()
        } else {
            vec![self]
        }
    }

    pub fn full_like(self, value: impl Into<Scalar>) -> Self {
        self.builder.full(self.dtype(), &self.shape(), value)
    }

    pub fn zeros_like(self) -> Self {
        self.full_like(0)
    }
}

impl PartialEq for Val<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.node == other.node
    }
}

impl Eq for Val<'_> {}

impl fmt::Debug for Val<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {}: {}", self.node, self.data().op.name(), self.ty())
    }
}

/// A value, or a number that takes the type of the operands beside it.
pub trait Operand<'g> {
    fn into_val(self, b: &'g Builder) -> Val<'g>;
}

impl<'g> Operand<'g> for Val<'g> {
    fn into_val(self, _: &'g Builder) -> Val<'g> {
        self
    }
}

macro_rules! number_operands {
    ($($number:ty)*) => {$(
        impl<'g> Operand<'g> for $number {
            fn into_val(self, b: &'g Builder) -> Val<'g> {
                b.literal(self)
            }
        }
    )*};
}
number_operands!(f64 i64 i32 Scalar);

macro_rules! overloads {
    ($($operator:ident $method:ident $function:ident),*) => {$(
        impl<'g, T: Operand<'g>> ops::$operator<T> for Val<'g> {
            type Output = Val<'g>;
            fn $method(self, other: T) -> Val<'g> {
                self.binary(Binary::$function, other)
            }
        }

        impl<'g> ops::$operator<Val<'g>> for f64 {
            type Output = Val<'g>;
            fn $method(self, other: Val<'g>) -> Val<'g> {
                other.builder.literal(self).binary(Binary::$function, other)
            }
        }
    )*};
}
overloads!(
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem,
    BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRight
);

impl ops::Neg for Val<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.apply(Unary::Neg)
    }
}

impl ops::Not for Val<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self.apply(Unary::Not)
    }
}
