//! Parts of a training step, for a front end that records the rest of it.

use anfora_ir::{Builder, Val};

use super::{Algorithm, Group, Hyper, Share};
use crate::ranks::replica::sum_in_buckets;

/// The results of the part that the first of `words` names.
///
/// | Words | Operands | Results |
/// |---|---|---|
/// | `stack` | scalars | their vector |
/// | `update ALGORITHM SWITCH...` | a [`Hyper`] as a vector, a gradient, a weight, its slots | the new weight and slots |
/// | `ranks BUFFERS HELD [send]` | a [`Share`], the loss, buffers, sums of earlier gradients, gradients | the loss, buffers and sums |
pub fn intrinsic<'g>(b: &'g Builder, words: &str, operands: &[Val<'g>]) -> Vec<Val<'g>> {
    let results = match (&words.split(' ').collect::<Vec<_>>()[..], operands) {
        (["stack"], _) => Some(vec![b.stack(operands, 0)]),
        (["update", name, switches @ ..], [hyper, gradient, state @ ..]) => {
            let mut position = 0..;
            let hyper = Hyper::from_fn(|| hyper.index(0, position.next().unwrap_or(0)));
            let group =
                group(name, switches).filter(|group| group.algorithm.slots().len() + 1 == state.len());
            group.map(|group| group.updated(state, *gradient, &hyper))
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

/// An optimizer, under PyTorch's name for it and for the settings that are on.
pub fn group(name: &str, switches: &[&str]) -> Option<Group> {
    let is_on = |switch| switches.contains(&switch);
    let algorithm = match name {
        "sgd" if is_on("momentum") => Algorithm::Momentum { nesterov: is_on("nesterov") },
        "sgd" => Algorithm::Sgd,
        "rmsprop" => {
            Algorithm::RmsProp { centered: is_on("centered"), momentum: is_on("momentum"), pytorch: true }
        }
        "adam" => Algorithm::Adam { amsgrad: is_on("amsgrad") },
        "adagrad" => Algorithm::Adagrad,
        "ftrl" => Algorithm::Ftrl,
        _ => return None,
    };
    let [decays, dampens, maximize] = ["weight_decay", "dampening", "maximize"].map(is_on);
    Some(Group { weights: Vec::new(), algorithm, decays, dampens, maximize })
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
