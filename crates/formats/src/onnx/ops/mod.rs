//! The meaning of each ONNX operator, in the IR's operators.

mod attention;
mod control;
mod create;
mod elementwise;
mod index;
mod layer;
mod linear_attention;
mod loss;
mod matmul;
mod quantize;
mod recurrent;
mod reduce;
mod resample;
mod select;
mod sequence;
mod signal;
mod view;
mod window;

use std::sync::LazyLock;

use anfora_ir::Val;
use rustc_hash::FxHashMap;

use super::call::OnnxCall;
use crate::error::Fallible;

/// Builds a node's output, or a tuple of its outputs.
type OnnxLowering = for<'g> fn(&OnnxCall<'_, 'g>) -> Fallible<Val<'g>>;

type OnnxTable = &'static [(&'static str, OnnxLowering)];

/// Operators that compute. One that takes several of the IR's is written in `f32` for 16-bit floats, so that
/// it rounds once.
const ARITHMETIC: &[OnnxTable] = &[
    attention::TABLE,
    elementwise::TABLE,
    loss::TABLE,
    recurrent::TABLE,
    reduce::TABLE,
    resample::TABLE,
    signal::TABLE,
    window::TABLE,
];

/// Operators that see to their element types themselves.
const OTHERS: &[OnnxTable] = &[
    control::TABLE,
    create::TABLE,
    index::TABLE,
    layer::TABLE,
    linear_attention::TABLE,
    matmul::TABLE,
    quantize::TABLE,
    select::TABLE,
    sequence::TABLE,
    view::TABLE,
];

#[derive(Clone, Copy)]
pub(super) struct OnnxOperator {
    pub lowering: OnnxLowering,
    pub widens: bool,
}

static OPERATORS: LazyLock<FxHashMap<&str, OnnxOperator>> = LazyLock::new(|| {
    let rows = |tables: &'static [OnnxTable], widens| {
        tables
            .iter()
            .copied()
            .flatten()
            .map(move |&(name, lowering)| (name, OnnxOperator { lowering, widens }))
    };
    rows(ARITHMETIC, true).chain(rows(OTHERS, false)).collect()
});

pub(super) fn lookup(domain: &str, name: &str) -> Option<OnnxOperator> {
    match (domain, name) {
        ("com.microsoft", "MatMulNBits") => {
            Some(OnnxOperator { lowering: quantize::matmul_n_bits, widens: false })
        }
        _ => OPERATORS.get(name).copied().filter(|_| super::is_standard(domain)),
    }
}

/// The standard operators that can be imported, sorted.
pub fn operator_names() -> Vec<&'static str> {
    let mut names: Vec<_> = OPERATORS.keys().copied().collect();
    names.sort_unstable();
    names
}
