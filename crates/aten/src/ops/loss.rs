//! Loss functions.

use anfora_ir::ops::{BinaryCrossEntropy, CrossEntropy};
use anfora_ir::{DType, Val};

use super::AtenTable;
use crate::call::AtenCall;

pub const TABLE: AtenTable = &[
    ("cross_entropy_loss", cross_entropy),
    ("nll_loss nll_loss_nd nll_loss2d", |c| {
        let (scores, labels) = (classes_last(c), Labels::new(c));
        let is_label = scores.coordinates(-1, DType::I64).equal(labels.classes.unsqueeze(-1));
        labels.reduce(c, labels.weighted(-is_label.select(scores, 0).sum([-1], false)))
    }),
    ("binary_cross_entropy_with_logits", |c| {
        let (logits, targets) = (c.number(0), c.number(1));
        let losses = c.b.apply(BinaryCrossEntropy {}, &[logits, targets]);
        let boosted =
            c.has("pos_weight").then(|| (c.number("pos_weight") - 1) * targets * (-logits).softplus());
        reduce(c, c.scaled(boosted.map_or(losses, |more| losses + more), "weight"))
    }),
    ("binary_cross_entropy", binary_cross_entropy),
    ("mse_loss", |c| reduce(c, (c.number(0) - c.number(1)).square())),
    ("smooth_l1_loss", |c| match c.real("beta") {
        0.0 => reduce(c, (c.number(0) - c.number(1)).abs()),
        beta => reduce(c, huber(c, beta) / beta),
    }),
    ("huber_loss", |c| reduce(c, huber(c, c.real("delta")))),
];

/// The values of the argument `reduction`.
const NONE: i64 = 0;
pub const MEAN: i64 = 1;

pub fn reduce<'g>(c: &AtenCall<'_, 'g>, losses: Val<'g>) -> Val<'g> {
    match c.int("reduction") {
        NONE => losses,
        MEAN => losses.mean_all(),
        _ => losses.sum_all(),
    }
}

fn huber<'g>(c: &AtenCall<'_, 'g>, delta: f64) -> Val<'g> {
    let error = c.number(0) - c.number(1);
    error.abs().less(delta).select(error.square() * 0.5, (error.abs() - 0.5 * delta) * delta)
}

/// PyTorch bounds the logarithms, and the gradient's denominator in another way.
fn binary_cross_entropy<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (p, targets) = (c.number(0), c.number(1).reshape(&c.number(0).shape()));
    let fixed = p.stop_gradient();
    let losses = (targets - 1) * (-fixed).log1p().max(-100) - targets * fixed.log().max(-100);
    let backward = c.b.lambda("backward", &[p.ty()], |dy| {
        c.b.tuple(&[dy[0] * (p - targets) / (p * (1.0 - p)).max(1e-12), dy[0] * ((-p).log1p() - p.log())])
    });
    reduce(
        c,
        c.scaled(c.b.apply(anfora_ir::ops::CustomGradient {}, &[losses, backward, p, targets]), "weight"),
    )
}

fn class_axis_last(x: Val<'_>) -> Val<'_> {
    if x.rank() > 1 { x.move_axis(1, -1) } else { x }
}

fn classes_last<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    class_axis_last(c.number(0))
}

/// Targets that are the numbers of classes.
struct Labels<'g> {
    given: Val<'g>,
    /// Zero where the target is ignored.
    classes: Val<'g>,
    is_ignored: Val<'g>,
    /// The weight of each target's class.
    weights: Option<Val<'g>>,
}

impl<'g> Labels<'g> {
    fn new(c: &AtenCall<'_, 'g>) -> Self {
        let scores = classes_last(c);
        let given = c.operand(1, DType::I64).reshape(&scores.shape()[..scores.rank().saturating_sub(1)]);
        let is_ignored = given.equal(c.int("ignore_index"));
        let classes = is_ignored.select(0, given).check_range(0, scores.dim(-1), "label");
        let weights = c.has("weight").then(|| c.number("weight").gather_clamped(classes, 0));
        Self { given, classes, is_ignored, weights }
    }

    fn weighted(&self, losses: Val<'g>) -> Val<'g> {
        self.is_ignored.select(0, self.weights.map_or(losses, |weights| losses * weights))
    }

    fn reduce(&self, c: &AtenCall<'_, 'g>, losses: Val<'g>) -> Val<'g> {
        match c.int("reduction") {
            MEAN => losses.sum_all() / self.weighted(c.b.scalar(c.dtype(), 1)).sum_all(),
            _ => reduce(c, losses),
        }
    }
}

fn cross_entropy<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let (logits, is_smoothed) = (classes_last(c), c.literal("label_smoothing") != Some(0.0));
    let kept = || (1.0 - c.operand("label_smoothing", DType::F64)).cast(c.dtype());
    let share = || c.number("label_smoothing") / c.b.size(c.dtype(), &logits.dim(-1));
    let surprise = || -c.scaled(logits.log_softmax(-1), "weight");
    if c.stored(1).dtype().is_float() {
        let targets = class_axis_last(c.number(1));
        let targets = if is_smoothed { targets * kept() + share() } else { targets };
        return reduce(c, (surprise() * targets).sum([-1], false));
    }
    let labels = Labels::new(c);
    let mut losses = c.b.apply(CrossEntropy { ignore: Some(c.int("ignore_index")) }, &[logits, labels.given]);
    if labels.weights.is_some() {
        losses = labels.weighted(losses);
    }
    if is_smoothed {
        losses = losses * kept() + labels.is_ignored.select(0, surprise().sum([-1], false)) * share();
    }
    labels.reduce(c, losses)
}
