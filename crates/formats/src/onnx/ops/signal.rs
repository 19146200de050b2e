//! Fourier transforms. A last axis of size 1 or 2 holds real or complex values.

use anfora_ir::ops::{self, ComplexParts};
use anfora_ir::{Dim, Val};

use super::window::positive;
use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};

pub const TABLE: OnnxTable = &[
    ("DFT", |n| {
        let (x, inverse, onesided) = (n.x()?, n.flag("inverse", false), n.flag("onesided", false));
        let axis =
            x.axis(if n.opset < 20 { n.axis(1) } else { n.given(2, OnnxCall::integer)?.unwrap_or(-2) });
        ensure!(axis + 1 < x.rank(), "the last axis cannot be transformed");
        let usual = if inverse && onesided { x.dim(axis) * 2 - 2 } else { x.dim(axis) };
        let length = n.given(1, OnnxCall::size)?.unwrap_or(usual);
        Ok(transform(x.move_axis(axis, -2), &length, inverse, onesided)?.move_axis(-2, axis))
    }),
    ("STFT", |n| {
        let (x, window) = (n.x()?, n.optional(2));
        ensure!(x.rank() == 3, "the signal must have three axes, but is {}", x.ty());
        let length = n.given(3, OnnxCall::size)?.unwrap_or(window.map_or(x.dim(1), |window| window.dim(0)));
        let size = positive(length.known().ok_or("the frames must have a fixed length")?)?;
        let frames =
            x.apply(ops::Windows { axis: 1.into(), size, stride: positive(n.integer(1)?)?, dilation: 1 });
        let frames = window.map_or(frames, |window| frames * window.unsqueeze(1));
        transform(frames, &length, false, n.flag("onesided", true))
    }),
];

/// Transforms the second last axis, cut or padded with zeros to `length`.
fn transform<'g>(x: Val<'g>, length: &Dim, inverse: bool, onesided: bool) -> Fallible<Val<'g>> {
    let parts = x.dim(-1);
    ensure!(x.rank() >= 2 && (parts == 1 || parts == 2), "the last axis of {} must have size 1 or 2", x.ty());
    ensure!(!onesided || parts == 1 + i64::from(inverse), "a one-sided transform is of a real signal");
    let signal = if parts == 1 { ComplexParts::real(x.squeeze(-1)) } else { ComplexParts::of_pairs(x) };
    let (axis, points) = (x.rank() - 2, x.builder().size(x.dtype(), length));
    Ok(match (inverse, onesided) {
        (true, true) => signal.inverse_dft_to_real(axis, length).unsqueeze(-1) / points,
        (true, false) => signal.dft(axis, length, length, true).pairs() / points,
        (false, true) => signal.dft(axis, length, &(length / 2 + 1), false).pairs(),
        (false, false) => signal.dft(axis, length, length, false).pairs(),
    })
}
