//! Sequences whose lengths are known before the model runs, as tuples, and optional tensors.

use anfora_ir::{DType, Dim, Type, Val};

use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};

/// The most parts into which a tensor is split.
const MAX_LENGTH: usize = 1 << 16;

pub const TABLE: OnnxTable = &[
    ("ConcatFromSequence", |n| {
        let (parts, axis) = (items(n)?, n.required_int("axis")?);
        ensure!(!parts.is_empty(), "the sequence is empty");
        Ok(if n.flag("new_axis", false) { n.b.stack(&parts, axis) } else { n.b.concat(&parts, axis) })
    }),
    ("OptionalGetElement", |n| Ok(n.b.tuple(&[n.x()?]))),
    ("OptionalHasElement", |n| Ok(n.b.scalar(DType::Bool, n.place(0).is_some()))),
    ("SequenceAt", |n| items(n).and_then(|items| Ok(items[position(n.integer(1)?, items.len(), 0)?]))),
    ("SequenceConstruct", |n| sequence(n, &n.inputs_from(0)?)),
    ("SequenceEmpty", |n| n.dtype("dtype").and_then(|_| sequence(n, &[]))),
    ("SequenceErase", |n| {
        let mut items = items(n)?;
        items.remove(position(n.given(1, OnnxCall::integer)?.unwrap_or(-1), items.len(), 0)?);
        sequence(n, &items)
    }),
    ("SequenceInsert", |n| {
        let mut items = items(n)?;
        let at = n.given(2, OnnxCall::integer)?.unwrap_or(items.len() as i64);
        items.insert(position(at, items.len(), 1)?, n.input(1)?);
        sequence(n, &items)
    }),
    ("SequenceLength", |n| Ok(n.b.scalar(DType::I64, items(n)?.len() as i64))),
    ("SplitToSequence", split),
];

fn sequence<'g>(n: &OnnxCall<'_, 'g>, items: &[Val<'g>]) -> Fallible<Val<'g>> {
    items.iter().try_for_each(|item| item.ty().as_tensor().map(drop))?;
    Ok(n.b.tuple(&[n.b.tuple(items)]))
}

fn items<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Vec<Val<'g>>> {
    let x = n.x()?;
    ensure!(matches!(x.ty(), Type::Tuple(_)), "{} is not a sequence", x.ty());
    Ok(x.items())
}

/// A position among `length` items, or up to `beyond` past the last.
fn position(given: i64, length: usize, beyond: usize) -> Fallible<usize> {
    let at = usize::try_from(if given < 0 { given + length as i64 } else { given }).ok();
    at.filter(|&at| at < length + beyond).ok_or_else(|| format!("{length} items have no position {given}"))
}

fn split<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    let (x, axis, keeps_axis) = (n.x()?, n.axis(0), n.flag("keepdims", true));
    let (extent, given) = (x.dim(axis), n.optional(1));
    let sizes = if given.is_some_and(|sizes| sizes.rank() > 0) {
        n.sizes(1)?
    } else {
        let chunk = n.given(1, OnnxCall::integer)?.unwrap_or(1);
        ensure!(chunk > 0, "it cannot make parts of size {chunk}");
        let count = ((&extent - 1) / chunk + 1).size().filter(|&count| count <= MAX_LENGTH);
        let count = count.ok_or(format!("the number of parts must be fixed, and at most {MAX_LENGTH}"))?;
        (0..count).map(|at| (&extent - at as i64 * chunk).minimum(chunk)).collect()
    };
    ensure!(sizes.iter().sum::<Dim>().may_equal(&extent), "the sizes {sizes:?} do not add up to {extent}");
    let part = |part: Val<'g>| if keeps_axis || given.is_some() { part } else { part.squeeze(axis) };
    sequence(n, &x.split(axis, &sizes).into_iter().map(part).collect::<Vec<_>>())
}
