//! Recurrent layers, with PyTorch's order of gates.

use crate::operator::operator;
use crate::{Attr, Attribute, Backward, Builder, Gradients, Operator, Val};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    Tanh,
    Relu,
    /// The gates are reset, update and new. The reset gate applies after the matmul.
    Gru,
    /// The gates are input, forget, cell and output.
    Lstm,
}

impl Attribute for Cell {
    fn to_attr(&self) -> Attr {
        Attr::Text(format!("{self:?}").to_lowercase())
    }

    fn from_attr(attr: &Attr) -> Option<Self> {
        [Self::Tanh, Self::Relu, Self::Gru, Self::Lstm].into_iter().find(|cell| cell.to_attr() == *attr)
    }
}

impl Cell {
    /// The next state, from the projections of the input and of the hidden state. A state is the
    /// hidden one and, for an LSTM, then the cell's.
    pub fn step<'g>(self, input: Val<'g>, recurrent: Val<'g>, state: &[Val<'g>]) -> Vec<Val<'g>> {
        let width = state[state.len() - 1].dim(-1);
        let part = |x: Val<'g>, gate: usize| x.slice(-1, &width * gate, &width);
        let gate = |at: usize| part(input, at) + part(recurrent, at);
        match self {
            Self::Tanh => vec![(input + recurrent).tanh()],
            Self::Relu => vec![(input + recurrent).relu()],
            Self::Gru => {
                let new = (part(input, 2) + gate(0).sigmoid() * part(recurrent, 2)).tanh();
                vec![new + gate(1).sigmoid() * (state[0] - new)]
            }
            Self::Lstm => {
                let cell = gate(1).sigmoid() * state[1] + gate(0).sigmoid() * gate(2).tanh();
                vec![gate(3).sigmoid() * cell.tanh(), cell]
            }
        }
    }
}

impl Val<'_> {
    /// This times the transposed `weight`, which may be a half float. The result has this one's type.
    pub fn projected(self, weight: Self) -> Self {
        let narrow =
            if weight.dtype().computed_as() == self.dtype() { self.cast(weight.dtype()) } else { self };
        narrow.matmul(weight.t()).cast(self.dtype())
    }
}

operator! {
    /// One layer in one direction. `x` is `[time, batch, gates]` and has already been through the
    /// input weights; `weight` is `[gates, width]`. `extra` is an LSTM's first cell state, or what a
    /// GRU adds to the recurrent matmul, of `x`'s shape. Gives the last state's items, and then
    /// the hidden state at every time. The matmuls have the weight's type, which may be a half float.
    Recurrent = "recurrent"("x, weight, hidden, extra?") { cell: Cell, reverse: bool = false }
}

impl Operator for Recurrent {
    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        let (x, weight, hidden) = (inputs[0], inputs[1], inputs[2]);
        let (first, sequences) = match (self.cell, inputs.get(3)) {
            (Cell::Tanh | Cell::Relu, None) => (vec![hidden], vec![x]),
            (Cell::Gru, Some(&bias)) => (vec![hidden], vec![x, bias]),
            (Cell::Lstm, Some(&cell)) => (vec![hidden, cell], vec![x]),
            _ => return Some(b.fail("a GRU and an LSTM take four operands, and the other cells three")),
        };
        Some(b.tuple(&b.scan(&first, &sequences, x.dim(0), self.reverse, |state, items| {
            let matmul = state[0].projected(weight);
            let mut next =
                self.cell.step(items[0], items.get(1).map_or(matmul, |&bias| matmul + bias), state);
            next.push(next[0]);
            next
        })))
    }

    /// The weight's gradient is one matmul after the loop.
    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        let b = call.b;
        // This operand is added to the recurrent matmul, and so has the same gradient.
        let addend = if self.cell == Cell::Gru { 3 } else { 0 };
        let wanted = |at: usize| at == addend || at != 1 && call.wants(call.inputs[at]);
        let mut gradients = b.vjp(call.inputs, wanted, |stand_ins| {
            let y =
                b.with_origin(call.y.data().origin.clone(), || self.expand(b, stand_ins)).unwrap_or(call.y);
            b.redirect(call.y, y);
            (y, call.dy)
        });
        let (first, all) = (call.inputs[2].unsqueeze(0), call.y.items().pop()?);
        gradients[1] = gradients[addend].and_then(|of_products| {
            call.of(1, || {
                let rest = all.slice(0, usize::from(self.reverse), all.dim(0) - 1);
                let previous = b.concat(&if self.reverse { [rest, first] } else { [first, rest] }, 0);
                let [dy, x] = [of_products, previous].map(|x| x.flatten(0..2).cast(call.inputs[1].dtype()));
                dy.t().matmul(x)
            })
        });
        Some(gradients)
    }
}
