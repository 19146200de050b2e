//! The memory that a device's programs take turns in. Their runs are in one queue, so none sees another's.

use std::sync::Arc;

use super::{Allocation, Driver, Heap, Residence, Result};
use crate::lower::{DeviceWork, LaunchSchedule};
use crate::memory::{MemoryMap, WORKSPACES, reserve};

/// How a program divides the arena. Its temporaries come first, and the rest at these offsets.
pub struct Regions {
    pub scratch: usize,
    pub workspaces: [usize; WORKSPACES],
    pub bytes: usize,
}

impl Regions {
    /// Readies the libraries too, since only they know what they need.
    pub fn new(driver: &impl Driver, layout: &MemoryMap, schedule: &LaunchSchedule) -> Result<Self> {
        let mut needs = [0; WORKSPACES];
        for operation in schedule.runs.iter().flatten() {
            let bytes = driver.prepare(&operation.work)?;
            if let DeviceWork::Conv(conv) = &operation.work {
                needs[conv.workspace()] = bytes.max(needs[conv.workspace()]);
            }
        }
        let mut bytes = layout.temporary_bytes;
        let scratch = reserve(&mut bytes, schedule.scratch_bytes);
        Ok(Self { scratch, workspaces: needs.map(|need| reserve(&mut bytes, need)), bytes })
    }
}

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
