use std::ops::Range;
use std::sync::Arc;

use anfora_core::TensorError;

use crate::{Binary, DType, Scalar, Tensor, TensorType};

/// A tensor whose floats are all `f64`, whatever its type says.
#[derive(Clone, Debug, PartialEq)]
pub struct ExactArray {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// In row-major order.
    pub elements: Arc<Vec<Scalar>>,
}

impl From<&Tensor> for ExactArray {
    fn from(tensor: &Tensor) -> Self {
        Self {
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            elements: Arc::new(tensor.scalars().collect()),
        }
    }
}

fn for_each_point(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut point = vec![0; shape.len()];
    for _ in 0..shape.iter().product() {
        visit(&point);
        for (coordinate, &extent) in point.iter_mut().zip(shape).rev() {
            *coordinate += 1;
            if *coordinate < extent {
                break;
            }
            *coordinate = 0;
        }
    }
}

#[inline]
fn in_kind(is_float: bool, value: Scalar) -> Scalar {
    if is_float { Scalar::Float(value.as_f64()) } else { value }
}

fn position(shape: &[usize], point: impl IntoIterator<Item = usize>) -> usize {
    shape.iter().zip(point).fold(0, |position, (extent, coordinate)| position * extent + coordinate)
}

impl ExactArray {
    pub fn ty(&self) -> TensorType {
        TensorType::new(self.dtype, &self.shape)
    }

    pub fn to_tensor(&self) -> Result<Tensor, TensorError> {
        Tensor::from_fn(self.dtype, &self.shape, |at| self.elements[at])
    }

    pub fn to_f64(&self) -> Vec<f64> {
        self.elements.iter().map(|value| value.as_f64()).collect()
    }

    /// `fill` adds the elements, given the shape.
    fn filled(ty: &TensorType, fill: impl FnOnce(&[usize], &mut Vec<Scalar>)) -> Result<Self, String> {
        let shape = ty.sizes().ok_or_else(|| format!("the sizes of {ty} are not all known"))?;
        let mut elements = Vec::new();
        elements
            .try_reserve_exact(shape.iter().product())
            .map_err(|_| format!("not enough memory for {ty}"))?;
        fill(&shape, &mut elements);
        Ok(Self { dtype: ty.dtype, shape, elements: Arc::new(elements) })
    }

    /// Asks for the element at each point, in row-major order.
    pub fn from_fn(ty: &TensorType, mut element: impl FnMut(&[usize]) -> Scalar) -> Result<Self, String> {
        let is_float = ty.dtype.is_float();
        Self::filled(ty, |shape, elements| {
            for_each_point(shape, |point| elements.push(in_kind(is_float, element(point))))
        })
    }

    /// Applies a function to the elements of arrays that broadcast to `ty`.
    pub fn map(
        inputs: &[Self],
        ty: &TensorType,
        function: impl Fn(&[Scalar]) -> Scalar,
    ) -> Result<Self, String> {
        let (count, is_float) = (ty.count().size().unwrap_or_default(), ty.dtype.is_float());
        let mut operands = vec![Scalar::Int(0); inputs.len()];
        if inputs.iter().any(|input| ![1, count].contains(&input.elements.len())) {
            return Self::from_fn(ty, |point| {
                operands
                    .iter_mut()
                    .zip(inputs)
                    .for_each(|(operand, input)| *operand = input.at_broadcast(point));
                function(&operands)
            });
        }
        // An optimizer's arithmetic, which is most of a large model's, needs no coordinates.
        let sources: Vec<&[Scalar]> = inputs.iter().map(|input| &input.elements[..]).collect();
        Self::filled(ty, |_, elements| {
            elements.extend((0..count).map(|at| {
                for (operand, source) in operands.iter_mut().zip(&sources) {
                    *operand = source[at.min(source.len() - 1)];
                }
                in_kind(is_float, function(&operands))
            }));
        })
    }

    pub fn at(&self, point: impl IntoIterator<Item = usize>) -> Scalar {
        self.elements[position(&self.shape, point)]
    }

    /// The element that broadcasts to a point of a larger array.
    pub fn at_broadcast(&self, point: &[usize]) -> Scalar {
        self.elements[self.position_broadcast(point)]
    }

    /// The row-major position of that element.
    pub fn position_broadcast(&self, point: &[usize]) -> usize {
        let own = point[point.len() - self.shape.len()..].iter().zip(&self.shape);
        position(&self.shape, own.map(|(&coordinate, &extent)| if extent == 1 { 0 } else { coordinate }))
    }

    /// The element at `point` with `coordinates` in place of some of its own.
    pub fn at_replacing(&self, point: &[usize], axes: Range<usize>, coordinates: &[usize]) -> Scalar {
        self.at(point[..axes.start].iter().chain(coordinates).chain(&point[axes.end..]).copied())
    }

    /// An array full of `start`, with each element of this one combined into the point to which
    /// `destination` moves its own.
    pub fn combine_into(
        &self,
        ty: &TensorType,
        start: Scalar,
        combiner: Binary,
        destination: impl Fn(&mut Vec<usize>),
    ) -> Result<Self, String> {
        let mut result = Self::from_fn(ty, |_| start)?;
        let totals = Arc::make_mut(&mut result.elements);
        for_each_point(&self.shape, |point| {
            let mut target = point.to_vec();
            destination(&mut target);
            let total = &mut totals[position(&result.shape, target)];
            *total = combiner.apply(ty.dtype, *total, self.at(point.iter().copied()));
        });
        Ok(result)
    }
}
