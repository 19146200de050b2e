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
    ModelOfAvx512,
    ModelOfAmx,
}

impl Bf16Unit {
    /// Its multiplications in a cycle, as a multiple of those in `f32`.
    pub fn speed(self) -> usize {
        if matches!(self, Self::Amx | Self::ModelOfAmx) { 16 } else { 2 }
    }

    fn is_present(self) -> bool {
        match self {
            Self::ModelOfAvx512 | Self::ModelOfAmx => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => widest() == Vectors::Avx512 && is_x86_feature_detected!("avx512bf16"),
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Amx => {
                const TILES_OF_BF16: u32 = 1 << 22 | 1 << 24;
                widest() == Vectors::Avx512 && __cpuid_count(7, 0).edx & TILES_OF_BF16 == TILES_OF_BF16
            }
            #[allow(unreachable_patterns)] // Reached on other systems.
            _ => false,
        }
    }
}

impl Isa {
    /// The widest set that the processor has, up to `limit`.
    pub fn detect(limit: Vectors) -> Self {
        let vectors = limit.min(widest());
        // AMD's processors run `VDPBF16PS` at the rate of a multiply-add. On Intel's it is not known to gain.
        let fastest = if is_amd() { Bf16Unit::Avx512 } else { Bf16Unit::Amx };
        Self(vectors, (vectors == Vectors::Avx512 && fastest.is_present()).then_some(fastest))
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
