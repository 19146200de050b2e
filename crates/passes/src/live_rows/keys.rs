//! Finds the keys that count in an attention, fused or written out.

use anfora_ir::{DType, Node, Op, Reduction, Val};
use rustc_hash::{FxHashMap, FxHashSet};

use super::analysis::{Analysis, shape};
use super::finite::{is_along_rows, shift_by_largest};
use super::region::Region;

/// A key is hidden if an additive mask puts it this far below another.
const HIDDEN: f64 = 1e8;

/// The layers of a model share these, or a formula would grow with each.
#[derive(Default)]
pub struct KeyMasks {
    /// By a mask, and the rank of its scores.
    seen: FxHashMap<(Node, usize), Region>,
    /// By some queries, and the shape of their scores.
    earlier: FxHashMap<(Region, Vec<usize>), Region>,
    /// The sources of those, with the length of their rows. Each row is true up to some key, and false after it.
    prefixes: FxHashSet<(Node, usize)>,
}

impl<'g> Analysis<'g> {
    /// The keys that any of these queries sees, as a region of the keys or the values.
    pub fn keys_of(&mut self, attention: Val<'g>, is_causal: bool, queries: &Region) -> Region {
        let (keys, mask) = (shape(attention.input(1)), attention.input(3));
        let mut scores = shape(attention.input(0));
        let (rank, length) = (scores.len(), keys[keys.len() - 2]);
        scores[rank - 1] = length;
        // A query whose earlier keys are all far below a later one still sees them.
        let mut region =
            if is_causal && mask.dtype().is_float() { Region::all() } else { self.seen(mask, rank) };
        if is_causal {
            region = region.and(&self.not_after(queries, &scores));
        }
        if region.is_all() || !self.finite.holds(attention) {
            return Region::all();
        }
        let [from, to] = [&[1, 1, length][..], &[length, 1]].map(|last| [&keys[..rank - 3], last].concat());
        self.masks.reshaped(&region, &from, &to)
    }

    /// For a softmax's largest score, or for its exponentials, the scores that are not hidden by a mask that was added.
    pub fn unhidden_scores(&mut self, y: Val<'g>) -> Region {
        let (largest, scores) = match y.data().op.clone() {
            Op::Reduce(largest) => (largest, y.input(0)),
            _ => match shift_by_largest(y.input(0)) {
                Some((largest, _)) => (largest, y.input(0).input(0)),
                None => return Region::all(),
            },
        };
        let is_softmax = largest.how == Reduction::Max && is_along_rows(&largest, scores);
        let Some([unmasked, mask]) = self.finite.as_masked(scores).filter(|_| is_softmax) else {
            return Region::all();
        };
        let region = self.seen(mask, scores.rank());
        self.times(region, unmasked)
    }

    /// The keys that a mask lets some query see, as a region of the scores. Only the first axis sets sequences apart,
    /// since a row of the layer before serves all heads.
    fn seen(&mut self, mut mask: Val<'g>, rank: usize) -> Region {
        while matches!(mask.data().op, Op::Broadcast(_)) {
            mask = mask.input(0);
        }
        if !self.finite.is_early(mask) || mask.as_uniform().is_some() || rank < 2 {
            return Region::all();
        }
        let of_mask = || {
            let sizes = [vec![1; rank - mask.rank()], shape(mask)].concat();
            let mask = mask.reshape(&sizes.iter().map(Into::into).collect::<Vec<_>>());
            let sees = match mask.dtype() {
                DType::Bool => mask,
                _ => !(mask.widened() - mask.widened().amax([-1], true)).less(-HIDDEN),
            };
            let seen = sees.cast(DType::I32).amax(usize::from(rank > 3)..rank - 1, true).not_equal(0);
            self.masks.region(seen, &shape(seen))
        };
        self.keys.seen.entry((mask.node(), rank)).or_insert_with(of_mask).clone()
    }

    /// The keys up to the last of these queries, as a region of the scores.
    fn not_after(&mut self, queries: &Region, scores: &[usize]) -> Region {
        let (rank, length) = (scores.len(), scores[scores.len() - 1]);
        let mut of_term = |term: Region| {
            // The keys up to the last of a prefix are that prefix.
            let prefix = term.only(rank, |source, sizes| {
                self.keys.prefixes.contains(&(source, length)) && sizes.ends_with(&[1, length, 1])
            });
            if !prefix.is_all() {
                return self.masks.transposed(
                    &prefix,
                    &[&Vec::from_iter(0..rank - 2)[..], &[rank - 1, rank - 2]].concat(),
                );
            }
            let make = |(term, _): &(Region, _)| {
                if term.is_all() {
                    return Region::all();
                }
                let (b, is_live) = (self.masks.b, self.masks.booleans(term, rank));
                let last = is_live.select(b.iota(DType::I32, scores[rank - 2]).unsqueeze(1), -1);
                let keys = b.iota(DType::I32, length).at_most(last.amax(usize::from(rank > 3)..rank, true));
                self.keys.prefixes.insert((keys.node(), length));
                self.masks.region(keys, &shape(keys))
            };
            self.keys.earlier.entry((term, scores.to_vec())).or_insert_with_key(make).clone()
        };
        queries.terms().fold(Region::default(), |all, term| all.or(&of_term(term)))
    }
}
