//! Stacks of recurrent layers. Weights in half floats are multiplied as such, and gates and states are widened.

use anfora_ir::ops::{Cell, CumSum, Recurrent};
use anfora_ir::{DType, Val};

use super::AtenTable;
use super::create::dropout;
use crate::call::AtenCall;

pub const TABLE: AtenTable = &[
    ("lstm.input", |c| padded(c, Cell::Lstm)),
    ("gru.input", |c| padded(c, Cell::Gru)),
    ("rnn_tanh.input", |c| padded(c, Cell::Tanh)),
    ("rnn_relu.input", |c| padded(c, Cell::Relu)),
    ("lstm.data", |c| packed(c, Cell::Lstm)),
    ("gru.data", |c| packed(c, Cell::Gru)),
    ("rnn_tanh.data", |c| packed(c, Cell::Tanh)),
    ("rnn_relu.data", |c| packed(c, Cell::Relu)),
    ("lstm_cell", |c| single_step(c, Cell::Lstm)),
    ("gru_cell", |c| single_step(c, Cell::Gru)),
];

fn biased<'g>(x: Val<'g>, bias: Option<Val<'g>>) -> Val<'g> {
    bias.map_or(x, |bias| x + bias)
}

fn single_step<'g>(c: &AtenCall<'_, 'g>, cell: Cell) -> Val<'g> {
    let state = c.tensors("hx");
    let project = |x: Val<'g>, weight, bias| biased(x.projected(c.stored(weight)), c.optional(bias));
    c.b.tuple(&cell.step(project(c.tensor(0), "w_ih", "b_ih"), project(state[0], "w_hh", "b_hh"), &state))
}

fn padded<'g>(c: &AtenCall<'_, 'g>, cell: Cell) -> Val<'g> {
    let time_first = |x: Val<'g>| if c.flag("batch_first") { x.swap_axes(0, 1) } else { x };
    stack(c, cell, time_first(c.tensor(0)), None, time_first)
}

/// The rows of each time follow those of the one before, and the longest sequences come first.
fn packed<'g>(c: &AtenCall<'_, 'g>, cell: Cell) -> Val<'g> {
    let (rows, counts) = (c.tensor(0), c.stored("batch_sizes"));
    let Some(state) = c.tensors("hx").pop() else { return c.refuse("without a first state") };
    let sequences = c.b.iota(DType::I64, state.dim(1));
    let is_live = sequences.less(counts.unsqueeze(1));
    let starts = counts.apply(CumSum { axis: 0.into() }) - counts;
    let x = is_live.unsqueeze(2).select(rows.gather_clamped(starts.unsqueeze(1) + sequences, 0), 0);
    let places = is_live.flatten(0..2).true_positions(&rows.dim(0));
    stack(c, cell, x, Some(is_live.unsqueeze(2)), |y| y.flatten(0..2).gather_clamped(places, 0))
}

/// `x` has time first. A sequence keeps its state at the times when it is not live.
fn stack<'g>(
    c: &AtenCall<'_, 'g>,
    cell: Cell,
    mut x: Val<'g>,
    is_live: Option<Val<'g>>,
    finish: impl FnOnce(Val<'g>) -> Val<'g>,
) -> Val<'g> {
    let (layers, directions) = (c.int("num_layers") as usize, 1 + usize::from(c.flag("bidirectional")));
    let (parameters, firsts) = (c.all_stored("params"), c.tensors("hx"));
    let each = parameters.len() / (layers * directions).max(1);
    if each < 2 + 2 * usize::from(c.flag("has_biases")) {
        return c.refuse("with so few parameters");
    }
    let mut lasts = vec![Vec::new(); firsts.len()];
    for depth in 0..layers {
        if depth > 0 && c.flag("train") {
            x = dropout(c, x, "dropout");
        }
        let outputs = (0..directions).filter_map(|direction| {
            let at = depth * directions + direction;
            let first: Vec<_> = firsts.iter().map(|state| state.index(0, at)).collect();
            let mut results =
                layer(c, cell, (x, is_live), &first, &parameters[at * each..][..each], direction == 1);
            lasts.iter_mut().zip(&results).for_each(|(all, &last)| all.push(last));
            results.pop()
        });
        x = c.b.concat(&outputs.collect::<Vec<_>>(), 2);
    }
    c.b.tuple(&[finish(x)].into_iter().chain(lasts.iter().map(|all| c.b.stack(all, 0))).collect::<Vec<_>>())
}

/// The last state's items, then the outputs. The parameters are the input and recurrent weights, then
/// their biases if there are any, and then an LSTM's projection if it has one.
fn layer<'g>(
    c: &AtenCall<'_, 'g>,
    cell: Cell,
    (x, is_live): (Val<'g>, Option<Val<'g>>),
    first: &[Val<'g>],
    parameters: &[Val<'g>],
    reverse: bool,
) -> Vec<Val<'g>> {
    let (weight, biases) =
        (parameters[1], c.flag("has_biases").then(|| (parameters[2].widened(), parameters[3].widened())));
    // A GRU scales its recurrent bias by a gate, so that one cannot join the input's.
    let bias = biases.map(|(input, recurrent)| if cell == Cell::Gru { input } else { input + recurrent });
    let gates = biased(x.projected(parameters[0]), bias);
    let recurrent_bias = biases.filter(|_| cell == Cell::Gru).map(|(_, bias)| bias);
    let projection = parameters.last().filter(|_| parameters.len() % 2 == 1);
    if projection.is_some() || is_live.is_some() {
        let sequences: Vec<_> = [gates].into_iter().chain(is_live).collect();
        return c.b.scan(first, &sequences, x.dim(0), reverse, |state, items| {
            let mut next = cell.step(items[0], biased(state[0].projected(weight), recurrent_bias), state);
            next[0] = projection.map_or(next[0], |&projection| next[0].projected(projection));
            let kept = next
                .iter()
                .zip(state)
                .map(|(&new, &old)| items.get(1).map_or(new, |live| live.select(new, old)));
            kept.chain([next[0]]).collect()
        });
    }
    let recurrent_bias = (cell == Cell::Gru)
        .then(|| recurrent_bias.map_or_else(|| gates.zeros_like(), |bias| bias.broadcast(&gates.shape())));
    let operands: Vec<_> =
        [gates, weight].into_iter().chain(first.iter().copied()).chain(recurrent_bias).collect();
    c.b.apply(Recurrent { cell, reverse }, &operands).items()
}
