//! A model's outputs as they are outside training, for any number of rows.

use std::num::NonZero;

use anfora_formats::StoredArray;
use anfora_ir::{Module, Op};

use crate::engine::{Compiled, Role};
use crate::model::conform;
use crate::rebuild::{builder_with, rebuild};
use crate::{Error, Model, Tensor};

const BATCH: usize = 32;

impl Model {
    /// Computes the outputs with dropout off and with batch norm's running statistics. Nothing changes.
    ///
    /// The first axes are taken `batch_size` rows at a time, by default 32, so that temporaries stay small
    /// and a model with a fixed number of rows takes any. One that mixes its rows is given all at once.
    pub fn predict(
        &self,
        inputs: &[Tensor],
        batch_size: Option<NonZero<usize>>,
    ) -> Result<Vec<Tensor>, Error> {
        let inputs = conform(inputs, self.inputs())?;
        let (fixed, mut counts) =
            (self.fixed_rows(), inputs.iter().filter_map(|input| input.shape().first()));
        let size = fixed.or(batch_size.map(NonZero::get)).unwrap_or(BATCH);
        let rows = counts.next().filter(|first| counts.all(|count| count == *first)).copied().unwrap_or(0);
        let is_divided = match fixed {
            Some(fixed) => {
                rows != fixed
                    && (fixed == 1
                        || self.outputs().iter().all(|port| port.ty.shape.first() == Some(&fixed.into())))
            }
            None => rows > size && self.gives_a_row_for_each(),
        };
        if rows == 0 || !is_divided {
            return self.evaluate(&inputs);
        }
        let run = |picked: &[usize]| {
            let batch = inputs.iter().map(|input| StoredArray::from(input.clone()).rows(picked));
            self.evaluate(&batch.collect::<Result<Vec<_>, _>>()?)
        };
        let counts = fixed.map_or([size.max(2), size.max(2) - 1], |fixed| [fixed; 2]);
        if fixed != Some(1) && !keeps_rows_apart(run, rows, counts)? {
            return self.evaluate(&inputs);
        }
        let mut wholes: Vec<Tensor> = Vec::new();
        for first in (0..rows).step_by(size) {
            // A model of a fixed size has its last batch filled up with the last row.
            let end = if fixed.is_some() { first + size } else { rows.min(first + size) };
            let outputs = run(&(first..end).map(|row| row.min(rows - 1)).collect::<Vec<_>>())?;
            for (at, output) in outputs.iter().enumerate() {
                if first == 0 {
                    let row = output.shape().strip_prefix(&[size]).unwrap_or(output.shape());
                    wholes.push(Tensor::zeros(output.dtype(), &[&[rows], row].concat())?);
                }
                let width = wholes[at].bytes().len() / rows;
                let place = &mut wholes[at].bytes_mut()[first * width..end.min(rows) * width];
                place.copy_from_slice(&output.bytes()[..place.len()]);
            }
        }
        Ok(wholes)
    }

    /// Whether all inputs and outputs have one symbol for their first axis, and for no other.
    fn gives_a_row_for_each(&self) -> bool {
        let inputs = self.inputs().iter().filter_map(|port| port.ty.shape.first());
        let Some(symbols) = inputs.map(|rows| rows.as_symbol().cloned()).collect::<Option<Vec<_>>>() else {
            return false;
        };
        let with_rows = |rows: usize| symbols.iter().map(|name| (name.clone(), rows.into())).collect();
        self.inputs().iter().filter(|port| port.ty.rank() > 0).chain(self.outputs()).all(|port| {
            let [few, many] = [2, 7].map(|rows| port.ty.substitute(&with_rows(rows)).shape);
            few.first() == Some(&2.into()) && many.first() == Some(&7.into()) && few[1..] == many[1..]
        })
    }

    /// The outputs for one batch.
    pub(crate) fn evaluate(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        let known = self.lock().evaluation.take();
        let mut compiled = match known {
            Some(compiled) => compiled,
            None => Compiled::new(self.evaluation_module()?, &self.definition.compiler)?,
        };
        let outputs = self.run_on_copies(&mut compiled, inputs);
        self.lock().evaluation = Some(compiled);
        outputs
    }

    pub(crate) fn evaluation_module(&self) -> Result<Module, Error> {
        let definition = &self.definition;
        let old = definition.additions.inference.as_ref().unwrap_or(&definition.module);
        let old = anfora_passes::run_until(old.clone(), "specialise", &definition.compiler.passes)?;
        let b = builder_with(old.weights.values());
        rebuild(&old, &b, |data, inputs| match &data.op {
            Op::Dropout(_) => Some(inputs[0]),
            Op::FusedAttention(op) => Some(
                b.apply(anfora_ir::ops::FusedAttention { ratio: anfora_ir::Real(0.0), ..op.clone() }, inputs),
            ),
            _ => None,
        });
        Ok(b.finish()?)
    }

    /// Runs a module that has the model's weights, and drops what it writes to them.
    pub(crate) fn run_on_copies(
        &self,
        compiled: &mut Compiled,
        batch: &[Tensor],
    ) -> Result<Vec<Tensor>, Error> {
        let program = compiled.bind(batch.iter().map(|input| (input.dtype(), input.shape())))?;
        let (mut outputs, mut state) = (program.new_outputs()?, self.lock());
        let mut copies = Vec::new();
        for (weight, &role) in state.weights.iter().zip(program.weight_roles()) {
            let copy = || self.definition.compiler.device.store(weight.to_tensor()?);
            copies.push((role == Role::State).then(copy).transpose()?);
        }
        let weights = state.weights.iter_mut().zip(&mut copies);
        program.run_on(
            batch.iter(),
            &mut outputs,
            weights.map(|(weight, copy)| copy.as_mut().unwrap_or(weight)),
        )?;
        Ok(outputs)
    }
}

/// Whether some rows give the same in reverse order and in other company. The first axis of a recurrent
/// model may be time, and nothing in its types says so. The two trials have `first` and `second` rows.
fn keeps_rows_apart(
    run: impl Fn(&[usize]) -> Result<Vec<Tensor>, Error>,
    rows: usize,
    [first, second]: [usize; 2],
) -> Result<bool, Error> {
    let run_on = |places: &[usize]| run(&places.iter().map(|place| place % rows).collect::<Vec<_>>());
    let all: Vec<_> = (0..first).collect();
    let others: Vec<_> = (0..second).map(|place| first - 1 - place / 2).collect();
    let expected = run_on(&all)?.into_iter().map(|output| StoredArray::from(output).rows(&others));
    Ok(are_close(&expected.collect::<Result<Vec<_>, _>>()?, &run_on(&others)?))
}

/// Whether two runs differ by no more than another order of sums could explain.
pub(crate) fn are_close(expected: &[Tensor], found: &[Tensor]) -> bool {
    expected.iter().zip(found).all(|(a, b)| {
        let sizes = a.scalars().map(|x| x.as_f64().abs()).filter(|size| size.is_finite());
        let margin = sizes.fold(0.0, f64::max) * if a.dtype().size() == 2 { 2e-2 } else { 1e-4 };
        let pairs = a.scalars().zip(b.scalars()).map(|(x, y)| (x.as_f64(), y.as_f64()));
        a.len() == b.len() && { pairs }
            .all(|(x, y)| x == y || (x - y).abs() <= margin || x.is_nan() && y.is_nan())
    })
}
