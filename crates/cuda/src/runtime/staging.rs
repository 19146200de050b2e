//! Moves inputs, outputs and verdicts between the caller and a running graph.
//!
//! The host writes the copies that it wants into tables in pinned memory, and a kernel at each end of
//! the graph makes them. So a run is one launch, wherever its inputs and outputs are.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anfora_program::{Argument, Role, RunError};

use super::{Allocation, Driver, Heap, Residence, Result};
use crate::memory::{ABANDONED, ENTRY_BYTES, FAULT_WORDS, MemoryMap, Staged, TransferTable};

const ENTRY_WORDS: usize = ENTRY_BYTES / size_of::<u64>();
/// The word of an entry that the device sets when it has made the copy.
const DONE: usize = 3;
const FAULT_BYTES: usize = FAULT_WORDS * size_of::<u64>();

pub struct Staging<D: Driver> {
    /// The tables, then the host's copy of the fault record, then a word for a condition.
    pinned: Allocation<D>,
    words: usize,
    /// For each argument, the pinned copy that it has had since it first came in host memory.
    mirrors: Vec<Option<Allocation<D>>>,
    /// For each argument that is staged, its role and the address that the device copies from or to.
    outside: Vec<(Role, u64)>,
    /// For each argument that is an output in host memory in the present run, its address.
    deliveries: Vec<Option<usize>>,
}

impl<D: Driver> Staging<D> {
    pub fn new(heap: &Arc<Heap<D>>, layout: &MemoryMap, own: u64) -> Result<Self> {
        let words = layout.decision.end * ENTRY_WORDS + FAULT_WORDS + 1;
        let pinned = Allocation::new(heap, words * size_of::<u64>(), Residence::Pinned)?;
        // SAFETY: the allocation is this long, and nothing else uses it yet.
        unsafe { (pinned.address as *mut u64).write_bytes(0, words) };
        let (mirrors, deliveries) = layout.staged.iter().map(|_| (None, None)).unzip();
        let outside = vec![(Role::Input, 0); layout.staged.len()];
        let staging = Self { pinned, words, mirrors, outside, deliveries };
        let (fault, copy) = (own + layout.fault as u64, staging.fault().as_ptr() as u64);
        staging.enter(layout.inbound.start, fault + FAULT_BYTES as u64, fault, FAULT_BYTES);
        staging.enter(layout.outbound.start, fault, copy, FAULT_BYTES);
        staging.enter(layout.decision.start, fault, copy, FAULT_BYTES);
        Ok(staging)
    }

    pub fn tables(&self) -> u64 {
        self.pinned.address
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: `new` allocated and cleared this many words, and atomics allow the device's writes.
        unsafe { std::slice::from_raw_parts(self.pinned.address as *const AtomicU64, self.words) }
    }

    fn fault(&self) -> &[AtomicU64] {
        &self.words()[self.words - 1 - FAULT_WORDS..][..FAULT_WORDS]
    }

    fn condition(&self) -> &AtomicU64 {
        &self.words()[self.words - 1]
    }

    fn enter(&self, entry: usize, from: u64, to: u64, bytes: usize) {
        for (word, value) in self.words()[entry * ENTRY_WORDS..].iter().zip([from, to, bytes as u64]) {
            word.store(value, Ordering::Relaxed);
        }
    }

    /// Takes note of an input or output, which must have passed [`Argument::check`].
    pub fn bind(&mut self, position: usize, staged: &Staged, role: Role, argument: Argument<'_>) -> Result {
        let bytes = staged.bytes.len();
        self.deliveries[position] = None;
        let mut mirror = || -> Result<u64> {
            Ok(match &mut self.mirrors[position] {
                Some(mirror) => mirror.address,
                none => none.insert(Allocation::new(&self.pinned.heap, bytes, Residence::Pinned)?).address,
            })
        };
        let mut send = |input: &[u8]| {
            // SAFETY: the mirror is as long as the input, and the last run has finished reading it.
            mirror().inspect(|&to| unsafe { (to as *mut u8).copy_from_nonoverlapping(input.as_ptr(), bytes) })
        };
        let outside = match argument {
            Argument::Device(slice) => slice.address(),
            Argument::Write(output) if role == Role::Output => {
                self.deliveries[position] = Some(output.as_mut_ptr() as usize);
                mirror()?
            }
            Argument::Write(input) => send(input)?,
            Argument::Read(input) => send(input)?,
        };
        self.outside[position] = (role, outside);
        Ok(())
    }

    /// Enters the copies of the arguments that are bound, for temporaries at this address.
    pub fn arrange(&self, layout: &MemoryMap, temporaries: u64) {
        for (staged, &(role, outside)) in layout.staged.iter().zip(&self.outside) {
            let Some(Staged { bytes, entries, bytes_per_entry }) = staged else { continue };
            let inside = temporaries + bytes.start as u64;
            let (from, to) = if role == Role::Output { (inside, outside) } else { (outside, inside) };
            for (entry, start) in entries.clone().zip((0..).step_by(*bytes_per_entry)) {
                self.enter(
                    entry,
                    from + start as u64,
                    to + start as u64,
                    (bytes.len() - start).min(*bytes_per_entry),
                );
            }
        }
    }

    /// Readies a table for [`wait_for`](Self::wait_for).
    pub fn expect(&self, table: &TransferTable) {
        table.clone().for_each(|entry| self.words()[entry * ENTRY_WORDS + DONE].store(0, Ordering::Release));
    }

    /// Readies the table of a decision, whose condition is the byte at `address`.
    pub fn ask(&self, decision: &TransferTable, address: u64) {
        self.enter(decision.start + 1, address, self.condition().as_ptr() as u64, 1);
        self.expect(decision);
    }

    pub fn answer(&self) -> bool {
        self.condition().load(Ordering::Relaxed) != 0
    }

    /// Waits until the device has made a table's copies.
    pub fn wait_for(&self, table: &TransferTable) -> Result {
        /// Asking the driver is slow, but it is the only way to learn that the device has failed.
        const SPINS_BETWEEN_QUERIES: usize = 4096;
        for entry in table.clone() {
            let is_done = || self.words()[entry * ENTRY_WORDS + DONE].load(Ordering::Acquire) != 0;
            while !(0..SPINS_BETWEEN_QUERIES).inspect(|_| std::hint::spin_loop()).any(|_| is_done()) {
                if self.pinned.heap.driver.is_finished()? && !is_done() {
                    return Err(RunError::Device(
                        "the GPU finished a step without sending its results".into(),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Fails if the fault record that came with those says so.
    pub fn outcome(&self) -> Result {
        let [failed, id, position, value] =
            std::array::from_fn(|at| self.fault()[at].load(Ordering::Relaxed));
        match failed {
            0 => Ok(()),
            ABANDONED => Err(RunError::Peers("another rank has given up".into())),
            _ => Err(RunError::Check { id: id as usize, position: position as usize, value: value as i64 }),
        }
    }

    /// Whether the device has said, since it was last asked, that some rank gave up.
    pub fn take_abandoned(&self) -> bool {
        self.fault()[0].swap(0, Ordering::Relaxed) & ABANDONED != 0
    }

    /// Hands over the outputs that the caller wants in host memory.
    ///
    /// # Safety
    /// Every argument must have been bound for this run and must still be borrowed.
    pub unsafe fn deliver(&self, layout: &MemoryMap) {
        for ((to, mirror), staged) in self.deliveries.iter().zip(&self.mirrors).zip(&layout.staged) {
            if let (Some(to), Some(mirror), Some(staged)) = (to, mirror, staged) {
                // SAFETY: both have the output's size, and the caller vouches for `to`.
                unsafe {
                    (*to as *mut u8).copy_from_nonoverlapping(mirror.address as *const u8, staged.bytes.len())
                };
            }
        }
    }
}
