//! The meaning of calls, branches and loops.

use super::{Evaluator, ExactArray, ExactValue, Time};
use crate::{Dim, Error, Op, Origin, Type, ops};

impl Evaluator<'_> {
    /// `time` is that of the operator's state token.
    pub(super) fn control(
        &mut self,
        op: &Op,
        inputs: &[ExactValue],
        time: Time,
        at: &Origin,
    ) -> Result<ExactValue, Error> {
        let fail = |why: String| Error::new(at, why);
        let holds =
            |value: &ExactValue| Ok(value.as_array().map_err(fail)?.elements.iter().all(|x| x.is_true()));
        let start = self.now;
        // An iteration sees the writes of the iterations before it.
        let mut call = |function: &ExactValue, arguments: &[ExactValue]| {
            self.call(function, arguments, if self.now > start { self.now } else { time }, at)
        };
        match (op, inputs) {
            (Op::If(_), [condition, then, otherwise]) => {
                call(if holds(condition)? { then } else { otherwise }, &[])
            }
            (Op::While(_), [test, body, first @ ..]) => {
                let mut values = ExactValue::Tuple(first.to_vec());
                let mut interrupts = anfora_core::Interrupts::default();
                while holds(&call(test, values.items())?)? {
                    if interrupts.has_come() {
                        return Err(fail("the loop was interrupted".into()));
                    }
                    values = call(body, values.items())?;
                }
                Ok(values)
            }
            (Op::Scan(scan), [body, values @ ..]) => {
                let iterations = run_scan(scan, values, at, |arguments| call(body, arguments))?;
                iterations.map_or_else(|| self.empty_scan(scan, body, values).map_err(fail), Ok)
            }
            (Op::Call(_), [function, arguments @ ..]) => call(function, arguments),
            _ => Err(fail(format!("`{}` has no value here", op.name()))),
        }
    }

    /// With no iteration to show them, the outputs' shapes come from the body's signature.
    fn empty_scan(
        &self,
        scan: &ops::Scan,
        body: &ExactValue,
        values: &[ExactValue],
    ) -> Result<ExactValue, String> {
        let ExactValue::Closure(graph, bound, sizes) = body else {
            return Err("only a function can be called".into());
        };
        let body =
            self.module.signature(*graph).bind(&bound.iter().map(ExactValue::ty).collect::<Vec<_>>())?;
        let types: Vec<_> =
            [Type::Function(body.into())].into_iter().chain(values.iter().map(ExactValue::ty)).collect();
        let result = Op::from(scan.clone()).type_check(&types)?.substitute(sizes);
        let outputs = result
            .items()
            .iter()
            .skip(scan.carried)
            .map(|ty| ExactArray::from_fn(ty.as_tensor()?, |_| 0.into()).map(ExactValue::Array));
        values[..scan.carried]
            .iter()
            .cloned()
            .map(Ok)
            .chain(outputs)
            .collect::<Result<_, _>>()
            .map(ExactValue::Tuple)
    }
}

/// The result of a scan, unless it has no iterations.
fn run_scan(
    scan: &ops::Scan,
    values: &[ExactValue],
    at: &Origin,
    mut body: impl FnMut(&[ExactValue]) -> Result<ExactValue, Error>,
) -> Result<Option<ExactValue>, Error> {
    let fail = |why: String| Error::new(at, why);
    let (first, sequences) = values.split_at(scan.carried);
    let sequences =
        sequences.iter().map(ExactValue::as_array).collect::<Result<Vec<_>, _>>().map_err(fail)?;
    let lengths = sequences.iter().map(|sequence| sequence.shape.first().copied());
    let length = scan.length.as_ref().map_or_else(|| lengths.clone().next().flatten(), Dim::size);
    let length = length.filter(|_| lengths.clone().all(|own| own == length));
    let length = length.ok_or_else(|| fail("the sequences of a scan must have one known length".into()))?;

    let (mut carried, mut iterations) = (first.to_vec(), Vec::new());
    for iteration in 0..length {
        let position = if scan.reverse { length - 1 - iteration } else { iteration };
        for sequence in &sequences {
            let item = ExactArray::from_fn(&sequence.ty().replace_axis(0, &[]), |at| {
                sequence.at_replacing(at, 0..0, &[position])
            });
            carried.push(ExactValue::Array(item.map_err(fail)?));
        }
        carried = body(&carried)?.items().to_vec();
        let outputs = carried.split_off(scan.carried.min(carried.len()));
        iterations.push(
            outputs
                .iter()
                .map(|output| output.as_array().cloned())
                .collect::<Result<Vec<_>, _>>()
                .map_err(fail)?,
        );
    }
    if scan.reverse {
        iterations.reverse();
    }
    let Some(sample) = iterations.first() else { return Ok(None) };
    for (output, item) in sample.iter().enumerate() {
        let ty = item.ty().with_shape([&length].into_iter().chain(&item.shape));
        let stacked = ExactArray::from_fn(&ty, |at| iterations[at[0]][output].at(at[1..].iter().copied()));
        carried.push(ExactValue::Array(stacked.map_err(fail)?));
    }
    Ok(Some(ExactValue::Tuple(carried)))
}
