//! The memory that programs run in, and what a step needs in order to find it.

use std::sync::{Mutex, MutexGuard};

use anfora_core::DType;
use anfora_program::{BufferId, RunError, View};
use memmap2::MmapMut;

use crate::pool::{Subpool, Tasks, ThreadPool};

pub const CACHE_LINE: usize = 64;

/// Asks for a cache line. Any address will do.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Asks for a cache line and the right to write it, which otherwise takes a second exchange with the
/// cores that have read it. Any address will do.
#[inline(always)]
pub fn prefetch_to_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it never faults, and a processor that lacks it does nothing.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it never faults.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Memory that is aligned to a page and costs nothing until it is touched.
#[derive(Debug)]
pub struct Pages(MmapMut);

impl Pages {
    pub fn new(bytes: usize) -> Result<Self, RunError> {
        let mapping = MmapMut::map_anon(bytes.max(1)).map_err(|_| RunError::OutOfMemory { bytes })?;
        // Strided reads of large matrices miss the TLB far less in huge pages. It is only advice.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        Ok(Self(mapping))
    }

    pub fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }
}

/// Pages that a device's programs take turns in, since none keeps anything there between runs. A
/// program for a new shape then finds them already touched, and many programs cost as much as the largest.
#[derive(Debug, Default)]
pub struct Workspace(Mutex<Option<Pages>>);

impl Workspace {
    /// How many times the room asked for is mapped, so that a larger program seldom has to start afresh.
    /// Windows counts untouched pages against its limit, which all processes share.
    const HEADROOM: usize = if cfg!(windows) { 1 } else { 4 };

    /// At least `bytes` bytes, unless another thread is using them or the system has none to give.
    pub fn borrow(&self, bytes: usize) -> Option<MutexGuard<'_, Option<Pages>>> {
        let mut pages = self.0.try_lock().ok()?;
        if pages.as_ref().is_none_or(|pages| pages.bytes() < bytes) {
            let roomy = Pages::new(bytes.saturating_mul(Self::HEADROOM));
            *pages = Some(roomy.or_else(|_| Pages::new(bytes)).ok()?);
        }
        Some(pages)
    }
}

/// Lays regions of scratch memory end to end, each on a cache line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scratch(usize);

impl Scratch {
    /// The offset of a new region. A total that overflows is one that no allocation meets.
    pub fn reserve(&mut self, count: usize, size: usize) -> usize {
        let start = self.0;
        self.0 = start.saturating_add(count.saturating_mul(size)).saturating_add(CACHE_LINE - 1)
            & !(CACHE_LINE - 1);
        start
    }

    pub fn bytes(self) -> usize {
        self.0
    }
}

/// Where everything is during a run.
///
/// A step may assume that each buffer's address is valid for the whole buffer, that both kinds of
/// scratch are as large as it asked at load, and that nothing else uses any of them.
pub struct Context<'a> {
    pub addresses: &'a mut [*mut u8],
    /// Scratch that the launches of one step share.
    pub shared: *mut u8,
    /// Scratch for each thread, `local_bytes` apart.
    pub locals: *mut u8,
    pub local_bytes: usize,
    pub threads: usize,
    pub pool: &'static ThreadPool,
    /// The threads, if they are not the pool's first.
    pub subpool: Option<&'a Subpool>,
}

// SAFETY: the pointers are plain addresses. Each step divides its writes among its threads.
unsafe impl Sync for Context<'_> {}

impl Context<'_> {
    pub fn address(&self, buffer: BufferId) -> *mut u8 {
        self.addresses[buffer.index()]
    }

    /// The first element of a view of a buffer of `T`.
    pub fn first<T>(&self, view: &View) -> *mut T {
        self.address(view.buffer).cast::<T>().wrapping_add(view.offset)
    }

    /// A view with one axis, of type `I32` or `I64`.
    pub fn integers(&self, view: &View, dtype: DType) -> Integers {
        let first = self.address(view.buffer).wrapping_add(view.offset * dtype.size());
        Integers { first, stride: view.strides[0], is_narrow: dtype == DType::I32 }
    }

    /// Shares out the tasks `0..count`. Each thread that takes part calls `work` once, with its scratch.
    pub fn parallel(&self, count: usize, work: impl Fn(*mut u8, Tasks) + Sync) {
        let work = move |worker: usize, tasks: Tasks| work(self.local(worker), tasks);
        match self.subpool {
            Some(subpool) => subpool.run(count, work),
            None => self.pool.run(self.threads, count, work),
        }
    }

    pub fn local(&self, thread: usize) -> *mut u8 {
        self.locals.wrapping_add(thread * self.local_bytes)
    }
}

#[derive(Clone, Copy)]
pub struct Integers {
    first: *const u8,
    stride: isize,
    is_narrow: bool,
}

impl Integers {
    /// # Safety
    /// The view must have the type that it was given, and `at` must be inside its verified extent.
    #[inline]
    pub unsafe fn get(self, at: usize) -> i64 {
        let offset = at as isize * self.stride;
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_narrow {
                i64::from(*self.first.cast::<i32>().offset(offset))
            } else {
                *self.first.cast::<i64>().offset(offset)
            }
        }
    }
}
