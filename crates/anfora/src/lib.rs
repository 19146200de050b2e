//! A training compiler: a whole training step as fused native kernels.
