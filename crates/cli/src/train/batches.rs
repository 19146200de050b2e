//! Which rows each step takes.

use crate::dataset::shuffled;

/// How rows are grouped.
#[derive(Clone, Copy)]
pub struct Batching {
    pub size: usize,
    /// The model takes this many rows at a time, so fewer that are left over are left out.
    pub multiple: usize,
}

impl Batching {
    /// How many of `count` rows a pass takes.
    pub fn used(self, count: usize) -> usize {
        count - count % self.multiple
    }
}

/// The rows of one epoch after another. A place in it is a count of rows, so it does not depend on
/// how many threads or processes share a batch.
pub struct BatchStream {
    count: usize,
    batching: Batching,
    /// `None` for the file's order.
    seed: Option<u64>,
    /// The order of this epoch, which counts from 1.
    epoch: u64,
    order: Vec<usize>,
}

impl BatchStream {
    pub fn new(count: usize, batching: Batching, seed: Option<u64>) -> Self {
        Self { count, batching, seed, epoch: 0, order: (0..count).collect() }
    }

    fn epoch_rows(&self) -> u64 {
        self.batching.used(self.count) as u64
    }

    pub fn epoch_steps(&self) -> u64 {
        self.epoch_rows().div_ceil(self.batching.size as u64)
    }

    /// The batch that follows `taken` rows.
    pub fn after(&mut self, taken: u64) -> &[usize] {
        let (epoch, first) = (taken / self.epoch_rows() + 1, (taken % self.epoch_rows()) as usize);
        if let Some(seed) = self.seed.filter(|_| epoch != self.epoch) {
            (self.epoch, self.order) = (epoch, shuffled(self.count, seed, epoch));
        }
        &self.order[first..self.batching.used(self.count).min(first.saturating_add(self.batching.size))]
    }
}
