//! Where a device's memory comes from.

use std::sync::Arc;

use super::{Driver, Residence, Result};

/// Another source of a GPU's memory than the driver, such as a framework's cache.
///
/// # Safety
/// What it gives must be that GPU's, start at a multiple of 256, and have no other user, queued or not, until it is freed.
pub unsafe trait Allocator: Send + Sync {
    fn allocate(&self, bytes: usize) -> Result<u64>;

    fn free(&self, address: u64);
}

/// A driver, and the allocator that serves the device's own memory in its place, if there is one.
pub struct Heap<D> {
    pub driver: Arc<D>,
    pub allocator: Option<Box<dyn Allocator>>,
}

impl<D> Heap<D> {
    fn allocator_of(&self, residence: Residence) -> Option<&dyn Allocator> {
        self.allocator.as_deref().filter(|_| residence == Residence::Device)
    }
}

pub struct Allocation<D: Driver> {
    pub heap: Arc<Heap<D>>,
    residence: Residence,
    pub address: u64,
}

impl<D: Driver> Allocation<D> {
    pub fn new(heap: &Arc<Heap<D>>, bytes: usize, residence: Residence) -> Result<Self> {
        let address = match heap.allocator_of(residence) {
            Some(allocator) => allocator.allocate(bytes.max(1))?,
            None => heap.driver.allocate(bytes.max(1), residence)?,
        };
        Ok(Self { heap: heap.clone(), residence, address })
    }
}

impl<D: Driver> Drop for Allocation<D> {
    fn drop(&mut self) {
        self.heap.driver.finish().ok();
        match self.heap.allocator_of(self.residence) {
            Some(allocator) => allocator.free(self.address),
            // SAFETY: `new` made the allocation, its users keep this value alive, and their work has finished.
            None => unsafe { self.heap.driver.free(self.address, self.residence) },
        }
    }
}
