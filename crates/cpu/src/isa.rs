//! The vector instructions that the processor has.

use crate::Vectors;

/// A set of vector instructions. Holding one proves that the processor has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Vectors, Option<Pairs>);

/// A way to take dot products of pairs of `bf16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairs {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    /// Slow, portable code with the same layout and arithmetic.
    Model,
}

impl Isa {
    /// The widest set that the processor has, up to `limit`.
    pub fn detect(limit: Vectors) -> Self {
        let vectors = limit.min(widest());
        Self(vectors, fast_pairs().filter(|_| vectors == Vectors::Avx512))
    }

    pub fn with_modelled_pairs(self) -> Self {
        Self(self.0, Some(Pairs::Model))
    }

    pub fn pairs(self) -> Option<Pairs> {
        self.1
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

/// AMD's processors run the instruction at the rate of a multiply-add, and so do twice the work. On Intel's it
/// is not known to gain.
fn fast_pairs() -> Option<Pairs> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512bf16") && std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth" {
        return Some(Pairs::Avx512);
    }
    None
}
