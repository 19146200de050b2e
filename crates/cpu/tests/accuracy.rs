//! The error bounds of the expanded functions.

use anfora_conformance::{Case, ProgramBuilder};
use anfora_core::DType::{F32, F64};
use anfora_core::{Binary, Scalar, Tensor, Unary};
use anfora_cpu::Cpu;
use anfora_program::{Device, Role, Step, Storage};

use crate::conformance::executors;

/// In units in the last place.
const BOUNDS: [(Unary, f64); 8] = [
    (Unary::Exp, 1.5),
    (Unary::Expm1, 2.0),
    (Unary::Log, 1.5),
    (Unary::Log1p, 2.0),
    (Unary::Tanh, 3.0),
    (Unary::Erf, 6.5),
    (Unary::Sin, 1.6),
    (Unary::Cos, 1.6),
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
        // The last is beyond the range of the others, but an ordinary angle.
        let inputs = &inputs[..inputs.len() - usize::from(matches!(function, Unary::Sin | Unary::Cos))];
        for (&x, found) in inputs.iter().zip(evaluator(function)(inputs)) {
            let expected = exact(function, x) as f32;
            assert!(
                found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(),
                "{function:?}({x}) is {found}"
            );
        }
    }
}

/// Each pair of operands, with the result and the exact value, on each executor.
fn table(function: Binary, firsts: &[f32], seconds: &[f32]) -> Vec<(f32, f32, f32, f64)> {
    let listed = |values: &[f32]| values.iter().map(|&x| f64::from(x).into()).collect::<Vec<Scalar>>();
    let case = Case::of_kernel("table", 0.0, &[seconds.len(), firsts.len()], 1, |k| {
        k.listed(F32, &listed(firsts), &[0, 1])
            .binary(function, k.listed(F32, &listed(seconds), &[1, 0]))
            .output()
    });
    let on = |options| {
        let results = case.run(&Cpu::new(options)).unwrap().arguments.pop().unwrap();
        let pairs = seconds.iter().flat_map(|&y| firsts.iter().map(move |&x| (x, y)));
        let found = pairs.zip(results.as_slice::<f32>().unwrap());
        let exact = |x: f32, y: f32| function.apply(F64, f64::from(x).into(), f64::from(y).into()).as_f64();
        found.map(|((x, y), &found)| (x, y, found, exact(x, y))).collect::<Vec<_>>()
    };
    executors().into_iter().flat_map(on).collect()
}

#[test]
fn powers_and_angles_stay_within_their_bound() {
    let bases = (0..=u32::MAX).step_by(1_000_003).map(f32::from_bits);
    let bases: Vec<_> = bases.chain((1..4000).map(|at| at as f32 / 1999.0)).collect();
    let exponents: Vec<_> = (-45..=45).map(|at| at as f32 * 0.2).chain([0.5, 1e-3, 70.3]).collect();
    let error = |&(_, _, found, exact): &(f32, f32, f32, f64)| match exact as f32 {
        rounded if found == rounded || found.is_nan() && rounded.is_nan() => 0.0,
        rounded => ((f64::from(found) - exact) / f64::from(rounded.abs().next_up() - rounded.abs())).abs(),
    };
    for function in [Binary::Pow, Binary::Atan2] {
        let worst = table(function, &bases, &exponents)
            .into_iter()
            .max_by(|a, b| error(a).total_cmp(&error(b)))
            .unwrap();
        println!("{function:?}: {:.2} ulp at {worst:?}", error(&worst));
        assert!(error(&worst) <= 3.0, "{function:?} of {worst:?} is off by {} ulp", error(&worst));
    }
}

#[test]
fn angles_of_zeros_and_infinities_are_exact() {
    let values = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    for (y, x, found, exact) in table(Binary::Atan2, &values, &values) {
        let is_right = found.to_bits() == (exact as f32).to_bits() || found.is_nan() && exact.is_nan();
        assert!(is_right, "the angle of ({x}, {y}) is {found}");
    }
}

#[test]
fn special_and_whole_powers_are_exact() {
    let sizes = [0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 10.0, 100.0, f32::INFINITY, f32::NAN];
    let values: Vec<_> = sizes.into_iter().flat_map(|x| [x, -x]).collect();
    for (x, y, found, exact) in table(Binary::Pow, &values, &values) {
        let is_representable = f64::from(exact as f32) == exact;
        let is_right = found.to_bits() == (exact as f32).to_bits();
        assert!(found.is_nan() == exact.is_nan() && (is_right || !is_representable), "{x}^{y} is {found}");
    }
}
