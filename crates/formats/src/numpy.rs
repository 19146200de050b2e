//! NumPy's `.npy` and `.npz` files. Narrow and unsigned integers are widened to `i32` or `i64`.

use std::io::{self, Read, Write};
use std::path::Path;

use anfora_core::{DType, Tensor, contiguous_strides, strided_offsets};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::element::StoredType;
use crate::error::{Fallible, ensure};
use crate::{FormatError, Named, StoredArray, file};

pub fn read_npy(path: &Path) -> Result<Tensor, FormatError> {
    open_npy(path, u64::MAX)?.whole()
}

pub(crate) fn open_npy(path: &Path, held: u64) -> Result<StoredArray, FormatError> {
    let (mut file, length) = file::open(path)?;
    let mut open = || {
        let header = NpyHeader::read(&mut file)?;
        if header.is_plain() { header.in_file(path, 0, length, held) } else { header.load(&mut file) }
    };
    open().map_err(|why| FormatError::new(path, why))
}

pub fn read_npz(path: &Path) -> Result<Named, FormatError> {
    read_npz_where(path, |_| true)
}

/// The arrays whose names are `wanted`. The others need not hold numbers.
pub fn read_npz_where(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<Named, FormatError> {
    crate::whole(open_npz(path, u64::MAX, wanted)?)
}

pub(crate) fn open_npz(
    path: &Path,
    held: u64,
    wanted: impl Fn(&str) -> bool,
) -> Result<Vec<(String, StoredArray)>, FormatError> {
    let damaged = |why| FormatError::new(path, format!("it is truncated, or not an .npz file ({why})"));
    let mut archive = ZipArchive::new(file::open(path)?.0).map_err(damaged)?;
    let mut arrays = Vec::new();
    for at in 0..archive.len() {
        let mut entry = archive.by_index(at).map_err(damaged)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let Some(name) = name.strip_suffix(".npy").filter(|name| wanted(name)) else { continue };
        let stays = entry.compression() == CompressionMethod::Stored && entry.size() > held;
        let mut open = || {
            let header = NpyHeader::read(&mut entry)?;
            let Some(start) = entry.data_start().filter(|_| stays && header.is_plain()) else {
                return header.load(&mut entry);
            };
            // Reading an entry to its end verifies its checksum.
            let length = io::copy(&mut entry, &mut io::sink()).map_err(unreadable)?;
            header.in_file(path, start, header.length + length, held)
        };
        let array = open().map_err(|why| FormatError::new(path, format!("array `{name}`: {why}")))?;
        arrays.push((name.to_owned(), array));
    }
    Ok(arrays)
}

fn unreadable(why: io::Error) -> String {
    format!("cannot read it: {why}")
}

struct NpyHeader {
    /// The bytes before the first element.
    length: u64,
    stored: StoredType,
    shape: Vec<usize>,
    is_big_endian: bool,
    is_column_major: bool,
}

impl NpyHeader {
    fn read(reader: &mut impl Read) -> Fallible<Self> {
        let (length, text) = Self::text(reader).ok_or("it is truncated, or not a NumPy array")?;
        // The text is a Python dictionary with three entries, of which only `descr` can nest.
        let text: String = text.replace('"', "'").split_whitespace().collect();
        let entry = |key: &str, open: &str, close: &[char]| {
            Some(text.split_once(&format!("'{key}':{open}"))?.1.split_once(close)?.0)
        };
        let damaged = || "its header is damaged".to_owned();
        ensure!(!text.contains("'descr':["), "an element type with named fields is not supported");
        let descr = entry("descr", "'", &['\'']).ok_or_else(damaged)?;
        let stored = match descr.trim_start_matches(['<', '>', '|', '=']).as_bytes() {
            b"b1" => StoredType::Native(DType::Bool),
            b"f2" => StoredType::Native(DType::F16),
            b"f4" => StoredType::Native(DType::F32),
            b"f8" => StoredType::Native(DType::F64),
            [kind @ (b'i' | b'u'), size @ (b'1' | b'2' | b'4' | b'8')] => {
                StoredType::integer(usize::from(size - b'0'), *kind == b'i')
            }
            _ => return Err(format!("the element type '{descr}' is not supported")),
        };
        let sizes = entry("shape", "(", &[')']).ok_or_else(damaged)?.split_terminator(',');
        let shape = sizes.map(|size| size.trim_end_matches('L').parse().map_err(|_| damaged()));
        let order = entry("fortran_order", "", &[',', '}']).filter(|word| matches!(*word, "True" | "False"));
        Ok(Self {
            length,
            stored,
            shape: shape.collect::<Fallible<_>>()?,
            is_big_endian: descr.starts_with('>'),
            is_column_major: order.ok_or_else(damaged)? == "True",
        })
    }

    fn text(reader: &mut impl Read) -> Option<(u64, String)> {
        let (mut magic, mut size) = ([0; 8], [0; 4]);
        reader.read_exact(&mut magic).ok().filter(|()| magic.starts_with(b"\x93NUMPY"))?;
        let size_bytes = if magic[6] == 1 { 2 } else { 4 };
        reader.read_exact(&mut size[..size_bytes]).ok()?;
        // Only a type with many named fields has a longer header.
        let mut text = vec![0; u16::try_from(u32::from_le_bytes(size)).ok()?.into()];
        reader.read_exact(&mut text).ok()?;
        Some(((magic.len() + size_bytes + text.len()) as u64, String::from_utf8_lossy(&text).into_owned()))
    }

    fn is_plain(&self) -> bool {
        !self.is_big_endian && !self.is_column_major
    }

    /// The array that, with this header, fills the `length` bytes from `start`.
    fn in_file(&self, path: &Path, start: u64, length: u64, held: u64) -> Fallible<StoredArray> {
        let extent = (start + self.length, length.saturating_sub(self.length));
        StoredArray::in_file(path, extent, self.stored, &self.shape, held)
    }

    fn load(&self, reader: &mut impl Read) -> Fallible<StoredArray> {
        let (shape, mut bytes) = (&self.shape, Vec::new());
        // One byte more shows an excess, and stops a compressed entry from growing without end.
        let limit = self.stored.length(shape)?.saturating_add(1);
        reader.take(limit).read_to_end(&mut bytes).map_err(unreadable)?;
        if self.is_big_endian {
            bytes.chunks_mut(self.stored.size()).for_each(<[u8]>::reverse);
        }
        let tensor = self.stored.decode(shape, &bytes)?;
        if !self.is_column_major {
            return Ok(tensor.into());
        }
        let mut strides = contiguous_strides(&shape.iter().rev().copied().collect::<Vec<_>>());
        strides.reverse();
        let mut offsets = strided_offsets(shape, &strides, 0);
        Tensor::from_fn(tensor.dtype(), shape, |_| tensor.get(offsets.next().unwrap_or(0) as usize))
            .map(StoredArray::from)
            .map_err(|error| error.to_string())
    }
}

pub fn write_npy(path: &Path, tensor: &Tensor) -> Result<(), FormatError> {
    file::write(path, |out| write_array(out, tensor))
}

pub fn write_npz(path: &Path, tensors: &[(String, Tensor)]) -> Result<(), FormatError> {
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
