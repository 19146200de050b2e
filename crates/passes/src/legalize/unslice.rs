//! Spells the transposes of slicing as concatenations, now that their sizes are known.

use anfora_ir::ops::{Fold, Unslice};
use anfora_ir::{Dim, Op, Val};

pub fn rewrite<'g>(op: &Op, inputs: &[Val<'g>]) -> Option<Val<'g>> {
    let x = *inputs.first()?;
    let zero = || x.builder().scalar(x.dtype(), 0);
    match *op {
        Op::Unslice(Unslice { axis, ref start, ref extent, step }) => {
            let (at, size, gap) = (axis.index(), x.dim(axis), step.saturating_abs());
            if size == 0 || size == 1 {
                let start = start * &size;
                return Some(x.pad(axis, &start, extent - &start - size, zero()));
            }
            let span = (&size - 1) * gap + 1;
            let (x, start) = if step < 0 { (x.flip(axis), start - &span + 1) } else { (x, start.clone()) };
            let spread =
                x.unsqueeze(at + 1).pad(at + 1, 0, gap - 1, zero()).flatten(at..at + 2).slice(axis, 0, &span);
            Some(spread.pad(axis, &start, extent - &start - span, zero()))
        }
        Op::Fold(Fold { axis, ref extent, stride, dilation }) => {
            let tap = |offset: usize| {
                let op = Unslice {
                    axis,
                    start: Dim::from(offset * dilation),
                    extent: extent.clone(),
                    step: stride as i64,
                };
                x.index(axis.index() + 1, offset).apply(op)
            };
            (0..x.dim(axis.index() + 1).size()?).map(tap).reduce(|total, tap| total + tap)
        }
        _ => None,
    }
}
