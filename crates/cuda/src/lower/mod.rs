//! From a program to straight runs of launches. Nothing here needs a GPU.

mod attention;
mod axes;
mod blas;
mod collective;
mod conv;
mod dnn;
mod epilogue;
mod kernel;
mod library_attention;
mod limits;
mod loops;
mod matmul;
mod order;
mod padding;
mod pipeline;
mod plain_attention;
mod tiling;

use anfora_core::DType;
use anfora_program::{Attention, CollectiveKind, Inst, Kernel, Output, Program, Role, Step, Value, View};
use rustc_hash::FxHashMap;

use crate::memory::{Address, FAULT_WORDS, Memory, MemoryAccess, MemoryMap, Space};
use crate::source::{self, KernelSource, Launch, TiledMatrix};

pub use blas::BlasGemm;
#[cfg(any(test, feature = "emulator"))]
pub use blas::BlasMatrix;
pub use conv::DenseConv;
pub use dnn::DnnCall;
pub use library_attention::AttentionLibrary;
pub use limits::{AMPERE, Limits, Matmuls, Tuning};
pub use matmul::TILES;
#[cfg(test)]
pub use order::dependencies;
pub use order::{GraphSlot, in_branches, in_line};
pub use pipeline::PIPELINE_POINTS;
pub use plain_attention::{ArrayLayout, PlainAttention};

/// Longer runs are cut, which bounds the cost of ordering and instantiating one graph.
const LONGEST_RUN: usize = 4096;
/// The rest of a kernel's parameters is left for its numbers.
const MOST_POINTERS: usize = source::MOST_PARAMETERS - 64;

#[derive(Clone, Copy, Debug)]
pub enum DeviceWork {
    /// `source` is a position in [`LaunchSchedule::sources`]. Each copy has `blocks` blocks and its own pointers.
    Kernel { source: usize, blocks: usize, copies: usize },
    /// A kernel whose first two pointers are matrices, which the copy engine reads.
    Pipeline { source: usize, blocks: usize, operands: [TiledMatrix; 2] },
    /// Its pointers are the two operands, the result, the workspace, and any bias.
    Gemm(BlasGemm),
    /// Its pointers are the call's arrays and the workspace.
    Dnn(DnnCall),
}

#[derive(Debug)]
pub struct DeviceOp {
    pub work: DeviceWork,
    pub pointers: Vec<Address>,
    pub accesses: Vec<MemoryAccess>,
}

/// A call for which only its library knows the bytes of workspace.
#[derive(Clone, Copy, Debug)]
pub enum LibraryCall {
    Cudnn(DnnCall),
    Host(PlainAttention),
}

/// Control flow, collectives and a framework's kernels, which the host runs between graphs.
#[derive(Debug)]
pub enum HostStep {
    /// Launches this one of [`LaunchSchedule::runs`].
    Run(usize),
    /// The length counts the flags.
    Start {
        kind: CollectiveKind,
        dtype: DType,
        bucket: Address,
        len: usize,
    },
    Wait,
    /// The pointers are those of [`HostKernels::attend`](crate::HostKernels::attend).
    Attend {
        attention: Box<PlainAttention>,
        pointers: Vec<Address>,
    },
    If {
        test: Test,
        then: Vec<HostStep>,
        otherwise: Vec<HostStep>,
    },
    While {
        before: Vec<HostStep>,
        test: Test,
        body: Vec<HostStep>,
    },
}

/// A run that ends by sending a condition to the host.
#[derive(Debug)]
pub struct Test {
    pub run: usize,
    pub condition: Address,
    /// Whether the host stops there if a check has failed.
    pub ends_at_fault: bool,
}

#[derive(Debug, Default)]
pub struct LaunchSchedule {
    pub sources: Vec<KernelSource>,
    pub runs: Vec<Vec<DeviceOp>>,
    pub control: Vec<HostStep>,
    pub scratch_bytes: usize,
    /// The most that a framework allocates for one call.
    pub host_bytes: usize,
    /// Those that libraries have taken.
    pub attentions: Vec<(AttentionLibrary, PlainAttention)>,
}

/// Lowers a verified program. `aligned` says of each argument whether packed accesses suit it, and
/// `timed` adds a reading of the clock after each outermost step. A call's `workspace_bytes` are `None` if its
/// library refuses it.
pub fn lower(
    program: &Program,
    layout: &MemoryMap,
    limits: Limits,
    aligned: &[bool],
    timed: bool,
    workspace_bytes: &dyn Fn(&LibraryCall) -> Option<usize>,
) -> LaunchSchedule {
    let mut lowerer = LaunchLowerer {
        program,
        layout,
        limits,
        timed,
        workspace_bytes,
        skips_padding: false,
        has_committed: false,
        memory: Memory::new(program, layout, aligned),
        saved_bits: Vec::new(),
        known: FxHashMap::default(),
        schedule: LaunchSchedule::default(),
        pending: Vec::new(),
    };
    lowerer.reserve_dropout_bits();
    lowerer.transfer(Role::Input);
    (0..2).for_each(|number| lowerer.stamp(number));
    lowerer.steps_from(0, true);
    LaunchSchedule { scratch_bytes: lowerer.memory.scratch.bytes, ..lowerer.schedule }
}

struct LaunchLowerer<'p> {
    program: &'p Program,
    layout: &'p MemoryMap,
    limits: Limits,
    timed: bool,
    workspace_bytes: &'p dyn Fn(&LibraryCall) -> Option<usize>,
    /// Whether these steps are for a batch with much [`padding`].
    skips_padding: bool,
    /// Whether this outermost step, or an earlier one, writes state.
    has_committed: bool,
    memory: Memory,
    /// Forward passes of attention, each with the bits of its dropout.
    saved_bits: Vec<(Attention, View)>,
    known: FxHashMap<KernelSource, usize>,
    schedule: LaunchSchedule,
    /// The run that is being collected.
    pending: Vec<DeviceOp>,
}

impl LaunchLowerer<'_> {
    /// Lowers the rest of the program.
    fn steps_from(&mut self, first: usize, may_fork: bool) {
        for (at, step) in self.program.steps.iter().enumerate().skip(first) {
            self.memory.scratch.advance_to(at, &self.layout.vacancies);
            if let Some(test) = may_fork.then(|| self.test_for_padding(step)).flatten() {
                let so_far = (self.memory.may_have_failed, self.has_committed);
                let [then, otherwise] = [true, false].map(|is_padded| {
                    self.skips_padding = is_padded;
                    (self.memory.may_have_failed, self.has_committed) = so_far;
                    self.block(&[], |lowerer| lowerer.steps_from(at, false)).0
                });
                return self.schedule.control.push(HostStep::If { test, then, otherwise });
            }
            self.has_committed = self.has_committed || self.program.commits(step);
            self.step(step);
            self.stamp(at + 2);
        }
        self.transfer(Role::Output);
        // The sooner the results are out, the sooner a caller that overlaps can go on.
        if !self.timed {
            order::hoist_last(&mut self.pending);
        }
        self.flush();
    }

    /// Copies the inputs in, or the outputs out.
    fn transfer(&mut self, wanted: Role) {
        let (is_input, layout) = (wanted == Role::Input, self.layout);
        let staged = self.program.arguments().zip(&layout.staged).filter(|((_, role), _)| *role == wanted);
        let accesses = (staged.filter_map(|(_, staged)| staged.as_ref()))
            .map(|staged| MemoryAccess {
                space: Space::Temporaries,
                bytes: staged.bytes.clone(),
                writes: is_input,
            })
            .chain([self.fault_access(is_input)]);
        let table = if is_input { &layout.inbound } else { &layout.outbound };
        self.launch(source::transfer(&self.memory, table, accesses.collect(), !is_input));
    }

    fn stamp(&mut self, number: usize) {
        if self.timed {
            self.launch(source::stamp(&self.memory, &self.memory.stamp(number)));
        }
    }

    /// Stores the last values of `body`, one in each view.
    fn store(&mut self, extents: &[usize], body: Vec<Inst>, views: &[View]) {
        let values = (body.len() - views.len()..).map(|at| Value(at as u32));
        let output = |(view, value): (&View, Value)| Output { view: view.clone(), value, across_rows: None };
        let outputs = views.iter().zip(values).map(output).collect();
        self.kernel(Kernel { extents: extents.to_vec(), row_axis: extents.len() - 1, body, outputs });
    }

    fn store_scalar(&mut self, body: Vec<Inst>, view: View) {
        self.store(&[1], body, &[view]);
    }

    fn launch(&mut self, launch: Launch) {
        self.launch_as(launch, |source, blocks| DeviceWork::Kernel { source, blocks, copies: 1 });
    }

    fn launch_as(&mut self, launch: Launch, work: impl FnOnce(usize, usize) -> DeviceWork) {
        let Launch { source, blocks, pointers, accesses } = launch;
        let source = *self.known.entry(source).or_insert_with_key(|source| {
            self.schedule.sources.push(source.clone());
            self.schedule.sources.len() - 1
        });
        self.pending.push(DeviceOp { work: work(source, blocks), pointers, accesses });
    }

    fn fault_access(&self, writes: bool) -> MemoryAccess {
        self.memory.access(&self.memory.fault(), &[FAULT_WORDS], writes)
    }

    fn end_run(&mut self) -> usize {
        let mut run = std::mem::take(&mut self.pending);
        if self.limits.tuning.merge && !self.timed {
            run = order::merge(run, &mut self.schedule.sources);
        }
        self.schedule.runs.push(run);
        self.schedule.runs.len() - 1
    }

    fn flush(&mut self) {
        if !self.pending.is_empty() {
            let run = self.end_run();
            self.schedule.control.push(HostStep::Run(run));
        }
    }

    fn test(&mut self, condition: &View) -> Test {
        let accesses = vec![self.memory.access(condition, &[], false), self.fault_access(false)];
        self.launch(source::transfer(&self.memory, &self.layout.decision, accesses, true));
        Test { run: self.end_run(), condition: self.memory.address(condition), ends_at_fault: true }
    }

    /// Lowers nested steps, and gives their control along with what `end` makes of their last run.
    fn block<T>(&mut self, steps: &[Step], end: impl FnOnce(&mut Self) -> T) -> (Vec<HostStep>, T) {
        let outer = std::mem::take(&mut self.schedule.control);
        steps.iter().for_each(|step| self.step(step));
        let ending = end(self);
        (std::mem::replace(&mut self.schedule.control, outer), ending)
    }

    fn step(&mut self, step: &Step) {
        self.memory.release_scratch();
        if self.pending.len() >= LONGEST_RUN {
            self.flush();
        }
        match step {
            Step::Kernel(kernel) => self.kernel(kernel.clone()),
            Step::Matmul(matmul) => self.matmul(matmul),
            Step::Attention(attention) => self.attention(attention),
            Step::Conv(conv) => self.conv(conv),
            Step::Scatter(scatter) => self.launch(source::scatter(&self.memory, scatter)),
            Step::Check(check) => {
                self.launch(source::check(&self.memory, check));
                self.memory.may_have_failed = true;
            }
            Step::Collective(collective) => self.collective(collective),
            Step::If { condition, then, otherwise } => {
                let test = self.test(condition);
                let [then, otherwise] = [then, otherwise].map(|steps| self.block(steps, Self::flush).0);
                self.schedule.control.push(HostStep::If { test, then, otherwise });
            }
            Step::While { test, condition, body } => {
                self.flush();
                let (before, test) = self.block(test, |lowerer| lowerer.test(condition));
                let (body, ()) = self.block(body, Self::flush);
                self.schedule.control.push(HostStep::While { before, test, body });
            }
            Step::Repeat { count, inductions, body, .. } => self.repeat(*count, inductions, body),
        }
    }
}
