//! Leaves, tuples and functions as values.

use std::sync::Arc;

use crate::error::ensure;
use crate::eval::ExactArray;
use crate::operator::{Given, Spelled, operator};
use crate::{
    Backward, Builder, Class, DType, Declaration, Gradients, Graph, Operator, Scalar, Signature, Tensor,
    TensorType, Type, Val, Weight,
};

/// Declares an operator with no operands that the text form writes in a way of its own.
macro_rules! leaf {
    ($(#[$doc:meta])* $type:ident = $name:literal { $field:ident: $field_type:ty }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub struct $type { pub $field: $field_type }

        impl Spelled for $type {
            fn manual() -> Vec<super::ManualEntry> {
                Vec::new()
            }

            fn read(name: &str, _: &mut Given<'_>) -> Result<Self, String> {
                Err(format!("`{name}` cannot be called"))
            }
        }

        impl Declaration for $type {
            fn name(&self) -> &'static str {
                $name
            }

            fn operands(&self) -> &'static str {
                ""
            }
        }
    };
}

leaf! {
    /// An argument of a graph.
    Parameter = "parameter" { name: String }
}
impl Operator for Parameter {}

leaf! {
    /// A graph as a value.
    Function = "function" { graph: Graph }
}
impl Operator for Function {}

leaf! {
    /// A reference to a weight.
    WeightRef = "weight" { weight: Weight }
}
impl Operator for WeightRef {}

leaf! {
    Constant = "constant" { value: Tensor }
}

impl Operator for Constant {
    fn infer(&self, _: &[Type]) -> Result<Type, String> {
        Ok(TensorType::of(&self.value).into())
    }

    fn reference(&self, _: &[ExactArray], _: &TensorType) -> Option<Result<ExactArray, String>> {
        let room =
            crate::require_room(self.value.len() * size_of::<Scalar>(), "a constant's reference value");
        Some(room.map(|()| ExactArray::from(&self.value)))
    }
}

leaf! {
    /// A number that takes the type of the operands beside it, and otherwise `f32` or `i64`.
    Literal = "literal" { value: Scalar }
}

impl Literal {
    /// The constant that this becomes beside a tensor of type `neighbour`. A fraction never becomes
    /// an integer, and no integer wraps.
    pub fn beside(&self, neighbour: Option<DType>) -> Tensor {
        let own = if matches!(self.value, Scalar::Int(_)) { DType::I64 } else { DType::F32 };
        let fits = |dtype: &DType| dtype.is_float() || self.value.cast(*dtype) == self.value;
        Tensor::scalar(neighbour.filter(fits).unwrap_or(own), self.value)
    }
}

impl Operator for Literal {
    fn infer(&self, _: &[Type]) -> Result<Type, String> {
        Ok(TensorType::of(&self.beside(None)).into())
    }

    fn expand<'g>(&self, b: &'g Builder, _: &[Val<'g>]) -> Option<Val<'g>> {
        Some(b.constant(self.beside(None)))
    }
}

operator!(Tuple = "tuple"("items..."));

impl Operator for Tuple {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        Ok(Type::Tuple(inputs.into()))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some((0..call.inputs.len()).map(|at| call.dy_item(at)).collect())
    }
}

operator! {
    /// One item of a tuple.
    Get = "get"("tuple") { index: usize }
}

impl Operator for Get {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        match &inputs[0] {
            Type::Unknown => Ok(Type::Unknown),
            Type::Tuple(items) if self.index < items.len() => Ok(items[self.index].clone()),
            other => Err(format!(
                "there is no item {}{}",
                self.index,
                if other.as_tensor().is_ok() { " in a tensor" } else { "" }
            )),
        }
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let items = (0..call.inputs[0].ty().items().len()).map(|at| (at == self.index).then_some(call.dy));
        Some(vec![Some(call.b.gradient_tuple(items))])
    }
}

operator! {
    /// Its operand, unchanged.
    Identity = "identity"("x")
}

impl Operator for Identity {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(inputs[0])
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.dy)])
    }
}

/// The signature of a function operand once it has `arguments`, or `None` if that is undecided.
pub(crate) fn applied(function: &Type, arguments: &[Type]) -> Result<Option<Signature>, String> {
    match function {
        // An undecided argument may stand for several, and leaves the function's symbols unbound.
        Type::Function(signature) if !arguments.iter().all(Type::is_decided) => {
            Ok(Some(super::calling::undecided(signature.effect)))
        }
        Type::Function(signature) => signature.bind(arguments).map(Some),
        Type::Unknown => Ok(None),
        other => Err(format!("expected a function, found {other}")),
    }
}

/// The type that a function operand returns for `arguments`.
pub(crate) fn returned(function: &Type, arguments: &[Type]) -> Result<Type, String> {
    Ok(applied(function, arguments)?.map_or(Type::Unknown, |signature| signature.result))
}

operator! {
    /// A function with its leading arguments given.
    Partial = "partial"("function, arguments...")
}

impl Operator for Partial {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        Ok(applied(&inputs[0], &inputs[1..])?.map_or(Type::Unknown, |rest| Type::Function(Arc::new(rest))))
    }

    /// The gradient of a closure is a tuple with an item for each operand of its `partial`.
    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Tuple {}.vjp(call)
    }
}

operator!(Call = "call"("function, arguments..."));

impl Operator for Call {
    fn class(&self) -> Class {
        Class::Calls
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        ensure!(!matches!(inputs[0], Type::Tensor(_)), "a tensor cannot be called");
        returned(&inputs[0], &inputs[1..])
    }

    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        inputs[0].as_closure().map(|_| b.inline(inputs[0], &inputs[1..]))
    }
}

impl<'g> Val<'g> {
    pub fn call(self, arguments: &[Val<'g>]) -> Self {
        self.builder().apply(Call {}, &[&[self], arguments].concat())
    }

    pub fn partial(self, arguments: &[Val<'g>]) -> Self {
        if arguments.is_empty() {
            self
        } else {
            self.builder().apply(Partial {}, &[&[self], arguments].concat())
        }
    }

    /// The graph of a function value and the arguments that it already has, if they are known.
    pub fn as_closure(self) -> Option<(Graph, Vec<Self>)> {
        let (mut function, mut bound) = (self, Vec::new());
        loop {
            match function.data().op {
                crate::Op::Function(Function { graph }) => return Some((graph, bound)),
                crate::Op::Partial(_) => bound.splice(0..0, function.inputs().into_iter().skip(1)),
                _ => return None,
            };
            function = function.input(0);
        }
    }

    /// One item of a tuple.
    pub fn get(self, index: usize) -> Self {
        match self.data().op {
            crate::Op::Tuple(_) if index < self.data().inputs.len() => self.input(index),
            _ => self.apply(Get { index }),
        }
    }

    /// A tuple's items, or anything else alone.
    pub fn items(self) -> Vec<Self> {
        if let Type::Tuple(items) = self.ty() {
            (0..items.len()).map(|at| self.get(at)).collect()
        } else {
            vec![self]
        }
    }
}
