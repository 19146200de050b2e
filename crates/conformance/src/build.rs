//! A short way to write programs with random arguments.

use std::cell::RefCell;

use anfora_core::{Binary, DType, Reduction, Scalar, Tensor, Unary, contiguous_strides};
use anfora_program::{
    ARENA_ALIGNMENT, BufferId, Inst, Kernel, Output, Place, Program, Role, Step, Value, View,
};

use crate::Case;

/// A seeded generator (SplitMix64).
#[derive(Clone, Debug, Default)]
pub struct Rng(pub u64);

impl Rng {
    pub fn bits(&mut self) -> u64 {
        anfora_core::split_mix_next(&mut self.0)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A float in -1..1 that an f32 holds exactly, an integer in -20..=20, or a boolean.
    pub fn element(&mut self, dtype: DType) -> Scalar {
        match dtype {
            DType::Bool => self.one_in(2).into(),
            DType::I32 | DType::I64 => Scalar::Int(self.below(41) as i64 - 20),
            _ => Scalar::Float(self.below(1 << 24) as f64 / f64::from(1 << 23) - 1.0),
        }
    }
}

/// A program under construction, with its arguments.
#[derive(Default)]
pub struct ProgramBuilder {
    pub program: Program,
    pub arguments: Vec<Tensor>,
    pub rng: Rng,
}

impl ProgramBuilder {
    pub fn argument(&mut self, role: Role, tensor: Tensor) -> BufferId {
        let id = self.program.add_buffer(tensor.dtype(), tensor.len(), Place::Argument(role));
        self.arguments.push(tensor);
        id
    }

    /// A view of a new buffer of random elements. A state buffer has spare elements at the end, so
    /// that a stray write shows.
    pub fn strided(&mut self, role: Role, dtype: DType, extents: &[usize], strides: &[isize]) -> View {
        let reaches = || extents.iter().zip(strides).map(|(&extent, stride)| (extent as isize - 1) * stride);
        let offset = -reaches().filter(|&reach| reach < 0).sum::<isize>() as usize;
        let span = reaches().map(isize::unsigned_abs).sum::<usize>() + 1;
        let len = span + if role == Role::State { 16 } else { 0 };
        let tensor = Tensor::from_fn(dtype, &[len], |_| self.rng.element(dtype)).expect("a small tensor");
        View { buffer: self.argument(role, tensor), offset, strides: strides.to_vec() }
    }

    /// A row-major view of a new buffer of random elements.
    pub fn dense(&mut self, role: Role, dtype: DType, extents: &[usize]) -> View {
        self.strided(role, dtype, extents, &contiguous_strides(extents))
    }

    /// An input with these elements.
    pub fn listed(&mut self, dtype: DType, elements: &[Scalar]) -> BufferId {
        let tensor = Tensor::from_fn(dtype, &[elements.len()], |at| elements[at]).expect("a small tensor");
        self.argument(Role::Input, tensor)
    }

    pub fn temporary(&mut self, dtype: DType, len: usize) -> BufferId {
        let start = self.program.arena_bytes.next_multiple_of(ARENA_ALIGNMENT);
        self.program.arena_bytes = start + len * dtype.size();
        self.program.add_buffer(dtype, len, Place::Arena(start))
    }

    pub fn kernel(
        &mut self,
        extents: &[usize],
        row_axis: usize,
        body: impl FnOnce(&KernelBuilder),
    ) -> Kernel {
        let kernel = Kernel { extents: extents.to_vec(), row_axis, body: Vec::new(), outputs: Vec::new() };
        let builder = KernelBuilder {
            extents: extents.to_vec(),
            builder: RefCell::new(std::mem::take(self)),
            kernel: RefCell::new(kernel),
        };
        body(&builder);
        *self = builder.builder.into_inner();
        builder.kernel.into_inner()
    }

    pub fn finish(mut self, name: impl Into<String>, scale: f64, steps: Vec<Step>) -> Case {
        self.program.steps = steps;
        Case { name: name.into(), program: self.program, arguments: self.arguments, scale }
    }
}

impl Case {
    /// A program of one kernel.
    pub fn of_kernel(
        name: impl Into<String>,
        scale: f64,
        extents: &[usize],
        row_axis: usize,
        body: impl FnOnce(&KernelBuilder),
    ) -> Self {
        let mut builder = ProgramBuilder::default();
        let kernel = builder.kernel(extents, row_axis, body);
        builder.finish(format!("{} {extents:?}/{row_axis}", name.into()), scale, vec![Step::Kernel(kernel)])
    }
}

pub struct KernelBuilder {
    pub extents: Vec<usize>,
    pub builder: RefCell<ProgramBuilder>,
    kernel: RefCell<Kernel>,
}

/// A value of a kernel under construction.
#[derive(Clone, Copy)]
pub struct KernelVal<'k> {
    kernel: &'k KernelBuilder,
    pub value: Value,
}

impl KernelBuilder {
    pub fn push(&self, inst: Inst) -> KernelVal<'_> {
        let body = &mut self.kernel.borrow_mut().body;
        body.push(inst);
        KernelVal { kernel: self, value: Value(body.len() as u32 - 1) }
    }

    /// Row-major strides over the axes that `moves` picks, and zero for the rest.
    pub fn strides_where(&self, moves: impl Fn(usize) -> bool) -> Vec<isize> {
        let axes = || 0..self.extents.len();
        let shape: Vec<_> = axes().map(|axis| if moves(axis) { self.extents[axis] } else { 1 }).collect();
        axes()
            .zip(contiguous_strides(&shape))
            .map(|(axis, stride)| stride * isize::from(moves(axis)))
            .collect()
    }

    pub fn per_point(&self) -> Vec<isize> {
        self.strides_where(|_| true)
    }

    pub fn per_row(&self) -> Vec<isize> {
        self.strides_where(|axis| axis < self.kernel.borrow().row_axis)
    }

    pub fn per_column(&self) -> Vec<isize> {
        self.strides_where(|axis| axis >= self.kernel.borrow().row_axis)
    }

    pub fn uniform(&self) -> Vec<isize> {
        self.strides_where(|_| false)
    }

    pub fn view(&self, role: Role, dtype: DType, strides: &[isize]) -> View {
        self.builder.borrow_mut().strided(role, dtype, &self.extents, strides)
    }

    pub fn load(&self, view: &View) -> KernelVal<'_> {
        self.push(Inst::Load(view.clone()))
    }

    /// Loads a new random input.
    pub fn input(&self, dtype: DType, strides: &[isize]) -> KernelVal<'_> {
        self.load(&self.view(Role::Input, dtype, strides))
    }

    /// Loads a new random `F32` input with an element for each point.
    pub fn floats(&self) -> KernelVal<'_> {
        self.input(DType::F32, &self.per_point())
    }

    /// Loads an input with these elements.
    pub fn listed(&self, dtype: DType, elements: &[Scalar], strides: &[isize]) -> KernelVal<'_> {
        let buffer = self.builder.borrow_mut().listed(dtype, elements);
        self.load(&View { buffer, offset: 0, strides: strides.to_vec() })
    }

    pub fn constant(&self, dtype: DType, value: impl Into<Scalar>) -> KernelVal<'_> {
        self.push(Inst::Const(dtype, value.into().cast(dtype)))
    }

    pub fn index(&self, dtype: DType, start: i64, strides: &[isize]) -> KernelVal<'_> {
        self.push(Inst::Index { dtype, start, strides: strides.to_vec() })
    }
}

impl KernelVal<'_> {
    pub fn dtype(self) -> DType {
        let builder = self.kernel.builder.borrow();
        self.kernel.kernel.borrow().dtypes(|id| builder.program.buffer(id).dtype)[self.value.index()]
    }

    pub fn unary(self, function: Unary) -> Self {
        self.kernel.push(Inst::Unary(function, self.value))
    }

    pub fn binary(self, function: Binary, other: Self) -> Self {
        self.kernel.push(Inst::Binary(function, self.value, other.value))
    }

    pub fn select(self, then: Self, otherwise: Self) -> Self {
        self.kernel.push(Inst::Select(self.value, then.value, otherwise.value))
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.kernel.push(Inst::Cast(dtype, self.value))
    }

    pub fn reduce(self, reduction: Reduction) -> Self {
        self.kernel.push(Inst::ReduceRow(reduction, self.value))
    }

    /// A constant of this value's type.
    pub fn like(self, value: impl Into<Scalar>) -> Self {
        self.kernel.constant(self.dtype(), value)
    }

    pub fn write(self, view: &View, across_rows: Option<Reduction>) {
        let output = Output { view: view.clone(), value: self.value, across_rows };
        self.kernel.kernel.borrow_mut().outputs.push(output);
    }

    /// Stores into a new buffer.
    pub fn store(self, strides: &[isize]) {
        self.write(&self.kernel.view(Role::State, self.dtype(), strides), None);
    }

    /// Stores into a new buffer with an element for each point.
    pub fn output(self) {
        self.store(&self.kernel.per_point());
    }

    /// Combines across rows into a new buffer.
    pub fn accumulate(self, reduction: Reduction, strides: &[isize]) {
        self.write(&self.kernel.view(Role::State, self.dtype(), strides), Some(reduction));
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl std::ops::$operator for KernelVal<'_> {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                self.binary(Binary::$operator, other)
            }
        }

        impl std::ops::$operator<f64> for KernelVal<'_> {
            type Output = Self;
            fn $method(self, other: f64) -> Self {
                self.binary(Binary::$operator, self.like(other))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);
