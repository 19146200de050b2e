//! Times the CPU back end beside the `gemm` crate and hand-fused loops.
//!
//! Rivals take turns on the same memory, and their results are compared before they are timed.

#![allow(unsafe_code)] // The rivals work on raw pointers.

#[cfg(target_arch = "x86_64")]
mod fused;
mod kernels;
mod matmuls;
mod race;

use anfora_cpu::{Cpu, Options, Vectors};
use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    /// Square and wide matmuls, against the `gemm` crate.
    Gemm,
    /// Skinny and batched matmuls, against the `gemm` crate.
    Skinny,
    /// Matmuls with and without an epilogue.
    Epilogues,
    /// Compiled kernels against hand-fused AVX2 loops, on one thread.
    Fused,
    /// Other kernels, compiled and interpreted.
    Kernels,
    /// The cost of loading a program and of starting a small step.
    Overheads,
}

#[derive(Parser)]
struct CommandLine {
    /// The tables to print; all of them if none is named.
    tables: Vec<Table>,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    #[arg(long)]
    avx512: bool,
    /// The time to spend on each cell.
    #[arg(long, default_value_t = 0.3)]
    seconds: f64,
    /// Reports the best turn instead of the median, for a busy machine.
    #[arg(long)]
    best: bool,
}

fn main() {
    let CommandLine { tables, threads, avx512, seconds, best } = CommandLine::parse();
    let vectors = if avx512 { Vectors::Avx512 } else { Vectors::Avx2 };
    let race = race::Race { options: Options { threads: Some(threads), jit: true, vectors }, seconds, best };
    println!(
        "{threads} threads, {:?}, {} turn",
        Cpu::new(race.options).vectors(),
        if best { "best" } else { "median" }
    );
    for table in if tables.is_empty() { Table::value_variants() } else { &tables } {
        match table {
            Table::Gemm => matmuls::large(&race),
            Table::Skinny => matmuls::skinny(&race),
            Table::Epilogues => matmuls::epilogues(&race),
            #[cfg(target_arch = "x86_64")]
            Table::Fused if Cpu::default().vectors() >= Vectors::Avx2 => fused::table(&race),
            Table::Fused => println!("\nThe hand-fused loops need AVX2."),
            Table::Kernels => kernels::table(&race),
            Table::Overheads => kernels::overheads(&race),
        }
    }
}
