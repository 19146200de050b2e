use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use anfora_core::{DType, Tensor, element_count};

use crate::error::ensure;
use crate::{Bindings, Dim, list};

pub const MAX_RANK: usize = 32;

/// Tuples and closures that hold each other can double with each line of a program, and code that
/// takes them apart recurses.
const MAX_PARTS: usize = 1_000_000;
const MAX_DEPTH: usize = 200;

/// Refuses a tuple or a closure with this many parts, nested ones included, and of this depth.
pub fn check_nesting(parts: usize, depth: usize) -> Result<(), String> {
    ensure!(parts <= MAX_PARTS, "a tuple may hold {MAX_PARTS} items, those of nested tuples included");
    ensure!(depth <= MAX_DEPTH, "tuples and functions hold each other more than {MAX_DEPTH} deep");
    Ok(())
}

pub type Shape = Arc<[Dim]>;

#[derive(Clone, Debug, Eq)]
pub struct TensorType {
    pub dtype: DType,
    pub shape: Shape,
}

/// Most equal shapes and tuples are one allocation, which `Arc<[T]>` does not look for.
fn is_same<T: Eq>(a: &Arc<[T]>, b: &Arc<[T]>) -> bool {
    Arc::ptr_eq(a, b) || a == b
}

impl PartialEq for TensorType {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype && is_same(&self.shape, &other.shape)
    }
}

impl Hash for TensorType {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dtype, &self.shape).hash(state);
    }
}

impl TensorType {
    pub fn new(dtype: DType, shape: impl IntoIterator<Item: Into<Dim>>) -> Self {
        Self { dtype, shape: shape.into_iter().map(Into::into).collect() }
    }

    pub fn scalar(dtype: DType) -> Self {
        Self { dtype, shape: Shape::default() }
    }

    pub fn of(tensor: &Tensor) -> Self {
        Self::new(tensor.dtype(), tensor.shape())
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> Dim {
        self.shape.iter().product()
    }

    /// The shape, if it holds no symbol.
    pub fn sizes(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(Dim::size).collect()
    }

    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, shape: self.shape.clone() }
    }

    pub fn with_shape(&self, shape: impl IntoIterator<Item: Into<Dim>>) -> Self {
        Self::new(self.dtype, shape)
    }

    /// This type with `dims` in place of one axis.
    pub fn replace_axis(&self, axis: usize, dims: &[Dim]) -> Self {
        self.with_shape(self.shape.iter().take(axis).chain(dims).chain(self.shape.iter().skip(axis + 1)))
    }

    pub fn substitute(&self, bindings: &Bindings) -> Self {
        self.with_shape(self.shape.iter().map(|dim| dim.substitute(bindings)))
    }

    /// False only if the two differ whatever the symbols are.
    pub fn may_equal(&self, other: &Self) -> bool {
        (self.dtype, self.rank()) == (other.dtype, other.rank())
            && self.shape.iter().zip(other.shape.iter()).all(|(a, b)| a.may_equal(b))
    }

    /// Refuses a type that no tensor can have.
    pub fn validate(&self) -> Result<(), String> {
        ensure!(self.rank() <= MAX_RANK, "a tensor has {} axes, and the limit is {MAX_RANK}", self.rank());
        self.shape.iter().try_for_each(Dim::validate)?;
        ensure!(self.shape.iter().all(|dim| Dim::ZERO.may_fit(dim)), "{self} has a negative size");
        let known: Vec<_> = self.shape.iter().filter_map(Dim::size).chain([8]).collect();
        ensure!(element_count(&known).is_some(), "{self} is too large");
        Ok(())
    }
}

/// The shape on which two operands meet, by NumPy's rule.
pub fn broadcast_shapes(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>, String> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (dim, other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        let clash = dim.known().zip(other.known()).is_some_and(|(x, y)| x != y && x != 1 && y != 1);
        ensure!(!clash, "shapes {a:?} and {b:?} do not broadcast");
        if dim != other {
            *dim = dim.broadcast(other);
        }
    }
    Ok(shape)
}

/// Whether a call reads or writes weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Effect {
    #[default]
    None,
    Reads,
    Writes,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    pub parameters: Vec<Type>,
    pub result: Type,
    pub effect: Effect,
}

impl Signature {
    /// What remains once the leading parameters have these types.
    pub fn bind(&self, arguments: &[Type]) -> Result<Self, String> {
        let given = arguments.len().min(self.parameters.len());
        let bindings = Type::unify(&self.parameters[..given], &arguments[..given])?;
        Ok(Self {
            parameters: self.parameters[given..].iter().map(|ty| ty.substitute(&bindings)).collect(),
            result: self.result.substitute(&bindings),
            effect: self.effect,
        })
    }
}

#[derive(Clone, Debug, Eq)]
pub enum Type {
    Tensor(TensorType),
    Tuple(Arc<[Type]>),
    /// A reference to a weight, which `load` reads and `assign` writes.
    Weight(TensorType),
    /// The token that orders effects.
    State,
    Function(Arc<Signature>),
    /// Decided when the function that holds the value is specialised for its arguments.
    Unknown,
}

impl PartialEq for Type {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tensor(a), Self::Tensor(b)) | (Self::Weight(a), Self::Weight(b)) => a == b,
            (Self::Tuple(a), Self::Tuple(b)) => is_same(a, b),
            (Self::Function(a), Self::Function(b)) => a == b,
            others => matches!(others, (Self::State, Self::State) | (Self::Unknown, Self::Unknown)),
        }
    }
}

impl Hash for Type {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
        match self {
            Self::Tensor(tensor) | Self::Weight(tensor) => tensor.hash(state),
            Self::Tuple(items) => items.hash(state),
            Self::Function(_) | Self::State | Self::Unknown => {}
        }
    }
}

impl Type {
    pub fn tensor(dtype: DType, shape: impl IntoIterator<Item: Into<Dim>>) -> Self {
        TensorType::new(dtype, shape).into()
    }

    pub fn tuple(items: impl IntoIterator<Item: Into<Type>>) -> Self {
        Self::Tuple(items.into_iter().map(Into::into).collect())
    }

    pub fn as_tensor(&self) -> Result<&TensorType, String> {
        if let Self::Tensor(tensor) = self {
            Ok(tensor)
        } else {
            Err(format!("expected a tensor, found {self}"))
        }
    }

    /// A tuple's items, or anything else alone.
    pub fn items(&self) -> &[Type] {
        if let Self::Tuple(items) = self { items } else { std::slice::from_ref(self) }
    }

    /// Applies [`check_nesting`], and counts no further than it must.
    pub(crate) fn check_nesting(&self, parts: &mut usize, depth: usize) -> Result<(), String> {
        check_nesting(*parts, depth)?;
        let (items, result) = match self {
            Self::Tuple(items) => (&items[..], None),
            Self::Function(signature) => (&signature.parameters[..], Some(&signature.result)),
            _ => return Ok(()),
        };
        *parts += items.len();
        items.iter().chain(result).try_for_each(|item| item.check_nesting(parts, depth + 1))
    }

    /// The symbols in its tensors' sizes, some perhaps twice.
    pub fn symbols(&self) -> Vec<Arc<str>> {
        match self {
            Self::Tensor(tensor) => tensor.shape.iter().flat_map(Dim::symbols).collect(),
            Self::Tuple(items) => items.iter().flat_map(Self::symbols).collect(),
            _ => Vec::new(),
        }
    }

    /// Whether no part is [`Type::Unknown`].
    pub fn is_decided(&self) -> bool {
        match self {
            Self::Tuple(items) => items.iter().all(Self::is_decided),
            other => *other != Self::Unknown,
        }
    }

    pub fn substitute(&self, bindings: &Bindings) -> Self {
        match self {
            _ if bindings.is_empty() => self.clone(),
            Self::Tensor(tensor) => Self::Tensor(tensor.substitute(bindings)),
            Self::Tuple(items) => Self::tuple(items.iter().map(|item| item.substitute(bindings))),
            _ => self.clone(),
        }
    }

    /// False only if the two differ whatever the symbols and the undecided parts are.
    pub fn may_equal(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tensor(a), Self::Tensor(b)) | (Self::Weight(a), Self::Weight(b)) => a.may_equal(b),
            (Self::Tuple(a), Self::Tuple(b)) => {
                a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| a.may_equal(b))
            }
            (Self::Unknown, _) | (_, Self::Unknown) | (Self::State, Self::State) => true,
            (a, b) => matches!((a, b), (Self::Function(_), Self::Function(_))),
        }
    }

    /// The size that `given` has where `declared` first has each symbol alone as a dimension.
    pub fn match_symbols(declared: &[Type], given: &[Type]) -> Bindings {
        let mut bindings = Bindings::new();
        for pair in declared.iter().zip(given).rev() {
            match pair {
                (Type::Tensor(a), Type::Tensor(b)) => {
                    let dims = a.shape.iter().zip(b.shape.iter()).rev();
                    bindings.extend(dims.filter_map(|(a, b)| Some((a.as_symbol()?.clone(), b.clone()))));
                }
                (Type::Tuple(a), Type::Tuple(b)) => bindings.extend(Self::match_symbols(a, b)),
                _ => {}
            }
        }
        bindings
    }

    /// The values that the symbols of `declared` take when `given` is passed for it.
    pub fn unify(declared: &[Type], given: &[Type]) -> Result<Bindings, String> {
        ensure!(
            declared.len() == given.len(),
            "expected {} arguments, found {}",
            declared.len(),
            given.len()
        );
        let mut bindings = Self::match_symbols(declared, given);
        bindings.retain(|name, dim| dim.as_symbol() != Some(name));
        for (at, (declared, given)) in declared.iter().zip(given).enumerate() {
            let wanted = declared.substitute(&bindings);
            ensure!(wanted.may_equal(given), "argument {} must be {wanted}, but is {given}", at + 1);
        }
        Ok(bindings)
    }
}

impl From<TensorType> for Type {
    fn from(tensor: TensorType) -> Self {
        Self::Tensor(tensor)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rank() == 0 {
            write!(f, "{}", self.dtype)
        } else {
            write!(f, "{}{:?}", self.dtype, self.shape)
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => tensor.fmt(f),
            Self::Tuple(items) => {
                write!(f, "({}{})", list(items.iter()), if items.len() == 1 { "," } else { "" })
            }
            Self::Weight(tensor) => write!(f, "weight {tensor}"),
            Self::State => f.write_str("state"),
            Self::Function(_) => f.write_str("fn"),
            Self::Unknown => f.write_str("_"),
        }
    }
}
