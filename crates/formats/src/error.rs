use std::fmt;
use std::path::Path;

/// A file that cannot be read or written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {message}")]
pub struct Error {
    /// The file, and the node or line in it.
    pub place: String,
    pub message: String,
}

impl Error {
    pub fn new(path: &Path, message: impl fmt::Display) -> Self {
        Self { place: path.display().to_string(), message: message.to_string() }
    }
}

impl From<anfora_ir::Error> for Error {
    fn from(error: anfora_ir::Error) -> Self {
        Self { place: error.origin.to_string(), message: error.message }
    }
}

/// A result whose complaint has yet to be given a place.
pub(crate) type Outcome<T> = Result<T, String>;

/// Returns early with a formatted complaint.
macro_rules! ensure {
    ($holds:expr, $($complaint:tt)*) => {
        if !$holds {
            return Err(format!($($complaint)*));
        }
    };
}
pub(crate) use ensure;
