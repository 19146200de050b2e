//! Sums and maxima over sliding windows.

use super::{Phase, Sliding};
use crate::operator::operator;
use crate::{Backward, Builder, DType, Dim, Gradients, Operator, Reduction, Scalar, Val};

operator! {
    /// The sum of each window of a `[batch, channel, spatial...]` tensor that is padded with zeros.
    SumPool = "sum_pool"("x"),
    /// The largest element of each window. The first of equal ones gets the gradient, or the last NaN, and never a pad.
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
        let sum = match sliding.is_small() && self.overlaps() {
            true => sliding.taps(x.widened(), 0.into()).into_iter().reduce(|total, tap| total + tap)?,
            false => sliding.channel_patches(x, 0.into()).sum(rank + 1..2 * rank + 1, false),
        };
        Some(sum.cast(x.dtype()).move_axis(-1, 1))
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

    /// Together they choose the same element.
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

    /// Marks the element that each window chooses, among `[batch, position..., offset, channel]`.
    pub fn choices<'g>(&self, x: Val<'g>) -> Val<'g> {
        let plane = [&[Dim::ONE, Dim::ONE], x.shape().get(2..).unwrap_or_default()].concat();
        let ones = x.builder().full(DType::I32, &plane, 1);
        let (values, is_inside) =
            (self.flat_patches(x, Reduction::Max.identity(x.dtype())), self.flat_patches(ones, 0.into()));
        let (offsets, is_largest) =
            (values.coordinates(-2, DType::I32), values.equal(values.amax([-2], true)));
        let merits = merit(values, is_largest & is_inside.equal(1), offsets, -offsets);
        offsets.equal(merits.amax([-2], true).abs())
    }

    /// The windows, with one axis for their offsets.
    pub fn flat_patches<'g>(&self, x: Val<'g>, border: Scalar) -> Val<'g> {
        let rank = self.sizes.len();
        self.sliding().patches(x, border).flatten(rank + 1..2 * rank + 1)
    }

    /// The offset that each of some small windows chooses, with the channels last. `None` unless the pads are known.
    fn chosen_offset<'g>(&self, x: Val<'g>) -> Option<Val<'g>> {
        let taps = self.taps(x);
        let largest = taps.iter().copied().reduce(Val::max)?;
        let offset = |at: i64| x.builder().scalar(largest.dtype(), at);
        let merits = (0..).zip(taps).map(|(at, tap)| merit(tap, tap.equal(largest), offset(at), offset(-at)));
        // A pad equals the largest where all are minus infinity.
        Some(merits.reduce(Val::max)?.abs().max(self.sliding().first_offsets(largest)?))
    }

    /// The result with its channels last, in a form that can be differentiated for any sizes.
    fn by_selection<'g>(&self, x: Val<'g>) -> Val<'g> {
        let wide = x.widened();
        self.choices(wide).select(self.flat_patches(wide, 0.into()), 0).sum([-2], false).cast(x.dtype())
    }
}

/// It is greatest for a window's last NaN, or else for its first largest element. Those get their offset and its negative.
fn merit<'g>(element: Val<'g>, is_largest: Val<'g>, offset: Val<'g>, negated: Val<'g>) -> Val<'g> {
    element.equal(element).select(is_largest.select(negated, i64::from(i32::MIN)), offset)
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
            // It is kept from the forward pass, so it is stored as narrowly as `x` is.
            let (wide, chosen) = (x.dtype().computed_as(), pool.chosen_offset(x)?.cast(x.dtype()));
            sliding.by_phases(&x.shape(), &[dy, chosen.move_axis(-1, 1)], |Phase { offsets, arrays }| {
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
                    .map(|((dy, chosen), at)| chosen.cast(wide).equal(at as i64).select(dy.cast(wide), 0));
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
