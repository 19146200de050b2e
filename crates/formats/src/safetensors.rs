//! Named tensors in the safetensors format.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::Path;

use anfora_core::{DType, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::element::StoredType;
use crate::{FormatError, Named, StoredArray, file};

fn spelling(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
    }
}

fn stored(dtype: Dtype) -> Option<StoredType> {
    match dtype {
        Dtype::I8 | Dtype::I16 => Some(StoredType::integer(dtype.bitsize() / 8, true)),
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => {
            Some(StoredType::integer(dtype.bitsize() / 8, false))
        }
        _ => DType::ALL.into_iter().find(|&ours| spelling(ours) == dtype).map(StoredType::Native),
    }
}

/// Narrow and unsigned integers are widened to `i32` or `i64`.
pub fn read(path: &Path) -> Result<Named, FormatError> {
    crate::whole(open(path, u64::MAX)?)
}

pub(crate) fn open(path: &Path, held: u64) -> Result<Vec<(String, StoredArray)>, FormatError> {
    let (header, start) = read_header(path)?;
    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    entries.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    let arrays = entries.into_iter().map(|(name, TensorInfo { dtype, shape, data_offsets: (from, to) })| {
        let extent = (start + *from as u64, (to - from) as u64);
        let array = stored(*dtype)
            .ok_or_else(|| format!("the element type {dtype} is not supported"))
            .and_then(|stored| StoredArray::in_file(path, extent, stored, shape, held))
            .map_err(|why| FormatError::new(path, format!("tensor `{name}`: {why}")))?;
        Ok((name, array))
    });
    arrays.collect()
}

/// The header, which has been checked against the file's length, and the byte at which the data starts.
fn read_header(path: &Path) -> Result<(Metadata, u64), FormatError> {
    let (mut file, length) = file::open(path)?;
    let mut read = || -> io::Result<_> {
        let mut size = [0; 8];
        file.read_exact(&mut size)?;
        let size = u64::from_le_bytes(size);
        let header: Metadata = serde_json::from_reader(file.by_ref().take(size))?;
        if size.saturating_add(8).checked_add(header.data_len() as u64) != Some(length) {
            return Err(io::Error::other("its length is not what its header says"));
        }
        Ok((header, size + 8))
    };
    read()
        .map_err(|why| FormatError::new(path, format!("it is truncated, or not a safetensors file ({why})")))
}

/// The texts in a file's `__metadata__`.
pub fn read_notes(path: &Path) -> Result<BTreeMap<String, String>, FormatError> {
    Ok(read_header(path)?.0.metadata().clone().into_iter().flatten().collect())
}

pub fn write(path: &Path, tensors: &[(String, Tensor)]) -> Result<(), FormatError> {
    write_noted(path, tensors, &BTreeMap::new())
}

/// `notes` become the file's `__metadata__`. The same tensors and notes give the same bytes.
pub fn write_noted(
    path: &Path,
    tensors: &[(String, Tensor)],
    notes: &BTreeMap<String, String>,
) -> Result<(), FormatError> {
    #[derive(serde::Serialize)]
    struct SafetensorsHeader<'a> {
        #[serde(rename = "__metadata__", skip_serializing_if = "Option::is_none")]
        notes: Option<&'a BTreeMap<String, String>>,
        #[serde(flatten)]
        entries: Metadata,
    }
    // With the widest elements first, every tensor is aligned for readers that map the file.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size()));
    let mut end = 0;
    let entries = tensors.iter().map(|(name, tensor)| {
        let data_offsets = (end, end + tensor.bytes().len());
        end = data_offsets.1;
        let (dtype, shape) = (spelling(tensor.dtype()), tensor.shape().to_vec());
        (name.clone(), TensorInfo { dtype, shape, data_offsets })
    });
    let entries = Metadata::new(None, entries.collect()).map_err(|why| FormatError::new(path, why))?;
    let header = SafetensorsHeader { notes: Some(notes).filter(|notes| !notes.is_empty()), entries };
    file::write(path, |out| {
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        out.write_all(&(header.len() as u64).to_le_bytes())?;
        out.write_all(&header)?;
        tensors.iter().try_for_each(|(_, tensor)| out.write_all(tensor.bytes()))
    })
}
