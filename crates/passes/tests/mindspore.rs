//! Values that MindSpore 2.10 computed, against modules that have been through every pass.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anfora_ir::eval::{Evaluator, ExactArray, ExactValue};
use anfora_ir::{Module, Tensor, TensorType, text};
use anfora_passes::{Options, Pipeline, optimize};

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/mindspore").join(name)
}

/// The arrays of each label.
fn cases(name: &str) -> BTreeMap<String, BTreeMap<String, Tensor>> {
    let mut cases = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (key, tensor) in anfora_formats::numpy::read_npz(&path(name)).unwrap() {
        let (label, key) = key.split_once('.').unwrap_or(("", &key));
        cases.entry(label.to_owned()).or_default().insert(key.to_owned(), tensor);
    }
    cases
}

fn agrees(expected: &[f64], found: &[f64]) -> bool {
    expected.len() == found.len()
        && expected.iter().zip(found).all(|(a, b)| (a - b).abs() <= 1e-5 * (1.0 + a.abs()))
}

/// The module after every stage, in which `pass` must fire.
fn compiled(source: &str, pass: &str) -> Module {
    let (module, mut fired) = (text::parse("test", source).unwrap(), 0);
    let pipeline = Pipeline::stages("specialise", "expand").unwrap();
    let module =
        pipeline.observe(module, &Options::default(), &mut |step| fired += step.trace.count(pass)).unwrap();
    assert!(fired > 0, "{pass} did not fire");
    module
}

fn row(tensor: &Tensor, at: usize, sign: f64) -> ExactArray {
    let width = tensor.len() / tensor.shape()[0];
    (&Tensor::from_fn(tensor.dtype(), &[width], |column| {
        (sign * tensor.get(at * width + column).as_f64()).into()
    })
    .unwrap())
        .into()
}

/// Whether ten steps follow the trajectory, with the arrays called `negated` given the other sign.
fn follows(optimizer: &str, operands: &str, case: &BTreeMap<String, Tensor>, negated: &[&str]) -> bool {
    let sign = |name: &str| if negated.contains(&name) { -1.0 } else { 1.0 };
    let (state, ty): (Vec<_>, _) = (
        operands.split(", ").filter(|&name| name != "grad" && case[name].shape().len() > 1).collect(),
        row(&case["grad"], 0, 1.0).ty(),
    );
    let operand =
        |name: &str| if case[name].shape().len() > 1 { name.into() } else { case[name].get(0).to_string() };
    let mut operands: Vec<String> = operands.split(", ").map(operand).collect();
    operands.extend(case.get("use_nesterov").map(|flag| format!("nesterov={}", flag.get(0).is_true())));
    let weights: Vec<_> = state.iter().map(|name| format!("weight {name}: {ty};")).collect();
    let source =
        format!("{} fn main(grad: {ty}) {{ apply_{optimizer}({}) }}", weights.concat(), operands.join(", "));
    let module = compiled(&source, &format!("{optimizer}_unify_output"));
    let (mut evaluator, weight) = (Evaluator::new(&module), |name: &str| module.weight_named(name).unwrap());
    state.iter().for_each(|&name| evaluator.set_weight(weight(name), row(&case[name], 0, sign(name))));
    (0..10).all(|step| {
        let result = evaluator.run(&[ExactValue::Array(row(&case["grad"], step, sign("grad")))]).unwrap();
        let expected = |name: &str| row(&case[name], step + 1, sign(name)).to_f64();
        agrees(&expected("var"), &result.arrays()[0].to_f64())
            && state
                .iter()
                .all(|name| agrees(&expected(name), &evaluator.weight(weight(name)).unwrap().to_f64()))
    })
}

#[test]
fn optimizers_follow_every_trajectory_but_the_defects() {
    let ftrl = "var, accum, linear, grad, lr, l1, l2, lr_power";
    let mut count = 0;
    for (optimizer, operands) in [
        ("momentum", "var, accum, lr, grad, momentum"),
        ("rmsprop", "var, ms, mom, lr, grad, rho, momentum, epsilon"),
        ("centered_rmsprop", "var, mg, ms, mom, grad, lr, rho, momentum, epsilon"),
        ("ftrl", ftrl),
    ] {
        for (label, case) in cases(&format!("apply_{optimizer}.npz")) {
            assert_eq!(follows(optimizer, operands, &case, &[]), label != "defect0", "{optimizer} {label}");
            count += 1;
        }
    }
    assert_eq!(count, 15);
    for label in ["case2", "case3"] {
        assert!(
            follows("ftrl", ftrl, &cases("apply_ftrl.npz")[label], &["var", "linear", "grad"]),
            "{label}"
        );
    }
}

#[test]
fn layer_norm_and_its_split_gradient() {
    let cases = cases("layer_norm_grad.npz");
    assert_eq!(cases.len(), 8);
    for (label, case) in &cases {
        let [axis, parameter_axis, epsilon] =
            ["begin_norm_axis", "begin_params_axis", "epsilon"].map(|name| case[name].get(0));
        for x in ["f32[2, 3, 4, 5]", "f32[n, 3, 4, 5]"] {
            let gamma = TensorType::of(&case["gamma"]).to_string().replace("[2,", &x[3..6]);
            let source = format!(
                "fn norm(x, g, b) {{ layer_norm(x, g, b, axis={axis}, parameter_axis={parameter_axis}, epsilon={epsilon}) }}
                 fn main(x: {x}, g: {gamma}, b: {gamma}, dy: {x}) {{
                     (norm(x, g, b), grad(norm, all=true, aux=true, sensitivity=true)(x, g, b, dy)[0])
                 }}"
            );
            let module = compiled(&source, "layer_norm_grad_split");
            let result = Evaluator::new(&module)
                .run(&["x", "gamma", "beta", "dy"].map(|name| (&case[name]).into()))
                .unwrap();
            assert_eq!(result.arrays().len(), 6);
            for (name, found) in
                ["y", "mean", "variance", "dx", "dgamma", "dbeta"].into_iter().zip(result.arrays())
            {
                assert!(agrees(&ExactArray::from(&case[name]).to_f64(), &found.to_f64()), "{label} {name}");
            }
        }
    }
}

#[test]
fn the_gradient_of_a_partial_is_that_of_the_closure() {
    let cases = cases("grad_partial.npz");
    let arguments = ["a", "x", "y"].map(|name| ExactValue::from(&cases[""][name]));
    let ty = TensorType::of(&cases[""]["a"]);
    for (key, options) in [("default", ""), ("position1", ", positions=1"), ("get_all", ", all=true")] {
        let source = |call: &str| {
            format!(
                "fn f(a, x, y) {{ a * x * x * y * y * y }} fn main(a: {ty}, x: {ty}, y: {ty}) {{ {call} }}"
            )
        };
        let unbound = text::parse("test", &source(&format!("grad(f{options})(a, x, y)"))).unwrap();
        for (label, module) in [
            (
                "closure",
                compiled(&source(&format!("grad(partial(f, a){options})(x, y)")), "grad_partial_transform"),
            ),
            (
                "closure",
                compiled(
                    &source(&format!("grad(fn(p, q) {{ f(a, p, q) }}{options})(x, y)")),
                    "grad_partial_transform",
                ),
            ),
            ("unbound", optimize(unbound, &Options::default()).unwrap()),
        ] {
            let found: Vec<_> = Evaluator::new(&module)
                .run(&arguments)
                .unwrap()
                .arrays()
                .into_iter()
                .flat_map(ExactArray::to_f64)
                .collect();
            assert!(
                agrees(&ExactArray::from(&cases[label][key]).to_f64(), &found),
                "{label} {key}: {found:?}"
            );
        }
    }
}

#[test]
fn the_operator_rules_fire_on_exported_training_steps() {
    for (file, operators) in [
        (
            "transformer",
            &[
                "layer_norm_x_backprop(",
                "layer_norm_beta_gamma_backprop(",
                "softmax_grad_ext(",
                "unified=true",
            ][..],
        ),
        ("rmsprop", &["unified=true", "= depend(global_step"]),
        ("centered_rmsprop", &["unified=true"]),
        ("ftrl", &["unified=true"]),
    ] {
        let module = anfora_formats::mindir::read(&path(&format!("train_{file}.mindir"))).unwrap();
        let printed = optimize(module, &Options::default()).unwrap().outline().to_string();
        assert!(operators.iter().all(|operator| printed.contains(operator)), "{printed}");
    }
}
