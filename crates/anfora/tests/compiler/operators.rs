//! Every operator's first and second derivatives, and its compiled form.

use std::collections::HashSet;
use std::sync::Arc;

use anfora_ir::eval::{Evaluator, ExactValue};
use anfora_ir::{Builder, DType, Module, Op, Scalar, text};

use crate::support::{Planned, Random, check_compiled, expected, options, values};

/// Operators that hold no arithmetic of their own: effects, sizes from data, and the ways to ask for a gradient.
const TESTED_ELSEWHERE: &[&str] = &[
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "assign",
    "backprop",
    "call",
    "custom_gradient",
    "depend",
    "grad",
    "keyword",
    "length",
    "load",
    "signature",
    "spread",
    "state",
    "stop_gradient",
    "unpack_graph",
    "update_state",
    "watch",
    "with_keywords",
];

const SOURCE: &str = include_str!("operators.anf");

pub fn cases() -> Vec<(String, Module)> {
    cases_in(SOURCE)
}

fn cases_in(source: &str) -> Vec<(String, Module)> {
    let mut module = text::parse("operators.anf", source).unwrap();
    let graphs: Vec<_> = module.graphs().filter(|&graph| module[graph].name != "closure").collect();
    let case = |graph| {
        module.entry = graph;
        (module[graph].name.clone(), module.compact())
    };
    graphs.into_iter().map(case).collect()
}

/// A module that gives a weighted sum of the float results of `module`, and then the gradient of that
/// by each float parameter.
pub fn with_gradients(module: &Module, sum_type: DType) -> Module {
    try_gradients(module, sum_type).unwrap()
}

pub fn try_gradients(module: &Module, sum_type: DType) -> Option<Module> {
    let b = Builder::new(module.clone());
    let parameters: Vec<_> = module.parameters(module.entry).map(|(name, ty)| (name, ty.clone())).collect();
    let mut random = Random(module.node_count() as u64);
    b.main(&parameters, |inputs| {
        let results =
            b.inline(b.function(module.entry), inputs).leaves().into_iter().filter(|y| y.dtype().is_float());
        let terms =
            results.map(|y| (y * b.constant(random.tensor(&y.tensor_type()))).sum_all().cast(sum_type));
        let total =
            terms.reduce(|total, term| total + term).unwrap_or_else(|| b.fail("no result is a float"));
        let floats: Vec<_> = inputs.iter().copied().filter(|x| x.dtype().is_float()).collect();
        let gradients = b.gradients(total, total.full_like(1), &floats).into_iter().zip(&floats);
        b.tuple(
            &[total]
                .into_iter()
                .chain(gradients.map(|(dx, x)| dx.unwrap_or(x.zeros_like())))
                .collect::<Vec<_>>(),
        )
    });
    Some(b.finish().ok()?.compact())
}

/// Checks each gradient of [`with_gradients`] along a random direction.
fn check_finite_differences(case: &Module, order: usize, random: &mut Random) -> Result<(), String> {
    // Central differences of a quadratic are exact at any step, and a long one hides a cast's rounding.
    let step = if case[case.entry].name.starts_with("quadratic") { 0.5 } else { 1e-6 };
    let module = &(0..order).fold(case.clone(), |module, _| with_gradients(&module, DType::F64));
    let inputs = &values(&random.inputs(module))[..];
    let run = |inputs: &[ExactValue]| Evaluator::new(module).run(inputs).unwrap();
    let result = run(inputs);
    let floats = (0..inputs.len()).filter(|&at| inputs[at].as_array().unwrap().dtype.is_float());
    for (at, gradient) in floats.zip(&result.arrays()[1..]) {
        let direction: Vec<_> = random.tensor(&gradient.ty()).scalars().map(Scalar::as_f64).collect();
        let moved = |step: f64| {
            let (mut inputs, mut x) = (inputs.to_vec(), inputs[at].as_array().unwrap().clone());
            x.elements =
                Arc::new(x.to_f64().iter().zip(&direction).map(|(x, d)| (x + step * d).into()).collect());
            inputs[at] = ExactValue::Array(x);
            run(&inputs).arrays()[0].to_f64()[0]
        };
        let expected = (moved(step) - moved(-step)) / (2.0 * step);
        let got: f64 = gradient.to_f64().iter().zip(&direction).map(|(g, d)| g * d).sum();
        if (got - expected).abs() > 1e-6 * expected.abs().max(1.0) || got.is_nan() {
            return Err(format!("by parameter {at}: got {got}, finite differences give {expected}"));
        }
    }
    Ok(())
}

fn check_all(check: impl Fn(&Module, &mut Random) -> Result<(), String>) {
    let failures = cases()
        .into_iter()
        .filter_map(|(name, module)| Some(format!("{name}: {}", check(&module, &mut Random(1)).err()?)));
    assert_eq!(failures.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_operator_has_a_case() {
    let mut used: HashSet<_> = TESTED_ELSEWHERE.iter().copied().collect();
    for (_, module) in cases() {
        used.extend(module.graphs().flat_map(|graph| module.body(graph)).map(|node| module[node].op.name()));
    }
    assert_eq!(Op::names().into_iter().filter(|name| !used.contains(name)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn first_derivatives_match_finite_differences() {
    check_all(|module, random| check_finite_differences(module, 1, random));
}

#[test]
fn second_derivatives_match_finite_differences() {
    check_all(|module, random| check_finite_differences(module, 2, random));
}

#[test]
fn compiled_values_and_gradients_match_the_reference() {
    check_all(|module, random| {
        let inputs = random.inputs(module);
        check_compiled(module, &inputs, &options(&[]))?;
        // The weighted sum is left out: it is an f64, but only as accurate as its f32 terms.
        let b = Builder::new(with_gradients(module, DType::F64));
        let (entry, parameters) =
            (b.module().entry, module.parameters(module.entry).map(|(name, ty)| (name, ty.clone())));
        b.main(&parameters.collect::<Vec<_>>(), |inputs| {
            b.tuple(&b.inline(b.function(entry), inputs).items()[1..])
        });
        let gradients = b.finish().unwrap();
        [&[][..], &["jit"], &["fusion"]]
            .iter()
            .try_for_each(|disable| check_compiled(&gradients, &inputs, &options(disable)))
    });
}

/// The error may be a few times what rounding each operator's result does to the reference.
#[test]
fn every_operator_and_gradient_takes_half_floats() {
    let mut failures = Vec::new();
    for (dtype, epsilon) in [(DType::BF16, 2f64.powi(-8)), (DType::F16, 2f64.powi(-11))] {
        for (name, module) in cases_in(&SOURCE.replace("f32", dtype.name())) {
            let module = with_gradients(&module, DType::F32);
            let inputs = Random(1).inputs(&module);
            let [exact, rounded] =
                [false, true].map(|rounds| expected(&module, &inputs, rounds).unwrap().remove(0));
            let planned = Planned::new(&module, &inputs, &options(&[]).compiler().unwrap()).unwrap();
            // The first output is a sum whose terms may cancel.
            for (at, found) in planned.outputs[0].iter().enumerate().skip(1) {
                let (exact, found) = (exact[at].to_f64(), found.scalars().map(Scalar::as_f64).collect());
                let distance =
                    |x: Vec<f64>| x.iter().zip(&exact).map(|(x, y)| (x - y).powi(2)).sum::<f64>().sqrt();
                let allowed =
                    3.0 * distance(rounded[at].to_f64()) + 2.0 * epsilon * distance(vec![0.0; exact.len()]);
                let error = distance(found);
                if error > allowed || error.is_nan() {
                    failures.push(format!("{name} in {dtype}, output {at}: {error} over {allowed}"));
                }
            }
        }
    }
    assert_eq!(failures, [""; 0]);
}

#[test]
fn text_round_trips() {
    check_all(|module, random| {
        let module = with_gradients(module, DType::F64);
        let (printed, inputs) = (module.to_string(), values(&random.inputs(&module)));
        let parsed = text::parse("printed", &printed).map_err(|error| format!("{error}\n{printed}"))?;
        assert_eq!(Evaluator::new(&parsed).run(&inputs), Evaluator::new(&module).run(&inputs));
        let reprinted = parsed.to_string();
        assert_eq!(text::parse("reprinted", &reprinted).unwrap().to_string(), reprinted);
        Ok(())
    });
}

/// If the scaled logits were rounded for their maximum but not where it is subtracted, `exp` would overflow.
#[test]
fn a_value_is_the_same_for_all_its_users() {
    let module = text::parse("case", "fn main(x: f32[3]) { softmax(x * 0.3) }").unwrap();
    check_compiled(&module, &[anfora::Tensor::new(&[3], &[3e10f32, 1e10, -2e10]).unwrap()], &options(&[]))
        .unwrap();
}
