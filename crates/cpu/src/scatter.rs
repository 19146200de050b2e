//! Scatters. Threads divide the destination, so each element gets its updates in order.

use anfora_core::{DType, Reduction};
use anfora_program::{Program, Scatter};

use crate::memory::{CACHE_LINE, Context, Integers, prefetch_to_write};

/// Fewer updated elements than this are not worth another thread.
const TASK_ELEMENTS: usize = 1 << 16;

/// How many indices ahead a row is prefetched.
const AHEAD: usize = 24;

fn is_nan(x: impl PartialOrd) -> bool {
    x.partial_cmp(&x).is_none()
}

pub struct ScatterLoop {
    step: Scatter,
    dtype: DType,
    index_type: DType,
}

impl ScatterLoop {
    pub fn new(step: &Scatter, program: &Program) -> Self {
        let [dtype, index_type] = [&step.target, &step.indices].map(|view| program.buffer(view.buffer).dtype);
        Self { step: step.clone(), dtype, index_type }
    }

    /// # Safety
    /// `context` must be that of this step's program.
    pub unsafe fn run(&self, context: &Context) {
        macro_rules! by {
            ($T:ty, $add:expr, $multiply:expr) => {
                match self.step.how {
                    Reduction::Sum => self.combine::<$T>(context, $add),
                    Reduction::Product => self.combine::<$T>(context, $multiply),
                    Reduction::Max => {
                        self.combine::<$T>(context, |a, b| if a > b || is_nan(a) { a } else { b })
                    }
                    Reduction::Min => {
                        self.combine::<$T>(context, |a, b| if a < b || is_nan(a) { a } else { b })
                    }
                }
            };
        }
        // SAFETY: the caller's promise, with the target's own type.
        unsafe {
            match self.dtype {
                DType::F32 => by!(f32, |a, b| a + b, |a, b| a * b),
                DType::F64 => by!(f64, |a, b| a + b, |a, b| a * b),
                DType::I32 => by!(i32, i32::wrapping_add, i32::wrapping_mul),
                _ => by!(i64, i64::wrapping_add, i64::wrapping_mul),
            }
        }
    }

    unsafe fn combine<T: Copy>(&self, context: &Context, sum: impl Fn(T, T) -> T + Sync) {
        let Scatter { outer, count, inner, extent, ref target, ref indices, ref updates, .. } = self.step;
        let tasks = (outer * count * inner / TASK_ELEMENTS).clamp(1, 4 * context.threads);
        let slab = outer.div_ceil(tasks);
        let slabs = outer.div_ceil(slab);
        // Each share of the rows reads every index, which pays only if a row is some work. Rows are
        // dealt out in turn, since indices often crowd at the start of a table.
        let is_wide = inner * size_of::<T>() >= CACHE_LINE;
        let shares = if is_wide { 1 << (tasks / slabs).clamp(1, context.threads).ilog2() } else { 1 };
        let [to, from] = [target, updates].map(|view| [0, 1, 2].map(|axis| view.strides[axis]));
        context.parallel(slabs * shares, |_, tasks| {
            let (target, updates) = (context.first::<T>(target), context.first::<T>(updates));
            let indices = context.integers(indices, self.index_type);
            for task in tasks {
                let (first, share) = (task / shares * slab, task % shares);
                for o in first as isize..outer.min(first + slab) as isize {
                    let (target, updates) =
                        (target.wrapping_offset(o * to[0]), updates.wrapping_offset(o * from[0]));
                    if inner == 1 {
                        // SAFETY: no other task has this slab.
                        unsafe { self.combine_elements(target, indices, updates, &sum) };
                        continue;
                    }
                    for i in 0..count {
                        // SAFETY: the verifier has checked the three views at these extents, the row is
                        // clamped, and no other task has this slab and share.
                        unsafe {
                            let own_row = |i: usize| {
                                let row = indices.get(i).clamp(0, extent as i64 - 1);
                                (row as usize & (shares - 1) == share)
                                    .then(|| target.offset(row as isize * to[1]))
                            };
                            if let Some(later) = own_row((i + AHEAD).min(count - 1)) {
                                prefetch_to_write(later.cast());
                            }
                            let Some(target) = own_row(i) else { continue };
                            let update = updates.offset(i as isize * from[1]);
                            let add = |j: isize, k: isize| {
                                *target.offset(j) = sum(*target.offset(j), *update.offset(k))
                            };
                            if to[2] == 1 && from[2] == 1 {
                                (0..inner as isize).for_each(|j| add(j, j));
                            } else {
                                (0..inner as isize).for_each(|j| add(j * to[2], j * from[2]));
                            }
                        }
                    }
                }
            }
        });
    }

    /// A slab whose rows are single elements. The loop is so short that the processor finds the next ones by itself.
    #[inline(never)]
    unsafe fn combine_elements<T: Copy>(
        &self,
        target: *mut T,
        indices: Integers,
        updates: *mut T,
        sum: impl Fn(T, T) -> T,
    ) {
        let (last, to, from) =
            (self.step.extent as i64 - 1, self.step.target.strides[1], self.step.updates.strides[1]);
        for i in 0..self.step.count {
            // SAFETY: the verifier has checked the three views, and the index is clamped.
            unsafe {
                let element = target.offset(indices.get(i).min(last).max(0) as isize * to);
                *element = sum(*element, *updates.offset(i as isize * from));
            }
        }
    }
}
