//! Fixed cases of one kernel each.

use anfora_core::DType::{self, BF16, Bool, F16, F32, F64, I32, I64};
use anfora_core::{Binary, Reduction, Scalar, Unary};
use anfora_program::{Inst, Role, View};

use crate::{Case, KernelBuilder, KernelVal, formulas};

const TAPS: usize = 16;
const COMPUTED: [DType; 5] = [Bool, I32, I64, F32, F64];

/// Values at which functions and casts go wrong.
fn edge_values(dtype: DType) -> Vec<Scalar> {
    let sizes =
        [0.0, 1e-30, 1e-6, 0.3, 0.5, 0.9, 1.0, 1.5, 2.5, 3.0, 7.25, 20.0, 80.0, 200.0, 3e9, 1e19, 3e38];
    let integers =
        [0, 1, 2, 3, 7, 31, 32, 33, 64, 1000, 0x7fff_ffff, 0x8000_0000, 1 << 40, i64::MAX, i64::MIN];
    match dtype {
        Bool => vec![false.into(), true.into()],
        I32 | I64 => integers.into_iter().flat_map(|x| [x, x.wrapping_neg()]).map(Scalar::Int).collect(),
        _ => (sizes.into_iter().chain([f64::INFINITY]).flat_map(|x| [x, -x]).chain([f64::NAN]))
            .map(Scalar::Float)
            .collect(),
    }
}

/// A function of edge values, both along a row and down the rows.
fn on_edges(name: String, dtype: DType, function: impl Fn(KernelVal) -> KernelVal) -> Case {
    let values = edge_values(dtype);
    Case::of_kernel(name, 0.0, &[values.len(); 2], 1, |k| {
        function(k.listed(dtype, &values, &[0, 1])).output();
        function(k.listed(dtype, &values, &[1, 0])).store(&[1, 0]);
    })
}

/// Every function on every type, at zeros, infinities, NaN and extremes.
pub fn functions() -> impl Iterator<Item = Case> {
    COMPUTED.into_iter().flat_map(|dtype| {
        let unary = Unary::ALL.iter().filter(move |f| f.domain().contains(dtype));
        let binary = Binary::ALL.iter().filter(move |f| f.domain().contains(dtype));
        let unary = unary.map(move |&f| on_edges(format!("{} {dtype}", f.name()), dtype, |x| x.unary(f)));
        unary.chain(binary.map(move |&f| {
            let values = edge_values(dtype);
            Case::of_kernel(format!("{} {dtype}", f.name()), 0.0, &[values.len(); 2], 1, |k| {
                let (down, along) = (k.listed(dtype, &values, &[1, 0]), k.listed(dtype, &values, &[0, 1]));
                down.binary(f, along).output();
                along.binary(f, down.like(3)).output();
                down.binary(f, down.like(2)).store(&[1, 0]);
            })
        }))
    })
}

/// Every cast, at the same values.
pub fn casts() -> impl Iterator<Item = Case> {
    DType::ALL.into_iter().flat_map(|from| {
        DType::ALL.into_iter().map(move |to| on_edges(format!("cast {from} to {to}"), from, |x| x.cast(to)))
    })
}

type NamedKernel = (&'static str, f64, fn(&KernelBuilder));

const FORMULAS: [NamedKernel; 8] = [
    ("adamw", 1.0, |k| formulas::adamw(k, k.floats())),
    ("bias and gelu", 1.0, |k| formulas::bias_gelu(k, k.floats())),
    ("gelu backward", 1.0, formulas::gelu_backward),
    ("softmax", 0.1, formulas::softmax),
    ("layer norm", 2.0, formulas::layer_norm),
    ("layer norm backward", 8.0, formulas::layer_norm_backward),
    ("cross-entropy", 1.0, formulas::cross_entropy),
    ("dropout", 0.0, formulas::dropout),
];

/// The usual kernels of a step at every tail length, and at sizes that threads divide.
pub fn tails() -> impl Iterator<Item = Case> {
    let shapes = (1..=67).chain([127, 128, 129]).map(|length| [3, length]);
    shapes
        .chain([[1, 1], [1, 20011], [3, 9001], [130, 257], [4099, 1], [2500, 3], [1031, 10], [1024, 12]])
        .flat_map(|extents| {
            FORMULAS.map(|(name, scale, formula)| Case::of_kernel(name, scale, &extents, 1, formula))
        })
}

fn lookup(k: &KernelBuilder, dtype: DType, index: KernelVal, strides: &[isize], stride: isize) {
    // Random indices run from -20 to 20, so both ends are clamped.
    let extent = 13;
    let (extents, reach) = ([&k.extents[..], &[extent]].concat(), [strides, &[stride]].concat());
    let mut view = k.builder.borrow_mut().strided(Role::Frozen, dtype, &extents, &reach);
    view.strides.pop();
    k.push(Inst::Gather { view, index: index.value, extent, stride }).output();
}

/// Transposes, broadcasts, steps, reversals, gathers and indices.
pub fn layouts() -> impl Iterator<Item = Case> {
    let shapes =
        [[1, 1, 1], [2, 3, 5], [3, 17, 40], [5, 70, 67], [40, 30, 2], [70, 9, 33], [3, 2, 50], [7, 3, 90]];
    let boxes = shapes.into_iter().flat_map(|extents| (0..3).map(move |row_axis| (extents, row_axis)));
    boxes.flat_map(|(extents, row_axis)| {
        let [a, b, c] = extents.map(|extent| extent as isize);
        let case = |name: String, body: &dyn Fn(&KernelBuilder)| {
            Case::of_kernel(name, 1.0, &extents, row_axis, body)
        };
        let mut cases = Vec::new();
        for dtype in [F32, Bool, I64, F16, BF16] {
            cases.push(case(format!("transpose {dtype}"), &|k| k.input(dtype, &[b * c, 1, b]).output()));
            cases.push(case(format!("strided {dtype}"), &|k| {
                k.input(dtype, &[-1, 2 * a * c, -2 * a]).store(&[1, -a, a * b]);
                k.input(dtype, &[c, 0, -1]).output();
            }));
            cases.push(case(format!("gather {dtype}"), &|k| {
                lookup(k, dtype, k.input(I64, &[b, 1, 0]), &[0, 0, 1], c);
                lookup(k, dtype, k.input(I32, &k.per_point()), &[13, 0, 0], -1);
                lookup(k, dtype, k.input(I64, &[0, 0, 1]), &[13 * b, 13, 0], 1);
                lookup(k, dtype, k.input(I32, &k.uniform()), &[b, 1, 0], a * b);
            }));
        }
        cases.push(case("transposed three ways, in place and summed".into(), &|k| {
            let (state, half) = (k.view(Role::State, F32, &[1, a * c, a]), k.input(BF16, &[0, 1, b]));
            let sum = k.load(&state) + half.cast(F32) * k.floats();
            sum.write(&state, None);
            sum.cast(F16).store(&[b * c, 1, b]);
            sum.accumulate(Reduction::Sum, &k.per_column());
        }));
        for dtype in [F32, BF16] {
            cases.push(case(format!("more taps than pointers {dtype}"), &|k| {
                // Each is a row of its own in one buffer.
                let [from, to] = [Role::Input, Role::State].map(|role| {
                    k.builder.borrow_mut().strided(
                        role,
                        dtype,
                        &[TAPS, extents[0], extents[1], extents[2]],
                        &[a * b * c, b * c, c, 1],
                    )
                });
                let tap = |all: &View, at: usize| View {
                    offset: at * (a * b * c) as usize,
                    strides: k.per_point(),
                    ..*all
                };
                let taps = (0..TAPS).map(|at| k.load(&tap(&from, at)).cast(F32));
                let sum = taps.reduce(|sum, tap| sum + tap).unwrap_or_else(|| k.floats());
                [0, 1].into_iter().for_each(|at| sum.cast(dtype).write(&tap(&to, at), None));
            }));
        }
        cases.push(case("broadcast".into(), &|k| {
            (k.input(F32, &[1, 0, 0]) + k.input(F32, &[0, 1, 0]) * k.input(BF16, &[c, 0, 1]).cast(F32))
                .output();
            k.constant(F32, 2.5).output();
        }));
        cases.push(case("index".into(), &|k| {
            let causal = k.index(I64, 0, &[0, 0, 1]).binary(Binary::Le, k.index(I64, 1, &[0, 1, 0]));
            causal.select(k.floats(), k.constant(F32, f64::NEG_INFINITY)).output();
            k.index(I32, i64::from(i32::MAX) - 9, &[7, -3, 1 << 28]).output();
            k.index(I64, 1 << 40, &[-7, 1 << 33, 5]).output();
            k.index(I64, -3, &[1, 2, 3]).cast(F32).output();
        }));
        cases
    })
}

/// Reductions along rows, across them and both, from many short rows to one long one.
pub fn reductions() -> impl Iterator<Item = Case> {
    let boxes: [([usize; 3], usize); 12] = [
        ([1, 1, 1], 2),
        ([2, 3, 13], 2),
        ([4, 5, 33], 1),
        ([3, 4, 9], 0),
        ([40, 50, 3], 2),
        ([700, 3, 1], 2),
        ([2, 520, 5], 2),
        ([3, 100, 70], 2),
        ([30, 7, 100], 2),
        ([1, 2, 20001], 2),
        ([1, 1, 70001], 2),
        ([9, 50, 41], 0),
    ];
    let kinds =
        [F32, F64, I32, I64].into_iter().flat_map(|dtype| Reduction::ALL.iter().map(move |&r| (dtype, r)));
    let cases = kinds.flat_map(move |(dtype, reduction)| {
        let is_float_product = dtype.is_float() && reduction == Reduction::Product;
        // A long product of floats gathers a rounding error for each factor.
        let is_fair =
            move |points: usize| points < 100 || !is_float_product && (dtype == F32 || points < 7000);
        boxes.into_iter().filter(move |(extents, _)| is_fair(extents.iter().product())).map(
            move |(extents, row_axis)| {
                let scale = (extents.iter().product::<usize>() as f64).sqrt();
                Case::of_kernel(format!("{} {dtype}", reduction.name()), scale, &extents, row_axis, |k| {
                    let x = k.input(dtype, &k.per_point());
                    let total = x.reduce(reduction);
                    total.store(&k.per_row());
                    total.accumulate(reduction, &k.uniform());
                    x.accumulate(reduction, &k.per_column());
                    x.accumulate(reduction, &k.strides_where(|axis| axis != 0 || axis >= row_axis));
                    total.accumulate(reduction, &k.strides_where(|axis| axis == 0 && axis < row_axis));
                })
            },
        )
    });
    // Normalisation over short rows of channels, with its sums.
    let channels = [[1, 1024, 16], [3, 520, 10], [2, 2048, 3]].map(|extents| {
        Case::of_kernel("channels", 50.0, &extents, 2, |k| {
            let centred = k.floats() - k.input(F32, &[0, 0, -1]);
            k.input(Bool, &k.per_column())
                .select(centred, k.index(I32, 5, &k.per_point()).cast(F32) * 1e-4)
                .output();
            (centred * centred).accumulate(Reduction::Sum, &[0, 0, 2]);
            centred.accumulate(Reduction::Max, &k.per_column());
        })
    });
    let not_a_number = [Reduction::Max, Reduction::Min, Reduction::Sum].map(|reduction| {
        let values: Vec<Scalar> =
            (0..37 * 37).map(|at| if at % 76 == 0 { f64::NAN } else { -1.0 }.into()).collect();
        Case::of_kernel(format!("{} of nan", reduction.name()), 0.0, &[37, 37], 1, |k| {
            let x = k.listed(F32, &values, &[37, 1]);
            x.reduce(reduction).store(&[1, 0]);
            x.accumulate(reduction, &[0, 1]);
        })
    });
    // Terms of one sign show a sum whose error grows with its length.
    let long = [[1, 300_000], [300_000, 1], [40_000, 8]].into_iter().map(|extents| {
        Case::of_kernel("long sum", 0.0, &extents, 1, |k| {
            let x = k.floats() * 1e-3 + 0.1;
            x.reduce(Reduction::Sum).accumulate(Reduction::Sum, &[0, 0]);
            x.accumulate(Reduction::Sum, &[0, 1]);
        })
    });
    // A tile is several blocks along the first axis, and must clear its sums for all of them.
    let kept = Case::of_kernel("sum that keeps three axes", 30.0, &[64, 2, 4, 1024], 3, |k| {
        let x = k.floats();
        let below = x - x.reduce(Reduction::Max);
        (below - below.reduce(Reduction::Min)).accumulate(Reduction::Sum, &[1024, 65536, 0, 1]);
    });
    let tested = Case::of_kernel("tests of a single row's value", 1.0, &[80], 0, |k| {
        let largest = k.floats().reduce(Reduction::Max);
        largest.binary(Binary::Eq, largest.like(0)).output();
        largest.like(0.25).binary(Binary::Lt, largest).output();
    });
    let constant = Case::of_kernel("sum of a row's value", 1.0, &[5, 19], 1, |k| {
        k.input(F32, &[1, 0]).reduce(Reduction::Sum).store(&[1, 0]);
        k.constant(I64, 3).reduce(Reduction::Sum).accumulate(Reduction::Sum, &[0, 0]);
    });
    cases.chain(channels).chain(not_a_number).chain(long).chain([kept, tested, constant])
}
