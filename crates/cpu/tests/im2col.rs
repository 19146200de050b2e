//! Matmuls that read a convolution's windows where they lie.

use anfora_conformance::{Case, ProgramBuilder, Rng};
use anfora_core::DType::{self, BF16, F32};
use anfora_core::{Tensor, contiguous_strides};
use anfora_cpu::{Bf16Unit, Cpu};
use anfora_program::{Destination, Matmul, Place, Role, Step, View};

use crate::conformance::{check, check_in_unit, executors, seeds};

/// What the matmul makes of the windows.
#[derive(Clone, Copy, Debug)]
enum Product {
    Result,
    FilterGradient,
    TransposedGradient,
}

/// What else happens to the memory.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Setting {
    Plain,
    /// A later step reads the copy.
    KeptCopy,
    /// The matmul's result takes the room of the images.
    ReusedSource,
    /// The last output shows what the copy's room holds. It was filled with ones.
    Watched,
}

#[derive(Clone, Copy, Debug)]
struct Convolution {
    dtype: DType,
    product: Product,
    groups: usize,
    /// Images, and the result's height and width.
    positions: [usize; 3],
    window: [usize; 2],
    channels: usize,
    outputs: usize,
    stride: usize,
    dilation: usize,
}

fn copy(builder: &mut ProgramBuilder, extents: &[usize], from: &View, to: &View) -> Step {
    Step::Kernel(builder.kernel(extents, extents.len() - 1, |k| k.load(from).write(to, None)))
}

fn temporary(builder: &mut ProgramBuilder, dtype: DType, extents: &[usize]) -> View {
    let buffer = builder.temporary(dtype, extents.iter().product());
    View { buffer, offset: 0, strides: contiguous_strides(extents) }
}

/// Another buffer, which starts where this one does.
fn in_room_of(builder: &mut ProgramBuilder, other: &View, dtype: DType, extents: &[usize]) -> View {
    let view = temporary(builder, dtype, extents);
    let place = builder.program.buffer(other.buffer).place.clone();
    builder.program.buffers[view.buffer.index()].place = place;
    view
}

impl Convolution {
    fn random(seed: u64, dtype: DType) -> Self {
        let rng = &mut Rng(seed);
        Self {
            dtype,
            product: rng.pick(&[Product::Result, Product::FilterGradient, Product::TransposedGradient]),
            groups: rng.pick(&[1, 1, 2]),
            positions: [1 + rng.below(2), 1 + rng.below(12), rng.pick(&[1, 2, 7, 16, 45])],
            window: [1 + rng.below(3), 1 + rng.below(5)],
            channels: rng.pick(&[3, 8, 16, 16, 21, 24, 32, 112]),
            outputs: rng.pick(&[5, 16, 40, 70]),
            stride: 1 + rng.below(2),
            dilation: rng.pick(&[1, 1, 2]),
        }
    }

    fn case(self, setting: Setting) -> Case {
        let Self { dtype, groups, positions, window, channels, outputs, stride, dilation, .. } = self;
        let side = |axis: usize| (positions[axis + 1] - 1) * stride + (window[axis] - 1) * dilation + 1;
        let (mut builder, images) =
            (ProgramBuilder::default(), [groups, positions[0], side(0), side(1), channels]);
        let (given, x) =
            (builder.dense(Role::Input, dtype, &images), temporary(&mut builder, dtype, &images));
        let mut steps = vec![copy(&mut builder, &images, &given, &x)];

        let extents = [&[groups][..], &positions, &window, &[channels]].concat();
        let moved = |by: usize| [2, 3].map(|axis| x.strides[axis] * by as isize);
        let strides = [&x.strides[..2], &moved(stride), &moved(dilation), &[1]].concat();
        let windows = temporary(&mut builder, dtype, &extents);
        let watched = in_room_of(&mut builder, &windows, dtype, &extents);
        if setting == Setting::Watched {
            let ones = builder.kernel(&extents, 0, |k| k.constant(F32, 1).cast(dtype).write(&watched, None));
            steps.push(Step::Kernel(ones));
        }
        steps.push(copy(&mut builder, &extents, &View { strides, ..x.clone() }, &windows));

        let (rows, terms) = (positions.iter().product(), window[0] * window[1] * channels);
        let matrices = View { strides: contiguous_strides(&[groups, rows, terms]), ..windows.clone() };
        let transposed = |view: View| View { strides: [0, 2, 1].map(|at| view.strides[at]).into(), ..view };
        let mut other = |rows: usize| builder.dense(Role::Input, dtype, &[groups, rows, outputs]);
        let (a, b, [m, n, k]) = match self.product {
            Product::Result => (matrices, other(terms), [rows, outputs, terms]),
            Product::FilterGradient => (transposed(other(rows)), matrices, [outputs, terms, rows]),
            Product::TransposedGradient => (transposed(matrices), other(rows), [terms, outputs, rows]),
        };
        let sums = match setting {
            Setting::ReusedSource => {
                // The result may be the larger, and must not reach the copy.
                builder.program.buffers[x.buffer.index()].place = Place::Arena(
                    builder.program.arena_bytes.next_multiple_of(anfora_program::ARENA_ALIGNMENT),
                );
                builder.temporary(dtype, images.iter().product());
                in_room_of(&mut builder, &x, F32, &[groups, m, n])
            }
            _ => temporary(&mut builder, F32, &[groups, m, n]),
        };
        let (batch, destination) = (vec![groups], Destination::Store(sums.clone()));
        let (precision, accumulator) = (dtype, F32);
        steps.push(Step::Matmul(Matmul {
            batch,
            m,
            n,
            k,
            a,
            b,
            ragged: None,
            precision,
            accumulator,
            destination,
        }));

        let mut show = |view: &View, extents: &[usize]| {
            steps.push(Step::Kernel(builder.kernel(extents, 0, |k| k.load(view).output())));
        };
        show(&sums, &[groups, m, n]);
        match setting {
            Setting::KeptCopy => show(&windows, &extents),
            Setting::Watched => show(&watched, &extents),
            Setting::Plain | Setting::ReusedSource => {}
        }
        builder.finish(format!("{self:?} {setting:?}"), (k as f64).sqrt(), steps)
    }
}

fn cases(dtype: DType) -> impl Iterator<Item = Case> {
    let settings = [Setting::Plain, Setting::Plain, Setting::Plain, Setting::KeptCopy, Setting::ReusedSource];
    seeds(100)
        .zip(settings.into_iter().cycle())
        .map(move |(seed, it)| Convolution::random(seed, dtype).case(it))
}

/// Each kind of processor that can skip a copy of this type.
fn processors(dtype: DType) -> Vec<Cpu> {
    match dtype {
        BF16 => [Bf16Unit::ModelOfAvx512, Bf16Unit::Avx512]
            .into_iter()
            .filter_map(|unit| Cpu::default().with_bf16_unit(unit))
            .collect(),
        _ => executors().into_iter().map(Cpu::new).collect(),
    }
}

#[test]
fn random_convolutions() {
    check(cases(F32));
    for unit in [Bf16Unit::ModelOfAvx512, Bf16Unit::Avx512, Bf16Unit::Neon] {
        check_in_unit(unit, cases(BF16));
    }
}

#[test]
fn a_copy_is_skipped_and_no_bit_changes() {
    let products = [Product::Result, Product::FilterGradient, Product::TransposedGradient];
    for (dtype, product) in
        [(F32, products[0]), (F32, products[1])].into_iter().chain(products.map(|it| (BF16, it)))
    {
        let (positions, window) = ([2, 9, 21], [3, 3]);
        let convolution = Convolution {
            dtype,
            product,
            groups: 1,
            positions,
            window,
            channels: 64,
            outputs: 64,
            stride: 1,
            dilation: 1,
        };
        for cpu in processors(dtype) {
            let [skipped, kept]: [Vec<Tensor>; 2] = [Setting::Watched, Setting::KeptCopy]
                .map(|it| convolution.case(it).run(&cpu).unwrap().arguments);
            let ([.., sums, room], [.., expected, windows]) = (&skipped[..], &kept[..]) else {
                unreachable!()
            };
            // A state buffer has 16 spare elements.
            let is_untouched = |x: &Tensor| x.scalars().take(x.len() - 16).all(|it| it.as_f64() == 1.0);
            assert!(is_untouched(room) && !is_untouched(windows), "{convolution:?} on {cpu:?}");
            assert!(sums == expected, "{convolution:?} on {cpu:?}");
        }
    }
}
