//! Conventions that several model formats share.

use std::collections::BTreeMap;

use anfora_ir::{Builder, DType, Dim, Initializer, TensorType, Val, WeightData, ops};

use crate::error::{Fallible, ensure};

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

/// The padding, before each spatial axis and then after each, that gives `⌈extent / stride⌉` windows.
/// An odd element goes after, or with `leans_before` before.
pub(crate) fn same_pads(x: Val<'_>, spans: &[usize], strides: &[usize], leans_before: bool) -> Vec<Dim> {
    let totals = spans.iter().zip(strides).enumerate().map(|(at, (&span, &stride))| {
        let extent = x.dim(at + 2);
        ((&extent - 1) / stride * stride + span - extent).maximum(0)
    });
    halves(totals, leans_before)
}

/// Divides each axis's padding between its ends.
pub(crate) fn halves(totals: impl Iterator<Item = Dim>, leans_before: bool) -> Vec<Dim> {
    let (small, large): (Vec<_>, Vec<_>) = totals.map(|total| (&total / 2, &total - &total / 2)).unzip();
    if leans_before { [large, small] } else { [small, large] }.concat()
}

/// The weight that a model's random operators draw from. It is no part of the model's file.
pub(crate) const RANDOM_STATE: &str = "anfora.random_state";

/// A key for random numbers that no other use and no other run shares.
pub(crate) fn random_key(b: &Builder) -> Val<'_> {
    let known = b.module().weight_named(RANDOM_STATE);
    let state = b.weight(known.unwrap_or_else(|| {
        b.add_weight(WeightData {
            name: RANDOM_STATE.into(),
            ty: TensorType::scalar(DType::I64),
            trainable: false,
            initial: Initializer::Uniform { low: 0.0, high: 2f64.powi(53) },
        })
    }));
    let key = state + 1;
    state.assign(key);
    key
}

/// One message for all the operators that a model uses and that cannot be imported.
pub(crate) fn refuse_unsupported<'a>(uses: impl IntoIterator<Item = (String, &'a str)>) -> Fallible<()> {
    let mut nodes = BTreeMap::<String, Vec<&str>>::new();
    uses.into_iter().for_each(|(operator, node)| nodes.entry(operator).or_default().push(node));
    let lines = nodes.iter().map(|(operator, nodes)| match nodes.len() {
        1 => format!("\n  {operator}, in node `{}`", nodes[0]),
        count => format!("\n  {operator}, in node `{}` and {} more", nodes[0], count - 1),
    });
    ensure!(nodes.is_empty(), "these operators are not supported:{}", lines.collect::<String>());
    Ok(())
}
