//! The meaning of a program, written plainly, for testing back ends. It never runs a user's step.
//!
//! Floats are computed in f64 and rounded only by casts and stores.

mod claimed;

use std::collections::BTreeMap;

use anfora_core::{DType, Reduction, Scalar, Tensor, strided_offsets};

use crate::{
    BufferId, Destination, Inst, Kernel, Level, Matmul, Place, Program, Ragged, RunError, Step, Value, View,
};

/// Runs `program` on its arguments, in order. The arena starts full of NaNs and negative integers.
pub fn run(program: &Program, arguments: &mut [Tensor]) -> Result<(), RunError> {
    program.verify()?;
    if !program
        .arguments()
        .map(|(id, _)| program.buffer(id).bytes())
        .eq(arguments.iter().map(|a| a.bytes().len()))
    {
        return Err(RunError::Invalid("the arguments do not fit the program".into()));
    }
    let mut machine = Machine { program, memory: vec![0xff; program.arena_bytes], starts: Vec::new() };
    let mut given = arguments.iter();
    for buffer in &program.buffers {
        machine.starts.push(if let Place::Arena(start) = buffer.place {
            start
        } else {
            machine.memory.len()
        });
        match &buffer.place {
            Place::Argument(_) => machine.memory.extend(given.next().map_or(&[][..], Tensor::bytes)),
            Place::Constant(tensor) => machine.memory.extend(tensor.bytes()),
            Place::Bucket => machine.memory.resize(machine.memory.len() + buffer.bytes(), 0xff),
            Place::Arena(_) | Place::Induction => {}
        }
    }
    machine.steps(&program.steps)?;
    for ((id, _), argument) in program.arguments().zip(arguments) {
        let bytes = argument.bytes_mut();
        bytes.copy_from_slice(&machine.memory[machine.starts[id.index()]..][..bytes.len()]);
    }
    Ok(())
}

struct Machine<'p> {
    program: &'p Program,
    memory: Vec<u8>,
    starts: Vec<usize>,
}

fn offsets(view: &View, extents: &[usize]) -> impl Iterator<Item = isize> + use<> {
    strided_offsets(extents, &view.strides, view.offset as isize)
}

/// Combines one value or more by halves, so that the error of a long sum stays small.
fn pairwise(how: Reduction, dtype: DType, values: &[Scalar]) -> Scalar {
    match values.split_at(values.len() / 2) {
        ([], only) => how.combiner().apply(dtype, how.identity(dtype), only[0]),
        (left, right) => how.combiner().apply(dtype, pairwise(how, dtype, left), pairwise(how, dtype, right)),
    }
}

impl Machine<'_> {
    fn locate(&self, buffer: BufferId, element: isize) -> (DType, std::ops::Range<usize>) {
        let dtype = self.program.buffer(buffer).dtype;
        let start = self.starts[buffer.index()] + element as usize * dtype.size();
        (dtype, start..start + dtype.size())
    }

    fn get(&self, buffer: BufferId, element: isize) -> Scalar {
        let (dtype, bytes) = self.locate(buffer, element);
        Scalar::read(dtype, &self.memory[bytes])
    }

    fn set(&mut self, buffer: BufferId, element: isize, value: Scalar) {
        let (dtype, bytes) = self.locate(buffer, element);
        value.write(dtype, &mut self.memory[bytes]);
    }

    fn load(&self, view: &View, extents: &[usize]) -> Vec<Scalar> {
        offsets(view, extents).map(|element| self.get(view.buffer, element)).collect()
    }

    fn steps(&mut self, steps: &[Step]) -> Result<(), RunError> {
        steps.iter().try_for_each(|step| self.step(step))
    }

    fn step(&mut self, step: &Step) -> Result<(), RunError> {
        match step {
            Step::Kernel(kernel) => self.kernel(kernel, &[]),
            Step::Matmul(matmul) => self.matmul(matmul),
            Step::Attention(attention) => self.attention(attention),
            Step::Conv(conv) => self.conv(conv),
            Step::Scatter(scatter) => {
                let (target, extents) = (&scatter.target, [scatter.outer, scatter.count, scatter.inner]);
                let dtype = self.program.buffer(target.buffer).dtype;
                let indices = self.load(&scatter.indices, &[scatter.count]);
                let row_zero =
                    View { strides: vec![target.strides[0], 0, target.strides[2]], ..target.clone() };
                let updates = offsets(&row_zero, &extents).zip(self.load(&scatter.updates, &extents));
                for (at, (start, update)) in updates.enumerate() {
                    let row = indices[at / scatter.inner % scatter.count]
                        .as_i64()
                        .clamp(0, scatter.extent as i64 - 1);
                    let element = start + row as isize * target.strides[1];
                    self.set(
                        target.buffer,
                        element,
                        scatter.how.combiner().apply(dtype, self.get(target.buffer, element), update),
                    );
                }
            }
            Step::Check(check) => {
                let values = self.load(&check.values, &[check.len]).into_iter().map(Scalar::as_i64);
                if let Some((position, value)) =
                    values.enumerate().find(|(_, value)| !check.allowed.contains(value))
                {
                    return Err(RunError::Check { id: check.id, position, value });
                }
            }
            // The reference runs as the only rank, so a collective changes nothing.
            Step::Collective(_) => {}
            Step::If { condition, then, otherwise } => {
                self.steps(if self.load(condition, &[])[0].is_true() { then } else { otherwise })?;
            }
            Step::While { test, condition, body } => {
                self.steps(test)?;
                while self.load(condition, &[])[0].is_true() {
                    self.steps(body)?;
                    self.steps(test)?;
                }
            }
            Step::Repeat { count, inductions, body, .. } => {
                for iteration in 0..*count as isize {
                    for induction in inductions {
                        let (_, first) = self
                            .locate(induction.base, induction.start as isize + iteration * induction.advance);
                        self.starts[induction.buffer.index()] = first.start;
                    }
                    self.steps(body)?;
                }
            }
        }
        Ok(())
    }

    fn matmul(&mut self, Matmul { batch, m, n, k, a, b, ragged, precision, destination, .. }: &Matmul) {
        let extents = |rows: usize, columns: usize| [batch.as_slice(), &[rows, columns]].concat();
        let (a, (b, bounds)) = (
            self.load(a, &extents(*m, *k)),
            match ragged {
                Some(Ragged::Groups { ends, count, stride }) => {
                    let all = View { strides: [&[*stride], &b.strides[..]].concat(), ..b.clone() };
                    (self.load(&all, &[*count, *k, *n]), self.load(ends, &[*count]))
                }
                Some(Ragged::Ranges(ranges)) => {
                    (self.load(b, &extents(*k, *n)), self.load(ranges, &[batch, &[2][..]].concat()))
                }
                _ => (self.load(b, &extents(*k, *n)), Vec::new()),
            },
        );
        let narrowed = |x: Scalar| if precision.is_half() { x.cast(*precision) } else { x }.as_f64();
        let [a, b] = [a, b].map(|operand| operand.into_iter().map(narrowed).collect::<Vec<_>>());
        let element = |at: usize| {
            let (matrix, row) = (at / (m * n), at / n);
            let (matrix, terms) = match ragged {
                Some(Ragged::Groups { .. }) => bounds
                    .iter()
                    .position(|end| end.as_i64() > row as i64)
                    .map_or((0, 0..0), |group| (group, 0..*k)),
                Some(Ragged::Ranges(_)) => {
                    (matrix, Ragged::range(bounds[2 * matrix].as_i64(), bounds[2 * matrix + 1].as_i64(), *k))
                }
                _ => (matrix, 0..*k),
            };
            Scalar::Float(terms.map(|term| a[row * k + term] * b[(matrix * k + term) * n + at % n]).sum())
        };
        let result: Vec<_> = (0..a.len() / k * n).map(element).collect();
        match destination {
            Destination::Store(view) => {
                offsets(view, &extents(*m, *n))
                    .zip(result)
                    .for_each(|(at, value)| self.set(view.buffer, at, value));
            }
            Destination::Epilogue(kernel) => self.kernel(kernel, &result),
        }
    }

    fn kernel(&mut self, kernel: &Kernel, matmul: &[Scalar]) {
        let dtypes = kernel.dtypes(|id| self.program.buffer(id).dtype);
        let (extents, row_length) = (&kernel.extents, kernel.row_length());
        let points = 0..kernel.row_count() * row_length;
        let mut values: Vec<Vec<Scalar>> = Vec::new();
        for (inst, &dtype) in kernel.body.iter().zip(&dtypes) {
            let of = |value: &Value| &values[value.index()];
            let each = |element: &dyn Fn(usize) -> Scalar| points.clone().map(element).collect();
            values.push(match inst {
                Inst::Const(_, value) => each(&|_| *value),
                Inst::Index { start, strides, .. } => strided_offsets(extents, strides, *start as isize)
                    .map(|index| Scalar::Int(index as i64).cast(dtype))
                    .collect(),
                Inst::Load(view) => self.load(view, extents),
                Inst::Gather { view, index, extent, stride } => (offsets(view, extents).zip(of(index)))
                    .map(|(at, index)| at + index.as_i64().clamp(0, *extent as i64 - 1) as isize * stride)
                    .map(|at| self.get(view.buffer, at))
                    .collect(),
                Inst::Matmul(_) => matmul.to_vec(),
                Inst::Unary(function, a) => each(&|at| function.apply(dtype, of(a)[at])),
                Inst::Binary(function, a, b) => {
                    each(&|at| function.apply(dtypes[a.index()], of(a)[at], of(b)[at]))
                }
                Inst::Select(test, a, b) => {
                    each(&|at| if of(test)[at].is_true() { of(a)[at] } else { of(b)[at] })
                }
                Inst::Cast(_, a) => each(&|at| of(a)[at].cast(dtype)),
                Inst::ReduceRow(reduction, a) => {
                    let totals = of(a).chunks(row_length).map(|row| pairwise(*reduction, dtype, row));
                    totals.flat_map(|total| std::iter::repeat_n(total, row_length)).collect()
                }
            });
        }
        for output in &kernel.outputs {
            let dtype = dtypes[output.value.index()];
            let step = if kernel.level_of(&output.view.strides) == Level::Element { 1 } else { row_length };
            let mut results = BTreeMap::new();
            for (at, &value) in
                offsets(&output.view, extents).zip(&values[output.value.index()]).step_by(step)
            {
                let so_far = output.across_rows.zip(results.get(&at));
                results.insert(
                    at,
                    so_far.map_or(value, |(how, &total)| how.combiner().apply(dtype, total, value)),
                );
            }
            results.into_iter().for_each(|(at, value)| self.set(output.view.buffer, at, value));
        }
    }
}
