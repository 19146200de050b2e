//! Spells the transposes of slicing as concatenations, now that their sizes are known.

use anfora_ir::ops::{Fold, Unslice};
use anfora_ir::{Dim, Op, Val};

/// So many shifted rows are summed in registers.
const FEW_ROWS: usize = 8;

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
        Op::Fold(ref fold) => folded(x, fold),
        _ => None,
    }
}

/// Takes the cheapest of three ways to see the windows as rows that each start further on.
fn folded<'g>(x: Val<'g>, &Fold { axis, ref extent, stride, dilation }: &Fold) -> Option<Val<'g>> {
    let at = axis.index();
    let (count, size) = (x.dim(at).size()?, x.dim(at + 1).size()?);
    let chunks = size.div_ceil(stride);
    let sum = if dilation > 1 {
        let extent = Dim::from(count.saturating_sub(1) * stride + 1);
        let taps = x.apply(Unslice { axis, start: Dim::ZERO, extent, step: stride as i64 });
        overlap_add(taps.swap_axes(at, at + 1), at, dilation)?
    } else if count <= chunks {
        overlap_add(x, at, stride)?
    } else {
        // The same chunk of each window adjoins that of the next.
        let whole = x.pad(at + 1, 0, chunks * stride - size, 0);
        let split = whole.reshape_axes(at + 1..at + 2, &[chunks.into(), stride.into()]);
        overlap_add(split.swap_axes(at, at + 1).flatten(at + 1..at + 3), at, stride)?
    };
    let kept = sum.dim(at).minimum(extent);
    Some(sum.slice(at, 0, &kept).pad(at, 0, extent - &kept, 0))
}

/// Sums the rows that `axis` counts, each moved `shift` further along the next axis than the one before.
fn overlap_add(rows: Val<'_>, axis: usize, shift: usize) -> Option<Val<'_>> {
    let (count, width) = (rows.dim(axis).size()?, rows.dim(axis + 1).size()?);
    let length = width + count.saturating_sub(1) * shift;
    if (1..=FEW_ROWS).contains(&count) {
        let placed =
            |row: usize| rows.index(axis, row).pad(axis, row * shift, length - width - row * shift, 0);
        return (0..count).map(placed).reduce(|total, row| total + row);
    }
    // Read with a pitch that is shorter by `shift`, each row starts that much later.
    let flat = rows.pad(axis + 1, 0, length + shift - width, 0).flatten(axis..axis + 2);
    let skewed =
        flat.slice(axis, 0, count * length).reshape_axes(axis..axis + 1, &[count.into(), length.into()]);
    Some(skewed.sum([axis], false))
}
