//! Recurrent layers.

use anfora_ir::ops::{Cell, Recurrent};
use anfora_ir::{Dim, Val};

use super::{Call, Table};
use crate::error::{Outcome, ensure};
use crate::onnx::call::unsupported;

pub const TABLE: Table = &[
    ("GRU", |n| layer(n, Cell::Gru, &["Sigmoid", "Tanh"], &[1, 0, 2])),
    ("LSTM", |n| layer(n, Cell::Lstm, &["Sigmoid", "Tanh", "Tanh"], &[0, 2, 3, 1])),
    ("RNN", |n| match n.texts("activations").unwrap_or_default().first() {
        Some(&"Relu") => layer(n, Cell::Relu, &["Relu"], &[0]),
        _ => layer(n, Cell::Tanh, &["Tanh"], &[0]),
    }),
];

/// `gates` says where ONNX keeps each of the cell's gates.
fn layer<'g>(n: &Call<'_, 'g>, cell: Cell, activations: &[&str], gates: &[usize]) -> Outcome<Val<'g>> {
    let named = n.texts("activations").unwrap_or_default();
    ensure!(
        named.chunks(activations.len()).all(|own| own == activations),
        "it supports only {activations:?}"
    );
    ensure!(!n.flag("input_forget", false), "`input_forget` is not supported");
    let reversals = match n.text("direction", "forward") {
        "forward" => &[false][..],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => return Err(unsupported("direction", other)),
    };
    n.ignore(&["hidden_size"]);
    let (b, batch_first) = (n.b, n.flag("layout", false));
    let swapped = |x: Val<'g>| if batch_first { x.swap_axes(0, 1) } else { x };
    let (x, of_input, of_hidden) = (swapped(n.x()?), n.input(1)?, n.input(2)?);
    let (width, steps) = (of_hidden.dim(2), x.dim(0));
    let are_full = |lengths: Vec<Dim>| lengths.iter().all(|length| *length == steps);
    ensure!(
        n.given(4, Call::sizes)?.is_none_or(are_full),
        "sequences of different lengths are not supported"
    );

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
            Cell::Gru if !n.flag("linear_before_reset", false) => {
                gru_that_resets_first(both_biases, weight, state(5), reverse)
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

/// ONNX's default GRU, which applies the reset gate before the recurrent product.
fn gru_that_resets_first<'g>(x: Val<'g>, weight: Val<'g>, first: Val<'g>, reverse: bool) -> Vec<Val<'g>> {
    let width = first.dim(1);
    x.builder().scan(&[first], &[x], x.dim(0), reverse, |state, items| {
        let part = |all: Val<'g>, axis: i32, gate: usize| all.slice(axis, &width * gate, &width);
        let gate = |at, hidden: Val<'g>| part(items[0], 1, at) + hidden.matmul(part(weight, 0, at).t());
        let new = gate(2, gate(0, state[0]).sigmoid() * state[0]).tanh();
        vec![new + gate(1, state[0]).sigmoid() * (state[0] - new); 2]
    })
}
