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
                    if inner == 1 {
                        let (target, updates) =
                            (target.wrapping_offset(o * to[0]), updates.wrapping_offset(o * from[0]));
                        // SAFETY: as below.
                        unsafe {
                            single_elements(
                                [extent, count],
                                (target, to[1]),
                                indices,
                                (updates, from[1]),
                                &sum,
                            )
                        };
                        continue;
                    }
                    for i in 0..count {
                        // SAFETY: the verifier has checked the three views at these extents, the row is
                        // clamped, and no other task has this slab and share.
                        unsafe {
                            let own_row = |i: usize| {
                                let row = indices.get(i).clamp(0, extent as i64 - 1);
                                (row as usize & (shares - 1) == share)
                                    .then(|| target.offset(o * to[0] + row as isize * to[1]))
                            };
                            if let Some(later) = own_row((i + AHEAD).min(count - 1)) {
                                prefetch_to_write(later.cast());
                            }
                            let Some(target) = own_row(i) else { continue };
                            let update = updates.offset(o * from[0] + i as isize * from[1]);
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
}

/// A loop so short that the processor finds the next elements by itself.
#[inline(never)]
unsafe fn single_elements<T: Copy>(
    [extent, count]: [usize; 2],
    (target, target_step): (*mut T, isize),
    indices: Integers,
    (updates, update_step): (*mut T, isize),
    sum: impl Fn(T, T) -> T,
) {
    for i in 0..count {
        // SAFETY: the caller's promise for the three views, and the index is clamped.
        unsafe {
            let element = target.offset(indices.get(i).min(extent as i64 - 1).max(0) as isize * target_step);
            *element = sum(*element, *updates.offset(i as isize * update_step));
        }
    }
}
