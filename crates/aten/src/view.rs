//! The steps that lead from a tensor to a view of it, and that carry a write back.

use anfora_ir::ops::{Slice, Transpose, Unslice, Windows};
use anfora_ir::{DType, Dim, Node, Val};

#[derive(Clone)]
pub enum ViewStep {
    Reshape(Vec<Dim>),
    Transpose(Transpose),
    Slice(Slice),
    /// A slice whose start each run is given.
    Moving {
        axis: usize,
        start: Node,
        size: Dim,
        step: i64,
    },
    Broadcast(Vec<Dim>),
    Windows(Windows),
    /// Of a vector: the offset, then the size and the stride of each axis.
    Strided(Dim, Vec<(Dim, Dim)>),
    /// Of complex numbers, which lie in pairs along the last axis.
    Conjugate,
}

impl ViewStep {
    pub fn transpose(axes: impl IntoIterator<Item = usize>) -> Self {
        Self::Transpose(Transpose { axes: axes.into_iter().map(Into::into).collect() })
    }

    pub fn slice(axis: usize, start: Dim, size: Dim, step: i64) -> Self {
        Self::Slice(Slice { axis: axis.into(), start, size, step })
    }

    /// The same view of complex numbers. It leaves their last axis, of pairs, alone.
    pub fn of_pairs(self) -> Self {
        let with_pairs = |shape: Vec<Dim>| [shape, vec![2.into()]].concat();
        match self {
            Self::Reshape(shape) => Self::Reshape(with_pairs(shape)),
            Self::Broadcast(shape) => Self::Broadcast(with_pairs(shape)),
            Self::Transpose(Transpose { axes }) => {
                Self::transpose(axes.iter().map(|axis| axis.index()).chain([axes.len()]))
            }
            along_one_axis => along_one_axis,
        }
    }

    fn read<'g>(&self, base: Val<'g>) -> Val<'g> {
        match self {
            Self::Reshape(shape) => base.reshape(shape),
            Self::Transpose(transpose) => base.transpose(&transpose.axes),
            Self::Slice(slice) if slice.size == base.dim(slice.axis) => base,
            Self::Slice(slice) => base.apply(slice.clone()),
            Self::Moving { axis, start, size, step } => {
                let b = base.builder();
                base.gather_clamped(b.iota(DType::I64, size) * *step + b.val(*start), *axis)
            }
            Self::Broadcast(shape) => base.broadcast(shape),
            Self::Windows(windows) => base.apply(windows.clone()),
            Self::Strided(offset, axes) => {
                let b = base.builder();
                let positions = axes.iter().fold(b.size(DType::I64, offset), |outer, (size, stride)| {
                    outer.unsqueeze(-1) + b.iota(DType::I64, size) * b.size(DType::I64, stride)
                });
                base.gather(positions, 0)
            }
            Self::Conjugate => base.coordinates(-1, DType::I32).equal(0).select(base, -base),
        }
    }

    /// What `base` becomes when this view of it is overwritten with `value`.
    fn write<'g>(&self, base: Val<'g>, value: Val<'g>) -> Val<'g> {
        let b = base.builder();
        match self {
            Self::Conjugate => self.read(value),
            Self::Reshape(_) => value.reshape(&base.shape()),
            Self::Transpose(transpose) => value.transpose(transpose.inverse()),
            Self::Slice(Slice { axis, start, size, step: 1 }) => {
                let end = start + size;
                let rest = |start: &Dim, size: Dim| (size != 0).then(|| base.slice(axis, start, size));
                let parts = [rest(&Dim::ZERO, start.clone()), Some(value), rest(&end, base.dim(axis) - &end)];
                b.concat(&parts.into_iter().flatten().collect::<Vec<_>>(), axis)
            }
            Self::Slice(Slice { axis, start, step, .. }) => {
                let unslice =
                    Unslice { axis: *axis, start: start.clone(), extent: base.dim(axis), step: *step };
                let is_written = b.full(DType::I32, &value.shape(), 1).apply(unslice.clone()).equal(1);
                let number = if value.dtype() == DType::Bool { value.cast(DType::I32) } else { value };
                is_written.select(number.apply(unslice).cast(base.dtype()), base)
            }
            Self::Moving { axis, start, size, step } => {
                let distance = b.iota(DType::I64, base.dim(*axis)) - b.val(*start);
                let position = distance / *step;
                let is_written = distance.at_least(0)
                    & (distance % *step).equal(0)
                    & position.less(b.size(DType::I64, size));
                let along = (*axis + 1..base.rank()).fold(is_written, |mask, _| mask.unsqueeze(-1));
                along.select(value.gather_clamped(is_written.select(position, 0), *axis), base)
            }
            Self::Broadcast(_) if value.tensor_type().count() == base.tensor_type().count() => {
                value.reshape(&base.shape())
            }
            Self::Broadcast(_) | Self::Windows(_) | Self::Strided(..) => {
                b.fail("writing through a view made by `expand`, `unfold` or `as_strided` is not supported")
            }
        }
    }
}

pub fn read<'g>(steps: &[ViewStep], base: Val<'g>) -> Val<'g> {
    steps.iter().fold(base, |base, step| step.read(base))
}

pub fn write<'g>(steps: &[ViewStep], base: Val<'g>, value: Val<'g>) -> Val<'g> {
    match steps {
        [] => value,
        [first, rest @ ..] => first.write(base, write(rest, first.read(base), value)),
    }
}
