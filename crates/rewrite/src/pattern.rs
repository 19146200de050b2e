//! Trees of operators with holes. One type describes what a rule looks for and what it builds.

use std::collections::BTreeSet;
use std::ops;
use std::sync::{Arc, LazyLock};

use anfora_ir::ops::ManualEntry;
use anfora_ir::{Attribute, Scalar, Type, Val};

use crate::{AttrPattern, Match};

pub(crate) type Name = Arc<str>;
type Condition = dyn Fn(Val<'_>) -> bool + Send + Sync;
pub(crate) type Build = dyn for<'g> Fn(&Match<'g>) -> Option<Val<'g>> + Send + Sync;

/// A name that comes twice must match one node, or equal constants. The operands of a commutative
/// operator match in either order, and attributes that are not mentioned must have their defaults.
#[derive(Clone)]
pub struct Pattern(pub(crate) Arc<PatternForm>);

pub(crate) enum PatternForm {
    Variable { name: Name, ty: Type, condition: Option<Box<Condition>> },
    Sequence(Name),
    Number(Scalar),
    Call(Call),
    Named(Name, Pattern),
    Either(Vec<Pattern>),
    Outputs(Vec<Pattern>),
    Built(Box<Build>),
}

#[derive(Clone)]
pub(crate) struct Call {
    pub operator: String,
    pub operands: Vec<Pattern>,
    pub attributes: Vec<(String, AttrPattern)>,
    /// Whether the attributes that are not mentioned are free.
    pub frees_rest: bool,
    pub is_ordered: bool,
}

impl Pattern {
    /// Any node. Each `_` is a variable of its own.
    pub fn variable(name: &str) -> Self {
        Self::typed(name, Type::Unknown)
    }

    /// A node of this type. The symbols in it become variables.
    pub fn typed(name: &str, ty: Type) -> Self {
        Self(PatternForm::Variable { name: name.into(), ty, condition: None }.into())
    }

    /// Any node for which `condition` holds.
    pub fn conditional(name: &str, condition: impl Fn(Val<'_>) -> bool + Send + Sync + 'static) -> Self {
        Self(
            PatternForm::Variable {
                name: name.into(),
                ty: Type::Unknown,
                condition: Some(Box::new(condition)),
            }
            .into(),
        )
    }

    /// Any number of operands. A call may have one sequence, in any position.
    pub fn sequence(name: &str) -> Self {
        Self(PatternForm::Sequence(name.into()).into())
    }

    /// A scalar constant with this value, once rounded to the constant's type.
    pub fn number(value: impl Into<Scalar>) -> Self {
        Self(PatternForm::Number(value.into()).into())
    }

    pub fn call(operator: &str, operands: impl IntoIterator<Item = Self>) -> Self {
        let (operator, operands) = (operator.into(), operands.into_iter().collect());
        Self(
            PatternForm::Call(Call {
                operator,
                operands,
                attributes: Vec::new(),
                frees_rest: false,
                is_ordered: false,
            })
            .into(),
        )
    }

    /// The first of these with which the whole rule applies.
    pub fn either(alternatives: impl IntoIterator<Item = Self>) -> Self {
        Self(PatternForm::Either(alternatives.into_iter().collect()).into())
    }

    /// Several nodes that share variables, replaced together by the items of a tuple.
    pub fn outputs(outputs: impl IntoIterator<Item = Self>) -> Self {
        Self(PatternForm::Outputs(outputs.into_iter().collect()).into())
    }

    /// In a target: a node that code builds. `None` cancels the rewrite.
    pub fn built(build: impl for<'g> Fn(&Match<'g>) -> Option<Val<'g>> + Send + Sync + 'static) -> Self {
        Self(PatternForm::Built(Box::new(build)).into())
    }

    /// Names the whole of this pattern. In a target, a named pattern is built once.
    pub fn named(self, name: &str) -> Self {
        Self(PatternForm::Named(name.into(), self).into())
    }

    /// One item of a tuple.
    pub fn item(self, index: usize) -> Self {
        Self::call("get", [self]).with("index", AttrPattern::Exact(index.to_attr()))
    }

    /// Says what an attribute of this call is.
    pub fn with(self, attribute: &str, value: AttrPattern) -> Self {
        self.edit(&|call| call.attributes.push((attribute.into(), value.clone())))
    }

    /// Frees the attributes that are not mentioned. In a target, they are copied from the matched calls.
    pub fn free_rest(self) -> Self {
        self.edit(&|call| call.frees_rest = true)
    }

    /// Matches the operands of this call only in the order given.
    pub fn ordered(self) -> Self {
        self.edit(&|call| call.is_ordered = true)
    }

    fn edit(self, change: &dyn Fn(&mut Call)) -> Self {
        match &*self.0 {
            PatternForm::Call(call) => {
                let mut call = call.clone();
                change(&mut call);
                Self(PatternForm::Call(call).into())
            }
            PatternForm::Named(name, inner) => inner.clone().edit(change).named(name),
            PatternForm::Either(alternatives) => {
                Self::either(alternatives.iter().map(|inner| inner.clone().edit(change)))
            }
            _ => self,
        }
    }

    pub(crate) fn parts(&self) -> &[Self] {
        match &*self.0 {
            PatternForm::Call(call) => &call.operands,
            PatternForm::Named(_, inner) => std::slice::from_ref(inner),
            PatternForm::Either(parts) | PatternForm::Outputs(parts) => parts,
            _ => &[],
        }
    }

    /// This pattern and those in it, each once.
    pub(crate) fn forms(&self) -> Vec<&PatternForm> {
        let (mut forms, mut seen, mut stack) = (Vec::new(), BTreeSet::new(), vec![self]);
        while let Some(pattern) = stack.pop() {
            if seen.insert(Arc::as_ptr(&pattern.0)) {
                forms.push(&*pattern.0);
                stack.extend(pattern.parts());
            }
        }
        forms
    }

    /// The operators at which a match can start.
    pub(crate) fn roots(&self) -> Result<Vec<String>, String> {
        match &*self.0 {
            PatternForm::Call(call) => Ok(vec![call.operator.clone()]),
            _ if self.parts().is_empty() => Err("a pattern must start with an operator".into()),
            _ => Ok(self.parts().iter().map(Self::roots).collect::<Result<Vec<_>, _>>()?.concat()),
        }
    }

    /// Checks a source, and gives the names that it binds.
    pub(crate) fn check_source(&self) -> Result<BTreeSet<Name>, String> {
        let mut bound = BTreeSet::new();
        for (at, form) in self.forms().into_iter().enumerate() {
            match form {
                PatternForm::Variable { name, ty, .. } => {
                    bound.extend(
                        crate::compare::symbols(std::slice::from_ref(ty)).into_iter().chain([name.clone()]),
                    );
                }
                PatternForm::Sequence(name) | PatternForm::Named(name, _) => _ = bound.insert(name.clone()),
                PatternForm::Call(call) => {
                    call.check()?;
                    bound.extend(call.attributes.iter().flat_map(|(_, value)| value.names()));
                    if call
                        .operands
                        .iter()
                        .filter(|operand| matches!(*operand.0, PatternForm::Sequence(_)))
                        .count()
                        > 1
                    {
                        return Err(format!("`{}` has more than one sequence", call.operator));
                    }
                }
                PatternForm::Outputs(_) if at > 0 => {
                    return Err("only a whole pattern can have several outputs".into());
                }
                PatternForm::Built(_) => return Err("only a target can have a node builder".into()),
                PatternForm::Number(_) | PatternForm::Either(_) | PatternForm::Outputs(_) => {}
            }
        }
        bound.remove("_");
        Ok(bound)
    }

    pub(crate) fn check_target(&self, bound: &BTreeSet<Name>) -> Result<(), String> {
        let check = |name: &Name| match bound.contains(name) {
            true => Ok(()),
            false => Err(format!("the result uses `{name}`, which the pattern does not bind")),
        };
        self.forms().into_iter().try_for_each(|form| match form {
            PatternForm::Variable { name, .. } | PatternForm::Sequence(name) => check(name),
            PatternForm::Call(call) => {
                call.check()?;
                call.attributes.iter().flat_map(|(_, value)| value.names()).try_for_each(|name| check(&name))
            }
            _ => Ok(()),
        })
    }
}

impl Call {
    fn entry(&self) -> Option<&'static ManualEntry> {
        static MANUAL: LazyLock<Vec<ManualEntry>> = LazyLock::new(anfora_ir::ops::manual);
        MANUAL.iter().find(|entry| entry.name == self.operator)
    }

    /// The operator's attributes, and whether each has a default.
    pub fn fields(&self) -> impl Iterator<Item = (&'static str, bool)> + use<> {
        self.entry()
            .into_iter()
            .flat_map(|entry| &entry.attributes)
            .map(|(key, default, _)| (*key, default.is_some()))
    }

    fn check(&self) -> Result<(), String> {
        let operator = &self.operator;
        let operands = self.entry().ok_or_else(|| format!("unknown operator `{operator}`"))?.operands;
        let required =
            operands.split(',').filter(|name| !name.is_empty() && !name.ends_with(['?', '.'])).count();
        let has_sequence = self.operands.iter().any(|operand| matches!(*operand.0, PatternForm::Sequence(_)));
        if self.operands.len() < required && !has_sequence {
            return Err(format!("{operator} takes the operands ({operands})"));
        }
        if let Some((key, _)) =
            self.attributes.iter().find(|(key, _)| !self.fields().any(|(field, _)| field == key))
        {
            let fields: Vec<_> = self.fields().map(|(field, _)| field).collect();
            return Err(format!("{operator} has no attribute `{key}` (it has: {})", fields.join(", ")));
        }
        let is_given =
            |field: &str| self.frees_rest || self.attributes.iter().any(|(given, _)| given == field);
        match self.fields().find(|(field, has_default)| !has_default && !is_given(field)) {
            Some((field, _)) => {
                Err(format!("{operator} needs `{field}=` with a value, a name or `_`, or else `...`"))
            }
            None => Ok(()),
        }
    }
}

impl From<f64> for Pattern {
    fn from(value: f64) -> Self {
        Self::number(value)
    }
}

macro_rules! overloads {
    ($($operator:ident $method:ident),*) => {$(
        impl<T: Into<Pattern>> ops::$operator<T> for Pattern {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                Self::call(stringify!($method), [self, other.into()])
            }
        }
    )*};
}
overloads!(Add add, Sub sub, Mul mul, Div div);

impl ops::Neg for Pattern {
    type Output = Self;
    fn neg(self) -> Self {
        Self::call("neg", [self])
    }
}
