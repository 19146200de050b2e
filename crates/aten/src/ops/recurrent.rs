//! Stacks of recurrent layers.

use anfora_ir::Val;
use anfora_ir::ops::{Cell, Linear, Recurrent};

use super::AtenTable;
use super::create::dropout;
use crate::call::AtenCall;

pub const TABLE: AtenTable = &[
    ("lstm.input", |c| stack(c, Cell::Lstm)),
    ("gru.input", |c| stack(c, Cell::Gru)),
    ("rnn_tanh.input", |c| stack(c, Cell::Tanh)),
    ("rnn_relu.input", |c| stack(c, Cell::Relu)),
    ("lstm_cell", |c| single_step(c, Cell::Lstm)),
    ("gru_cell", |c| single_step(c, Cell::Gru)),
];

fn single_step<'g>(c: &AtenCall<'_, 'g>, cell: Cell) -> Val<'g> {
    let state = c.tensors("hx");
    let project = |x: Val<'g>, weight, bias| {
        c.b.apply(Linear {}, &[x, c.tensor(weight)].into_iter().chain(c.optional(bias)).collect::<Vec<_>>())
    };
    c.b.tuple(&cell.step(project(c.tensor(0), "w_ih", "b_ih"), project(state[0], "w_hh", "b_hh"), &state))
}

fn stack<'g>(c: &AtenCall<'_, 'g>, cell: Cell) -> Val<'g> {
    let time_first = |x: Val<'g>| if c.flag("batch_first") { x.swap_axes(0, 1) } else { x };
    let (layers, directions) = (c.int("num_layers") as usize, 1 + usize::from(c.flag("bidirectional")));
    let (parameters, firsts) = (c.tensors("params"), c.tensors("hx"));
    let each = parameters.len() / (layers * directions).max(1);
    if each < 2 + 2 * usize::from(c.flag("has_biases")) {
        return c.refuse("with so few parameters");
    }
    let (mut x, mut lasts) = (time_first(c.tensor(0)), vec![Vec::new(); firsts.len()]);
    for depth in 0..layers {
        if depth > 0 && c.flag("train") {
            x = dropout(c, x, "dropout");
        }
        let outputs = (0..directions).filter_map(|direction| {
            let at = depth * directions + direction;
            let first: Vec<_> = firsts.iter().map(|state| state.index(0, at)).collect();
            let mut results = layer(c, cell, x, &first, &parameters[at * each..][..each], direction == 1);
            lasts.iter_mut().zip(&results).for_each(|(all, &last)| all.push(last));
            results.pop()
        });
        x = c.b.concat(&outputs.collect::<Vec<_>>(), 2);
    }
    c.b.tuple(
        &[time_first(x)].into_iter().chain(lasts.iter().map(|all| c.b.stack(all, 0))).collect::<Vec<_>>(),
    )
}

/// The last state's items, then the outputs. The parameters are the input and recurrent weights, then
/// their biases if there are any, and then an LSTM's projection if it has one.
fn layer<'g>(
    c: &AtenCall<'_, 'g>,
    cell: Cell,
    x: Val<'g>,
    first: &[Val<'g>],
    parameters: &[Val<'g>],
    reverse: bool,
) -> Vec<Val<'g>> {
    let (weight, biases) = (parameters[1], c.flag("has_biases").then(|| (parameters[2], parameters[3])));
    // A GRU scales its recurrent bias by a gate, so that one cannot join the input's.
    let bias = biases.map(|(input, recurrent)| if cell == Cell::Gru { input } else { input + recurrent });
    let gates = c.b.apply(Linear {}, &[x, parameters[0]].into_iter().chain(bias).collect::<Vec<_>>());
    if parameters.len() % 2 == 1 {
        return c.b.scan(first, &[gates], x.dim(0), reverse, |state, gates| {
            let next = cell.step(gates[0], state[0].matmul(weight.t()), state);
            let hidden = next[0].matmul(parameters[parameters.len() - 1].t());
            [&[hidden], &next[1..], &[hidden]].concat()
        });
    }
    let recurrent_bias = (cell == Cell::Gru)
        .then(|| biases.map_or_else(|| gates.zeros_like(), |(_, bias)| bias.broadcast(&gates.shape())));
    let operands: Vec<_> =
        [gates, weight].into_iter().chain(first.iter().copied()).chain(recurrent_bias).collect();
    c.b.apply(Recurrent { cell, reverse }, &operands).items()
}
