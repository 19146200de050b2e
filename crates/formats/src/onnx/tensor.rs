//! The values of ONNX tensors, wherever they are stored.

use std::path::Path;

use anfora_core::{DType, Tensor};

use super::proto;
use crate::element::{Stored, dtype_of_code, shape_of};
use crate::error::Outcome;
use crate::file;

impl proto::Tensor {
    /// `model` is the file that holds this tensor.
    pub fn value(&self, model: &Path) -> Outcome<Tensor> {
        let (dtype, shape) = (dtype_of_code(self.data_type)?, shape_of(&self.dims)?);
        let decode = |bytes: &[u8]| Stored::Native(dtype).decode(&shape, bytes);
        match dtype {
            _ if self.is_external => decode(&self.external_bytes(model)?),
            _ if !self.raw.is_empty() => decode(&self.raw),
            DType::F32 => decode(bytemuck::cast_slice(&self.floats)),
            DType::F64 => decode(bytemuck::cast_slice(&self.doubles)),
            DType::I64 => decode(bytemuck::cast_slice(&self.int64s)),
            // Each element of a narrower type is the low bits of an `int32`.
            _ => {
                let low_bytes = |value: &i32| value.to_le_bytes().into_iter().take(dtype.size());
                decode(&self.int32s.iter().flat_map(low_bytes).collect::<Vec<_>>())
            }
        }
    }

    pub fn external_bytes(&self, model: &Path) -> Outcome<Vec<u8>> {
        let number = |key: &str| {
            let parse = |text: &str| text.parse::<u64>().map_err(|_| format!("its {key} is `{text}`"));
            proto::lookup(&self.external, key).map(parse).transpose()
        };
        let location = proto::lookup(&self.external, "location").ok_or("its data file is not named")?;
        let implied = dtype_of_code(self.data_type).ok().and_then(|dtype| {
            self.dims.iter().try_fold(dtype.size() as u64, |bytes, &dim| bytes.checked_mul(dim as u64))
        });
        file::read_beside(model, location, number("offset")?.unwrap_or(0), number("length")?.or(implied))
    }
}
