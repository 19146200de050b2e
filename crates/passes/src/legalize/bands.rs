//! Cuts long attention that the target does not claim into bands of queries.
//!
//! If it is causal, each band meets only the keys up to its end. That leaves out up to 44% of the work, and a hidden
//! score that is NaN no longer reaches the result. If even one head's scores are huge, a band is a loop over blocks of
//! queries, so memory is linear in the length.

use std::ops::Range;

use anfora_ir::ops::{FusedAttention, hides_nothing};
use anfora_ir::{DType, Dim, Op, Val};
use anfora_program::Target;

/// Thinner bands and blocks make slow matmuls, and more bands spend on the sums of their gradients what they save.
const LEAST_QUERIES: usize = 128;
const MOST_BANDS: usize = 8;

/// The most scores of one head that are left to the planner's blocks, and the scores of a block here.
fn limits(target: &Target) -> [usize; 2] {
    const FILL_A_GPU: usize = 1 << 26;
    if target.caches.private == 0 {
        [FILL_A_GPU; 2]
    } else {
        [32 * target.caches.private, target.caches.private]
    }
}

pub fn in_bands<'g>(op: &Op, inputs: &[Val<'g>], target: &Target) -> Option<Val<'g>> {
    let whole = match op {
        Op::FusedAttention(forward) => forward.clone(),
        Op::FusedAttentionGrad(backward) => backward.forward(),
        _ => return None,
    };
    let [heads @ .., queries, _] = &inputs[0].tensor_type().sizes()?[..] else { return None };
    let (heads, queries, keys) = (heads.iter().product::<usize>(), *queries, inputs[1].dim(-2).size()?);
    let [most_scores, block_scores] = limits(target);
    let fitting = block_scores.checked_div(heads.checked_mul(keys)?)?;
    let block = (queries.checked_mul(keys)? > most_scores)
        .then_some((fitting / LEAST_QUERIES).max(1) * LEAST_QUERIES);
    let count = if whole.causal { (queries / LEAST_QUERIES).clamp(1, MOST_BANDS) } else { 1 };
    if count == 1 && block.is_none() {
        return None;
    }
    let unit = block.unwrap_or(1);
    let mut ends: Vec<_> = (0..queries).step_by(queries.div_ceil(count).next_multiple_of(unit)).collect();
    ends.extend([queries / unit * unit, queries]);
    ends.dedup();
    let (b, mut bands, mut sums) = (inputs[0].builder(), Vec::new(), Vec::new());
    for (&start, &end) in ends.iter().zip(&ends[1..]) {
        let band = Band { whole: &whole, inputs, keys: if whole.causal { end.min(keys) } else { keys } };
        sums = band.widened(&sums);
        let mut results = match block.filter(|&block| end - start > block) {
            Some(block) => band.in_blocks(&sums, start..end, block),
            None => band.attend(&sums, |x| x.slice(-2, start, end - start)),
        };
        bands.push(results.split_off(sums.len()));
        sums = results;
    }
    let joined = |at: usize| b.concat(&bands.iter().map(|band| band[at]).collect::<Vec<_>>(), -2);
    let sums = Band { whole: &whole, inputs, keys }.widened(&sums);
    Some(b.tuple(&(0..3 - sums.len()).map(joined).chain(sums).collect::<Vec<_>>()))
}

/// Attention on the first so many `keys`. Its `sums` are the gradients of those and of their values, from the
/// queries so far. The forward pass has none.
struct Band<'a, 'g> {
    whole: &'a FusedAttention,
    inputs: &'a [Val<'g>],
    keys: usize,
}

impl<'g> Band<'_, 'g> {
    fn seen(&self, at: usize) -> Val<'g> {
        self.inputs[at].slice(-2, 0, self.keys)
    }

    /// The sums of a band with fewer keys, or of none, with zeros for the others.
    fn widened(&self, sums: &[Val<'g>]) -> Vec<Val<'g>> {
        let is_backward = self.inputs.len() > 5;
        let widen = |at: usize| match sums.get(at - 1) {
            Some(x) => x.pad(-2, 0, Dim::from(self.keys) - x.dim(-2), x.builder().scalar(x.dtype(), 0)),
            None => self.seen(at).zeros_like(),
        };
        [1, 2].into_iter().filter(|_| is_backward).map(widen).collect()
    }

    /// The new sums, and then the results for the queries that `own` picks from anything with a row for each.
    fn attend(&self, sums: &[Val<'g>], own: impl Fn(Val<'g>) -> Val<'g>) -> Vec<Val<'g>> {
        let (inputs, query, b) = (self.inputs, self.inputs[0], self.inputs[0].builder());
        let (columns, mut mask) = (b.iota(DType::I32, self.keys), inputs[3]);
        if mask.rank() >= 1 && mask.dim(-1) != 1 {
            mask = mask.slice(-1, 0, self.keys);
        }
        if mask.rank() >= 2 && mask.dim(-2) != 1 {
            mask = own(mask);
        }
        if self.whole.causal {
            let visible = columns.at_most(own(query.coordinates(-2, DType::I32)));
            mask = match mask.dtype() {
                _ if hides_nothing(inputs[3]) => visible,
                DType::Bool => visible & mask,
                _ => visible.select(mask, f64::NEG_INFINITY),
            };
        }
        let mut operands = vec![own(query), self.seen(1), self.seen(2), mask, inputs[4]];
        operands.extend(inputs[5..].iter().copied().map(&own));
        let rows = b.positions(&[&query.shape()[..query.rank() - 1], &[Dim::ONE]].concat());
        let positions = own(rows) * b.size(DType::I32, &inputs[1].dim(-2)) + columns;
        let results =
            FusedAttention { causal: false, ..self.whole.clone() }.expansion(&operands, Some(positions));
        let (by_row, terms) = results.split_at(3 - sums.len());
        sums.iter().zip(terms).map(|(&sum, &term)| sum + term).chain(by_row.iter().copied()).collect()
    }

    fn in_blocks(&self, sums: &[Val<'g>], queries: Range<usize>, block: usize) -> Vec<Val<'g>> {
        let (b, count) = (self.inputs[0].builder(), queries.len() / block);
        let rows = b.iota(DType::I32, queries.end).slice(0, queries.start, queries.len());
        let mut results =
            b.scan(sums, &[rows.reshape(&[count.into(), block.into()])], count, false, |sums, rows| {
                self.attend(sums, |x| x.gather_clamped(rows[0], -2))
            });
        for x in &mut results[sums.len()..] {
            *x = x.move_axis(0, -3).flatten(x.rank() - 3..x.rank() - 1);
        }
        results
    }
}
