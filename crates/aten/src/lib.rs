//! Turns a recorded tape of PyTorch's ATen calls into an IR module.
//!
//! It is a front end, at the start of the pipeline. `anfora.torch` records the tape in Python, and the
//! module goes on to the passes. Each ATen operator is lowered here, or else by PyTorch's decompositions.
//!
//! The tape is imperative: tensors are views of one another, and calls write to them. The module is
//! functional, and assigns to each weight that the tape has changed once, at its end.
//!
//! Invariant: every value has the type that PyTorch gave it, or the import fails. Nothing here knows
//! about Python.

mod autograd;
mod call;
mod control;
mod import;
mod memory;
mod numbers;
mod ops;
mod tape;
mod view;

pub use import::{ImportedTape, Intrinsics, import};
pub use ops::is_supported;
