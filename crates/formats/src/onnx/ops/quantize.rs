//! Conversions to and from scaled integers, and matmuls of those.

use anfora_ir::ops::with_gradient_of;
use anfora_ir::{DType, Dim, Op, Unary, Val};

use super::{OnnxCall, OnnxTable, window};
use crate::error::{Fallible, ensure};
use crate::onnx::call::unsupported;
use crate::onnx::narrow::{Narrow, UINT8};

pub const TABLE: OnnxTable = &[
    ("ConvInteger", |n| integer_sums(n, |dtype| integer_convolution(n, [0, 2, 1, 3], dtype))),
    ("DequantizeLinear", |n| {
        let (x, scale) = (n.x()?, n.input(1)?);
        let dtype = n.element("output_dtype")?.map_or(scale.dtype(), |(dtype, _)| dtype);
        let (wide, blocks) = (dtype.computed_as(), Blocks::of(n, x));
        // A bias of 32 bits may be too wide for floats until its zero point is gone.
        let exact = if n.narrow(0).is_some() { wide } else { DType::I32 };
        let steps = blocks.split(stored_levels(n, 0, 2, exact)?);
        let zero = n.optional(2).map(|zero| blocks.spread(n, zero.cast(exact))).transpose()?;
        let steps = zero.map_or(steps, |zero| steps - zero).cast(wide);
        Ok((steps * blocks.spread(n, scale.cast(wide))?).reshape(&x.shape()).cast(dtype))
    }),
    ("DynamicQuantizeLinear", |n| {
        let (x, all) = (n.x()?, 0..n.x()?.rank());
        let fixed = x.stop_gradient();
        let (low, high) = (fixed.amin(all.clone(), false).min(0), fixed.amax(all, false).max(0));
        let scale = high.equal(low).select(1, (high - low) / 255);
        let zero = UINT8.saturate(-low / scale).apply(Unary::Round);
        let levels = rounded(x / scale, zero, UINT8);
        Ok(n.b.tuple(&[as_integers(n, levels, UINT8), scale, n.tagged(zero.cast(DType::I32), Some(UINT8))]))
    }),
    ("MatMulInteger", |n| integer_sums(n, |dtype| integer_matmul(n, [0, 2, 1, 3], dtype))),
    ("QLinearConv", |n| {
        let sums = integer_convolution(n, [0, 2, 3, 5], DType::F64)?;
        let biased = n.optional(8).map_or(sums, |bias| sums + bias.cast(DType::F64).per_channel(sums));
        requantized(n, biased, n.input(1)?.reshape(&[]), per_axis(n.input(4)?, 1, sums))
    }),
    ("QLinearMatMul", |n| {
        requantized(n, integer_matmul(n, [0, 2, 3, 5], DType::F64)?, per_row(n.input(1)?), n.input(4)?)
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
        let (blocks, ty) = (Blocks::of(n, x), small(ty)?);
        let zero = n.optional(2).map_or(Ok(n.b.scalar(DType::I32, 0)), |zero| blocks.spread(n, zero))?;
        let steps = blocks.split(x.cast(dtype)) / blocks.spread(n, scale.cast(dtype))?;
        Ok(as_integers(n, rounded(steps, zero, ty).reshape(&x.shape()), ty))
    }),
];

fn small(ty: Option<Narrow>) -> Fallible<Narrow> {
    Ok(ty.filter(|ty| ty.bits <= 16).ok_or("its result must be an integer of at most 16 bits")?)
}

/// Within the type's range, the gradient passes straight through the rounding.
fn rounded<'g>(steps: Val<'g>, zero: Val<'g>, ty: Narrow) -> Val<'g> {
    let steps = steps.widened();
    ty.saturate(with_gradient_of(steps, steps.apply(Unary::Round)) + zero.cast(steps.dtype()))
}

fn as_integers<'g>(n: &OnnxCall<'_, 'g>, levels: Val<'g>, ty: Narrow) -> Val<'g> {
    n.with_levels(n.tagged(levels.cast(ty.carrier()), Some(ty)), levels)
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

/// How a tensor shares its scales and zero points: all of it one, each position on an axis, or each block of those.
struct Blocks<'g> {
    x: Val<'g>,
    axis: i64,
    size: i64,
}

impl<'g> Blocks<'g> {
    fn of(n: &OnnxCall<'_, 'g>, x: Val<'g>) -> Self {
        Self { x, axis: n.axis(1), size: n.int("block_size").unwrap_or(0) }
    }

    /// The axis, if it holds whole blocks. They then get an axis of their own, along which a scale broadcasts.
    fn whole_axis(&self) -> Option<usize> {
        let rank = self.x.rank() as i64;
        let axis = (self.size > 0 && (-rank..rank).contains(&self.axis)).then(|| self.x.axis(self.axis))?;
        (self.x.dim(axis).known()? % self.size == 0).then_some(axis)
    }

    fn split(&self, x: Val<'g>) -> Val<'g> {
        let split =
            |axis: usize| x.reshape_axes(axis..axis + 1, &[x.dim(axis) / self.size, self.size.into()]);
        self.whole_axis().map_or(x, split)
    }

    /// Lines scales or zero points up with what [`split`](Self::split) gives.
    fn spread(&self, n: &OnnxCall<'_, 'g>, values: Val<'g>) -> Fallible<Val<'g>> {
        let Self { x, axis, size } = *self;
        if size <= 0 || values.tensor_type().count() == 1 {
            ensure!(values.rank() <= 1 || size > 0, "{} needs a `block_size`", values.ty());
            return Ok(per_axis(values, axis, x));
        }
        let fits = values.rank() == x.rank() && values.dim(axis).may_equal(&((x.dim(axis) - 1) / size + 1));
        ensure!(fits, "{} does not divide {} into blocks of {size}", values.ty(), x.ty());
        Ok(match self.whole_axis() {
            Some(axis) => values.unsqueeze(axis + 1),
            None => values.gather_clamped(n.b.iota(DType::I64, x.dim(axis)) / size, axis),
        })
    }
}

/// An input of quantised values, whose zero point is the input `zero`.
fn stored_levels<'g>(n: &OnnxCall<'_, 'g>, at: usize, zero: usize, dtype: DType) -> Fallible<Val<'g>> {
    let (x, ty) = (n.input(at)?, n.narrow(at));
    ensure!(x.dtype() == DType::I32, "{} does not hold quantized values", x.ty());
    ensure!(
        n.optional(zero).is_none() || n.narrow(zero) == ty,
        "a zero point must have the type of its tensor"
    );
    n.levels(at, dtype)
}

/// An input less its zero point, which `shaped` lines up with it.
fn centered<'g>(
    n: &OnnxCall<'_, 'g>,
    [at, zero]: [usize; 2],
    dtype: DType,
    shaped: impl FnOnce(Val<'g>) -> Val<'g>,
) -> Fallible<Val<'g>> {
    let x = stored_levels(n, at, zero, dtype)?;
    Ok(n.optional(zero).map_or(x, |point| x - shaped(point.cast(dtype))))
}

/// The integers are exact. Where they are only cast to floats, as they usually are, `f32` serves.
fn integer_sums<'g>(n: &OnnxCall<'_, 'g>, sums: impl Fn(DType) -> Fallible<Val<'g>>) -> Fallible<Val<'g>> {
    Ok(n.with_levels(sums(DType::F64)?.cast(DType::I32), sums(DType::F32)?))
}

/// `inputs` are the left operand, its zero point, the right one and its zero point.
fn integer_matmul<'g>(n: &OnnxCall<'_, 'g>, inputs: [usize; 4], dtype: DType) -> Fallible<Val<'g>> {
    let left = centered(n, [inputs[0], inputs[1]], dtype, per_row)?;
    Ok(left.matmul(centered(n, [inputs[2], inputs[3]], dtype, |zero| zero)?))
}

fn integer_convolution<'g>(n: &OnnxCall<'_, 'g>, inputs: [usize; 4], dtype: DType) -> Fallible<Val<'g>> {
    let (x, filters) =
        (centered(n, [inputs[0], inputs[1]], dtype, |zero| zero.reshape(&[]))?, n.input(inputs[2])?);
    window::convolve(n, x, centered(n, [inputs[2], inputs[3]], dtype, |zero| per_axis(zero, 0, filters))?)
}

/// Splits bytes into integers of fewer bits, the lowest first. They lengthen the last axis.
fn fields(bytes: Val<'_>, bits: usize) -> Val<'_> {
    match bytes.data().op {
        Op::Identity(_) => fields(bytes.input(0), bits),
        Op::Unpack(_) => bytes.input(0).unpack(bits, false),
        _ => bytes
            .unsqueeze(-1)
            .unpack(bits, false)
            .slice(-1, 0, 8 / bits)
            .flatten(bytes.rank() - 1..bytes.rank() + 1),
    }
}

/// ONNX Runtime's matmul by `[N, K]` integers, with a scale and a zero point for each block along `K`.
pub fn matmul_n_bits<'g>(n: &OnnxCall<'_, 'g>) -> Fallible<Val<'g>> {
    // These choose among ONNX Runtime's kernels.
    n.ignore(&["accuracy_level"]);
    let [depth, outputs, size] = ["K", "N", "block_size"].map(|name| n.required_int(name));
    let (x, depth, outputs, size, bits) = (n.x()?, depth?, outputs?, size?, n.int("bits").unwrap_or(4));
    ensure!([2, 4, 8].contains(&bits), "{}", unsupported("bits", &bits.to_string()));
    ensure!(depth > 0 && outputs > 0 && size > 0, "`K`, `N` and `block_size` must be positive");
    ensure!(n.narrow(1) == Some(UINT8) && n.input(1)?.rank() > 0, "its matrix must hold bytes");
    let (wide, blocks) = (x.dtype().computed_as(), Dim::from((depth - 1) / size + 1));
    let per_block = [outputs.into(), blocks.clone(), Dim::ONE];
    let zero = match n.optional(3) {
        Some(bytes) if n.narrow(3) == Some(UINT8) && bytes.rank() > 0 => {
            let all = fields(bytes, bits as usize);
            let rows = all.reshape(&[outputs.into(), all.tensor_type().count() / outputs]);
            rows.slice(1, 0, &blocks).cast(wide).reshape(&per_block)
        }
        Some(points) => points.cast(wide).reshape(&per_block),
        None => n.b.scalar(wide, 1 << (bits - 1)),
    };
    let levels = fields(n.input(1)?, bits as usize).reshape(&[outputs.into(), blocks, size.into()]);
    let matrix = (levels.cast(wide) - zero) * n.input(2)?.cast(wide).reshape(&per_block);
    let y = x.matmul(matrix.flatten(1..3).slice(1, 0, depth).cast(x.dtype()).t());
    Ok(n.optional(5).map_or(y, |bias| y + bias))
}

/// Requantises integer sums, whose operands had these scales, to the node's output scale and zero point.
fn requantized<'g>(n: &OnnxCall<'_, 'g>, sums: Val<'g>, left: Val<'g>, right: Val<'g>) -> Fallible<Val<'g>> {
    let [left, right, result] = [left, right, n.input(6)?].map(|scale| scale.cast(DType::F32));
    let (steps, ty) = (sums * (left * right / result).cast(DType::F64), small(n.narrow(7))?);
    Ok(as_integers(n, rounded(steps, n.input(7)?, ty).stop_gradient(), ty))
}
