//! Foresees the order in which the planner lays out a value's axes, so that it is saved as it lies. A wrong guess
//! costs a transposition in each pass.

use std::collections::HashMap;

use anfora_ir::{Module, Node, Op};
use anfora_program::Target;

use super::roles::cost_of_computing;

/// For these nodes and those that they come from, their axes from the outermost on, unless those are in order.
pub fn memory_orders(module: &Module, roots: &[Node], target: &Target) -> HashMap<Node, Vec<usize>> {
    let mut orders = HashMap::<Node, Vec<usize>>::default();
    for node in module.post_order(roots.iter().copied(), |_| true) {
        let data = &module[node];
        // A norm's first result stands for it.
        let tensor = |node: Node| module[node].ty.items().first().and_then(|ty| ty.as_tensor().ok());
        let Some(ty) = tensor(node) else { continue };
        let of = |x: &Node| orders.get(x).filter(|order| order.len() == ty.rank()).cloned();
        let order = match &data.op {
            Op::Conv(_) | Op::ConvTranspose(_) if target.conv_layout(ty.dtype).unwrap_or(true) => {
                Some([0].into_iter().chain(2..ty.rank()).chain([1]).collect())
            }
            Op::Transpose(transpose) => {
                let before = of(&data.inputs[0]).unwrap_or_else(|| (0..ty.rank()).collect());
                before
                    .into_iter()
                    .map(|axis| transpose.axes.iter().position(|it| it.index() == axis))
                    .collect()
            }
            Op::BatchNorm(_) | Op::Get(_) | Op::MaxPool(_) | Op::SumPool(_) | Op::Pad(_) | Op::Slice(_) => {
                of(&data.inputs[0])
            }
            Op::Concat(_) | Op::Dropout(_) | Op::Gather(_) | Op::Identity(_) | Op::StopGradient(_) => {
                of(&data.inputs[0])
            }
            op if cost_of_computing(op).is_some() => {
                data.inputs.iter().find(|&&x| tensor(x).is_some_and(|own| own.shape == ty.shape)).and_then(of)
            }
            _ => None,
        };
        orders.extend(order.filter(|order| !order.is_sorted()).map(|order| (node, order)));
    }
    orders
}
