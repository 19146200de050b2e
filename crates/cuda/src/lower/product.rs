//! Matrix products: by cuBLASLt where it is faster, and otherwise by a generated kernel.

use anfora_core::DType;
use anfora_program::{Destination, Inst, Kernel, Output, Product, Value, View};

use super::axes::strides_mut;
use super::{Lowerer, Operation, Products, Work};
use crate::memory::Space;
use crate::source::{self, Tile};

pub const WORKSPACE_BYTES: usize = 4 << 20;

/// A batch of column-major matrices, as cuBLASLt describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// As stored, before any transposition.
    pub rows: usize,
    pub columns: usize,
    pub leading: usize,
    pub batch_stride: usize,
    pub transposed: bool,
}

/// `c = a · b`, for each of `batch` matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    pub dtype: DType,
    pub tf32: bool,
    pub batch: usize,
    pub a: Matrix,
    pub b: Matrix,
    pub c: Matrix,
}

impl Matrix {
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

impl Lowerer<'_> {
    pub(super) fn product(&mut self, product: &Product) {
        let dtype = self.memory.dtype(product.a.buffer);
        let (product, epilogue) = row_major(product, dtype);
        let wants_library = match self.target.tuning.products {
            Products::Fastest => library_is_faster(&product, self.target.tf32 && dtype == DType::F32),
            Products::Library => true,
            Products::Generated(_) => false,
        };
        if wants_library && self.by_library(&product, &epilogue).is_some() {
            return;
        }
        let fits = |tile: &Tile| tile.shared_len() * dtype.size() <= self.target.shared_bytes;
        let tile = match self.target.tuning.products {
            Products::Generated(tile) if fits(&tile) => tile,
            _ => fastest_tile(&product, fits),
        };
        self.launch(source::product(&self.memory, &product, &epilogue, tile));
    }

    /// Does nothing if the library cannot express the operands.
    fn by_library(&mut self, product: &Product, epilogue: &Kernel) -> Option<()> {
        let &Product { ref batch, m, n, k, ref a, ref b, .. } = product;
        let (dtype, count) = (self.memory.dtype(a.buffer), batch.iter().product());
        // A row-major product is the column-major product of the transposes, in the other order.
        let (left, right) = (Matrix::transpose_of(b, batch, k, n)?, Matrix::transpose_of(a, batch, m, k)?);
        u16::try_from(count).ok()?;
        let result = |view: &View| Matrix::transpose_of(view, batch, m, n).filter(|c| !c.transposed);
        // The library cannot look at the fault record, so it must not write state after a check.
        let is_guarded = |view| {
            self.memory.may_have_failed && matches!(self.memory.address(view).space, Space::Argument(_))
        };
        let direct = match (&epilogue.body[..], &epilogue.outputs[..]) {
            ([Inst::Product(_)], [Output { view, .. }]) if result(view).is_some() && !is_guarded(view) => {
                Some(view)
            }
            _ => None,
        };
        let c = direct.cloned().unwrap_or_else(|| self.memory.scratch(dtype, &epilogue.extents));
        let gemm = Gemm { dtype, tf32: self.target.tf32, batch: count, a: left, b: right, c: result(&c)? };
        let workspace = self.memory.scratch(DType::Bool, &[WORKSPACE_BYTES]);
        let extents = |rows, columns| [&batch[..], &[rows, columns]].concat();
        let operands = [
            (b, extents(k, n), false),
            (a, extents(m, k), false),
            (&c, extents(m, n), true),
            (&workspace, vec![WORKSPACE_BYTES], true),
        ];
        let (pointers, accesses) = (operands.iter())
            .map(|(view, extents, writes)| {
                (self.memory.address(view), self.memory.access(view, extents, *writes))
            })
            .unzip();
        self.pending.push(Operation { work: Work::Gemm(gemm), pointers, accesses });
        if direct.is_none() {
            let mut epilogue = epilogue.clone();
            let products = epilogue.body.iter_mut().filter(|inst| matches!(inst, Inst::Product(_)));
            products.for_each(|inst| *inst = Inst::Load(c.clone()));
            self.kernel(epilogue);
        }
        Some(())
    }
}

/// Gives every product an epilogue, and transposes the whole if that makes its stores contiguous.
fn row_major(product: &Product, dtype: DType) -> (Product, Kernel) {
    let (mut product, rank) = (product.clone(), product.batch.len());
    let mut epilogue = match &product.destination {
        Destination::Epilogue(kernel) => kernel.clone(),
        Destination::Store(view) => Kernel {
            extents: [&product.batch[..], &[product.m, product.n]].concat(),
            row_axis: rank + 1,
            body: vec![Inst::Product(dtype)],
            outputs: vec![Output { view: view.clone(), value: Value(0), across_rows: None }],
        },
    };
    if product.m > 1
        && product.n > 1
        && epilogue.writes().all(|view| view.strides[rank] == 1 && view.strides[rank + 1] != 0)
    {
        std::mem::swap(&mut product.a, &mut product.b);
        std::mem::swap(&mut product.m, &mut product.n);
        epilogue.extents.swap(rank, rank + 1);
        let strides = strides_mut(&mut epilogue).chain([&mut product.a.strides, &mut product.b.strides]);
        strides.for_each(|strides| strides.swap(rank, rank + 1));
    }
    (product, epilogue)
}

/// Generated kernels use no tensor cores, and never share `k` among blocks.
fn library_is_faster(&Product { ref batch, m, n, k, .. }: &Product, tf32: bool) -> bool {
    let work = batch.iter().product::<usize>() as f64 * m as f64 * n as f64 * k as f64;
    work > if tf32 { 3e7 } else { 2e8 } || k > 4096
}

/// The tiles, each with the microseconds that it took on an H200: once, for each wave of blocks, for
/// each fetch along `k`, and for each fetch of each wave. The first fits every device.
pub const TILES: [(Tile, [f64; 4]); 6] = [
    (Tile { block: [16, 16], thread: [4, 4], slices: 8, depth: 32, stages: 4 }, [0.89, 0.14, 0.11, 0.09]),
    (Tile { block: [8, 8], thread: [4, 4], slices: 32, depth: 128, stages: 4 }, [0.89, 0.18, 0.14, 0.19]),
    (Tile { block: [16, 16], thread: [4, 4], slices: 16, depth: 128, stages: 4 }, [0.79, 0.35, 0.15, 0.35]),
    (Tile { block: [16, 32], thread: [4, 4], slices: 8, depth: 64, stages: 4 }, [0.79, 0.25, 0.11, 0.33]),
    (Tile { block: [32, 32], thread: [4, 4], slices: 4, depth: 32, stages: 4 }, [0.77, 0.26, 0.14, 0.27]),
    (Tile { block: [32, 64], thread: [8, 4], slices: 4, depth: 32, stages: 4 }, [0.0, 1.1, 0.24, 0.36]),
];

fn fastest_tile(&Product { ref batch, m, n, k, .. }: &Product, fits: impl Fn(&Tile) -> bool) -> Tile {
    /// One block for each multiprocessor.
    const WAVE: usize = 132;
    let time = |(tile, [once, per_wave, per_fetch, per_both]): &(Tile, [f64; 4])| {
        let blocks = batch.iter().product::<usize>() * m.div_ceil(tile.block[0]) * n.div_ceil(tile.block[1]);
        let (waves, fetches) = (blocks.div_ceil(WAVE) as f64, k.div_ceil(tile.depth) as f64);
        once + per_wave * waves + (per_fetch + per_both * waves) * fetches
    };
    let fitting = TILES.into_iter().filter(|(tile, _)| fits(tile));
    fitting.min_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or(TILES[0]).0
}
