use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::{DType, Element, Scalar};

/// Storage comes in cache lines, so that vector loads of a row's start never straddle two.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// A row-major array in host memory. Clones share their bytes until one of them is written.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    lines: Arc<Vec<Line>>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TensorError {
    #[error("not enough memory for a tensor of type {dtype}{shape:?}")]
    TooLarge { dtype: DType, shape: Vec<usize> },
    #[error("shape {shape:?} needs {expected} {unit}, but {found} were given")]
    WrongLength { shape: Vec<usize>, unit: &'static str, expected: usize, found: usize },
}

impl Tensor {
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        let too_large = || TensorError::TooLarge { dtype, shape: shape.to_vec() };
        let count = byte_count(dtype, shape)?.div_ceil(size_of::<Line>());
        let mut lines = Vec::new();
        lines.try_reserve_exact(count).map_err(|_| too_large())?;
        lines.resize(count, Line([0; 64]));
        Ok(Self { dtype, shape: shape.to_vec(), lines: Arc::new(lines) })
    }

    pub fn scalar(dtype: DType, value: impl Into<Scalar>) -> Self {
        let mut line = Line([0; 64]);
        value.into().write(dtype, &mut line.0[..dtype.size()]);
        Self { dtype, shape: Vec::new(), lines: Arc::new(vec![line]) }
    }

    pub fn new<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self, TensorError> {
        expect_length(shape, "elements", byte_count(T::DTYPE, shape)? / T::DTYPE.size(), elements.len())?;
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// Copies elements in the machine's byte order. Any non-zero byte is a true `Bool`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self, TensorError> {
        expect_length(shape, "bytes", byte_count(dtype, shape)?, bytes.len())?;
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.bytes_mut().copy_from_slice(bytes);
        if dtype == DType::Bool {
            tensor.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(tensor)
    }

    /// Casts `element(i)` into each row-major position `i`.
    pub fn from_fn(
        dtype: DType,
        shape: &[usize],
        mut element: impl FnMut(usize) -> Scalar,
    ) -> Result<Self, TensorError> {
        let mut tensor = Self::zeros(dtype, shape)?;
        for (at, bytes) in tensor.bytes_mut().chunks_exact_mut(dtype.size()).enumerate() {
            element(at).write(dtype, bytes);
        }
        Ok(tensor)
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.lines)[..self.len() * self.dtype.size()]
    }

    /// Stops sharing bytes with clones. A write does so too, but aborts if there is no memory for it.
    pub fn unshare(&mut self) -> Result<(), TensorError> {
        if Arc::get_mut(&mut self.lines).is_none() {
            *self = Self::from_bytes(self.dtype, &self.shape, self.bytes())?;
        }
        Ok(())
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let length = self.len() * self.dtype.size();
        &mut bytemuck::cast_slice_mut(Arc::make_mut(&mut self.lines).as_mut_slice())[..length]
    }

    /// The elements, if they have type `T`.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        (T::DTYPE == self.dtype).then(|| bytemuck::checked::try_cast_slice(self.bytes()).ok())?
    }

    pub fn as_mut_slice<T: Element>(&mut self) -> Option<&mut [T]> {
        (T::DTYPE == self.dtype).then(|| bytemuck::checked::try_cast_slice_mut(self.bytes_mut()).ok())?
    }

    /// The element at a row-major position, which must be below `len()`.
    pub fn get(&self, at: usize) -> Scalar {
        let size = self.dtype.size();
        Scalar::read(self.dtype, &self.bytes()[at * size..][..size])
    }

    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        self.bytes().chunks_exact(self.dtype.size()).map(|bytes| Scalar::read(self.dtype, bytes))
    }

    pub fn cast(&self, to: DType) -> Result<Self, TensorError> {
        if to == self.dtype { Ok(self.clone()) } else { Self::from_fn(to, &self.shape, |at| self.get(at)) }
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Self, TensorError> {
        expect_length(shape, "elements", byte_count(self.dtype, shape)? / self.dtype.size(), self.len())?;
        Ok(Self { shape: shape.to_vec(), ..self.clone() })
    }

    /// The bytes that its memory has room for.
    #[doc(hidden)]
    pub fn capacity(&self) -> usize {
        size_of_val(&self.lines[..])
    }

    /// A vector of numbers in this tensor's memory, with whatever bits are there, or of zeros if it does not fit.
    #[doc(hidden)]
    pub fn recycle(self, dtype: DType, len: usize) -> Result<Self, TensorError> {
        if dtype != DType::Bool && byte_count(dtype, &[len])? <= self.capacity() {
            return Ok(Self { dtype, shape: vec![len], lines: self.lines });
        }
        drop(self);
        Self::zeros(dtype, &[len])
    }
}

/// The product of `shape`, unless its non-zero extents overflow an `isize`.
pub fn element_count(shape: &[usize]) -> Option<usize> {
    let count = shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent.max(1)))?;
    (count <= isize::MAX as usize).then_some(if shape.contains(&0) { 0 } else { count })
}

/// The strides, in elements, of a row-major array.
pub fn contiguous_strides(shape: &[usize]) -> Vec<isize> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as isize;
    }
    strides
}

/// `start + Σ coordinate · stride` for every point of `shape`, in row-major order.
pub fn strided_offsets(
    shape: &[usize],
    strides: &[isize],
    start: isize,
) -> impl Iterator<Item = isize> + use<> {
    let mut axes: Vec<_> = shape.iter().zip(strides).map(|(&extent, &stride)| (0, extent, stride)).collect();
    let mut next = start;
    (0..shape.iter().product()).map(move |_: usize| {
        let offset = next;
        for (coordinate, extent, stride) in axes.iter_mut().rev() {
            if *coordinate + 1 < *extent {
                *coordinate += 1;
                next += *stride;
                break;
            }
            next -= *stride * std::mem::take(coordinate) as isize;
        }
        offset
    })
}

fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize, TensorError> {
    element_count(shape)
        .and_then(|count| count.checked_mul(dtype.size()))
        .ok_or_else(|| TensorError::TooLarge { dtype, shape: shape.to_vec() })
}

fn expect_length(
    shape: &[usize],
    unit: &'static str,
    expected: usize,
    found: usize,
) -> Result<(), TensorError> {
    if expected == found {
        return Ok(());
    }
    Err(TensorError::WrongLength { shape: shape.to_vec(), unit, expected, found })
}

/// Equality compares bits, like [`Scalar`]'s.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && (Arc::ptr_eq(&self.lines, &other.lines) || self.bytes() == other.bytes())
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // A prefix tells tensors apart well enough, and keeps hashing a large one cheap.
        (self.dtype, &self.shape, self.bytes().chunks(256).next()).hash(state);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        let shown: Vec<_> = self.scalars().take(SHOWN).map(|value| value.to_string()).collect();
        let rest = if self.len() > SHOWN { ", ..." } else { "" };
        write!(f, "{}{:?} {{{}{rest}}}", self.dtype, self.shape, shown.join(", "))
    }
}
