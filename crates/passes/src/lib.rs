//! The graph passes and their pipeline.
//!
//! Every pass keeps a module's values and its weights' handles. Those up to the stage `differentiate`
//! keep its derivatives too.

mod algebra;
pub mod compare;
mod dead_code;
mod dead_stores;
mod differentiate;
mod pipeline;
mod push_slices;
mod run;
mod specialise;

pub use pipeline::{Pass, STAGES, passes};
pub use run::{Options, Pipeline, Step, optimize, prepare, run_passes, run_until, simplify};
