//! Random programs, compiled with random settings and compared with the reference. `ANFORA_PROGRAMS=N` runs
//! more of them, and `ANFORA_SEED` starts elsewhere.

mod generator;
mod shrink;
mod sizes;
mod snippets;
mod split;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anfora::engine::{Buckets, Compiled, Compiler};
use anfora::{DType, Scalar, Tensor};
use anfora_cpu::{Bf16Unit, Cpu, Vectors};
use anfora_ir::Module;
use anfora_passes::Pipeline;
use anfora_rewrite::Accuracy;

use crate::support::{Planned, Random, check_outputs, compare, expected, in_tiny_blocks, options};

const FULL_FLOATS: &[DType] = &[DType::F32, DType::F32, DType::F64];

enum Verdict {
    Agrees,
    /// Rounding alone moves the reference's own results this far.
    IllConditioned,
    Wrong(String),
}

fn settings(random: &mut Random, unit: Option<Bf16Unit>, is_special: bool) -> Compiler {
    let mut off =
        random.pick(&[&[][..], &[], &[], &["jit"], &["fusion"], &["epilogues"], &["in_place"]]).to_vec();
    let passes = anfora_passes::passes().iter();
    if random.below(3) == 0 {
        off.extend(
            passes.clone().filter(|pass| pass.is_optional && random.below(4) == 0).map(|pass| pass.name),
        );
    }
    let inexact = passes.flat_map(|pass| pass.rules()).filter(|rule| rule.accuracy() != Accuracy::Exact);
    off.extend(inexact.filter(|_| is_special).map(|rule| rule.name()));
    off.extend(["skip_masked_blocks", "one_pass_batch_norm"].into_iter().filter(|_| is_special));
    let options = options(&off);
    #[cfg(feature = "emulator")]
    if std::env::var_os("ANFORA_EMULATE").is_some() {
        let mut options = options;
        options.device = anfora::Device::Emulated;
        let compiler = options.compiler().unwrap();
        return if random.below(2) == 0 { in_tiny_blocks(compiler) } else { compiler };
    }
    if random.below(5) == 0 {
        return crate::claims::omnivore(&options);
    }
    let vectors = random.pick(&[Vectors::Portable, Vectors::Avx2, Vectors::Avx2, Vectors::Avx512]);
    let (threads, jit) = (Some(1 + random.below(3)), !off.contains(&"jit"));
    let cpu = Cpu::new(anfora_cpu::Options { threads, jit, vectors });
    let cpu = unit.and_then(|unit| cpu.clone().with_bf16_unit(unit)).unwrap_or(cpu);
    let mut compiler = options.compiler_on(Arc::new(cpu)).unwrap();
    // Verifying the module after each pass would take most of the time.
    compiler.passes.verify = random.below(8) == 0;
    compiler.buckets = random.pick(&[Buckets::Never, Buckets::Always]);
    if random.below(2) == 0 { in_tiny_blocks(compiler) } else { compiler }
}

/// Whether the reference, rounding as the types do, strays by a quarter of the tolerance on these inputs or
/// on their nearest neighbours.
fn is_ill_conditioned(module: &Module, inputs: &[Tensor]) -> bool {
    let (Ok(exact), mut random) = (expected(module, inputs, false), Random(0)) else { return false };
    (0..6).any(|attempt| {
        let nudge = |x: &Tensor| {
            let unit = match x.dtype() {
                DType::F64 => f64::EPSILON,
                DType::F16 => 0.5_f64.powi(10),
                DType::BF16 => 0.5_f64.powi(7),
                _ => f32::EPSILON.into(),
            };
            let element = |at| match x.get(at) {
                Scalar::Float(value) if attempt > 0 => {
                    Scalar::Float(value * (1.0 + unit * random.pick(&[-1.0, 1.0])))
                }
                same => same,
            };
            Tensor::from_fn(x.dtype(), x.shape(), element).unwrap()
        };
        let rounded =
            expected(module, &inputs.iter().map(nudge).collect::<Vec<_>>(), true).unwrap_or_default();
        let mut pairs = rounded.iter().flatten().zip(exact.iter().flatten());
        pairs.any(|(rounded, exact)| compare(&rounded.to_tensor().unwrap(), exact, 0.25).is_err())
    })
}

/// The program must be right, and give the same bits in less memory if it can run there at all.
fn judge_run(compiled: &mut Compiled, module: &Module, inputs: &[Tensor], compiler: &Compiler) -> Verdict {
    let planned = Planned::bound(compiled, module, inputs, compiler);
    let free = match planned.and_then(|planned| check_outputs(planned, module, inputs)) {
        Ok(free) => free,
        Err(why) if why.starts_with("run ") && is_ill_conditioned(module, inputs) => {
            return Verdict::IllConditioned;
        }
        Err(why) => return Verdict::Wrong(why),
    };
    let mut tight = compiler.clone();
    tight.passes.verify = false;
    tight.plan.memory_budget = Some(free.program.arena_bytes.saturating_sub(1));
    match Planned::new(module, inputs, &tight) {
        // A shape that does not fit the budget when padded gets a program of its own.
        Ok(tight) if tight.outputs != free.outputs && tight.is_padded == free.is_padded => {
            Verdict::Wrong("recomputation changed the result".into())
        }
        Err(why) if !why.contains("memory budget") => Verdict::Wrong(why),
        _ => Verdict::Agrees,
    }
}

/// Compiles the module once, and gives the first run that does not agree.
fn judge(module: &Module, runs: &[Vec<Tensor>], compiler: &Compiler) -> (usize, Verdict) {
    let mut at = 0;
    let attempt = || {
        let mut compiled = match Compiled::new(module.clone(), compiler) {
            Ok(compiled) => compiled,
            Err(why) => return Verdict::Wrong(why.to_string()),
        };
        let mut verdicts = runs.iter().enumerate().map(|(run, inputs)| {
            at = run;
            judge_run(&mut compiled, module, inputs, compiler)
        });
        verdicts.find(|verdict| !matches!(verdict, Verdict::Agrees)).unwrap_or(Verdict::Agrees)
    };
    let verdict =
        catch_unwind(AssertUnwindSafe(attempt)).unwrap_or_else(|_| Verdict::Wrong("a panic".into()));
    (at, verdict)
}

#[test]
fn random_programs_match_the_reference() {
    check_programs(FULL_FLOATS, &[None], 1000, 50);
}

#[test]
fn random_programs_of_half_floats_match_the_reference() {
    let units = [None, Some(Bf16Unit::ModelOfAvx512), Some(Bf16Unit::ModelOfAmx)];
    check_programs(&[DType::BF16, DType::BF16, DType::F16], &units, 400, 8);
}

/// At most one program in `odds` may be too ill-conditioned to judge.
fn check_programs(dtypes: &[DType], units: &[Option<Bf16Unit>], count: u64, odds: u64) {
    let setting =
        |name: &str, default: u64| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (first, count) = (setting("ANFORA_SEED", 0), setting("ANFORA_PROGRAMS", count));
    let (mut faults, mut undecided) = (0, 0);
    for seed in first..first + count {
        let mut random = Random(seed);
        let is_special = random.below(6) == 0;
        let (module, mut runs) = generator::program(&mut random, dtypes, is_special);
        let compiler = settings(&mut random, units[seed as usize % units.len()], is_special);
        match judge(&module, &runs, &compiler) {
            (_, Verdict::Agrees) => {}
            (_, Verdict::IllConditioned) => undecided += 1,
            (run, Verdict::Wrong(why)) => {
                faults += 1;
                let inputs = runs.swap_remove(run);
                println!(
                    "// seed {seed}, inputs {:?}: {why}",
                    inputs.iter().map(Tensor::shape).collect::<Vec<_>>()
                );
                if faults <= 5 {
                    let fails = |module: &Module, inputs: &[Tensor]| {
                        expected(module, inputs, false).is_ok()
                            && matches!(judge(module, &[inputs.to_vec()], &compiler).1, Verdict::Wrong(_))
                    };
                    println!(
                        "// off: {:?}\n{}",
                        compiler.passes.disabled,
                        shrink::shrink(module, inputs, fails).0
                    );
                }
            }
        }
    }
    println!("{count} programs: {faults} wrong, {undecided} too ill-conditioned to judge");
    assert!(faults == 0 && undecided <= 2 + count / odds);
}

#[test]
fn random_programs_fire_every_rule() {
    let rules = anfora_passes::passes().iter().flat_map(|pass| pass.rules());
    let mut unfired: BTreeSet<_> = rules.map(|rule| rule.name()).collect();
    let (pipeline, options) = (
        Pipeline::stages("specialise", "expand").unwrap(),
        anfora_passes::Options { verify: false, ..Default::default() },
    );
    // The reference gives `grad` no meaning of its own, so the passes' tests judge this rule.
    unfired.remove("grad_partial_transform");
    for seed in 0..40_000 {
        let mut note =
            |step: anfora_passes::PassRun<'_>| step.trace.counts().for_each(|it| _ = unfired.remove(it.0));
        pipeline
            .observe(generator::program(&mut Random(seed), FULL_FLOATS, false).0, &options, &mut note)
            .unwrap();
        if unfired.is_empty() {
            return;
        }
    }
    panic!("no program fired {unfired:?}");
}

#[test]
fn a_failure_shrinks_to_its_cause() {
    let source = "fn main(x: f32[3], y: f32[3]) { h = exp(sin(x) * y); (cos(erf(h) + x), h - y) }";
    let module = anfora_ir::text::parse("case", source).unwrap();
    let inputs = Random(0).inputs(&module);
    let (small, inputs) = shrink::shrink(module, inputs, |module, _| module.to_string().contains("erf"));
    let text = small.to_string();
    assert!(
        text.contains("erf") && !["exp", "sin", "cos", "sub"].iter().any(|op| text.contains(op)),
        "{text}"
    );
    assert!(expected(&small, &inputs, false).is_ok());
}
