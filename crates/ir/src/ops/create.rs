//! Tensors made from sizes and keys.

use crate::error::ensure;
use crate::eval::ExactArray;
use crate::operator::operator;
use crate::{Builder, DType, Dim, Operator, Real, Scalar, TensorType, Type, Val};

operator! {
    /// `0, 1, ..., size - 1`.
    Iota = "iota"("") { size: Dim, dtype: DType = DType::I64 }
}

impl Operator for Iota {
    fn infer(&self, _: &[Type]) -> Result<Type, String> {
        Ok(Type::tensor(self.dtype, [&self.size]))
    }

    fn reference(&self, _: &[ExactArray], result: &TensorType) -> Option<Result<ExactArray, String>> {
        Some(ExactArray::from_fn(result, |at| Scalar::Int(at[0] as i64).cast(self.dtype)))
    }
}

operator! {
    /// A vector of sizes, as numbers.
    Dims = "dims"("") { values: Vec<Dim>, dtype: DType = DType::I64 }
}

impl Operator for Dims {
    fn infer(&self, _: &[Type]) -> Result<Type, String> {
        Ok(Type::tensor(self.dtype, [self.values.len()]))
    }

    fn expand<'g>(&self, b: &'g Builder, _: &[Val<'g>]) -> Option<Val<'g>> {
        let values = self.values.iter().map(Dim::known).collect::<Option<Vec<_>>>()?;
        Some(
            crate::Tensor::from_fn(self.dtype, &[values.len()], |at| values[at].into())
                .map_or_else(|why| b.fail(why), |tensor| b.constant(tensor)),
        )
    }
}

operator! {
    /// Numbers in `[0, 1)` that depend on nothing but `key`, an `i64` scalar, on `site`, and on their
    /// row-major position. So fusion, threads and devices never change them.
    RandomUniform = "random_uniform"("key") { shape: Vec<Dim>, site: i64 = 0, dtype: DType = DType::F32 }
}

impl Operator for RandomUniform {
    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        ensure!(inputs[0] == TensorType::scalar(DType::I64).into(), "the key must be an i64 scalar");
        ensure!(matches!(self.dtype, DType::F32 | DType::F64), "the result must be f32 or f64");
        Ok(Type::tensor(self.dtype, &self.shape))
    }

    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(uniform_at(b.positions(&self.shape), inputs[0], self.site, self.dtype))
    }
}

fn uniform_at<'g>(positions: Val<'g>, key: Val<'g>, site: i64, dtype: DType) -> Val<'g> {
    let scramble = |x: Val<'g>, shifts: [i32; 3], factors: [i64; 2]| {
        let x = (x ^ (x >> shifts[0])) * factors[0];
        let x = (x ^ (x >> shifts[1])) * factors[1];
        x ^ (x >> shifts[2])
    };
    let mix64 =
        |x| scramble(x, [30, 27, 31], [0xbf58_476d_1ce4_e5b9_u64 as i64, 0x94d0_49bb_1331_11eb_u64 as i64]);
    let mix32 = |x| scramble(x, [16, 15, 16], [0x7feb_352d, (0x846c_a68b_u32 as i32).into()]);
    let key = mix64(mix64(key + 1) + site);
    let bits = mix32(mix32(positions ^ key.cast(DType::I32)) + (key >> 32).cast(DType::I32));
    (bits >> 8).cast(dtype) * 0.5_f64.powi(24)
}

operator! {
    /// Zeroes each element with probability `ratio`, and scales the rest to keep the mean.
    Dropout = "dropout"("x, key") { ratio: Real, site: i64 = 0 }
}

impl Dropout {
    /// Its result for a part of a tensor, given where the part's elements are in the [whole](Builder::positions).
    pub fn at<'g>(&self, part: Val<'g>, key: Val<'g>, positions: Val<'g>) -> Val<'g> {
        self.by_draws(part, uniform_at(positions, key, self.site, DType::F32))
    }

    fn by_draws<'g>(&self, x: Val<'g>, draws: Val<'g>) -> Val<'g> {
        let ratio = self.ratio.0;
        let scale = x.builder().scalar(x.dtype(), if ratio < 1.0 { 1.0 / (1.0 - ratio) } else { 0.0 });
        x * draws.less(ratio).select(0, scale)
    }
}

impl Operator for Dropout {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, ratio) = (inputs[0], self.ratio.0);
        if !(0.0..=1.0).contains(&ratio) {
            return Some(b.fail("the ratio must lie between 0 and 1"));
        }
        let draw =
            inputs[1].apply(RandomUniform { shape: x.shape().to_vec(), site: self.site, dtype: DType::F32 });
        Some(self.by_draws(x, draw))
    }

    /// The mask is drawn again, which is cheaper than keeping it.
    fn vjp<'g>(&self, call: &crate::Backward<'_, 'g>) -> Option<crate::Gradients<'g>> {
        Some(vec![Some(call.b.apply(self.clone(), &[call.dy, call.inputs[1]])), None])
    }
}

impl Builder {
    pub fn iota(&self, dtype: DType, size: impl Into<Dim>) -> Val<'_> {
        self.apply(Iota { size: size.into(), dtype }, &[])
    }

    /// Each element's row-major position, from which its random number is drawn.
    pub fn positions(&self, shape: &[Dim]) -> Val<'_> {
        self.iota(DType::I32, shape.iter().product::<Dim>()).reshape(shape)
    }

    /// A size as a scalar.
    pub fn size(&self, dtype: DType, dim: &Dim) -> Val<'_> {
        match dim.known() {
            Some(value) => self.scalar(dtype, value),
            None => self.apply(Dims { values: vec![dim.clone()], dtype }, &[]).reshape(&[]),
        }
    }
}

impl Val<'_> {
    /// The coordinate along one axis, shaped to broadcast against this tensor.
    pub fn coordinates(self, axis: impl Into<crate::Axis>, dtype: DType) -> Self {
        let axis = self.axis(axis);
        let shape: Vec<_> =
            (axis..self.rank()).map(|at| if at == axis { self.dim(at) } else { Dim::ONE }).collect();
        self.builder().iota(dtype, self.dim(axis)).reshape(&shape)
    }
}
