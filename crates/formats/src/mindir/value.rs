//! What a name in a MindIR graph stands for during import.

use std::path::Path;

use anfora_ir::{Builder, DType, Val, Weight};

use super::proto::{self, kind};
use crate::error::Fallible;

#[derive(Clone, PartialEq)]
pub enum MindirValue<'g> {
    /// A tensor or a number; or a tuple that an operator or a loop gives.
    Data(Val<'g>),
    Weight(Weight),
    Tuple(Vec<MindirValue<'g>>),
    /// A graph's name and its leading arguments.
    Closure(&'g str, Vec<MindirValue<'g>>),
    /// One of two closures, which a condition picks.
    Choice(Val<'g>, Box<[MindirValue<'g>; 2]>),
    Text(String),
    DType(DType),
    None,
    /// MindSpore's order of effects. Its nodes are listed in that order, so the builder's own token
    /// takes its place.
    Token,
}

impl<'g> MindirValue<'g> {
    /// `model` is the file that holds the attribute.
    pub fn of(b: &'g Builder, model: &Path, attribute: &proto::Attribute) -> Fallible<Self> {
        // An item of a tuple keeps its number in the list of that type.
        let int = attribute.ints.first().copied().unwrap_or(attribute.int);
        Ok(match attribute.kind {
            kind::FLOAT => {
                Self::Data(b.literal(f64::from(*attribute.floats.first().unwrap_or(&attribute.float))))
            }
            kind::DOUBLE => Self::Data(b.literal(*attribute.doubles.first().unwrap_or(&attribute.double))),
            kind::BOOL => Self::Data(b.scalar(DType::Bool, int != 0)),
            2..kind::TEXT | 12 | 13 => Self::Data(b.literal(int)),
            kind::TEXT => {
                Self::Text(String::from_utf8_lossy(attribute.texts.first().unwrap_or(&attribute.text)).into())
            }
            kind::TENSOR => match attribute.tensors.first().ok_or("a tensor has no contents")? {
                tensor if tensor.raw.is_none() && tensor.dims.is_empty() => Self::DType(tensor.dtype()?),
                tensor => Self::Data(b.constant(tensor.value(model)?)),
            },
            kind::TUPLE | kind::LIST => Self::Tuple(
                attribute.items.iter().map(|item| Self::of(b, model, item)).collect::<Fallible<_>>()?,
            ),
            kind::MEMORY_TOKEN | kind::PRINT_TOKEN => Self::Token,
            kind::NONE => Self::None,
            other => return Err(format!("constants of kind {other} are not supported")),
        })
    }

    /// This as one node. A weight stays a reference, and what holds no data becomes `()`.
    pub fn val(&self, b: &'g Builder) -> Fallible<Val<'g>> {
        match self {
            Self::Data(value) => Ok(*value),
            Self::Weight(weight) => Ok(b.weight(*weight)),
            Self::Tuple(items) => {
                Ok(b.tuple(&items.iter().map(|item| item.val(b)).collect::<Fallible<Vec<_>>>()?))
            }
            Self::None | Self::Token => Ok(b.tuple(&[])),
            Self::Closure(..) | Self::Choice(..) => Err("a function is used as data".into()),
            Self::Text(_) | Self::DType(_) => Err("a setting is used as data".into()),
        }
    }

    /// How many values this is made of, itself included.
    pub fn parts(&self) -> usize {
        let inner = match self {
            Self::Tuple(items) | Self::Closure(_, items) => &items[..],
            Self::Choice(_, branches) => &branches[..],
            _ => &[],
        };
        1 + inner.iter().map(Self::parts).sum::<usize>()
    }

    /// A tuple's items, or anything else alone.
    pub fn items(&self) -> Vec<Self> {
        match self {
            Self::Tuple(items) => items.clone(),
            Self::Data(value) => value.items().into_iter().map(Self::Data).collect(),
            other => vec![other.clone()],
        }
    }

    /// This with `replace(x)` in place of each piece of data `x`.
    pub fn map(&self, replace: &mut impl FnMut(Val<'g>) -> Self) -> Self {
        let mut all = |values: &[Self]| values.iter().map(|value| value.map(replace)).collect();
        match self {
            Self::Tuple(items) => Self::Tuple(all(items)),
            Self::Closure(graph, bound) => Self::Closure(graph, all(bound)),
            Self::Data(value) => replace(*value),
            other => other.clone(),
        }
    }
}
