//! The meaning of each MindSpore operator, in the IR's operators.

mod elementwise;
mod layer;
mod optimizer;
mod tensor;
mod window;

use std::sync::LazyLock;

use anfora_ir::Val;
use rustc_hash::FxHashMap;

use super::call::MindirCall;
use crate::error::Fallible;

type MindirLowering = for<'g> fn(&MindirCall<'_, 'g>) -> Fallible<Val<'g>>;

/// Operators that mean the same share a row, with spaces between their names.
type MindirTable = &'static [(&'static str, MindirLowering)];

const TABLES: &[MindirTable] =
    &[elementwise::TABLE, layer::TABLE, optimizer::TABLE, tensor::TABLE, window::TABLE];

static LOWERINGS: LazyLock<FxHashMap<&str, MindirLowering>> = LazyLock::new(|| {
    let rows = TABLES.iter().copied().flatten();
    rows.flat_map(|&(names, lowering)| names.split(' ').map(move |name| (name, lowering))).collect()
});

pub(super) fn lookup(name: &str) -> Option<MindirLowering> {
    LOWERINGS.get(name).copied()
}

/// The operators on tensors that can be imported, sorted.
pub fn operator_names() -> Vec<&'static str> {
    let mut names: Vec<_> = LOWERINGS.keys().copied().collect();
    names.sort_unstable();
    names
}

/// The gradient of `forward` by each argument, which is what most of MindSpore's `Grad` operators give.
fn pullbacks<'g, const N: usize>(
    arguments: [Val<'g>; N],
    dy: Val<'g>,
    forward: impl FnOnce([Val<'g>; N]) -> Val<'g>,
) -> [Val<'g>; N] {
    let b = dy.builder();
    let gradients = b.vjp(
        &arguments,
        |_| true,
        |values| {
            let y = forward(std::array::from_fn(|at| values[at]));
            let fits = y.ty().may_equal(&dy.ty());
            (
                if fits { y } else { b.fail(format!("the gradient must be {}, but is {}", y.ty(), dy.ty())) },
                dy,
            )
        },
    );
    std::array::from_fn(|at| gradients[at].unwrap_or_else(|| arguments[at].zeros_like()))
}

fn pullback<'g>(x: Val<'g>, dy: Val<'g>, forward: impl FnOnce(Val<'g>) -> Val<'g>) -> Val<'g> {
    pullbacks([x], dy, |[x]| forward(x))[0]
}
