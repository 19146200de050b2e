//! The one place where a training step is built, compiled and run. Every front end goes through it.
//! It is not a stable interface.

mod bound;
mod buckets;
mod compiled;
mod external;
mod intrinsic;
mod padding;
mod split;
mod step;

pub use anfora_core::{require_room, set_interrupt_test};
pub use anfora_program::{
    Argument, Arguments, Communicator, DeviceBucket, DeviceSlice, Role, RunError, Storage,
};
pub use bound::Bound;
pub use buckets::Buckets;
pub(crate) use buckets::ShapeHistory;
pub use compiled::{Compiled, Compiler, Steady};
pub use external::{ExternalGraph, ExternalPart, ExternalStep};
pub use intrinsic::intrinsic;
pub use split::{Split, gradient_module, split_gradient};
pub(crate) use step::{Companions, MASTER, Ownership, owned_step};
pub use step::{GRADIENT_SUM, OptimizerSlot, ParameterGroup, StepSpec, TrainingStep, training_step};

pub use crate::files::read_module;
pub use crate::inspect::explain_module;
pub use crate::optimizer::{ALGORITHMS, Algorithm, OptimizerForm, Setting, SettingBounds};
pub use crate::ranks::{Agreement, Digest, ProcessGroup, Proposal, Shards, Share};
