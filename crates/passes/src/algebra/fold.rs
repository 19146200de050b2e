//! Computes what is small and known. Large constant expressions are quicker in kernels.

use anfora_ir::eval::{self, ExactArray, ExactValue};
use anfora_ir::{Class, Op, TensorType, Val};
use anfora_rewrite::{Rule, Site};

/// The most elements that an operand or the result of a folded operator may have.
const MAX_ELEMENTS: usize = 256;

pub fn rules() -> Vec<Rule> {
    vec![
        Rule::visitor("fold_number", &["literal", "dims"], |site| site.op.expand(site.b, &[])),
        Rule::visitor("uniform_constant", &["constant"], uniform_constant),
        Rule::visitor(
            "fold_uniform",
            &["reshape", "transpose", "slice", "broadcast", "amax", "amin"],
            |site| {
                let (x, is_view) = (site.inputs[0], !matches!(site.op, Op::Reduce(_)));
                let uniform = x.as_uniform()?;
                let is_canonical = matches!(site.op, Op::Broadcast(_)) && x.rank() == 0;
                let has_elements = || x.tensor_type().count().size().is_some_and(|count| count > 0);
                (!is_canonical && (is_view || has_elements())).then(|| site.root.full_like(uniform))
            },
        ),
        Rule::visitor("fold_zeros", &["unslice", "fold", "sum", "sum_to"], |site| {
            (super::number(site.inputs[0])? == 0.0).then(|| site.root.zeros_like())
        }),
        Rule::visitor("reshape_constant", &["reshape"], |site| match &site.inputs[0].data().op {
            Op::Constant(constant) => {
                Some(site.b.constant(constant.value.reshape(&site.root.tensor_type().sizes()?).ok()?))
            }
            _ => None,
        }),
        Rule::visitor("fold_branch", &["if"], |site| {
            let taken = site.inputs[if site.inputs[0].as_uniform()?.is_true() { 1 } else { 2 }];
            (site.inputs.len() == 3 && taken.as_closure().is_some()).then(|| site.b.inline(taken, &[]))
        }),
        Rule::visitor("fold_constant", &[], fold),
    ]
}

/// A constant with one value throughout is a broadcast scalar.
fn uniform_constant<'g>(site: &Site<'_, 'g>) -> Option<Val<'g>> {
    let Op::Constant(constant) = site.op else { return None };
    let mut elements = constant.value.scalars();
    let first = elements.next().filter(|_| !constant.value.shape().is_empty())?;
    elements.all(|element| element == first).then(|| site.root.full_like(first))
}

fn is_small(ty: &TensorType) -> bool {
    ty.count().size().is_some_and(|count| count <= MAX_ELEMENTS)
}

fn known(value: Val<'_>) -> Option<ExactValue> {
    match &value.builder().module()[value.node()].op {
        Op::Constant(constant) => (constant.value.len() <= MAX_ELEMENTS).then(|| (&constant.value).into()),
        Op::Broadcast(_) => {
            let (uniform, ty) = (value.as_uniform()?, value.tensor_type());
            is_small(&ty).then(|| ExactArray::from_fn(&ty, |_| uniform).ok().map(ExactValue::Array))?
        }
        _ => None,
    }
}

/// An operator that fails on its constants, such as a check, is left to fail at run time.
fn fold<'g>(site: &Site<'_, 'g>) -> Option<Val<'g>> {
    let is_constant =
        |input: &Val<'g>| matches!(site.b.module()[input.node()].op, Op::Constant(_) | Op::Broadcast(_));
    if site.inputs.is_empty()
        || !site.inputs.iter().all(is_constant)
        || !matches!(site.op.class(), Class::Tensors | Class::Arithmetic)
        || matches!(site.op, Op::Broadcast(_) | Op::Watch(_))
        || !site.root.ty().as_tensor().is_ok_and(is_small)
    {
        return None;
    }
    let inputs = site.inputs.iter().copied().map(known).collect::<Option<Vec<_>>>()?;
    let result = eval::apply(site.op.clone(), &inputs, true).ok()?;
    Some(site.b.constant(result.as_array().ok()?.to_tensor().ok()?))
}
