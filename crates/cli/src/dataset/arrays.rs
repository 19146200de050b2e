//! Examples from named arrays, whose first axes are the rows.

use std::path::{Path, PathBuf};

use anfora::{Error, Port, Tensor};
use anfora_formats::{StoredArray, file, open_arrays};
use anfora_ir::{TensorType, Type};

use super::images::entries;
use super::{Column, Dataset, Wanted, abridged, unfit};
use crate::fault;

/// An array of more bytes stays in its file.
const HELD: u64 = 64 << 20;

type NamedArrays = Vec<(String, StoredArray)>;

/// The files that hold the arrays at `path`: that file, or the `.npy` files in that folder.
pub fn files(path: &Path) -> Result<Vec<PathBuf>, Error> {
    if path.is_dir() {
        return Ok(entries(path)?.into_iter().filter(|entry| file::extension(entry) == "npy").collect());
    }
    let holds_arrays = matches!(file::extension(path).as_str(), "npz" | "npy" | "safetensors");
    Ok(holds_arrays.then(|| path.into()).into_iter().collect())
}

fn open(path: &Path) -> Result<NamedArrays, Error> {
    Ok(files(path)?.iter().map(|file| open_arrays(file, HELD)).collect::<Result<Vec<_>, _>>()?.concat())
}

fn listed(arrays: &NamedArrays) -> String {
    abridged(&arrays.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>())
}

fn take(path: &Path, arrays: &mut NamedArrays, name: &str) -> Result<StoredArray, Error> {
    match arrays.iter().position(|(known, _)| known == name) {
        Some(at) => Ok(arrays.remove(at).1),
        None => Err(fault(path.display(), format!("there is no array `{name}`, only {}", listed(arrays)))),
    }
}

/// An array for each input: by name, or in order where the names cannot matter.
fn assign(path: &Path, mut arrays: NamedArrays, ports: &[Port]) -> Result<Vec<StoredArray>, Error> {
    let are_unnamed = arrays.iter().all(|(name, _)| name.starts_with("arr_"));
    if arrays.len() == ports.len() && (ports.len() == 1 || are_unnamed) {
        return Ok(arrays.into_iter().map(|(_, array)| array).collect());
    }
    let all = listed(&arrays);
    let missing =
        |name| fault(path.display(), format!("the model's input `{name}` is not among its arrays: {all}"));
    ports.iter().map(|port| take(path, &mut arrays, &port.name).map_err(|_| missing(&port.name))).collect()
}

/// The model's inputs, whole, from the arrays apart from those named.
pub fn inputs(path: &Path, ports: &[Port], left_out: &[String]) -> Result<Vec<Tensor>, Error> {
    let mut arrays = open(path)?;
    left_out.iter().try_for_each(|name| take(path, &mut arrays, name).map(drop))?;
    let inputs =
        assign(path, arrays, ports)?.iter().map(StoredArray::whole).collect::<Result<Vec<_>, _>>()?;
    for (port, input) in ports.iter().zip(&inputs) {
        let given = TensorType::of(input);
        if !Type::from(given.with_dtype(port.ty.dtype)).may_equal(&port.ty.clone().into()) {
            return Err(fault(
                path.display(),
                format!("`{}` must be {}, but is {given}", port.name, port.ty),
            ));
        }
    }
    Ok(inputs)
}

/// The array that is the target when none is named.
fn usual_target(path: &Path, arrays: &NamedArrays, ports: &[Port]) -> Result<String, Error> {
    let spare =
        || arrays.iter().map(|(name, _)| name).filter(|name| ports.iter().all(|port| port.name != **name));
    let last = format!("arr_{}", ports.len());
    let is_usual =
        |name: &str| ["target", "targets", "label", "labels", "class", "y"].contains(&&*name.to_lowercase());
    let usual: Vec<_> = spare().filter(|name| is_usual(name) || **name == last).collect();
    match (&usual[..], &spare().collect::<Vec<_>>()[..]) {
        (&[name], _) => Ok(name.clone()),
        (_, &[name]) if arrays.len() > ports.len() => Ok(name.clone()),
        _ => Err(fault(
            path.display(),
            format!("name the target with --target; the arrays are {}", listed(arrays)),
        )),
    }
}

impl Dataset {
    pub(super) fn from_arrays(path: &Path, wanted: Wanted<'_>) -> Result<Self, Error> {
        let mut named = open(path)?;
        let target = match wanted.target {
            None => None,
            Some([]) => Some(usual_target(path, &named, wanted.inputs)?),
            Some([name]) => Some(name.clone()),
            Some(_) => return Err(Error::Usage("with arrays, --target takes one name".into())),
        };
        let target_array = target.as_ref().map(|name| take(path, &mut named, name)).transpose()?;
        let mut arrays = assign(path, named, wanted.inputs)?;
        arrays.extend(target_array);

        let names = wanted.inputs.iter().map(|port| &port.name).chain(&target);
        let mut counts = names.zip(&arrays).filter_map(|(name, array)| Some((name, *array.shape().first()?)));
        let (first, rows) = counts
            .next()
            .filter(|_| arrays.iter().any(|array| !array.shape().is_empty() && !array.shape().contains(&0)))
            .ok_or_else(|| fault(path.display(), "it has no rows"))?;
        if let Some((other, count)) = counts.find(|(_, count)| *count != rows) {
            return Err(fault(
                path.display(),
                format!("`{first}` has {rows} rows, but `{other}` has {count}"),
            ));
        }
        let mut data = Self {
            path: path.into(),
            rows: (0..rows).collect(),
            columns: arrays.into_iter().map(Column::of).collect(),
            target: target.into_iter().collect(),
            ..Self::default()
        };
        for (at, port) in wanted.inputs.iter().enumerate() {
            let shaped = data.shaped(&data.columns[at], &format!("the input `{}`", port.name), &port.ty)?;
            if shaped.dtype.is_float() || shaped.dtype > port.ty.dtype {
                data.check(&shaped, |value| unfit(value, &port.name, port.ty.dtype))?;
            }
            data.columns[at] = shaped.cast(port.ty.dtype)?;
        }
        Ok(data)
    }
}
