//! Parts of a training step, for a front end that records the rest of it.

use anfora_ir::{Builder, Val};

use super::{OptimizerForm, Share};
use crate::ranks::replica::sum_in_buckets;

/// The results of the part that the first of `words` names.
///
/// | Words | Operands | Results |
/// |---|---|---|
/// | `stack` | scalars | their vector |
/// | `update OPTIMIZER SETTING_IN_USE...` | a vector of the hyperparameters and the update's number, a gradient, a parameter, its slots | the new parameter and slots |
/// | `ranks BUFFERS HELD [send]` | a [`Share`], the loss, buffers, sums of earlier gradients, gradients | the loss, buffers and sums |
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
