//! The operator rules: they split and fuse single operators, ahead of graph kernels.

pub mod split;

use anfora_rewrite::{AttrPattern, Pattern, Rule};

use crate::built_in::{declared, written};

/// `dx` reduces along rows and the other two along columns, so they want different tilings. Where
/// gamma and beta are frozen, nothing uses the second half.
pub fn layer_norm_grad_split() -> Vec<Rule> {
    written(
        "rule layer_norm_grad_split(x, dy, variance, mean, gamma) {
            layer_norm_grad(x, dy, variance, mean, gamma, ...) =>
            rows = layer_norm_x_backprop(x, dy, variance, mean, gamma, ...);
            columns = layer_norm_beta_gamma_backprop(dy, rows[1], ...);
            (rows[0], columns[0], columns[1])
        }",
    )
}

/// The gradient of a scaled softmax, in one of its spellings. Products match in either order, except
/// where the order is all that tells two spellings apart.
pub fn softmax_grad_ext_fusion(name: &str, spelling: &str) -> Vec<Rule> {
    written(&format!(
        "rule {name}(g, y, s) {{
            d = g - sum(y * g, axes=axes, keep=true);
            {spelling} => softmax_grad_ext(g, y, s, axes=axes)
        }}"
    ))
}

/// Makes an optimizer return everything that it updates, and its users read the first item.
pub fn unify_output(name: &str, operator: &str) -> Vec<Rule> {
    let step = |unified: bool| {
        Pattern::call(operator, [Pattern::sequence("operands")])
            .with("unified", AttrPattern::exact(unified))
            .free_rest()
    };
    vec![declared(name, step(false), step(true).item(0))]
}
