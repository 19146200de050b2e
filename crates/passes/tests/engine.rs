//! The three ways to write a rule, the matcher and the driver.

use anfora_ir::{Module, Op, text};
use anfora_passes::compare::{Random, difference, outcome};
use anfora_passes::{Options, optimize};
use anfora_rewrite::{AttrPattern, Pattern, Rewriter, Rule, Trace, parse_rules};

pub fn module(source: &str) -> Module {
    text::parse("test", source).unwrap()
}

/// The text after the rules, and their firings. The values must stay.
pub fn rewrite(rules: impl IntoIterator<Item = Rule>, source: &str) -> (String, usize) {
    let (before, mut trace) = (module(source), Trace::default());
    let after = Rewriter::new(rules).run(before.clone(), &mut trace).unwrap();
    after.verify().unwrap();
    for seed in 0..3 {
        let arguments = Random(seed).arguments(&before).unwrap();
        let [expected, found] = [&before, &after].map(|module| outcome(module, &arguments, &[]).unwrap());
        assert_eq!(difference(&expected, &found), None, "{after}");
    }
    (after.to_string(), trace.total())
}

pub fn rules(text: &str) -> Vec<Rule> {
    parse_rules("rules", text).unwrap()
}

#[test]
fn a_callback_has_conditional_and_sequence_variables() {
    let empty = Pattern::conditional("empty", |part| part.tensor_type().count() == 0);
    let pattern = Pattern::call("concat", [Pattern::sequence("parts"), empty])
        .with("axis", AttrPattern::variable("axis"));
    let rule = Rule::callback("drop_empty", pattern, |m| {
        Some(m.b.concat(m.sequence("parts")?, m.attribute::<i64>("axis")?))
    })
    .unwrap();
    let (text, fired) =
        rewrite([rule.clone()], "fn main(a: f32[2], e: f32[0]) { concat(a, a, e, e, axis=0) }");
    assert_eq!((text.contains("concat(a, a, axis=0)"), fired), (true, 2), "{text}");
    assert_eq!(rewrite([rule], "fn main(a: f32[2], e: f32[0]) { concat(e, a, axis=0) }").1, 0);
}

#[test]
fn a_declared_rule_has_a_guard_and_node_builders() {
    let [x, c] = ["x", "c"].map(Pattern::variable);
    let reciprocal = Pattern::built(|m| Some(m.b.scalar(m["x"].dtype(), 1.0 / m.number("c")?)));
    let rule =
        Rule::declare("multiply", x.clone() / c, x * reciprocal).unwrap().guard(|m| m["x"].rank() == 1);
    assert!(rewrite([rule.clone()], "fn main(x: f32[2]) { x / 4 }").0.contains("mul(x, 0.25)"));
    assert_eq!(rewrite([rule.clone()], "fn main(x: f32) { x / 4 }").1, 0, "the guard");
    assert_eq!(rewrite([rule], "fn main(x: f32[2], y: f32[2]) { x / y }").1, 0, "the builder cancels");
}

#[test]
fn matching_backtracks_through_commutative_operators() {
    let factor = rules("rule factor(a, b, c) { a * b + a * c => a * (b + c) }");
    assert_eq!(rewrite(factor.clone(), "fn main(x: f32[2], y: f32[2], z: f32[2]) { y * x + z * x }").1, 1);
    assert_eq!(rewrite(factor, "fn main(x: f32[2], y: f32[2], z: f32[2]) { y * y + z * x }").1, 0);
}

#[test]
fn several_outputs_are_replaced_together() {
    let merge = rules(
        "rule merge(x, a: f32[k, m], b: f32[k, n]) {
            (x @ a, x @ b) =>
            both = x @ concat(a, b, axis=1);
            (slice(both, axis=-1, size=m), slice(both, axis=-1, start=m, size=n))
        }",
    );
    let (text, fired) = rewrite(
        merge.clone(),
        "fn main(x: f32[r, 3], a: f32[3, 2], b: f32[3, 4]) { (tanh(x @ a), exp(x @ b)) }",
    );
    assert_eq!((text.matches("matmul").count(), fired), (1, 1), "{text}");
    let cyclic = "fn main(x: f32[3, 3], a: f32[3, 3]) { x @ tanh(x @ a) }";
    assert_eq!(rewrite(merge, cyclic).1, 0);
}

#[test]
fn a_pattern_crosses_graphs_only_if_it_says_so() {
    let source = "fn main(x: f32[2], k: f32) { n = -x; if(k > 0, fn() { exp(-n) }, fn() { n }) }";
    assert_eq!(rewrite(rules("rule twice(x) { neg(neg(x)) => x }"), source).1, 0);
    let (text, fired) = rewrite(rules("rule twice(x) across { neg(neg(x)) => x }"), source);
    assert_eq!((text.matches("neg").count(), fired), (1, 1), "{text}");
}

#[test]
fn a_function_with_two_callers_is_not_crossed() {
    let source = "fn f(n: f32) { -n } fn main(x: f32, y: f32) { partial(f, -x)() + partial(f, y)() }";
    assert_eq!(rewrite(rules("rule twice(x) across { neg(neg(x)) => x }"), source).1, 0);
}

#[test]
fn a_rule_that_does_not_match_says_why() {
    let why = |rule: &str, body: &str| {
        let module = module(&format!("fn main(x: f32[2, 3], y: f32[3]) {{ {body} }}"));
        Rewriter::new(rules(rule)).attempts(&module).unwrap().pop().unwrap().to_string()
    };
    let cancel = "rule r(a, b) { a + b - b => a }";
    let cases = [
        (cancel, "x * y - y", "expected `add`, found the `mul` at test:1:"),
        (cancel, "x + y - exp(y)", "`b` is the parameter `y` in one place"),
        (cancel, "y + x - x", "the result would be f32[3], but the node is f32[2, 3]"),
        (cancel, "s = x + y; (s, s - y)", "is also used outside the match"),
        (cancel, "x + y - y", "matches this `sub`"),
        ("rule r(a) { softmax(a) => a }", "softmax(x, axis=0)", "has axis=0, and the pattern asks for 1"),
        ("rule r(a) { a * 2 => a + a }", "x * 3", "expected the scalar 2, found the constant f32{3.0}"),
        ("rule r(a: f32[n, n]) { abs(a) => a }", "abs(x)", "`a` must be f32[2, 2], but is f32[2, 3]"),
        ("rule r(a) { abs(a) if rank(a) == 1 => a }", "abs(x)", "the guard does not hold"),
        ("rule r(a) { abs(a) => a @ a }", "abs(x)", "the result cannot be built: matmul"),
    ];
    for (rule, body, reason) in cases {
        assert!(why(rule, body).contains(reason), "{body}: {}", why(rule, body));
    }
}

#[test]
fn the_budget_names_the_rules_that_loop() {
    let source = "fn main(x: f32[2], y: f32[2]) { -(-exp(x)) + y }";
    let innocent = "rule innocent(x) { neg(neg(x)) => x }";
    for (looping, names) in [
        ("rule swap(a, b) { a + b => b + a }", "firing: `swap`"),
        ("rule grow(x) { exp(x) => exp(x * 1) }", "firing: `grow`"),
        (
            "rule there(a, b) { a + b => a - b * -1 } rule back(a, b) { a - b * -1 => a + b }",
            "firing: `back`, `there`",
        ),
    ] {
        for cse in [false, true] {
            let rewriter = Rewriter::new(rules(&format!("{innocent} {looping}"))).with_cse(cse);
            let error = rewriter.run(module(source), &mut Trace::default()).unwrap_err();
            assert!(error.message.ends_with(names), "{error}");
        }
    }
}

#[test]
fn a_faulty_visitor_is_named() {
    let rule = Rule::visitor("broken", &["exp"], |site| Some(site.inputs[0].matmul(site.inputs[0])));
    let error =
        Rewriter::new([rule]).run(module("fn main(x: f32) { exp(x) }"), &mut Trace::default()).unwrap_err();
    assert!(error.to_string().starts_with("test:1:19: rule `broken`: matmul"), "{error}");
}

#[test]
fn a_replacement_remembers_its_source_and_its_rule() {
    let rewriter = Rewriter::new(rules("rule double(x) { x + x => x * 2 }"));
    let after = rewriter.run(module("fn main(x: f32) { x + x }"), &mut Trace::default()).unwrap();
    let origin = &after[after[after.entry].result.unwrap()].origin;
    assert_eq!((&*origin.source, origin.rule.as_deref()), ("test:1:21", Some("double")));
}

#[test]
fn passes_and_rules_are_switched_off_by_name() {
    let run = |name: &str| {
        let options = Options { disabled: vec![name.into()], ..Options::default() };
        optimize(module("fn main(x: f32[2]) { x * (erf(x / 1.4142135) + 1) * 0.5 + 0 }"), &options)
            .map(|module| module.to_string())
    };
    assert!(!run("recognise_gelu").unwrap().contains("gelu"));
    assert!(run("drop_neutral").unwrap().contains("add(v1, 0.0)"));
    assert!(run("specialise").unwrap_err().message.contains("cannot be switched off"));
    assert!(run("nothing").unwrap_err().message.contains("no pass or rule `nothing`"));
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let b = anfora_ir::Builder::default();
    let ty = anfora_ir::Type::tensor(anfora_ir::DType::F32, [2]);
    b.main(&[("x", ty)], |x| (0..20_000).fold(x[0], |x, _| (x * 1).tanh()));
    let after = optimize(b.finish().unwrap(), &Options { verify: false, ..Options::default() }).unwrap();
    assert_eq!(
        after.body(after.entry).iter().filter(|&&node| !matches!(after[node].op, Op::Parameter(_))).count(),
        20_000
    );
}
