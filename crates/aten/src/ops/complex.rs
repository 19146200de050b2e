//! Operators on complex tensors. A complex tensor is stored as a real one with a last axis of size 2, and
//! so is its gradient, which is PyTorch's convention.

use std::sync::LazyLock;

use anfora_ir::ops::{ComplexParts, with_gradient_of};
use anfora_ir::{DType, Dim, Val};
use rustc_hash::FxHashMap;

use super::arithmetic::atan2;
use super::reduce::{axes, norm};
use super::{AtenLowering, AtenTable, LowerViews, base_name};
use crate::call::{AtenCall, AtenValue};
use crate::view::ViewStep;

/// These treat the two parts alike and keep them apart, so their real lowering serves each.
const LINEAR: &str = "add sub rsub neg sum mean cumsum clone to _to_copy type_as lift_fresh_copy copy fill \
    zero zeros zeros_like new_zeros empty empty_like empty_strided new_empty new_empty_strided full full_like \
    new_full cat stack flip roll repeat constant_pad_nd tril triu index index_select gather where masked_fill \
    slice_scatter select_scatter diagonal_scatter";

/// The arguments of those that hold data, and not positions or factors.
const DATA: &[&str] = &["self", "other", "tensors", "src", "value", "fill_value"];

const TABLE: AtenTable = &[
    (LINEAR, part_by_part),
    ("ones ones_like new_ones", |c| match c.gives_complex() {
        true => ComplexParts::real(c.b.full(c.dtype(), c.shape(), 1)).pairs(),
        false => c.b.full(c.dtype(), c.shape(), 1),
    }),
    ("complex", |c| pairs(c, ComplexParts::new(c.number(0), c.number(1)))),
    ("polar", |c| {
        pairs(c, {
            // PyTorch's gradient takes its direction from the result.
            polar(with_gradient_of(c.number(0).abs(), c.number(0)), c.number(1))
        })
    }),
    ("mul", |c| pairs(c, c.parts(0).times(c.parts(1), |a, b| a * b))),
    ("matmul mm bmm mv dot", |c| pairs(c, c.parts(0).times(c.parts(1), Val::matmul))),
    ("div", |c| match c.parts(1) {
        _ if c.has("rounding_mode") => c.refuse("with rounding"),
        ComplexParts { re, im: None } => pairs(c, c.parts(0).map(|part| part / re)),
        divisor => pairs(c, c.parts(0).times(reciprocal(divisor), |a, b| a * b)),
    }),
    ("reciprocal", |c| pairs(c, reciprocal(c.parts(0)))),
    ("conj_physical _conj_physical", |c| pairs(c, conjugate(c.parts(0)))),
    ("exp", |c| pairs(c, polar(c.parts(0).re.exp(), imaginary(c.parts(0))))),
    ("abs", |c| magnitude(c.parts(0))),
    ("angle", |c| atan2(imaginary(c.parts(0)), c.parts(0).re)),
    ("linalg_vector_norm", |c| norm(magnitude(c.parts(0)), c.real("ord"), axes(c), c.flag("keepdim"))),
    ("_fft_c2c", |c| pairs(c, transform(c, c.parts(0), &c.axes("dim"), !c.flag("forward")))),
    ("_fft_r2c", |c| {
        let (x, mut axes) = (c.parts(0), c.axes("dim"));
        let Some(last) = axes.pop() else { return c.refuse("without an axis") };
        let length = x.re.dim(last);
        let spectrum = x.dft(last, &length, &c.shape()[last], false).map(|part| normalized(c, part, &length));
        pairs(c, transform(c, spectrum, &axes, false))
    }),
    ("_fft_c2r", |c| {
        let mut axes = c.axes("dim");
        let Some(last) = axes.pop() else { return c.refuse("without an axis") };
        let length = &c.shape()[last];
        normalized(c, transform(c, c.parts(0), &axes, true).inverse_dft_to_real(last, length), length)
    }),
];

/// Each gives the steps on the stored tensor. The views of real tensors serve too, through [`ViewStep::of_pairs`].
const VIEWS: AtenTable<LowerViews> = &[
    ("view_as_real view_as_complex", |_| vec![Vec::new()]),
    ("real", |c| vec![vec![ViewStep::slice(c.shape().len(), Dim::ZERO, Dim::ONE, 1)]]),
    ("imag", |c| vec![vec![ViewStep::slice(c.shape().len(), Dim::ONE, Dim::ONE, 1)]]),
    ("conj _conj", |_| vec![vec![ViewStep::Conjugate]]),
    ("matrix_H", |c| {
        let rank = c.shape().len();
        vec![vec![ViewStep::transpose((0..rank).rev().chain([rank])), ViewStep::Conjugate]]
    }),
];

/// The operators that make a complex tensor from real ones.
pub const MAKERS: &[&str] = &["complex", "polar", "view_as_complex", "_fft_r2c"];

static LOWERINGS: LazyLock<FxHashMap<&str, AtenLowering>> = LazyLock::new(|| {
    let values = TABLE.iter().map(|&(names, lower)| (names, AtenLowering::Value(lower)));
    let rows = values.chain(VIEWS.iter().map(|&(names, lower)| (names, AtenLowering::Views(lower))));
    rows.flat_map(|(names, lower)| names.split(' ').map(move |name| (name, lower))).collect()
});

/// The lowering of a call that takes or gives anything complex.
pub fn find(operator: &str) -> Option<AtenLowering> {
    let is_real_view = matches!(super::find(operator), Some(AtenLowering::Views(_)));
    LOWERINGS
        .get(base_name(operator))
        .copied()
        .or(is_real_view.then_some(AtenLowering::Views(views_of_pairs)))
}

fn views_of_pairs(c: &AtenCall<'_, '_>) -> Vec<Vec<ViewStep>> {
    let Some(AtenLowering::Views(views)) = super::find(c.operator) else { return Vec::new() };
    let lift = |steps: Vec<ViewStep>| steps.into_iter().map(ViewStep::of_pairs).collect();
    views(&c.with_arguments(|_, value| part_of(value, 0))).into_iter().map(lift).collect()
}

/// The real part of an argument, or with `which` 1 its imaginary part.
fn part_of<'a, 'g>(value: &AtenValue<'a, 'g>, which: usize) -> AtenValue<'a, 'g> {
    match value {
        AtenValue::Pairs(pairs) => AtenValue::Tensor(pairs.index(-1, which)),
        AtenValue::Complex(parts) => AtenValue::Real(parts[which]),
        AtenValue::List(items) => AtenValue::List(items.iter().map(|item| part_of(item, which)).collect()),
        real if which == 0 => real.clone(),
        AtenValue::Tensor(x) => AtenValue::Tensor(x.zeros_like()),
        AtenValue::None => AtenValue::None,
        _ => AtenValue::Real(0.0),
    }
}

fn part_by_part<'g>(c: &AtenCall<'_, 'g>) -> Val<'g> {
    let Some(AtenLowering::Value(lower)) = super::find(c.operator) else {
        return c.refuse("on complex numbers");
    };
    let part = |which| {
        let pick =
            |name: &str, value: &_| if DATA.contains(&name) { part_of(value, which) } else { value.clone() };
        lower(&c.with_arguments(pick)).cast(c.results[0].dtype)
    };
    match c.results[0].dtype {
        _ if c.gives_complex() => ComplexParts::new(part(0), part(1)).pairs(),
        // A conversion to a real type drops the imaginary part.
        dtype if dtype.is_float() => part(0),
        _ => c.refuse("from complex numbers to this type"),
    }
}

/// The call's result, as it is stored.
fn pairs<'g>(c: &AtenCall<'_, 'g>, z: ComplexParts<'g>) -> Val<'g> {
    z.map(|part| part.broadcast(c.shape())).pairs()
}

fn imaginary(z: ComplexParts<'_>) -> Val<'_> {
    z.im.unwrap_or_else(|| z.re.zeros_like())
}

fn conjugate(z: ComplexParts<'_>) -> ComplexParts<'_> {
    ComplexParts { im: z.im.map(|im| -im), ..z }
}

fn polar<'g>(radius: Val<'g>, angle: Val<'g>) -> ComplexParts<'g> {
    ComplexParts::new(radius * angle.cos(), radius * angle.sin())
}

/// Like the angle, it has no gradient at zero. Dividing by the larger part keeps the squares in range.
fn magnitude(z: ComplexParts<'_>) -> Val<'_> {
    let larger = z.re.abs().max(imaginary(z).abs()).stop_gradient();
    let scale = (larger.greater(0) & larger.less(f64::INFINITY)).select(larger, 1);
    super::reduce::root((z.re / scale).square() + (imaginary(z) / scale).square(), 2.0) * scale
}

fn reciprocal(z: ComplexParts<'_>) -> ComplexParts<'_> {
    let size = magnitude(z);
    conjugate(z).map(|part| part / size / size)
}

fn transform<'g>(
    c: &AtenCall<'_, 'g>,
    z: ComplexParts<'g>,
    axes: &[usize],
    inverse: bool,
) -> ComplexParts<'g> {
    axes.iter().fold(z, |z, &axis| {
        let length = z.re.dim(axis);
        z.dft(axis, &length, &length, inverse).map(|part| normalized(c, part, &length))
    })
}

/// The argument `normalization` is the power of the length's root by which a transform is divided.
fn normalized<'g>(c: &AtenCall<'_, 'g>, x: Val<'g>, length: &Dim) -> Val<'g> {
    let length = c.b.size(DType::F64, length);
    match c.int("normalization") {
        0 => x,
        1 => x * length.rsqrt().cast(x.dtype()),
        _ => x * (1.0 / length).cast(x.dtype()),
    }
}
