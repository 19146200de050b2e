//! Losses, one value for each example.

use crate::operator::operator;
use crate::{Backward, Builder, DType, Gradients, Operator, Val};

operator! {
    /// `-log softmax(logits)[label]`, with the classes along the last axis. A label that is neither a
    /// class nor `ignore` fails the run; one that is `ignore` gives no loss and no gradient.
    CrossEntropy = "cross_entropy"("logits, labels") { ignore: Option<i64> = None }
}

impl CrossEntropy {
    /// `value`, which has one element for each label, or zero where the label is ignored.
    fn unless_ignored<'g>(&self, labels: Val<'g>, value: Val<'g>) -> Val<'g> {
        self.ignore.map_or(value, |ignore| labels.equal(ignore).select(0, value))
    }

    fn is_label<'g>(&self, logits: Val<'g>, labels: Val<'g>) -> Val<'g> {
        let checked = self.unless_ignored(labels, labels).check_range(0, logits.dim(-1), "label");
        logits.coordinates(-1, DType::I32).equal(checked.cast(DType::I32).unsqueeze(-1))
    }
}

impl Operator for CrossEntropy {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (logits, labels) = (inputs[0], inputs[1]);
        let expected = logits.tensor_type().replace_axis(logits.axis(-1), &[]).with_dtype(labels.dtype());
        if !expected.may_equal(&labels.tensor_type()) || !labels.dtype().is_integer() {
            return Some(b.fail(format!("the labels must be integers of shape {:?}", expected.shape)));
        }
        let shifted = logits - logits.amax([-1], true);
        let picked = self.is_label(logits, labels).select(shifted, 0).sum([-1], false);
        Some(self.unless_ignored(labels, shifted.exp().sum([-1], false).log() - picked))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (logits, labels) = (call.inputs[0], call.inputs[1]);
        let probabilities = logits.softmax(-1);
        let error = self.is_label(logits, labels).select(probabilities - 1, probabilities);
        Some(vec![Some(error * self.unless_ignored(labels, call.dy).unsqueeze(-1)), None])
    }
}

operator! {
    /// The cross-entropy of `sigmoid(logits)` against probabilities of the same shape.
    BinaryCrossEntropy = "binary_cross_entropy"("logits, targets")
}

impl Operator for BinaryCrossEntropy {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (logits, targets) = (inputs[0], inputs[1]);
        if !logits.ty().may_equal(&targets.ty()) {
            return Some(b.fail("the targets must have the type of the logits"));
        }
        Some(logits.max(0) - logits * targets + (-logits.abs()).exp().log1p())
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let (logits, targets) = (call.inputs[0], call.inputs[1]);
        Some(vec![call.of(0, || call.dy * (logits.sigmoid() - targets)), call.of(1, || -call.dy * logits)])
    }
}
