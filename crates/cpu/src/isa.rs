//! The vector instructions that the processor has.

use crate::Vectors;

/// A set of vector instructions. Holding one proves that the processor has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Vectors);

impl Isa {
    /// The widest set that the processor has, up to `limit`.
    pub fn detect(limit: Vectors) -> Self {
        Self(limit.min(widest()))
    }

    pub fn vectors(self) -> Vectors {
        self.0
    }

    /// The number of `f32` in a vector.
    pub fn lanes(self) -> usize {
        match self.0 {
            Vectors::Portable => 4,
            Vectors::Avx2 => 8,
            Vectors::Avx512 => 16,
        }
    }
}

fn widest() -> Vectors {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
    {
        let wide = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512dq");
        return if wide { Vectors::Avx512 } else { Vectors::Avx2 };
    }
    Vectors::Portable
}
