//! A training compiler: a model, its gradients and its optimizer become one program of fused native
//! kernels.
//!
//! This crate is the public API, and drives the pipeline. It takes a module from `anfora-formats` or the
//! builder, adds the loss, the gradients and the optimizer, and hands that step to `anfora-passes`, then to
//! `anfora-plan` for each batch shape, and then to a back end. The command, Python and C all call it.
//!
//! A *weight* is any tensor that a model keeps between calls: a *parameter*, which an optimizer trains, or
//! a *buffer*, such as a running mean. A *slot* is an optimizer's state for one parameter.
//!
//! ```
//! use anfora::{Loss, Model, Optimizer, Options, Tensor, Trainer};
//!
//! let text = "weight w: f32[2] = 0;  fn main(x: f32[n, 2]) { x @ w }";
//! let model = Model::parse(text, &Options::default())?;
//! let mut trainer = Trainer::new(&model, Loss::MeanSquared, Optimizer::new("sgd")?.with("lr", 0.5)?)?;
//! let batch = [Tensor::new(&[2, 2], &[1f32, 0., 0., 1.])?, Tensor::new(&[2], &[3f32, -1.])?];
//! for _ in 0..30 {
//!     trainer.step(&batch)?;
//! }
//! assert!(trainer.loss(&batch)? < 1e-9);
//! # Ok::<(), anfora::Error>(())
//! ```

mod additions;
mod ending;
#[doc(hidden)]
pub mod engine;
mod error;
mod files;
mod head;
mod inspect;
mod lora;
mod loss;
mod mixed_precision;
mod model;
mod objective;
mod optimizer;
mod options;
mod pattern;
mod predict;
mod ranks;
mod rebuild;
mod recipe;
mod rows;
mod saved;
mod schedule;
mod trainer;

pub use anfora_core::{DType, Scalar, Tensor};
#[doc(hidden)]
pub use anfora_program::CollectiveKind;
pub use ending::{Activation, Ending};
pub use error::Error;
pub use inspect::{Fault, Verification};
pub use loss::Loss;
pub use mixed_precision::Precision;
pub use model::{Model, Port};
pub use objective::IGNORED_LABEL;
pub use optimizer::Optimizer;
pub use options::{Device, Options};
pub use ranks::Collective;
pub use recipe::Recipe;
pub use schedule::{Decay, Schedule};
pub use trainer::{Scores, Trainer};

/// What it takes to build a model in Rust.
pub mod ir {
    pub use anfora_ir::{
        Attr, Axis, Builder, Dim, Error, Graph, Initializer, Module, Op, Operand, Origin, Real, TensorType,
        Type, Val, Weight, WeightData, ops,
    };
}

/// What it takes to write a pass. Rules join the pipeline through [`Options::rules`].
pub mod rewrite {
    pub use anfora_passes::{split_node, with_split_token};
    pub use anfora_rewrite::{
        Accuracy, Attempt, AttrPattern, CounterExample, Match, Pattern, Rewriter, Rule, Site, Trace, Verdict,
        parse_rules,
    };

    /// Reads a file of rules.
    pub fn read_rules(path: impl AsRef<std::path::Path>) -> Result<Vec<Rule>, crate::Error> {
        let name = path.as_ref().display().to_string();
        let text =
            std::fs::read_to_string(path).map_err(|why| crate::Error::File(format!("{name}: {why}")))?;
        Ok(parse_rules(&name, &text)?)
    }
}
