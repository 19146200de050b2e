//! Shorthands for the rules of this crate. Their text is fixed, and any test of the pipeline reads it
//! all, so a mistake in it is a panic and not an error.

use anfora_ir::Val;
use anfora_rewrite::{Match, Pattern, Rule, parse_rules};

pub fn callback(
    name: &str,
    pattern: &str,
    replace: impl for<'g> Fn(&Match<'g>) -> Option<Val<'g>> + Send + Sync + 'static,
) -> Rule {
    let rule = Pattern::parse(pattern).and_then(|pattern| Rule::callback(name, pattern, replace));
    rule.unwrap_or_else(|error| panic!("the built-in rule `{name}`: {error}"))
}

pub fn declared(name: &str, source: Pattern, target: Pattern) -> Rule {
    Rule::declare(name, source, target).unwrap_or_else(|error| panic!("a built-in rule: {error}"))
}

pub fn written(text: &str) -> Vec<Rule> {
    parse_rules("built-in rules", text).unwrap_or_else(|error| panic!("{error}"))
}
