//! Matmuls as calls to cuBLASLt.

use std::ops::Range;

use anfora_core::DType;
use anfora_program::{Kernel, Matmul, View};

use super::epilogue::{SplitEpilogue, reading};
use super::{DeviceOp, DeviceWork, LaunchLowerer};
use crate::memory::{PACK, PACK_BYTES};

/// The least that is worth cutting: the multiplications, and `m`, `n` and `k`. Cutting `k` leaves the sums in `f32`.
const LEAST_CUT_WORK: usize = 1 << 28;
const LEAST_CUT: [usize; 3] = [128, 128, 1024];

/// A batch of column-major matrices, as cuBLASLt describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlasMatrix {
    /// As stored, before any transposition.
    pub rows: usize,
    pub columns: usize,
    pub leading: usize,
    pub batch_stride: usize,
    pub transposed: bool,
}

/// `c = a · b`, for each of `batch` matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlasGemm {
    /// The type of `a` and `b`.
    pub dtype: DType,
    /// The type of `c` and of the bias: that of the operands, or of the sums.
    pub result: DType,
    pub tf32: bool,
    /// Whether a vector is added to each column of `c`.
    pub has_bias: bool,
    /// Whether the product is added to `c`.
    pub adds: bool,
    pub batch: usize,
    pub a: BlasMatrix,
    pub b: BlasMatrix,
    pub c: BlasMatrix,
    pub workspace_bytes: usize,
}

impl BlasMatrix {
    /// Describes the transpose of a view whose axes are `batch`, `rows` and `columns`.
    fn transpose_of(view: &View, batch: &[usize], rows: usize, columns: usize) -> Option<Self> {
        let mut axes = batch.iter().zip(&view.strides).filter(|(extent, _)| **extent > 1).rev().peekable();
        let batch_stride = axes.peek().map_or(0, |&(_, &stride)| stride);
        axes.try_fold(batch_stride, |expected, (&extent, &stride)| {
            (stride == expected).then_some(stride * extent as isize)
        })?;
        let batch_stride = usize::try_from(batch_stride).ok()?;
        let stored = |(rows, down): (usize, isize), (columns, across): (usize, isize), transposed| {
            let leading = if columns == 1 { rows } else { usize::try_from(across).ok()? };
            let fits =
                (rows == 1 || down == 1) && leading >= rows && leading.max(columns) <= i32::MAX as usize;
            fits.then_some(Self { rows, columns, leading, batch_stride, transposed })
        };
        let (rows, columns) = ((rows, view.strides[batch.len()]), (columns, view.strides[batch.len() + 1]));
        stored(columns, rows, false).or_else(|| stored(rows, columns, true))
    }
}

impl LaunchLowerer<'_> {
    /// Does nothing if the library cannot express the operands.
    pub(super) fn by_library(
        &mut self,
        matmul: &Matmul,
        epilogue: &Kernel,
        split: SplitEpilogue,
        tf32: bool,
    ) -> Option<()> {
        let &Matmul { ref batch, m, n, k, ref a, ref b, .. } = matmul;
        let (dtype, count) = (self.memory.dtype(a.buffer), batch.iter().product());
        BlasMatrix::transpose_of(b, batch, k, n).and(BlasMatrix::transpose_of(a, batch, m, k))?;
        u16::try_from(count).ok()?;
        let [rows, columns, terms] = self.cuts(matmul);
        let split = if terms.len() > 1 { SplitEpilogue::unrounded(epilogue, dtype) } else { split };
        let direct = split.plain_output().filter(|&at| {
            let view = &split.rest.outputs[at].view;
            let is_read = split.rest.reads().any(|read| self.memory.overlap(read, view, &split.rest.extents));
            let fits = BlasMatrix::transpose_of(view, batch, m, n).is_some_and(|c| !c.transposed);
            fits && !self.memory.is_guarded(view) && !is_read
        });
        let SplitEpilogue { dtype: result, bias, mut rest } = split;
        let c = match direct {
            Some(at) => rest.outputs.remove(at).view,
            None => {
                let length = if columns.len() > 1 { n.next_multiple_of(PACK) } else { n };
                self.memory.scratch(result, &[&batch[..], &[m, length]].concat())
            }
        };
        for (rows, columns) in rows.iter().flat_map(|rows| columns.iter().map(move |columns| (rows, columns)))
        {
            for (at, terms) in terms.iter().enumerate() {
                // A row-major matmul is the column-major matmul of the transposes, in the other order.
                let parts = [(b, terms, columns), (a, rows, terms), (&c, rows, columns)];
                let mut operands =
                    Vec::from(parts.map(|(view, rows, columns)| part_of(view, batch, rows, columns)));
                let matrix = |at: usize| {
                    BlasMatrix::transpose_of(&operands[at].0, batch, parts[at].1.len(), parts[at].2.len())
                };
                let gemm = BlasGemm {
                    dtype,
                    result,
                    tf32,
                    has_bias: bias.is_some(),
                    adds: at > 0,
                    batch: count,
                    a: matrix(0)?,
                    b: matrix(1)?,
                    c: matrix(2)?,
                    workspace_bytes: workspace_bytes(rows.len() * columns.len(), terms.len(), dtype),
                };
                operands.push((
                    self.memory.scratch(DType::Bool, &[gemm.workspace_bytes]),
                    vec![gemm.workspace_bytes],
                ));
                operands.extend(bias.iter().map(|bias| part_of(bias, batch, rows, columns)));
                let (pointers, accesses) = (operands.iter().zip([false, false, true, true, false]))
                    .map(|((view, extents), writes)| {
                        (self.memory.address(view), self.memory.access(view, extents, writes))
                    })
                    .unzip();
                self.pending.push(DeviceOp { work: DeviceWork::Gemm(gemm), pointers, accesses });
            }
        }
        self.kernel(reading(rest, &c));
        Some(())
    }

    /// The parts of `m`, `n` and `k`. Unless each contiguous axis is of whole accesses, cuBLASLt takes up to eight times as
    /// long over half floats, however they are aligned. So the odd end of such an axis is a matmul of its own.
    fn cuts(&self, &Matmul { ref batch, m, n, k, ref a, ref b, .. }: &Matmul) -> [Vec<Range<usize>>; 3] {
        let is_aligned = |view: &View| {
            self.memory.is_aligned(view, PACK_BYTES)
                && view
                    .strides
                    .iter()
                    .all(|&stride| stride == 1 || stride.unsigned_abs().is_multiple_of(PACK))
        };
        let gains = self.memory.dtype(a.buffer).is_half()
            && batch.iter().chain([&m, &n, &k]).fold(1, |work: usize, &size| work.saturating_mul(size))
                >= LEAST_CUT_WORK
            && is_aligned(a)
            && is_aligned(b);
        let (of_a, of_b) = (&a.strides[batch.len()..], &b.strides[batch.len()..]);
        let is_contiguous = [of_a[0] == 1, true, of_a[1] == 1 || of_b[0] == 1];
        std::array::from_fn(|axis| {
            let extent = [m, n, k][axis];
            let whole = if gains && is_contiguous[axis] && extent >= LEAST_CUT[axis] {
                extent / PACK * PACK
            } else {
                extent
            };
            [whole..extent, 0..whole].into_iter().filter(|part| !part.is_empty()).collect()
        })
    }
}

/// Some rows and columns of each matrix, with their extents.
fn part_of(view: &View, batch: &[usize], rows: &Range<usize>, columns: &Range<usize>) -> (View, Vec<usize>) {
    let [down, across] = [0, 1].map(|axis| view.strides[batch.len() + axis]);
    let offset =
        view.offset.wrapping_add_signed(rows.start as isize * down + columns.start as isize * across);
    (View { offset, ..view.clone() }, [batch, &[rows.len(), columns.len()]].concat())
}

/// Long sums are shared among blocks, which leave their parts in the workspace.
fn workspace_bytes(results: usize, terms: usize, dtype: DType) -> usize {
    const MOST_PARTS: usize = 16;
    let parts = if dtype.is_half() && terms >= 2048 { MOST_PARTS } else { 0 };
    results.saturating_mul(parts * size_of::<f32>()).clamp(4 << 20, 32 << 20)
}
