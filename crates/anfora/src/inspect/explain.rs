//! Gathers what the report shows. The page draws it, and only ever sets it as text.

use std::collections::BTreeSet;
use std::time::Duration;

use anfora_ir::Module;
use anfora_plan::Plan;
use anfora_program::{BufferId, Destination, Inst, Kernel, Place, Program, Role, Step, View};
use serde_json::{Value, json};

use super::{Phase, Subject, Variant};
use crate::engine::{Argument, Compiled};
use crate::{Error, Tensor};

/// Each kernel's time is the least of this many runs.
const RUNS: usize = 5;

/// Longer lines of IR, which only constants make, are cut.
const MAX_LINE: usize = 240;

impl Subject {
    pub(crate) fn explain(self, batch: &[Tensor]) -> Result<String, Error> {
        let inputs = self.inputs(batch, 0)?;
        let (mut texts, mut passes) = (vec![text(&self.model.definition.module)], Vec::new());
        let mut last_phase = None;
        let mut observer = |phase: Phase, step: anfora_passes::Step<'_>| {
            // What is added between phases, such as the gradients, shows in the first pass of the next.
            let (before, after) = (texts.len() - 1, text(step.module));
            texts.extend((after != texts[before]).then_some(after));
            let heading = match phase {
                _ if last_phase.replace(phase) == Some(phase) => None,
                Phase::Objective => Some("With the loss attached"),
                Phase::Step if self.training.is_some() => Some("With the gradients and the optimizer added"),
                Phase::Model | Phase::Step => Some("The model"),
                Phase::Bound => Some("With the sizes bound"),
            };
            passes.push(json!({
                "heading": heading, "name": step.pass.name, "stage": step.pass.stage, "summary": step.pass.summary,
                "seconds": step.time.as_secs_f64(), "firings": step.trace.counts().collect::<Vec<_>>(),
                "before": before, "after": texts.len() - 1,
            }));
        };
        let step = self.build(Variant::Whole, &mut observer)?;
        let mut compiled = Compiled::new(step.clone(), self.target())?;
        let times = self.measure(&mut compiled, &inputs)?;
        self.replay(step, &inputs, &mut observer)?;

        let plan = compiled.bind(inputs.iter().map(|input| (input.dtype(), input.shape())))?.plan();
        let bytes_of = |roles: [Role; 2]| {
            let arguments = plan.program.arguments().filter(|(_, role)| roles.contains(role));
            arguments.map(|(buffer, _)| plan.program.buffer(buffer).bytes()).sum::<usize>()
        };
        let what = match &self.training {
            Some((loss, ..)) => format!("Training step, loss {loss}"),
            None => "One call of the model".into(),
        };
        let shapes: Vec<_> = batch.iter().map(|input| anfora_ir::TensorType::of(input).to_string()).collect();
        let report = json!({
            "title": format!("{what}, on {}", shapes.join(", ")), "runs": RUNS, "texts": texts, "passes": passes,
            "kernels": kernels(plan, &times), "arena": plan.program.arena_bytes,
            "weights": bytes_of([Role::State, Role::Frozen]), "batch": bytes_of([Role::Input, Role::Output]),
        });
        // With no `<` in it, nothing in the data can end its script element.
        let data = report.to_string().replace('<', "\\u003c");
        let page = include_str!("report.html").replace("/*STYLE*/", include_str!("report.css"));
        Ok(page.replace("/*SCRIPT*/", include_str!("report.js")).replacen("/*DATA*/", &data, 1))
    }

    /// Every run starts from the same weights.
    fn measure(&self, compiled: &mut Compiled, inputs: &[Tensor]) -> Result<Vec<Duration>, Error> {
        let mut least: Vec<Duration> = Vec::new();
        for _ in 0..RUNS {
            let mut weights = self.store(compiled.module())?;
            let program = compiled.bind(inputs.iter().map(|input| (input.dtype(), input.shape())))?;
            let (mut outputs, roles) = (program.new_outputs()?, program.weight_roles().to_vec());
            let reads = inputs.iter().map(|input| Argument::Read(input.bytes()));
            let writes = outputs.iter_mut().map(|output| Argument::Write(output.bytes_mut()));
            let state = weights.iter_mut().zip(roles).map(|(weight, role)| weight.argument(role));
            // A weight is copied when it is first lent for writing, which must not count as a kernel's time.
            let arguments: Vec<_> = reads.chain(writes).chain(state).collect();
            let times = program.profile(&mut arguments.into_iter())?;
            least.resize(times.len(), Duration::MAX);
            least.iter_mut().zip(times).for_each(|(least, time)| *least = time.min(*least));
        }
        Ok(least)
    }
}

fn text(module: &Module) -> String {
    let whole = module.outline().to_string();
    let cut = |line: &str| match line.char_indices().nth(MAX_LINE) {
        Some((end, _)) => format!("{} ...", &line[..end]),
        None => line.into(),
    };
    whole.lines().map(cut).collect::<Vec<_>>().join("\n")
}

fn kernels(plan: &Plan, times: &[Duration]) -> Vec<Value> {
    let program = &plan.program;
    let touched: Vec<_> = program.steps.iter().map(buffers).collect();
    let (mut writers, mut last_use) =
        (vec![Vec::new(); program.buffers.len()], vec![0; program.buffers.len()]);
    for (at, [reads, writes]) in touched.iter().enumerate() {
        reads.iter().chain(writes).for_each(|buffer| last_use[buffer.index()] = at);
    }
    let (mut live, mut kernels) = (BTreeSet::new(), Vec::new());
    for (at, (step, [reads, writes])) in program.steps.iter().zip(&touched).enumerate() {
        let after: BTreeSet<usize> =
            reads.iter().flat_map(|buffer| writers[buffer.index()].clone()).collect();
        writes.iter().for_each(|buffer| writers[buffer.index()].push(at));
        live.retain(|buffer: &BufferId| last_use[buffer.index()] >= at);
        live.extend(writes.iter().filter(|&&buffer| matches!(program.buffer(buffer).place, Place::Arena(_))));
        let mut origins: Vec<_> =
            plan.origins.get(at).into_iter().flatten().map(ToString::to_string).collect();
        let mut seen = BTreeSet::from([String::new()]);
        origins.retain(|origin| seen.insert(origin.clone()));
        let listing = Program { steps: vec![step.clone()], ..Program::default() }.to_string();
        let (flops, bytes) = work(program, step);
        kernels.push(json!({
            "summary": step.summary(), "code": listing.split_once('\n').map(|(_, steps)| steps), "origins": origins,
            "seconds": times.get(at).map(Duration::as_secs_f64), "flops": flops, "bytes": bytes, "after": after,
            "live": live.iter().map(|&buffer| program.buffer(buffer).bytes()).sum::<usize>(),
        }));
    }
    kernels
}

/// The buffers that a step reads, and those that it writes, nested steps included.
fn buffers(step: &Step) -> [BTreeSet<BufferId>; 2] {
    let mut touched = [step.reads(), step.writes()]
        .map(|views| views.iter().map(|view| view.buffer).collect::<BTreeSet<_>>());
    for inner in step.blocks().into_iter().flatten() {
        touched.iter_mut().zip(buffers(inner)).for_each(|(all, more)| all.extend(more));
    }
    if let Step::Repeat { cursors, .. } = step {
        for (all, cursor) in cursors.iter().flat_map(|cursor| [(0, cursor), (1, cursor)]) {
            if touched[all].remove(&cursor.buffer) {
                touched[all].insert(cursor.base);
            }
        }
    }
    touched
}

/// Arithmetic operations, and bytes read or written once each. A branch or a `while` counts once.
fn work(program: &Program, step: &Step) -> (f64, f64) {
    let bytes = |view: &View, extents: &[usize]| {
        let moving = extents.iter().zip(&view.strides).filter(|(_, stride)| **stride != 0);
        let buffer = program.buffer(view.buffer);
        moving.map(|(&extent, _)| extent as f64).product::<f64>().min(buffer.len as f64)
            * buffer.dtype.size() as f64
    };
    let of_kernel = |kernel: &Kernel| {
        let points: f64 = kernel.extents.iter().map(|&extent| extent as f64).product();
        let is_arithmetic =
            |inst: &&Inst| matches!(inst, Inst::Unary(..) | Inst::Binary(..) | Inst::ReduceRow(..));
        let traffic = kernel.reads().chain(kernel.writes()).map(|view| bytes(view, &kernel.extents));
        (points * kernel.body.iter().filter(is_arithmetic).count() as f64, traffic.sum::<f64>())
    };
    match step {
        Step::Kernel(kernel) => of_kernel(kernel),
        Step::Product(product) => {
            let with = |matrix: [usize; 2]| [&product.batch[..], &matrix].concat();
            let (m, n, k) = (product.m, product.n, product.k);
            let (flops, written) = match &product.destination {
                Destination::Store(view) => (0.0, bytes(view, &with([m, n]))),
                Destination::Epilogue(kernel) => of_kernel(kernel),
            };
            let terms = with([m, n]).iter().product::<usize>() as f64 * k as f64;
            (
                flops + 2.0 * terms,
                written + bytes(&product.a, &with([m, k])) + bytes(&product.b, &with([k, n])),
            )
        }
        _ => {
            let rounds = if let Step::Repeat { count, .. } = step { *count as f64 } else { 1.0 };
            let own = step
                .reads()
                .into_iter()
                .chain(step.writes())
                .map(|view| program.buffer(view.buffer).bytes() as f64);
            let inner = step.blocks().into_iter().flatten().map(|inner| work(program, inner));
            inner.fold((0.0, own.sum()), |total, part| (total.0 + rounds * part.0, total.1 + rounds * part.1))
        }
    }
}
