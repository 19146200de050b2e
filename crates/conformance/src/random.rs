//! Seeded random kernels and matmuls.

use anfora_core::DType::{self, Bool, F32, F64, I32, I64};
use anfora_core::{Binary, Reduction, Unary};
use anfora_program::{Inst, Level, Role};

use crate::matmuls::MatmulCase;
use crate::{Case, KernelBuilder, KernelVal, Rng};

/// Strides over the axes that `moves` picks: mostly row-major, and at times permuted, padded,
/// stepped or reversed. No two points meet.
fn layout(rng: &mut Rng, extents: &[usize], moves: impl Fn(usize) -> bool) -> Vec<isize> {
    let mut order: Vec<_> = (0..extents.len()).rev().filter(|&axis| moves(axis)).collect();
    let plain = !rng.one_in(3);
    if !plain {
        (1..order.len()).for_each(|at| order.swap(at, rng.below(at + 1)));
    }
    let (mut strides, mut span) = (vec![0; extents.len()], 1);
    for axis in order {
        span += isize::from(!plain && rng.one_in(4));
        strides[axis] = if !plain && rng.one_in(6) { -span } else { span };
        span *= extents[axis] as isize;
    }
    strides
}

/// A value, with what is known of it. Floats stay in -1..1, so that errors stay small.
#[derive(Clone, Copy)]
struct Known<'k> {
    val: KernelVal<'k>,
    dtype: DType,
    level: Level,
    /// Free of rounding, so that a comparison of it has one right answer.
    exact: bool,
}

struct Generator<'k> {
    k: &'k KernelBuilder,
    rng: Rng,
    row_axis: usize,
    float: DType,
    may_reduce: bool,
    values: Vec<Known<'k>>,
}

impl<'k> Generator<'k> {
    /// Strides that may broadcast along any axis.
    fn any_strides(&mut self) -> (Vec<isize>, Level) {
        let still = if self.rng.one_in(2) { 0 } else { self.rng.bits() };
        let strides = layout(&mut self.rng, &self.k.extents, |axis| still >> axis & 1 == 0);
        let varies = strides[self.row_axis..].iter().any(|&stride| stride != 0);
        (strides, if varies { Level::Element } else { Level::Row })
    }

    fn leaf(&mut self, dtype: DType) -> Known<'k> {
        let (strides, level) = self.any_strides();
        let val = match self.rng.below(8) {
            0 => self.k.constant(dtype, self.rng.element(dtype)),
            1 | 2 if dtype.is_integer() => self.k.index(dtype, self.rng.below(9) as i64 - 4, &strides),
            _ => self.k.input(dtype, &strides),
        };
        Known { val, dtype, level, exact: true }
    }

    /// Mostly a recent value, so that chains grow.
    fn operand(&mut self, dtype: DType, exact: bool) -> Known<'k> {
        let fit: Vec<_> =
            self.values.iter().filter(|v| v.dtype == dtype && (v.exact || !exact)).copied().collect();
        if fit.is_empty() || self.rng.one_in(4) {
            let leaf = self.leaf(dtype);
            self.values.push(leaf);
            return leaf;
        }
        let recent = if self.rng.one_in(3) { 0 } else { fit.len().saturating_sub(3) };
        self.rng.pick(&fit[recent..])
    }

    fn add(&mut self, val: KernelVal<'k>, exact: bool, operands: &[Known]) {
        let level = operands.iter().map(|operand| operand.level).max().unwrap_or(Level::Row);
        let exact = exact && operands.iter().all(|operand| operand.exact);
        self.values.push(Known { val, dtype: val.dtype(), level, exact });
    }

    fn grow(&mut self) {
        use Binary::*;
        let (float, integer) = (self.float, self.rng.pick(&[I32, I32, I64]));
        let (x, y) = (self.operand(float, false), self.operand(float, false));
        let (a, b) = (x.val, y.val);
        match self.rng.below(14) {
            0 | 1 => self.add(a * b, false, &[x, y]),
            2 => self.add((a + b) * 0.5, false, &[x, y]),
            3 => self.add(a * 0.5 - b * 0.25, false, &[x, y]),
            4 => self.add(a / (b * b + 1.5), false, &[x, y]),
            5 => {
                let val =
                    a.binary(self.rng.pick(&[Max, Min]), b).unary(self.rng.pick(&[Unary::Neg, Unary::Abs]));
                self.add(val, true, &[x, y]);
            }
            6 => {
                use Unary::*;
                let function = self.rng.pick(&[Sqrt, Exp, Expm1, Log, Log1p, Tanh, Erf, Sin, Cos]);
                self.add((a * 0.5 + 1.0).unary(function) * 0.2, false, &[x]);
            }
            7 => {
                let dtype = self.rng.pick(&[float, integer]);
                let (p, q) = (self.operand(dtype, true), self.operand(dtype, true));
                let test = p.val.binary(self.rng.pick(&[Eq, Ne, Lt, Le]), q.val);
                self.add(test, true, &[p, q]);
                self.add(test.select(a, b), true, &[p, q, x, y]);
            }
            8 => {
                let (p, q) = (self.operand(Bool, true), self.operand(Bool, true));
                let test = p.val.binary(self.rng.pick(&[And, Or, Xor, Eq]), q.val.unary(Unary::Not));
                self.add(test, true, &[p, q]);
                self.add(test.cast(float) * a, true, &[p, q, x]);
            }
            9 => {
                let (p, q) = (self.operand(integer, true), self.operand(integer, true));
                let function =
                    self.rng.pick(&[Add, Sub, Mul, Max, Min, And, Xor, ShiftLeft, ShiftRight, Div, Rem]);
                let val = p.val.binary(function, q.val);
                self.add(val, true, &[p, q]);
                self.add(val.binary(And, val.like(63)).cast(float) * (1.0 / 64.0), true, &[p, q]);
            }
            10 => {
                let (index, (strides, level)) = (self.operand(integer, true), self.any_strides());
                let (extent, stride) = (1 + self.rng.below(20), self.rng.pick(&[1, -3, 40]));
                let (extents, reach) =
                    ([&self.k.extents[..], &[extent]].concat(), [&strides[..], &[stride]].concat());
                let mut view = self.k.builder.borrow_mut().strided(Role::Input, float, &extents, &reach);
                view.strides.pop();
                let val = self.k.push(Inst::Gather { view, index: index.val.value, extent, stride });
                self.add(val, true, &[index, Known { level, ..index }]);
            }
            11 if self.may_reduce => {
                let reduction = self.rng.pick(&[Reduction::Max, Reduction::Min]);
                self.add(a.reduce(reduction), x.exact, &[]);
            }
            12 | 13 if self.may_reduce => {
                let length: usize = self.k.extents[self.row_axis..].iter().product();
                self.add(a.reduce(Reduction::Sum) / length as f64, false, &[]);
            }
            _ => self.add(a.unary(Unary::Neg), true, &[x]),
        }
    }

    fn output(&mut self, value: Known<'k>) {
        let (extents, row_axis) = (&self.k.extents, self.row_axis);
        let per_row = value.level < Level::Element && !self.rng.one_in(3);
        let across = self.may_reduce && value.dtype != Bool && self.rng.one_in(3);
        let shared = if across { self.rng.bits() } else { 0 };
        let moves = |axis: usize| if axis < row_axis { shared >> axis & 1 == 0 } else { !per_row };
        let strides = layout(&mut self.rng, extents, moves);
        if !across {
            return value.val.store(&strides);
        }
        let reduction = self.rng.pick(&[Reduction::Sum, Reduction::Sum, Reduction::Max]);
        let count: usize = (0..row_axis).filter(|&axis| !moves(axis)).map(|axis| extents[axis]).product();
        if value.dtype.is_float() { value.val / count as f64 } else { value.val }
            .accumulate(reduction, &strides);
    }

    fn finish(mut self) {
        let in_place = self.rng.one_in(2).then(|| {
            let view =
                self.k.view(Role::State, self.float, &layout(&mut self.rng, &self.k.extents, |_| true));
            self.values.push(Known {
                val: self.k.load(&view),
                dtype: self.float,
                level: Level::Element,
                exact: true,
            });
            view
        });
        let steps = self.rng.pick(&[1, 3, 6, 12, 30]);
        (0..steps).for_each(|_| self.grow());
        if let Some(view) = in_place {
            self.operand(self.float, false).val.write(&view, None);
        }
        self.output(self.values[self.values.len() - 1]);
        for _ in 0..self.rng.below(steps) {
            let value = self.rng.pick(&self.values);
            self.output(value);
        }
    }
}

/// Extents of about `points` points at most.
fn extents(rng: &mut Rng, rank: usize, mut points: usize) -> Vec<usize> {
    let mut extents = vec![1; rank];
    for extent in extents.iter_mut().rev() {
        let limit = rng.pick(&[1, 4, 16, 40, 40, 300, points]).min(points);
        *extent = 1 + rng.below(limit);
        points /= *extent;
    }
    extents
}

pub fn kernel(seed: u64) -> Case {
    let mut rng = Rng(seed);
    let (rank, points) = (1 + rng.below(4), rng.pick(&[200, 200, 3000, 3000, 40_000]));
    let (extents, row_axis) = (extents(&mut rng, rank, points), rng.below(rank).max(rng.below(rank)));
    let float = if rng.one_in(8) { F64 } else { F32 };
    Case::of_kernel(format!("random kernel {seed}"), 1.0, &extents, row_axis, |k| {
        Generator { k, rng, row_axis, float, may_reduce: true, values: Vec::new() }.finish();
    })
}

pub fn matmul(seed: u64) -> Case {
    let mut rng = Rng(!seed);
    let rank = rng.pick(&[0, 0, 1, 2]);
    let batch: Vec<_> = (0..rank).map(|_| 1 + rng.below(3)).collect();
    let mut mnk = [0; 3];
    mnk.copy_from_slice(&extents(&mut rng, 3, 2_000_000 >> (2 * rank)));
    mnk = mnk.map(|extent| extent.min(1500));
    mnk.rotate_left(rng.below(3));
    let [m, n, k] = mnk;
    let shared = rng.below(8);
    let strides = [([m, k], shared == 0), ([k, n], shared == 1), ([m, n], false)].map(|(matrix, shared)| {
        layout(&mut rng, &[&batch[..], &matrix].concat(), |axis| !shared || axis >= rank)
    });
    let dtype = if rng.one_in(8) { F64 } else { F32 };
    let shape = MatmulCase { dtype, operands: [dtype; 2], precision: dtype, batch, mnk, strides };
    if rng.one_in(2) || m * n > 40_000 {
        return shape.stored();
    }
    shape.with_epilogue(&format!("random matmul {seed}"), |kernel, matmul| {
        let (val, dtype) = (matmul / k as f64, shape.dtype);
        let values = vec![Known { val, dtype, level: Level::Element, exact: false }];
        (matmul + kernel.input(dtype, &kernel.per_column())).store(&shape.strides[2]);
        Generator { k: kernel, rng, row_axis: rank + 1, float: dtype, may_reduce: false, values }.finish();
    })
}
