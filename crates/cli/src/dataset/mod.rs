//! Examples, one for each row of a file or image of a folder, and batches of them.

mod arrays;
mod choice;
mod column;
#[cfg(feature = "images")]
mod decode;
mod images;
mod layout;
mod order;
mod picture;
mod reading;
mod table;
mod target;
mod text;
mod tokenizer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anfora::{DType, Error, Port, Tensor};
use anfora_ir::{Dim, TensorType};
use column::{Column, ColumnSource};
pub use layout::{DataLayout, LAYOUT};
pub use order::shuffled;
pub use reading::{ModelInputs, Reading};

use crate::fault;

/// What to take from a file.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub inputs: &'a [Port],
    /// `None` if there is no target, and empty if it has not been named.
    pub target: Option<&'a [String]>,
    /// Data whose columns and classes this must share.
    pub like: Option<&'a Dataset>,
}

#[derive(Clone, Default)]
pub struct Dataset {
    path: PathBuf,
    /// The rows of the columns that are examples of this set.
    rows: Vec<usize>,
    /// For a table, the line of each row of the columns.
    lines: Arc<[usize]>,
    /// The model's inputs, and then the target.
    columns: Vec<Column>,
    layout: DataLayout,
    /// The names of the target's columns, or of its array.
    pub target: Vec<String>,
    /// The name of each class, if the file gives names.
    pub classes: Option<Vec<String>>,
    /// What the user should know about the way that the data was read.
    pub notes: Vec<String>,
}

impl Dataset {
    /// Reads data with no options, as is right for data that is `like` other data.
    pub fn read(path: &Path, wanted: Wanted<'_>) -> Result<Self, Error> {
        Reading::default().read(path, wanted)
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// The file and the row of an example.
    pub fn place(&self, example: usize) -> String {
        self.place_of_row(self.rows[example])
    }

    fn place_of_row(&self, row: usize) -> String {
        match self.columns.first().map(|column| &column.source) {
            Some(ColumnSource::Images(images)) => images.path(row).display().to_string(),
            _ => format!("{}, row {}", self.path.display(), self.lines.get(row).unwrap_or(&row)),
        }
    }

    fn rows_of(&self, examples: &[usize]) -> Vec<usize> {
        examples.iter().map(|&example| self.rows[example]).collect()
    }

    /// The arrays of these examples, which must exist.
    pub fn batch(&self, examples: &[usize]) -> Result<Vec<Tensor>, Error> {
        let rows = self.rows_of(examples);
        self.columns.iter().map(|column| column.rows(&rows)).collect()
    }

    pub fn subset(&self, examples: &[usize]) -> Result<Self, Error> {
        Ok(Self { rows: self.rows_of(examples), ..self.clone() })
    }

    /// A checksum of the examples as the model gets them, in order. The form of the file does not count.
    pub fn fingerprint(&self) -> Result<String, Error> {
        let mut sum = crc32fast::Hasher::new();
        for column in &self.columns {
            sum.update(format!("{}{:?}", column.dtype, column.shape.get(1..)).as_bytes());
            if let ColumnSource::Images(images) = &column.source {
                images.add_to(&mut sum, &self.rows);
                continue;
            }
            for chunk in column.chunks(&self.rows) {
                sum.update(chunk?.1.bytes());
            }
        }
        self.classes.iter().flatten().for_each(|name| sum.update(format!("{name}\0").as_bytes()));
        Ok(format!("{}-{:08x}", self.len(), sum.finalize()))
    }

    /// The name of each column that tells the examples apart for a reader, and its cells.
    pub fn captions(&self) -> Vec<(String, Vec<String>)> {
        match self.columns.first().map(|column| &column.source) {
            Some(ColumnSource::Images(images)) => {
                let name = |&row: &usize| {
                    let below = images
                        .path(row)
                        .strip_prefix(&self.path)
                        .ok()
                        .filter(|name| name.file_name().is_some());
                    below.unwrap_or(images.path(row)).display().to_string()
                };
                vec![("file".into(), self.rows.iter().map(name).collect())]
            }
            Some(ColumnSource::Tokens(tokens, _)) => {
                let name =
                    |name: &String| if self.layout.has_header { name.clone() } else { format!("text{name}") };
                self.layout.features.iter().map(name).zip(tokens.texts.iter().cloned()).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The size of the largest feature among the first examples, where those are plain numbers.
    pub fn largest_feature(&self) -> Result<f64, Error> {
        let inputs = &self.columns[..self.columns.len() - usize::from(!self.target.is_empty())];
        let mut largest = 0.0;
        for column in inputs
            .iter()
            .filter(|column| column.dtype.is_float() && matches!(column.source, ColumnSource::Array(_)))
        {
            let values = column.chunks(&self.rows).next().transpose()?;
            largest = values
                .iter()
                .flat_map(|(_, values)| values.scalars())
                .map(|x| x.as_f64().abs())
                .fold(largest, f64::max);
        }
        Ok(largest)
    }

    /// Names the first row that holds a value with a complaint.
    fn check(&self, column: &Column, complaint: impl Fn(f64) -> Option<String>) -> Result<(), Error> {
        for chunk in column.chunks(&self.rows) {
            let (rows, values) = chunk?;
            let found = values.scalars().enumerate().find_map(|(at, x)| Some((at, complaint(x.as_f64())?)));
            if let Some((at, why)) = found {
                return Err(fault(self.place_of_row(rows[at / column.width()]), why));
            }
        }
        Ok(())
    }

    /// `column` with rows of the shape that `ty` has. Only a flat row, or axes of size 1, are rearranged.
    fn shaped(&self, column: &Column, what: &str, ty: &TensorType) -> Result<Column, Error> {
        let (given, wanted) =
            (column.shape.get(1..).unwrap_or_default(), ty.shape.get(1..).unwrap_or_default());
        let fits = |(&size, dim): (&usize, &Dim)| dim.may_equal(&size.into());
        if column.shape.len() == ty.rank() && given.iter().zip(wanted).all(fits) {
            return Ok(column.clone());
        }
        if let Some(shape) = without_units(&column.shape, ty) {
            return Ok(Column { shape, ..column.clone() });
        }
        let (width, is_flat) = (column.width(), given.iter().filter(|&&size| size != 1).count() <= 1);
        let shape = column.shape.first().zip(row_shape(width, ty)).filter(|_| is_flat);
        let (&count, row) = shape.ok_or_else(|| {
            let found =
                if is_flat { format!("{width} in each row") } else { format!("rows of shape {given:?}") };
            fault(self.path.display(), format!("{what} must be {ty}, but the file has {found}"))
        })?;
        Ok(Column { shape: [vec![count], row].concat(), ..column.clone() })
    }
}

/// The shape of `ty` that differs from `shape` only in axes of size 1 within a row, if there is one.
fn without_units(shape: &[usize], ty: &TensorType) -> Option<Vec<usize>> {
    let (&rows, given) = shape.split_first()?;
    let mut given = given.iter().copied().filter(|&size| size != 1);
    let next = |dim: &Dim| match dim.size() {
        Some(1) => Some(1),
        fixed => given.next().filter(|&size| fixed.is_none_or(|fixed| fixed == size)),
    };
    let row = ty.shape.get(1..)?.iter().map(next).collect::<Option<Vec<_>>>()?;
    given.next().is_none().then(|| [vec![rows], row].concat())
}

/// The shape in which `width` values make a row of `ty`, if there is one.
fn row_shape(width: usize, ty: &TensorType) -> Option<Vec<usize>> {
    let wanted = ty.shape.get(1..)?;
    let fixed = wanted.iter().filter_map(Dim::size).try_fold(1, usize::checked_mul)?;
    let shape: Vec<_> = wanted.iter().map(|dim| dim.size().unwrap_or(width / fixed.max(1))).collect();
    (shape.iter().copied().try_fold(1, usize::checked_mul) == Some(width)).then_some(shape)
}

/// A list, with the middle left out if it is long.
pub fn abridged(names: &[String]) -> String {
    match names {
        [first @ .., last] if names.len() > 8 => format!("{}, ..., {last}", first[..6].join(", ")),
        _ => names.join(", "),
    }
}

/// The complaint about a value that an input cannot hold.
fn unfit(value: f64, name: &str, dtype: DType) -> Option<String> {
    let held = anfora::Scalar::from(value).cast(dtype).as_f64();
    let fits = if dtype.is_float() { held == value || held.is_finite() } else { held == value };
    (!fits).then(|| format!("`{name}` holds {value}, and must hold values of type {dtype}"))
}
