//! The interpreter's loops over one tile. All are inlined into the function that `pulp` compiles for
//! each instruction set.

use std::slice;

use anfora_core::{Binary, DType, Reduction, Scalar, Unary};
use half::{bf16, f16};

use super::{Libm, Signs, SweepOperand};

/// Runs `$body` with `$T` as the first listed type whose pattern matches.
macro_rules! with_type {
    ($subject:expr, $T:ident in { $($pattern:pat => $rust:ty),* }, $body:expr) => {
        match $subject {
            $($pattern => { type $T = $rust; $body })*
        }
    };
}

/// For loops that only move elements.
macro_rules! with_bits {
    ($slot:expr, $T:ident, $body:expr) => {
        with_type!($slot.dtype, $T in {
            DType::Bool => u8, DType::F16 | DType::BF16 => u16, DType::I32 | DType::F32 => u32, _ => u64
        }, $body)
    };
}

macro_rules! with_float {
    ($slot:expr, $T:ident, $body:expr) => {
        with_type!($slot.dtype, $T in { DType::F32 => f32, _ => f64 }, $body)
    };
}

macro_rules! with_integer {
    ($slot:expr, $T:ident, $body:expr) => {
        with_type!($slot.dtype, $T in { DType::I32 => i32, _ => i64 }, $body)
    };
}

macro_rules! with_number {
    ($slot:expr, $T:ident, $body:expr) => {
        if $slot.dtype.is_float() { with_float!($slot, $T, $body) } else { with_integer!($slot, $T, $body) }
    };
}

/// The arithmetic that reductions use, wrapping for integers and keeping NaN for floats.
trait Number: Copy {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn larger(self, other: Self) -> Self;
    fn smaller(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($($T:ty),* => |$a:ident, $b:ident| $($name:ident: $body:expr),*) => {
        macro_rules! methods { () => { $(#[inline(always)] fn $name(self, $b: Self) -> Self { let $a = self; $body })* } }
        $(impl Number for $T { methods!(); })*
    };
}
numbers!(i32, i64 => |a, b| plus: a.wrapping_add(b), times: a.wrapping_mul(b), larger: a.max(b), smaller: a.min(b));
numbers!(f32, f64 => |a, b| plus: a + b, times: a * b,
    larger: if a > b || a.is_nan() || ORDERS_ZEROS && a == b && a.is_sign_positive() { a } else { b },
    smaller: if a < b || a.is_nan() || ORDERS_ZEROS && a == b && a.is_sign_negative() { a } else { b });

/// Whether −0 counts as less than +0 in a maximum or a minimum, as it does for Arm's instructions.
const ORDERS_ZEROS: bool = cfg!(target_arch = "aarch64");

/// A value at each point of a tile, row after row. A `Bool` is a byte, 0 or 1.
#[derive(Clone, Copy)]
pub struct Slot {
    start: *mut u8,
    len: usize,
    dtype: DType,
}

impl Slot {
    /// # Safety
    /// `start` must be aligned and valid for `len` elements that only this thread uses. A slot passed as
    /// a result must overlap no other slot of the same call.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, len: usize, dtype: DType) -> Self {
        Self { start, len, dtype }
    }

    #[inline(always)]
    fn get<'a, T>(self) -> &'a [T] {
        debug_assert_eq!(size_of::<T>(), self.dtype.size());
        // SAFETY: the promise of `new`; this file picks `T` by the slot's type, and all its bits are valid.
        unsafe { slice::from_raw_parts(self.start.cast(), self.len) }
    }

    #[inline(always)]
    fn set<'a, T>(self) -> &'a mut [T] {
        debug_assert_eq!(size_of::<T>(), self.dtype.size());
        // SAFETY: as above, and only results are set.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }

    #[inline(always)]
    pub fn fill(self, value: Scalar) {
        let mut bytes = [0; 8];
        let bytes = &mut bytes[..self.dtype.size()];
        value.write(self.dtype, bytes);
        with_bits!(self, T, self.set::<T>().fill(bytemuck::pod_read_unaligned(bytes)));
    }
}

#[inline(always)]
fn map<A: Copy, R>(out: Slot, a: Slot, function: impl Fn(A) -> R) {
    for (out, &a) in out.set().iter_mut().zip(a.get()) {
        *out = function(a);
    }
}

#[inline(always)]
fn zip<A: Copy, R>(out: Slot, a: Slot, b: Slot, function: impl Fn(A, A) -> R) {
    for ((out, &a), &b) in out.set().iter_mut().zip(a.get()).zip(b.get()) {
        *out = function(a, b);
    }
}

#[inline(always)]
fn zip3<A: Copy, R: Copy>(out: Slot, [a, b, c]: [Slot; 3], function: impl Fn(A, R, R) -> R) {
    for (((out, &a), &b), &c) in out.set().iter_mut().zip(a.get()).zip(b.get()).zip(c.get()) {
        *out = function(a, b, c);
    }
}

#[inline(always)]
pub fn unary(function: Unary, out: Slot, a: Slot) {
    use Unary::*;
    match function {
        Not if a.dtype == DType::Bool => map(out, a, |x: u8| x ^ 1),
        Not => with_integer!(a, T, map(out, a, |x: T| !x)),
        Neg if a.dtype.is_integer() => with_integer!(a, T, map(out, a, T::wrapping_neg)),
        Abs if a.dtype.is_integer() => with_integer!(a, T, map(out, a, T::wrapping_abs)),
        Neg => with_float!(a, T, map(out, a, |x: T| -x)),
        Abs => with_float!(a, T, map(out, a, T::abs)),
        Floor => with_float!(a, T, map(out, a, T::floor)),
        Ceil => with_float!(a, T, map(out, a, T::ceil)),
        Round => with_float!(a, T, map(out, a, T::round_ties_even)),
        Trunc => with_float!(a, T, map(out, a, T::trunc)),
        Sqrt => with_float!(a, T, map(out, a, T::sqrt)),
        // In f32 these have been expanded.
        Exp | Expm1 | Log | Log1p | Tanh | Erf | Sin | Cos => {
            map(out, a, |x: f64| function.apply(a.dtype, x.into()).as_f64())
        }
    }
}

#[inline(always)]
pub fn binary(function: Binary, out: Slot, a: Slot, b: Slot) {
    use Binary::*;
    let float = a.dtype.is_float();
    match function {
        Add => with_number!(a, T, zip(out, a, b, T::plus)),
        Mul => with_number!(a, T, zip(out, a, b, T::times)),
        Max => with_number!(a, T, zip(out, a, b, T::larger)),
        Min => with_number!(a, T, zip(out, a, b, T::smaller)),
        Sub if float => with_float!(a, T, zip(out, a, b, |x: T, y| x - y)),
        Div if float => with_float!(a, T, zip(out, a, b, |x: T, y| x / y)),
        Rem if float => with_float!(a, T, zip(out, a, b, |x: T, y| x % y)),
        Pow => zip(out, a, b, f64::powf),
        Atan2 => with_float!(a, T, zip(out, a, b, T::atan2)),
        Sub => with_integer!(a, T, zip(out, a, b, T::wrapping_sub)),
        Div => with_integer!(a, T, zip(out, a, b, |x: T, y| if y == 0 { 0 } else { x.wrapping_div(y) })),
        Rem => with_integer!(a, T, zip(out, a, b, |x: T, y| x.checked_rem(y).unwrap_or(0))),
        And => with_bits!(a, T, zip(out, a, b, |x: T, y| x & y)),
        Or => with_bits!(a, T, zip(out, a, b, |x: T, y| x | y)),
        Xor => with_bits!(a, T, zip(out, a, b, |x: T, y| x ^ y)),
        ShiftLeft => with_integer!(a, T, zip(out, a, b, |x: T, y| x.wrapping_shl(y as _))),
        ShiftRight => with_integer!(a, T, zip(out, a, b, |x: T, y| x.cast_unsigned().wrapping_shr(y as _))),
        Eq if float => with_float!(a, T, zip(out, a, b, |x: T, y| u8::from(x == y))),
        Ne if float => with_float!(a, T, zip(out, a, b, |x: T, y| u8::from(x != y))),
        Eq => with_bits!(a, T, zip(out, a, b, |x: T, y| u8::from(x == y))),
        Ne => with_bits!(a, T, zip(out, a, b, |x: T, y| u8::from(x != y))),
        Lt => with_number!(a, T, zip(out, a, b, |x: T, y| u8::from(x < y))),
        Le => with_number!(a, T, zip(out, a, b, |x: T, y| u8::from(x <= y))),
    }
}

#[inline(always)]
pub fn fused(signs: Signs, out: Slot, inputs: [Slot; 3]) {
    match signs {
        Signs::Add => zip3(out, inputs, f32::mul_add),
        Signs::Subtract => zip3(out, inputs, |a: f32, b, c| a.mul_add(b, -c)),
        Signs::SubtractFrom => zip3(out, inputs, |a: f32, b, c| (-a).mul_add(b, c)),
    }
}

#[inline(always)]
pub fn select(out: Slot, inputs: [Slot; 3]) {
    with_bits!(out, T, zip3(out, inputs, |test: u8, a: T, b| if test != 0 { a } else { b }));
}

pub fn fallback(function: Libm, out: Slot, [usual, a, b]: [Slot; 3]) {
    reinterpret(out, usual);
    function.fill_in(out.set(), a.get(), b.get());
}

#[inline(always)]
pub fn reinterpret(out: Slot, a: Slot) {
    out.set::<u32>().copy_from_slice(a.get());
}

#[inline(always)]
#[allow(clippy::unnecessary_cast)] // The macros also cast each type to itself.
pub fn cast(out: Slot, a: Slot) {
    use DType::*;
    match (a.dtype, out.dtype) {
        (F16, F32) => map(out, a, f16::to_f32),
        (BF16, F32) => map(out, a, bf16::to_f32),
        (F32, F16) => map(out, a, f16::from_f32),
        (F32, BF16) => map(out, a, bf16::from_f32),
        (F16 | BF16, _) | (_, F16 | BF16) | (Bool, Bool) => cast_each(out, a),
        (Bool, _) => with_number!(out, R, map(out, a, |x: u8| x as R)),
        (_, Bool) => with_number!(a, T, map(out, a, |x: T| u8::from(x != 0 as T))),
        _ => with_number!(a, T, with_number!(out, R, map(out, a, |x: T| x as R))),
    }
}

fn cast_each(out: Slot, a: Slot) {
    let bytes = |slot: Slot| Slot { len: slot.len * slot.dtype.size(), dtype: DType::Bool, ..slot };
    let results = bytes(out).set().chunks_exact_mut(out.dtype.size());
    for (result, element) in results.zip(bytes(a).get().chunks_exact(a.dtype.size())) {
        Scalar::read(a.dtype, element).write(out.dtype, result);
    }
}

/// A rectangle of a sweep's points.
#[derive(Clone, Copy)]
pub struct Tile {
    pub row: usize,
    pub lane: usize,
    pub rows: usize,
    pub lanes: usize,
}

impl Tile {
    /// The operand's element at a point of this tile.
    #[inline(always)]
    fn at<T>(self, operand: SweepOperand, row: usize, lane: usize) -> *mut T {
        let along = |count: usize, step: isize| (count as isize).wrapping_mul(step);
        let offset =
            along(self.row + row, operand.row_step).wrapping_add(along(self.lane + lane, operand.lane_step));
        operand.address.wrapping_offset(offset).cast()
    }

    /// Visits each row's elements in `values` and in the operand, in a loop that knows if they are adjacent.
    #[inline(always)]
    fn pair<T>(self, values: Slot, operand: SweepOperand, visit: impl Fn(&mut T, *mut T)) {
        for (row, values) in values.set::<T>().chunks_exact_mut(self.lanes).enumerate() {
            let (first, lanes) = (self.at::<T>(operand, row, 0), values.iter_mut().enumerate());
            if operand.lane_step == size_of::<T>() as isize {
                for (lane, value) in lanes {
                    visit(value, first.wrapping_add(lane));
                }
            } else {
                for (lane, value) in lanes {
                    visit(value, self.at(operand, row, lane));
                }
            }
        }
    }

    #[inline(always)]
    pub fn index(self, out: Slot, operand: SweepOperand) {
        with_integer!(out, T, self.pair(out, operand, |out: &mut T, at| *out = at.addr() as T));
    }

    /// # Safety
    /// The operand must be valid for reading at every point.
    #[inline(always)]
    pub unsafe fn load(self, out: Slot, operand: SweepOperand) {
        // SAFETY: the caller's promise.
        unsafe {
            match out.dtype {
                DType::Bool => self.pair(out, operand, |out: &mut u8, at| *out = u8::from(*at != 0)),
                _ if operand.lane_step == 0 => with_bits!(out, T, {
                    for (row, out) in out.set::<T>().chunks_exact_mut(self.lanes).enumerate() {
                        out.fill(*self.at(operand, row, 0));
                    }
                }),
                _ => with_bits!(out, T, self.pair(out, operand, |out: &mut T, at| *out = *at)),
            }
        }
    }

    /// # Safety
    /// The operand must be valid for reading a byte at every point.
    #[inline(always)]
    pub unsafe fn load_bytes(self, out: Slot, operand: SweepOperand) {
        for (row, out) in out.set::<u32>().chunks_exact_mut(self.lanes).enumerate() {
            for (lane, out) in out.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                *out = unsafe { *self.at::<u8>(operand, row, lane) }.into();
            }
        }
    }

    /// # Safety
    /// The operand must be valid for reading at every point's offset.
    #[inline(always)]
    pub unsafe fn gather(self, out: Slot, operand: SweepOperand, offsets: Slot) {
        with_bits!(
            out,
            T,
            with_integer!(offsets, I, {
                let rows = out
                    .set::<T>()
                    .chunks_exact_mut(self.lanes)
                    .zip(offsets.get::<I>().chunks_exact(self.lanes));
                for (row, (out, offsets)) in rows.enumerate() {
                    for (lane, (out, &offset)) in out.iter_mut().zip(offsets).enumerate() {
                        // SAFETY: the caller's promise.
                        *out = unsafe { *self.at::<T>(operand, row, lane).wrapping_offset(offset as isize) };
                    }
                }
            })
        );
    }

    /// # Safety
    /// The operand must be valid for writing at every point.
    #[inline(always)]
    pub unsafe fn store(self, operand: SweepOperand, values: Slot) {
        // SAFETY: the caller's promise.
        unsafe { with_bits!(values, T, self.pair(values, operand, |value: &mut T, at| *at = *value)) }
    }

    /// # Safety
    /// The operand must be valid for reading and writing at every point.
    #[inline(always)]
    pub unsafe fn combine(self, reduction: Reduction, operand: SweepOperand, values: Slot) {
        // SAFETY: the caller's promise.
        unsafe {
            match reduction {
                Reduction::Sum => with_number!(values, T, self.fold(operand, values, T::plus)),
                Reduction::Product => with_number!(values, T, self.fold(operand, values, T::times)),
                Reduction::Max => with_number!(values, T, self.fold(operand, values, T::larger)),
                Reduction::Min => with_number!(values, T, self.fold(operand, values, T::smaller)),
            }
        }
    }

    #[inline(always)]
    unsafe fn fold<T: Copy>(self, operand: SweepOperand, values: Slot, with: impl Fn(T, T) -> T) {
        if operand.lane_step != 0 {
            // SAFETY: the promise of `combine`.
            return self.pair(values, operand, |value: &mut T, at| unsafe { *at = with(*at, *value) });
        }
        for (row, values) in values.get::<T>().chunks_exact(self.lanes).enumerate() {
            let (groups, rest) = values.as_chunks::<16>();
            let wide = groups.iter().copied().reduce(|a, b| std::array::from_fn(|at| with(a[at], b[at])));
            let narrow = wide
                .map(|x| [0, 1, 2, 3].map(|at| with(with(x[at], x[at + 8]), with(x[at + 4], x[at + 12]))));
            let total = narrow.into_iter().flatten().chain(rest.iter().copied()).reduce(&with);
            let at = self.at::<T>(operand, row, 0);
            // SAFETY: the promise of `combine`.
            unsafe { *at = total.into_iter().fold(*at, &with) };
        }
    }
}
