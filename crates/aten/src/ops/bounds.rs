//! The greater or lesser of some operands, and which of them gets the gradient at a tie.
//!
//! PyTorch has changed that for `clamp`, `fmax` and `fmin`. Where the installed version still gives it all to
//! the first operand, the recorder adds the argument `first_wins`.

use anfora_ir::{Reduction, Val};

use super::AtenTable;
use super::arithmetic::is_nan;
use crate::call::{AtenCall, AtenValue};

pub const TABLE: AtenTable = &[
    ("maximum max.other", |c| c.number(0).max(c.number(1))),
    ("minimum min.other", |c| c.number(0).min(c.number(1))),
    ("fmax", |c| ignoring_nan(c, Val::max)),
    ("fmin", |c| ignoring_nan(c, Val::min)),
    ("clamp clip clamp_min clamp_max", clamp),
];

fn ignoring_nan<'g>(c: &AtenCall<'_, 'g>, choose: fn(Val<'g>, Val<'g>) -> Val<'g>) -> Val<'g> {
    let (a, b) = (c.number(0), c.number(1));
    let is_first = if c.flag("first_wins") { is_nan(b) | a.equal(b) } else { is_nan(b) };
    is_first.select(a, is_nan(a).select(b, choose(a, b)))
}

fn clamp<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let bound = |key, none: Reduction| {
        if c.has(key) { c.number(key) } else { c.b.scalar(c.dtype(), none.identity(c.dtype())) }
    };
    let (x, low, high) = (c.number(0), bound("min", Reduction::Max), bound("max", Reduction::Min));
    if c.flag("first_wins") || !x.dtype().is_float() {
        return x.clamp(low, high);
    }
    let has_tensor = ["min", "max"].iter().any(|&key| matches!(c.kind_of(key), AtenValue::Tensor(_)));
    match (has_tensor, c.has("min"), c.has("max")) {
        (true, true, true) => {
            let at_one_point = x.less(low).select(low, x.greater(high).select(high, x));
            low.equal(high).select(at_one_point, x.max(low).min(high))
        }
        (true, true, false) => x.max(low),
        (true, false, _) => x.min(high),
        (false, true, true) => (x.greater(low) & x.less(high)).select(x, x.clamp(low, high).stop_gradient()),
        (false, true, false) => x.greater(low).select(x, x.max(low).stop_gradient()),
        (false, false, _) => x.less(high).select(x, x.min(high).stop_gradient()),
    }
}
