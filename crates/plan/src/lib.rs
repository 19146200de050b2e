//! Fusion, scheduling and memory planning: from a graph to a program.
