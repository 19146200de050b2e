//! Arrays that stay in their file until rows of them are wanted.
//!
//! Rows are read, and not mapped: a file that shrinks under a mapping ends the process with a signal,
//! and here it gives an error. The operating system's cache serves both ways alike.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anfora_core::{DType, Tensor};

use crate::FormatError;
use crate::element::StoredType;
use crate::error::Fallible;

/// An array whose first axis counts its rows.
#[derive(Clone)]
pub struct StoredArray(ArrayBacking);

#[derive(Clone)]
enum ArrayBacking {
    Memory(Tensor),
    File(Arc<Extent>),
}

/// Row-major, little-endian elements that start at a byte of a file.
struct Extent {
    path: PathBuf,
    file: Mutex<File>,
    start: u64,
    stored: StoredType,
    shape: Vec<usize>,
}

impl From<Tensor> for StoredArray {
    fn from(tensor: Tensor) -> Self {
        Self(ArrayBacking::Memory(tensor))
    }
}

impl StoredArray {
    /// The array in the `length` bytes from `start`. It is read now if it has at most `held` bytes.
    pub(crate) fn in_file(
        path: &Path,
        (start, length): (u64, u64),
        stored: StoredType,
        shape: &[usize],
        held: u64,
    ) -> Fallible<Self> {
        stored.require_length(shape, length)?;
        let file = File::open(path).map_err(|why| format!("cannot read it: {why}"))?;
        let extent = Extent { path: path.into(), file: file.into(), start, stored, shape: shape.into() };
        Ok(if length <= held || shape.is_empty() {
            extent.whole()?.into()
        } else {
            Self(ArrayBacking::File(extent.into()))
        })
    }

    pub fn shape(&self) -> &[usize] {
        match &self.0 {
            ArrayBacking::Memory(tensor) => tensor.shape(),
            ArrayBacking::File(extent) => &extent.shape,
        }
    }

    pub fn dtype(&self) -> DType {
        match &self.0 {
            ArrayBacking::Memory(tensor) => tensor.dtype(),
            ArrayBacking::File(extent) => extent.stored.dtype(),
        }
    }

    pub fn in_memory(&self) -> Option<&Tensor> {
        match &self.0 {
            ArrayBacking::Memory(tensor) => Some(tensor),
            ArrayBacking::File(_) => None,
        }
    }

    pub fn whole(&self) -> Result<Tensor, FormatError> {
        match &self.0 {
            ArrayBacking::Memory(tensor) => Ok(tensor.clone()),
            ArrayBacking::File(extent) => extent.whole().map_err(|why| FormatError::new(&extent.path, why)),
        }
    }

    /// These rows, which must exist. An array with no axes gives itself.
    pub fn rows(&self, rows: &[usize]) -> Result<Tensor, FormatError> {
        let Some((_, rest)) = self.shape().split_first() else { return self.whole() };
        let (shape, width) = ([&[rows.len()], rest].concat(), rest.iter().product::<usize>());
        match &self.0 {
            ArrayBacking::Memory(tensor) => {
                let mut batch = Tensor::zeros(tensor.dtype(), &shape)
                    .map_err(|why| FormatError { place: "a batch".into(), message: why.to_string() })?;
                let width = width * tensor.dtype().size();
                for (copy, row) in batch.bytes_mut().chunks_exact_mut(width.max(1)).zip(rows) {
                    copy.copy_from_slice(&tensor.bytes()[row * width..][..width]);
                }
                Ok(batch)
            }
            ArrayBacking::File(extent) => {
                let runs = rows.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0] * width, run.len() * width));
                extent.read(&shape, runs).map_err(|why| FormatError::new(&extent.path, why))
            }
        }
    }
}

impl Extent {
    fn whole(&self) -> Fallible<Tensor> {
        self.read(&self.shape, [(0, self.shape.iter().product())].into_iter())
    }

    /// A tensor made of runs of elements, each given by its first one and its length.
    fn read(&self, shape: &[usize], runs: impl Iterator<Item = (usize, usize)>) -> Fallible<Tensor> {
        let (mut file, size) = (self.file.lock().unwrap_or_else(PoisonError::into_inner), self.stored.size());
        let mut bytes = Vec::new();
        for (first, count) in runs {
            let (before, length) = (bytes.len(), count * size);
            bytes.try_reserve(length).map_err(|_| format!("not enough memory for shape {shape:?}"))?;
            bytes.resize(before + length, 0);
            file.seek(SeekFrom::Start(self.start + (first * size) as u64))
                .and_then(|_| file.read_exact(&mut bytes[before..]))
                .map_err(|why| format!("cannot read it: {why}; has it changed?"))?;
        }
        self.stored.decode(shape, &bytes)
    }
}
