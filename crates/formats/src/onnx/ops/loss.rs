//! Losses over classes, which lie along axis 1.

use anfora_ir::{Val, ops};

use super::{OnnxCall, OnnxTable};
use crate::error::Fallible;
use crate::onnx::call::unsupported;

pub const TABLE: OnnxTable = &[
    ("NegativeLogLikelihoodLoss", |n| {
        let x = n.x()?;
        reduced(n, |labels| -x.gather_elements(labels.unsqueeze(1), 1).squeeze(1))
    }),
    ("SoftmaxCrossEntropyLoss", |n| {
        let x = n.x()?;
        let loss = reduced(n, |labels| {
            n.b.apply(ops::CrossEntropy { ignore: None }, &[x.move_axis(1, -1), labels])
        })?;
        Ok(n.b.tuple(&[loss, x.log_softmax(1)]))
    }),
];

/// Weighs and combines the loss of each label, leaving out those that are to be ignored.
fn reduced<'g>(n: &OnnxCall<'_, 'g>, losses: impl FnOnce(Val<'g>) -> Val<'g>) -> Fallible<Val<'g>> {
    let (given, dtype) = (n.input(1)?, n.x()?.dtype());
    let counted = |x: Val<'g>| n.int("ignore_index").map_or(x, |ignored| given.equal(ignored).select(0, x));
    let labels = counted(given);
    let weights =
        n.optional(2).map_or(n.b.full(dtype, &labels.shape(), 1), |weights| weights.gather(labels, 0));
    let losses = counted(losses(labels) * weights);
    match n.text("reduction", "mean") {
        "none" => Ok(losses),
        "sum" => Ok(losses.sum_all()),
        "mean" => Ok(losses.sum_all() / counted(weights).sum_all()),
        other => Err(unsupported("reduction", other)),
    }
}
