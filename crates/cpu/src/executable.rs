//! A loaded program: its steps made ready, and the memory that they run in.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anfora_core::{DType, Interrupts};
use anfora_program::{
    Argument, Arguments, BufferId, Check, Device, Executable, Peers, Place, Program, Role, RunError, Step,
    View,
};

use crate::Cpu;
use crate::attention::FlashAttention;
use crate::buckets::{BucketEvent, Buckets, Nobody};
use crate::float_mode::StandardMode;
use crate::gemm::{self, AmxGemm, Gemm, Small};
use crate::im2col::Uses;
use crate::iterations::{Iterations, Spread};
use crate::memory::{Context, Pages, Scratch, Workspace};
use crate::nest::{Lookaheads, Nest, NestLaunch, Planner};
use crate::pool::{OpenMp, ThreadPool};
use crate::scatter::ScatterLoop;

/// With less work a program seldom wants a second thread, and a parallel region would wait for all of them.
const WORTH_A_REGION: f64 = 1e6;

/// A part of a step. One step may take several, which talk through the shared scratch.
pub enum Action {
    Launch(NestLaunch),
    Gemm(Box<Gemm>),
    Amx(Box<AmxGemm>),
    #[cfg(all(target_os = "macos", target_arch = "aarch64"))]
    Accelerate(Box<gemm::AccelerateGemm>),
    Small(Box<Small>),
    Attention(Box<FlashAttention>),
    Scatter(ScatterLoop),
    Check(Check, DType),
    If {
        condition: View,
        then: Vec<Action>,
        otherwise: Vec<Action>,
    },
    While {
        test: Vec<Action>,
        condition: View,
        body: Vec<Action>,
        may_stop: bool,
    },
    Repeat(Iterations, Vec<Action>),
    Spread(Box<Spread>),
}

pub struct CpuExecutable {
    /// Kept without its steps, for the constants that its buffers own.
    program: Program,
    arguments: Vec<(BufferId, Role)>,
    buckets: Buckets,
    /// The actions of each outermost step, and the events around them.
    steps: Vec<Vec<Action>>,
    events: Vec<Vec<BucketEvent>>,
    addresses: Vec<*mut u8>,
    /// Where the arena was when the addresses were set.
    arena: *mut u8,
    threads: usize,
    openmp: Option<OpenMp>,
    local_bytes: usize,
    /// The offsets of the shared scratch and the threads' own, which follow the arena.
    scratch: [usize; 2],
    workspace: Arc<Workspace>,
    /// For a run that cannot have the workspace. They are seldom touched.
    spare: Pages,
}

// SAFETY: between runs, the only addresses that matter point into constants that this value owns.
unsafe impl Send for CpuExecutable {}

impl CpuExecutable {
    pub fn new(cpu: &Cpu, mut program: Program) -> Result<Self, RunError> {
        cpu.target().accept(&program)?;
        let steps = std::mem::take(&mut program.steps);
        let (planner, shared) = (Planner::new(cpu, Lookaheads::new(&program, &steps)), Scratch::default());
        let uses = Uses::of(&steps);
        let mut loader = Loader {
            program: &program,
            uses: &uses,
            planner,
            shared,
            has_committed: false,
            is_spread: false,
        };
        let (buckets, events) = Buckets::new(&program, &steps);
        let stage = |step: &Step| {
            loader.has_committed =
                loader.has_committed || matches!(step, Step::Collective(_)) || program.commits(step);
            loader.step(step)
        };
        let work = steps.iter().map(|step| step.work(&program)).map(|work| work.operations + work.bytes);
        let openmp = cpu.openmp.filter(|_| cpu.threads > 1 && work.sum::<f64>() >= WORTH_A_REGION);
        let mut actions: Vec<_> = steps.iter().map(stage).collect();
        uses.skip_copies(&program, &steps, &mut actions);

        let (mut layout, local_bytes) = (Scratch::default(), loader.planner.local.bytes());
        layout.reserve(program.arena_bytes, 1);
        let shared = layout.reserve(loader.shared.bytes(), 1);
        let locals = layout.reserve(cpu.threads, local_bytes);
        let spare = Pages::new(layout.bytes())?;
        let addresses = program.buffers.iter().map(|buffer| match &buffer.place {
            Place::Constant(tensor) => tensor.bytes().as_ptr().cast_mut(),
            Place::Arena(_) | Place::Argument(_) | Place::Induction | Place::Bucket => std::ptr::null_mut(),
        });
        Ok(Self {
            arguments: program.arguments().collect(),
            addresses: addresses.collect(),
            program,
            buckets,
            steps: actions,
            events,
            arena: std::ptr::null_mut(),
            threads: cpu.threads,
            openmp,
            local_bytes,
            scratch: [shared, locals],
            workspace: cpu.workspace.clone(),
            spare,
        })
    }

    /// Points the addresses at an arena that starts here.
    fn settle(&mut self, start: *mut u8) {
        if std::mem::replace(&mut self.arena, start) == start {
            return;
        }
        for (address, buffer) in self.addresses.iter_mut().zip(&self.program.buffers) {
            if let Place::Arena(offset) = buffer.place {
                *address = start.wrapping_add(offset);
            }
        }
    }

    fn bind(&mut self, given: Arguments<'_, '_>) -> Result<(), RunError> {
        let invalid = |why: &str| Err(RunError::Invalid(why.into()));
        for &(id, role) in &self.arguments {
            let Some(argument) = given.next() else { return invalid("too few arguments") };
            argument.check(self.program.buffer(id), role)?;
            self.addresses[id.index()] = match argument {
                Argument::Read(bytes) => bytes.as_ptr().cast_mut(),
                Argument::Write(bytes) => bytes.as_mut_ptr(),
                Argument::Device(_) => return invalid("a GPU's memory was given to the CPU"),
            };
        }
        if given.next().is_some() { invalid("too many arguments") } else { Ok(()) }
    }

    fn run_steps(
        &mut self,
        arguments: Arguments<'_, '_>,
        peers: &mut dyn Peers,
        mut after_each: impl FnMut(),
    ) -> Result<(), RunError> {
        self.bind(arguments)?;
        let (threads, openmp) = (self.threads, self.openmp);
        let mut run = |pool| self.run_on(pool, peers, &mut after_each);
        // The process may have forked since the last run.
        openmp
            .and_then(|openmp| openmp.with_pool(threads, &mut run))
            .unwrap_or_else(|| run(ThreadPool::get(threads)))
    }

    fn run_on(
        &mut self,
        pool: &'static ThreadPool,
        peers: &mut dyn Peers,
        after_each: &mut dyn FnMut(),
    ) -> Result<(), RunError> {
        let workspace = self.workspace.clone();
        let mut borrowed = workspace.borrow(self.spare.bytes());
        let start = borrowed.as_deref_mut().and_then(Option::as_mut).unwrap_or(&mut self.spare).start();
        self.settle(start);
        let [shared, locals] = self.scratch.map(|offset| start.wrapping_add(offset));
        let Self { threads, local_bytes, .. } = *self;
        let mut context = Context {
            addresses: &mut self.addresses,
            shared,
            locals,
            local_bytes,
            threads,
            pool,
            subpool: None,
        };
        let mode = StandardMode::new();
        let mut actions = self.steps.iter();
        for events in &self.events {
            for &event in events {
                mode.suspended(|| self.buckets.perform(event, peers, context.addresses))?;
            }
            if let Some(actions) = actions.next() {
                // SAFETY: the arguments and buckets are checked, and like the pages borrowed for this call.
                // No verified step touches a bucket that is away. The rest of the context was made for
                // these actions.
                unsafe { perform(actions, &mut context) }?;
                after_each();
            }
        }
        Ok(())
    }
}

impl Executable for CpuExecutable {
    fn run(&mut self, arguments: Arguments<'_, '_>) -> Result<(), RunError> {
        self.run_steps(arguments, &mut Nobody, || {})
    }

    fn run_among(&mut self, arguments: Arguments<'_, '_>, peers: &mut dyn Peers) -> Result<(), RunError> {
        self.run_steps(arguments, peers, || {}).inspect_err(|_| self.buckets.release(peers))
    }

    fn profile(&mut self, arguments: Arguments<'_, '_>) -> Result<Vec<Duration>, RunError> {
        let (mut times, mut start) = (Vec::with_capacity(self.steps.len()), Instant::now());
        self.run_steps(arguments, &mut Nobody, || {
            let now = Instant::now();
            times.push(now - std::mem::replace(&mut start, now));
        })?;
        Ok(times)
    }
}

pub struct Loader<'p> {
    pub program: &'p Program,
    uses: &'p Uses,
    pub planner: Planner,
    /// The most that any step needs.
    pub shared: Scratch,
    /// Whether a state buffer may have been written or a bucket sent, after which a run must finish.
    has_committed: bool,
    /// Whether the steps are for the iterations of a [`Spread`].
    pub is_spread: bool,
}

impl Loader<'_> {
    pub fn block(&mut self, steps: &[Step]) -> Vec<Action> {
        let mut actions: Vec<_> = steps.iter().map(|step| self.step(step)).collect();
        self.uses.skip_copies(self.program, steps, &mut actions);
        actions.into_iter().flatten().collect()
    }

    fn step(&mut self, step: &Step) -> Vec<Action> {
        let program = self.program;
        let dtype = |id: BufferId| program.buffer(id).dtype;
        let actions = match step {
            Step::Kernel(kernel) => self.planner.plan(Nest::from_kernel(kernel, program)),
            Step::Matmul(matmul) => gemm::plan(matmul, program, &mut self.planner),
            Step::Attention(attention) => {
                vec![Action::Attention(Box::new(FlashAttention::plan(attention, program, &mut self.planner)))]
            }
            // The target does not claim it, so no program that it accepts has one.
            Step::Conv(_) => Vec::new(),
            Step::Scatter(scatter) => vec![Action::Scatter(ScatterLoop::new(scatter, program))],
            Step::Check(check) => vec![Action::Check(check.clone(), dtype(check.values.buffer))],
            // The verifier keeps these outermost, where each is an event of its bucket.
            Step::Collective(_) => Vec::new(),
            Step::If { condition, then, otherwise } => {
                let (then, otherwise) = (self.block(then), self.block(otherwise));
                vec![Action::If { condition: condition.clone(), then, otherwise }]
            }
            Step::While { test, condition, body } => {
                let (test, body) = (self.block(test), self.block(body));
                vec![Action::While {
                    test,
                    condition: condition.clone(),
                    body,
                    may_stop: !self.has_committed,
                }]
            }
            Step::Repeat { count, inductions, body, .. } => match Spread::plan(step, self) {
                Some(spread) => vec![Action::Spread(Box::new(spread))],
                None => vec![Action::Repeat(Iterations::new(*count, inductions, program), self.block(body))],
            },
        };
        self.shared = self.shared.max(std::mem::take(&mut self.planner.shared));
        actions
    }
}

/// # Safety
/// `context` must be that of the verified program that the actions were made from.
pub unsafe fn perform(actions: &[Action], context: &mut Context) -> Result<(), RunError> {
    // SAFETY: every action asks only for the caller's promise, and the verifier has checked the views
    // that are read here.
    unsafe {
        let holds = |condition: &View, context: &Context| *context.first::<u8>(condition) != 0;
        for action in actions {
            match action {
                Action::Launch(launch) => launch.run(context),
                Action::Gemm(gemm) => gemm.run(context),
                Action::Amx(gemm) => gemm.run(context),
                #[cfg(all(target_os = "macos", target_arch = "aarch64"))]
                Action::Accelerate(gemm) => gemm.run(context),
                Action::Small(small) => small.run(context),
                Action::Attention(attention) => attention.run(context),
                Action::Scatter(scatter) => scatter.run(context),
                Action::Check(check, dtype) => {
                    let integers = context.integers(&check.values, *dtype);
                    let values = (0..check.len).map(|at| integers.get(at));
                    if let Some((position, value)) =
                        values.enumerate().find(|(_, x)| !check.allowed.contains(x))
                    {
                        return Err(RunError::Check { id: check.id, position, value });
                    }
                }
                Action::If { condition, then, otherwise } => {
                    perform(if holds(condition, context) { then } else { otherwise }, context)?;
                }
                Action::While { test, condition, body, may_stop } => {
                    let mut interrupts = Interrupts::default();
                    perform(test, context)?;
                    while holds(condition, context) {
                        if *may_stop && interrupts.has_come() {
                            return Err(RunError::Interrupted);
                        }
                        perform(body, context)?;
                        perform(test, context)?;
                    }
                }
                Action::Repeat(iterations, body) => {
                    for iteration in 0..iterations.count {
                        iterations.enter(iteration, context);
                        perform(body, context)?;
                    }
                }
                Action::Spread(spread) => spread.run(context),
            }
        }
    }
    Ok(())
}
