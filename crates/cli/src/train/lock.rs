//! Keeps two runs out of one folder. The system lets go when a process ends, however it does.

use std::fs::{File, TryLockError};
use std::path::Path;

use anfora::Error;

use crate::fault;

/// Nothing, for a folder that does not exist yet or a file system that has no locks.
pub fn lock(folder: &Path) -> Result<Option<File>, Error> {
    match try_lock(folder) {
        Err(TryLockError::WouldBlock) => Err(fault(folder.display(), "another run is using it now")),
        outcome => Ok(outcome.ok()),
    }
}

#[cfg(not(windows))]
fn try_lock(folder: &Path) -> Result<File, TryLockError> {
    let file = File::open(folder).map_err(TryLockError::Error)?;
    file.try_lock().map(|()| file)
}

/// Windows cannot lock a folder. This holds a file in it that no one else may open, and that goes when it is closed.
#[cfg(windows)]
fn try_lock(folder: &Path) -> Result<File, TryLockError> {
    use std::os::windows::fs::OpenOptionsExt;

    const FILE_FLAG_DELETE_ON_CLOSE: u32 = 0x0400_0000;
    const ERROR_SHARING_VIOLATION: i32 = 32;
    let mut options = File::options();
    options.write(true).create(true).truncate(false).share_mode(0).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
    options.open(folder.join(".anfora.lock")).map_err(|why| match why.raw_os_error() {
        Some(ERROR_SHARING_VIOLATION) => TryLockError::WouldBlock,
        _ => TryLockError::Error(why),
    })
}
