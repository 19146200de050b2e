//! MindSpore's checkpoints.

use std::path::Path;

use anfora_core::{DType, Tensor, try_with_capacity};
use prost::Message;
use prost::bytes::Bytes;

use crate::element::{StoredType, shape_of};
use crate::error::Fallible;
use crate::{FormatError, Named, file};

#[derive(Message)]
struct Checkpoint {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<CheckpointEntry>,
}

#[derive(Message)]
struct CheckpointEntry {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "2")]
    piece: Option<Piece>,
}

/// A tensor, or one of the consecutive parts of a large one.
#[derive(Message)]
struct Piece {
    #[prost(int64, repeated, tag = "1")]
    dims: Vec<i64>,
    #[prost(string, tag = "2")]
    element: String,
    #[prost(bytes = "bytes", tag = "3")]
    contents: Bytes,
}

/// An optional trailer holds this, and then the CRC-32 of the rest in ten big-endian bytes.
const CHECKSUM_MARK: &[u8] = b"crc_num";
const TRAILER_BYTES: usize = CHECKSUM_MARK.len() + 10;

/// The tensors of a checkpoint. Its text entries are left out.
pub fn read_checkpoint(path: &Path) -> Result<Named, FormatError> {
    let mut bytes = Bytes::from(file::read(path)?);
    let body = bytes.len().saturating_sub(TRAILER_BYTES);
    if let Some(checksum) = bytes[body..].strip_prefix(CHECKSUM_MARK) {
        if !checksum.ends_with(&u64::from(crc32fast::hash(&bytes[..body])).to_be_bytes()) {
            return Err(FormatError::new(path, "it is damaged: its checksum does not match"));
        }
        bytes.truncate(body);
    }
    let damaged = |why: &dyn std::fmt::Display| {
        FormatError::new(path, format!("it is truncated, or not a MindSpore checkpoint ({why})"))
    };
    let entries = Checkpoint::decode(bytes).map_err(|why| damaged(&why))?.entries;
    if entries.is_empty() {
        return Err(damaged(&"it has no entries"));
    }
    let mut tensors = Vec::new();
    for parts in entries.chunk_by(|a, b| a.name == b.name) {
        let name = &parts[0].name;
        let tensor = join(parts).map_err(|why| FormatError::new(path, format!("tensor `{name}`: {why}")))?;
        tensors.extend(tensor.map(|tensor| (name.clone(), tensor)));
    }
    Ok(tensors)
}

fn join(parts: &[CheckpointEntry]) -> Fallible<Option<Tensor>> {
    let pieces = parts.iter().map(|part| part.piece.as_ref().ok_or("hash tables are not supported"));
    let pieces = pieces.collect::<Result<Vec<_>, _>>()?;
    let stored = match pieces[0].element.as_str() {
        "str" => return Ok(None),
        "Bool" => StoredType::Native(DType::Bool),
        "Float16" => StoredType::Native(DType::F16),
        "BFloat16" => StoredType::Native(DType::BF16),
        "Float32" => StoredType::Native(DType::F32),
        "Float64" => StoredType::Native(DType::F64),
        other => match other
            .trim_start_matches('U')
            .strip_prefix("Int")
            .and_then(|bits| bits.parse::<usize>().ok())
        {
            Some(bits @ (8 | 16 | 32 | 64)) => StoredType::integer(bits / 8, !other.starts_with('U')),
            _ => return Err(format!("the element type {other} is not supported")),
        },
    };
    let mut bytes = try_with_capacity(pieces.iter().map(|piece| piece.contents.len()).sum(), "its data")?;
    pieces.iter().for_each(|piece| bytes.extend_from_slice(&piece.contents));
    let is_scalar = pieces[0].dims == [0] && !bytes.is_empty();
    stored.decode(&shape_of(if is_scalar { &[] } else { &pieces[0].dims })?, &bytes).map(Some)
}
