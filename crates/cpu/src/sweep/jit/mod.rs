//! Compiles a sweep to x86-64 machine code, for AVX2 or AVX-512.
//!
//! `select` picks vector instructions, `emit` lays out the loops around them, `allocate` gives their
//! values registers, `operands` reads and writes memory, `fallback` calls the C library, and `assemble`
//! encodes it all at either width.

mod allocate;
mod assemble;
mod emit;
mod fallback;
mod operands;
mod select;

use memmap2::{Mmap, MmapMut};

use super::{Points, Sweep, SweepOperand};
use crate::Vectors;

type EntryPoint = unsafe extern "sysv64" fn(
    operands: *const SweepOperand,
    rows: usize,
    lanes: usize,
    frame: *mut u8,
    planes: usize,
    plane_steps: *const isize,
);

pub struct MachineCode {
    entry: EntryPoint,
    frame_bytes: usize,
    _pages: Mmap,
}

impl MachineCode {
    /// Gives nothing if the sweep needs what vectors of 32-bit lanes lack, or the system refuses
    /// executable memory.
    pub fn new(sweep: &Sweep, vectors: Vectors) -> Option<Self> {
        let image = emit::function(sweep, &select::body(sweep)?, vectors == Vectors::Avx512);
        // The pages are first writable and then executable, never both.
        let mut pages = MmapMut::map_anon(image.bytes.len()).ok()?;
        pages.copy_from_slice(&image.bytes);
        let pages = pages.make_exec().ok()?;
        // SAFETY: a function with this signature starts there, and lives as long as the pages.
        let entry = unsafe { std::mem::transmute::<*const u8, EntryPoint>(pages[image.entry..].as_ptr()) };
        Some(Self { entry, frame_bytes: image.frame_bytes, _pages: pages })
    }

    pub fn frame_bytes(&self) -> usize {
        self.frame_bytes
    }

    /// # Safety
    /// As for [`Routine::call`](super::Routine::call), on a processor that has the vectors.
    #[inline]
    pub unsafe fn call(&self, operands: &[SweepOperand], points: Points, frame: *mut u8) {
        let Points { planes, rows, lanes, plane_steps } = points;
        // SAFETY: the code touches only the frame and the operands' elements at the sweep's points.
        unsafe { (self.entry)(operands.as_ptr(), rows, lanes, frame, planes, plane_steps.as_ptr()) }
    }
}
