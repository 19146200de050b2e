use std::fmt;
use std::sync::Arc;

use anfora_ir::{Builder, Node, Op, Val};
use cranelift_entity::SecondaryMap;

/// What a rule promises, apart from rounding and the sign of zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accuracy {
    /// The same values, NaN and infinity included.
    Exact,
    /// The same values wherever the inputs and both results are finite.
    FiniteEqual,
}

/// The node that a rule is offered. Its operands have already been rewritten.
pub struct Site<'a, 'g> {
    pub b: &'g Builder,
    pub root: Val<'g>,
    pub op: &'a Op,
    pub inputs: &'a [Val<'g>],
    pub(crate) uses: &'a SecondaryMap<Node, u32>,
}

impl<'g> Site<'_, 'g> {
    /// Whether `value` has more than one use, so that it would outlive a rewrite of its user. This is
    /// advice on cost: in the middle of a sweep the count may lag.
    pub fn is_shared(&self, value: Val<'g>) -> bool {
        self.uses[value.node()] > 1
    }
}

type Visit = dyn for<'g> Fn(&Site<'_, 'g>) -> Option<Val<'g>> + Send + Sync;

/// A named rewrite. The driver takes a replacement only if it has the type of what it replaces.
#[derive(Clone)]
pub struct Rule {
    pub(crate) name: Arc<str>,
    /// The operators that it is offered; all of them if empty.
    pub(crate) roots: Vec<String>,
    pub(crate) accuracy: Accuracy,
    pub(crate) visit: Arc<Visit>,
}

impl Rule {
    /// A visitor: a function that gives a node's replacement, or `None`. It is offered the operators
    /// named in `roots`, or every one if there are none. A fault in what it builds stops the pass.
    pub fn visitor(
        name: &str,
        roots: &[&str],
        visit: impl for<'g> Fn(&Site<'_, 'g>) -> Option<Val<'g>> + Send + Sync + 'static,
    ) -> Self {
        let roots = roots.iter().map(|&root| root.into()).collect();
        Self { name: name.into(), roots, accuracy: Accuracy::Exact, visit: Arc::new(visit) }
    }

    /// Marks the rule as [`Accuracy::FiniteEqual`].
    pub fn finite(self) -> Self {
        Self { accuracy: Accuracy::FiniteEqual, ..self }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn accuracy(&self) -> Accuracy {
        self.accuracy
    }

    pub(crate) fn is_offered(&self, operator: &str) -> bool {
        self.roots.is_empty() || self.roots.iter().any(|root| root == operator)
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rule({})", self.name)
    }
}
