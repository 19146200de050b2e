//! The floating-point mode of a run.

/// While this lives, the thread rounds to nearest, traps nothing and keeps subnormal numbers, whatever
/// its owner has set. So all threads give the same bits.
pub struct StandardMode(control::Word);

impl StandardMode {
    pub fn new() -> Self {
        Self(control::swap(control::STANDARD))
    }

    /// Runs the caller's own code in the mode that the caller had.
    pub fn suspended<T>(&self, call: impl FnOnce() -> T) -> T {
        let _resume = Self(control::swap(self.0));
        call()
    }
}

impl Drop for StandardMode {
    fn drop(&mut self) {
        control::swap(self.0);
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
    pub type Word = u32;

    /// MXCSR with every exception masked.
    pub const STANDARD: Word = 0x1f80;

    pub fn swap(new: Word) -> Word {
        let mut old = 0;
        // SAFETY: both pointers are to live words, and `new` has no reserved bit set. Nothing in a run
        // depends on the mode for memory safety.
        unsafe {
            std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut old, in(reg) &new, options(nostack))
        };
        old
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    pub type Word = u64;

    /// FPCR with no flag.
    pub const STANDARD: Word = 0;

    pub fn swap(new: Word) -> Word {
        let old;
        // SAFETY: user code may set FPCR. Nothing in a run depends on the mode for memory safety.
        unsafe {
            std::arch::asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old, in(reg) new, options(nostack))
        };
        old
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub type Word = u32;

    pub const STANDARD: Word = 0;

    pub fn swap(new: Word) -> Word {
        new
    }
}
