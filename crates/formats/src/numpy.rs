//! NumPy's `.npy` and `.npz` files. Narrow and unsigned integers are widened to `i32` or `i64`.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use anfora_core::{DType, Tensor, contiguous_strides, strided_offsets};
use npyz::{Endianness, NpyHeader, Order, TypeChar};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::element::Stored;
use crate::error::Outcome;
use crate::{Error, Named, file};

fn open(path: &Path) -> Result<BufReader<File>, Error> {
    File::open(path).map(BufReader::new).map_err(|why| Error::new(path, format!("cannot read it: {why}")))
}

pub fn read_npy(path: &Path) -> Result<Tensor, Error> {
    read_array(open(path)?).map_err(|why| Error::new(path, why))
}

pub fn read_npz(path: &Path) -> Result<Named, Error> {
    read_npz_where(path, |_| true)
}

/// The arrays whose names are `wanted`. The others need not hold numbers.
pub fn read_npz_where(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<Named, Error> {
    let damaged = |why| Error::new(path, format!("it is truncated, or not an .npz file ({why})"));
    let mut archive = ZipArchive::new(open(path)?).map_err(damaged)?;
    let mut arrays = Vec::new();
    for at in 0..archive.len() {
        let entry = archive.by_index(at).map_err(damaged)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        if let Some(name) = name.strip_suffix(".npy").filter(|name| wanted(name)) {
            let array =
                read_array(entry).map_err(|why| Error::new(path, format!("array `{name}`: {why}")))?;
            arrays.push((name.to_owned(), array));
        }
    }
    Ok(arrays)
}

fn read_array(mut reader: impl Read) -> Outcome<Tensor> {
    let header =
        NpyHeader::from_reader(&mut reader).map_err(|why| format!("it is not a NumPy array ({why})"))?;
    let unsupported = || format!("the element type {} is not supported", header.dtype().descr());
    let npyz::DType::Plain(ty) = header.dtype() else { return Err(unsupported()) };
    let stored = match (ty.type_char(), ty.size_field() as usize) {
        (TypeChar::Bool, 1) => Stored::Native(DType::Bool),
        (TypeChar::Float, 2) => Stored::Native(DType::F16),
        (TypeChar::Float, 4) => Stored::Native(DType::F32),
        (TypeChar::Float, 8) => Stored::Native(DType::F64),
        (TypeChar::Int, size @ (1 | 2 | 4 | 8)) => Stored::integer(size, true),
        (TypeChar::Uint, size @ (1 | 2 | 4 | 8)) => Stored::integer(size, false),
        _ => return Err(unsupported()),
    };
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).map_err(|why| format!("cannot read it: {why}"))?;
    if ty.endianness() == Endianness::Big {
        bytes.chunks_mut(stored.size()).for_each(<[u8]>::reverse);
    }
    let shape: Vec<_> = header.shape().iter().map(|&size| size as usize).collect();
    let tensor = stored.decode(&shape, &bytes)?;
    if header.order() == Order::C {
        return Ok(tensor);
    }
    let mut strides = contiguous_strides(&shape.iter().rev().copied().collect::<Vec<_>>());
    strides.reverse();
    let mut offsets = strided_offsets(&shape, &strides, 0);
    Tensor::from_fn(tensor.dtype(), &shape, |_| tensor.get(offsets.next().unwrap_or(0) as usize))
        .map_err(|error| error.to_string())
}

pub fn write_npy(path: &Path, tensor: &Tensor) -> Result<(), Error> {
    file::write(path, |out| write_array(out, tensor))
}

pub fn write_npz(path: &Path, tensors: &[(String, Tensor)]) -> Result<(), Error> {
    file::write(path, |out| {
        let mut archive = ZipWriter::new(out);
        let options =
            SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        for (name, tensor) in tensors {
            archive.start_file(format!("{name}.npy"), options)?;
            write_array(&mut archive, tensor)?;
        }
        Ok(archive.finish().map(drop)?)
    })
}

fn write_array(out: &mut impl Write, tensor: &Tensor) -> io::Result<()> {
    let descr = match tensor.dtype() {
        // NumPy has no such type, and `f32` holds each of its values.
        DType::BF16 => return write_array(out, &tensor.cast(DType::F32).map_err(io::Error::other)?),
        DType::Bool => "|b1".into(),
        dtype => format!("<{}{}", if dtype.is_float() { 'f' } else { 'i' }, dtype.size()),
    };
    let shape: String = tensor.shape().iter().map(|size| format!("{size}, ")).collect();
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}");
    const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
    let length = (MAGIC.len() + 2 + header.len() + 1).next_multiple_of(64) - MAGIC.len() - 2;
    out.write_all(MAGIC)?;
    out.write_all(&(length as u16).to_le_bytes())?;
    writeln!(out, "{header:0$}", length - 1)?;
    out.write_all(tensor.bytes())
}
