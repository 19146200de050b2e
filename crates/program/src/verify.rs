//! Proves that a program is well typed and stays inside its buffers, which back ends rely on for
//! memory safety.

use anfora_core::{DType, element_count};

use crate::{
    ARENA_ALIGNMENT, Buffer, BufferId, Collective, CollectiveHalf, Destination, Footprint, InductionPointer,
    Inst, Kernel, Level, Matmul, Place, Program, Ragged, Role, RunError, Scatter, Step, StepOperand, View,
};

type Verified<T = ()> = Result<T, String>;

fn require(holds: bool, complaint: &str) -> Verified {
    if holds { Ok(()) } else { Err(complaint.into()) }
}

impl Program {
    pub fn verify(&self) -> Result<(), RunError> {
        let mut verifier =
            Verifier { program: self, inductions: Vec::new(), committed: false, away: Vec::new() };
        (self.buffers.iter().try_for_each(|buffer| verifier.placement(buffer)))
            .and_then(|()| verifier.order_of_buckets())
            .and_then(|()| verifier.steps(&self.steps))
            .map_err(RunError::Invalid)
    }
}

struct Verifier<'p> {
    program: &'p Program,
    /// The induction pointers of the enclosing loops.
    inductions: Vec<&'p InductionPointer>,
    /// Whether a state buffer may have been written.
    committed: bool,
    /// The buckets that have been sent and not received.
    away: Vec<BufferId>,
}

impl<'p> Verifier<'p> {
    fn placement(&self, buffer: &Buffer) -> Verified {
        let bytes = element_count(&[buffer.len, buffer.dtype.size()]).ok_or("a buffer is too large")?;
        match &buffer.place {
            Place::Arena(start) => require(
                start.is_multiple_of(ARENA_ALIGNMENT)
                    && start.checked_add(bytes).is_some_and(|end| end <= self.program.arena_bytes),
                "a buffer is misplaced in the arena",
            ),
            Place::Constant(tensor) => require(
                (tensor.dtype(), tensor.len()) == (buffer.dtype, buffer.len),
                "a constant has the wrong type",
            ),
            Place::Argument(_) | Place::Induction | Place::Bucket => Ok(()),
        }
    }

    fn order_of_buckets(&self) -> Verified {
        let halves = |wanted: CollectiveHalf| {
            self.program.steps.iter().filter_map(move |step| match step {
                Step::Collective(Collective { kind, half, bucket }) if *half == wanted => {
                    Some((*kind, bucket.buffer))
                }
                _ => None,
            })
        };
        let are_paired = halves(CollectiveHalf::Start).eq(halves(CollectiveHalf::Wait));
        let is_in_order = self.program.buckets().eq(halves(CollectiveHalf::Start).map(|(_, bucket)| bucket));
        require(are_paired && is_in_order, "the collectives are out of order")
    }

    fn buffer(&self, id: BufferId) -> Verified<&'p Buffer> {
        self.program.buffers.get(id.index()).ok_or_else(|| "a buffer does not exist".into())
    }

    /// Where a buffer's memory is, looking through induction pointers.
    fn home(&self, id: BufferId) -> Verified<&'p Place> {
        match &self.buffer(id)?.place {
            Place::Induction => {
                let induction = self.inductions.iter().find(|induction| induction.buffer == id);
                self.home(induction.ok_or("an induction pointer is used outside its loop")?.base)
            }
            place => Ok(place),
        }
    }

    fn read(&self, view: &View, extents: &[usize]) -> Verified<DType> {
        self.home(view.buffer)?;
        let buffer = self.buffer(view.buffer)?;
        require(!self.away.contains(&view.buffer), "a bucket is used while it travels")?;
        require(view.strides.len() == extents.len(), "a view has the wrong rank")?;
        require(element_count(extents).is_some_and(|count| count > 0), "an extent is zero or too large")?;
        let (mut low, mut high) = (view.offset as i128, view.offset as i128);
        for (&extent, &stride) in extents.iter().zip(&view.strides) {
            let reach = (extent as i128 - 1) * stride as i128;
            *(if reach < 0 { &mut low } else { &mut high }) += reach;
        }
        require(low >= 0 && high < buffer.len as i128, "a view leaves its buffer")?;
        Ok(buffer.dtype)
    }

    fn write(&mut self, view: &View, extents: &[usize]) -> Verified<DType> {
        match self.home(view.buffer)? {
            Place::Argument(Role::State) => self.committed = true,
            Place::Argument(Role::Output) | Place::Arena(_) | Place::Bucket => {}
            _ => return Err("a read-only buffer is written".into()),
        }
        let dtype = self.read(view, extents)?;
        // Threads divide a write among themselves, so two points must not meet in one element.
        let mut axes: Vec<_> = (view.strides.iter().map(|stride| stride.unsigned_abs()).zip(extents))
            .filter(|&(_, &extent)| extent > 1)
            .collect();
        axes.sort_unstable();
        let mut span = 0;
        for (stride, extent) in axes {
            require(stride > span, "a write overlaps itself")?;
            span += stride * (extent - 1);
        }
        Ok(dtype)
    }

    fn steps(&mut self, steps: &'p [Step]) -> Verified {
        steps
            .iter()
            .enumerate()
            .try_for_each(|(at, step)| self.step(step).map_err(|why| format!("step {at}: {why}")))
    }

    fn step(&mut self, step: &'p Step) -> Verified {
        match step {
            Step::Kernel(kernel) => self.kernel(kernel, None),
            Step::Matmul(matmul) => self.matmul(matmul),
            Step::Attention(attention) => {
                let dtype = self.operands(step, |view| {
                    let is_mask = attention.mask.as_ref().is_some_and(|mask| std::ptr::eq(mask, view));
                    let is_key = attention.dropout.as_ref().is_some_and(|it| std::ptr::eq(&it.key, view));
                    let mut others = attention.multiplied().chain(&attention.log_sum_exp);
                    is_mask || is_key || others.any(|other| std::ptr::eq(other, view))
                })?;
                let dtype_of = |view: &View| self.program.buffer(view.buffer).dtype;
                let fits = |view: &View| [dtype_of(view), dtype_of(view).computed_as()].contains(&dtype);
                let is_wide = attention.log_sum_exp.iter().all(|term| dtype_of(term) == dtype.computed_as());
                require(attention.multiplied().all(fits) && is_wide, "attention's types differ")?;
                let has_bad_mask = attention
                    .mask
                    .iter()
                    .any(|mask| ![dtype, dtype.computed_as(), DType::Bool].contains(&dtype_of(mask)));
                let has_bad_dropout = (attention.dropout.iter())
                    .any(|it| dtype_of(&it.key) != DType::I64 || !(0.0..=1.0).contains(&it.ratio));
                require(!has_bad_mask && !has_bad_dropout, "attention's mask or dropout is wrong")
            }
            Step::Conv(_) => self.operands(step, |_| false).map(drop),
            Step::Scatter(Scatter { outer, count, inner, extent, target, indices, updates, .. }) => {
                let dtype = self.write(target, &[*outer, *extent, *inner])?;
                require(
                    dtype.size() >= 4 && self.read(indices, &[*count])?.is_integer(),
                    "a scatter's types are wrong",
                )?;
                require(self.read(updates, &[*outer, *count, *inner])? == dtype, "a scatter's types differ")
            }
            Step::Check(check) => {
                require(!self.committed, "a check follows a write to a state buffer")?;
                require(self.read(&check.values, &[check.len])?.is_integer(), "a check needs integers")
            }
            Step::Collective(Collective { half: CollectiveHalf::Start, bucket, .. }) => {
                self.away.push(bucket.buffer);
                Ok(())
            }
            Step::Collective(Collective { half: CollectiveHalf::Wait, bucket, kind }) => {
                require(
                    self.away.first() == Some(&bucket.buffer),
                    "a collective is awaited before it starts",
                )?;
                self.away.remove(0);
                require(
                    !(self.committed && kind.precedes_commit()),
                    "a collective is awaited after a write to a state buffer",
                )
            }
            Step::If { condition, .. } | Step::While { condition, .. } => {
                require(self.read(condition, &[])? == DType::Bool, "a condition is not a bool")?;
                self.blocks(step)
            }
            Step::Repeat { count, inductions, body, independent } => {
                let outer = self.inductions.len();
                for induction in inductions {
                    let pointer = self.buffer(induction.buffer)?;
                    let is_free =
                        matches!(pointer.place, Place::Induction) && self.home(induction.buffer).is_err();
                    let sweep = View {
                        buffer: induction.base,
                        offset: induction.start,
                        strides: vec![induction.advance, 1],
                    };
                    require(
                        is_free && self.read(&sweep, &[*count, pointer.len])? == pointer.dtype,
                        "a bad induction pointer",
                    )?;
                    self.inductions.push(induction);
                }
                self.blocks(step)?;
                if *independent {
                    self.independent_iterations(inductions, body)?;
                }
                self.inductions.truncate(outer);
                Ok(())
            }
        }
    }

    fn independent_iterations(&self, inductions: &[InductionPointer], body: &[Step]) -> Verified {
        let Footprint { writes, may_fail, .. } = Footprint::of(body);
        let is_own = |&id: &BufferId| {
            matches!(self.program.buffer(id).place, Place::Arena(_))
                || inductions.iter().any(|induction| induction.buffer == id && induction.advance != 0)
        };
        require(
            !may_fail && writes.iter().all(is_own),
            "iterations that run side by side are not independent",
        )
    }

    fn blocks(&mut self, step: &'p Step) -> Verified {
        let travels = |inner: &Step| matches!(inner, Step::Collective(_));
        require(!step.blocks().into_iter().flatten().any(travels), "a bucket travels in a nested step")?;
        let was_committed = self.committed;
        step.blocks().into_iter().try_for_each(|block| self.steps(block))?;
        // A loop's second iteration follows the writes of its first.
        let repeats = !matches!(step, Step::If { .. }) && self.committed != was_committed;
        if repeats { self.blocks(step) } else { Ok(()) }
    }

    /// Checks the operands of attention or a convolution, and gives the float type of all but the `exempt`.
    fn operands(&mut self, step: &Step, exempt: impl Fn(&View) -> bool) -> Verified<DType> {
        let (operands, mut dtypes) = (step.operands(), Vec::new());
        for StepOperand { view, extents, is_written } in &operands {
            let dtype = if *is_written { self.write(view, extents) } else { self.read(view, extents) }?;
            let users = operands.iter().filter(|other| other.view.buffer == view.buffer);
            require(
                !is_written || users.clone().all(|other| other.is_written),
                "a result overlaps an operand",
            )?;
            dtypes.extend((!exempt(view)).then_some(dtype));
        }
        dtypes.dedup();
        require(dtypes.len() == 1 && dtypes[0].is_float(), "the operands must have one float type")?;
        Ok(dtypes[0])
    }

    fn matmul(
        &mut self,
        Matmul { batch, m, n, k, a, b, ragged, precision, accumulator, destination }: &Matmul,
    ) -> Verified {
        let extents = |rows: usize, columns: usize| [batch.as_slice(), &[rows, columns]].concat();
        let (operands, dtype) =
            ([self.read(a, &extents(*m, *k))?, self.read(b, &extents(*k, *n))?], *accumulator);
        let fits = |operand: &DType| operand.is_float() && operand.computed_as() == dtype;
        require(operands.iter().chain([precision]).all(fits), "a matmul's accumulator does not fit")?;
        let is_well_ragged = match ragged {
            None => true,
            Some(Ragged::Live(live)) => {
                self.read(live, &extents(*m, *k))? == DType::Bool && live.strides[batch.len()..].contains(&0)
            }
            Some(Ragged::Groups { ends, count, stride }) => {
                let all = View { strides: [&[*stride], &b.strides[..]].concat(), ..b.clone() };
                self.read(&all, &[*count, *k, *n])?;
                self.read(ends, &[*count])? == DType::I32 && *m.min(n) > 1
            }
            Some(Ragged::Ranges(ranges)) => {
                self.read(ranges, &[batch, &[2][..]].concat())? == DType::I32 && *m.min(n) > 1
            }
        };
        require(is_well_ragged, "a ragged matmul's rows do not fit it")?;
        match destination {
            Destination::Store(view) => {
                require(self.write(view, &extents(*m, *n))? == dtype, "a matmul's types differ")
            }
            Destination::Epilogue(kernel) => {
                let fits = kernel.extents == extents(*m, *n) && kernel.row_axis == batch.len() + 1;
                require(fits && !kernel.reduces_along_rows(), "an epilogue does not fit its matmul")?;
                self.kernel(kernel, Some(dtype))
            }
        }
    }

    fn kernel(&mut self, kernel: &Kernel, matmul: Option<DType>) -> Verified {
        require(kernel.row_axis < kernel.extents.len(), "a kernel has no row axis")?;
        require(
            element_count(&kernel.extents).is_some_and(|count| count > 0),
            "an extent is zero or too large",
        )?;
        for (at, inst) in kernel.body.iter().enumerate() {
            require(inst.operands().all(|value| value.index() < at), "a value is used before it is made")?;
            inst.view().map(|view| self.read(view, &kernel.extents)).transpose()?;
        }
        let dtypes = kernel.dtypes(|id| self.program.buffer(id).dtype);
        for inst in &kernel.body {
            let of: Vec<_> = inst.operands().map(|value| dtypes[value.index()]).collect();
            let well_typed = match inst {
                Inst::Const(dtype, value) => {
                    value.cast(*dtype) == *value || value.as_f64().is_nan() && dtype.is_float()
                }
                Inst::Load(_) | Inst::Cast(..) => true,
                Inst::Index { dtype, strides, .. } => {
                    dtype.is_integer() && strides.len() == kernel.extents.len()
                }
                Inst::Gather { view, extent, stride, .. } => {
                    let reach = View { strides: [&view.strides[..], &[*stride]].concat(), ..view.clone() };
                    self.read(&reach, &[&kernel.extents[..], &[*extent]].concat())?;
                    of[0].is_integer()
                }
                Inst::Matmul(dtype) => matmul == Some(*dtype),
                Inst::Unary(function, _) => function.domain().contains(of[0]),
                Inst::Binary(function, ..) => function.domain().contains(of[0]) && of[0] == of[1],
                Inst::Select(..) => of[0] == DType::Bool && of[1] == of[2],
                Inst::ReduceRow(reduction, _) => reduction.domain().contains(of[0]),
            };
            let computes_in_half =
                !matches!(inst, Inst::Cast(..)) && of.iter().any(|t| t.computed_as() != *t);
            if !well_typed || computes_in_half {
                return Err(format!("`{inst}` is ill typed"));
            }
        }
        let levels = kernel.levels();
        for output in &kernel.outputs {
            let dtype = *dtypes.get(output.value.index()).ok_or("an output's value does not exist")?;
            let per_row = kernel.level_of(&output.view.strides) < Level::Element;
            let fits_row = levels[output.value.index()] < Level::Element || kernel.row_length() == 1;
            require(!per_row || fits_row, "a value that varies along the row is stored once per row")?;
            require(output.across_rows.is_none() || dtype.size() >= 4, "a reduction's type is wrong")?;
            let mut extents = kernel.extents.clone();
            for (axis, (extent, &stride)) in extents.iter_mut().zip(&output.view.strides).enumerate() {
                if stride == 0 && if axis < kernel.row_axis { output.across_rows.is_some() } else { per_row }
                {
                    *extent = 1;
                }
            }
            require(self.write(&output.view, &extents)? == dtype, "an output has the wrong type")?;
        }
        Ok(())
    }
}
