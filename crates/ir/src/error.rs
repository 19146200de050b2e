use std::fmt;
use std::sync::Arc;

/// Where a node came from, so that an error in a fused backward kernel still names the user's line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// A line of a file, or a node of an imported model.
    pub source: Arc<str>,
    /// How many times the source has been differentiated.
    pub derivative: u8,
    /// The last rule that rewrote the node.
    pub rule: Option<Arc<str>>,
}

impl Origin {
    pub fn new(source: impl Into<Arc<str>>) -> Self {
        Self { source: source.into(), ..Self::default() }
    }

    pub fn gradient(&self) -> Self {
        Self { derivative: self.derivative.saturating_add(1), ..self.clone() }
    }

    pub fn rewritten_by(&self, rule: Arc<str>) -> Self {
        Self { rule: Some(rule), ..self.clone() }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", "the gradient of ".repeat(self.derivative.into()), self.source)
    }
}

/// A fault in a model, with its place.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{origin}{}{message}", if origin.source.is_empty() { "" } else { ": " })]
pub struct Error {
    pub origin: Origin,
    pub message: String,
}

impl Error {
    pub fn new(origin: &Origin, message: impl fmt::Display) -> Self {
        Self { origin: origin.clone(), message: message.to_string() }
    }
}

/// Returns early from a type rule or a reference meaning with a formatted complaint.
macro_rules! ensure {
    ($holds:expr, $($complaint:tt)*) => {
        if !$holds {
            return Err(format!($($complaint)*));
        }
    };
}
pub(crate) use ensure;
