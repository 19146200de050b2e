//! The contract between the compiler and a back end.

use std::marker::PhantomData;
use std::time::Duration;

use anfora_core::{DType, Tensor};

use crate::{Buffer, CollectiveKind, Program, Role, Target};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RunError {
    /// `position` is the first one that failed.
    #[error("check {id} failed: element {position} is {value}")]
    Check { id: usize, position: usize, value: i64 },
    #[error("not enough memory: {bytes} bytes are needed")]
    OutOfMemory { bytes: usize },
    /// The host has ended a long `While`, before any state buffer was written.
    #[error("the loop was interrupted, and nothing has changed")]
    Interrupted,
    /// The program or its arguments break the contract, which is a fault of the compiler.
    #[error("invalid program: {0}")]
    Invalid(String),
    /// The device is missing or has failed.
    #[error("{0}")]
    Device(String),
    /// A collective has failed.
    #[error("{0}")]
    Peers(String),
}

/// Memory on a GPU, borrowed for one run.
#[derive(Debug)]
pub struct DeviceSlice<'a> {
    address: u64,
    bytes: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl DeviceSlice<'_> {
    /// # Safety
    /// `address` must start `bytes` bytes on the device that will get the slice. While the slice
    /// lives they must stay allocated, and nothing else may use them if the program writes them.
    #[allow(unsafe_code)] // Declares the promise that back ends and bindings make; does nothing unsafe.
    pub unsafe fn new(address: u64, bytes: usize) -> Self {
        Self { address, bytes, borrow: PhantomData }
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

/// The memory of one argument. Every device takes inputs and outputs in host memory; frozen and
/// state buffers must be in the device's own.
#[derive(Debug)]
pub enum Argument<'a> {
    Read(&'a [u8]),
    Write(&'a mut [u8]),
    Device(DeviceSlice<'a>),
}

impl Argument<'_> {
    /// Checks the size, the alignment and the right to write.
    pub fn check(&self, buffer: &Buffer, role: Role) -> Result<(), RunError> {
        let (address, bytes, writable) = match self {
            Self::Read(bytes) => (bytes.as_ptr() as u64, bytes.len(), false),
            Self::Write(bytes) => (bytes.as_ptr() as u64, bytes.len(), true),
            Self::Device(slice) => (slice.address, slice.bytes, true),
        };
        let aligned = bytes == 0 || address.is_multiple_of(buffer.dtype.size() as u64);
        if bytes == buffer.bytes() && aligned && (writable || matches!(role, Role::Input | Role::Frozen)) {
            return Ok(());
        }
        let Buffer { dtype, len, .. } = buffer;
        Err(RunError::Invalid(format!(
            "{bytes} bytes at {address:#x} cannot be the {role:?} buffer {dtype}[{len}]"
        )))
    }
}

/// A program's arguments, in order. An iterator lets a caller pass them without allocating.
pub type Arguments<'i, 'a> = &'i mut dyn Iterator<Item = Argument<'a>>;

/// Memory that lasts from run to run, such as a weight's.
pub trait Storage: Send {
    /// `role` says whether the program may write.
    fn argument(&mut self, role: Role) -> Argument<'_>;

    /// Takes whatever memory it needs before it can be an argument in this role.
    fn prepare(&mut self, _role: Role) -> Result<(), RunError> {
        Ok(())
    }

    /// The contents, in a tensor of the type that was stored.
    fn to_tensor(&self) -> Result<Tensor, RunError>;
}

impl Storage for Tensor {
    fn argument(&mut self, role: Role) -> Argument<'_> {
        match role {
            Role::Input | Role::Frozen => Argument::Read(self.bytes()),
            Role::Output | Role::State => Argument::Write(self.bytes_mut()),
        }
    }

    fn prepare(&mut self, role: Role) -> Result<(), RunError> {
        let outcome = if role == Role::State { self.unshare() } else { Ok(()) };
        outcome.map_err(|_| RunError::OutOfMemory { bytes: self.bytes().len() })
    }

    fn to_tensor(&self) -> Result<Tensor, RunError> {
        Ok(self.clone())
    }
}

/// The other ranks, as a running program meets them. A bucket changes hands, and is never copied.
pub trait Peers {
    /// A vector with any values in it, for the program to fill.
    fn lend(&mut self, dtype: DType, len: usize) -> Result<Tensor, RunError>;

    /// Takes one that the program is through with.
    fn take_back(&mut self, bucket: Tensor);

    fn start(&mut self, kind: CollectiveKind, bucket: Tensor) -> Result<(), RunError>;

    /// Waits for the earliest collective that is unfinished, and gives its bucket back.
    fn wait(&mut self) -> Result<Tensor, RunError>;

    /// The same ranks, for a program whose buckets stay in a GPU's memory.
    fn on_device(&mut self) -> Option<&mut dyn DevicePeers> {
        None
    }
}

/// A bucket in a GPU's memory, with its [flags](CollectiveKind::flags). It lasts until its collective has been awaited.
#[derive(Clone, Copy, Debug)]
pub struct DeviceBucket {
    pub dtype: DType,
    pub address: u64,
    pub len: usize,
}

/// Collectives on a GPU's memory.
pub trait Communicator {
    /// Starts one after the work that the device has queued.
    fn start(&mut self, kind: CollectiveKind, bucket: DeviceBucket) -> Result<(), RunError>;

    /// Has later work wait for the earliest that is unfinished. The host need not wait.
    fn wait(&mut self) -> Result<(), RunError>;
}

/// What a device needs to reach those of the other ranks.
pub struct Rendezvous<'a> {
    pub rank: usize,
    pub ranks: usize,
    /// How long a collective may wait for a rank.
    pub time_limit: Duration,
    /// Replaces these bytes by rank 0's, once all ranks have come this far.
    pub broadcast: &'a mut dyn FnMut(&mut [u8]) -> Result<(), RunError>,
}

/// The device sets and reads the buckets' flags itself.
pub trait DevicePeers: Communicator {
    /// Hears that a flag has come back set, and whether this rank has a fault of its own.
    fn abandon(&mut self, is_at_fault: bool);
}

pub trait Device: Send + Sync {
    fn target(&self) -> Target;

    /// Moves a tensor into the device's memory.
    fn store(&self, tensor: Tensor) -> Result<Box<dyn Storage>, RunError>;

    /// Compiles a program, if the target accepts it. A device's programs take turns in one arena, so many cost
    /// as much memory as the largest.
    fn load(&self, program: Program) -> Result<Box<dyn Executable>, RunError>;

    /// The memory that a run of the program would take beside its arena: scratch, and copies of its arguments.
    fn extra_bytes(&self, _program: &Program) -> Result<usize, RunError> {
        Ok(0)
    }

    /// All ranks call it together. A device whose buckets are in the host's memory has no communicator.
    fn connect(&self, _rendezvous: Rendezvous<'_>) -> Result<Option<Box<dyn Communicator + Send>>, RunError> {
        Ok(None)
    }
}

pub trait Executable: Send {
    /// Runs to the end. A run that fails a check changes no state buffer. After the first run, a
    /// successful one allocates nothing.
    fn run(&mut self, arguments: Arguments<'_, '_>) -> Result<(), RunError>;

    /// Runs like [`run`](Self::run), with other ranks. If it fails, a GPU waits for each collective that it has
    /// started, and the CPU leaves that to the caller.
    fn run_among(&mut self, _arguments: Arguments<'_, '_>, _peers: &mut dyn Peers) -> Result<(), RunError> {
        Err(RunError::Invalid("this device has no buckets".into()))
    }

    /// Runs like [`run`](Self::run), and gives the time of each of the program's outermost steps.
    fn profile(&mut self, arguments: Arguments<'_, '_>) -> Result<Vec<Duration>, RunError>;
}
