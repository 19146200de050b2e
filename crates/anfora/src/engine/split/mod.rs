//! A model and its gradient as two modules, for callers who run something else between them.

mod cut;
mod order;
mod roles;

use std::collections::HashMap;
use std::ops::Range;

use anfora_ir::{Builder, Dim, Graph, Module, Origin, Type, Val};
use cut::BackwardCut;

use super::Compiler;
use crate::Error;

pub struct Split {
    /// Takes the model's inputs. Gives its results, and then the values that it saves.
    pub forward: Module,
    /// Takes the model's inputs, the saved values, and the gradient of each chosen result. Gives that of
    /// each variable.
    pub backward: Module,
    /// For each input, whether `backward` reads it. In place of one that it does not, it takes an empty
    /// tensor with an axis of size 0 before the input's own, to learn their sizes from.
    pub reads_input: Vec<bool>,
    /// The positions of the saved values among the results of `forward`.
    pub saved: Range<usize>,
}

/// The gradient of each input at `variables`, as a function of all the model's inputs and of the
/// gradient of each result at `results`. It computes again whatever it needs.
pub fn gradient_module(
    model: Module,
    results: &[usize],
    variables: &[usize],
    compiler: &Compiler,
) -> Result<Module, Error> {
    let (b, graph) =
        with_gradients(model, results, variables, compiler, |b, _, _, gradients| b.tuple(&gradients))?;
    let mut module = b.finish()?;
    module.entry = graph;
    Ok(module.compact())
}

/// Adds a graph that takes the model's inputs and then a gradient for each of `results`. `body` gets
/// those arguments, the model's results, and the variables' gradients.
fn with_gradients(
    model: Module,
    results: &[usize],
    variables: &[usize],
    compiler: &Compiler,
    body: impl for<'g> FnOnce(&'g Builder, &[Val<'g>], Vec<Val<'g>>, Vec<Val<'g>>) -> Val<'g>,
) -> Result<(Builder, Graph), Error> {
    let model = anfora_passes::prepare(model, &compiler.passes)?;
    let (entry, signature) = (model.entry, model.signature(model.entry));
    if results.iter().any(|&at| at >= signature.result.items().len())
        || variables.iter().any(|&at| at >= signature.parameters.len())
    {
        return Err(Error::Usage("the model has no such input or result".into()));
    }
    let b = Builder::new(model);
    let seed_types = results.iter().map(|&at| signature.result.items()[at].clone());
    let graph =
        main(&b, signature.parameters.iter().cloned().chain(seed_types), results.len(), |arguments| {
            let (inputs, seeds) = arguments.split_at(signature.parameters.len());
            let outputs = b.inline(b.function(entry), inputs).items();
            let pick = |values: &[_], positions: &[usize]| {
                positions.iter().map(|&at| values[at]).collect::<Vec<_>>()
            };
            let variables = pick(inputs, variables);
            let gradients = b.gradients(b.tuple(&pick(&outputs, results)), b.tuple(seeds), &variables);
            let gradients =
                gradients.into_iter().zip(variables).map(|(dx, x)| dx.unwrap_or_else(|| x.zeros_like()));
            body(&b, arguments, outputs, gradients.collect())
        });
    Ok((b, graph))
}

/// Differentiates the results at the positions `results` by the inputs at `variables`.
pub fn split_gradient(
    model: Module,
    results: &[usize],
    variables: &[usize],
    compiler: &Compiler,
) -> Result<Split, Error> {
    let (mut cut, mut saved) = (BackwardCut::default(), 0..0);
    let (mut orders, target) = (Default::default(), &compiler.passes.target);
    let (b, forward) =
        with_gradients(model, results, variables, compiler, |b, _, mut outputs, gradients| {
            cut = BackwardCut::new(b, &outputs, &gradients, target.vector.cost_of_byte);
            orders = order::memory_orders(&b.module(), &cut.saved, target);
            orders.retain(|&node, _| b.val(node).ty().as_tensor().is_ok());
            saved.start = outputs.len();
            for value in cut.saved.iter().map(|&node| b.val(node)) {
                outputs.extend(
                    orders.get(&value.node()).map_or(value, |order| value.transpose(order.clone())).items(),
                );
            }
            saved.end = outputs.len();
            b.tuple(&outputs)
        })?;
    // The gradients of the results belong to the backward pass alone.
    let count = b.module()[forward].parameters.len() - results.len();
    let seeds = b.module_mut()[forward].parameters.split_off(count);
    let inputs = b.parameters(forward);
    let reads_input: Vec<_> = inputs.iter().map(|input| cut.given.contains(&input.node())).collect();
    let input_types = inputs.iter().zip(&reads_input).map(|(input, &is_read)| match is_read {
        true => input.ty(),
        false => Type::tensor(input.dtype(), [&[Dim::ZERO], &input.shape()[..]].concat()),
    });
    let saved_types = b.module().signature(forward).result.items()[saved.clone()].to_vec();
    let types: Vec<_> =
        input_types.chain(saved_types).chain(seeds.iter().map(|&seed| b.val(seed).ty())).collect();
    let backward = main(&b, types, seeds.len(), |arguments| {
        let mut arguments = arguments.iter().copied();
        let mut copies: HashMap<_, _> = inputs.iter().map(|input| input.node()).zip(&mut arguments).collect();
        for value in cut.saved.iter().chain(&seeds).map(|&node| b.val(node)) {
            let items: Vec<_> = arguments.by_ref().take(value.ty().items().len()).collect();
            let copy = match (value.ty(), orders.get(&value.node())) {
                (Type::Tuple(_), _) => b.tuple(&items),
                (_, Some(order)) => items[0]
                    .transpose((0..order.len()).filter_map(|axis| order.iter().position(|&it| it == axis))),
                _ => items[0],
            };
            copies.insert(value.node(), copy);
        }
        for value in cut.computed.iter().map(|&node| b.val(node)) {
            let copy = cut.aliases.get(&value.node()).map(|alias| copies[alias]).unwrap_or_else(|| {
                let data = value.data();
                let operands: Vec<_> = data.inputs.iter().map(|operand| copies[operand]).collect();
                b.with_origin(data.origin.clone(), || b.apply_exact(data.op.clone(), &operands))
            });
            copies.insert(value.node(), copy);
        }
        b.tuple(&cut.gradients.iter().map(|gradient| copies[gradient]).collect::<Vec<_>>())
    });
    let mut module = b.finish()?;
    let [forward, backward] = [forward, backward].map(|graph| {
        module.entry = graph;
        module.compact()
    });
    Ok(Split { forward, backward, reads_input, saved })
}

/// The last few parameters are the gradients of results.
fn main<'g>(
    b: &'g Builder,
    types: impl IntoIterator<Item = Type>,
    seeds: usize,
    body: impl FnOnce(&[Val<'g>]) -> Val<'g>,
) -> Graph {
    let mut parameters: Vec<_> = types.into_iter().map(|ty| ("", ty)).collect();
    parameters.iter_mut().rev().take(seeds).for_each(|(name, _)| *name = anfora_passes::SEED);
    b.with_origin(Origin::new("the model"), || b.main(&parameters, body))
}
