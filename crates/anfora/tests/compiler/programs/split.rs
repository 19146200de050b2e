//! A program's two passes, apart, against its gradient in one piece. The reference runs all three.

use anfora::engine::{gradient_module, split_gradient};
use anfora::{DType, Tensor};
use anfora_ir::eval::{Evaluator, ExactArray, ExactValue};
use anfora_ir::{Module, Op, Type};

use super::generator;
use crate::support::{Random, options, values};

fn run(module: &Module, inputs: &[ExactValue]) -> Result<Vec<ExactArray>, anfora_ir::Error> {
    Ok(Evaluator::new(module).run(inputs)?.arrays().into_iter().cloned().collect())
}

fn floats(types: &[Type]) -> Vec<usize> {
    (0..types.len()).filter(|&at| types[at].as_tensor().is_ok_and(|ty| ty.dtype.is_float())).collect()
}

#[test]
fn random_programs_have_the_same_gradient_in_two_passes() {
    let (compiler, mut compared) = (options(&[]).compiler().unwrap(), 0);
    for seed in 0..2000 {
        let mut random = Random(seed);
        let (module, runs) = generator::program(&mut random, &[DType::F32, DType::BF16], false);
        let module = anfora_passes::prepare(module, &compiler.passes).unwrap();
        let writes = module.body(module.entry).iter().any(|&node| matches!(module[node].op, Op::Assign(_)));
        let signature = module.signature(module.entry);
        let (results, variables) = (floats(signature.result.items()), floats(&signature.parameters));
        let Ok(whole) = gradient_module(module.clone(), &results, &variables, &compiler) else { continue };
        if writes || module.has_lengths() {
            continue;
        }
        let split = split_gradient(module, &results, &variables, &compiler).unwrap();
        let inputs = values(&runs[0]);
        let Ok(outputs) = run(&split.forward, &inputs) else { continue };
        let seeds = values(&Vec::from_iter(results.iter().map(|&at| random.tensor(&outputs[at].ty()))));
        let given = |(x, &is_read): (&Tensor, &bool)| match is_read {
            true => x.clone(),
            false => Tensor::zeros(x.dtype(), &[&[0], x.shape()].concat()).unwrap(),
        };
        let given = values(&Vec::from_iter(runs[0].iter().zip(&split.reads_input).map(given)));
        let saved = outputs[split.saved.clone()].iter().cloned().map(ExactValue::Array).collect();
        let found = run(&split.backward, &[given, saved, seeds.clone()].concat()).unwrap();
        for (found, expected) in found.iter().zip(run(&whole, &[inputs, seeds].concat()).unwrap()) {
            assert_eq!(found.ty(), expected.ty(), "seed {seed}");
            for (a, b) in
                found.elements.iter().zip(expected.elements.iter()).map(|(a, b)| (a.as_f64(), b.as_f64()))
            {
                let is_same = a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= 1e-9 * b.abs().max(1.0);
                assert!(is_same, "seed {seed}: {a} and {b}");
            }
        }
        compared += 1;
    }
    assert!(compared >= 500, "{compared}");
}
