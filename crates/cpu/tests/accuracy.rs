//! The error bounds of the expanded functions.

use anfora_conformance::ProgramBuilder;
use anfora_core::DType::F32;
use anfora_core::{Tensor, Unary};
use anfora_cpu::Cpu;
use anfora_program::{Device, Role, Step, Storage};

use crate::conformance::executors;

/// In units in the last place.
const BOUNDS: [(Unary, f64); 6] = [
    (Unary::Exp, 1.5),
    (Unary::Expm1, 2.0),
    (Unary::Log, 1.5),
    (Unary::Log1p, 2.0),
    (Unary::Tanh, 3.0),
    (Unary::Erf, 6.5),
];

const BATCH: usize = 1 << 16;

/// Applies a function to a batch on each executor, all of which must give the same bits.
fn evaluator(function: Unary) -> impl FnMut(&[f32]) -> Vec<f32> {
    let mut builder = ProgramBuilder::default();
    let kernel = builder
        .kernel(&[BATCH], 0, |k| k.floats().unary(function).write(&k.view(Role::Output, F32, &[1]), None));
    let mut case = builder.finish("", 0.0, vec![Step::Kernel(kernel)]);
    let mut loaded: Vec<_> = executors()
        .into_iter()
        .map(|options| Cpu::new(options).load(case.program.clone()).unwrap())
        .collect();
    move |inputs| {
        case.arguments[0] =
            Tensor::from_fn(F32, &[BATCH], |at| f64::from(inputs[at % inputs.len()]).into()).unwrap();
        let results = loaded.iter_mut().map(|executable| {
            let mut arguments = case
                .arguments
                .iter_mut()
                .zip([Role::Input, Role::Output])
                .map(|(tensor, role)| tensor.argument(role));
            executable.run(&mut arguments).unwrap();
            case.arguments[1].as_slice::<f32>().unwrap()[..inputs.len()].to_vec()
        });
        let agree = |a: Vec<f32>, b: Vec<f32>| {
            assert!(
                a.iter().zip(b).all(|(a, b)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()),
                "{function:?}"
            );
            a
        };
        results.reduce(agree).unwrap()
    }
}

fn exact(function: Unary, x: f32) -> f64 {
    function.apply(F32, f64::from(x).into()).as_f64()
}

/// `ANFORA_FLOAT_STEP=1` tries every float.
#[test]
fn errors_stay_within_their_bounds() {
    let step = std::env::var("ANFORA_FLOAT_STEP").map_or(2003, |step| step.parse().expect("a step"));
    for (function, bound) in BOUNDS {
        let (mut evaluate, mut worst) = (evaluator(function), (0.0, 0.0));
        let mut floats =
            (0..=u32::MAX).step_by(step).map(f32::from_bits).filter(|x| x.is_finite()).peekable();
        while floats.peek().is_some() {
            let inputs: Vec<_> = floats.by_ref().take(BATCH).collect();
            for (&x, found) in inputs.iter().zip(evaluate(&inputs)) {
                let expected = exact(function, x);
                let rounded = expected as f32;
                if found == rounded || found.is_nan() && rounded.is_nan() {
                    continue;
                }
                let unit = f64::from(rounded.abs().next_up() - rounded.abs());
                let error = (f64::from(found) - expected).abs() / unit;
                assert!(error.is_finite(), "{function:?}({x:e}) is {found:e}, not {expected:e}");
                worst = if error > worst.0 { (error, x) } else { worst };
            }
        }
        println!("{function:?}: {:.2} ulp at {:e}", worst.0, worst.1);
        assert!(worst.0 <= bound, "{function:?} is off by {} ulp at {:e}", worst.0, worst.1);
    }
}

#[test]
fn special_values_are_exact() {
    let inputs = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MIN, -200.0];
    for (function, _) in BOUNDS {
        for (x, found) in inputs.into_iter().zip(evaluator(function)(&inputs)) {
            let expected = exact(function, x) as f32;
            assert!(
                found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(),
                "{function:?}({x}) is {found}"
            );
        }
    }
}
