//! Rules as text, and their soundness on random cases.

use anfora_passes::{Options, optimize, passes};
use anfora_rewrite::{Verdict, parse_rules};

use crate::engine::{module, rewrite, rules};

#[test]
fn attributes_are_exact_unless_freed() {
    let source = "fn main(x: f32[2, 3]) { (sum(-x, axes=[1]), sum(-x, axes=[1], keep=true), sum(-x)) }";
    let fired = |pattern: &str| {
        rewrite(rules(&format!("rule r(x) {{ sum(-x{pattern}) => -sum(x, ...) }}")), source).1
    };
    assert_eq!(["", ", axes=[-1]", ", axes=_", ", axes=[a], keep=_", ", ..."].map(fired), [1, 1, 2, 2, 3]);
}

#[test]
fn guards_and_computed_attributes() {
    let rule = rules("rule r(x, c) { max(relu(x), c) if is_scalar(c) & value(c) >= 0 => max(x, c) }");
    let fired =
        |c: &str| rewrite(rule.clone(), &format!("fn main(x: f32[3], k: f32) {{ max(relu(x), {c}) }}")).1;
    assert_eq!(["0.5", "-0.5", "k"].map(fired), [1, 0, 0]);
    let flat =
        rules("rule r(x: f32[a, b]) { reshape(-x, shape=[a * b]) => -reshape(x, shape=[shape(x)[0] * b]) }");
    assert_eq!(rewrite(flat, "fn main(x: f32[n, 3]) { reshape(-x, shape=[-1]) }").1, 1);
}

#[test]
fn a_faulty_file_is_refused_with_its_place() {
    for (text, message) in [
        ("rule r(x) { frob(x) => x }", "rules:1:13: unknown operator `frob`"),
        ("rule r(x) { exp(y) => x }", "rules:1:17: `y` is not a variable of the rule"),
        ("rule r(x, y) { exp(x) => y }", "the result uses `y`, which the pattern does not bind"),
        ("rule r(x) { x => x + 0 }", "a pattern must start with an operator"),
        ("rule r(x) { reshape(x) => x }", "reshape needs `shape=`"),
        ("rule r(x) { sum(x, axis=1) => x }", "sum has no attribute `axis` (it has: axes, keep)"),
        ("rule r(x) { add(x) => x }", "add takes the operands (a, b)"),
        ("rule r(x) { exp(x) if size(x) > 1 => x }", "expected one of rank, shape"),
        ("rule r(x) { exp(x) }", "expected `=>`, found `}`"),
        ("rule r(x) { exp(x) => x } rule r(x) { log(x) => x }", "`r` is defined twice"),
        ("fn main() { 1 }", "expected `rule`"),
    ] {
        let error = parse_rules("rules", text).unwrap_err().to_string();
        assert!(error.contains(message), "{text}: {error}");
    }
}

#[test]
fn sound_rules_hold() {
    let text = "
        rule double(x) { x + x => x * 2 }
        rule log_exp(x) finite { log(exp(x)) => x }
        rule factor(a, b, c) finite { a @ b + a @ c if shape(b) == shape(c) => a @ (b + c) }
        rule sum_neg(x) { sum(-x, ...) => -sum(x, ...) }
        rule clip(x, c) { max(relu(x), c) if is_scalar(c) & value(c) >= 0 => max(x, c) }";
    for rule in rules(text) {
        let verdict = rule.test(0);
        assert!(matches!(verdict, Verdict::Holds(20..)), "`{}` {verdict}", rule.name());
    }
}

#[test]
fn unsound_rules_get_counter_examples() {
    let text = "
        rule sign(x) finite { sqrt(x * x) => x }
        rule overflow(x) { log(exp(x)) => x }
        rule infinity(x) { x - x => 0 }
        rule integers(x, y) finite { x / y * y => x }
        rule order(a, b) finite { transpose(a @ b, axes=[1, 0]) => transpose(a, axes=[1, 0]) @ transpose(b, axes=[1, 0]) }
        rule broadcasting(a, b) finite { sum(a + b) => sum(a) + sum(b) }
        rule rounding(x) { cast(cast(x, to=bf16), to=_) => x }
        rule endless(a, b) { a + b => b + a }";
    for rule in rules(text) {
        let verdict = rule.test(0);
        assert!(matches!(verdict, Verdict::Fails(_)), "`{}` {verdict}", rule.name());
    }
}

#[test]
fn no_built_in_pattern_has_a_counter_example() {
    let mut tested = Vec::new();
    for rule in passes().iter().filter(|pass| pass.stage != "specialise").flat_map(|pass| pass.rules()) {
        match rule.test(1) {
            Verdict::Holds(_) => tested.push(rule.name()),
            Verdict::Untested => {}
            verdict => panic!("`{}` {verdict}", rule.name()),
        }
    }
    for name in
        ["recognise_gelu_tanh", "recognise_rms_norm", "recognise_attention", "softmax_grad_ext_fusion_v2"]
    {
        assert!(tested.contains(&name), "{name} is not among {tested:?}");
    }
}

#[test]
fn a_rule_cannot_drop_a_stop_gradient_before_differentiation() {
    let options = Options { rules: rules("rule r(x) { stop_gradient(x) => x }"), ..Options::default() };
    let after =
        optimize(module("fn main(x: f32) { grad(fn(x) { x * stop_gradient(x) })(x) }"), &options).unwrap();
    assert_eq!(after.to_string(), "fn main(x: f32) {\n  x\n}\n");
}
