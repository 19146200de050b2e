//! The whole compiler, against the reference evaluator and finite differences.

mod mindspore;
mod operators;
mod programs;
mod support;
mod trainer;
