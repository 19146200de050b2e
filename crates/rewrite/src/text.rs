//! Rules and patterns written in the syntax of the IR.
//!
//! ```text
//! rule NAME(x, y: f32[n, m], rest...) [finite] [shared] [across] {
//!   PATTERN [if GUARD] => RESULT
//! }
//! ```

use std::collections::BTreeSet;
use std::sync::Arc;

use anfora_ir::text::syntax::{Binding, BlockSyntax, Expr, ExprKind};
use anfora_ir::text::{Parser, Source, attribute};
use anfora_ir::{Attr, Error, Scalar, Type};
use rustc_hash::FxHashMap;

use crate::guard::Formula;
use crate::{AttrPattern, Pattern, Rule};

/// Patterns are walked recursively, and each named part may nest inside the next.
const MAX_NAMES: usize = 64;

/// A word after a rule's variables, and what it does.
type Modifier = (&'static str, fn(Rule) -> Rule);

/// Reads a file of rules. `name` is for messages.
pub fn parse_rules(name: &str, text: &str) -> Result<Vec<Rule>, Error> {
    let source = Source::new(name, text);
    let (mut parser, mut rules) = (Parser::new(&source)?, Vec::<Rule>::new());
    while !parser.is_done() {
        let at = parser.position();
        let rule = parse_rule(&source, &mut parser)?;
        if rules.iter().any(|other| other.name() == rule.name()) {
            return Err(source.error(at, format!("`{}` is defined twice", rule.name())));
        }
        rules.push(rule);
    }
    Ok(rules)
}

fn parse_rule(source: &Source<'_>, parser: &mut Parser<'_>) -> Result<Rule, Error> {
    let at = parser.position();
    parser.expect("rule")?;
    let (name, mut reader) = (parser.name()?, RuleReader::new(source, false));
    parser.expect("(")?;
    parser.list(")", |parser| {
        let (at, (name, ty)) = (parser.position(), parser.typed_name()?);
        let pattern = if parser.eat("...") { Pattern::sequence(&name) } else { Pattern::typed(&name, ty) };
        reader.define(at, name, pattern)
    })?;
    let modifiers: [Modifier; 3] =
        [("finite", Rule::finite), ("shared", Rule::shared), ("across", Rule::across_graphs)];
    let modifiers: Vec<_> =
        std::iter::from_fn(|| modifiers.iter().find(|(word, _)| parser.eat(word))).collect();
    if !parser.eat("{") {
        return parser.unexpected("`finite`, `shared`, `across` or `{`");
    }
    let pattern = reader.block(&parser.statements()?)?;
    reader.bound =
        Some(pattern.check_source().map_err(|why| source.error(at, format!("rule `{name}`: {why}")))?);
    let guard = if parser.eat("if") { Some(reader.formula(&parser.expr()?)?) } else { None };
    parser.expect("=>")?;
    let target = reader.block(&parser.statements()?)?;
    parser.expect("}")?;
    let rule = Rule::declare(&name, pattern, target).map_err(|error| source.error(at, error.message))?;
    let rule = modifiers.into_iter().fold(rule, |rule, (_, modify)| modify(rule));
    Ok(match guard {
        Some(guard) => rule.guard(move |found| guard.value(found) == Some(Attr::Bool(true))),
        None => rule,
    })
}

impl Pattern {
    /// Reads a pattern: any named parts, as `d = x - y;`, and an expression. Other names are variables.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let source = Source::new("pattern", text);
        let mut parser = Parser::new(&source)?;
        let pattern = RuleReader::new(&source, true).block(&parser.statements()?)?;
        if parser.is_done() { Ok(pattern) } else { parser.unexpected("the end of the pattern") }
    }
}

struct RuleReader<'s> {
    source: &'s Source<'s>,
    names: FxHashMap<String, Pattern>,
    /// Whether a name needs no declaration.
    is_open: bool,
    /// Once the pattern has been read, the names that it binds.
    bound: Option<BTreeSet<Arc<str>>>,
}

impl<'s> RuleReader<'s> {
    fn new(source: &'s Source<'s>, is_open: bool) -> Self {
        Self { source, names: FxHashMap::default(), is_open, bound: None }
    }

    fn define(&mut self, at: usize, name: String, pattern: Pattern) -> Result<(), Error> {
        match self.names.insert(name.clone(), pattern) {
            Some(_) => Err(self.source.error(at, format!("`{name}` is defined twice"))),
            None if self.names.len() > MAX_NAMES => {
                Err(self.source.error(at, format!("a rule can have {MAX_NAMES} names")))
            }
            None => Ok(()),
        }
    }

    fn block(&mut self, block: &BlockSyntax) -> Result<Pattern, Error> {
        for statement in &block.statements {
            let Binding::Name(name, Type::Unknown) = &statement.target else {
                return Err(self.source.error(statement.value.at, "in a rule, a statement is `name = ...;`"));
            };
            self.define(statement.value.at, name.clone(), self.pattern(&statement.value)?.named(name))?;
        }
        match &block.result.kind {
            ExprKind::Tuple(outputs) if self.bound.is_none() => self.patterns(outputs).map(Pattern::outputs),
            _ => self.pattern(&block.result),
        }
    }

    fn patterns(&self, exprs: &[Expr]) -> Result<Vec<Pattern>, Error> {
        exprs
            .iter()
            .filter(|expr| !matches!(expr.kind, ExprKind::Rest))
            .map(|expr| self.pattern(expr))
            .collect()
    }

    fn pattern(&self, expr: &Expr) -> Result<Pattern, Error> {
        let fail = |why: String| Err(self.source.error(expr.at, why));
        let is_bound = |name: &str| self.bound.as_ref().is_some_and(|bound| bound.contains(name));
        let is_sequence = |name: &str| {
            self.names.get(name).map(|pattern| matches!(*pattern.0, crate::pattern::PatternForm::Sequence(_)))
        };
        Ok(match &expr.kind {
            ExprKind::Name(name) if is_sequence(name) == Some(true) => {
                return fail(format!("write the sequence as `{name}...`"));
            }
            ExprKind::Name(name) if is_bound(name) => Pattern::variable(name),
            ExprKind::Name(name) => match self.names.get(name) {
                Some(pattern) => pattern.clone(),
                None if self.is_open || name == "_" => Pattern::variable(name),
                None => return fail(format!("`{name}` is not a variable of the rule")),
            },
            ExprKind::Spread(inner) => match &inner.kind {
                ExprKind::Name(name) if is_sequence(name).unwrap_or(self.is_open || name == "_") => {
                    Pattern::sequence(name)
                }
                _ => return fail("`...` must follow a variable that is declared with it".into()),
            },
            ExprKind::Number(value) => Pattern::number(*value),
            ExprKind::Bool(value) if self.bound.is_none() => Pattern::number(Scalar::from(*value)),
            ExprKind::Constant(tensor) if self.bound.is_some() => {
                let tensor = tensor.clone();
                Pattern::built(move |found| Some(found.b.constant(tensor.clone())))
            }
            ExprKind::Bool(value) => Pattern::call("cast", [Pattern::number(Scalar::from(*value))])
                .with("to", AttrPattern::exact(anfora_ir::DType::Bool)),
            ExprKind::Tuple(items) => Pattern::call("tuple", self.patterns(items)?),
            ExprKind::Item(tuple, index) => self.pattern(tuple)?.item(*index),
            ExprKind::Operator(operator, operands) => Pattern::call(operator, self.patterns(operands)?),
            ExprKind::Call { callee, arguments, named } => {
                let ExprKind::Name(operator) = &callee.kind else {
                    return fail("expected an operator".into());
                };
                match (operator.as_str(), &self.patterns(arguments)?[..]) {
                    ("either", alternatives) if named.is_empty() => Pattern::either(alternatives.to_vec()),
                    ("ordered", [call]) if named.is_empty() => call.clone().ordered(),
                    _ if !anfora_ir::Op::exists(operator) => {
                        return fail(format!("unknown operator `{operator}`"));
                    }
                    (_, operands) => {
                        let mut call = Pattern::call(operator, operands.to_vec());
                        for (key, value) in named {
                            call = call.with(key, self.attribute(value)?);
                        }
                        let frees_rest =
                            arguments.iter().any(|argument| matches!(argument.kind, ExprKind::Rest));
                        if frees_rest { call.free_rest() } else { call }
                    }
                }
            }
            _ => return fail("expected a variable, a number or an operator".into()),
        })
    }

    fn attribute(&self, expr: &Expr) -> Result<AttrPattern, Error> {
        Ok(match &expr.kind {
            ExprKind::Name(name) if name == "_" => AttrPattern::Free,
            ExprKind::Name(name) if self.names.contains_key(name) => {
                return Err(self.source.error(expr.at, format!("`{name}` is a node, not an attribute")));
            }
            ExprKind::Name(name) => AttrPattern::variable(name),
            ExprKind::List(items) => {
                AttrPattern::List(items.iter().map(|item| self.attribute(item)).collect::<Result<_, _>>()?)
            }
            ExprKind::Operator(..) | ExprKind::Call { .. } | ExprKind::Item(..) => {
                let formula = self.formula(expr)?;
                AttrPattern::Computed(Arc::new(move |found| formula.value(found)))
            }
            _ => AttrPattern::Exact(attribute(self.source, expr)?),
        })
    }

    fn formula(&self, expr: &Expr) -> Result<Formula, Error> {
        let is_node = |name: &str| self.names.contains_key(name);
        Formula::read(self.source, expr, &|name, as_node| match &self.bound {
            Some(bound) => bound.contains(name) && as_node == is_node(name),
            None => true,
        })
    }
}
