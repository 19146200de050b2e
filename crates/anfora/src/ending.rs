//! What the last operators of a model say about its first output.

use anfora_ir::{Dim, Module, Node, Op, Val};

use crate::{Error, Model};

/// An activation that has made logits into probabilities already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    Softmax,
    LogSoftmax,
    Sigmoid,
}

/// What is known of a model's first output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ending {
    pub activation: Option<Activation>,
    /// The axis of the last softmax, or of the last layer's units.
    pub class_axis: Option<usize>,
}

impl Model {
    #[doc(hidden)]
    pub fn ending(&self) -> Result<Ending, Error> {
        let definition = &self.definition;
        let module =
            anfora_passes::run_until(definition.module.clone(), "specialise", &definition.compiler.passes)?;
        let Some(result) = module[module.entry].result else { return Ok(Ending::default()) };
        let activation = match module[behind_views(&module, result).0].op {
            Op::Softmax(_) => Some(Activation::Softmax),
            Op::LogSoftmax(_) => Some(Activation::LogSoftmax),
            Op::Sigmoid(_) => Some(Activation::Sigmoid),
            _ => None,
        };
        Ok(Ending { activation, class_axis: class_axis(&module, result) })
    }
}

/// The node whose elements `node`, or its first item, only rearranges, and the nodes that do so, last first.
fn behind_views(module: &Module, mut node: Node) -> (Node, Vec<Node>) {
    let mut views = Vec::new();
    while let Some(&first) = module[node].inputs.first() {
        node = match (&module[node].op, &module[first].op) {
            (Op::Get(get), Op::Tuple(_)) => module[first].inputs[get.index],
            (Op::Tuple(_) | Op::Depend(_) | Op::Identity(_) | Op::Cast(_), _) => first,
            (Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_), _) => {
                views.push(node);
                first
            }
            _ => break,
        };
    }
    (node, views)
}

/// An output without its sigmoid, or as the logarithm of its softmax, taken before any rounding.
pub(crate) fn before_activation(output: Val<'_>) -> Val<'_> {
    let b = output.builder();
    let (last, views) = behind_views(&b.module(), output.node());
    let last = b.val(last);
    let logits = || last.input(0).cast(last.dtype().computed_as());
    let scores = match &last.data().op {
        Op::Softmax(op) => logits().log_softmax(op.axis),
        Op::LogSoftmax(op) => logits().log_softmax(op.axis),
        Op::Sigmoid(_) => logits(),
        _ => return output,
    };
    views.into_iter().rev().fold(scores, |x, view| x.apply(b.val(view).data().op.clone()))
}

/// Goes back to the last layer, and follows its axis forward again.
fn class_axis(module: &Module, mut node: Node) -> Option<usize> {
    let shape = |node: Node| module[node].ty.as_tensor().ok().map(|ty| &ty.shape[..]);
    let mut after = Vec::new();
    let mut axis = loop {
        let (last, views) = behind_views(module, node);
        after.extend(views);
        let (data, rank) = (&module[last], shape(last)?.len());
        match &data.op {
            Op::Softmax(op) => break op.axis.index(),
            Op::LogSoftmax(op) => break op.axis.index(),
            Op::Conv(_) | Op::ConvTranspose(_) => break 1,
            Op::MatMul(_) | Op::Linear(_) if !is_weight(module, data.inputs[0]) => {
                break rank.checked_sub(1)?;
            }
            Op::MatMul(_) | Op::Load(_) => return None,
            _ => {}
        }
        after.push(last);
        let is_data = |&&input: &&Node| {
            shape(input).is_some_and(|own| own.len() + 1 >= rank) && !is_weight(module, input)
        };
        node = *data.inputs.iter().find(is_data)?;
    };
    for data in after.into_iter().rev().map(|node| &module[node]) {
        let (old, new) = (shape(data.inputs[0]), &data.ty.as_tensor().ok()?.shape[..]);
        axis = match &data.op {
            Op::Transpose(op) => op.axes.iter().position(|from| from.index() == axis)?,
            Op::Reshape(_) => {
                let (size, before) = (old?.get(axis)?, old?[..axis].iter().product::<Dim>());
                (0..new.len()).find(|&at| new[at] == *size && new[..at].iter().product::<Dim>() == before)?
            }
            Op::Gather(op) if op.axis.index() > axis => axis,
            Op::Reduce(op) if op.keep || !(0..=axis).any(|at| op.reduces(at)) => axis,
            _ if data.inputs.iter().any(|&input| shape(input).is_some_and(|own| own.len() == new.len())) => {
                axis
            }
            _ => return None,
        };
    }
    Some(axis)
}

fn is_weight(module: &Module, node: Node) -> bool {
    matches!(module[behind_views(module, node).0].op, Op::Load(_) | Op::Constant(_))
}
