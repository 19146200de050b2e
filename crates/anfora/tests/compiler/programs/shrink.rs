//! Makes a failing program small.

use anfora::Tensor;
use anfora_ir::{Builder, Module, Node, Op, TensorType, Type};

use crate::support::Random;

/// Replaces one value after another by an operand or by a new input, for as long as the program `fails`.
pub fn shrink(
    mut module: Module,
    mut inputs: Vec<Tensor>,
    fails: impl Fn(&Module, &[Tensor]) -> bool,
) -> (Module, Vec<Tensor>) {
    let declared: Vec<_> = module.parameters(module.entry).map(|(_, ty)| ty.clone()).collect();
    let given: Vec<_> = inputs.iter().map(|x| TensorType::of(x).into()).collect();
    // Symbols stay only if the failure needs them.
    let bound = module.bind(&Type::match_symbols(&declared, &given)).ok();
    module = bound.filter(|bound| fails(bound, &inputs)).unwrap_or(module);
    loop {
        let nodes = module.body(module.entry).into_iter().rev();
        let attempts = nodes.flat_map(|node| [Some(0), Some(1), None].map(|operand| (node, operand)));
        let mut smaller = attempts.filter_map(|(node, operand)| without(&module, &inputs, node, operand));
        match smaller.find(|(module, inputs)| fails(module, inputs)) {
            Some(found) => (module, inputs) = found,
            None => return (module, inputs),
        }
    }
}

fn without(
    module: &Module,
    inputs: &[Tensor],
    node: Node,
    operand: Option<usize>,
) -> Option<(Module, Vec<Tensor>)> {
    let (b, mut inputs) = (Builder::new(module.clone()), inputs.to_vec());
    let (old, ty) = (b.val(node), &module[node].ty);
    let new = match operand {
        Some(at) => old.inputs().get(at).copied().filter(|new| new.ty() == *ty)?,
        None if matches!(module[node].op, Op::Parameter(_)) => return None,
        None => {
            inputs.push(
                Random(inputs.len() as u64).tensor(ty.as_tensor().ok().filter(|ty| ty.sizes().is_some())?),
            );
            b.within(module.entry, || b.add_parameter(&format!("x{}", inputs.len()), ty))
        }
    };
    let mut users = module.body(module.entry);
    users.retain(|&user| module[user].inputs.contains(&node));
    let relink = |user: Node| {
        b.relink(
            user,
            module[user].inputs.iter().map(|&input| if input == node { new.node() } else { input }).collect(),
        )
    };
    // The result has no user, and stays.
    users.first()?;
    users.into_iter().for_each(relink);
    Some((b.finish().ok()?.compact(), inputs))
}
