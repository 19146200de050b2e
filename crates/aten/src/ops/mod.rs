//! What each ATen operator means in the IR. The recorder decomposes those that are not listed.
//!
//! A lowering serves every overload of its operator, the in-place and `out=` forms too. It may return
//! a wider element type than PyTorch's, and may differ from it in axes of size 1.

mod activation;
mod arithmetic;
mod bounds;
pub mod complex;
mod convolution;
mod create;
mod ctc;
mod index;
mod layers;
mod linear_algebra;
mod loss;
mod matmul;
mod recurrent;
mod reduce;
mod resize;
mod shape;
mod special;

use std::sync::LazyLock;

use anfora_ir::{DType, Val};
use rustc_hash::FxHashMap;

use crate::call::AtenCall;
use crate::view::ViewStep;

/// Gives the result, or a tuple of them.
type Lower = for<'g> fn(&AtenCall<'_, 'g>) -> Val<'g>;

/// Gives the steps from the first argument to each result, but for a last reshape.
type LowerViews = fn(&AtenCall<'_, '_>) -> Vec<Vec<ViewStep>>;

/// Each row has the names of the operators that it serves, between spaces.
type AtenTable<T = Lower> = &'static [(&'static str, T)];

#[derive(Clone, Copy)]
pub enum AtenLowering {
    Value(Lower),
    Views(LowerViews),
    /// Has no result, and gives a check that can fail the run.
    Assertion(Lower),
}

/// Overloads that mean something else than the others of their name.
const OTHER_MEANINGS: &[&str] = &["view.dtype", "where.default"];

static LOWERINGS: LazyLock<FxHashMap<&str, AtenLowering>> = LazyLock::new(|| {
    let tables = [
        activation::TABLE,
        arithmetic::TABLE,
        bounds::TABLE,
        convolution::TABLE,
        create::TABLE,
        ctc::TABLE,
        index::TABLE,
        layers::TABLE,
        linear_algebra::TABLE,
        loss::TABLE,
        matmul::TABLE,
        recurrent::TABLE,
        reduce::TABLE,
        resize::TABLE,
        shape::TABLE,
        special::TABLE,
    ];
    let values = tables.into_iter().flatten().map(|&(names, lower)| (names, AtenLowering::Value(lower)));
    let views = shape::VIEWS.iter().map(|&(names, lower)| (names, AtenLowering::Views(lower)));
    let assertion = AtenLowering::Assertion(|c| {
        let what = format!("the assertion \"{}\" has failed: its negation", c.text("assert_msg"));
        (!c.operand(0, DType::Bool)).cast(DType::I32).check_range(0, 1, &what)
    });
    let expectation = AtenLowering::Assertion(|c| {
        let (found, expected) = (c.operand(0, DType::F64), c.operand(1, DType::F64));
        let differs = found.not_equal(expected) & expected.equal(expected);
        differs.cast(DType::I32).check_range(0, 1, "a value that Python has read is another: this test")
    });
    let length = AtenLowering::Assertion(|c| {
        c.operand(0, DType::I64).apply(anfora_ir::ops::Length { size: c.dim(1), bound: c.dim(2) })
    });
    values
        .chain(views)
        // An expected value of NaN is met by any.
        .chain([("_assert_async", assertion), ("anfora.expect", expectation), ("anfora.length", length)])
        .chain([(
            "_linalg_check_errors",
            AtenLowering::Assertion(|c| linear_algebra::check_info(c.stored(0))),
        )])
        .flat_map(|(names, lower)| names.split(' ').map(move |name| (name, lower)))
        .collect()
});

/// `add` for `add_.Tensor`.
pub fn base_name(operator: &str) -> &str {
    let name = operator.rsplit_once('.').map_or(operator, |(name, _)| name);
    if name.ends_with("__") { name } else { name.strip_suffix('_').unwrap_or(name) }
}

/// The name as PyTorch shows it.
pub fn qualified(operator: &str) -> String {
    if operator.matches('.').count() > 1 { operator.into() } else { format!("aten.{operator}") }
}

pub fn find(operator: &str) -> Option<AtenLowering> {
    // PyTorch's decompositions end in `prims`, whose arithmetic means what ATen's does.
    let is_arithmetic = |name: &&str| {
        arithmetic::TABLE.iter().any(|(names, _)| names.split(' ').any(|known| known == base_name(name)))
    };
    let operator = operator.strip_prefix("prims.").filter(is_arithmetic).unwrap_or(operator);
    let lowering = LOWERINGS.get(operator).or_else(|| LOWERINGS.get(base_name(operator)));
    lowering.copied().filter(|_| !OTHER_MEANINGS.contains(&operator))
}

/// Whether a tape may hold this operator, named with its overload as in `add_.Tensor`, on complex
/// arguments or on real ones.
pub fn is_supported(operator: &str, takes_complex: bool) -> bool {
    match takes_complex || complex::MAKERS.contains(&base_name(operator)) {
        true => complex::find(operator).is_some(),
        false => find(operator).is_some(),
    }
}
