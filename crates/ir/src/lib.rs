//! The ANF IR: graphs, operators, builder, verifier, text form and reference evaluator.
