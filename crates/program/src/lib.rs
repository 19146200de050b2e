//! Targets, kernels and programs: the contract between the planner and the back ends.
//!
//! ```text
//! Device::target -> legalize -> plan -> Program -> Device::load -> Executable
//! ```
//!
//! A [`Program`] knows every size and every address but those of its arguments. It names no device: a back
//! end runs any program that its [`Target`] accepts.

mod attention;
mod conv;
mod device;
mod display;
mod footprint;
mod kernel;
mod matmul;
mod program;
pub mod reference;
pub mod simplify;
mod target;
mod verify;

pub use attention::{Attention, AttentionGradients, Dropout};
pub use conv::{Conv, ConvAxis, ConvResult};
pub use device::{
    Argument, Arguments, Communicator, Device, DeviceBucket, DevicePeers, DeviceSlice, Executable, Peers,
    Rendezvous, RunError, Storage,
};
pub use footprint::{Footprint, Work};
pub use kernel::{Inst, Kernel, Level, Output, Value, View};
pub use matmul::{Destination, Matmul, Ragged};
pub use program::{
    ARENA_ALIGNMENT, Buffer, BufferId, Check, Collective, CollectiveHalf, CollectiveKind, InductionPointer,
    Place, Program, Role, Scatter, Step, StepOperand,
};
pub use target::{Caches, Claim, MatrixUnit, Target, VectorUnit};
