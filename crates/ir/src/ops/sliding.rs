//! Windows that slide over `[batch, channel, spatial...]` tensors. What is computed from them has its
//! channels last.

use super::Windows;
use crate::{DType, Dim, Scalar, Val};

/// Larger windows are not written out tap by tap.
const MAX_TAPS: usize = 64;
/// Fewer channels than this do not fill a vector.
pub const FEW_CHANNELS: usize = 8;

/// How windows slide over the spatial axes. An empty list means the default for every axis.
pub struct Sliding<'a> {
    pub sizes: &'a [usize],
    pub strides: &'a [usize],
    pub dilations: &'a [usize],
    /// Before each axis, then after each.
    pub pads: &'a [Dim],
}

/// The input positions that leave one remainder by the strides. Their gradient is an unstrided window over
/// that of the result.
pub struct Phase<'g> {
    /// Along each axis, the offset of the forward window that each offset of this one stands for.
    pub offsets: Vec<Vec<usize>>,
    /// The parts of the result-shaped arrays that this window slides over, with their pads.
    pub arrays: Vec<Val<'g>>,
}

/// A phase along one axis.
struct Remainder {
    offsets: Vec<usize>,
    /// Where its windows start and end, by the result's positions.
    span: std::ops::Range<i64>,
}

impl Sliding<'_> {
    pub(super) fn stride(&self, axis: usize) -> usize {
        self.strides.get(axis).copied().unwrap_or(1)
    }

    pub(super) fn dilation(&self, axis: usize) -> usize {
        self.dilations.get(axis).copied().unwrap_or(1)
    }

    pub(super) fn has_strides(&self) -> bool {
        self.strides.iter().any(|&stride| stride > 1)
    }

    fn pad(&self, at: usize) -> Dim {
        self.pads.get(at).cloned().unwrap_or(Dim::ZERO)
    }

    /// `x` with its pads, as `[batch, position..., channel]`.
    pub(super) fn padded<'g>(&self, x: Val<'g>, border: Scalar) -> Val<'g> {
        let rank = self.sizes.len();
        (0..rank).fold(x.move_axis(1, -1), |x, at| x.pad(at + 1, self.pad(at), self.pad(rank + at), border))
    }

    /// The pads with which the result has a window for each position of the input. `None` if there are strides, or
    /// some window lies wholly in the pads.
    pub(super) fn mirrored_pads(&self) -> Option<Vec<Dim>> {
        let rank = self.sizes.len();
        let mirrored = |at: usize| {
            let reach = self.sizes[at % rank].checked_sub(1)? * self.dilation(at % rank);
            reach.checked_sub(self.pad(at).size()?).filter(|_| self.stride(at % rank) == 1).map(Dim::from)
        };
        (0..2 * rank).map(mirrored).collect()
    }

    /// The windows of `x`, padded with `border`, as `[batch, position..., offset..., channel]`.
    pub fn patches<'g>(&self, x: Val<'g>, border: Scalar) -> Val<'g> {
        let rank = self.sizes.len();
        let fits = |length: usize, expected: usize| length == 0 || length == expected;
        if x.rank() != rank + 2
            || !fits(self.strides.len(), rank)
            || !fits(self.dilations.len(), rank)
            || !fits(self.pads.len(), 2 * rank)
        {
            return x
                .builder()
                .fail(format!("the input and the attributes must all have {rank} spatial axes"));
        }
        let windows = (0..rank).fold(self.padded(x, border).packed(rank..rank + 2), |x, at| {
            let (stride, dilation) = (self.stride(at), self.dilation(at));
            x.apply(Windows { axis: (2 * at + 1).into(), size: self.sizes[at], stride, dilation })
        });
        let (positions, offsets) = ((0..rank).map(|at| 2 * at + 1), (0..rank).map(|at| 2 * at + 2));
        windows.transpose([0].into_iter().chain(positions).chain(offsets).chain([2 * rank + 1]))
    }

    /// [`patches`](Self::patches) for work that keeps the channels apart. With too few of them to fill a vector, each
    /// is a plane in memory, so that vectors run along the positions.
    pub fn channel_patches<'g>(&self, x: Val<'g>, border: Scalar) -> Val<'g> {
        if self.has_strides()
            || x.rank() < 2
            || x.dim(1).size().is_none_or(|channels| channels >= FEW_CHANNELS)
        {
            return self.patches(x, border);
        }
        let planes = self.patches(x.flatten(0..2).unsqueeze(1), border).index(-1, 0);
        planes.reshape_axes(0..1, &x.shape()[..2]).move_axis(1, -1)
    }

    /// Whether a window is small enough for [`taps`](Self::taps).
    pub fn is_small(&self) -> bool {
        anfora_core::element_count(self.sizes).is_some_and(|taps| (1..=MAX_TAPS).contains(&taps))
    }

    /// What each offset of the window sees, in row-major order, as `[batch, position..., channel]`. One
    /// kernel can then combine them in registers.
    pub fn taps<'g>(&self, x: Val<'g>, border: Scalar) -> Vec<Val<'g>> {
        let axis = self.sizes.len() + 1;
        self.sizes.iter().fold(vec![self.channel_patches(x, border)], |taps, &size| {
            taps.into_iter().flat_map(|tap| (0..size).map(move |offset| tap.index(axis, offset))).collect()
        })
    }

    /// For each position of a tap, the number of its window's first offset that is no pad. `None` unless the pads are known.
    pub(super) fn first_offsets<'g>(&self, tap: Val<'g>) -> Option<Val<'g>> {
        let mut number = tap.builder().scalar(DType::I32, 0);
        for axis in 0..self.sizes.len() {
            let [size, stride, dilation, pad] =
                [self.sizes[axis], self.stride(axis), self.dilation(axis), self.pad(axis).size()?]
                    .map(|it| it.min(1 << 30) as i64);
            number = number * size;
            if pad > 0 {
                let hidden = (tap.coordinates(axis + 1, DType::I32) * -stride + pad).max(0);
                number = number + (hidden + (dilation - 1)) / dilation;
            }
        }
        Some(number.cast(tap.dtype()))
    }

    /// The gradient of an input of `shape`, put together from its phases, so that nothing is added in
    /// memory and no zero is multiplied. `arrays` have the result's shape, and `gradient` gives a phase's
    /// part with its channels last.
    ///
    /// `None` unless the sizes are known and no axis has both a stride and a dilation.
    pub fn by_phases<'g>(
        &self,
        shape: &[Dim],
        arrays: &[Val<'g>],
        gradient: impl Fn(Phase<'g>) -> Val<'g>,
    ) -> Option<Val<'g>> {
        let (b, rank, mut arrays) = (arrays[0].builder(), self.sizes.len(), arrays.to_vec());
        anfora_core::element_count(self.strides).filter(|&phases| phases <= MAX_TAPS)?;
        let mut axes = Vec::new();
        for axis in 0..rank {
            let mut remainders =
                self.remainders(axis, shape[axis + 2].size().filter(|&extent| extent > 0)?)?;
            let spans = || remainders.iter().filter(|own| !own.offsets.is_empty()).map(|own| &own.span);
            let before = spans().map(|span| -span.start).fold(0, i64::max);
            let after = spans().map(|span| span.end).max()? - arrays[0].dim(axis + 2).known()?;
            arrays.iter_mut().for_each(|x| *x = x.pad(axis + 2, before, after.max(0), 0));
            remainders.iter_mut().for_each(|own| own.span = own.span.start + before..own.span.end + before);
            axes.push(remainders);
        }
        let positions =
            (0..rank).map(|axis| (&shape[axis + 2] + (self.stride(axis) - 1)) / self.stride(axis));
        let part_shape: Vec<_> =
            [shape[0].clone()].into_iter().chain(positions).chain([shape[1].clone()]).collect();
        let phases = axes.iter().fold(vec![Vec::new()], |phases: Vec<Vec<&Remainder>>, remainders| {
            phases
                .iter()
                .flat_map(|phase| remainders.iter().map(|own| [&phase[..], &[own]].concat()))
                .collect()
        });
        let part = |phase: Vec<&Remainder>| {
            if phase.iter().any(|own| own.offsets.is_empty()) {
                return b.full(arrays[0].dtype(), &part_shape, 0);
            }
            let crop = |&x: &Val<'g>| {
                (2..)
                    .zip(&phase)
                    .fold(x, |x, (axis, own)| x.slice(axis, own.span.start, own.span.end - own.span.start))
            };
            let offsets = phase.iter().map(|own| own.offsets.clone()).collect();
            gradient(Phase { offsets, arrays: arrays.iter().map(crop).collect() })
        };
        let interleaved =
            (0..rank).rev().fold(phases.into_iter().map(part).collect(), |parts: Vec<_>, axis| {
                parts
                    .chunks(self.stride(axis))
                    .map(|parts| b.stack(parts, axis + 2).flatten(axis + 1..axis + 3))
                    .collect()
            });
        Some(
            (0..rank).fold(interleaved[0], |x, axis| x.slice(axis + 1, 0, &shape[axis + 2])).move_axis(-1, 1),
        )
    }

    fn remainders(&self, axis: usize, extent: usize) -> Option<Vec<Remainder>> {
        let (stride, dilation, pad) = (self.stride(axis), self.dilation(axis), self.pad(axis).size()?);
        let remainder = |phase: usize| {
            let offsets: Vec<_> = ((phase + pad) % stride..self.sizes[axis]).step_by(stride).rev().collect();
            let (last, reach) = ((phase + pad) / stride, offsets.len().saturating_sub(1) * dilation);
            Remainder { offsets, span: last as i64 - reach as i64..(last + extent.div_ceil(stride)) as i64 }
        };
        (stride == 1 || dilation == 1).then(|| (0..stride).map(remainder).collect())
    }
}

impl Val<'_> {
    /// The same value, with a run of its axes laid out in memory in their order. Whatever computes it then
    /// stores it so.
    pub fn packed(self, axes: std::ops::Range<usize>) -> Self {
        self.flatten(axes).reshape(&self.shape())
    }
}
