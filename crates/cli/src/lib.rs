//! The anfora command.
