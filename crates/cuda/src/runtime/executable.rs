//! A loaded program: its memory, and the graphs that replay it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anfora_program::{
    Argument, Arguments, CollectiveKind, DeviceBucket, DevicePeers, Executable, Peers, Place, Program, Role,
    RunError,
};
use rustc_hash::FxHashMap;

use super::arena::Arena;
use super::families::Families;
use super::staging::Staging;
use super::{
    Allocation, Backend, Driver, GraphNode, HostKernels, Residence, Result, lock, lower_for, side_by_side,
};
use crate::lower::{
    self, AttentionLibrary, DeviceOp, DeviceWork, GraphSlot, HostStep, LaunchSchedule, Limits,
    PlainAttention, Test,
};
use crate::memory::{Address, FAULT_WORDS, MemoryMap, PACK_BYTES, Space};
use crate::source::KernelSource;

pub struct CudaExecutable<D: Driver> {
    plain: Variant<D>,
    /// Made by the first profile.
    timed: Option<Variant<D>>,
    context: SharedByVariants<D>,
}

/// What the plain and the timed variant share.
struct SharedByVariants<D: Driver> {
    driver: Arc<D>,
    host: Option<Arc<dyn HostKernels>>,
    limits: Limits,
    program: Program,
    layout: MemoryMap,
    /// Each argument's position among the buffers, and its role.
    parameters: Vec<(usize, Role)>,
    /// The address of each argument in the present run, or zero if it is staged.
    addresses: Vec<u64>,
    own: Allocation<D>,
    arena: Arc<Mutex<Arena<D>>>,
    families: Arc<Mutex<Families>>,
    staging: Staging<D>,
}

/// One lowering of the program.
struct Variant<D: Driver> {
    schedule: LaunchSchedule,
    timed: bool,
    /// The arguments that the kernels take to be aligned for packed access.
    aligned: Vec<bool>,
    /// The most recently used last.
    recordings: Vec<Recording<D>>,
    /// The address that they are all for.
    arena: u64,
    functions: Vec<D::Function>,
    /// Those of the arena that it uses: the temporaries, and then the scratch.
    bytes: usize,
}

/// A graph for each run of the schedule, with the arguments at these addresses.
struct Recording<D: Driver> {
    addresses: Vec<u64>,
    graphs: Vec<D::Graph>,
}

/// A module that is called several times in a step has as many places for its saved values. Its recordings are
/// kept while they have no more nodes than this.
const MOST_RECORDED_NODES: usize = 8192;

/// The collectives of one run. Without peers they change nothing.
#[derive(Default)]
struct Ranks<'p> {
    peers: Option<&'p mut dyn DevicePeers>,
    unfinished: usize,
}

impl Ranks<'_> {
    fn start(&mut self, kind: CollectiveKind, bucket: DeviceBucket) -> Result {
        self.unfinished += 1;
        self.peers.as_mut().map_or(Ok(()), |peers| peers.start(kind, bucket))
    }

    fn wait(&mut self) -> Result {
        self.unfinished -= 1;
        self.peers.as_mut().map_or(Ok(()), |peers| peers.wait())
    }
}

impl<D: Driver> CudaExecutable<D> {
    pub fn new(backend: &Backend<D>, program: Program) -> Result<Self> {
        let (driver, limits) = (&backend.heap.driver, backend.limits);
        limits.target().accept(&program)?;
        let layout = MemoryMap::new(&program);
        let own = Allocation::new(&backend.heap, layout.own_bytes, Residence::Device)?;
        let constants =
            program.buffers.iter().zip(&layout.starts).filter_map(|(buffer, start)| match &buffer.place {
                Place::Constant(tensor) => Some((start.offset, tensor.bytes())),
                _ => None,
            });
        let no_fault = [0; 2 * FAULT_WORDS * size_of::<i64>()];
        for (offset, bytes) in constants.chain([(layout.fault, &no_fault[..])]) {
            // SAFETY: the layout has room for these bytes at this offset.
            unsafe { driver.copy(own.address + offset as u64, bytes.as_ptr() as u64, bytes.len())? };
        }
        let staging = Staging::new(&backend.heap, &layout, own.address)?;
        let parameters: Vec<_> = program.arguments().map(|(id, role)| (id.index(), role)).collect();
        let addresses = vec![0; parameters.len()];
        let context = SharedByVariants {
            driver: driver.clone(),
            host: backend.host.clone(),
            limits,
            program,
            layout,
            parameters,
            addresses,
            own,
            arena: backend.arena(),
            families: backend.families.clone(),
            staging,
        };
        Ok(Self { plain: Variant::new(&context, false)?, timed: None, context })
    }

    pub fn library_attentions(&self) -> &[(AttentionLibrary, PlainAttention)] {
        &self.plain.schedule.attentions
    }
}

impl<D: Driver> Drop for CudaExecutable<D> {
    /// Its kernels may be unloaded once it is gone.
    fn drop(&mut self) {
        self.context.driver.finish().ok();
    }
}

impl<D: Driver> Executable for CudaExecutable<D> {
    fn run(&mut self, arguments: Arguments<'_, '_>) -> Result {
        self.plain.run(&mut self.context, arguments, &mut Ranks::default())
    }

    fn run_among(&mut self, arguments: Arguments<'_, '_>, peers: &mut dyn Peers) -> Result {
        let peers = peers.on_device().ok_or_else(|| RunError::Invalid("these ranks have no GPUs".into()))?;
        let ranks = &mut Ranks { peers: Some(&mut *peers), unfinished: 0 };
        let outcome = self.plain.run(&mut self.context, arguments, ranks);
        if self.context.staging.take_abandoned() {
            peers.abandon(matches!(outcome, Err(RunError::Check { .. })));
        }
        outcome
    }

    fn profile(&mut self, arguments: Arguments<'_, '_>) -> Result<Vec<Duration>> {
        let context = &mut self.context;
        let timed = match &mut self.timed {
            Some(timed) => timed,
            none => none.insert(Variant::new(context, true)?),
        };
        timed.run(context, arguments, &mut Ranks::default())?;
        let mut stamps = vec![0u64; context.program.steps.len() + 2];
        let from = context.own.address + context.layout.stamps as u64;
        // SAFETY: the layout has room for this many stamps.
        unsafe { context.driver.copy(stamps.as_mut_ptr() as u64, from, size_of_val(&stamps[..]))? };
        // Nothing lies between the first two readings, so they give the cost of a reading.
        let overhead = stamps[1].saturating_sub(stamps[0]);
        Ok(stamps[1..]
            .windows(2)
            .map(|pair| Duration::from_nanos(pair[1].saturating_sub(pair[0] + overhead)))
            .collect())
    }
}

impl<D: Driver> SharedByVariants<D> {
    /// Checks the arguments and takes note of them. The caller must keep them borrowed while it runs.
    fn bind(&mut self, arguments: Arguments<'_, '_>) -> Result {
        let miscount = || RunError::Invalid(format!("the program takes {} arguments", self.parameters.len()));
        for (position, &(buffer, role)) in self.parameters.iter().enumerate() {
            let argument = arguments.next().ok_or_else(miscount)?;
            argument.check(&self.program.buffers[buffer], role)?;
            match (&self.layout.staged[position], argument) {
                (Some(staged), argument) => self.staging.bind(position, staged, role, argument)?,
                (None, Argument::Device(slice)) => self.addresses[position] = slice.address(),
                (None, _) => {
                    let complaint =
                        format!("argument {position}, a {role:?} buffer, is not in the GPU's memory");
                    return Err(RunError::Invalid(complaint));
                }
            }
        }
        if arguments.next().is_some() { Err(miscount()) } else { Ok(()) }
    }

    fn alignments(&self) -> impl Iterator<Item = bool> {
        self.addresses.iter().map(|address| address.is_multiple_of(PACK_BYTES as u64))
    }
}

impl<D: Driver> Variant<D> {
    fn new(context: &SharedByVariants<D>, timed: bool) -> Result<Self> {
        let SharedByVariants { driver, host, program, layout, limits, .. } = context;
        let aligned: Vec<_> = context.alignments().collect();
        let mut schedule = lower_for(&**driver, host.as_deref(), program, layout, *limits, &aligned, timed)?;
        lock(&context.families).generalise(&mut schedule.sources);
        let (mut distinct, mut known) = (Vec::new(), FxHashMap::default());
        let mut place = |source| {
            *known.entry(source).or_insert_with_key(|source: &KernelSource| {
                distinct.push(source.clone());
                distinct.len() - 1
            })
        };
        let places: Vec<_> =
            schedule.sources.iter().map(|source| place(source.clone().without_arguments())).collect();

        // cuBLASLt loads its kernels while ours compile.
        let prepare = || schedule.runs.iter().flatten().try_for_each(|op| driver.prepare(&op.work).map(drop));
        let (compiled, prepared) = side_by_side(|| driver.compile(&distinct), prepare);
        let (compiled, ()) = (compiled?, prepared?);
        let bytes = layout.temporary_bytes.saturating_add(schedule.scratch_bytes);
        lock(&context.arena).reserve(&context.own.heap, bytes)?;
        Ok(Self {
            schedule,
            timed,
            aligned,
            recordings: Vec::new(),
            arena: 0,
            functions: places.into_iter().map(|at| compiled[at].clone()).collect(),
            bytes,
        })
    }

    fn resolve(&self, context: &SharedByVariants<D>, Address { space, offset }: Address) -> u64 {
        let start = match space {
            Space::Own => context.own.address,
            Space::Temporaries => self.arena,
            Space::Scratch => self.arena + context.layout.temporary_bytes as u64,
            Space::Tables => context.staging.tables(),
            Space::Argument(position) | Space::Steady(position) => context.addresses[position],
        };
        start + offset as u64
    }

    /// Makes the last recording that for the present addresses.
    fn choose_recording(&mut self, context: &SharedByVariants<D>, arena: u64) -> Result {
        if std::mem::replace(&mut self.arena, arena) != arena {
            self.recordings.clear();
        }
        if let Some(at) = self.recordings.iter().rposition(|it| it.addresses == context.addresses) {
            self.recordings[at..].rotate_left(1);
            return Ok(());
        }
        let nodes = self.schedule.runs.iter().map(Vec::len).sum::<usize>().max(64);
        self.recordings.drain(..self.recordings.len().saturating_sub(MOST_RECORDED_NODES / nodes));
        let graphs = self.record(context)?;
        self.recordings.push(Recording { addresses: context.addresses.clone(), graphs });
        Ok(())
    }

    fn record(&self, context: &SharedByVariants<D>) -> Result<Vec<D::Graph>> {
        let tuning = context.limits.tuning;
        let graphs = self.schedule.runs.iter().map(|run| {
            let slots =
                if tuning.branches && !self.timed { lower::in_branches(run) } else { lower::in_line(run) };
            let nodes = slots.into_iter().map(|GraphSlot { operation, after, urgent }| {
                let DeviceOp { work, pointers, .. } = &run[operation];
                let mut pointers: Vec<_> =
                    pointers.iter().map(|&address| self.resolve(context, address)).collect();
                if let DeviceWork::Kernel { source, .. } | DeviceWork::Pipeline { source, .. } = work {
                    let source = &self.schedule.sources[*source];
                    pointers.resize(source.pointers * source.copies, 0);
                    pointers.extend(source.arguments());
                }
                GraphNode { work: *work, pointers, after, urgent }
            });
            context.driver.record(
                &nodes.collect::<Vec<_>>(),
                &self.functions,
                tuning.early_launch && !self.timed,
            )
        });
        graphs.collect()
    }

    fn run(
        &mut self,
        context: &mut SharedByVariants<D>,
        arguments: Arguments<'_, '_>,
        ranks: &mut Ranks,
    ) -> Result {
        context.bind(arguments)?;
        if context.alignments().zip(&self.aligned).any(|(is, &was)| was && !is) {
            context.driver.finish()?;
            *self = Self::new(context, self.timed)?;
        }
        // No other program's graphs may come between those of this run.
        let arena = context.arena.clone();
        let mut arena = lock(&arena);
        let address = arena.reserve(&context.own.heap, self.bytes)?;
        self.choose_recording(context, address)?;
        // A shortage should show as one, and before any work.
        if let Some(host) = context.host.as_ref().filter(|_| self.schedule.host_bytes > 0) {
            context.driver.queue(|stream| host.reserve(self.schedule.host_bytes, stream))?;
        }
        context.staging.arrange(&context.layout, address);
        context.staging.expect(&context.layout.outbound);
        let outcome = self.follow(&self.schedule.control, context, ranks);
        // A run that has failed must not leave a bucket travelling, as the arena may go.
        (0..ranks.unfinished).for_each(|_| _ = ranks.wait());
        let outcome = outcome
            .and_then(|()| context.staging.wait_for(&context.layout.outbound))
            .and_then(|()| context.staging.outcome());
        if outcome.is_err() || !context.driver.may_overlap() {
            context.driver.finish()?;
        }
        // SAFETY: the arguments that `bind` took are still borrowed, and the outputs have arrived.
        outcome.map(|()| unsafe { context.staging.deliver(&context.layout) })
    }

    fn follow(&self, control: &[HostStep], context: &mut SharedByVariants<D>, ranks: &mut Ranks) -> Result {
        for item in control {
            match item {
                HostStep::Run(run) => self.launch(*run, context)?,
                &HostStep::Start { kind, dtype, bucket, len } => {
                    ranks.start(kind, DeviceBucket { dtype, address: self.resolve(context, bucket), len })?;
                }
                HostStep::Wait => ranks.wait()?,
                HostStep::Attend { attention, pointers } => self.attend(attention, pointers, context)?,
                HostStep::If { test, then, otherwise } => {
                    let holds = self.decide(test, context)?;
                    self.follow(if holds { then } else { otherwise }, context, ranks)?;
                }
                HostStep::While { before, test, body } => loop {
                    self.follow(before, context, ranks)?;
                    if !self.decide(test, context)? {
                        break;
                    }
                    self.follow(body, context, ranks)?;
                },
            }
        }
        Ok(())
    }

    fn launch(&self, run: usize, context: &SharedByVariants<D>) -> Result {
        // SAFETY: the verified program stays inside its buffers. Those that we own wait for the queue
        // before they are freed; `run` waits for it on behalf of the others, unless the stream's
        // owner has promised to.
        unsafe { context.driver.launch(&self.recordings[self.recordings.len() - 1].graphs[run]) }
    }

    fn attend(
        &self,
        attention: &PlainAttention,
        pointers: &[Address],
        context: &SharedByVariants<D>,
    ) -> Result {
        let host = context.host.as_ref().ok_or_else(|| RunError::Invalid("no framework is there".into()))?;
        let pointers = Vec::from_iter(pointers.iter().map(|&address| self.resolve(context, address)));
        // SAFETY: as for a launch, and the driver lends a live stream.
        context.driver.queue(|stream| unsafe { host.attend(attention, &pointers, stream) })
    }

    fn decide(&self, test: &Test, context: &mut SharedByVariants<D>) -> Result<bool> {
        let condition = self.resolve(context, test.condition);
        context.staging.ask(&context.layout.decision, condition);
        self.launch(test.run, context)?;
        context.staging.wait_for(&context.layout.decision)?;
        if test.ends_at_fault {
            context.staging.outcome()?;
        }
        Ok(context.staging.answer())
    }
}
