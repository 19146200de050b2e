//! One array of the examples: an input of the model, or the target.

use std::sync::Arc;

use anfora::{DType, Error, Tensor};
use anfora_formats::StoredArray;

use super::images::Images;
use super::text::{TokenField, Tokens};

/// How many elements are read at a time in a pass over all of the data.
const CHUNK: usize = 1 << 20;

#[derive(Clone)]
pub enum ColumnSource {
    Array(StoredArray),
    Images(Arc<Images>),
    /// Each batch has a length of its own, which is at most the column's.
    Tokens(Arc<Tokens>, TokenField),
}

#[derive(Clone)]
pub struct Column {
    pub source: ColumnSource,
    /// The shape and type in which the source's elements are given out. The first axis counts rows, and
    /// a column with no axes belongs to every batch.
    pub shape: Vec<usize>,
    pub dtype: DType,
}

impl Column {
    pub fn of(array: impl Into<StoredArray>) -> Self {
        let array = array.into();
        Self { shape: array.shape().into(), dtype: array.dtype(), source: ColumnSource::Array(array) }
    }

    /// The elements in one row.
    pub fn width(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    pub fn rows(&self, rows: &[usize]) -> Result<Tensor, Error> {
        let values = match &self.source {
            ColumnSource::Array(array) => array.rows(rows)?,
            ColumnSource::Images(images) => images.batch(rows)?,
            ColumnSource::Tokens(tokens, part) => return Ok(tokens.batch(*part, rows)?.cast(self.dtype)?),
        };
        let mut shape = self.shape.clone();
        shape.iter_mut().take(1).for_each(|count| *count = rows.len());
        Ok(values.reshape(&shape)?.cast(self.dtype)?)
    }

    /// The values at `rows`, a few of them at a time, each time with those rows.
    pub fn chunks<'a>(
        &'a self,
        rows: &'a [usize],
    ) -> impl Iterator<Item = Result<(&'a [usize], Tensor), Error>> {
        rows.chunks(CHUNK.div_ceil(self.width().max(1))).map(|rows| Ok((rows, self.rows(rows)?)))
    }

    /// Values that are in memory are converted once, and the others batch by batch.
    pub fn cast(mut self, dtype: DType) -> Result<Self, Error> {
        if let ColumnSource::Array(array) = &mut self.source
            && let Some(values) = array.in_memory()
        {
            *array = values.cast(dtype)?.into();
        }
        Ok(Self { dtype, ..self })
    }
}
