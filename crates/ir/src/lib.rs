//! The ANF IR: graphs, operators, builder, verifier, text form and reference evaluator.
//!
//! A [`Module`] holds graphs and weights. A graph has parameters and one result, and only what the
//! result reaches is alive. Graphs are closed: a closure is a graph partially applied to the values
//! that it captures. Order between effects is a data edge, a state token; no pass may rely on the
//! numbering of nodes.

mod attribute;
mod builder;
mod dim;
mod error;
pub mod eval;
mod gradient;
mod module;
mod node;
mod operator;
pub mod ops;
pub mod text;
mod types;
mod verify;
mod walk;
mod weight;

pub use anfora_core::{Binary, DType, Reduction, Scalar, Tensor, Unary, require_room};
pub use attribute::{Attr, Attribute, Axis, Real};
pub use builder::{Builder, Operand, Val};
pub use dim::{Bindings, Dim, MAX_FACTORS};
pub use error::{Error, Origin};
pub use gradient::{Backward, Gradients};
pub use module::{Graph, GraphData, Module};
pub use node::{Inputs, Node, NodeData, Operation};
pub use operator::{Class, Declaration, Operator};
pub use ops::Op;
pub use types::{Effect, MAX_RANK, Shape, Signature, TensorType, Type, broadcast_shapes, check_nesting};
pub use walk::post_order;
pub use weight::{Initializer, Weight, WeightData};

/// Items separated by commas.
pub(crate) fn list<T: std::fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
