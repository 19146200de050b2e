//! Cross-entropy, as the log-probability that a label picks.

use anfora_ir::{Dim, Val, ops};
use anfora_rewrite::{Match, Rule};

use super::{is_last, single_axis};
use crate::built_in::callback;

const ONE_HOT: &str = "
    hot = iota(size=classes, dtype=_) == labels;
    logs = log_softmax(logits);
    sum(either(logs * either(cast(hot, to=_), select(hot, 1, 0)), select(hot, logs, 0)), axes=axes, keep=_)";

/// The pattern that `gather_elements` expands to on a matrix.
const GATHERED: &str = "
    rows = reshape(iota(size=count), shape=[count, 1]);
    gather(reshape(log_softmax(logits), shape=_), rows * width + check_range(labels, high=classes, what=_), clamp=true)";

pub fn rules() -> Vec<Rule> {
    vec![
        callback("recognise_one_hot_cross_entropy", ONE_HOT, |m| {
            let (logits, labels) =
                operands(m).filter(|_| single_axis(m).is_some_and(|axis| is_last(axis, m["logits"])))?;
            // A label that is no class has no hot element, and so no loss.
            let is_class = labels.at_least(0) & labels.less(m.b.size(labels.dtype(), &logits.dim(-1)));
            let loss =
                m.b.apply(ops::CrossEntropy { ignore: Some(-1) }, &[logits, is_class.select(labels, -1)]);
            Some(-loss.reshape(&m.root.shape()))
        })
        .finite(),
        callback("recognise_gathered_cross_entropy", GATHERED, |m| {
            let (logits, labels) = operands(m)?;
            let is_matrix =
                *logits.shape() == [m.attribute("count")?, Dim::from(m.get("width")?.as_uniform()?.as_i64())];
            let is_flat = m.root.input(0).rank() == 1;
            (is_matrix && is_flat)
                .then(|| -m.b.apply(ops::CrossEntropy { ignore: None }, &[logits, labels]).unsqueeze(-1))
        }),
    ]
}

/// The logits and one integer label for each row, if that is what they are.
fn operands<'g>(m: &Match<'g>) -> Option<(Val<'g>, Val<'g>)> {
    let (logits, labels, shape) = (m["logits"], m["labels"], m["logits"].shape());
    let (classes, rows) = shape.split_last()?;
    let fits = *classes == m.attribute::<Dim>("classes")? && *labels.shape() == [rows, &[Dim::ONE]].concat();
    (fits && labels.dtype().is_integer()).then(|| (logits, labels.reshape(rows)))
}
