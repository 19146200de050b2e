//! Cuts long causal attention that the target does not claim into bands of queries, each of which meets only
//! the keys up to its end. That leaves out up to 44% of the work, forward and backward.
//!
//! A hidden score that is NaN no longer reaches the result. Dropout draws by position in the whole, so it
//! prevents this.

use anfora_ir::ops::{FusedAttention, hides_nothing};
use anfora_ir::{DType, Op, Val};

/// Thinner bands make slow matmuls, and more of them spend on the sums of their gradients what they save.
const LEAST_QUERIES: usize = 128;
const MOST_BANDS: usize = 8;

pub fn in_bands<'g>(op: &Op, inputs: &[Val<'g>]) -> Option<Val<'g>> {
    let (whole, is_backward) = match op {
        Op::FusedAttention(forward) => (forward.clone(), false),
        Op::FusedAttentionGrad(backward) => (backward.forward(), true),
        _ => return None,
    };
    let (b, queries, keys) = (inputs[0].builder(), inputs[0].dim(-2).size()?, inputs[1].dim(-2).size()?);
    let count = (queries / LEAST_QUERIES).min(MOST_BANDS);
    if !whole.causal || whole.ratio.0 != 0.0 || !hides_nothing(inputs[3]) || count < 2 || keys < queries {
        return None;
    }
    let (size, masked) = (queries.div_ceil(count), FusedAttention { causal: false, ..whole });
    let band = |start: usize| {
        let end = queries.min(start + size);
        let (positions, own) = (b.iota(DType::I32, end), |x: &Val<'g>| x.slice(-2, start, end - start));
        let visible = positions.at_most(own(&positions.unsqueeze(1)));
        let [key, value] = [inputs[1], inputs[2]].map(|x| x.slice(-2, 0, end));
        let mut operands = vec![own(&inputs[0]), key, value, visible, inputs[4]];
        operands.extend(inputs[5..].iter().map(own));
        b.apply(if is_backward { masked.gradient().into() } else { Op::from(masked.clone()) }, &operands)
    };
    let bands: Vec<_> = (0..queries).step_by(size).map(band).collect();
    let result = |at: usize| {
        let parts = bands.iter().map(|band| band.get(at));
        if !is_backward || at == 0 {
            return Some(b.concat(&parts.collect::<Vec<_>>(), -2));
        }
        let grown =
            |x: Val<'g>, like: Val<'g>| x.pad(-2, 0, like.dim(-2) - x.dim(-2), b.scalar(x.dtype(), 0));
        parts.reduce(|total, part| grown(total, part) + part).map(|total| grown(total, inputs[at]))
    };
    Some(b.tuple(&[result(0)?, result(1)?, result(2)?]))
}
