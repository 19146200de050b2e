//! Rules, and the driver that applies them.

mod driver;
mod rule;
mod trace;

pub use driver::Rewriter;
pub use rule::{Accuracy, Rule, Site};
pub use trace::Trace;
