//! A model and its gradient as two modules, for callers who run something else between them.

use std::collections::{HashMap, HashSet};

use anfora_ir::{Builder, Class, Dim, Module, Node, Op, Origin, Type, Val};

use super::Target;
use crate::Error;

pub struct Split {
    /// Takes the model's inputs. Gives its results, and then the values that it saves.
    pub forward: Module,
    /// Takes the model's inputs, the saved values, and the gradient of each chosen result. Gives the
    /// gradients that exist. Both modules have the model's weights.
    pub backward: Module,
    /// For each input, whether `backward` reads it. In place of one that it does not, it takes an empty
    /// tensor with an axis of size 0 before the input's own, to learn their sizes from.
    pub reads_input: Vec<bool>,
    /// For each variable, whether it gets a gradient.
    pub has_gradient: Vec<bool>,
}

/// Differentiates the results at the positions `results` by the inputs at `variables`. The inputs at
/// `overwritten` may have changed by the time of the backward pass.
pub fn split_gradient(
    model: Module,
    results: &[usize],
    variables: &[usize],
    overwritten: &[usize],
    target: &Target,
) -> Result<Split, Error> {
    let model = anfora_passes::prepare(model, &target.passes)?;
    let (entry, signature) = (model.entry, model.signature(model.entry));
    if results.iter().any(|&at| at >= signature.result.items().len())
        || variables.iter().any(|&at| at >= signature.parameters.len())
    {
        return Err(Error::Usage("the model has no such input or result".into()));
    }
    let b = Builder::new(model);
    let mut cut = Cut::default();
    let seed_types = results.iter().map(|&at| signature.result.items()[at].clone());
    let forward = main(&b, signature.parameters.iter().cloned().chain(seed_types), |arguments| {
        let (inputs, seeds) = arguments.split_at(signature.parameters.len());
        let outputs = b.inline(b.function(entry), inputs).items();
        let pick =
            |values: &[_], positions: &[usize]| positions.iter().map(|&at| values[at]).collect::<Vec<_>>();
        let gradients =
            b.gradients(b.tuple(&pick(&outputs, results)), b.tuple(seeds), &pick(inputs, variables));
        let kept = (0..inputs.len()).filter(|at| !overwritten.contains(at)).map(|at| inputs[at]);
        cut = Cut::new(&b, &outputs, gradients, &kept.chain(seeds.iter().copied()).collect::<Vec<_>>());
        b.tuple(
            &outputs.into_iter().chain(cut.saved.iter().flat_map(|saved| saved.items())).collect::<Vec<_>>(),
        )
    });
    // The gradients of the results belong to the backward pass alone.
    let seeds = b.module_mut()[forward].parameters.split_off(signature.parameters.len());
    let inputs = b.parameters(forward);
    let reads_input: Vec<_> = inputs.iter().map(|input| cut.given.contains(&input.node())).collect();
    let input_types = inputs.iter().zip(&reads_input).map(|(input, &is_read)| match is_read {
        true => input.ty(),
        false => Type::tensor(input.dtype(), [&[Dim::ZERO], &input.shape()[..]].concat()),
    });
    let later = cut.saved.iter().copied().chain(seeds.iter().map(|&seed| b.val(seed)));
    let types: Vec<_> =
        input_types.chain(later.clone().flat_map(|value| value.ty().items().to_vec())).collect();
    let backward = main(&b, types, |arguments| {
        let mut arguments = arguments.iter().copied();
        let mut copies: HashMap<_, _> = inputs.iter().map(|input| input.node()).zip(&mut arguments).collect();
        for value in later {
            let items: Vec<_> = arguments.by_ref().take(value.ty().items().len()).collect();
            copies.insert(
                value.node(),
                if let Type::Tuple(_) = value.ty() { b.tuple(&items) } else { items[0] },
            );
        }
        for value in &cut.computed {
            let (data, operands) = (value.data(), value.inputs());
            let operands: Vec<_> = operands.iter().map(|operand| copies[&operand.node()]).collect();
            copies.insert(
                value.node(),
                b.with_origin(data.origin.clone(), || b.apply_exact(data.op.clone(), &operands)),
            );
        }
        b.tuple(&cut.gradients.iter().flatten().map(|gradient| copies[&gradient.node()]).collect::<Vec<_>>())
    });
    let has_gradient = cut.gradients.iter().map(Option::is_some).collect();
    let mut module = b.finish()?;
    let [forward, backward] = [forward, backward].map(|graph| {
        module.entry = graph;
        module.compact()
    });
    Ok(Split { forward, backward, reads_input, has_gradient })
}

fn main<'g>(
    b: &'g Builder,
    types: impl IntoIterator<Item = Type>,
    body: impl FnOnce(&[Val<'g>]) -> Val<'g>,
) -> anfora_ir::Graph {
    let parameters: Vec<_> = types.into_iter().map(|ty| ("", ty)).collect();
    b.with_origin(Origin::new("the model"), || b.main(&parameters, body))
}

/// Where the backward pass gets each value that it needs.
#[derive(Default)]
struct Cut<'g> {
    gradients: Vec<Option<Val<'g>>>,
    given: HashSet<Node>,
    saved: Vec<Val<'g>>,
    /// Each after its operands.
    computed: Vec<Val<'g>>,
}

impl<'g> Cut<'g> {
    /// What the forward pass computes anyway is saved, unless it is as cheap to derive again.
    fn new(
        b: &'g Builder,
        outputs: &[Val<'g>],
        gradients: Vec<Option<Val<'g>>>,
        at_hand: &[Val<'g>],
    ) -> Self {
        let module = b.module();
        let forward: HashSet<_> =
            module.post_order(outputs.iter().map(|y| y.node()), |_| true).into_iter().collect();
        let is_computed = |node: Node| {
            let data = &module[node];
            let is_free = data.inputs.is_empty()
                || data.op.class() == Class::Values && !matches!(data.op, Op::Load(_))
                || matches!(
                    data.op,
                    Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice(_) | Op::StopGradient(_)
                );
            !matches!(data.op, Op::Parameter(_)) && (is_free || !forward.contains(&node))
        };
        let mut cut = Self::default();
        for node in module.post_order(gradients.iter().flatten().map(|gradient| gradient.node()), is_computed)
        {
            match b.val(node) {
                value if is_computed(node) => cut.computed.push(value),
                value if at_hand.contains(&value) => _ = cut.given.insert(node),
                value => cut.saved.push(value),
            }
        }
        Self { gradients, ..cut }
    }
}
