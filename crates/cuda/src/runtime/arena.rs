//! The memory that a device's programs take turns in. Their runs are in one queue, so none sees another's.

use std::sync::Arc;

use super::{Allocation, Driver, Heap, Residence, Result};

pub struct Arena<D: Driver> {
    memory: Option<Allocation<D>>,
    bytes: usize,
}

impl<D: Driver> Arena<D> {
    pub fn empty() -> Self {
        Self { memory: None, bytes: 0 }
    }

    /// The address of at least this many bytes. It changes when the arena grows.
    pub fn reserve(&mut self, heap: &Arc<Heap<D>>, bytes: usize) -> Result<u64> {
        // The old memory goes first, so that the two need not fit together.
        self.memory.take_if(|_| self.bytes < bytes);
        let memory = match &mut self.memory {
            Some(memory) => memory,
            none => {
                self.bytes = bytes;
                none.insert(Allocation::new(heap, bytes, Residence::Device)?)
            }
        };
        Ok(memory.address)
    }
}
