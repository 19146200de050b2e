//! Gathers what the report shows. The page draws it, and only ever sets it as text.

use std::collections::BTreeSet;
use std::time::Duration;

use anfora_ir::{Module, TensorType};
use anfora_plan::Plan;
use anfora_program::{BufferId, Footprint, Place, Program, Role, Step, Work};
use serde_json::{Value, json};

use super::{BuildPhase, StepVariant, Subject};
use crate::engine::{Argument, Compiled, Compiler, Storage};
use crate::{Error, Tensor};

/// Each kernel's time is the least of this many runs.
const RUNS: usize = 5;

/// Longer lines of IR, which only constants make, are cut.
const MAX_LINE: usize = 240;

impl Subject {
    pub(crate) fn explain(self, batch: &[Tensor]) -> Result<String, Error> {
        let inputs = self.inputs(batch, 0)?;
        let mut report = Report::new(&self.model.definition.module, self.training.is_some());
        let step = self.build(StepVariant::Whole, &mut |phase, step| report.note(phase, step))?;
        let what = match &self.training {
            Some((objective, ..)) => format!("Training step, loss {}", objective.loss),
            None => ONE_CALL.into(),
        };
        report.page(&title(&what, batch), step, self.compiler(), &inputs, &|module| self.store(module))
    }
}

/// The page for a module whose weights are kept elsewhere. The inputs are any settings, and then the batch.
pub fn explain_module(
    module: &Module,
    is_training: bool,
    compiler: &Compiler,
    inputs: [&[Tensor]; 2],
    weights: &[Tensor],
) -> Result<String, Error> {
    let title = title(if is_training { "Training step" } else { ONE_CALL }, inputs[1]);
    Report::new(module, false).page(&title, module.clone(), compiler, &inputs.concat(), &|_| {
        weights.iter().map(|weight| Ok(compiler.device.store(weight.clone())?)).collect()
    })
}

const ONE_CALL: &str = "One call of the model";

fn title(what: &str, batch: &[Tensor]) -> String {
    let shapes: Vec<_> = batch.iter().map(|input| TensorType::of(input).to_string()).collect();
    format!("{what}, on {}", shapes.join(", "))
}

/// Gives a copy on the device of each weight of a module.
type StoreWeights<'a> = &'a dyn Fn(&Module) -> Result<Vec<Box<dyn Storage>>, Error>;

/// What the passes have done so far.
struct Report {
    trains: bool,
    /// Each state that the module has been in.
    texts: Vec<String>,
    passes: Vec<Value>,
    phase: Option<BuildPhase>,
}

impl Report {
    fn new(module: &Module, trains: bool) -> Self {
        Self { trains, texts: vec![text(module)], passes: Vec::new(), phase: None }
    }

    fn note(&mut self, phase: BuildPhase, step: anfora_passes::PassRun<'_>) {
        // What is added between phases, such as the gradients, shows in the first pass of the next.
        let (before, after) = (self.texts.len() - 1, text(step.module));
        if after != self.texts[before] {
            self.texts.push(after);
        }
        let heading = match phase {
            _ if self.phase.replace(phase) == Some(phase) => None,
            BuildPhase::Objective => Some("With the loss attached"),
            BuildPhase::Step if self.trains => Some("With the gradients and the optimizer added"),
            BuildPhase::Model | BuildPhase::Step => Some("The model"),
            BuildPhase::Bound => Some("With the sizes bound"),
        };
        self.passes.push(json!({
            "heading": heading, "name": step.pass.name, "stage": step.pass.stage, "summary": step.pass.summary,
            "seconds": step.time.as_secs_f64(), "firings": step.trace.counts().collect::<Vec<_>>(),
            "before": before, "after": self.texts.len() - 1,
        }));
    }

    /// Compiles and times `step`, which has not been optimised yet.
    fn page(
        mut self,
        title: &str,
        step: Module,
        compiler: &Compiler,
        inputs: &[Tensor],
        store: StoreWeights<'_>,
    ) -> Result<String, Error> {
        let mut compiled = Compiled::new(step.clone(), compiler)?;
        let times = measure(&mut compiled, inputs, store)?;
        compiler.replay(step, inputs, &mut |phase, step| self.note(phase, step))?;

        let plan = compiled.bind(inputs.iter().map(|input| (input.dtype(), input.shape())))?.plan();
        let bytes_of = |roles: [Role; 2]| {
            let arguments = plan.program.arguments().filter(|(_, role)| roles.contains(role));
            arguments.map(|(buffer, _)| plan.program.buffer(buffer).bytes()).sum::<usize>()
        };
        let report = json!({
            "title": title, "runs": RUNS, "texts": self.texts, "passes": self.passes,
            "kernels": kernels(plan, &times), "peak": super::peak::measure(&*compiler.device, &plan.program)?,
            "arena": plan.program.arena_bytes,
            "weights": bytes_of([Role::State, Role::Frozen]), "batch": bytes_of([Role::Input, Role::Output]),
        });
        // With no `<` in it, nothing in the data can end its script element.
        let data = report.to_string().replace('<', "\\u003c");
        let page = include_str!("report.html").replace("/*STYLE*/", include_str!("report.css"));
        Ok(page.replace("/*SCRIPT*/", include_str!("report.js")).replacen("/*DATA*/", &data, 1))
    }
}

/// Every run starts from the same weights.
fn measure(
    compiled: &mut Compiled,
    inputs: &[Tensor],
    store: StoreWeights<'_>,
) -> Result<Vec<Duration>, Error> {
    let mut least: Vec<Duration> = Vec::new();
    for _ in 0..RUNS {
        let mut weights = store(compiled.module())?;
        let program = compiled.bind(inputs.iter().map(|input| (input.dtype(), input.shape())))?;
        let (mut outputs, roles) = (program.new_outputs()?, program.weight_roles().to_vec());
        let reads = inputs.iter().map(|input| Argument::Read(input.bytes()));
        let writes = outputs.iter_mut().map(|output| Argument::Write(output.bytes_mut()));
        let state = weights.iter_mut().zip(roles).map(|(weight, role)| weight.argument(role));
        // The first write to a weight copies it, which must not count as a kernel's time.
        let arguments: Vec<_> = reads.chain(writes).chain(state).collect();
        let times = program.profile(&mut arguments.into_iter())?;
        least.resize(times.len(), Duration::MAX);
        least.iter_mut().zip(times).for_each(|(least, time)| *least = time.min(*least));
    }
    Ok(least)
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
    let touched: Vec<_> = program.steps.iter().map(Step::footprint).collect();
    let (mut writers, mut last_use) =
        (vec![Vec::new(); program.buffers.len()], vec![0; program.buffers.len()]);
    for (at, Footprint { reads, writes, .. }) in touched.iter().enumerate() {
        reads.iter().chain(writes).for_each(|buffer| last_use[buffer.index()] = at);
    }
    let (mut live, mut kernels) = (BTreeSet::new(), Vec::new());
    for (at, (step, Footprint { reads, writes, .. })) in program.steps.iter().zip(&touched).enumerate() {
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
        let Work { operations: flops, bytes } = step.work(program);
        kernels.push(json!({
            "summary": step.summary(), "code": listing.split_once('\n').map(|(_, steps)| steps), "origins": origins,
            "seconds": times.get(at).map(Duration::as_secs_f64), "flops": flops, "bytes": bytes, "after": after,
            "live": live.iter().map(|&buffer| program.buffer(buffer).bytes()).sum::<usize>(),
        }));
    }
    kernels
}
