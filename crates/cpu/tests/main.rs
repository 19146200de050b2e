#![allow(unsafe_code)] // A counting allocator, guard pages and `fork` need it.

mod accuracy;
mod conformance;
mod executor;
#[cfg(unix)]
mod process;
