//! A model and its gradient as two modules, for callers who run something else between them.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anfora_ir::{Builder, Class, Dim, Graph, Module, Node, Op, Origin, Type, Val};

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
    let (b, forward) =
        with_gradients(model, results, variables, compiler, |b, arguments, mut outputs, gradients| {
            cut = BackwardCut::new(b, &outputs, &gradients, arguments);
            saved.start = outputs.len();
            outputs.extend(cut.saved.iter().flat_map(|&saved| b.val(saved).items()));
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
    let later = cut.saved.iter().chain(&seeds).map(|&node| b.val(node));
    let types: Vec<_> =
        input_types.chain(later.clone().flat_map(|value| value.ty().items().to_vec())).collect();
    let backward = main(&b, types, seeds.len(), |arguments| {
        let mut arguments = arguments.iter().copied();
        let mut copies: HashMap<_, _> = inputs.iter().map(|input| input.node()).zip(&mut arguments).collect();
        for value in later {
            let items: Vec<_> = arguments.by_ref().take(value.ty().items().len()).collect();
            copies.insert(
                value.node(),
                if let Type::Tuple(_) = value.ty() { b.tuple(&items) } else { items[0] },
            );
        }
        for value in cut.computed.iter().map(|&node| b.val(node)) {
            let (data, operands) = (value.data(), value.inputs());
            let operands: Vec<_> = operands.iter().map(|operand| copies[&operand.node()]).collect();
            copies.insert(
                value.node(),
                b.with_origin(data.origin.clone(), || b.apply_exact(data.op.clone(), &operands)),
            );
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

/// Where the backward pass gets each value that it needs.
#[derive(Default)]
struct BackwardCut {
    gradients: Vec<Node>,
    given: HashSet<Node>,
    saved: Vec<Node>,
    /// Each after its operands.
    computed: Vec<Node>,
}

impl BackwardCut {
    /// What the forward pass computes anyway is saved, unless it is as cheap to derive again.
    fn new<'g>(b: &'g Builder, outputs: &[Val<'g>], gradients: &[Val<'g>], at_hand: &[Val<'g>]) -> Self {
        let module = b.module();
        let forward: HashSet<_> =
            module.post_order(outputs.iter().map(|y| y.node()), |_| true).into_iter().collect();
        let is_computed = |node: Node| {
            let data = &module[node];
            // A mask is smaller than the floats that it is cast to, and shows the backward pass where they are zero.
            let is_mask = |x: Node| module[x].ty.as_tensor().is_ok_and(|ty| !ty.dtype.is_float());
            let is_free = data.inputs.is_empty()
                || matches!(data.op, Op::Cast(_)) && is_mask(data.inputs[0])
                || data.op.class() == Class::Values && !matches!(data.op, Op::Load(_))
                || matches!(
                    data.op,
                    Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice(_) | Op::StopGradient(_)
                );
            !matches!(data.op, Op::Parameter(_)) && (is_free || !forward.contains(&node))
        };
        let mut cut = Self { gradients: gradients.iter().map(|dx| dx.node()).collect(), ..Self::default() };
        let at_hand: HashSet<_> = at_hand.iter().map(|value| value.node()).collect();
        for node in module.post_order(cut.gradients.clone(), is_computed) {
            match () {
                () if is_computed(node) => cut.computed.push(node),
                () if at_hand.contains(&node) => _ = cut.given.insert(node),
                () => cut.saved.push(node),
            }
        }
        cut
    }
}
