//! One node, as the lowering of its operator sees it. A node with an operand or an attribute that its
//! lowering never asks for is refused.

use std::cell::RefCell;

use anfora_ir::{Builder, DType, Dim, Op, Val};

use super::import::MindirImporter;
use super::value::MindirValue;
use super::{attributes, ops, proto};
use crate::Statistics;
use crate::error::{Fallible, ensure};

/// Where a setting is: newer operators take theirs as trailing operands, older ones as attributes.
#[derive(Clone, Copy)]
pub enum At {
    Operand(usize),
    Attribute(&'static str),
}

impl From<usize> for At {
    fn from(at: usize) -> Self {
        Self::Operand(at)
    }
}

impl From<&'static str> for At {
    fn from(name: &'static str) -> Self {
        Self::Attribute(name)
    }
}

impl std::fmt::Display for At {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Operand(at) => write!(f, "its operand {}", at + 1),
            Self::Attribute(name) => write!(f, "its attribute `{name}`"),
        }
    }
}

pub struct MindirCall<'a, 'g> {
    pub b: &'g Builder,
    importer: &'a MindirImporter<'g>,
    operands: Vec<MindirValue<'g>>,
    attributes: &'g [proto::Attribute],
    asked: RefCell<Vec<usize>>,
    asked_attributes: RefCell<Vec<&'static str>>,
}

impl<'a, 'g> MindirCall<'a, 'g> {
    pub fn new(
        importer: &'a MindirImporter<'g>,
        mut operands: Vec<MindirValue<'g>>,
        attributes: &'g [proto::Attribute],
    ) -> Self {
        operands.retain(|operand| *operand != MindirValue::Token);
        Self {
            b: importer.b,
            importer,
            operands,
            attributes,
            asked: RefCell::default(),
            asked_attributes: RefCell::default(),
        }
    }

    pub fn lower(self, operator: &str) -> Fallible<Val<'g>> {
        let result = ops::lookup(operator).ok_or("it cannot take these operands")?(&self)?;
        for at in 0..self.operands.len() {
            ensure!(self.asked.borrow().contains(&at), "{} is not supported", At::Operand(at));
        }
        for proto::Attribute { name, .. } in self.attributes {
            if !self.asked_attributes.borrow().contains(&&**name) {
                attributes::check_unread(&self, operator, name)?;
            }
        }
        Ok(result)
    }

    pub fn statistics(&self) -> Statistics {
        self.importer.statistics
    }

    /// The operand if the node has that many, and otherwise the attribute.
    pub fn either(&self, at: usize, name: &'static str) -> At {
        self.asked_attributes.borrow_mut().push(name);
        if at < self.operands.len() { at.into() } else { name.into() }
    }

    /// Accepts operands that cannot change the result.
    pub fn ignore(&self, operands: impl IntoIterator<Item = usize>) {
        self.asked.borrow_mut().extend(operands);
    }

    fn value(&self, at: At) -> Fallible<MindirValue<'g>> {
        if let At::Attribute(name) = at {
            self.asked_attributes.borrow_mut().push(name);
        }
        match at {
            At::Operand(at) => {
                self.ignore([at]);
                Ok(self.operands.get(at).cloned().unwrap_or(MindirValue::None))
            }
            At::Attribute(name) => match self.attributes.iter().find(|attribute| attribute.name == name) {
                Some(attribute) => MindirValue::of(self.b, self.importer.path, attribute),
                None => Ok(MindirValue::None),
            },
        }
    }

    /// `read(at)`, unless there is nothing there.
    pub fn given<T>(&self, at: impl Into<At>, read: fn(&Self, At) -> Fallible<T>) -> Fallible<Option<T>> {
        let at = at.into();
        (self.value(at)? != MindirValue::None).then(|| read(self, at)).transpose()
    }

    pub fn input(&self, at: impl Into<At>) -> Fallible<Val<'g>> {
        let (at, b) = (at.into(), self.b);
        let value = self.value(at)?;
        ensure!(value != MindirValue::None, "{at} is missing");
        Ok(value.val(b)?.loaded())
    }

    /// The first operand.
    pub fn x(&self) -> Fallible<Val<'g>> {
        self.input(0)
    }

    pub fn inputs<const N: usize>(&self) -> Fallible<[Val<'g>; N]> {
        let inputs = (0..N).map(|at| self.input(at)).collect::<Fallible<Vec<_>>>()?;
        Ok(std::array::from_fn(|at| inputs[at]))
    }

    /// Marks the weight that an operand is, or was read from, as one that no optimizer is to change.
    pub fn freeze(&self, at: usize) -> Fallible<()> {
        let value = self.input(at)?;
        let weight =
            matches!(value.data().op, Op::Load(_)).then(|| self.b.module().referent(value.data().inputs[0]));
        if let Some(weight) = weight.flatten() {
            self.b.module_mut().weights[weight].trainable = false;
        }
        Ok(())
    }

    /// A weight that the operator overwrites.
    pub fn place(&self, at: usize) -> Fallible<Val<'g>> {
        let MindirValue::Weight(weight) = self.value(at.into())? else {
            return Err(format!("{} must be a weight", At::Operand(at)));
        };
        Ok(self.b.weight(weight))
    }

    /// The elements of a tuple or a tensor that does not depend on data.
    pub fn sizes(&self, at: impl Into<At>) -> Fallible<Vec<Dim>> {
        let at = at.into();
        let items = self.input(at)?.items().into_iter().map(|item| self.importer.folder.known(item)?.sizes());
        let items = items.collect::<Option<Vec<_>>>();
        Ok(items
            .ok_or_else(|| format!("{at} must be whole numbers that are known before the model runs"))?
            .concat())
    }

    pub fn ints(&self, at: impl Into<At>) -> Fallible<Vec<i64>> {
        let at = at.into();
        self.sizes(at)?
            .iter()
            .map(|size| size.known().ok_or_else(|| format!("{at} must be constant")))
            .collect()
    }

    pub fn int(&self, at: impl Into<At>) -> Fallible<i64> {
        let at = at.into();
        if let [only] = self.ints(at)?[..] { Ok(only) } else { Err(format!("{at} must be one number")) }
    }

    /// False if there is nothing there.
    pub fn flag(&self, at: impl Into<At>) -> Fallible<bool> {
        Ok(self.given(at, Self::int)?.is_some_and(|value| value != 0))
    }

    pub fn real(&self, at: impl Into<At>) -> Fallible<f64> {
        let at = at.into();
        Ok(self.input(at)?.as_uniform().ok_or_else(|| format!("{at} must be a constant number"))?.as_f64())
    }

    /// An enumerated setting in lower case. As an operand it is a position in `names`.
    pub fn choice(&self, at: impl Into<At>, names: &[&'static str]) -> Fallible<&'static str> {
        let at = at.into();
        let found = match self.value(at)? {
            MindirValue::Text(text) => names.iter().find(|name| name.eq_ignore_ascii_case(&text)),
            MindirValue::None => names.first(),
            _ => names.get(self.int(at)? as usize),
        };
        found.copied().ok_or_else(|| format!("{at} must be {}", names.join(" or ")))
    }

    pub fn dtype(&self, at: impl Into<At>) -> Fallible<DType> {
        let at = at.into();
        if let MindirValue::DType(dtype) = self.value(at)? {
            return Ok(dtype);
        }
        Ok(match self.int(at)? {
            30 => DType::Bool,
            34 => DType::I32,
            35 => DType::I64,
            42 => DType::F16,
            43 => DType::F32,
            44 => DType::F64,
            45 => DType::BF16,
            other => return Err(format!("element type {other} is not supported")),
        })
    }
}
