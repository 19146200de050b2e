//! What it takes to be an operator.

use std::ops::RangeInclusive;

use crate::eval::ExactArray;
use crate::{Attr, Backward, Bindings, Builder, Gradients, TensorType, Type, Val};

/// What kinds of operand an operator takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Tensors.
    Tensors,
    /// Tensors, where a number written as an operand takes the type of the others.
    Arithmetic,
    /// The first `n` operands are weights, which are overwritten; the last is the state token. The
    /// expansion takes the weights' values and gives a tuple of their new ones. Given tensors in
    /// place of weights, the operator is that pure function.
    Updates(usize),
    /// Any values, even those of undecided type.
    Values,
    /// Any values. Runs the functions among them, and takes the state token last if they need it.
    Calls,
}

/// An operator's name and fields, as the `operator!` macro derives them.
pub trait Declaration {
    fn name(&self) -> &'static str;

    /// The operands' names, between commas. `x?` is optional, and `x...` is any number.
    fn operands(&self) -> &'static str;

    /// Each attribute, and whether it has its default value.
    fn attributes(&self) -> Vec<(&'static str, Attr, bool)> {
        Vec::new()
    }

    fn substitute(&mut self, _bindings: &Bindings) {}

    fn wrap_axes(&mut self, _rank: usize) -> Result<(), String> {
        Ok(())
    }

    /// How many operands there may be, not counting a state token.
    fn arity(&self) -> RangeInclusive<usize> {
        let endings = self.operands().as_bytes().split(|&byte| byte == b',').filter_map(|name| name.last());
        endings.fold(0..=0, |arity, ending| match (ending, arity.into_inner()) {
            (b'.', (least, _)) => least..=usize::MAX,
            (b'?', (least, most)) => least..=most.saturating_add(1),
            (_, (least, most)) => least + 1..=most.saturating_add(1),
        })
    }
}

/// An operator's type rule, meaning, gradient and expansion.
///
/// A primitive gives `infer`, `reference` and `vjp`. A composite gives `expand`, which implies the
/// rest; it adds a `vjp` only for speed or stability. Every method may rely on the number of operands
/// and on axes being in range, and all but `canonicalize`, `infer` and `expand` on the type rule.
pub trait Operator: Declaration {
    fn class(&self) -> Class {
        Class::Tensors
    }

    /// Rewrites attributes into their one spelling, once the operands have types.
    fn canonicalize(&mut self, _inputs: &[Type]) -> Result<(), String> {
        Ok(())
    }

    /// The result's type.
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let b = Builder::default();
        let (_, result) = b.scratch(inputs, |arguments| self.expand(&b, arguments));
        b.check().map_err(|error| error.message)?;
        result.map(|result| result.ty()).ok_or_else(|| "the operator has no type rule".into())
    }

    /// The same computation in simpler operators, or `None` for a primitive. It reports operands
    /// that it cannot take with [`Builder::fail`].
    fn expand<'g>(&self, _b: &'g Builder, _inputs: &[Val<'g>]) -> Option<Val<'g>> {
        None
    }

    /// A primitive's value, computed plainly. No attribute holds a symbol.
    fn reference(&self, _inputs: &[ExactArray], _result: &TensorType) -> Option<Result<ExactArray, String>> {
        None
    }

    /// The gradient of each operand. With `None` the expansion is differentiated, and it is an error
    /// to have neither.
    fn vjp<'g>(&self, _call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        None
    }
}

/// Declares an operator's struct: its name in text, its operands, and its attributes with defaults.
/// Several operators may be declared as `sharing` one list of attributes.
macro_rules! operator {
    ($(#[doc = $doc:literal])* $type:ident = $name:literal ($operands:literal)) => {
        $crate::operator::operator!($(#[doc = $doc])* $type = $name ($operands) {});
    };
    ($($(#[doc = $doc:literal])* $type:ident = $name:literal ($operands:literal)),+ sharing $attributes:tt) => {
        $($crate::operator::operator!($(#[doc = $doc])* $type = $name ($operands) $attributes);)+
    };
    (
        $(#[doc = $doc:literal])* $type:ident = $name:literal ($operands:literal) $(deriving $derived:ident)?
        { $($(#[doc = $note:literal])* $field:ident: $field_type:ty $(= $default:expr)?),* $(,)? }
    ) => {
        $(#[doc = $doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash $(, $derived)?)]
        pub struct $type { $($(#[doc = $note])* pub $field: $field_type),* }

        impl $crate::operator::Spelled for $type {
            fn manual() -> Vec<$crate::ops::ManualEntry> {
                let attributes = vec![$((
                    stringify!($field),
                    None::<$field_type> $(.or(Some($default)))?.as_ref().map($crate::Attribute::to_attr),
                    concat!($($note),*),
                )),*];
                vec![$crate::ops::ManualEntry { name: $name, operands: $operands, attributes, note: concat!($($doc),*) }]
            }

            fn read(_name: &str, _given: &mut $crate::operator::Given<'_>) -> Result<Self, String> {
                Ok(Self { $($field: _given.take(stringify!($field), None $(.or(Some($default)))?)?),* })
            }
        }

        impl $crate::Declaration for $type {
            fn name(&self) -> &'static str {
                $name
            }

            fn operands(&self) -> &'static str {
                $operands
            }

            fn attributes(&self) -> Vec<(&'static str, $crate::Attr, bool)> {
                vec![$((
                    stringify!($field),
                    $crate::Attribute::to_attr(&self.$field),
                    None::<$field_type> $(.or(Some($default)))?.as_ref() == Some(&self.$field),
                )),*]
            }

            fn substitute(&mut self, _bindings: &$crate::Bindings) {
                $($crate::Attribute::substitute(&mut self.$field, _bindings);)*
            }

            fn wrap_axes(&mut self, _rank: usize) -> Result<(), String> {
                $($crate::Attribute::wrap_axes(&mut self.$field, _rank)?;)*
                Ok(())
            }
        }
    };
}
pub(crate) use operator;

/// An operator that can be written by name.
pub(crate) trait Spelled: Sized {
    /// An entry for each name that it goes by.
    fn manual() -> Vec<crate::ops::ManualEntry>;

    fn read(name: &str, given: &mut Given<'_>) -> Result<Self, String>;
}

/// The attributes written in a call, and the names that the operator has asked for.
pub(crate) struct Given<'a> {
    pub attributes: &'a [(&'a str, Attr)],
    pub asked: Vec<&'static str>,
}

impl Given<'_> {
    pub fn take<T: crate::Attribute>(&mut self, name: &'static str, default: Option<T>) -> Result<T, String> {
        self.asked.push(name);
        match self.attributes.iter().find(|(given, _)| *given == name) {
            Some((_, attr)) => T::from_attr(attr).ok_or_else(|| format!("`{name}` cannot be {attr}")),
            None => default.ok_or_else(|| format!("the attribute `{name}` is missing")),
        }
    }
}

/// The operands' types, which must all be tensors.
pub(crate) fn tensors(inputs: &[Type]) -> Result<Vec<&TensorType>, String> {
    inputs.iter().map(Type::as_tensor).collect()
}
