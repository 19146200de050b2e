//! The CPU back end.
//!
//! Loading turns each kernel into loop nests (`nest`), and each nest into two-dimensional loops
//! (`sweep`) that are compiled to machine code or interpreted. Matmuls (`gemm`) hand their
//! finished blocks to the same loops, and `attention` has a kernel of its own. One `pool` of threads runs it all.
//!
//! Invariants: a run allocates nothing, and the order of every sum is fixed by shapes alone, so the
//! number of threads changes no bit. Raw memory is reached only through views that
//! [`Program::verify`] has checked and through scratch that was reserved at load.

#![allow(unsafe_code)]

mod affinity;
mod attention;
mod buckets;
mod executable;
mod float_mode;
mod gemm;
mod im2col;
mod isa;
mod iterations;
mod memory;
mod nest;
mod pool;
mod scatter;
mod sweep;
mod topology;
mod widen;

use std::sync::Arc;

use anfora_core::{DType, Tensor};
use anfora_program::{
    Caches, Claim, Device, Executable, MatrixUnit, Program, RunError, Storage, Target, VectorUnit,
};

pub use isa::Bf16Unit;
use isa::Isa;
pub use sweep::SweepCounts;
use topology::Topology;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// The most threads that a step uses, the caller's included. The default is the number of cores
    /// that the process's affinity and quota allow, or of fast cores if that is less.
    pub threads: Option<usize>,
    /// Whether kernels are compiled to machine code, where that is possible. On by default.
    pub jit: bool,
    /// The widest vectors to use, if the processor has them.
    pub vectors: Vectors,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Vectors {
    /// The code that any processor runs. It has no JIT.
    Portable,
    /// Those of 64-bit Arm.
    Neon,
    Avx2,
    #[default]
    Avx512,
}

impl Default for Options {
    fn default() -> Self {
        Self { threads: None, jit: true, vectors: Vectors::default() }
    }
}

/// The processor that this process runs on.
#[derive(Clone, Debug)]
pub struct Cpu {
    threads: usize,
    uses_slow_cores: bool,
    jit: bool,
    isa: Isa,
    caches: Caches,
    workspace: Arc<memory::Workspace>,
    openmp: Option<pool::OpenMp>,
}

impl Cpu {
    pub fn new(options: Options) -> Self {
        let Topology { fast_cores, caches } = topology::of_this_processor();
        let fast_cores = fast_cores.unwrap_or(usize::MAX);
        // A slow core holds up the end of each job for longer than it helps before.
        let usual = || affinity::cores().min(fast_cores);
        let threads = options.threads.unwrap_or_else(usual).clamp(1, pool::MAX_THREADS);
        Self {
            threads,
            uses_slow_cores: threads > fast_cores,
            jit: options.jit,
            isa: Isa::detect(options.vectors),
            caches,
            workspace: Arc::default(),
            openmp: None,
        }
    }

    /// Multiplies `bf16` in this unit, and not in the fastest. `None` if the processor lacks it.
    pub fn with_bf16_unit(self, unit: Bf16Unit) -> Option<Self> {
        Some(Self { isa: self.isa.with_bf16_unit(unit)?, ..self })
    }

    /// Runs on the threads of the process's OpenMP, on Linux, for a caller whose own work between steps does.
    pub fn with_openmp(self) -> Self {
        Self { openmp: pool::OpenMp::find(), ..self }
    }

    /// The most threads that a step uses.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The vectors in use.
    pub fn vectors(&self) -> Vectors {
        self.isa.vectors()
    }

    fn compiles(&self) -> bool {
        self.jit && self.vectors() != Vectors::Portable
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new(Options::default())
    }
}

impl Device for Cpu {
    fn target(&self) -> Target {
        let floats = vec![DType::F32, DType::F64];
        let microkernel = |operand: DType| MatrixUnit {
            operand,
            accumulator: operand.computed_as(),
            tile: [gemm::ROWS, gemm::Loops::new(self.isa, operand.computed_as()).panel()],
            widens: operand.is_half(),
            narrows: operand == DType::F16
                || operand == DType::BF16 && self.isa.bf16_unit().is_none_or(Bf16Unit::narrows),
            speed: self.isa.bf16_unit().filter(|_| operand == DType::BF16).map_or(1, Bf16Unit::speed),
            is_library: false,
        };
        // LayerNorm's column half is left to join the row half, while its operands are in the cache.
        let claims = [Claim::GroupedMatmul, Claim::SoftmaxGrad, Claim::LayerNormRows];
        let operands = [DType::F16, DType::BF16, DType::F32, DType::F64];
        let live_rows = operands.map(|dtype| Claim::LiveRows { dtype, min_work: gemm::MIN_LIVE_WORK });
        Target {
            cores: self.threads,
            matrix: operands.map(microkernel).into(),
            vector: VectorUnit { lanes: self.isa.lanes(), floats, contracts: true, cost_of_byte: 8 },
            caches: self.caches,
            overlaps_steps: false,
            claims: attention::claims(self.isa).chain(claims).chain(live_rows).collect(),
        }
    }

    fn store(&self, tensor: Tensor) -> Result<Box<dyn Storage>, RunError> {
        Ok(Box::new(tensor))
    }

    fn load(&self, program: Program) -> Result<Box<dyn Executable>, RunError> {
        Ok(Box::new(executable::CpuExecutable::new(self, program)?))
    }
}
