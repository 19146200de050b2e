//! Discrete Fourier transforms, as matmuls of real and imaginary parts. All importers share them.

use std::f64::consts::TAU;

use crate::{Builder, DType, Dim, Val};

/// A longer axis is transformed as the two axes of a matrix, if its length has a divisor.
const MAX_DIRECT: i64 = 256;
/// From this prime length on, transforms of four times the length take fewer multiplications than its matrix.
const LONG_PRIME: i64 = 2048;

/// A complex tensor, as two real ones of one shape.
#[derive(Clone, Copy)]
pub struct ComplexParts<'g> {
    pub re: Val<'g>,
    /// `None` for a real tensor. Unlike zeros, that costs nothing and cannot turn an infinity into NaN.
    pub im: Option<Val<'g>>,
}

impl<'g> ComplexParts<'g> {
    pub fn new(re: Val<'g>, im: Val<'g>) -> Self {
        Self { re, im: Some(im) }
    }

    pub fn real(re: Val<'g>) -> Self {
        Self { re, im: None }
    }

    /// From a tensor whose last axis holds the two parts.
    pub fn of_pairs(pairs: Val<'g>) -> Self {
        Self::new(pairs.index(-1, 0), pairs.index(-1, 1))
    }

    pub fn pairs(self) -> Val<'g> {
        self.re.builder().stack(&[self.re, self.im.unwrap_or_else(|| self.re.zeros_like())], -1)
    }

    /// Applies a linear function.
    pub fn map(self, function: impl Fn(Val<'g>) -> Val<'g>) -> Self {
        Self { re: function(self.re), im: self.im.map(function) }
    }

    /// The complex form of a bilinear function, such as `*` or `matmul`.
    pub fn times(self, other: Self, multiply: impl Fn(Val<'g>, Val<'g>) -> Val<'g>) -> Self {
        match (self.im, other.im) {
            (Some(a), Some(b)) => Self::new(
                multiply(self.re, other.re) - multiply(a, b),
                multiply(self.re, b) + multiply(a, other.re),
            ),
            (None, _) => other.map(|part| multiply(self.re, part)),
            (_, None) => self.map(|part| multiply(part, other.re)),
        }
    }

    /// The first `count` frequencies of the unscaled transform of an axis, cut or padded with zeros to `length`.
    pub fn dft(self, axis: usize, length: &Dim, count: &Dim, inverse: bool) -> Self {
        let rows = self.map(|x| leading(x.move_axis(axis, -1), length));
        rows.dft_of_rows(length, count, inverse).map(|x| x.move_axis(-1, axis))
    }

    /// The real signal of `length` points whose one-sided spectrum lies along `axis`, unscaled.
    pub fn inverse_dft_to_real(self, axis: usize, length: &Dim) -> Val<'g> {
        let (b, rows) = (self.re.builder(), self.map(|x| leading(x.move_axis(axis, -1), &(length / 2 + 1))));
        // Each frequency but the first and the middle one also stands for its mirror image.
        let frequency = b.iota(DType::I64, rows.re.dim(-1));
        let is_mirrored = frequency.greater(0) & (frequency * 2).not_equal(b.size(DType::I64, length));
        let rows = rows.map(|x| x * (is_mirrored.cast(x.dtype()) + 1));
        rows.dft_of_rows(length, length, true).re.move_axis(-1, axis)
    }

    fn dft_of_rows(self, length: &Dim, count: &Dim, inverse: bool) -> Self {
        let (b, dtype, last) = (self.re.builder(), self.re.dtype(), self.re.rank().saturating_sub(1));
        let long = length.known().filter(|length| (MAX_DIRECT + 1..=i64::from(u32::MAX)).contains(length));
        let divisor = long.and_then(|length| (2..=length.isqrt()).rev().find(|rows| length % rows == 0));
        let Some(rows) = divisor.map(Dim::from) else {
            if let Some(prime) = long.filter(|length| (LONG_PRIME..1 << 30).contains(length)) {
                return self.by_convolution(prime, count, inverse);
            }
            return self.times(twiddles(b, dtype, [&self.re.dim(-1), count], length, inverse), Val::matmul);
        };
        // Cooley and Tukey's split: transform the columns, multiply by twiddle factors, transform the rows.
        let (columns, padding) = (length / &rows, length - self.re.dim(-1));
        let shape = [rows.clone(), columns.clone()];
        let matrix = self.map(|x| x.pad(-1, 0, &padding, 0).reshape_axes(last..last + 1, &shape).t());
        let twisted = matrix
            .dft_of_rows(&rows, &rows, inverse)
            .times(twiddles(b, dtype, [&columns, &rows], length, inverse), |x, factor| x * factor);
        let spectrum = twisted.map(Val::t).dft_of_rows(&columns, &columns, inverse);
        spectrum.map(|x| leading(x.t().flatten(last..last + 2), count))
    }

    /// Bluestein's method: as `2jk = j² + k² - (k - j)²`, the transform is a convolution with a chirp, which
    /// transforms of a round length can take.
    fn by_convolution(self, length: i64, count: &Dim, inverse: bool) -> Self {
        let (b, dtype) = (self.re.builder(), self.re.dtype());
        let padded = (2 * length as usize).next_power_of_two();
        let positions = b.iota(DType::I64, padded);
        let distances = positions.min(b.scalar(DType::I64, padded as i64) - positions);
        let angles = (distances.square() % (2 * length)).cast(DType::F64) * (TAU / 2.0 / length as f64);
        let chirp = |sign: f64| {
            Self::new(angles.cos(), angles.sin() * if inverse { -sign } else { sign }).map(|x| x.cast(dtype))
        };
        let dechirped =
            |rows: Self| rows.times(chirp(-1.0).map(|x| leading(x, &rows.re.dim(-1))), |x, y| x * y);
        let transform = |rows: Self, count: &Dim, inverse| rows.dft_of_rows(&padded.into(), count, inverse);
        let [signal, filter] =
            [dechirped(self), chirp(1.0)].map(|rows| transform(rows, &padded.into(), false));
        dechirped(transform(signal.times(filter, |x, y| x * y), count, true)).map(|x| x / padded as f64)
    }
}

/// At most the first `count` elements of each row.
fn leading<'g>(x: Val<'g>, count: &Dim) -> Val<'g> {
    let kept = x.dim(-1).minimum(count);
    if kept == x.dim(-1) { x } else { x.slice(-1, 0, kept) }
}

/// The matrix of `exp(∓2πi · row · column / length)`. Whole turns come off exactly, in integers.
fn twiddles<'g>(
    b: &'g Builder,
    dtype: DType,
    shape: [&Dim; 2],
    length: &Dim,
    inverse: bool,
) -> ComplexParts<'g> {
    let is_small = length.known().is_some_and(|length| length <= i64::from(i32::MAX).isqrt());
    let index = if is_small { DType::I32 } else { DType::I64 };
    let steps = b.iota(index, shape[0]).unsqueeze(1) * b.iota(index, shape[1]) % b.size(index, length);
    let turns = b.iota(DType::F64, length) / b.size(DType::F64, length);
    let angle = turns * if inverse { TAU } else { -TAU };
    // Half a turn has no sine at all, so that the highest frequency of a real signal is real.
    let roots = ComplexParts::new(angle.cos(), turns.equal(0.5).select(0, angle.sin()));
    roots.map(|root| root.cast(dtype).gather_clamped(steps, 0))
}
