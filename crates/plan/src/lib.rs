//! Fusion, scheduling and memory planning: from a graph with known sizes to a [`Program`].
//!
//! 1. [`lower`] expands composites into a graph of array operations, where views are strides and
//!    effects are stores.
//! 2. [`cluster`] groups the operations that can share one sweep over memory, after [`recompute`] has
//!    duplicated those that are cheaper to repeat than to store.
//! 3. [`schedule`] orders the groups so that updates happen in place.
//! 4. [`emit`] writes a step for each group, and [`memory`] packs their buffers into one arena.

mod cluster;
mod domain;
mod emit;
mod graph;
mod kernel;
mod layout;
mod lower;
mod memory;
mod recompute;
mod schedule;

use anfora_ir::ops::CheckRange;
use anfora_ir::{Error, Module, Origin, TensorType};
use anfora_program::Program;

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
    /// Whether a matrix product hands its blocks to the kernel that uses them.
    pub epilogues: bool,
    /// How many bytes of dead buffers the arena leaves unused, the latest to die. A step that reuses
    /// room must wait for its last user, which matters to a device that runs steps side by side.
    pub resting_bytes: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { fuse: true, epilogues: true, resting_bytes: 0 }
    }
}

/// Plans a module with no symbols, whose functions are known and whose branches and loops are pure.
pub fn plan(module: &Module, options: Options) -> Result<Plan, Error> {
    let mut lowered = lower::lower(module)?;
    if options.fuse {
        recompute::duplicate_cheap_values(&mut lowered.graph, &lowered.entry);
    }
    let (mut program, origins) = emit::emit(&lowered.graph, &lowered.entry, &lowered.arguments, options);
    memory::assign_arena(&mut program, options.resting_bytes);
    Ok(Plan { program, outputs: lowered.outputs, checks: lowered.checks, origins })
}
