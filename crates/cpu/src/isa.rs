//! The vector instructions that the processor has.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::__cpuid_count;

use crate::Vectors;

/// A set of vector instructions. Holding one proves that the processor has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Vectors, Option<Bf16Unit>);

/// A way to multiply matrices of `bf16`. A model is slow, portable code with the same layout, for tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bf16Unit {
    Avx512,
    Amx,
    /// Arm's `BFMMLA`.
    Neon,
    ModelOfAvx512,
    ModelOfAmx,
}

impl Bf16Unit {
    /// Its multiplications in a cycle, as a multiple of those in `f32`.
    pub fn speed(self) -> usize {
        match self {
            Self::Avx512 | Self::ModelOfAvx512 => 2,
            Self::Neon => 4,
            Self::Amx | Self::ModelOfAmx => 16,
        }
    }

    /// Whether floats are rounded as they are packed for it. In the faster units, packing is too large a share for that.
    pub(crate) fn narrows(self) -> bool {
        matches!(self, Self::Avx512 | Self::ModelOfAvx512)
    }

    pub(crate) fn is_present(self) -> bool {
        match self {
            Self::ModelOfAvx512 | Self::ModelOfAmx => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                widest() == Vectors::Avx512
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512bf16")
            }
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Amx => {
                const TILES_OF_BF16: u32 = 1 << 22 | 1 << 24;
                widest() == Vectors::Avx512 && __cpuid_count(7, 0).edx & TILES_OF_BF16 == TILES_OF_BF16
            }
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("bf16"),
            _ => false,
        }
    }
}

impl Isa {
    /// The widest set that the processor has, up to `limit`.
    pub fn detect(limit: Vectors) -> Self {
        let vectors = match limit.min(widest()) {
            Vectors::Neon if widest() != Vectors::Neon => Vectors::Portable,
            vectors => vectors,
        };
        let fastest = match vectors {
            // AMD's processors run `VDPBF16PS` at the rate of a multiply-add. On Intel's it is not known to gain.
            Vectors::Avx512 => Some(if is_amd() { Bf16Unit::Avx512 } else { Bf16Unit::Amx }),
            // Nor is `BFMMLA` on Apple's.
            Vectors::Neon if !cfg!(target_vendor = "apple") => Some(Bf16Unit::Neon),
            _ => None,
        };
        Self(vectors, fastest.filter(|unit| unit.is_present()))
    }

    pub fn with_bf16_unit(self, unit: Bf16Unit) -> Option<Self> {
        unit.is_present().then_some(Self(self.0, Some(unit)))
    }

    pub fn bf16_unit(self) -> Option<Bf16Unit> {
        self.1
    }

    pub fn vectors(self) -> Vectors {
        self.0
    }

    /// The number of `f32` in a vector.
    pub fn lanes(self) -> usize {
        match self.0 {
            Vectors::Portable | Vectors::Neon => 4,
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
    if cfg!(target_arch = "aarch64") { Vectors::Neon } else { Vectors::Portable }
}

fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return __cpuid_count(0, 0).ebx.to_le_bytes() == *b"Auth";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Asks Linux for the right to use AMX. That makes every signal's frame larger, so it waits until a matmul needs it.
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub fn may_use_tiles() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes no address.
    static MAY: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| unsafe {
        libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0
    });
    *MAY
}
