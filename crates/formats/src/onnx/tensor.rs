//! The values of ONNX tensors, wherever they are stored.

use std::path::Path;

use anfora_core::{DType, Tensor, element_count, try_with_capacity};
use prost::bytes::Bytes;

use super::narrow::{Narrow, UINT64, element_of_code};
use super::proto;
use crate::element::{StoredType, code_of, shape_of};
use crate::error::{Fallible, ensure};
use crate::file;

struct Shared(Tensor);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// A tensor's elements, without a copy.
pub fn raw(value: &Tensor) -> Bytes {
    Bytes::from_owner(Shared(value.clone()))
}

impl proto::Tensor {
    pub fn new(name: &str, value: &Tensor) -> Self {
        let dims = value.shape().iter().map(|&size| size as i64).collect();
        Self {
            name: name.into(),
            dims,
            data_type: code_of(value.dtype()),
            raw: raw(value),
            ..Self::default()
        }
    }

    pub fn is_float(&self) -> bool {
        element_of_code(self.data_type).is_ok_and(|(dtype, _)| dtype.is_float())
    }

    /// `model` is the file that holds this tensor. Narrow integers come in the type that carries them.
    pub fn value(&self, model: &Path) -> Fallible<Tensor> {
        let ((dtype, narrow), shape) = (element_of_code(self.data_type)?, shape_of(&self.dims)?);
        let stored = match narrow {
            None | Some(UINT64) => StoredType::Native(dtype),
            Some(Narrow { bits, is_signed }) => StoredType::integer(bits.div_ceil(8) as usize, is_signed),
        };
        let decode = |bytes: &[u8]| match narrow {
            Some(Narrow { bits: 4, is_signed }) => {
                stored.decode(&shape, &unpacked(bytes, &shape, is_signed)?)
            }
            _ => stored.decode(&shape, bytes),
        };
        // Each element of a narrower type is the low bits of a wider one.
        let low_bytes = |values: &mut dyn ExactSizeIterator<Item = u64>| -> Fallible<_> {
            let mut bytes = try_with_capacity(values.len() * stored.size(), "its data")?;
            bytes.extend(values.flat_map(|value| value.to_le_bytes().into_iter().take(stored.size())));
            Ok(bytes)
        };
        match dtype {
            _ if self.is_external => decode(&self.external_bytes(model)?),
            _ if !self.raw.is_empty() => decode(&self.raw),
            DType::F32 => decode(bytemuck::cast_slice(&self.floats)),
            DType::F64 => decode(bytemuck::cast_slice(&self.doubles)),
            DType::I64 if narrow.is_some() => decode(&low_bytes(&mut self.uint64s.iter().copied())?),
            DType::I64 => decode(bytemuck::cast_slice(&self.int64s)),
            _ => decode(&low_bytes(&mut self.int32s.iter().map(|&value| value as u64))?),
        }
    }

    /// The bytes of a large tensor of 4 or 8 bits, as words for [`Unpack`](anfora_ir::ops::Unpack).
    pub fn words(&self, model: &Path) -> Option<Fallible<Tensor>> {
        /// A smaller one may be a shape or a setting, whose elements the importer must know.
        const LEAST_ELEMENTS: usize = 2048;
        let per_word = 32 / self.narrow().filter(|ty| ty.bits <= 8)?.bits as usize;
        let mut shape =
            shape_of(&self.dims).ok().filter(|shape| element_count(shape) >= Some(LEAST_ELEMENTS))?;
        *shape.last_mut().filter(|last| last.is_multiple_of(per_word))? /= per_word;
        let decode = |bytes: &[u8]| StoredType::Native(DType::I32).decode(&shape, bytes);
        match self.is_external {
            true => Some(self.external_bytes(model).and_then(|bytes| decode(&bytes))),
            false => decode(&self.raw).ok().map(Ok),
        }
    }

    pub fn narrow(&self) -> Option<Narrow> {
        element_of_code(self.data_type).ok()?.1
    }

    pub fn external_bytes(&self, model: &Path) -> Fallible<Vec<u8>> {
        let number = |key: &str| {
            let parse = |text: &str| text.parse::<u64>().map_err(|_| format!("its {key} is `{text}`"));
            proto::lookup(&self.external, key).map(parse).transpose()
        };
        let location = proto::lookup(&self.external, "location").ok_or("its data file is not named")?;
        let implied = element_of_code(self.data_type).ok().and_then(|(dtype, narrow)| {
            let each = narrow.map_or(8 * dtype.size() as u64, |narrow| narrow.bits.into());
            Some(self.dims.iter().try_fold(each, |bits, &dim| bits.checked_mul(dim as u64))?.div_ceil(8))
        });
        file::read_beside(model, location, number("offset")?.unwrap_or(0), number("length")?.or(implied))
    }
}

/// A byte for each 4-bit element. The low half of a stored byte comes first.
fn unpacked(bytes: &[u8], shape: &[usize], is_signed: bool) -> Fallible<Vec<u8>> {
    let count = element_count(shape).unwrap_or(usize::MAX);
    ensure!(bytes.len() == count.div_ceil(2), "shape {shape:?} does not fit {} bytes", bytes.len());
    let halves = bytes.iter().flat_map(|byte| [byte << 4, *byte]).take(count);
    let mut elements = try_with_capacity(count, "its data")?;
    elements.extend(halves.map(|high| if is_signed { (high as i8 >> 4) as u8 } else { high >> 4 }));
    Ok(elements)
}
