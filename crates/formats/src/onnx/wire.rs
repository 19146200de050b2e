//! Protocol buffers field by field, so that a copy keeps what the schema here does not know.

use std::io::Write;
use std::path::Path;

use prost::bytes::Bytes;
use prost::encoding::{self, DecodeContext, WireType};

use crate::{FormatError, file};

/// How deeply messages may nest.
pub const MAX_NESTING: usize = 100;

pub struct Field {
    pub number: u32,
    /// With its key and length.
    pub whole: Bytes,
    /// Present if the field is length-delimited.
    pub contents: Option<Bytes>,
}

pub fn fields(mut message: Bytes) -> Result<Vec<Field>, prost::DecodeError> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let start = message.clone();
        let (number, wire_type) = encoding::decode_key(&mut message)?;
        let mut contents = (wire_type == WireType::LengthDelimited).then(Bytes::new);
        match &mut contents {
            Some(contents) => {
                encoding::bytes::merge(wire_type, contents, &mut message, DecodeContext::default())?
            }
            None => encoding::skip_field(wire_type, number, &mut message, DecodeContext::default())?,
        }
        fields.push(Field { number, whole: start.slice(..start.len() - message.len()), contents });
    }
    Ok(fields)
}

/// Bytes to write, most of them shared with the source or with a weight.
#[derive(Default)]
pub struct Pieces {
    pub parts: Vec<Bytes>,
    pub length: usize,
}

impl Pieces {
    pub fn push(&mut self, bytes: impl Into<Bytes>) {
        let bytes = bytes.into();
        self.length += bytes.len();
        self.parts.push(bytes);
    }

    /// Starts a field that the next `length` bytes fill.
    fn open_field(&mut self, number: u32, length: usize) {
        let mut header = Vec::new();
        encoding::encode_key(number, WireType::LengthDelimited, &mut header);
        encoding::encode_varint(length as u64, &mut header);
        self.push(header);
    }

    pub fn push_field(&mut self, number: u32, contents: impl Into<Bytes>) {
        let contents = contents.into();
        self.open_field(number, contents.len());
        self.push(contents);
    }

    pub fn push_message(&mut self, number: u32, message: Self) {
        self.open_field(number, message.length);
        message.parts.into_iter().for_each(|part| self.push(part));
    }

    pub fn save(&self, path: &Path) -> Result<(), FormatError> {
        file::write(path, |out| self.parts.iter().try_for_each(|part| out.write_all(part)))
    }
}
