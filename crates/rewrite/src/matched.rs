//! What a pattern has bound, and how a target is built from it.

use std::ops::Index;

use anfora_ir::{Attr, Attribute, Builder, Val};

use crate::Pattern;
use crate::pattern::{Name, PatternForm};

/// The nodes and attributes that a pattern's names stand for. `m["x"]` is the node called `x`.
#[derive(Clone)]
pub struct Match<'g> {
    pub b: &'g Builder,
    /// The node at which the match started.
    pub root: Val<'g>,
    pub(crate) values: Vec<(Name, Val<'g>)>,
    pub(crate) sequences: Vec<(Name, Vec<Val<'g>>)>,
    pub(crate) attributes: Vec<(Name, Attr)>,
    /// The nodes that operators of the pattern have matched, outermost first.
    pub(crate) calls: Vec<Val<'g>>,
}

fn lookup<'a, T>(entries: &'a [(Name, T)], name: &str) -> Option<&'a T> {
    entries.iter().find(|(other, _)| **other == *name).map(|(_, value)| value)
}

impl<'g> Match<'g> {
    pub(crate) fn new(root: Val<'g>) -> Self {
        let (values, sequences, attributes, calls) = Default::default();
        Self { b: root.builder(), root, values, sequences, attributes, calls }
    }

    /// A node, unless its name is in an alternative that was not taken.
    pub fn get(&self, name: &str) -> Option<Val<'g>> {
        lookup(&self.values, name).copied()
    }

    pub fn sequence(&self, name: &str) -> Option<&[Val<'g>]> {
        lookup(&self.sequences, name).map(Vec::as_slice)
    }

    /// The value of a node that is a scalar constant.
    pub fn number(&self, name: &str) -> Option<f64> {
        self.get(name).filter(|value| value.rank() == 0)?.as_uniform().map(|value| value.as_f64())
    }

    /// An attribute variable, or a symbol of a variable's type.
    pub fn attribute<T: Attribute>(&self, name: &str) -> Option<T> {
        T::from_attr(self.attr(name)?)
    }

    pub(crate) fn attr(&self, name: &str) -> Option<&Attr> {
        lookup(&self.attributes, name)
    }

    /// An attribute of the matched calls: of one with the same operator if there is one.
    fn donated(&self, operator: &str, key: &str) -> Option<Attr> {
        let same = self.calls.iter().filter(|call| call.data().op.name() == operator);
        same.chain(&self.calls)
            .find_map(|call| call.data().op.attributes().into_iter().find(|(field, ..)| *field == key))
            .map(|found| found.1)
    }

    /// Builds a target. The names in it are bound as they are built.
    pub(crate) fn build(&mut self, target: &Pattern) -> Result<Val<'g>, String> {
        let b = self.b;
        let unbound = |name: &str| format!("`{name}` is not a node in this match");
        Ok(match &*target.0 {
            PatternForm::Variable { name, .. } => match (self.get(name), self.attr(name)) {
                (Some(value), _) => value,
                (_, Some(Attr::Float(real))) => b.literal(real.0),
                (_, Some(Attr::Int(dim))) => match dim.known() {
                    Some(known) => b.literal(known),
                    None => b.size(self.root.dtype(), dim),
                },
                _ => return Err(unbound(name)),
            },
            PatternForm::Sequence(name) => return Err(unbound(name)),
            PatternForm::Number(value) => b.literal(*value),
            PatternForm::Built(build) => build(self).ok_or("a node builder declined")?,
            PatternForm::Named(name, inner) => match self.get(name) {
                Some(value) => value,
                None => {
                    let value = self.build(inner)?;
                    self.values.push((name.clone(), value));
                    value
                }
            },
            PatternForm::Either(_) => return Err("a result cannot have alternatives".into()),
            PatternForm::Outputs(items) => b.tuple(&self.operands(items)?),
            PatternForm::Call(call) => {
                let op = call.operator(self, &|key| self.donated(&call.operator, key))?;
                b.apply_exact(op, &self.operands(&call.operands)?)
            }
        })
    }

    fn operands(&mut self, patterns: &[Pattern]) -> Result<Vec<Val<'g>>, String> {
        let mut operands = Vec::new();
        for pattern in patterns {
            match &*pattern.0 {
                PatternForm::Sequence(name) => {
                    operands.extend(self.sequence(name).ok_or(format!("`{name}` is not a sequence"))?)
                }
                _ => operands.push(self.build(pattern)?),
            }
        }
        Ok(operands)
    }
}

impl<'g> Index<&str> for Match<'g> {
    type Output = Val<'g>;

    /// # Panics
    /// If the pattern has not bound `name`.
    fn index(&self, name: &str) -> &Val<'g> {
        lookup(&self.values, name).unwrap_or_else(|| panic!("the pattern has not bound `{name}`"))
    }
}
