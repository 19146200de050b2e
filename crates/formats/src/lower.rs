//! Conventions that several model formats share.

use anfora_ir::{Dim, Val, ops};

/// Files write a bound at least this far out to mean the end of an axis.
const UNBOUNDED: i64 = i32::MAX as i64;

/// A position that counts from the end if it is negative.
pub(crate) fn wrapped(position: &Dim, extent: &Dim) -> Dim {
    let is_negative = (position * -1).maximum(0).minimum(1);
    position + is_negative * extent
}

/// Python's `x[start:end:step]` along one axis.
pub(crate) fn slice<'g>(x: Val<'g>, axis: i64, start: &Dim, end: &Dim, step: i64) -> Val<'g> {
    let (extent, step) = (x.dim(axis), step.clamp(-UNBOUNDED, UNBOUNDED));
    let (low, high) = if step > 0 { (Dim::ZERO, extent.clone()) } else { ((-1).into(), &extent - 1) };
    let bounded = |position: &Dim| match position.known() {
        Some(UNBOUNDED..) => high.clone(),
        Some(far) if far <= -UNBOUNDED => low.clone(),
        Some(..0) => (position + &extent).maximum(&low),
        _ => wrapped(position, &extent).maximum(&low).minimum(&high),
    };
    let (start, end) = (bounded(start), bounded(end));
    let size = (((end - &start) * step.signum() + (step.abs() - 1)) / step.abs()).maximum(0);
    if size == extent && step == 1 { x } else { x.apply(ops::Slice { axis: axis.into(), start, size, step }) }
}
