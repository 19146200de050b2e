//! Fixed cases of one matmul each.

use anfora_core::DType::{self, BF16, F16, F32, F64};
use anfora_core::{Binary, contiguous_strides};
use anfora_program::{Destination, Inst, Matmul, Role, Step};

use crate::{Case, KernelBuilder, KernelVal, ProgramBuilder, formulas};

/// The strides of a batch of matrices, stored by rows or by columns.
pub fn matrix_strides(batch: &[usize], rows: usize, columns: usize, transposed: bool) -> Vec<isize> {
    let last = if transposed { [columns, rows] } else { [rows, columns] };
    let mut strides = contiguous_strides(&[batch, &last].concat());
    if transposed {
        strides.swap(batch.len(), batch.len() + 1);
    }
    strides
}

/// A matmul to be built into a case.
pub struct MatmulCase {
    pub dtype: DType,
    /// The types of `a` and `b`.
    pub operands: [DType; 2],
    pub precision: DType,
    pub batch: Vec<usize>,
    pub mnk: [usize; 3],
    /// Of `a`, `b` and the result.
    pub strides: [Vec<isize>; 3],
}

impl MatmulCase {
    pub fn new(dtype: DType, batch: &[usize], mnk: [usize; 3], transposed: [bool; 3]) -> Self {
        let [m, n, k] = mnk;
        let sizes = [(m, k), (k, n), (m, n)];
        let strides = [0, 1, 2].map(|at| matrix_strides(batch, sizes[at].0, sizes[at].1, transposed[at]));
        Self { dtype, operands: [dtype; 2], precision: dtype, batch: batch.to_vec(), mnk, strides }
    }

    pub fn stored(&self) -> Case {
        self.case("matmul", |builder, extents| {
            Destination::Store(builder.strided(Role::State, self.dtype, extents, &self.strides[2]))
        })
    }

    pub fn with_epilogue(&self, name: &str, epilogue: impl FnOnce(&KernelBuilder, KernelVal)) -> Case {
        self.case(name, |builder, extents| {
            let body = |k: &KernelBuilder| epilogue(k, k.push(Inst::Matmul(self.dtype)));
            Destination::Epilogue(builder.kernel(extents, extents.len() - 1, body))
        })
    }

    fn case(
        &self,
        name: &str,
        destination: impl FnOnce(&mut ProgramBuilder, &[usize]) -> Destination,
    ) -> Case {
        let Self { dtype, operands, precision, batch, mnk: [m, n, k], strides } = self;
        let extents = |rows: usize, columns: usize| [&batch[..], &[rows, columns]].concat();
        let mut builder = ProgramBuilder::default();
        let a = builder.strided(Role::Input, operands[0], &extents(*m, *k), &strides[0]);
        let b = builder.strided(Role::Frozen, operands[1], &extents(*k, *n), &strides[1]);
        let destination = destination(&mut builder, &extents(*m, *n));
        let matmul = Matmul {
            batch: batch.clone(),
            m: *m,
            n: *n,
            k: *k,
            a,
            b,
            ragged: None,
            precision: *precision,
            accumulator: *dtype,
            destination,
        };
        let name = format!("{name} {operands:?} {batch:?} {m}x{n}x{k} {strides:?}");
        builder.finish(name, (*k as f64).sqrt(), vec![Step::Matmul(matmul)])
    }
}

pub(crate) fn transposes() -> impl Iterator<Item = [bool; 3]> {
    (0..8).map(|bits| [bits & 1 != 0, bits & 2 != 0, bits & 4 != 0])
}

/// Ragged, skinny, deep and batched matmuls in every layout.
pub fn shapes() -> impl Iterator<Item = Case> {
    let ragged = (1..=35).map(|size| [size % 15 + 1, size, size % 11 + 1]);
    let skinny = [1, 2, 8, 10].into_iter().flat_map(|few| [[70, few, 90], [few, 70, 90], [70, 90, few]]);
    let large = [[1, 1, 5000], [3, 5, 9001], [16, 27, 3000], [50, 70, 600], [16, 600, 70], [301, 290, 17]];
    let gradients = [[40, 24, 512], [21, 40, 1100]];
    let single = (ragged.chain(skinny).chain(large).chain(gradients))
        .flat_map(|mnk| transposes().map(move |transposed| MatmulCase::new(F32, &[], mnk, transposed)));
    let batched = transposes().flat_map(|transposed| {
        [
            MatmulCase::new(F32, &[2, 5], [19, 33, 12], transposed),
            MatmulCase::new(F32, &[300], [2, 3, 2], transposed),
            MatmulCase::new(F32, &[2, 3, 13], [19, 48, 17], transposed),
            MatmulCase::new(F64, &[5], [8, 12, 30], transposed),
            MatmulCase::new(F64, &[2], [9, 21, 300], transposed),
        ]
    });
    let strided = |batch: &[usize], mnk, strides: [&[isize]; 3]| MatmulCase {
        dtype: F32,
        operands: [F32; 2],
        precision: F32,
        batch: batch.to_vec(),
        mnk,
        strides: strides.map(<[isize]>::to_vec),
    };
    let special = [
        // Attention, with heads inside each position's row.
        strided(&[2, 3], [64, 64, 32], [&[6144, 32, 96, 1], &[6144, 32, 1, 96], &[12288, 4096, 64, 1]]),
        strided(&[2, 3], [64, 32, 64], [&[12288, 4096, 64, 1], &[6144, 32, 96, 1], &[6144, 32, 96, 1]]),
        strided(&[4], [10, 20, 30], [&[300, 30, 1], &[0, 20, 1], &[200, 20, 1]]),
        strided(&[], [13, 21, 17], [&[-40, 2], &[3, -60], &[2, 30]]),
        strided(&[3], [13, 21, 17], [&[0, 0, 1], &[1, 3, 0], &[1, -3, 40]]),
    ];
    single.chain(batched).chain(special).map(|shape| shape.stored())
}

/// Matmuls that feed a kernel.
pub fn epilogues() -> impl Iterator<Item = Case> {
    let sizes: [(&[usize], _); 9] = [
        (&[], [1, 1, 1]),
        (&[], [7, 19, 5]),
        (&[], [100, 1, 40]),
        (&[], [5, 6, 4000]),
        (&[], [37, 50, 600]),
        (&[], [21, 40, 1100]),
        (&[], [150, 290, 20]),
        (&[2, 3], [20, 33, 16]),
        (&[2, 25], [14, 32, 20]),
    ];
    sizes.into_iter().flat_map(|(batch, mnk)| {
        transposes().take(4).flat_map(move |transposed| {
            let shape = MatmulCase::new(F32, batch, mnk, transposed);
            let [m, n, _] = mnk;
            [
                shape.with_epilogue("bias and gelu", formulas::bias_gelu),
                shape.with_epilogue("adamw", |k, matmul| formulas::adamw(k, matmul * 0.01)),
                shape.with_epilogue("added in place", |k, matmul| {
                    let total = k.view(Role::State, F32, &k.per_point());
                    (k.load(&total) + matmul).write(&total, None);
                }),
                shape.with_epilogue("added elsewhere", |k, matmul| (k.floats() + matmul).output()),
                shape.with_epilogue("masked and transposed", |k, matmul| {
                    let keep = k.index(DType::I64, 0, &k.per_column());
                    let keep = keep.binary(Binary::Le, k.index(DType::I64, 0, &k.per_row()));
                    let value = keep.select(matmul + k.input(F32, &k.per_row()), matmul.like(-1.0));
                    value.store(&matrix_strides(batch, m, n, true));
                }),
                MatmulCase::new(F64, batch, mnk, transposed)
                    .with_epilogue("bias and gelu", formulas::bias_gelu),
            ]
        })
    })
}

/// Half operands, also beside `F32` ones, for the back ends that widen them.
pub fn halves() -> impl Iterator<Item = Case> {
    let sizes =
        [[1, 40, 30], [3, 5, 900], [7, 9, 11], [50, 70, 300], [101, 37, 17], [9, 600, 41], [16, 27, 2100]];
    let types = [[BF16, BF16], [F16, F16], [BF16, F32], [F32, F16], [F16, BF16]];
    let shapes = sizes.into_iter().flat_map(|mnk| transposes().map(move |layout| (mnk, layout)));
    shapes.zip(types.into_iter().cycle()).enumerate().flat_map(|(at, ((mnk, layout), operands))| {
        let batch = if at % 3 == 0 { &[2][..] } else { &[] };
        let case = MatmulCase { operands, ..MatmulCase::new(F32, batch, mnk, layout) };
        [case.stored(), case.with_epilogue("narrowed", |_, matmul| matmul.cast(BF16).output())]
    })
}

/// Two operands of `BF16`, with even and odd depths and strides, which decide how their pairs are read.
pub fn of_bf16() -> impl Iterator<Item = Case> {
    let sizes = [
        [7, 9, 2],
        [7, 9, 11],
        [50, 70, 600],
        [13, 130, 513],
        [101, 38, 18],
        [9, 600, 40],
        [16, 28, 2101],
        [290, 35, 530],
        [55, 80, 600],
    ];
    let shapes = sizes.into_iter().flat_map(|mnk| transposes().map(move |layout| (mnk, layout)));
    shapes.enumerate().map(|(at, (mnk, layout))| {
        let batch = if at % 5 == 0 { &[2][..] } else { &[] };
        let case = MatmulCase { operands: [BF16; 2], ..MatmulCase::new(F32, batch, mnk, layout) };
        if at % 3 == 0 {
            case.with_epilogue("doubled", |_, matmul| (matmul * 2.0).output())
        } else if mnk[1].is_multiple_of(16) {
            case.with_epilogue("rounded", |_, matmul| matmul.cast(BF16).output())
        } else {
            case.stored()
        }
    })
}

/// Floats that may be rounded to `BF16`. The expected results are for a unit that does so.
pub fn rounded() -> impl Iterator<Item = Case> {
    let sizes = [[25, 33, 1], [50, 70, 600], [27, 130, 513], [101, 38, 18], [26, 600, 41], [290, 35, 2101]];
    let types = [[BF16, F32], [F32, BF16], [F32, F32]];
    let shapes = sizes.into_iter().flat_map(|mnk| transposes().map(move |layout| (mnk, layout)));
    let dense = shapes.map(|(mnk, layout)| MatmulCase::new(F32, &[], mnk, layout));
    let strides = [vec![-40, 2], vec![3, -60], vec![2, 60]];
    let apart = MatmulCase { strides, ..MatmulCase::new(F32, &[], [29, 31, 17], [false; 3]) };
    (dense.chain([apart]).zip(types.into_iter().cycle()))
        .map(|(case, operands)| MatmulCase { operands, precision: BF16, ..case }.stored())
}
