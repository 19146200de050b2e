use std::fmt;
use std::sync::Arc;

use anfora_ir::{Builder, Error, Module, Node, Op, Origin, Type, Val};
use cranelift_entity::SecondaryMap;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::matcher::Matcher;
use crate::{Match, Pattern};

/// How many levels of a pattern are looked at before matching in earnest.
const GLANCE: usize = 4;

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
    /// The users visited so far. They are kept only if a rule has several outputs.
    pub(crate) users: &'a FxHashMap<Node, Vec<Node>>,
    /// The outer node that a parameter stands for. They are kept only if a rule crosses graphs.
    pub(crate) captured: &'a FxHashMap<Node, Node>,
    /// Whether a rule that declines should say why.
    pub(crate) explains: bool,
}

impl<'g> Site<'_, 'g> {
    /// Whether `value` has more than one use, so that it would outlive a rewrite of its user. This is
    /// advice on cost: in the middle of a sweep the count may lag.
    pub fn is_shared(&self, value: Val<'g>) -> bool {
        self.uses[value.node()] > 1
    }
}

/// Old nodes, each with a new one of its type.
pub(crate) struct Replacement<'g>(pub Vec<(Val<'g>, Val<'g>)>);

impl<'g> Replacement<'g> {
    pub fn new(old: &[Val<'g>], new: &[Val<'g>]) -> Result<Self, String> {
        if old.len() != new.len() {
            return Err(format!("the pattern has {} outputs, and the result has {}", old.len(), new.len()));
        }
        let typed = |(&old, &new): (&Val<'g>, &Val<'g>)| {
            let new = match &new.data().op {
                Op::Literal(literal) => {
                    old.builder().constant(literal.beside(Some(old.dtype()))).broadcast(&old.shape())
                }
                _ => new,
            };
            match () {
                () if new == old => Err("the result is the node itself".into()),
                () if keeps_type(&old.ty(), &new.ty()) => Ok((old, new)),
                () => Err(format!("the result would be {}, but the node is {}", new.ty(), old.ty())),
            }
        };
        let pairs = old.iter().zip(new).map(typed).collect::<Result<_, _>>()?;
        // Outputs are replaced in place, which must not close a cycle.
        if let [first, _, ..] = old {
            let needed = first.builder().module().post_order(new.iter().map(|new| new.node()), |_| true);
            if needed.iter().any(|&node| old.iter().any(|old| old.node() == node)) {
                return Err("the result depends on one of the outputs that it replaces".into());
            }
        }
        Ok(Self(pairs))
    }
}

fn keeps_type(old: &Type, new: &Type) -> bool {
    match (old, new) {
        (Type::Tuple(old), Type::Tuple(new)) => {
            old.len() == new.len() && old.iter().zip(new.iter()).all(|(old, new)| keeps_type(old, new))
        }
        (Type::Function(_) | Type::Unknown, _) => old.may_equal(new),
        _ => old == new,
    }
}

type Visit = dyn for<'g> Fn(&Site<'_, 'g>) -> Option<Val<'g>> + Send + Sync;
type Guard = dyn Fn(&Match<'_>) -> bool + Send + Sync;

#[derive(Clone)]
pub(crate) struct Matching {
    pub source: Pattern,
    pub target: Pattern,
    pub guards: Vec<Arc<Guard>>,
    pub allows_sharing: bool,
    pub crosses_graphs: bool,
    pub crosses_roundings: bool,
}

#[derive(Clone)]
enum RuleBody {
    Visit(Arc<Visit>),
    Match(Matching),
}

/// A named rewrite. The driver takes a replacement only if it has the type of what it replaces.
#[derive(Clone)]
pub struct Rule {
    pub(crate) name: Arc<str>,
    /// The operators that it is offered; all of them if empty.
    roots: Arc<[String]>,
    accuracy: Accuracy,
    body: RuleBody,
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
        Self { name: name.into(), roots, accuracy: Accuracy::Exact, body: RuleBody::Visit(Arc::new(visit)) }
    }

    /// A pattern, and a function that gives the replacement for a match, or `None`.
    pub fn callback(
        name: &str,
        pattern: Pattern,
        replace: impl for<'g> Fn(&Match<'g>) -> Option<Val<'g>> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        Self::declare(name, pattern, Pattern::built(replace))
    }

    /// A source pattern, and the target that replaces it. A target that does not type-check for a
    /// match, or has another type than the source, declines it.
    pub fn declare(name: &str, source: Pattern, target: Pattern) -> Result<Self, Error> {
        let roots =
            source.check_source().and_then(|bound| target.check_target(&bound)).and_then(|()| source.roots());
        let roots = roots.map_err(|why| Error::new(&Origin::default(), format!("rule `{name}`: {why}")))?;
        let matching = Matching {
            source,
            target,
            guards: Vec::new(),
            allows_sharing: false,
            crosses_graphs: false,
            crosses_roundings: false,
        };
        Ok(Self {
            name: name.into(),
            roots: roots.into(),
            accuracy: Accuracy::Exact,
            body: RuleBody::Match(matching),
        })
    }

    /// Lets a pattern's match count only if `holds`.
    pub fn guard(self, holds: impl Fn(&Match<'_>) -> bool + Send + Sync + 'static) -> Self {
        self.edit(|matching| matching.guards.push(Arc::new(holds)))
    }

    /// Lets a pattern match inner nodes that have users outside the match, and so stay alive.
    pub fn shared(self) -> Self {
        self.edit(|matching| matching.allows_sharing = true)
    }

    /// Lets a pattern go on from a value that a closure has captured into the graph that made the closure.
    pub fn across_graphs(self) -> Self {
        self.edit(|matching| matching.crosses_graphs = true)
    }

    /// Lets a pattern pass over casts to a half float and back. A variable is then the value before it was widened.
    pub fn across_roundings(self) -> Self {
        self.edit(|matching| matching.crosses_roundings = true)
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

    /// Whether the rule's pattern has this operator in it.
    pub fn mentions(&self, operator: &str) -> bool {
        let is_call = |form: &&crate::pattern::PatternForm| matches!(form, crate::pattern::PatternForm::Call(call) if call.operator == operator);
        self.matching().map_or(self.roots.iter().any(|root| root == operator), |matching| {
            matching.source.forms().iter().any(is_call)
        })
    }

    fn edit(mut self, change: impl FnOnce(&mut Matching)) -> Self {
        if let RuleBody::Match(matching) = &mut self.body {
            change(matching);
        }
        self
    }

    pub(crate) fn matching(&self) -> Option<&Matching> {
        if let RuleBody::Match(matching) = &self.body { Some(matching) } else { None }
    }

    pub(crate) fn is_offered(&self, operator: &str) -> bool {
        self.roots.is_empty() || self.roots.iter().any(|root| root == operator)
    }

    /// False if the pattern needs an operator that is not `present`.
    pub(crate) fn could_match(&self, present: &FxHashSet<&str>) -> bool {
        self.matching().is_none_or(|matching| matching.source.is_within(present, &mut FxHashMap::default()))
    }

    /// False if the operators near `node` rule out a match.
    pub(crate) fn resembles(&self, module: &Module, node: Node) -> bool {
        self.matching().is_none_or(|matching| {
            matching.crosses_graphs
                || matching.crosses_roundings
                || matching.source.resembles(module, node, GLANCE)
        })
    }

    /// The replacement, or the reason for giving none if the site asks for it.
    pub(crate) fn offer<'g>(&self, site: &Site<'_, 'g>) -> Result<Replacement<'g>, String> {
        match &self.body {
            RuleBody::Match(matching) => Matcher::run(matching, site),
            RuleBody::Visit(visit) => match visit(site) {
                Some(new) if site.explains || keeps_type(&site.root.ty(), &new.ty()) => {
                    Replacement::new(&[site.root], &[new])
                }
                _ => Err(if site.explains { "the visitor declined".into() } else { String::new() }),
            },
        }
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rule({})", self.name)
    }
}
