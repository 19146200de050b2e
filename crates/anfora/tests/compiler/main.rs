//! The whole compiler, against the reference evaluator and finite differences.

mod operators;
mod programs;
mod support;
mod trainer;
