//! Attributes in patterns. They match exactly unless the pattern frees them.

use std::sync::Arc;

use anfora_ir::{Attr, Attribute, Op, Type, Val};

use crate::Match;
use crate::pattern::{Call, Name};

type Compute = dyn Fn(&Match<'_>) -> Option<Attr> + Send + Sync;

#[derive(Clone)]
pub enum AttrPattern {
    Exact(Attr),
    /// Binds the value, or must equal the one that is bound.
    Variable(Arc<str>),
    Free,
    List(Vec<AttrPattern>),
    /// A value worked out from the rest of the match.
    Computed(Arc<Compute>),
}

impl AttrPattern {
    pub fn exact(value: impl Attribute) -> Self {
        Self::Exact(value.to_attr())
    }

    pub fn variable(name: &str) -> Self {
        Self::Variable(name.into())
    }

    pub(crate) fn names(&self) -> Vec<Name> {
        match self {
            Self::Variable(name) => vec![name.clone()],
            Self::List(items) => items.iter().flat_map(Self::names).collect(),
            _ => Vec::new(),
        }
    }

    /// Binds the variables that have no value yet.
    fn bind(&self, actual: &Attr, found: &mut Match<'_>) {
        match (self, actual) {
            (Self::Variable(name), _) if found.attr(name).is_none() => {
                found.attributes.push((name.clone(), actual.clone()))
            }
            (Self::List(items), Attr::List(actual)) => {
                items.iter().zip(actual).for_each(|(item, actual)| item.bind(actual, found))
            }
            _ => {}
        }
    }

    /// The value that is asked for. A free part takes that of `actual`.
    pub(crate) fn value(&self, found: &Match<'_>, actual: Option<&Attr>) -> Option<Attr> {
        match self {
            Self::Exact(value) => Some(value.clone()),
            Self::Variable(name) => found.attr(name).cloned(),
            Self::Free => actual.cloned(),
            Self::Computed(compute) => compute(found),
            Self::List(items) => {
                let actual =
                    |at: usize| if let Some(Attr::List(actual)) = actual { actual.get(at) } else { None };
                items
                    .iter()
                    .enumerate()
                    .map(|(at, item)| item.value(found, actual(at)))
                    .collect::<Option<_>>()
                    .map(Attr::List)
            }
        }
    }
}

impl Call {
    pub(crate) fn bind_attributes(&self, node: Val<'_>, found: &mut Match<'_>) {
        if !self.attributes.is_empty() {
            for (key, actual, _) in node.data().op.attributes() {
                self.attributes
                    .iter()
                    .filter(|(given, _)| given == key)
                    .for_each(|(_, pattern)| pattern.bind(&actual, found));
            }
        }
    }

    /// The operator that this call spells. Free attributes come from `donor`.
    pub(crate) fn operator(
        &self,
        found: &Match<'_>,
        donor: &dyn Fn(&str) -> Option<Attr>,
    ) -> Result<Op, String> {
        let mut values = Vec::new();
        for (key, pattern) in &self.attributes {
            let value = pattern.value(found, donor(key).as_ref());
            values.push((
                key.as_str(),
                value.ok_or_else(|| format!("`{key}` of {} has no value", self.operator))?,
            ));
        }
        if self.frees_rest {
            // The first value of a key is the one that counts.
            values.extend(self.fields().filter_map(|(key, _)| Some((key, donor(key)?))));
        }
        Op::from_name(&self.operator, &values)
    }

    /// Spells the operator as the pattern does, and compares it in canonical form. So `axis=-1` matches
    /// the last axis at any rank.
    pub(crate) fn check_attributes(&self, node: Val<'_>, found: &Match<'_>) -> Result<(), String> {
        let data = node.data();
        let actual = data.op.attributes();
        if actual.is_empty() {
            return Ok(());
        }
        let own =
            |key: &str| actual.iter().find(|(field, ..)| *field == key).map(|(_, value, _)| value.clone());
        let mut expected = self.operator(found, &own)?;
        let types: Vec<_> = node.inputs().iter().map(|input| input.ty()).collect();
        if types.iter().all(Type::is_decided) {
            types
                .first()
                .and_then(|first| first.as_tensor().ok())
                .map_or(Ok(()), |first| expected.wrap_axes(first.rank()))?;
            let count = expected.operand_count(&types);
            expected.canonicalize(&types[..count])?;
        }
        match expected.attributes().iter().zip(&actual).find(|(expected, actual)| expected.1 != actual.1) {
            Some(((key, expected, _), (_, actual, _))) => {
                Err(format!("`{}` has {key}={actual}, and the pattern asks for {expected}", self.operator))
            }
            None => Ok(()),
        }
    }
}
