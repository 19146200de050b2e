//! `grad`, against derivatives worked out on paper.

use anfora_ir::eval::ExactValue;
use anfora_ir::{Builder, DType, Module, Tensor, Type, ops, text};
use anfora_passes::compare::outcome;
use anfora_passes::{Options, Pipeline};

/// The result's type and its numbers, which must be the same with and without the optional passes.
pub fn evaluate(module: Module, arguments: &[ExactValue]) -> (String, Vec<f64>) {
    let all = Pipeline::stages("specialise", "expand").unwrap();
    let [plain, optimised] = [all.clone().required(), all].map(|pipeline| {
        let module = pipeline.run(module.clone(), &Options { verify: true, ..Options::default() }).unwrap();
        let mut results = outcome(&module, arguments, &[]).unwrap();
        results.retain(|(name, _)| name.starts_with("output"));
        (
            module.signature(module.entry).result.to_string(),
            results.iter().flat_map(|(_, array)| array.to_f64()).collect::<Vec<_>>(),
        )
    });
    assert_eq!(plain, optimised);
    optimised
}

const PRELUDE: &str = "
    weight w: f64 = 2;
    weight unused: f64 = 7;
    frozen calls: f64 = 0;
    fn f(x: f64, y: f64) { w * x * x * y }
    fn pair(x: f64, y: f64) { (f(x, y), x * y) }
    fn flexible(x, rest..., scale = 10) { x * rest[0] * scale }
    fn power(x, total, n) { if(n <= 0, fn() { total }, fn() { power(x, total * x, n - 1) }) }
    fn counted(x: f64) { assign(calls, calls + 1); x * w * calls }
";

/// At x = 3 and y = 5.
fn check(body: &str, ty: &str, expected: &[f64]) {
    let module = text::parse("test", &format!("{PRELUDE} fn main(x: f64, y: f64) {{ {body} }}")).unwrap();
    let arguments = [3, 5].map(|value| ExactValue::from(&Tensor::scalar(DType::F64, value)));
    let (found_type, found) = evaluate(module, &arguments);
    assert_eq!((found_type.replace("f64", "_").as_str(), &found[..]), (ty, expected), "{body}");
}

#[test]
fn the_options_choose_and_arrange_gradients() {
    check("grad(f)(x, y)", "_", &[60.]);
    check("grad(f, positions=1)(x, y)", "_", &[18.]);
    check("grad(f, positions=[1, 0], all=true)(x, y)", "(_, _)", &[18., 60.]);
    check("grad(fn(a) { a * a }, all=true)(x)", "(_,)", &[6.]);
    check("grad(f, w, unused)(x, y)", "(_, _)", &[45., 0.]);
    check("grad(f, w, all=true)(x, y)", "((_, _), (_,))", &[60., 18., 45.]);
    check("grad(f, sensitivity=true)(x, y, 0.5)", "_", &[30.]);
    check("grad(pair)(x, y)", "_", &[65.]);
    check("grad(pair, sensitivity=true)(x, y, (x, y))", "_", &[205.]);
    check("grad(pair, aux=true)(x, y)", "(_, (_,))", &[60., 15.]);
    check("grad(pair, aux=true, value=true)(x, y)", "((_, _), _)", &[90., 15., 60.]);
}

#[test]
fn arguments_are_variables_of_their_own() {
    check("grad(f, all=true)(x, x)", "(_, _)", &[36., 18.]);
    check("grad(fn(a) { a * x })(x)", "_", &[3.]);
    check("grad(f, w)(w, y)", "(_,)", &[20.]);
    check("grad(fn(p) { p[0] * p[1] })((x, y))", "(_, _)", &[5., 3.]);
    check("grad(f)(3, 5)", "_", &[60.]);
}

#[test]
fn variadic_keyword_and_default_parameters() {
    check("grad(flexible, all=true)(x, y)", "(_, _)", &[50., 30.]);
    check("grad(flexible, positions=2)((x, y)..., scale=x)", "_", &[15.]);
    check("grad(f)(y=y, x=x)", "_", &[18.]);
    check("g = fn(all...) { grad(flexible, positions=1)(all...) }; g(x, y)", "_", &[30.]);
}

#[test]
fn gradients_nest() {
    check("grad(grad(f))(x, y)", "_", &[20.]);
    check("grad(grad(f), w)(x, y)", "(_,)", &[30.]);
    check("grad(fn(a, b) { grad(f, w)(a, b)[0] })(x, y)", "_", &[30.]);
    // The inner variable must not be confused with the outer one.
    check("grad(fn(a) { a * grad(fn(b) { a + b })(a) })(x)", "_", &[1.]);
}

#[test]
fn through_branches_loops_and_recursion() {
    check(
        "grad(fn(a) { if(a > y, fn() { a }, fn() { a * a * w }) }, w, all=true)(x)",
        "((_,), (_,))",
        &[12., 9.],
    );
    let until = "g = fn(a) { while(fn(p) { p < 50 }, fn(p) { (p * a,) }, a)[0] };";
    check(&format!("{until} (grad(g)(x), grad(g)(y))"), "(_, _)", &[108., 75.]);
    check("grad(fn(a) { power(a, a, 2) })(x)", "_", &[27.]);
    check("if(x < y, fn() { grad(f, w)(x, y) }, fn() { (x,) })", "(_,)", &[45.]);
    check("grad(grad(fn(a) { if(a < y, fn() { a * a * a }, fn() { a }) }))(x)", "_", &[18.]);
    let cube = "g = fn(a) { scan(fn(p) { (p * a,) }, a, carried=1, length=2)[0] };";
    check(&format!("{cube} grad(grad(g))(x)"), "_", &[18.]);
}

#[test]
fn a_function_under_grad_has_its_effects_once() {
    check("(grad(counted, w)(x)[0], grad(counted)(x), calls)", "(_, _, _)", &[3., 4., 2.]);
    check("g = grad(f, w)(x, y); assign(w, w - g[0]); (g[0], grad(f)(x, y))", "(_, _)", &[45., -1290.]);
}

#[test]
fn a_custom_gradient_replaces_the_true_one() {
    check("grad(fn(a) { custom_gradient(a * a, fn(dy) { (dy * w * y,) }, a) })(x)", "_", &[10.]);
}

#[test]
fn from_rust() {
    let (b, ty) = (Builder::default(), Type::tensor(DType::F64, [0; 0]));
    b.main(&[("x", ty.clone()), ("y", ty.clone())], |inputs| {
        let cube = b.lambda("cube", &[ty], |a| a[0] * a[0] * a[0] * inputs[1]);
        cube.grad(ops::Grad { value: true, ..Default::default() }, &[]).call(&inputs[..1])
    });
    let arguments = [3, 5].map(|value| ExactValue::from(&Tensor::scalar(DType::F64, value)));
    assert_eq!(evaluate(b.finish().unwrap(), &arguments), ("(f64, f64)".into(), vec![135., 135.]));
}
