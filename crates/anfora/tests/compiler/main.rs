//! The whole compiler, against the reference evaluator and finite differences.

mod blocks;
mod claims;
mod copies;
mod lengths;
mod live_rows;
mod mindspore;
mod operators;
mod programs;
mod ranks;
mod saved;
mod support;
mod trainer;
