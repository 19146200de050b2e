//! Memory for machine code. It is first writable and then executable, and no thread ever has both rights.

pub use system::CodePages;

#[cfg(not(any(windows, all(target_os = "macos", target_arch = "aarch64"))))]
mod system {
    use memmap2::{Mmap, MmapMut};

    /// iOS and its kin may grant executable pages, and then kill the process that jumps into them.
    const IS_FORBIDDEN: bool = cfg!(all(target_vendor = "apple", not(target_os = "macos")));

    pub struct CodePages(Mmap);

    impl CodePages {
        /// `None` if the system refuses.
        pub fn new(code: &[u8]) -> Option<Self> {
            if IS_FORBIDDEN {
                return None;
            }
            let mut pages = MmapMut::map_anon(code.len()).ok()?;
            pages.copy_from_slice(code);
            #[cfg(target_arch = "aarch64")]
            flush_instruction_cache(&pages);
            pages.make_exec().ok().map(Self)
        }

        pub fn start(&self) -> *const u8 {
            self.0.as_ptr()
        }
    }

    /// Arm's instruction caches do not follow stores. This is `__clear_cache`, which Rust does not link on
    /// Android or with musl. `code` starts on a page.
    #[cfg(target_arch = "aarch64")]
    fn flush_instruction_cache(code: &[u8]) {
        use std::arch::asm;
        // SAFETY: the system lets user code read this register, and clean lines of memory that it can read.
        unsafe {
            let cache_type: usize;
            asm!("mrs {}, ctr_el0", out(reg) cache_type, options(nomem, nostack));
            let lines = |field: usize| code.iter().step_by(4 << (cache_type >> field & 15));
            lines(16).for_each(|line| asm!("dc cvau, {}", in(reg) line, options(nostack)));
            asm!("dsb ish", options(nostack));
            lines(0).for_each(|line| asm!("ic ivau, {}", in(reg) line, options(nostack)));
            asm!("dsb ish", options(nostack));
        }
    }
}

/// Each thread sees a `MAP_JIT` region as either writable or executable.
#[cfg(all(target_os = "macos", target_arch = "aarch64"))]
mod system {
    use std::ffi::c_void;

    use libc::{MAP_ANON, MAP_FAILED, MAP_JIT, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE};

    unsafe extern "C" {
        fn sys_icache_invalidate(start: *mut c_void, bytes: usize);
    }

    pub struct CodePages {
        address: usize,
        bytes: usize,
    }

    impl CodePages {
        /// `None` if the system refuses, as it does to a hardened program without the entitlement.
        pub fn new(code: &[u8]) -> Option<Self> {
            let (rights, kind) = (PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANON | MAP_JIT);
            // SAFETY: the mapping is new and has room for the code. This thread runs none while it may write.
            unsafe {
                let start = libc::mmap(std::ptr::null_mut(), code.len(), rights, kind, -1, 0);
                if start == MAP_FAILED {
                    return None;
                }
                libc::pthread_jit_write_protect_np(0);
                start.cast::<u8>().copy_from_nonoverlapping(code.as_ptr(), code.len());
                libc::pthread_jit_write_protect_np(1);
                sys_icache_invalidate(start, code.len());
                Some(Self { address: start.expose_provenance(), bytes: code.len() })
            }
        }

        pub fn start(&self) -> *const u8 {
            std::ptr::with_exposed_provenance(self.address)
        }
    }

    impl Drop for CodePages {
        fn drop(&mut self) {
            // SAFETY: this value owns the mapping.
            unsafe { libc::munmap(self.start().cast_mut().cast(), self.bytes) };
        }
    }
}

/// An anonymous mapping of `memmap2` starts out with all rights here.
#[cfg(windows)]
mod system {
    use windows_sys::Win32::System::Diagnostics::Debug::FlushInstructionCache;
    use windows_sys::Win32::System::Memory::{
        MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_EXECUTE_READ, PAGE_READWRITE, VirtualAlloc, VirtualFree,
        VirtualProtect,
    };
    use windows_sys::Win32::System::Threading::GetCurrentProcess;

    pub struct CodePages(usize);

    impl CodePages {
        /// `None` if the system refuses, as it does under Arbitrary Code Guard.
        pub fn new(code: &[u8]) -> Option<Self> {
            // SAFETY: the region is new and has room for the code.
            unsafe {
                let start =
                    VirtualAlloc(std::ptr::null(), code.len(), MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
                let pages = (!start.is_null()).then(|| Self(start.expose_provenance()))?;
                start.cast::<u8>().copy_from_nonoverlapping(code.as_ptr(), code.len());
                let is_ready = VirtualProtect(start, code.len(), PAGE_EXECUTE_READ, &mut 0) != 0
                    && FlushInstructionCache(GetCurrentProcess(), start, code.len()) != 0;
                is_ready.then_some(pages)
            }
        }

        pub fn start(&self) -> *const u8 {
            std::ptr::with_exposed_provenance(self.0)
        }
    }

    impl Drop for CodePages {
        fn drop(&mut self) {
            // SAFETY: this value owns the region.
            unsafe { VirtualFree(self.start().cast_mut().cast(), 0, MEM_RELEASE) };
        }
    }
}
