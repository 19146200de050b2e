//! Whole training steps as the planner makes them.

use anfora_conformance::Case;
use anfora_core::{Scalar, Tensor};
use anfora_ir::text;

pub fn cases() -> Vec<Case> {
    let mut module = text::parse("planned.anf", include_str!("planned.anf")).unwrap();
    let names = ["transformer", "convolution", "lstm", "slope_in_the_loss"];
    let case = |(name, resting_bytes): (&str, usize)| {
        module.entry = module.graphs().find(|&graph| module[graph].name == name).unwrap();
        let target = crate::lower::Limits::hopper(false, Default::default()).target();
        let options = anfora_plan::Options { resting_bytes, ..anfora_plan::Options::of(&target) };
        let passes = anfora_passes::Options { target, ..Default::default() };
        let optimised = anfora_passes::optimize(module.compact(), &passes).unwrap();
        let legal = anfora_passes::simplify(optimised, &passes).unwrap();
        let program = anfora_plan::plan(&legal, &passes.target, options).unwrap().program;
        let arguments = program.arguments().map(|(id, _)| {
            let buffer = program.buffer(id);
            let element = |at: usize| match ((at * at + id.index() * 31) as f64 * 0.73).sin() {
                x if buffer.dtype.is_float() => Scalar::Float(x / 2.0),
                x => Scalar::Int((x.abs() * 8.9) as i64),
            };
            Tensor::from_fn(buffer.dtype, &[buffer.len], element).unwrap()
        });
        Case { name: name.into(), arguments: arguments.collect(), program, scale: 2.0 }
    };
    names.into_iter().zip([4096, 0, usize::MAX, 0]).map(case).collect()
}
