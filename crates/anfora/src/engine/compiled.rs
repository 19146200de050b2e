//! A module optimised once, and planned for each set of input sizes, or for each range of them.

use std::sync::Arc;

use anfora_core::DType;
use anfora_ir::{Bindings, Module, TensorType, Type};
use anfora_plan::Plan;
use anfora_program::{BufferId, Device, Program, Role};

use super::bound::{Bound, Shapes};
use super::buckets::{Buckets, MAX_OWN, ShapeHistory, Work};
use crate::Error;

/// The least recently used programs are dropped beyond this many.
const MAX_PROGRAMS: usize = MAX_OWN + 32;

/// A device, and the settings of the passes and the planner for it.
#[derive(Clone)]
pub struct Compiler {
    pub device: Arc<dyn Device>,
    pub passes: anfora_passes::Options,
    pub plan: anfora_plan::Options,
    pub buckets: Buckets,
    pub steady: Steady,
}

/// The positions of a module's inputs and outputs that are [steady](Program::steady).
#[derive(Clone, Default)]
pub struct Steady {
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

impl Steady {
    fn buffers(&self, program: &Program) -> Vec<BufferId> {
        let pick = |(wanted, positions): (Role, &Vec<usize>)| {
            let all: Vec<_> = program.arguments().filter(|&(_, role)| role == wanted).collect();
            positions.iter().filter_map(|&at| Some(all.get(at)?.0)).collect::<Vec<_>>()
        };
        let mut all = [(Role::Input, &self.inputs), (Role::Output, &self.outputs)].map(pick).concat();
        all.sort_unstable();
        all
    }
}

impl Compiler {
    /// What the device takes beside the arena counts toward the memory budget, and is known only once there is a plan.
    pub(super) fn plan(&self, module: &Module) -> Result<Plan, Error> {
        let mut options = self.plan;
        loop {
            let mut plan = anfora_plan::plan(module, &self.passes.target, options)?;
            plan.program.steady = self.steady.buffers(&plan.program);
            let Some(budget) = options.memory_budget else { return Ok(plan) };
            for saves_memory in [false, true] {
                plan.program.saves_memory = saves_memory;
                options.reserved_bytes = self.device.extra_bytes(&plan.program)?;
                if plan.program.arena_bytes.saturating_add(options.reserved_bytes) <= budget {
                    return Ok(plan);
                }
            }
        }
    }
}

/// For each symbol, its value, and whether that is only its bound.
type Bucket = Vec<(usize, bool)>;

pub struct Compiled {
    module: Module,
    compiler: Compiler,
    /// The most recently used last, each with the bucket that it serves, if it serves one.
    programs: Vec<(Option<Bucket>, Bound)>,
    /// The buckets for which no program could be made.
    refused: Vec<Bucket>,
    history: ShapeHistory,
    /// What the history is to learn if the latest program runs: the symbols' values, and the work that it wastes.
    news: Option<(Vec<usize>, Option<i64>)>,
    work: Option<Work>,
}

impl Compiled {
    pub fn new(module: Module, compiler: &Compiler) -> Result<Self, Error> {
        let (programs, refused, history, news, work) = Default::default();
        let module = anfora_passes::optimize(module, &compiler.passes)?;
        Ok(Self { module, compiler: compiler.clone(), programs, refused, history, news, work })
    }

    pub fn module(&self) -> &Module {
        &self.module
    }

    /// It decides which program a shape gets, and so the rounding.
    pub(crate) fn history(&self) -> ShapeHistory {
        let mut history = self.history.clone();
        if let Some((values, waste)) = self.news.clone().filter(|_| self.latest_has_run()) {
            history.note(values, waste);
        }
        history
    }

    pub(crate) fn set_history(&mut self, history: ShapeHistory) {
        (self.history, self.news) = (history, None);
        self.programs.iter_mut().for_each(|(_, program)| program.has_run = false);
    }

    fn latest_has_run(&self) -> bool {
        self.programs.last().is_some_and(|(_, program)| program.has_run)
    }

    /// The program for inputs of these types and shapes. Finding one that has run for just these allocates nothing.
    pub fn bind<'s>(
        &mut self,
        inputs: impl Iterator<Item = (DType, &'s [usize])> + Clone,
    ) -> Result<&mut Bound, Error> {
        if let Some((values, waste)) = self.news.take().filter(|_| self.latest_has_run()) {
            self.history.note(values, waste);
        }
        let is_settled = |(bucket, program): &(Option<Bucket>, Bound)| {
            bucket.is_none() && program.has_run && program.takes(inputs.clone())
        };
        let at = match self.programs.iter().rposition(is_settled) {
            Some(at) => at,
            None => self.choose(inputs.map(|(dtype, shape)| (dtype, shape.to_vec())).collect())?,
        };
        self.programs[at..].rotate_left(1);
        if self.programs.len() > MAX_PROGRAMS {
            self.programs.remove(0);
        }
        let latest = self.programs.len() - 1;
        Ok(&mut self.programs[latest].1)
    }

    /// The position of the program for these inputs, which may be a new one.
    fn choose(&mut self, inputs: Shapes) -> Result<usize, Error> {
        let bindings = self.bindings(&inputs)?;
        let values: Vec<_> = bindings.values().filter_map(|value| value.size()).collect();
        if let Some((bucket, waste)) = self.bucket(&bindings, &values)
            && let Some(at) = self.padded(bucket, &bindings, &inputs)
        {
            self.news = Some((values, Some(waste)));
            return Ok(at);
        }
        let shapes = || inputs.iter().map(|(dtype, shape)| (*dtype, &shape[..]));
        let known =
            self.programs.iter().position(|(bucket, program)| bucket.is_none() && program.takes(shapes()));
        if known.is_none() {
            let mut program = Bound::new(self.module.bind(&bindings)?, &[], &self.compiler)?;
            if !program.fit(inputs, &bindings) {
                return Err(Error::Usage("the sizes of the model's tensors do not fit each other".into()));
            }
            self.programs.push((None, program));
        }
        self.news = (!values.is_empty()).then_some((values, None));
        Ok(known.unwrap_or(self.programs.len() - 1))
    }

    /// The bucket of a shape that is not worth a program of its own, and the work that a run there wastes.
    fn bucket(&mut self, bindings: &Bindings, values: &[usize]) -> Option<(Bucket, i64)> {
        let bucket = self.history.bucket(values, self.compiler.buckets)?;
        let work = self.work.get_or_insert_with(|| Work::of(&self.module));
        let bounds = bindings.keys().zip(&bucket).map(|(name, (bound, _))| (name.clone(), bound.into()));
        let waste = work.wasted(bindings, &bounds.collect())?;
        let is_worthless =
            self.compiler.buckets == Buckets::Always || !self.history.earns_own(values, waste, work);
        (is_worthless && !self.refused.contains(&bucket)).then_some((bucket, waste))
    }

    /// The position of a bucket's program, if it serves these inputs. What it refuses, a program for their own sizes
    /// may take, or else will explain.
    fn padded(&mut self, bucket: Bucket, bindings: &Bindings, inputs: &Shapes) -> Option<usize> {
        let at = self.programs.iter().position(|(own, _)| own.as_ref() == Some(&bucket)).or_else(|| {
            let sizes = |are_bounds: bool| {
                let chosen = bindings.keys().zip(&bucket).filter(move |(_, own)| own.1 == are_bounds);
                chosen.map(|(name, own)| (name.clone(), own.0))
            };
            let fixed =
                self.module.bind(&sizes(false).map(|(name, size)| (name, size.into())).collect()).ok()?;
            match Bound::new(fixed, &sizes(true).collect::<Vec<_>>(), &self.compiler) {
                Ok(program) => self.programs.push((Some(bucket), program)),
                Err(_) => {
                    self.refused.push(bucket);
                    return None;
                }
            }
            Some(self.programs.len() - 1)
        })?;
        // The programs share one set of buffers for their arguments.
        let staging = self.programs.iter_mut().find_map(|(_, program)| program.take_staging());
        let program = &mut self.programs[at].1;
        program.give_staging(staging.unwrap_or_default());
        program.has_run = false;
        program.fit(inputs.clone(), bindings).then_some(at)
    }

    /// The sizes that the inputs give to the symbols.
    fn bindings(&self, inputs: &Shapes) -> Result<Bindings, Error> {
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
