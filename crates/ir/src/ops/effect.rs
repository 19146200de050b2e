//! Reads and writes of weights, and sums over ranks, ordered by a state token.
//!
//! A token stands for the writes that it depends on. A load is a snapshot of the weight after those
//! writes, whenever it is computed. The token may also reach a load or a write through its weight,
//! as `depend(weight, token)`.

use super::Slice;
use crate::error::ensure;
use crate::operator::operator;
use crate::{Backward, Builder, Class, DType, Dim, Gradients, Operator, Type, Val};

operator! {
    /// The token with which the graph was entered.
    State = "state"("")
}

impl Operator for State {
    fn infer(&self, _: &[Type]) -> Result<Type, String> {
        Ok(Type::State)
    }
}

operator!(Load = "load"("weight"));

impl Operator for Load {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        match &inputs[0] {
            Type::Weight(tensor) => Ok(tensor.clone().into()),
            Type::Unknown => Ok(Type::Unknown),
            _ => Err("only a weight can be loaded".into()),
        }
    }
}

operator! {
    /// Overwrites a weight, and gives the value.
    Assign = "assign"("weight, value")
}

impl Operator for Assign {
    fn class(&self) -> Class {
        Class::Updates(1)
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        infer_update(self, inputs, false)
    }

    fn expand<'g>(&self, b: &'g Builder, inputs: &[Val<'g>]) -> Option<Val<'g>> {
        Some(b.tuple(&inputs[1..]))
    }
}

/// The type rule of a [`Class::Updates`] operator. Given weights, it returns the first one's new
/// value, or with `returns_all` a tuple of them all.
pub(crate) fn infer_update(op: &dyn Operator, inputs: &[Type], returns_all: bool) -> Result<Type, String> {
    let Class::Updates(count) = op.class() else { return Err("the operator updates nothing".into()) };
    let weights = inputs[..count].iter().filter(|input| matches!(input, Type::Weight(_))).count();
    ensure!(weights == 0 || weights == count, "the first {count} operands must all be weights");
    let value = |(at, input): (usize, &Type)| match input {
        Type::Weight(tensor) if at < count => Ok(tensor.clone().into()),
        other => other.as_tensor().map(|_| other.clone()),
    };
    let values = inputs.iter().enumerate().map(value).collect::<Result<Vec<_>, _>>()?;
    let b = Builder::default();
    let new =
        b.scratch(&values, |arguments| op.expand(&b, arguments)).1.map_or(Type::Unknown, |new| new.ty());
    b.check().map_err(|error| error.message)?;
    for (old, new) in values.iter().zip(new.items()) {
        ensure!(old.may_equal(new), "a weight of type {old} cannot take a value of type {new}");
    }
    Ok(if returns_all || weights == 0 { Type::Tuple(values[..count].into()) } else { values[0].clone() })
}

operator! {
    /// The sum of `x` over the ranks that train together, or `x` for a process alone. Like a write, it
    /// takes the state token, so every rank meets its sums in the same order.
    AllReduce = "all_reduce"("x")
}

operator! {
    /// A slice of an `all_reduce`. The vector `x` has equal shares, in the order of the ranks, and the slice lies in this rank's.
    ReduceScatter = "reduce_scatter"("x") { start: Dim, size: Dim }
}

impl ReduceScatter {
    pub fn slice(&self) -> Slice {
        Slice { axis: 0.into(), start: self.start.clone(), size: self.size.clone(), step: 1 }
    }
}

operator! {
    /// `x`, with each rank's share as that rank has it. It has equal shares, in the order of the ranks.
    AllGather = "all_gather"("x")
}

fn summable(x: &Type) -> Result<Type, String> {
    let is_summable =
        *x == Type::Unknown || matches!(x.as_tensor()?.dtype, DType::F32 | DType::F64 | DType::I64);
    ensure!(is_summable, "the operand must be f32, f64 or i64");
    Ok(x.clone())
}

impl Operator for AllReduce {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        summable(&inputs[0])
    }
}

impl Operator for ReduceScatter {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        if inputs[0] == Type::Unknown {
            return Ok(Type::Unknown);
        }
        ensure!(inputs[0].as_tensor()?.rank() == 1, "the operand must be a vector");
        self.slice().infer(&[summable(&inputs[0])?])
    }
}

impl Operator for AllGather {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        summable(&inputs[0])
    }
}

impl crate::Op {
    /// Whether all ranks must do it together.
    pub fn is_collective(&self) -> bool {
        matches!(self, Self::AllReduce(_) | Self::ReduceScatter(_) | Self::AllGather(_))
    }
}

operator! {
    /// The token after `state` and after everything else listed.
    UpdateState = "update_state"("state, effects...")
}

impl Operator for UpdateState {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        ensure!(inputs[0].may_equal(&Type::State), "the first operand must be a state token");
        Ok(Type::State)
    }
}

operator! {
    /// `value`, available only after `other`, whose writes this keeps alive.
    Depend = "depend"("value, other")
}

impl Operator for Depend {
    fn class(&self) -> Class {
        Class::Values
    }

    fn infer(&self, inputs: &[Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn vjp<'g>(&self, call: &Backward<'_, 'g>) -> Option<Gradients<'g>> {
        Some(vec![Some(call.dy), None])
    }
}

impl<'g> Val<'g> {
    /// Overwrites this weight, after the reads and writes built so far.
    pub fn assign(self, value: impl crate::Operand<'g>) -> Self {
        self.builder().apply(Assign {}, &[self, value.into_val(self.builder())])
    }

    pub fn depend(self, other: Self) -> Self {
        self.builder().apply_exact(Depend {}, &[self, other])
    }
}
