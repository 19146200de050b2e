//! Splits the epilogue of a matmul into what comes with the sums, and a kernel over their results.

use anfora_core::{Binary, DType};
use anfora_program::simplify::keep_live;
use anfora_program::{Destination, Inst, Kernel, Matmul, Output, Value, View};

use crate::memory::{Memory, PACK_BYTES};

/// The matmul's epilogue, or one that only stores it.
pub fn epilogue_of(matmul: &Matmul) -> Kernel {
    match &matmul.destination {
        Destination::Epilogue(kernel) => kernel.clone(),
        Destination::Store(view) => Kernel {
            extents: [&matmul.batch[..], &[matmul.m, matmul.n]].concat(),
            row_axis: matmul.batch.len() + 1,
            body: vec![Inst::Matmul(matmul.accumulator)],
            outputs: vec![Output { view: view.clone(), value: Value(0), across_rows: None }],
        },
    }
}

pub struct SplitEpilogue {
    /// The type of the results: that of the sums, or of half operands. They are rounded once, after the bias.
    pub dtype: DType,
    /// A vector of half floats, with one for each column.
    pub bias: Option<View>,
    /// Its [`Inst::Matmul`] gives the results.
    pub rest: Kernel,
}

impl SplitEpilogue {
    pub fn new(memory: &Memory, epilogue: &Kernel, operands: DType) -> Self {
        let (body, wide) = (&epilogue.body, operands.computed_as());
        let only_user = |value: Value| {
            let uses = |&at: &usize| body[at].operands().any(|operand| operand == value);
            let users: Vec<_> = (0..body.len()).filter(uses).collect();
            let is_stored = epilogue.outputs.iter().any(|output| output.value == value);
            (users.len() == 1 && !is_stored).then(|| Value(users[0] as u32))
        };
        let cast_to = |to: DType, value: Value| {
            only_user(value).filter(|user| operands.is_half() && body[user.index()] == Inst::Cast(to, value))
        };
        let bias_in = |value: Value| {
            let Inst::Cast(_, narrow) = body[value.index()] else { return None };
            let Inst::Load(view) = &body[narrow.index()] else { return None };
            let is_vector =
                matches!(view.strides.split_last(), Some((1, outer)) if outer.iter().all(|&it| it == 0));
            let is_readable = memory.dtype(view.buffer) == operands && memory.is_aligned(view, PACK_BYTES);
            (is_vector && is_readable).then(|| view.clone())
        };
        let biased = |sums: Value| {
            let total = only_user(sums)?;
            let Inst::Binary(Binary::Add, a, b) = body[total.index()] else { return None };
            Some((cast_to(operands, total)?, Some(bias_in(if a == sums { b } else { a })?)))
        };
        let mut all =
            (0..body.len() as u32).map(Value).filter(|at| matches!(body[at.index()], Inst::Matmul(_)));
        let head =
            all.next().filter(|_| all.next().is_none()).and_then(|sums| match cast_to(operands, sums) {
                Some(rounded) => cast_to(wide, rounded).and_then(biased).or(Some((rounded, None))),
                None => biased(sums),
            });
        let Some((results, bias)) = head else {
            return Self::unrounded(epilogue, operands);
        };
        let mut rest = epilogue.clone();
        rest.body[results.index()] = Inst::Matmul(operands);
        let positions = keep_live(&mut rest.body, rest.outputs.iter().map(|output| output.value.index()));
        rest.outputs.iter_mut().for_each(|it| it.value = Value(positions[it.value.index()] as u32));
        Self { dtype: operands, bias, rest }
    }

    /// Leaves all to the kernel.
    pub fn unrounded(epilogue: &Kernel, operands: DType) -> Self {
        Self { dtype: operands.computed_as(), bias: None, rest: epilogue.clone() }
    }

    /// The position of an output that is the results as they are.
    pub fn plain_output(&self) -> Option<usize> {
        let is_plain = |output: &Output| {
            output.across_rows.is_none() && matches!(self.rest.body[output.value.index()], Inst::Matmul(_))
        };
        self.rest.outputs.iter().position(is_plain)
    }
}

/// An epilogue as a kernel of its own, for results that are in memory.
pub fn reading(mut epilogue: Kernel, results: &View) -> Kernel {
    let matmuls = epilogue.body.iter_mut().filter(|inst| matches!(inst, Inst::Matmul(_)));
    matmuls.for_each(|inst| *inst = Inst::Load(results.clone()));
    epilogue
}
