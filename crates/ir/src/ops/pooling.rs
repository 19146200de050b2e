//! Sums and maxima over sliding windows.

use super::{Phase, Sliding};
use crate::operator::operator;
use crate::{Backward, Builder, DType, Dim, Gradients, Operator, Reduction, Val};

operator! {
    /// The sum of each window of a `[batch, channel, spatial...]` tensor that is padded with zeros.
    SumPool = "sum_pool"("x"),
    /// The largest element of each window. The first of equal ones gets the gradient.
    MaxPool = "max_pool"("x"),
    /// The gradient by `x` of the `max_pool` with these attributes.
    MaxPoolGrad = "max_pool_grad"("x, dy")
    sharing {
        sizes: Vec<usize>,
        strides: Vec<usize> = Vec::new(),
        dilations: Vec<usize> = Vec::new(),
        /// Before each spatial axis, then after each.
        pads: Vec<Dim> = Vec::new(),
    }
}

impl SumPool {
    fn sliding(&self) -> Sliding<'_> {
        Sliding { sizes: &self.sizes, strides: &self.strides, dilations: &self.dilations, pads: &self.pads }
    }

    fn overlaps(&self) -> bool {
        self.sizes.iter().enumerate().any(|(at, size)| size > self.strides.get(at).unwrap_or(&1))
    }

    /// A large window as one along its last axis, and then one along the others.
    fn separated(&self) -> Option<[Self; 2]> {
        let (rank, last) = (self.sizes.len(), self.sizes.iter().rposition(|&size| size > 1)?);
        let part = |has_last: bool| {
            let is_own = |at: usize| (at % rank == last) == has_last;
            let own = |all: &[usize]| (0..).zip(all).map(|(at, &x)| if is_own(at) { x } else { 1 }).collect();
            let pads = (0..).zip(&self.pads).map(|(at, x)| if is_own(at) { x.clone() } else { Dim::ZERO });
            Self {
                sizes: own(&self.sizes),
                strides: own(&self.strides),
                dilations: own(&self.dilations),
                pads: pads.collect(),
            }
        };
        (!self.sliding().is_small() && self.sizes[..last].iter().any(|&size| size > 1))
            .then(|| [true, false].map(part))
    }
}

impl Operator for SumPool {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, rank) = (inputs[0], self.sizes.len());
        if let Some([first, second]) = self.separated() {
            return Some(x.apply(first).apply(second));
        }
        let sliding = self.sliding();
        let taps = (sliding.is_small() && self.overlaps()).then(|| sliding.taps(x.widened(), 0.into()));
        let sum = taps.and_then(|taps| taps.into_iter().reduce(|total, tap| total + tap));
        let reduced = || sliding.channel_patches(x, 0.into()).sum(rank + 1..2 * rank + 1, false);
        Some(sum.unwrap_or_else(reduced).cast(x.dtype()).move_axis(-1, 1))
    }

    /// Where windows overlap, each phase of the gradient is a sum over windows too.
    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let phase = |Phase { offsets, arrays }: Phase<'g>| {
            let (sizes, dilations) = (offsets.iter().map(Vec::len).collect(), self.dilations.clone());
            arrays[0].apply(Self { sizes, strides: Vec::new(), dilations, pads: Vec::new() }).move_axis(1, -1)
        };
        let by_phases = || self.sliding().by_phases(&call.inputs[0].shape(), &[call.dy], phase);
        Some(vec![Some(self.overlaps().then(by_phases)??)])
    }
}

impl MaxPool {
    fn sliding(&self) -> Sliding<'_> {
        Sliding { sizes: &self.sizes, strides: &self.strides, dilations: &self.dilations, pads: &self.pads }
    }

    fn gradient(&self) -> MaxPoolGrad {
        let Self { sizes, strides, dilations, pads } = self.clone();
        MaxPoolGrad { sizes, strides, dilations, pads }
    }

    /// What each offset of the window sees, in the type that it is compared in.
    fn taps<'g>(&self, x: Val<'g>) -> Vec<Val<'g>> {
        let taps = self.sliding().taps(x, Reduction::Max.identity(x.dtype()));
        taps.into_iter().map(|tap| tap.cast(x.dtype().computed_as())).collect()
    }

    /// The same element is the first largest.
    fn separated(&self) -> Option<[Self; 2]> {
        let Self { sizes, strides, dilations, pads } = self.clone();
        let parts = SumPool { sizes, strides, dilations, pads }.separated()?;
        Some(parts.map(|SumPool { sizes, strides, dilations, pads }| Self {
            sizes,
            strides,
            dilations,
            pads,
        }))
    }

    /// The result with its channels last, in a form that can be differentiated for any sizes.
    fn by_selection<'g>(&self, x: Val<'g>) -> Val<'g> {
        let (rank, dtype, x) = (self.sizes.len(), x.dtype(), x.widened());
        let patches =
            self.sliding().patches(x, Reduction::Max.identity(x.dtype())).flatten(rank + 1..2 * rank + 1);
        let is_first_largest =
            patches.coordinates(-2, DType::I32).equal(patches.argmax(-2, true).cast(DType::I32));
        is_first_largest.select(patches, 0).sum([-2], false).cast(dtype)
    }
}

impl Operator for MaxPool {
    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, rank) = (inputs[0], self.sizes.len());
        if let Some([first, second]) = self.separated() {
            return Some(x.apply(first).apply(second));
        }
        let largest = self.sliding().is_small().then(|| self.taps(x).into_iter().reduce(Val::max)).flatten();
        let patches = || self.sliding().patches(x.widened(), Reduction::Max.identity(x.dtype()));
        let largest = largest.unwrap_or_else(|| patches().amax(rank + 1..2 * rank + 1, false));
        Some(largest.cast(x.dtype()).move_axis(-1, 1))
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.b.apply(self.gradient(), &[call.inputs[0], call.dy]))])
    }
}

impl Operator for MaxPoolGrad {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, dy, Self { sizes, strides, dilations, pads }) = (inputs[0], inputs[1], self.clone());
        let pool = MaxPool { sizes, strides, dilations, pads };
        let (sliding, y) = (pool.sliding(), x.apply(pool.clone()));
        if !x.dtype().is_float() || !y.ty().may_equal(&dy.ty()) {
            return Some(b.fail(format!("`dy` must be of a float type, and {}", y.ty())));
        }
        if let Some([first, second]) = pool.separated() {
            let (wide, dy) = (x.widened(), dy.widened());
            let d_between = b.apply(second.gradient(), &[wide.apply(first.clone()), dy]);
            return Some(b.apply(first.gradient(), &[wide, d_between]).cast(x.dtype()));
        }
        let by_phases = || {
            let taps = pool.taps(x);
            let largest = taps.iter().copied().reduce(Val::max)?;
            // It is kept from the forward pass, so it is stored as narrowly as `x` is.
            let wide = x.dtype().computed_as();
            let first = taps.iter().enumerate().rfold(b.scalar(wide, 0), |later, (at, &tap)| {
                (tap.equal(largest) | !tap.equal(tap)).select(at as i64, later)
            });
            let first = first.cast(x.dtype());
            sliding.by_phases(&x.shape(), &[dy, first.move_axis(-1, 1)], |Phase { offsets, arrays }| {
                let sizes: Vec<_> = offsets.iter().map(Vec::len).collect();
                let window = Sliding { sizes: &sizes, strides: &[], dilations: &self.dilations, pads: &[] };
                let numbers = offsets.iter().zip(&self.sizes).fold(vec![0], |numbers, (offsets, size)| {
                    numbers
                        .iter()
                        .flat_map(|number| offsets.iter().map(move |at| number * size + at))
                        .collect()
                });
                let taps = window.taps(arrays[0], 0.into()).into_iter().zip(window.taps(arrays[1], 0.into()));
                let terms = taps
                    .zip(numbers)
                    .map(|((dy, first), at)| first.cast(wide).equal(at as i64).select(dy.cast(wide), 0));
                terms.reduce(|total, term| total + term).unwrap_or(dy).cast(x.dtype())
            })
        };
        sliding
            .is_small()
            .then(by_phases)
            .flatten()
            .or_else(|| b.vjp(&[x], |_| true, |x| (pool.by_selection(x[0]), dy.move_axis(1, -1)))[0])
    }
}
