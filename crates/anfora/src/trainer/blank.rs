//! A slot of the optimizer that takes no memory before its first step. Ranks that share the state out never hold all of it.

use std::sync::Arc;

use anfora_ir::TensorType;
use anfora_program::{Argument, Device, Role, RunError, Storage};

use crate::Tensor;

pub(super) struct BlankSlot {
    device: Arc<dyn Device>,
    ty: TensorType,
    initial: f64,
    stored: Option<Box<dyn Storage>>,
}

impl BlankSlot {
    pub fn boxed(device: &Arc<dyn Device>, ty: &TensorType, initial: f64) -> Box<dyn Storage> {
        Box::new(Self { device: device.clone(), ty: ty.clone(), initial, stored: None })
    }
}

impl Storage for BlankSlot {
    fn argument(&mut self, role: Role) -> Argument<'_> {
        self.stored.as_mut().map_or(Argument::Read(&[]), |stored| stored.argument(role))
    }

    fn prepare(&mut self, role: Role) -> Result<(), RunError> {
        if self.stored.is_none() {
            self.stored = Some(self.device.store(self.to_tensor()?)?);
        }
        self.stored.iter_mut().try_for_each(|stored| stored.prepare(role))
    }

    fn to_tensor(&self) -> Result<Tensor, RunError> {
        if let Some(stored) = &self.stored {
            return stored.to_tensor();
        }
        let (dtype, shape) = (self.ty.dtype, self.ty.sizes().unwrap_or_default());
        let filled = if self.initial == 0.0 {
            Tensor::zeros(dtype, &shape)
        } else {
            Tensor::from_fn(dtype, &shape, |_| self.initial.into())
        };
        filled.map_err(|_| RunError::OutOfMemory { bytes: shape.iter().product::<usize>() * dtype.size() })
    }
}
