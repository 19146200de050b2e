use anfora_ir::{Real, Val, ops};
use anfora_rewrite::{Match, Rule};

use crate::built_in::callback;

const SCORES: &str = "product = query @ keys; scores = either(product * factor, product / divisor, product);";

pub fn rules() -> Vec<Rule> {
    let weighted = |masked: &str| {
        format!(
            "{SCORES} p = softmax({masked}, zero_if_masked=zero_if_masked);
             either(dropout(p, random_key, ratio=ratio, site=site), p) @ value"
        )
    };
    vec![
        callback("recognise_attention", &weighted("either(scores + mask, scores)"), |m| {
            attention(m, m.get("mask"))
        }),
        // The composite adds minus infinity, which does not hide a score that is NaN.
        callback(
            "recognise_hiding_attention",
            &weighted("either(select(shown, scores, -inf), select(hidden, -inf, scores))"),
            |m| attention(m, m.get("shown").or_else(|| m.get("hidden").map(|hidden| !hidden))),
        )
        .finite(),
    ]
}

fn attention<'g>(m: &Match<'g>, mask: Option<Val<'g>>) -> Option<Val<'g>> {
    let scale = match (m.get("factor"), m.get("divisor")) {
        (Some(_), _) => m.number("factor")?,
        (_, Some(_)) => 1.0 / m.number("divisor")?,
        _ => 1.0,
    };
    if !scale.is_normal() || ["query", "keys", "value"].iter().any(|&name| m[name].rank() < 2) {
        return None;
    }
    let op = ops::Attention {
        scale: Some(Real(scale)),
        causal: false,
        zero_if_masked: m.attribute("zero_if_masked")?,
    };
    let operands: Vec<_> = [m["query"], m["keys"].t(), m["value"]].into_iter().chain(mask).collect();
    let Some(random_key) = m.get("random_key") else { return Some(m.b.apply(op, &operands)) };
    let dropout = ops::Dropout { ratio: m.attribute("ratio")?, site: m.attribute("site")? };
    // Some shapes have no fused form, and would match for ever.
    let fused = op.with_dropout(&operands, Some((&dropout, random_key)));
    (!matches!(fused.data().op, anfora_ir::Op::MatMul(_))).then_some(fused)
}
