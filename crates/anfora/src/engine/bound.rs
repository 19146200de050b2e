//! A program that is ready to run, and the words for what goes wrong in it.

use std::sync::Arc;
use std::time::Duration;

use anfora_core::{DType, Tensor};
use anfora_ir::ops::CheckRange;
use anfora_ir::{Bindings, Module};
use anfora_passes::Complaint;
use anfora_plan::Plan;
use anfora_program::{
    Argument, Arguments, Collective, CollectiveHalf, CollectiveKind, Device, Executable, Peers, Place, Role,
    RunError, Step, Storage,
};

use super::Compiler;
use super::padding::{Padding, Staging};
use crate::Error;

/// What a check calls its value when it is the test for a finite loss.
pub(super) const NON_FINITE_LOSS: &str = "non-finite loss";
pub(super) const NON_FINITE_GRADIENT: &str = "non-finite gradient";

/// The type and shape of each of some tensors.
pub(super) type Shapes = Vec<(DType, Vec<usize>)>;

/// A program for one set of input sizes.
pub struct Bound {
    inputs: Shapes,
    outputs: Shapes,
    weight_roles: Arc<[Role]>,
    plan: Plan,
    padding: Option<Padding>,
    executable: Box<dyn Executable>,
    device: Arc<dyn Device>,
    pub(super) has_run: bool,
}

/// A shortage of memory is put down to the step that makes the largest temporary.
fn blame(why: RunError, plan: &Plan) -> Error {
    let temporaries = plan.program.steps.iter().zip(&plan.origins).flat_map(|(step, origins)| {
        let written = step.footprint().writes.into_iter().map(|id| plan.program.buffer(id));
        written
            .filter(|buffer| matches!(buffer.place, Place::Arena(_)))
            .map(move |buffer| (buffer, step, origins))
    });
    match (&why, temporaries.min_by_key(|(buffer, ..)| std::cmp::Reverse(buffer.bytes()))) {
        (RunError::OutOfMemory { .. }, Some((buffer, step, origins)))
            if let Some(origin) = origins.last() =>
        {
            let why = format!("{why}, {} of them for the result of `{}`", buffer.bytes(), step.summary());
            anfora_ir::Error::new(origin, why).into()
        }
        _ => why.into(),
    }
}

impl Bound {
    /// `module` may have the symbols that `bounds` names, and sizes that come from data.
    pub(super) fn new(
        module: Module,
        bounds: &[(Arc<str>, usize)],
        compiler: &Compiler,
    ) -> Result<Self, Error> {
        let (module, padding) = Padding::of(module, bounds)?;
        let plan = compiler.plan(&anfora_passes::simplify(module, &compiler.passes)?)?;
        let is_weight = |&(_, role): &(_, Role)| matches!(role, Role::State | Role::Frozen);
        Ok(Self {
            inputs: Vec::new(),
            outputs: plan.outputs.iter().map(|ty| (ty.dtype, ty.sizes().unwrap_or_default())).collect(),
            weight_roles: plan.program.arguments().filter(is_weight).map(|(_, role)| role).collect(),
            executable: compiler.device.load(plan.program.clone()).map_err(|why| blame(why, &plan))?,
            device: compiler.device.clone(),
            plan,
            padding,
            has_run: false,
        })
    }

    /// Readies it for these inputs, which give the symbols these values, and tells whether it holds for them.
    pub(super) fn fit(&mut self, inputs: Shapes, bindings: &Bindings) -> bool {
        self.inputs = inputs;
        let Some(padding) = &mut self.padding else { return true };
        padding.fit(bindings, &self.plan.outputs).map(|outputs| self.outputs = outputs).is_some()
    }

    pub(super) fn takes<'s>(&self, mut inputs: impl Iterator<Item = (DType, &'s [usize])>) -> bool {
        let mut own = self.inputs.iter();
        inputs.all(|given| own.next().is_some_and(|own| given.0 == own.0 && given.1 == own.1))
            && own.next().is_none()
    }

    pub(super) fn take_staging(&mut self) -> Option<Staging> {
        Some(std::mem::take(&mut self.padding.as_mut()?.staging)).filter(|staging| !staging.is_empty())
    }

    pub(super) fn give_staging(&mut self, staging: Staging) {
        if let Some(padding) = &mut self.padding {
            padding.staging = staging;
        }
    }

    fn launch<T>(
        &mut self,
        arguments: Arguments<'_, '_>,
        run: impl FnOnce(&mut dyn Executable, Arguments<'_, '_>) -> Result<T, RunError>,
    ) -> Result<T, Error> {
        let executable = &mut *self.executable;
        let outcome = match &mut self.padding {
            Some(padding) => {
                padding.run(&self.plan.program, arguments, |arguments| run(executable, arguments))
            }
            None => run(executable, arguments),
        };
        self.has_run |= outcome.is_ok();
        outcome.map_err(|error| self.explain(error))
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The bytes that a run takes, beside the weights and the caller's inputs and outputs.
    pub fn peak_memory(&self) -> Result<usize, Error> {
        Ok(self.plan.program.arena_bytes + self.device.extra_bytes(&self.plan.program)?)
    }

    /// The type and shape of each output. One whose size comes from data has the room that it may need.
    pub fn outputs(&self) -> &[(DType, Vec<usize>)] {
        &self.outputs
    }

    /// The position of each output whose size comes from data, and its shape in the latest run. Its elements lie
    /// dense at the start of its room.
    pub fn cut_outputs(&self) -> Vec<(usize, Vec<usize>)> {
        self.padding.as_ref().map(Padding::cut_outputs).unwrap_or_default()
    }

    /// Whether each of the module's weights is written.
    pub fn weight_roles(&self) -> &[Role] {
        &self.weight_roles
    }

    /// The arguments are the inputs, the outputs, and every weight of the module.
    pub fn run(&mut self, arguments: Arguments<'_, '_>) -> Result<(), Error> {
        self.launch(arguments, |executable, arguments| executable.run(arguments))
    }

    /// Each collective, with the type and length of its vector.
    pub(crate) fn buckets(&self) -> impl Iterator<Item = (CollectiveKind, DType, usize)> {
        let program = &self.plan.program;
        program.steps.iter().filter_map(|step| match step {
            Step::Collective(Collective { kind, half: CollectiveHalf::Start, bucket }) => {
                let buffer = program.buffer(bucket.buffer);
                Some((*kind, buffer.dtype, buffer.len))
            }
            _ => None,
        })
    }

    pub(crate) fn run_among(
        &mut self,
        arguments: Arguments<'_, '_>,
        peers: &mut dyn Peers,
    ) -> Result<(), Error> {
        self.launch(arguments, |executable, arguments| executable.run_among(arguments, peers))
    }

    /// Runs, and gives the time of each of the program's outermost steps.
    pub fn profile(&mut self, arguments: Arguments<'_, '_>) -> Result<Vec<Duration>, Error> {
        self.launch(arguments, |executable, arguments| executable.profile(arguments))
    }

    /// Tensors for the outputs to be written to.
    pub fn new_outputs(&self) -> Result<Vec<Tensor>, Error> {
        self.outputs.iter().map(|(dtype, shape)| Ok(Tensor::zeros(*dtype, shape)?)).collect()
    }

    /// Runs on inputs and [new outputs](Self::new_outputs) in host memory.
    pub fn run_on<'a>(
        &mut self,
        inputs: impl Iterator<Item = &'a Tensor>,
        outputs: &mut [Tensor],
        weights: impl Iterator<Item = &'a mut Box<dyn Storage>>,
    ) -> Result<(), Error> {
        self.with_arguments(
            // The maps shorten the borrows to that of the outputs.
            inputs.map(|input| -> &Tensor { input }),
            outputs,
            weights.map(|weight| &mut *weight),
            Self::run,
        )?;
        for (at, shape) in self.cut_outputs() {
            let (dtype, count) = (outputs[at].dtype(), shape.iter().product::<usize>());
            outputs[at] = Tensor::from_bytes(dtype, &shape, &outputs[at].bytes()[..count * dtype.size()])?;
        }
        Ok(())
    }

    /// Gives `run` these as arguments.
    pub(crate) fn with_arguments<'a, T>(
        &mut self,
        inputs: impl Iterator<Item = &'a Tensor>,
        outputs: &'a mut [Tensor],
        weights: impl Iterator<Item = &'a mut Box<dyn Storage>>,
        run: impl FnOnce(&mut Self, Arguments<'_, '_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let roles = self.weight_roles.clone();
        let inputs = inputs.map(|input| Argument::Read(input.bytes()));
        let outputs = outputs.iter_mut().map(|output| Argument::Write(output.bytes_mut()));
        // A program that lacks an argument does not start.
        let mut readiness = Ok(());
        let weights = weights.zip(roles.iter()).map_while(|(weight, &role)| {
            readiness = weight.prepare(role);
            readiness.is_ok().then(|| weight.argument(role))
        });
        let outcome = run(self, &mut inputs.chain(outputs).chain(weights));
        readiness.map_err(Error::from).and(outcome)
    }

    fn explain(&self, error: RunError) -> Error {
        let RunError::Check { id, position, value } = error else { return error.into() };
        let site = &self.plan.checks[id];
        match site.op.what.as_str() {
            NON_FINITE_LOSS => return Error::NonFiniteLoss,
            NON_FINITE_GRADIENT => return Error::NonFiniteGradient,
            _ => {}
        }
        let (check, value) =
            match self.padding.as_ref().and_then(|padding| padding.complaint(&site.op, value)) {
                Some((Complaint::Text(text), _)) => return anfora_ir::Error::new(&site.origin, text).into(),
                Some((Complaint::Range(check), value)) => (check, value),
                None => (site.op.clone(), value),
            };
        let (origin, index) =
            (site.origin.source.to_string(), CheckRange::coordinates(&site.shape, position));
        match (check.low.known(), check.high.known()) {
            (Some(low), Some(high)) => {
                Error::OutOfRange { origin, what: check.what, value, index, allowed: low..high }
            }
            _ => anfora_ir::Error::new(&site.origin, check.complaint(&index, value)).into(),
        }
    }
}
