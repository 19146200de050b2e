//! LayerNorm and RMSNorm.

use anfora_ir::{Axis, Dim, Real, Val, ops};
use anfora_rewrite::{Match, Rule};

use crate::built_in::callback;

/// A mean along `axes`, as one operator or as a sum and a division.
fn mean(of: &str) -> String {
    format!("either(mean({of}, axes=axes, keep=true), sum({of}, axes=axes, keep=true) / count)")
}

/// `x` divided by the root of its mean square.
fn normalised(x: &str) -> String {
    let variance = format!("{} + epsilon", mean(&format!("{x} * {x}")));
    format!("v = {variance}; either({x} / sqrt(v), {x} * either(1 / sqrt(v), pow(v, -0.5)))")
}

/// The first axis and epsilon, if the statistics are over the trailing axes of `x`.
fn settings(m: &Match<'_>) -> Option<(Axis, Real)> {
    let (x, axes) = (m["x"], m.attribute::<Vec<usize>>("axes")?);
    let first = *axes.first()?;
    let count: Dim = x.shape().get(first..)?.iter().product();
    let divides_by_count = m.get("count").is_none() || m.number("count")? == count.known()? as f64;
    (axes.into_iter().eq(first..x.rank()) && divides_by_count)
        .then_some((first.into(), Real(m.number("epsilon")?)))
}

/// The bare normalisation is found first. It then takes in a scale, and then a shift.
pub fn layer_norm() -> Vec<Rule> {
    let bare = format!("d = x - {}; {}", mean("x"), normalised("d"));
    vec![
        callback("recognise_layer_norm", &bare, |m| {
            let (x, (axis, epsilon)) = (m["x"], settings(m)?);
            let [gamma, beta] = [1, 0].map(|value| m.b.full(x.dtype(), &x.shape()[axis.index()..], value));
            Some(m.b.apply(ops::LayerNorm { axis, parameter_axis: axis, epsilon }, &[x, gamma, beta]).get(0))
        }),
        callback("layer_norm_takes_scale", "norm = layer_norm(x, gamma, beta, ...); norm[0] * scale", |m| {
            (is_all(m["gamma"], 1.0) && is_all(m["beta"], 0.0))
                .then(|| with_parameters(m, m["scale"], m["beta"]))?
        }),
        callback("layer_norm_takes_shift", "norm = layer_norm(x, gamma, beta, ...); norm[0] + shift", |m| {
            is_all(m["beta"], 0.0).then(|| with_parameters(m, m["gamma"], m["shift"]))?
        }),
    ]
}

fn is_all(value: Val<'_>, number: f64) -> bool {
    value.as_uniform().is_some_and(|uniform| uniform.as_f64() == number)
}

fn with_parameters<'g>(m: &Match<'g>, gamma: Val<'g>, beta: Val<'g>) -> Option<Val<'g>> {
    let shape = m["gamma"].shape();
    let fitted = |value: Val<'g>| {
        value.shape().strip_suffix(&shape[..])?.iter().all(|dim| *dim == 1).then(|| value.reshape(&shape))
    };
    Some(m.b.apply(m["norm"].data().op.clone(), &[m["x"], fitted(gamma)?, fitted(beta)?]).get(0))
}

pub fn rms_norm() -> Vec<Rule> {
    vec![callback("recognise_rms_norm", &normalised("x"), |m| {
        settings(m).map(|(axis, epsilon)| m["x"].apply(ops::RmsNorm { axis, epsilon }))
    })]
}
