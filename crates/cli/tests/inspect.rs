//! `anfora opt`, `explain` and `verify`.

use std::path::Path;
use std::process::Command;

const MODEL: &str = "
    weight w1: f32[4, 8] = normal(0, 0.5);
    weight `</script><h1 id=injected>`: f32[8] = 1;
    weight shift: f32[8] = 0;
    weight w2: f32[8, 3] = normal(0, 0.5);
    weight idle: f32 = 0.5;
    frozen average: f32[8] = 0;
    fn main(x: f32[n, 4]) {
        h = tanh(x @ w1);
        assign(average, average * 0.9 + mean(h, axes=[0]));
        // The gradient of `idle` is rounding noise, which Adam turns into steps.
        layer_norm(h + idle, `</script><h1 id=injected>`, shift)[0] @ w2
    }";

/// Runs in a folder that holds the model and these rules. Gives the exit code and all that was printed.
fn anfora(rules: &str, arguments: &str, then: impl FnOnce(&Path)) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("model.anf"), MODEL).unwrap();
    std::fs::write(folder.path().join("my.rules"), rules).unwrap();
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/mindspore");
    let arguments = arguments
        .split(' ')
        .map(|word| if word.ends_with(".mindir") { data.join(word) } else { word.into() });
    let output =
        Command::new(env!("CARGO_BIN_EXE_anfora")).args(arguments).current_dir(&folder).output().unwrap();
    then(folder.path());
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn check(rules: &str, arguments: &str, code: i32, parts: &[&str]) {
    let (found, printed) = anfora(rules, arguments, |_| {});
    assert!(
        found == code && parts.iter().all(|part| printed.contains(part)),
        "{arguments} gave {found}:\n{printed}"
    );
}

#[test]
fn opt_prints_the_ir() {
    let halves = ["layer_norm_x_backprop(", "layer_norm_beta_gamma_backprop(", "softmax_grad_ext("];
    check("", "opt train_transformer.mindir --stop-after fuse", 0, &halves);
    check("", "opt train_transformer.mindir --disable layer_norm_grad_split", 0, &["layer_norm_grad("]);
    check("", "opt model.anf --optimizer ftrl --stats", 0, &["unified=true", "split_assign x1"]);
    check("", "opt --list", 0, &["fuse:", "grad_partial_transform", "centered_rmsprop_unify_output"]);
    check("", "opt model.anf --passes algebra,nothing", 2, &["no pass or rule `nothing`"]);
}

#[test]
fn opt_applies_rules_and_says_why_not() {
    let rule = "rule by_sigmoid(x) { tanh(x) => sigmoid(x * 2) * 2 - 1 }";
    check(rule, "opt model.anf --passes cse --rules my.rules", 0, &["sigmoid("]);
    let rule = "rule scale(a, b) { tanh(a + b) => tanh(b + a) }";
    check(
        rule,
        "opt model.anf --rules my.rules --why scale",
        0,
        &["model.anf:9:13", "expected `add`, found the `matmul`"],
    );
    check("rule broken(x) {", "opt model.anf --rules my.rules", 2, &["my.rules:1:17"]);
}

#[test]
fn verify_accepts_sound_steps() {
    for optimizer in ["adam", "momentum", "rmsprop", "ftrl"] {
        check("", &format!("verify model.anf --optimizer {optimizer}"), 0, &["3 compiled steps agree"]);
    }
    check("", "verify model.anf --forward --steps 2", 0, &["2 compiled steps agree"]);
    check("", "verify train_transformer.mindir", 0, &["3 compiled steps agree"]);
    check("rule double(x) { x + x => x * 2 }", "verify --rules my.rules", 0, &["rule `double` holds"]);
}

#[test]
fn verify_names_the_pass_and_the_rule_at_fault() {
    let blame = |rule: &str, what: &str| {
        check(
            rule,
            "verify model.anf --rules my.rules",
            1,
            &[what, "pass at fault is `rules`", "fired: wrong"],
        );
    };
    blame("rule wrong(x) { tanh(x) => sin(x) }", "the loss should be");
    blame("rule wrong(y) { 1 - y * y => 1 - abs(y) }", "the gradient of `w1`");
    blame("rule wrong(x) { x * 0.9 => x }", "step 2 disagrees with the reference: buffer `average`");
    let rule = "rule wrong(all...) { apply_momentum(all..., unified=u) => apply_momentum(all..., unified=u, nesterov=true) }";
    check(rule, "verify model.anf --optimizer momentum --rules my.rules", 1, &["weight `", "fired: wrong"]);
    check(
        "rule wrong(x) { sqrt(x * x) => x }",
        "verify --rules my.rules",
        1,
        &["is unsound", "with x = ", "should be"],
    );
}

#[test]
fn explain_writes_one_page_in_which_names_stay_text() {
    let (code, printed) = anfora("", "explain model.anf --out report.html", |folder| {
        let page = std::fs::read_to_string(folder.join("report.html")).unwrap();
        assert!(!page.contains("<h1 id=injected") && !page.contains("http:") && !page.contains("https:"));
        let data = page.split_once("application/json\">").unwrap().1.split_once("</script>").unwrap().0;
        let report: serde_json::Value = serde_json::from_str(data).unwrap();
        let kernels = report["kernels"].as_array().unwrap();
        assert!(
            kernels.iter().any(|kernel| kernel["origins"].to_string().contains("</script><h1 id=injected>"))
        );
        assert!(kernels.iter().any(|kernel| kernel["flops"].as_f64().unwrap() >= 2.0 * 32.0 * 4.0 * 8.0));
        assert!(
            kernels
                .iter()
                .all(|kernel| kernel["seconds"].is_f64()
                    && kernel["live"].as_u64() <= report["arena"].as_u64())
        );
        assert!(report["passes"].to_string().contains("[\"layer_norm_grad_split\",1]"));
    });
    assert_eq!(code, 0, "{printed}");
    check("", "explain model.anf --out model.anf", 2, &["must end in .html"]);
    check("", "explain model.anf --out a.html --size m=3", 2, &["no size `m`; they have: n"]);
}
