//! Parts of a training step, for a front end that records the rest of it.

use anfora_ir::{Builder, DType, Val, ops};

use super::{OptimizerForm, Shards, Share};
use crate::ranks::replica::sum_in_buckets;

/// The results of the part that the first of `words` names.
///
/// | Words | Operands | Results |
/// |---|---|---|
/// | `stack` | scalars | their vector |
/// | `update OPTIMIZER SETTING_IN_USE...` | a vector of the hyperparameters and the update's number, a gradient, a parameter, its slots | the new parameter and slots |
/// | `ranks BUFFERS HELD [send]` | a [`Share`], the loss, buffers, sums of earlier gradients, gradients | the loss, buffers and sums |
/// | `shards RANK RANKS BUFFERS GRADIENTS ...` | a [`Share`], the loss, buffers, gradients, this rank's parts of earlier sums if there are any | the loss, buffers, this rank's parts of the sums, and their norm over all ranks |
pub fn intrinsic<'g>(b: &'g Builder, words: &str, operands: &[Val<'g>]) -> Vec<Val<'g>> {
    let results = match (&words.split(' ').collect::<Vec<_>>()[..], operands) {
        (["stack"], _) => Some(vec![b.stack(operands, 0)]),
        (["update", name, on @ ..], [scalars, gradient, state @ ..]) => {
            let form = OptimizerForm::new(name, |setting| on.contains(&setting));
            form.filter(|form| form.slots().count() + 1 == state.len()).map(|form| {
                let scalars: Vec<_> = (0..form.scalar_count()).map(|at| scalars.index(0, at)).collect();
                form.updated(state, *gradient, &scalars)
            })
        }
        (["ranks", buffers, held, send @ ..], &[of_rows, leads, loss, ref rest @ ..]) => (|| {
            let (buffers, rest) = rest.split_at_checked(buffers.parse().ok()?)?;
            let (held, gradients) = rest.split_at_checked(held.parse().ok()?)?;
            Some(over_ranks(&Share { of_rows, leads }, loss, buffers, held, gradients, !send.is_empty()))
        })(),
        (["shards", rank, ranks, buffers, count, ..], &[of_rows, leads, loss, ref rest @ ..]) => (|| {
            let (buffers, rest) = rest.split_at_checked(buffers.parse().ok()?)?;
            let (gradients, held) = rest.split_at_checked(count.parse().ok()?)?;
            let tensors = gradients.iter().map(|x| Some((x.dtype(), x.tensor_type().count().size()?)));
            let shards =
                Shards::new(&tensors.collect::<Option<Vec<_>>>()?, rank.parse().ok()?, ranks.parse().ok()?);
            let mut results = over_ranks(&Share { of_rows, leads }, loss, buffers, &[], gradients, false);
            let weighed = results.split_off(1 + buffers.len());
            results.extend(over_shards(b, &shards, &weighed, held));
            Some(results)
        })(),
        _ => None,
    };
    results.unwrap_or_else(|| vec![b.fail(format!("there is no intrinsic `{words}` with these operands"))])
}

/// The loss of all rows, the leader's buffers, and this rank's gradients added to those that it holds.
fn over_ranks<'g>(
    share: &Share<Val<'g>>,
    loss: Val<'g>,
    buffers: &[Val<'g>],
    held: &[Val<'g>],
    gradients: &[Val<'g>],
    sends_gradients: bool,
) -> Vec<Val<'g>> {
    let mut results = vec![share.weigh(loss)];
    results.extend(buffers.iter().map(|&buffer| share.if_leading(buffer)));
    results.extend(gradients.iter().enumerate().map(|(at, &gradient)| {
        held.get(at).map_or(share.weigh(gradient), |&sum| sum + share.weigh(gradient))
    }));
    let sent = if sends_gradients { results.len() } else { 1 + buffers.len() };
    sum_in_buckets(&mut results[..sent].iter_mut().collect::<Vec<_>>());
    results
}

/// This rank's parts of the gradients' sums, added to those that it holds, and then the norm of all ranks' parts.
fn over_shards<'g>(b: &'g Builder, shards: &Shards, gradients: &[Val<'g>], held: &[Val<'g>]) -> Vec<Val<'g>> {
    let mut parts = shards.reduce_scatter(gradients);
    parts.iter_mut().zip(held).for_each(|(part, &sum)| *part = *part + sum.cast(part.dtype()));
    let squares = parts.iter().map(|part| part.square().sum_all().cast(DType::F64));
    let square = squares.fold(b.scalar(DType::F64, 0), |total, square| total + square);
    parts.push(square.apply(ops::AllReduce {}).sqrt());
    parts
}
