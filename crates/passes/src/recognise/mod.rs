//! Finds composites that arrive written out, so that they get their own gradients and kernels.
//!
//! The patterns are written for canonical graphs: `pow(x, 2)` is `x * x` by now, and a constant that
//! has one value is a scalar. None of them goes through a `stop_gradient`.

pub mod activation;
pub mod attention;
pub mod loss;
pub mod norm;

use anfora_ir::{Axis, Val};
use anfora_rewrite::Match;

/// The one axis in the attribute variable `axes`.
fn single_axis(m: &Match<'_>) -> Option<Axis> {
    if let [axis] = m.attribute::<Vec<Axis>>("axes")?[..] { Some(axis) } else { None }
}

fn is_last(axis: Axis, of: Val<'_>) -> bool {
    axis.index() + 1 == of.rank()
}
