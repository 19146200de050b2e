use std::fmt;
use std::path::Path;

/// A file that cannot be read or written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {message}")]
pub struct FormatError {
    /// The file, and the node or line in it.
    pub place: String,
    pub message: String,
}

impl FormatError {
    pub fn new(path: &Path, message: impl fmt::Display) -> Self {
        Self { place: path.display().to_string(), message: message.to_string() }
    }
}

impl From<anfora_ir::Error> for FormatError {
    fn from(error: anfora_ir::Error) -> Self {
        Self { place: error.origin.to_string(), message: error.message }
    }
}

/// A result whose error message does not name its file yet.
pub(crate) type Fallible<T> = Result<T, String>;

/// Returns early with a formatted error message.
macro_rules! ensure {
    ($holds:expr, $($complaint:tt)*) => {
        if !$holds {
            return Err(format!($($complaint)*));
        }
    };
}
pub(crate) use ensure;
