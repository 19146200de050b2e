//! Whole training steps as the planner makes them.

use anfora_conformance::Case;
use anfora_core::{Scalar, Tensor};
use anfora_ir::{Module, text};
use anfora_program::{Claim, Program, Target};

pub fn cases() -> Vec<Case> {
    let names = ["transformer", "convolution", "lstm", "slope_in_the_loss"];
    names
        .into_iter()
        .zip([4096, 0, usize::MAX, 0])
        .map(|(name, resting_bytes)| case(name, resting_bytes, |_| {}))
        .collect()
}

pub fn padded() -> Case {
    case("padded", 0, |target| {
        for claim in &mut target.claims {
            if let Claim::LiveRows { min_work, .. } = claim {
                *min_work = 1;
            }
        }
    })
}

/// A tiny cache makes a loop of it, as a huge length would.
pub fn unclaimed_attention() -> Case {
    case("unclaimed_attention", 0, |target| target.caches.private = 8)
}

/// Its tensor cores take `F16` alone.
pub fn on_turing() -> Vec<Case> {
    let turing = |target: &mut Target| *target = crate::lower::Limits::of_capability(75, false).target();
    ["in_f16", "transformer"].map(|name| case(name, 0, turing)).into()
}

pub fn program(module: Module, target: Target, resting_bytes: usize) -> Program {
    let options = anfora_plan::Options { resting_bytes, ..anfora_plan::Options::of(&target) };
    let passes = anfora_passes::Options { target, ..Default::default() };
    let legal = anfora_passes::simplify(anfora_passes::optimize(module, &passes).unwrap(), &passes).unwrap();
    anfora_plan::plan(&legal, &passes.target, options).unwrap().program
}

fn case(name: &str, resting_bytes: usize, change: impl FnOnce(&mut Target)) -> Case {
    let mut module = text::parse("planned.anf", include_str!("planned.anf")).unwrap();
    module.entry = module.graphs().find(|&graph| module[graph].name == name).unwrap();
    let mut target = crate::lower::Limits::hopper(false, Default::default()).target();
    change(&mut target);
    let program = program(module.compact(), target, resting_bytes);
    let arguments = program.arguments().map(|(id, _)| {
        let buffer = program.buffer(id);
        let element = |at: usize| match ((at * at + id.index() * 31) as f64 * 0.73).sin() {
            x if buffer.dtype.is_float() => Scalar::Float(x / 2.0),
            x => Scalar::Int((x.abs() * 8.9) as i64),
        };
        Tensor::from_fn(buffer.dtype, &[buffer.len], element).unwrap()
    });
    Case { name: name.into(), arguments: arguments.collect(), program, scale: 2.0 }
}
