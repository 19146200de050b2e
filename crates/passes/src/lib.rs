//! The graph passes and their pipeline. They take a module from an importer, and leave one that the planner
//! can lower for a target.
//!
//! Every pass keeps a module's values and its weights' handles. Those up to the stage `differentiate`
//! keep its derivatives too.

mod algebra;
mod built_in;
mod dead_code;
mod dead_stores;
mod differentiate;
mod fuse;
mod grad_partial;
mod legalize;
mod live_rows;
mod padding;
mod pipeline;
mod push_slices;
mod recognise;
mod run;
mod specialise;

pub use anfora_rewrite::compare;
pub use fuse::split::{split_node, with_split_token};
pub use legalize::SWITCHES;
pub use live_rows::SEED;
pub use padding::{Complaint, PaddedModule, pad};
pub use pipeline::{Pass, STAGES, passes};
pub use run::{Options, PassRun, Pipeline, optimize, prepare, run_passes, run_until, simplify};
