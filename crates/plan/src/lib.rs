//! The planner: fusion, scheduling and memory planning. It takes a module that has been legalized for a
//! [`Target`], with known sizes, and gives the [`Program`] that the target's back end loads.
//!
//! 1. [`lower`] makes a graph of array operations, where views are strides and
//!    effects are stores.
//! 2. [`cluster`] groups the operations that can share one sweep over memory, after [`duplicate`],
//!    [`rematerialise`] and [`decode`] have copied those that are cheaper to repeat than to store, and
//!    [`epilogue`] and [`redirect`] have settled what libraries and attention write.
//! 3. [`schedule`] orders the groups so that updates happen in place, and [`emit`] writes a step for each.
//! 4. [`block`] turns chains of steps into loops over blocks, and [`recompute`] repeats steps to save memory.
//! 5. [`in_place`] lets results replace operands, [`memory`] packs the buffers into one arena, and
//!    [`check`] proves the result.

mod block;
mod check;
mod cluster;
mod decode;
mod domain;
mod duplicate;
mod emit;
mod epilogue;
mod graph;
mod in_place;
mod kernel;
mod layout;
mod lifetimes;
mod lower;
mod memory;
mod min_cut;
mod recompute;
mod redirect;
mod rematerialise;
mod schedule;

use anfora_ir::ops::CheckRange;
use anfora_ir::{Error, Module, Origin, TensorType};
use anfora_program::{BufferId, Program, Target};
pub use block::Blocks;
pub use min_cut::Network;
use recompute::Recomputation;
use rustc_hash::FxHashSet;

/// A program and what its caller needs to know.
pub struct Plan {
    /// Its arguments are the entry graph's parameters, then the outputs, then every weight.
    pub program: Program,
    /// The tensors of the entry graph's result, with tuples flattened.
    pub outputs: Vec<TensorType>,
    /// By the `id` of the program's checks.
    pub checks: Vec<CheckSite>,
    /// Where the work of each outermost step came from.
    pub origins: Vec<Vec<Origin>>,
}

pub struct CheckSite {
    pub op: CheckRange,
    pub shape: Vec<usize>,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether operations share kernels.
    pub fuse: bool,
    /// Whether a matmul hands its blocks to the kernel that uses them.
    pub epilogues: bool,
    /// From so many results on, a library's matmul does so too.
    pub library_epilogues_from: Option<usize>,
    /// From so many points on, a kernel computes again what is cheaper to compute than to load.
    pub rematerialise_from: Option<usize>,
    /// From so many multiplications on, if no side is shorter than the second number, a library's matmul gets
    /// operands and a result with aligned rows.
    pub align_from: (usize, usize),
    /// From so many elements on, no cache holds a mask, and each head computes it for itself if that is cheap.
    pub huge_mask: usize,
    /// Whether an embedding's gradient stays a list of rows.
    pub sparse_rows: bool,
    /// How chains of steps are run in blocks, if they are.
    pub blocks: Option<Blocks>,
    /// From so many bytes on, a kernel may write over an operand that nothing needs any more.
    pub in_place_from: Option<usize>,
    /// The most bytes that a run may take. Values are recomputed to meet it.
    pub memory_budget: Option<usize>,
    /// Without a budget, values are recomputed to bring the arena down to this many bytes, or as near as can be.
    pub memory_target: Option<usize>,
    /// The part of that budget which is not for the arena.
    pub reserved_bytes: usize,
    /// How many bytes of dead buffers the arena leaves unused, the latest to die. A step that reuses
    /// room must wait for its last user, which matters to a device that runs steps side by side.
    pub resting_bytes: usize,
    /// From this size on, a copy that repeats its source's elements, as im2col does, is made again for each
    /// user. Its source is quicker to read than it is.
    pub shared_copy_bytes: usize,
    /// Whether there are other ranks. If not, a collective gives its operand.
    pub has_peers: bool,
}

impl Options {
    /// Every optimisation that suits the target.
    pub fn of(target: &Target) -> Self {
        /// Enough that reuse seldom ties one branch of a step to another.
        const RESTING_BYTES: usize = 32 << 20;
        /// A smaller kernel waits on its launch or finds its operands in the cache, and so not on memory.
        const MEMORY_BOUND_POINTS: usize = 1 << 18;
        let has_cache = target.caches.private > 0;
        Self {
            fuse: true,
            epilogues: true,
            library_epilogues_from: target.epilogues_from(),
            rematerialise_from: Some(MEMORY_BOUND_POINTS),
            align_from: (1 << 28, 64),
            huge_mask: 1 << 24,
            sparse_rows: true,
            blocks: Some(Blocks::of(target)),
            in_place_from: Some(if target.overlaps_steps { RESTING_BYTES / 2 } else { 0 }),
            memory_budget: None,
            memory_target: None,
            reserved_bytes: 0,
            resting_bytes: if target.overlaps_steps { RESTING_BYTES } else { 0 },
            shared_copy_bytes: if has_cache { 4 * target.caches.private } else { usize::MAX },
            has_peers: false,
        }
    }
}

/// Plans a module that has been legalized for `target`: it has no symbols, its functions are known, and its
/// branches and loops are pure.
pub fn plan(module: &Module, target: &Target, options: Options) -> Result<Plan, Error> {
    require_room(module.node_count())?;
    let mut lowered = lower::lower(module, target, options)?;
    require_room(lowered.graph.nodes.len())?;
    decode::decode_for_each_matmul(&mut lowered.graph, &lowered.entry);
    if options.fuse {
        redirect::redirect_attention(&mut lowered.graph, &lowered.entry);
        epilogue::close_for_libraries(&mut lowered.graph, &lowered.entry, target);
        duplicate::duplicate_cheap_values(&mut lowered.graph, &lowered.entry, options.huge_mask);
        rematerialise::rematerialise(&mut lowered.graph, &lowered.entry, target, options);
    }
    let emit::Emitted { program, origins, decoded } =
        emit::emit(&lowered.graph, &lowered.entry, &lowered.arguments, options);
    let mut plan = Plan { program, outputs: lowered.outputs, checks: lowered.checks, origins };
    if let Some(sizes) = options.blocks {
        plan.block(sizes, &decoded);
    }
    match options.memory_budget.or(options.memory_target) {
        Some(budget) => plan.fit(budget, options)?,
        None => place(&mut plan.program, options),
    }
    check::check_memory(&plan.program).map_err(|why| {
        Error::new(&Origin::new("the planner"), format!("a fault in Anfora was caught: {why}"))
    })?;
    Ok(plan)
}

/// Refuses to go on without the memory that planning and loading this many nodes usually takes.
fn require_room(nodes: usize) -> Result<(), Error> {
    const BYTES_PER_NODE: usize = 1536;
    anfora_core::require_room(nodes.saturating_mul(BYTES_PER_NODE), "planning the step")
        .map_err(|why| Error::new(&Origin::new("the planner"), why))
}

fn place(program: &mut Program, options: Options) {
    if let Some(least_bytes) = options.in_place_from {
        in_place::reuse_in_place(program, least_bytes);
    }
    memory::assign_arena(program, options.resting_bytes);
}

impl Plan {
    /// Takes a program whose steps are this one's, at these positions.
    fn adopt(&mut self, (program, sources): (Program, Vec<usize>)) {
        self.origins = sources.into_iter().map(|at| self.origins[at].clone()).collect();
        self.program = program;
    }

    fn block(&mut self, sizes: Blocks, decoded: &FxHashSet<BufferId>) {
        let steps = block::block(std::mem::take(&mut self.program.steps), &mut self.program, sizes, decoded);
        let origins = |sources: Vec<usize>| {
            let mut origins: Vec<_> = sources.into_iter().flat_map(|at| &self.origins[at]).cloned().collect();
            origins.dedup();
            origins
        };
        (self.program.steps, self.origins) =
            steps.into_iter().map(|(step, sources)| (step, origins(sources))).unzip();
    }

    /// Recomputes ever more until the arena fits the budget.
    fn fit(&mut self, budget: usize, options: Options) -> Result<(), Error> {
        let (mut recomputation, mut least) = (Recomputation::new(&self.program), usize::MAX);
        loop {
            let (mut program, sources) = recomputation.apply();
            place(&mut program, Options { resting_bytes: 0, ..options });
            let needed = program.arena_bytes.saturating_add(options.reserved_bytes);
            let Some(excess) = needed.checked_sub(budget).filter(|&excess| excess > 0) else {
                self.adopt((program, sources));
                return Ok(());
            };
            least = least.min(needed);
            if !recomputation.drop_down_to(recomputation.peak().saturating_sub(excess)) {
                if options.memory_budget.is_none() {
                    self.adopt((program, sources));
                    return Ok(());
                }
                let [least, budget] = [least, budget].map(|bytes| bytes as f64 / 1e6);
                let why = format!(
                    "the step needs {least:.3} MB for temporaries even with recomputation, but may take only \
                     {budget:.3} MB; raise the budget or use smaller batches"
                );
                return Err(Error::new(&Origin::new("the memory budget"), why));
            }
        }
    }
}
