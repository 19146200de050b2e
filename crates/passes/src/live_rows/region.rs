//! Sets of a tensor's elements, as formulas over small masks that the program computes.
//!
//! Invariant: where a set cannot be followed exactly, it grows.

use std::collections::BTreeSet;

use anfora_ir::{Builder, DType, Dim, Node, Op, Scalar, Tensor, Val, ops};
use rustc_hash::FxHashMap;

/// A formula with more alternatives is given up. The layers of a model share theirs: a BERT classifier has up to 9.
const MAX_TERMS: usize = 16;

/// The booleans of `source`, in their order, with these sizes. They broadcast, and the first size is not 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Mask {
    source: Node,
    sizes: Vec<usize>,
}

impl Mask {
    fn new(source: Node, sizes: &[usize]) -> Self {
        Self { source, sizes: sizes.iter().copied().skip_while(|&size| size == 1).collect() }
    }

    fn sizes_at(&self, rank: usize) -> Vec<usize> {
        [&vec![1; rank - self.sizes.len()], &self.sizes[..]].concat()
    }
}

/// The elements at which all the masks of some term hold. No term holds another's masks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Region(BTreeSet<BTreeSet<Mask>>);

impl Region {
    pub fn all() -> Self {
        Self([BTreeSet::new()].into())
    }

    pub fn is_all(&self) -> bool {
        self.0.first().is_some_and(BTreeSet::is_empty)
    }

    fn of_terms(terms: impl IntoIterator<Item = BTreeSet<Mask>>) -> Option<Self> {
        let terms: BTreeSet<_> = terms.into_iter().collect();
        let is_needed =
            |term: &&BTreeSet<Mask>| !terms.iter().any(|other| other != *term && other.is_subset(term));
        let needed: BTreeSet<_> = terms.iter().filter(is_needed).cloned().collect();
        (needed.len() <= MAX_TERMS).then_some(Self(needed))
    }

    pub fn or(&self, other: &Self) -> Self {
        Self::of_terms(self.0.union(&other.0).cloned()).unwrap_or_else(Self::all)
    }

    pub fn and(&self, other: &Self) -> Self {
        let pairs = self.0.iter().flat_map(|a| other.0.iter().map(move |b| a | b));
        Self::of_terms(pairs).unwrap_or_else(|| self.clone())
    }

    /// A mask for which there is no new one is taken to hold everywhere.
    fn map(&self, mut new: impl FnMut(&Mask) -> Option<Mask>) -> Self {
        Self::of_terms(self.0.iter().map(|term| term.iter().filter_map(&mut new).collect()))
            .unwrap_or_else(Self::all)
    }

    /// Regions that together make this one, and have no alternatives.
    pub fn terms(&self) -> impl Iterator<Item = Self> {
        self.0.iter().map(|term| Self([term.clone()].into()))
    }

    /// By only those masks whose source and sizes, at this rank, pass a test.
    pub fn only(&self, rank: usize, test: impl Fn(Node, &[usize]) -> bool) -> Self {
        self.map(|mask| test(mask.source, &mask.sizes_at(rank)).then(|| mask.clone()))
    }

    /// For a tensor of this shape, which broadcasts to the region's own.
    pub fn within(&self, shape: &[usize]) -> Self {
        self.map(|mask| {
            let mut sizes = mask.sizes.iter().rev().zip(shape.iter().rev());
            (mask.sizes.len() <= shape.len() && sizes.all(|(&own, &size)| own == 1 || own == size))
                .then(|| mask.clone())
        })
    }

    /// The whole lines that it touches, along the axis that is so many before the last.
    pub fn lines(&self, back: usize) -> Self {
        self.map(|mask| mask.sizes.iter().rev().nth(back).is_none_or(|&size| size == 1).then(|| mask.clone()))
    }
}

/// Builds masks, each of them once.
pub struct Masks<'g> {
    pub b: &'g Builder,
    /// A larger mask would cost more than it tells.
    most: usize,
    made: FxHashMap<(Op, Vec<Node>), Val<'g>>,
    /// A scalar that, if it is true, makes every region hold everywhere.
    pub everywhere: Option<Val<'g>>,
}

fn dims(sizes: &[usize]) -> Vec<Dim> {
    sizes.iter().map(Dim::from).collect()
}

impl<'g> Masks<'g> {
    pub fn new(b: &'g Builder, most: usize) -> Self {
        Self { b, most, made: FxHashMap::default(), everywhere: None }
    }

    pub fn apply(&mut self, op: impl Into<Op>, inputs: &[Val<'g>]) -> Val<'g> {
        let key = (op.into(), inputs.iter().map(|x| x.node()).collect());
        *self.made.entry(key).or_insert_with_key(|(op, _)| self.b.apply(op.clone(), inputs))
    }

    pub fn is_small(&self, sizes: &[usize]) -> bool {
        (2..=self.most).contains(&sizes.iter().product())
    }

    /// Where `booleans` are true, once they have these sizes.
    pub fn region(&self, booleans: Val<'g>, sizes: &[usize]) -> Region {
        let mask = self.is_small(sizes).then(|| Mask::new(booleans.node(), sizes));
        Region([mask.into_iter().collect()].into())
    }

    fn shaped(&mut self, mask: &Mask, rank: usize) -> Val<'g> {
        self.apply(ops::Reshape { shape: dims(&mask.sizes_at(rank)) }, &[self.b.val(mask.source)])
    }

    pub fn scalar(&mut self, dtype: DType, value: impl Into<Scalar>) -> Val<'g> {
        self.apply(ops::Constant { value: Tensor::scalar(dtype, value) }, &[])
    }

    pub fn full(&mut self, sizes: &[usize], dtype: DType, value: impl Into<Scalar>) -> Val<'g> {
        let one = self.scalar(dtype, value);
        self.apply(ops::Broadcast { shape: dims(sizes) }, &[one])
    }

    /// The region as booleans of this rank.
    pub fn booleans(&mut self, region: &Region, rank: usize) -> Val<'g> {
        let mut any = None;
        for term in &region.0 {
            let masks: Vec<_> = term.iter().map(|mask| self.shaped(mask, rank)).collect();
            let all = masks.into_iter().reduce(|all, mask| self.apply(ops::Binary::And, &[all, mask]));
            let all = all.unwrap_or_else(|| self.full(&vec![1; rank], DType::Bool, true));
            any = Some(any.map_or(all, |any| self.apply(ops::Binary::Or, &[any, all])));
        }
        let any = any.unwrap_or_else(|| self.full(&vec![1; rank], DType::Bool, false));
        self.everywhere.map_or(any, |everywhere| self.apply(ops::Binary::Or, &[any, everywhere]))
    }

    /// An attention's mask that also hides the scores outside a region.
    pub fn hidden_outside(&mut self, region: &Region, mask: Val<'g>, rank: usize) -> Val<'g> {
        let inside = self.booleans(region, rank);
        if mask.dtype() == DType::Bool {
            return self.apply(ops::Binary::And, &[mask, inside]);
        }
        // `legalize` has run, and would have widened a half float here.
        let (dtype, wide) = (mask.dtype(), mask.dtype().computed_as());
        let operands = [inside, self.cast(mask, wide), self.scalar(wide, f64::NEG_INFINITY)];
        let hidden = self.apply(ops::Select {}, &operands);
        self.cast(hidden, dtype)
    }

    fn cast(&mut self, x: Val<'g>, to: DType) -> Val<'g> {
        if x.dtype() == to { x } else { self.apply(ops::Cast { to }, &[x]) }
    }

    pub fn transposed(&mut self, region: &Region, axes: &[usize]) -> Region {
        region.map(|mask| {
            let old = mask.sizes_at(axes.len());
            let source = match axes.iter().filter(|&&axis| old[axis] > 1).is_sorted() {
                true => mask.source,
                false => {
                    let shaped = self.shaped(mask, axes.len());
                    self.apply(
                        ops::Transpose { axes: axes.iter().map(|&axis| axis.into()).collect() },
                        &[shaped],
                    )
                    .node()
                }
            };
            Some(Mask::new(source, &axes.iter().map(|&axis| old[axis]).collect::<Vec<_>>()))
        })
    }

    /// Where a new axis would be partly a mask's own and partly repeats, the mask is written out along its first axes.
    pub fn reshaped(&mut self, region: &Region, from: &[usize], to: &[usize]) -> Region {
        region.map(|mask| {
            let old = mask.sizes_at(from.len());
            let written_out = (0..=from.len()).map(|axes| [&from[..axes], &old[axes..]].concat());
            let (full, new) = (written_out.take_while(|full| self.is_small(full)))
                .find_map(|full| regroup(&full, from, to).map(|new| (full, new)))?;
            if full == old {
                return Some(Mask::new(mask.source, &new));
            }
            let shaped = self.shaped(mask, from.len());
            Some(Mask::new(self.apply(ops::Broadcast { shape: dims(&full) }, &[shaped]).node(), &new))
        })
    }

    /// For a slice of a tensor of this rank.
    pub fn sliced(&mut self, region: &Region, rank: usize, slice: &ops::Slice) -> Region {
        region.map(|mask| {
            let mut sizes = mask.sizes_at(rank);
            if sizes[slice.axis.index()] == 1 {
                return Some(mask.clone());
            }
            sizes[slice.axis.index()] = slice.size.size()?;
            let shaped = self.shaped(mask, rank);
            self.is_small(&sizes).then(|| Mask::new(self.apply(slice.clone(), &[shaped]).node(), &sizes))
        })
    }

    /// For a tensor of shape `whole`, where the region is one of the part that starts there and has that size.
    pub fn placed(
        &mut self,
        region: &Region,
        whole: &[usize],
        axis: usize,
        [start, size]: [usize; 2],
    ) -> Region {
        let padded = |this: &mut Self, part: Val<'g>, sizes: &[usize]| {
            let with = |size: usize| [&sizes[..axis], &[size], &sizes[axis + 1..]].concat();
            let [before, after] =
                [start, whole[axis] - start - size].map(|size| this.full(&with(size), DType::Bool, false));
            let joined = this.apply(ops::Concat { axis: axis.into() }, &[before, part, after]);
            this.is_small(&with(whole[axis])).then(|| Mask::new(joined.node(), &with(whole[axis])))
        };
        let moved = region.map(|mask| match mask.sizes_at(whole.len()) {
            sizes if sizes[axis] == 1 => Some(mask.clone()),
            sizes => {
                let part = self.shaped(mask, whole.len());
                padded(self, part, &sizes)
            }
        });
        // Parts of the last axis are no rows, and a large part leaves out too few.
        if axis + 1 == whole.len() || 2 * size > whole[axis] {
            return moved;
        }
        let sizes: Vec<_> = (0..whole.len()).map(|at| if at == axis { size } else { 1 }).collect();
        let part = self.full(&sizes, DType::Bool, true);
        moved.and(&Region([padded(self, part, &sizes).into_iter().collect()].into()))
    }
}

/// A mask's sizes after a reshape, if each new axis is all its own or all repeats.
fn regroup(sizes: &[usize], from: &[usize], to: &[usize]) -> Option<Vec<usize>> {
    let axes: Vec<_> = from
        .iter()
        .zip(sizes)
        .filter(|&(&extent, _)| extent > 1)
        .map(|(&extent, &size)| (extent, size > 1))
        .collect();
    let mut runs = axes
        .chunk_by(|a, b| a.1 == b.1)
        .map(|run| (run.iter().map(|axis| axis.0).product::<usize>(), run[0].1));
    let (mut left, mut is_own) = (1, false);
    let size = |&extent: &usize| {
        if left == 1 && extent > 1 {
            (left, is_own) = runs.next()?;
        }
        left = (extent > 0 && left % extent == 0).then(|| left / extent)?;
        Some(if is_own { extent } else { 1 })
    };
    to.iter().map(size).collect()
}
