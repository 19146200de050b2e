//! What lowering knows of the device, and what it tells the planner.

use anfora_core::DType;
use anfora_program::{Caches, Claim, MatrixUnit, Target, VectorUnit};

use super::{TILES, attention, padding, pipeline, tiling};
use crate::source::{MatmulTile, widest_head};

/// The compute capability from which on tensor cores multiply in TF32 and bf16.
pub const AMPERE: u32 = 80;

/// Choices that change speed, and nothing else but rounding.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Whether independent launches go on parallel branches of the graph.
    pub branches: bool,
    /// Whether an urgent kernel is started while its dependencies finish, where the device can do that.
    pub early_launch: bool,
    /// Whether independent launches of one kernel become a single launch.
    pub merge: bool,
    /// Whether a loop whose rows never meet becomes a single launch.
    pub row_loops: bool,
    pub matmuls: Matmuls,
    /// The most words in which an attention saves its dropout mask, so that later kernels need not draw it.
    pub dropout_words: usize,
    /// cuDNN gets an attention only if its lengths are multiples of this, as it compiles for each new shape.
    pub cudnn_lengths: usize,
    /// Whether a framework is offered an attention even where the generated kernels should be faster.
    pub always_calls_host: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            branches: true,
            early_launch: true,
            merge: true,
            row_loops: true,
            matmuls: Matmuls::Fastest,
            dropout_words: 16 << 20,
            cudnn_lengths: 512,
            always_calls_host: false,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Matmuls {
    Fastest,
    /// cuBLASLt wherever it can express the strides.
    Library,
    Generated(MatmulTile),
    /// Hopper's pipeline wherever it fits, with tiles of so many columns.
    Pipeline(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub multiprocessors: usize,
    /// The most shared memory that a block may have.
    pub shared_bytes: usize,
    /// Whether tensor cores multiply `BF16` and TF32, beside `F16`.
    pub is_ampere: bool,
    pub has_cudnn: bool,
    /// Whether cuDNN takes attention's forward pass, and its backward pass.
    pub cudnn_attends: [bool; 2],
    /// Whether kernels may use Hopper's own instructions.
    pub is_hopper: bool,
    /// Whether matmuls, and convolutions, may round `F32` operands to TF32.
    pub tf32: bool,
    pub conv_tf32: bool,
    pub tuning: Tuning,
}

impl Limits {
    /// An H100's limits, for lowering without a GPU.
    pub fn hopper(tf32: bool, tuning: Tuning) -> Self {
        let (multiprocessors, shared_bytes) = (132, 227 << 10);
        Self {
            multiprocessors,
            shared_bytes,
            is_ampere: true,
            has_cudnn: true,
            cudnn_attends: [true; 2],
            is_hopper: true,
            tf32,
            conv_tf32: tf32,
            tuning,
        }
    }

    /// The same for a GPU of this compute capability: a T4 or an A100 if it is not Hopper.
    pub fn of_capability(capability: u32, tf32: bool) -> Self {
        let (is_ampere, is_hopper) = (capability >= AMPERE, capability == 90);
        let hopper = Self::hopper(tf32 && is_ampere, Tuning::default());
        let shared_bytes = if is_hopper {
            hopper.shared_bytes
        } else if is_ampere {
            163 << 10
        } else {
            64 << 10
        };
        Self { shared_bytes, is_ampere, is_hopper, ..hopper }
    }

    /// cuDNN's kernels for tensor cores want the channels last, and the others first.
    pub fn channels_last(&self, dtype: DType) -> bool {
        dtype.is_half() || self.conv_tf32
    }

    pub fn target(&self) -> Target {
        /// Up to here a kernel takes about as long as its launch.
        const SMALL_KERNEL: usize = 1 << 20;
        let (floats, tile) = (vec![DType::F32, DType::F64], TILES[0].0.block);
        let mut matrix: Vec<_> = floats.iter().map(|&dtype| MatrixUnit::plain(dtype, tile)).collect();
        let columns = Claim::LayerNormColumns { max_elements: SMALL_KERNEL };
        let mut claims = vec![Claim::SoftmaxGrad, Claim::LayerNormRows, columns];
        let halves = if self.is_ampere { &[DType::F16, DType::BF16][..] } else { &[DType::F16] };
        for &dtype in halves {
            matrix.push(MatrixUnit { operand: dtype, speed: 16, is_library: true, ..matrix[0] });
            claims.extend(
                self.is_hopper.then_some(Claim::LiveRows { dtype, min_work: padding::MIN_LIVE_WORK }),
            );
        }
        for &dtype in halves.iter().chain(self.is_ampere.then_some(&DType::F32)) {
            let min_length = if dtype.is_half() { 1 } else { attention::MIN_FLOAT_LENGTH };
            claims.push(Claim::Attention {
                dtype,
                max_width: widest_head(dtype, self.shared_bytes),
                min_length,
            });
        }
        claims.extend(self.is_hopper.then_some(Claim::Epilogues { min_points: pipeline::PIPELINE_POINTS }));
        let convolved = halves.iter().chain(&[DType::F32]).filter(|_| self.has_cudnn);
        claims
            .extend(convolved.map(|&dtype| Claim::Conv { dtype, channels_last: self.channels_last(dtype) }));
        Target {
            cores: self.multiprocessors,
            matrix,
            // Most instructions hide behind the accesses.
            vector: VectorUnit { lanes: tiling::WARP, floats, contracts: false, cost_of_byte: 32 },
            caches: Caches { first: self.shared_bytes, private: 0 },
            overlaps_steps: true,
            claims,
        }
    }
}
