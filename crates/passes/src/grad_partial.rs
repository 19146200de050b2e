//! The gradient of a partial application, as a partial application of a gradient.

use anfora_ir::{Op, ops};
use anfora_rewrite::Rule;

use crate::built_in::callback;

const PATTERN: &str = "grad(unpack_graph(partial(function, bound...), arguments...), weights..., ...)";

/// The bound values become the leading arguments, so every position moves up by their number. The
/// result has no `partial` inside the `grad`, and so does not match again.
pub fn rules() -> Vec<Rule> {
    let rule = callback("grad_partial_transform", PATTERN, |m| {
        let (bound, arguments, weights) =
            (m.sequence("bound")?, m.sequence("arguments")?, m.sequence("weights")?);
        let Op::Grad(mut grad) = m.root.data().op.clone() else { return None };
        if bound.iter().any(|value| matches!(value.data().op, Op::Spread(_))) {
            return None;
        }
        match &mut grad.positions {
            Some(positions) => positions.iter_mut().for_each(|position| *position += bound.len()),
            None if grad.all => grad.skip += bound.len(),
            None if weights.is_empty() => grad.positions = Some(vec![bound.len()]),
            None => {}
        }
        let unpacked = m.b.apply_exact(ops::UnpackGraph {}, &[&[m["function"]], bound, arguments].concat());
        let gradient = m.b.apply_exact(grad, &[&[unpacked], weights].concat());
        Some(m.b.apply_exact(ops::Partial {}, &[&[gradient], bound].concat()))
    });
    vec![rule.shared()]
}
