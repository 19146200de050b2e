//! A module optimised once, and planned for each set of input sizes.

use std::sync::Arc;
use std::time::Duration;

use anfora_core::{DType, Tensor};
use anfora_ir::ops::CheckRange;
use anfora_ir::{Bindings, Module, TensorType, Type};
use anfora_plan::Plan;
use anfora_program::{Argument, Arguments, Device, Executable, Peers, Place, Role, RunError, Storage};

use crate::Error;

/// The least recently used programs are dropped beyond this many.
const MAX_PROGRAMS: usize = 64;

/// What a check calls its value when it is the test for a finite loss.
pub(super) const NON_FINITE_LOSS: &str = "non-finite loss";
pub(super) const NON_FINITE_GRADIENT: &str = "non-finite gradient";

/// A device, and the settings of the passes and the planner for it.
#[derive(Clone)]
pub struct Compiler {
    pub device: Arc<dyn Device>,
    pub passes: anfora_passes::Options,
    pub plan: anfora_plan::Options,
}

impl Compiler {
    /// What the device takes beside the arena counts toward the memory budget, and is known only once there is a plan.
    fn plan(&self, module: &Module) -> Result<Plan, Error> {
        let mut options = self.plan;
        loop {
            let plan = anfora_plan::plan(module, &self.passes.target, options)?;
            let Some(budget) = options.memory_budget else { return Ok(plan) };
            let extra = self.device.extra_bytes(&plan.program)?;
            if plan.program.arena_bytes.saturating_add(extra) <= budget {
                return Ok(plan);
            }
            options.reserved_bytes = extra;
        }
    }
}

pub struct Compiled {
    module: Module,
    compiler: Compiler,
    /// The most recently used last.
    programs: Vec<Bound>,
}

/// A program for one set of input sizes.
pub struct Bound {
    inputs: Vec<(DType, Vec<usize>)>,
    outputs: Vec<(DType, Vec<usize>)>,
    weight_roles: Arc<[Role]>,
    plan: Plan,
    executable: Box<dyn Executable>,
    device: Arc<dyn Device>,
}

impl Compiled {
    pub fn new(module: Module, compiler: &Compiler) -> Result<Self, Error> {
        Ok(Self {
            module: anfora_passes::optimize(module, &compiler.passes)?,
            compiler: compiler.clone(),
            programs: Vec::new(),
        })
    }

    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The program for inputs of these types and shapes. Finding one that exists allocates nothing.
    pub fn bind<'s>(
        &mut self,
        inputs: impl Iterator<Item = (DType, &'s [usize])> + Clone,
    ) -> Result<&mut Bound, Error> {
        let fits = |bound: &Bound| {
            inputs.clone().count() == bound.inputs.len()
                && inputs
                    .clone()
                    .zip(&bound.inputs)
                    .all(|(given, known)| given.0 == known.0 && given.1 == known.1)
        };
        if let Some(at) = self.programs.iter().rposition(fits) {
            self.programs[at..].rotate_left(1);
        } else {
            let bound = self.build(inputs.map(|(dtype, shape)| (dtype, shape.to_vec())).collect())?;
            self.programs.push(bound);
            if self.programs.len() > MAX_PROGRAMS {
                self.programs.remove(0);
            }
        }
        let latest = self.programs.len() - 1;
        Ok(&mut self.programs[latest])
    }

    fn build(&self, inputs: Vec<(DType, Vec<usize>)>) -> Result<Bound, Error> {
        let bound = self.module.bind(&self.bindings(&inputs)?)?;
        let plan = self.compiler.plan(&anfora_passes::simplify(bound, &self.compiler.passes)?)?;
        let outputs: Vec<_> =
            plan.outputs.iter().map(|ty| (ty.dtype, ty.sizes().unwrap_or_default())).collect();
        let weight_roles =
            plan.program.arguments().skip(inputs.len() + outputs.len()).map(|(_, role)| role).collect();
        Ok(Bound {
            inputs,
            outputs,
            weight_roles,
            executable: self.compiler.device.load(plan.program.clone()).map_err(|why| blame(why, &plan))?,
            device: self.compiler.device.clone(),
            plan,
        })
    }

    /// The sizes that the inputs give to the symbols.
    fn bindings(&self, inputs: &[(DType, Vec<usize>)]) -> Result<Bindings, Error> {
        let (names, declared): (Vec<_>, Vec<_>) =
            self.module.parameters(self.module.entry).map(|(name, ty)| (name, ty.clone())).unzip();
        if names.len() != inputs.len() {
            return Err(Error::Usage(format!(
                "expected {} inputs ({}), but got {}",
                names.len(),
                names.join(", "),
                inputs.len()
            )));
        }
        let given: Vec<Type> =
            inputs.iter().map(|(dtype, shape)| TensorType::new(*dtype, shape).into()).collect();
        let bindings = Type::match_symbols(&declared, &given);
        for ((name, declared), given) in names.iter().zip(&declared).zip(&given) {
            let expected = declared.substitute(&bindings);
            if !expected.may_equal(given) {
                let here = if expected == *declared { String::new() } else { format!(", here {expected}") };
                return Err(Error::Usage(format!("input `{name}` must be {declared}{here}, but is {given}")));
            }
        }
        Ok(bindings)
    }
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
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The bytes that a run takes, beside the weights and the caller's inputs and outputs.
    pub fn peak_memory(&self) -> Result<usize, Error> {
        Ok(self.plan.program.arena_bytes + self.device.extra_bytes(&self.plan.program)?)
    }

    /// The type and shape of each output.
    pub fn outputs(&self) -> &[(DType, Vec<usize>)] {
        &self.outputs
    }

    /// Whether each of the module's weights is written.
    pub fn weight_roles(&self) -> &[Role] {
        &self.weight_roles
    }

    /// The arguments are the inputs, the outputs, and every weight of the module.
    pub fn run(&mut self, arguments: Arguments<'_, '_>) -> Result<(), Error> {
        self.executable.run(arguments).map_err(|error| self.explain(error))
    }

    /// The type and length of each vector that is summed over the ranks.
    pub(crate) fn buckets(&self) -> impl Iterator<Item = (DType, usize)> {
        let program = &self.plan.program;
        program.buckets().map(|id| (program.buffer(id).dtype, program.buffer(id).len))
    }

    pub(crate) fn run_among(
        &mut self,
        arguments: Arguments<'_, '_>,
        buckets: &mut [Option<Tensor>],
        peers: &mut dyn Peers,
    ) -> Result<(), Error> {
        self.executable.run_among(arguments, buckets, peers).map_err(|error| self.explain(error))
    }

    /// Runs, and gives the time of each of the program's outermost steps.
    pub fn profile(&mut self, arguments: Arguments<'_, '_>) -> Result<Vec<Duration>, Error> {
        self.executable.profile(arguments).map_err(|error| self.explain(error))
    }

    /// Tensors for the outputs to be written to.
    pub fn new_outputs(&self) -> Result<Vec<Tensor>, Error> {
        self.outputs.iter().map(|(dtype, shape)| Ok(Tensor::zeros(*dtype, shape)?)).collect()
    }

    /// Runs on inputs and outputs in host memory.
    pub fn run_on<'a>(
        &mut self,
        inputs: impl Iterator<Item = &'a Tensor>,
        outputs: &'a mut [Tensor],
        weights: impl Iterator<Item = &'a mut Box<dyn Storage>>,
    ) -> Result<(), Error> {
        self.with_arguments(inputs, outputs, weights, Self::run)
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
            if role == Role::State {
                readiness = weight.prepare_to_write();
            }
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
        let [low, high] = [&site.op.low, &site.op.high].map(|bound| bound.known().unwrap_or_default());
        Error::OutOfRange {
            origin: site.origin.source.to_string(),
            what: site.op.what.clone(),
            value,
            index: CheckRange::coordinates(&site.shape, position),
            allowed: low..high,
        }
    }
}
