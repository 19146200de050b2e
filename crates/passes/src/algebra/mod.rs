//! Folding and algebra. No rule makes a program slower.

mod arithmetic;
mod fold;
mod integers;
mod scales;
mod sums;
mod views;

use anfora_ir::{Error, Module, Op, Val, ops};
use anfora_rewrite::{Rewriter, Rule, Trace};
pub use sums::transpose_into_matmul;

/// The rules that keep every derivative, and every dependence on a variable.
pub fn canonical() -> Vec<Rule> {
    [structure(), fold::rules(), views::rules(), arithmetic::canonical()].concat()
}

/// Every rule, for graphs that will not be differentiated again.
pub fn all() -> Vec<Rule> {
    [
        canonical(),
        arithmetic::after_differentiation(),
        integers::rules(),
        sums::rules(),
        vec![scales::scale_after_matmul()],
    ]
    .concat()
}

pub fn structure() -> Vec<Rule> {
    vec![Rule::visitor("item_of_tuple", &["get"], |site| match (site.op, &site.inputs[0].data().op) {
        (Op::Get(get), Op::Tuple(_)) => Some(site.inputs[0].input(get.index)),
        _ => None,
    })]
}

/// Composites whose parts the other rules can improve. The rest stay whole for the planner.
pub fn open_composites() -> Vec<Rule> {
    let open = |name: &str| {
        Rule::visitor(&format!("open_{name}"), &[name], |site| site.op.expand(site.b, site.inputs))
    };
    // The two then share one padded copy of the input, and only the place of each window's largest element outlives it.
    let pools = Rule::visitor("open_max_pool", &["max_pool", "max_pool_grad"], |site| {
        let (Op::MaxPool(ops::MaxPool { pads, .. }) | Op::MaxPoolGrad(ops::MaxPoolGrad { pads, .. })) =
            site.op
        else {
            return None;
        };
        let gains = pads.iter().any(|pad| *pad != 0) && site.inputs[0].tensor_type().sizes().is_some();
        gains.then(|| site.op.expand(site.b, site.inputs))?
    });
    ["linear", "attention", "softmax_grad"].map(open).into_iter().chain([pools]).collect()
}

/// Clears away the identities and tuples that replacing nodes leaves behind.
pub fn tidy(module: Module, trace: &mut Trace) -> Result<Module, Error> {
    Rewriter::new(structure()).run(module, trace)
}

/// The operand of `value`, if its operator is called `name`.
fn operand_of<'g>(name: &str, value: Val<'g>) -> Option<Val<'g>> {
    let module = value.builder().module();
    let data = &module[value.node()];
    (data.name() == name).then(|| value.builder().val(data.inputs[0]))
}

/// The number in every element of `value`, if it is known.
fn number(value: Val<'_>) -> Option<f64> {
    value.as_uniform().map(|uniform| uniform.as_f64())
}
