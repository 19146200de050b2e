use anfora_core::TensorError;
use anfora_ir::ops::CheckRange;
use anfora_program::RunError;

/// Whatever went wrong, no weight has changed, unless a rank was lost while shards were gathered. The error then says so.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model is faulty, or does not take the sizes that it was given.
    #[error(transparent)]
    Model(#[from] anfora_ir::Error),
    /// A file could not be read or written.
    #[error("{0}")]
    File(String),
    /// An argument or a setting is wrong.
    #[error("{0}")]
    Usage(String),
    /// An index or a label is out of range.
    #[error("{origin}: {}", CheckRange { what: what.clone(), low: allowed.start.into(), high: allowed.end.into() }.complaint(index, *value))]
    #[non_exhaustive]
    OutOfRange {
        /// The node that uses it.
        origin: String,
        /// `index` or `label`.
        what: String,
        value: i64,
        /// Its place in its tensor. For a label, the first coordinate is the row of the batch.
        index: Vec<usize>,
        allowed: std::ops::Range<i64>,
    },
    /// [`Trainer::why_not_finite`](crate::Trainer::why_not_finite) names the cause.
    #[error("the loss is not finite, so the step was not taken")]
    NonFiniteLoss,
    /// The loss is finite. [`Trainer::why_not_finite`](crate::Trainer::why_not_finite) names the cause.
    #[error("a gradient is not finite, so the step was not taken")]
    NonFiniteGradient,
    /// Memory ran out, or the device is missing or has failed.
    #[error("{0}")]
    Device(String),
    /// Another rank has refused the step, is taking a different one, or cannot be reached.
    #[error("{0}")]
    Ranks(String),
}

impl From<RunError> for Error {
    fn from(error: RunError) -> Self {
        if let RunError::Peers(why) = error { Self::Ranks(why) } else { Self::Device(error.to_string()) }
    }
}

impl From<anfora_formats::FormatError> for Error {
    fn from(error: anfora_formats::FormatError) -> Self {
        Self::File(error.to_string())
    }
}

impl From<TensorError> for Error {
    fn from(error: TensorError) -> Self {
        Self::Usage(error.to_string())
    }
}

/// Says that `name` is none of `known`.
pub(crate) fn unknown(what: &str, name: &str, known: impl IntoIterator<Item: AsRef<str>>) -> Error {
    let known: Vec<_> = known.into_iter().map(|name| name.as_ref().to_owned()).collect();
    Error::Usage(format!("there is no {what} `{name}`; the choices are: {}", known.join(", ")))
}
