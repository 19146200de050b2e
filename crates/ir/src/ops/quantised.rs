//! What quantised weights need: integers that are packed into words, and a place for LoRA.

use crate::error::ensure;
use crate::operator::operator;
use crate::{Backward, Builder, DType, Dim, Gradients, Operator, Type, Val};

operator! {
    /// Splits each `i32` into integers of 1, 2, 4, 8 or 16 bits, the lowest first. They lengthen the last axis.
    Unpack = "unpack"("words") { bits: usize, signed: bool = false }
}

impl Unpack {
    /// The least and the greatest integer.
    pub fn range(&self) -> [i64; 2] {
        let least = if self.signed { -(1 << (self.bits - 1)) } else { 0 };
        [least, least + (1 << self.bits) - 1]
    }
}

impl Operator for Unpack {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let words = inputs[0].as_tensor()?;
        ensure!(words.dtype == DType::I32 && words.rank() > 0, "the words must be i32, with an axis");
        ensure!([1, 2, 4, 8, 16].contains(&self.bits), "`bits` must be 1, 2, 4, 8 or 16");
        let last = words.rank() - 1;
        Ok(words.replace_axis(last, &[&words.shape[last] * Dim::from(32 / self.bits)]).into())
    }

    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (words, [least, greatest]) = (inputs[0], self.range());
        let shifts = b.iota(DType::I32, 32).apply(super::Slice {
            axis: 0.into(),
            start: Dim::ZERO,
            size: (32 / self.bits).into(),
            step: self.bits as i64,
        });
        let fields = (words.unsqueeze(-1) >> shifts) & (greatest - least);
        let integers = if self.signed { (fields ^ -least) + least } else { fields };
        Some(integers.flatten(words.rank() - 1..words.rank() + 1))
    }
}

operator! {
    /// `y`, which is `x` times a matrix that cannot be trained, as a quantised one cannot. LoRA finds the
    /// place by the matrix's `name`.
    Adaptable = "adaptable"("y, x") { name: String }
}

impl Operator for Adaptable {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        let (y, x) = (inputs[0].as_tensor()?, inputs[1].as_tensor()?);
        ensure!(y.dtype.is_float() && x.dtype.is_float() && x.rank() > 0, "both must hold rows of floats");
        ensure!(y.rank() == x.rank(), "both must have the same number of axes");
        Ok(inputs[0].clone())
    }

    fn expand<'g>(&self, _: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(inputs[0])
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.dy), None])
    }
}

impl Val<'_> {
    pub fn unpack(self, bits: usize, signed: bool) -> Self {
        self.apply(Unpack { bits, signed })
    }
}
