#![allow(unsafe_code)] // A counting allocator, guard pages and `fork` need it.

mod accuracy;
#[cfg(target_arch = "aarch64")]
mod arm;
mod conformance;
mod executor;
mod im2col;
#[cfg(unix)]
mod process;
mod rounding;
