//! Matmuls whose rows come from data.

use anfora_core::DType::{self, Bool, F32, I32};
use anfora_core::Scalar;
use anfora_program::{Destination, Inst, Matmul, Ragged, Role, Step, View};

use crate::matmuls::{matrix_strides, transposes};
use crate::{Case, KernelBuilder, KernelVal, ProgramBuilder};

/// Each size in each layout, with a number that tells the cases apart.
fn shapes() -> impl Iterator<Item = (usize, [usize; 3], [bool; 3])> {
    let sizes = [[7, 9, 5], [230, 40, 33], [50, 35, 600], [20, 16, 1100], [64, 48, 300]];
    let all = sizes.into_iter().flat_map(|mnk| transposes().map(move |layout| (mnk, layout)));
    all.enumerate().map(|(at, (mnk, layout))| (at + at / 8, mnk, layout))
}

/// A matmul without a batch, whose `b` is the first of `count` matrices.
fn matmul(
    builder: &mut ProgramBuilder,
    dtype: DType,
    [m, n, k]: [usize; 3],
    layout: [bool; 3],
    count: usize,
) -> Matmul {
    let a = builder.strided(Role::Input, dtype, &[m, k], &matrix_strides(&[], m, k, layout[0]));
    let mut b =
        builder.strided(Role::Frozen, dtype, &[count, k, n], &matrix_strides(&[count], k, n, layout[1]));
    b.strides.remove(0);
    let result = builder.strided(Role::State, F32, &[m, n], &matrix_strides(&[], m, n, layout[2]));
    Matmul {
        batch: Vec::new(),
        m,
        n,
        k,
        a,
        b,
        ragged: None,
        precision: F32,
        accumulator: F32,
        destination: Destination::Store(result),
    }
}

fn listed(
    builder: &mut ProgramBuilder,
    dtype: DType,
    elements: impl IntoIterator<Item: Into<Scalar>>,
    strides: &[isize],
) -> View {
    let buffer = builder.listed(dtype, &elements.into_iter().map(Into::into).collect::<Vec<_>>());
    View { buffer, offset: 0, strides: strides.to_vec() }
}

/// Groups and ranges that are empty, reversed, or reach past the axis.
pub fn grouped(dtype: DType) -> impl Iterator<Item = Case> {
    shapes().flat_map(move |(at, mnk @ [m, n, k], layout)| {
        [true, false].map(|by_rows| {
            let mut builder = ProgramBuilder::default();
            let extent = if by_rows { m } else { k } as i64;
            let bounds =
                [[-1, 0, 3, 1, extent / 2 + 1, extent - 1], [0, 1, 1, 2 * extent, 3, 3], [0; 6]][at % 3];
            let mut matmul = matmul(&mut builder, dtype, mnk, layout, 6);
            let mut bounds = listed(&mut builder, I32, bounds, &[1]);
            matmul.ragged = Some(if by_rows {
                Ragged::Groups { ends: bounds, count: 6, stride: (k * n) as isize }
            } else {
                [&mut matmul.a, &mut matmul.b].into_iter().for_each(|view| view.strides.insert(0, 0));
                let strides = matrix_strides(&[5], m, n, layout[2]);
                matmul.destination =
                    Destination::Store(builder.strided(Role::State, F32, &[5, m, n], &strides));
                (matmul.batch, bounds.strides) = (vec![5], vec![1, 1]);
                Ragged::Ranges(bounds)
            });
            let name = format!("grouped {dtype} {mnk:?} {layout:?}, by rows: {by_rows}");
            builder.finish(name, (k as f64).sqrt(), vec![Step::Matmul(matmul)])
        })
    })
}

/// Masks with long runs, short ones, and nothing live. Each has results in `f32`, and for half floats rounded ones too.
pub fn live(dtype: DType) -> impl Iterator<Item = Case> {
    shapes().flat_map(move |(at, mnk, layout)| {
        let is_live =
            move |position: usize| [position % 71 < 31, position % 19 == 3, position > 3, false][at % 4];
        [F32].into_iter().chain(dtype.is_half().then_some(dtype)).flat_map(move |result| {
            [true, false].map(|by_rows| masked([dtype, result], mnk, layout, by_rows, is_live))
        })
    })
}

/// A matmul with a mask of rows or of terms. The dead terms are zeros. An epilogue hides the dead rows, or a later
/// kernel does, so that rounding is all the epilogue that half results have.
pub fn masked(
    [dtype, of_result]: [DType; 2],
    mnk @ [m, n, k]: [usize; 3],
    layout: [bool; 3],
    by_rows: bool,
    is_live: impl Fn(usize) -> bool,
) -> Case {
    let mut builder = ProgramBuilder::default();
    let mut matmul = matmul(&mut builder, dtype, mnk, layout, 1);
    let (extent, strides) = if by_rows { (m, [1, 0]) } else { (k, [0, 1]) };
    let live = listed(&mut builder, Bool, (0..extent).map(is_live), &strides);
    let mut steps = Vec::new();
    if !by_rows {
        let masked = View { buffer: builder.temporary(dtype, m * k), offset: 0, ..matmul.a.clone() };
        steps.push(Step::Kernel(builder.kernel(&[m, k], 1, |kernel: &KernelBuilder| {
            let a = kernel.load(&matmul.a).cast(F32);
            kernel.load(&live).select(a, a.like(0.0)).cast(dtype).write(&masked, None);
        })));
        matmul.a = masked;
    }
    let strides = matrix_strides(&[], m, n, layout[2]);
    let show = |kernel: &KernelBuilder, sums: KernelVal| {
        // A dead row must still be a number.
        let shown = if by_rows { kernel.load(&live).select(sums, sums * 0.0 + 1.0) } else { sums };
        shown.cast(of_result).store(&strides);
    };
    matmul.ragged = Some(Ragged::Live(live.clone()));
    let mut later = None;
    if of_result.is_half() {
        let rounded =
            View { buffer: builder.temporary(of_result, m * n), offset: 0, strides: strides.clone() };
        let round =
            |kernel: &KernelBuilder| kernel.push(Inst::Matmul(F32)).cast(of_result).write(&rounded, None);
        matmul.destination = Destination::Epilogue(builder.kernel(&[m, n], 1, round));
        later = Some(builder.kernel(&[m, n], 1, |kernel| show(kernel, kernel.load(&rounded).cast(F32))));
    } else if by_rows {
        let epilogue = builder.kernel(&[m, n], 1, |kernel| show(kernel, kernel.push(Inst::Matmul(F32))));
        matmul.destination = Destination::Epilogue(epilogue);
    }
    steps.push(Step::Matmul(matmul));
    steps.extend(later.map(Step::Kernel));
    let name = format!("live {dtype} to {of_result} {mnk:?} {layout:?}, by rows: {by_rows}");
    builder.finish(name, (k as f64).sqrt(), steps)
}
