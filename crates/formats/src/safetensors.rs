//! Named tensors in the safetensors format.

use std::io::Write;
use std::path::Path;

use anfora_core::{DType, Tensor};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};

use crate::element::Stored;
use crate::{Error, Named, file};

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

fn stored(dtype: Dtype) -> Option<Stored> {
    match dtype {
        Dtype::I8 | Dtype::I16 => Some(Stored::integer(dtype.bitsize() / 8, true)),
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => Some(Stored::integer(dtype.bitsize() / 8, false)),
        _ => DType::ALL.into_iter().find(|&ours| spelling(ours) == dtype).map(Stored::Native),
    }
}

/// Narrow and unsigned integers are widened to `i32` or `i64`.
pub fn read(path: &Path) -> Result<Named, Error> {
    let bytes = file::read(path)?;
    let contents = SafeTensors::deserialize(&bytes)
        .map_err(|why| Error::new(path, format!("it is truncated, or not a safetensors file ({why})")))?;
    let mut views = contents.tensors();
    views.sort_by(|a, b| (a.1.data().as_ptr(), &a.0).cmp(&(b.1.data().as_ptr(), &b.0)));
    let tensors = views.into_iter().map(|(name, view)| {
        let tensor = stored(view.dtype())
            .ok_or_else(|| format!("the element type {} is not supported", view.dtype()))
            .and_then(|stored| stored.decode(view.shape(), view.data()))
            .map_err(|why| Error::new(path, format!("tensor `{name}`: {why}")))?;
        Ok((name, tensor))
    });
    tensors.collect()
}

pub fn write(path: &Path, tensors: &[(String, Tensor)]) -> Result<(), Error> {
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
    let header = Metadata::new(None, entries.collect()).map_err(|why| Error::new(path, why))?;
    file::write(path, |out| {
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        out.write_all(&(header.len() as u64).to_le_bytes())?;
        out.write_all(&header)?;
        tensors.iter().try_for_each(|(_, tensor)| out.write_all(tensor.bytes()))
    })
}
