//! The graph passes and their pipeline.
