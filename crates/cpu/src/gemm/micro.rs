//! The microkernel: a tile of the result that stays in registers for a whole block along `k`.

use super::ahead::{PIECE, Prefetches};
use super::pack::Matrix;
use super::vector::Vector;
use crate::sweep::SweepOperand;

/// With two vectors to a row this fills sixteen registers, and with four it fills thirty-two.
pub const ROWS: usize = 6;

/// The steps along `k` in each iteration of the innermost loop.
pub const UNROLL: usize = 4;

/// A task's work for one block along `k`.
pub struct GemmBlock<'a> {
    pub tall: Matrix,
    /// If there are some, they take its place.
    pub windows: Option<WindowBlock<'a>>,
    /// The wide operand. Its `step` leads from panel to panel.
    pub panels: Matrix,
    pub result: *mut u8,
    pub result_step: isize,
    pub prefetches_result: bool,
    pub columns: usize,
    pub depth: usize,
    /// Whether to add to the result, or replace it.
    pub accumulates: bool,
    /// What the epilogue will touch. Prefetching it now hides the wait behind the arithmetic.
    pub streams: &'a [SweepOperand],
    /// How many of them, from the first, it will write.
    pub written_streams: usize,
}

/// A tall operand whose rows may start anywhere, and each consist of the same runs.
#[derive(Clone, Copy)]
pub struct WindowBlock<'a> {
    pub start: *const u8,
    /// In bytes from there.
    pub rows: &'a [isize],
    pub runs: &'a [Run],
}

/// Neighbouring words, so many bytes along a row. Each iteration takes [`UNROLL`] of them.
#[derive(Clone, Copy)]
pub struct Run {
    pub along: isize,
    pub iterations: usize,
}

/// Up to [`ROWS`] rows of a block.
#[derive(Clone, Copy)]
pub struct Sliver {
    pub tall: Matrix,
    pub result: *mut u8,
    /// Where finished sums go as `bf16`, in place of `result`. That spares an epilogue its pass over them.
    pub rounded: Option<Matrix>,
    pub first_row: usize,
    pub rows: usize,
}

/// Evenly spaced matrices, each of which is one block.
pub struct Series {
    pub count: usize,
    pub rows: usize,
    /// From one matrix to the next: of the tall operand, the wide one, and the result.
    pub steps: [isize; 3],
}

/// How many of the rows that are left go into the next sliver. The sums of one or two rows wait for each
/// other, so the last two slivers share such a remainder.
#[inline(always)]
pub fn next_rows(left: usize) -> usize {
    if left > ROWS && left <= ROWS + 2 { left.div_ceil(2) } else { left.min(ROWS) }
}

/// Multiplies small matrices where they lie. It prefetches nothing ahead, which would cost as much as a tile does.
///
/// # Safety
/// As for [`multiply`], for each matrix. `first` is the first of them.
#[inline(always)]
pub unsafe fn multiply_series<V: Vector>(first: &GemmBlock, series: &Series) {
    for matrix in 0..series.count as isize {
        let [tall, wide, result] = series.steps.map(|step| step.wrapping_mul(matrix));
        let block = GemmBlock { panels: first.panels.moved(wide), streams: &[], windows: None, ..*first };
        let mut row = 0;
        while row < series.rows {
            let result = first.result.wrapping_offset(result + row as isize * first.result_step);
            let (tall, rows) = (first.tall.moved(tall).at(row, 0), next_rows(series.rows - row));
            // SAFETY: the caller's promise.
            unsafe {
                multiply::<V>(&block, Sliver { tall, result, rounded: None, first_row: row, rows }, None)
            };
            row += rows;
        }
    }
}

/// # Safety
/// The processor must have `V`. The matrices must be valid for these extents, with the columns
/// rounded up to whole vectors.
#[inline(always)]
pub unsafe fn multiply<V: Vector>(block: &GemmBlock, sliver: Sliver, prefetches: Option<&mut Prefetches>) {
    // SAFETY: the caller's promise.
    unsafe {
        match sliver.rows.next_multiple_of(V::HEIGHT) {
            1 => panels::<V, 1>(block, sliver, prefetches),
            2 => panels::<V, 2>(block, sliver, prefetches),
            3 => panels::<V, 3>(block, sliver, prefetches),
            4 => panels::<V, 4>(block, sliver, prefetches),
            5 => panels::<V, 5>(block, sliver, prefetches),
            _ => panels::<V, ROWS>(block, sliver, prefetches),
        }
    }
}

#[inline(always)]
unsafe fn panels<V: Vector, const R: usize>(
    block: &GemmBlock,
    sliver: Sliver,
    mut prefetches: Option<&mut Prefetches>,
) {
    let rows: [*const u8; R] = std::array::from_fn(|row| {
        // Where rows are multiplied in pairs, an odd one is its own partner.
        let row = if V::HEIGHT > 1 { row.min(sliver.rows - 1) } else { row };
        match block.windows {
            Some(windows) => windows.start.wrapping_offset(windows.rows[sliver.first_row + row]),
            None => sliver.tall.start.wrapping_offset(opaque(row as isize * sliver.tall.step)).cast_const(),
        }
    });
    let panel_columns = V::WIDTH * V::LANES;
    let strip = PIECE / size_of::<V::Element>();
    for (panel, column) in (0..block.columns).step_by(panel_columns).enumerate() {
        let (wide, result) =
            (block.panels.at(panel, 0), sliver.result.wrapping_add(column * size_of::<V::Element>()));
        if let Some(prefetches) = prefetches.as_mut().filter(|_| column % strip == 0) {
            prefetches.clear();
            if block.prefetches_result {
                prefetches.add_rows::<R>(result, block.result_step, true);
            }
            for (at, stream) in block.streams.iter().enumerate() {
                let offset = column as isize * stream.lane_step + sliver.first_row as isize * stream.row_step;
                prefetches.add_rows::<R>(
                    stream.address.wrapping_offset(offset),
                    stream.row_step,
                    at < block.written_streams,
                );
            }
            let tiles = strip.min(block.columns - column).div_ceil(panel_columns);
            prefetches.finish(tiles * (block.depth / UNROLL).div_ceil(iterations_between_prefetches::<V>()));
        }
        let prefetches = prefetches.as_deref_mut();
        let sliver = Sliver { result, rounded: sliver.rounded.map(|it| it.at(0, column)), ..sliver };
        // SAFETY: the promise of `multiply`.
        unsafe {
            match (block.columns - column).div_ceil(V::LANES) {
                1 => tile::<V, R, 1>(block, sliver, rows, wide, prefetches),
                _ if const { V::WIDTH == 2 } => tile::<V, R, 2>(block, sliver, rows, wide, prefetches),
                2 => tile::<V, R, 2>(block, sliver, rows, wide, prefetches),
                3 => tile::<V, R, 3>(block, sliver, rows, wide, prefetches),
                _ => tile::<V, R, 4>(block, sliver, rows, wide, prefetches),
            }
        }
    }
}

/// About 200 cycles. Asking inside the innermost loop would take the registers that it needs.
const fn iterations_between_prefetches<V: Vector>() -> usize {
    16 / V::WIDTH
}

/// Visits the first `count` rows of a tile. The compiler would not unroll a loop over them, and so spill the sums.
macro_rules! for_each {
    ($sums:ident, $count:ident, |$sum:ident, $row:ident, $at:ident| $body:expr) => {
        for_each!(@ [0 1 2 3 4 5] $sums $count $sum $row $at $body)
    };
    (@ [$($index:literal)*] $sums:ident $count:ident $sum:ident $row:ident $at:ident $body:expr) => {{
        const { assert!([$($index),*].len() == ROWS) };
        $(let $row = $index;
        if let Some(sums) = $sums.get_mut($row).filter(|_| $row < $count) {
            for ($at, $sum) in sums.iter_mut().enumerate() {
                $body;
            }
        })*
    }};
}

/// `R` rows of `W` vectors. Meanwhile it prefetches what is queued.
#[inline(always)]
unsafe fn tile<V: Vector, const R: usize, const W: usize>(
    block: &GemmBlock,
    Sliver { tall: Matrix { k_step, .. }, result, rounded, rows: count, .. }: Sliver,
    rows: [*const u8; R],
    mut wide: Matrix,
    mut prefetches: Option<&mut Prefetches>,
) {
    let place = |row: usize, at: usize| {
        result.wrapping_offset(row as isize * block.result_step).wrapping_add(at * size_of::<V>())
    };
    // SAFETY: the promise of `multiply`.
    unsafe {
        let (mut sums, mut along) = ([[V::zero(); W]; R], 0);
        // One vector for each row has too few sums to keep the multipliers busy, so odd steps have their own.
        let (mut odd_sums, splits) = (sums, W == 1 && V::HEIGHT == 1);
        let (mut left, mut runs) = match block.windows {
            Some(windows) => (0, windows.runs.iter()),
            None => (block.depth / UNROLL, [].iter()),
        };
        loop {
            if left == 0 {
                let Some(run) = runs.next() else { break };
                (along, left) = (run.along, run.iterations);
            }
            let mut iterations = left;
            if let Some(prefetches) = &mut prefetches {
                prefetches.ask();
                iterations = opaque(left.min(iterations_between_prefetches::<V>()) as isize) as usize;
            }
            for _ in 0..iterations {
                for step in 0..UNROLL {
                    match splits && step % 2 == 1 {
                        true => V::add_products(&mut odd_sums, rows, along, wide.start),
                        false => V::add_products(&mut sums, rows, along, wide.start),
                    }
                    (along, wide) = (opaque(along + k_step), wide.at(0, 1));
                }
            }
            left -= iterations;
        }
        for _ in 0..block.depth % UNROLL {
            V::add_products(&mut sums, rows, along, wide.start);
            (along, wide) = (opaque(along + k_step), wide.at(0, 1));
        }
        V::untangle(&mut sums);
        let count = if V::HEIGHT > 1 { count } else { R };
        if splits {
            for_each!(sums, count, |sum, row, at| *sum = sum.add(odd_sums[row][at]));
        }
        if block.accumulates {
            for_each!(sums, count, |sum, row, at| *sum = sum.add(V::load(place(row, at))));
        }
        match rounded.filter(|_| size_of::<V::Element>() == 4) {
            Some(to) => {
                for_each!(sums, count, |sum, row, at| sum.store_bf16(to.at(row, at * V::LANES).start))
            }
            None => for_each!(sums, count, |sum, row, at| sum.store(place(row, at))),
        }
    }
}

/// Hides where an offset came from. That leaves the innermost loop with a register for each row and one
/// addition for each step; otherwise the compiler finds clever forms that are slower.
#[inline(always)]
fn opaque(mut offset: isize) -> isize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) offset, options(pure, nomem, nostack, preserves_flags));
    }
    offset
}
