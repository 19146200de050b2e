//! Kernels and programs: what the planner makes and a back end runs.
//!
//! A [`Program`] knows every size and every address but those of its arguments. It names no device:
//! any back end runs any program that passes [`Program::verify`].

mod device;
mod display;
mod footprint;
mod kernel;
mod program;
pub mod reference;
mod verify;

pub use device::{Argument, Arguments, Device, DeviceSlice, Executable, Peers, RunError, Storage};
pub use footprint::{Footprint, Work};
pub use kernel::{Inst, Kernel, Level, Output, Value, View};
pub use program::{
    ARENA_ALIGNMENT, Buffer, BufferId, Check, Destination, InductionPointer, Matmul, Place, Program, Role,
    Scatter, Step,
};
