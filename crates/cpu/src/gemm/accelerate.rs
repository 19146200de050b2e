//! Large matmuls of `f32` in Apple's Accelerate, which alone may drive the matrix unit of Apple's processors.
//! **This has not run on a Mac.**
//!
//! A task is a rectangle of the result: one call of `sgemm`, on the task's own thread, and then the epilogue.
//! The rectangles follow from the shape alone, so the number of threads changes no call.

use std::ffi::{c_int, c_uint};
use std::sync::LazyLock;

use anfora_core::DType::F32;
use libloading::Library;

use super::Problem;
use super::blocking::piece;
use crate::Vectors;
use crate::executable::Action;
use crate::memory::Context;
use crate::nest::{Access, Base, MAX_RANK, NestLaunch, Planner, Span};

/// The unit's tile of sums has this side. A matmul that would not fill it stays with NEON.
const SIDE: usize = 32;
/// So does one with fewer multiplications than this in each matrix, which NEON does in about 20 µs.
const MIN_WORK: usize = 1 << 20;
/// The rows and columns of a task, whose sums then stay in the second-level cache.
const MAX_TASK: usize = 256;

const ROW_MAJOR: c_int = 101;
const AS_IT_IS: c_int = 111;
const TRANSPOSED: c_int = 112;
const SINGLE_THREADED: c_uint = 1;

#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    order: c_int, a_layout: c_int, b_layout: c_int, m: c_int, n: c_int, k: c_int, alpha: f32,
    a: *const f32, a_stride: c_int, b: *const f32, b_stride: c_int, beta: f32, c: *mut f32, c_stride: c_int,
);

struct Blas {
    sgemm: Sgemm,
    /// These two are for the calling thread alone.
    threading: unsafe extern "C" fn() -> c_uint,
    set_threading: unsafe extern "C" fn(c_uint) -> c_int,
    _library: Library,
}

/// `None` before macOS 15, where Accelerate cannot be kept from starting threads of its own.
// SAFETY: it is the system's library, and these are the signatures in its `cblas.h` and `thread_api.h`.
static BLAS: LazyLock<Option<Blas>> = LazyLock::new(|| unsafe {
    let library = Library::new("/System/Library/Frameworks/Accelerate.framework/Accelerate").ok()?;
    Some(Blas {
        sgemm: *library.get("cblas_sgemm").ok()?,
        threading: *library.get("BLASGetThreading").ok()?,
        set_threading: *library.get("BLASSetThreading").ok()?,
        _library: library,
    })
});

pub struct AccelerateGemm {
    blas: &'static Blas,
    extents: Vec<usize>,
    /// The size of a task along each axis.
    task: Vec<usize>,
    k: usize,
    last_k: Option<usize>,
    /// `a` and `b`, each with its layout and stride as BLAS takes them.
    operands: [(Access, c_int, c_int); 2],
    epilogue: NestLaunch,
    /// An offset in the thread's scratch.
    sums: usize,
}

/// `None` unless the matrix has dense rows, or dense columns, that do not overlap.
fn for_blas(
    access: &Access,
    axes: [usize; 2],
    [rows, columns]: [usize; 2],
) -> Option<(Access, c_int, c_int)> {
    let (layout, step, length) = match axes.map(|axis| access.strides[axis]) {
        [step, 4] => (AS_IT_IS, step, columns),
        [4, step] => (TRANSPOSED, step, rows),
        _ => return None,
    };
    let stride = c_int::try_from(step / 4).ok().filter(|&stride| stride as isize >= length as isize)?;
    Some((access.clone(), layout, stride))
}

impl AccelerateGemm {
    /// Gives the problem back if it does not suit Accelerate.
    pub(super) fn plan(mut problem: Problem, planner: &mut Planner) -> Result<Vec<Action>, Box<Problem>> {
        let (extents, k) = (problem.sink.extents.clone(), problem.k);
        let (rank, batch) = (extents.len(), extents.len() - 2);
        let (m, n) = (extents[batch], extents[batch + 1]);
        let suits = [problem.a.dtype, problem.b.dtype] == [F32; 2]
            && planner.cpu.vectors() == Vectors::Neon
            && !problem.is_grouped()
            && [m, n, k].iter().all(|size| (SIDE..1 << 31).contains(size))
            && (m * n).saturating_mul(k) >= MIN_WORK;
        let (Some(blas), Some(a), Some(b)) = (
            suits.then(|| BLAS.as_ref()).flatten(),
            for_blas(&problem.a, [batch, rank], [m, k]),
            for_blas(&problem.b, [rank, batch + 1], [k, n]),
        ) else {
            return Err(Box::new(problem));
        };
        let [rows, columns] = [m, n].map(|extent| piece(extent, MAX_TASK, SIDE).min(extent));
        let task = [vec![1; batch], vec![rows, columns]].concat();
        let strides = [vec![4 * columns as isize; rank - 1], vec![4]].concat();
        problem.sink.read_matmul_from(&Access::new(Base::Matmul, 0, strides, F32));
        let (mut actions, epilogue, after) = planner.epilogue(problem.sink, task.clone());
        let mut local = epilogue.local();
        let sums = local.reserve(rows * columns, 4);
        planner.local = planner.local.max(local);
        let gemm = Self { blas, extents, task, k, last_k: problem.last_k, operands: [a, b], epilogue, sums };
        actions.push(Action::Accelerate(Box::new(gemm)));
        actions.extend(after);
        Ok(actions)
    }

    /// # Safety
    /// `context` must be that of this matmul's program.
    pub unsafe fn run(&self, context: &Context) {
        let count = |axis: usize| self.extents[axis].div_ceil(self.task[axis]);
        // SAFETY: the spans are inside the box, and no two tasks share a point.
        context.parallel((0..self.task.len()).map(count).product(), |local, tasks| unsafe {
            let (mut spans, callers_own) = ([Span::default(); MAX_RANK], (self.blas.threading)());
            (self.blas.set_threading)(SINGLE_THREADED);
            for mut task in tasks {
                for (axis, &size) in self.task.iter().enumerate().rev() {
                    let start = task % count(axis) * size;
                    spans[axis] = Span { start, len: size.min(self.extents[axis] - start) };
                    task /= count(axis);
                }
                self.task(context, local, &mut spans[..self.task.len()]);
            }
            (self.blas.set_threading)(callers_own);
        });
    }

    unsafe fn task(&self, context: &Context, local: *mut u8, spans: &mut [Span]) {
        let k = self.last_k.filter(|_| spans[0].start + 1 == self.extents[0]).unwrap_or(self.k) as c_int;
        let (last, sums) = (spans.len() - 1, local.wrapping_add(self.sums));
        let [m, n, stride] =
            [spans[last - 1].len, spans[last].len, self.task[last]].map(|size| size as c_int);
        let [(a, a_layout, a_stride), (b, b_layout, b_stride)] = (self.operands.each_ref())
            .map(|(access, layout, stride)| (access.corner(spans, context).cast(), *layout, *stride));
        // SAFETY: the operands are read inside this task's spans and `k`, and the sums were reserved for a task.
        #[rustfmt::skip]
        unsafe {
            (self.blas.sgemm)(
                ROW_MAJOR, a_layout, b_layout, m, n, k, 1.0, a, a_stride, b, b_stride, 0.0, sums.cast(), stride,
            );
            self.epilogue.run_tile(context, local, spans, sums);
        };
    }
}
