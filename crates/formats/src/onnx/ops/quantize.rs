//! Conversions to and from scaled integers, and matmuls of those.

use anfora_ir::{DType, Dim, Unary, Val};

use super::{OnnxCall, OnnxTable, window};
use crate::error::{Fallible, ensure};
use crate::onnx::narrow::{Narrow, UINT8};

pub const TABLE: OnnxTable = &[
    ("ConvInteger", |n| Ok(integer_convolution(n, [0, 2, 1, 3])?.cast(DType::I32))),
    ("DequantizeLinear", |n| {
        let (x, scale) = (n.x()?, n.input(1)?);
        let dtype = n.element("output_dtype")?.map_or(scale.dtype(), |(dtype, _)| dtype);
        let wide = dtype.computed_as();
        let steps = centered(n, 0, 2, |zero| spread(n, zero, x))?;
        Ok((steps.cast(wide) * spread(n, scale, x)?.cast(wide)).cast(dtype))
    }),
    ("DynamicQuantizeLinear", |n| {
        let (x, all) = (n.x()?, 0..n.x()?.rank());
        let (low, high) = (x.amin(all.clone(), false).min(0), x.amax(all, false).max(0));
        let scale = high.equal(low).select(1, (high - low) / 255);
        let zero = UINT8.saturate(-low / scale).apply(Unary::Round);
        Ok(n.b.tuple(&[
            quantized(n, x / scale, zero, UINT8),
            scale,
            n.tagged(zero.cast(DType::I32), Some(UINT8)),
        ]))
    }),
    ("MatMulInteger", |n| Ok(integer_matmul(n, [0, 2, 1, 3])?.cast(DType::I32))),
    ("QLinearConv", |n| {
        let sums = integer_convolution(n, [0, 2, 3, 5])?;
        let biased = n.optional(8).map_or(sums, |bias| sums + bias.cast(DType::F64).per_channel(sums));
        requantized(n, biased, n.input(1)?.reshape(&[]), per_axis(n.input(4)?, 1, sums))
    }),
    ("QLinearMatMul", |n| {
        requantized(n, integer_matmul(n, [0, 2, 3, 5])?, per_row(n.input(1)?), n.input(4)?)
    }),
    ("QuantizeLinear", |n| {
        n.ignore(&["saturate"]);
        let (x, scale) = (n.x()?, n.input(1)?);
        let ty = match n.element("output_dtype")? {
            None if n.optional(2).is_none() => Some(UINT8),
            stated => n.narrow(2).or(stated.and_then(|(_, narrow)| narrow)),
        };
        let dtype = n.element("precision")?.map_or(scale.dtype(), |(dtype, _)| dtype);
        let dtype = if dtype.is_float() { dtype } else { DType::F64 };
        let zero = n.optional(2).map_or(Ok(n.b.scalar(DType::I32, 0)), |zero| spread(n, zero, x))?;
        Ok(quantized(n, x.cast(dtype) / spread(n, scale, x)?.cast(dtype), zero, small(ty)?))
    }),
];

fn small(ty: Option<Narrow>) -> Fallible<Narrow> {
    Ok(ty.filter(|ty| ty.bits <= 16).ok_or("its result must be an integer of at most 16 bits")?)
}

fn quantized<'g>(n: &OnnxCall<'_, 'g>, steps: Val<'g>, zero: Val<'g>, ty: Narrow) -> Val<'g> {
    let dtype = steps.dtype().computed_as();
    let levels = steps.cast(dtype).apply(Unary::Round) + zero.cast(dtype);
    n.tagged(ty.saturate(levels).cast(ty.carrier()), Some(ty))
}

/// A vector that runs along an axis of `x`, or one number.
fn per_axis<'g>(values: Val<'g>, axis: i64, x: Val<'g>) -> Val<'g> {
    if values.tensor_type().count() == 1 {
        return values.reshape(&[]);
    }
    values.reshape_axes(1..1, &vec![Dim::ONE; x.rank().saturating_sub(x.axis(axis) + 1)])
}

fn per_row(values: Val<'_>) -> Val<'_> {
    if values.rank() == 1 { values.unsqueeze(1) } else { values }
}

/// The scales or zero points of `x`: one, one for each position on an axis, or one for each block of those.
fn spread<'g>(n: &OnnxCall<'_, 'g>, values: Val<'g>, x: Val<'g>) -> Fallible<Val<'g>> {
    let (axis, block) = (n.axis(1), n.int("block_size").unwrap_or(0));
    if block <= 0 || values.tensor_type().count() == 1 {
        ensure!(values.rank() <= 1 || block > 0, "{} needs a `block_size`", values.ty());
        return Ok(per_axis(values, axis, x));
    }
    let fits = values.rank() == x.rank() && values.dim(axis).may_equal(&((x.dim(axis) - 1) / block + 1));
    ensure!(fits, "{} does not divide {} into blocks of {block}", values.ty(), x.ty());
    Ok(values.gather_clamped(n.b.iota(DType::I64, x.dim(axis)) / block, axis))
}

/// An input less its zero point, which `shaped` lines up with it.
fn centered<'g>(
    n: &OnnxCall<'_, 'g>,
    at: usize,
    zero: usize,
    shaped: impl FnOnce(Val<'g>) -> Fallible<Val<'g>>,
) -> Fallible<Val<'g>> {
    let (x, ty) = (n.input(at)?, n.narrow(at));
    ensure!(x.dtype() == DType::I32, "{} does not hold quantized values", x.ty());
    let Some(point) = n.optional(zero) else { return Ok(x) };
    ensure!(n.narrow(zero) == ty, "a zero point must have the type of its tensor");
    Ok(x - shaped(point)?)
}

/// `inputs` are the left operand, its zero point, the right one and its zero point. The sums are exact.
fn integer_matmul<'g>(n: &OnnxCall<'_, 'g>, inputs: [usize; 4]) -> Fallible<Val<'g>> {
    let left = centered(n, inputs[0], inputs[1], |zero| Ok(per_row(zero)))?;
    Ok(left.cast(DType::F64).matmul(centered(n, inputs[2], inputs[3], Ok)?.cast(DType::F64)))
}

fn integer_convolution<'g>(n: &OnnxCall<'_, 'g>, inputs: [usize; 4]) -> Fallible<Val<'g>> {
    let x = centered(n, inputs[0], inputs[1], |zero| Ok(zero.reshape(&[])))?;
    let weight = centered(n, inputs[2], inputs[3], |zero| Ok(per_axis(zero, 0, n.input(inputs[2])?)))?;
    window::convolve(n, x.cast(DType::F64), weight.cast(DType::F64))
}

/// Requantises integer sums, whose operands had these scales, to the node's output scale and zero point.
fn requantized<'g>(n: &OnnxCall<'_, 'g>, sums: Val<'g>, left: Val<'g>, right: Val<'g>) -> Fallible<Val<'g>> {
    let [left, right, result] = [left, right, n.input(6)?].map(|scale| scale.cast(DType::F32));
    Ok(quantized(n, sums * (left * right / result).cast(DType::F64), n.input(7)?, small(n.narrow(7))?))
}
