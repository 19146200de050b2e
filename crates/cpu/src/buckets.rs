//! The buckets of a run among ranks. Each is borrowed from its first use to its last, so later ones can have its memory.

use anfora_core::{DType, Tensor};
use anfora_program::{BufferId, Collective, CollectiveHalf, CollectiveKind, Peers, Program, RunError, Step};

/// What happens to a bucket, which is known by its position among them.
#[derive(Clone, Copy)]
pub enum BucketEvent {
    Borrow(usize),
    Start(usize),
    Wait(usize),
    GiveBack(usize),
}

struct Bucket {
    buffer: BufferId,
    kind: CollectiveKind,
    dtype: DType,
    /// With its flags.
    len: usize,
    /// `None` while it travels, and outside its lifetime.
    vector: Option<Tensor>,
}

pub struct Buckets(Vec<Bucket>);

impl Buckets {
    /// Also gives the events that come before each of the program's `steps`, and after the last.
    pub fn new(program: &Program, steps: &[Step]) -> (Self, Vec<Vec<BucketEvent>>) {
        let (ids, mut buckets): (Vec<_>, _) = (program.buckets().collect(), Vec::new());
        let (mut events, mut lifetimes) = (vec![Vec::new(); steps.len() + 1], vec![None; ids.len()]);
        for (time, step) in steps.iter().enumerate().filter(|_| !ids.is_empty()) {
            for at in step.footprint().buffers().filter_map(|id| ids.binary_search(&id).ok()) {
                lifetimes[at].get_or_insert([time; 2])[1] = time;
            }
        }
        for (at, [first, last]) in lifetimes.into_iter().flatten().enumerate() {
            events[first].push(BucketEvent::Borrow(at));
            events[last + 1].insert(0, BucketEvent::GiveBack(at));
        }
        let mut awaited = 0..;
        for (step, events) in steps.iter().zip(&mut events) {
            let Step::Collective(Collective { kind, half, bucket }) = step else { continue };
            if *half == CollectiveHalf::Wait {
                events.extend(awaited.next().map(BucketEvent::Wait));
                continue;
            }
            events.push(BucketEvent::Start(buckets.len()));
            let (dtype, len) = (program.buffer(bucket.buffer).dtype, program.buffer(bucket.buffer).len);
            buckets.push(Bucket {
                buffer: bucket.buffer,
                kind: *kind,
                dtype,
                len: len + kind.flags(),
                vector: None,
            });
        }
        (Self(buckets), events)
    }

    /// Keeps the address of each bucket that is at hand up to date.
    pub fn perform(
        &mut self,
        event: BucketEvent,
        peers: &mut dyn Peers,
        addresses: &mut [*mut u8],
    ) -> Result<(), RunError> {
        let (at, mut vector) = match event {
            BucketEvent::Borrow(at) => (at, peers.lend(self.0[at].dtype, self.0[at].len)?),
            BucketEvent::Wait(at) => (at, peers.wait()?),
            BucketEvent::Start(at) => {
                let Bucket { kind, vector, .. } = &mut self.0[at];
                return vector.take().map_or(Ok(()), |vector| peers.start(*kind, vector));
            }
            BucketEvent::GiveBack(at) => {
                self.0[at].vector.take().into_iter().for_each(|vector| peers.take_back(vector));
                return Ok(());
            }
        };
        let bucket = &mut self.0[at];
        if (vector.dtype(), vector.len()) != (bucket.dtype, bucket.len) {
            return Err(RunError::Invalid("a bucket does not fit".into()));
        }
        addresses[bucket.buffer.index()] = vector.bytes_mut().as_mut_ptr();
        bucket.vector = Some(vector);
        Ok(())
    }

    /// Gives back those that a failed run has left.
    pub fn release(&mut self, peers: &mut dyn Peers) {
        self.0
            .iter_mut()
            .filter_map(|bucket| bucket.vector.take())
            .for_each(|vector| peers.take_back(vector));
    }
}

/// The peers of a run that has no buckets.
pub struct Nobody;

impl Peers for Nobody {
    fn lend(&mut self, _: DType, _: usize) -> Result<Tensor, RunError> {
        self.wait()
    }

    fn take_back(&mut self, _: Tensor) {}

    fn start(&mut self, _: CollectiveKind, _: Tensor) -> Result<(), RunError> {
        self.wait().map(drop)
    }

    fn wait(&mut self) -> Result<Tensor, RunError> {
        Err(RunError::Invalid("there are no other ranks".into()))
    }
}
