//! What a device is made of, as data that the passes and the planner read.

use anfora_core::DType;

use crate::{Destination, Matmul, Program, RunError, Step, View};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// A processor's cores, or a GPU's multiprocessors. Only back ends read this: a program that
    /// depended on it would give other bits at another number of threads.
    pub cores: usize,
    pub vector: VectorUnit,
    pub matrix: Vec<MatrixUnit>,
    pub caches: Caches,
    /// Whether steps that share no memory run at the same time, as a GPU's launches do. Reusing memory
    /// then costs time, where on a processor it saves cache misses.
    pub overlaps_steps: bool,
    /// The operators that stay whole. All others expand into kernels and matmuls.
    pub claims: Vec<Claim>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VectorUnit {
    /// The elements of `f32` that one instruction, or one warp, takes.
    pub lanes: usize,
    /// The float types that it computes in. The others are only stored.
    pub floats: Vec<DType>,
    /// Whether a kernel fuses a product into the one sum that uses it, which rounds once less.
    pub contracts: bool,
    /// How many simple instructions take as long as moving a byte to or from memory.
    pub cost_of_byte: usize,
}

/// A way to multiply matrices: a microkernel, or tensor cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixUnit {
    pub operand: DType,
    pub accumulator: DType,
    /// The rows and columns of the results that it holds at once.
    pub tile: [usize; 2],
    /// Whether it can widen its operands to the accumulator's type as it reads them. Each operand of a matmul,
    /// or of attention, may then have either type.
    pub widens: bool,
    /// Whether a matmul's operand is best given in the accumulator's type, if a cast of its own would narrow it.
    pub narrows: bool,
    /// Its rate, as a multiple of that in the accumulator's type.
    pub speed: usize,
    /// Whether a library drives it. Its only epilogue is then a bias and a cast, but for [`Claim::Epilogues`]. It is
    /// several times slower on a matrix whose rows do not start at multiples of [`ROW_ALIGNMENT`](Self::ROW_ALIGNMENT) bytes.
    pub is_library: bool,
}

impl MatrixUnit {
    pub const ROW_ALIGNMENT: usize = 16;

    /// A unit that multiplies and sums in one type, in kernels of our own.
    pub fn plain(dtype: DType, tile: [usize; 2]) -> Self {
        Self {
            operand: dtype,
            accumulator: dtype,
            tile,
            widens: false,
            narrows: false,
            speed: 1,
            is_library: false,
        }
    }
}

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caches {
    /// A core's first-level data cache, or the shared memory of a GPU's block.
    pub first: usize,
    /// What a core keeps to itself from one step to the next. A GPU has no such cache.
    pub private: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// [`Step::Attention`], forward and backward, for heads up to this width. It pays from so many queries and keys on.
    Attention { dtype: DType, max_width: usize, min_length: usize },
    /// [`Step::Conv`], forward and backward, where it [is usual](crate::Conv::is_usual). Its arrays are best dense,
    /// with the channels either innermost or before the spatial axes.
    Conv { dtype: DType, channels_last: bool },
    /// A library's matmul with so many results or more takes the kernel that reads them as its epilogue, and that
    /// may reduce across rows.
    Epilogues { min_points: usize },
    /// Matmuls with [groups or ranges](crate::Ragged).
    GroupedMatmul,
    /// It leaves out the rows that are not [live](crate::Ragged::Live). That pays from so many multiplications on.
    LiveRows { dtype: DType, min_work: usize },
    /// `softmax_grad_ext`, as one kernel, wherever its axes lie in memory.
    SoftmaxGrad,
    /// `layer_norm_x_backprop`, in the same way.
    LayerNormRows,
    /// `layer_norm_beta_gamma_backprop`, as a kernel apart, which the rest of the backward pass does not wait for.
    /// Beyond so many elements, reading them again costs more than that gains.
    LayerNormColumns { max_elements: usize },
}

/// A small processor that claims nothing, for passes that run without a device.
impl Default for Target {
    fn default() -> Self {
        let floats = vec![DType::F32, DType::F64];
        Self {
            cores: 1,
            matrix: floats.iter().map(|&dtype| MatrixUnit::plain(dtype, [4, 4])).collect(),
            vector: VectorUnit { lanes: 4, floats, contracts: false, cost_of_byte: 8 },
            caches: Caches { first: 32 << 10, private: 512 << 10 },
            overlaps_steps: false,
            claims: Vec::new(),
        }
    }
}

impl Target {
    pub fn matrix_unit(&self, operand: DType) -> Option<&MatrixUnit> {
        self.matrix.iter().find(|unit| unit.operand == operand)
    }

    pub fn widens(&self, operand: DType) -> bool {
        self.matrix_unit(operand).is_some_and(|unit| unit.widens)
    }

    pub fn claims_attention(&self, wanted: DType, width: usize, length: usize) -> bool {
        self.claims.iter().any(|claim| match *claim {
            Claim::Attention { dtype, max_width, min_length } => {
                dtype == wanted && width <= max_width && length >= min_length
            }
            _ => false,
        })
    }

    /// The fewest results for which it claims [epilogues](Claim::Epilogues).
    pub fn epilogues_from(&self) -> Option<usize> {
        self.claims.iter().find_map(|claim| match *claim {
            Claim::Epilogues { min_points } => Some(min_points),
            _ => None,
        })
    }

    /// The fewest multiplications in this type for which it claims [live rows](Claim::LiveRows).
    pub fn live_rows_from(&self, wanted: DType) -> Option<usize> {
        self.claims.iter().find_map(|claim| match *claim {
            Claim::LiveRows { dtype, min_work } if dtype == wanted => Some(min_work),
            _ => None,
        })
    }

    /// If it claims convolutions in this type, whether it wants the channels last.
    pub fn conv_layout(&self, wanted: DType) -> Option<bool> {
        self.claims.iter().find_map(|claim| match *claim {
            Claim::Conv { dtype, channels_last } if dtype == wanted => Some(channels_last),
            _ => None,
        })
    }

    /// Verifies a program, and that this target has what each of its steps needs.
    pub fn accept(&self, program: &Program) -> Result<(), RunError> {
        program.verify()?;
        self.accept_steps(program, &program.steps)
    }

    fn accept_steps(&self, program: &Program, steps: &[Step]) -> Result<(), RunError> {
        let dtype = |view: &View| program.buffer(view.buffer).dtype;
        let reads_as = |view: &View, wanted: DType| dtype(view) == wanted || self.widens(dtype(view));
        for step in steps {
            let is_claimed = match step {
                Step::Matmul(matmul)
                    if matmul.is_grouped() && !self.claims.contains(&Claim::GroupedMatmul) =>
                {
                    false
                }
                Step::Matmul(Matmul { destination: Destination::Epilogue(kernel), .. })
                    if kernel.reduces_across_rows() && self.epilogues_from().is_none() =>
                {
                    false
                }
                Step::Matmul(Matmul { a, b, accumulator, .. }) => {
                    let is_native = dtype(a) == dtype(b) && self.matrix_unit(dtype(a)).is_some();
                    is_native || [a, b].iter().all(|view| reads_as(view, *accumulator))
                }
                Step::Attention(attention) => {
                    let (wanted, width) =
                        (dtype(attention.result()), attention.width.max(attention.value_width));
                    self.claims_attention(wanted, width, usize::MAX)
                        && attention.multiplied().all(|view| reads_as(view, wanted))
                }
                Step::Conv(conv) => self.conv_layout(dtype(&conv.x)).is_some() && conv.is_usual(),
                _ => true,
            };
            if !is_claimed {
                return Err(RunError::Invalid(format!("the device does not claim `{}`", step.summary())));
            }
            step.blocks().into_iter().try_for_each(|block| self.accept_steps(program, block))?;
        }
        Ok(())
    }
}
