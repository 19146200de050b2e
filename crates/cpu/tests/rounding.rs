//! Rounding to `bf16` gives the bits of the `half` crate, whichever shortcuts the code takes.

use anfora_conformance::matmuls::MatmulCase;
use anfora_conformance::{Case, KernelVal, ProgramBuilder};
use anfora_core::DType::{BF16, F32};
use anfora_core::{Binary, Tensor, Unary};
use anfora_cpu::Cpu;
use anfora_program::{Role, Step};
use half::bf16;

use crate::conformance::executors;

/// Ties and their neighbours, above these high halves. Among them are NaNs that a carry would make numbers of.
fn floats(high_halves: impl Iterator<Item = u32>) -> Vec<f32> {
    let around =
        |high: u32| [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| f32::from_bits(high << 16 | low));
    high_halves.flat_map(around).collect()
}

fn rounded(x: f32) -> f32 {
    bf16::from_f32(x).to_f32()
}

/// The last argument must hold `expected`.
fn check(case: &Case, expected: &[f32]) {
    for options in executors() {
        let found = case.run(&Cpu::new(options)).unwrap().arguments.pop().unwrap();
        for (at, (found, &expected)) in found.scalars().zip(expected).enumerate() {
            let (found, expected) = (found.as_f64() as f32, rounded(expected));
            let is_equal = found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan();
            assert!(
                is_equal,
                "{}, {:?}: element {at} is {found}, not {expected}",
                case.name, options.vectors
            );
        }
    }
}

#[test]
fn in_kernels() {
    fn round(x: KernelVal) -> KernelVal {
        x.cast(BF16).cast(F32)
    }
    fn relu(x: f32) -> f32 {
        if x < 1.0 { 1.0 } else { x }
    }
    type Chain = (&'static str, fn(KernelVal) -> KernelVal, fn(f32) -> f32);
    let chains: [Chain; 7] = [
        ("cast", |x| x, |x| x),
        ("product", |x| round(x) * 1.7, |x| rounded(x) * 1.7),
        ("product with a float", |x| round(x.like(1.5)) * x, |x| 1.5 * x),
        ("maximum", |x| round(x).binary(Binary::Max, x.like(1.0)), |x| relu(rounded(x))),
        ("maximum of floats", |x| x.binary(Binary::Max, x.like(1.0)), relu),
        ("sign", |x| round(round(x).unary(Unary::Abs)).unary(Unary::Neg), |x| -rounded(x).abs()),
        (
            "select",
            |x| x.binary(Binary::Lt, x.like(0.0)).select(round(x), x),
            |x| if x < 0.0 { rounded(x) } else { x },
        ),
    ];
    let inputs = floats(0..1 << 16);
    for (name, chain, exact) in chains {
        let mut builder = ProgramBuilder::default();
        let kernel = builder.kernel(&[inputs.len()], 0, |k| {
            chain(k.floats()).cast(BF16).write(&k.view(Role::Output, BF16, &[1]), None)
        });
        let mut case = builder.finish(name, 0.0, vec![Step::Kernel(kernel)]);
        case.arguments[0] = Tensor::new(&[inputs.len()], &inputs).unwrap();
        check(&case, &inputs.iter().map(|&x| exact(x)).collect::<Vec<_>>());
    }
}

#[test]
fn in_a_matmuls_tiles() {
    const COLUMNS: usize = 80;
    let inputs = floats([0x0001, 0x007f, 0x3f80, 0x3f81, 0x7f7f, 0x7f80, 0x7fff, 0xbfff, 0xffff].into_iter());
    let shape = MatmulCase::new(F32, &[], [inputs.len(), COLUMNS, 2], [false; 3]);
    let mut case = shape.with_epilogue("rounded", |_, sums| sums.cast(BF16).output());
    let rows: Vec<_> = inputs.iter().flat_map(|&x| [x, 0.0]).collect();
    case.arguments[0] = Tensor::new(&[rows.len()], &rows).unwrap();
    case.arguments[1] = Tensor::new(&[2 * COLUMNS], &[1f32; 2 * COLUMNS]).unwrap();
    check(&case, &inputs.iter().flat_map(|&x| [x; COLUMNS]).collect::<Vec<_>>());
}
