//! Recurrent layers.

use anfora_ir::ops::{Cell, Recurrent};
use anfora_ir::{DType, Dim, Val};

use super::{OnnxCall, OnnxTable};
use crate::error::{Fallible, ensure};
use crate::onnx::call::unsupported;

pub const TABLE: OnnxTable = &[
    ("GRU", |n| layer(n, Cell::Gru, &["Sigmoid", "Tanh"], &[1, 0, 2])),
    ("LSTM", |n| layer(n, Cell::Lstm, &["Sigmoid", "Tanh", "Tanh"], &[0, 2, 3, 1])),
    ("RNN", |n| match n.texts("activations").unwrap_or_default().first() {
        Some(&"Relu") => layer(n, Cell::Relu, &["Relu"], &[0]),
        _ => layer(n, Cell::Tanh, &["Tanh"], &[0]),
    }),
];

/// `gates` says where ONNX keeps each of the cell's gates.
fn layer<'g>(n: &OnnxCall<'_, 'g>, cell: Cell, activations: &[&str], gates: &[usize]) -> Fallible<Val<'g>> {
    let reversals = match n.text("direction", "forward") {
        "forward" => &[false][..],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => return Err(unsupported("direction", other)),
    };
    let named = n.texts("activations").unwrap_or(activations.repeat(reversals.len()));
    ensure!(named.len() >= activations.len() * reversals.len(), "it names too few activations");
    let functions = GateActivation::all(n, &named)?;
    n.ignore(&["hidden_size"]);
    let (b, batch_first) = (n.b, n.flag("layout", false));
    let swapped = |x: Val<'g>| if batch_first { x.swap_axes(0, 1) } else { x };
    let (x, of_input, of_hidden) = (swapped(n.x()?), n.input(1)?, n.input(2)?);
    let (width, steps) = (of_hidden.dim(2), x.dim(0));
    let are_full = |lengths: Vec<Dim>| lengths.iter().all(|length| *length == steps);
    let lengths = n.optional(4).filter(|_| !n.sizes(4).is_ok_and(are_full));
    let (clip, is_lstm) = (n.float("clip"), cell == Cell::Lstm);
    let peepholes = is_lstm.then(|| n.optional(7)).flatten();
    let is_coupled = is_lstm && n.flag("input_forget", false);
    let resets_first = cell == Cell::Gru && !n.flag("linear_before_reset", false);
    let is_usual = named.chunks(activations.len()).all(|own| own == activations)
        && (lengths, peepholes, clip, is_coupled, resets_first) == (None, None, None, false, false);

    let run = |(direction, &reverse): (usize, &bool)| {
        let gate = |all: Val<'g>, at: usize| all.index(0, direction).slice(0, &width * at, &width);
        let reordered = |all, first: usize| {
            b.concat(&gates.iter().map(|at| gate(all, first + at)).collect::<Vec<_>>(), 0)
        };
        let zeros = |shape: &[Dim]| b.full(x.dtype(), shape, 0);
        let bias =
            |first| n.optional(3).map_or(zeros(&[&width * gates.len()]), |bias| reordered(bias, first));
        let state = |at| {
            n.optional(at).map_or(zeros(&[x.dim(1), width.clone()]), |all| swapped(all).index(0, direction))
        };
        let (projected, weight) = (x.matmul(reordered(of_input, 0).t()) + bias(0), reordered(of_hidden, 0));
        let (both_biases, op) = (projected + bias(gates.len()), Recurrent { cell, reverse });
        match cell {
            _ if !is_usual => {
                let functions = &functions[direction * activations.len()..];
                let peepholes = peepholes.map(|all| all.index(0, direction));
                let hidden_bias = bias(gates.len());
                let variant = CustomCell {
                    cell,
                    functions,
                    weight,
                    hidden_bias,
                    peepholes,
                    clip,
                    is_coupled,
                    resets_first,
                };
                let first: Vec<_> = (5..6 + usize::from(is_lstm)).map(state).collect();
                variant.run(projected, &first, lengths, reverse)
            }
            Cell::Gru => b
                .apply(op, &[projected, weight, state(5), bias(gates.len()).broadcast(&projected.shape())])
                .items(),
            Cell::Lstm => b.apply(op, &[both_biases, weight, state(5), state(6)]).items(),
            _ => b.apply(op, &[both_biases, weight, state(5)]).items(),
        }
    };
    // Each direction gives its last state's items, and then every hidden state.
    let runs: Vec<_> = reversals.iter().enumerate().map(run).collect();
    let stacked = |item: usize, axis| {
        b.stack(&runs.iter().filter_map(|run| run.get(item).copied()).collect::<Vec<_>>(), axis)
    };
    let states = runs[0].len() - 1;
    let all = if batch_first { stacked(states, 1).move_axis(2, 0) } else { stacked(states, 1) };
    Ok(b.tuple(
        &[all].into_iter().chain((0..states).map(|item| swapped(stacked(item, 0)))).collect::<Vec<_>>(),
    ))
}

/// It takes a value, an alpha and a beta.
type ActivationFunction = for<'g> fn(Val<'g>, f64, f64) -> Val<'g>;

#[derive(Clone, Copy)]
struct GateActivation {
    function: ActivationFunction,
    alpha: f64,
    beta: f64,
}

impl GateActivation {
    /// Each function that has settings takes the next ones from the node's lists.
    fn all(n: &OnnxCall<'_, '_>, names: &[&str]) -> Fallible<Vec<Self>> {
        let mut lists =
            ["activation_alpha", "activation_beta"].map(|name| n.floats(name).unwrap_or_default().iter());
        let one = |name: &&str| {
            let (function, defaults): (ActivationFunction, &[f64]) = match *name {
                "Affine" => (|x, alpha, beta| x * alpha + beta, &[1.0, 0.0]),
                "Elu" => (|x, alpha, _| x.elu(alpha), &[1.0]),
                "HardSigmoid" => (|x, alpha, beta| (x * alpha + beta).clamp(0, 1), &[0.2, 0.5]),
                "LeakyRelu" => (|x, alpha, _| x.leaky_relu(alpha), &[0.01]),
                "Relu" => (|x, _, _| x.relu(), &[]),
                "ScaledTanh" => (|x, alpha, beta| (x * beta).tanh() * alpha, &[1.0, 1.0]),
                "Sigmoid" => (|x, _, _| x.sigmoid(), &[]),
                "Softplus" => (|x, _, _| x.softplus(), &[]),
                "Softsign" => (|x, _, _| x.softsign(), &[]),
                "Tanh" => (|x, _, _| x.tanh(), &[]),
                "ThresholdedRelu" => (|x, alpha, _| x.greater(alpha).select(x, 0), &[1.0]),
                other => return Err(unsupported("activations", other)),
            };
            let [alpha, beta] = [0, 1].map(|at| {
                defaults
                    .get(at)
                    .map_or(0.0, |&default| lists[at].next().map_or(default, |&given| given.into()))
            });
            Ok(Self { function, alpha, beta })
        };
        names.iter().map(one).collect()
    }

    fn of(self, x: Val<'_>) -> Val<'_> {
        (self.function)(x, self.alpha, self.beta)
    }
}

/// One direction of a layer that the IR's own cells do not cover. Its gates are in their order.
struct CustomCell<'a, 'g> {
    cell: Cell,
    functions: &'a [GateActivation],
    weight: Val<'g>,
    hidden_bias: Val<'g>,
    /// Peephole weights, for the input, output and forget gates.
    peepholes: Option<Val<'g>>,
    clip: Option<f64>,
    /// Whether an LSTM forgets as much as it takes in.
    is_coupled: bool,
    /// Whether a GRU applies its reset gate before the recurrent matmul.
    resets_first: bool,
}

impl<'g> CustomCell<'_, 'g> {
    /// Past the end of its sequence, an example keeps its state and gives zeros.
    fn run(&self, x: Val<'g>, first: &[Val<'g>], lengths: Option<Val<'g>>, reverse: bool) -> Vec<Val<'g>> {
        let b = x.builder();
        let is_live = lengths.map(|lengths| {
            let lengths = lengths.check_range(0, x.dim(0) + 1, "sequence length").cast(DType::I64);
            x.coordinates(0, DType::I64).less(lengths.unsqueeze(1))
        });
        let sequences: Vec<_> = [x].into_iter().chain(is_live).collect();
        b.scan(first, &sequences, x.dim(0), reverse, |state, items| {
            let next = self.step(items[0], state);
            let old = state.iter().copied().chain([state[0].zeros_like()]);
            let new = next.iter().chain(&next[..1]);
            new.zip(old)
                .map(|(&new, old)| items.get(1).map_or(new, |is_live| is_live.select(new, old)))
                .collect()
        })
    }

    fn step(&self, x: Val<'g>, state: &[Val<'g>]) -> Vec<Val<'g>> {
        let (hidden, width) = (state[0], state[0].dim(1));
        let part = |all: Val<'g>, axis: i32, gate: usize| all.slice(axis, &width * gate, &width);
        let recurrent =
            |at, hidden: Val<'g>| hidden.matmul(part(self.weight, 0, at).t()) + part(self.hidden_bias, 0, at);
        let sum = |at| part(x, 1, at) + recurrent(at, hidden);
        let gate = |function: usize, x: Val<'g>| {
            self.functions[function].of(self.clip.map_or(x, |most| x.clamp(-most, most)))
        };
        match self.cell {
            Cell::Tanh | Cell::Relu => vec![gate(0, sum(0))],
            Cell::Gru => {
                let reset = gate(0, sum(0));
                let past = if self.resets_first {
                    recurrent(2, reset * hidden)
                } else {
                    reset * recurrent(2, hidden)
                };
                let new = gate(1, part(x, 1, 2) + past);
                vec![new + gate(0, sum(1)) * (hidden - new)]
            }
            Cell::Lstm => {
                let peeping = |at, hole, cell: Val<'g>| {
                    gate(0, self.peepholes.map_or(sum(at), |holes| sum(at) + part(holes, 0, hole) * cell))
                };
                let input = peeping(0, 0, state[1]);
                let forget = if self.is_coupled { 1.0 - input } else { peeping(1, 2, state[1]) };
                let cell = forget * state[1] + input * gate(1, sum(2));
                vec![peeping(3, 1, cell) * self.functions[2].of(cell), cell]
            }
        }
    }
}
