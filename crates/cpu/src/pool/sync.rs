//! What the pool's threads wait and signal with. `tests/loom.rs` puts a model in this module's place.

pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
pub use std::thread;
use std::time::Duration;

/// Spins between offers of the core to other threads.
pub const SPINS: usize = 512;

/// How long a worker waits for a job before it sleeps. Waking it costs about 30 µs, and the gaps
/// inside a training loop are shorter than this.
pub const PATIENCE: Duration = Duration::from_micros(1500);
