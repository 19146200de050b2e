//! Stands in for NCCL, among ranks that are threads of one process.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use anfora_core::{Scalar, Tensor};
use anfora_program::{CollectiveKind, Communicator, DeviceBucket, Rendezvous, RunError};

use crate::runtime::Result;

/// For each rank, what it has given to each collective.
type Board = (Mutex<Vec<Vec<Tensor>>>, Condvar);

static BOARDS: Mutex<Vec<Arc<Board>>> = Mutex::new(Vec::new());

pub struct ThreadRanks {
    board: Arc<Board>,
    rank: usize,
    time_limit: Duration,
    away: VecDeque<(CollectiveKind, DeviceBucket)>,
    finished: usize,
}

impl ThreadRanks {
    pub fn connect(Rendezvous { rank, ranks, time_limit, broadcast }: Rendezvous<'_>) -> Result<Self> {
        let mut boards = BOARDS.lock().unwrap();
        let mut id = boards.len().to_le_bytes();
        boards.push(Arc::new((vec![Vec::new(); ranks].into(), Condvar::new())));
        drop(boards);
        broadcast(&mut id)?;
        let board = BOARDS.lock().unwrap()[usize::from_le_bytes(id)].clone();
        Ok(Self { board, rank, time_limit, away: VecDeque::new(), finished: 0 })
    }
}

/// # Safety
/// The bucket must not have been awaited yet.
unsafe fn bytes_of<'a>(bucket: DeviceBucket) -> &'a mut [u8] {
    // SAFETY: the caller's promise; the emulator's addresses are the host's.
    unsafe { std::slice::from_raw_parts_mut(bucket.address as *mut u8, bucket.len * bucket.dtype.size()) }
}

impl Communicator for ThreadRanks {
    /// The bucket holds poison while it is away, so that an early read shows.
    fn start(&mut self, kind: CollectiveKind, bucket: DeviceBucket) -> Result {
        // SAFETY: it is only now started.
        let bytes = unsafe { bytes_of(bucket) };
        let given = Tensor::from_bytes(bucket.dtype, &[bucket.len], bytes).unwrap();
        bytes.fill(0xff);
        self.board.0.lock().unwrap()[self.rank].push(given);
        self.board.1.notify_all();
        self.away.push_back((kind, bucket));
        Ok(())
    }

    fn wait(&mut self) -> Result {
        let ((kind, bucket), turn) = (self.away.pop_front().unwrap(), self.finished);
        let is_incomplete = |all: &mut Vec<Vec<Tensor>>| all.iter().any(|given| given.len() <= turn);
        let (all, waited) = self
            .board
            .1
            .wait_timeout_while(self.board.0.lock().unwrap(), self.time_limit, is_incomplete)
            .unwrap();
        if waited.timed_out() {
            return Err(RunError::Peers("some rank has not answered".into()));
        }
        let owner = |at: usize| at / (bucket.len / all.len());
        let sum = |at: usize| Scalar::Float(all.iter().map(|given| given[turn].get(at).as_f64()).sum());
        // SAFETY: it is awaited only now.
        for (at, element) in unsafe { bytes_of(bucket) }.chunks_mut(bucket.dtype.size()).enumerate() {
            let value = match kind {
                CollectiveKind::ReduceScatter if owner(at) != self.rank => continue,
                CollectiveKind::AllReduce | CollectiveKind::ReduceScatter => sum(at),
                CollectiveKind::AllGather => all[owner(at)][turn].get(at),
                CollectiveKind::Broadcast => all[0][turn].get(at),
            };
            value.write(bucket.dtype, element);
        }
        self.finished += 1;
        Ok(())
    }
}
