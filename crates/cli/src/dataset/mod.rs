//! Examples in memory, one for each row of a file, and batches of them.

mod arrays;
mod order;
mod table;

use std::path::{Path, PathBuf};

use anfora::{DType, Error, Loss, Port, Tensor};
use anfora_formats::file;
use anfora_ir::{Dim, TensorType};
pub use arrays::inputs_of_arrays;
pub use order::shuffled;

use crate::fault;

pub fn is_table(path: &Path) -> bool {
    !matches!(file::extension(path).as_str(), "npz" | "npy" | "safetensors")
}

/// What to take from a file.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub inputs: &'a [Port],
    /// `None` if there is no target, and empty if it has not been named.
    pub target: Option<&'a [String]>,
    /// Data whose columns and classes this must share.
    pub like: Option<&'a Dataset>,
}

#[derive(Clone)]
pub struct Dataset {
    path: PathBuf,
    /// What messages call each row: its line in a table, or its index in arrays.
    row_numbers: Vec<usize>,
    /// The model's inputs, and then the target. One with no axes belongs to every batch.
    arrays: Vec<Tensor>,
    /// The names of the columns that form the input, if they have any.
    features: Vec<String>,
    /// The names of the target's columns, or of its array.
    pub target: Vec<String>,
    /// The name of each class, if the file gives names.
    pub classes: Option<Vec<String>>,
}

impl Dataset {
    pub fn read(path: &Path, wanted: Wanted<'_>) -> Result<Self, Error> {
        if is_table(path) { Self::from_table(path, wanted) } else { Self::from_arrays(path, wanted) }
    }

    pub fn len(&self) -> usize {
        self.row_numbers.len()
    }

    /// The file and the row of an example.
    pub fn place(&self, row: usize) -> String {
        format!("{}, row {}", self.path.display(), self.row_numbers[row])
    }

    /// The arrays at these rows, which must exist.
    pub fn batch(&self, rows: &[usize]) -> Result<Vec<Tensor>, Error> {
        let pick = |array: &Tensor| {
            let Some((&count, rest)) = array.shape().split_first() else { return Ok(array.clone()) };
            let mut batch = Tensor::zeros(array.dtype(), &[&[rows.len()], rest].concat())?;
            let width = array.bytes().len() / count;
            for (copy, row) in batch.bytes_mut().chunks_exact_mut(width.max(1)).zip(rows) {
                copy.copy_from_slice(&array.bytes()[row * width..][..width]);
            }
            Ok(batch)
        };
        self.arrays.iter().map(pick).collect()
    }

    pub fn subset(&self, rows: &[usize]) -> Result<Self, Error> {
        let row_numbers = rows.iter().map(|&row| self.row_numbers[row]).collect();
        Ok(Self { row_numbers, arrays: self.batch(rows)?, ..self.clone() })
    }

    /// The loss that suits this target and a model's output.
    pub fn natural_loss(&self, output: &TensorType) -> Loss {
        let Some(target) = self.arrays.last().filter(|_| !self.target.is_empty()) else {
            return Loss::Output;
        };
        let all = |test: fn(f64) -> bool| target.scalars().all(|value| test(value.as_f64()));
        let per_row: Dim = output.shape.iter().skip(1).product();
        let has_one_for_each_output = per_row
            .size()
            .map_or(target.shape().len() == output.rank(), |count| count * self.len() == target.len());
        match has_one_for_each_output {
            true if all(|value| value == 0.0 || value == 1.0) => Loss::BinaryCrossEntropy,
            true => Loss::MeanSquared,
            false => Loss::CrossEntropy,
        }
    }

    /// Gives the target the type of `port`, and checks each of its values before any step is taken.
    pub fn fit_target(&mut self, port: &Port, loss: Loss, output: &TensorType) -> Result<(), Error> {
        let (at, name) = (self.arrays.len() - 1, self.target.join(", "));
        let class_count = output.shape.last().and_then(Dim::size).filter(|_| loss == Loss::CrossEntropy);
        if let Some(names) = &self.classes {
            let allowed = if loss == Loss::BinaryCrossEntropy { Some(2) } else { class_count };
            let complaint = match allowed {
                Some(allowed) if names.len() <= allowed => None,
                Some(allowed) => Some(format!("names {} classes, but the model has {allowed}", names.len())),
                None => Some("holds names, but this loss needs numbers".into()),
            };
            if let Some(complaint) = complaint {
                return Err(fault(self.path.display(), format!("`{name}` {complaint}: {}", abridged(names))));
            }
        }
        let shaped = self.shaped(&self.arrays[at], &format!("the target `{name}`"), &port.ty)?;
        self.check(&shaped, |value| match (loss, class_count) {
            (Loss::CrossEntropy, _) if value.fract() != 0.0 => {
                Some(format!("label {value} is not a whole number"))
            }
            (Loss::CrossEntropy, Some(count)) if !(0.0..count as f64).contains(&value) => {
                Some(format!("label {value} is outside 0 to {}", count - 1))
            }
            (Loss::BinaryCrossEntropy, _) if !(0.0..=1.0).contains(&value) => {
                Some(format!("target {value} is outside 0 to 1"))
            }
            _ => (!value.is_finite()).then(|| format!("the target is {value}")),
        })?;
        self.arrays[at] = shaped.cast(port.ty.dtype)?;
        Ok(())
    }

    /// Names the first row that holds a value with a complaint.
    fn check(&self, array: &Tensor, complaint: impl Fn(f64) -> Option<String>) -> Result<(), Error> {
        let found =
            array.scalars().enumerate().find_map(|(at, value)| Some((at, complaint(value.as_f64())?)));
        found.map_or(Ok(()), |(at, why)| Err(fault(self.place(at * self.len() / array.len()), why)))
    }

    /// `array` with rows of the shape that `ty` has. Only a flat row is rearranged.
    fn shaped(&self, array: &Tensor, what: &str, ty: &TensorType) -> Result<Tensor, Error> {
        let (given, wanted) =
            (array.shape().get(1..).unwrap_or_default(), ty.shape.get(1..).unwrap_or_default());
        let fits = |(&size, dim): (&usize, &Dim)| dim.may_equal(&size.into());
        if array.shape().len() == ty.rank() && given.iter().zip(wanted).all(fits) {
            return Ok(array.clone());
        }
        let (width, fixed) =
            (given.iter().product::<usize>(), wanted.iter().filter_map(Dim::size).product::<usize>());
        let sizes = wanted.iter().map(|dim| dim.size().unwrap_or(width / fixed.max(1)));
        let shape: Vec<_> = [self.len()].into_iter().chain(sizes).collect();
        let is_flat = given.iter().filter(|&&size| size != 1).count() <= 1;
        array.reshape(&shape).ok().filter(|_| is_flat && ty.rank() > 0).ok_or_else(|| {
            let found =
                if is_flat { format!("{width} in each row") } else { format!("rows of shape {given:?}") };
            fault(self.path.display(), format!("{what} must be {ty}, but the file has {found}"))
        })
    }
}

/// A list, with the middle left out if it is long.
pub fn abridged(names: &[String]) -> String {
    match names {
        [first @ .., last] if names.len() > 8 => format!("{}, ..., {last}", first[..6].join(", ")),
        _ => names.join(", "),
    }
}

/// The names that a target has when nobody says otherwise.
fn is_usual_target(name: &str) -> bool {
    ["target", "targets", "label", "labels", "class", "y"]
        .iter()
        .any(|usual| name.eq_ignore_ascii_case(usual))
}

/// The complaint about a value that an input cannot hold.
fn unfit(value: f64, name: &str, dtype: DType) -> Option<String> {
    let fits = if dtype.is_float() {
        !value.is_nan()
    } else {
        anfora::Scalar::from(value).cast(dtype).as_f64() == value
    };
    (!fits).then(|| format!("`{name}` holds {value}, and must hold values of type {dtype}"))
}
