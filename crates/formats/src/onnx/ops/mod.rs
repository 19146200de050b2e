//! The meaning of each ONNX operator, in the IR's operators.

mod control;
mod create;
mod elementwise;
mod index;
mod layer;
mod reduce;
mod view;

use std::sync::LazyLock;

use anfora_ir::Val;
use rustc_hash::FxHashMap;

use super::call::Call;
use crate::error::Outcome;

/// Builds a node's output, or a tuple of its outputs.
type Lowering = for<'g> fn(&Call<'_, 'g>) -> Outcome<Val<'g>>;

type Table = &'static [(&'static str, Lowering)];

const TABLES: &[Table] = &[
    control::TABLE,
    create::TABLE,
    elementwise::TABLE,
    index::TABLE,
    layer::TABLE,
    reduce::TABLE,
    view::TABLE,
];

static LOWERINGS: LazyLock<FxHashMap<&str, Lowering>> =
    LazyLock::new(|| TABLES.iter().copied().flatten().copied().collect());

pub(super) fn lookup(name: &str) -> Option<Lowering> {
    LOWERINGS.get(name).copied()
}

/// The standard operators that can be imported, sorted.
pub fn operator_names() -> Vec<&'static str> {
    let mut names: Vec<_> = LOWERINGS.keys().copied().collect();
    names.sort_unstable();
    names
}
