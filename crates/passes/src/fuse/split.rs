//! Takes the state token off an operator. A fused kernel accepts only tensors; a `depend` on one of
//! the operands stays outside it, and keeps it after the token.

use anfora_ir::{Class, Op, Type, Val, ops};
use anfora_rewrite::{Pattern, Rule};

/// `op(.., a, .., token)` as `op(.., depend(a, token), ..)`, where `a` is at `operand`.
fn split(node: Val<'_>, operand: usize) -> Option<Val<'_>> {
    let mut inputs = node.inputs();
    let token = inputs.pop_if(|last| last.ty() == Type::State)?;
    *inputs.get_mut(operand)? = inputs.get(operand)?.depend(token);
    Some(node.builder().apply_exact(node.data().op.clone(), &inputs))
}

/// The rule that moves the token of `operator` onto the operand at this position.
pub fn split_node(name: &str, operator: &str, operand: usize) -> Result<Rule, anfora_ir::Error> {
    let token = Pattern::conditional("token", |last| last.ty() == Type::State);
    let pattern = Pattern::call(operator, [Pattern::sequence("operands"), token]).free_rest();
    Rule::callback(name, pattern, move |m| split(m.root, operand))
}

pub fn split_assign() -> Vec<Rule> {
    vec![split_node("split_assign", "assign", 0).unwrap_or_else(|error| panic!("a built-in rule: {error}"))]
}

/// Decorates an expander so that it never meets a token: a node that has one is split first, at
/// `operand`. If the expander then declines, the graph keeps the original node.
pub fn with_split_token(
    operand: usize,
    expander: impl for<'g> Fn(Val<'g>) -> Option<Val<'g>>,
) -> impl for<'g> Fn(Val<'g>) -> Option<Val<'g>> {
    move |node| expander(split(node, operand).unwrap_or(node))
}

/// Opens each optimizer into loads, a pure function of them and assignments, which kernels can then share.
pub fn expand_updates() -> Vec<Rule> {
    let expand = with_split_token(0, expand_update);
    vec![Rule::visitor("expand_updates", &[], move |site| match site.op.class() {
        Class::Updates(_) if !matches!(site.op, Op::Assign(_)) => expand(site.root),
        _ => None,
    })]
}

/// It needs the tuple form, which has an item for each write to stand for.
fn expand_update(node: Val<'_>) -> Option<Val<'_>> {
    let data = node.data();
    matches!(data.ty, Type::Tuple(_)).then(|| open_update(&data.op, &node.inputs()))?
}

/// An update of weights as loads, arithmetic and assignments. It gives a tuple of the new values. The token is
/// the last operand, or has been split onto the first.
pub(crate) fn open_update<'g>(op: &Op, inputs: &[Val<'g>]) -> Option<Val<'g>> {
    let (b, Class::Updates(count), mut inputs) = (inputs[0].builder(), op.class(), inputs.to_vec()) else {
        return None;
    };
    let token = match inputs.pop_if(|last| last.ty() == Type::State) {
        Some(token) => token,
        None if matches!(inputs[0].data().op, Op::Depend(_)) => {
            let ordered = inputs[0];
            inputs[0] = ordered.input(0);
            ordered.input(1)
        }
        None => return None,
    };
    if token.ty() != Type::State || !inputs[0].is_weight() {
        return None;
    }
    let weights = inputs[..count].to_vec();
    inputs[..count].iter_mut().for_each(|weight| *weight = b.apply_exact(ops::Load {}, &[*weight, token]));
    let values = b.apply_exact(op.clone(), &inputs).items();
    let writes = weights
        .iter()
        .zip(values)
        .map(|(weight, value)| b.apply_exact(ops::Assign {}, &[weight.depend(token), value]));
    // Whoever reads one item must wait for every write, as before.
    let writes = b.apply_exact(ops::Tuple {}, &writes.collect::<Vec<_>>());
    Some(writes.depend(b.apply_exact(ops::UpdateState {}, &[token, writes])))
}
