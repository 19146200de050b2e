//! The way from a sweep's machine code to Rust and back: for the lanes that an expansion has left, and for the
//! functions that have no instruction, which the interpreter's loops then compute for one vector.

use anfora_core::{Binary, DType, Unary};

use super::assemble::*;
use super::opcodes::{FCMP, FMAXP_OF_2, FMAXV_OF_4};
use crate::memory::Scratch;
use crate::sweep::Libm;
use crate::sweep::tile::{self, Slot};

#[derive(Clone, Copy)]
pub enum Function {
    /// It replaces the lanes of its first source that are NaN.
    Fallback(Libm),
    Unary(Unary),
    Binary(Binary),
    /// To this type.
    Cast(DType),
}

impl Function {
    /// A number for the code to pass, which also tells the sources' type.
    fn encoded(self, dtype: DType) -> u32 {
        let (kind, which) = match self {
            Self::Fallback(function) => (0, function as u8),
            Self::Unary(function) => (1, function as u8),
            Self::Binary(function) => (2, function as u8),
            Self::Cast(to) => (3, to as u8),
        };
        u32::from_le_bytes([kind, which, dtype as u8, 0])
    }
}

/// `values` has the result, and then the sources.
extern "C" fn compute(values: &mut [[u64; 2]; 4], lanes: usize, function: u32) {
    let [kind, which, dtype, _] = function.to_le_bytes().map(usize::from);
    let (dtype, first) = (DType::ALL[dtype], values.as_mut_ptr());
    // SAFETY: each of the vectors is aligned for any type, and has room for its lanes.
    let slot = |at: usize, dtype: DType| unsafe { Slot::new(first.add(at).cast(), lanes, dtype) };
    let [out, a, b, c] = [0, 1, 2, 3].map(|at| slot(at, dtype));
    match kind {
        0 => tile::fallback(Libm::ALL[which], out, [a, b, c]),
        1 => tile::unary(Unary::ALL[which], out, a),
        2 => tile::binary(Binary::ALL[which], out, a, b),
        _ => tile::cast(slot(0, DType::ALL[which]), a),
    }
}

/// A subroutine that keeps every register that holds a value from one step to the next.
pub struct Subroutine {
    label: usize,
    lanes: usize,
    /// The offset in the frame of what `compute` takes.
    values: usize,
}

impl Subroutine {
    /// Emits it, which must come after all constants.
    pub fn new(asm: &mut Assembler, lanes: usize, frame: &mut Scratch) -> Self {
        let (label, values) = (asm.label(), frame.reserve(4, VECTOR_BYTES));
        let general: Vec<_> = (0..=16).map(X).chain([LINK]).collect();
        let vectors: Vec<_> = (SPARE.len() as u32..32).map(V).collect();
        asm.stack(Direction::Store, &general, &vectors, VECTOR_BYTES);
        asm.point(X(0), FRAME.plus(values));
        asm.set(X(1), lanes as u64);
        asm.point(X(2), SCRATCH[0].plus(0));
        asm.set(SCRATCH[0], (compute as *const ()).expose_provenance() as u64);
        asm.call_register(SCRATCH[0]);
        asm.stack(Direction::Load, &general, &vectors, VECTOR_BYTES);
        asm.ret();
        Self { label, lanes, values }
    }

    pub fn call(&self, asm: &mut Assembler, function: Function, dtype: DType, result: V, sources: &[V]) {
        let place = |at: usize| Place::Memory(FRAME.plus(self.values + at * VECTOR_BYTES));
        sources.iter().enumerate().for_each(|(at, &source)| asm.copy(place(1 + at), source));
        asm.set(SCRATCH[0], function.encoded(dtype).into());
        asm.call(self.label);
        asm.copy(result, place(0));
    }

    /// `sources` are the expansion's result and the two operands.
    pub fn call_where_nan(&self, asm: &mut Assembler, function: Libm, result: V, sources: &[V]) {
        asm.vector(if self.lanes == 4 { FMAXV_OF_4 } else { FMAXP_OF_2 }, &[SPARE[0], sources[0]]);
        asm.vector(FCMP, &[V(0), SPARE[0], SPARE[0]]);
        let is_usual = asm.jump_if(Condition::Ordered);
        self.call(asm, Function::Fallback(function), DType::F32, result, sources);
        let is_done = asm.jump();
        asm.land(is_usual);
        asm.copy(result, sources[0]);
        asm.land(is_done);
    }
}
