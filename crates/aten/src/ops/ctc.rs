//! The loss of connectionist temporal classification.

use anfora_ir::ops::{CumSum, with_gradient_of};
use anfora_ir::{DType, Dim, Val};

use super::AtenTable;
use super::loss::{MEAN, reduce};
use crate::call::{AtenCall, AtenValue};

pub const TABLE: AtenTable = &[("ctc_loss", ctc_loss)];

/// The logarithm of an impossible path's chance. It is finite, so that no gradient is NaN.
const NEVER: f64 = -1e30;

fn log_sum_exp(x: Val<'_>, axis: i64) -> Val<'_> {
    let largest = x.amax([axis], true).stop_gradient();
    ((x - largest).exp().sum([axis], true).log() + largest).squeeze(axis)
}

/// A length for each example, as a column.
fn lengths<'g>(c: &AtenCall<'_, 'g>, key: &str, most: &Dim, what: &str) -> Val<'g> {
    let lengths = match c.get(key) {
        AtenValue::Tensor(x) => x.flatten(0..x.rank()).cast(DType::I64),
        _ => c.b.stack(&c.dims(key).iter().map(|dim| c.b.size(DType::I64, dim)).collect::<Vec<_>>(), 0),
    };
    lengths.check_range(0, most + 1, what).unsqueeze(1)
}

/// Sums over the paths through each example's states: its labels, with a blank on both sides of each.
fn ctc_loss<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (b, targets, blank) = (c.b, c.operand("targets", DType::I64), c.int("blank"));
    let scores = if c.stored(0).rank() == 2 { c.number(0).unsqueeze(1) } else { c.number(0) };
    let (steps, examples) = (scores.dim(0), scores.dim(1));
    let durations = lengths(c, "input_lengths", &steps, "input length");
    let counts = lengths(c, "target_lengths", &targets.dim(-1), "target length");
    let starts = match targets.rank() {
        1 => counts.apply(CumSum { axis: 0.into() }) - counts,
        _ => b.iota(DType::I64, &examples).unsqueeze(1) * b.size(DType::I64, &targets.dim(1)),
    };
    // No path gets through more labels than there are steps.
    let width = targets.dim(-1).minimum(&steps) * 2 + 1;
    let states = b.iota(DType::I64, &width);
    let is_label = (states & 1).equal(1) & (states >> 1).less(counts);
    let given = targets.flatten(0..targets.rank());
    let places = is_label.select(starts + (states >> 1), 0).check_range(0, given.dim(0).maximum(1), "target");
    let labels = is_label.select(given.pad(0, 0, 1, 0).gather_clamped(places, 0), blank);
    let labels = labels.check_range(0, scores.dim(2), "label");

    let earlier =
        |x: Val<'g>, by: i64, value: f64| x.pad(1, by, 0, b.scalar(x.dtype(), value)).slice(1, 0, &width);
    let may_skip = is_label & labels.not_equal(earlier(labels, 2, -1.0));
    let emissions =
        scores.gather_elements(labels.broadcast(&[steps.clone(), examples.clone(), width.clone()]), 2);
    let is_live = b.iota(DType::I64, &steps).unsqueeze(1).unsqueeze(1).less(durations);
    let first = states.equal(0).select(0, b.full(scores.dtype(), &[examples, width.clone()], NEVER));
    let last = b.scan(&[first], &[is_live.select(emissions, 0), is_live], &steps, false, |paths, step| {
        let skipping = may_skip.select(earlier(paths[0], 2, NEVER), NEVER);
        let arrivals = b.stack(&[paths[0], earlier(paths[0], 1, NEVER), skipping], 0);
        vec![step[1].select((log_sum_exp(arrivals, 0) + step[0]).max(NEVER), paths[0])]
    })[0];
    let is_end = states.equal(counts * 2) | states.equal(counts * 2 - 1);
    let losses = -log_sum_exp(is_end.select(last, NEVER), 1);

    // PyTorch's gradient has a further term, which that of `log_softmax` cancels.
    let moving = losses + is_live.select(scores, NEVER).exp().sum([0, 2], false);
    let is_impossible = losses.greater(-NEVER / 2.0);
    let losses = if c.flag("zero_infinity") {
        is_impossible.select(0, with_gradient_of(moving, losses))
    } else {
        let spoiled = moving * is_impossible.select(f64::NAN, b.scalar(losses.dtype(), 1));
        with_gradient_of(spoiled, is_impossible.select(f64::INFINITY, losses))
    };
    reduce(
        c,
        if c.int("reduction") == MEAN { losses / counts.squeeze(1).max(1).cast(c.dtype()) } else { losses },
    )
}
